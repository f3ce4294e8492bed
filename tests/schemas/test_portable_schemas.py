"""Any schema that an MCP server lists is offered in a form that model servers take."""

import json
import random
import re

import pytest

from prometheus import AgentRunner, ModelError, OpenAIModel
from support import calls
from support.mcp_clients import connected, offered
from support.messages_api import error, says, text
from support.wire_formats import refusal, responds, said

LETTERS = {"type": "string", "pattern": r"^\p{L}+$"}
NUMBER = {"type": "integer"}


def listing(*schemas):
    return connected("json", tools=[{"name": f"t{n}", "inputSchema": each} for n, each in enumerate(schemas)])


def portable(schema):
    with listing(schema) as server:
        return offered(server)["t0"]["parameters"]


def needs(**properties):
    return {"properties": properties, "required": list(properties)}


def objections(schema):
    """What a strict model server would refuse."""
    written = json.dumps(schema)
    references = re.findall(r'"\$ref": "(.*?)"', written)
    return [
        *(schema.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}),
        *re.findall(r'"pattern": "[^"]*(?:\\p\{|\(\?[=!<])', written),
        *(each for each in references if each.removeprefix("#/$defs/") not in schema.get("$defs", ())),
    ]


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf"])
def test_a_choice_at_the_top_becomes_one_object_that_explains_it(keyword):
    found = portable({keyword: [needs(repo=NUMBER, id=NUMBER), needs(repo=NUMBER, title=NUMBER)]})

    assert objections(found) == []
    assert list(found["properties"]) == ["repo", "id", "title"]
    assert found["required"] == ["repo"]
    assert re.search("id.*title", found["description"])


def test_all_the_parts_of_an_intersection_stay_required():
    assert portable({"allOf": [needs(a=NUMBER), needs(b=NUMBER)]}) == {"type": "object", **needs(a=NUMBER, b=NUMBER)}


def test_a_tag_keeps_the_values_of_all_its_branches():
    found = portable({"oneOf": [needs(kind={"const": "cat"}), needs(kind={"const": "dog"})]})

    assert found["properties"]["kind"] == {"anyOf": [{"const": "cat"}, {"const": "dog"}]}


@pytest.mark.parametrize("pattern", [r"^\p{L}+$", r"\P{N}", "^(?!-)", "(?<=a)b", r"\u{1F525}"])
def test_a_pattern_that_servers_refuse_is_told_in_words(pattern):
    found = portable(needs(a={"description": "A name.", "pattern": pattern}))["properties"]["a"]

    assert list(found) == ["description"]
    assert found["description"].startswith("A name.") and pattern in found["description"]


def test_an_ordinary_pattern_and_properties_named_like_keywords_are_kept():
    schema = {"type": "object", **needs(pattern={"pattern": r"^(?:a|\d)+$"}, oneOf=NUMBER, definitions=NUMBER)}

    assert portable(schema) == schema


@pytest.mark.parametrize("reference", ["#/$defs/Missing", "other.json#/a", "urn:example:far"])
def test_a_reference_that_leads_nowhere_allows_anything(reference):
    assert portable(needs(a={"$ref": reference, "title": "A"}))["properties"] == {"a": {"title": "A"}}


def test_a_branch_in_the_style_of_an_old_draft_does_not_cost_the_tool():
    assert "a" in portable({"anyOf": [{"properties": {"a": NUMBER}, "required": True}]})["properties"]


PLACES = {
    "properties": lambda inner: {"type": "object", "properties": {"a": inner}},
    "items": lambda inner: {"type": "array", "items": inner},
    "anyOf": lambda inner: {"anyOf": [inner, {"type": "null"}]},
    "allOf": lambda inner: {"allOf": [inner]},
    "additionalProperties": lambda inner: {"additionalProperties": inner},
    "prefixItems": lambda inner: {"prefixItems": [inner]},
    "a list of items": lambda inner: {"type": "array", "items": [inner]},
    "patternProperties": lambda inner: {"patternProperties": {"^x": inner}},
    "contains": lambda inner: {"contains": inner},
    "then": lambda inner: {"if": NUMBER, "then": inner},
    "dependentSchemas": lambda inner: {"dependentSchemas": {"a": inner}},
}
LEAVES = [
    NUMBER,
    LETTERS,
    True,
    {"$ref": "#"},
    {"$ref": "#/$defs/Missing"},
    {"$ref": "#/$defs/Name"},
    {"$ref": "#/$defs/Name", "pattern": "^(?!-)"},
    {"$ref": "#/$defs/Tree"},
]
DEFINITIONS = {"Name": LETTERS, "Tree": {"properties": {"name": LETTERS, "child": {"$ref": "#/$defs/Tree"}}}}


