"""The journal as a file: what it holds, who can share it, and what happens when it can't be used."""

import json
import os
import pickle
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import date
from pathlib import Path

import pytest

from prometheus import AgentRunner, EchoModel, Journal, JournalError, OpenAIModel, ScriptedModel, ToolCall
from support import REPO, Raw, calls, cli, spawn, write_agent
from support.stored_journals import journal_v1, journal_v1_with_subagents

DATABASE = Path(".prometheus/journal.db")
KEY = "sk-test-0123456789abcdef"


def sql(script, path=DATABASE):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def python(code):
    env, pipe = {**os.environ, "PYTHONPATH": str(REPO)}, subprocess.PIPE
    return subprocess.Popen([sys.executable, "-c", code], env=env, stdin=pipe, stdout=pipe, stderr=pipe, text=True)


def echo_run():
    assert cli("run", "--model", "echo", "steal the fire").returncode == 0
    return json.loads(cli("runs", "--json").stdout)["run_id"]


def stored_bytes(folder="."):
    return b"".join(path.read_bytes() for path in Path(folder).rglob("journal.db*") if path.is_file())


def page() -> str:
    return os.urandom(1000).hex()


def test_library_writes_nothing_without_a_journal():
    AgentRunner(ScriptedModel([ToolCall("page"), "done"]), [page]).run("go")

    assert os.listdir() == []


def test_command_line_keeps_a_private_journal_that_git_ignores():
    echo_run()

    assert DATABASE.parent.stat().st_mode & 0o077 == DATABASE.stat().st_mode & 0o077 == 0
    assert Path(".prometheus/.gitignore").read_text().split() == ["*"]


def test_setting_moves_the_state(monkeypatch):
    monkeypatch.setenv("PROMETHEUS_STATE", "far/away")

    echo_run()

    assert os.listdir() == ["far"]
    assert Path("far/away/journal.db").is_file()


def test_journal_holds_the_events_that_were_heard_but_for_text():
    heard, journal = [], Journal("journal.db")
    model = ScriptedModel([ToolCall("page"), "naïve \0 🔥"])

    result = AgentRunner(model, [page], journal=journal).run("half a pair: \ud83d", on_event=heard.append)

    kept = [event for event in heard if event.type != "text"]
    assert journal.events(result.run_id) == kept
    assert journal.events(result.run_id, after=2) == kept[2:]
    assert journal.run(result.run_id)["output"] == "naïve \0 🔥"


def test_arguments_that_work_without_a_journal_work_with_one():
    def weekday(day: date) -> int:
        return day.isoweekday()

    model = ScriptedModel([ToolCall("weekday", {"day": date(2025, 1, 1)}), "done"])
    runner = AgentRunner(model, [weekday], journal=Journal("journal.db"))

    assert runner.resume(runner.run("go").run_id).output == "done"


def test_each_step_is_committed_before_the_next():
    reader, seen = Journal("journal.db"), []

    def look() -> None:
        seen.append(reader.events(next(reader.runs())["run_id"])[-1].type)

    class Looking(ScriptedModel):
        def complete(self, messages):
            look()
            return super().complete(messages)

    AgentRunner(Looking([ToolCall("look"), "done"]), [look], journal=Journal("journal.db")).run("go")

    assert seen == ["run_started", "tool_started", "tool_finished"]


def test_size_grows_with_the_run_and_not_with_its_square():
    def size(turns):
        model = ScriptedModel([*(ToolCall("page") for _ in range(turns)), "done"])
        with Journal(f"{turns}/journal.db") as journal:
            AgentRunner(model, [page], max_turns=turns + 1, journal=journal).run("go")
        return len(stored_bytes(str(turns)))

    assert size(120) < 4.5 * size(30)


def test_session_stores_each_message_once():
    for prompt in ("the one and only opening", "second", "third"):
        cli("run", "--model", "echo", "--session", "talk", prompt)

    newest = json.loads(cli("runs", "--json", "--limit", 1).stdout)
    assert "opening" not in cli("show", newest["run_id"], "--json").stdout


