"""Ctrl-C and timeouts end every kind of wait, and a command takes its children with it."""

import threading
from pathlib import Path

from support import calls, spawn, until
from support.builtin_calls import make, use
from windows.programs import FAMILY, PATIENCE, has_ended, on_a_console

RUN = ["run", "hi", "--model-name", "m", "--allow", "full"]


def test_ctrl_c_ends_a_run_that_waits_and_says_how_to_go_on(waiting):
    process = on_a_console(*RUN)
    until(waiting)

    out, err = process.communicate(timeout=PATIENCE)

    assert (process.returncode, out) == (130, ""), err
    assert "To go on" in err
    assert "Traceback" not in err


def test_the_timeout_ends_a_run_that_waits(waiting):
    process = spawn(*RUN, "--timeout", 2)

    out, err = process.communicate(timeout=PATIENCE)

    assert (process.returncode, out) == (3, ""), err
    assert "timeout" in err


def test_a_cancelled_command_is_dead_with_its_children():
    make({"family.py": FAMILY})
    cancel = threading.Event()
    threading.Thread(target=lambda: until(Path("child.pid").exists) and cancel.set()).start()

    use("run_command", allow="full", command="python family.py", cancel=cancel)

    assert has_ended("parent")
    assert has_ended("child")


def test_a_command_that_runs_out_of_time_is_killed():
    make({"family.py": FAMILY})

    result = use("run_command", allow="full", command="python family.py", timeout=1)

    assert "was killed" in result


def test_a_command_that_has_ended_leaves_no_child():
    make({"family.py": FAMILY})

    result = use("run_command", allow="full", command="python family.py leave")

    assert result.startswith("exit code 0")
    assert has_ended("child")


def test_a_command_ends_with_a_runner_that_is_killed(serve):
    make({"family.py": FAMILY})
    serve(calls(("run_command", {"command": "python family.py"})))

    with spawn(*RUN) as process:
        until(Path("child.pid").exists)
        process.kill()

    assert has_ended("parent")
    assert has_ended("child")
