"""What an application relies on: prompts made for each run, sessions, logs, wrappers and stored outputs."""

import asyncio
import logging
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

import pytest

from prometheus import (
    AgentRunner,
    ConfigError,
    EchoModel,
    Journal,
    OpenAIModel,
    ScriptedModel,
    ToolCall,
    ToolError,
    ToolRegistry,
    _proxy_for,
    builtin_tools,
)
from support import calls

T = TypeVar("T")


@dataclass
class Bill:
    total: int


@dataclass
class Invoice:
    number: str


@dataclass
class TaxedBill:
    total: int
    tax: int = 0


@dataclass
class Page(Generic[T]):
    items: list[T]
    next: "Page[T] | None" = None


@dataclass
class Bills(Page[Bill]):
    owner: str = ""


@pytest.fixture
def journal():
    with Journal("journal.db") as opened:
        yield opened


def told(function, **arguments):
    """What the model is told when it calls this tool."""
    (offered,) = ToolRegistry([function])
    return AgentRunner(ScriptedModel([ToolCall(offered.name, arguments), "done"]), [offered]).run("go").messages[2]


def test_a_function_gives_the_system_prompt_once_for_each_run():
    days = iter(["Monday", "Tuesday"])
    model = ScriptedModel([ToolCall("missing"), "done", "done"])
    runner = AgentRunner(model, system_prompt=lambda: next(days))

    runner.run("go")
    runner.run("go")

    assert [request.messages[0].content for request in model.requests] == ["Monday", "Monday", "Tuesday"]


def test_the_system_prompt_s_function_may_be_async():
    async def prompt():
        return "Be brief."

    result = asyncio.run(AgentRunner(EchoModel(), system_prompt=prompt).arun("go"))

    assert result.messages[0].content == "Be brief."


def test_a_system_prompt_that_is_no_text_is_named():
    with pytest.raises(ConfigError, match="system_prompt"):
        AgentRunner(EchoModel(), system_prompt=lambda: 5).run("go")


def test_an_error_in_the_system_prompt_s_function_reaches_the_caller_and_spares_the_session(journal):
    prompts = ["Be brief."]
    runner = AgentRunner(EchoModel(), system_prompt=lambda: prompts.pop(), journal=journal)
    runner.run("one", session="diary")

    with pytest.raises(IndexError):
        runner.run("two", session="diary")
    prompts.append("Be kind.")
    result = runner.run("three", session="diary")

    assert [run["status"] for run in journal.runs()] == ["completed", "completed"]
    assert [message.content for message in result.messages] == ["Be kind.", "one", "one", "three", "three"]


def test_a_resumed_run_keeps_the_system_prompt_that_it_began_with(journal):
    days = iter(["Monday", "Tuesday"])
    model = ScriptedModel([ToolCall("missing"), "done"])
    AgentRunner(model, system_prompt=lambda: next(days), max_turns=1, journal=journal).run("go")

    result = AgentRunner(model, system_prompt=lambda: next(days), journal=journal).resume("last")

    assert (result.output, result.messages[0].content) == ("done", "Monday")


def test_a_run_sees_its_own_session_and_no_other(journal):
    runner = AgentRunner(EchoModel(), journal=journal)
    runner.run("one", session="ada")
    runner.run("other", session="bob")

    result = asyncio.run(runner.arun("two", session="ada"))

    assert [message.content for message in result.messages] == ["one", "one", "two", "two"]


def test_a_session_needs_a_journal():
    with pytest.raises(ConfigError, match="journal"):
        AgentRunner(EchoModel()).run("go", session="ada")


def test_an_unexpected_exception_in_a_tool_is_logged_with_its_traceback(caplog):
    def divide():
        return 1 / 0

    message = told(divide)

    assert [(record.name, record.levelno) for record in caplog.records] == [("prometheus", logging.WARNING)]
    assert "return 1 / 0" in caplog.text
    assert "ZeroDivisionError" in message.content and "Traceback" not in message.content


def test_a_tool_error_is_not_logged(caplog):
    def refuse():
        raise ToolError("no")

    assert told(refuse).content == "error: no"
    assert caplog.records == []


def test_a_built_in_tool_s_everyday_failure_is_not_logged(caplog):
    steps = [ToolCall("read_file", {"path": "missing"}), ToolCall("list_dir", {"path": "missing"}), "done"]

    AgentRunner(ScriptedModel(steps), builtin_tools(".")).run("go")

    assert caplog.records == []


def test_a_logged_traceback_holds_no_key(caplog):
    key = "sk-made-up-5c1d9e77b2a4"
    OpenAIModel(api_key=key)

    def leak():
        raise ValueError(f"{key} was refused")

    told(leak)

    assert "Traceback" in caplog.text and key not in caplog.text


