"""A scripted model server on the loopback interface, in a process of its own.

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

It speaks Chat Completions. It also speaks Responses and Messages, but always streams those.
"""

import asyncio
import contextlib
import functools
import json
import re
import subprocess
import sys

SCRIPT = re.compile(rb"script((?: \w+=[\w./-]+)+)")
ASSISTANT = re.compile(rb'"role": ?"assistant"|"type": ?"function_call"')
STREAM = re.compile(rb'"stream": ?true')
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
ENVELOPE = {"id": "chatcmpl-1", "created": 1700000000, "model": "m"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
TOKENS = {"input_tokens": 100, "output_tokens": 10}
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
STREAM_END = b"0\r\n\r\n"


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


def frame(data, head=""):
    event = f"{head}data: {data}\n\n".encode()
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
        STREAM_HEAD,
        delta_frame({"role": "assistant", "content": ""}),
        word_frames(words),
        *(delta_frame({"tool_calls": [{"index": n, **call}]}) for n, call in enumerate(calls)),
        delta_frame({}, "tool_calls" if calls else "stop"),
        chunk_frame(choices=[], usage=USAGE),
        frame("[DONE]"),
        STREAM_END,
    ]
    return b"".join(parts)


def named_stream(events):
    frames = (frame(json.dumps(event), f"event: {event['type']}\n") for event in events)
    return b"".join([STREAM_HEAD, *frames, STREAM_END])


def responses_stream(words, calls):
    if calls:
        (call,) = calls
        item = {"type": "function_call", "id": "fc_1", "call_id": call["id"], **call["function"]}
        early = {**item, "arguments": ""}
    else:
        content = [{"type": "output_text", "text": "".join(words), "annotations": []}]
        item = {"type": "message", "id": "msg_1", "role": "assistant", "content": content}
        early = {**item, "content": []}
    usage = {**TOKENS, "total_tokens": 110}
    whole = {"id": "resp_1", "model": "m", "status": "completed", "output": [item], "usage": usage}
    place = {"item_id": item["id"], "output_index": 0, "content_index": 0, "logprobs": []}
    events = [
        {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress"}},
        {"type": "response.output_item.added", "output_index": 0, "item": early},
        *({"type": "response.output_text.delta", "delta": word, **place} for word in words),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": whole},
    ]
    return named_stream({**event, "sequence_number": n} for n, event in enumerate(events))


def messages_stream(words, calls):
    if calls:
        (call,) = calls
        block = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": call["function"]["arguments"]}]
    else:
        block = {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": word} for word in words]
    message = {"id": "msg_1", "role": "assistant", "model": "m", "content": [], "usage": TOKENS}
    end = {"stop_reason": "tool_use" if calls else "end_turn"}
    events = [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": block},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": TOKENS},
        {"type": "message_stop"},
    ]
    return named_stream(events)


def responder(head, body):
    if head.startswith(b"POST /v1/responses"):
        return responses_stream
    if head.startswith(b"POST /v1/messages"):
        return messages_stream
    return streamed_response if STREAM.search(body) else whole_response


async def handle(reader, writer):
    """Answer the requests of one kept-alive connection, each with a single write."""
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError, asyncio.CancelledError):
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            length = LENGTH.search(head)
            body = await reader.readexactly(int(length[1]) if length else 0)
            delay, words, calls = follow_script(body)
            if delay:
                await asyncio.sleep(delay)
            writer.write(responder(head, body)(words, calls))
            await writer.drain()


async def main():
    # asyncio turns Nagle's algorithm off on every TCP connection.
    server = await asyncio.start_server(handle, "127.0.0.1", 0, backlog=4096, limit=2**22)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
