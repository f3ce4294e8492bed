"""Times whole tasks through the library, the command line and HTTP, at two sizes.

    python tests/bench/tasks.py [WORD ...]

The works are written, chosen and timed as in features.py.
"""

import asyncio
import contextlib
import functools
import json
import os
import sys
import tempfile
from pathlib import Path

import features
from features import command, done, lookup, model_server, served, stock

from prometheus import AgentRunner, EchoModel, Journal, OpenAIModel, load_agents
from support import Raw, calls, chunk, stream, write_agent

WORKS = []


def work(title, size):
    return lambda function: WORKS.append((title, size, contextlib.contextmanager(function)))


# -- Each of these runs the agent A


@contextlib.contextmanager
def in_library():
    with load_agents()["A"] as runner:
        yield lambda: done(runner.run("go"))


@contextlib.contextmanager
def on_command_line():
    yield lambda: command("run", "A", "go")


@contextlib.contextmanager
def over_http():
    def go():
        run = json.loads(ask("/A/run", {"prompt": "go", "wait": True}))
        assert run["status"] == "completed", run

    with served() as ask:
        yield go


DOORS = {"library": in_library, "CLI": on_command_line, "HTTP": over_http}


def task(title, size):
    """Make a work for each door, from a function that writes the agent A and gives its model."""

    def through(door, prepare, size):
        with model_server(prepare(size)), door() as timed:
            yield timed

    def register(prepare):
        for name, door in DOORS.items():
            work(f"{title} ({name})", size)(functools.partial(through, door, prepare))

    return register


def playing(steps, expected):
    """A model that makes these calls, one a turn. Each result must hold what is expected of it."""

    def reply(request):
        messages = request["messages"]
        turn = sum(message["role"] == "assistant" for message in messages)
        if turn and expected not in (result := messages[-1]["content"]):
            return Raw({"error": {"message": f"a wrong result: {result[:200]}"}}, 400)
        return calls(steps[turn]) if turn < len(steps) else "done"

    return reply


@task("sandboxed commands", 5)
def commands(size):
    write_agent("A", tools=["shell"], max_turns=size + 1)
    return playing([("run_command", {"command": f"true {n}"}) for n in range(size)], "exit code 0")


@task("lines in a file: a near edit", 5000)
def near_edit(size):
    """The old text lacks the file's indentation. The model's first turn restores the file."""
    write_agent("A", tools=["filesystem"])
    source = "".join(f"    def f{n}(self):\n        return {n}\n" for n in range(size // 2))
    old = f"def f{size // 2 - 1}(self):\n    return {size // 2 - 1}\n"
    edit = {"path": "big.py", "old": old, "new": "def changed(self):\n    return 0\n"}

    def reply(request):
        if request["messages"][-1]["role"] == "user":
            Path("big.py").write_text(f"class Big:\n{source}")
            return calls(("edit_file", edit))
        assert "    def changed" in Path("big.py").read_text(), request["messages"][-1]
        return "done"

    return reply


@task("KB printed by an until command that fails twice", 100)
def until(size):
    write_agent("A", until=f"yes | head -c {size}000; test -e fixed")

    def reply(request):
        Path("fixed").unlink(missing_ok=True)
        if sum(message["role"] == "assistant" for message in request["messages"]) == 2:
            Path("fixed").touch()
        return "done"

    return reply


@task("results of 8 KB: trim the context, then recall the first", 20)
def recall(size):
    write_agent("A", tools=["filesystem"], max_turns=size + 2, context_tokens=20_000)
    for number in range(size):
        Path(f"{number}.txt").write_text(f"the fire of page {number:05} is lit.\n" * 256)
    reading = playing([("read_file", {"path": f"{n}.txt"}) for n in range(size)], "is lit")

    def reply(request):
        results = [message for message in request["messages"] if message["role"] == "tool"]
        if len(results) < size:
            return reading(request)
        if len(results) == size:
            return calls(("recall", {"id": results[0]["tool_call_id"]}))
        assert results[-1]["content"].count("page 00000") == 256, results[-1]
        return "done"

    return reply


# -- Streams


def words(size):
    events = [*(chunk(content=f"word{n} ") for n in range(size)), chunk("stop"), "[DONE]"]
    body, headers = b"".join(stream(events).body), {"Content-Type": "text/event-stream"}
    return model_server(lambda request: Raw(iter([body]), headers=headers))


def chat(**fields):
    return {"model": "A", "messages": [{"role": "user", "content": "go"}], **fields}


@work("chunks: stream (library)", 2000)
def streamed(size):
    with words(size), AgentRunner(OpenAIModel("m"), [lookup]) as runner:
        yield lambda: done(list(runner.stream("go"))[-1].result)


@work("chunks: astream (library)", 2000)
def streamed_to_a_loop(size):
    async def go():
        done([event async for event in runner.astream("go")][-1].result)

    with words(size), AgentRunner(OpenAIModel("m"), [lookup]) as runner:
        yield lambda: asyncio.run(go())


@work("chunks: run --json (CLI)", 2000)
def streamed_on_command_line(size):
    with words(size):
        yield lambda: command("run", "go", "--json")


@work("chunks: a streamed chat (HTTP)", 2000)
def streamed_over_http(size):
    def go():
        assert f"word{size - 1}".encode() in ask("/v1/chat/completions", chat(stream=True))

    write_agent("A")
    with words(size), served() as ask:
        yield go


# -- Tables, formats and filters


@work("rows of a CSV file in a batch, with a template (CLI)", 200)
def table(size):
    rows = "".join(f'{n},Item {n},"Good, but ""small"""\n' for n in range(size))
    Path("rows.csv").write_text(f"id,name,review\n{rows}")
    yield lambda: command("batch", "rows.csv", "--template", "{name}: {review}", "--model", "echo")


@work("items in a chat with response_format (HTTP)", 1000)
def response_format(size):
    item = {"type": "object", "properties": {"name": {"type": "string"}, "price": {"type": "number"}}}
    schema = {"type": "object", "properties": {"items": {"type": "array", "items": item}}}
    form = {"type": "json_schema", "json_schema": {"name": "Stock", "schema": schema}}
    write_agent("A")
    with model_server(stock(size)), served() as ask:
        yield lambda: ask("/v1/chat/completions", chat(response_format=form))


@work("runs in the journal: GET /runs by agent, status, session and q (HTTP)", 1000)
def filters(size):
    """No run matches, so each filter has to rule out all of them."""
    write_agent("A")
    with Journal(".prometheus/journal.db") as journal:
        runner = AgentRunner(EchoModel(), journal=journal)
        for number in range(size):
            runner.run(f"task {number}")
    with served() as ask:
        assert f"task {size - 1}".encode() in ask("/runs?limit=1")
        queries = ("agent=A", "status=failed", "session=none", "q=fennel")
        yield lambda: [ask(f"/runs?{query}") for query in queries]


def main():
    print("| Size | Of | ms | ms at ten times the size |\n|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(HOME=home, PROMETHEUS_TOKEN=features.TOKEN, no_proxy="*")
        for title, size, prepare in WORKS:
            if all(word in title for word in sys.argv[1:]):
                usual, large = (features.measure(prepare, each) for each in (size, size * 10))
                print(f"| {size:,} | {title} | {usual:,.0f} | {large:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
