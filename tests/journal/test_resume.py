"""Going on with a run that stopped: at a limit, for approval, on an error or on a signal."""

import json
import shlex
import signal
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from prometheus import (
    AgentRunner,
    AssistantReply,
    ConfigError,
    EchoModel,
    Journal,
    JournalError,
    ScriptedModel,
    ToolCall,
    tool,
)
from support import Raw, calls, cli, spawn, until, write_agent

LOOK = ("list_dir", {"path": "."})
GUARDED = ("write_file", {"path": ".github/ci.yml", "content": "on: push"})


def newest():
    return json.loads(cli("runs", "--json", "--limit", 1).stdout)


@pytest.fixture
def stall():
    """A reply that does not come while the test lasts."""
    over = threading.Event()
    yield lambda request: over.wait(60) and "late"
    over.set()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_a_resumable_run_and_prints_the_command(serve, stall, number):
    server = serve(calls(LOOK), stall, "done")
    Path("my project").mkdir()
    process = spawn("run", "do it", "--project", "my project")
    until(lambda: len(server.requests) == 2)

    process.send_signal(number)
    out, err = process.communicate(timeout=60)

    assert (process.returncode, out) == (130, "")
    words = shlex.split(err.splitlines()[-1])
    assert cli(*words[words.index("resume") :]).stdout == "done\n"
    assert server.requests[2]["messages"] == server.requests[1]["messages"]


def test_one_process_drives_a_run_until_it_is_killed(serve, stall):
    server = serve(stall, "done")
    process = spawn("run", "do it")
    try:
        until(lambda: server.requests)
        run = newest()
        second = cli("resume", run["run_id"])
        cli("runs", "--prune", 0)
    finally:
        process.kill()
        process.communicate()

    assert run["status"] == "running"
    assert (second.returncode, len(server.requests)) == (1, 1)
    assert "another process" in second.stderr
    assert newest()["status"] == "interrupted"
    assert cli("resume", run["run_id"]).stdout == "done\n"


def test_run_keeps_its_agent_model_workspace_and_limits(serve, monkeypatch):
    first = serve(Raw({"error": {"message": "not now"}}, 400), calls(LOOK))
    folder = write_agent("Scout", "The first prompt.", tools=["filesystem"], model="first", max_turns=2)
    Path("work/marker").mkdir(parents=True)
    assert cli("run", "Scout", "look", "--root", "work", "--param", "seed=7", "--read-only").returncode == 1
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "model": "second", "max_turns": 9}))
    (folder / "prompt.md").write_text("The second prompt.")
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("OPENAI_MODEL", "third")

    done = cli("resume", newest()["run_id"])

    last = first.requests[-1]
    assert (done.returncode, newest()["turns"]) == (3, 2)
    assert (last["model"], last["seed"], last["tools"]) == ("first", 7, first.requests[0]["tools"])
    assert last["messages"][0]["content"].startswith("The first prompt.")
    assert last["messages"][-1]["content"] == "marker/"


@pytest.mark.parametrize(("flag", "status"), [("--max-turns", "max_turns"), ("--token-budget", "budget")])
def test_run_at_a_limit_goes_on_only_with_a_higher_one(serve, flag, status):
    server = serve(calls(LOOK), "done")
    assert cli("run", "do it", flag, 1).returncode == 3
    run_id = newest()["run_id"]

    assert cli("resume", run_id).returncode == 3
    assert (newest()["status"], len(server.requests)) == (status, 1)

    assert cli("resume", run_id, flag, 100_000).stdout == "done\n"
    assert (newest()["turns"], newest()["usage"]["completion_tokens"]) == (2, 10)


def test_run_that_timed_out_goes_on_with_more_time(serve):
    serve("done")
    assert cli("run", "do it", "--timeout", 1e-9).returncode == 3

    assert cli("resume", newest()["run_id"], "--timeout", 60).stdout == "done\n"


