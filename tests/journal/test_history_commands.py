"""Looking back: `runs`, `show`, pruning, and sessions."""

import json
import os
import re
import signal
import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, EchoModel, Journal
from support import Raw, calls, cli, spawn, until, write_agent
from support.stored_journals import journal_v1

DATABASE = Path(".prometheus/journal.db")


def runs(*flags):
    return [json.loads(line) for line in cli("runs", "--json", *flags).stdout.splitlines()]


def echo(prompt, *flags):
    assert cli("run", "--model", "echo", prompt, *flags).returncode == 0
    return runs("--limit", 1)[0]["run_id"]


def said(request):
    return [message["content"] for message in request["messages"][1:]]


@pytest.fixture
def old_runs():
    """Three runs from years ago: a1 completed in the session "diary", b2 interrupted, c3 waiting."""
    DATABASE.parent.mkdir()
    DATABASE.touch(0o600)
    with closing(sqlite3.connect(DATABASE)) as connection:
        connection.executescript(journal_v1())


def test_runs_is_an_aligned_table_with_the_newest_first():
    first, second = echo("the first"), echo("the second\nhas \x1b[2J two lines " + "and is long " * 50)

    heading, *rows = cli("runs").stdout.splitlines()

    assert [row.split()[0] for row in rows] == [second, first]
    assert {row.index("completed") for row in rows} == {heading.index("STATUS")}
    assert all(row.isprintable() and len(row) <= 120 for row in rows)


def test_long_table_says_that_there_is_more():
    list(AgentRunner(EchoModel(), journal=Journal(DATABASE)).map(map(str, range(60))))

    done = cli("runs")

    assert len(done.stdout.splitlines()) < 60
    assert "--limit" in done.stderr
    assert len(cli("runs", "--limit", 60).stdout.splitlines()) == 61
    assert len(runs()) == 60


def test_runs_come_in_pages():
    journal = Journal("journal.db")
    ids = [AgentRunner(EchoModel(), journal=journal).run(str(number)).run_id for number in range(5)]

    assert [run["run_id"] for run in journal.runs(2, before=ids[3])] == [ids[2], ids[1]]


@pytest.mark.parametrize(
    ("command", "code"), [("runs", 0), ("runs --prune 1", 0), ("show abc", 2), ("resume abc", 2), ("undo abc", 2)]
)
def test_looking_in_a_folder_without_a_journal_leaves_nothing_there(command, code):
    assert cli(*command.split()).returncode == code
    assert os.listdir() == []


def test_show_is_a_transcript_with_calls_times_and_tokens(serve):
    last = {"content": "All \x1b[2J done.", "usage": {"prompt_tokens": 1230, "completion_tokens": 4}}
    serve(calls(("Scout", {"inputs": "Look around."})), calls(("read_file", {"path": "a.txt"})), "Found it.", last)
    write_agent("Scout", tools=["filesystem"])
    write_agent("Boss", tools=["Scout"])
    Path("a.txt").write_text("the secret of fire")
    cli("run", "Boss", "Find it.")

    text = cli("show", runs()[0]["run_id"]).stdout

    assert re.search(r"(?s)Find it.*Scout.*read_file.*a\.txt.*the secret of fire.*Found it.*done.*completed", text)
    assert re.search(r"\d s\b.*1,234 tokens", text)
    assert "\x1b" not in text


def test_show_json_gives_the_events_that_the_run_printed(serve):
    serve(calls(("list_dir", {})), "done")
    printed = [json.loads(line) for line in cli("run", "do it", "--json").stdout.splitlines()]

    shown = [json.loads(line) for line in cli("show", printed[0]["run_id"], "--json").stdout.splitlines()]

    assert shown == [event for event in printed if event["type"] != "text"]


def test_show_names_the_call_that_was_under_way(old_runs):
    text = cli("show", "b2").stdout

    assert "edit_file" in text
    assert "interrupted" in text


def test_unique_prefix_is_enough_and_a_shared_one_lists_its_runs():
    journal = Journal("journal.db")
    ids = sorted(AgentRunner(EchoModel(), journal=journal).run("hello").run_id for _ in range(17))
    shared = next(each[0] for each in ids if sum(other[0] == each[0] for other in ids) > 1)

    assert journal.run(ids[0][:-2].upper())["run_id"] == ids[0]
    with pytest.raises(ConfigError, match=next(each for each in ids if each[0] == shared)):
        journal.run(shared)


