"""Real pydantic models as parameters, answers and plans; and our validator against `jsonschema`."""

import enum
import json
import pickle
import random
from datetime import date
from typing import Annotated, Generic, Literal, TypeVar

import jsonschema
import pydantic
import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, PositiveInt, RootModel, field_validator
from pydantic.alias_generators import to_camel

from prometheus import AgentRunner, ConfigError, ScriptedModel, ToolCall, ToolRegistry

T = TypeVar("T")


class Colour(enum.Enum):
    RED = "red"


class Item(BaseModel):
    title: str = Field(description="Its name.")
    count: int = Field(1, ge=1)

    @field_validator("title")
    @classmethod
    def is_quiet(cls, title):
        if title.isupper():
            raise ValueError("no shouting")
        return title


class Tree(BaseModel):
    item: Item
    children: list["Tree"] = []


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    day: date
    colour: Colour


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Page(BaseModel, Generic[T]):
    rows: list[T]


class Camel(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)
    full_name: str


@pydantic.dataclasses.dataclass
class Sized:
    size: int = Field(gt=0)


def taking(hint, got):
    def take(value):
        got.append(value)

    take.__annotations__ = {"value": hint}
    return take


def call(function, **arguments):
    model = ScriptedModel([ToolCall(function.__name__, arguments), "done"])
    return AgentRunner(model, [function]).run("go").messages[2].content


def answer(output_type, *values, **options):
    model = ScriptedModel([json.dumps(each) for each in values])
    return AgentRunner(model, output_type=output_type, max_turns=len(values), **options).run("go")


CASES = [
    (Item, {"title": "a"}, Item(title="a")),
    (list[Item] | None, [{"title": "a", "count": 2}], [Item(title="a", count=2)]),
    (
        Tree,
        {"item": {"title": "a"}, "children": [{"item": {"title": "b"}}]},
        Tree(item=Item(title="a"), children=[Tree(item=Item(title="b"))]),
    ),
    (Strict, {"day": "2024-02-29", "colour": "red"}, Strict(day=date(2024, 2, 29), colour=Colour.RED)),
    (Home, {"pet": {"kind": "dog"}}, Home(pet=Dog(kind="dog"))),
    (Cat | Dog, {"kind": "dog"}, Dog(kind="dog")),
    (Item | str, '{"title": "a"}', '{"title": "a"}'),
    (Page[int], {"rows": [1]}, Page[int](rows=[1])),
    (Camel, {"fullName": "a"}, Camel(fullName="a")),
    (RootModel[list[int]], [1], RootModel[list[int]]([1])),
    (RootModel[str], "plain", RootModel[str]("plain")),
    (Sized, {"size": 1}, Sized(1)),
    (PositiveInt, 1, 1),
]


@pytest.mark.parametrize(("hint", "given", "expected"), CASES, ids=[str(case[0]) for case in CASES])
def test_a_model_works_as_a_parameter_and_as_an_answer(hint, given, expected):
    got = []
    take = taking(hint, got)
    schema = json.loads(json.dumps(ToolRegistry([take]).schemas()))[0]["function"]["parameters"]

    jsonschema.validate({"value": given}, schema)
    assert (call(take, value=given), got) == ("ok", [expected])
    assert answer(hint, given).output == expected


@pytest.mark.parametrize(
    ("hint", "given", "words"),
    [
        (Item, {"title": "LOUD"}, "no shouting"),
        (Item, {"title": "a", "count": 0}, "count"),
        (Tree, {"item": {"title": "a"}, "children": [{}]}, "children.0.item"),
        (Sized, {"size": 0}, "size"),
        (PositiveInt, 0, "more than 0"),
        (Annotated[str, Field(pattern="^a", max_length=3)], "b", "^a"),
        (Annotated[list[int] | None, Field(min_length=1)], [], "at least 1"),
    ],
)
def test_constraints_and_validators_speak_to_the_model(hint, given, words):
    said = call(taking(hint, []), value=given)

    assert said.startswith("error:") and words in said


def test_a_validator_in_annotated_is_run_or_refused_but_never_ignored():
    def even(n):
        if n % 2:
            raise ValueError("must be even")
        return n

    try:
        said = call(taking(Annotated[int, AfterValidator(even)], []), value=3)
    except ConfigError as error:
        said = f"error: {error}"

    assert said.startswith("error:")


def test_a_field_as_a_default_gives_the_default_the_bounds_and_the_description():
    def search(query: str = Field(description="What to find."), limit: int = Field(5, le=10)):
        return [query, limit]

    schema = ToolRegistry([search]).schemas()[0]["function"]["parameters"]

    assert call(search, query="a") == '["a",5]'
    assert call(search, query="a", limit=11).startswith("error:")
    assert (schema["required"], schema["properties"]["query"]["description"]) == (["query"], "What to find.")


