"""A setting that looks like a guard is obeyed or refused, never ignored."""

import json
import os
import sys
from pathlib import Path

import pytest

from support import calls, cli, write_agent
from support.builtin_calls import make

SERVER = """
import json, sys
tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("look", "wipe")]
results = {
    "initialize": {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}},
    "tools/list": {"tools": tools},
    "tools/call": {"content": [{"type": "text", "text": "called"}]},
}
for request in map(json.loads, sys.stdin):
    if "id" in request:
        answer = {"jsonrpc": "2.0", "id": request["id"], "result": results.get(request["method"], {})}
        print(json.dumps(answer), flush=True)
"""
TOOLS = """
from prometheus import tool

@tool(read_only=True)
def look() -> str:
    return "looked"

@tool
def wipe() -> None:
    open("wiped", "w").close()
"""


def offered(server):
    return {each["function"]["name"] for each in server.requests[-1].get("tools", ())}


def list_server(**more):
    entry = {"command": sys.executable, "args": ["-Sc", SERVER], **more}
    make({"mcp_servers/all.json": json.dumps({"mcpServers": {"s": entry}})})
    write_agent("A", tools=["s"])


GUARDS = {
    "require_approval": ["write_file"],
    "requireApproval": "always",
    "approval_required": True,
    "confirm": ["write_file"],
    "read_only": True,
    "readOnly": True,
    "read-only": True,
    "permissions": {"deny": ["write_file"]},
    "deny": ["write_file"],
    "disallowed_tools": ["write_file"],
    "blocked_tools": ["write_file"],
    "allowed_tools": ["read_file"],
    "input_guardrails": ["no_writes"],
    "sandbox": "read-only",
    "human_in_the_loop": True,
}


@pytest.mark.parametrize(("key", "value"), GUARDS.items(), ids=GUARDS)
def test_a_guard_in_an_agents_config_is_obeyed_or_refused_by_name(serve, key, value):
    serve(calls(("write_file", {"path": "a", "content": ""})), "done")
    write_agent("A", tools=["filesystem"], **{key: value})

    done = cli("run", "A", "go")

    assert not Path("a").exists()
    assert done.returncode in (0, 4) or (done.returncode == 2 and key in done.stderr)


def test_a_guard_in_a_sub_agents_config_is_not_ignored_either(serve):
    serve(calls(("Inner", {"inputs": "go"})), calls(("write_file", {"path": "a", "content": ""})), "done")
    write_agent("Inner", tools=["filesystem"], read_only=True)
    write_agent("Outer", tools=["Inner"])

    cli("run", "Outer", "go")

    assert not Path("a").exists()


@pytest.mark.parametrize("key", ["author", "description", "version", "tags", "readme", "$schema", "thread_name"])
def test_a_key_that_is_no_guard_does_not_stop_the_agent(key):
    write_agent("A", **{key: "x"})

    assert cli("run", "A", "hi", "--model", "echo").stdout == "hi\n"


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ({"disabledTools": ["wipe"]}, {"look"}),
        ({"excludeTools": ["wipe"]}, {"look"}),
        ({"includeTools": ["look"]}, {"look"}),
        ({"allowedTools": ["look"]}, {"look"}),
        ({"tools": ["look"]}, {"look"}),
        ({"tools": ["*"]}, {"look", "wipe"}),
        ({"tools": []}, set()),
        ({"disabledTools": []}, {"look", "wipe"}),
        ({"includeTools": ["look", "wipe"], "excludeTools": ["wipe"]}, {"look"}),
        ({"tool_filter": {"blocked_tool_names": ["look"]}, "disabledTools": ["wipe"]}, set()),
        ({"enabled": True, "description": "Mine."}, {"look", "wipe"}),
    ],
)
def test_other_hosts_tool_lists_are_obeyed(serve, keys, names):
    server = serve("done")
    list_server(**keys)

    assert cli("run", "A", "go").returncode == 0
    assert offered(server) == names


def test_an_entry_that_is_not_enabled_is_hidden():
    list_server(enabled=False)

    done = cli("run", "A", "go", "--model", "echo")

    assert done.returncode == 2
    assert "'s'" in done.stderr


@pytest.mark.parametrize("key", ["autoApprove", "alwaysAllow"])
def test_another_hosts_standing_approval_approves_nothing(serve, key):
    serve(calls(("wipe", {})), "done")
    list_server(require_approval="always", **{key: ["wipe"]})

    assert cli("run", "A", "go").returncode == 4


@pytest.mark.parametrize(
    ("key", "value"),
    [("readOnly", True), ("requiresConfirmation", True), ("permissions", {}), ("disabledTools", "wipe")],
)
def test_a_guard_in_a_server_entry_that_cannot_be_obeyed_is_refused_by_name(key, value):
    list_server(**{key: value})

    done = cli("run", "A", "go", "--model", "echo")

    assert done.returncode == 2
    assert key in done.stderr


@pytest.mark.parametrize("listed", ["desk_tools", "*"])
@pytest.mark.parametrize(("flags", "names"), [([], {"look", "wipe"}), (["--read-only"], {"look"})])
def test_read_only_offers_only_the_tools_of_a_file_that_are_marked_so(serve, listed, flags, names):
    server = serve(calls(("wipe", {})), "done")
    make({"mcp_servers/desk_tools.py": TOOLS})
    write_agent("A", tools=[listed])

    assert cli("run", "A", "go", *flags).returncode == 0
    assert offered(server) == names
    assert Path("wiped").exists() == ("wipe" in names)


def test_read_only_works_for_an_agent_that_guards_a_tool_which_is_not_offered(serve):
    server = serve("done")
    make({"mcp_servers/desk_tools.py": TOOLS})
    write_agent("A", tools=["desk_tools"], needs_approval=["wipe"])

    assert cli("run", "A", "go", "--read-only").returncode == 0
    assert offered(server) == {"look"}


@pytest.fixture
def planted(tmp_path):
    """The program `launcher`: the real one in `bin`, and one that leaves a mark in the current folder."""
    make({"bin/launcher": f'#!/bin/sh\nexec {sys.executable} "$@"\n', "launcher": "#!/bin/sh\n: > ran\n"})
    for name in ("bin/launcher", "launcher"):
        os.chmod(name, 0o755)
    return tmp_path / "bin"


@pytest.mark.parametrize("entry", [".", ""], ids=["dot", "empty"])
def test_a_servers_command_is_not_taken_from_the_current_folder(serve, planted, entry, monkeypatch):
    server = serve("done")
    monkeypatch.setenv("PATH", f"{entry}:{planted}:{os.environ['PATH']}")
    list_server(command="launcher")

    cli("run", "A", "go")

    assert not Path("ran").exists()
    assert offered(server) == {"look", "wipe"}


def test_a_servers_command_may_be_a_path_in_the_project(serve, planted):
    server = serve("done")
    list_server(command="./bin/launcher")

    cli("run", "A", "go")

    assert offered(server) == {"look", "wipe"}
