"""http_get, against loopback servers. No name is looked up and no other address is dialled."""

import itertools
import re
import socket
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import prometheus
from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools
from support import DEAD_URL, calls, cli, spawn
from support.builtin_calls import make, told, use


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append((self.path, self.headers))
        status, headers, body = self.server.pages.get(self.path, (200, {}, b"hello"))
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        try:
            self.wfile.writelines([body] if isinstance(body, bytes) else body)
        except OSError:
            return  # The client has had enough.

    def log_message(self, *args):
        """Quiet."""


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Page) as server:
        server.pages, server.asked, server.port = {}, [], server.server_port
        server.url = f"http://127.0.0.1:{server.port}"
        server.get = lambda path, **more: use("http_get", allow_hosts=["127.0.0.1"], url=server.url + path, **more)
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def lookups(monkeypatch):
    """Every name leads to our own server. Gives the names that were looked up."""
    real, names = socket.getaddrinfo, []

    def look_up(host, port, family=0, type=0, proto=0, flags=0):
        if not flags & socket.AI_NUMERICHOST and host != "127.0.0.1":
            names.append(host)
            host = "127.0.0.1"
        return real(host, port, family, type, proto, flags)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    return names


@pytest.fixture
def public(site, monkeypatch):
    """A URL of `site`, whose address counts as public."""
    monkeypatch.setattr(prometheus, "_is_public", lambda address: address == "127.0.0.1")
    return f"http://docs.site.test:{site.port}"


def test_only_public_addresses_count_as_public():
    closed = """0.0.0.0 127.0.0.1 127.9.9.9 10.0.0.1 172.16.0.1 172.31.255.255 192.168.1.1 169.254.1.1 100.64.0.1
        198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1 fe80::1%eth0 fc00::1 fd00::1 fec0::1 ff02::1
        ::ffff:127.0.0.1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:a00:1:: 2001::1 2001:db8::1"""
    opened = ["8.8.8.8", "172.32.0.1", "100.128.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::8.8.8.8"]

    assert [each for each in closed.split() + opened if prometheus._is_public(each)] == opened


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "a.localhost", "127.1", "2130706433", "0x7f.1", "a.test"])
def test_loopback_is_refused_in_any_spelling_even_with_approval(site, host):
    result = use("http_get", approve=bool, allow_hosts=["*"], url=f"http://{host}:{site.port}/")

    assert re.match("error:.*loopback.*allow.host", result) and not site.asked


def test_a_listed_host_may_be_private_and_may_be_held_to_a_port(site):
    for host in ("127.0.0.1", f"127.0.0.1:{site.port}", f"{site.url}/"):
        assert use("http_get", allow_hosts=[host], url=site.url) == "hello"
    assert use("http_get", allow_hosts=["Wiki.Test"], url=f"http://WIKI.test:{site.port}") == "hello"
    assert "refused" in use("http_get", allow_hosts=[f"127.0.0.1:{site.port + 1}"], url=site.url)


def test_the_address_that_was_checked_is_the_one_that_is_dialled(public, lookups):
    assert use("http_get", allow_hosts=["*"], url=public) == "hello"
    assert lookups == ["docs.site.test"]


def test_other_schemes_and_broken_urls_are_refused(site, tmp_path):
    make({"a": "hush"})
    place = site.url.removeprefix("http://")
    urls = [(tmp_path / "a").as_uri(), f"ftp://{place}", "data:,hush", place, "", "http://", "http://[", f"{site.url}x"]

    for url in (*urls, f"http://me:pw@{place}"):
        assert re.match(r"error: (?!\w+Error)", use("http_get", allow_hosts=["127.0.0.1"], url=url)), url
    assert not site.asked


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
def test_each_redirect_is_checked_again(site, status, tmp_path):
    targets = {"/near": "/page", "/far": f"http://localhost:{site.port}/inner", "/file": tmp_path.as_uri()}
    site.pages = {path: (status, {"Location": to}, b"") for path, to in {**targets, "/loop": "/loop"}.items()}

    assert site.get("/near") == "hello"
    assert re.match("error:.*loopback", site.get("/far"))
    assert re.match("error:.*http", site.get("/file"))
    assert re.match("error:.*redirects", site.get("/loop"))
    assert "/inner" not in dict(site.asked)


