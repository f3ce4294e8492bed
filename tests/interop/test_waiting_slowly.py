"""Waits that take seconds: real limits and outages, mended projects, dead servers, and the ten minutes."""

import contextlib
import json
import os
import pty
import re
import shlex
import sqlite3
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from support import REPO, calls, cli, spawn, until
from support.rate_limits import LIMITS
from support.served_project import Gate
from support.troubles import PROBE, TroubledProject, error, prompt_of, rows


@pytest.fixture
def project(tmp_path):
    with TroubledProject(tmp_path) as project:
        yield project
        assert not [log for log in tmp_path.glob("serve-*.log") if "Traceback" in log.read_text()]


def lines(count):
    Path("in.txt").write_text("".join(f"line {n}\n" for n in range(count)))
    return "in.txt"


def statuses(text):
    return [row["status"] for row in rows(text)]


def test_a_batch_under_a_limit_without_hints_completes_with_few_refusals(serve):
    lock, limit = threading.Lock(), LIMITS["sliding"](80)

    def reply(request):
        with lock:
            return error(429, headers={}) if limit.wait(time.monotonic()) else "done"

    server = serve(reply)

    out, _ = spawn("batch", lines(400), "--concurrency", 64).communicate()

    assert statuses(out) == ["completed"] * 400
    assert len(server.requests) - 400 < 200


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [(["run", "go"], 429, "waiting"), (["batch", "in.txt"], 429, "rate limit"), (["batch", "in.txt"], 503, "server")],
)
def test_the_terminal_says_what_it_waits_for(serve, words, status, said):
    has_said = threading.Event()
    serve(calls(("list_dir", {"path": "."})), lambda request: "done" if has_said.is_set() else error(status))
    lines(1)
    terminal, end = pty.openpty()
    with spawn(*words, "--timeout", 20, stderr=end) as process, open(terminal, "rb", 0) as screen:
        os.close(end)
        shown = ""
        while "waiting" not in shown or said not in shown:
            shown += screen.read(4096).decode(errors="replace")
        has_said.set()

        assert process.wait() == 0


def test_a_batch_waits_out_an_outage_with_one_probe_at_a_time(serve):
    is_back = threading.Event()
    server = serve(*["done"] * 40, lambda request: "done" if is_back.is_set() else error(502))

    with spawn("batch", lines(200), "--concurrency", 32) as process:
        assert any("Waiting for the model's server" in line for line in process.stderr)
        time.sleep(0.5)
        before = len(server.requests)
        time.sleep(2)
        meanwhile = list(map(prompt_of, server.requests[before:]))
        is_back.set()

        assert statuses(process.stdout.read()) == ["completed"] * 200
    assert len(meanwhile) < 32


IN_A_HURRY = """
import sys, threading, time
monotonic, sleep, wait = time.monotonic, time.sleep, threading.Event.wait
time.monotonic = lambda: monotonic() * 500
time.sleep = lambda seconds: sleep(seconds / 500)
threading.Event.wait = lambda event, timeout=None: wait(event, timeout and timeout / 500)
import prometheus
sys.exit(prometheus.main(sys.argv[1:]))
"""


def in_a_hurry(*words):
    """Run the command line on a clock that takes about a second for ten minutes."""
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    return subprocess.run(
        [sys.executable, "-c", IN_A_HURRY, *words], env=env, capture_output=True, text=True, timeout=60
    )


def test_a_run_gives_up_on_a_rate_limit_that_never_lets_anything_through(serve):
    server = serve(error(429, "Slow down, friend.", {}))

    done = in_a_hurry("run", "go")

    assert done.returncode == 1
    assert "10 minutes" in done.stderr
    assert 3 < len(server.requests) < 100


@pytest.mark.parametrize("status", [429, 503])
def test_a_batch_stops_after_ten_minutes_and_its_command_goes_on(serve, status):
    server = serve("done", "done", error(status, headers={}))

    stopped = in_a_hurry("batch", lines(6), "--concurrency", "2")
    server.replies = ["done"]
    words = shlex.split(re.search("To redo only those: (.+)", stopped.stderr)[1])
    resumed, _ = spawn(*words[words.index("batch") :]).communicate()

    assert (stopped.returncode, statuses(stopped.stdout).count("completed")) == (1, 2)
    assert len(statuses(stopped.stdout)) < 6
    assert statuses(resumed) == ["completed"] * 6


def test_held_jobs_send_nothing_but_a_few_probes_and_outlive_their_server(project):
    project.troubled_agent("Down", error(504))
    old = project.serve()
    ids = [old.start("Down", f"job {n}") for n in range(100)]
    until(lambda: all(run["error"] for run in old.get("/runs").json))
    before = project.sent()
    time.sleep(2)
    meanwhile = project.sent() - before

    old.process.terminate()
    assert old.process.wait(30) == 0
    project.troubles.clear()
    new = project.serve()

    assert meanwhile.keys() == {PROBE} and meanwhile[PROBE] < 10
    assert {new.ended(each)["status"] for each in ids} == {"completed"}


def leave_queued(project, *jobs):
    """Kill a server that has these (agent, prompt, options) in its queue, and give their ids."""
    old = project.serve("--workers", 1)
    old.start("Plain", project.script(gate := Gate()))
    gate.reached()
    ids = [old.start(agent, prompt, **more) for agent, prompt, more in jobs]
    old.kill()
    gate.open()
    return ids


