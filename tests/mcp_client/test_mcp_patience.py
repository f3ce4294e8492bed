"""MCP servers that are slow, that hang, or that fail to start while several runs wait."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from prometheus import AgentRunner, EchoModel, ToolError
from support import until
from support.mcp_clients import call, connected, logged, offered
from support.mcp_mock import PATIENCE, refusal, text

TIMEOUT = 0.25
HASTY = {"client_session_timeout_seconds": TIMEOUT}


def working(token=None):
    """An interceptor that takes longer than TIMEOUT over a call, and reports its progress meanwhile."""

    def intercept(handler):
        if handler.method == "tools/call":
            mine = handler.message["params"]["_meta"]["progressToken"]
            handler.begin_stream()
            for step in range(20):
                params = {"progressToken": token or mine, "progress": step}
                handler.event({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
                time.sleep(TIMEOUT / (4 if token else 15))
            handler.event({"jsonrpc": "2.0", "id": handler.message["id"], "result": text("finished")})
            return handler.piece("")

    return intercept


def ignore(handler):
    """Say nothing until the client hangs up."""
    return handler.rfile.read(1) or True


def test_progress_extends_a_calls_time():
    with connected("stream-modern", HASTY, intercept=working()) as server:
        assert call(server, "echo") == "finished"


def test_the_progress_of_another_call_does_not():
    with connected("stream", HASTY, intercept=working(token="another")) as server:
        assert "timed out" in call(server, "echo")


@pytest.mark.parametrize("params", [None, [], {}, {"progressToken": []}], ids=str)
def test_a_malformed_report_of_progress_is_passed_over(params):
    with connected("stream") as server:
        assert call(server, "chatter", messages=[{"method": "notifications/progress", "params": params}]) == "[]"


def test_a_server_that_ignores_a_call_and_then_a_ping_gets_a_new_session():
    def hang_in_the_first_session(handler):
        return len(logged("initialize")) == 1 and handler.method in ("tools/call", "ping") and ignore(handler)

    with connected("json", HASTY, intercept=hang_in_the_first_session) as server:
        assert "timed out" in call(server, "echo", first=True)
        assert call(server, "echo") == "{}"
    assert [each["params"]["arguments"] for each in logged("tools/call")] == [{}]


def test_a_server_that_still_answers_keeps_its_session_after_one_slow_call():
    with connected("json", HASTY, replies={"ping": refusal(-32601, "Method not found")}) as server:
        assert "timed out" in call(server, "hang")
        assert call(server, "echo") == "{}"
    assert len(logged("initialize")) == 1


def start_runs(pool, server, count):
    """Runs that each need the server. This returns once they have had time to ask for it."""
    started = threading.Semaphore(0)

    def note(event):
        if event.type == "run_started":
            started.release()

    runs = [pool.submit(AgentRunner(EchoModel(), tools=[server]).run, "go", on_event=note) for _ in range(count)]
    for _ in runs:
        assert started.acquire(timeout=PATIENCE)
    until(lambda: server.mock.seen("initialize"))
    time.sleep(0.15)  # No event says that a run has begun to wait.
    return runs


def test_runs_that_wait_for_one_start_share_its_failure_and_a_later_run_tries_again():
    release = threading.Event()

    def fail_once(handler):
        is_first = handler.method == "initialize" and not release.is_set()
        return is_first and release.wait(PATIENCE) and handler.whole(500, "no database")

    with connected("json", intercept=fail_once) as server, ThreadPoolExecutor(4) as pool:
        runs = start_runs(pool, server, 4)
        release.set()
        assert ["no database" in str(each.exception()) for each in runs] == [True] * 4
        assert len(server.mock.seen("initialize")) == 1
        assert call(server, "echo") == "{}"


def test_runs_that_wait_for_a_start_begin_no_other_after_close():
    release = threading.Event()

    def hold(handler):
        return handler.method == "initialize" and not release.wait(PATIENCE)

    with connected("json", intercept=hold) as server, ThreadPoolExecutor(4) as pool:
        runs = start_runs(pool, server, 4)
        server.close()
        release.set()
        assert ["was closed" in str(each.exception()) for each in runs] == [True] * 4
    assert len(server.mock.seen("initialize")) == 1


@pytest.mark.parametrize("method", ["server/discover", "notifications/initialized", "tools/list"])
def test_a_close_at_any_step_of_a_start_is_not_followed_by_another_start(method):
    closed = []

    def close_once(handler):
        if handler.method == method and not closed:
            closed.append(len(handler.server.seen("initialize")))
            server.close()

    with connected("json", intercept=close_once, pages=["next"]) as server, pytest.raises(ToolError, match="closed"):
        offered(server)
    assert [len(server.mock.seen("initialize"))] == closed
