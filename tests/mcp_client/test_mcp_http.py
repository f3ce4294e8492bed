"""MCP servers on Streamable HTTP and on the old SSE transport."""

import base64
import json
import random
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from prometheus import AgentRunner, MCPServerSse, MCPServerStreamableHttp, ScriptedModel, ToolCall, ToolError
from support import until
from support.mcp_clients import HttpMock, call, connected, logged, offered
from support.mcp_mock import MODERN, PATIENCE, refusal, text


def on(method, act, times=1):
    """An interceptor for the first requests of one method."""
    left = iter(range(times))
    return lambda handler: handler.method == method and next(left, None) is not None and act(handler)


def reply_to(message, words):
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": text(words)}, ensure_ascii=False)


@pytest.mark.parametrize("kind", ["json", "stream-modern", "sse"])
def test_the_users_headers_go_with_every_request(kind):
    with connected(kind, {"params": {"headers": {"authorization": "Bearer abc"}}}) as server:
        call(server, "echo")
    assert {each.headers["Authorization"] for each in server.mock.requests} == {"Bearer abc"}


@pytest.mark.parametrize("kind", ["json", "json-modern"])
def test_calls_share_one_connection(kind):
    with connected(kind) as server:
        assert [call(server, "echo") for _ in range(3)] == ["{}"] * 3
    assert len({each.port for each in server.mock.seen("tools/call")}) == 1


@pytest.mark.parametrize(
    ("kind", "terminate", "deletes"), [("json", True, 1), ("json", False, 0), ("json-modern", True, 0)]
)
def test_a_session_is_ended_on_close(kind, terminate, deletes):
    with connected(kind, {"params": {"terminate_on_close": terminate}}) as server:
        offered(server)
    assert [each.headers["Mcp-Session-Id"] for each in server.mock.seen("DELETE")] == [*server.mock.sessions][:deletes]


@pytest.mark.parametrize(
    ("status", "body"),
    [(200, {}), (200, {"result": {}}), (202, ""), (404, "<html>"), (500, "oops"), (400, refusal(-32022, "No"))],
    ids=str,
)
def test_any_other_answer_to_the_probe_means_the_legacy_era(status, body):
    with connected("json", intercept=on("server/discover", lambda h: h.whole(status, body))) as server:
        assert call(server, "echo") == "{}"


GATEWAYS = {
    "401": lambda h: h.whole(401),
    "403": lambda h: h.whole(403, "<html>Blocked</html>"),
    "hang-up": lambda h: h.cut(),
    "silence": lambda h: h.rfile.read(1) or True,
}


@pytest.mark.parametrize("gateway", GATEWAYS)
def test_a_gateway_that_refuses_or_ignores_the_probe_still_gets_initialize(gateway):
    client = {"client_session_timeout_seconds": 0.6}
    with connected("json", client, intercept=on("server/discover", GATEWAYS[gateway], 9)) as server:
        assert call(server, "echo") == "{}"


def test_the_old_transport_is_found_behind_a_gateway_that_refuses_the_probe():
    with (
        HttpMock("sse", intercept=on("server/discover", GATEWAYS["403"], 9)) as mock,
        MCPServerStreamableHttp({"url": mock.url}) as server,
    ):
        assert call(server, "echo") == "{}"


def test_behind_such_a_gateway_a_refused_greeting_is_reported_in_the_servers_words():
    replies = {"initialize": refusal(-32603, "no licence")}
    with (
        connected("json", intercept=on("server/discover", GATEWAYS["403"], 9), replies=replies) as server,
        pytest.raises(ToolError, match="no licence"),
    ):
        offered(server)


def test_a_modern_server_that_misses_the_first_probe_is_still_found():
    with connected("json-modern", intercept=on("server/discover", GATEWAYS["hang-up"])) as server:
        assert call(server, "echo") == "{}"


def test_a_probe_is_tried_again_with_a_version_that_the_server_names():
    refuse = on("server/discover", lambda h: h.whole(400, refusal(-32022, "No", supported=[MODERN])))
    with connected("json-modern", intercept=refuse) as server:
        assert call(server, "echo") == "{}"
    assert server.mock.seen("initialize") == []


