"""The HTTP client under OpenAIModel: requests, connections, retries, TLS, proxies and the key."""

import base64
import contextlib
import importlib.util
import logging
import pickle
import select
import socket
import socketserver
import ssl
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate

import pytest

from prometheus import AgentRunner, ConfigError, Message, ModelError, OpenAIModel, ToolRegistry, _proxy_for
from support import REPO, SCRIPT, Raw, calls, cli
from support.wire_formats import play, refusal, responds, said

KEY = "sk-test-4f9a1c77e2"
CERTIFICATE = REPO / "tests/data/tls/loopback.pem"
PROXIED_CERTIFICATE = REPO / "tests/models/proxied.pem"
PROXIED = "model.invalid"  # Only a proxy of the tests is ever asked for it.
GO = [Message("user", "go")]


def test_the_request_is_as_small_as_can_be(serve):
    server = serve("done")

    AgentRunner(OpenAIModel("m", seed=1, stop=None, tool_choice="auto")).run("go")

    assert server.requests == [{"model": "m", "seed": 1, "messages": [{"role": "user", "content": "go"}]}]
    assert server.headers[0]["User-Agent"].startswith("prometheus/")
    assert "Authorization" not in server.headers[0]


def light():
    """Light the fire."""


def douse():
    """Put the fire out."""


def remove_an_entry(entries):
    del entries[1]


def add_an_entry(entries):
    entries.append({"type": "function", "function": {"name": "stoke", "parameters": {"type": "object"}}})


def rename_an_entry(entries):
    entries[0]["function"]["name"] = "kindle"


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize(
    ("change", "names"),
    [(remove_an_entry, ["light"]), (add_an_entry, ["light", "douse", "stoke"]), (rename_an_entry, ["kindle", "douse"])],
    ids=["remove", "add", "rename"],
)
def test_a_list_of_tools_that_is_changed_between_requests_is_sent_as_it_now_is(serve, api, change, names):
    server = serve("done" if api == "chat" else responds(said("done")))
    model = OpenAIModel("m", api=api)
    entries = ToolRegistry([light, douse]).schemas()
    model.complete(GO, entries)

    change(entries)
    model.complete(GO, entries)

    sent = server.requests[1]["tools"]
    assert [entry.get("function", entry)["name"] for entry in sent] == names


@pytest.mark.parametrize("suffix, query", [("/", ""), ("/chat/completions", ""), ("?api-version=1", "?api-version=1")])
def test_the_base_url_is_taken_as_people_paste_it(serve, suffix, query):
    server = serve("done")

    OpenAIModel("m", server.url + suffix).complete(GO)

    assert server.paths == ["/v1/chat/completions" + query]


@pytest.mark.parametrize(
    "url", ["localhost:0/v1", "ftp://127.0.0.1/", "http://127.0.0.1:port", "http://[::1", "http://"]
)
def test_a_bad_base_url_is_refused_at_once(url):
    with pytest.raises(ConfigError, match="base URL"):
        OpenAIModel("m", url)


def test_key_and_headers_are_sent(serve, monkeypatch):
    server = serve("done")
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\n")

    for options in ({}, {"api_key": ""}, {"headers": {"authorization": "Basic x", "user-agent": "mine"}}):
        OpenAIModel("m", **options).complete(GO)

    assert [each.get_all("Authorization") for each in server.headers] == [[f"Bearer {KEY}"], None, ["Basic x"]]
    assert server.headers[2].get_all("User-Agent") == ["mine"]


# -- Connections


@pytest.mark.parametrize("streamed", [False, True])
def test_one_connection_serves_turns_errors_and_runs(serve, streamed):
    server, model = serve(calls(("ping", {})), refusal(503), "done"), OpenAIModel("m")

    assert [play(streamed, model).output for _ in range(2)] == ["done", "done"]
    assert len(set(server.ports)) == 1


