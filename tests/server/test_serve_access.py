"""Who gets in, and what a malformed request is told."""

import json
import shlex
import stat

import pytest

from support.served_project import Project, clean_environment, running

JOB = {"prompt": "Hello"}
PRIVATE = [
    *[("GET", path) for path in "/agents /runs /runs/0 /runs/0/events /v1/models /v1/models/Plain".split()],
    *[("POST", path) for path in "/runs/0/cancel /runs/0/approve /runs/0/deny /v1/chat/completions /mcp".split()],
    *[("POST", path) for path in "/Plain/run /Nobody/run /v1/responses /nothing".split()],
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("access")) as project:
        project.agent("Broken", tools=["no_such_tool"])
        project.agent("Zoë Two")
        server = project.serve()
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.fixture(scope="module")
def open_server(server):
    return server.project.serve("--open-jobs")


def start_of_job(server, version="HTTP/1.1"):
    headers = f"Authorization: Bearer {server.token}\r\nContent-Type: application/json"
    return f"POST /Plain/run {version}\r\n{headers}\r\n".encode()


def head_and_body(data):
    head, _, body = data.partition(b"\r\n\r\n")
    return head.decode(), body


def test_the_token_is_kept_privately(server):
    path = server.project.path / ".prometheus/token"

    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert len(server.token) >= 32


def test_a_log_gets_the_place_of_the_token_and_never_the_token(server):
    place = shlex.quote(str(server.project.path / ".prometheus/token"))

    assert f"Authorization: Bearer $(cat {place})" in server.log.read_text()
    assert server.token not in server.log.read_text()


def test_a_terminal_gets_the_token_in_a_link_and_a_curl_line(server):
    from support.terminals import Terminal  # Windows has none.

    terminal = Terminal("serve", "--port", 0, cwd=server.project.path, env=clean_environment())
    server.project.processes.append(terminal.process)

    terminal.expect(f"/#token={server.token}")
    terminal.expect(f"Authorization: Bearer {server.token}", then="\x03")
    terminal.finish()


def test_a_token_from_the_environment_guards_jobs_and_is_not_printed(tmp_path):
    with running(tmp_path, PROMETHEUS_TOKEN="made-up-token-for-a-test") as server:
        refusal = server.post("/Plain/run", JOB, Authorization=None)

        assert refusal.status == 401 and "PROMETHEUS_TOKEN" in refusal.error
        assert server.token not in server.log.read_text()


@pytest.mark.parametrize(("method", "path"), PRIVATE)
def test_all_but_health_and_the_page_needs_the_token(server, method, path):
    answer = server.request(method, path, Authorization=None)

    assert (answer.status, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert ".prometheus/token" in answer.error
    assert str(server.project.path) not in answer.error


def test_open_jobs_lets_a_program_on_this_machine_start_a_job(open_server):
    answer = open_server.post("/Plain/run", JOB, Authorization=None)

    assert open_server.ended(answer.json["run_id"])["output"] == "heard: Hello"


def test_open_jobs_takes_a_long_prompt(open_server):
    assert open_server.post("/Plain/run", {"prompt": "long " * 40_000}, Authorization=None).status == 200


@pytest.mark.parametrize(("method", "path"), [each for each in PRIVATE if not each[1].endswith("/run")])
def test_open_jobs_opens_nothing_else(open_server, method, path):
    assert open_server.request(method, path, Authorization=None).status == 401


@pytest.mark.parametrize("more", [{"wait": True}, {"session": "mine"}, {"expect": {"model": "m"}}], ids=str)
def test_an_open_job_that_would_learn_something_needs_the_token(open_server, more):
    assert open_server.post("/Plain/run", {**JOB, **more}, Authorization=None).status == 401


@pytest.mark.parametrize(
    "header",
    [{"Origin": "http://foreign.test"}, {"Origin": "http://localhost"}, {"Origin": "null"}, {"Sec_Fetch_Site": "none"}],
    ids=str,
)
def test_open_jobs_stay_closed_to_web_pages(open_server, header):
    assert open_server.post("/Plain/run", JOB, Authorization=None, **header).status == 401
    assert open_server.post("/Plain/run", JOB, **header).status == 200


def test_open_jobs_refuses_a_wrong_token(open_server):
    assert open_server.post("/Plain/run", JOB, Authorization="Bearer wrong").status == 401


def test_only_the_very_token_is_taken(server):
    token = server.token
    for wrong in ("Bearer", "Bearer é", f"Bearer {token[:-1]}", f"Bearer {token}0", f"Basic {token}", token):
        assert server.get("/runs", Authorization=wrong).status == 401
        assert server.post("/Plain/run", JOB, Authorization=wrong).status == 401
    assert server.get(f"/runs?token={token}", Authorization=None).status == 401
    assert server.get("/runs", Authorization=f"bearer {token}").status == 200


@pytest.mark.parametrize(
    "header",
    [
        {"X_Forwarded_For": "192.0.2.1"},
        {"Host": "agents.test"},
        {"Host": "localhost"},
        {"Origin": "https://agents.test"},
    ],
    ids=str,
)
def test_the_token_alone_decides_whatever_a_proxy_adds(server, header):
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


def test_only_a_caller_with_the_token_learns_names_and_causes(open_server):
    for path, secret in (("/Worke/run", "Worker"), ("/Broken/run", "no_such_tool")):
        assert secret in open_server.post(path, JOB).error
        assert secret not in open_server.post(path, JOB, Authorization=None).error


def test_a_broken_agent_does_not_hide_the_others(server):
    listed = server.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json["result"]["tools"]

    assert len(listed) == len(server.get("/agents").json) - 1 == 5


def test_a_name_with_a_space_and_an_accent_is_served(server):
    assert server.wait("Zo%C3%AB%20Two", "Hello")["agent"] == "Zoë Two"


def test_a_browser_is_told_that_any_page_may_call_v1(server):
    asked = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "authorization,x-stainless-os"}

    answer = server.request("OPTIONS", "/v1/chat/completions", Authorization=None, Origin="http://chat.test", **asked)

    assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, "*")
    assert answer.headers["Access-Control-Allow-Headers"] == "authorization, x-stainless-os"
    assert "POST" in answer.headers["Access-Control-Allow-Methods"]
    assert "Access-Control-Allow-Credentials" not in answer.headers


