"""Overflow, silent cuts, repeats, and the limits of a run."""

import itertools
import json
import random
import socket
import threading
import tracemalloc

import pytest

from prometheus import AgentRunner, ContextOverflow, Message, OpenAIModel, ScriptedModel, ToolCall, Usage
from support import Raw, calls, chunk, cli
from support.wire_formats import SSE, play, refusal, stalls

FULL = refusal(400, "too long", code="context_length_exceeded")


def page(number: int, size: int = 1000):
    return f"<{number}>".ljust(size, ".")


def size_of(request):
    return len(json.dumps(request["messages"]))


def reader(pages, window=None, sizes=lambda number: 1000, count=None):
    """A server that has `pages` read. It refuses a prompt beyond its `window`, or reports `count(size)` tokens."""
    numbers = itertools.count()

    def reply(request):
        if window and size_of(request) > window:
            return FULL
        number = next(numbers)
        message = calls(("page", {"number": number, "size": sizes(number)})) if number < pages else {"content": "done"}
        return {**message, "usage": {"prompt_tokens": count(size_of(request))}} if count else message

    return reply


def read(history=(), **settings):
    events = []
    runner = AgentRunner(OpenAIModel("m"), [page], "the rules", max_turns=2000, **settings)
    result = runner.run("the task", history, on_event=events.append)
    return result, [each for each in events if each.type == "context_trimmed"]


def test_old_results_are_shortened_before_anything_is_dropped(serve):
    server = serve(reader(6, window=6500))

    result, trims = read()

    sent = server.requests[-1]["messages"]
    lengths = [len(each["content"]) for each in sent if each["role"] == "tool"]
    assert (result.output, len(trims), len(lengths)) == ("done", 1, 6)
    assert lengths == sorted(lengths)
    assert lengths[0] < 300 < lengths[-1] == 1000
    assert "shortened" in sent[3]["content"]


def test_then_the_oldest_exchanges_go_in_large_steps_and_the_result_keeps_all(serve):
    server = serve(reader(60, window=6000, sizes=lambda number: 300))

    result, trims = read()

    assert [each.content for each in result.messages if each.role == "tool"] == [page(n, 300) for n in range(60)]
    prompts = [each["messages"] for each in server.requests]
    assert all([each["content"] for each in prompt[:2]] == ["the rules", "the task"] for prompt in prompts)
    assert f"{len(result.messages) - len(prompts[-1])} earlier" in prompts[-1][2]["content"]
    misses = sum(later[: len(earlier)] != earlier for earlier, later in itertools.pairwise(prompts))
    assert 0 < misses == len(trims) <= 15


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_sizes_gets_through_and_the_newest_result_is_seen(serve, seed):
    rng = random.Random(seed)
    server = serve(reader(12, window=3000, sizes=lambda number: rng.choice([5, 200, 2000, 50_000])))

    assert read()[0].output == "done"
    answered = [each["messages"][-1]["content"] for each in server.requests[1:] if size_of(each) <= 3000]
    assert [each.partition(">")[0] for each in answered] == [f"<{number}" for number in range(12)]


def test_one_huge_result_does_not_cost_the_small_ones_before_it(serve):
    server = serve(reader(4, window=8000, sizes=lambda number: 100_000 if number == 3 else 20))

    assert read()[0].output == "done"
    assert [each["content"][:3] for each in server.requests[-1]["messages"][3::2]] == ["<0>", "<1>", "<2>", "<3>"]


def test_one_huge_call_does_not_wipe_out_all_that_the_model_has_done(serve):
    script = [calls(("page", {"number": 1, "size": 20})), calls(("page", {"text": "x" * 20_000})), "done"]
    server = serve(lambda request: FULL if size_of(request) > 8000 else script.pop(0))

    assert read()[0].output == "done"
    assert page(1, 20) in [each["content"] for each in server.requests[-1]["messages"]]


