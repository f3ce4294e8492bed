"""Closing any handle of a file drops a process's locks on it, so no tool may open a journal's files."""

import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import Journal, ToolCall
from support.conversations import command, play, read


def locked_files(folder):
    """The files in a folder on which, as another process sees it, a POSIX lock is held."""
    script = (
        "import fcntl, os, sys\n"
        "for name in sorted(os.listdir()):\n"
        "    try: fcntl.lockf(os.open(name, os.O_RDWR), fcntl.LOCK_EX | fcntl.LOCK_NB)\n"
        "    except OSError: print(name)"
    )
    return subprocess.check_output([sys.executable, "-S", "-c", script], cwd=folder, text=True).split()


@pytest.mark.parametrize("name", ["runs.db", "runs", "runs.json"])
@pytest.mark.parametrize("allow", ["read", "write", "full"])
def test_a_journal_in_the_workspace_keeps_its_locks(allow, name):
    Path("elsewhere").mkdir()
    path, seen = f"data/{name}", []
    search = ToolCall("search_files", {"pattern": "x"})
    looks = [command("true"), search, read(path), read(f"{path}-shm"), ToolCall("list_dir", {"path": "data"})]

    with Journal(path) as journal:
        play(command("true"), root="elsewhere", journal=journal)  # Its first run takes the locks.
        before = locked_files("data")
        play(looks, lambda last: seen.extend(locked_files("data")) or search, allow=allow, journal=journal)

    assert {name, f"{name}-shm"} <= set(before)
    assert set(before) <= set(seen)
