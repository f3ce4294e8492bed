"""The client that the conformance tool starts, with a URL: a runner whose model makes the scenario's calls."""

import json
import os
import sys

from prometheus import AgentRunner, MCPServerStreamableHttp, ScriptedModel, ToolCall, ToolRegistry

SAMPLES = {"string": "ember", "number": 2, "integer": 2, "boolean": True}


def planned_calls(server):
    """The calls that the scenario dictates; or else one of each tool that a model is offered."""
    if dictated := json.loads(os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")).get("toolCalls"):
        return [ToolCall(each["name"], each["arguments"]) for each in dictated]
    if os.environ["MCP_CONFORMANCE_SCENARIO"] == "json-schema-2020-12-preservation":
        listed = {each["name"]: each["inputSchema"] for each in server.list_tools()}
        return [ToolCall("json_schema_echo", {"schema": listed["json_schema_2020_12_tool"]})]
    return [ToolCall(each.name, sample(each.parameters)) for each in ToolRegistry([server])]


def sample(schema):
    return {name: SAMPLES.get(each.get("type"), {}) for name, each in schema["properties"].items()}


with MCPServerStreamableHttp({"url": sys.argv[-1]}, client_session_timeout_seconds=20) as server:
    result = AgentRunner(ScriptedModel([*planned_calls(server), "done"]), tools=[server], max_turns=100).run("go")
print(*(each.content for each in result.messages if each.role == "tool"), sep="\n")
sys.exit(result.error)
