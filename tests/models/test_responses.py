"""The Responses API."""

import threading

import pytest

from prometheus import AgentRunner, ConfigError, Message, ModelError, OpenAIModel, Usage
from support import Raw, calls, stream
from support.wire_formats import (
    REASONING,
    SEARCH,
    A,
    B,
    function_call,
    play,
    refusal,
    responds,
    response,
    response_events,
    said,
    stalls,
)

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
DONE = responds(said("done"))
SWITCH = refusal(400, "Function tools with reasoning_effort are not supported here. Please use /v1/responses instead.")


def model(**options):
    return OpenAIModel("m", api="responses", **options)


@both_ways
def test_calls_results_and_reasoning_go_round_with_nothing_stored(serve, streamed):
    server = serve(responds(REASONING, function_call("lookup", A), function_call("lookup", B, "call_2")), DONE)

    run = play(streamed, model())

    assert (run.ran, run.output, run.shown) == (["a", "b"], "done", "done" * streamed)
    assert run.usage == Usage(60, 14, 40)
    assert server.paths == ["/v1/responses"] * 2
    request = server.requests[1]
    assert (request["store"], request["include"]) == (False, ["reasoning.encrypted_content"])
    assert {"type": "function", "name": "lookup", "strict": False}.items() <= request["tools"][0].items()
    assert request["input"][1] == REASONING
    assert [(each["type"], each["call_id"]) for each in request["input"][2:]] == [
        (kind, id) for kind in ("function_call", "function_call_output") for id in ("call_1", "call_2")
    ]


def test_reasoning_that_cannot_be_resolved_without_storage_stays_behind(serve):
    server = serve(responds({**REASONING, "encrypted_content": None}, function_call("ping", "")), DONE)

    assert play(model=model()).ran == ["ping"]
    assert "reasoning" not in [each["type"] for each in server.requests[1]["input"]]


def test_each_reasoning_item_goes_back_before_the_item_that_followed_it(serve):
    items = [REASONING, function_call("lookup", A), {**REASONING, "id": "rs_2"}, function_call("lookup", B, "call_2")]
    server = serve(responds(*items), DONE)

    play(model=model())

    assert [each["type"] for each in server.requests[1]["input"][1:5]] == [each["type"] for each in items]


def test_the_users_include_does_not_cost_the_reasoning(serve):
    server = serve(DONE)

    play(model=model(include=["file_search_call.results"]))

    assert sorted(server.requests[0]["include"]) == ["file_search_call.results", "reasoning.encrypted_content"]


def test_the_users_text_settings_do_not_cost_the_format(serve):
    server = serve(responds(said('{"value": 1}')))

    AgentRunner(model(text={"verbosity": "low"}), output_type=int).run("go")

    assert set(server.requests[0]["text"]) == {"verbosity", "format"}


@both_ways
def test_hosted_tools_are_offered_and_their_calls_are_not_ours_to_run(serve, streamed):
    server = serve(responds(REASONING, SEARCH, said("done")))
    runner = AgentRunner(model(hosted_tools=[{"type": "web_search"}]))

    result = runner.run("go", on_event=[].append if streamed else None)
    runner.run("more", result.messages)

    assert (result.output, len(result.turns)) == ("done", 1)
    assert server.requests[0]["tools"] == [{"type": "web_search"}]
    assert server.requests[1]["input"][1:3] == [REASONING, SEARCH]


@pytest.mark.parametrize("options", [{"hosted_tools": [{"type": "web_search"}]}, {"api": "response"}])
def test_a_wrong_api_is_refused_with_the_right_one(options):
    with pytest.raises(ConfigError, match="responses"):
        OpenAIModel("m", **options)


@pytest.mark.parametrize("host, api", [("api.openai.com", "responses"), ("api.openai.com.example", "chat")])
def test_the_host_chooses_the_api(host, api):
    assert OpenAIModel("m", f"https://{host}/v1").api == api


@both_ways
def test_the_api_is_switched_for_good_when_the_server_asks(serve, streamed):
    server = serve(calls(("lookup", {"key": "a"})), SWITCH, DONE)
    switching = OpenAIModel("m", max_completion_tokens=99, reasoning_effort="low")

    assert [play(streamed, switching).output for _ in range(2)] == ["done", "done"]
    assert server.paths == ["/v1/chat/completions"] * 2 + ["/v1/responses"] * 2
    request = server.requests[2]
    assert (request["max_output_tokens"], request["reasoning"], len(request["tools"])) == (99, {"effort": "low"}, 3)
    assert [each["type"] for each in request["input"]] == ["message", "function_call", "function_call_output"]


