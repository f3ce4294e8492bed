"""MCP calls that may write run one after the other, in the model's order. Those that only read run together."""

import json

import pytest

from prometheus import ToolCall
from support.mcp_clients import connected, results


def entry(name, **annotations):
    return {"name": name, "inputSchema": {"type": "object"}, **({"annotations": annotations} if annotations else {})}


@pytest.mark.parametrize("kind", ["stdio", "stream"])
@pytest.mark.parametrize(
    "annotations",
    [{}, {"readOnlyHint": False}, {"readOnlyHint": "false"}, {"idempotentHint": True, "destructiveHint": False}],
    ids=["unmarked", "writes", "not a boolean", "other hints"],
)
def test_no_write_is_lost_and_the_order_is_the_models(kind, annotations):
    with connected(kind, tools=[entry("remember", **annotations)]) as server:
        said = results(server, *(ToolCall("remember", {"fact": fact}) for fact in "abcde"))

    assert [json.loads(each) for each in said] == [list("abcde"[:count]) for count in range(1, 6)]


def test_the_order_holds_among_a_servers_different_tools():
    with connected(tools=["remember", "forget"]) as server:
        made = [ToolCall("remember", {"fact": "a"}), ToolCall("forget", {}), ToolCall("remember", {"fact": "b"})]

        assert [json.loads(each) for each in results(server, *made)] == [["a"], [], ["b"]]


@pytest.mark.parametrize("kind", ["stdio", "stream"])
def test_calls_that_are_marked_read_only_are_under_way_together(kind):
    with connected(kind, tools=[entry("meet", readOnlyHint=True)]) as server:
        assert results(server, *(ToolCall("meet", {"size": 5, "tag": tag}) for tag in "abcde")) == list("abcde")
