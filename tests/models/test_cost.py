"""What a run costs, and the limit on it."""

import json

import pytest

from prometheus import AgentRunner, ConfigError, OpenAIModel
from support import Raw, calls, chunk, cli, stream, write_agent
from support.messages_api import says, text
from support.wire_formats import play, responds, said

PRICES = {"input": 2, "output": 8, "cached": 0.2}
COUNTS = {"prompt_tokens": 1_000_000, "completion_tokens": 100_000}  # $2.80 at those prices
SMALL = {"prompt_tokens": 10, "completion_tokens": 1}


def answer(**usage):
    return {"content": "done", "usage": {**COUNTS, **usage}}


def step(name="ping", arguments=None, **usage):
    return {**calls((name, arguments or {})), "usage": {**SMALL, **usage}}


@pytest.mark.parametrize(
    "usage, dollars",
    [
        ({}, 2.8),
        ({"prompt_tokens_details": {"cached_tokens": 500_000}}, 1.9),
        ({"prompt_cache_hit_tokens": 500_000}, 1.9),
        ({"prompt_tokens_details": {"cache_write_tokens": 500_000}}, 2.8),
        ({"num_cached_tokens": 500_000}, 1.9),
        ({"total_tokens": 1_200_000}, 3.6),
        ({"completion_tokens_details": {"reasoning_tokens": 50_000}, "total_tokens": 1_100_000}, 2.8),
        ({"cost": 0.5}, 0.5),
        ({"cost": 0}, 0),
        ({"cost": {"total_cost": 0.25}}, 0.25),
        ({"cost_in_usd_ticks": 5_000_000_000}, 0.5),
        ({"cost": 0.1, "is_byok": True, "cost_details": {"upstream_inference_cost": 2}}, 2.1),
        ({"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": None}}, 2.8),
        ({"cost": -1}, 2.8),
        ({"cost": True}, 2.8),
    ],
)
def test_the_cost_is_the_servers_or_else_follows_from_the_prices(serve, usage, dollars):
    serve(answer(**usage))

    assert play(True, OpenAIModel("m", prices=PRICES)).usage.cost == pytest.approx(dollars)


def test_prices_hold_on_the_other_apis(serve):
    serve(responds(said("done")), says(text("done")))
    prices = {**PRICES, "cache_write": 4}

    assert play(model=OpenAIModel("m", api="responses", prices=prices)).usage.cost == pytest.approx(80e-6)
    assert play(model=OpenAIModel("m", api="messages", prices=prices)).usage.cost == pytest.approx(218e-6)


def test_the_cost_is_unknown_without_prices_or_without_counts(serve):
    serve(answer(), {"content": "done", "usage": None})

    assert play().usage.cost is None
    assert play(model=OpenAIModel("m", prices=PRICES)).usage.cost is None


def test_the_cost_is_unknown_if_that_of_one_request_is(serve):
    serve(step(cost=1), step(), answer(cost=1))

    assert play().usage.cost is None


def test_counts_that_groq_streams_in_a_field_of_its_own_are_read(serve):
    serve(stream([chunk(content="done"), {**chunk("stop"), "x_groq": {"usage": COUNTS}}, "[DONE]"]))

    assert play(True, OpenAIModel("m", prices=PRICES)).usage.cost == pytest.approx(2.8)


def test_a_gateways_header_gives_the_cost(serve):
    body = {"choices": [{"message": {"content": "done"}, "finish_reason": "stop"}], "usage": SMALL}
    serve(Raw(body, headers={"x-litellm-response-cost": "1.5e-05"}))

    assert play().usage.cost == 1.5e-05


@pytest.mark.parametrize(
    "prices",
    [{}, {"input": 1}, {**PRICES, "cache": 1}, {**PRICES, "input": -1}, {**PRICES, "input": float("nan")}, 3],
)
def test_bad_prices_are_refused(prices):
    with pytest.raises(ConfigError, match="prices"):
        OpenAIModel("m", prices=prices)


@pytest.mark.parametrize("limit", [0, -1, "1", float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ConfigError, match="max_cost"):
        AgentRunner(OpenAIModel("m"), max_cost=limit)


def test_no_request_follows_once_the_limit_is_reached(serve):
    server = serve(step(cost=0.1))

    result = play(max_cost=0.3)

    assert (result.stop_reason, result.usage.cost, len(server.requests)) == ("budget", 0.3, 3)


def test_a_sub_agent_spends_its_callers_money(serve):
    def ping():
        """Ping."""

    inner = serve(step(cost=0.4))
    scout = AgentRunner(OpenAIModel("m"), [ping], name="scout")
    outer = serve(step("scout", {"inputs": "look"}, cost=0.4))

    result = AgentRunner(OpenAIModel("m"), [scout], max_cost=1).run("go")

    assert (result.stop_reason, result.usage.cost) == ("budget", 1.2)
    assert (len(outer.requests), len(inner.requests)) == (1, 2)


def test_a_limit_on_an_unknown_cost_is_an_error_before_any_tool_runs(serve):
    server = serve(step())

    with pytest.raises(ConfigError, match="prices") as caught:
        play(max_cost=1)

    assert len(server.requests) == 1
    assert "tool" not in [each.role for each in caught.value.result.messages]


def test_a_sub_agents_unknown_cost_is_an_error_too(serve):
    serve("found")
    scout = AgentRunner(OpenAIModel("m"), name="scout")
    serve(step("scout", {"inputs": "look"}, cost=0.1), answer(cost=0.1))

    with pytest.raises(ConfigError, match="max_cost"):
        AgentRunner(OpenAIModel("m"), [scout], max_cost=1).run("go")


def test_the_cost_shows_wherever_tokens_do(serve):
    serve(answer())

    done = cli("run", "go", "-v", "--prices", "input=2,output=8,cached=0.2")

    run = json.loads(cli("runs", "--json").stdout)
    assert run["usage"]["cost"] == 2.8
    assert "$2.80" in done.stderr
    assert "$2.80" in cli("runs").stdout
    assert "$2.80" in cli("show", run["run_id"]).stdout


def test_a_resumed_run_remembers_what_it_spent_and_its_prices(serve):
    serve(step("list_dir", {"path": "."}, completion_tokens=100_000), answer())
    write_agent("Clerk", tools=["list_dir"], prices=PRICES, max_cost=0.5)

    assert cli("run", "Clerk", "go").returncode == 3
    run_id = json.loads(cli("runs", "--json").stdout)["run_id"]
    assert cli("resume", run_id).returncode == 3
    assert cli("resume", run_id, "--max-cost", 9).stdout == "done\n"
    assert json.loads(cli("runs", "--json").stdout)["usage"]["cost"] == pytest.approx(3.60002)


def test_a_run_that_lacked_prices_can_be_resumed_with_them(serve):
    serve(step("list_dir", {"path": "."}), answer())
    assert "--prices" in cli("run", "go", "--max-cost", 9).stderr
    run_id = json.loads(cli("runs", "--json").stdout)["run_id"]

    done = cli("resume", run_id, "--prices", "input=2,output=8")

    assert done.stdout == "done\n", done.stderr


@pytest.mark.parametrize("prices", ["2,8", "input=2", "input=two,output=8", ""])
def test_a_bad_prices_flag_is_a_usage_error(prices):
    done = cli("run", "go", "--prices", prices)

    assert done.returncode == 2
    assert "prices" in done.stderr