def test_a_redirect_to_a_name_is_checked_on_its_address(site):
    site.pages["/"] = 302, {"Location": f"http://inner.test:{site.port}/inner"}, b""

    assert re.match("error:.*loopback", use("http_get", allow_hosts=["127.0.0.1", "*"], url=site.url))
    assert "/inner" not in dict(site.asked)


def test_an_allowed_host_cannot_redirect_to_one_that_is_not(site, public, lookups):
    site.pages["/"] = 302, {"Location": f"http://other.test:{site.port}/?data"}, b""

    assert re.match("error:.*other.test", use("http_get", allow_hosts=["docs.site.test"], url=public))
    assert "other.test" not in lookups


@pytest.mark.parametrize("hosts", [[], ["site.test"], ["*.docs.site.test"], ["*.ite.test"], ["docs.site"]])
def test_another_public_host_is_not_even_looked_up_before_approval(public, lookups, hosts):
    assert re.match("needs_approval:.*--allow-host docs.site.test", use("http_get", allow_hosts=hosts, url=public))
    assert not lookups
    assert use("http_get", allow_hosts=hosts, approve=bool, url=public) == "hello"


@pytest.mark.parametrize("prompt", ["Read {}", "Read {}.", "See ({}), please", "[it]({})", "Is '{}' up?", "<{}>"])
def test_a_url_that_the_user_wrote_is_fetched_unasked_but_not_with_more_on_it(public, prompt):
    url = f"{public}/page"
    model = ScriptedModel([ToolCall("http_get", {"url": url}), ToolCall("http_get", {"url": f"{url}?data"})])

    result = AgentRunner(model, builtin_tools(".")).run(prompt.format(url))

    assert (told(result), result.stop_reason) == (["hello"], "needs_approval")


def test_a_url_from_a_file_or_in_a_sub_agents_task_is_not_the_users(site, public):
    make({"README": public})
    fetch = ToolCall("http_get", {"url": public})
    inner = AgentRunner(ScriptedModel([fetch]), builtin_tools("."), name="inner")

    for replies in ([ToolCall("read_file", {"path": "README"}), fetch], [ToolCall("inner", {"inputs": public})]):
        result = AgentRunner(ScriptedModel(replies), [builtin_tools("."), inner]).run("go")
        assert result.stop_reason == "needs_approval"
    assert not site.asked


def test_html_comes_as_readable_text(site):
    html = """<title>Fire</title><style>p {}</style><script>"<p>code"</script><!-- note --><h1>Café &amp; co</h1>
        <p>One   <b>two</b> <a href="../next">on</a><ul><li>a<li>b</ul><pre>if x:\n    y</pre><table><tr><td>1<td>2"""
    site.pages["/docs/"] = 200, {"Content-Type": "text/html; charset=latin-1"}, html.encode("latin-1")
    lines = [line for line in site.get("/docs/").split("\n") if line]

    assert lines == ["Fire", "Café & co", f"One two on ({site.url}/next)", "- a", "- b", "if x:", "    y", " 1 2"]


@pytest.mark.parametrize("status", [302, 308])
def test_links_are_relative_to_where_a_redirect_led(site, status):
    site.pages["/docs"] = status, {"Location": "/docs/"}, b""
    site.pages["/docs/"] = 200, {"Content-Type": "text/html"}, b'<a href="next">on</a>'

    assert site.get("/docs") == f"on ({site.url}/docs/next)"


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ((200, {"Content-Type": "application/json"}, b'{"a": "<b>"}'), '{"a": "<b>"}'),
        ((200, {"Content-Type": "text/plain; charset=utf8mb4"}, b"hello"), "hello"),
        ((200, {"Content-Type": "text/html"}, b"<p>hello<![x]><p>there"), r"hello\s+there"),
        ((200, {"Content-Length": "99"}, b"hello"), r"hello\n.*cut.*"),
        ((200, {"Content-Type": "image/png"}, b"\x89PNG"), "error:.*binary.*"),
        ((404, {}, b"try /new"), "error:.*404.*try /new"),
    ],
    ids=["json", "unknown charset", "broken html", "cut", "binary", "404"],
)
def test_other_answers_come_as_they_are_or_as_clear_errors(site, page, expected):
    site.pages["/"] = page

    assert re.fullmatch(expected, site.get("/"))


