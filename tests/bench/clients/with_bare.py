"""The floor: `http.client` and `json`, encoding each message once, and checking nothing."""

import http.client
import json
import threading
from urllib.parse import urlsplit

from toolbox import API_KEY, BASE_URL, TOOLS

URL = urlsplit(BASE_URL)
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
FUNCTIONS = {function.__name__: function for function in TOOLS}
SCHEMA = {
    "description": "Look a subject up in the archive.",
    "parameters": {
        "type": "object",
        "properties": {
            "query": {"type": "string", "description": "What to look for."},
            "limit": {"type": "integer", "description": "The most entries to give."},
        },
        "required": ["query"],
    },
}
SCHEMAS = json.dumps([{"type": "function", "function": {"name": n, **SCHEMA}} for n in FUNCTIONS])
local = threading.local()


def post(messages, streamed):
    if not hasattr(local, "connection"):
        local.connection = http.client.HTTPConnection(URL.netloc)
    options = f'"model":"m","stream":{"true" if streamed else "false"},"tools":{SCHEMAS}'
    body = f'{{{options},"messages":[{",".join(messages)}]}}'.encode()
    local.connection.request("POST", f"{URL.path}/chat/completions", body, HEADERS)
    return local.connection.getresponse()


def whole_reply(messages):
    return json.load(post(messages, streamed=False))["choices"][0]["message"]


def streamed_reply(messages):
    words, calls = [], []
    for line in post(messages, streamed=True):
        if line.startswith(b"data: {"):
            for choice in json.loads(line[6:].decode())["choices"]:
                words.append(choice["delta"].get("content", ""))
                calls += choice["delta"].get("tool_calls", ())
    return {"role": "assistant", "content": "".join(words), "tool_calls": calls}


def run(prompt, ask=whole_reply):
    messages = [json.dumps({"role": "user", "content": prompt})]
    while (reply := ask(messages)).get("tool_calls"):
        messages.append(json.dumps(reply))
        for call in reply["tool_calls"]:
            function = call["function"]
            result = FUNCTIONS[function["name"]](**json.loads(function["arguments"]))
            message = {"role": "tool", "tool_call_id": call["id"], "content": result}
            messages.append(json.dumps(message))
    return reply["content"]


def stream(prompt):
    return run(prompt, streamed_reply)


def run_many(prompts):
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(run, prompts))
