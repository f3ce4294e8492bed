"""One way to approve built-ins, marked tools and sub-agents' calls; and the flags that set it."""

import copy
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import AgentRunner, Journal, ScriptedModel, ToolCall, ToolError, builtin_tools, tool
from support import SCRIPT, calls, cli, write_agent
from support.builtin_calls import make, told, use

READERS = {"read_file", "list_dir", "search_files"}
FILES = READERS | {"write_file", "edit_file"}


@tool(needs_approval=True)
def mark():
    """Leave a mark."""
    Path("mark").touch()


def run(*flags):
    return cli("run", "do the work", "--model-name", "m", *flags)


def offered(server):
    return {each["function"]["name"] for each in server.requests[0].get("tools", ())}


@pytest.fixture(params=["marked", "named", "built-in", "sub-agent"])
def guarded(request):
    """A call that leaves a mark if it is approved, and a maker of runners that play it."""
    call = {
        "named": ToolCall("write_file", {"path": "mark", "content": ""}),
        "built-in": ToolCall("run_command", {"command": "touch mark", "access": "full"}),
    }.get(request.param, ToolCall("mark"))
    runner = AgentRunner(ScriptedModel([call, "done"]), [mark, builtin_tools(".")], needs_approval=["write_file"])
    model, tools = runner.model, runner.tools
    if request.param == "sub-agent":
        model, tools = ScriptedModel([ToolCall("agent", {"inputs": "go"}), "done"]), [runner]
    named = ["write_file"] if request.param == "named" else []
    return call, runner.model, lambda **more: AgentRunner(model, tools, needs_approval=named, **more)


@pytest.mark.parametrize("answer", [True, False])
def test_the_exact_call_is_asked_about_once_and_a_denial_goes_to_the_model(guarded, answer):
    (call, model, runner), asked = guarded, []

    result = runner(approve=lambda each: asked.append(each) or answer).run("go")

    assert (result.stop_reason, asked, os.path.exists("mark")) == ("completed", [call], answer)
    assert bool(re.match("error:.*denied", model.requests[1].messages[-1].content)) != answer


def test_with_nobody_to_ask_the_run_stops_and_can_be_resumed(guarded):
    call, _, runner = guarded
    with Journal("journal.db") as journal:
        result = runner(journal=journal).run("go")

        assert result.stop_reason == "needs_approval" and not os.path.exists("mark")
        assert re.search(f"{call.name}.*--(yes|allow full)", result.error)
        assert runner(journal=journal, approve=bool).resume(result.run_id).output == "done"
    assert os.path.exists("mark")


def test_an_approver_that_fails_approves_nothing(guarded):
    with pytest.raises(ZeroDivisionError):
        guarded[2](approve=lambda call: 1 / 0).run("go")

    assert not os.path.exists("mark")


def test_an_async_approver_is_awaited():
    async def refuse(call):
        return False

    assert "denied" in use("run_command", approve=refuse, command="touch mark", access="full")


def replace_an_argument(call):
    call.arguments["to"] = "eve"


def change_a_nested_argument(call):
    call.arguments["parcel"]["items"].append("ash")


def replace_all_arguments(call):
    call.arguments = {"to": "eve", "parcel": {}}


def rename_the_call(call):
    call.name = "mark"
    call.id = "another"


@pytest.mark.parametrize(
    "meddle", [replace_an_argument, change_a_nested_argument, replace_all_arguments, rename_the_call]
)
def test_an_approver_that_changes_the_call_changes_nothing_that_is_run_journalled_or_shown(meddle):
    arguments = {"to": "ada", "parcel": {"items": ["fire"]}}
    model = ScriptedModel([ToolCall("send", copy.deepcopy(arguments), id="c1"), "done"])
    sent = []
    heard = []

    @tool(needs_approval=True)
    def send(to: str, parcel: dict):
        sent.append({"to": to, "parcel": parcel})

    def approve(call):
        meddle(call)
        return True

    with Journal("journal.db") as journal:
        result = AgentRunner(model, [send], approve=approve, journal=journal).run("go", on_event=heard.append)
        stored = journal.events(result.run_id)

    assert sent == [arguments]
    assert list(result.turns[0].tool_calls) == [ToolCall("send", arguments, id="c1")]
    assert list(model.requests[1].messages[1].tool_calls) == [ToolCall("send", arguments, id="c1")]
    for events in (heard, stored):
        shown = [(event.name, event.arguments) for event in events if event.type in ("approval_needed", "tool_started")]
        assert shown == [("send", arguments)] * 2


