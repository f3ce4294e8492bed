"""The mock MCP server on each transport, with a client of it."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from prometheus import (
    AgentRunner,
    MCPServerSse,
    MCPServerStdio,
    MCPServerStreamableHttp,
    ScriptedModel,
    ToolCall,
    ToolRegistry,
)
from support import mcp_mock
from support.mcp_mock import MODERN, PATIENCE, Mock, refusal

# "json" and "stream" are Streamable HTTP, by the kind of its replies; "sse" is the old transport.
KINDS = ["stdio", "stdio-modern", "json", "json-modern", "stream", "stream-modern", "sse"]


def results(tools, *calls, **options):
    """What the model is told when it makes these calls in one turn."""
    result = AgentRunner(ScriptedModel([list(calls), "done"]), tools=tools, **options).run("go")
    assert result.stop_reason == "completed", result.error
    return [message.content for message in result.messages if message.role == "tool"]


def call(tools, name, /, **arguments):
    return results(tools, ToolCall(name, arguments))[0]


def offered(*tools):
    """The tools as the model sees them, by name."""
    return {each["function"]["name"]: each["function"] for each in ToolRegistry(tools).schemas()}


def is_running(pid):
    """A process that has ended, and that nobody has waited for, is not."""
    if not Path("/proc/self/stat").exists():
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
        return state.strip()[:1] not in ("", "Z")
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    return False


def stdio_params(log="mock.log", **options):
    options["log"] = os.path.abspath(log)
    return {"command": sys.executable, "args": ["-I", "-S", mcp_mock.__file__, json.dumps(options)]}


def logged(method, log="mock.log"):
    """The messages of one method that the mocks have received. "start" and "end" count as such."""
    return [each for each in mcp_mock.read_log(log) if each.get("method") == method]


@contextlib.contextmanager
def connected(kind="stdio", client=None, **options):
    """A client of a new mock. `client` has its constructor's options; an HTTP mock is its `mock`."""
    transport, _, era = kind.partition("-")
    options, client = {"era": era or "legacy", **options}, {"name": "mock", **(client or {})}
    extra = client.pop("params", {})
    if transport == "stdio":
        with MCPServerStdio({**stdio_params(**options), **extra}, **client) as server:
            yield server
    else:
        made = MCPServerSse if transport == "sse" else MCPServerStreamableHttp
        with HttpMock(transport, **options) as mock, made({"url": mock.url, **extra}, **client) as server:
            server.mock = mock
            yield server


class HttpMock(ThreadingHTTPServer):
    """`intercept(handler)` sees each request first, and returns true if it has dealt with it."""

    request_queue_size = 256

    def __init__(self, transport, log="mock.log", intercept=None, endpoint="/post?session=1", **options):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.transport, self.intercept, self.endpoint = transport, intercept, endpoint
        self.protocol = Mock(os.path.abspath(log), **options)
        self.requests, self.sessions, self.outbox = [], set(), queue.SimpleQueue()
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        threading.Thread(target=self.serve_forever, args=(0.002,), daemon=True).start()

    def __exit__(self, *details):
        self.protocol.released.set()
        self.outbox.put(None)
        self.shutdown()
        self.server_close()

    def seen(self, method):
        """The requests of a JSON-RPC method; or else of an HTTP method."""
        return [each for each in self.requests if each.method == method]

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients may hang up.
            super().handle_error(request, client_address)


class _Seen:
    def __init__(self, handler):
        self.method, self.headers, self.message = handler.method, handler.headers, handler.message
        self.path, self.port = handler.path, handler.client_address[1]


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.message = json.loads(data or "{}")
        self.method = self.message.get("method", self.command)
        self.server.requests.append(_Seen(self))
        if not (self.server.intercept and self.server.intercept(self)):
            self.old_sse() if self.server.transport == "sse" else self.streamable()

    do_GET = do_DELETE = do_POST

    def streamable(self):
        server, session, headers = self.server, self.headers["Mcp-Session-Id"], {}
        if self.headers["MCP-Protocol-Version"] == MODERN:
            if server.protocol.era == "legacy":
                return self.whole(400, {"id": None, **refusal(-32600, "Missing session ID")}, {"Mcp-Session-Id": "x"})
            if self.headers["Mcp-Method"] != self.method:
                return self.whole(400, refusal(-32020, "Header mismatch"))
        elif self.method == "initialize" and not session:
            headers["Mcp-Session-Id"] = os.urandom(4).hex()
            server.sessions.add(headers["Mcp-Session-Id"])
        elif session not in server.sessions:
            return self.whole(404, refusal(-32600, "Not found"))
        if self.command != "POST":
            return self.whole(200 if self.command == "DELETE" else 405)
        if not server.protocol.take(self.message):
            return self.whole(202)
        if server.transport == "json":
            return self.whole(200, server.protocol.answer(self.message, lambda message: None), headers)
        self.begin_stream(headers)
        self.event(server.protocol.answer(self.message, self.event))
        self.piece("")

    def old_sse(self):
        server = self.server
        if self.command == "GET":
            outbox = server.outbox = queue.SimpleQueue()
            self.begin_stream()
            self.piece(f"event: endpoint\r\ndata: {server.endpoint}\r\n\r\n")
            with contextlib.suppress(queue.Empty):
                while (message := outbox.get(timeout=PATIENCE)) is not None:
                    self.event(message)
            return self.piece("")
        if not self.path.startswith("/post"):
            return self.whole(405, "Method Not Allowed")
        is_request, send = server.protocol.take(self.message), server.outbox.put
        self.whole(202, "Accepted")
        if is_request:
            message = self.message
            threading.Thread(target=lambda: send(server.protocol.answer(message, send)), daemon=True).start()

    def whole(self, status, body="", headers=None):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.begin(status, {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})})
        self.wfile.write(data)
        return True

    def begin(self, status, headers):
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()

    def begin_stream(self, headers=None):
        self.begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked", **(headers or {})})

    def event(self, message):
        self.piece(f": comment\r\ndata:\r\n\r\nevent: message\r\ndata: {json.dumps(message)}\r\n\r\n")

    def piece(self, data):
        """A chunk of the stream. An empty one ends it."""
        data = data.encode() if isinstance(data, str) else data
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        return True

    def cut(self):
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)
        return True

    def log_message(self, *args):
        """Quiet."""
