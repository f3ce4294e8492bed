"""Pictures in an MCP server's results reach the model, and never cost the run."""

import base64
import json

import pytest

from prometheus import AgentRunner, Journal, ModelError, OpenAIModel, ScriptedModel, ToolCall
from support import calls
from support.mcp_clients import connected
from support.messages_api import says, text, use
from support.wire_formats import function_call, refusal, responds, said

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n....").decode()
GIF = base64.b64encode(b"GIF89a....").decode()
PNG_URL, GIF_URL = f"data:image/png;base64,{PNG}", f"data:image/gif;base64,{GIF}"


def picture(data=PNG, **more):
    """The arguments that make the mock's `reply` give a picture."""
    return {"result": {"content": [{"type": "image", "mimeType": "image/png", "data": data}], **more}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with connected("json", log=str(tmp_path_factory.mktemp("mcp") / "mock.log")) as server:
        yield server


def sent_after(server, *made):
    """The messages that the model gets after one turn of calls."""
    model = ScriptedModel([list(made), "done"])
    assert AgentRunner(model, tools=[server]).run("go").output == "done"
    return model.requests[1].messages


def test_chat_completions_gets_a_picture_after_the_result(serve, server):
    model = serve(calls(("reply", picture())), "done")

    AgentRunner(OpenAIModel("m"), [server]).run("go")

    result, shown = model.requests[1]["messages"][-2:]
    assert (result["role"], shown["role"]) == ("tool", "user")
    assert shown["content"][1]["image_url"]["url"] == PNG_URL
    assert PNG not in result["content"]


def test_the_responses_api_gets_a_picture_after_the_result(serve, server):
    model = serve(responds(function_call("reply", json.dumps(picture()))), responds(said("done")))

    AgentRunner(OpenAIModel("m", api="responses"), [server]).run("go")

    result, shown = model.requests[1]["input"][-2:]
    assert result["type"] == "function_call_output"
    assert shown["content"][1]["image_url"] == PNG_URL


def test_the_messages_api_gets_a_picture_in_the_message_of_the_result(serve, server):
    model = serve(says(use("reply", **picture())), says(text("done")))

    AgentRunner(OpenAIModel("m", api="messages"), [server]).run("go")

    result, *rest = model.requests[1]["messages"][-1]["content"]
    assert result["type"] == "tool_result"
    assert [each["source"]["data"] for each in rest if each["type"] == "image"] == [PNG]


def test_a_turns_pictures_follow_all_its_results_in_the_order_of_the_calls(server):
    messages = sent_after(server, ToolCall("reply", picture()), ToolCall("echo", {}), ToolCall("reply", picture(GIF)))

    assert [each.role for each in messages[-4:]] == ["tool", "tool", "tool", "user"]
    assert messages[-1].images == (PNG_URL, GIF_URL)


def test_a_picture_in_an_embedded_resource_is_shown_too(server):
    resource = {"type": "resource", "resource": {"uri": "file:///a.png", "blob": PNG}}

    assert sent_after(server, ToolCall("reply", {"result": {"content": [resource]}}))[-1].images == (PNG_URL,)


def test_the_picture_of_a_failed_call_is_shown_too(server):
    assert sent_after(server, ToolCall("reply", picture(isError=True)))[-1].images == (PNG_URL,)


@pytest.mark.parametrize("data", ["", "A", "é", 5, base64.b64encode(b"<svg/>").decode(), "https://tools.invalid/a.png"])
def test_what_only_claims_to_be_a_picture_is_not_passed_on(server, data):
    last = sent_after(server, ToolCall("reply", picture(data)))[-1]

    assert last.role == "tool" and "image/png" in last.content


def test_a_picture_outlasts_a_stop_in_the_middle_of_its_turn(server, tmp_path):
    def launch():
        return "launched"

    model = ScriptedModel([[ToolCall("reply", picture()), ToolCall("launch", {})], "done"])
    settings = {"tools": [server, launch], "needs_approval": ["launch"], "journal": Journal(tmp_path / "runs")}
    stopped = AgentRunner(model, **settings).run("go")

    resumed = AgentRunner(model, **settings, approve=lambda call: True).resume(stopped.run_id)

    assert (stopped.stop_reason, resumed.output) == ("needs_approval", "done")
    assert [each.images for each in model.requests[1].messages if each.images] == [(PNG_URL,)]


def test_a_resumed_run_sends_what_the_failed_one_sent(serve, server, tmp_path):
    model = serve(calls(("reply", picture())), refusal(401), "done")
    events = []
    with pytest.raises(ModelError):
        AgentRunner(OpenAIModel("m"), [server], journal=Journal(tmp_path / "runs")).run("go", on_event=events.append)

    AgentRunner(OpenAIModel("m"), [server], journal=Journal(tmp_path / "runs")).resume(events[0].run_id)

    assert PNG_URL in json.dumps(model.requests[2])
    assert model.requests[2]["messages"] == model.requests[1]["messages"]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Invalid content type. image_url is only supported by certain models."),
        (400, "Bad request"),
        (404, "No endpoints found that support image input"),
        (413, "Request Entity Too Large"),
        (422, "Input should be a valid string"),
        (500, "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj"),
    ],
)
def test_a_model_that_refuses_a_picture_goes_on_without_it(serve, server, status, words):
    model = serve(
        calls(("reply", picture())), lambda asked: refusal(status, words) if PNG_URL in str(asked) else "done"
    )

    result = AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert (result.error, result.output) == (None, "done")
    assert "icture" in model.requests[-1]["messages"][-1]["content"]


def test_a_refused_picture_is_not_sent_again_in_later_turns(serve, server):
    model = serve(calls(("reply", picture())), refusal(400, "no images"), calls(("echo", {})), "done")

    AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert [PNG_URL in str(each) for each in model.requests] == [False, True, False, False]


def test_a_refusal_of_something_else_does_not_cost_the_picture(serve, server):
    complaint = refusal(400, "Invalid schema for function 'echo'")
    model = serve(calls(("reply", picture())), complaint, "done")

    assert AgentRunner(OpenAIModel("m"), [server]).run("go").output == "done"
    assert PNG_URL in str(model.requests[-1])


def test_a_model_that_takes_no_user_message_after_a_result_goes_on(serve, server):
    def strict(asked):
        is_refused = [each["role"] for each in asked["messages"][-2:]] == ["tool", "user"]
        return refusal(400, "Unexpected role 'user' after role 'tool'") if is_refused else "done"

    serve(calls(("reply", picture())), strict)

    result = AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert (result.error, result.output) == (None, "done")