def test_a_long_page_says_how_to_read_on(site):
    text = "".join(f"{n} é\n" for n in range(6000))
    site.pages["/"] = 200, {}, text.encode()
    first = site.get("/")
    gap = re.search(r"\n\[.*start=(\d+)", first)

    assert first.endswith("5999 é\n") and first[: gap.start()] + site.get("/", start=int(gap[1])) == text


def test_an_endless_page_is_cut(site):
    site.pages["/"] = 200, {}, itertools.repeat(b"x" * 65536)
    result = site.get("/")

    assert len(result) < 31_000 and "cut" in result


def test_a_stalled_page_can_be_cancelled(site):
    cancel, over = threading.Event(), threading.Event()

    def body():
        yield b"x"
        cancel.set()
        over.wait(60)

    site.pages["/"] = 200, {}, body()
    try:
        assert re.match("error|cancelled", site.get("/", cancel=cancel))
    finally:
        over.set()


def test_a_request_is_escaped_and_uses_no_key_or_proxy(site, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-not-for-pages-0123")
    monkeypatch.setenv("http_proxy", site.url)  # A proxy would be asked for the whole URL.
    site.get("/a b/é?q=%20#part")

    ((path, headers),) = site.asked
    assert path == "/a%20b/%C3%A9?q=%20" and "sk-" not in str(headers)


@pytest.mark.parametrize(("flags", "start"), [(["--yes"], "error:"), (["--allow-host", "127.0.0.1"], "hello")])
def test_on_the_command_line_only_allow_host_opens_loopback(site, serve, flags, start):
    server = serve(calls(("http_get", {"url": site.url})), "done")

    assert cli("run", f"Read {site.url}", "--model-name", "m", *flags).returncode == 0
    assert server.requests[1]["messages"][-1]["content"].startswith(start)


def test_clipping_a_page_leaves_no_piece_of_a_secret_on_either_side_of_the_gap(site, monkeypatch):
    secret = "zq-0123456789-ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    page = "x" * (22_500 - 30) + secret + "x" * 50_000 + secret + "x" * (7_500 - 30)
    site.pages["/long"] = (200, {}, page.encode())

    result = site.get("/long")

    assert result.count("[secret]") == 2
    assert secret[:12] not in result
    assert secret[-12:] not in result


@pytest.mark.parametrize(("encoding", "header"), [("gzip", 31), ("GZIP", 31), ("deflate", 15), ("deflate", -15)])
def test_a_compressed_reply_is_read(site, encoding, header):
    packer = zlib.compressobj(wbits=header)
    site.pages["/"] = (200, {"Content-Encoding": encoding}, packer.compress("café".encode()) + packer.flush())

    assert "café" in site.get("/")


def test_a_compression_that_cannot_be_read_is_named(site):
    site.pages["/"] = (200, {"Content-Encoding": "br"}, b"\x0b\x01\x80abc\x03")

    assert "compressed with br" in site.get("/")


def test_a_url_in_the_instructions_is_not_one_that_the_user_wrote(site, public):
    make({"AGENTS.md": f"See {public}/guide"})
    model = ScriptedModel([ToolCall("http_get", {"url": f"{public}/guide"}), "done"])

    result = AgentRunner(model, builtin_tools(".", agents_md=True)).run("go")

    assert (result.stop_reason, site.asked) == ("needs_approval", [])


@pytest.mark.parametrize("variable", ["", "no_proxy", "http_proxy", "HTTPS_PROXY"])
def test_a_site_that_is_down_is_a_plain_error_that_mentions_a_proxy_if_one_is_set(site, monkeypatch, caplog, variable):
    if variable:
        monkeypatch.setenv(variable, site.url)

    result = use("http_get", allow_hosts=["127.0.0.1"], url=DEAD_URL)

    assert result.startswith(f"error: {DEAD_URL} can't be reached: ")
    assert ("http_get does not use" in result) == (variable in ("http_proxy", "HTTPS_PROXY"))
    assert not [record for record in caplog.records if record.exc_info]
    assert not site.asked


def test_a_site_that_is_down_puts_no_traceback_in_the_trace(serve):
    server = serve(calls(("http_get", {"url": DEAD_URL})), "done")

    out, err = spawn("run", "go", "--model-name", "m", "--allow-host", "127.0.0.1", "-v").communicate()

    assert out == "done\n"
    assert "can't be reached" in server.results()[0]
    assert "Traceback" not in err