def test_a_connection_closed_while_idle_costs_no_retry(serve):
    server = serve(Raw({"choices": [{"message": calls(("ping", {}))}]}, cut=True), "done")
    closed = threading.Event()
    close = server.shutdown_request
    server.shutdown_request = lambda connection: (close(connection), closed.set())

    def ping() -> bool:
        return closed.wait(20)

    events = []
    result = AgentRunner(OpenAIModel("m"), [ping]).run("go", on_event=events.append)

    assert (result.output, len(server.requests)) == ("done", 2)
    assert "retry" not in [each.type for each in events]


def test_parallel_runs_each_get_a_connection_and_keep_it(serve):
    barrier = threading.Barrier(4)

    def echo(request):
        barrier.wait(20)
        return request["messages"][0]["content"]

    server, prompts = serve(echo), [str(number) for number in range(12)]

    assert [each.output for each in AgentRunner(OpenAIModel("m")).map(prompts, concurrency=4)] == prompts
    assert len(set(server.ports)) == 4


def test_a_model_that_has_been_used_can_be_pickled(serve):
    serve("done")
    model = OpenAIModel("m")
    model.complete(GO)

    assert pickle.loads(pickle.dumps(model)).complete(GO).content == "done"


# -- Retries

PASSING = [
    *map(refusal, (408, 409, 500, 503, 529)),
    refusal(400, code="tool_use_failed"),
    refusal(400, headers={"x-should-retry": "true", "retry-after-ms": "1"}),
]
LASTING = [
    *map(refusal, (400, 401, 402, 403, 404, 422)),
    refusal(429, type="insufficient_quota"),
    refusal(429, code="insufficient_quota"),
    refusal(500, headers={"x-should-retry": "false"}),
    refusal(429, headers={"Retry-After": "3600"}),
]


@pytest.mark.parametrize("reply, tries", [(each, 3) for each in PASSING] + [(each, 1) for each in LASTING])
def test_only_what_may_pass_is_tried_again_and_the_run_so_far_is_kept(serve, reply, tries):
    server = serve(calls(("ping", {})), reply)

    with pytest.raises(ModelError, match=str(reply.status)) as caught:
        play()

    assert len(server.requests) == 1 + tries
    assert caught.value.result.stop_reason == "failed"
    assert [each.role for each in caught.value.result.messages] == ["user", "assistant", "tool"]


@pytest.mark.parametrize(
    "headers, least, most",
    [
        (lambda: {"Retry-After": "7"}, 7, 7),
        (lambda: {"Retry-After": "7", "retry-after-ms": "2500"}, 2.5, 2.5),
        (lambda: {"Retry-After": formatdate(time.time() + 100, usegmt=True)}, 40, 100),
        *((lambda value=value: {"Retry-After": value}, 0.3, 0.5) for value in ("soon", "-1", "nan", "")),
    ],
)
def test_the_wait_is_the_one_asked_for_and_can_be_cancelled(serve, headers, least, most):
    serve(refusal(429, headers=headers()))
    waits, cancel = [], threading.Event()

    def listen(event):
        if event.type == "retry":
            waits.append(event.wait)
            cancel.set()

    assert AgentRunner(OpenAIModel("m")).run("go", on_event=listen, cancel=cancel).stop_reason == "cancelled"
    assert least <= waits[0] <= most


def test_a_limit_that_only_speaks_of_quota_is_waited_out(serve):
    limit = refusal(429, "You exceeded your current quota", {"retry-after-ms": "1"}, code="RESOURCE_EXHAUSTED")
    serve(limit, "done")

    assert play().output == "done"


def test_a_dead_server_or_proxy_is_named(monkeypatch):
    """Both at once, since each waits out its retries."""
    with socket.socket() as server, socket.socket() as proxy, ThreadPoolExecutor() as pool:
        for unheard in (server, proxy):
            unheard.bind(("127.0.0.1", 0))
        dead_server, dead_proxy = (f"127.0.0.1:{each.getsockname()[1]}" for each in (server, proxy))
        monkeypatch.setenv("http_proxy", f"http://me:hunter2@{dead_proxy}")
        tries = [pool.submit(OpenAIModel("m", f"http://{host}").complete, GO) for host in (dead_server, PROXIED)]
        direct, proxied = (str(each.exception()) for each in tries)

    assert dead_server in direct
    assert "base URL" in direct
    assert "hunter2" not in proxied
    assert "proxy" in proxied.lower()


