"""A scripted Chat Completions server on the loopback interface, in a process of its own.

    with model_server.serve() as base_url:
        ...

The prompt holds the script, such as "script calls=5 delay_ms=100":

    calls=0      turns of one tool call each, before the answer
    delay_ms=0   the wait before each reply
    chunks=1     words in the answer; a stream sends each as an event of its own
    tool=NAME    call this tool, with any other KEY=VALUE pairs as its arguments; without it, the
                 calls go round lookup_0 to lookup_9, with new arguments every turn

The answer is "w1 w2 ... saw-N". N counts "tool-result" in the request, so that a client can prove
that it sent every result back. The server keeps no state, and searches a request without parsing
it, which keeps long histories cheap.
"""

import asyncio
import contextlib
import functools
import json
import re
import subprocess
import sys

SCRIPT = re.compile(rb"script((?: \w+=[\w./-]+)+)")
ASSISTANT = re.compile(rb'"role": ?"assistant"')
STREAM = re.compile(rb'"stream": ?true')
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
ENVELOPE = {"id": "chatcmpl-1", "created": 1700000000, "model": "m"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}


@contextlib.contextmanager
def serve():
    """Start the server and give its base URL. It ends with the block, or with this process."""
    command = [sys.executable, __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield process.stdout.readline().decode().strip()


def tool_call(turn, name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": f"call_{turn}", "type": "function", "function": function}


def follow_script(body):
    """Give the delay in seconds, the words and the tool calls of the reply to a request."""
    found = SCRIPT.search(body)
    script = dict(pair.split("=") for pair in found[1].decode().split()) if found else {}
    calls, chunks = int(script.pop("calls", 0)), int(script.pop("chunks", 1))
    delay = int(script.pop("delay_ms", 0)) / 1000
    turn = len(ASSISTANT.findall(body))
    if turn < calls:
        if "tool" in script:
            return delay, (), [tool_call(turn, script.pop("tool"), script)]
        arguments = {"query": f"topic {turn}", "limit": turn + 1}
        return delay, (), [tool_call(turn, f"lookup_{turn % 10}", arguments)]
    words = (*(f"w{n} " for n in range(1, chunks)), f"saw-{body.count(b'tool-result')}")
    if b'"final_answer"' in body:  # smolagents ends a run only through this tool.
        return delay, words, [tool_call(turn, "final_answer", {"answer": "".join(words)})]
    return delay, words, []


def whole_response(words, calls):
    message = {"role": "assistant", "content": "".join(words) or None}
    if calls:
        message["tool_calls"] = calls
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if calls else "stop"}
    completion = {**ENVELOPE, "object": "chat.completion", "choices": [choice], "usage": USAGE}
    body = json.dumps(completion).encode()
    head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def frame(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def chunk_frame(**fields):
    return frame(json.dumps({**ENVELOPE, "object": "chat.completion.chunk", **fields}))


def delta_frame(delta, finish_reason=None):
    return chunk_frame(choices=[{"index": 0, "delta": delta, "finish_reason": finish_reason}])


@functools.lru_cache(maxsize=8)
def word_frames(words):
    return b"".join(delta_frame({"content": word}) for word in words)


def streamed_response(words, calls):
    parts = [
        b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n",
        delta_frame({"role": "assistant", "content": ""}),
        word_frames(words),
        *(delta_frame({"tool_calls": [{"index": n, **call}]}) for n, call in enumerate(calls)),
        delta_frame({}, "tool_calls" if calls else "stop"),
        chunk_frame(choices=[], usage=USAGE),
        frame("[DONE]"),
        b"0\r\n\r\n",
    ]
    return b"".join(parts)


async def handle(reader, writer):
    """Answer the requests of one kept-alive connection, each with a single write."""
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while True:
            length = LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
            body = await reader.readexactly(int(length[1]) if length else 0)
            delay, words, calls = follow_script(body)
            if delay:
                await asyncio.sleep(delay)
            respond = streamed_response if STREAM.search(body) else whole_response
            writer.write(respond(words, calls))
            await writer.drain()


async def main():
    # asyncio turns Nagle's algorithm off on every TCP connection.
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=4096, limit=2**22)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
