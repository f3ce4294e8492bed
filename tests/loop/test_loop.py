"""The loop: the model protocol, results, events and history."""

import json
from dataclasses import dataclass

import pytest

from prometheus import (
    AgentRunner,
    AssistantReply,
    ConfigError,
    EchoModel,
    Message,
    ModelError,
    OpenAIModel,
    ScriptedModel,
    ToolCall,
    ToolError,
    Usage,
    tool,
)
from support import calls
from support.wire_formats import refusal


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


class Replying:
    def __init__(self, reply):
        self.reply = reply

    def complete(self, messages):
        return self.reply


def roles(messages):
    return [message.role for message in messages]


def test_a_model_needs_nothing_but_complete():
    class Echo:
        def complete(self, messages):
            return AssistantReply(content=f"heard: {messages[-1].content}")

    result = AgentRunner(Echo(), tools=[add], system_prompt="keep it short").run("steal the fire")

    assert (result.output, result.stop_reason, len(result.turns)) == ("heard: steal the fire", "completed", 1)
    assert roles(result.messages) == ["system", "user", "assistant"]
    assert (str(result.stop_reason), result.error) == ("completed", None)


def naming(tools):
    return AssistantReply(tools[0]["function"]["name"])


async def naming_later(self, messages, tools):
    return naming(tools)


@pytest.mark.parametrize(
    "complete",
    [
        lambda self, messages, tools: naming(tools),
        lambda self, messages, tools=None: naming(tools),
        lambda self, messages, *, tools: naming(tools),
        lambda self, messages, tools, /: naming(tools),
        lambda self, history, schemas: naming(schemas),
        lambda self, messages, **options: naming(options["tools"]),
        staticmethod(lambda messages, tools: naming(tools)),
        naming_later,
    ],
)
def test_a_model_that_asks_for_the_tools_gets_their_schemas(complete):
    model = type("Model", (), {"complete": complete})()

    assert AgentRunner(model, [add]).run("go").output == "add"


@dataclass
class Sum:
    total: int


def test_a_model_that_takes_any_keyword_gets_every_option():
    given = {}

    class Open:
        def complete(self, messages, **options):
            given.update(options)
            return '{"total": 3}'

    AgentRunner(Open(), [add], output_type=Sum).run("go", on_event=lambda event: None)

    assert given.keys() == {"tools", "schema", "on_text", "on_retry", "on_wait"}
    assert given["tools"][0]["function"]["name"] == "add"
    assert list(given["schema"]["properties"]) == ["total"]
    assert callable(given["on_text"])
    assert callable(given["on_retry"])


class NamesTools(OpenAIModel):
    def complete(self, messages, tools=(), **options):
        return super().complete(messages, tools, **options)


class NamesNothing(OpenAIModel):
    def complete(self, *args, **options):
        return super().complete(*args, **options)


class RenamesTools(OpenAIModel):
    def complete(self, history, schemas, **options):
        return super().complete(history, schemas, **options)


class NamesOneOption(OpenAIModel):
    def complete(self, messages, *, schema=None, **options):
        return super().complete(messages, schema=schema, **options)


subclasses = pytest.mark.parametrize("subclass", [NamesTools, NamesNothing, RenamesTools, NamesOneOption])


@subclasses
def test_a_subclass_that_passes_its_keywords_on_offers_tools_streams_and_reports_retries(serve, subclass):
    server = serve(refusal(503), "done")
    events = []

    AgentRunner(subclass("m"), [add]).run("go", on_event=events.append)

    assert server.requests[-1].get("stream") is True
    assert [entry["function"]["name"] for entry in server.requests[-1]["tools"]] == ["add"]
    assert [event.type for event in events] == ["run_started", "retry", "text", "reply", "run_finished"]


@subclasses
def test_a_subclass_that_passes_its_keywords_on_sends_the_response_format(serve, subclass):
    server = serve('{"total": 3}')

    result = AgentRunner(subclass("m"), output_type=Sum).run("go")

    assert result.output == Sum(3)
    assert "response_format" in server.requests[0]


