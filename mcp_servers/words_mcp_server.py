"""An MCP server object, which an agent lists as "words".

It starts this very file as a program, so that the example needs nothing installed.
"""

import json
import sys

COUNT_WORDS = {
    "name": "count_words",
    "description": "Count the words of a text.",
    "inputSchema": {
        "type": "object",
        "properties": {"text": {"type": "string"}},
        "required": ["text"],
    },
    "annotations": {"readOnlyHint": True},
}


def answer(method, params):
    if method == "initialize":
        identity = {"name": "words", "version": "1"}
        return {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": identity,
        }
    if method == "tools/list":
        return {"tools": [COUNT_WORDS]}
    if method == "tools/call":
        count = len(str(params["arguments"].get("text", "")).split())
        return {"content": [{"type": "text", "text": str(count)}]}
    return {}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin.buffer):
        if "id" in request:
            result = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
else:
    from agents.mcp import MCPServerStdio

    server = MCPServerStdio(params={"command": sys.executable, "args": [__file__]}, name="words")
