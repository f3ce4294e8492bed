"""What a batch waits for, what stops it, and what only fails a line."""

import itertools
import os
from pathlib import Path

import pytest

from support import calls, cli, write_agent
from support.troubles import PROBE, SECOND_OPINION, error, prompt_of, rows


def batch(lines, *words):
    Path("in.txt").write_text("".join(f"line {n}\n" for n in range(lines)))
    return cli("batch", *words, "in.txt", "--concurrency", 1)


def statuses(done):
    return [row["status"] for row in rows(done.stdout)]


def test_it_says_that_it_waits_for_a_rate_limit(serve):
    server = serve(error(429), "done")

    done = batch(1, "--base-url", f"{server.url}/{os.urandom(4).hex()}")

    assert statuses(done) == ["completed"]
    assert "Waiting for the rate limit" in done.stderr


@pytest.mark.parametrize("status", [502, 529, 401, 402])
def test_a_line_that_fails_while_a_probe_passes_fails_alone(serve, status):
    server = serve(lambda request: error(status) if prompt_of(request) == "line 1" else "done")

    done = batch(3)

    assert statuses(done) == ["completed", "failed", "completed"]
    assert list(map(prompt_of, server.requests)).count("line 1") <= 3


LASTING = {
    "a revoked key": error(401, "Invalid API key."),
    "a revoked key, as a 400": error(400, "API key not valid. Please pass a valid API key."),
    "no quota": error(429, "You exceeded your current quota.", code="insufficient_quota"),
    "no credit": error(402, "Insufficient Balance"),
    "no credit, as a 400": error(
        400, "Your credit balance is too low to access the API.", type="invalid_request_error"
    ),
    "a limit for the day": error(429, "Please try again in 7h12m.", {}),
}


@pytest.mark.parametrize("reply", LASTING.values(), ids=LASTING)
def test_trouble_that_will_last_stops_it_at_once_with_its_resume_command(serve, reply):
    serve("done", reply)

    done = batch(20)

    assert statuses(done) == ["completed", "failed"]
    assert reply.body["error"]["message"].rstrip(".") in done.stderr
    assert "--resume" in done.stderr.partition("error: ")[2]


def test_it_does_not_wait_for_a_server_that_has_never_answered(serve):
    serve(error(503))

    done = batch(20)

    assert (done.returncode, statuses(done)) == (1, ["failed"])


def test_a_probe_holds_nothing_of_the_users(serve):
    server = serve(error(503))

    batch(1, "--system", "A private prompt.")

    assert server.requests[-1]["messages"] == [{"role": "user", "content": PROBE}]
    assert "tools" not in server.requests[-1]


def test_a_model_that_a_tool_uses_gives_the_tool_its_error_and_does_not_stop_the_batch(serve):
    turns = itertools.cycle([calls(("second_opinion", {})), "done"])
    serve(lambda request: error(401) if request["model"] == "away" else next(turns))
    Path("mcp_servers").mkdir()
    Path("mcp_servers/opinion_tools.py").write_text(SECOND_OPINION)
    write_agent("Asker", tools=["opinion_tools"])

    assert statuses(batch(3, "Asker")) == ["completed"] * 3