def test_the_text_of_a_model_that_ignores_its_keywords_still_reaches_the_listener():
    class Deaf:
        def complete(self, messages, **options):
            return "done"

    events = []

    AgentRunner(Deaf()).run("go", on_event=events.append)

    assert [event.text for event in events if event.type == "text"] == ["done"]


def test_a_model_that_changes_its_messages_does_not_change_the_run():
    class Popping:
        def complete(self, messages):
            return AssistantReply(messages.pop().content)

    assert roles(AgentRunner(Popping()).run("go").messages) == ["user", "assistant"]


@pytest.mark.parametrize("absent", ["tool_calls", "usage"])
def test_a_reply_may_say_none_for_what_it_lacks(absent):
    assert AgentRunner(Replying(AssistantReply("hi", **{absent: None}))).run("go").output == "hi"


@pytest.mark.parametrize(
    "reply",
    [None, {"content": "hi"}, AssistantReply({"a": 1}), AssistantReply(tool_calls=[{"name": "add"}])],
    ids=["none", "dict", "content", "calls"],
)
def test_a_malformed_reply_is_a_model_error(reply):
    with pytest.raises(ModelError) as caught:
        AgentRunner(Replying(reply)).run("go")

    assert caught.value.result.stop_reason == "failed"


def test_a_failing_model_raises_with_the_run_so_far():
    model = ScriptedModel([ToolCall("add", {"a": 1}), OSError("unplugged")])

    with pytest.raises(ModelError, match="unplugged") as caught:
        AgentRunner(model, [add]).run("go")

    assert roles(caught.value.result.messages) == ["user", "assistant", "tool"]


def test_a_script_that_runs_out_says_so():
    with pytest.raises(ModelError, match="no reply"):
        AgentRunner(ScriptedModel([])).run("go")


def test_a_runner_keeps_nothing_from_run_to_run(tmp_path):
    runner = AgentRunner(EchoModel())

    first, second = runner.run("één 🔥"), runner.run("two")

    assert (first.output, second.output, len(second.messages)) == ("één 🔥", "two", 2)
    assert first.run_id != second.run_id
    assert not list(tmp_path.iterdir())


def test_each_request_extends_the_one_before_and_usage_adds_up():
    steps = [AssistantReply(None, [ToolCall("add", {"a": n})], Usage(10 * n, 2, n)) for n in (1, 2, 3)]
    model = ScriptedModel([*steps, "done"])

    result = AgentRunner(model, [add], "be brief").run("go")

    assert [request.messages for request in model.requests] == [result.messages[:n] for n in (2, 4, 6, 8)]
    assert (result.usage, result.usage.total_tokens) == (Usage(60, 6, 6), 66)


def test_max_turns_ends_a_run_that_never_answers():
    result = AgentRunner(Replying(ToolCall("add", {"a": 1})), [add], max_turns=3).run("go")

    assert (result.stop_reason, result.output, len(result.turns)) == ("max_turns", None, 3)
    assert "max_turns" in result.error


def test_an_answer_in_the_last_turn_counts():
    model = ScriptedModel([ToolCall("add", {"a": 1}), "done"])

    assert AgentRunner(model, [add], max_turns=2).run("go").stop_reason == "completed"


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (AssistantReply("half", finish="length"), "length"),
        (AssistantReply("no", finish="refused"), "refused"),
        (AssistantReply(" \n"), "invalid_output"),
        (AssistantReply(), "invalid_output"),
    ],
)
def test_only_a_whole_answer_is_completed(reply, reason):
    result = AgentRunner(Replying(reply)).run("go")

    assert result.stop_reason == reason
    assert result.error


def test_calls_with_missing_or_repeated_ids_each_get_their_own_result():
    turn = [ToolCall("add", {"a": n}, id=given) for n, given in enumerate(["x", "x", ""])]

    result = AgentRunner(ScriptedModel([turn, turn, "done"]), [add]).run("go")

    ids = [call.id for message in result.turns for call in message.tool_calls]
    assert len(set(ids)) == 6
    assert [(m.tool_call_id, m.content) for m in result.messages if m.role == "tool"] == list(
        zip(ids, "123123", strict=True)
    )


