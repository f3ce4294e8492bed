"""Who gets in, and what a malformed request is told."""

import json
import stat

import pytest

from support.served_project import Project

JOB = {"prompt": "Hello"}
PRIVATE = [
    *[("GET", path) for path in "/agents /runs /runs/0 /runs/0/events /v1/models /v1/models/Plain".split()],
    *[("POST", path) for path in "/runs/0/cancel /runs/0/approve /runs/0/deny /v1/chat/completions /mcp".split()],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("access")) as project:
        project.agent("Broken", tools=["no_such_tool"])
        project.agent("Zoë Two")
        server = project.serve(PROMETHEUS_HOSTS="agents.test, Other.test")
        yield server
        assert "Traceback" not in server.log.read_text()


def head_and_body(data):
    head, _, body = data.partition(b"\r\n\r\n")
    return head.decode(), body


def test_the_token_is_kept_privately_and_printed_in_a_link_and_a_curl_line(server):
    path = server.project.path / ".prometheus/token"

    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == (server.token, 0o600)
    assert len(server.token) >= 32
    assert f"{server.url}/#token={server.token}" in server.log.read_text()
    assert f"Authorization: Bearer {server.token}" in server.log.read_text()


@pytest.mark.parametrize(("method", "path"), PRIVATE)
def test_all_that_shows_a_result_or_approves_needs_the_token(server, method, path):
    answer = server.request(method, path, Authorization=None)

    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert "token" in answer.error


@pytest.mark.parametrize("more", [{"wait": True}, {"session": "mine"}])
def test_wait_and_session_need_the_token(server, more):
    assert server.post("/Plain/run", {**JOB, **more}, Authorization=None).status == 401


def test_only_the_very_token_is_taken(server):
    token = server.token
    for wrong in ("Bearer", "Bearer é", f"Bearer {token[:-1]}", f"Bearer {token}0", f"Basic {token}", token):
        assert server.get("/runs", Authorization=wrong).status == 401
        assert server.post("/Plain/run", JOB, Authorization=wrong).status == 401
    assert server.get(f"/runs?token={token}", Authorization=None).status == 401
    assert server.get("/runs", Authorization=f"bearer {token}").status == 200


@pytest.mark.parametrize(
    "header", [{"X_Forwarded_For": "192.0.2.1"}, {"Forwarded": "for=192.0.2.1"}, {"Host": "agents.test"}], ids=str
)
def test_a_job_that_came_through_a_proxy_needs_the_token(server, header):
    assert server.post("/Plain/run", JOB, Authorization=None, **header).status == 401
    assert server.post("/Plain/run", JOB, **header).status == 200


def test_health_and_the_page_are_open_and_hold_nothing_private(server):
    page = server.get("/", Authorization=None)

    assert server.get("/health", Authorization=None).json == {"status": "ok"}
    assert page.status == 200 and page.headers["Content-Type"].startswith("text/html")
    assert server.token.encode() not in page.body and b"Worker" not in page.body


def test_the_page_has_a_strict_policy_and_no_outside_assets(server):
    page = server.get("/")
    policy = page.headers["Content-Security-Policy"]

    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy and "*" not in policy
    assert not [word for word in (b"http://", b"https://", b"innerHTML") if word in page.body]


def test_only_a_caller_with_the_token_learns_names_and_causes(server):
    for path, secret in (("/Worke/run", "Worker"), ("/Broken/run", "no_such_tool")):
        assert secret in server.post(path, JOB).error
        assert secret not in server.post(path, JOB, Authorization=None).error


def test_a_broken_agent_does_not_hide_the_others(server):
    listed = server.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json["result"]["tools"]

    assert len(listed) == len(server.get("/agents").json) - 1 == 5


def test_a_name_with_a_space_and_an_accent_is_served(server):
    assert server.wait("Zo%C3%AB%20Two", "Hello")["agent"] == "Zoë Two"


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "[::1]:9000", "agents.test:443", "other.test"])
def test_our_own_names_are_taken(server, host):
    assert server.get("/health", Host=host).status == 200


@pytest.mark.parametrize("host", ["foreign.test", "127.0.0.1.foreign.test", "localhost.foreign.test", "192.0.2.1", ""])
def test_a_foreign_host_is_refused_even_with_the_token(server, host):
    answer = server.get("/health", Host=host)

    assert answer.status == 403 and "PROMETHEUS_HOSTS" in answer.error


@pytest.mark.parametrize("origin", ["http://foreign.test", "null", "http://127.0.0.1:1", "http://127.0.0.1", ""])
def test_a_foreign_origin_is_refused_even_with_the_token(server, origin):
    for method in ("POST", "OPTIONS"):
        answer = server.request(method, "/Plain/run", JOB, Origin=origin)

        assert answer.status == 403 and "Origin" in answer.error
        assert "Access-Control-Allow-Origin" not in answer.headers


