"""A model server that plays scripted replies, and an address at which no server answers."""

import atexit
import json
import os
import socket
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

# A socket that is bound and never listens refuses connections, and keeps other programs off its port.
_UNHEARD = socket.socket()
_UNHEARD.bind(("127.0.0.1", 0))
atexit.register(_UNHEARD.close)
DEAD_URL = f"http://127.0.0.1:{_UNHEARD.getsockname()[1]}/v1"


@dataclass
class Raw:
    """An HTTP answer as it stands. A `body` that is an iterator of bytes is sent in chunks."""

    body: object
    status: int = 200
    headers: dict = field(default_factory=dict)
    cut: bool = False  # close the socket without ending the chunks


def calls(*made):
    """A message that calls tools, each given as (name, arguments)."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in made]
    listed = [{"id": os.urandom(4).hex(), "type": "function", "function": each} for each in functions]
    return {"content": None, "tool_calls": listed}


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def stream(events, cut=False):
    """A stream of these events: JSON data, or text such as "[DONE]"."""
    lines = (f"data: {each if isinstance(each, str) else json.dumps(each)}\n\n".encode() for each in events)
    return Raw(lines, headers={"Content-Type": "text/event-stream"}, cut=cut)


def _completion(message, request, size):
    message = {"content": message} if isinstance(message, str) else dict(message)
    finish = message.pop("finish", "tool_calls" if message.get("tool_calls") else "stop")
    usage = message.pop("usage", {"prompt_tokens": size // 4, "completion_tokens": 5})
    if not request.get("stream"):
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}
        return Raw({"choices": [choice], "usage": usage})
    if message.get("tool_calls"):
        message["tool_calls"] = [{"index": index, **each} for index, each in enumerate(message["tool_calls"])]
    return stream([chunk(**message), chunk(finish), {"choices": [], "usage": usage}, "[DONE]"])


def _unpaired(messages):
    waiting = []
    for message in [*messages, {"role": "end"}]:
        if message["role"] == "tool":
            if not waiting or waiting.pop(0) != message["tool_call_id"]:
                return True
        elif waiting:
            return True
        else:
            waiting = [call["id"] for call in message.get("tool_calls", ())]
    return False


class ModelServer(ThreadingHTTPServer):
    """Plays replies in order, and repeats the last. It refuses a call without its result.

    A reply is text, a message (with `finish` and `usage` if wanted), a Raw, or a function from
    the request to one of those. Text and messages are streamed to a client that asks for it.
    """

    request_queue_size = 1024

    def __init__(self, replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.lock = list(replies), threading.Lock()
        self.requests, self.paths, self.headers, self.ports = [], [], [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def results(self):
        """The tools' results in the latest request."""
        return [message["content"] for message in self.requests[-1]["messages"] if message["role"] == "tool"]

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], OSError):  # Clients may hang up.
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        server, data = self.server, self.rfile.read(size := int(self.headers["Content-Length"]))
        if len(data) < size:
            raise ConnectionAbortedError
        request = json.loads(data)
        with server.lock:
            reply = server.replies[min(len(server.requests), len(server.replies) - 1)]
            server.requests.append(request)
            server.paths.append(self.path)
            server.headers.append(self.headers)
            server.ports.append(self.client_address[1])
        if _unpaired(request.get("messages", ())):
            reply = Raw({"error": {"message": "calls and results don't pair up"}}, 400)
        reply = reply(request) if callable(reply) else reply
        self.answer(reply if isinstance(reply, Raw) else _completion(reply, request, size))

    def answer(self, raw):
        self.send_response(raw.status)
        for header in {"Content-Type": "application/json", **raw.headers}.items():
            self.send_header(*header)
        if hasattr(raw.body, "__next__"):
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for piece in raw.body:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
            self.wfile.write(b"" if raw.cut else b"0\r\n\r\n")
        else:
            data = (raw.body if isinstance(raw.body, str) else json.dumps(raw.body)).encode()
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)
        self.close_connection = raw.cut

    def log_message(self, *args):
        """Quiet."""
