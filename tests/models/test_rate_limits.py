"""A rate limit is waited out; for all else, `max_retries` and `timeout` set a model's patience."""

import json
import os
import pickle
import threading
from contextlib import suppress

import pytest

from prometheus import AgentRunner, ConfigError, ModelError, OpenAIModel
from support import Raw, cli, stream
from support.served_project import Gate
from support.troubles import error, rows


def own_url(server):
    """A process remembers a server's pace, and a later test may get the same port."""
    return f"{server.url}/{os.urandom(4).hex()}"


def runner(server, **options):
    return AgentRunner(OpenAIModel("m", own_url(server), **options))


def first_wait(agent):
    """The first `waiting` event of a run, which is then cancelled."""
    cancel, heard = threading.Event(), []

    def listen(event):
        if event.type == "waiting":
            heard.append(event)
            cancel.set()

    assert agent.run("go", on_event=listen, cancel=cancel).stop_reason == "cancelled"
    return heard[0]


def test_waiting_for_a_rate_limit_uses_up_no_retry(serve):
    server = serve(error(429), error(500), error(429), "done")

    assert runner(server, max_retries=1).run("go").output == "done"


GEMINI = {"error": {"code": 429, "status": "RESOURCE_EXHAUSTED", "details": [{"retryDelay": "53s"}]}}
STATED = {
    "seconds in a header": (error(429, headers={"Retry-After": "300"}), 300),
    "milliseconds in a header": (error(429, headers={"Retry-After-Ms": "45000"}), 45),
    "a header before the body": (error(429, "Try again in 9m.", {"Retry-After": "30"}), 30),
    "minutes and seconds": (error(429, "Limit 30000. Please try again in 2m59.56s. Need more?", {}), 180),
    "milliseconds": (error(429, "Please try again in 40000ms.", {}), 40),
    "words": (error(429, "Please retry after 26 seconds. Go to the portal.", {}), 26),
    "minutes in words": (error(429, "Try again in 3 minutes.", {}), 180),
    "a field": (error(429, headers={}, retry_after=75), 75),
    "a detail in a list": (Raw([GEMINI], 429), 53),
    "an upstream error": (error(429, headers={}, metadata={"raw": json.dumps(GEMINI)}), 53),
    "an unreadable header": (error(429, "Try again in 20s.", {"Retry-After": "soon"}), 20),
    "in a stream": (stream([{"error": {"code": "rate_limit_exceeded", "message": "Try again in 31.5s."}}]), 31),
}


@pytest.mark.parametrize(("reply", "seconds"), STATED.values(), ids=STATED)
def test_a_stated_wait_is_obeyed_announced_and_can_be_cancelled(serve, reply, seconds):
    server = serve(reply)

    event = first_wait(runner(server))

    assert event.wait == pytest.approx(seconds, abs=5)
    assert "rate limit" in event.reason
    assert len(server.requests) == 1


def test_a_date_in_the_body_is_not_read_as_a_number_of_seconds(serve):
    server = serve(error(429, "Please retry after 2020-01-01T00:00:05Z.", {}), "done")

    assert runner(server).run("go").output == "done"


HOPELESS = {
    "an hour in a header": error(429, headers={"Retry-After": "3600"}),
    "hours in the body": error(429, "Please try again in 7h12m.", {}),
    "a day in the body": error(429, "Please try again in 1 day.", {}),
    "no credit": error(429, code="insufficient_quota"),
    "told not to": error(429, headers={"X-Should-Retry": "false"}),
}


@pytest.mark.parametrize("reply", HOPELESS.values(), ids=HOPELESS)
def test_a_refusal_that_is_not_worth_waiting_for_fails_at_once_and_delays_no_other_run(serve, reply):
    server = serve(reply, "done")
    agent = runner(server)

    with pytest.raises(ModelError, match="429"):
        agent.run("go")

    assert agent.run("go").output == "done"


