"""The server, as the official `openai` and `mcp` clients see it."""

import json
import subprocess
from pathlib import Path

import openai
import pytest
from places import MCP1, VENV

from support import REPO, Raw, calls, chunk, stream
from support.served_project import Gate, clean_environment, running

FAILURE = Raw({"error": {"message": "out of embers"}}, 400)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("clients")) as server:
        yield server


@pytest.fixture
def script(server):
    return server.project.script


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.token, _strict_response_validation=True) as client:
        yield client


def ask(client, agent, prompt, **more):
    return client.chat.completions.create(model=agent, messages=[{"role": "user", "content": prompt}], **more)


def test_openai_lists_the_agents(client):
    assert [each.id for each in client.models.list()] == ["Plain", "Planner", "Typed", "Worker"]
    assert client.models.retrieve("Plain").id == "Plain"


def test_openai_chats_and_can_send_an_answer_back_as_history(server, client):
    first = ask(client, "Plain", "one")
    messages = [{"role": "user", "content": "one"}, first.choices[0].message, {"role": "user", "content": "two"}]

    second = client.chat.completions.create(model="Plain", messages=messages)

    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("heard: two", "stop")
    assert second.usage.total_tokens == second.usage.prompt_tokens + 5
    assert [each["content"] for each in server.project.asked("two")[0][1:]] == ["one", "heard: one", "two"]


def test_openai_gets_text_as_it_is_written(client, script):
    with ask(client, "Plain", script(gate := Gate(" and rest", first="start")), stream=True) as chunks:
        texts = filter(None, (each.choices[0].delta.content for each in chunks))

        assert next(texts) == "start"
        gate.open()
        assert "".join(texts) == " and rest"


def test_openais_stream_helper_puts_together_the_answer_of_an_agent_with_tools(client, script):
    messages = [{"role": "user", "content": script({**calls(("count", {})), "content": "Counting."}, "One.")}]

    with client.chat.completions.stream(
        model="Worker", messages=messages, stream_options={"include_usage": True}
    ) as chunks:
        final = chunks.get_final_completion()

    assert (final.choices[0].message.content, final.choices[0].finish_reason) == ("One.", "stop")
    assert final.usage.completion_tokens == 10


def test_openai_raises_its_usual_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="Nobody"):
        ask(client, "Nobody", "Hello")
    with pytest.raises(openai.BadRequestError) as refused:
        ask(client, "Plain", "Hello", tools=[{"type": "function", "function": {"name": "f"}}], tool_choice="required")
    assert refused.value.param == "tool_choice"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        client.responses.create(model="Plain", input="Hello")


@pytest.mark.parametrize("reply", [FAILURE, calls(("launch", {"target": "moon"}))], ids=["failed", "needs approval"])
def test_openai_does_not_repeat_a_run_that_stopped(server, client, script, reply):
    with pytest.raises(openai.APIStatusError):
        ask(client, "Worker", prompt := script(reply))

    assert len(server.project.asked(prompt)) == 1


@pytest.mark.parametrize("reply", [FAILURE, lambda _: stream([chunk(content="half")], cut=True)], ids=["failed", "cut"])
def test_openai_raises_on_a_stream_that_is_not_whole(client, script, reply):
    with pytest.raises(openai.APIError):
        list(ask(client, "Plain", script(reply), stream=True))


@pytest.mark.parametrize("transport", ["http", "stdio"])
@pytest.mark.parametrize(
    ("venv", "mode", "version"),
    [(MCP1, "1.x", "2025-11-25"), (VENV, "legacy", "2025-11-25"), (VENV, "auto", "2026-07-28")],
    ids=["1.x", "2.x legacy", "2.x"],
)
def test_mcp_clients_list_and_call_the_agents(server, script, transport, venv, mode, version):
    script('{"embers": 2}', prompt="Report.")
    script(FAILURE, prompt="Fail.")
    where = f"{server.url}/mcp" if transport == "http" else "stdio"
    command = [venv / "bin/python", Path(__file__).with_name("ask_served_mcp.py"), mode, where]
    env = clean_environment(
        server.project.model.url, PROMETHEUS_TOKEN=server.token, PYTHONPATH=str(REPO), OTEL_SDK_DISABLED="true"
    )

    done = subprocess.run(command, cwd=server.project.path, env=env, capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["version"] == version
    assert "Any question." in {each["name"]: each["description"] for each in seen["listed"]["tools"]}["Plain"]
    assert seen["plain"]["content"][0]["text"] == "heard: Héllo" and seen["progress"]
    assert seen["typed"]["structuredContent"] == {"embers": 2}
    assert seen["failed"]["isError"] and "out of embers" in seen["failed"]["content"][0]["text"]