def test_a_page_on_another_origin_can_read_answers_streams_and_errors_of_v1(server):
    chat = {"model": "Plain", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    answers = [
        server.get("/v1/models", Origin="http://chat.test"),
        server.post("/v1/chat/completions", chat, Origin="http://chat.test"),
        server.get("/v1/models", Origin="http://chat.test", Authorization=None),
    ]

    assert [each.status for each in answers] == [200, 200, 401]
    assert [each.headers["Access-Control-Allow-Origin"] for each in answers] == ["*"] * 3


@pytest.mark.parametrize("path", ["/Plain/run", "/runs", "/mcp", "/health", "/"])
def test_no_other_route_is_offered_to_other_origins(open_server, path):
    for method in ("OPTIONS", "GET"):
        assert "Access-Control-Allow-Origin" not in open_server.request(method, path, Origin="http://chat.test").headers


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
        (b"Transfer-Encoding: chunked\r\n\r\n2625a00\r\n", 413),
        (b"Transfer-Encoding: chunked\r\n\r\nzz\r\n{}\r\n0\r\n\r\n", 400),
        (b"Transfer-Encoding: chunked\r\n\r\n1\r\n{}\r\n0\r\n\r\n", 400),
        (b"Transfer-Encoding: chunked\r\n\r\n2\r\n{}\r\n", 400),
        (b"Transfer-Encoding: chunked\r\nContent-Length: 2\r\n\r\n2\r\n{}\r\n0\r\n\r\n", 400),
        (b"Transfer-Encoding: gzip\r\n\r\n", 400),
        pytest.param(b"A: b\r\n" * 101 + b"\r\n", 431, id="many headers"),
    ],
)
def test_a_badly_framed_request_is_told_so_in_json(server, rest, status):
    head, body = head_and_body(server.raw(start_of_job(server) + rest))

    assert head.startswith(f"HTTP/1.1 {status} ") and json.loads(body)["error"]["message"]


def test_a_long_body_without_the_token_gets_its_401(server):
    assert server.post("/Plain/run", {"prompt": "long " * 400_000}, Authorization=None).status == 401


def test_a_body_may_come_in_chunks_and_the_connection_goes_on(server):
    chunks = b'C;name=value\r\n{"prompt": "\r\n1\r\n\xc3\r\n11\r\n\xa9", "wait": true}\r\n0\r\nA-Trailer: 1\r\n\r\n'
    job = start_of_job(server) + b"Transfer-Encoding: Chunked\r\n\r\n" + chunks

    said = server.raw(job + b"GET /health HTTP/1.1\r\n\r\n")

    assert said.count(b"HTTP/1.1 200 ") == 2
    assert "heard: é" in json.loads(head_and_body(said)[1].partition(b"HTTP/1.1")[0])["output"]


def test_a_client_that_expects_a_100_gets_it(server):
    said = server.raw(start_of_job(server) + b'Expect: 100-continue\r\nContent-Length: 15\r\n\r\n{"prompt": "a"}')

    assert said.startswith(b"HTTP/1.1 100 ") and b"HTTP/1.1 200 " in said


def test_an_http_1_0_client_needs_no_host_and_its_connection_is_closed(server):
    request = start_of_job(server, "HTTP/1.0") + b'Content-Length: 15\r\n\r\n{"prompt": "a"}'

    head, body = head_and_body(server.raw(request))

    assert "Connection: close" in head and json.loads(body)["status"] == "started"


def test_an_http_1_0_client_may_keep_its_connection(server):
    said = server.raw(b"GET /health HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n" * 2)

    assert said.count(b"Connection: keep-alive") == 2


def test_requests_are_logged_with_v_and_without_their_secrets(server):
    verbose = server.project.serve("-v")

    verbose.get("/runs?q=private")
    verbose.post("/Plain/run", JOB, Authorization="Bearer mistyped")
    verbose.raw(b"GET /\x1b[2J HTTP/1.1\r\n\r\n")

    log = verbose.log.read_text()
    assert "127.0.0.1 GET /runs 200" in log and "127.0.0.1 POST /Plain/run 401" in log
    assert not [word for word in (verbose.token, "mistyped", "private", "\x1b") if word in log]


def test_requests_are_not_logged_without_v(server):
    server.get("/agents")

    assert "GET /agents" not in server.log.read_text()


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


def test_a_stream_asks_nginx_not_to_buffer_it(server):
    assert "X-Accel-Buffering: no" in events_asked_by(server, "GET", "HTTP/1.0")[0]


def test_head_gets_no_body(server):
    head, body = events_asked_by(server, "HEAD", "HTTP/1.1")

    assert " 200 " in head and body == b""


def test_an_http_1_0_client_such_as_a_proxy_gets_a_stream_without_chunks(server):
    head, body = events_asked_by(server, "GET", "HTTP/1.0")

    assert "chunked" not in head and b"\r\n" not in body and b"run_finished" in body
