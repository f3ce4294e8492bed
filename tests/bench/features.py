"""Times each feature at a usual size and at ten times that: `python tests/bench/features.py [WORD ...]`.

A work is a generator: it sets things up for a size, yields what is to be timed, and cleans up.
"""

import contextlib
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parents[depth]) for depth in (1, 2)]

from prometheus import (
    AgentRunner,
    EchoModel,
    Journal,
    MCPServerStdio,
    OpenAIModel,
    ScriptedModel,
    ToolCall,
    builtin_tools,
    load_agents,
    tool,
)
from support import DEAD_URL, REPO, ModelServer, Raw, calls, chunk, spawn, stream, write_agent

WORKS = []
TOKEN = "a-token-for-the-benchmark"
STDLIB = sysconfig.get_path("stdlib")


def work(title, size):
    return lambda function: WORKS.append((title, size, contextlib.contextmanager(function)))


def done(result):
    assert result.stop_reason == "completed", result
    return result


def command(*args):
    process = spawn(*args)
    out, err = process.communicate()
    assert process.returncode == 0, err
    return out


@contextlib.contextmanager
def model_server(*replies):
    with contextlib.closing(ModelServer(replies)) as server:
        os.environ["OPENAI_BASE_URL"] = server.url
        yield server


@contextlib.contextmanager
def served(*flags):
    """Start `serve`, and give a function that asks it for a path."""
    with spawn("serve", "--port", 0, *flags) as process:
        url = re.search(r"http://\S+", process.stderr.readline())[0]

        def ask(path, body=None):
            headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
            request = urllib.request.Request(url + path, body and json.dumps(body).encode(), headers)
            with urllib.request.urlopen(request) as response:
                return response.read()

        ask.port = int(url.rpartition(":")[2])
        try:
            yield ask
        finally:
            process.terminate()


