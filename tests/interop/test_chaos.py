"""A thousand jobs through two servers, among outages, rate limits, kills and restarts. CHAOS_SEED picks the plan."""

import collections
import http.client
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from prometheus import Journal
from support import calls, until
from support.rate_limits import LIMITS
from support.troubles import PROBE, TroubledProject, error, prompt_of

JOBS = 1000
SEED = int(os.environ.get("CHAOS_SEED", 2))
MISHAPS = ["status", "hang up", "wrong key", "rate limit", "kill", "kill", "stop", "kill both"]


class Chaos(TroubledProject):
    """Each job makes one call, and then answers with its own prompt."""

    def __init__(self, path):
        super().__init__(path)
        self.trouble, self.rng, self.lock = None, random.Random(SEED), threading.Lock()
        self.servers = [self.serve("--workers", 8) for _ in range(2)]

    def reply(self, request):
        time.sleep(0.02)
        with self.lock:
            refusal = self.trouble and self.trouble()
        prompt = prompt_of(request)
        has_called = prompt == PROBE or request["messages"][-1]["role"] == "tool"
        return refusal or (prompt if has_called else calls(("note", {"text": prompt})))

    def submit(self, number):
        """The run's id; or None if the server died, when a client can't know whether it has the job."""
        time.sleep(0.02)
        server = until(lambda: (each := self.servers[number % 2]).process.poll() is None and each)
        try:
            answer = server.post("/Worker/run", {"prompt": f"job {number}"})
        except (OSError, http.client.HTTPException):
            return None
        return answer.json["run_id"] if answer.status == 200 else None

    def submit_all(self):
        accepted, number = {}, 0
        while len(accepted) < JOBS:
            with ThreadPoolExecutor(2) as pool:
                numbers = range(number, number := number + JOBS - len(accepted))
                ids = zip(numbers, pool.map(self.submit, numbers), strict=True)
                accepted |= {run_id: f"job {each}" for each, run_id in ids if run_id}
        return accepted

    def suffer(self, mishap):
        def hang_up():
            raise ConnectionAbortedError

        status, limit = self.rng.choice([502, 503, 504, 529]), self.rng.choice(list(LIMITS.values()))(100)
        troubles = {
            "status": lambda: error(status, headers={}),
            "hang up": hang_up,
            "wrong key": lambda: error(401),
            "rate limit": lambda: limit.wait(time.monotonic()) and error(429, headers={}),
        }
        if mishap in troubles:
            self.trouble = troubles[mishap] if self.trouble is None or self.rng.random() < 0.7 else None
        else:
            self.restart([0, 1] if mishap == "kill both" else [self.rng.randrange(2)], gently=mishap == "stop")
        time.sleep(self.rng.uniform(0.2, 1))
        if self.rng.random() < 0.6:
            self.trouble = None
            time.sleep(self.rng.uniform(0, 0.5))

    def restart(self, places, gently):
        for place in places:
            process = self.servers[place].process
            process.terminate() if gently else process.kill()
            process.wait()
        for place in places:
            self.servers[place] = self.serve("--workers", 8)


def test_every_job_completes_exactly_once_and_no_call_is_made_twice(tmp_path):
    with Chaos(tmp_path) as chaos, ThreadPoolExecutor(1) as pool:
        submitting = pool.submit(chaos.submit_all)
        for mishap in chaos.rng.sample(MISHAPS + MISHAPS[:4], 12):
            chaos.suffer(mishap)
        chaos.trouble = None
        accepted = submitting.result()

        def unended():
            time.sleep(0.3)
            return [run for run in chaos.servers[0].get("/runs?limit=9999").json if run["seconds"] is None]

        until(lambda: not unended(), seconds=120)
        until(lambda: all(server.get("/health").json == {"status": "ok"} for server in chaos.servers))

    with Journal(tmp_path / ".prometheus/journal.db") as journal:
        runs = {run["run_id"]: run for run in journal.runs()}
        events = {run_id: journal.events(run_id) for run_id in runs}
    assert [run for run in runs.values() if run["status"] != "completed"] == []
    assert {run_id: runs[run_id]["output"] for run_id in accepted} == accepted
    notes = collections.Counter(chaos.notes())
    assert max(notes.values()) == 1
    for run_id, listed in events.items():
        (call,) = (event for event in listed if event.type == "tool_finished")
        assert [event.get("stop_reason") for event in listed].count("completed") == 1
        assert notes[runs[run_id]["prompt"]] or "unknown" in call.content  # A kill may cut a call off.
    assert {"retry", "run_resumed"} <= {event.type for listed in events.values() for event in listed}
    assert not [log for log in tmp_path.glob("serve-*.log") if "Traceback" in log.read_text()]
