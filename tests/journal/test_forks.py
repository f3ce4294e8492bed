"""A journal that was opened before a fork keeps the runs of every process."""

import os
import subprocess
import sys

import pytest

from prometheus import Journal
from support import REPO

PRELUDE = """
import os, signal, sys, threading
from prometheus import *

journal = Journal("journal.db")
runner = AgentRunner(EchoModel(), journal=journal)

def fork(work):
    if not (pid := os.fork()):
        signal.alarm(20)  # A deadlock must not outlive the test.
        work()
        os._exit(0)
    return pid

def runs(name, count=5):
    for n in range(count):
        runner.run(f"{name} {n}")
"""


def play(script):
    """Run a program until all its processes have ended. Gives the status of each run, by its prompt."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PRELUDE + script]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": str(REPO)}, capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
    with Journal("journal.db") as journal:
        return {run["prompt"]: run["status"] for run in journal.runs()}


def completed(*names, count=5):
    return {f"{name} {n}": "completed" for name in names for n in range(count)}


PARENT_LEAVES = """
runs("parent")
(has_begun, begin), (has_left, alive) = os.pipe(), os.pipe()

def child():
    os.close(alive)
    runs("early")
    os.close(begin)
    os.read(has_left, 1)
    runs("late")

fork(child)
os.close(begin)
os.read(has_begun, 1)
"""


@pytest.mark.parametrize("ending", ["journal.close()", "os._exit(0)"])
def test_a_child_that_outlives_its_parent_loses_no_run(ending):
    assert play(PARENT_LEAVES + ending) == completed("parent", "early", "late")


def test_a_child_that_exits_first_takes_nothing_of_its_parents_along():
    script = """
runs("before")
os.waitpid(fork(lambda: (runs("child"), journal.close(), sys.exit())), 0)
runs("after")
os._exit(0)
"""

    assert play(script) == completed("before", "child", "after")


def test_children_that_are_forked_while_threads_write_neither_hang_nor_lose_a_run():
    script = """
threads = [threading.Thread(target=runs, args=(name, 20)) for name in "abc"]
for thread in threads:
    thread.start()
children = [fork(lambda: runs(name)) for name in "uvwxyz"]
assert [os.waitpid(pid, 0)[1] for pid in children] == [0] * 6
"""

    assert play(script) == completed(*"abc", count=20) | completed(*"uvwxyz")


def test_a_run_stays_its_parents_when_a_tool_forks():
    script = """
def child():
    assert next(journal.runs())["status"] == "running"
    runs("child")

def split() -> str:
    "Fork."
    return f"{os.waitpid(fork(child), 0)[1]} {list(journal.runs())[-1]['status']}"

result = AgentRunner(ScriptedModel([ToolCall("split", {}), "done"]), [split], journal=journal).run("parent")
assert result.messages[-2].content == "0 running", result.messages[-2].content
"""

    assert play(script) == {"parent": "completed"} | completed("child")