def test_events_tell_the_run_in_order_as_plain_data():
    events = []
    model = ScriptedModel([ToolCall("add", {"a": 2}, id="c1"), "three"])

    result = AgentRunner(model, [add], name="Sum").run("go", on_event=events.append)

    assert " ".join(e.type for e in events) == "run_started reply tool_started tool_finished text reply run_finished"
    assert {(e.run_id, e.agent) for e in events} == {(result.run_id, "Sum")}
    assert [e.seq for e in events if e.type != "text"] == [1, 2, 3, 4, 5, 6]
    assert (events[2].arguments, events[3].call_id, events[3].content) == ({"a": 2}, "c1", "3")
    assert (events[-1].stop_reason, events[-1].output, events[-1].turns) == ("completed", "three", 2)
    assert json.loads(json.dumps(events)) == events


def divide(a: int, b: int) -> float:
    return a / b


def give_up():
    raise ToolError("it can't be done")


def repeat(text: str) -> str:
    return text


@tool(needs_approval=True)
def launch(target: str):
    return "launched"


def finish_of(call):
    """The `tool_finished` event of a call. Whatever needs approval is denied."""
    events = []
    tools = [add, divide, give_up, repeat, launch]
    AgentRunner(ScriptedModel([call, "done"]), tools, approve=lambda call: False).run("go", on_event=events.append)
    (finished,) = [event for event in events if event.type == "tool_finished"]
    return finished


FAILING_CALLS = {
    "exception": ToolCall("divide", {"a": 1, "b": 0}),
    "tool error": ToolCall("give_up"),
    "denial": ToolCall("launch", {"target": "moon"}),
    "bad arguments": ToolCall("add", {"a": "many"}),
    "unreadable arguments": ToolCall("add", '{"a": '),
    "unknown tool": ToolCall("subtract", {"a": 1}),
}
WORKING_CALLS = {
    "plain": ToolCall("add", {"a": 1}),
    "converted argument": ToolCall("add", {"a": "1"}),
    "text like an error": ToolCall("repeat", {"text": "error: this is only a line of a log"}),
    "text like an exit code": ToolCall("repeat", {"text": "exit code 1\n"}),
}
ALL_CALLS = FAILING_CALLS | WORKING_CALLS


@pytest.mark.parametrize("call", FAILING_CALLS.values(), ids=FAILING_CALLS)
def test_tool_finished_says_that_a_call_failed(call):
    assert finish_of(call).failed is True


@pytest.mark.parametrize("call", WORKING_CALLS.values(), ids=WORKING_CALLS)
def test_a_tool_that_returns_has_not_failed_whatever_its_text_says(call):
    assert finish_of(call).failed is False


@pytest.mark.parametrize("call", ALL_CALLS.values(), ids=ALL_CALLS)
def test_tool_finished_has_the_arguments_as_the_model_gave_them(call):
    assert finish_of(call).arguments == call.arguments


def test_every_event_of_the_run_itself_has_depth_zero(serve):
    serve(refusal(503), calls(("launch", {"target": "moon"})), '{"total": 3}')
    runner = AgentRunner(OpenAIModel("m"), [launch], output_type=Sum, approve=lambda call: True)
    events = []

    runner.run("go", on_event=events.append)

    assert {event.type for event in events} >= {"retry", "approval", "tool_finished", "text", "answer"}
    assert {event.depth for event in events} == {0}


def test_a_failed_run_still_has_a_last_event():
    events = []

    with pytest.raises(ModelError):
        AgentRunner(ScriptedModel([OSError("unplugged")])).run("go", on_event=events.append)

    assert (events[-1].type, events[-1].stop_reason) == ("run_finished", "failed")