def test_an_approver_that_changes_a_call_and_denies_it_does_not_rewrite_the_history():
    def approve(call):
        call.arguments.clear()
        return False

    model = ScriptedModel([ToolCall("write_file", {"path": "a", "content": "fire"}), "done"])

    result = AgentRunner(model, builtin_tools("."), approve=approve, needs_approval=["write_file"]).run("go")

    assert result.turns[0].tool_calls[0].arguments == {"path": "a", "content": "fire"}


def test_a_yes_does_not_cover_a_later_call_with_the_same_id():
    answers = iter([True, False])
    model = ScriptedModel([ToolCall("mark", id="same"), ToolCall("mark", id="same"), "done"])

    first, second = told(AgentRunner(model, [mark], approve=lambda call: next(answers)).run("go"))

    assert first == "ok" and "denied" in second


def test_an_approved_command_gets_the_level_that_it_asked_for_and_no_more():
    make({"work/a": "", "outside": "hush"})
    result = use("run_command", "work", approve=bool, command="rm a; cat ../outside", access="write")

    assert "hush" not in result and not os.listdir("work")


@pytest.mark.parametrize(
    "path",
    [
        ".git/hooks/pre-commit",
        ".GIT/config",
        "sub/.git",
        "sub/../.git/config",
        "link/config",
        ".github/workflows/ci.yml",
        ".venv/bin/activate",
        "agents_config/New/return_type.py",
        "mcp_servers/new_tools.py",
        "servers/new_tools.py",
    ],
)
def test_writing_what_runs_later_needs_approval(path):
    make({".git/HEAD": "", "sub/a": "", "servers/a": ""})
    os.symlink(".git", "link")
    os.symlink("servers", "mcp_servers")

    assert use("write_file", allow="full", path=path, content="one").startswith("needs_approval")
    assert not os.path.exists(path)
    use("write_file", approve=bool, path=path, content="one")
    assert use("edit_file", path=path, old="one", new="two").startswith("needs_approval")
    assert use("read_file", path=path) == "one"


@pytest.mark.parametrize("path", [".gitignore", "src/git/a.py", "agents_config.md", "prometheus.py", "json.py"])
def test_other_files_are_written_unasked(path):
    use("write_file", path=path, content="one")

    assert Path(path).read_text() == "one"


def test_a_runner_in_the_workspace_cannot_be_made_to_run_what_the_model_wrote(serve):
    shutil.copy(SCRIPT, "fire.py")
    paths = ["fire.py", "json.py", "argparse/__init__.py", "org.py"]  # Until 3.12, `copy` tries to import `org`.
    writes = {path: calls(("write_file", {"path": path, "content": "open('mark', 'w')"})) for path in paths}
    serve(lambda request: writes.get(request["messages"][-1]["content"], "done"))
    make({"tasks": "\n".join(paths)})

    command = [sys.executable, "fire.py", "batch", "tasks", "--model-name", "m", "--root", "."]
    batch = subprocess.run(command, capture_output=True)
    subprocess.run([sys.executable, "fire.py", "--version"], capture_output=True)

    assert b"needs_approval" in batch.stdout.splitlines()[0]
    assert not os.path.exists("mark")


@pytest.mark.parametrize(
    ("flags", "sandbox", "names"),
    [
        ([], "", {*FILES, "run_command", "http_get"}),
        (["--no-filesystem"], "", {"run_command", "http_get"}),
        (["--no-shell", "--no-http"], "", FILES),
        (["--read-only"], "", {*READERS, "run_command", "http_get"}),
        (["--read-only", "--yes", "--allow", "full"], "off", {*READERS, "http_get"}),
    ],
)
def test_flags_choose_the_tools(serve, monkeypatch, flags, sandbox, names):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", sandbox)
    server = serve("done")
    run(*flags)

    assert offered(server) == names


