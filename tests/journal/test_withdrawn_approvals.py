"""A conversation has one live request for approval: a new message withdraws the one that waits."""

import json
from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, Journal, ScriptedModel, ToolCall, tool
from support import calls, cli, write_agent
from support.served_project import running

by_name_or_id = pytest.mark.parametrize("name", ["talk", None], ids=["by name", "by the first run's id"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("withdrawn")) as server:
        yield server


def launching(server, target, session):
    prompt = server.project.script(calls(("launch", {"target": target})), "done")
    run = server.wait("Worker", prompt, session=session)
    assert run["status"] == "needs_approval"
    return run["run_id"]


@by_name_or_id
def test_over_http_only_the_later_request_can_be_approved(server, name):
    first = launching(server, f"once {name}", name)
    second = launching(server, f"once {name}", name or first)

    assert server.run(first)["status"] == "cancelled"
    assert [server.post(f"/runs/{each}/approve").status for each in (first, second)] == [409, 200]
    assert server.ended(second)["output"] == "done"
    assert server.project.notes().count(f"once {name}") == 1
    assert server.events(first)[-1]["stop_reason"] == "cancelled"


def test_a_message_in_another_conversation_withdraws_nothing(server):
    waiting = launching(server, "other", "here")

    server.wait("Worker", "Hello", session="there")
    server.wait("Worker", "Hello")

    assert server.run(waiting)["status"] == "needs_approval"


def guarded(name):
    return calls(("write_file", {"path": f".github/{name}", "content": "on: push"}))


def written():
    return sorted(path.name for path in Path().glob(".github/*"))


def runs():
    return [json.loads(line) for line in reversed(cli("runs", "--json").stdout.splitlines())]


@by_name_or_id
def test_on_the_command_line_only_the_later_request_can_be_approved(serve, name):
    serve(guarded("one"), guarded("two"), "done")
    cli("run", "one", *(["--session", name] if name else []))
    cli("run", "two", "--session", name or runs()[0]["run_id"])
    first, second = runs()

    assert (first["status"], second["status"]) == ("cancelled", "needs_approval")
    assert cli("resume", first["run_id"], "--approve").returncode == 2
    assert cli("resume", second["run_id"], "--approve").stdout == "done\n"
    assert written() == ["two"]


@pytest.mark.parametrize("flags", [[], ["--approve"], ["--yes"]], ids=str)
@pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])
def test_a_withdrawn_run_cannot_be_resumed_into_making_its_call(serve, flags, nested):
    serve(*[calls(("Writer", {"inputs": "write"}))] * nested, guarded("one"), "done")
    write_agent("Writer", tools=["filesystem"])
    write_agent("Boss", tools=["Writer"])
    cli("run", "Boss" if nested else "Writer", "one")
    cli("run", "--continue", "never mind")

    refused = cli("resume", runs()[0]["run_id"], *flags)

    assert (refused.returncode, written(), runs()[0]["status"]) == (2, [], "cancelled")
    assert "withdrawn" in refused.stderr


def test_a_follow_up_that_is_refused_withdraws_nothing(serve):
    serve(guarded("one"))
    cli("run", "one")
    serve("from another server")

    assert cli("run", "--continue", "two").returncode == 2
    assert [run["status"] for run in runs()] == ["needs_approval"]


@by_name_or_id
def test_in_the_library_a_refund_is_made_once(name):
    refunds = []

    @tool(needs_approval=True)
    def refund(order: int):
        refunds.append(order)

    model = ScriptedModel([ToolCall("refund", {"order": 7}), ToolCall("refund", {"order": 7}), "done"])
    with Journal("journal.db") as journal:
        asking = AgentRunner(model, [refund], journal=journal)
        approving = AgentRunner(model, [refund], journal=journal, approve=lambda call: True)
        first = asking.run("Refund it.", session=name).run_id
        second = asking.run("Well?", session=name or first).run_id

        with pytest.raises(ConfigError, match="withdrawn"):
            approving.resume(first)

        assert approving.resume(second).output == "done"
        assert (journal.run(first)["status"], refunds) == ("cancelled", [7])
