"""`undo` takes back what the file tools did, and nothing that anyone else did."""

import json
import os
from pathlib import Path

import pytest

from prometheus import AgentRunner, Journal, JournalError, ScriptedModel, ToolCall, builtin_tools
from support import calls, cli
from support.conversations import read, write


def by_hand(path: str, content: str) -> None:
    Path(path).write_text(content)


def run(*steps, tools=()):
    """Make these calls, a turn each, and return the run's id."""
    with Journal(".prometheus/journal.db") as journal:
        offered = [builtin_tools(".", shell=False, http=False), *tools]
        result = AgentRunner(ScriptedModel([*steps, "done"]), offered, journal=journal).run("go")
    assert not [each.content for each in result.messages if each.role == "tool" and each.content.startswith("error")]
    return result.run_id


def tree():
    paths = (path for path in Path().rglob("*") if path.parts[0] != ".prometheus")
    return {str(path): (path.stat().st_mode, path.is_file() and path.read_bytes()) for path in paths}


def test_undo_puts_back_bytes_and_modes_and_removes_what_was_created():
    Path("script.sh").write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\n")
    Path("script.sh").chmod(0o750)
    Path("notes").write_bytes(b"\xc3\xa9\r\n")
    Path("empty").touch()
    Path("was empty").mkdir()
    before = tree()
    run_id = run(
        ToolCall("edit_file", {"path": "script.sh", "old": "one", "new": "1"}),
        ToolCall("edit_file", {"path": "script.sh", "old": "two", "new": "2"}),
        read("notes"),
        [write("notes", "text"), write("empty", "full"), write("was empty/Zoë.txt", "")],
        [write("new/deep/a", "a"), write("new/b", "b"), write("new/deep/c", "c")],
        write("new/deep/a", "again"),
    )

    done = cli("undo", run_id[:6])

    assert (done.returncode, tree()) == (0, before)
    assert len(done.stdout.splitlines()) == 7
    assert (cli("undo", run_id).returncode, tree()) == (0, before)


@pytest.mark.parametrize("existed", [True, False])
def test_file_changed_since_is_named_and_left_alone(existed):
    if existed:
        Path("mine").write_text("old")
    run_id = run(*[read("mine")] * existed, write("mine", "the model's"), write("other", "the model's"))
    Path("mine").write_text("my work")

    done = cli("undo", run_id)

    assert done.returncode == 3
    assert "mine: left alone" in done.stdout
    assert (Path("mine").read_text(), Path("other").exists()) == ("my work", False)


@pytest.mark.parametrize(
    "make", [lambda path: None, os.mkdir, lambda path: os.symlink("twin", path)], ids=["deleted", "folder", "link"]
)
def test_file_deleted_or_replaced_since_is_left_alone(make):
    Path("file").write_text("old")
    Path("twin").write_text("new")
    run_id = run(read("file"), write("file", "new"))
    os.remove("file")
    make("file")
    before = tree()

    assert (cli("undo", run_id).returncode, tree()) == (3, before)


def test_file_that_the_user_set_back_to_one_of_the_runs_drafts_is_left_alone():
    run_id = run(write("file", "first draft"), write("file", "second draft"))
    Path("file").write_text("first draft")

    assert cli("undo", run_id).returncode == 3
    assert Path("file").read_text() == "first draft"


def test_change_by_another_hand_between_two_writes_survives():
    Path("file").write_text("old")
    meddle = ToolCall("by_hand", {"path": "file", "content": "my work"})
    run_id = run(read("file"), write("file", "one"), meddle, read("file"), write("file", "two"), tools=[by_hand])

    done = cli("undo", run_id)

    assert Path("file").read_text() == "my work"
    assert "something else" in done.stdout


def test_new_folder_stays_if_it_holds_other_files():
    run_id = run(write("new/theirs", "x"))
    Path("new/mine").touch()

    assert cli("undo", run_id).returncode == 0
    assert os.listdir("new") == ["mine"]


def test_write_through_a_link_is_undone_in_its_target():
    Path("target").write_text("old")
    os.symlink("target", "link")

    cli("undo", run(read("link"), write("link", "new")))

    assert (Path("target").read_text(), Path("link").is_symlink()) == ("old", True)


def test_runs_are_undone_from_the_newest_back():
    Path("file").write_text("0")
    first, second = run(read("file"), write("file", "1")), run(read("file"), write("file", "2"))

    assert [cli("undo", each).returncode for each in (first, second, first)] == [3, 0, 0]
    assert Path("file").read_text() == "0"


def test_undo_covers_sub_agents():
    helper = AgentRunner(ScriptedModel([write("file", "x"), "done"]), [builtin_tools(".")], name="helper")
    run_id = run(ToolCall("helper", {"inputs": "write"}), tools=[helper])

    assert Journal(".prometheus/journal.db").undo(run_id) == {Path("file").resolve(): "removed"}
    assert tree() == {}


def test_undo_covers_both_halves_of_a_resumed_run(serve):
    serve(*(calls(("edit_file", {"path": "file", "old": old, "new": new})) for old, new in ("01", "12")), "done")
    Path("work").mkdir()
    Path("work/file").write_text("0")
    cli("run", "do it", "--root", "work", "--max-turns", 1)
    run_id = json.loads(cli("runs", "--json").stdout)["run_id"]
    cli("resume", run_id, "--max-turns", 3)
    assert Path("work/file").read_text() == "2"

    assert cli("undo", run_id).returncode == 0
    assert Path("work/file").read_text() == "0"


def test_undo_in_a_project_that_has_moved_does_not_pass_for_done(monkeypatch, tmp_path):
    Path("old").mkdir()
    monkeypatch.chdir("old")
    run_id = run(write("file", "x"))
    (tmp_path / "old").rename(tmp_path / "new")

    done = cli("undo", run_id)

    assert done.returncode != 0 or not Path("file").exists()


def test_run_that_is_still_going_cannot_be_undone():
    journal = Journal("journal.db")

    def undo(event):
        if event.type == "tool_finished":
            with pytest.raises(JournalError, match="running"):
                journal.undo(event.run_id)

    model = ScriptedModel([write("file", "x"), "done"])
    AgentRunner(model, [builtin_tools(".", shell=False)], journal=journal).run("go", on_event=undo)

    assert Path("file").exists()


def test_undo_says_when_there_is_nothing_to_do():
    done = cli("undo", run())

    assert (done.returncode, done.stdout) == (0, "")
    assert "no file" in done.stderr
