"""How an MCP server's tools and results look to the model, and the options that choose them."""

import json
import random
import re

import pytest

from prometheus import (
    AgentRunner,
    ConfigError,
    MCPServerSse,
    MCPServerStdio,
    MCPServerStreamableHttp,
    PrometheusError,
    ScriptedModel,
    ToolCall,
)
from support.mcp_clients import call, connected, logged, offered, results, stdio_params
from support.mcp_mock import text


@pytest.fixture(scope="module")
def told(tmp_path_factory):
    """What the model is told of a result."""
    with connected(log=str(tmp_path_factory.mktemp("mcp") / "mock.log")) as server:
        yield lambda result: call(server, "reply", result=result)


def entry(name, properties=None, **rest):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties or {}}, **rest}


def test_texts_are_joined_in_order(told):
    embedded = {"type": "resource", "resource": {"uri": "file:///a", "text": "two"}}
    assert told({"content": [*text("one")["content"], embedded]}) == "one\ntwo"


@pytest.mark.parametrize(
    ("result", "words"), [(text("disk full"), "disk full"), ({"structuredContent": {"code": 28}}, "28"), ({}, "fail")]
)
def test_a_failed_tool_is_an_error_in_its_own_words(told, result, words):
    said = told({"content": [], **result, "isError": True})
    assert said.startswith("error:") and words in said


@pytest.mark.parametrize("value", [{"a": 1, "b": [2]}, {"a": 1}, [1, 2], 0, False, {"hits": []}, {"result": []}, []])
def test_structured_content_alone_is_shown_as_json(told, value):
    said = told({"content": [], "structuredContent": value})
    assert said in [
        json.dumps(each, separators=(",", ":")) for each in (value, [] if value == {"result": []} else value)
    ]


@pytest.mark.parametrize(
    ("said", "value"),
    [('{\n "b": 2,\n "a": 1\n}', {"a": 1, "b": 2}), ("5", {"result": 5}), ("hi", {"content": "hi"}), ("[1]", [1])],
)
def test_structured_content_that_the_text_repeats_is_shown_once(told, said, value):
    assert told({**text(said), "structuredContent": value}) == said


def test_structured_content_that_adds_to_the_text_is_shown_too(told):
    said = told({**text("Found 2 rows."), "structuredContent": {"rows": ["ash", "ember"]}})
    assert "Found 2 rows." in said and "ember" in said


def test_an_empty_text_is_not_replaced_by_a_word_that_could_be_the_content(told):
    assert told(text("")) != told(text("ok"))  # an empty file, and a file that says "ok"


@pytest.mark.parametrize(
    ("item", "facts"),
    [
        ({"type": "image", "mimeType": "image/png", "data": "QUJD" * 1000}, ["image/png", "3,000"]),
        ({"type": "audio", "mimeType": "audio/wav", "data": "QUJD" * 1000}, ["audio/wav"]),
        ({"type": "resource", "resource": {"uri": "file:///a.bin", "blob": "QUJD" * 1000}}, ["file:///a.bin"]),
        ({"type": "resource_link", "uri": "file:///b.txt", "name": "notes"}, ["file:///b.txt", "notes"]),
        ({"type": "hologram"}, ["hologram"]),
    ],
)
def test_content_that_is_not_text_is_described(told, item, facts):
    said = told({"content": [item]})
    assert all(fact in said for fact in facts) and "QUJD" not in said


def test_an_image_that_structured_content_repeats_is_still_not_shown(told):
    content = [{"type": "image", "mimeType": "image/png", "data": "QUJD" * 1000}]
    assert "QUJD" * 100 not in told({"content": content, "structuredContent": {"content": content}})


@pytest.mark.parametrize("content", ["ember", ["ember"], {"type": "text", "text": "ember"}, [None, {"text": "ember"}]])
def test_content_of_the_wrong_shape_still_reaches_the_model(told, content):
    assert "ember" in told({"content": content})


def test_arguments_are_left_for_the_server_to_judge():
    properties = {
        "day": {"type": "string", "format": "date"},
        "size": {"type": "integer", "default": 3},
        "note": {"type": ["string", "null"]},
        "odd": {"if": {"type": "string"}, "then": {"pattern": r"\p{L}+"}},
        "far": {"$ref": "urn:example:elsewhere"},
    }
    cases = [{"day": "2020-01-02", "note": None, "more": 1}, {"size": "many"}, {"odd": "x", "far": {}}, {}]
    with connected("json", tools=[entry("echo", properties)]) as server:
        assert [json.loads(call(server, "echo", **each)) for each in cases] == cases


def test_schemas_are_offered_in_a_form_that_model_servers_take():
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "properties": {"at": {"$ref": "#/definitions/point"}, "tags": {"type": "array"}},
        "definitions": {"point": {"type": "integer", "minimum": 0}},
    }
    tools = [{"name": "a", "description": "Plots.", "inputSchema": schema}, {"name": "bare"}]
    with connected("json", tools=tools) as server:
        found = offered(server)
    assert found["a"]["description"] == "Plots."
    assert found["a"]["parameters"] == {
        "type": "object",
        "properties": {"at": {"type": "integer", "minimum": 0}, "tags": {"type": "array", "items": {}}},
    }
    assert found["bare"]["parameters"] == {"type": "object", "properties": {}}


