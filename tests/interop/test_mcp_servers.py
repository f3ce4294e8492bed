"""Real tool calls on the reference MCP servers, and on servers made with the official SDK."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

import pytest
from places import MCP1, NODE, NPM_BIN, VENV

from prometheus import AgentRunner, MCPServerSse, MCPServerStdio, MCPServerStreamableHttp, ScriptedModel, ToolCall
from support import until
from support.mcp_clients import call, offered, results

ENV = {"PATH": f"{NODE}{os.pathsep}{os.environ['PATH']}", "OTEL_SDK_DISABLED": "true"}
SDK_SERVER = Path(__file__).with_name("mcp_sdk_server.py")
# server-everything has no setting for its address, and would listen on all of them.
ON_LOOPBACK = (
    "data:text/javascript,import {Server} from 'node:net'; const listen = Server.prototype.listen;"
    "Server.prototype.listen = function (port, done) { return listen.call(this, port, '127.0.0.1', done) }"
)
EVERYTHING = [NODE / "node", "--import", ON_LOOPBACK, NPM_BIN / "mcp-server-everything"]


def program(command, *args, **options):
    return MCPServerStdio({"command": command, "args": args, "env": ENV}, **options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as ours:
        return ours.getsockname()[1]


@contextlib.contextmanager
def listening(argv, port):
    def is_up():
        assert process.poll() is None, "the server has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(argv, env={**ENV, "PORT": str(port)}, stdout=subprocess.DEVNULL) as process:
        try:
            until(is_up, 120)
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def started(argv, **options):
    """A client of the server whose last argument is its transport."""
    if argv[-1] == "stdio":
        with program(*argv, **options) as server:
            yield server
    else:
        kind, path = (MCPServerSse, "sse") if argv[-1] == "sse" else (MCPServerStreamableHttp, "mcp")
        with (
            listening(argv, port := free_port()),
            kind({"url": f"http://127.0.0.1:{port}/{path}"}, **options) as server,
        ):
            yield server


@pytest.fixture(scope="module", params=["stdio", "streamableHttp", "sse"])
def everything(request):
    with started([*EVERYTHING, request.param]) as server:
        yield server


@pytest.fixture(
    scope="module",
    params=[(venv, transport) for venv in (MCP1, VENV) for transport in ("stdio", "stream", "json", "sse")],
    ids=lambda each: f"{'1.x' if each[0] == MCP1 else '2.x'}-{each[1]}",
)
def sdk(request):
    venv, transport = request.param
    with started([venv / "bin" / "python", SDK_SERVER, transport]) as server:
        yield server


def test_the_time_server_converts_a_time_and_reports_a_wrong_zone():
    with program(MCP1 / "bin" / "mcp-server-time") as server:
        said = call(server, "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
        assert "T21:00:00+09:00" in json.loads(said)["target"]["datetime"]
        said = call(server, "get_current_time", timezone="Mount/Olympus")
        assert said.startswith("error:") and "Olympus" in said


def test_the_git_server_makes_a_commit(tmp_path):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("fire.txt").write_text("ember\n")
    with program(MCP1 / "bin" / "mcp-server-git", "--repository", tmp_path) as server:
        assert "fire.txt" in call(server, "git_status", repo_path=str(tmp_path))
        call(server, "git_add", repo_path=str(tmp_path), files=["fire.txt"])
        call(server, "git_commit", repo_path=str(tmp_path), message="Steal the fire")
    assert subprocess.check_output(["git", "log", "--format=%s"], text=True) == "Steal the fire\n"


def test_the_filesystem_server_writes_and_reads_megabytes_within_its_folder(tmp_path):
    (inside := tmp_path / "inside").mkdir()
    Path("outside.txt").write_text("hidden")
    path, content = inside / "big.txt", "é🔥 line\n" * 300_000
    with program(NPM_BIN / "mcp-server-filesystem", inside) as server:
        call(server, "write_file", path=str(path), content=content)
        assert path.read_text("utf-8") == content
        assert call(server, "read_text_file", path=str(path)) == content
        assert call(server, "read_text_file", path=str(tmp_path / "outside.txt")).startswith("error:")


def test_a_file_that_is_only_named_like_an_image_is_described_and_not_shown(tmp_path):
    Path("a.png").write_bytes(bytes(30_000))
    with program(NPM_BIN / "mcp-server-filesystem", tmp_path) as server:
        said = call(server, "read_media_file", path=str(tmp_path / "a.png"))
    assert "image/png" in said and len(said) < 1000


def test_everything_answers_parallel_calls(everything):
    slow = ToolCall("trigger-long-running-operation", {"duration": 0.2, "steps": 2})
    said = results(everything, slow, ToolCall("echo", {"message": "é🔥"}), ToolCall("get-sum", {"a": 2, "b": 40}))
    assert "completed" in said[0] and "é🔥" in said[1] and "42" in said[2]


def test_everything_gives_each_kind_of_content(everything):
    assert "temperature" in json.loads(call(everything, "get-structured-content", location="Chicago"))
    assert "image/png" in call(everything, "get-tiny-image")
    assert "demo://" in call(everything, "get-resource-links", count=2)
    assert "demo://" in call(everything, "get-resource-reference", resourceType="Blob", resourceId=1)


def test_everythings_instructions_and_picture_reach_the_model(everything):
    model = ScriptedModel([ToolCall("get-tiny-image", {}), "done"])
    AgentRunner(model, tools=[everything]).run("go")
    system, *_, pictures = model.requests[1].messages
    assert "Everything" in system.content
    assert pictures.images[0].startswith("data:image/png;base64,iVBOR")


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
def test_everythings_progress_keeps_a_call_alive_past_its_timeout(transport):
    with started([*EVERYTHING, transport], client_session_timeout_seconds=4) as server:
        assert "completed" in call(server, "trigger-long-running-operation", duration=5, steps=20)


def test_everything_reports_wrong_arguments(everything):
    assert call(everything, "get-sum", a="many").startswith("error:")


def test_everythings_task_only_tool_is_hidden(everything):
    assert {each["name"] for each in everything.list_tools()} - set(offered(everything)) == {"simulate-research-query"}


def test_everything_answers_while_it_logs(everything):
    assert not call(everything, "toggle-simulated-logging").startswith("error:")
    assert "still here" in call(everything, "echo", message="still here")


@pytest.mark.parametrize(
    "argv",
    [[*EVERYTHING, "streamableHttp"], *([venv / "bin" / "python", SDK_SERVER, "stream"] for venv in (MCP1, VENV))],
    ids=["everything", "1.x", "2.x"],
)
def test_a_restarted_http_server_is_used_again_without_an_error(argv):
    port = free_port()
    with MCPServerStreamableHttp({"url": f"http://127.0.0.1:{port}/mcp"}) as server:
        for _ in range(2):
            with listening(argv, port):
                assert "42" in call(server, "add" if SDK_SERVER in argv else "get-sum", a=2, b=40)


@pytest.mark.parametrize("argv", [EVERYTHING, [VENV / "bin" / "python", SDK_SERVER]], ids=["everything", "2.x"])
def test_the_old_transport_is_found_without_being_declared(argv):
    port = free_port()
    with listening([*argv, "sse"], port), MCPServerStreamableHttp({"url": f"http://127.0.0.1:{port}/sse"}) as server:
        assert "42" in call(server, "add" if SDK_SERVER in argv else "get-sum", a=2, b=40)


def test_an_sdk_servers_results_are_shown_once(sdk):
    assert call(sdk, "add", a=41) == "42"
    assert json.loads(call(sdk, "mirror", point={"x": 1, "y": 2})) == {"x": 2, "y": 1}
    assert call(sdk, "words", text="steal 1 fire") == "steal\n1\nfire"
    assert "image/png" in call(sdk, "picture")


def test_an_sdk_servers_failures_reach_the_model(sdk):
    failed, refused = results(sdk, ToolCall("fail", {}), ToolCall("add", {"a": "many"}))
    assert failed.startswith("error:") and "the forge is cold" in failed
    assert refused.startswith("error:") and "integer" in refused


def test_an_sdk_servers_other_calls_run_in_order(sdk):
    assert results(sdk, *(ToolCall("remember", {"fact": fact}) for fact in "abc")) == ["a", "ab", "abc"]


def test_an_sdk_server_takes_concurrent_calls_that_are_marked_read_only(sdk):
    assert results(sdk, *(ToolCall("meet", {"tag": tag, "size": 5}) for tag in "abcde")) == list("abcde")
