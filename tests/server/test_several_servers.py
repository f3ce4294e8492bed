"""Servers and command lines that share a state folder leave each other's work alone."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import calls, cli, until
from support.served_project import Gate, Project


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A server with one worker, and another that started while the first had work of each kind."""
    with Project(tmp_path_factory.mktemp("pair")) as project:
        first = project.serve("--workers", 1)
        first.start("Worker", project.script(calls(("note", {"text": "once"})), gate := Gate(), prompt="running"))
        gate.reached()
        first.start("Plain", "queued")
        chat = {"model": "Plain", "messages": [{"role": "user", "content": "chat"}]}
        with first.send("POST", "/v1/chat/completions", chat) as connection:
            first.run_of("chat")
            second = project.serve()
            second.wait("Plain", "Hello")
            seen = {prompt: second.run_of(prompt)["status"] for prompt in ("running", "queued", "chat")}
            gate.open()
            with connection.getresponse() as response:
                seen["chat's answer"] = response.status
        yield first, second, seen
        assert "Traceback" not in first.log.read_text() + second.log.read_text()


def occupy(server):
    """Keep a server's one worker busy. Gives the run's id, and the gate that ends it."""
    run_id = server.start("Plain", server.project.script(gate := Gate()))
    gate.reached()
    return run_id, gate


def command(server, *words):
    flags = ["--base-url", server.project.model.url] if words[0] == "resume" else []
    return cli(*words, "--project", server.project.path, *flags)


def test_a_new_server_takes_nothing_from_a_live_one(pair):
    first, _, seen = pair

    assert seen == {"running": "running", "queued": "queued", "chat": "queued", "chat's answer": 200}
    assert first.project.notes().count("once") == 1
    assert len(first.project.asked("queued")) == 1


def test_a_running_job_can_be_neither_cancelled_nor_resumed_from_elsewhere(pair):
    first, second, _ = pair
    run_id, gate = occupy(first)

    cancelling, resuming = second.post(f"/runs/{run_id}/cancel"), command(first, "resume", run_id)
    gate.open()

    assert cancelling.status == 409
    assert "another process" in resuming.stderr
    assert first.ended(run_id)["status"] == "completed"


def test_a_queued_job_that_is_cancelled_at_another_server_is_never_done(pair):
    first, second, _ = pair
    _, gate = occupy(first)
    run_id = first.start("Plain", "unwanted")

    assert second.post(f"/runs/{run_id}/cancel").status == 200
    gate.open()
    first.wait("Plain", "This comes after it.")

    assert first.run(run_id)["status"] == "cancelled"
    assert first.project.asked("unwanted") == []


def test_a_queued_job_that_the_command_line_has_done_is_not_done_again(pair):
    first, _, _ = pair
    _, gate = occupy(first)
    run_id = first.start("Plain", "taken")

    assert command(first, "resume", run_id).stdout == "heard: taken\n"
    gate.open()
    first.wait("Plain", "This comes after it.")

    assert len(first.project.asked("taken")) == 1
    assert [event["type"] for event in first.events(run_id)].count("run_finished") == 1


def test_approving_at_both_servers_at_once_runs_the_call_once(pair):
    first, second, _ = pair
    run_id = first.wait("Worker", first.project.script(calls(("launch", {"target": "both"})), "done"))["run_id"]

    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda server: server.post(f"/runs/{run_id}/approve").status, [first, second] * 4))

    assert sorted(answers) == [200] + [409] * 7
    assert first.ended(run_id)["status"] == "completed"
    assert first.project.notes().count("both") == 1


def test_prune_spares_the_jobs_that_have_not_ended(pair):
    first, _, _ = pair
    ended = first.wait("Plain", "Hello")["run_id"]
    waiting = first.wait("Worker", first.project.script(calls(("launch", {"target": "x"}))))["run_id"]
    running, gate = occupy(first)
    queued = first.start("Plain", "spared")

    assert command(first, "runs", "--prune", 0).returncode == 0
    gate.open()

    assert first.get(f"/runs/{ended}").status == 404
    assert [first.ended(each)["status"] for each in (waiting, running)] == ["needs_approval", "completed"]
    assert first.ended(queued)["output"] == "heard: spared"


def test_without_its_state_folder_a_server_refuses_new_jobs_and_does_those_that_it_has(tmp_path):
    with Project(tmp_path) as project:
        server = project.serve("--workers", 1)
        _, gate = occupy(server)
        server.start("Worker", project.script(calls(("note", {"text": "accepted"})), "done"))

        shutil.rmtree(tmp_path / ".prometheus")
        health, refusal = server.get("/health"), server.post("/Plain/run", {"prompt": "late"})
        gate.open()

        assert (health.status, health.json["status"]) == (503, "failing")
        assert "removed" in health.json["reason"]
        assert refusal.status == 503
        assert until(project.notes) == ["accepted"]