def test_answer_that_was_cut_off_is_asked_for_again(serve):
    server = serve({"content": "The ans", "finish": "length"}, "The answer.")
    assert cli("run", "do it", "--param", "max_tokens=2").returncode == 3

    assert cli("resume", newest()["run_id"], "--param", "max_tokens=99").stdout == "The answer.\n"
    assert server.requests[1]["max_tokens"] == 99


def test_completed_run_gives_its_answer_again_without_the_model(serve):
    server = serve("done")
    cli("run", "do it")
    events = cli("show", newest()["run_id"], "--json").stdout

    done = cli("resume", newest()["run_id"])

    assert (done.returncode, done.stdout, len(server.requests)) == (0, "done\n", 1)
    assert cli("show", newest()["run_id"], "--json").stdout == events


def test_completed_run_gives_its_outcome_as_json_too(serve):
    serve("done")
    cli("run", "do it")

    lines = cli("resume", newest()["run_id"], "--json").stdout.splitlines()

    assert [json.loads(line)["output"] for line in lines[-1:]] == ["done"]


def test_run_goes_on_in_a_project_that_has_moved(serve):
    serve(calls(LOOK), "done")
    Path("old").mkdir()
    cli("run", "do it", "--project", "old", "--max-turns", 1)
    run_id = json.loads(cli("runs", "--json", "--project", "old").stdout)["run_id"]
    Path("old").rename("new")

    done = cli("resume", run_id, "--project", "new", "--max-turns", 2)

    assert (done.stdout, done.stderr) == ("done\n", "")


def test_run_with_its_key_in_a_header_never_goes_on_with_the_mask_for_a_key(serve):
    server, key = serve(calls(LOOK), "done"), "header-0123456789"
    cli("run", "do it", "--max-turns", 1, "--param", "headers=" + json.dumps({"api-key": key}))

    done = cli("resume", newest()["run_id"], "--max-turns", 2)

    assert {headers["api-key"] for headers in server.headers} == {key}
    assert done.returncode == 0 or "--param" in done.stderr


# -- Approval


@pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])
@pytest.mark.parametrize("answer", ["--yes", "--no"])
def test_pending_call_is_shown_and_goes_on_with_yes_or_no(serve, nested, answer):
    server = serve(*[calls(("Writer", {"inputs": "write"}))] * nested, calls(GUARDED), "done")
    write_agent("Writer", tools=["filesystem"])
    write_agent("Boss", tools=["Writer"])
    first = cli("run", "Boss" if nested else "Writer", "write")
    run_id = newest()["run_id"]

    for done in (first, cli("resume", run_id)):
        assert done.returncode == 4
        assert ".github/ci.yml" in done.stderr
    assert [each["name"] for each in newest()["pending"]] == ["write_file"]
    assert not Path(".github").exists()

    assert cli("resume", run_id, answer).stdout == "done\n"
    assert Path(".github/ci.yml").exists() == (answer == "--yes")
    assert ("denied" in server.requests[1 + nested]["messages"][-1]["content"]) == (answer == "--no")
    assert len(server.requests) == 2 + 2 * nested


def test_yes_to_one_resume_is_none_to_the_next(serve):
    serve(calls(GUARDED), calls(("write_file", {"path": ".github/more.yml", "content": ""})), "done")
    cli("run", "do it", "--max-turns", 1)
    assert cli("resume", newest()["run_id"], "--yes").returncode == 3

    assert cli("resume", newest()["run_id"], "--max-turns", 9).returncode == 4


def test_yes_together_with_no_is_a_usage_error(serve):
    serve(calls(GUARDED), calls(GUARDED), "done")
    cli("run", "do it")

    assert cli("resume", newest()["run_id"], "--yes", "--no").returncode == 2
    assert not Path(".github").exists()