# -- Redirects


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_a_redirect_never_takes_the_key_to_another_origin(serve, status):
    other = serve("done")
    serve(Raw("", status, {"Location": other.url}))

    with pytest.raises(ModelError, match=other.url):
        OpenAIModel("m", api_key=KEY).complete(GO)

    assert not other.requests


def test_a_redirect_within_the_origin_is_followed_but_not_for_ever(serve):
    moved = Raw("", 307, {"Location": "/v2"})
    server = serve(moved, "done", moved)

    assert OpenAIModel("m").complete(GO).content == "done"
    assert (server.paths[1], server.requests[1]) == ("/v2", server.requests[0])
    with pytest.raises(ModelError, match="redirect"):
        OpenAIModel("m").complete(GO)


# -- TLS and proxies


@pytest.fixture
def certificate():
    return CERTIFICATE


@pytest.fixture
def secure(serve, certificate):
    server, context = serve("done"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    def accept():
        connection, address = server.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    server.get_request, server.url = accept, server.url.replace("http", "https")
    return server


@pytest.fixture
def trusting(monkeypatch, certificate):
    """A second copy of the module, since each reads its trust roots only once."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    spec = importlib.util.spec_from_file_location("trusting", SCRIPT)
    monkeypatch.setitem(sys.modules, "trusting", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    return module


class Relay(socketserver.BaseRequestHandler):
    """A proxy that tunnels to its server's `target`, and keeps all that the client sends."""

    def handle(self):
        while not self.server.seen.endswith(b"\r\n\r\n") and (data := self.request.recv(1)):
            self.server.seen += data
        with socket.create_connection(self.server.target) as far, contextlib.suppress(OSError):
            self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            ends = {self.request: far, far: self.request}
            while data := (source := select.select(list(ends), [], [])[0][0]).recv(65536):
                self.server.seen += data if source is self.request else b""
                ends[source].sendall(data)


def test_an_unknown_issuer_is_refused_with_the_cure(secure):
    with pytest.raises(ModelError, match="SSL_CERT_FILE"):
        OpenAIModel("m", secure.url, KEY).complete(GO)

    assert not secure.requests


def test_https_keeps_its_connection_and_checks_the_host_name(secure, trusting):
    runner = trusting.AgentRunner(trusting.OpenAIModel("m", secure.url), timeout=60)

    assert [runner.run("go", on_event=each).output for each in (None, [].append, None)] == ["done"] * 3
    with pytest.raises(trusting.ModelError, match="mismatch"):
        trusting.OpenAIModel("m", secure.url.replace("127.0.0.1", "localhost")).complete([])
    assert secure.ports == secure.ports[:1] * 3


@pytest.mark.parametrize("certificate", [PROXIED_CERTIFICATE], ids=[PROXIED])
def test_https_is_tunnelled_through_a_proxy_that_never_sees_the_key(secure, trusting, monkeypatch):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads, proxy.target, proxy.seen = True, secure.server_address, b""
        threading.Thread(target=proxy.handle_request, daemon=True).start()
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@127.0.0.1:{proxy.server_address[1]}")
        runner = trusting.AgentRunner(trusting.OpenAIModel("m", f"https://{PROXIED}/v1", KEY), timeout=20)

        assert [runner.run("go").output for _ in range(2)] == ["done", "done"]

    assert proxy.seen.startswith(f"CONNECT {PROXIED}:443 ".encode())
    assert base64.b64encode(b"me:p@ss") in proxy.seen
    assert KEY.encode() not in proxy.seen
    assert "Proxy-Authorization" not in secure.headers[0]


def test_http_goes_through_the_proxy(serve, monkeypatch):
    proxy = serve("proxied")
    monkeypatch.setenv("HTTP_PROXY", f"me:pass@127.0.0.1:{proxy.server_port}")

    assert OpenAIModel("m", f"http://{PROXIED}/v1").complete(GO).content == "proxied"
    assert proxy.paths == [f"http://{PROXIED}/v1/chat/completions"]
    assert proxy.headers[0]["Host"] == PROXIED
    assert proxy.headers[0]["Proxy-Authorization"] == "Basic " + base64.b64encode(b"me:pass").decode()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_a_server_on_loopback_is_reached_directly_whatever_the_proxy(serve, monkeypatch, scheme):
    proxy, _ = serve("proxied"), serve("direct")
    monkeypatch.setenv("HTTP_PROXY", f"{scheme}://127.0.0.1:{proxy.server_port}")

    assert OpenAIModel("m").complete(GO).content == "direct"


# The next tests ask the function that decides, so that they connect to nothing.


@pytest.mark.parametrize("host", ["localhost", "LocalHost:11434", "127.0.0.1", "127.8.9.10:80", "[::1]", "[::1]:8000"])
def test_loopback_skips_the_proxy_in_any_spelling(monkeypatch, host):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid:3128")

    assert _proxy_for("https", host) is None


@pytest.mark.parametrize("host", ["localhost.invalid", "127.0.0.1.invalid", "notlocalhost:80"])
def test_a_name_that_only_looks_like_loopback_gets_the_proxy(monkeypatch, host):
    monkeypatch.setenv("HTTPS_PROXY", "http://proxy.invalid:3128")

    assert _proxy_for("https", host).host == "proxy.invalid:3128"


def test_no_proxy_exempts_the_hosts_that_it_names(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "http://proxy.invalid:3128")
    monkeypatch.setenv("NO_PROXY", f"first.invalid,{PROXIED}")

    assert _proxy_for("http", f"{PROXIED}:8000") is None
    assert _proxy_for("http", "other.invalid") is not None


def test_a_socks_proxy_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "socks5://proxy.invalid:1080")

    with pytest.raises(ConfigError, match="socks5"):
        _proxy_for("http", PROXIED)


