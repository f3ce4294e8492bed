"""Use the served agents with the `mcp` client that is installed, and print as JSON what it saw.

Arguments: the mode ("1.x", or a mode of the 2.x client), and the server's URL or "stdio".
"""

import asyncio
import contextlib
import json
import os
import sys

import mcp
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client


async def connect(stack, mode, where):
    if where == "stdio":
        arguments = ["-m", "prometheus", "serve", "--stdio"]
        transport = stdio_client(
            mcp.StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
        )
    else:
        client = create_mcp_http_client({"Authorization": f"Bearer {os.environ['PROMETHEUS_TOKEN']}"})
        transport = streamable_http_client(where, http_client=await stack.enter_async_context(client))
    if mode != "1.x":
        client = await stack.enter_async_context(mcp.Client(transport, mode=mode))
        return client, client.protocol_version
    reader, writer, *_ = await stack.enter_async_context(transport)
    session = await stack.enter_async_context(mcp.ClientSession(reader, writer))
    return session, (await session.initialize()).protocolVersion


async def main(mode, where):
    progress = []

    async def note(step, total, message):
        progress.append(step)

    async with contextlib.AsyncExitStack() as stack:
        client, version = await connect(stack, mode, where)
        results = {
            "listed": await client.list_tools(),
            "plain": await client.call_tool("Plain", {"inputs": "Héllo"}, progress_callback=note),
            "typed": await client.call_tool("Typed", {"inputs": "Report."}),
            "failed": await client.call_tool("Typed", {"inputs": "Fail."}),
        }
    seen = {name: result.model_dump(mode="json", by_alias=True) for name, result in results.items()}
    print(json.dumps({**seen, "version": version, "progress": progress}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
