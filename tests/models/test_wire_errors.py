"""Errors in any wrapper, streams that break, and servers that refuse a part of the request."""

import json

import pytest

from prometheus import AgentRunner, ContextOverflow, Message, ModelError, OpenAIModel
from support import Raw, chunk, cli, stream
from support.wire_formats import SSE, A, call, calling, framed, piece, play, refusal

WRAPPERS = {
    "usual": {"error": {"message": "out of cheese"}},
    "list": [{"error": {"code": 400, "message": "out of cheese"}}],
    "bare": {"message": "out of cheese"},
    "string": {"error": "out of cheese"},
    "detail": {"detail": [{"loc": ["body"], "msg": "out of cheese"}]},
    "errors": {"errors": [{"message": "out of cheese"}], "success": False},
    "upstream": {"error": {"message": "Provider returned error", "metadata": {"raw": "out of cheese"}}},
    "text": "out of cheese",
    "html": f"<html><style>{'p{}' * 500}</style><h1>out of cheese</h1>{'<p>more</p>' * 900}</html>",
}


@pytest.mark.parametrize("body", WRAPPERS.values(), ids=WRAPPERS)
def test_an_error_is_one_line_with_the_servers_words(serve, body):
    server = serve(Raw(body, 400))

    with pytest.raises(ModelError, match=r"400.*out of cheese") as caught:
        play()

    assert len(str(caught.value)) < 1000
    assert not {"\n", "<"} & set(str(caught.value))
    assert len(server.requests) == 1


HALF = chunk(content="half")
BROKEN = {
    "error in a 200": lambda: Raw({"error": {"code": 502, "message": "upstream failed"}}),
    "list in a 200": lambda: Raw([{"error": {"code": 503}}]),
    "page in a 200": lambda: Raw("<html>wait</html>"),
    "empty 200": lambda: Raw(""),
    "no choices": lambda: Raw({"choices": []}),
    "cut json": lambda: Raw('{"choices": [{"message": {"content": "ha'),
    "cut body": lambda: Raw(iter([b'{"choices"']), cut=True),
    "cut stream": lambda: stream([HALF], cut=True),
    "cut call": lambda: stream([piece(A, "lookup", index=0)], cut=True),
    "early end": lambda: stream([HALF]),
    "early end in an event": lambda: Raw(framed([HALF, HALF])[:-9], headers=SSE),
    "error chunk": lambda: stream([HALF, {"error": {"message": "overloaded"}}, "[DONE]"]),
    "error object": lambda: stream([HALF, {"object": "error", "message": "overloaded"}, "[DONE]"]),
    "error type": lambda: stream([HALF, {"type": "error", "message": "overloaded"}, "[DONE]"]),
    "bare error": lambda: stream([HALF, {"code": 500, "message": "overloaded"}, "[DONE]"]),
    "error list": lambda: stream([HALF, [{"error": {"code": 503}}], "[DONE]"]),
    "error in the choice": lambda: stream([HALF, {"choices": [{"error": {"code": 502}}]}, "[DONE]"]),
    "error event": lambda: Raw(framed([HALF]) + "event: error\ndata: overloaded\n\ndata: [DONE]\n\n", headers=SSE),
    "error field": lambda: Raw(framed([HALF]) + 'error: {"code": 500}\n\ndata: [DONE]\n\n', headers=SSE),
    "finish is error": lambda: stream([HALF, chunk("error"), "[DONE]"]),
    "finish is network error": lambda: stream([HALF, chunk("network_error"), "[DONE]"]),
    "finish is abort": lambda: stream([HALF, chunk("abort"), "[DONE]"]),
}


@pytest.mark.parametrize("reply", BROKEN.values(), ids=BROKEN)
def test_a_broken_reply_is_to_be_asked_for_again(serve, reply):
    class Retried(Exception):
        """Saves the wait."""

    def on_retry(reason, wait):
        raise Retried(reason)

    serve(reply())

    with pytest.raises(Retried):
        OpenAIModel("m").complete([Message("user", "go")], on_text=[].append, on_retry=on_retry)


def test_listeners_are_told_to_drop_the_text_of_a_broken_stream(serve):
    server = serve(stream([HALF, piece(A, "lookup", index=0)], cut=True), "done")

    run = play(streamed=True)

    assert [each.type for each in run.events[1:5]] == ["text", "retry", "text", "reply"]
    assert (run.output, run.shown, run.ran, len(run.turns)) == ("done", "done", [], 1)
    assert server.requests[0] == server.requests[1]


