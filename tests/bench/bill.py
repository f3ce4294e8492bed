"""The input tokens billed for a run of 200 turns with 8 KB results, at default settings.

A token is four bytes of the request's tools and messages. The longest run of whole messages that an
earlier request began with, after the same tools, is cached and costs a tenth.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import model_server
import peers
import venvs

TURNS = 200
CLIENT = """
import sys, toolbox
toolbox.PAGE *= 4
toolbox.RESULT_SIZE = 8192
toolbox.MAX_TURNS += 10
assert str(__import__(sys.argv[1]).run("Read the archive.")) == "done"
print(len(toolbox.CALLS))
"""


class Meter(ThreadingHTTPServer):
    """A model that calls a tool in every turn but the last, and keeps the bill."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.prefixes = set()
        self.turns = self.sent = self.cached = self.largest = 0

    def count(self, request):
        """Give a request's tokens, and how many of them are cached."""
        prefix, size, cached = hashlib.sha256(), 0, 0
        for part in [request["tools"], *request["messages"]]:
            data = json.dumps(part, sort_keys=True).encode()
            prefix.update(data)
            size += len(data)
            if prefix.digest() in self.prefixes:
                cached = size
            self.prefixes.add(prefix.digest())
        return size // 4, cached // 4

    def reply(self, request):
        tokens, cached = self.count(request)
        self.turns += 1
        self.sent += tokens
        self.cached += cached
        self.largest = max(self.largest, tokens)
        call = model_server.tool_call(self.turns, f"lookup_{self.turns % 10}", {"query": f"topic {self.turns}"})
        if self.turns >= TURNS:  # smolagents ends a run only through a tool.
            final = model_server.tool_call(self.turns, "final_answer", {"answer": "done"})
            call = final if "final_answer" in str(request["tools"]) else None
        message = {"role": "assistant", "content": None, "tool_calls": [call]} if call else {"content": "done"}
        choice = {"index": 0, "message": {"role": "assistant", **message}}
        choice["finish_reason"] = "tool_calls" if call else "stop"
        usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
        usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return {**model_server.ENVELOPE, "object": "chat.completion", "choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(self.server.reply(request)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        """Quiet."""


def measure(name, folder):
    """Run one client against a meter of its own, and give that meter."""
    with Meter() as meter:
        threading.Thread(target=meter.serve_forever, daemon=True).start()
        env = peers.environment(f"http://127.0.0.1:{meter.server_port}/v1", folder)
        env["PYTHONPATH"] += f":{peers.MEASURE.parent}"
        command = [venvs.prepare(name), "-c", CLIENT, "with_" + name.replace("-", "_")]
        calls = int(subprocess.check_output(command, env=env, cwd=folder))
        meter.shutdown()
    if (meter.turns, calls) != (TURNS, TURNS - 1):
        sys.exit(f"{name} made {meter.turns} requests and {calls} calls")
    return meter


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", **peers.some_of(["prometheus", *venvs.PEERS]))
    names = parser.parse_args().only
    print("| Client | Tokens billed | Tokens sent | Cached | Largest prompt |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as temporary:
        venvs.copy_product(Path(temporary))
        for name in names:
            meter = measure(name, Path(temporary))
            billed = meter.sent - meter.cached + meter.cached // 10
            share = meter.cached / meter.sent
            print(f"| {name} | {billed:,} | {meter.sent:,} | {share:.0%} | {meter.largest:,} |", flush=True)


if __name__ == "__main__":
    main()
