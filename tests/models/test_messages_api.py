"""Anthropic's Messages API."""

from dataclasses import dataclass

import pytest

from prometheus import AgentRunner, ConfigError, Message, ModelError, OpenAIModel, ToolCall, Usage
from support.messages_api import (
    FOUND,
    REDACTED,
    SEARCH,
    THINKING,
    error,
    message,
    message_events,
    named_events,
    says,
    text,
    use,
)
from support.wire_formats import play

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
DONE = says(text("done"))
CACHE = {"type": "ephemeral"}


@dataclass
class Count:
    n: int


def claude(**params):
    return OpenAIModel("m", api="messages", **params)


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)


@pytest.fixture
def proxy(serve, monkeypatch):
    """A server on loopback that answers for every host, as its proxy."""

    def start(*replies):
        server = serve(*replies)
        monkeypatch.setenv("http_proxy", server.url.removesuffix("/v1"))
        return server

    return start


@both_ways
def test_calls_run_and_their_results_go_back_in_one_message(serve, streamed):
    server = serve(says(text("Looking."), use("lookup", key="é"), use("ping", "toolu_2")), DONE)

    result = play(streamed, claude())

    assert (result.output, result.ran) == ("done", ["ping", "é"])
    assert result.shown == ("done" if streamed else "")
    assert server.paths == ["/v1/messages"] * 2
    _, asked, answered = server.requests[1]["messages"]
    assert asked["content"] == [text("Looking."), use("lookup", key="é"), use("ping", "toolu_2")]
    assert [block["tool_use_id"] for block in answered["content"]] == ["toolu_1", "toolu_2"]


@both_ways
def test_the_prompts_tokens_include_those_of_the_cache(serve, streamed):
    serve(DONE)

    assert play(streamed, claude()).usage == Usage(100, 7, cached_tokens=60, cache_write_tokens=35)


def test_the_tokens_of_a_compaction_are_counted(serve):
    steps = [{"type": "compaction", "input_tokens": 5000, "output_tokens": 100}]
    steps += [{"type": "message", "input_tokens": 200, "output_tokens": 7}]
    usage = {"input_tokens": 200, "output_tokens": 7, "iterations": steps}
    serve(says({"type": "compaction", "content": "So far…"}, text("done"), usage=usage))

    assert play(model=claude()).usage == Usage(5200, 107)


@both_ways
@pytest.mark.parametrize(
    "blocks",
    [
        [THINKING, REDACTED, text("Looking."), use("ping")],
        [THINKING, use("ping"), REDACTED, use("ping", "toolu_2")],
        [THINKING, SEARCH, FOUND, text("Found."), use("ping")],
        [THINKING, text("Searching."), SEARCH, FOUND, REDACTED, text("Found."), use("ping")],
        [use("ping"), SEARCH],
    ],
    ids=["first", "between calls", "a search", "between texts", "a search after the call"],
)
def test_a_turn_goes_back_as_it_came(serve, streamed, blocks):
    server = serve(says(*blocks, stop="tool_use"), DONE)

    play(streamed, claude())

    assert server.requests[1]["messages"][1]["content"] == blocks


@pytest.mark.parametrize("blocks", [[text("Searching."), SEARCH], [THINKING, SEARCH]], ids=["text", "no text"])
def test_a_paused_turn_goes_back_as_it_came(serve, blocks):
    server = serve(says(*blocks, stop="pause_turn"), says(FOUND, text("done")))

    assert play(model=claude()).output == "done"
    assert server.requests[1]["messages"][-1] == {"role": "assistant", "content": blocks}


def test_texts_on_both_sides_of_a_search_do_not_run_together(serve):
    serve(says(text("I'll search."), SEARCH, FOUND, text("It is 5.")))

    assert "search.It" not in play(model=claude()).output


def test_thinking_goes_to_no_other_server(serve):
    serve(says(THINKING, text("one")))
    first = AgentRunner(claude()).run("go")
    other = serve(DONE)

    AgentRunner(claude()).run("again", first.messages)

    assert other.requests[0]["messages"][1]["content"] == [text("one")]


def test_thinking_with_a_refused_signature_is_left_out(serve):
    refused = error(400, "invalid_request_error", "messages.1.content.0: Invalid `signature` in `thinking` block")
    server = serve(says(THINKING, use("ping")), refused, DONE)

    assert play(model=claude()).output == "done"
    assert server.requests[2]["messages"][1]["content"] == [use("ping")]


def test_caching_is_on_and_each_request_extends_the_last(serve):
    server = serve(says(use("ping")), says(use("ping", "toolu_2")), DONE)

    play(model=claude(), system_prompt="Be brief.")

    _, second, third = server.requests
    assert third["cache_control"] == CACHE
    assert third["system"] == [{**text("Be brief."), "cache_control": CACHE}]
    assert {**third, "messages": third["messages"][:3]} == second


def test_a_server_that_refuses_caching_is_asked_without(serve):
    server = serve(error(400, "invalid_request_error", "cache_control: Extra inputs are not permitted"), DONE)

    assert play(model=claude(), system_prompt="Be brief.").output == "done"
    assert "cache_control" not in str(server.requests[1])


def test_another_apis_history_is_made_legal(serve):
    server = serve(DONE)
    history = [Message("user", "a"), Message("assistant", " \n"), Message("user", "b")]
    history += [Message("assistant", "\n", [ToolCall("ping", {}, "functions.ping:0")])]
    history += [Message("tool", "pong", tool_call_id="functions.ping:0")]

    AgentRunner(claude()).run("c", history)

    sent = server.requests[0]["messages"]
    assert [each["role"] for each in sent] == ["user", "assistant", "user", "assistant", "user"]
    assert sent[1]["content"][0]["text"].strip()
    assert sent[3]["content"] == [use("ping", "functions_ping_0")]
    assert sent[4]["content"][0]["tool_use_id"] == "functions_ping_0"


