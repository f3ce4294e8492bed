"""Parallel and sequential calls, `map`, threads and pickling."""

import contextvars
import copy
import datetime
import enum
import functools
import itertools
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from prometheus import (
    AgentRunner,
    AssistantReply,
    ConfigError,
    EchoModel,
    ModelError,
    OpenAIModel,
    ScriptedModel,
    ToolCall,
    builtin_tools,
    tool,
)


class Relay:
    """Hands the prompt to the tool `work`, and answers with its result."""

    def complete(self, messages):
        last = messages[-1]
        if last.content == "fail":
            raise OSError("unplugged")
        return AssistantReply(last.content) if last.role == "tool" else ToolCall("work", {"inputs": last.content})


class Size(enum.Enum):
    BIG = "big"


@dataclass
class Tree:
    size: Size
    children: list["Tree"]


@tool(name="work")
def shout(inputs: str, tree: Tree | None = None, days: dict[int, datetime.date] | None = None, /, path: Path = Path()):
    return inputs.upper()


@tool(name="work")
@functools.cache
def cached_shout(inputs: str):
    return inputs.upper()


def turn(tools, made, **options):
    result = AgentRunner(ScriptedModel([made, "done"]), tools).run("go", **options)
    return [message.content for message in result.messages if message.role == "tool"]


def test_calls_run_together_and_are_answered_in_order_though_they_end_in_reverse():
    ended = [threading.Event() for _ in range(9)]
    ended[8].set()

    def work(n: int):
        return n if ended[n + 1].wait(20) else "alone"

    def listen(event):
        if event.type == "tool_finished":
            ended[int(event.call_id)].set()

    assert turn([work], [ToolCall("work", {"n": n}, str(n)) for n in range(8)], on_event=listen) == list("01234567")


def test_more_calls_than_threads_are_all_answered_in_order():
    def work(n: int):
        return 1 // (n % 7) * 0 + n

    answers = turn([work], [ToolCall("work", {"n": n}) for n in range(200)])

    assert [each[:6] for each in answers] == [str(n) if n % 7 else "error:" for n in range(200)]


def test_a_sequential_tool_keeps_its_place_among_parallel_ones():
    pair, state, events = threading.Barrier(2, timeout=20), [], []

    def read():
        pair.wait()
        return len(state)

    @tool(sequential=True)
    def write():
        state.append(1)

    made = [ToolCall(name) for name in "read read write write read read".split()]

    assert turn([read, write], made, on_event=events.append) == ["0", "0", "ok", "ok", "2", "2"]
    assert "".join("(" if e.type == "tool_started" else ")" for e in events if "call_id" in e) == "(())()()(())"


def test_builtins_that_change_something_keep_their_place(tmp_path):
    tools = builtin_tools(tmp_path)
    made = [
        ToolCall("write_file", {"path": "a.txt", "content": "first"}),
        ToolCall("read_file", {"path": "a.txt"}),
        ToolCall("edit_file", {"path": "a.txt", "old": "first", "new": "second"}),
        ToolCall("read_file", {"path": "a.txt"}),
    ]

    answers = turn(tools, made)

    assert "first" in answers[1] and "second" in answers[3]
    assert {each.name for each in tools if each.sequential} >= {"write_file", "edit_file", "run_command"}


def test_tools_see_the_callers_context_variables():
    user = contextvars.ContextVar("user")
    user.set("ada")

    def work(inputs: str = ""):
        return user.get()

    async def later():
        return user.get()

    assert turn([work, later], [ToolCall("work"), ToolCall("later")]) == ["ada", "ada"]
    assert [each.output for each in AgentRunner(Relay(), [work]).map(["a", "b"])] == ["ada", "ada"]


def test_one_runner_serves_many_threads():
    runner, prompts = AgentRunner(Relay(), [shout]), [f"p{n}" for n in range(100)]

    with ThreadPoolExecutor(16) as pool:
        found = list(pool.map(runner.run, prompts))

    assert [(each.output, len(each.messages)) for each in found] == [(each.upper(), 4) for each in prompts]


