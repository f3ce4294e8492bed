"""Our requests, and the replies that the mocks play, against the `openai` package's own types."""

from collections.abc import Iterator
from dataclasses import dataclass

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat
from openai.types.responses import Response, ResponseStreamEvent
from openai.types.responses import response_create_params as responses
from pydantic import TypeAdapter, ValidationError

from prometheus import AgentRunner, OpenAIModel, Usage
from support import Raw, chunk, stream
from support.wire_formats import (
    REASONING,
    SEARCH,
    A,
    call,
    calling,
    function_call,
    piece,
    play,
    responds,
    response,
    response_events,
    said,
)

REQUESTS = {
    ("chat", False): TypeAdapter(chat.CompletionCreateParamsNonStreaming),
    ("chat", True): TypeAdapter(chat.CompletionCreateParamsStreaming),
    ("responses", False): TypeAdapter(responses.ResponseCreateParamsNonStreaming),
    ("responses", True): TypeAdapter(responses.ResponseCreateParamsStreaming),
}
ANSWER = '{"n": 1}'
ITEMS = [REASONING, SEARCH, said("Looking.", phase="commentary"), function_call("lookup", A)]
HEAD = {"id": "r", "created": 1, "model": "m"}
COUNTS = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11, "prompt_tokens_details": {"cached_tokens": 4}}


@dataclass
class Count:
    n: int


def lookup(key: str):
    """Look a key up."""


def spelled_out(value):
    """Pydantic checks an `Iterable` only as it is read."""
    if isinstance(value, dict):
        return {key: spelled_out(each) for key, each in value.items()}
    return [spelled_out(each) for each in value] if isinstance(value, list | Iterator) else value


def fits(adapter, request):
    """Unknown keys are dropped in validation, so equality shows that there are none."""
    try:
        return spelled_out(adapter.validate_python(request)) == request
    except ValidationError:
        return False


@pytest.mark.parametrize("tools", [[], [lookup]], ids=["format", "tools"])
@pytest.mark.parametrize("api, streamed", REQUESTS)
def test_every_request_fits(serve, api, streamed, tools):
    if api == "chat":
        server, hosted = serve(calling(call("lookup", A)), "wrong", ANSWER), []
    else:
        server = serve(responds(*ITEMS), responds(said("wrong")), responds(said(ANSWER, phase="final_answer")))
        hosted = [{"type": "web_search"}]
    model = OpenAIModel("m", api=api, hosted_tools=hosted, max_completion_tokens=99, reasoning_effort="low")
    runner, listener = AgentRunner(model, tools, "Be brief.", output_type=Count), [].append if streamed else None

    first = runner.run("look", images=[b"\x89PNG"], on_event=listener)

    assert runner.run("again", first.messages, on_event=listener).output == Count(1)
    assert len(server.requests) == 4
    for request in server.requests:
        assert fits(REQUESTS[api, streamed], request), request


@pytest.mark.parametrize("message", [{"role": "tool", "content": ""}, {"role": "user", "content": "", "more": 1}])
def test_the_check_can_fail(message):
    assert not fits(REQUESTS["chat", False], {"model": "m", "messages": [message]})


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_as_the_package_writes_them_are_read(serve, streamed):
    """Written out by the package, every optional field is there as a null."""
    event = TypeAdapter(ResponseStreamEvent)

    def written(whole):
        if streamed:
            return stream([event.validate_python(each).model_dump(by_alias=True) for each in response_events(whole)])
        return Raw(Response.model_validate(whole).model_dump(by_alias=True))

    server = serve(written(response(REASONING, *ITEMS[2:])), written(response(said("done"))))

    run = play(streamed, OpenAIModel("m", api="responses"))

    assert (run.ran, run.output, run.usage) == (["a"], "done", Usage(60, 14, 40))
    assert fits(REQUESTS["responses", streamed], server.requests[1]), server.requests[1]["input"]


def test_completions_as_the_package_writes_them_are_read(serve):
    def whole(message, finish):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        return Raw(ChatCompletion(**HEAD, object="chat.completion", choices=[choice], usage=COUNTS).model_dump())

    def streamed(*chunks):
        chunks = [*chunks, {"choices": [], "usage": COUNTS}]
        written = [ChatCompletionChunk(**HEAD, object="chat.completion.chunk", **each).model_dump() for each in chunks]
        return stream([*written, "[DONE]"])

    serve(
        whole(calling(call("lookup", A)), "tool_calls"),
        whole({"content": "done"}, "stop"),
        streamed(piece("", "lookup", index=0, id="c1", type="function"), piece(A, index=0), chunk("tool_calls")),
        streamed(chunk(role="assistant", content="done"), chunk("stop")),
    )

    for run in (play(), play(streamed=True)):
        assert (run.ran, run.output, run.usage) == (["a"], "done", Usage(18, 4, 8))
