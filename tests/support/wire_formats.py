"""The words that the tests of the two model APIs are written in."""

import json
import random
from types import SimpleNamespace

from prometheus import AgentRunner, OpenAIModel
from support import Raw, chunk, stream

SSE = {"Content-Type": "text/event-stream"}
A, B = '{"key":"a"}', '{"key":"b"}'


def play(streamed=False, model=None, **settings):
    """Run a task on the default server. Gives the result, the tools that `ran`, and the text `shown`."""
    ran, events = [], []

    def lookup(key: str):
        ran.append(key)

    def ping(loud: bool = False):
        ran.append("PING" if loud else "ping")

    def add(a: int, b: int):
        ran.append(f"{a + b}")

    runner = AgentRunner(model or OpenAIModel("m"), [lookup, ping, add], **settings)
    result = runner.run("go", on_event=events.append if streamed else None)
    return SimpleNamespace(**vars(result), ran=sorted(ran), events=events, shown=shown(events))


def shown(events):
    """The text of the last reply, as a listener that obeys `retry` has it."""
    text = last = ""
    for event in events:
        if event.type == "text":
            text += event.text
        elif event.type in ("retry", "reply"):
            last, text = text, ""
    return last


def refusal(status, message="no", headers=None, **fields):
    """An error, which is soon asked for again if at all."""
    return Raw({"error": {"message": message, **fields}}, status, headers or {"retry-after-ms": "1"})


def shredded(text, seed=0):
    """A stream of this text, cut at random bytes."""
    data, rng = text.encode(), random.Random(seed)
    cuts = sorted(rng.sample(range(1, len(data)), min(len(data) // 4, 24)))
    return Raw((data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)), headers=SSE)


def framed(events):
    return "".join(f"data: {json.dumps(each, ensure_ascii=False)}\n\n" for each in events)


# -- Chat Completions


def call(name, arguments, id="c1", **more):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **more}


def calling(*made, **more):
    return {"content": None, "tool_calls": list(made), **more}


def piece(arguments=None, name=None, **fields):
    """A chunk with one fragment of a call."""
    function = {key: value for key, value in (("name", name), ("arguments", arguments)) if value is not None}
    return chunk(tool_calls=[{**fields, "function": function}])


def deltas(*chunks, finish="stop", seed=0):
    return shredded(framed([*chunks, chunk(finish)]) + "data: [DONE]\n\n", seed)


# -- Responses

USAGE = {
    "input_tokens": 30,
    "input_tokens_details": {"cached_tokens": 20, "cache_write_tokens": 0},
    "output_tokens": 7,
    "output_tokens_details": {"reasoning_tokens": 2},
    "total_tokens": 37,
}
REASONING = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
SEARCH = {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "q"}}


def said(text, **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content, **more}


def function_call(name, arguments, call_id="call_1", **more):
    return {"type": "function_call", "id": "fc_1", "call_id": call_id, "name": name, "arguments": arguments, **more}


def response(*items, **more):
    head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "status": "completed", "error": None}
    tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return {**head, **tools, "output": list(items), "usage": USAGE, **more}


def response_events(whole):
    """The stream that adds up to a response."""
    events = [{"type": "response.created", "response": response(status="in_progress", usage=None)}]
    for index, item in enumerate(whole["output"]):
        place = {"output_index": index, "item_id": item["id"]}
        blank = {"content": [], "arguments": "", "encrypted_content": None}
        early = {key: blank.get(key, value) for key, value in item.items()}
        events.append({"type": "response.output_item.added", "output_index": index, "item": early})
        for letter in item.get("arguments", ""):
            events.append({"type": "response.function_call_arguments.delta", "delta": letter, **place})
        for letter in item["content"][0].get("text", "") if item["type"] == "message" else "":
            where = {**place, "content_index": 0, "logprobs": []}
            events.append({"type": "response.output_text.delta", "delta": letter, **where})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    return [{**event, "sequence_number": number} for number, event in enumerate(events)]


def responds(*items, **more):
    """A reply of the Responses API, streamed to a client that asks for it."""
    whole = response(*items, **more)
    return lambda request: shredded(framed(response_events(whole))) if request.get("stream") else Raw(whole)


def stalls(release, *events):
    """A stream that sends these events, and then nothing until `release` is set."""

    def body():
        yield from stream(events).body
        release.wait(60)

    return Raw(body(), headers=SSE, cut=True)
