"""Python types as schemas, and arguments as Python types."""

import enum
import json
import random
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from datetime import date, datetime, time, timezone
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, TypedDict, TypeVar
from uuid import UUID

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel, ToolCall, ToolRegistry


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


@dataclass(frozen=True)
class Point:
    x: int
    y: float = 0.0


@dataclass
class Node:
    name: str
    children: list["Node"] = field(default_factory=list)


@dataclass
class Team:
    lead: "Person | None"


@dataclass
class Person:
    teams: list[Team]


@dataclass
class Even:
    n: InitVar[int]
    half: int = field(init=False)

    def __post_init__(self, n):
        if n % 2:
            raise ValueError("must be even")
        self.half = n // 2


class Film(TypedDict):
    title: str


class Dated(Film, total=False):
    day: date


class Pair(NamedTuple):
    left: int
    right: str = ""


T = TypeVar("T")


@dataclass
class Box(Generic[T]):
    item: T


ID = "12345678-1234-5678-1234-567812345678"


def taking(hint, got=None):
    def take(value):
        got.append(value)

    take.__annotations__ = {"value": hint}
    return take


def schema_of(hint):
    return json.loads(json.dumps(ToolRegistry([taking(hint)]).schemas()))[0]["function"]["parameters"]


def send(hint, value):
    """What the tool got, in a list, and what the model was told."""
    got, model = [], ScriptedModel([ToolCall("take", json.dumps({"value": value})), "done"])
    result = AgentRunner(model, [taking(hint, got)]).run("go")
    return got, result.messages[2].content


@pytest.mark.parametrize(
    ("hint", "expected"),
    [
        (bool, {"type": "boolean"}),
        (float, {"type": "number"}),
        (Any, {}),
        (Path, {"type": "string"}),
        (Literal["a", "b"], {"type": "string", "enum": ["a", "b"]}),
        (Level, {"type": "integer", "enum": [1, 2]}),
        (int | None, {"anyOf": [{"type": "integer"}, {"type": "null"}]}),
        (list[str], {"type": "array", "items": {"type": "string"}}),
        (datetime, {"type": "string", "format": "date-time"}),
        (UUID, {"type": "string", "format": "uuid"}),
        (Annotated[int, "How many."], {"type": "integer", "description": "How many."}),
        (Annotated[int, SimpleNamespace(ge=1)], {"type": "integer", "minimum": 1}),
    ],
)
def test_a_type_is_described_as_json_schema(hint, expected):
    assert schema_of(hint)["properties"]["value"] == expected


def test_a_recursive_type_refers_to_its_definition():
    schema = schema_of(Node)
    reference = schema["properties"]["value"]["properties"]["children"]["items"]["$ref"]

    assert schema["$defs"][reference.removeprefix("#/$defs/")]["required"] == ["name"]


ARRIVALS = [
    (str, '{"a": 1}', '{"a": 1}'),
    (str, "false", "false"),
    (str, 7, "7"),
    (bool, "false", False),
    (bool, "True", True),
    (int, "42", 42),
    (int, 3.0, 3),
    (int, str(2**70 + 1), 2**70 + 1),
    (float, 2, 2.0),
    (float, "1e-3", 0.001),
    (Any, "[1]", "[1]"),
    (NewType("Id", int), "1", 1),
    (Literal[1, True, None], True, True),
    (Literal[1, 2], "2", 2),
    (Colour, "red", Colour.RED),
    (Level, "2", Level.HIGH),
    (int | str, "1", "1"),
    (str | int, 1, 1),
    (str | None, "null", "null"),
    (int | None, "null", None),
    (int | bool, True, True),
    (int | float, 2.5, 2.5),
    (list[int] | str, "[1]", "[1]"),
    (Point | Node, {"name": "n"}, Node("n")),
    (list[int], '[1, "2"]', [1, 2]),
    (list, [1, "a"], [1, "a"]),
    (Sequence[Colour], ["blue"], [Colour.BLUE]),
    (tuple[int, str], ["1", "a"], (1, "a")),
    (tuple[int, ...], [1, 2, 3], (1, 2, 3)),
    (set[int], [1, "2"], {1, 2}),
    (frozenset[Point], [{"x": 1}], frozenset([Point(1)])),
    (dict, '{"a": 1}', {"a": 1}),
    (dict[int, bool], {"1": "true"}, {1: True}),
    (Mapping[Colour, float], {"red": 1}, {Colour.RED: 1.0}),
    (dict[Level, str], {"1": "a"}, {Level.LOW: "a"}),
    (dict[date, int], {"2024-02-29": 1}, {date(2024, 2, 29): 1}),
    (Point, '{"x": "1"}', Point(1)),
    (Point, {"x": 1, "y": None}, Point(1)),
    (Node, {"name": "a", "children": [{"name": 1}]}, Node("a", [Node("1")])),
    (Team, {"lead": {"teams": [{"lead": None}]}}, Team(Person([Team(None)]))),
    (Even, {"n": 4}, Even(4)),
    (Dated, {"title": "t"}, {"title": "t"}),
    (Dated, {"title": "t", "day": "2024-02-29"}, {"title": "t", "day": date(2024, 2, 29)}),
    (Pair, {"left": 1}, Pair(1)),
    (Path, "a/b", Path("a/b")),
    (UUID, ID, UUID(ID)),
    (Decimal, "0.10", Decimal("0.10")),
    (time, "09:30", time(9, 30)),
    (datetime, "2024-02-29T09:30:00Z", datetime(2024, 2, 29, 9, 30, tzinfo=timezone.utc)),
    (datetime, "2024-02-29T09:30:00.5", datetime(2024, 2, 29, 9, 30, 0, 500_000)),
    (list[Annotated[Colour, "A colour."]] | None, ["red"], [Colour.RED]),
]


