"""The server behind an nginx with a bare `proxy_pass`, as the `openai` client and LangChain see it."""

import dataclasses
import datetime
import enum
import grp
import json
import pwd
import socket
import subprocess
import tempfile
from pathlib import Path

import openai
import pydantic
import pytest
from places import LANGCHAIN, NGINX

from support import calls, chunk, stream, until
from support.served_project import Gate, clean_environment, events_in, running

# All but `proxy_pass` only lets it run for any user, in a folder of its own. Under root, it serves as nobody.
CONFIG = """
daemon off;
user nobody %s;
pid nginx.pid;
error_log stderr;
events {}
http {
    access_log off;
    client_body_temp_path temp;
    proxy_temp_path temp;
    fastcgi_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen 127.0.0.1:%d;
        location / {
            proxy_pass %s;
            %s
        }
    }
}
"""
LONG = "word " * 70  # more than an agent with tools holds back


class Size(enum.Enum):
    SMALL = "small"
    LARGE = "large"


class Fire(pydantic.BaseModel):
    size: Size
    lit: datetime.date
    embers: int = pydantic.Field(ge=0, description="How many still glow.")


class Survey(pydantic.BaseModel):
    fires: list[Fire]
    remark: str | None = None


SURVEY = Survey(fires=[Fire(size=Size.SMALL, lit=datetime.date(2020, 1, 2), embers=3)])


@pytest.fixture(scope="module", params=["", "proxy_http_version 1.0;"], ids=["default", "HTTP/1.0"])
def server(tmp_path_factory, request):
    """A client of nginx's port. Older versions speak HTTP/1.0 by default, and then buffer a stream unless asked."""
    group = grp.getgrgid(pwd.getpwnam("nobody").pw_gid).gr_name
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with running(tmp_path_factory.mktemp("project")) as served, tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        Path(folder, "nginx.conf").write_text(CONFIG % (group, port, served.url, request.param))
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as nginx:
            try:
                until(lambda: Path(folder, "nginx.pid").exists() or nginx.poll() is not None)
                assert nginx.poll() is None
                yield dataclasses.replace(served, port=port)
            finally:
                nginx.terminate()


@pytest.fixture
def script(server):
    return server.project.script


@pytest.fixture
def chats(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.token, timeout=20, max_retries=0) as client:
        yield client.chat.completions


def user(prompt):
    return [{"role": "user", "content": prompt}]


def test_a_job_needs_the_token(server):
    refusal = server.post("/Plain/run", {"prompt": "Hello"}, Authorization=None)

    assert (refusal.status, refusal.headers["Server"][:5]) == (401, "nginx")
    assert server.wait("Plain", "Hello")["output"] == "heard: Hello"


def test_the_page_can_start_a_job_under_the_proxys_name(server):
    assert (
        server.post("/Plain/run", {"prompt": "Hello"}, Host="agents.test", Origin="https://agents.test").status == 200
    )


def test_mcp_calls_pass(server):
    params = {"name": "Plain", "arguments": {"inputs": "Hello"}}

    answer = server.post("/mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})

    assert answer.json["result"]["content"][0]["text"] == "heard: Hello"


def test_a_runs_events_arrive_while_it_works(server, script):
    run_id = server.start("Worker", script(calls(("count", {})), gate := Gate()))

    with server.open("GET", f"/runs/{run_id}/events") as response:
        kinds = (each["type"] for each in events_in(response))

        assert "tool_finished" in kinds
        gate.open()
        assert list(kinds)[-1] == "run_finished"


@pytest.mark.parametrize("agent", ["Plain", "Worker"])
def test_openai_gets_text_as_it_is_written(chats, script, agent):
    prompt = script(gate := Gate("and rest", first=LONG))

    with chats.create(model=agent, messages=user(prompt), stream=True) as chunks:
        texts = filter(None, (each.choices[0].delta.content for each in chunks))
        start = next(texts)
        gate.open()

        assert start + "".join(texts) == LONG + "and rest"


def test_openai_gets_thinking_while_the_agent_works(chats, script):
    prompt = script(calls(("count", {})), gate := Gate())

    with chats.create(model="Worker", messages=user(prompt), stream=True) as chunks:
        thoughts = filter(None, (getattr(each.choices[0].delta, "reasoning_content", None) for each in chunks))

        assert next(thoughts).startswith("Calling count")
        gate.open()


def test_a_chat_is_cancelled_when_its_client_leaves(server, chats, script):
    with chats.create(model="Worker", messages=user(prompt := script(gate := Gate())), stream=True):
        gate.reached()

    assert server.ended(server.run_of(prompt)["run_id"])["status"] == "cancelled"


def test_openai_parses_an_answer_that_had_to_be_repaired(chats, script):
    good = SURVEY.model_dump_json()
    prompt = script(good.replace(":3", ":-3"), good)

    answer = chats.parse(model="Plain", messages=user(prompt), response_format=Survey)

    assert answer.choices[0].message.parsed == SURVEY


def test_openai_parses_a_streamed_answer(chats, script):
    prompt = script({**calls(("count", {})), "content": LONG}, SURVEY.model_dump_json())

    with chats.stream(model="Worker", messages=user(prompt), response_format=Survey) as chunks:
        assert chunks.get_final_completion().choices[0].message.parsed == SURVEY


def test_openai_tells_of_a_parsed_answer_that_the_limit_cut(chats, script):
    prompt = script({"content": '{"fires": [', "finish": "length"})

    with pytest.raises(openai.LengthFinishReasonError):
        chats.parse(model="Plain", messages=user(prompt), response_format=Survey, max_tokens=5)


@pytest.fixture(scope="module")
def langchain(server):
    """What LangChain got. It runs once, since it takes seconds to import."""
    pieces = [chunk(content=LONG), chunk(content="and rest"), chunk("stop"), "[DONE]"]
    server.project.script(calls(("count", {})), lambda _: stream(pieces), prompt="Tell.")
    server.project.script(calls(("count", {})), '{"city": "Oslo", "people": null}', prompt="Where?")
    command = [LANGCHAIN / "bin/python", Path(__file__).with_name("ask_with_langchain.py"), f"{server.url}/v1"]
    env = clean_environment(LANGSMITH_TRACING="false", LANGCHAIN_TRACING_V2="false")

    done = subprocess.run([*command, server.token], env=env, capture_output=True, text=True, timeout=120)

    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_langchain_streams_an_answer_with_its_usage(langchain):
    assert len(langchain["pieces"]) > 1 and "".join(langchain["pieces"]) == LONG + "and rest"
    assert langchain["usage"]["output_tokens"] >= 5


def test_langchains_settings_reach_the_model(server, langchain):
    sent = next(each for each in server.project.model.requests if each["messages"][-1]["content"] == "Tell.")

    assert (sent["temperature"], sent["max_completion_tokens"], sent["stop"]) == (0.3, 200, ["END"])


def test_langchain_may_offer_tools(langchain):
    assert langchain["with_tools"] == "heard: Hello"


@pytest.mark.parametrize("way", ["structured", "structured_stream", "json_mode"])
def test_langchain_gets_structured_output(langchain, way):
    assert langchain[way] == {"city": "Oslo", "people": None}
