"""Our requests, and the replies that the mocks play, against the `anthropic` package's own types."""

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from anthropic.types import message_create_params as create
from pydantic import TypeAdapter
from test_openai_types import ANSWER, Count, fits, lookup

from prometheus import AgentRunner, OpenAIModel
from support.messages_api import FOUND, REDACTED, SEARCH, THINKING, message, message_events, says, text, use
from support.wire_formats import play

REQUESTS = {
    False: TypeAdapter(create.MessageCreateParamsNonStreaming),
    True: TypeAdapter(create.MessageCreateParamsStreaming),
}
BLOCKS = [THINKING, REDACTED, SEARCH, FOUND, text("Looking."), use("lookup", key="a"), use("ping", "toolu_2")]


@pytest.mark.parametrize("tools", [[], [lookup]], ids=["format", "tools"])
@pytest.mark.parametrize("streamed", REQUESTS)
def test_every_request_fits(serve, streamed, tools):
    server = serve(says(*BLOCKS), says(), says(text(ANSWER)))
    runner = AgentRunner(OpenAIModel("m", api="messages", reasoning_effort="low"), tools, "Hi.", output_type=Count)
    listener = [].append if streamed else None

    first = runner.run("look", images=[b"\x89PNG", "https://pictures.invalid/a.png"], on_event=listener)

    assert runner.run("again", first.messages, on_event=listener).output == Count(1)
    assert len(server.requests) == 4
    for request in server.requests:
        assert fits(REQUESTS[streamed], request), request


@pytest.mark.parametrize(
    "params",
    [
        {"max_completion_tokens": 9, "stop": "END", "user": "ada"},
        {"thinking": {"type": "enabled", "budget_tokens": 20_000}},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": {"type": "function", "function": {"name": "add"}}},
        {"tool_choice": "none", "parallel_tool_calls": False},
        {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    ],
)
def test_translated_parameters_fit(serve, params):
    server = serve(says(text("done")))

    play(model=OpenAIModel("m", api="messages", **params), system_prompt="Be brief.")

    assert fits(REQUESTS[False], server.requests[0]), server.requests[0]


@pytest.mark.parametrize("block", [{"type": "image_url"}, {**text("a"), "more": 1}])
def test_the_check_can_fail(block):
    assert not fits(
        REQUESTS[False], {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": [block]}]}
    )


def test_the_mocks_replies_fit():
    Message.model_validate(message(*BLOCKS))
    for event in message_events(message(*BLOCKS)):
        TypeAdapter(RawMessageStreamEvent).validate_python(event)


def test_the_official_client_reads_the_mocks_stream_as_the_same_message(serve):
    server = serve(says(*BLOCKS))

    with (
        anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="made-up") as client,
        client.messages.stream(model="m", max_tokens=9, messages=[{"role": "user", "content": "go"}]) as stream,
    ):
        read = stream.get_final_message()

    assert [block.model_dump(exclude_none=True) for block in read.content] == BLOCKS
