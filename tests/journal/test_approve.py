"""`resume --approve` approves the calls that were shown, and no later one."""

import json
import shlex
from pathlib import Path

import pytest

from support import calls, cli, write_agent


def guarded(name):
    return ("write_file", {"path": f".github/{name}", "content": "on: push"})


def run_id():
    return json.loads(cli("runs", "--json", "--limit", 1).stdout)["run_id"]


def written():
    return sorted(path.name for path in Path().glob(".github/*"))


def test_the_hint_can_be_pasted_and_approves_the_call(serve):
    serve(calls(guarded("one")), "done")
    Path("my project").mkdir()
    stopped = cli("run", "go", "--project", "my project")

    (hint,) = [line for line in stopped.stderr.splitlines() if " resume " in line and "--approve" in line]
    words = shlex.split(hint[hint.index(" resume ") :])

    assert "--yes" not in hint
    assert cli(*words).stdout == "done\n"
    assert Path(".github/one").exists()


@pytest.mark.parametrize("nested", [False, True], ids=["agent", "sub-agent"])
def test_the_call_shown_is_approved_and_a_later_one_waits(serve, nested):
    delegation = [calls(("Writer", {"inputs": "write"}))] * nested
    serve(*delegation, calls(guarded("one")), calls(guarded("two")), "done")
    write_agent("Writer", tools=["filesystem"])
    write_agent("Boss", tools=["Writer"])
    first = cli("run", "Boss" if nested else "Writer", "write")

    second = cli("resume", run_id(), "--approve")

    assert ".github/one" in first.stderr
    assert (second.returncode, written()) == (4, ["one"])
    assert ".github/two" in second.stderr
    assert cli("resume", run_id(), "--approve").stdout == "done\n"
    assert written() == ["one", "two"]


def test_of_one_turns_calls_only_those_shown_are_approved(serve):
    serve(calls(guarded("one"), guarded("two")), "done")
    stopped = cli("run", "go")

    cli("resume", run_id(), "--approve")

    assert written() == [name for name in ("one", "two") if f".github/{name}" in stopped.stderr]
    assert "one" in written()


def test_a_later_call_with_the_same_id_and_arguments_waits(serve):
    serve(calls(("run_command", {"command": "echo x >> marks", "access": "write"})))
    cli("run", "go")

    assert cli("resume", run_id(), "--approve").returncode == 4
    assert Path("marks").read_text() == "x\n"


def test_a_run_that_waits_for_nothing_gets_no_approval_in_advance(serve):
    serve(calls(("list_dir", {})), calls(guarded("one")), "done")
    cli("run", "go", "--max-turns", 1)

    assert cli("resume", run_id(), "--approve", "--max-turns", 9).returncode in (2, 4)
    assert written() == []


def test_approve_together_with_no_is_a_usage_error(serve):
    serve(calls(guarded("one")), "done")
    cli("run", "go")

    assert cli("resume", run_id(), "--approve", "--no").returncode == 2
    assert written() == []
