"""Agents as MCP tools: over HTTP and stdio, in both eras."""

import json
import random
import subprocess

import pytest

from support import Raw, calls, cli, until
from support.served_project import PATIENCE, Gate, events_in, running

MODERN, META = "2026-07-28", "io.modelcontextprotocol/"


def message(method, modern=False, id=1, **params):
    if modern:
        params["_meta"] = {f"{META}protocolVersion": MODERN, f"{META}clientCapabilities": {}, **params.get("_meta", {})}
    return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}


def call(agent, inputs, modern=False, **more):
    return message("tools/call", modern, name=agent, arguments={"inputs": inputs}, **more)


def cancellation(id):
    return {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": id}}


def post(server, sent, **headers):
    usual = {"Accept": "application/json, text/event-stream"}
    if version := sent["params"].get("_meta", {}).get(f"{META}protocolVersion"):
        usual.update(MCP_Protocol_Version=version, Mcp_Method=sent["method"], Mcp_Name=sent["params"].get("name"))
    return server.post("/mcp", sent, **{**usual, **headers})


class Stdio:
    def __init__(self, project):
        self.process = project.spawn("serve", "--stdio", stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def send(self, sent):
        print(sent if isinstance(sent, str) else json.dumps(sent), file=self.process.stdin, flush=True)

    def exchange(self, sent):
        """The notifications, and then the reply."""
        self.send(sent)
        heard = [json.loads(self.process.stdout.readline())]
        while "method" in heard[-1]:
            heard.append(json.loads(self.process.stdout.readline()))
        return heard


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("mcp")) as server:
        yield server


@pytest.fixture(scope="module")
def stdio(server):
    return Stdio(server.project)


@pytest.fixture
def script(server):
    return server.project.script


@pytest.fixture(params=["http", "stdio"])
def exchange(request, server, stdio):
    def over_http(sent):
        answer = post(server, sent)
        return list(events_in(answer.body.splitlines())) or [answer.json]

    return over_http if request.param == "http" else stdio.exchange


@pytest.fixture(params=[False, True], ids=["legacy", "modern"])
def modern(request):
    return request.param


@pytest.mark.parametrize(("asked", "given"), [("2024-11-05",) * 2, ("2025-06-18",) * 2, ("1999-01-01", "2025-11-25")])
def test_initialize_echoes_a_known_version_or_offers_the_newest(exchange, asked, given):
    result = exchange(message("initialize", protocolVersion=asked, capabilities={}))[0]["result"]

    assert (result["protocolVersion"], result["capabilities"]) == (given, {"tools": {}})


def test_discovery_names_the_modern_version(exchange):
    result = exchange(message("server/discover", True))[0]["result"]

    assert MODERN in result["supportedVersions"]
    assert result.keys() >= {"resultType", "capabilities", "ttlMs", "cacheScope"}


def test_each_agent_is_a_tool_that_takes_inputs(exchange, modern):
    result = exchange(message("tools/list", modern))[0]["result"]

    tools = {each["name"]: each for each in result["tools"]}
    assert list(tools) == ["Plain", "Planner", "Typed", "Worker"]
    assert tools["Plain"]["description"].endswith("It takes: Any question.")
    assert tools["Plain"]["inputSchema"]["required"] == ["inputs"]
    assert "outputSchema" not in tools["Plain"] and tools["Typed"]["outputSchema"]["required"] == ["embers"]
    assert ("resultType" in result) == modern


def test_a_call_gives_text_and_a_typed_agent_structure_too(exchange, modern, script):
    plain = exchange(call("Plain", "Hé\nllo", modern))[0]["result"]
    typed = exchange(call("Typed", script('{"embers": 2}'), modern))[0]["result"]

    assert (plain["content"], plain["isError"]) == ([{"type": "text", "text": "heard: Hé\nllo"}], False)
    assert typed["structuredContent"] == json.loads(typed["content"][0]["text"]) == {"embers": 2}


@pytest.mark.parametrize(
    ("reply", "word"),
    [
        (Raw({"error": {"message": "out of embers"}}, 400), "out of embers"),
        ({"content": "half", "finish": "length"}, "length"),
        (calls(("launch", {"target": "moon"})), "approv"),
    ],
)
def test_a_run_that_did_not_complete_is_an_error_result(exchange, script, reply, word):
    result = exchange(call("Worker", script(reply)))[0]["result"]

    assert result["isError"] and word in result["content"][0]["text"]


@pytest.mark.parametrize("arguments", [None, {"input": "Hello"}, ["Hello"], {"inputs": None}], ids=str)
def test_bad_arguments_are_an_error_result(exchange, arguments):
    assert exchange(message("tools/call", name="Plain", arguments=arguments))[0]["result"]["isError"]


def test_progress_is_reported_if_asked_for(exchange, modern):
    *notes, reply = exchange(call("Plain", "Hello", modern, _meta={"progressToken": 0}))

    steps = [each["params"]["progress"] for each in notes]
    assert {each["params"]["progressToken"] for each in notes} == {0}
    assert steps == sorted(set(steps)) and not reply["result"]["isError"]


def test_tools_keep_their_state_from_call_to_call(exchange, script):
    prompt = script(calls(("count", {})), lambda request: request["messages"][-1]["content"])

    first, second = (int(exchange(call("Worker", prompt))[0]["result"]["content"][0]["text"]) for _ in range(2))

    assert second == first + 1


@pytest.mark.parametrize(
    ("sent", "code", "status"),
    [
        (call("Nobody", "Hello"), -32602, 200),
        (message("tools/list", cursor="x"), -32602, 200),
        (message("prompts/list"), -32601, 200),
        (message("ping", True), -32601, 404),
        (message("server/discover"), -32602, 400),
        (message("tools/list", True, _meta={f"{META}clientCapabilities": None}), -32602, 400),
        (message("tools/list", True, _meta={f"{META}protocolVersion": "2099-01-01"}), -32022, 400),
        (message("ping", id=None), -32600, 400),
        ({**message("ping"), "jsonrpc": "1.0"}, -32600, 400),
    ],
)
def test_protocol_errors_have_their_codes(server, stdio, sent, code, status):
    answer = post(server, sent)

    assert (answer.status, answer.json["error"]["code"]) == (status, code)
    assert stdio.exchange(sent) == [answer.json]


def test_what_is_not_json_is_a_parse_error(server, stdio):
    assert server.post("/mcp", b"{").json["error"]["code"] == stdio.exchange("{")[0]["error"]["code"] == -32700


@pytest.mark.parametrize(
    "text", ["{", "5", "[]", '{"jsonrpc": "2.0", "id": null, "method": "ping"}', '{"id": {}, "method": "ping"}']
)
def test_an_error_about_a_message_without_a_usable_id_has_no_id(server, stdio, text):
    assert server.post("/mcp", text.encode()).json.keys() == {"jsonrpc", "error"}
    assert stdio.exchange(text)[0].keys() == {"jsonrpc", "error"}


@pytest.mark.parametrize("origin", [None, "http://localhost:6274", "https://127.0.0.1", "http://[::1]:9000"])
def test_no_origin_or_one_on_this_machine_is_taken(server, origin):
    assert post(server, message("ping"), Origin=origin).status == 200


@pytest.mark.parametrize("origin", ["http://foreign.test", "http://localhost.foreign.test", "null", ""])
def test_another_origin_is_refused_even_with_the_token(server, origin):
    answer = post(server, message("ping"), Origin=origin)

    assert (answer.status, answer.json.keys()) == (403, {"jsonrpc", "error"})
    assert "Origin" in answer.json["error"]["message"]


def test_odd_values_anywhere_get_an_answer_and_never_a_crash(server, stdio):
    rng, odd = random.Random(7), [None, True, 0, 1.5, "", "x", [], [{}], {}, {"a": []}]
    for _ in range(60):
        method = rng.choice(["initialize", "tools/list", "tools/call", "server/discover"])
        sent = message(method, rng.random() < 0.5, name="Plain", arguments={}, protocolVersion="2025-11-25", _meta={})
        part = rng.choice([sent, sent["params"], sent["params"]["_meta"] or sent])
        part[rng.choice(list(part))] = rng.choice(odd)

        assert server.post("/mcp", sent).status in (200, 400, 404), sent
        assert stdio.exchange(sent)[0].keys() & {"result", "error"}, sent


@pytest.mark.parametrize("header", ["MCP_Protocol_Version", "Mcp_Method", "Mcp_Name"])
@pytest.mark.parametrize("value", [None, "other"])
def test_modern_headers_must_match_the_body(server, header, value):
    answer = post(server, call("Plain", "Hello", True), **{header: value})

    assert (answer.status, answer.json["error"]["code"]) == (400, -32020)


def test_a_name_may_come_in_base64(server):
    assert not post(server, call("Plain", "Hello", True), Mcp_Name="=?base64?UGxhaW4=?=").json["result"]["isError"]


def test_a_notification_gets_no_reply_and_a_batch_gets_a_list(server, stdio):
    note = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [message("ping", id="a"), note, call("Plain", "Hello", id="b")]

    answer = server.post("/mcp", note)
    stdio.send(note)

    assert (answer.status, answer.body) == (202, b"")
    for replies in (server.post("/mcp", batch).json, stdio.exchange(batch)[0]):
        assert [each["id"] for each in replies] == ["a", "b"]


def test_a_legacy_client_cancels_over_http_with_a_notification(server, script):
    prompt = script(gate := Gate())
    with server.send("POST", "/mcp", call("Plain", prompt, id="unwanted")):
        gate.reached()

        server.post("/mcp", cancellation("unwanted"))

        until(lambda: server.run_of(prompt)["status"] == "cancelled", 5)


def test_stdio_answers_meanwhile_and_drops_a_cancelled_call(server, stdio, script):
    prompt = script(gate := Gate())
    stdio.send(call("Plain", prompt, id="slow"))
    gate.reached()
    assert stdio.exchange(call("Plain", "Hello", id="quick"))[0]["id"] == "quick"

    stdio.send(cancellation("slow"))

    assert server.ended(server.run_of(prompt)["run_id"])["status"] == "cancelled"
    assert stdio.exchange(message("ping", id="next"))[0]["id"] == "next"


def test_stdio_names_a_way_to_approve_that_works_without_http(server, stdio, script):
    prompt = script(calls(("launch", {"target": "by stdio"})), "done")

    text = stdio.exchange(call("Worker", prompt))[0]["result"]["content"][0]["text"]

    run_id = server.run_of(prompt)["run_id"]
    where = ["--project", server.project.path, "--base-url", server.project.model.url]
    assert cli("resume", run_id, "--yes", *where).stdout == "done\n"
    assert f"resume {run_id}" in text


def test_stdio_answers_all_before_it_ends_and_keeps_tools_off_its_output(server, script):
    process = Stdio(server.project).process

    out, _ = process.communicate(json.dumps(call("Worker", script(calls(("shout", {})), "done"))), PATIENCE)

    assert (process.returncode, json.loads(out)["result"]["content"][0]["text"]) == (0, "done")
