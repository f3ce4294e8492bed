"""A project of agents on a mock model, and `serve` running on it as a process."""

import contextlib
import http.client
import json
import os
import re
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

from support import DEAD_URL, ModelServer, Raw, chunk, spawn, until, write_agent

PATIENCE = 30  # seconds; only a guard against hangs
TOOLS = '''
import itertools
import os
from pathlib import Path

from prometheus import tool

NUMBERS = itertools.count(1)


@tool
def note(text: str) -> str:
    """Write a line down."""
    with Path(__file__).with_name("notes.txt").open("a") as file:
        file.write(text + "\\n")
    return f"noted {text}"


@tool(needs_approval=True)
def launch(target: str) -> str:
    """Launch something."""
    return note(target)


@tool
def count() -> int:
    """The next number."""
    return next(NUMBERS)


@tool
def shout() -> str:
    """Write to standard output, in both ways."""
    print("printed")
    os.write(1, b"written\\n")
    return "shouted"
'''
REPORT = "from dataclasses import dataclass\n\n\n@dataclass\nclass Report:\n    embers: int\n"


def clean_environment(base_url=DEAD_URL, **more):
    """No key and no proxy. Fixtures that outlive a test are made before `isolated` has acted."""
    ours = re.compile(r"(?i)OPENAI_.*|PROMETHEUS_.*|.*_PROXY")
    return {**{k: v for k, v in os.environ.items() if not ours.fullmatch(k)}, "OPENAI_BASE_URL": base_url, **more}


class Gate:
    """A reply that the model holds back until `open()`; with `first`, after streaming that much."""

    def __init__(self, reply="released", first=None):
        self.reply, self.first = reply, first
        self.arrivals, self.opened = threading.Semaphore(0), threading.Event()

    def __call__(self, request):
        if self.first:
            return Raw(self.pieces(), headers={"Content-Type": "text/event-stream"})
        self.hold()
        return self.reply

    def hold(self):
        self.arrivals.release()
        self.opened.wait(2 * PATIENCE)

    def pieces(self):
        yield f"data: {json.dumps(chunk(content=self.first))}\n\n".encode()
        self.hold()
        yield f"data: {json.dumps(chunk('stop', content=self.reply))}\n\ndata: [DONE]\n\n".encode()

    def reached(self):
        assert self.arrivals.acquire(timeout=PATIENCE), "the model was never asked"

    def open(self):
        self.opened.set()