def test_pictures_go_as_data_or_by_address(serve):
    server = serve(DONE)

    AgentRunner(claude()).run("look", images=[b"\x89PNG", "https://pictures.invalid/a.png"])

    inline, linked, _ = server.requests[0]["messages"][0]["content"]
    assert inline["source"] == {"type": "base64", "media_type": "image/png", "data": "iVBORw=="}
    assert linked["source"] == {"type": "url", "url": "https://pictures.invalid/a.png"}


def test_a_refused_format_is_dropped_and_the_users_effort_is_kept(serve):
    server = serve(error(400, "invalid_request_error", "output_config.format: not supported"), says(text('{"n": 1}')))

    assert AgentRunner(claude(reasoning_effort="low"), output_type=Count).run("go").output == Count(1)
    assert server.requests[0]["output_config"]["format"]["type"] == "json_schema"
    assert server.requests[1]["output_config"] == {"effort": "low"}


@pytest.mark.parametrize(
    "given, sent",
    [
        ({"max_completion_tokens": 9}, {"max_tokens": 9}),
        ({"stop": "END"}, {"stop_sequences": ["END"]}),
        ({"user": "ada"}, {"metadata": {"user_id": "ada"}}),
        ({"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        ({"tool_choice": {"function": {"name": "add"}}}, {"tool_choice": {"type": "tool", "name": "add"}}),
        ({"parallel_tool_calls": False}, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}),
        ({"tool_choice": "none", "parallel_tool_calls": False}, {"tool_choice": {"type": "none"}}),
    ],
)
def test_chat_parameters_are_translated(serve, given, sent):
    server = serve(DONE)

    play(model=claude(**given))

    assert {name: server.requests[0][name] for name in sent} == sent
    assert not server.requests[0].keys() & (given.keys() - sent.keys())


@pytest.mark.parametrize("name", ["seed", "frequency_penalty", "response_format", "prompt_cache_key"])
def test_a_parameter_without_a_translation_is_refused_by_name(name):
    with pytest.raises(ConfigError, match=name):
        claude(**{name: 1})


def test_the_default_limit_follows_the_model_and_the_users_does_not(serve):
    too_many = error(400, "invalid_request_error", "max_tokens: 16384 > 4096, which is the maximum allowed")
    server = serve(too_many, DONE, too_many)

    assert play(model=claude()).output == "done"
    assert server.requests[1]["max_tokens"] == 4096
    with pytest.raises(ModelError, match="max_tokens"):
        play(model=claude(max_tokens=16384))


@both_ways
@pytest.mark.parametrize(
    "stop, reason",
    [
        ("stop_sequence", "completed"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "refused"),
    ],
)
def test_each_way_to_stop_is_told_apart(serve, streamed, stop, reason):
    serve(says(text("So"), stop=stop))

    assert play(streamed, claude()).stop_reason == reason


@both_ways
def test_a_call_that_was_cut_is_not_run(serve, streamed):
    serve(says(use("lookup", key="a"), use("ping", "toolu_2"), stop="max_tokens"), DONE)

    assert play(streamed, claude()).ran == ["a"]


@pytest.mark.parametrize("ending", [[], [{"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}]])
def test_a_stream_that_breaks_off_is_no_answer(serve, ending):
    serve(named_events(message_events(message(text("half")))[:-2] + ending))

    with pytest.raises(ModelError):
        play(True, claude(max_retries=0))


def test_anthropics_host_gets_this_api_and_its_own_key(proxy, monkeypatch):
    server = proxy(DONE)
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-for-openai")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-for-anthropic")

    play(model=OpenAIModel("m", "http://api.anthropic.com/v1/"))

    assert server.paths == ["http://api.anthropic.com/v1/messages"]
    assert server.headers[0]["x-api-key"] == "made-up-for-anthropic"
    assert server.headers[0]["anthropic-version"] == "2023-06-01"
    assert "Authorization" not in server.headers[0]


def test_a_refused_key_is_blamed_on_the_variable_that_gave_it(proxy, monkeypatch):
    proxy(error(401, "authentication_error", "invalid x-api-key"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-for-anthropic")

    with pytest.raises(ModelError, match="ANTHROPIC_API_KEY"):
        play(model=OpenAIModel("m", "http://api.anthropic.com/v1"))


def test_an_unknown_model_is_not_blamed_on_the_base_url(serve):
    serve(error(404, "not_found_error", "model: m"))

    with pytest.raises(ModelError, match="--model-name"):
        play(model=claude())


def test_anthropics_key_goes_to_no_other_host(serve, monkeypatch):
    server = serve(DONE)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "made-up-for-anthropic")

    play(model=claude())

    assert "made-up" not in str(server.headers[0])


def test_only_anthropics_host_has_this_api_by_default():
    assert OpenAIModel("m", "https://api.anthropic.com.invalid/v1").api == "chat"
    assert OpenAIModel("m", "https://api.anthropic.com/v1", api="chat").api == "chat"


def test_the_endpoints_whole_address_serves_as_the_base_url(serve):
    server = serve(DONE)

    play(model=claude(base_url=f"{server.url}/messages"))

    assert server.paths == ["/v1/messages"]


@pytest.mark.parametrize("name, asked", [("anthropic/claude", CACHE), ("openai/gpt", None)])
def test_openrouter_is_asked_for_caching_where_the_model_needs_it(proxy, name, asked):
    server = proxy("done")

    play(model=OpenAIModel(name, "http://openrouter.ai/api/v1"))

    assert server.requests[0].get("cache_control") == asked
