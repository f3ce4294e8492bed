"""`undo` does not cover commands, and says so if the run had any that could write."""

from pathlib import Path

import pytest

from prometheus import Journal
from support import calls, cli, write_agent
from support.conversations import command, converse, write

WRITE = calls(("write_file", {"path": "a", "content": "new"}))


def running(**arguments):
    return calls(("run_command", {"command": "echo hello", **arguments}))


def undone():
    """The exit code of `undo`, and whether it speaks of commands. It must have removed the file."""
    done = cli("undo", "last")
    assert not Path("a").exists()
    return done.returncode, "commands may have changed" in done.stdout


@pytest.mark.parametrize(
    ("call", "flags"),
    [(running(), ["--allow", "write"]), (running(), ["--allow", "full"]), (running(access="write"), ["--yes"])],
    ids=["write", "full", "approved"],
)
def test_after_a_command_that_could_write_the_files_are_put_back_and_the_code_is_3(serve, call, flags):
    serve(WRITE, call, "done")
    assert cli("run", "go", *flags).returncode == 0

    assert undone() == (3, True)
    assert undone() == (3, True)


def test_a_run_of_only_commands_is_not_reported_as_undone(serve):
    serve(running(), "done")
    cli("run", "go", "--allow", "write")

    assert undone() == (3, True)


def test_a_sub_agents_command_counts(serve):
    serve(WRITE, calls(("Kid", {"inputs": "go"})), running(), "done")
    write_agent("Boss", tools=["filesystem", "Kid"])
    write_agent("Kid", tools=["shell"], allow="write")
    assert cli("run", "Boss", "go").returncode == 0

    assert undone() == (3, True)


def test_without_a_sandbox_any_command_counts(serve, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", "off")
    serve(WRITE, running(), "done")
    cli("run", "go", "--yes")

    assert undone() == (3, True)


def test_a_command_that_could_only_read_does_not_count(serve):
    server = serve(WRITE, running(), "done")
    cli("run", "go")

    assert "hello" in server.requests[-1]["messages"][-1]["content"]
    assert undone() == (0, False)


def test_a_command_that_was_denied_does_not_count(serve):
    serve(WRITE, running(access="write"), "done")
    cli("run", "go")

    assert cli("resume", "last", "--no").stdout == "done\n"
    assert undone() == (0, False)


@pytest.mark.parametrize(("level", "outcome"), [("read", (0, False)), ("write", (3, True))])
def test_a_check_counts_if_it_could_write(serve, level, outcome):
    serve(WRITE, "done")
    assert cli("run", "go", "--until", "exit 0", "--allow", level).returncode == 0

    assert undone() == outcome


def test_the_library_lists_the_workspace_as_left_alone():
    with Journal("journal.db") as journal:
        run_id = converse(write("a", "new"), command("touch b"), allow="write", journal=journal).run_id

        report = journal.undo(run_id)

    assert [path for path, outcome in report.items() if outcome.startswith("left alone")] == [Path.cwd()]
    assert (Path("a").exists(), Path("b").exists()) == (False, True)