def test_sibling_of_a_sub_agent_that_waits_for_approval_is_not_run_again():
    done, journal = [], Journal("journal.db")

    @tool(needs_approval=True)
    def launch() -> None:
        done.append("launch")

    def count() -> None:
        done.append("count")

    pilot = AgentRunner(ScriptedModel([ToolCall("launch"), "flying"]), [launch], name="pilot")
    model = ScriptedModel([[ToolCall("pilot", {"inputs": "go"}), ToolCall("count")], "done"])
    stopped = AgentRunner(model, [pilot, count], journal=journal).run("go")

    result = AgentRunner(model, [pilot, count], journal=journal, approve=lambda call: True).resume(stopped.run_id)

    assert (stopped.stop_reason, result.output, done) == ("needs_approval", "done", ["count", "launch"])
    assert [message.content for message in result.messages if message.role == "tool"] == ["flying", "ok"]


# -- In the library


def test_sub_agent_stopped_by_the_parents_budget_goes_on_where_it_was(serve):
    server = serve(calls(("Scout", {"inputs": "look"})), {**calls(LOOK), "usage": {"prompt_tokens": 9000}}, "done")
    write_agent("Scout", tools=["filesystem"])
    write_agent("Boss", tools=["Scout"])
    assert cli("run", "Boss", "do it", "--token-budget", 5000).returncode == 3

    assert cli("resume", newest()["run_id"], "--token-budget", 50_000).stdout == "done\n"
    assert [len(request["messages"]) for request in server.requests] == [2, 2, 4, 4]


def test_invalid_output_gets_new_repairs_and_a_typed_result():
    @dataclass
    class Report:
        embers: int

    model = ScriptedModel(["no", "no", "no", "no", '{"embers": 2}'])
    runner = AgentRunner(model, output_type=Report, journal=Journal("journal.db"))
    stopped = runner.run("count")

    assert stopped.stop_reason == "invalid_output"
    assert runner.resume(stopped.run_id).output == runner.resume(stopped.run_id[:4]).output == Report(2)


def test_call_under_way_at_a_cancel_has_an_unknown_outcome():
    cancel, started = threading.Event(), []

    def pay() -> None:
        started.append(True)
        cancel.set()
        over.wait(60)

    over = threading.Event()
    runner = AgentRunner(ScriptedModel([ToolCall("pay"), "done"]), [pay], journal=Journal("journal.db"))
    stopped = runner.run("go", cancel=cancel)
    over.set()

    result = runner.resume(stopped.run_id)

    assert (stopped.stop_reason, result.output, started) == ("cancelled", "done", [True])
    assert "unknown" in result.messages[-2].content


def test_run_cannot_be_resumed_while_its_own_process_drives_it():
    journal = Journal("journal.db")

    def intrude(event):
        if event.type == "reply":
            with pytest.raises(JournalError, match="running"):
                runner.resume(event.run_id)

    runner = AgentRunner(EchoModel(), journal=journal)

    assert runner.run("hello", on_event=intrude).output == "hello"


def test_resume_names_what_is_wrong_with_its_runner():
    journal = Journal(".prometheus/journal.db")
    run_id = AgentRunner(EchoModel(), journal=journal, name="first").run("hello").run_id

    with pytest.raises(ConfigError, match="journal"):
        AgentRunner(EchoModel()).resume(run_id)
    with pytest.raises(ConfigError, match="first"):
        AgentRunner(EchoModel(), journal=journal, name="second").resume(run_id)
    done = cli("resume", run_id)
    assert done.returncode == 2
    assert "program" in done.stderr


def test_a_cut_answer_is_asked_for_again_without_showing_it_to_the_model():
    model = ScriptedModel([AssistantReply("half an ans", finish="length"), "a whole answer"])
    runner = AgentRunner(model, journal=Journal("journal.db"))

    result = runner.resume(runner.run("go").run_id)

    assert (result.stop_reason, result.output) == ("completed", "a whole answer")
    assert model.requests[1].messages == model.requests[0].messages


def test_tools_that_were_off_in_the_home_folder_stay_off(serve, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    server = serve(calls(("list_dir", {})), "done")
    assert cli("run", "look around", "--max-turns", 1).returncode == 3

    assert cli("resume", newest()["run_id"], "--max-turns", 2).stdout == "done\n"

    assert [[each["function"]["name"] for each in request["tools"]] for request in server.requests] == [
        ["http_get"]
    ] * 2