@pytest.mark.parametrize(("kind", "status"), [("json", 401), ("json", 403), ("sse", 401)])
def test_a_refused_login_says_so_and_points_to_the_headers(kind, status):
    with connected(kind, intercept=lambda h: h.whole(status)) as server, pytest.raises(ToolError) as caught:
        offered(server)
    assert len(server.mock.seen("initialize")) <= 1
    assert str(status) in str(caught.value) and "headers" in str(caught.value)


@pytest.mark.parametrize("status", [200, 404])
def test_a_page_that_is_no_mcp_server_is_an_error_that_points_to_the_url(status):
    def page(handler):
        return handler.whole(status, "<html>Welcome</html>", {"Content-Type": "text/html"})

    with connected("json", intercept=page) as server, pytest.raises(ToolError, match=r"(?i)url"):
        offered(server)


@pytest.mark.parametrize("kind", [MCPServerStreamableHttp, MCPServerSse])
def test_a_server_that_is_down_is_an_error_that_names_its_address(kind):
    with socket.socket() as ours:  # bound, but not listening
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(ToolError, match=f"mock.*{address}"):
            offered(kind({"url": f"http://{address}/mcp"}, name="mock"))


def test_a_server_of_the_old_transport_is_found_without_being_declared():
    with HttpMock("sse") as mock, MCPServerStreamableHttp({"url": mock.url}) as server:
        assert call(server, "echo") == "{}"


def test_a_redirect_within_the_origin_is_followed():
    def add_slash(handler):
        return handler.path == "/mcp" and handler.whole(307, headers={"Location": "/mcp/"})

    with connected("json", intercept=add_slash) as server:
        assert call(server, "echo") == "{}"


@pytest.mark.parametrize("kind", ["json", "sse"])
def test_nothing_is_sent_to_another_origin_that_a_server_names(kind):
    with HttpMock("json") as other:
        moved = (lambda h: h.whole(307, headers={"Location": other.url})) if kind == "json" else None
        with connected(kind, intercept=moved, endpoint=other.url) as server, pytest.raises(ToolError):
            offered(server)
        assert other.requests == []


@pytest.mark.parametrize("kind", ["json", "sse"])
def test_a_refused_redirect_names_the_new_address(kind):
    with HttpMock("json") as other:
        with (
            connected(kind, intercept=lambda h: h.whole(308, headers={"Location": other.url})) as server,
            pytest.raises(ToolError, match=other.url),
        ):
            offered(server)
        assert other.requests == []


def test_a_server_on_loopback_is_not_sent_through_a_proxy(monkeypatch):
    with HttpMock("json") as proxy, connected("json") as server:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert call(server, "echo") == "{}"
    assert proxy.requests == []


def test_any_other_server_is_sent_through_the_proxy(monkeypatch):
    with HttpMock("json") as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        with MCPServerStreamableHttp({"url": "http://tools.invalid/mcp"}) as server:
            assert call(server, "echo") == "{}"
    assert {each.path for each in proxy.requests} == {"http://tools.invalid/mcp"}


def sets_cookies(*cookies):
    """An interceptor that adds these cookies to the first response, as a load balancer does."""

    def intercept(handler):
        if len(handler.server.requests) == 1:

            def end_headers():
                del handler.end_headers
                for cookie in cookies:
                    handler.send_header("Set-Cookie", cookie)
                handler.end_headers()

            handler.end_headers = end_headers

    return intercept


@pytest.mark.parametrize("kind", ["json", "stream-modern", "sse"])
def test_cookies_go_back_with_every_later_request(kind):
    with connected(kind, intercept=sets_cookies("node=7; Path=/; HttpOnly", "old=1; Max-Age=0")) as server:
        call(server, "echo")
    assert {each.headers["Cookie"] for each in server.mock.requests[1:]} == {"node=7"}


def test_cookies_go_to_no_other_server():
    with connected("json", intercept=sets_cookies("node=7; Path=/")) as one, connected("json") as other:
        call(one, "echo")
        call(other, "echo")
    assert {each.headers["Cookie"] for each in other.mock.requests} == {None}