def test_a_wrapped_tool_keeps_its_name_its_schema_and_its_typed_arguments():
    async def pay(bill: Bill) -> int:
        """Pay a bill."""
        return bill.total

    (original,) = ToolRegistry([pay])
    wrapped = replace(original, function=lambda **arguments: original(**arguments) + 1)

    assert ToolRegistry([wrapped]).schemas() == ToolRegistry([pay]).schemas()
    assert told(wrapped, bill={"total": "7"}).content == "8"


def test_an_async_wrapper_can_call_an_async_tool():
    async def double(n: int) -> int:
        return 2 * n

    async def wrapper(**arguments):
        return await original.function(**arguments) + 1

    (original,) = ToolRegistry([double])
    model = ScriptedModel([ToolCall("double", {"n": 2}), "done"])
    runner = AgentRunner(model, [replace(original, function=wrapper)], timeout=5)

    assert asyncio.run(runner.arun("go")).messages[2].content == "5"


def test_a_wrapped_agent_is_still_a_sub_agent():
    original = AgentRunner(EchoModel(), name="inner").as_tool()
    wrapped = replace(original, function=lambda **arguments: original(**arguments).upper())
    runner = AgentRunner(ScriptedModel([ToolCall("inner", {"inputs": "hi"}), "done"]), [wrapped])

    events = list(runner.stream("go"))

    assert [event.depth for event in events if event.type == "run_started"] == [0, 1]
    assert events[-1].result.messages[2].content == "HI"


class Subclassed(OpenAIModel):
    def complete(self, *args, **options):
        return super().complete(*args, **options)


class Wrapped:
    def __init__(self, name):
        self.inner = OpenAIModel(name)

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def complete(self, messages, tools=(), **options):
        return self.inner.complete(messages, tools, **options)


@pytest.mark.parametrize("kind", [Subclassed, Wrapped])
def test_a_wrapped_model_keeps_its_name_and_streams(serve, kind):
    serve("hello")

    events = list(AgentRunner(kind("large")).stream("go"))

    assert events[0].model == "large"
    assert [event.text for event in events if event.type == "text"] == ["hello"]


@pytest.mark.parametrize("kind", [Subclassed, Wrapped])
def test_a_wrapped_model_sends_the_same_request_for_a_typed_answer(serve, kind):
    server = serve(calls(("final_answer", {"total": 7})))

    results = [AgentRunner(model("large"), output_type=Bill).run("go") for model in (OpenAIModel, kind)]

    assert [result.output for result in results] == [Bill(7), Bill(7)]
    assert server.requests[1] == server.requests[0]


@pytest.mark.parametrize(
    ("before", "answer", "now", "output"),
    [
        (Bill, '{"total": 7}', Bill, Bill(7)),
        (Bill, '{"total": 7}', Invoice, {"total": 7}),
        (Bill, '{"total": 7}', TaxedBill, {"total": 7}),
        (Bill, '{"total": 7}', None, {"total": 7}),
        (Bill, ToolCall("final_answer", {"total": 7}), None, {"total": 7}),
        (Bill, ToolCall("final_answer", {"total": 7}), Invoice, {"total": 7}),
        (None, "seven", Bill, "seven"),
        (None, '{"total": 7}', Bill, '{"total": 7}'),
    ],
)
def test_resuming_a_finished_run_gives_its_stored_output_whatever_the_type_is_now(journal, before, answer, now, output):
    AgentRunner(ScriptedModel([answer]), output_type=before, journal=journal).run("go")

    result = AgentRunner(ScriptedModel([]), output_type=now, journal=journal).resume("last")

    assert (result.stop_reason, result.output) == ("completed", output)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_https_proxy_is_refused_without_showing_its_password(monkeypatch, scheme):
    """Servers on loopback skip the proxy, so this asks the function that decides, and connects to nothing."""
    monkeypatch.setenv(f"{scheme}_proxy", "https://me:hunter2@proxy.invalid:3128")

    with pytest.raises(ConfigError, match="https:// proxy") as caught:
        _proxy_for(scheme, "model.invalid")

    assert "hunter2" not in str(caught.value)


def test_a_generic_dataclass_is_an_output_type():
    answer = '{"items": [{"total": 1}], "next": {"items": [{"total": 2}]}}'

    result = AgentRunner(ScriptedModel([answer]), output_type=Page[Bill]).run("go")

    assert result.output == Page([Bill(1)], Page([Bill(2)]))


def test_a_subclass_of_a_generic_dataclass_keeps_its_argument():
    result = AgentRunner(ScriptedModel(['{"items": [{"total": 1}]}']), output_type=Bills).run("go")

    assert result.output == Bills([Bill(1)])


def test_one_generic_dataclass_serves_two_arguments_of_different_types():
    def merge(bills: Page[Bill], numbers: Page[int]) -> int:
        return bills.items[0].total + numbers.items[0]

    assert told(merge, bills={"items": [{"total": 1}]}, numbers={"items": [2]}).content == "3"
    assert "numbers.items[0]" in told(merge, bills={"items": []}, numbers={"items": ["two"]}).content
