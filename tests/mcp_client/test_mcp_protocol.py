"""The MCP client's promises that hold on every transport, in both eras."""

import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prometheus import AgentRunner, ScriptedModel, ToolCall, ToolError
from support import until
from support.mcp_clients import KINDS, call, connected, logged, offered, results
from support.mcp_mock import MODERN, refusal, text


@pytest.fixture(scope="module", params=KINDS)
def server(request, tmp_path_factory):
    with connected(request.param, log=str(tmp_path_factory.mktemp("mcp") / "mock.log")) as server:
        yield server


def test_arguments_and_results_travel_whole(server):
    arguments = {"text": 'é 🔥 "q"\n\u2028\x00', "nested": {"list": [1, 2.5, None, True]}, "self": 1, "name": "x"}
    assert json.loads(call(server, "echo", **arguments)) == arguments


def test_a_result_of_megabytes_arrives_whole(server):
    assert call(server, "big", size=1_100_000) == "é" * 1_100_000


def test_concurrent_calls_each_get_their_own_result(server):
    tags = [f"call {number}" for number in range(8)]
    assert results(server, *(ToolCall("meet", {"size": 8, "tag": tag}) for tag in tags)) == tags


def test_a_protocol_error_reaches_the_model_and_the_server_stays_usable(server):
    said = call(server, "reply", **refusal(-32602, "Unknown tool: nope"))
    assert said.startswith("error:") and "Unknown tool: nope" in said
    assert call(server, "echo") == "{}"


@pytest.mark.parametrize("kind", ["stdio", "stream", "sse"])
def test_pings_are_answered_and_other_requests_refused_between_replies(kind):
    messages = [
        {"method": "notifications/message", "params": {"level": "info", "data": "hello"}},
        {"method": "notifications/progress", "params": {"progressToken": 1, "progress": 1}},
        {"id": 999, "result": text("for nobody")},
        {"id": None, **refusal(-32700, "about nothing")},
        *({"id": id, "method": "ping"} for id in (0, 1, 2, 3, 4, 5, "text")),  # The call has one of these ids too.
        {"id": "last", "method": "sampling/createMessage", "params": {}},
    ]
    with connected(kind) as server:
        *pongs, refused = json.loads(call(server, "chatter", messages=messages))
    assert [(each["id"], each["result"]) for each in pongs] == [(id, {}) for id in (0, 1, 2, 3, 4, 5, "text")]
    assert refused["error"]["code"] == -32601


@pytest.mark.parametrize("version", ["2024-11-05", "2025-03-26", "2025-06-18"])
def test_an_older_version_is_accepted_and_then_stated(version):
    with connected("json", version=version) as server:
        assert call(server, "echo") == "{}"
        assert server.mock.seen("tools/call")[0].headers["MCP-Protocol-Version"] == version


def test_an_unknown_version_is_an_error_that_names_it():
    with connected("json", version="1999-01-01") as server, pytest.raises(ToolError, match="1999-01-01"):
        offered(server)


@pytest.mark.parametrize(("kind", "first"), [("stdio", "initialize"), ("json", "server/discover")])
def test_a_server_of_both_eras_is_greeted_once_in_the_way_that_is_safe_there(kind, first):
    with connected(kind, era="both") as server:
        assert [call(server, "echo"), call(server, "echo")] == ["{}", "{}"]
    assert [each["method"] for each in logged("initialize") + logged("server/discover")] == [first]


def test_a_refused_greeting_is_reported_in_the_servers_words():
    replies = {"initialize": refusal(-32603, "no licence")}
    with connected(replies=replies) as server, pytest.raises(ToolError, match=r"mock.*no licence"):
        offered(server)


def test_a_server_that_offers_no_tools_adds_none():
    hello = {"protocolVersion": "2025-11-25", "capabilities": {"resources": {}}}
    replies = {"initialize": {"result": hello}, "tools/list": refusal(-32601, "Method not found")}
    with connected("json", replies=replies) as server:
        assert offered(server) == {}