@pytest.mark.parametrize("name", ["Cookie", "cookie"])
def test_a_servers_cookies_join_the_users_own(name):
    with connected("json", {"params": {"headers": {name: "me=1"}}}, intercept=sets_cookies("node=7")) as server:
        call(server, "echo")
    assert server.mock.seen("tools/call")[0].headers.get_all("Cookie") == ["me=1; node=7"]


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_call_that_is_always_refused_is_sent_only_twice(status):
    with connected("json", intercept=on("tools/call", lambda h: h.whole(status, "Go away"), 9)) as server:
        assert "Go away" in call(server, "echo")
    assert len(server.mock.seen("tools/call")) == 2


def test_wrong_arguments_with_status_400_are_not_taken_for_a_lost_session():
    with connected(
        "json", intercept=on("tools/call", lambda h: h.whole(400, refusal(-32602, "No such day")))
    ) as server:
        assert "No such day" in call(server, "echo")
    assert len(logged("initialize")) == 1


@pytest.mark.parametrize("status", [400, 401, 404])
def test_a_call_that_was_taken_is_not_repeated_when_its_stream_cannot_be_resumed(status):
    def intercept(handler):
        if handler.method == "tools/call":
            handler.begin_stream()
            return handler.piece("id: 1\nretry: 1\ndata:\n\n") and handler.cut()
        return handler.method == "GET" and handler.whole(status, "Unknown session")

    with connected("stream", intercept=intercept) as server:
        assert call(server, "echo", pay=100).startswith("error:")
    assert len(server.mock.seen("tools/call")) == 1


def test_a_forgotten_session_is_renewed_on_the_old_transport_too():
    with connected("sse", intercept=on("tools/call", lambda h: h.whole(404, "Could not find session"))) as server:
        assert call(server, "echo") == "{}"
    assert (len(logged("initialize")), len(logged("tools/call"))) == (2, 1)


@pytest.mark.parametrize(
    ("status", "words"),
    [(404, "Not found"), (400, "No valid session ID provided"), (400, "Server not initialized"), (401, "Unauthorized")],
)
def test_a_forgotten_session_is_renewed_and_the_call_runs_once(status, words):
    with connected("json", intercept=on("tools/call", lambda h: h.whole(status, refusal(-32000, words)))) as server:
        assert call(server, "echo") == "{}"
    assert (len(logged("initialize")), len(logged("tools/call"))) == (2, 1)


def test_a_call_under_way_is_not_repeated_when_another_finds_the_session_forgotten():
    restarted = threading.Event()
    with (
        connected("json", intercept=on("tools/call", lambda h: restarted.wait(PATIENCE) and h.cut())) as server,
        ThreadPoolExecutor() as pool,
    ):
        paying = pool.submit(call, server, "echo", pay=100)
        until(lambda: server.mock.seen("tools/call"))
        server.mock.sessions.clear()
        assert call(server, "echo") == "{}"
        restarted.set()
        said = paying.result()
    assert sum("pay" in each.message["params"]["arguments"] for each in server.mock.seen("tools/call")) == 1
    assert said.startswith("error:")


BREAKS = {
    "no answer": lambda h: h.cut(),
    "cut stream": lambda h: h.begin_stream() or (h.piece('data: {"jsonrpc"') and h.cut()),
    "empty stream": lambda h: h.begin_stream() or h.piece(""),
    "accepted": lambda h: h.whole(202),
    "not JSON": lambda h: h.whole(200, '{"result": {"cont'),
    "gateway": lambda h: h.whole(502, "Bad Gateway"),
}


@pytest.mark.parametrize("kind", ["json", "json-modern"])
@pytest.mark.parametrize("fault", BREAKS)
def test_a_broken_reply_is_an_error_and_the_call_is_not_repeated(kind, fault):
    with connected(kind, intercept=on("tools/call", BREAKS[fault])) as server:
        said = call(server, "echo")
        assert said.startswith("error:") and "mock" in said and len(server.mock.seen("tools/call")) == 1
        assert call(server, "echo") == "{}"