def test_the_runs_timeout_ends_the_wait(serve):
    model = OpenAIModel("m", own_url(serve(error(429, headers={"Retry-After": "300"}))))

    assert AgentRunner(model, timeout=0.05).run("go").stop_reason == "timeout"


def test_other_models_on_the_same_server_wait_too_without_asking(serve):
    server = serve(error(429, headers={"Retry-After": "300"}))
    url = own_url(server)
    first_wait(AgentRunner(OpenAIModel("one", url)))

    first_wait(AgentRunner(OpenAIModel("another", url + "/")))

    assert len(server.requests) == 1


def test_another_server_is_not_kept_waiting(serve):
    first_wait(runner(serve(error(429, headers={"Retry-After": "300"}))))

    assert runner(serve("done")).run("go").output == "done"


def test_a_model_without_retries_waits_neither_for_its_own_refusal_nor_for_anothers(serve):
    server = serve(error(429, headers={"Retry-After": "300"}))
    url = own_url(server)
    first_wait(AgentRunner(OpenAIModel("patient", url)))

    with pytest.raises(ModelError) as raised:
        AgentRunner(OpenAIModel("hasty", url, max_retries=0)).run("go")

    assert raised.value.status == 429
    assert len(server.requests) == 2


def test_nobody_waits_where_there_is_no_limit(serve):
    heard = []

    runner(serve(error(503), "done")).run("go", on_event=heard.append)

    assert "waiting" not in [event.type for event in heard]


@pytest.mark.parametrize(("status", "retries"), [(500, 0), (502, 1), (503, 0), (504, 5), (529, 3)])
def test_an_outage_is_an_error_after_just_so_many_retries(serve, status, retries):
    server = serve(error(status))

    with pytest.raises(ModelError, match=str(status)):
        runner(server, max_retries=retries).run("go")

    assert len(server.requests) == 1 + retries


def test_kept_connections_give_a_request_no_more_tries(serve):
    together = threading.Barrier(8)

    def hang_up(request):
        raise ConnectionAbortedError

    server = serve(*[lambda request: str(together.wait(30))] * 8, hang_up)
    agent = runner(server, max_retries=0)
    list(agent.map(["fill the pool"] * 8, concurrency=8))

    with pytest.raises(ModelError):
        agent.run("go")

    assert len(server.requests) == 8 + 1


def test_timeout_ends_the_wait_for_a_silent_server(serve):
    server = serve(gate := Gate())

    with pytest.raises(ModelError, match="timed out"):
        runner(server, max_retries=0, timeout=0.05).run("go")

    gate.open()


def test_patience_survives_a_pickle_and_stays_out_of_the_request(serve):
    server = serve(error(500))
    agent = pickle.loads(pickle.dumps(runner(server, max_retries=4, timeout=30)))

    with suppress(ModelError):
        agent.run("go")

    assert [request.keys() for request in server.requests] == [{"model", "messages"}] * 5


@pytest.mark.parametrize(
    ("name", "value"),
    [("max_retries", -1), ("max_retries", 1.5), ("max_retries", "2"), ("timeout", 0), ("timeout", "9")],
)
def test_a_senseless_patience_is_refused_by_name(name, value):
    with pytest.raises(ConfigError, match=name):
        OpenAIModel("m", **{name: value})


def test_the_command_line_sets_the_patience_as_a_parameter(serve):
    server = serve(error(429))

    done = cli("run", "go", "--base-url", own_url(server), "--param", "max_retries=0")

    assert (done.returncode, len(server.requests)) == (1, 1)


def test_the_wait_is_among_the_events_that_are_printed_and_stored(serve):
    server = serve(error(429), "done")

    printed = rows(cli("run", "go", "--json", "--base-url", own_url(server)).stdout)
    stored = rows(cli("show", printed[0]["run_id"], "--json").stdout)

    assert "waiting" in [event["type"] for event in stored]
    assert stored == [event for event in printed if event["type"] != "text"]
