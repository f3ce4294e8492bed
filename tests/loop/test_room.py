"""What is left out of the context, when, and how it is got back."""

import json
import re

import pytest

from prometheus import (
    AgentRunner,
    AssistantReply,
    ContextOverflow,
    Journal,
    Message,
    ScriptedModel,
    ToolCall,
    Usage,
)
from support import cli, write_agent
from support.wire_formats import refusal


def page(number: int):
    return f"Page {number}. " + "fennel " * 300


def size(messages):
    return sum(len(each.content or "") + 20 for each in messages)


def whole_pages(messages):
    return [number for number in range(99) if page(number) in [each.content for each in messages]]


class Reader:
    """Reads pages and then answers. It counts four characters as a token, and may have a window."""

    def __init__(self, pages=0, window=10**9):
        self.pages, self.window = list(range(pages)), window
        self.seen, self.tools, self.too_long = [], [], 0

    def complete(self, messages, tools=()):
        if size(messages) > self.window:
            self.too_long += 1
            raise ContextOverflow("too long")
        self.seen.append(list(messages))
        self.tools.append([each["function"]["name"] for each in tools])
        usage = Usage(size(messages) // 4, 1)
        if self.pages:
            return AssistantReply(None, [ToolCall("page", {"number": self.pages.pop(0)})], usage)
        return AssistantReply("done", usage=usage)


def run(model, tools=(page,), history=(), prompt="Read.", **options):
    events = []
    result = AgentRunner(model, tools, max_turns=99, **options).run(prompt, history, on_event=events.append)
    return result, [event for event in events if event.type == "context_trimmed"]


def talk(count, user=20, assistant=20):
    pairs = [(f"Rule {n}.".ljust(user, "u"), f"Reply {n}.".ljust(assistant, "a")) for n in range(count)]
    return [each for rule, reply in pairs for each in (Message("user", rule), Message("assistant", reply))]


def test_old_results_go_in_few_large_steps_and_the_prompt_only_grows_in_between():
    model = Reader(60)

    result, trims = run(model, context_tokens=10_000)

    changes = [old != new[: len(old)] for old, new in zip(model.seen, model.seen[1:], strict=False)]
    assert 1 <= len(trims) == sum(changes) <= 4
    assert max(map(size, model.seen)) < 4 * 11_000
    assert whole_pages(result.messages) == list(range(60))


def test_each_result_is_seen_once_however_low_the_limit():
    model = Reader(6)

    run(model, context_tokens=1)

    assert [each[-1].content for each in model.seen[1:]] == [page(number) for number in range(6)]


def test_a_result_that_an_earlier_run_never_showed_is_not_left_out():
    stopped = AgentRunner(Reader(1), [page], max_turns=1).run("Read.")
    model = Reader()

    run(model, history=stopped.messages, prompt="Go on.", context_tokens=100)

    assert whole_pages(model.seen[0]) == [0]


def test_context_tokens_removes_nothing_but_results():
    model, history = Reader(), talk(10, user=2000, assistant=2000)

    _, trims = run(model, history=history, context_tokens=100)

    assert trims == []
    assert model.seen[0][:-1] == history


def test_a_count_that_a_hosted_tool_inflated_makes_no_room():
    replies = [AssistantReply(None, [ToolCall("page", {"number": n})], Usage(500 * n + 9, 1)) for n in range(5)]
    replies[-1].usage.prompt_tokens, replies[-1].used_hosted_tool = 30_000, True

    assert run(ScriptedModel([*replies, "done"]), context_tokens=20_000)[1] == []


def test_recall_is_offered_from_the_first_note_on():
    model = Reader(8)

    run(model, context_tokens=2000)

    has_notes = [any("recall(" in (each.content or "") for each in seen) for seen in model.seen]
    assert ["recall" in tools for tools in model.tools] == has_notes
    assert has_notes[-1] and not has_notes[0]


@pytest.mark.parametrize("own_tool, name", [("other", "recall"), ("recall", "recall_2")])
def test_a_note_says_how_to_get_the_result_without_running_the_call_again(own_tool, name):
    ran = []

    def fetch(number: int):
        ran.append(number)
        return page(number)

    def own():
        """A tool of the user's."""

    own.__name__ = own_tool
    fetches = [ToolCall("fetch", {"number": number}, f"call_{number}") for number in range(4)]
    model = ScriptedModel([*fetches, ToolCall(name, {"id": "call_0"}), "done"])

    run(model, [fetch, own], context_tokens=500)

    last = model.requests[-1].messages
    assert f'{name}(id="call_0")' in last[2].content
    assert last[-1].content == page(0)
    assert ran == [0, 1, 2, 3]


def test_recall_of_an_unknown_id_is_an_error_for_the_model():
    pages = [ToolCall("page", {"number": number}) for number in range(4)]

    result, _ = run(ScriptedModel([*pages, ToolCall("recall", {"id": "x"}), "done"]), context_tokens=500)

    assert "no result has the id 'x'" in result.messages[-2].content


def test_a_resumed_run_keeps_its_view_and_recall():
    model = Reader(8)
    with Journal("journal.db") as journal:
        stopped = AgentRunner(model, [page], max_turns=8, journal=journal, context_tokens=2000).run("Read.")
        AgentRunner(model, [page], journal=journal).resume(stopped.run_id)

    assert 0 not in whole_pages(model.seen[-1])
    assert "recall" in model.tools[-1]


def test_results_go_before_any_turn():
    model, history = Reader(12, window=12_000), talk(3, assistant=300)

    result, _ = run(model, history=history)

    assert result.output == "done"
    assert model.seen[-1][:6] == history
    assert model.too_long <= 2


def test_old_turns_go_before_the_users_messages_and_the_latest_reply():
    model, history = Reader(window=6000), talk(10, assistant=1000)

    _, trims = run(model, history=history, prompt="Yes.")

    assert [each for each in model.seen[0] if each.role == "user" and not each.by_runner][:-1] == history[::2]
    assert model.seen[0][-2] == history[-1]
    assert {event.user_messages_dropped for event in trims} == {0}


def test_no_message_of_the_users_goes_while_a_long_reply_could_be_cut():
    model = Reader(window=3000)
    history = [Message("user", "Never use sudo."), Message("assistant", "Log. " * 3000 + "Shall I go on?")]

    run(model, history=history, prompt="Yes.")

    assert model.seen[0][0] == history[0]
    assert model.seen[0][-2].content.endswith("Shall I go on?")


def test_the_users_oldest_messages_go_last_and_are_counted():
    model, history = Reader(window=6000), talk(10, user=1000)

    _, trims = run(model, history=history, prompt="Yes.")

    kept = [each for each in history[::2] if each in model.seen[0]]
    assert kept == history[::2][-len(kept) :]
    assert model.seen[0][-2] == history[-1]
    assert sum(event.user_messages_dropped for event in trims) == 10 - len(kept)


def test_losing_a_message_of_the_users_is_said_on_standard_error(serve):
    serve(lambda request: refusal(400, "prompt is too long") if str(request).count("word") > 1500 else "done")
    cli("run", "word " * 1000, "--session", "talk")

    done = cli("run", "word " * 1000, "--session", "talk")

    assert done.stdout == "done\n"
    assert "oldest message" in done.stderr


def length(request):
    return sum(len(each["content"]) + 20 for each in request["messages"])


def small_model(cuts):
    """It has room for 5,000 characters, and refuses more, or cuts them off in silence."""

    def reply(request):
        if length(request) > 5000 and not cuts:
            return refusal(400, "prompt is too long")
        return {"content": "a" * 900, "usage": {"prompt_tokens": min(length(request), 5000) // 4}}

    return reply


@pytest.mark.parametrize("cuts", [False, True], ids=["refuses", "cuts silently"])
def test_a_session_remembers_its_window_but_not_for_another_model(serve, cuts):
    server = serve(small_model(cuts))
    write_agent("Clerk")

    for number in range(14):
        assert cli("run", "Clerk", f"Question {number}?", "--session", "talk").returncode == 0

    assert sum(length(request) > 5000 for request in server.requests) <= 3
    assert len(re.findall(r"Question \d+", str(server.requests[-1]))) == 14
    large = serve("done")
    cli("run", "Clerk", "And?", "--session", "talk", "--model-name", "large", "--base-url", large.url)
    assert len(large.requests[0]["messages"]) == 30


@pytest.mark.parametrize("config, flags", [({"context_tokens": 500}, []), ({}, ["--context-tokens", 500])])
def test_the_limit_is_a_config_key_and_a_flag(serve, tmp_path, config, flags):
    (tmp_path / "page.txt").write_text("fennel\n" * 900)
    write_agent("Clerk", tools=["read_file"], **config)
    read = {"name": "read_file", "arguments": '{"path": "page.txt"}'}
    serve(*[{"tool_calls": [{"id": "c", "function": read}]}] * 3, "done")

    done = cli("run", "Clerk", "go", "--json", *flags)

    assert "context_trimmed" in [json.loads(line)["type"] for line in done.stdout.splitlines()]