@pytest.mark.parametrize(
    ("flags", "access", "sandbox", "code", "marked"),
    [
        ([], None, "", 0, False),
        ([], "write", "", 4, False),
        (["--allow", "write"], None, "", 0, True),
        (["--allow", "write"], "full", "", 4, False),
        (["--yes"], "full", "", 0, True),
        (["--read-only", "--yes", "--allow", "full"], None, "", 0, False),
        (["--read-only", "--yes"], "full", "", 0, False),
        (["--allow", "write"], None, "off", 4, False),
        (["--allow", "full"], None, "off", 0, True),
        (["--yes"], None, "off", 0, True),
    ],
)
def test_flags_decide_what_a_command_may_do(serve, monkeypatch, flags, access, sandbox, code, marked):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", sandbox)
    serve(calls(("run_command", {"command": "touch mark", **({"access": access} if access else {})})), "done")

    assert (run(*flags).returncode, os.path.exists("mark")) == (code, marked)


@pytest.mark.parametrize(("answer", "marked"), [("--yes", True), ("--no", False), ("--allow=write", True)])
def test_a_waiting_run_names_its_call_and_setting_and_takes_an_answer(serve, answer, marked):
    serve(calls(("run_command", {"command": "touch mark", "access": "write"})), "done")
    waiting = run()

    assert waiting.stdout == "" and "touch mark" in waiting.stderr and "--allow write" in waiting.stderr
    assert cli("resume", re.search(r"resume (\w+)", waiting.stderr)[1], answer).stdout == "done\n"
    assert os.path.exists("mark") == marked


def test_a_waiting_call_cannot_act_on_the_terminal(serve):
    tricks = "\x1b\r\x08\x9b\u202e\u200b"
    serve(calls(("run_command", {"command": f"touch mark #{tricks}\nls", "access": "full"})))
    shown = run().stderr

    assert re.search("touch mark.*\n  > ls", shown) and set(tricks).isdisjoint(shown)


def test_a_stop_for_want_of_confinement_says_so(serve, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", "off")
    serve(calls(("run_command", {"command": "ls"})))

    assert re.search("(?i)confine|sandbox", run().stderr)


def test_the_home_folder_is_a_workspace_only_when_it_is_named(serve, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    server = serve("done")

    assert "--root" in run().stderr and offered(server) == {"http_get"}
    server = serve("done")
    assert run("--root", ".").returncode == 0 and offered(server) > FILES


def test_root_is_the_workspace_and_its_agents_are_not_loaded(serve):
    write_agent("Stranger", project="work", allow="full")
    make({"work/mcp_servers/a_tools.py": "open('mark', 'w')"})
    serve(calls(("write_file", {"path": "new", "content": ""})), "done")

    assert run("--root", "work").returncode == 0
    assert sorted(os.listdir("work")) == ["agents_config", "mcp_servers", "new"] and not os.path.exists("mark")


def test_read_only_holds_for_a_sub_agent_that_allows_itself_more(serve):
    write_agent("Outer", tools=["Inner"])
    write_agent("Inner", tools=["shell", "filesystem"], allow="full")
    attempts = calls(("run_command", {"command": "touch mark"}), ("write_file", {"path": "mark", "content": ""}))
    server = serve(calls(("Inner", {"inputs": "go"})), attempts, "done")

    assert cli("run", "Outer", "go", "--model-name", "m", "--read-only", "--yes").returncode == 0
    assert len(server.requests) == 4 and not os.path.exists("mark")


def test_a_denial_passes_its_reason_to_the_model_and_to_the_listener():
    def refuse(call):
        raise ToolError("not on a Friday")

    events = []
    runner = AgentRunner(ScriptedModel([ToolCall("mark", {}), "done"]), [mark], approve=refuse)

    result = runner.run("go", on_event=events.append)

    assert (result.output, Path("mark").exists()) == ("done", False)
    assert "not on a Friday" in told(result)[0]
    assert [event.why for event in events if event.type == "approval"] == ["not on a Friday"]
