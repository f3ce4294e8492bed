"""A server made with the official SDK, 1.x or 2.x: `mcp_sdk_server.py stdio|sse|stream|json`, with PORT set."""

import asyncio
import os
import sys

import uvicorn
from mcp.types import ToolAnnotations
from pydantic import BaseModel

try:
    from mcp.server.mcpserver import Context, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
except ImportError:
    from mcp.server.fastmcp import Context, Image
    from mcp.server.fastmcp import FastMCP as MCPServer
    from mcp.server.fastmcp.exceptions import ToolError

server = MCPServer("sdk", log_level="ERROR")
arrived, everybody, facts = [], asyncio.Event(), []


class Point(BaseModel):
    x: int
    y: int


@server.tool()
def add(a: int, b: int = 1) -> int:
    return a + b


@server.tool()
def mirror(point: Point) -> Point:
    return Point(x=point.y, y=point.x)


@server.tool()
def words(text: str) -> list[str]:
    return text.split()


@server.tool()
def fail() -> str:
    raise ToolError("the forge is cold")


@server.tool()
def picture() -> Image:
    return Image(data=bytes(300), format="png")


@server.tool(annotations=ToolAnnotations.model_validate({"readOnlyHint": True}))
async def meet(tag: str, size: int, context: Context) -> str:
    """Answers only when `size` calls are under way."""
    await context.report_progress(0, 1)
    arrived.append(tag)
    if len(arrived) >= size:
        everybody.set()
    await everybody.wait()
    return tag


@server.tool()
async def remember(fact: str) -> str:
    """Reads, pauses and writes, so that calls that overlap lose facts."""
    known = list(facts)
    await asyncio.sleep(0.02)
    facts[:] = [*known, fact]
    return "".join(facts)


def application(transport):
    if transport == "sse":
        return server.sse_app()
    if hasattr(server.settings, "json_response"):
        server.settings.json_response = transport == "json"
        return server.streamable_http_app()
    return server.streamable_http_app(json_response=transport == "json")


if sys.argv[1] == "stdio":
    server.run()
else:
    uvicorn.run(application(sys.argv[1]), host="127.0.0.1", port=int(os.environ["PORT"]), log_level="error")
