"""MCP servers as programs: their start, their noise, their death and their end."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

from prometheus import AgentRunner, EchoModel, MCPServerStdio, ScriptedModel, ToolCall, ToolError, load_agents
from support import calls, cli, spawn, until, write_agent
from support.mcp_clients import call, connected, is_running, logged, offered, results, stdio_params


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    log = str(tmp_path_factory.mktemp("mcp") / "mock.log")
    with connected(client={"client_session_timeout_seconds": 10}, log=log) as server:
        yield server


def write_project(entry):
    write_agent("Worker", tools=["mock"])
    Path("mcp_servers").mkdir()
    Path("mcp_servers/servers.json").write_text(json.dumps({"mcpServers": {"mock": entry}}))


def pids():
    return [each["pid"] for each in logged("start")]


@pytest.mark.parametrize(
    "noise",
    [
        "Listening on stdio\n\n\r\n",
        "\xff\xfe\x00 not UTF-8\n",
        '42\nnull\n"text"\n[1, [2]]\n{}\n{"level": "info", "id": 3}\n{"id": [], "result": {}}\n{"broken\n',
        "[" * 100_000 + "\n",
        "Loading... ",
        "\xef\xbb\xbf",
        "[1/3] 50%\r",
    ],
    ids=lambda each: ascii(each[:20]),
)
def test_noise_on_stdout_is_passed_over(shared, noise):
    assert call(shared, "noise", noise=noise) == "heard"


def test_messages_may_come_in_a_batch(shared):
    batch = [{"method": "notifications/message"}, {"id": "batched", "method": "ping"}]
    assert call(shared, "chatter", messages=[batch]) == "[]"
    log = json.loads(shared.params["args"][-1])["log"]
    assert until(lambda: logged(None, log)) == [{"jsonrpc": "2.0", "id": "batched", "result": {}}]


def test_a_flood_on_stderr_blocks_nothing_and_is_not_shown(shared, capfd):
    assert call(shared, "flood", lines=100_000) == "flooded"
    assert capfd.readouterr().err == ""


def test_megabytes_can_go_both_ways_at_once(shared):
    cases = [{"text": letter * 1_000_000} for letter in "ab"]
    assert [json.loads(each) for each in results(shared, *(ToolCall("echo", each) for each in cases))] == cases


def test_a_server_starts_on_first_use_and_is_shared_among_runs():
    with connected() as server:
        runners = [AgentRunner(EchoModel(), tools=[server]) for _ in range(2)]
        assert pids() == []
        assert [each.output for runner in runners for each in runner.map("a b c d".split())] == list("abcdabcd")
    assert len(pids()) == len(logged("tools/list")) == 1


def test_servers_start_in_parallel():
    servers = [MCPServerStdio(stdio_params(company=3, tools=[name])) for name in "abc"]
    with AgentRunner(EchoModel(), tools=servers) as runner:
        assert list(offered(runner.tools)) == ["a", "b", "c"]


def test_cancelling_the_run_that_is_starting_a_server_spares_the_other_runs():
    cancel = threading.Event()
    with connected(company=2) as server, ThreadPoolExecutor() as pool:
        runner = AgentRunner(EchoModel(), tools=[server])
        first = pool.submit(runner.run, "first", cancel=cancel)
        until(lambda: logged("initialize"))
        second = pool.submit(runner.run, "second")
        cancel.set()
        assert first.result().stop_reason == "cancelled"
        with connected() as other:  # which lets any start finish
            offered(other)
        assert second.result().output == "second"


def test_runs_in_a_worker_process_do_not_each_leave_a_server_running():
    with connected() as server, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        done = AgentRunner(EchoModel(), tools=[server]).map("a b c d".split(), executor=pool)
        assert [each.output for each in done] == ["a", "b", "c", "d"]
        until(lambda: sum(map(is_running, pids())) <= 1, 5)


def test_a_server_gets_a_minimal_environment_and_its_own(monkeypatch, tmp_path):
    for name, value in {"OPENAI_API_KEY": "sk-not-for-servers", "OTHER": "1", "TERM": "() { :; }", "USER": "u"}.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "place").mkdir()
    with connected(client={"params": {"env": {"OWN": "${USER}", "HOME": "/h"}, "cwd": "place"}}) as server:
        about = json.loads(call(server, "about"))
    assert not {"OPENAI_API_KEY", "OPENAI_BASE_URL", "OTHER", "TERM"} & set(about["env"])
    assert {"OWN": "${USER}", "HOME": "/h", "USER": "u", "PATH": os.environ["PATH"]}.items() <= about["env"].items()
    assert Path(about["cwd"]) == tmp_path / "place"


def test_a_server_gets_the_proxy_and_certificate_variables(monkeypatch):
    proxies = dict.fromkeys(["HTTPS_PROXY", "http_proxy", "ALL_PROXY"], "http://proxy.invalid:3128")
    certificates = dict.fromkeys(["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"], "/company.pem")
    variables = {**proxies, **certificates, "no_proxy": "inside.invalid"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with connected() as server:
        assert variables.items() <= json.loads(call(server, "about"))["env"].items()


def test_a_tilde_is_the_home_folder_in_the_command_its_arguments_and_its_cwd(monkeypatch, tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "server").write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    (home / "server").chmod(0o755)
    monkeypatch.setenv("HOME", str(home))
    write_project({"command": "~/server", "args": [*stdio_params()["args"], "~/notes", "a~b"], "cwd": "~"})
    with load_agents(model=ScriptedModel([ToolCall("about", {}), "done"]))["Worker"] as runner:
        about = json.loads(runner.run("go").messages[-2].content)
    assert about["argv"] == [f"{home}/notes", "a~b"]
    assert Path(about["cwd"]) == home


def test_variables_are_expanded_in_json_files(monkeypatch, tmp_path):
    monkeypatch.setenv("PROGRAM", sys.executable)
    monkeypatch.setenv("COLOUR", "${red}")
    args = [*stdio_params()["args"], "${env:COLOUR}", "${NOT_SET:-a b}", "${workspaceFolder}/x", "$COLOUR"]
    write_project({"command": "${PROGRAM}", "args": args, "env": {"SHADE": "dark ${COLOUR}"}})
    with load_agents(model=ScriptedModel([ToolCall("about", {}), "done"]))["Worker"] as runner:
        about = json.loads(runner.run("go").messages[-2].content)
    assert about["argv"] == ["${red}", "a b", f"{tmp_path}/x", "$COLOUR"]
    assert about["env"]["SHADE"] == "dark ${red}" and "COLOUR" not in about["env"]


def test_read_only_offers_the_tools_that_are_marked_so(serve):
    tools = [{"name": name, "annotations": {"readOnlyHint": name == "look"}} for name in ("look", "change")]
    write_project(stdio_params(tools=[*tools, "unmarked"]))
    model = serve("done")
    assert cli("run", "Worker", "go", "--read-only").returncode == 0
    assert [each["function"]["name"] for each in model.requests[0]["tools"]] == ["look"]


def test_a_death_fails_the_call_with_the_last_of_stderr_and_the_next_call_restarts_it():
    model = ScriptedModel(
        [ToolCall("flood", {"lines": 5000}), ToolCall("die", {"words": "out of fuel"}), ToolCall("echo", {}), "done"]
    )
    with connected() as server:
        result = AgentRunner(model, tools=[server]).run("go")
    _, died, again = [each.content for each in result.messages if each.role == "tool"]
    assert died.startswith("error:") and "log line 4999\nout of fuel" in died and "code 7" in died and len(died) < 3000
    assert again == "{}" and len(pids()) == 2
    assert [each["params"]["name"] for each in logged("tools/call")] == ["flood", "die", "echo"]


def test_a_death_fails_every_call_under_way_and_ends_the_servers_children():
    with connected() as server, ThreadPoolExecutor() as pool:
        child = int(call(server, "spawn"))
        waiting = pool.submit(results, server, ToolCall("hang", {}), ToolCall("hang", {}))
        until(lambda: len(logged("tools/call")) == 3)
        os.kill(pids()[0], signal.SIGKILL)
        assert [each.startswith("error:") for each in waiting.result()] == [True, True]
        until(lambda: not is_running(child))
    assert len(logged("tools/call")) == 3


def test_a_secret_in_a_servers_last_words_is_masked():
    with connected(client={"params": {"env": {"SERVICE_TOKEN": "tok-9f8e7d6c5b"}}}) as server:
        said = call(server, "die", words="refused: tok-9f8e7d6c5b")
    assert "refused" in said and "9f8e7d6c5b" not in said


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"command": "no-such-program"}, ["no-such-program", "nstall"]),
        ({"command": "sh", "args": ["-c", "echo set DATABASE first >&2; exit 3"]}, ["set DATABASE first"]),
        ({"command": "sh", "cwd": "nowhere"}, ["nowhere", "cwd"]),
        ({"command": "sh", "env": {"A": "${NOT_SET}"}}, ["NOT_SET"]),
        ({"command": "sh", "env": {"A=1": ""}}, ["env"]),
    ],
    ids=["program", "crash", "cwd", "variable", "name"],
)
def test_a_server_that_cannot_start_is_one_clear_error(entry, words):
    write_project(entry)
    done = cli("run", "Worker", "go", "--model", "echo")
    assert done.returncode in (1, 2) and done.stdout == "" and "Traceback" not in done.stderr
    assert [word for word in ["mock", *words] if word not in done.stderr] == []


def test_a_server_that_never_answers_times_out_with_what_it_said():
    def complaint():
        with pytest.raises(ToolError, match="timed out") as caught:
            offered(server)
        return str(caught.value)

    params = {"command": "sh", "args": ["-c", "echo $$ > pid; echo Please log in >&2; cat >/dev/null; exit"]}
    with MCPServerStdio(params, client_session_timeout_seconds=0.15) as server:
        assert any("Please log in" in complaint() for _ in range(20))  # On a busy machine, it speaks too late.
        assert not is_running(int(Path("pid").read_text()))


def test_closing_lets_a_server_end_by_itself_and_ends_its_children():
    with connected() as server:
        with AgentRunner(EchoModel(), tools=[server]) as runner:
            child = int(call(server, "spawn"))
        assert len(logged("end")) == 1 and not is_running(pids()[0])
        until(lambda: not is_running(child))
        assert runner.run("again").output == "again" and len(pids()) == 2


def test_closing_also_stops_a_server_that_is_still_starting():
    with connected(company=2) as server, ThreadPoolExecutor() as pool:
        starting = pool.submit(offered, server)
        until(lambda: logged("initialize"))
        closing = pool.submit(server.close)
        with connected() as other:  # which lets the first one finish its start
            offered(other)
        closing.result(), starting.exception()
        until(lambda: not is_running(pids()[0]), 5)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM], ids=["kill", "term"])
def test_no_process_outlives_a_runner_that_is_killed(serve, number):
    write_project(stdio_params(stubborn=number == signal.SIGKILL))
    model = serve(calls(("spawn", {})), calls(("hang", {})))
    with spawn("run", "Worker", "go", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as runner:
        try:
            until(lambda: len(logged("tools/call")) == 2)
            family = [*pids(), int(model.requests[1]["messages"][-1]["content"])]
            assert all(map(is_running, family))
        finally:
            runner.send_signal(number)
    until(lambda: not any(map(is_running, family)))
