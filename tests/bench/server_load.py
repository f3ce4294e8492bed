"""Load `serve` on the loopback interface, and print a Markdown table. Needs Linux.

Each measure gets a new server and journal. The clients and the mock model share the machine with
it. Exits 1 if a job is lost or a limit does not hold; figures are only reported.
"""

import asyncio
import contextlib
import importlib
import json
import os
import re
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import model_server

SCRIPT = Path(__file__).resolve().parents[2] / "prometheus.py"
TOKEN = os.urandom(16).hex()
TIME_LIMIT = 90  # seconds for a measure
MAX_WAITING, WORKERS, CLIENTS = 10_000, 32, 50
ACTIVE = ("queued", "running")
SIX_TURNS = "script calls=5 tool=lookup delay_ms={}"
TOOLS = """from prometheus import tool

@tool
def lookup() -> str:
    "Look something up."
    return "tool-result"
"""


def require(condition, fault):
    if not condition:
        raise SystemExit(f"error: {fault}")


@contextlib.contextmanager
def new_project():
    with tempfile.TemporaryDirectory() as name:
        agent, servers = Path(name, "agents_config/Agent"), Path(name, "mcp_servers")
        agent.mkdir(parents=True)
        servers.mkdir()
        (agent / "config.json").write_text(json.dumps({"name": "Agent", "tools": ["bench_tools"]}))
        (servers / "bench_tools.py").write_text(TOOLS)
        yield name


@contextlib.contextmanager
def serving(project, model_url, workers=WORKERS):
    """The server's process and port. The block ends with a kill."""
    env = {"PATH": os.defpath, "HOME": project, "OPENAI_BASE_URL": model_url, "PROMETHEUS_TOKEN": TOKEN}
    command = [sys.executable, SCRIPT, "serve", "--port", "0", "--workers", str(workers)]
    with tempfile.NamedTemporaryFile("r") as log, subprocess.Popen(command, cwd=project, env=env, stderr=log) as server:
        try:
            deadline = time.monotonic() + TIME_LIMIT
            while not (found := re.search(r"127\.0\.0\.1:(\d+)\n", said := Path(log.name).read_text())):
                require(server.poll() is None and time.monotonic() < deadline, f"the server did not start: {said}")
                time.sleep(0.02)
            yield server, int(found[1])
        finally:
            server.kill()


def peak_megabytes(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def cpu_seconds(process):
    user, system = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def request(line, body=None):
    data = json.dumps(body) if body else ""
    headers = f"Host: localhost\r\nAuthorization: Bearer {TOKEN}\r\nContent-Type: application/json"
    return f"{line} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


def job(prompt):
    return request("POST /Agent/run", {"prompt": prompt})


def send(port, requests, heard=lambda answers: None):
    """Share the requests among kept-alive clients. Gives the status, head and body of each answer."""
    left, answers = iter(requests), []

    async def client():
        with contextlib.suppress(ConnectionError, EOFError):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with contextlib.closing(writer):
                for each in left:
                    writer.write(each)
                    head = await reader.readuntil(b"\r\n\r\n")
                    body = await reader.readexactly(int(model_server.LENGTH.search(head)[1]))
                    answers.append((int(head[9:12]), head, json.loads(body)))
                    heard(answers)

    async def clients():
        await asyncio.wait_for(asyncio.gather(*(client() for _ in range(min(CLIENTS, len(requests))))), TIME_LIMIT)

    asyncio.run(clients())
    return answers


def finished(port, answers):
    """Wait for the accepted jobs, and check that each took its six turns."""
    left, runs = [body["run_id"] for _, _, body in answers], []
    deadline = time.monotonic() + TIME_LIMIT
    while left:
        require(time.monotonic() < deadline, f"{len(left)} runs never ended")
        time.sleep(0.05)
        # Asking for all of them all the time would be a load of its own.
        if send(port, [request(f"GET /runs/{left[-1]}")])[0][2].get("status") in ACTIVE:
            continue
        found = [run for _, _, run in send(port, [request(f"GET /runs/{each}") for each in left])]
        require(sum("run_id" in run for run in found) == len(left), "an accepted job is not in the journal")
        runs += [run for run in found if run["status"] not in ACTIVE]
        left = [run["run_id"] for run in found if run["status"] in ACTIVE]
    outcomes = Counter((run["status"], run["turns"], run["error"]) for run in runs)
    require(list(outcomes) == [("completed", 6, None)], f"runs went wrong: {outcomes}")
    return runs


def spans(project):
    """When each run started and ended, by the journal."""
    sys.path.insert(0, str(SCRIPT.parent))
    with importlib.import_module("prometheus").Journal(Path(project, ".prometheus/journal.db")) as journal:
        return [
            (events[0].time, events[-1].time) for run in journal.runs() if (events := journal.events(run["run_id"]))
        ]


def accepting(_):
    """The model is a socket that never answers, so the queue fills."""
    slow = job("Hello")
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        new_project() as project,
        serving(project, f"http://127.0.0.1:{mute.getsockname()[1]}/v1") as (server, port),
    ):
        started = time.perf_counter()
        answers = send(port, [slow] * (MAX_WAITING + WORKERS))
        seconds = time.perf_counter() - started
        require({status for status, _, _ in answers} == {200}, "a job within the limit was refused")
        beyond = send(port, [slow] * 100)
        require(
            [(each[0], b"Retry-After" in each[1]) for each in beyond] == [(429, True)] * 100, "the queue has no end"
        )
        yield "Jobs accepted a second, workers waiting on the model", f"{len(answers) / seconds:,.0f}"
        yield "The server's CPU for each (ms)", f"{1000 * cpu_seconds(server) / len(answers):.2f}"
        yield f"Peak memory with {MAX_WAITING:,} waiting (MB)", f"{peak_megabytes(server):.0f}"
        yield "Jobs beyond that", "429 with Retry-After"