@pytest.mark.parametrize("rest", ["", 'id: 2\ndata: {"jsonrpc": "2.0", "res'], ids=["between events", "within one"])
def test_a_cut_stream_is_resumed_after_its_last_whole_event(rest):
    def intercept(handler):
        if handler.method == "tools/call":
            handler.begin_stream()
            return handler.piece(f"id: 1\nretry: 1\ndata:\n\n{rest}") and handler.cut()
        if handler.method == "GET":
            handler.begin_stream()
            if handler.headers["Last-Event-ID"] == "1":
                handler.piece(f"id: 2\ndata: {reply_to(handler.server.seen('tools/call')[0].message, 'resumed')}\n\n")
            return handler.piece("")

    with connected("stream", intercept=intercept) as server:
        assert call(server, "echo") == "resumed"
    assert len(server.mock.seen("tools/call")) == 1


def test_a_stream_may_be_split_anywhere():
    pick = random.Random(0)

    def dribble(handler):
        lines = reply_to(handler.message, "é🔥").replace(", ", ",\ndata: ")
        data = f"\ufeff: hello\n\nevent: message\ndata: {lines}\n\n".replace("\n", pick.choice(["\n", "\r\n"])).encode()
        handler.begin_stream()
        while data:
            size = pick.randint(1, 9)
            data = handler.piece(data[:size]) and data[size:]
        return handler.piece("")

    with connected("stream", intercept=on("tools/call", dribble, 10)) as server:
        assert [call(server, "echo") for _ in range(10)] == ["é🔥"] * 10


def test_a_modern_call_is_cancelled_by_hanging_up():
    cancel, hung_up = threading.Event(), threading.Event()

    def watch(handler):
        handler.begin_stream()
        cancel.set()
        handler.rfile.read(1)
        return hung_up.set() or True

    with connected("stream-modern", intercept=on("tools/call", watch)) as server:
        runner = AgentRunner(ScriptedModel([ToolCall("echo", {})]), tools=[server])
        assert runner.run("go", cancel=cancel).stop_reason == "cancelled"
        assert hung_up.wait(PATIENCE) and server.mock.seen("notifications/cancelled") == []


def test_when_the_old_transports_stream_ends_the_call_fails_and_the_next_reconnects():
    with connected("sse", intercept=on("tools/call", lambda h: h.server.outbox.put(None) or h.whole(202))) as server:
        assert call(server, "echo").startswith("error:")
        assert call(server, "echo") == "{}"
    assert (len(server.mock.seen("GET")), len(server.mock.seen("tools/call"))) == (2, 2)


def marked(header, type="string"):
    return {"type": type, "x-mcp-header": header}


def encoded(value):
    return f"=?base64?{base64.b64encode(value.encode()).decode()}?="


def test_modern_calls_mirror_their_name_and_marked_arguments_in_headers():
    properties = {"s": marked("S"), "b": marked("B", "boolean"), "in": {"properties": {"n": marked("N", "integer")}}}
    cases = [
        ({"s": "eu west", "b": False, "in": {"n": 0}}, ["eu west", "false", "0"]),
        ({"s": None, "in": {}}, [None, None, None]),
        *(({"s": each}, [encoded(each), None, None]) for each in ("é", " a", "a\r\nb", "=?base64?YQ==?=")),
    ]
    with connected("json-modern", tools=[{"name": "météo", "inputSchema": {"properties": properties}}]) as server:
        for arguments, expected in cases:
            call(server, "m_t_o", **arguments)
            headers = server.mock.requests[-1].headers
            assert [headers[f"Mcp-Param-{each}"] for each in "SBN"] == expected
            assert headers["Mcp-Name"] == encoded("météo")


@pytest.mark.parametrize("kind", ["json-modern", "json"])
def test_a_tool_with_an_invalid_header_mark_is_dropped_where_marks_count(kind):
    invalid = [
        {"a": marked("")},
        {"a": marked("two words")},
        {"a": marked("A", "number")},
        {"a": marked("A"), "b": marked("A")},
        {"a": marked("A"), "b": {"properties": {"c": marked("a")}}},
        {"a": {"type": "array", "items": marked("A")}},
        {"a": {"anyOf": [marked("A")]}},
    ]
    tools = [{"name": f"bad{number}", "inputSchema": {"properties": each}} for number, each in enumerate(invalid)]
    with connected(kind, tools=["good", *tools]) as server:
        assert len(offered(server)) == (1 if kind == "json-modern" else 1 + len(invalid))
