"""A real model behind llama.cpp. It is tiny, so the tasks are easy: they prove the protocol, not the agent."""

import inspect
import json
import os
import socket
import subprocess
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
from places import LLAMA

from prometheus import AgentRunner, Message, ModelError, OpenAIModel
from support import spawn, until, write_agent

SETTINGS = {"temperature": 0, "max_tokens": 100}
WEATHER = "What is the weather in Paris?"

both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
# On the other APIs, llama.cpp ignores the format that is asked for, and this model can't keep to one unaided.
chat_only = pytest.mark.parametrize("model", ["chat"], indirect=True)


def properties(url):
    """What the server says of itself, or None until it is ready."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(url.removesuffix("/v1") + "/props", timeout=30) as answer:
            return json.load(answer)
    except OSError:
        return None


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if given := os.environ.get("LLAMA_BASE_URL", "").rstrip("/"):
        assert properties(given), f"no llama.cpp server answers at LLAMA_BASE_URL, {given}"
        yield given
        return
    if (excuse := LLAMA / "unavailable.txt").exists():
        pytest.skip(excuse.read_text())
    assert (LLAMA / "model.gguf").exists(), "run tests/interop/install.sh first"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [LLAMA / "server/bin/llama-server", "--model", LLAMA / "model.gguf", "--offline"]
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("llama_chat.jinja")]
    command += f"--host 127.0.0.1 --port {port} --ctx-size 1024 --parallel 1".split()
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            address = f"http://127.0.0.1:{port}/v1"
            until(lambda: server.poll() is not None or properties(address), 180)
            assert server.poll() is None, log.read_text()
            yield address
        finally:
            server.kill()


@pytest.fixture(scope="module")
def window(url):
    return properties(url)["default_generation_settings"]["n_ctx"]


@pytest.fixture(params=["chat", "responses", "messages"])
def model(request, url):
    return OpenAIModel("tiny", base_url=url, api=request.param, **SETTINGS)


# The server holds the model to the schema; left free, it sometimes asks about another city.
def get_weather(city: Literal["Paris"]) -> str:
    """Get the current weather in a city."""
    return f"It is 23 degrees in {city}."


@dataclass
class Person:
    name: str
    age: int


def run(model, prompt, streamed=True, history=(), **options):
    events = []
    runner = AgentRunner(model, max_turns=4, timeout=600, **options)
    return runner.run(prompt, history=history, on_event=events.append if streamed else None), events


def command_line(model, *args):
    flags = ["--base-url", model.base_url, "--model-name", model.name, "--max-turns", 4, "--timeout", 600]
    flags += [f"--param={key}={value}" for key, value in {"api": model.api, **SETTINGS}.items()]
    with spawn("run", *args, *flags) as process:
        out, err = process.communicate()
    assert process.returncode == 0, out + err
    return out, err


@both_ways
def test_the_library_completes_a_task_with_a_tool(model, streamed):
    result, events = run(model, WEATHER, streamed, tools=[get_weather])

    assert result.stop_reason == "completed"
    assert [each.content for each in result.messages if each.role == "tool"] == [get_weather("Paris")]
    assert "23" in result.output
    assert result.usage.prompt_tokens > result.usage.cached_tokens > 0 and result.usage.completion_tokens > 0
    if streamed:
        pieces = [event.text for event in events if event.type == "text"]
        assert len(pieces) > 1 and "".join(pieces) == result.output
        assert "retry" not in [event.type for event in events]  # though it closes the socket after each stream


@both_ways
def test_the_command_line_completes_a_task_with_a_tool(model, streamed):
    write_agent("Forecaster", prompt="", tools=["weather_tools"])
    Path("mcp_servers").mkdir()
    Path("mcp_servers/weather_tools.py").write_text(
        f"from typing import Literal\nfrom prometheus import tool\n@tool\n{inspect.getsource(get_weather)}"
    )

    out, log = command_line(model, "Forecaster", WEATHER, "-vv", *["--json"] * streamed)

    assert ('"stream":true' in log) == streamed
    assert {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}[model.api] in log
    if streamed:
        events = [json.loads(line) for line in out.splitlines()]
        out = events[-1]["output"]
        assert "".join(event["text"] for event in events if event["type"] == "text") == out
    assert "23" in out and get_weather("Paris") in log


@chat_only
@both_ways
def test_a_typed_answer_is_an_instance(model, streamed):
    result, _ = run(model, "Ada is 36 years old. Give her name and age.", streamed, output_type=Person)

    assert (result.stop_reason, result.output) == ("completed", Person("Ada", 36))


@chat_only
def test_a_schema_file_gives_json_on_standard_output(model):
    fields = {"name": {"type": "string"}, "age": {"type": "integer"}}
    Path("person.json").write_text(json.dumps({"type": "object", "properties": fields, "required": list(fields)}))
    flags = ["--schema", "person.json", "--no-filesystem", "--no-shell", "--no-http"]

    out, _ = command_line(model, "Ada is 36 years old. Give her name and age.", *flags)

    assert json.loads(out) == {"name": "Ada", "age": 36}


@pytest.mark.parametrize("model", ["responses", "messages"], indirect=True)
def test_an_ignored_format_gives_a_valid_answer_or_none(model):
    result, _ = run(model, "Ada is 36 years old. Give her name and age.", output_type=Person)

    assert (result.stop_reason, type(result.output)) in [("completed", Person), ("invalid_output", type(None))]


@dataclass
class Weather:
    degrees: int


def test_a_typed_answer_beside_tools_is_not_invented(model):
    result, _ = run(model, WEATHER, tools=[get_weather], output_type=Weather)

    assert get_weather("Paris") in [each.content for each in result.messages]
    assert (result.stop_reason, result.output) == ("completed", Weather(23))


@both_ways
def test_a_tool_result_larger_than_the_window_is_survived(model, window, streamed):
    report = "It is 23 degrees in Paris.\n" * window

    def get_weather(city: Literal["Paris"]) -> str:
        """Get the current weather in a city."""
        return report

    result, events = run(model, WEATHER, streamed, tools=[get_weather])

    assert result.stop_reason == "completed" and "23" in result.output
    assert report in [each.content for each in result.messages]
    assert ("context_trimmed" in [event.type for event in events]) == streamed


def test_a_conversation_larger_than_the_window_goes_on(model, window):
    history = [Message("user", "Hello."), Message("assistant", "Hello! How can I help?")] * (window // 4)

    result, events = run(model, "What is the capital of France?", history=history)

    assert result.stop_reason == "completed" and "Paris" in result.output
    assert "context_trimmed" in [event.type for event in events]
    assert result.messages[: len(history)] == history


def test_a_task_that_alone_exceeds_the_window_says_so(model, window):
    with pytest.raises(ModelError, match=r"fit|too long") as caught:
        run(model, "Count these: " + "one two " * window)

    assert caught.value.result.stop_reason == "failed"


@both_ways
def test_an_answer_cut_by_the_token_limit_is_not_completed(model, streamed):
    model = OpenAIModel(model.name, base_url=model.base_url, api=model.api, temperature=0, max_tokens=4)

    result, _ = run(model, "Tell me a long story.", streamed)

    assert result.stop_reason == "length"