def test_key_is_not_stored_wherever_it_turns_up(serve):
    def leak(text: str) -> str:
        return KEY

    server = serve(calls(("leak", {"text": KEY})), f"it is {KEY}", Raw({"error": {"message": f"bad key {KEY}"}}, 401))
    runner = AgentRunner(OpenAIModel("m", server.url, KEY), [leak], KEY, journal=Journal("journal.db"))

    results = list(runner.map([f"my key is {KEY}", "again"], concurrency=1))

    assert [result.stop_reason for result in results] == ["completed", "failed"]
    assert KEY.encode() not in stored_bytes()


@pytest.mark.parametrize("place", ["variable", "header", "password", "query"])
def test_key_from_the_settings_is_not_stored(serve, monkeypatch, place):
    server, secret = serve("done"), f"{KEY}-{place}"
    monkeypatch.setenv("OPENAI_API_KEY", secret if place == "variable" else "")
    flags = {
        "header": ["--param", "headers=" + json.dumps({"api-key": secret})],
        "password": ["--base-url", server.url.replace("//", f"//me:{secret}@")],
        "query": ["--base-url", f"{server.url}?api_key={secret}"],
    }

    cli("run", "do it", *flags.get(place, ()))

    assert secret.encode() not in stored_bytes()


def test_threads_share_a_journal():
    journal = Journal("journal.db")

    results = list(AgentRunner(EchoModel(), journal=journal).map(map(str, range(520)), concurrency=32))

    assert sorted((run["run_id"], run["output"]) for run in journal.runs()) == sorted(
        (result.run_id, result.output) for result in results
    )


def test_pickled_runner_writes_to_the_same_journal():
    journal = Journal("journal.db")

    result = pickle.loads(pickle.dumps(AgentRunner(EchoModel(), journal=journal))).run("hello")

    assert journal.run(result.run_id)["status"] == "completed"


EIGHT = """
import multiprocessing, sqlite3
from prometheus import AgentRunner, EchoModel, Journal

def work(barrier, number):
    for folder in range(3):
        barrier.wait(60)
        with Journal(f"{folder}/journal.db") as journal:
            for each in range(5):
                AgentRunner(EchoModel(), journal=journal).run(f"{number} {each}")
            list(journal.runs())

context = multiprocessing.get_context("fork")
barrier = context.Barrier(8)
workers = [context.Process(target=work, args=(barrier, number)) for number in range(8)]
for worker in workers:
    worker.start()
"""


def test_eight_processes_share_one_new_journal():
    with python(EIGHT) as process:
        assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)

    for folder in range(3):
        outputs = sorted(run["output"] for run in Journal(f"{folder}/journal.db").runs())
        assert outputs == [f"{number} {each}" for number in range(8) for each in range(5)]


READERS = """
import multiprocessing, sqlite3
from prometheus import Journal

def read(barrier):
    with Journal("journal.db") as journal:
        barrier.wait(60)
        assert {journal.run("b2")["status"] for _ in range(300)} == {"interrupted"}

context = multiprocessing.get_context("fork")
barrier = context.Barrier(3)
for _ in range(3):
    context.Process(target=read, args=(barrier,)).start()
"""


def test_readers_do_not_make_an_interrupted_run_look_alive():
    sql(journal_v1(), "journal.db")

    with python(READERS) as process:
        assert (process.communicate(timeout=120)[1], process.returncode) == ("", 0)


FORKER = """
import os, sys
from prometheus import AgentRunner, Journal, ScriptedModel, ToolCall

def crunch():
    if os.fork() == 0:  # as for a process pool's worker
        print("forked", flush=True)
        sys.stdin.read()
    os._exit(1)

AgentRunner(ScriptedModel([ToolCall("crunch")]), [crunch], journal=Journal("journal.db")).run("go")
"""


