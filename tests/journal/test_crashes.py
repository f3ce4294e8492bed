"""A run may die at any moment, and still finishes with nothing lost and nothing done twice.

KILLS=200 sets how many runs are killed, and KILL_SEED=1000 the first seed.
"""

import itertools
import json
import os
import random
import sqlite3
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from prometheus import AgentRunner, AssistantReply, EchoModel, Journal, ToolCall, Usage, tool
from support import calls, cli, spawn, write_agent

KILLS, SEED = int(os.environ.get("KILLS", 4)), int(os.environ.get("KILL_SEED", 0))

# For each task, its turns; a call is a task for the sub-agent if it is listed here, else a mark.
PLANS = {
    "top": [["a"], ["b", "left", "right", "c"], ["d"]],
    "left": [["l1", "l2"], ["l3"]],
    "right": [["r1"]],
}
MARKS = ["a", "b", "c", "d", "l1", "l2", "l3", "r1"]
TOOLS = '''
import time
from prometheus import tool

@tool
def mark(label: str) -> str:
    """Leave a mark."""
    with open("marks", "a") as file:
        print(label, file=file)
    time.sleep(0.002)
    return label
'''


def step(task, turn):
    """The calls of a turn, as (name, arguments); none for the answer."""
    labels = PLANS[task][turn] if turn < len(PLANS[task]) else []
    return [("Helper", {"inputs": each}) if each in PLANS else ("mark", {"label": each}) for each in labels]


def position(request):
    messages = request["messages"]
    return messages[1]["content"], sum(message["role"] == "assistant" for message in messages)


def answered(events):
    """The (task, turn) of each reply among the events."""
    tasks = {event["run_id"]: event["prompt"] for event in events if event["type"] == "run_started"}
    turns = Counter(tasks[event["run_id"]] for event in events if event["type"] == "reply")
    return {(task, turn) for task, count in turns.items() for turn in range(count)}


def mark_events(events, kind):
    return [event for event in events if event["type"] == kind and event["name"] == "mark"]


def kill_at_random(rng, *command):
    """Kill the command a little after one of its events, and return all that it had printed."""
    with spawn(*command, "--json") as process:
        lines = list(itertools.islice(process.stdout, rng.randint(1, 34)))
        time.sleep(rng.random() ** 3 * 0.005)
        process.kill()
        lines += process.stdout
        assert process.stderr.read() == ""
    return [event for line in lines if line.endswith("\n") and "seq" in (event := json.loads(line))]


@pytest.mark.parametrize("seed", range(SEED, SEED + KILLS))
def test_run_killed_at_a_random_moment_finishes_with_no_effect_twice_and_no_event_lost(serve, seed):
    server = serve(lambda request: calls(*made) if (made := step(*position(request))) else "done")
    write_agent("Helper", tools=["mark_tools"])
    write_agent("Boss", tools=["mark_tools", "Helper"])
    Path("mcp_servers").mkdir()
    Path("mcp_servers/mark_tools.py").write_text(TOOLS)
    rng, command, snapshots = random.Random(seed), ["run", "Boss", "top"], []

    for _ in range(rng.choice([1, 1, 2])):  # A resume may be killed too.
        printed = kill_at_random(rng, *command)
        run = json.loads(cli("runs", "--json").stdout)
        events = [json.loads(line) for line in cli("show", run["run_id"], "--json").stdout.splitlines()]
        ended = (events[-1]["type"], events[-1]["run_id"]) == ("run_finished", run["run_id"])
        assert run["status"] == ("completed" if ended else "interrupted")
        assert all(event == events[event["seq"] - 1] for event in printed)
        snapshots.append((events, len(server.requests)))
        command = ["resume", run["run_id"]]
    done = cli(*command)

    assert (done.returncode, done.stdout) == (0, "done\n")
    final = [json.loads(line) for line in cli("show", run["run_id"], "--json").stdout.splitlines()]
    for events, requests in snapshots:
        assert final[: len(events)] == events
        assert not answered(events) & set(map(position, server.requests[requests:]))
    marks, results = Path("marks").read_text().split(), [e["content"] for e in mark_events(final, "tool_finished")]
    assert len(marks) == len(set(marks))
    assert sorted(event["arguments"]["label"] for event in mark_events(final, "tool_started")) == MARKS
    assert len(results) == len(MARKS)
    assert all(result in marks or "unknown" in result for result in results)


@dataclass
class Report:
    done: bool


def team(journal, asked, marks):
    """The same plans in the library, with approval, a typed answer and a repair on top."""

    class Model:
        def complete(self, messages):
            task, turn = messages[1].content, sum(message.role == "assistant" for message in messages)
            asked.append((task, turn))
            made = [ToolCall(*each) for each in step(task, turn)]
            answer = "not JSON" if turn == len(PLANS[task]) else '{"done": true}'
            return AssistantReply(None if made else answer, made, Usage(10, 1))

    @tool(needs_approval=True)
    def mark(label: str) -> str:
        marks.append(label)
        return label

    helper = AgentRunner(Model(), [mark], "Help.", name="Helper")
    return AgentRunner(Model(), [mark, helper], "Lead.", output_type=Report, approve=lambda call: True, journal=journal)


def test_run_finishes_from_every_prefix_of_its_events():
    def keep_a_copy(event):
        if "seq" in event:
            with closing(sqlite3.connect(f"{event.seq}.db")) as copy:
                copy.execute("PRAGMA synchronous = OFF")
                source.backup(copy)

    with Journal("journal.db") as journal, closing(sqlite3.connect("journal.db", check_same_thread=False)) as source:
        whole = team(journal, [], []).run("top", on_event=keep_a_copy)
        events = journal.events(whole.run_id)
    assert whole.output == Report(True)

    for count in range(1, len(events) + 1):
        asked, marks, past = [], [], events[:count]
        with Journal(f"{count}.db") as journal:
            assert journal.events(whole.run_id) == past
            result = team(journal, asked, marks).resume(whole.run_id)
            results = [event.content for event in mark_events(journal.events(whole.run_id), "tool_finished")]

        started = [event.arguments["label"] for event in mark_events(past, "tool_started")]
        assert (result.output, result.usage) == (whole.output, whole.usage), count
        assert sorted(asked) == sorted(answered(events) - answered(past)), count
        assert sorted(started + marks) == MARKS, count
        assert sum("unknown" in each for each in results) == len(started) - len(mark_events(past, "tool_finished"))
        assert [message.role for message in result.messages] == [message.role for message in whole.messages], count


def test_keyboard_interrupt_at_any_statement_to_the_database_leaves_a_resumable_run():
    def interrupt(frame, kind, function):
        if kind == "c_call" and function.__qualname__ == "Connection.execute" and next(statements) == target:
            raise KeyboardInterrupt

    for target in itertools.count():
        with Journal(f"{target}.db") as journal:
            runner, statements, result = AgentRunner(EchoModel(), journal=journal), itertools.count(), None
            with suppress(KeyboardInterrupt):
                sys.setprofile(interrupt)
                try:
                    result = runner.run("hello")
                finally:
                    sys.setprofile(None)
            for run in journal.runs():
                assert runner.resume(run["run_id"]).output == "hello"
        if result:
            break
    assert target > 2