@pytest.mark.parametrize(
    "odd",
    [
        None,
        {"name": 5},
        {"name": "odd", "inputSchema": "none", "description": 5},
        {"name": "odd", "execution": "sync"},
        {"name": "odd", "inputSchema": {"properties": ["a"]}},
        {"name": "odd", "inputSchema": {"properties": {"a": {"anyOf": 5, "$ref": "#/nowhere"}}}},
    ],
    ids=str,
)
def test_one_malformed_entry_spares_the_other_tools(odd):
    with connected("json-modern", tools=[odd, "echo"]) as server:
        assert call(server, "echo") == "{}"


def test_a_tool_that_runs_only_as_a_task_is_hidden():
    tools = [entry(each, execution={"taskSupport": each}) for each in ("required", "optional")]
    with connected("json", tools=tools) as server:
        assert list(offered(server)) == ["optional"]


def test_only_names_that_are_taken_get_their_servers_name():
    def mine():
        return "local"

    with (
        connected("json", {"name": "one"}, tools=["same", "mine", "only-1"]) as one,
        connected("json", {"name": "two.0"}, tools=["same"], log="two.log") as two,
    ):
        assert list(offered(mine, one, two)) == ["mine", "one_same", "one_mine", "only-1", "two_0_same"]
        assert [call([mine, one, two], name) for name in ("mine", "one_mine", "two_0_same")] == [
            "local",
            "mine",
            "same",
        ]
    assert len(logged("tools/call", "two.log")) == 1


def test_a_legal_name_is_kept_when_an_illegal_one_would_become_the_same():
    with connected("json", tools=["files.read", "files_read"]) as server:
        assert "files_read" in offered(server)
        assert call(server, "files_read") == "files_read"


@pytest.mark.parametrize("seed", range(3))
def test_any_names_become_legal_and_unique_and_lead_to_their_own_tool(seed):
    pick = random.Random(seed)
    parts = ["a", "_", ".", "/", "é", " ", "mock_", "_2", "x" * 63]
    names = sorted({"".join(pick.choices(parts, k=pick.randint(1, 3))) for _ in range(60)})
    with connected(tools=names) as server:
        shown = list(offered(server))
        assert all(re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name) for name in shown)
        assert results(server, *(ToolCall(name, {}) for name in shown)) == names


@pytest.mark.parametrize(
    ("tool_filter", "left"),
    [
        ({"allowed_tool_names": ["a.x", "b"], "blocked_tool_names": ["b"]}, ["a_x"]),
        ({"allowed_tool_names": None, "blocked_tool_names": ["a.x"]}, ["b", "c"]),
        ({"allowed_tool_names": []}, []),
    ],
)
def test_a_filter_chooses_tools_by_the_servers_own_names(tool_filter, left):
    with connected("json", {"tool_filter": tool_filter}, tools=["a.x", "b", "c"]) as server:
        assert list(offered(server)) == left


@pytest.mark.parametrize(
    ("policy", "asked"),
    [
        ("always", ["a", "b"]),
        ("never", []),
        ({"a": "always", "b": "never"}, ["a"]),
        ({"always": {"tool_names": ["b"]}, "never": {"tool_names": ["a"]}}, ["b"]),
    ],
)
def test_a_call_that_needs_approval_is_not_sent_without_it(policy, asked):
    with connected("json", {"require_approval": policy}, tools=["a", "b"]) as server:
        results(server, ToolCall("a", {}), ToolCall("b", {}), approve=lambda call: False)
    assert {each["params"]["name"] for each in logged("tools/call")} == {"a", "b"} - set(asked)


def test_options_that_only_tune_are_accepted_in_their_places():
    tuning = (False, 3, 1.0, None, "always")
    with MCPServerStdio(stdio_params(), True, "mock", 30, None, *tuning, retry_backoff_seconds_max=2) as server:
        result = AgentRunner(ScriptedModel([ToolCall("echo", {})]), tools=[server]).run("go")
    assert result.stop_reason == "needs_approval"


@pytest.mark.parametrize(
    ("params", "options", "culprit"),
    [
        ({"command": ""}, {}, "command"),
        ({"envFile": ".env"}, {}, "envFile"),
        ({"args": "server.py"}, {}, "args"),
        ({"env": ["A=1"]}, {}, "env"),
        ({"encoding": "utf-99"}, {}, "utf-99"),
        ({}, {"client_session_timeout_seconds": -1}, "timeout"),
        ({}, {"client_session_timeout_seconds": "soon"}, "timeout"),
        ({}, {"tool_input_guardrails": [print]}, "guardrails"),
        ({}, {"tool_filter": print}, "tool_filter"),
        ({}, {"tool_filter": ["echo"]}, "tool_filter"),
        ({}, {"tool_filter": {"blocked_tools": ["die"]}}, "blocked_tool"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_setting_that_cannot_be_obeyed_is_refused_by_name(params, options, culprit):
    with pytest.raises(ConfigError, match=culprit), connected("stdio", {"params": params, **options}) as server:
        offered(server)


@pytest.mark.parametrize("kind", [MCPServerSse, MCPServerStreamableHttp])
@pytest.mark.parametrize("params", [{}, {"url": "127.0.0.1/mcp"}, {"url": "file:///mcp"}, {"url": 8000}], ids=str)
def test_a_server_needs_a_web_address(kind, params):
    with pytest.raises(ConfigError, match=r"(?i)url"):
        kind(params)


@pytest.mark.parametrize("headers", [{"X-Key": "a\nb"}, {"X-Key:": "a"}], ids=str)
def test_a_header_that_cannot_be_sent_is_named(headers):
    with pytest.raises(PrometheusError, match="X-Key"), connected("json", {"params": {"headers": headers}}) as server:
        offered(server)