def test_forked_child_of_a_tool_does_not_keep_a_dead_run_alive():
    with python(FORKER) as process:
        assert (process.stdout.readline(), process.wait(60)) == ("forked\n", 1)

        assert next(Journal("journal.db").runs())["status"] == "interrupted"


# -- Formats


def test_version_1_journal_opens_shows_resumes_and_continues(serve):
    server = serve("The notes say fire.")
    write_agent("Scribe", tools=["filesystem"])
    DATABASE.parent.mkdir()
    DATABASE.touch(0o600)
    sql(journal_v1())
    here = ["--root", ".", "--base-url", server.url]

    runs = [json.loads(line) for line in cli("runs", "--json").stdout.splitlines()]
    assert [run["status"] for run in runs] == ["needs_approval", "interrupted", "completed"]
    assert "wrote 4 characters to notes.txt" in cli("show", "a1").stdout

    assert cli("resume", "b2", *here).stdout == "The notes say fire.\n"
    assert server.requests[-1]["model"] == "stored-model"
    assert "unknown" in server.requests[-1]["messages"][-1]["content"]

    assert cli("resume", "c3", "--yes", *here).returncode == 0
    assert Path(".github/ci.yml").read_text() == "on: push"

    assert cli("run", "Scribe", "And then?", "--session", "diary", *here).returncode == 0
    assert server.requests[-1]["messages"][1]["content"] == "Write the notes."


def install(script):
    """Make this SQL the journal of the project in the current folder."""
    DATABASE.parent.mkdir()
    DATABASE.touch(0o600)
    sql(script)


def events_from_the_library(run_id):
    with Journal(DATABASE) as journal:
        return journal.events(run_id)


def events_from_show(run_id):
    done = cli("show", run_id, "--json")
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


both_readers = pytest.mark.parametrize("read", [events_from_the_library, events_from_show], ids=["library", "show"])


def results_in(events):
    finished = [event for event in events if event["type"] == "tool_finished"]
    return [(event["name"], event["arguments"], event["failed"]) for event in finished]


@both_readers
def test_version_1_events_get_the_fields_that_they_lack(read):
    install(journal_v1())

    events = read("a1")

    assert [event["depth"] for event in events] == [0] * 6
    assert results_in(events) == [("write_file", {"path": "notes.txt", "content": "fire"}, False)]


@both_readers
def test_version_1_events_of_sub_agents_get_their_depth(read):
    install(journal_v1_with_subagents())

    depths = {(event["agent"], event["depth"]) for event in read("d4")}

    assert depths == {("parent", 0), ("child", 1), ("leaf", 2)}


@both_readers
def test_version_1_results_get_their_arguments_and_whether_they_failed(read):
    install(journal_v1_with_subagents())

    assert results_in(read("d4")) == [
        ("weigh", {"grams": -1}, True),  # The first three calls share an id, each in its own agent.
        ("leaf", {"inputs": "weigh it"}, False),
        ("child", {"inputs": "ask the leaf"}, False),
        ("run_command", {"command": "exit 1"}, True),
        ("run_command", {"command": "exit 0"}, False),
        ("launch", {"target": "moon"}, True),  # It was denied, and so never started.
        ("weigh", {"grams": 5}, False),
    ]


def test_version_1_result_gets_its_arguments_though_the_reader_starts_after_its_call():
    install(journal_v1())

    with Journal(DATABASE) as journal:
        events = journal.events("a1", after=3)

    assert results_in(events) == [("write_file", {"path": "notes.txt", "content": "fire"}, False)]


def test_version_1_call_that_was_cut_off_is_a_failed_one_when_the_run_resumes(serve):
    server = serve("done")
    write_agent("Scribe", tools=["filesystem"])
    install(journal_v1())

    done = cli("resume", "b2", "--json", "--root", ".", "--base-url", server.url)

    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert results_in(events) == [("edit_file", {"path": "notes.txt", "old": "fire", "new": "flame"}, True)]
    assert {event["depth"] for event in events} == {0}