def test_a_long_history_gives_way_to_the_task(serve):
    server = serve(reader(0, window=3000))

    result, _ = read([Message(role, page(n, 200)) for n in range(50) for role in ("user", "assistant")])

    *_, before, task = server.requests[-1]["messages"]
    assert (before["content"], task["content"], len(result.messages)) == (page(49, 200), "the task", 103)


def test_a_task_that_cannot_fit_is_said_to(serve):
    server = serve(FULL)

    with pytest.raises(ContextOverflow, match=r"task alone.*too long") as caught:
        read([Message("user", "hello"), Message("assistant", "hello")])
    done = cli("run", "a long task")

    assert caught.value.result.stop_reason == "failed"
    assert len(server.requests) < 8
    assert (done.returncode, done.stdout) == (1, "")
    assert "task alone" in done.stderr


@pytest.mark.parametrize(
    "count", [lambda size: min(size, 6000) // 4, lambda size: size // 4 if size <= 6000 else 700], ids=["stall", "fall"]
)
def test_a_silent_cut_counts_as_an_overflow(serve, count):
    server = serve(reader(40, count=count))

    result, trims = read()

    assert result.output == "done"
    assert len(trims) >= 3
    assert max(map(size_of, server.requests)) < 9000
    assert result.usage.prompt_tokens == sum(count(size_of(each)) for each in server.requests)


def test_an_answer_to_a_prompt_that_leapt_far_past_a_silent_cut_is_not_taken(serve):
    serve(reader(3, sizes=lambda number: 100_000 if number == 2 else 500, count=lambda size: min(size, 8000) // 4))

    assert read()[1]


def test_a_silent_cut_is_noticed_when_the_prompt_grows_in_small_steps(serve):
    server = serve(reader(40, sizes=lambda number: 5, count=lambda size: min(size, 3000) // 4))

    assert read()[1]
    assert max(map(size_of, server.requests)) < 4500


@pytest.mark.parametrize("count", [lambda size: 0, lambda size: None, lambda size: 10, lambda size: size // 50])
def test_absent_constant_or_frugal_usage_is_no_cut(serve, count):
    serve(reader(8, count=count))

    result, trims = read()

    assert (len(result.turns), trims) == (9, [])


def uncached_only():
    """Counts as a server does that has the previous prompt in its cache, and reports only the rest."""
    sizes = [0]

    def count(size):
        sizes.append(size)
        return abs(sizes[-1] - sizes[-2]) // 4

    return count


@pytest.mark.parametrize(
    "sizes",
    [[4000, 200], [4000, 200, 200, 200, 200], [20_000, 1000, 50, 500], [4000, 100, 12_000, 100, 100]],
    ids=str,
)
def test_a_server_that_counts_only_uncached_tokens_does_not_seem_to_cut(serve, sizes):
    server = serve(reader(len(sizes), sizes=sizes.__getitem__, count=uncached_only()))

    result, trims = read()

    assert trims == []
    assert result.output == "done"
    assert len(server.requests) == len(sizes) + 1


@pytest.mark.parametrize("rest", [1, 40])
def test_a_count_that_collapses_once_the_cache_is_warm_is_no_cut(serve, rest):
    server = serve(reader(20, count=lambda size: size // 4 if size < 5000 else rest))

    _, trims = read()

    assert trims == []
    assert [message["content"] for message in server.requests[-1]["messages"][3::2]] == [page(n) for n in range(20)]


def test_a_thousand_turns_fit_a_small_window_in_flat_memory():
    numbers, marks = itertools.count(), []

    class Small:
        def complete(self, messages):
            if sum(len(each.content or "") + 50 for each in messages) > 4000:
                raise ContextOverflow("full")
            number = next(numbers)
            if number in (100, 900):
                tracemalloc.start()
            elif number in (200, 1000):
                marks.append(tracemalloc.get_traced_memory()[0])
                tracemalloc.stop()
            return ToolCall("page", {"number": number, "size": 300}) if number < 1000 else "done"

    result = AgentRunner(Small(), [page], max_turns=1001).run("go")

    assert (result.output, len(result.messages)) == ("done", 2002)
    assert marks[1] < 2 * marks[0] < 1_000_000


def told(*made):
    """For each of these calls of `page`, whether the model hears that it repeats itself."""
    result = AgentRunner(ScriptedModel([*(ToolCall("page", each) for each in made), "done"]), [page]).run("go")
    return ["repeated" in each.content for each in result.messages if each.role == "tool"]


def test_a_model_that_repeats_itself_is_told():
    assert told(*[{"number": 1}] * 4) == [False, False, True, True]
    assert told(*[{"wrong": 1}] * 3)[-1]
    assert told(*[{"number": 1}, {"number": 2}] * 3)[-1]
    assert not any(told(*({"number": number} for number in range(4))))


def test_the_order_of_arguments_does_not_hide_a_repeat():
    assert told({"number": 1, "size": 9}, {"size": 9, "number": 1}, {"number": 1, "size": 9})[-1]


def test_polling_that_makes_progress_is_no_repeat():
    ticks = itertools.count()

    def poll():
        return next(ticks)

    result = AgentRunner(ScriptedModel([*(ToolCall("poll") for _ in range(4)), "done"]), [poll]).run("go")

    assert [each.content for each in result.messages if each.role == "tool"] == ["0", "1", "2", "3"]


@pytest.mark.parametrize("streamed", [False, True])
def test_usage_adds_up_and_the_budget_stops_the_next_step(serve, streamed):
    usage = {"prompt_tokens": 30, "completion_tokens": 10, "prompt_tokens_details": {"cached_tokens": 20}}
    server = serve({**calls(("ping", {})), "usage": usage})

    run = play(streamed, token_budget=100)

    assert (run.stop_reason, run.usage, run.ran, len(server.requests)) == ("budget", Usage(90, 30, 60), ["ping"] * 2, 3)


def test_the_budget_holds_where_no_usage_is_reported(serve):
    serve({**calls(("ping", {})), "usage": None})

    assert play(token_budget=100).stop_reason == "budget"


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def trickle(release):
    while not release.wait(0.005):
        yield b": still here\n\n"


STALLS = {
    "no headers": lambda release: lambda request: release.wait(60) and "late",
    "stream": lambda release: stalls(release, chunk(content="half")),
    "comments": lambda release: Raw(trickle(release), headers=SSE),
    "body": lambda release: Raw(trickle(release)),
    "retry": lambda release: refusal(429, headers={"Retry-After": "100"}),
}


@pytest.mark.parametrize("stall", STALLS.values(), ids=STALLS)
def test_the_timeout_ends_a_stalled_server(serve, release, stall):
    serve(stall(release))

    run = play(streamed=True, timeout=0.05)

    assert (run.stop_reason, run.output, run.events[-1].type) == ("timeout", None, "run_finished")


def test_the_timeout_ends_an_upload_that_nobody_reads():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        model = OpenAIModel("m", f"http://127.0.0.1:{deaf.getsockname()[1]}")

        assert AgentRunner(model, timeout=0.15).run("x" * 8_000_000).stop_reason == "timeout"


def test_a_stream_that_was_given_up_does_not_spill_into_the_next_run(serve, release):
    serve(stalls(release, chunk(content="half")), "done")
    runner, cancel = AgentRunner(OpenAIModel("m")), threading.Event()

    stopped = runner.run("go", on_event=lambda event: event.type == "text" and cancel.set(), cancel=cancel)

    assert (stopped.stop_reason, stopped.turns, runner.run("go").output) == ("cancelled", [], "done")


def test_the_timeout_leaves_a_hung_tool_behind(release):
    def hang():
        release.wait(60)

    result = AgentRunner(ScriptedModel([ToolCall("hang")]), [hang], timeout=0.05).run("go")

    assert (result.stop_reason, result.output) == ("timeout", None)
