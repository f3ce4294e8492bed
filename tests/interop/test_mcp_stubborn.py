"""Servers that have to be waited for, and then killed. These tests take seconds."""

import subprocess
import sys

from support import REPO, until
from support.mcp_clients import call, connected, is_running, logged, stdio_params


def test_closing_kills_a_server_that_ignores_its_input_and_sigterm():
    with connected(stubborn=True) as server:
        child = int(call(server, "spawn"))
    assert logged("end") and not is_running(logged("start")[0]["pid"])
    until(lambda: not is_running(child))


def test_a_program_that_never_closes_its_server_ends_quietly_and_takes_it_along():
    code = f"import prometheus; prometheus.MCPServerStdio({stdio_params(stubborn=True)!r}).tools()"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code], cwd=REPO, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert logged("end") and not is_running(logged("start")[0]["pid"])
