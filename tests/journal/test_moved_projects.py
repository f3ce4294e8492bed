"""`undo` and `resume` act on the project in which they are run."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from prometheus import Journal
from support import calls, cli, write_agent
from support.builtin_calls import make
from support.conversations import converse, edit, write
from support.stored_journals import journal_v1

EDIT = calls(("edit_file", {"path": "src/a", "old": "old", "new": "new"}))
CREATE = calls(("write_file", {"path": "made/b", "content": "new"}))
UNDONE, DONE, HALF_DONE = {"src/a": "old"}, {"src/a": "new", "made/b": "new"}, {"src/a": "new"}


def files(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file() and ".prometheus" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_text() for path in paths}


@pytest.fixture
def inside(tmp_path, monkeypatch):
    """Run the command line in a folder."""

    def run(folder, *words):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path / folder)
            return cli(*words)

    return run


@pytest.fixture
def start(serve, inside):
    """Edit a file and create another in the project `app`. Gives the run's id."""

    def run(*flags, root="app"):
        serve(EDIT, CREATE, "done")
        Path("app").mkdir()
        make(UNDONE, root)
        inside("app", "run", "go", *flags)
        return json.loads(inside("app", "runs", "--json").stdout)["run_id"]

    return run


@pytest.mark.parametrize("copy", ["app-2", "deep/er/Zoë's app", "app/backup"])
def test_undo_in_a_copy_changes_only_the_copy(start, inside, copy):
    run_id = start()
    shutil.copytree("app", "staged")
    shutil.copytree("staged", copy)

    assert inside(copy, "undo", run_id).returncode == 0
    assert files(copy) == UNDONE
    assert DONE.items() <= files("app").items()


def test_the_original_can_be_undone_after_its_copy(start, inside):
    run_id = start()
    shutil.copytree("app", "copy")
    inside("copy", "undo", run_id)

    assert inside("app", "undo", run_id).returncode == 0
    assert files("app") == UNDONE


def test_undo_follows_the_project_flag_not_the_current_folder(start, inside):
    run_id = start()
    shutil.copytree("app", "copy")

    inside("app", "undo", run_id, "--project", "../copy")

    assert (files("app"), files("copy")) == (DONE, UNDONE)


@pytest.mark.parametrize("link", [False, True], ids=["gone", "linked from the old place"])
def test_undo_works_after_a_move(start, inside, link):
    run_id = start()
    Path("app").rename("moved")
    if link:
        Path("app").symlink_to("moved")

    assert inside("moved", "undo", run_id).returncode == 0
    assert files("moved") == UNDONE
    assert not Path("moved/made").exists()


@pytest.mark.parametrize("root", ["", "work"], ids=["the project", "a subfolder"])
def test_resume_in_a_copy_changes_only_the_copy(start, inside, root):
    run_id = start("--max-turns", 1, "--root", root or ".", root=Path("app", root))
    shutil.copytree("app", "copy")

    assert inside("copy", "resume", run_id, "--max-turns", 9).stdout == "done\n"
    assert (files(Path("app", root)), files(Path("copy", root))) == (HALF_DONE, DONE)


def test_a_run_that_went_on_after_a_move_is_undone_whole_after_another(start, inside):
    run_id = start("--max-turns", 1)
    Path("app").rename("second")
    inside("second", "resume", run_id, "--max-turns", 9)
    Path("second").rename("third")

    assert inside("third", "undo", run_id).returncode == 0
    assert files("third") == UNDONE


def test_a_file_that_was_edited_before_and_after_a_move_is_undone_to_its_first_text(serve, inside):
    serve(EDIT, calls(("edit_file", {"path": "src/a", "old": "new", "new": "newer"})), "done")
    make(UNDONE, "app")
    inside("app", "run", "go", "--max-turns", 1)
    run_id = json.loads(inside("app", "runs", "--json").stdout)["run_id"]
    Path("app").rename("moved")
    inside("moved", "resume", run_id, "--max-turns", 9)

    assert inside("moved", "undo", run_id).returncode == 0
    assert files("moved") == UNDONE


def test_undo_in_a_copy_leaves_a_workspace_outside_the_project_alone(start, inside):
    run_id = start("--root", "../work", root="work")
    shutil.copytree("app", "copy")

    done = inside("copy", "undo", run_id)

    assert done.returncode == 3
    assert "left alone" in done.stdout and "--project" in done.stdout
    assert files("work") == DONE


