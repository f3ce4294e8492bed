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
from support.sandboxes import HOLD, all_are_dead


@pytest.fixture(params=["namespaces", "Landlock", "unconfined"])
def allow(request, monkeypatch):
    """A level at which commands may write. Each of the three starts them in its own way."""
    if request.param == "Landlock":
        monkeypatch.setenv("PROMETHEUS_SANDBOX", "landlock")
    return "full" if request.param == "unconfined" else "write"


@pytest.fixture
def run(allow):
    return lambda command, **more: use("run_command", allow=allow, command=command, **more)


def test_a_command_starts_in_the_root_without_input_and_gives_its_code_and_output(run, tmp_path):
    os.mkdir("work")
    result = run(r"pwd; cat; echo é > /dev/stderr; printf 'a\377b'; exit 3", root="work")

    assert result.startswith(f"exit code 3\n{tmp_path / 'work'}\né\na\ufffdb")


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


def test_commands_are_run_by_bash(run):
    make({"settings": "names=(a b)"})

    assert run("source settings; [[ ${names[1]} == b ]] && cat <(echo {1..3})") == "exit code 0\n1 2 3\n"


CHILDREN = {
    "child": "sh -c 'touch started; exec sleep 30'",
    "timeout": "timeout 30 sh -c 'touch started; exec sleep 30'",
    "setsid": "setsid sh -c 'touch started; exec sleep 30'",
    "daemon": "(setsid nohup sh -c 'touch started; exec sleep 30' >/dev/null 2>&1 &)",
    "bare daemon": "(env -i setsid /bin/sh -c ': > started; exec /bin/sleep 30' >/dev/null 2>&1 &)",
    "job": "set -m; sh -c 'touch started; exec sleep 30'",
}
AWAIT_START = "until [ -e started ]; do sleep 0.01; done"


def test_a_background_child_neither_holds_the_call_nor_outlives_it(run):
    assert run(f"{HOLD}; sleep 30 & echo started") == "exit code 0\nstarted\n"
    until(all_are_dead)


def test_a_child_that_leaves_the_group_neither_holds_the_call_nor_outlives_it(run):
    assert run(f"{HOLD}; {CHILDREN['setsid']} & {AWAIT_START}; echo started") == "exit code 0\nstarted\n"
    until(all_are_dead)


@pytest.mark.parametrize("child", CHILDREN.values(), ids=CHILDREN)
def test_cancelling_kills_all_that_was_started_and_keeps_the_output(run, child):
    cancel = threading.Event()
    threading.Thread(target=lambda: (until(Path("started").exists), cancel.set())).start()
    result = run(f"trap '' TERM; {HOLD}; echo so-far; {child} & sleep 30", cancel=cancel)

    assert re.match(r"(?s)error:.*cancelled.*so-far", result)
    until(all_are_dead, 5)


def test_a_time_out_kills_all_that_was_started_and_keeps_the_output(run):
    script = f"trap '' TERM; {HOLD}; echo so-far; {CHILDREN['daemon']}; {AWAIT_START}; echo waiting; sleep 30"
    for timeout in (0.2, 2, 20):  # A busy machine may not get as far as the echo.
        result = run(script, timeout=timeout)
        if "waiting" in result:
            break

    assert re.match(r"(?s)error:.*timed out.*so-far", result)
    until(all_are_dead, 5)


def test_a_command_does_not_outlive_a_killed_runner(serve, allow, tmp_path, monkeypatch):
    os.mkdir("scratch")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    serve(calls(("run_command", {"command": f"{HOLD}; {CHILDREN['setsid']} & sleep 30"})))
    with spawn("run", "wait a bit", "--model-name", "m", "--allow", allow) as process:
        try:
            until(Path("started").exists)
        finally:
            process.kill()

    until(all_are_dead)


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


@pytest.mark.parametrize("command", ["touch a", "mkdir a | cat"])
def test_more_access_is_suggested_after_a_refusal(command):
    assert "`access`" in use("run_command", command=command)