# -- The key


@pytest.mark.parametrize("place", ["key", "header", "query"])
def test_the_key_is_in_no_error_event_log_or_repr(serve, caplog, place):
    key = f"4f9a1c77e2-{place}"
    server = serve(refusal(503, f"busy, {key}"), refusal(401, f"{'x' * 580} {key} is wrong"))
    options = {"key": {"api_key": key}, "header": {"headers": {"api-key": key}}}
    model = OpenAIModel("m", **options.get(place, {"base_url": f"{server.url}?key={key}"}))
    events = []

    with caplog.at_level(logging.DEBUG, "prometheus"), pytest.raises(ModelError) as caught:
        AgentRunner(model).run("go", on_event=events.append)

    assert "POST" in caplog.text
    assert key[:8] not in f"{traceback.format_exception(caught.value)} {events} {caplog.text} {model!r}"


@pytest.mark.parametrize("key", [f"{KEY}\nmore", f"{KEY}…", f"\u200b{KEY}"])
def test_a_key_that_was_copied_wrongly_is_refused_unshown(key):
    with pytest.raises(ConfigError, match="key") as caught:
        OpenAIModel("m", api_key=key)

    assert KEY not in str(caught.value)


def test_the_command_line_neither_prints_nor_stores_the_key(serve, monkeypatch, tmp_path):
    serve(refusal(401, f"Incorrect API key provided: {KEY}"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY)

    done = cli("run", "say hello", "-vv", "--log", "--json")

    assert done.returncode == 1
    assert "OPENAI_API_KEY" in done.stderr
    assert KEY not in done.stdout + done.stderr
    assert not [each for each in tmp_path.rglob("*") if each.is_file() and KEY.encode() in each.read_bytes()]