def accepting_while_busy(model_url):
    with new_project() as project, serving(project, model_url) as (_, port):
        started = time.perf_counter()
        answers = send(port, [job("script delay_ms=100")] * 5000)
        require([status for status, _, _ in answers] == [200] * 5000, "a job was refused")
        yield "Jobs accepted a second, 100 ms a reply", f"{5000 / (time.perf_counter() - started):,.0f}"


def at_once(model_url):
    with new_project() as project, serving(project, model_url, workers=1000) as (server, port):
        started = time.time()
        runs = finished(port, send(port, [job(SIX_TURNS.format(100))] * 1000))
        require([run["output"] for run in runs] == ["saw-5"] * 1000, "a run lost a tool's result")
        starts, ends = zip(*spans(project), strict=True)
        yield "1,000 six-turn runs, 0.6 s of it in the model (s)", f"{max(ends) - started:.1f}"
        yield "Of those, under way before the first ended", f"{sum(start < min(ends) for start in starts):,}"
        yield "The server's CPU for that (s)", f"{cpu_seconds(server):.1f}"
        yield "Peak memory of that (MB)", f"{peak_megabytes(server):.0f}"


def all_waiting(model_url):
    with new_project() as project, serving(project, model_url, workers=1000) as (server, port):
        send(port, [job("script calls=1 tool=lookup delay_ms=3000")] * 1000)
        time.sleep(5)  # Each is in its second turn by now.
        yield "Peak memory with all 1,000 waiting on a slow model (MB)", f"{peak_megabytes(server):.0f}"


def across_a_kill(model_url):
    with new_project() as project:
        with serving(project, model_url) as (server, port):
            answers = send(port, [job(SIX_TURNS.format(10))] * 2000, lambda sofar: len(sofar) == 500 and server.kill())
        require(500 <= len(answers) < 2000, "the kill did not come amid the jobs")
        with serving(project, model_url) as (_, port):
            yield "Accepted before a kill; finished after a restart", f"{len(answers)}; {len(finished(port, answers))}"
    time.sleep(0.2)  # Lets the mock model finish the replies that the kill orphaned.


def main():
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))  # The mock model inherits it.
    print("| Measure | Result |\n|---|---|")
    with model_server.serve() as model_url:
        for measure in (accepting, accepting_while_busy, at_once, all_waiting, across_a_kill):
            for row in measure(model_url):
                print("| {} | {} |".format(*row), flush=True)


if __name__ == "__main__":
    main()