def test_stored_result_that_only_reads_like_an_error_has_still_not_failed():
    def last_line():
        return "error: this is only a line of a log"

    with Journal("journal.db") as journal:
        result = AgentRunner(ScriptedModel([ToolCall("last_line"), "done"]), [last_line], journal=journal).run("go")

        assert results_in(journal.events(result.run_id)) == [("last_line", {}, False)]


def test_denial_from_the_command_line_has_the_depth_of_the_agent_that_asked(serve):
    serve(calls(("Child", {"inputs": "look"})), calls(("list_dir", {"path": "."})), "done")
    write_agent("Child", tools=["list_dir"], needs_approval=["list_dir"])
    write_agent("Parent", tools=["Child"])
    cli("run", "Parent", "go")
    run_id = json.loads(cli("runs", "--json").stdout)["run_id"]

    cli("resume", run_id, "--no")

    assert [event["depth"] for event in events_from_show(run_id) if event["type"] == "approval"] == [1]


def add_unknown_event(run_id, **fields):
    """Append to a run an event of a type that only a later version knows. Returns the event."""
    with closing(sqlite3.connect(DATABASE)) as connection, connection:
        (number,) = connection.execute("SELECT number FROM runs WHERE id = ?", [run_id]).fetchone()
        (count,) = connection.execute("SELECT count(*) FROM events WHERE id >> 32 = ?", [number]).fetchone()
        event = dict(type="checkpoint", run_id=run_id, agent="Scribe", time=1735732801.0, seq=count + 1, depth=0)
        event.update(fields)
        connection.execute("INSERT INTO events VALUES (?, ?)", [(number << 32) + event["seq"], json.dumps(event)])
    return event


@both_readers
def test_event_of_an_unknown_type_is_passed_on_as_it_is(read):
    install(journal_v1())
    unknown = add_unknown_event("b2b2b2b2b2b2", label="halfway", sizes=[1, 2])

    events = read("b2")

    assert len(events) == 4
    assert events[-1] == unknown


@pytest.mark.parametrize(
    "fields",
    [{}, {"reason": {"code": 7}}, {"error": 5, "usage": "none"}],
    ids=["bare", "known name", "other known names"],
)
def test_run_with_an_event_of_an_unknown_type_is_listed_shown_and_resumed(serve, fields):
    server = serve("The notes say fire.")
    write_agent("Scribe", tools=["filesystem"])
    install(journal_v1())
    add_unknown_event("b2b2b2b2b2b2", **fields)

    listed = cli("runs")
    shown = cli("show", "b2")
    resumed = cli("resume", "b2", "--root", ".", "--base-url", server.url)

    assert (listed.returncode, shown.returncode, resumed.returncode) == (0, 0, 0), listed.stderr
    assert "interrupted" in listed.stdout
    assert "Edit the notes." in shown.stdout
    assert resumed.stdout == "The notes say fire.\n"
    assert [event["type"] for event in events_from_show("b2")][3:5] == ["checkpoint", "run_resumed"]


def test_session_goes_on_past_an_event_of_an_unknown_type(serve):
    server = serve("Nothing more.")
    write_agent("Scribe")
    install(journal_v1())
    add_unknown_event("a1a1a1a1a1a1")

    done = cli("run", "Scribe", "And then?", "--session", "diary", "--base-url", server.url)

    assert done.returncode == 0, done.stderr
    assert server.requests[0]["messages"][1]["content"] == "Write the notes."


def test_event_of_an_unknown_type_does_not_answer_the_approval_of_the_call_that_it_names():
    install(journal_v1())
    add_unknown_event("c3c3c3c3c3c3", call_id="07c92021")

    with Journal(DATABASE) as journal:
        pending = journal.run("c3")["pending"]

    assert [event["call_id"] for event in pending] == ["07c92021"]