def test_a_model_that_has_no_schema_fails_at_registration():
    class Odd(BaseModel):
        model_config = ConfigDict(arbitrary_types_allowed=True)
        source: random.Random

    with pytest.raises(ConfigError, match="value"):
        ToolRegistry([taking(Odd, [])])
    with pytest.raises(ConfigError, match="output_type"):
        answer(Odd, {})


def test_a_model_that_a_tool_returns_is_sent_as_json():
    def give():
        return [Strict(day=date(2024, 2, 29), colour=Colour.RED)]

    assert json.loads(call(give)) == [{"day": "2024-02-29", "colour": "red"}]


def test_an_answer_that_a_validator_refuses_is_repaired():
    result = answer(Item, {"title": "LOUD"}, {"title": "soft"})

    assert result.output == Item(title="soft")
    assert "no shouting" in result.messages[-2].content


class Step(BaseModel):
    step_name: str
    owner: str = "me"


class Planned(Item):
    plan: list[Step] = Field(default_factory=list, max_length=2, description="Two steps at most.")


class CamelStep(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True)
    step_name: str
    checked: bool = False


class CamelPlanned(Item):
    plan: list[CamelStep]


def plan(*checks):
    return {"title": "t", "plan": [{"step_name": str(n), "checked": each} for n, each in enumerate(checks)]}


@pytest.mark.parametrize("declared", [Item, Planned, CamelPlanned])
def test_a_model_gets_a_plan(declared):
    result = answer(declared, plan(False), plan(True), strategy="plan_watcher")

    assert isinstance(result.output, declared) and result.output.plan[0].checked
    assert pickle.loads(pickle.dumps(result.output)) == result.output


def test_a_plan_that_is_extended_keeps_its_constraints_and_description():
    result = answer(Planned, plan(True, True, True), strategy="default")

    assert result.stop_reason != "completed"
    assert "Two steps at most." in result.messages[0].content


SCALARS = [None, True, False, 0, 1, 2, -3, 1.0, 2.5, 10, "", "a", "ab", "1", "2", "true", "null", "[1]", "é🔥"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 1)
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in rng.sample("abc", rng.randrange(4))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    sizes = "minLength maxLength minItems maxItems minProperties maxProperties".split()
    bounds = "minimum maximum exclusiveMinimum exclusiveMaximum".split()
    makers = [
        *[lambda: {"type": rng.choice(TYPES)}] * 4,
        lambda: {"type": rng.sample(TYPES, 2)},
        lambda: {"enum": [random_value(rng, 1) for _ in range(4)]},
        lambda: {"const": random_value(rng, 1)},
        lambda: {rng.choice(sizes): rng.randrange(3)},
        lambda: {rng.choice(bounds): rng.choice([0, 1, 2.5])},
        lambda: {"multipleOf": rng.choice([2, 0.5])},
        lambda: {"pattern": rng.choice(["^a", "b$", "[0-9]"])},
        lambda: {"uniqueItems": True},
        lambda: {"required": rng.sample("abc", 1)},
    ]
    nesting = [
        lambda: {rng.choice(["items", "additionalProperties", "propertyNames", "not"]): inner()},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf", "prefixItems"]): [inner(), inner()]},
        lambda: {"properties": {key: inner() for key in rng.sample("abc", 2)}},
        lambda: {"items": {"$ref": "#/$defs/root"}},
    ]
    chosen = rng.choices(makers + nesting * 3 * bool(depth), k=rng.randint(1, 3))
    return {key: value for make in chosen for key, value in make().items()}


@pytest.fixture(scope="module")
def verdicts():
    """For seeded schemas and values: the reference's test, the value, and our run's result."""
    rng, found = random.Random(7), []
    for _ in range(600):
        schema = {"$defs": {"root": random_schema(rng)}, "$ref": "#/$defs/root"}
        reference = jsonschema.Draft202012Validator(schema)
        found += [(reference, value, answer(schema, value)) for value in (random_value(rng) for _ in range(12))]
    return found


def test_what_jsonschema_accepts_we_accept_unchanged(verdicts):
    valid = [each for each in verdicts if each[0].is_valid(each[1])]
    wrong = [
        (reference.schema, value, result.output)
        for reference, value, result in valid
        if (result.stop_reason, result.output) != ("completed", value)
    ]

    assert len(valid) > 1000
    assert sorted(wrong, key=lambda each: len(str(each)))[:5] == []


def test_what_we_hand_over_jsonschema_accepts(verdicts):
    wrong = [
        (reference.schema, value, result.output)
        for reference, value, result in verdicts
        if result.stop_reason == "completed" and not reference.is_valid(result.output)
    ]

    assert sorted(wrong, key=lambda each: len(str(each)))[:5] == []


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1, "1"]),
        ({"type": "object", "properties": {"a": {"type": "string"}}, "minProperties": 1}, {"a": None}),
        ({"properties": {"a": {"type": "string"}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": None}),
    ],
)
def test_a_conversion_cannot_slip_a_value_past_a_constraint(schema, value):
    assert answer(schema, value).stop_reason != "completed"
