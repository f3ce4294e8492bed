"""A stand-in for a model server, for trying the README's walkthroughs without a key.

    python docs/demo_model.py [PORT]

It plays fixed replies to the walkthroughs' prompts, and its token counts are made up.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def say(text):
    return {"content": text}


def call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"tool_calls": [{"id": name, "type": "function", "function": function}]}


# Words in the prompt, with the replies to it in order.
SCRIPTS = {
    "Fix median": [
        call("read_file", path="stats.py"),
        call("edit_file", path="stats.py", old="    mid =", new="    xs = sorted(xs)\n    mid ="),
        say("Fixed."),
        call("edit_file", path="stats.py", old="xs[mid]", new="(xs[mid] + xs[~mid]) / 2"),
        say("median() now sorts its input and averages the two middle values."),
    ],
    "app.log": [
        call("read_file", path="app.log"),
        call("final_answer", errors=2, worst="The disk is full on db1."),
    ],
    "get_secret_number": [call("get_secret_number"), say("42")],  # what `check` asks
    "Boils fast": [say("positive")],
    "Broke in a week": [say("negative")],
}
OTHERWISE = [say("This stand-in knows only the prompts of the README's walkthroughs.")]


class Handler(BaseHTTPRequestHandler):
    """Answers every POST as a Chat Completions server would."""

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        prompt = next(message["content"] for message in messages if message["role"] == "user")
        script = next((replies for words, replies in SCRIPTS.items() if words in prompt), OTHERWISE)
        turn = sum(message["role"] == "assistant" for message in messages)
        choice = {"message": script[min(turn, len(script) - 1)], "finish_reason": "stop"}
        prompt_tokens = 1000 + 200 * turn if len(script) > 1 else 40
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": 25}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())


if __name__ == "__main__":
    port = int(sys.argv[1]) if sys.argv[1:] else 8765
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"export OPENAI_BASE_URL=http://127.0.0.1:{server.server_port}/v1", flush=True)
        server.serve_forever()
