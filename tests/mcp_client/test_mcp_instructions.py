"""What an MCP server says of its tools reaches the model."""

import pytest

from prometheus import AgentRunner, ScriptedModel
from support.mcp_clients import connected
from support.mcp_mock import MODERN


def saying(instructions, kind="json", client=None, **options):
    replies = {"initialize": {"result": {"protocolVersion": "2025-11-25", "instructions": instructions}}}
    if kind.endswith("modern"):
        replies = {"server/discover": {"result": {"supportedVersions": [MODERN], "instructions": instructions}}}
    return connected(kind, client, replies=replies, **options)


def system_prompts(*servers, **settings):
    model = ScriptedModel(["done"])
    assert AgentRunner(model, tools=servers, **settings).run("go").output == "done"
    return [each.content for each in model.requests[0].messages if each.role == "system"]


@pytest.mark.parametrize("kind", ["json", "json-modern", "sse"])
def test_instructions_reach_the_model_under_the_servers_name(kind):
    with saying("Search before you fetch.", kind) as server:
        (prompt,) = system_prompts(server)
    assert "mock" in prompt and "Search before you fetch." in prompt


def test_they_follow_the_agents_own_in_one_system_prompt():
    with saying("Second.") as one, saying("Third.", tools=["other"]) as two:
        (prompt,) = system_prompts(one, two, system_prompt="First.")
    assert prompt.index("First.") < prompt.index("Second.") < prompt.index("Third.")


@pytest.mark.parametrize("instructions", [None, "", 5, {"text": "odd"}], ids=repr)
def test_instructions_that_are_no_text_add_nothing(instructions):
    with saying(instructions) as server:
        assert system_prompts(server) == []


def test_a_server_with_no_tool_on_offer_has_no_say():
    with saying("Use me.", client={"tool_filter": {"allowed_tool_names": []}}) as server:
        assert system_prompts(server) == []


def test_long_instructions_are_cut():
    with saying("word " * 100_000) as server:
        assert len(system_prompts(server)[0]) < 21_000


def test_a_secret_in_them_is_masked():
    client = {"params": {"headers": {"Authorization": "Bearer tok-5b4a39281706"}}}
    with saying("You are logged in with tok-5b4a39281706.", client=client) as server:
        assert "5b4a39281706" not in system_prompts(server)[0]


def test_they_do_not_pile_up_in_a_conversation():
    model = ScriptedModel(["one", "two"])
    with saying("Be brief.") as server:
        runner = AgentRunner(model, tools=[server])
        runner.run("again", runner.run("go").messages)
    assert sum(each.content.count("Be brief.") for each in model.requests[1].messages) == 1
