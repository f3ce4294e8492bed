"""Starting, stopping and restarting the server; `submit` and `run_server`."""

import json
import os
import re
import shutil
import signal
import socket
import sys

import pytest

import prometheus
from support import calls, cli, until, write_agent
from support.served_project import PATIENCE, Gate, Project, Server, running


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        yield project


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("submit")) as server:
        yield server


def submit(server, *args):
    return cli("submit", *args, "--port", server.port, "--project", server.project.path)


@pytest.fixture(scope="module")
def restarted(tmp_path_factory):
    """A server that follows one that was killed, and the runs that the first one left."""
    with Project(tmp_path_factory.mktemp("restart")) as project:
        gone, old, ids = project.agent("Gone"), project.serve("--workers", 1), {}
        for name in ("waiting", "approved"):
            ids[name] = old.wait("Worker", project.script(calls(("launch", {"target": name})), "done"))["run_id"]
        prompt = project.script(calls(("launch", {"target": "from a terminal"})), "done")
        cli("run", "Worker", prompt, "--project", project.path, "--base-url", project.model.url)
        ids["from a terminal"] = old.run_of(prompt)["run_id"]
        project.script(calls(("note", {"text": "before"})), gate := Gate(), prompt="first")
        ids["interrupted"] = old.start("Worker", "first", session="line")
        gate.reached()
        ids["in line"] = old.start("Worker", "second", session="line")
        ids.update(queued=old.start("Plain", "Hello"), cancelled=old.start("Plain", "no"), gone=old.start("Gone", "Hi"))
        for name, action in (("cancelled", "cancel"), ("approved", "approve"), ("from a terminal", "approve")):
            assert old.post(f"/runs/{ids[name]}/{action}").status == 200
        old.kill()
        gate.open()
        shutil.rmtree(gone)
        new = project.serve("--workers", 1)
        assert new.token == old.token
        new.ended(ids["in line"])
        new.wait("Plain", "With one worker, this ends after all that was taken up.")
        yield new, ids


@pytest.mark.parametrize("name", ["interrupted", "in line", "queued", "approved", "from a terminal"])
def test_accepted_work_finishes_by_itself_after_a_kill(restarted, name):
    server, ids = restarted

    assert server.run(ids[name])["status"] == "completed"


def test_a_restart_repeats_no_finished_step_and_keeps_a_sessions_order(restarted):
    project = restarted[0].project

    assert project.notes().count("before") == project.notes().count("approved") == 1
    assert [each["content"] for each in project.asked("second")[0][-2:]] == ["released", "second"]


def test_a_restart_neither_revives_nor_approves(restarted):
    server, ids = restarted

    assert [server.run(ids[name])["status"] for name in ("cancelled", "waiting")] == ["cancelled", "needs_approval"]
    server.post(f"/runs/{ids['waiting']}/approve")
    assert server.ended(ids["waiting"])["status"] == "completed"


def test_a_job_whose_agent_has_gone_fails_and_says_so(restarted):
    server, ids = restarted

    run = server.run(ids["gone"])

    assert run["status"] == "failed" and "Gone" in run["error"]


def test_sigterm_stops_it_cleanly_and_the_users_token_is_never_written(project):
    server = project.serve(PROMETHEUS_TOKEN="a-token-of-my-own")
    assert server.wait("Plain", "Hello")["status"] == "completed"

    with server.open("GET", "/health"):  # A connection that is kept alive does not hold it up.
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0

    assert server.process.stdout.read() == ""
    assert not [path for path in project.path.rglob("*") if path.is_file() and b"of-my-own" in path.read_bytes()]


def test_it_does_not_start_without_agents():
    done = cli("serve", "--port", 0)

    assert done.returncode == 2 and "init" in done.stderr


def test_it_does_not_start_without_a_model(monkeypatch):
    write_agent("Plain")
    monkeypatch.delenv("OPENAI_BASE_URL")

    done = cli("serve", "--port", 0)

    assert done.returncode == 2 and "OPENAI_API_KEY" in done.stderr


def test_a_port_that_is_taken_is_one_clear_error(server):
    write_agent("Plain")

    done = cli("serve", "--port", server.port)

    assert done.returncode == 2 and "--port" in done.stderr


def test_submit_sends_a_job_with_the_kept_token(server):
    done = submit(server, "Plain", "Hé there", "--session", "mine")

    run = server.ended(json.loads(done.stdout)["run_id"])
    assert (done.returncode, run["output"], run["session"]) == (0, "heard: Hé there", "mine")


@pytest.mark.parametrize("words", [(), ("Plain",), ("Plane", "Hello"), ("Plain", " "), ("Plain", "a", "b")], ids=str)
def test_submit_needs_an_agent_and_a_prompt(server, words):
    done = submit(server, *words)

    assert (done.returncode, done.stdout) == (2, "")


def test_submit_tells_when_the_server_is_another_projects(server):
    write_agent("Plain")

    done = cli("submit", "Plain", "Hello", "--port", server.port)

    assert done.returncode == 1 and "--port" in done.stderr


@pytest.mark.parametrize("flags", [("--read-only",), ("--token-budget", 5), ("--model", "echo")], ids=str)
def test_submit_does_not_silently_drop_a_flag_that_the_running_server_lacks(server, flags):
    assert flags[0] in submit(server, "Plain", "Hello", *flags).stderr


def test_an_agent_made_after_the_start_is_served_or_the_error_says_to_restart(server):
    server.project.agent("Newcomer")

    done = submit(server, "Newcomer", "Hello")

    assert done.returncode == 0 or "restart" in done.stderr.lower()


def test_submit_starts_a_server_that_outlives_it(project):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]

    process = project.spawn("submit", "--model", "echo", "Plain", "echo", "--port", port, "--session", "s")
    out, err = process.communicate(timeout=2 * PATIENCE)

    pid = int(re.search(r"process (\d+)", err)[1])
    try:
        server = Server(project, port, (project.path / ".prometheus/token").read_text())
        assert server.ended(json.loads(out)["run_id"])["output"] == "echo"
        until(lambda: server.url in (project.path / ".prometheus/server.log").read_text())
    finally:
        os.kill(pid, signal.SIGKILL)


def test_run_server_submits_if_given_a_job_and_else_serves(server, monkeypatch, capsys):
    flags = ["--port", str(server.port), "--project", str(server.project.path)]

    monkeypatch.setattr(sys, "argv", ["run_server", *flags, "Plain", "Hello"])
    assert (prometheus.run_server(), json.loads(capsys.readouterr().out)["status"]) == (0, "started")

    monkeypatch.setattr(sys, "argv", ["run_server", *flags])
    assert prometheus.run_server() == 2 and "listen" in capsys.readouterr().err
