"""An MCP server that misbehaves on request. As a program, it speaks stdio: `mcp_mock.py OPTIONS`.

The options, a JSON object:

    log         the file that gets a line for each start, and for each message received
    era         "legacy" (the default), "modern", or "both"
    version     what `initialize` answers, in place of the version asked for
    tools       names or whole entries to list; any call of an unknown name gives that name
    pages       cursors, each of which leads to one more tool; or "endless", or "circle"
    replies     by method, the `result` or `error` to answer with
    company     answer `initialize` only when the log has this many starts
    stubborn    ignore SIGTERM and the end of the input
"""

import json
import os
import signal
import sys
import threading
import time

MODERN, META = "2026-07-28", "io.modelcontextprotocol/"
PATIENCE = 30  # seconds, after which a mock gives up whatever it waits for


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def refusal(code, message, **data):
    return {"error": {"code": code, "message": message, **({"data": data} if data else {})}}


def read_log(path):
    if not os.path.exists(path):
        return []
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.endswith("\n")]


class Mock:
    """The protocol, without a transport. Each `tool_` method gets the call's `send` and arguments."""

    def __init__(self, log, era="legacy", version=None, tools=None, pages=(), replies=None, company=0, stubborn=False):
        self.log, self.era, self.version, self.pages = log, era, version, pages
        self.replies, self.company, self.stubborn = replies or {}, company, stubborn
        self.tools = [name[5:] for name in dir(self) if name.startswith("tool_")] if tools is None else list(tools)
        self.changed, self.answers, self.present = threading.Condition(), {}, 0
        self.released, self.ready, self.coming = threading.Event(), False, []
        self.facts = []
        self.note({"method": "start", "pid": os.getpid()})

    def note(self, message):
        with open(self.log, "ab", buffering=0) as file:
            file.write(json.dumps(message).encode() + b"\n")

    def take(self, message):
        """Record a message. Whether it is a request, which `answer` must then get."""
        self.note(message)
        self.ready |= message.get("method") == "notifications/initialized"
        if "method" not in message:
            with self.changed:
                self.answers[message["id"]] = message
                self.changed.notify_all()
        return "method" in message and "id" in message

    def answer(self, request, send):
        """The reply, or None. `send` takes messages that go ahead of it."""
        method, params = request["method"], request.get("params", {})
        modern = params.get("_meta", {}).get(META + "protocolVersion") == MODERN
        if method in self.replies:
            reply = self.replies[method]
        elif self.era == "modern" and not (modern and META + "clientCapabilities" in params["_meta"]):
            reply = refusal(-32022, "Unsupported version", supported=[MODERN])
        elif self.era == "legacy" and (modern or not (self.ready or method == "initialize")):
            reply = refusal(-32600, "Not initialized")
        else:
            reply = getattr(self, "on_" + method.replace("/", "_"))(params, send)
            if modern and "result" in reply:
                caching = {} if method == "tools/call" else {"ttlMs": 60_000, "cacheScope": "private"}
                reply = {"result": {"resultType": "complete", **caching, **reply["result"]}}
        return reply and {"jsonrpc": "2.0", "id": request["id"], **reply}

    def on_initialize(self, params, send):
        deadline = time.monotonic() + PATIENCE
        while self.company > sum(each.get("method") == "start" for each in read_log(self.log)):
            if time.monotonic() > deadline:
                return refusal(-32603, "nobody else was started")
            time.sleep(0.005)
        version, about = self.version or params["protocolVersion"], {"name": "mock", "version": "1"}
        return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}}

    def on_server_discover(self, params, send):
        return {"result": {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}}

    def on_tools_list(self, params, send):
        cursor, names, following = params.get("cursor"), list(self.tools), None
        if self.pages == "endless":
            following = f"{cursor or ''}+"
        elif self.pages == "circle":
            following = "b" if cursor == "a" else "a"
        elif self.pages:
            page = [None, *self.pages].index(cursor)
            names, following = [f"page{page}"], [*self.pages, None][page]
        if self.coming:
            self.tool_grow(send, [self.coming.pop()])
        entries = [{"name": each, "inputSchema": {"type": "object"}} if type(each) is str else each for each in names]
        for entry in entries:
            if isinstance(entry, dict) and entry.get("name") in ("meet", "hang"):  # These are called in parallel.
                entry["annotations"] = {"readOnlyHint": True}
        return {"result": {"tools": entries, "nextCursor": following}}

    def on_tools_call(self, params, send):
        name, arguments = params["name"], params.get("arguments", {})
        if name == "reply":  # the arguments are the reply
            return arguments
        if name == "stateful":  # wants its state back, until that has grown long enough
            state = params.get("requestState", "")
            more = {"resultType": "input_required", "requestState": state + "é"}
            return {"result": more if len(state) < arguments["rounds"] else text(state)}
        work = getattr(self, f"tool_{name}", None)
        return {"result": text(work(send, **arguments) if work else name)}

    tool_reply = tool_stateful = None

    def tool_echo(self, send, /, **arguments):
        return arguments

    def tool_big(self, send, size):
        return "é" * size

    def tool_chatter(self, send, messages):
        """Send these first. Gives the client's answers to those that are requests."""
        for message in messages:
            send(message)
        asked = [each["id"] for each in messages if type(each) is dict and "id" in each and "method" in each]
        with self.changed:
            self.changed.wait_for(lambda: all(each in self.answers for each in asked), PATIENCE)
        return [self.answers.pop(each, None) for each in asked]

    def tool_meet(self, send, size, tag):
        """Answer only when `size` calls are under way."""
        with self.changed:
            self.present += 1
            self.changed.notify_all()
            return tag if self.changed.wait_for(lambda: self.present >= size, PATIENCE) else "alone"

    def tool_remember(self, send, fact):
        """Read, pause and write, as a server without a lock does. Calls that overlap lose facts."""
        facts = [*self.facts, fact]
        time.sleep(0.01)
        self.facts = facts
        return facts

    def tool_forget(self, send):
        self.facts = []
        return self.facts

    def tool_hang(self, send):
        self.released.wait(PATIENCE)
        return "late"

    def tool_release(self, send):
        self.released.set()
        return "released"

    def tool_grow(self, send, names):
        """Add the first tool now, and each other one while a list is on its way."""
        self.tools.append(names[0])
        self.coming += names[1:]
        send({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"})
        return "grown"


class StdioMock(Mock):
    writing = threading.Lock()

    def serve(self):
        if self.stubborn:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for line in sys.stdin.buffer:
            if self.take(message := json.loads(line)):
                threading.Thread(target=self.respond, args=(message,), daemon=True).start()
        self.note({"method": "end"})
        time.sleep(PATIENCE if self.stubborn else 0)
        os._exit(0)

    def respond(self, request):
        if reply := self.answer(request, self.send):
            self.send(reply)

    def send(self, message):
        self.write(json.dumps(message, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")

    def write(self, data):
        with self.writing:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()

    def tool_about(self, send):
        return {"pid": os.getpid(), "env": dict(os.environ), "cwd": os.getcwd(), "argv": sys.argv[2:]}

    def tool_noise(self, send, noise):
        self.write(noise.encode("latin-1"))
        return "heard"

    def tool_flood(self, send, lines):
        print("".join(f"log line {number}\n" for number in range(lines)), end="", file=sys.stderr, flush=True)
        return "flooded"

    def tool_die(self, send, words):
        print(words, file=sys.stderr, flush=True)
        os._exit(7)

    def tool_spawn(self, send):
        """Start a child that keeps our pipes open."""
        return os.posix_spawnp("sleep", ["sleep", str(PATIENCE)], os.environ)


if __name__ == "__main__":
    StdioMock(**json.loads(sys.argv[1])).serve()
