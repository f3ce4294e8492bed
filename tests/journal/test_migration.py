"""Journals of each format, as their versions wrote them, keep all their uses."""

import contextlib
import sqlite3
from pathlib import Path

import pytest

from prometheus import Journal, JournalError
from support import DEAD_URL, cli, write_agent
from support.served_project import Project
from support.stored_journals import install_busy_journal
from support.troubles import prompt_of, rows

FORMATS = [1, 2, 3]
UNENDED = {"Launch it.": "needs_approval", "Cut off": "interrupted", "Queued": "queued", "Wednesday": "queued"}


@pytest.fixture(params=FORMATS)
def path(request, tmp_path):
    return install_busy_journal(request.param, tmp_path)


def runs():
    return {run["prompt"]: run for run in rows(cli("runs", "--json").stdout)}


def dump(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [*database.execute("PRAGMA user_version"), *database.iterdump()]


def test_every_run_is_listed_as_it_was_and_can_be_shown(path):
    listed = runs()

    assert len(listed) == 13
    assert {prompt: listed[prompt]["status"] for prompt in UNENDED} == UNENDED
    assert [cli("show", run["run_id"]).returncode for run in listed.values()] == [0] * 13


def test_a_chat_keeps_its_history_through_a_prune(path):
    with Journal(path) as journal:
        journal.prune(100_000)
        started = journal.events(runs()["Answered chat"]["run_id"])[0]

    assert [each["content"] for each in started.history] == ["Who stole fire?", "A titan."]


def test_undo_puts_the_files_back(path):
    assert cli("undo", runs()["Edit the notes."]["run_id"]).returncode == 0

    assert Path("notes.txt").read_bytes() == b"cold\r\ndark\r\n"
    assert not Path("new").exists()


def test_a_batch_redoes_only_its_failed_line(path, serve):
    server = serve("done")
    write_agent("Plain")
    Path("lines.txt").write_text("line one\nline two\nline three\n")

    done = cli("batch", "Plain", "lines.txt", "--resume", runs()["line one"]["run_id"][:8])

    assert [row["output"] for row in rows(done.stdout)] == ["heard: line one", "done", "heard: line three"]
    assert list(map(prompt_of, server.requests)) == ["line two"]


def test_prune_spares_the_unended_jobs_and_their_sessions(path):
    with Journal(path) as journal:
        journal.prune(-100_000)  # The stored runs are old on any clock.

    assert runs().keys() >= {*UNENDED, "Monday", "Tuesday"}
    assert runs().keys().isdisjoint({"Edit the notes.", "line one", "Answered chat"})


@pytest.mark.parametrize("version", FORMATS)
def test_a_server_finishes_the_accepted_work(version, tmp_path):
    with Project(tmp_path) as project:
        # From format 3 on, a conversation from the command line stays with its server.
        install_busy_journal(version, tmp_path, DEAD_URL if version < 3 else project.model.url)
        project.agent("Remote")
        server = project.serve()
        server.post(f"/runs/{server.run_of('Launch it.')['run_id']}/approve")

        ended = {prompt: server.ended(run["run_id"])["status"] for prompt, run in runs().items()}

        assert [ended[prompt] for prompt in UNENDED] == ["completed"] * 4
        assert ended["During an outage"] == ("failed" if version == 1 else "completed")
        assert ended["Lost chat"] == "cancelled"
        assert project.notes() == ["approved"]
        assert [each["content"] for each in project.asked("Wednesday")[0][1::2]] == ["Monday", "Tuesday", "Wednesday"]


def test_the_pinned_journal_has_the_tables_of_a_new_one(tmp_path):
    """If this fails, the format has changed: add a migration, and pin a journal in the new format."""
    pinned = install_busy_journal(FORMATS[-1], tmp_path)

    Journal("new.db").close()

    assert dump("new.db") == [line for line in dump(pinned) if line[:6] != "INSERT"]


def test_a_journal_that_an_older_version_has_open_is_refused_untouched(tmp_path):
    path = install_busy_journal(2, tmp_path)
    before = dump(path)
    with contextlib.closing(sqlite3.connect(path)) as older:
        older.execute("SELECT count(*) FROM runs")

        with pytest.raises(JournalError, match="older Prometheus"):
            Journal(path)

    assert dump(path) == before
    with Journal(path) as first, Journal(path) as second:
        assert list(first.runs()) == list(second.runs())


def test_the_last_run_is_the_command_lines_and_not_a_batchs_or_a_servers(path):
    assert runs()["Edit the notes."]["run_id"] in cli("show", "last").stdout