def rpc(method, **params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def lookup(query: str, limit: int = 10) -> str:
    """Look a subject up.

    Args:
        query: What to look for.
    """
    return query.ljust(2000, ".")


def use(name, tools, **arguments):
    result = done(AgentRunner(ScriptedModel([ToolCall(name, arguments), "done"]), tools).run("go"))
    assert not result.messages[-2].content.startswith("error:"), result.messages[-2].content


@work("tools: register, and run two turns (library)", 100)
def many_tools(size):
    functions = [tool(lookup, name=f"lookup_{number}") for number in range(size)]
    with model_server(lambda r: calls(("lookup_7", {"query": "x"})) if len(r["messages"]) == 1 else "done"):
        yield lambda: done(AgentRunner(OpenAIModel("m"), functions).run("go"))


@work("tools on an MCP server: start, list and call (library)", 100)
def many_served_tools(size):
    source = (REPO / "mcp_servers/words_mcp_server.py").read_text()
    many = f"[{{**COUNT_WORDS, 'name': f'count_{{n}}'}} for n in range({size})]"
    Path("server.py").write_text(source.replace("[COUNT_WORDS]", many))

    def go():
        with MCPServerStdio({"command": sys.executable, "args": ["server.py"]}) as server:
            use("count_7", [server], text="a b")

    yield go


@work("KB of streamed arguments, 20 bytes a chunk (library)", 400)
def streamed_arguments(size):
    text = json.dumps({"query": "{a}" * (size * 333)})
    parts = [{"index": 0, "function": {"arguments": text[at : at + 20]}} for at in range(0, len(text), 20)]
    first = {"index": 0, "id": "c1", "function": {"name": "lookup"}}
    events = [*(chunk(tool_calls=[each]) for each in (first, *parts)), chunk("tool_calls"), "[DONE]"]
    body, headers = b"".join(stream(events).body), {"Content-Type": "text/event-stream"}
    with model_server(lambda r: Raw(iter([body]), headers=headers) if len(r["messages"]) == 1 else "done"):
        yield lambda: done(AgentRunner(OpenAIModel("m"), [lookup]).run("go", on_event=len))


@dataclass
class Item:
    name: str
    price: float
    tags: list[str]
    note: str | None


@dataclass
class Stock:
    items: list[Item]


def stock(size):
    return json.dumps({"items": [{"name": f"n{n}", "price": n / 4, "tags": ["a"], "note": None} for n in range(size)]})


def stock_agent():
    classes = "class Item(BaseModel):\n name: str\n price: float\n tags: list[str]\n note: str | None\n"
    source = f"from pydantic import BaseModel\n{classes}class Stock(BaseModel):\n items: list[Item]\n"
    (write_agent("Stock", return_type="Stock") / "return_type.py").write_text(source)


@work("items in a typed answer (library)", 1000)
def typed_in_library(size):
    with model_server(stock(size)):
        yield lambda: done(AgentRunner(OpenAIModel("m"), output_type=Stock).run("go"))


@work("items in a typed answer (CLI)", 1000)
def typed_on_command_line(size):
    stock_agent()
    with model_server(stock(size)):
        yield lambda: command("run", "Stock", "go")


@work("items in a typed answer (HTTP)", 1000)
def typed_over_http(size):
    stock_agent()
    with model_server(stock(size)), served() as ask:
        yield lambda: ask("/v1/chat/completions", {"model": "Stock", "messages": [{"role": "user", "content": "go"}]})


@work("items in a typed answer (MCP)", 1000)
def typed_over_mcp(size):
    stock_agent()
    with model_server(stock(size)), served() as ask:
        yield lambda: ask("/mcp", rpc("tools/call", name="Stock", arguments={"inputs": "go"}))


def folders(size):
    for number in range(size):
        write_agent(f"Agent{number}", tools=["filesystem"])


@work("agent folders: load all (library)", 50)
def folders_in_library(size):
    folders(size)
    yield lambda: list(load_agents(model=EchoModel()).values())


@work("agent folders: run one (CLI)", 50)
def folders_on_command_line(size):
    folders(size)
    yield lambda: command("run", "Agent7", "go", "--model", "echo")


@work("agent folders: list (HTTP)", 50)
def folders_over_http(size):
    folders(size)
    with served() as ask:
        yield lambda: ask("/agents")


@work("agent folders: start and list (MCP)", 50)
def folders_over_mcp(size):
    folders(size)

    def go():
        with spawn("serve", "--stdio", stdin=subprocess.PIPE) as process:
            assert len(json.loads(process.communicate(json.dumps(rpc("tools/list")))[0])["result"]["tools"]) == size

    yield go


def library_copy(size):
    """`size` of CPython's own Python files, in their folders."""
    paths = sorted(path for path in Path(STDLIB).rglob("*.py") if "site-packages" not in path.parts)
    assert len(paths) >= size, "this Python's library is too small"
    for path in paths[:: len(paths) // size][:size]:
        (copy := path.relative_to(STDLIB)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(path.read_bytes())


@work("files of CPython's library: search_files", 150)
def search(size):
    library_copy(size)
    tools = builtin_tools(".")
    yield lambda: use("search_files", tools, pattern=r"def \w+_socket\(")


@work("files of CPython's library: grep -rnE", 150)
def grep(size):
    library_copy(size)
    yield lambda: subprocess.run(["grep", "-rnE", r"def \w+_socket\(", "."], capture_output=True)


@work("MB in a file: read_file at its end, then edit_file", 3)
def large_file(size):
    Path("big.txt").write_text("a line of twenty b.\n" * (size * 50_000) + "last\n")
    tools = builtin_tools(".")
    yield lambda: (
        use("read_file", tools, path="big.txt", start_line=size * 50_000),
        use("edit_file", tools, path="big.txt", old="last", new="last!"),
    )


@work("MB of a confined command's output", 50)
def loud_command(size):
    tools = builtin_tools(".")
    yield lambda: use("run_command", tools, command=f"yes | head -c {size}000000")


def journal_of(size):
    """A journal of `size` runs, made once: that takes a while."""
    os.environ["PROMETHEUS_STATE"] = state = f"{KEPT}/{size}"
    if not os.path.exists(state):
        with Journal(f"{state}/journal.db") as journal:
            runner = AgentRunner(EchoModel(), journal=journal)
            for number in range(size):
                runner.run(f"task {number}")


@work("runs in the journal: one more, then the table (CLI)", 10_000)
def journal_on_command_line(size):
    journal_of(size)
    yield lambda: (command("run", "go", "--model", "echo"), command("runs"))


@work("runs in the journal: runs --json, all of them (CLI)", 10_000)
def journal_export(size):
    journal_of(size)
    yield lambda: command("runs", "--json")


@work("runs in the journal: a job, then the list (HTTP)", 10_000)
def journal_over_http(size):
    journal_of(size)
    write_agent("A")
    with served("--model", "echo") as ask:
        yield lambda: (ask("/A/run", {"prompt": "go", "wait": True}), ask("/runs"))


@work("turns: run with a journal, stop, and resume (library)", 100)
def resume_in_library(size):
    def go():
        model = ScriptedModel([*(ToolCall("lookup", {"query": str(n)}) for n in range(size)), "done"])
        run_id = AgentRunner(model, [lookup], max_turns=size, journal=journal).run("go").run_id
        done(AgentRunner(model, [lookup], max_turns=size + 1, journal=journal).resume(run_id))

    with Journal("journal.db") as journal:
        yield go


@work("turns: resume, then show (CLI)", 100)
def resume_on_command_line(size):
    Path("a.txt").write_text("." * 2000)
    with model_server(lambda request: calls(("read_file", {"path": "a.txt"}))) as server:
        stopped = spawn("run", "go", "--max-turns", size).communicate()[1]
        server.replies, run_id = ["done"], re.search(r"resume (\w+)", stopped)[1]
        yield lambda: (command("resume", run_id, "--max-turns", size + 1), command("show", run_id))


@work("listeners to a run of 200 chunks (HTTP)", 20)
def listeners(size):
    write_agent("A")
    ready = []

    def reply(request):
        while not ready:
            time.sleep(0.001)
        return stream([*(chunk(content=f"word{n} ") for n in range(200)), chunk("stop"), "[DONE]"])

    def go():
        ready.clear()
        run_id = json.loads(ask("/A/run", {"prompt": "go"}))["run_id"]
        head = f"GET /runs/{run_id}/events HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        sockets = [socket.create_connection(("127.0.0.1", ask.port)) for _ in range(size)]
        for each in sockets:
            each.sendall(head.encode())
            each.recv(1)
        ready.append(True)
        for each in sockets:
            with each, each.makefile("rb") as events:
                assert b"run_finished" in events.read()

    with model_server(reply), served() as ask:
        yield go


@work("lines in a batch (CLI)", 1000)
def batch(size):
    Path("lines.txt").write_text("".join(f"task {number}\n" for number in range(size)))
    yield lambda: command("batch", "lines.txt", "--model", "echo")


def measure(prepare, size):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(OPENAI_BASE_URL=DEAD_URL, OPENAI_API_KEY="", PROMETHEUS_STATE="")
        with prepare(size) as timed:
            times = []
            for _ in range(3):
                started = time.perf_counter()
                timed()
                times.append(time.perf_counter() - started)
        os.chdir(REPO)
    return statistics.median(times) * 1000


if __name__ == "__main__":
    os.environ.update(PROMETHEUS_TOKEN=TOKEN, no_proxy="*")
    print("| Size | Of | ms | ms at ten times the size |\n|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as KEPT:
        for title, size, prepare in WORKS:
            if all(word in title for word in sys.argv[1:]):
                usual, large = (measure(prepare, each) for each in (size, size * 10))
                print(f"| {size:,} | {title} | {usual:,.0f} | {large:,.0f} |", flush=True)