def test_the_pages_own_origin_is_taken(server):
    assert server.post("/Plain/run", JOB, Origin=server.url).status == 200


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded", "multipart/form-data"])
def test_a_post_that_is_not_json_is_refused(server, kind):
    for path in ("/Plain/run", "/v1/chat/completions", "/mcp"):
        assert server.post(path, JOB, Content_Type=kind).status == 415


def test_a_charset_and_a_byte_order_mark_are_taken(server):
    body = '{"prompt": "é",\r\n"wait": true}\r\n'.encode("utf-8-sig")

    assert server.post("/Plain/run", body, Content_Type="Application/JSON; charset=utf-8").json["output"] == "heard: é"


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (b"", "JSON"),
        (b'{"prompt": "cut', "JSON"),
        ('{"prompt": "é"}'.encode("utf-16"), "JSON"),
        pytest.param(b"[" * 100_000, "JSON", id="deep"),
        pytest.param(b'{"prompt": %s}' % (b"9" * 5000), "", id="long number"),
        ([], "object"),
        ({}, "prompt"),
        ({"prompt": " \n"}, "prompt"),
        ({"prompt": 5}, "prompt"),
        ({**JOB, "wait": "false"}, "wait"),
        ({**JOB, "session": ""}, "session"),
        ({**JOB, "session": "x" * 201}, "session"),
        ({**JOB, "sesion": "a"}, "sesion"),
    ],
)
def test_a_bad_body_is_a_400_that_names_the_fault(server, body, word):
    answer = server.post("/Plain/run", body)

    assert answer.status == 400 and word in answer.error


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/nothing", 404),
        ("POST", "/Nobody/run", 404),
        ("GET", "/runs/none", 404),
        ("GET", "/runs/%00%ff/events", 404),
        ("GET", "/runs?before=none", 404),
        ("POST", "/runs/none/approve", 404),
        ("GET", "/runs?limit=-1", 400),
        ("GET", "/Plain/run", 405),
        ("GET", "/mcp", 405),
        ("DELETE", "/mcp", 405),
        ("POST", "/health", 405),
        ("BREW", "/health", 501),
    ],
)
def test_every_error_is_json_with_the_right_status(server, method, path, status):
    answer = server.request(method, path, JOB if method == "POST" else None)

    assert answer.status == status and answer.error
    assert ("Allow" in answer.headers) == (status == 405)


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"Content-Length: 40000000\r\n\r\n", 413),
        (b"Content-Length: -1\r\n\r\n", 400),
        (b"Content-Length: 2\r\nContent-Length: 3\r\n\r\n{}", 400),
        (b"Content-Length: 50\r\n\r\n{}", 400),
        (b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n", 411),
        pytest.param(b"A: b\r\n" * 101 + b"\r\n", 431, id="many headers"),
    ],
)
def test_a_badly_framed_request_is_told_so_in_json(server, rest, status):
    head, body = head_and_body(server.raw(b"POST /Plain/run HTTP/1.1\r\nHost: localhost\r\n" + rest))

    assert head.startswith(f"HTTP/1.1 {status} ") and json.loads(body)["error"]["message"]


def test_what_is_not_http_is_told_so_in_json(server):
    head, body = head_and_body(server.raw(b"hello\r\n"))

    assert head.startswith("HTTP/1.1 400 ") and json.loads(body)["error"]["message"]


def test_a_connection_can_be_used_again_after_a_refusal(server):
    with server.send("POST", "/Plain/run", {**JOB, "wait": True}, Authorization=None) as connection:
        refusal = connection.getresponse()
        refusal.read()
        connection.request("GET", "/health")

        assert (refusal.status, refusal.will_close, connection.getresponse().status) == (401, False, 200)


def events_asked_by(server, method, version):
    path = f"/runs/{server.wait('Plain', 'Hello')['run_id']}/events"
    request = f"{method} {path} {version}\r\nHost: localhost\r\nAuthorization: Bearer {server.token}\r\n\r\n"
    return head_and_body(server.raw(request.encode()))


def test_head_gets_no_body(server):
    head, body = events_asked_by(server, "HEAD", "HTTP/1.1")

    assert " 200 " in head and body == b""


def test_an_http_1_0_client_such_as_a_proxy_gets_a_stream_without_chunks(server):
    head, body = events_asked_by(server, "GET", "HTTP/1.0")

    assert "chunked" not in head and b"\r\n" not in body and b"run_finished" in body
