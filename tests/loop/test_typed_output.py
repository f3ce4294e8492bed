"""Answers that a program can trust: `output_type` and `--schema`."""

import copy
import json
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Literal, TypedDict

import pytest

from prometheus import AgentRunner, ConfigError, OpenAIModel, ScriptedModel, ToolCall
from support import calls, cli
from support.wire_formats import play, refusal, responds, said


@dataclass
class Count:
    n: int


class Dated(TypedDict):
    day: date


class Modelled:
    """As much of a pydantic model as is used."""

    @classmethod
    def model_json_schema(cls):
        return SCHEMA

    @classmethod
    def model_validate_json(cls, data):
        return Count(**json.loads(data))


SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
TREE = {"type": "array", "items": {"$ref": "#"}}


def answer(output_type, *replies, **settings):
    return AgentRunner(ScriptedModel(replies), output_type=output_type, **settings).run("go")


@pytest.mark.parametrize(
    "output_type, text, value",
    [
        (Count, '{"n": "2"}', Count(2)),
        (Dated, '{"day": "2027-01-02"}', {"day": date(2027, 1, 2)}),
        (Modelled, '{"n": 2}', Count(2)),
        (SCHEMA, '{"n": 2.0}', {"n": 2}),
        (list[Count], '{"value": [{"n": 2}]}', [Count(2)]),
        (list[Count], "[]", []),
        (Count | None, '{"value": null}', None),
        (bool, "false", False),
        (Literal["yes", "no"], "no", "no"),
        (TREE, '{"value": [[], [[]]]}', [[], [[]]]),
        ({"$ref": "#/$defs/it", "$defs": {"it": SCHEMA}}, '{"n": 2}', {"n": 2}),
        ({"anyOf": [{"type": "object"}, {"type": "null"}]}, '{"value": {"n": 2}}', {"n": 2}),
        (Count, '```json\n{"n": 2}\n```', Count(2)),
        (Count, 'Here it is:\r\n```JSON\r\n{"n": 2}\r\n```\r\nEnjoy.', Count(2)),
    ],
)
def test_a_valid_answer_arrives_as_its_type(output_type, text, value):
    result = answer(output_type, text)

    assert (result.stop_reason, result.output) == ("completed", value)


@pytest.mark.parametrize(
    ("before", "after", "output"),
    [(None, Count, Count(1)), (Count, SCHEMA, {"n": 1}), (Dated, Count, Count(1)), (Count, None, '{"n": 1}')],
    ids=["set", "to a schema", "to another class", "unset"],
)
def test_an_assigned_output_type_holds_from_the_next_run(before, after, output):
    runner = AgentRunner(ScriptedModel(['{"n": 1}'] * 3), output_type=before)

    runner.output_type = after

    assert runner.output_type == after
    assert runner.run("go").output == output


def test_a_runner_that_has_run_offers_the_final_answer_of_its_new_output_type():
    def ping():
        return "pong"

    model = ScriptedModel(["plain", ToolCall("final_answer", {"n": 1}), "plain again"])
    runner = AgentRunner(model, [ping])
    runner.run("go")

    runner.output_type = Count
    typed = runner.run("go")
    runner.output_type = None
    runner.run("go")

    offers = [[entry["function"]["name"] for entry in request.tools] for request in model.requests]
    assert typed.output == Count(1)
    assert offers == [["ping"], ["ping", "final_answer"], ["ping"]]


def test_a_run_under_way_keeps_the_output_type_that_it_began_with():
    def switch():
        runner.output_type = Count

    runner = AgentRunner(ScriptedModel([ToolCall("switch"), '{"n": 1}', '{"n": 2}']), [switch])

    assert runner.run("go").output == '{"n": 1}'
    assert runner.run("go").output == Count(2)


def test_assigning_to_a_copy_of_a_runner_leaves_the_original_alone():
    original = AgentRunner(ScriptedModel(['{"n": 1}', '{"n": 2}']))
    copied = copy.copy(original)

    copied.output_type = Count

    assert copied.run("go").output == Count(1)
    assert original.run("go").output == '{"n": 2}'


@pytest.mark.parametrize("bad", [5, {"type": "object", "unevaluatedProperties": False}], ids=["no type", "schema"])
def test_a_bad_output_type_is_refused_at_assignment_and_the_old_one_stays(bad):
    runner = AgentRunner(ScriptedModel(['{"n": 1}']), output_type=Count)

    with pytest.raises(ConfigError):
        runner.output_type = bad

    assert runner.output_type is Count
    assert runner.run("go").output == Count(1)


def test_an_output_type_is_refused_at_assignment_if_a_tool_is_named_final_answer():
    def final_answer():
        return "mine"

    runner = AgentRunner(ScriptedModel(["plain"]), [final_answer])

    with pytest.raises(ConfigError, match="final_answer"):
        runner.output_type = Count

    assert runner.run("go").output == "plain"


@pytest.mark.parametrize("streamed", [False, True])
def test_beside_tools_the_answer_is_asked_for_as_a_tool(serve, streamed):
    server = serve(calls(("ping", {})), calls(("final_answer", {"n": 2})))

    run = play(streamed, output_type=Count)

    assert (run.output, run.ran, run.messages[-1].role) == (Count(2), ["ping"], "tool")
    assert "response_format" not in server.requests[0]
    assert server.requests[0]["tools"][-1]["function"]["parameters"]["required"] == ["n"]


