"""Agents as OpenAI models, on the wire."""

import json

import pytest

from support import Raw, calls, chunk, stream
from support.served_project import Gate, events_in, running

PATH = "/v1/chat/completions"
KEY = "sk-test-0123456789abcdefghijklmnopqrstuvwxyz"
OFFERED = {"type": "function", "function": {"name": "search_chats"}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("chat"), OPENAI_API_KEY=KEY) as server:
        yield server


@pytest.fixture
def script(server):
    return server.project.script


def request(agent, prompt, **more):
    return {"model": agent, "messages": [{"role": "user", "content": prompt}], **more}


def form(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


def thinking(server, agent, prompt):
    *chunks, _ = events_in(server.post(PATH, request(agent, prompt, stream=True)).body.splitlines())
    return "".join(each["choices"][0]["delta"].get("reasoning_content", "") for each in chunks)


def chat(server, agent, prompt, streamed, **more):
    """The text, the finish reason and the error, as a client would piece them together."""
    answer = server.post(PATH, request(agent, prompt, stream=streamed, **more))
    if answer.status != 200:
        return "", None, answer.json["error"]
    if not streamed:
        return answer.json["choices"][0]["message"]["content"], answer.json["choices"][0]["finish_reason"], None
    *chunks, last = events_in(answer.body.splitlines())
    choices = [each["choices"][0] for each in chunks]
    text = "".join(each["delta"].get("content", "") for each in choices)
    assert not any(each["finish_reason"] for each in choices[:-1])
    return text, choices[-1]["finish_reason"], None if last == "[DONE]" else last["error"]


def pieces(*texts):
    return lambda _: stream([*(chunk(content=text) for text in texts), chunk("stop"), "[DONE]"])


def test_agents_are_listed_as_models(server):
    listed = server.get("/v1/models").json

    assert [each["id"] for each in listed["data"]] == ["Plain", "Planner", "Typed", "Worker"]
    assert server.get("/v1/models/Plain").json == listed["data"][0]


def test_an_unknown_model_is_not_found(server):
    for answer in (server.get("/v1/models/Plane"), server.post(PATH, request("Plane", "Hello"))):
        assert (answer.status, answer.json["error"]["code"]) == (404, "model_not_found")
        assert "Plain" in answer.error


def test_history_and_images_reach_the_model_after_the_agents_own_prompt(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [{"role": "user", "content": "before"}, {"role": "assistant", "content": "earlier"}]
    last = {"role": "user", "content": [{"type": "text", "text": "now"}, image]}

    server.post(PATH, {"model": "Plain", "messages": [{"role": "developer", "content": "Rhyme."}, *history, last]})

    sent = server.project.asked("before")[0]
    assert sent[-3:] == [*history, last]
    assert "".join(each["content"] for each in sent[:-3]).replace("\n", "") == "Be brief.Rhyme."


def test_usage_covers_the_whole_run(server, script):
    body = request("Worker", script(calls(("Plain", {"inputs": "Hello"})), "done"))

    whole = server.post(PATH, body).json
    streamed = server.post(PATH, {**body, "stream": True, "stream_options": {"include_usage": True}})

    *_, last, done = events_in(streamed.body.splitlines())
    assert whole["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 15
    assert (last["choices"], done) == ([], "[DONE]")


def test_an_agent_without_tools_streams_live(server, script):
    prompt = script(gate := Gate(" and rest", first="start"))

    with server.open("POST", PATH, request("Plain", prompt, stream=True)) as response:
        events = events_in(response)
        assert next(events)["choices"][0]["delta"]["role"] == "assistant"
        assert next(events)["choices"][0]["delta"] == {"content": "start"}
        gate.open()
        assert list(events)[-1] == "[DONE]"


@both_ways
def test_the_text_is_the_answer_and_nothing_else(server, script, streamed):
    busy = script({**calls(("Plain", {"inputs": "Hello"})), "content": "Let me ask."}, "The answer.")
    repaired = script("not JSON", '{"embers": 2}', prompt="Report.")

    assert chat(server, "Worker", busy, streamed) == ("The answer.", "stop", None)
    assert json.loads(chat(server, "Typed", repaired, streamed)[0]) == {"embers": 2}


@pytest.mark.parametrize(
    "texts",
    [
        ("\n\n", "padded ", "text\n"),
        ("<thi", "nk>hidden</think>", "\n\nshown"),
        ("fire \ud83d", "\udd25 and more"),
    ],
    ids=["padding", "thinking", "split pair"],
)
def test_streamed_and_whole_answers_are_the_same(server, script, texts):
    prompt = script(pieces(*texts))

    assert chat(server, "Plain", prompt, True) == chat(server, "Plain", prompt, False)


@both_ways
def test_the_models_key_is_in_no_error(server, script, streamed):
    prompt = script(Raw({"error": {"message": f"wrong key: {KEY}"}}, 401))

    message = chat(server, "Plain", prompt, streamed)[2]["message"]

    assert "wrong key" in message and KEY not in message


@both_ways
@pytest.mark.parametrize("agent", ["Plain", "Worker"])
def test_an_answer_cut_by_the_token_limit_comes_with_length(server, script, agent, streamed):
    prompt = script({"content": "half an ans", "finish": "length"})

    assert chat(server, agent, prompt, streamed) == ("half an ans", "length", None)


@both_ways
def test_a_filtered_answer_says_so(server, script, streamed):
    assert chat(server, "Plain", script({"content": "", "finish": "content_filter"}), streamed)[1] == "content_filter"


@both_ways
@pytest.mark.parametrize(
    ("agent", "reply", "code"),
    [
        ("Plain", Raw({"error": {"message": "no"}}, 400), "failed"),
        ("Worker", lambda _: calls(("count", {})), "max_turns"),
        ("Worker", calls(("launch", {"target": "moon"})), "needs_approval"),
        ("Typed", "not JSON", "invalid_output"),
    ],
)
def test_a_run_that_stopped_short_is_an_error(server, script, agent, reply, code, streamed):
    text, finish, error = chat(server, agent, script(reply), streamed)

    assert (text, finish, error["code"]) == ("", None, code)


def test_clients_are_told_not_to_repeat_a_failed_run(server, script):
    answer = server.post(PATH, request("Plain", script(Raw({"error": {"message": "no"}}, 400))))

    assert (answer.status, answer.headers["X-Should-Retry"]) == (502, "false")


def test_an_answer_dropped_after_a_part_was_sent_never_looks_complete(server, script):
    replies = iter([stream([chunk(content="first try")], cut=True), "second try"])

    text, finish, error = chat(server, "Plain", script(lambda _: next(replies)), True)

    assert (text, finish, error["type"]) == ("first try", None, "server_error")


def test_a_retry_before_any_text_goes_unnoticed(server, script):
    replies = iter([Raw({}, 503, {"retry-after-ms": "1"}), "second try"])

    assert chat(server, "Plain", script(lambda _: next(replies)), True) == ("second try", "stop", None)


def test_text_before_an_invented_call_is_set_apart_from_the_answer(server, script):
    prompt = script({**calls(("invented", {})), "content": "Let me see."}, "The answer.")

    assert chat(server, "Plain", prompt, True) == ("Let me see.\n\nThe answer.", "stop", None)


def test_an_agent_with_tools_streams_a_long_answer_live(server, script):
    prompt = script(calls(("count", {})), gate := Gate("and rest", first="word " * 70))

    with server.open("POST", PATH, request("Worker", prompt, stream=True)) as response:
        texts = filter(None, (each["choices"][0]["delta"].get("content") for each in events_in(response)))

        assert next(texts).startswith("word word")
        gate.open()
        assert next(texts).endswith("and rest")


def test_remarks_and_calls_are_streamed_as_thinking(server, script):
    prompt = script({**calls(("note", {"text": "milk"})), "content": "Let me write."}, "Written.")

    assert thinking(server, "Worker", prompt) == 'Let me write.\n\nCalling note {"text":"milk"}\n\n'


def test_a_sub_agents_calls_are_thinking_and_its_text_is_left_out(server, script):
    prompt = script(calls(("Plain", {"inputs": script(calls(("invented", {})), "aside " * 70)})), "The answer.")

    assert "aside" not in thinking(server, "Worker", prompt)
    assert chat(server, "Worker", prompt, True) == ("The answer.", "stop", None)


def test_a_long_remark_before_a_call_is_set_apart_from_the_answer(server, script):
    prompt = script({**calls(("count", {})), "content": "m" * 301}, "The answer.")

    assert chat(server, "Worker", prompt, True) == ("m" * 301 + "\n\nThe answer.", "stop", None)


def test_a_retry_while_the_text_is_held_back_goes_unnoticed(server, script):
    replies = iter([stream([chunk(content="first try")], cut=True), "second try"])

    assert chat(server, "Worker", script(lambda _: next(replies)), True) == ("second try", "stop", None)


@pytest.mark.parametrize("offer", [{"tools": [OFFERED], "tool_choice": "auto"}, {"functions": [OFFERED["function"]]}])
def test_offered_tools_are_left_unused(server, script, offer):
    answer = server.post(PATH, request("Plain", script(lambda sent: str("search_chats" in str(sent))), **offer))

    assert answer.json["choices"][0]["message"] == {"role": "assistant", "content": "False"}


def test_the_responses_api_points_to_chat_completions(server):
    answer = server.post("/v1/responses", {"model": "Plain", "input": "Hello"})

    assert answer.status == 404 and PATH in answer.error


@both_ways
@pytest.mark.parametrize("agent", ["Plain", "Typed"])
def test_a_response_format_gives_an_answer_that_fits_it(server, script, agent, streamed):
    prompt = script('{"town": "Oslo"}', '```json\n{"city": "Oslo"}\n```')

    text, finish, error = chat(server, agent, prompt, streamed, response_format=form(CITY))

    assert (json.loads(text), finish, error) == ({"city": "Oslo"}, "stop", None)


@both_ways
def test_an_answer_that_never_fits_the_response_format_is_an_error(server, script, streamed):
    text, finish, error = chat(server, "Plain", script('{"town": "Oslo"}'), streamed, response_format=form(CITY))

    assert (text, finish, error["code"]) == ("", None, "invalid_output")


def test_a_response_format_holds_for_one_chat_only(server, script):
    chat(server, "Plain", script('{"city": "Oslo"}'), False, response_format=form(CITY))

    assert chat(server, "Plain", "Hello", False) == ("heard: Hello", "stop", None)


def test_a_response_format_does_not_bind_a_sub_agent(server, script):
    prompt = script(calls(("Plain", {"inputs": (inner := script("plain words"))})), '{"city": "Oslo"}')

    assert chat(server, "Worker", prompt, False, response_format=form(CITY))[1] == "stop"
    assert len(server.project.asked(inner)) == 1


def test_json_object_gives_any_object(server, script):
    prompt = script("[1]", '{"any": [1]}')

    text = chat(server, "Plain", prompt, False, response_format={"type": "json_object"})[0]

    assert json.loads(text) == {"any": [1]}


@pytest.mark.parametrize(
    ("schema", "value"), [({"type": "string"}, "Oslo"), ({"type": "array", "items": CITY}, [{"city": "Oslo"}])]
)
def test_a_response_format_need_not_be_an_object(server, script, schema, value):
    text = chat(server, "Plain", script(json.dumps(value)), False, response_format=form(schema))[0]

    assert json.loads(text) == value


@pytest.mark.parametrize("asked", [form(CITY), {"type": "json_object"}], ids=["json_schema", "json_object"])
def test_an_agent_that_keeps_a_plan_leaves_it_out_of_a_response_format(server, script, asked):
    prompt = script(json.dumps({"plan": [{"step_name": "look", "checked": True}], "city": "Oslo"}))

    text, _, error = chat(server, "Planner", prompt, False, response_format=asked)

    assert error is None
    assert json.loads(text) == {"city": "Oslo"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tool_choice", OFFERED),
        ("function_call", {"name": "search_chats"}),
        ("tool_choice", "required"),
        ("n", 2),
        ("logprobs", True),
        ("response_format", {"type": "xml"}),
        ("response_format", {"type": "json_schema", "json_schema": {"name": "no schema"}}),
        ("response_format", form({"type": "object", "properties": {"a": {"$ref": "#/nowhere"}}})),
        ("modalities", ["audio"]),
        ("web_search_options", {}),
    ],
)
def test_features_that_are_not_served_are_refused_by_name(server, name, value):
    answer = server.post(PATH, request("Plain", "Hello", **{name: value}))

    assert (answer.status, answer.json["error"]["param"]) == (400, name)
    assert name in answer.error


@pytest.mark.parametrize(
    "more",
    [
        {"tools": [], "tool_choice": "auto", "n": 1, "logprobs": False, "response_format": {"type": "text"}},
        {"stop": [], "logit_bias": {}, "user": "me", "parallel_tool_calls": True, "metadata": {"chat": "1"}},
        dict.fromkeys("tools tool_choice n stop stream stream_options response_format web_search_options".split()),
    ],
    ids=["defaults", "habits", "nulls"],
)
def test_settings_that_ask_for_nothing_are_taken(server, more):
    assert server.post(PATH, request("Plain", "Hello", **more)).status == 200


@pytest.mark.parametrize(
    "messages",
    [
        None,
        [],
        ["Hello"],
        [{"role": "assistant", "content": "Hello"}],
        [{"role": ["user"], "content": "Hello"}],
        [{"role": "tool", "content": "1"}, {"role": "user", "content": "Hello"}],
        [{"role": "user"}],
        [{"role": "user", "content": 5}],
        [{"role": "user", "content": [{"type": "input_audio"}]}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "picture.png"}}]}],
    ],
    ids=str,
)
def test_bad_messages_are_a_400(server, messages):
    answer = server.post(PATH, {"model": "Plain", "messages": messages})

    assert answer.status == 400 and answer.json["error"]["param"] == "messages"
