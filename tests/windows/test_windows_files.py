"""The file guards know every name that Windows gives a file, and lock files are cleared away."""

import ctypes
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import calls, cli, spawn
from support.builtin_calls import make, use
from windows.programs import PATIENCE

SECRETS = [
    ".env.",
    ".env ",
    ".env. .",
    ".ENV",
    ".env::$DATA",
    "sub\\.Env.",
    "sub.\\.env",
    "ID_RSA.",
    ".prometheus.\\token",
    ".PROMETHEUS\\token ",
]
RUNS_LATER = [
    ".git.\\hooks\\pre-commit",
    ".git\\hooks\\pre-commit ",
    ".GIT\\config",
    ".git\\config.",
    "Agents_Config\\A\\config.json",
    "mcp_servers.\\new_tools.py",
    ".GitHub.\\workflows\\ci.yml",
]


@pytest.mark.parametrize("path", SECRETS)
def test_a_secret_file_is_refused_in_any_spelling(path):
    make({".env": "hush", "sub/.env": "hush", "id_rsa": "hush", ".prometheus/token": "hush"})

    assert re.match("error:.*secret", use("read_file", approve=bool, path=path))
    assert re.match("error:.*secret", use("write_file", approve=bool, path=path, content="lost"))
    assert "hush" not in use("search_files", pattern="h.sh", path=path)


@pytest.mark.parametrize("path", RUNS_LATER)
def test_writing_what_runs_later_needs_approval_in_any_spelling(path):
    make({".git/config": "", ".git/hooks/sample": "", "mcp_servers/old_tools.py": ""})

    assert use("write_file", path=path, content="new").startswith("needs_approval")


def test_a_space_after_a_protected_folder_s_name_does_not_open_it():
    make({".git/hooks/sample": ""})

    result = use("write_file", path=".git \\hooks\\pre-commit", content="new")

    assert result.startswith(("needs_approval", "error"))
    assert os.listdir(".git/hooks") == ["sample"]


def short_name(path):
    """The 8.3 name, such as PROMET~1."""
    name = ctypes.create_unicode_buffer(260)
    assert ctypes.windll.kernel32.GetShortPathNameW(path, name, len(name))
    return name.value


def test_a_short_name_does_not_get_past_the_guards():
    make({".env": "hush", ".prometheus/token": "hush", "mcp_servers/old_tools.py": ""})

    assert re.match("error:.*secret", use("read_file", path=short_name(".env")))
    assert re.match("error:.*secret", use("read_file", path=short_name(".prometheus/token")))
    assert use("write_file", path=short_name("mcp_servers") + "/new.py", content="").startswith("needs_approval")


def test_a_search_passes_over_a_secret_file_in_capitals():
    make({"sub/.ENV": "hush", "plain": "hush"})

    assert use("search_files", pattern="hush") == "plain:1:hush"


@pytest.mark.parametrize(
    "path", ["..\\outside", "..\\WORK-2\\a", "sub\\..\\..\\outside.", "{}\\outside", "\\\\?\\{}\\outside"]
)
def test_a_path_outside_the_root_is_refused_in_any_spelling(tmp_path, path):
    make({"outside": "hush", "work-2/a": "hush", "work/sub/a": ""})

    assert re.match("error:.*outside the", use("read_file", "work", path=path.format(tmp_path)))


def test_an_ordinary_file_is_found_in_any_spelling(tmp_path):
    make({"sub/note.txt": "text"})

    for path in ("sub\\note.txt", "SUB/Note.TXT", "sub/note.txt.", str(tmp_path / "sub/note.txt").upper()):
        assert use("read_file", path=path) == "text", path


def test_the_home_folder_is_a_workspace_only_when_it_is_named(serve, monkeypatch, tmp_path):
    serve("fine")
    monkeypatch.setenv("USERPROFILE", str(tmp_path).upper())

    assert "--root" in cli("run", "hi", "--model-name", "m").stderr


def locks():
    """The lock files, but for the one that a journal keeps for all its runs."""
    files = [path for path in Path().rglob("*") if path.is_file()]
    return [path for path in files if "lock" in str(path) and path.name != "journal.db-lock"]


def test_runs_sessions_writes_and_undo_leave_no_lock_file(serve):
    serve(calls(("write_file", {"path": "note", "content": "text"})), "done")

    events = cli("run", "hi", "--model-name", "m", "--session", "chat", "--json").stdout.splitlines()
    assert os.path.exists("note")
    assert cli("undo", json.loads(events[-1])["run_id"]).returncode == 0
    assert cli("run", "again", "--model-name", "m", "--session", "chat").returncode == 0

    assert locks() == []


def test_processes_that_wait_for_one_session_leave_no_lock_file():
    processes = [spawn("run", "hi", "--model", "echo", "--session", "chat") for _ in range(3)]

    assert [process.communicate(timeout=PATIENCE)[0] for process in processes] == ["hi\n"] * 3
    assert locks() == []


def test_edits_of_one_file_at_once_are_all_kept_and_leave_no_lock_file():
    make({"note": "".join(f"old {number};" for number in range(20))})

    def edit(number):
        return use("edit_file", path="note", old=f"old {number};", new=f"new {number};")

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(edit, range(20)))

    assert [result for result in results if result.startswith("error")] == []
    assert "old" not in Path("note").read_text()
    assert os.listdir() == ["note"]
