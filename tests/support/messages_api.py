"""Replies of Anthropic's Messages API, whole and streamed."""

import json

from support import Raw
from support.wire_formats import shredded

THINKING = {"type": "thinking", "thinking": "Let me see…", "signature": "signed"}
REDACTED = {"type": "redacted_thinking", "data": "sealed"}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "fire"}}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []}
USAGE = {"input_tokens": 5, "cache_read_input_tokens": 60, "cache_creation_input_tokens": 35, "output_tokens": 7}


def text(words):
    return {"type": "text", "text": words}


def use(name, id="toolu_1", **arguments):
    return {"type": "tool_use", "id": id, "name": name, "input": arguments}


def message(*blocks, stop=None, usage=USAGE):
    stop = stop or ("tool_use" if blocks and blocks[-1]["type"] == "tool_use" else "end_turn")
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
    return {**head, "content": list(blocks), "stop_reason": stop, "stop_sequence": None, "usage": usage}


def _start_and_deltas(block):
    if block["type"] == "text":
        return text(""), [{"type": "text_delta", "text": letter} for letter in block["text"]]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": letter} for letter in block["thinking"]]
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {**block, "thinking": "", "signature": ""}, [*deltas, signature]
    if "input" in block:
        pieces = ["", *(json.dumps(block["input"]) if block["input"] else "")]
        return {**block, "input": {}}, [{"type": "input_json_delta", "partial_json": each} for each in pieces]
    return block, []


def message_events(whole):
    """The stream that adds up to a message."""
    early = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    events = [{"type": "message_start", "message": early}]
    for index, block in enumerate(whole["content"]):
        start, deltas = _start_and_deltas(block)
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    end = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    usage = {"input_tokens": None, "output_tokens": whole["usage"]["output_tokens"]}
    return [*events, {"type": "message_delta", "delta": end, "usage": usage}, {"type": "message_stop"}]


def named_events(events):
    """A stream of these events, each under its name, with a ping after the first."""
    first, *rest = events
    events = [first, {"type": "ping"}, *rest]
    return shredded("".join(f"event: {each['type']}\ndata: {json.dumps(each)}\n\n" for each in events))


def says(*blocks, **more):
    """A reply, streamed to a client that asks for it."""
    whole = message(*blocks, **more)
    return lambda request: named_events(message_events(whole)) if request.get("stream") else Raw(whole)


def error(status, kind, words):
    return Raw({"type": "error", "error": {"type": kind, "message": words}}, status, {"retry-after-ms": "1"})