@pytest.mark.parametrize("command", [["runs"], ["runs", "--prune", 0], ["run", "--model", "echo", "do it"]])
def test_newer_format_is_refused_untouched(command):
    echo_run()
    sql("PRAGMA user_version = 99")
    before = stored_bytes()

    done = cli(*command)

    assert done.returncode == 1
    assert "newer" in done.stderr
    assert stored_bytes() == before


def test_database_of_another_program_is_refused_untouched():
    sql("CREATE TABLE customers (name)", "journal.db")
    before = stored_bytes()

    with pytest.raises(JournalError, match="another program"):
        Journal("journal.db")

    assert stored_bytes() == before


# -- Trouble with the disk


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"not a database" * 50, lambda data: data[:6000], lambda data: data[:4096] + b"\xff" * 40_000],
    ids=["replaced", "cut short", "overwritten"],
)
def test_damaged_file_stops_the_run_before_the_model_is_asked(serve, damage):
    server = serve("done")
    echo_run()
    DATABASE.write_bytes(damaged := damage(DATABASE.read_bytes()))

    done = cli("run", "do it")

    assert (done.returncode, done.stdout, server.requests) == (1, "", [])
    assert "damaged" in done.stderr
    assert str(DATABASE) in done.stderr
    assert DATABASE.read_bytes() == damaged


@pytest.mark.parametrize("command", ["show", "resume"])
@pytest.mark.parametrize("spoilt", [b'"message"!', b'"mes\xffage":', b'"messagf":'], ids=["JSON", "UTF-8", "key"])
def test_one_wrong_byte_in_an_event_is_reported_as_damage(command, spoilt):
    run_id = echo_run()
    assert b'"message":' in DATABASE.read_bytes()
    DATABASE.write_bytes(DATABASE.read_bytes().replace(b'"message":', spoilt))

    done = cli(command, run_id)

    assert done.returncode == 1
    assert "damaged" in done.stderr


@pytest.mark.parametrize("lost", ["id % 256 = 2", "id > 0"], ids=["one", "all"])
def test_run_that_has_lost_events_is_not_resumed(lost):
    run_id = echo_run()
    sql(f"DELETE FROM events WHERE {lost}")

    done = cli("resume", run_id)

    assert done.returncode == 1
    assert "damaged" in done.stderr


def test_full_disk_stops_the_run_which_goes_on_when_there_is_room(serve):
    def reply(request):
        turn = sum(message["role"] == "assistant" for message in request["messages"])
        return calls(("write_file", {"path": str(turn), "content": "x" * 20_000})) if turn < 8 else "done"

    serve(reply)
    process = spawn("run", "do it", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)))
    out, err = process.communicate(timeout=60)

    assert (process.returncode, out) == (1, "")
    assert "space" in err
    assert "Traceback" not in err
    run = json.loads(cli("runs", "--json").stdout)
    assert run["status"] == "interrupted"
    started = [event for event in Journal(DATABASE).events(run["run_id"]) if event.type == "tool_started"]
    assert 0 < len(list(Path().glob("[0-9]"))) <= len(started) < 8
    assert cli("resume", run["run_id"]).stdout == "done\n"


@pytest.mark.parametrize("command", [["run", "do it"], ["batch", "prompts.txt"]])
def test_state_folder_that_cannot_be_made_names_the_setting(serve, command):
    server = serve("done")
    Path("prompts.txt").write_text("one\n")
    Path(".prometheus").write_text("A file is in the way, which stops even root.")

    done = cli(*command)

    assert (done.returncode, server.requests) == (2, [])
    assert "PROMETHEUS_STATE" in done.stderr


@pytest.mark.parametrize("path", ["file/journal.db", "folder"])
def test_journal_that_cannot_be_made_raises_our_error(path):
    Path("file").touch()
    Path("folder").mkdir()

    with pytest.raises(JournalError, match=path):
        Journal(path)
