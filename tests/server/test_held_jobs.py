"""Jobs are held while their agent can't work, and go on when it can. Other callers get an error."""

import json
import re

import pytest

from support import DEAD_URL, calls, stream, until
from support.troubles import SECOND_OPINION, TroubledProject, error

KEY = "sk-made-up-0123456789abcdefghij"
TROUBLES = {
    "BadGateway": error(502, "<html><body>Bad gateway</body></html>"),
    "Loading": error(503, "Loading model"),
    "GatewayTimeout": error(504, "Upstream timed out"),
    "Overloaded": error(529, "Overloaded", type="overloaded_error"),
    "WrongKey": error(401, f"Incorrect API key provided: {KEY}"),
    "WrongKey403": error(403, "This key has been disabled"),
    "WrongKey400": error(400, "API key not valid. Please pass a valid API key."),
    "NoCredit": error(402, "Insufficient Balance"),
    "NoCredit429": error(429, "You exceeded your current quota", code="insufficient_quota"),
    "NoCredit400": error(400, "Your credit balance is too low to access the API.", type="invalid_request_error"),
    "DailyLimit": error(429, "Please try again in 7h12m.", {}),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with TroubledProject(tmp_path_factory.mktemp("held")) as project:
        project.troubled_agent("Down", error(503, "Back soon"))
        project.agent("Unreachable", base_url=DEAD_URL, params={"max_retries": 0})
        project.troubled_agent(
            "InStream",
            lambda request: stream([{"error": {"type": "overloaded_error", "message": "Overloaded"}}]),
            params={"max_retries": 0},
        )
        project.troubled_agent("Maintenance", error(503, "Maintenance", {"Retry-After": "100"}))
        project.troubled_agent("Revoked", None)
        project.agent("Asker", tools=["opinion_tools"])
        (project.path / "mcp_servers/opinion_tools.py").write_text(SECOND_OPINION)
        project.troubles["away"] = error(503)
        server = project.serve()
        yield server
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize(
    ("agent", "reason"),
    [("Down", "Back soon"), pytest.param("Unreachable", DEAD_URL, id="Unreachable"), ("InStream", "Overl")],
)
def test_a_caller_who_waits_gets_the_held_run_and_is_told_not_to_send_it_again(server, agent, reason):
    answer = server.post(f"/{agent}/run", {"prompt": "Hello", "wait": True})

    assert (answer.status, answer.headers["X-Should-Retry"]) == (503, "false")
    assert answer.json["status"] == "queued"
    assert reason in answer.json["error"]
    assert "Don't send it again" in answer.json["message"]


def test_a_job_is_held_rather_than_left_asleep_when_the_outage_states_a_long_wait(server):
    run_id = server.start("Maintenance", "Hello")

    assert held_or_ended(server, run_id)["status"] == "queued"


def test_a_job_behind_a_held_one_is_held_without_being_tried_and_shows_the_reason(server):
    server.wait("Down", "first")

    run = server.wait("Down", "behind", session="line")

    assert "Back soon" in run["error"]
    assert "Back soon" in server.run(run["run_id"])["error"]
    assert "Back soon" in server.run_of("behind")["error"]
    assert server.project.asked("behind") == []


def test_health_names_the_held_agent_and_stays_200(server):
    server.wait("Down", "Hello")

    health = server.get("/health")

    assert (health.status, health.json["status"]) == (200, "waiting")
    assert "Back soon" in health.json["held"]["Down"]
    assert "Plain" not in health.json["held"]


@pytest.mark.parametrize("header", [None, "Bearer made-up-and-wrong"], ids=["none", "a wrong one"])
def test_without_the_token_health_only_counts_the_held_agents(server, header):
    server.wait("Down", "Hello")

    health = server.get("/health", Authorization=header)

    assert (health.status, health.json) == (200, {"status": "waiting", "held": len(server.get("/health").json["held"])})


def test_without_the_token_health_does_not_say_why_the_journal_fails(tmp_path):
    with TroubledProject(tmp_path) as project:
        server = project.serve()
        (tmp_path / ".prometheus/journal.db").unlink()

        health = server.get("/health", Authorization=None)

        assert (health.status, health.json) == (503, {"status": "failing"})
        assert "journal.db" in server.get("/health").json["reason"]


def test_other_agents_on_the_same_server_go_on(server):
    server.wait("Down", "Hello")

    assert server.wait("Plain", "Hello")["status"] == "completed"


def test_a_chat_with_a_held_agent_gets_an_error_and_is_not_kept(server):
    server.wait("Down", "Hello")

    answer = server.post("/v1/chat/completions", {"model": "Down", "messages": [{"role": "user", "content": "chat"}]})

    assert answer.status == 502
    assert "Back soon" in answer.error
    assert server.run_of("chat")["status"] == "failed"


def test_an_mcp_call_of_a_held_agent_gets_an_error(server):
    server.wait("Down", "Hello")
    call = {"method": "tools/call", "params": {"name": "Down", "arguments": {"inputs": "mcp"}}}

    result = server.post("/mcp", {"jsonrpc": "2.0", "id": 1, **call}).json["result"]

    assert result["isError"]
    assert server.run_of("mcp")["status"] == "failed"


@pytest.mark.parametrize("status", [500, 503, 529, 401, 402, 400])
def test_a_job_that_fails_while_a_probe_passes_is_failed_and_holds_nobody_up(server, status):
    prompt = server.project.script(error(status))

    assert server.wait("Plain", prompt)["status"] == "failed"
    assert len(server.project.asked(prompt)) <= 3
    assert "Plain" not in server.get("/health").json.get("held", {})


def test_a_probe_that_passed_before_the_key_was_revoked_fails_no_job(server):
    server.wait("Revoked", server.project.script(error(503)))
    server.project.troubles["Revoked"] = error(401)

    assert server.wait("Revoked", "Hello")["status"] == "queued"


def test_a_job_is_not_failed_if_the_credit_comes_back_just_before_the_probe(server):
    replies = iter([error(402)])

    run_id = server.start("Plain", server.project.script(lambda request: next(replies, "done")))

    assert server.ended(run_id)["status"] == "completed"


def test_a_model_that_a_tool_uses_gives_the_tool_its_error_and_holds_no_job(server):
    prompt = server.project.script(calls(("second_opinion", {})), lambda request: request["messages"][-1]["content"])

    assert server.wait("Asker", prompt)["output"] == "no opinion"
    assert "Asker" not in server.get("/health").json.get("held", {})


def held_or_ended(server, run_id):
    return until(lambda: (run := server.run(run_id))["error"] and run)


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    """A server whose troubles are over, and each job as it was while they lasted."""
    with TroubledProject(tmp_path_factory.mktemp("mended")) as project:
        for name, trouble in TROUBLES.items():
            project.troubled_agent(name, trouble)
        project.troubled_agent(
            "Midway", lambda request: len(request["messages"]) != 2 and error(503), tools=["desk_tools"]
        )
        project.agent("Boss", tools=["desk_tools", "Loading"])
        moved = project.agent("Moved", base_url=DEAD_URL, params={"max_retries": 0})
        server = project.serve(OPENAI_API_KEY=KEY)
        prompts = {name: f"for {name}" for name in [*TROUBLES, "Moved"]}
        prompts["Midway"] = project.script(calls(("note", {"text": "midway"})), "done")
        delegation = [calls(("note", {"text": "boss"})), calls(("Loading", {"inputs": "delegated"}))]
        prompts["Boss"] = project.script(*delegation, lambda request: request["messages"][-1]["content"])
        ids = {name: server.start(name, prompt) for name, prompt in prompts.items()}
        held = {name: held_or_ended(server, run_id) for name, run_id in ids.items()}
        for name in ("one", "cancelled", "two", "three"):
            held[name] = server.wait("Overloaded", name, session="line")
        assert server.post(f"/runs/{held['cancelled']['run_id']}/cancel").status == 200
        held["health"] = server.get("/health").json
        project.troubles.clear()
        (moved / "config.json").write_text(json.dumps({"name": "Moved", "prompt_file": "prompt.md"}))
        yield server, held
        assert "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("name", [*TROUBLES, "Moved", "Midway", "Boss"])
def test_a_job_is_held_and_completes_once_the_trouble_is_over(mended, name):
    server, held = mended

    assert held[name]["status"] == "queued"
    run = server.ended(held[name]["run_id"])
    assert (run["status"], run["error"]) == ("completed", None)


def test_the_events_tell_of_the_hold_and_have_one_end(mended):
    server, held = mended

    events = [event for event in server.events(held["NoCredit"]["run_id"]) if event["type"].startswith("run_")]

    kinds = " ".join(event["type"] for event in events)
    assert re.fullmatch("run_started( run_held run_resumed)+ run_finished", kinds)
    assert "Insufficient Balance" in events[1]["reason"]


def test_a_hold_repeats_no_call_even_when_it_is_a_sub_agents(mended):
    server, held = mended
    server.ended(held["Midway"]["run_id"])

    assert server.ended(held["Boss"]["run_id"])["output"] == "heard: delegated"
    assert sorted(server.project.notes()) == ["boss", "midway"]


def test_a_held_session_keeps_its_order_and_a_cancelled_job_stays_so(mended):
    server, held = mended
    server.ended(held["three"]["run_id"])

    (messages,) = server.project.asked("three")

    assert [each["content"] for each in messages if each["role"] == "user"] == ["one", "two", "three"]
    assert server.run(held["cancelled"]["run_id"])["status"] == "cancelled"


def test_the_key_is_in_no_reason(mended):
    server, held = mended

    assert "Incorrect API key" in held["health"]["held"]["WrongKey"]
    assert KEY not in json.dumps(held) + server.log.read_text()


def test_health_is_ok_again(mended):
    until(lambda: mended[0].get("/health").json == {"status": "ok"})