class Project:
    """The agents, and their model: it plays the script of a prompt, or says what it heard."""

    def __init__(self, path):
        self.path, self.scripts, self.processes = Path(path), {}, []
        self.model = ModelServer([self.reply])
        (self.path / "mcp_servers").mkdir(parents=True)
        (self.path / "mcp_servers/desk_tools.py").write_text(TOOLS)
        self.agent("Plain", inputs_description="Any question.")
        self.agent("Worker", inputs_description="A chore.", tools=["desk_tools", "Plain"], max_turns=4)
        self.agent("Planner", inputs_description="A job of several steps.", strategy_name="default")
        typed = self.agent("Typed", inputs_description="A fire to report on.", return_type="Report")
        (typed / "return_type.py").write_text(REPORT)

    def __enter__(self):
        return self

    def __exit__(self, *details):
        for process in self.processes:
            with process:
                process.kill()
        for replies in self.scripts.values():
            for reply in replies:
                if isinstance(reply, Gate):
                    reply.open()
        self.model.close()

    def agent(self, name, **config):
        return write_agent(name, project=self.path, **config)

    def script(self, *replies, prompt=None):
        """A new prompt, to which the model gives these replies, a turn each, repeating the last."""
        prompt = prompt or f"script {os.urandom(4).hex()}"
        self.scripts[prompt] = replies
        return prompt

    def reply(self, request):
        turn = 0
        for message in reversed(request["messages"]):
            turn += message["role"] == "assistant"
            if message["role"] == "user" and (replies := self.scripts.get(str(message["content"]))):
                reply = replies[min(turn, len(replies) - 1)]
                return reply(request) if callable(reply) else reply
            if message["role"] == "user" and not request.get("response_format"):
                break
        return f"heard: {request['messages'][-1]['content']}"

    def asked(self, prompt):
        """The messages of each request that held this prompt."""
        sent = [request["messages"] for request in self.model.requests]
        return [messages for messages in sent if any(each["content"] == prompt for each in messages)]

    def notes(self):
        path = self.path / "mcp_servers/notes.txt"
        return path.read_text().splitlines() if path.exists() else []

    def spawn(self, *args, env=(), **options):
        env = clean_environment(self.model.url, **dict(env))
        self.processes.append(spawn(*args, env=env, cwd=self.path, **options))
        return self.processes[-1]

    def serve(self, *flags, **env):
        log = self.path / f"serve-{len(self.processes)}.log"
        with log.open("w") as file:
            process = self.spawn("serve", "--port", 0, *flags, env=env, stderr=file)
        until(lambda: "curl" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        port = int(re.search(r"curl http://127\.0\.0\.1:(\d+)", log.read_text())[1])
        token = env.get("PROMETHEUS_TOKEN") or (self.path / ".prometheus/token").read_text()
        return Server(self, port, token, process, log)


@dataclass
class Answer:
    status: int
    headers: object
    body: bytes

    @property
    def json(self):
        assert self.headers["Content-Type"] == "application/json"
        return json.loads(self.body)

    @property
    def error(self):
        assert self.json["error"].keys() == {"message", "type", "param", "code"}
        return self.json["error"]["message"]


def events_in(lines):
    """The data of server-sent events: parsed, except for "[DONE]"."""
    for line in lines:
        if line.startswith(b"data: "):
            yield "[DONE]" if line.strip() == b"data: [DONE]" else json.loads(line[6:])


@dataclass
class Server:
    """A client that has the token. A header given as None is left out."""

    project: Project
    port: int
    token: str
    process: object = None
    log: Path = None

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @contextlib.contextmanager
    def send(self, method, path, body=None, **headers):
        """Send a request, and give the connection without waiting for the answer."""
        headers = {"Authorization": f"Bearer {self.token}", "Content_Type": "application/json", **headers}
        headers = {name.replace("_", "-"): value for name, value in headers.items() if value is not None}
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, data, headers)
            yield connection

    @contextlib.contextmanager
    def open(self, *request, **headers):
        with self.send(*request, **headers) as connection, connection.getresponse() as response:
            yield response

    def request(self, *request, **headers):
        with self.open(*request, **headers) as response:
            return Answer(response.status, response.headers, response.read())

    def get(self, path, **headers):
        return self.request("GET", path, **headers)

    def post(self, path, body=None, **headers):
        return self.request("POST", path, body, **headers)

    def raw(self, data):
        """All that the server says to these bytes."""
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE) as connection:
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            with connection.makefile("rb") as file:
                return file.read()

    def start(self, agent, prompt, **more):
        answer = self.post(f"/{agent}/run", {"prompt": prompt, **more})
        assert answer.status == 200, answer.body
        return answer.json["run_id"]

    def wait(self, agent, prompt, **more):
        return self.post(f"/{agent}/run", {"prompt": prompt, "wait": True, **more}).json

    def run(self, run_id):
        return self.get(f"/runs/{run_id}").json

    def run_of(self, prompt):
        return until(lambda: [run for run in self.get("/runs").json if run["prompt"] == prompt])[0]

    def events(self, run_id, **headers):
        return list(events_in(self.get(f"/runs/{run_id}/events", **headers).body.splitlines()))

    def ended(self, run_id):
        """The run, once it has stopped."""
        until(lambda: self.run(run_id)["status"] not in ("queued", "running"))
        return self.run(run_id)

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running(path, *flags, **env):
    """A server on a new project. Whatever is asked of it, it must log no traceback."""
    with Project(path) as project:
        server = project.serve(*flags, **env)
        yield server
        assert "Traceback" not in server.log.read_text()