def random_schema(pick):
    def form():
        inner = pick.choice(LEAVES)
        for place in pick.choices(list(PLACES.values()), k=pick.randint(0, 3)):
            inner = place(inner)
        return inner

    def branch():
        return needs(**{name: form() for name in pick.sample("abcd", pick.randint(0, 2))})

    choices = {
        keyword: [branch(), branch()] for keyword in pick.sample(["oneOf", "anyOf", "allOf"], pick.randint(0, 2))
    }
    return {**branch(), **choices, "$defs": DEFINITIONS}


@pytest.mark.parametrize("seed", range(2))
def test_random_schemas_are_offered_with_all_their_arguments_and_nothing_to_object_to(seed):
    pick = random.Random(seed)
    schemas = [random_schema(pick) for _ in range(60)]

    with listing(*schemas) as server:
        found = [each["parameters"] for each in offered(server).values()]

    for schema, form in zip(schemas, found, strict=True):
        branches = [schema, *schema.get("oneOf", ()), *schema.get("anyOf", ()), *schema.get("allOf", ())]
        assert objections(form) == [], schema
        assert set(form["properties"]) == {name for each in branches for name in each["properties"]}
        assert set(schema["required"]) <= set(form["required"])


# -- When the model's server refuses even that

ODD = needs(size={"type": "integer", "multipleOf": 7})


def picky(complaint, answer):
    return lambda asked: complaint if '"multipleOf":' in json.dumps(asked["tools"]) else answer(asked)


@pytest.mark.parametrize(
    ("api", "complaint"),
    [
        ("chat", refusal(400, "Invalid schema for function 't1': 'multipleOf' is not permitted.")),
        ("chat", refusal(400, "Invalid schema", param="tools[1].function.parameters")),
        ("chat", refusal(400, "Unknown name at 'tools[0].function_declarations[1].parameters.properties[0].value'")),
        ("responses", refusal(400, "Invalid schema for function 't1'")),
        ("messages", error(400, "invalid_request_error", "tools.1.custom.input_schema: JSON schema is invalid.")),
    ],
    ids=["by name", "by param", "by declaration", "responses", "messages"],
)
def test_a_refused_schema_is_told_in_words_and_the_other_tools_keep_theirs(serve, api, complaint):
    answers = {"chat": lambda asked: "done", "responses": responds(said("done")), "messages": says(text("done"))}
    model = serve(picky(complaint, answers[api]))

    with listing(needs(a={"minimum": 1}), ODD) as server:
        runner = AgentRunner(OpenAIModel("m", api=api), [server])
        assert [runner.run("go").output for _ in range(2)] == ["done", "done"]

    sound, odd = (json.dumps(each) for each in model.requests[-1]["tools"])
    assert '"minimum": 1' in sound
    assert '"size"' in odd and "multipleOf" in odd
    assert len(model.requests) == 3


def test_a_schema_that_is_refused_without_naming_its_tool_does_not_break_the_run(serve):
    serve(picky(refusal(400, "JSON schema conversion failed: Unrecognized schema"), lambda asked: "done"))

    with listing(needs(a=NUMBER), ODD) as server:
        result = AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert (result.error, result.output) == (None, "done")


def test_a_tool_whose_schema_was_refused_can_still_be_called(serve):
    serve(refusal(400, "Invalid schema for function 't0'"), calls(("t0", {"size": 7})), "done")

    with listing(ODD) as server:
        AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert server.mock.seen("tools/call")[0].message["params"]["arguments"] == {"size": 7}


def test_a_server_that_refuses_every_form_ends_the_run_in_its_own_words(serve):
    model = serve(refusal(400, "Invalid schema for function 't0'"))

    with listing(ODD) as server, pytest.raises(ModelError, match="Invalid schema"):
        AgentRunner(OpenAIModel("m"), [server]).run("go")

    assert len(model.requests) == 2
