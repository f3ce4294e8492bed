"""Journals that released versions wrote."""

import contextlib
import sqlite3

from support import DEAD_URL, REPO


def journal_v1():
    """The SQL that builds a journal in format 1. Its runs get a base URL whose port the tests hold."""
    script = (REPO / "tests/data/journal_v1.sql").read_text()
    return script.replace("http://127.0.0.1:9/v1", DEAD_URL)


def journal_v1_with_subagents():
    """The SQL that builds a journal in format 1 whose one run, d4, has sub-agents and calls that failed."""
    return (REPO / "tests/data/journal_v1_subagents.sql").read_text()


def install_busy_journal(version, project, base_url=DEAD_URL):
    """Give a project the journal that tests/data/write_journal.py made in this format, and the files that it edited."""
    script = (REPO / f"tests/data/journal_v{version}_busy.sql").read_text()
    path = project / ".prometheus/journal.db"
    path.parent.mkdir(0o700)
    path.touch(0o600)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script.replace("/project", str(project)).replace("http://127.0.0.1:9/v1", base_url))
    (project / "notes.txt").write_bytes(b"warm\r\nlight\r\n")
    (project / "new").mkdir()
    (project / "new/torch.txt").write_text("lit")
    return path


def size_of(journal):
    """The bytes in a journal and in all the files that go with it."""
    return sum(each.stat().st_size for each in journal.parent.glob(f"{journal.name}*"))
