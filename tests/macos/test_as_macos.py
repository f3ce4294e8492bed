"""What differs on macOS: the stronger sync, and commands without a sandbox. And that the imitation is in force."""

import errno
import fcntl
import os
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from support import calls, cli, spawn, until
from support.conversations import command, play, write
from support.sandboxes import HOLD, all_are_dead
from support.served_project import Gate, Project


def test_a_child_process_is_on_macos_too_whatever_its_environment():
    program = "import os, sys, urllib.request; print(sys.platform, os.uname().sysname, hasattr(os, 'fdatasync'))"

    assert subprocess.check_output([sys.executable, "-c", program], env={}, text=True) == "darwin Darwin False\n"


def test_a_lock_is_taken_in_darwins_layout_and_refused_in_linuxs():
    with open("file", "w") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("qqihh", 5, 1, 0, fcntl.F_WRLCK, os.SEEK_SET))
        with pytest.raises(OSError) as raised:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 5, 1, 0))

    assert raised.value.errno == errno.EINVAL


def test_it_starts():
    with spawn("run", "--model", "echo", "hello") as process:
        assert (*process.communicate(timeout=20), process.returncode) == ("hello\n", "", 0)


@pytest.fixture
def synced(tmp_path_factory, monkeypatch):
    """`synced()` gives the paths that any process has synced with F_FULLFSYNC."""
    log = tmp_path_factory.mktemp("syncs") / "log"
    log.touch()
    monkeypatch.setenv("FULL_SYNC_LOG", str(log))
    return lambda: [Path(line) for line in log.read_text().splitlines()]


def test_a_job_is_fully_synced_when_it_is_accepted(tmp_path, synced):
    with Project(tmp_path) as project:
        server = project.serve()
        before = len(synced())

        server.start("Plain", project.script(Gate()))

        assert tmp_path / ".prometheus/journal.db-wal" in synced()[before:]


def test_a_written_file_is_fully_synced_before_it_takes_its_place(tmp_path, synced):
    play(write("folder/notes", "warm"))

    (draft,) = synced()
    assert (draft.parent, draft.exists(), Path("folder/notes").read_text()) == (tmp_path / "folder", False, "warm")


def test_a_drive_that_refuses_a_full_sync_gets_a_plain_one(monkeypatch):
    def refuse(*args):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    plain = []
    monkeypatch.setattr(fcntl, "fcntl", refuse)
    monkeypatch.setattr(os, "fsync", plain.append)

    play(write("notes", "warm"))

    assert (len(plain), Path("notes").read_text()) == (1, "warm")


def test_even_a_command_that_only_reads_needs_approval_and_then_counts_as_one_that_could_write(serve):
    server = serve(calls(("run_command", {"command": "echo hello"})), "done")

    assert cli("run", "go").returncode == 4
    assert cli("resume", "last", "--yes").stdout == "done\n"
    assert server.requests[-1]["messages"][-1]["content"].split() == ["exit", "code", "0", "hello"]
    assert "macOS" in server.requests[-1]["messages"][0]["content"]
    assert cli("undo", "last").returncode == 3


def test_an_unconfined_command_gives_its_code_and_leaves_no_child_behind():
    (told,) = play(command(f"{HOLD}; sleep 60 & echo started; exit 3"), allow="full")

    assert told.split()[:4] == ["exit", "code", "3", "started"]
    until(all_are_dead)
