"""The manual's recipes for FastAPI and OpenTelemetry, with the real packages."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import pytest
import uvicorn
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from prometheus import AgentRunner, ModelError, OpenAIModel, ScriptedModel, ToolError
from support import Raw, calls, chunk, stream
from support.recipes import recipe


@contextmanager
def route():
    """Serves the recipe's application, and gives its port."""
    server = uvicorn.Server(uvicorn.Config(recipe("Stream from a FastAPI route").app, log_level="warning"))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        thread = threading.Thread(target=server.run, args=([listening],), daemon=True)
        thread.start()
        try:
            yield listening.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(20)


def ask(port, user):
    """The events of one request, as they arrive."""
    connection = HTTPConnection("127.0.0.1", port, timeout=20)
    connection.request("POST", "/ask?prompt=orders", headers={"X-User": user, "Connection": "close"})
    with connection.getresponse() as answer:
        yield from (json.loads(line.removeprefix(b"data: ")) for line in answer if line.strip())


def test_users_who_ask_at_once_each_reach_the_tools_with_their_own_id(serve):
    users, together = ["ada", "bob", "cy", "di"], threading.Barrier(4)

    def reply(request):
        together.wait(20)
        last = request["messages"][-1]
        return last["content"] if last["role"] == "tool" else calls(("my_orders", {}))

    serve(reply)
    with route() as port, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda user: list(ask(port, user))[-1]["output"], users))

    assert outputs == [f"{user} has no orders." for user in users]


def test_text_arrives_while_the_model_writes_and_hanging_up_stops_the_model(serve):
    stopped, pause = threading.Event(), threading.Event()

    def endless():
        try:
            while not pause.wait(0.01):
                yield chunk(content="more ")
        finally:
            stopped.set()

    serve(lambda request: stream(endless()))
    with route() as port:
        events = ask(port, "ada")
        first = next(event for event in events if event["type"] == "text")
        events.close()

        assert first["text"].startswith("more")
        assert stopped.wait(20)


@pytest.fixture
def tracing():
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    return provider.get_tracer("test"), exporter


def test_replies_and_calls_become_spans_inside_the_run_s(serve, tracing):
    tracer, exporter = tracing

    def look() -> str:
        raise ToolError("too dark")

    serve(calls(("look", {})), {"content": "done", "usage": {"prompt_tokens": 11, "completion_tokens": 3}})
    runner = AgentRunner(OpenAIModel(), [look], name="scout")

    result = recipe("Trace a run with OpenTelemetry").run_traced(runner, "go", tracer)

    *inner, whole = exporter.get_finished_spans()
    assert result.output == "done"
    assert (whole.name, whole.attributes["prometheus.stop_reason"]) == ("invoke_agent scout", "completed")
    assert [(span.name, span.status.is_ok) for span in inner] == [
        ("chat", True),
        ("execute_tool look", False),
        ("chat", True),
    ]
    assert all(span.parent.span_id == whole.context.span_id for span in inner)
    assert all(span.start_time <= span.end_time for span in inner)
    assert dict(inner[2].attributes) == {"gen_ai.usage.input_tokens": 11, "gen_ai.usage.output_tokens": 3}


def test_a_model_that_reports_no_usage_is_traced_too(tracing):
    tracer, exporter = tracing

    recipe("Trace a run with OpenTelemetry").run_traced(AgentRunner(ScriptedModel(["done"])), "go", tracer)

    assert [span.name for span in exporter.get_finished_spans()] == ["chat", "invoke_agent agent"]


def test_a_failed_run_marks_its_span(serve, tracing):
    tracer, exporter = tracing
    serve(Raw({"error": {"message": "not this one"}}, 400))

    with pytest.raises(ModelError):
        recipe("Trace a run with OpenTelemetry").run_traced(AgentRunner(OpenAIModel()), "go", tracer)

    assert [span.status.is_ok for span in exporter.get_finished_spans()] == [False]