def test_an_api_that_the_user_chose_is_kept(serve):
    server = serve(SWITCH)

    with pytest.raises(ModelError, match="/v1/responses"):
        play(model=OpenAIModel("m", api="chat"))

    assert len(server.requests) == 1


def test_reasoning_does_not_cross_to_the_other_api(serve):
    server = serve(responds(REASONING, said("one", phase="final_answer")), "two")

    AgentRunner(OpenAIModel("m")).run("more", play(model=model()).messages)

    assert server.requests[1]["messages"][1] == {"role": "assistant", "content": "one"}


@both_ways
def test_commentary_is_no_part_of_the_answer(serve, streamed):
    serve(responds(said("Looking.", phase="commentary"), said("done", phase="final_answer")))

    run = play(streamed, model())

    assert (run.output, run.shown) == ("done", "done" * streamed)


@both_ways
@pytest.mark.parametrize(
    "reply, reason",
    [
        (responds(said("half"), status="incomplete", incomplete_details={"reason": "max_output_tokens"}), "length"),
        (responds(REASONING, status="incomplete"), "length"),
        (responds(said("half"), status="incomplete", incomplete_details={"reason": "content_filter"}), "refused"),
        (responds(said("", content=[{"type": "refusal", "refusal": "No."}])), "refused"),
        (responds(said("half", status="incomplete")), "length"),
    ],
    ids=["limit", "only thought", "filter", "refusal", "cut item"],
)
def test_half_an_answer_is_not_a_success(serve, reply, reason, streamed):
    serve(reply)

    assert play(streamed, model()).stop_reason == reason


def test_output_that_fills_the_limit_is_cut_whatever_the_server_calls_it(serve):
    serve(DONE)

    assert play(model=model(max_tokens=7)).stop_reason == "length"


EVENTS = response_events(response(said("done")))
BROKEN = {
    "cut": lambda: stream(EVENTS[:-1], cut=True),
    "early end": lambda: stream([*EVENTS[:-1], "[DONE]"]),
    "error": lambda: stream([*EVENTS[:3], {"type": "error", "code": "server_error", "message": "oops"}]),
    "failed": lambda: stream(response_events(response(said("ha"), status="failed", error={"code": "server_error"}))),
    "failed whole": lambda: Raw(response(status="failed")),
    "unfinished whole": lambda: Raw(response(said("ha"), status="in_progress")),
}


@pytest.mark.parametrize("reply", BROKEN.values(), ids=BROKEN)
def test_a_broken_response_is_to_be_asked_for_again(serve, reply):
    def on_retry(reason, wait):
        raise StopIteration  # and save the wait

    serve(reply())

    with pytest.raises(StopIteration):
        model().complete([Message("user", "go")], on_text=[].append, on_retry=on_retry)


SPARSE = {
    "only the end": EVENTS[-1:],
    "no output at the end": [*EVENTS[:-1], {**EVENTS[-1], "response": response()}],
    "only deltas": [*EVENTS[:-2], {**EVENTS[-1], "response": response()}],
    "unknown events": [{"type": "keepalive"}, *EVENTS, "[DONE]"],
}


@pytest.mark.parametrize("events", SPARSE.values(), ids=SPARSE)
def test_a_stream_may_leave_out_what_it_says_elsewhere(serve, events):
    serve(stream(events), responds(said("again")))

    run = play(True, model())

    assert run.output == run.shown == "done"


def test_a_call_that_only_the_last_event_holds_is_run(serve):
    ending = {**EVENTS[-1], "response": response(said("done"), function_call("lookup", A))}
    serve(stream([*EVENTS[:-1], ending]), DONE)

    assert play(True, model()).ran == ["a"]


def test_a_completed_response_needs_no_end_of_stream(serve):
    release = threading.Event()
    serve(stalls(release, *EVENTS))
    try:
        assert play(True, model(), timeout=5).output == "done"
    finally:
        release.set()


def test_a_model_without_reasoning_is_asked_without_include(serve):
    server = serve(refusal(400, "Encrypted content is not supported with this model.", param="include"), DONE)

    assert play(model=model()).output == "done"
    assert "include" not in server.requests[1]
