"""The context is trimmed for a silent cut only once that is confirmed, and Ollama's cuts are."""

import json

import pytest

from prometheus import AgentRunner, ContextOverflow, Message, OpenAIModel
from support import calls, messages_api, wire_formats

WINDOW = 4096  # tokens


def page(number: int):
    return f"<{number}>".ljust(1500 + 370 * (number % 4), ".")


def tokens(messages):
    return sum(len(json.dumps(each)) for each in messages) // 4


def pages_read(messages):
    """One more than the number of the page that was asked for last."""
    made = [call["function"] for each in messages for call in each.get("tool_calls") or ()]
    return json.loads(made[-1]["arguments"])["number"] + 1 if made else 0


def reader(pages, count):
    """A server that has so many pages read, and reports `count(messages)` tokens."""

    def reply(request):
        number = pages_read(request["messages"])
        message = calls(("page", {"number": number})) if number < pages else {"content": "done"}
        return {**message, "usage": {"prompt_tokens": count(request["messages"]), "completion_tokens": 5}}

    return reply


def read(history=(), prompt="Read.", **options):
    """The result, and the events by their type."""
    events = []
    runner = AgentRunner(OpenAIModel("m", **options), [page], "The rules.", max_turns=99)
    result = runner.run(prompt, history, on_event=events.append)
    return result, lambda kind: [each for each in events if each.type == kind]


def fallback_model(messages):
    """From the fifth page on, a model with a better tokenizer answers."""
    return tokens(messages) if pages_read(messages) < 5 else tokens(messages) * 6 // 10


def dropped_thinking(messages):
    """The server counts the earlier turns' thinking for a while, and then drops it."""
    return tokens(messages) + 900 * (pages_read(messages) % 5)


@pytest.mark.parametrize("count", [fallback_model, dropped_thinking])
def test_a_count_that_falls_for_another_reason_costs_no_answer_and_no_result(serve, count):
    server = serve(reader(8, count))

    result, events = read()

    assert (result.output, len(result.turns)) == ("done", 9)
    assert events("context_trimmed") == events("retry") == []
    sent = server.requests[-1]["messages"]
    assert [each["content"] for each in sent if each["role"] == "tool"] == [page(number) for number in range(8)]


def test_a_probe_is_counted_and_nothing_else_of_it_is_kept(serve):
    server = serve(reader(8, fallback_model))

    result, events = read()

    probes = [each for each in server.requests if each["messages"][1]["content"] != "Read."]
    assert len(probes) == len(events("context_probed")) == len(server.requests) - 9 > 0
    assert result.usage.prompt_tokens == sum(fallback_model(each["messages"]) for each in server.requests)
    assert result.usage.completion_tokens == 5 * len(server.requests)
    assert [each.content for each in result.messages if each.role == "user"] == ["Read."]
    assert len(events("tool_finished")) == 8


def test_a_probe_that_fails_confirms_nothing(serve):
    reply = reader(8, fallback_model)
    serve(lambda request: reply(request) if request["messages"][1]["content"] == "Read." else wire_formats.refusal(400))

    result, events = read()

    assert (result.output, len(result.turns), events("context_trimmed")) == ("done", 9, [])


def by_responses(number, count):
    item = wire_formats.function_call("page", json.dumps({"number": number}), f"call_{number}")
    usage = {"input_tokens": count, "output_tokens": 5}
    return wire_formats.responds(item if number < 6 else wire_formats.said("done"), usage=usage)


def by_messages(number, count):
    block = messages_api.use("page", f"toolu_{number}", number=number)
    usage = {"input_tokens": count, "output_tokens": 5}
    return messages_api.says(block if number < 6 else messages_api.text("done"), usage=usage)


@pytest.mark.parametrize(("api", "reply"), [("responses", by_responses), ("messages", by_messages)])
def test_on_other_apis_a_count_that_stalls_is_not_looked_into(serve, api, reply):
    server = serve(*(reply(number, count) for number, count in enumerate([50, 500, 1000, 1500, 900, 900, 900])))

    result, events = read(api=api)

    assert (result.output, len(server.requests), events("context_trimmed")) == ("done", 7, [])


def dropping_messages(messages):
    """Ollama keeps the system prompt and as many of the newest messages as fit, so that its count wobbles."""
    system, *rest = messages
    while len(rest) > 1 and tokens([system, *rest]) > WINDOW:
        del rest[0]
    return tokens([system, *rest])


def halving(messages):
    """Ollama cuts the tokens of a prompt that is still too long down to half of its window."""
    return tokens(messages) if tokens(messages) <= WINDOW else WINDOW // 2 + 2


@pytest.mark.parametrize("count", [dropping_messages, halving])
def test_ollamas_cut_is_caught_and_the_prompt_is_kept_within_its_window(serve, count):
    server = serve(reader(20, count))

    result, events = read()

    assert (result.output, len(result.turns)) == ("done", 21)
    assert "cuts the prompt" in events("context_trimmed")[0].reason
    assert sum(tokens(each["messages"]) > WINDOW for each in server.requests) <= 6
    assert tokens(server.requests[-1]["messages"]) <= WINDOW
    assert server.requests[-1]["messages"][1]["content"] == "Read."


def answering(count):
    def reply(request):
        is_cut = tokens(request["messages"]) > WINDOW
        return {"content": "a guess" if is_cut else "done", "usage": {"prompt_tokens": count(request["messages"])}}

    return reply


@pytest.mark.parametrize("count", [dropping_messages, halving])
def test_a_cut_of_the_very_first_request_is_caught(serve, count):
    serve(answering(count))
    history = [Message(role, text) for _ in range(20) for role, text in [("user", "Go on."), ("assistant", "a" * 3000)]]

    assert read(history)[0].output == "done"


def test_a_first_request_that_is_halved_is_caught_when_it_is_only_a_little_too_long(serve):
    serve(answering(halving))
    history = [Message(role, text) for _ in range(7) for role, text in [("user", "Go on."), ("assistant", "a" * 3000)]]

    assert read(history)[0].output == "done"


def test_a_task_that_is_itself_cut_is_an_error_and_gets_no_answer(serve):
    serve(answering(halving))

    with pytest.raises(ContextOverflow, match="cuts the prompt"):
        read(prompt="word " * 8000)
