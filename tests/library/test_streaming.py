"""`stream` and `astream`: the events as they come, the result at the end, and a run that stops with the loop."""

import asyncio
import contextvars
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import dataclass

import pytest

from prometheus import AgentRunner, EchoModel, Journal, ModelError, OpenAIModel, ScriptedModel, ToolCall
from support import REPO, chunk, stream, until

USER = contextvars.ContextVar("user")


@dataclass
class Bill:
    total: int


def by_stream(runner, prompt, **options):
    return list(runner.stream(prompt, **options))


def by_astream(runner, prompt, **options):
    async def collect():
        return [event async for event in runner.astream(prompt, **options)]

    return asyncio.run(collect())


both_ways = pytest.mark.parametrize("events_of", [by_stream, by_astream])


@pytest.fixture
def journal():
    with Journal("journal.db") as opened:
        yield opened


@pytest.fixture
def stalling(serve, journal):
    """A runner whose model writes a word, and then nothing."""
    over = threading.Event()

    def pieces():
        yield chunk(content="Once upon a time")
        over.wait(60)

    serve(stream(pieces()))
    yield AgentRunner(OpenAIModel(), journal=journal)
    over.set()


@both_ways
def test_the_events_come_in_order_and_the_last_has_the_output(serve, events_of):
    serve("hello")

    events = events_of(AgentRunner(OpenAIModel()), "go")

    assert [event.type for event in events] == ["run_started", "text", "reply", "run_finished"]
    assert events[-1].output == events[-1].result.output == "hello"


@both_ways
def test_the_last_event_is_json_and_its_result_is_typed(events_of):
    last = events_of(AgentRunner(ScriptedModel(['{"total": 7}']), output_type=Bill), "go")[-1]

    assert last.output == {"total": 7}
    assert last.result.output == Bill(7)
    assert "result" not in last


@both_ways
def test_only_the_outer_run_s_end_has_a_result(events_of):
    inner = AgentRunner(EchoModel(), name="inner")
    runner = AgentRunner(ScriptedModel([ToolCall("inner", {"inputs": "hi"}), "done"]), [inner])

    ends = [event for event in events_of(runner, "go") if event.type == "run_finished"]

    assert [(event.output, hasattr(event, "result")) for event in ends] == [("hi", False), ("done", True)]


@both_ways
def test_a_model_s_error_is_raised_from_the_loop(events_of):
    with pytest.raises(ModelError, match="down"):
        events_of(AgentRunner(ScriptedModel([ModelError("down")])), "go")


@both_ways
def test_a_stream_can_be_cancelled_from_outside(events_of):
    cancel = threading.Event()
    cancel.set()

    assert events_of(AgentRunner(EchoModel()), "go", cancel=cancel)[-1].result.stop_reason == "cancelled"


@both_ways
def test_a_stream_takes_a_session(events_of, journal):
    runner = AgentRunner(EchoModel(), journal=journal)
    events_of(runner, "one", session="diary")

    result = events_of(runner, "two", session="diary")[-1].result

    assert [message.content for message in result.messages] == ["one", "one", "two", "two"]


@both_ways
def test_context_variables_reach_plain_and_async_tools_and_the_system_prompt(events_of):
    def plain():
        return USER.get()

    async def awaited():
        return USER.get()

    model = ScriptedModel([[ToolCall("plain"), ToolCall("awaited")], "done"])
    context = contextvars.copy_context()
    context.run(USER.set, "ada")

    events = context.run(events_of, AgentRunner(model, [plain, awaited], USER.get), "go")

    assert [event.content for event in events if event.type == "tool_finished"] == ["ada", "ada"]
    assert events[0].system == "ada"


def test_async_tools_run_on_the_loop_that_streams():
    loops = []

    async def note_loop():
        loops.append(asyncio.get_running_loop())

    async def main():
        async for _ in AgentRunner(ScriptedModel([ToolCall("note_loop"), "done"]), [note_loop]).astream("go"):
            pass
        await note_loop()

    asyncio.run(main())

    assert loops[0] is loops[1]


def test_leaving_the_loop_cancels_the_run(stalling, journal):
    for event in stalling.stream("go"):
        if event.type == "text":
            break

    assert journal.run(event.run_id)["status"] == "cancelled"


def test_an_exception_in_the_loop_cancels_the_run(stalling, journal):
    with pytest.raises(KeyError):
        for event in stalling.stream("go"):
            raise KeyError(event.type)

    assert journal.run("last")["status"] == "cancelled"


def test_leaving_the_async_loop_cancels_the_run_while_the_program_goes_on(stalling, journal):
    async def main():
        async for event in stalling.astream("go"):
            if event.type == "text":
                break
        await asyncio.to_thread(until, lambda: journal.run("last")["status"] == "cancelled")

    asyncio.run(main())


def test_closing_an_async_stream_waits_for_the_run_s_end(stalling, journal):
    async def main():
        async with aclosing(stalling.astream("go")) as events:
            await anext(events)
        return journal.run("last")["status"]

    assert asyncio.run(main()) == "cancelled"


def test_cancelling_the_task_cancels_the_run(stalling, journal):
    async def main():
        async for event in stalling.astream("go"):
            if event.type == "text":
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())

    assert journal.run("last")["status"] == "cancelled"


def test_a_stream_that_is_never_read_starts_nothing():
    model = ScriptedModel(["done"])

    AgentRunner(model).stream("go").close()

    assert model.requests == []


def test_a_program_can_end_with_a_stream_half_read():
    program = """
import time
from prometheus import *
def nap(): time.sleep(600)
events = AgentRunner(ScriptedModel([ToolCall("nap")]), [nap]).stream("go")
next(event for event in events if event.type == "tool_started")
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=REPO, capture_output=True, text=True, timeout=20)

    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("collect", [by_stream, by_astream])
@pytest.mark.parametrize("reason", ["timeout", "cancelled"])
def test_a_stream_that_is_stopped_while_it_waits_for_its_session_ends_with_a_result(collect, reason):
    entered, release, cancel = threading.Event(), threading.Event(), threading.Event()

    def hold():
        entered.set()
        release.wait(30)

    with Journal("journal.db") as journal:
        busy = AgentRunner(ScriptedModel([ToolCall("hold", {}), "done"]), [hold], journal=journal)
        first = threading.Thread(target=busy.run, args=["one"], kwargs={"session": "talk"})
        first.start()
        assert entered.wait(30)
        if reason == "cancelled":
            cancel.set()
        runner = AgentRunner(EchoModel(), journal=journal, timeout=0.05 if reason == "timeout" else None)
        try:
            last = collect(runner, "two", session="talk", cancel=cancel)[-1]
        finally:
            release.set()
            first.join()

    assert (last.type, last.stop_reason, last.result.stop_reason) == ("run_finished", reason, reason)
