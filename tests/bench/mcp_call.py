"""Client CPU for one stdio MCP call: ours beside the official Python SDK's.

    tests/interop/install.sh venv && .cache/interop/venv/bin/python tests/bench/mcp_call.py

Each sample is a fresh process that makes its calls one after another, to the same server program.
The clients take turns, and the figures are medians of the CPU time on all threads; the server's
and the start's are left out. "run" is a whole turn of a runner with a scripted model, the call
included, so it has more to do than the SDK's `call_tool`. "tool" is the runner's tool alone.
Ratios are to the cheaper of the SDK's two protocol eras.
"""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[2]
ROUNDS, WARM_UP, CALLS = 7, 50, 500
ARGUMENTS = [{"text": f"steal fire {number}"} for number in range(CALLS)]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}


def server_params(log):
    options = {"log": log, "era": "both", "tools": [{"name": "echo", "inputSchema": SCHEMA}]}
    return {"command": sys.executable, "args": [str(ROOT / "tests" / "support" / "mcp_mock.py"), json.dumps(options)]}


def ours(params, whole_run):
    sys.path.insert(0, str(ROOT))
    from prometheus import AgentRunner, MCPServerStdio, ScriptedModel, ToolCall

    with MCPServerStdio(params) as server:
        for count in (WARM_UP, CALLS):
            model = ScriptedModel([*(ToolCall("echo", each) for each in ARGUMENTS[:count]), "done"])
            runner = AgentRunner(model, tools=[server], max_turns=count + 1)
            (echo,) = runner.tools
            started = time.process_time()
            if whole_run:
                texts = [each.content for each in runner.run("go").messages if each.role == "tool"]
            else:
                texts = [echo.function(**each) for each in ARGUMENTS[:count]]
            spent = time.process_time() - started
    return spent, texts


async def official(params, mode):
    from mcp import Client, StdioServerParameters

    async with Client(StdioServerParameters(**params), mode=mode) as client:
        await client.list_tools()
        for count in (WARM_UP, CALLS):
            started = time.process_time()
            texts = [(await client.call_tool("echo", each)).content[0].text for each in ARGUMENTS[:count]]
            spent = time.process_time() - started
    return spent, texts


CLIENTS = {
    "prometheus, run": lambda params: ours(params, whole_run=True),
    "prometheus, tool": lambda params: ours(params, whole_run=False),
    "SDK, legacy era": lambda params: asyncio.run(official(params, "legacy")),
    "SDK, modern era": lambda params: asyncio.run(official(params, "auto")),
}


def sample(name):
    """Microseconds a call."""
    with tempfile.TemporaryDirectory() as folder:
        spent, texts = CLIENTS[name](server_params(os.path.join(folder, "mock.log")))
    if texts != [json.dumps(each) for each in ARGUMENTS]:
        sys.exit(f"{name}: wrong results, ending in {texts[-1:]}")
    return spent / CALLS * 1e6


def compare():
    samples = {name: [] for name in CLIENTS}
    env = {**os.environ, "OTEL_SDK_DISABLED": "true"}
    for _ in range(ROUNDS):
        for name, found in samples.items():
            found.append(float(subprocess.check_output([sys.executable, __file__, name], env=env)))
    peer = min(median(found) for name, found in samples.items() if name.startswith("SDK"))
    for name, found in samples.items():
        spread = f"({min(found):.0f} to {max(found):.0f})"
        print(f"{name:18}{median(found):6.0f} µs a call {spread:16} ratio {median(found) / peer:.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(sample(sys.argv[1]))
    else:
        compare()
