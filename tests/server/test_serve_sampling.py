"""The sampling settings of a chat client, on their way to a model on each of the three APIs."""

import contextlib

import pytest

from support import ModelServer, calls
from support.messages_api import says, text
from support.served_project import Project
from support.wire_formats import refusal, responds, said

ANSWERS = {"chat": lambda _: "done", "responses": responds(said("done")), "messages": says(text("done"))}
LIMIT = {"chat": "max_tokens", "responses": "max_output_tokens", "messages": "max_tokens"}
OWN = {
    "chat": {"temperature": 0.9, "max_completion_tokens": 900, "stop": ["OWN"], "reasoning_effort": "high"},
    "responses": {"temperature": 0.9, "max_output_tokens": 900, "reasoning": {"effort": "high"}},
    "messages": {"temperature": 0.9, "max_tokens": 900, "stop_sequences": ["OWN"]},
}
each_api = pytest.mark.parametrize("api", ANSWERS)


@pytest.fixture(scope="module")
def model():
    with contextlib.closing(ModelServer(["done"])) as model:
        yield model


@pytest.fixture(scope="module")
def server(tmp_path_factory, model):
    with Project(tmp_path_factory.mktemp("sampling")) as project:
        for api, own in OWN.items():
            project.agent(api, base_url=model.url, params={"api": api})
            project.agent(f"{api}_own", base_url=model.url, params={"api": api, **own})
        project.agent("Boss", base_url=model.url, tools=["chat"])
        yield project.serve()


@pytest.fixture
def ask(server, model):
    """Chat with these settings, and give the model's requests. It `refuses` fields, each with its words."""

    def ask(agent, refuses=(), **settings):
        def reply(request):
            for field, words in dict(refuses).items():
                if all(each in request for each in field.split()):
                    return refusal(400, words)
            return ANSWERS[agent.removesuffix("_own")](request)

        model.replies, model.requests = [reply], []
        answer = post(server, agent, **settings)
        assert b'"finish_reason":"stop"' in answer.body
        return model.requests

    return ask


def post(server, agent, **settings):
    body = {"model": agent, "messages": [{"role": "user", "content": "Hello"}], **settings}
    return server.post("/v1/chat/completions", body)


@each_api
def test_sampling_and_the_limit_reach_the_model(ask, api):
    (sent,) = ask(api, temperature=0, top_p=0.5, max_tokens=50)

    assert (sent["temperature"], sent["top_p"], sent[LIMIT[api]]) == (0, 0.5, 50)


@pytest.mark.parametrize(("api", "field"), [("chat", "stop"), ("messages", "stop_sequences")])
def test_stop_reaches_the_model(ask, api, field):
    assert ask(api, stop=["END"])[0][field] == ["END"]


@each_api
def test_settings_hold_for_one_chat_only(ask, api):
    ask(api, temperature=0.1)

    assert "temperature" not in ask(api)[0]


@each_api
def test_the_agents_own_params_win_under_any_of_their_names(ask, api):
    sent = ask(f"{api}_own", temperature=0.1, max_tokens=50, stop=["END"], reasoning_effort="low")[-1]

    assert {name: sent[name] for name in OWN[api]} == OWN[api]
    assert 50 not in sent.values()


@each_api
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_a_refused_setting_is_dropped_and_the_others_stay(ask, api, streamed):
    refuses = {"temperature": "Unsupported parameter: 'temperature' is not supported with this model."}

    sent = ask(api, refuses, temperature=0.21, max_tokens=50, stream=streamed)[-1]

    assert "temperature" not in sent and sent[LIMIT[api]] == 50


@each_api
def test_a_refused_setting_is_not_tried_with_each_chat(ask, api):
    refuses = {"temperature": "`temperature` is deprecated for this model."}

    assert [len(ask(api, refuses, temperature=0.22)) for _ in range(2)] == [2, 1]


@each_api
def test_a_value_that_was_out_of_range_does_not_bar_another(ask, api):
    ask(api, {"temperature": "temperature: range: 0..1"}, temperature=1.5)

    assert ask(api, temperature=0.5)[0]["temperature"] == 0.5


def test_a_setting_that_was_refused_only_beside_another_still_goes_alone(ask):
    refuses = {"temperature top_p": "`temperature` and `top_p` cannot both be specified for this model."}
    ask("messages", refuses, temperature=0.23, top_p=0.9)

    assert ask("messages", refuses, temperature=0.23)[0].get("temperature") == 0.23


@each_api
def test_settings_are_dropped_if_the_refusal_names_none(ask, api):
    assert "top_k" not in ask(api, {"top_k": "Bad request."}, top_k=40)[-1]


def test_a_refused_effort_leaves_the_limit_on_the_responses_api(ask):
    refuses = {"reasoning": "Unsupported parameter: 'reasoning.effort' is not supported with this model."}

    sent = ask("responses", refuses, reasoning_effort="low", max_tokens=50)[-1]

    assert sent.get("max_output_tokens") == 50


def test_what_the_messages_api_lacks_is_not_sent(ask):
    (sent,) = ask("messages", seed=1, frequency_penalty=0.5, presence_penalty=0.5)

    assert not sent.keys() & {"seed", "frequency_penalty", "presence_penalty"}


def test_the_limit_takes_the_name_that_the_model_asks_for(ask):
    words = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."

    assert ask("chat", {"max_tokens": words}, max_tokens=50)[-1]["max_completion_tokens"] == 50


def test_a_limit_that_leaves_no_room_for_the_prompt_is_dropped(ask):
    words = "This model's maximum context length is 4096 tokens. However, you requested 9020 tokens."

    assert "max_tokens" not in ask("chat", {"max_tokens": words}, max_tokens=9000)[-1]


def test_a_refused_param_of_the_agents_own_is_an_error(server, model):
    model.replies = [refusal(400, "Unsupported parameter: 'temperature'.")]

    answer = post(server, "chat_own", temperature=0.1, top_p=0.5)

    assert answer.status == 502 and "temperature" in answer.error


def test_settings_reach_each_turn_and_no_sub_agent(server, model):
    model.replies, model.requests = [calls(("chat", {"inputs": "Hello"})), "done"], []

    post(server, "Boss", max_tokens=50)

    assert [each.get("max_tokens") for each in model.requests] == [50, None, 50]


@pytest.mark.parametrize("setting", [{"temperature": "hot"}, {"max_tokens": 1.5}, {"stop": [1]}], ids=str)
def test_a_setting_of_the_wrong_type_is_a_400_that_names_it(server, setting):
    answer = post(server, "chat", **setting)

    assert answer.status == 400 and next(iter(setting)) in answer.error
