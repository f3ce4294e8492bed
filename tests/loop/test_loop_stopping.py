"""Cancelling, time-outs, budgets and Ctrl-C, and what becomes of the calls that they cut short."""

import asyncio
import signal
import threading

import pytest

from prometheus import AgentRunner, AssistantReply, Journal, OpenAIModel, ScriptedModel, ToolCall, Usage, tool


def results(messages):
    return [message.content for message in messages if message.role == "tool"]


def steps(*numbers):
    return [ToolCall("step", {"n": n}) for n in numbers]


def test_a_run_that_is_cancelled_beforehand_asks_nothing():
    cancel, model = threading.Event(), ScriptedModel(["never"])
    cancel.set()

    result = AgentRunner(model).run("go", cancel=cancel)

    assert (result.stop_reason, result.output, model.requests) == ("cancelled", None, [])


def test_calls_left_by_a_cancel_are_answered_as_not_run_when_the_history_goes_on(serve):
    cancel, done = threading.Event(), []

    @tool(sequential=True)
    def step(n: int):
        done.append(n)
        cancel.set()

    stopped = AgentRunner(ScriptedModel([steps(1, 2)]), [step]).run("go", cancel=cancel)
    serve("fine")
    after = AgentRunner(OpenAIModel("m"), [step]).run("something else", stopped.messages)

    assert (stopped.stop_reason, after.output, done) == ("cancelled", "fine", [1])
    assert results(after.messages)[1].startswith("error:") and "not run" in results(after.messages)[1]


def test_calls_left_by_the_budget_run_on_a_resume(tmp_path):
    done = []

    def step(n: int):
        done.append(n)

    model = ScriptedModel([AssistantReply(None, steps(1), Usage(90, 10)), "done"])
    journal = Journal(tmp_path / "journal.db")

    stopped = AgentRunner(model, [step], token_budget=100, journal=journal).run("go")
    assert (stopped.stop_reason, done) == ("budget", [])

    resumed = AgentRunner(model, [step], journal=journal).resume(stopped.run_id)
    assert (resumed.output, done, results(model.requests[-1].messages)) == ("done", [1], ["ok"])


def test_a_budget_holds_for_a_model_that_reports_no_usage():
    model = ScriptedModel([ToolCall("missing", {"text": "x" * 1000})] * 16)

    assert AgentRunner(model, token_budget=600).run("go").stop_reason == "budget"


def test_ctrl_c_leaves_the_unstarted_calls_for_a_resume(tmp_path):
    done, events = [], []

    @tool(sequential=True)
    def step(n: int):
        done.append(n)
        if n == 2:
            signal.default_int_handler(signal.SIGINT, None)

    runner = AgentRunner(ScriptedModel([steps(1, 2, 3), "done"]), [step], journal=Journal(tmp_path / "journal.db"))

    with pytest.raises(KeyboardInterrupt):
        runner.run("go", on_event=events.append)
    assert (events[-1].stop_reason, done) == ("cancelled", [1, 2])

    first, second, third = results(runner.resume(events[-1].run_id).messages)
    assert (first, third, done) == ("ok", "ok", [1, 2, 3])
    assert "unknown" in second


def test_a_cancel_leaves_a_hung_tool_behind_and_ignores_its_late_result():
    cancel, release, threads, events = threading.Event(), threading.Event(), [], []

    def hang():
        threads.append(threading.current_thread())
        cancel.set()
        release.wait(30)
        return "late"

    result = AgentRunner(ScriptedModel([ToolCall("hang")]), [hang]).run("go", on_event=events.append, cancel=cancel)
    release.set()
    threads[0].join(30)

    assert (result.stop_reason, events[-1].type) == ("cancelled", "run_finished")
    assert ["unknown" in text for text in results(result.messages)] == [True]


def test_a_timeout_ends_a_model_that_never_answers():
    class Stalled:
        async def complete(self, messages):
            await asyncio.sleep(30)

    result = AgentRunner(Stalled(), timeout=0.05).run("go")

    assert result.stop_reason == "timeout"
    assert "timeout" in result.error


def test_a_cancel_reaches_into_an_async_tool():
    cancel, cleaned = threading.Event(), threading.Event()

    async def wait():
        try:
            cancel.set()
            await asyncio.sleep(60)
        finally:
            cleaned.set()

    result = AgentRunner(ScriptedModel([ToolCall("wait")]), [wait]).run("go", cancel=cancel)

    assert result.stop_reason == "cancelled"
    assert cleaned.wait(20)