def test_beside_tools_an_answer_in_text_is_taken_too(serve):
    serve('<think>{"n": 1}</think>{"n": 2}')

    assert play(output_type=Count).output == Count(2)


def test_an_answer_made_before_the_other_calls_are_back_is_not_taken(serve):
    serve(calls(("final_answer", {"n": 1}), ("ping", {})), calls(("final_answer", {"n": 2})))

    run = play(output_type=Count)

    assert (run.output, run.ran) == (Count(2), ["ping"])


def test_without_tools_a_response_format_is_sent(serve):
    server = serve('{"n": 2}', responds(said('{"n": 2}')))

    for api in ("chat", "responses"):
        assert AgentRunner(OpenAIModel("m", api=api), output_type=SCHEMA).run("go").output == {"n": 2}

    assert server.requests[0]["response_format"]["json_schema"]["schema"] == SCHEMA
    assert server.requests[1]["text"]["format"]["schema"] == SCHEMA
    assert not any("tools" in each for each in server.requests)


@pytest.mark.parametrize(
    "error", [refusal(400, "response_format is unavailable"), refusal(422), refusal(500, "failed to parse grammar")]
)
def test_a_refused_response_format_is_done_without(serve, error):
    server = serve(error, '{"n": 2}')

    assert AgentRunner(OpenAIModel("m"), output_type=SCHEMA).run("go").output == {"n": 2}
    assert "response_format" not in server.requests[1]
    assert '"minimum"' in server.requests[1]["messages"][0]["content"]


def test_errors_go_back_twice_with_the_task_intact(serve):
    server = serve(calls(("final_answer", {"n": 0})), "two", calls(("final_answer", {"n": 2})))

    assert play(output_type=SCHEMA).output == {"n": 2}
    messages = server.requests[2]["messages"]
    assert messages[:2] == server.requests[0]["messages"]
    assert "at least 1" in messages[3]["content"]
    assert "JSON" in messages[5]["content"]


@pytest.mark.parametrize(
    "reply",
    [
        *("", "two", "{}", "[]", '{"n": 2', '{"n": 2.5}', '{"n": true}', '{"n": NaN}', '{"n": 1, "n": 2}'),
        '{"n": 1} {"n": 2}',
        '```json\n{"n": 1}\n```\nor\n```json\n{"n": 2}\n```',
        ToolCall("final_answer", '{"n": 2'),
    ],
)
def test_after_two_repairs_the_run_stops_with_no_output(reply):
    result = answer(SCHEMA, *[reply] * 4)

    assert (result.stop_reason, result.output, len(result.turns)) == ("invalid_output", None, 3)


@pytest.mark.parametrize(
    "schema, text",
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, '[1, "1"]'),
        ({"type": "object", "properties": {"a": {"type": "string"}}, "minProperties": 1}, '{"a": null}'),
        ({"type": "object", "properties": {"a": {"type": "string"}}, "anyOf": [{"required": ["a"]}]}, '{"a": null}'),
        ({"allOf": [{"minimum": 5}, {"type": "integer"}]}, '"1"'),
    ],
    ids=["uniqueItems", "minProperties", "required", "allOf"],
)
def test_conversion_never_yields_an_output_that_breaks_the_schema(schema, text):
    assert answer(schema, text, text, text).stop_reason == "invalid_output"


def test_a_cut_answer_is_no_output_even_if_it_parses(serve):
    serve({"content": "12", "finish": "length"})

    run = play(output_type=int)

    assert (run.stop_reason, run.output) == ("length", None)


@pytest.mark.parametrize(
    "keyword, value",
    [
        ("if", {}),
        ("contains", {}),
        ("patternProperties", {}),
        ("dependentRequired", {}),
        ("unevaluatedProperties", False),
        ("requried", ["n"]),
        ("required", True),
        ("type", "int"),
        ("format", "hostname"),
        ("pattern", "("),
        ("exclusiveMinimum", True),
        ("items", [{"type": "string"}]),
        ("$ref", "other.json"),
    ],
)
def test_a_keyword_that_is_not_enforced_is_refused_by_name(keyword, value):
    with pytest.raises(ConfigError) as caught:
        answer({"properties": {"deep": {"anyOf": [{keyword: value}]}}})

    assert keyword in str(caught.value)


def test_a_property_may_have_the_name_of_a_keyword():
    assert answer({"type": "object", "properties": {"if": {"const": {"then": 1}}}}, '{"if": {"then": 1}}').output


@pytest.mark.parametrize("reply, code, printed", [('{"n": "2"}', 0, '{"n": 2}\n'), ('{"n": 0}', 3, "")])
def test_the_command_line_prints_valid_json_or_nothing(serve, reply, code, printed):
    serve(reply)
    Path("schema.json").write_text(json.dumps(SCHEMA), "utf-8-sig")

    done = cli("run", "count them", "--schema", "schema.json")

    assert (done.returncode, done.stdout) == (code, printed)


def test_the_command_line_prints_a_typed_string_as_json(serve):
    serve('{"value": "yes"}')
    Path("schema.json").write_text('{"type": "string"}')

    assert cli("run", "say yes", "--schema", "schema.json").stdout == '"yes"\n'


@pytest.mark.parametrize("text", [None, "", "{", "[]", "true", '{"if": {}}'])
def test_a_bad_schema_file_is_named_before_the_model_is_asked(serve, text):
    server = serve("done")
    if text is not None:
        Path("schema.json").write_text(text)

    done = cli("run", "count them", "--schema", "schema.json")

    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert "schema.json" in done.stderr