@pytest.mark.parametrize("command", ["show", "resume", "undo"])
@pytest.mark.parametrize("wrong", ["zz", "", "%", "\udcff"])
def test_unknown_run_is_a_usage_error_that_points_to_the_list(old_runs, command, wrong):
    done = cli(command, wrong)

    assert (done.returncode, done.stdout) == (2, "")
    assert "runs" in done.stderr


# -- Pruning


def test_prune_deletes_old_runs_and_all_trace_of_them(old_runs):
    recent = echo("a recent one")

    done = cli("runs", "--prune", 30)

    assert "3 runs" in done.stderr
    assert [run["run_id"] for run in runs()] == [recent]
    assert b"notes.txt" not in b"".join(path.read_bytes() for path in DATABASE.parent.glob("*.db*") if path.is_file())


def test_prune_keeps_all_of_a_session_that_is_still_in_use(old_runs):
    write_agent("Scribe")
    echo("a recent one", "--session", "diary")

    cli("runs", "--prune", 30)

    assert [run["prompt"] for run in runs()] == ["a recent one", "Write the notes."]


def test_prune_keeps_an_old_run_that_was_resumed_today(old_runs, serve):
    write_agent("Scribe", tools=["filesystem"])
    assert cli("resume", "c3", "--yes", "--root", ".", "--base-url", serve("done").url).returncode == 0

    cli("runs", "--prune", 30)

    assert [run["run_id"][:2] for run in runs()] == ["c3"]


@pytest.mark.parametrize("days", ["-1", "soon", "nan"])
def test_prune_with_a_bad_age_deletes_nothing(old_runs, days):
    assert cli("runs", f"--prune={days}").returncode == 2
    assert len(runs()) == 3


# -- Sessions


def test_session_continues_a_conversation_and_no_other(serve):
    server = serve(calls(("list_dir", {})), "one", "other", "two")

    for prompt, session in [("first", "Zoë's talk/1"), ("aside", "another"), ("second", "Zoë's talk/1")]:
        cli("run", prompt, "--session", session)

    assert said(server.requests[2]) == ["aside"]
    assert server.requests[3]["messages"][:-2] == server.requests[1]["messages"]
    assert said(server.requests[3])[-2:] == ["one", "second"]


def test_session_with_another_agent_has_only_that_agents_prompt(serve):
    server = serve("one", "two")
    write_agent("Poet", "Rhyme.")
    cli("run", "first", "--session", "talk")

    cli("run", "Poet", "second", "--session", "talk")

    assert [message["content"] for message in server.requests[1]["messages"]] == ["Rhyme.", "first", "one", "second"]


def test_prompt_that_the_server_refused_stays_out_of_the_session(serve):
    server = serve(Raw({"error": {"message": "no"}}, 400), "fine")
    cli("run", "refused", "--session", "talk")

    cli("run", "second", "--session", "talk")

    assert said(server.requests[-1]) == ["second"]


def test_resumed_run_has_its_session_as_it_was(serve):
    server = serve("one", calls(("list_dir", {})), "three", "two")
    cli("run", "first", "--session", "talk")
    cli("run", "second", "--session", "talk", "--max-turns", 1)
    assert cli("run", "third", "--session", "talk").returncode == 0

    cli("resume", runs()[1]["run_id"], "--max-turns", 2)

    assert said(server.requests[3])[:3] == ["first", "one", "second"]
    assert "third" not in said(server.requests[3])


def test_session_tells_the_model_that_a_killed_calls_outcome_is_unknown(old_runs, serve):
    server = serve("done")

    write_agent("Scribe")
    cli("run", "Carry on.", "--session", "edits", "--base-url", server.url)

    assert "unknown" in said(server.requests[0])[-2]


def test_run_that_waits_for_its_session_ends_on_sigterm(serve):
    over = threading.Event()
    server = serve(lambda request: over.wait(60) and "done")
    first = threading.Thread(target=lambda: spawn("run", "first", "--session", "talk").communicate())
    first.start()
    until(lambda: server.requests)
    second = spawn("run", "second", "--session", "talk")
    try:
        # It should say why it waits, which also tells us that it does.
        notice = []
        threading.Thread(target=lambda: notice.append(second.stderr.readline()), daemon=True).start()
        assert "talk" in until(lambda: notice, 10)[0]
        second.send_signal(signal.SIGTERM)
        assert second.wait(10) == 130
    finally:
        second.kill()
        second.wait()
        over.set()
        first.join()