def test_map_runs_as_many_at_once_as_it_is_told_and_keeps_the_order():
    barrier, threads = threading.Barrier(4, timeout=20), set()

    def work(inputs: str):
        threads.add(threading.current_thread())
        barrier.wait()
        return inputs

    found = AgentRunner(Relay(), [work]).map("a b c d".split(), concurrency=4)

    assert ([each.output for each in found], len(threads)) == (list("abcd"), 4)


def test_map_takes_only_a_little_of_an_endless_source():
    source = itertools.count()
    found = AgentRunner(EchoModel()).map(map(str, source), concurrency=2)

    assert [each.output for each in itertools.islice(found, 3)] == ["0", "1", "2"]
    found.close()
    assert next(source) < 50


def test_a_failed_run_is_a_result_of_map():
    found = list(AgentRunner(Relay(), [shout]).map(["a", "fail", None, "b"]))

    assert [each.stop_reason for each in found] == ["completed", "failed", "failed", "completed"]
    assert "unplugged" in found[1].error and "prompt" in found[2].error


def test_map_gives_the_runs_under_way_before_it_raises_its_sources_error():
    broken, found = threading.Event(), []

    def work(inputs: str):
        broken.wait(20)
        return inputs

    def source():
        yield from "ab"
        broken.set()
        raise ValueError("a bad line")

    with pytest.raises(ValueError, match="a bad line"):
        found.extend(each.output for each in AgentRunner(Relay(), [work]).map(source()))

    assert found == ["a", "b"]


def test_closing_a_map_does_not_wait_for_a_hung_tool():
    hung, release, outcome = threading.Event(), threading.Event(), []

    def work(inputs: str):
        if inputs == "hang":
            hung.set()
            outcome.append(release.wait(5))
        return hung.wait(20)

    found = AgentRunner(Relay(), [work]).map(["a", "hang"])
    next(found)
    found.close()

    assert outcome == []
    release.set()


@pytest.mark.parametrize(("prompts", "concurrency"), [("one prompt", 8), (["a"], 0), (["a"], 1.5)])
def test_map_refuses_wrong_arguments_at_once(prompts, concurrency):
    with pytest.raises(ConfigError):
        AgentRunner(EchoModel()).map(prompts, concurrency)


@dataclass
class Note:
    content: str

    def __post_init__(self):
        self.lock = threading.Lock() if self.content == "unpicklable" else None


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def test_map_works_in_other_processes(processes):
    found = AgentRunner(Relay(), [shout]).map(["a", "fail", "b"], executor=processes)

    assert [each.output for each in found] == ["A", None, "B"]


def test_a_planned_answer_comes_back_from_another_process(processes):
    (result,) = AgentRunner(EchoModel(), output_type=Note, strategy="default").map(["a"], executor=processes)

    assert isinstance(result.output, Note) and result.output.plan[0].checked


def test_a_run_that_its_executor_loses_is_a_result_of_map(processes):
    found = AgentRunner(EchoModel(), output_type=Note).map(["a", "unpicklable", "b"], executor=processes)

    assert [each.stop_reason for each in found] == ["completed", "failed", "completed"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
@pytest.mark.parametrize("work", [shout, cached_shout, AgentRunner(Relay(), [shout], name="work")])
def test_a_used_runner_can_be_copied_and_pickled(clone, work, tmp_path):
    runner = AgentRunner(Relay(), [work, builtin_tools(tmp_path)])
    result = runner.run("a")

    assert clone(runner).run("b").output == "B"
    assert clone(result) == result


def test_a_runner_with_an_open_connection_can_be_pickled(serve):
    serve("hello")
    runner = AgentRunner(OpenAIModel("m"), [shout])
    runner.run("a")

    assert pickle.loads(pickle.dumps(runner)).run("b").output == "hello"


def test_a_model_error_keeps_its_result_when_pickled():
    with pytest.raises(ModelError) as caught:
        AgentRunner(Relay()).run("fail")

    assert pickle.loads(pickle.dumps(caught.value)).result == caught.value.result
