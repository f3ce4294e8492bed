"""Servers that have to be waited for, and then killed. These tests take seconds."""

import json
import os
import signal
import subprocess
import sys
import time

from support import REPO, until
from support.mcp_clients import call, connected, is_running, logged, stdio_params


def test_closing_kills_a_server_that_ignores_its_input_and_sigterm():
    with connected(stubborn=True) as server:
        child = int(call(server, "spawn"))
    assert logged("end") and not is_running(logged("start")[0]["pid"])
    until(lambda: not is_running(child))


def test_a_program_that_has_hung_is_killed_and_started_again():
    with connected(client={"client_session_timeout_seconds": 2}) as server:
        frozen = json.loads(call(server, "about"))["pid"]
        os.kill(frozen, signal.SIGSTOP)
        assert "timed out" in call(server, "echo")
        assert json.loads(call(server, "about"))["pid"] != frozen
        assert not is_running(frozen)


def test_progress_without_end_is_cut_off_at_thirty_times_the_timeout():
    def report_for_ever(handler):
        if handler.method == "tools/call":
            params = {"progressToken": handler.message["params"]["_meta"]["progressToken"], "progress": 1}
            handler.begin_stream()
            while True:  # until the client hangs up
                handler.event({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
                time.sleep(0.01)

    with connected("stream", {"client_session_timeout_seconds": 0.3}, intercept=report_for_ever) as server:
        said = call(server, "echo")
    assert "timed out" in said and "in 9 s" in said


def test_a_program_that_never_closes_its_server_ends_quietly_and_takes_it_along():
    code = f"import prometheus; prometheus.MCPServerStdio({stdio_params(stubborn=True)!r}).tools()"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], cwd=REPO, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert logged("end") and not is_running(logged("start")[0]["pid"])
