"""Agents as tools."""

import asyncio
import pickle
import re
import threading
from dataclasses import dataclass

import pytest

from prometheus import (
    AgentRunner,
    AssistantReply,
    ConfigError,
    EchoModel,
    Journal,
    ScriptedModel,
    ToolCall,
    ToolRegistry,
    Usage,
    tool,
)


def ask(name="child", inputs="task"):
    return ToolCall(name, {"inputs": inputs})


def agent(name, replies, tools=(), **options):
    return AgentRunner(ScriptedModel(replies), tools, name=name, **options)


def parent_of(child, **options):
    return agent("parent", [ask(child.name), "done"], [child], **options)


def results(result):
    return [message.content for message in result.messages if message.role == "tool"]


def costing(tokens, content=None, *made):
    return AssistantReply(content, made, Usage(tokens))


def test_an_agent_is_offered_under_its_name_and_takes_inputs():
    child = AgentRunner(EchoModel(), name="Fact Checker", description="Checks facts.")

    found = ToolRegistry([child]).schemas()[0]["function"]

    assert found["name"] == "Fact_Checker"
    assert re.search(r"agent Fact Checker.*returns text.*Checks facts\.", found["description"])
    assert found["parameters"]["required"] == ["inputs"]


def test_a_typed_agent_is_offered_with_the_fields_that_it_returns():
    @dataclass
    class Verdict:
        is_true: bool
        source: str

    found = ToolRegistry([agent("child", [], output_type=Verdict)]).schemas()[0]["function"]

    assert "returns JSON with is_true, source" in found["description"]


def test_two_unnamed_agents_are_told_to_take_names():
    with pytest.raises(ConfigError, match="name="):
        ToolRegistry([AgentRunner(EchoModel()), AgentRunner(EchoModel())])


def test_an_agent_that_two_registries_hold_is_one_tool():
    child = AgentRunner(EchoModel(), name="child")

    assert [each.name for each in ToolRegistry([ToolRegistry([child]), ToolRegistry([child])])] == ["child"]


def test_the_child_sees_only_its_inputs_and_the_parent_only_its_output():
    child = agent("child", ["found it"], system_prompt="search")

    result = parent_of(child, system_prompt="lead").run("go")

    assert [m.content for m in child.model.requests[0].messages] == ["search", "task"]
    assert (results(result), len(result.turns)) == (["found it"], 2)


def test_a_typed_output_reaches_the_parent_as_json():
    @dataclass
    class Count:
        n: int

    assert results(parent_of(agent("child", ['{"n": "3"}'], output_type=Count)).run("go")) == ['{"n":3}']


@pytest.mark.parametrize(
    ("reply", "options", "words"),
    [
        (OSError("unplugged"), {}, "unplugged"),
        (ToolCall("missing"), {"max_turns": 1}, "max_turns"),
        (costing(9, None, ToolCall("missing")), {"token_budget": 5}, "budget"),
        (AssistantReply("no", finish="refused"), {}, "refused"),
        ("never", {"timeout": 1e-9}, "timeout"),
    ],
)
def test_a_childs_failure_is_an_error_that_the_parent_survives(reply, options, words):
    result = parent_of(agent("child", [reply], **options)).run("go")

    assert result.output == "done"
    assert results(result)[0].startswith("error:") and words in results(result)[0]


def test_children_run_in_parallel_and_each_result_comes_as_soon_as_it_is_there():
    quick_done = threading.Event()

    class Waiting:
        def complete(self, messages):
            text = messages[-1].content
            return AssistantReply(text if text == "quick" or quick_done.wait(20) else "alone")

    def listen(event):
        if event.type == "tool_finished":
            quick_done.set()

    parent = agent(
        "parent", [[ask(inputs="slow"), ask(inputs="quick")], "done"], [AgentRunner(Waiting(), name="child")]
    )

    assert results(parent.run("go", on_event=listen)) == ["slow", "quick"]


def test_events_and_usage_of_all_descendants_reach_the_top():
    leaf = agent("leaf", [costing(1, "a"), costing(1, "b")])
    child = agent("child", [costing(10, None, ask("leaf"), ask("leaf")), costing(10, "c")], [leaf])
    events = []

    result = agent("parent", [costing(100, None, ask()), costing(100, "d")], [child]).run("go", on_event=events.append)

    ends = {e.run_id.removeprefix(result.run_id): (e.agent, e.usage["total_tokens"]) for e in events if "turns" in e}
    assert ends == {"": ("parent", 222), ".1": ("child", 22), ".1.1": ("leaf", 1), ".1.2": ("leaf", 1)}
    assert {e.text: e.agent for e in events if e.type == "text"} == dict(a="leaf", b="leaf", c="child", d="parent")
    numbers = [e.seq for e in events if e.type != "text"]
    assert (numbers, result.usage.total_tokens) == (list(range(1, len(numbers) + 1)), 222)