@pytest.mark.parametrize(("hint", "given", "expected"), ARRIVALS, ids=[f"{h}-{g}" for h, g, _ in ARRIVALS])
def test_an_argument_arrives_as_the_declared_type(hint, given, expected):
    got, said = send(hint, given)

    assert repr(got) == repr([expected]), said


REFUSALS = [
    (int, 1.5, "integer"),
    (int, True, "integer"),
    (int, "", "integer"),
    (int, None, "integer"),
    (int, 1e30, "integer"),
    (int, "9007199254740993.0", "integer"),
    (float, "NaN", "number"),
    (float, 2**53 + 1, "digits"),
    (bool, "no", "boolean"),
    (bool, 2, "boolean"),
    (str, None, "string"),
    (str, {"a": 1}, "string"),
    (Literal[1], True, "integer"),
    (Colour, "green", "blue"),
    (list[str], "abc", "array"),
    (list[Point], [{"x": 1}, {"x": "a"}], "value[1].x"),
    (tuple[int, int], [1], "2"),
    (tuple[int, int], [1, 2, 3], "2"),
    (dict[int, str], {"a": "b"}, "integer"),
    (dict[int, str], {"1": "a", "1.0": "b"}, "value"),
    (Point, {"x": 1, "z": 2}, "z"),
    (Dated, {}, "title"),
    (Even, {"n": 3}, "must be even"),
    (date, "2023-02-29", "date"),
    (date, "2024-02-29T10:00:00", "date"),
    (UUID, "1234", "uuid"),
    (Decimal, "abc", "abc"),
    (Annotated[int | None, SimpleNamespace(le=5)], "6", "at most 5"),
]


@pytest.mark.parametrize(("hint", "given", "words"), REFUSALS, ids=[f"{h}-{g}" for h, g, _ in REFUSALS])
def test_an_argument_that_would_lose_something_is_refused(hint, given, words):
    got, said = send(hint, given)

    assert got == []
    assert said.startswith("error:") and words in said


def test_a_flood_of_wrong_items_gets_a_short_error():
    got, said = send(list[int], ["x" * 500] * 500)

    assert got == [] and len(said) < 3000


CHECKED = []


@dataclass
class Leaf:
    def __post_init__(self):
        CHECKED.append(self)
        raise ValueError("a bad leaf")


@dataclass
class Minus:
    of: "Minus | Root | Leaf"


@dataclass
class Root:
    of: "Minus | Root | Leaf"


def test_a_wrong_value_deep_in_a_recursive_union_is_not_checked_exponentially_often():
    value = {}
    for _ in range(9):
        value = {"of": value}

    assert send(Minus, value)[0] == []
    assert len(CHECKED) < 100


class Socket:
    pass


@dataclass
class Holder:
    inner: Socket


@pytest.mark.parametrize(
    ("hint", "name"),
    [
        (Socket, "Socket"),
        (list[Socket | None], "Socket"),
        (Holder, "inner.*Socket"),
        (complex, "complex"),
        (Box[Socket], "item.*Socket"),
        (Callable[[int], int], "Callable"),
        (type[int], "type"),
        ("Missing", "Missing"),
        ("not a type", "not a type"),
        (dict[str], ""),
        (set[Node], ""),
        (dict[Point, int], ""),
    ],
    ids=str,
)
def test_a_type_that_cannot_be_described_fails_at_registration_by_name(hint, name):
    with pytest.raises(ConfigError, match=f"take.*value.*{name}"):
        ToolRegistry([taking(hint)])


def test_what_this_pythons_typing_offers_is_understood():
    names, cases = dict(vars(typing), __name__=__name__), [("Optional[List[int]]", ["1"], [1])]
    if sys.version_info >= (3, 11):
        exec("class Marked(TypedDict):\n a: Required[int]\n b: NotRequired[Annotated[int, 'B.']]", names)
        cases += [("Marked", {"a": "1"}, {"a": 1})]
    if sys.version_info >= (3, 12):
        exec("type Nest = int | list[Nest]", names)
        cases += [("Nest", [1, ["2"]], [1, [2]])]

    for source, given, expected in cases:
        assert send(eval(source, names), given) == ([expected], "ok")


def sample(rng, depth):
    """A random type, a value of it as JSON, and the same as it should arrive."""
    n = rng.randint(-(10**20), 10**20)
    if not depth:
        text = rng.choice(["", "1", "null", "[1]", '"q"', "é\n🔥"])
        leaves = [(int, n, n), (int, str(n), n), (str, text, text), (bool, "false", False), (float, n / 7, n / 7)]
        return rng.choice([*leaves, (Colour, "red", Colour.RED), (UUID, ID, UUID(ID)), (Point, {"x": n}, Point(n))])
    (hint, given, value), (hint2, given2, value2) = sample(rng, depth - 1), sample(rng, rng.randrange(depth))
    return rng.choice(
        [
            (list[hint], [given, given], [value, value]),
            (list[hint], json.dumps([given]), [value]),
            (dict[str, hint], {"k": given}, {"k": value}),
            (tuple[hint, hint2], [given, given2], (value, value2)),
            (hint | None, given, value),
            (Annotated[hint, "About."], given, value),
            (TypedDict("Row", {"title": hint}), {"title": given}, {"title": value}),
        ]
    )


def test_random_nested_types_arrive_whole_as_arguments_and_as_answers():
    rng = random.Random(1)
    for _ in range(100):
        hint, given, value = sample(rng, rng.randint(1, 4))
        answer = AgentRunner(ScriptedModel([json.dumps([given])]), output_type=list[hint]).run("go").output

        assert repr(send(hint, given)[0]) == repr(answer) == repr([value]), hint