def test_a_stream_that_is_cut_after_its_finish_is_whole(serve):
    serve(stream([chunk(content="done"), chunk("stop")], cut=True), "again")

    assert play(streamed=True).output == "done"


OVERFLOWS = [
    {"code": "context_length_exceeded"},
    {"type": "exceed_context_size_error"},
    "This model's maximum context length is 8192 tokens.",
    "Your input exceeds the context window of this model.",
    "prompt is too long: 9000 tokens > 8192 maximum",
    "This model's maximum prompt length is 8192",
    "The input token count (9000) exceeds the maximum",
    "Please reduce the length of the messages",
    "Context size has been exceeded.",
    "Input is too long for requested model.",
    "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
    "Input length 9000 exceeds the maximum allowed input length of 8192 tokens",
    "the model is loaded with context length of only 8192 tokens, which is not enough",
    "Reached context length of 8192 tokens",
    "Your request exceeded model token limit: 8192",
    "`inputs` tokens + `max_new_tokens` must be <= 8192",
    "Range of input length should be [1, 8192]",
]


@pytest.mark.parametrize("error", OVERFLOWS, ids=lambda error: str(error)[:40])
def test_an_overflow_is_known_in_any_wording_and_place(serve, error):
    body = {"error": error if isinstance(error, dict) else {"message": error}}
    serve(Raw(body, 400), Raw(body, 500), Raw(body), stream([body]))

    for _ in range(4):
        with pytest.raises(ContextOverflow):
            OpenAIModel("m").complete([Message("user", "go")])


@pytest.mark.parametrize(
    "reply",
    [
        refusal(429, "Too many tokens per day; reduce the length of your prompts", {"Retry-After": "9000"}),
        refusal(400, "Too many tokens per day"),
        Raw({"detail": [{"msg": "Field required", "input": {"content": "What is a context window?"}}]}, 422),
    ],
    ids=["rate", "daily", "echo of the prompt"],
)
def test_other_errors_do_not_pass_for_an_overflow(serve, reply):
    serve(reply)

    with pytest.raises(ModelError) as caught:
        play()

    assert not isinstance(caught.value, ContextOverflow)


def refusing(word, error, *replies):
    """Answers with `error` while the request holds `word`, and else plays the replies."""
    left = list(replies)
    return lambda request: error if word in json.dumps(request) else left.pop(0)


@pytest.mark.parametrize(
    "field, error",
    [
        ("stream_options", Raw({"message": {"detail": [{"loc": ["body", "stream_options", "include_usage"]}]}}, 422)),
        ("stream_options", refusal(400, "Unknown parameter: 'stream_options'.")),
        ("stream_options", refusal(400, "include_usage is not supported")),
        ('"stream"', refusal(400, "Your organization must be verified to stream this model.", param="stream")),
        ("reasoning_content", refusal(400, "property 'reasoning_content' is unsupported")),
        ("extra_content", refusal(422, "Extra inputs are not permitted: messages[1].tool_calls[0].extra_content")),
    ],
)
def test_a_refused_field_of_ours_is_left_out_from_then_on(serve, field, error):
    signed = calling(call("lookup", A, extra_content={"a": 1}), reasoning_content="why")
    server = serve(refusing(field, error, signed, signed, "done"))

    run = play(streamed=True)

    assert (run.ran, run.shown) == (["a", "a"], "done")
    assert len(server.requests) == 4
    assert all(each["tools"] for each in server.requests)


@pytest.mark.parametrize("name, value", [("temperature", 0.2), ("stream_options", {"include_usage": True})])
def test_a_refused_parameter_of_the_user_is_reported(serve, name, value):
    server = serve(refusal(400, f"Unsupported parameter: '{name}'", param=name))

    with pytest.raises(ModelError, match=name):
        play(streamed=True, model=OpenAIModel("m", **{name: value}))

    assert len(server.requests) == 1


def test_a_template_that_needs_alternating_roles_gets_them(serve):
    server = serve(refusal(400, "Conversation roles must alternate user/assistant"), "done")

    assert AgentRunner(OpenAIModel("m")).run("two", [Message("user", "one")]).output == "done"
    assert server.requests[1]["messages"] == [{"role": "user", "content": "one\n\ntwo"}]


def test_an_unknown_model_is_traced_to_where_it_was_named(serve, monkeypatch):
    serve(refusal(404, 'model "qwen9" not found, try pulling it first'))
    monkeypatch.setenv("OPENAI_MODEL", "qwen9")

    done = cli("run", "say hello")

    assert (done.returncode, done.stdout) == (1, "")
    assert all(word in done.stderr for word in ("qwen9", "OPENAI_MODEL", "--model-name"))