def test_every_page_of_tools_is_read_even_behind_an_empty_cursor():
    with connected("json", pages=["next", "", "0"]) as server:
        assert list(offered(server)) == ["page0", "page1", "page2", "page3"]


def test_pages_that_go_in_a_circle_give_each_tool_once():
    with connected("json", pages="circle", tools=["a", "b"]) as server:
        assert list(offered(server)) == ["a", "b"]


def test_endless_pages_are_an_error_that_names_the_limit():
    with (
        connected("json", {"max_list_pages": 5}, pages="endless") as server,
        pytest.raises(ToolError, match="max_list_pages"),
    ):
        offered(server)
    assert len(logged("tools/list")) == 5


@pytest.mark.parametrize("kind", ["stdio", "stream", "sse"])
def test_tools_are_listed_again_only_after_a_change(kind):
    with connected(kind, tools=["grow", "echo"]) as server:
        call(server, "echo")
        call(server, "grow", names=["new"])
        assert len(logged("tools/list")) == 1
        assert call(server, "new") == "new"


def test_a_change_announced_while_the_list_is_on_its_way_is_not_lost():
    with connected("stream", tools=["grow"]) as server:
        call(server, "grow", names=["first", "second"])
        offered(server)
        assert list(offered(server)) == ["grow", "first", "second"]


def test_request_state_goes_back_unchanged_under_new_ids():
    with connected("json-modern") as server:
        assert call(server, "stateful", rounds=3) == "ééé"
    assert len({each["id"] for each in logged("tools/call")}) == 4


def test_request_state_without_end_is_an_error():
    with connected("json-modern") as server:
        assert call(server, "stateful", rounds=100).startswith("error:")


@pytest.mark.parametrize(
    "result",
    [
        {"resultType": "input_required", "requestState": "s", "inputRequests": {"q": {"method": "elicitation/create"}}},
        {"resultType": "unheard-of", **text("not an answer")},
    ],
)
def test_a_result_that_is_not_complete_is_an_error_and_is_not_repeated(result):
    with connected("json-modern") as server:
        assert call(server, "reply", result=result).startswith("error:")
    assert len(logged("tools/call")) == 1


def test_every_modern_request_carries_its_version_and_a_fresh_id():
    with connected("json-modern") as server:
        call(server, "echo")
    sent = [each.message for each in server.mock.requests]
    assert [each["params"]["_meta"]["io.modelcontextprotocol/protocolVersion"] for each in sent] == [MODERN] * 3
    assert len({each["id"] for each in sent}) == 3


@pytest.mark.parametrize("kind", ["stdio", "stdio-modern", "json", "stream", "sse"])
def test_a_cancelled_run_tells_the_server_and_the_late_reply_harms_nobody(kind):
    cancel = threading.Event()
    with connected(kind) as server, ThreadPoolExecutor() as pool:
        runner = AgentRunner(ScriptedModel([ToolCall("hang", {})]), tools=[server])
        running = pool.submit(runner.run, "go", cancel=cancel)
        (request,) = until(lambda: logged("tools/call"))
        cancel.set()
        assert running.result().stop_reason == "cancelled"
        assert until(lambda: logged("notifications/cancelled"))[0]["params"]["requestId"] == request["id"]
        assert [call(server, "release"), call(server, "echo")] == ["released", "{}"]


@pytest.mark.parametrize("kind", ["stdio", "json", "stream-modern", "sse"])
def test_a_call_that_times_out_is_an_error_and_is_not_repeated(kind):
    def attempt():  # On a busy machine, the time can run out before the call is sent.
        with contextlib.suppress(ToolError):
            said.append(call(server, "hang"))
        server.timeout += 0.15  # A slow start needs more.
        return logged("tools/call")

    said = []
    with connected(kind, {"client_session_timeout_seconds": 0.15}) as server:
        until(attempt)
    assert all(each.startswith("error:") and "timed out" in each and "mock" in each for each in said)
    assert 0 < len(logged("tools/call")) <= len(said)