BREAKAGES = {
    "Json": ("agents_config/Json/config.json", '{"name": "Json",'),
    "Key": ("agents_config/Key/config.json", '{"name": "Key", "max_turns": "many"}'),
    "NoConfig": ("agents_config/NoConfig/config.json", None),
    "NoPrompt": ("agents_config/NoPrompt/prompt.md", None),
    "Worker": ("mcp_servers/desk_tools.py", "def broken(:"),
    "Renamed": ("agents_config/a folder/config.json", '{"name": "Renamed",'),
}


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    """A server that began on broken agents, since mended; and what it said of each meanwhile."""
    with TroubledProject(tmp_path_factory.mktemp("broken")) as project:
        for name in ("Json", "Key", "NoConfig", "NoPrompt"):
            project.agent(name)
        project.agent("Renamed").rename(project.path / "agents_config/a folder")
        ids = leave_queued(project, *((name, "Hello", {}) for name in BREAKAGES))
        whole = {project.path / path: (project.path / path).read_text() for path, _ in BREAKAGES.values()}
        for path, text in BREAKAGES.values():
            (project.path / path).write_text(text) if text else (project.path / path).unlink()
        server = project.serve()
        until(lambda: all(server.run(each)["error"] for each in ids))
        seen = {
            name: (server.run(run_id), server.post(f"/{name}/run", {"prompt": "new"}).status)
            for name, run_id in zip(BREAKAGES, ids, strict=True)
        }
        for path, text in whole.items():
            path.write_text(text)
        yield server, seen


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_agent_refuses_new_jobs_and_holds_queued_ones_until_it_is_mended(mended, name):
    server, seen = mended
    run, status_of_a_new_job = seen[name]

    assert run["status"] == "queued"
    assert Path(BREAKAGES[name][0]).name in run["error"]
    assert status_of_a_new_job >= 400
    assert server.ended(run["run_id"])["status"] == "completed"


def test_a_live_server_takes_over_from_one_that_dies(project):
    survivor = project.serve()

    ids = leave_queued(project, *(("Plain", text, {"session": "line"}) for text in "abc"))

    assert [survivor.ended(each)["status"] for each in ids] == ["completed"] * 3
    assert [each["content"] for each in project.asked("c")[0][1::2]] == ["a", "b", "c"]


def test_servers_that_take_over_together_keep_each_sessions_order(project):
    ids = leave_queued(project, *(("Plain", f"{n}", {"session": f"line {n % 10}"}) for n in range(200)))
    for _ in range(2):
        project.spawn("serve", "--port", 0, stderr=subprocess.DEVNULL)
    server = project.serve()

    assert {server.ended(each)["status"] for each in ids} == {"completed"}
    asked = [int(prompt) for prompt in map(prompt_of, project.model.requests) if prompt.isdigit()]
    assert sorted(asked, key=lambda n: n % 10) == sorted(range(200), key=lambda n: n % 10)


def test_a_job_is_taken_up_again_when_the_command_line_that_took_it_is_killed(project):
    server = project.serve("--workers", 1)
    server.start("Plain", project.script(busy := Gate()))
    run_id = server.start("Worker", project.script(calls(("note", {"text": "once"})), gate := Gate()))
    resume = project.spawn("resume", run_id)
    gate.reached()
    busy.open()
    server.wait("Plain", "By now, the server has found the job taken.")

    resume.kill()
    gate.open()

    until(lambda: server.run(run_id)["status"] == "completed")
    assert project.notes() == ["once"]


def test_one_damaged_job_holds_up_neither_the_queue_nor_new_jobs(project):
    damaged, sound = leave_queued(project, ("Plain", "damaged", {}), ("Plain", "sound", {}))
    with contextlib.closing(sqlite3.connect(".prometheus/journal.db")) as database, database:
        database.execute("UPDATE runs SET task = substr(task, 1, 20) WHERE id = ?", [damaged])

    server = project.serve()

    assert server.post("/Plain/run", {"prompt": "new"}).status == 200
    assert server.ended(sound)["status"] == "completed"


def test_a_caller_who_waits_is_answered_when_another_server_cancels_the_job(project):
    first, second = project.serve("--workers", 1), project.serve()
    first.start("Plain", project.script(Gate()))
    with first.send("POST", "/Plain/run", {"prompt": "queued", "wait": True}) as waiting:
        waiting.sock.settimeout(5)

        second.post(f"/runs/{second.run_of('queued')['run_id']}/cancel")

        assert json.load(waiting.getresponse())["status"] == "cancelled"


def test_callers_who_leave_free_their_threads_and_their_jobs_go_on(project):
    server = project.serve("--workers", 1)
    server.start("Plain", project.script(gate := Gate()))
    for n in range(100):
        with server.send("POST", "/Plain/run", {"prompt": f"job {n}", "wait": True}):
            pass
    until(lambda: len(server.get("/runs?limit=200").json) == 101)

    until(lambda: len(os.listdir(f"/proc/{server.process.pid}/task")) < 10)
    gate.open()

    until(lambda: statuses(cli("runs", "--json").stdout) == ["completed"] * 101)
