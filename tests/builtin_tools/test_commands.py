"""run_command: results, endings and clipping, confined or not."""

import os
import re
import shlex
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest

from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools
from support import calls, spawn, until
from support.builtin_calls import git, make, told, use


@pytest.fixture(params=["write", "full"])
def run(request):
    """Confined and unconfined commands are started in different ways."""
    return lambda command, **more: use("run_command", allow=request.param, command=command, **more)


def is_gone(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


def written_pid():
    return int(until(lambda: os.path.exists("pid") and Path("pid").read_text()))


def test_a_command_starts_in_the_root_without_input_and_gives_its_code_and_output(run, tmp_path):
    os.mkdir("work")
    result = run(r"pwd; cat; echo é > /dev/stderr; printf 'a\377b'; exit 3", root="work")

    assert result.startswith(f"exit code 3\n{tmp_path / 'work'}\né\na\ufffdb")


@pytest.mark.parametrize("allow", ["write", "full"])
@pytest.mark.parametrize(
    ("command", "failed"),
    [("exit 0", False), ("echo 'error: only a word'", False), ("exit 1", True), ("exit 70", True), ("kill $$", True)],
)
def test_a_command_has_failed_if_its_exit_code_is_not_zero(allow, command, failed):
    model = ScriptedModel([ToolCall("run_command", {"command": command}), "done"])
    events = []

    AgentRunner(model, builtin_tools(".", allow=allow)).run("go", on_event=events.append)

    (finished,) = [event for event in events if event.type == "tool_finished"]
    assert finished.content.startswith("exit code ")
    assert finished.failed is failed


def test_a_pipeline_ends_quietly_when_its_reader_does(run):
    assert run("yes | head -1") == "exit code 0\ny\n"


def test_a_background_child_neither_holds_the_call_nor_outlives_it(run):
    assert run("sleep 600 & echo $! > pid; echo started") == "exit code 0\nstarted\n"
    until(lambda: is_gone(written_pid()))


def test_a_child_that_leaves_the_group_does_not_hold_the_call():
    command = "setsid sh -c 'echo $$ > pid; exec sleep 600' & until [ -s pid ]; do sleep 0.01; done; echo started"
    try:
        assert use("run_command", allow="write", command=command) == "exit code 0\nstarted\n"
    finally:
        if not is_gone(written_pid()):
            os.kill(written_pid(), 9)


def test_cancelling_kills_the_group_and_keeps_the_output(run):
    cancel = threading.Event()
    threading.Thread(target=lambda: (written_pid(), cancel.set())).start()
    result = run("trap '' TERM; echo so-far; sleep 600 & echo $! > pid; wait", cancel=cancel)

    assert re.match(r"(?s)error:.*cancelled.*so-far", result)
    until(lambda: is_gone(written_pid()))


def test_a_time_out_kills_the_group_and_keeps_the_output(run):
    for timeout in (0.15, 2, 20):  # A busy machine may not get as far as the echo.
        result = run("trap '' TERM; echo so-far; sleep 600 & echo $! > pid; echo waiting; wait", timeout=timeout)
        if "waiting" in result:
            break

    assert re.match(r"(?s)error:.*timed out.*so-far", result)
    until(lambda: is_gone(written_pid()))


def test_a_command_does_not_outlive_a_killed_runner(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    serve(calls(("run_command", {"command": "sleep 600 & echo $! > pid; wait"})))
    with spawn("run", "wait a bit", "--model-name", "m", "--allow", "write") as process:
        try:
            pid = written_pid()
        finally:
            process.kill()

    until(lambda: is_gone(pid))


def test_long_output_keeps_its_head_and_tail_in_little_memory():
    tracemalloc.start()
    try:
        result = use("run_command", command="echo first; yes | head -c 30000000; echo last")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert re.fullmatch(r"(?s)exit code 0\nfirst\n.*left out.*grep.*last\n", result)
    assert len(result) < 31_000 and peak < 3_000_000


@pytest.mark.parametrize("command", ["echo \0", "echo " + "x" * 200_000], ids=["null", "too long"])
def test_a_command_that_cannot_start_is_an_error_without_a_traceback(run, command):
    result = run(command)

    assert re.search("null|too long", result) and "Traceback" not in result


@pytest.mark.parametrize("arguments", [{"timeout": 0}, {"timeout": 10**6}, {"access": "root"}])
def test_wrong_arguments_run_nothing(arguments):
    result = use("run_command", allow="full", command="touch a", **arguments)

    assert re.match(f"error:.*{next(iter(arguments))}", result)
    assert not os.listdir()


def test_commands_leave_no_descriptors_or_temporary_folders_behind():
    use("run_command", command="true")
    before = len(os.listdir("/proc/self/fd"))
    scratch = use("run_command", command="cd $TMPDIR; mkdir a; touch a/b; chmod 0 a; pwd").split("\n")[1]

    assert os.path.isabs(scratch) and not os.path.exists(scratch)
    until(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_a_model_fixes_a_failing_test_by_search_edit_and_pytest(monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    make({"fire.py": "def embers(n):\r\n    return n + 2\r\n", ".gitignore": "build/\n", "build/fire.py": "def embers"})
    make({"test_fire.py": "from fire import embers\n\ndef test_embers():\n    assert embers(3) == 30\n"})
    make({"pytest.ini": "[pytest]\n"})
    git("init")
    check = {"command": f"{shlex.quote(sys.executable)} -m pytest -q --tb=line"}
    steps = [
        ToolCall("run_command", check),
        ToolCall("search_files", {"pattern": "def embers"}),
        ToolCall("edit_file", {"path": "fire.py", "old": "    return n + 2\n", "new": "    return n * 10\n"}),
        ToolCall("run_command", check),
    ]

    result = AgentRunner(ScriptedModel([*steps, "fixed"]), builtin_tools(".", allow="write")).run("Fix the test.")

    failing, found, _, passing = told(result)
    assert failing.startswith("exit code 1") and "1 failed" in failing
    assert found == "fire.py:1:def embers(n):"
    assert passing.startswith("exit code 0") and "1 passed" in passing
    assert Path("fire.py").read_bytes() == b"def embers(n):\r\n    return n * 10\r\n"