@pytest.mark.parametrize("kind", ["run_started", "reply", "tool_started", "tool_finished", "text", "run_finished"])
def test_a_listeners_error_reaches_the_caller_and_not_the_model(kind):
    def listen(event):
        if event.type == kind:
            raise LookupError("my bug")

    model = ScriptedModel([[ToolCall("add", {"a": 1}), ToolCall("add", {"a": 2})], "done"])

    with pytest.raises(LookupError, match="my bug"):
        AgentRunner(model, [add]).run("go", on_event=listen)

    assert "my bug" not in str(model.requests)


def test_a_listener_that_redacts_an_event_does_not_rewrite_the_history():
    def redact(event):
        event.get("arguments", {}).clear()

    result = AgentRunner(ScriptedModel([ToolCall("add", {"a": 1}), "done"]), [add]).run("go", on_event=redact)

    assert result.turns[0].tool_calls[0].arguments == {"a": 1}


@pytest.mark.parametrize("as_json", [False, True])
def test_a_conversation_goes_on_from_a_results_messages(as_json):
    model = ScriptedModel([ToolCall("add", {"a": 1}), "two", "still two"])
    runner = AgentRunner(model, [add], "be brief")
    first = runner.run("one and one?")
    history = json.loads(json.dumps([m.to_dict() for m in first.messages])) if as_json else first.messages

    second = runner.run("sure?", history=history)

    assert model.requests[-1].messages == [*first.messages, Message("user", "sure?")]
    assert (len(second.turns), len(history)) == (1, 5)


def test_a_history_takes_the_system_prompt_of_the_runner_that_goes_on():
    first = AgentRunner(EchoModel(), system_prompt="old").run("a")

    second = AgentRunner(EchoModel(), system_prompt="new").run("b", first.messages)

    assert [m.content for m in second.messages] == ["new", "a", "a", "b", "b"]


def test_a_history_in_the_chat_completions_shape_gets_a_result_for_every_call(serve):
    server = serve("fine")
    asked = {"role": "assistant", **calls(("add", {"a": 1}), ("add", {"a": 2}))}
    second = {"role": "tool", "tool_call_id": asked["tool_calls"][1]["id"], "content": "3"}

    result = AgentRunner(OpenAIModel("m"), [add]).run("on", [{"role": "user", "content": "go"}, asked, second])

    sent = server.requests[0]["messages"]
    assert result.output == "fine"
    assert sent[2]["content"].startswith("error:") and "not run" in sent[2]["content"]
    assert sent[3]["content"] == "3"


def test_results_in_a_history_are_kept_when_their_calls_share_an_id():
    asked = Message("assistant", None, [ToolCall("add", {"a": n}, id="call_0") for n in (1, 2)])
    history = [Message("user", "go"), asked, *(Message("tool", text, tool_call_id="call_0") for text in "23")]

    result = AgentRunner(EchoModel()).run("on", history)

    assert [m.content for m in result.messages if m.role == "tool"] == ["2", "3"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("model", "qwen3"),
        ("model", EchoModel),
        ("max_turns", 0),
        ("max_turns", 2.5),
        ("max_turns", "3"),
        ("token_budget", -1),
        ("timeout", float("nan")),
        ("journal", "runs.db"),
        ("strategy", "planner"),
        ("approve", True),
        ("system_prompt", ["be brief"]),
    ],
)
def test_a_wrong_setting_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        AgentRunner(**{"model": EchoModel(), name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt", None),
        ("prompt", [{"role": "user", "content": "hi"}]),
        ("history", "earlier"),
        ("history", [{"content": "no role"}]),
        ("history", [{"role": "human", "content": "hi"}]),
        ("history", [{"role": "user", "content": 5}]),
        ("history", [Message("tool", "orphan", tool_call_id="x")]),
        ("on_event", [print]),
        ("cancel", True),
    ],
)
def test_a_wrong_argument_to_run_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        AgentRunner(EchoModel()).run(**{"prompt": "go", name: value})


@pytest.mark.parametrize("name", ["history", "images"])
def test_none_stands_for_no_history_and_no_images(name):
    assert AgentRunner(EchoModel()).run("go", **{name: None}).output == "go"