def test_every_event_says_how_deep_its_agent_is():
    leaf = agent("leaf", [ToolCall("missing"), "a"])
    child = agent("child", [ask("leaf"), "b"], [leaf])
    events = []

    parent_of(child).run("go", on_event=events.append)

    assert {(event.agent, event.depth) for event in events} == {("parent", 0), ("child", 1), ("leaf", 2)}
    assert [event.depth for event in events if event.type == "text"] == [2, 1, 0]


@pytest.mark.parametrize(
    ("reply", "failed"),
    [("error: is how I begin", False), (AssistantReply("no", finish="refused"), True), (OSError("unplugged"), True)],
    ids=["completed", "stopped short", "raised"],
)
def test_the_call_of_a_child_has_failed_unless_the_child_completed(reply, failed):
    events = []

    parent_of(agent("child", [reply])).run("go", on_event=events.append)

    assert [event.failed for event in events if event.type == "tool_finished"] == [failed]


def test_the_parents_budget_stops_the_child():
    child = agent("child", [costing(40, None, ToolCall("missing"))] * 9)

    result = agent("parent", [costing(5, None, ask())], [child], token_budget=100).run("go")

    assert (result.stop_reason, result.usage.total_tokens, len(child.model.requests)) == ("budget", 125, 3)


def test_cancelling_the_parent_stops_the_child():
    cancel, events = threading.Event(), []

    async def wait():
        cancel.set()
        await asyncio.sleep(60)

    child = agent("child", [ToolCall("wait"), "never"], [wait])

    result = parent_of(child).run("go", on_event=events.append, cancel=cancel)

    assert (result.stop_reason, len(child.model.requests)) == ("cancelled", 1)
    assert (events[-1].type, events[-1].agent) == ("run_finished", "parent")


def test_every_run_that_started_finishes_though_a_descendants_tool_hangs():
    cancel, release, events = threading.Event(), threading.Event(), []

    def hang():
        cancel.set()
        release.wait(30)

    child = agent("child", [ask("leaf")], [agent("leaf", [ToolCall("hang")], [hang])])

    parent_of(child).run("go", on_event=events.append, cancel=cancel)
    release.set()

    assert [e.agent for e in events if e.type == "run_finished"] == ["leaf", "child", "parent"]


def test_the_parents_timeout_stops_the_child():
    async def wait():
        await asyncio.sleep(60)

    assert parent_of(agent("child", [ToolCall("wait")], [wait]), timeout=0.05).run("go").stop_reason == "timeout"


def guarded_child(done):
    @tool(needs_approval=True)
    def launch():
        done.append("launched")

    return agent("child", [ToolCall("launch"), "over"], [launch])


@pytest.mark.parametrize("verdict", [True, False])
def test_a_childs_call_is_put_to_the_parents_approver(verdict):
    done, asked = [], []

    result = parent_of(guarded_child(done), approve=lambda call: asked.append(call.name) or verdict).run("go")

    assert (result.output, asked, bool(done)) == ("done", ["launch"], verdict)


def test_with_nobody_to_ask_the_whole_run_waits_and_resumes_inside_the_child(tmp_path):
    done, journal = [], Journal(tmp_path / "journal.db")
    child = guarded_child(done)

    waiting = parent_of(child, journal=journal).run("go")
    assert (waiting.stop_reason, done) == ("needs_approval", [])

    resumed = agent("parent", ["done"], [child], journal=journal, approve=lambda call: True).resume(waiting.run_id)
    assert (results(resumed), done, len(child.model.requests)) == (["over"], ["launched"], 2)


def test_a_listeners_error_on_a_childs_event_fails_the_whole_run():
    def listen(event):
        if event.agent == "child":
            raise LookupError("my bug")

    with pytest.raises(LookupError, match="my bug"):
        parent_of(agent("child", ["a"])).run("go", on_event=listen)


class PassingOn:
    def complete(self, messages):
        return AssistantReply(messages[-1].content) if messages[-1].role == "tool" else ask("self")


@pytest.fixture
def recursive():
    runner = AgentRunner(PassingOn(), name="self")
    runner.tools.add(runner)
    return runner


def test_depth_is_bounded(recursive):
    events = []

    result = recursive.run("go", on_event=events.append)

    assert result.output.startswith("error:") and "deep" in result.output
    assert max(event.run_id.count(".") for event in events) == 8


def test_an_agent_that_calls_itself_can_be_pickled_and_closed(recursive):
    with pickle.loads(pickle.dumps(recursive)) as runner:
        assert runner.run("go").stop_reason == "completed"