def test_resume_in_a_copy_asks_which_workspace_if_it_was_outside_the_project(start, inside):
    run_id = start("--root", "../work", "--max-turns", 1, root="work")
    shutil.copytree("app", "copy")
    shutil.copytree("work", "work-2")

    refused = inside("copy", "resume", run_id, "--max-turns", 9)
    done = inside("copy", "resume", run_id, "--max-turns", 9, "--root", "../work-2")

    assert (refused.returncode, done.returncode) == (2, 0)
    assert "--root" in refused.stderr and "--project" in refused.stderr
    assert (files("work"), files("work-2")) == (HALF_DONE, DONE)


def test_a_moved_project_keeps_its_workspace_outside(start, inside):
    run_id = start("--root", "../work", root="work")
    Path("app").rename("moved")

    assert inside("moved", "undo", run_id).returncode == 0
    assert files("work") == UNDONE


def test_undo_in_a_copy_does_not_follow_a_link_back_into_the_original(start, inside, tmp_path):
    run_id = start()
    shutil.copytree("app", "copy", ignore=shutil.ignore_patterns("src"))
    Path("copy/src").symlink_to(tmp_path / "app/src")

    inside("copy", "undo", run_id)

    assert files("app") == DONE


@pytest.mark.parametrize("words", [["undo"], ["resume", "--max-turns", 9]], ids=["undo", "resume"])
def test_with_state_elsewhere_a_copy_must_say_which_project_is_meant(start, inside, words, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_STATE", str(tmp_path / "state"))
    run_id = start("--max-turns", 1)
    shutil.copytree("app", "copy")

    refused = inside("copy", *words, run_id)

    assert refused.returncode == 2
    assert "--project" in refused.stderr
    assert (files("app"), files("copy")) == (HALF_DONE, HALF_DONE)

    assert inside("copy", *words, run_id, "--project", ".").returncode == 0
    assert (files("app"), files("copy")) == (HALF_DONE, UNDONE if words == ["undo"] else DONE)


def test_with_state_elsewhere_undo_from_an_unrelated_folder_needs_the_project(start, inside, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_STATE", str(tmp_path / "state"))
    run_id = start()
    make({"unrelated/notes": ""})

    assert "--project" in inside("unrelated", "undo", run_id).stderr
    assert files("app") == DONE
    assert inside("unrelated", "undo", run_id, "--project", "../app").returncode == 0
    assert files("app") == UNDONE


@pytest.mark.parametrize("database", ["runs.db", ".prometheus/journal.db"])
@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move], ids=["copied", "moved"])
def test_a_librarys_undo_follows_its_journal(database, carry):
    make(UNDONE, "app")
    with Journal(Path("app", database)) as journal:
        run_id = converse(edit("src/a", "old", "new"), write("made/b", "new"), root="app", journal=journal).run_id
    carry("app", "other")

    with Journal(Path("other", database)) as journal:
        journal.undo(run_id)

    assert Path("other/src/a").read_text() == "old"
    assert not Path("other/made").exists()
    assert carry is shutil.move or Path("app/src/a").read_text() == "new"


@pytest.fixture
def stored(tmp_path):
    """The project `app` with runs in format 1, of which a1 wrote notes.txt and c3 waits; and a copy of it."""
    make({"app/notes.txt": "fire"})
    write_agent("Scribe", project="app", tools=["filesystem"])
    Path("app/.prometheus").mkdir(0o700)
    Path("app/.prometheus/journal.db").touch(0o600)
    script = journal_v1().replace('"/project"', json.dumps(str(tmp_path / "app")))
    script = script.replace(b"/project".hex().upper(), bytes(tmp_path / "app").hex())
    with closing(sqlite3.connect("app/.prometheus/journal.db")) as connection:
        connection.executescript(script)
    shutil.copytree("app", "copy")


def test_a_run_in_format_1_is_undone_in_the_copy(stored, inside):
    assert inside("copy", "undo", "a1").returncode == 0
    assert (Path("app/notes.txt").exists(), Path("copy/notes.txt").exists()) == (True, False)


def test_a_run_in_format_1_is_undone_in_the_copy_by_the_library(stored):
    with Journal("copy/.prometheus/journal.db") as journal:
        journal.undo("a1a1")

    assert (Path("app/notes.txt").exists(), Path("copy/notes.txt").exists()) == (True, False)


def test_a_run_in_format_1_goes_on_in_the_copy(stored, inside, serve):
    assert inside("copy", "resume", "c3", "--approve", "--base-url", serve("done").url).returncode == 0
    assert (Path("app/.github").exists(), Path("copy/.github").exists()) == (False, True)
