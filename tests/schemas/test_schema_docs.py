"""Descriptions from docstrings, and annotations that are postponed."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, TypedDict

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel, ToolCall, ToolRegistry

if TYPE_CHECKING:
    from sqlite3 import Connection

DOCSTRINGS = {
    "google": """Find a city.

    Args:
        name: Its name,
            as in: Paris.
        limit (int, optional): How many (at most): ten.

    Returns:
        name: Not a parameter.
    """,
    "google, tight": """Find a city.
    Arguments:
      name (dict(str, int)):
        Its name, as in: Paris.
      limit: How many (at most): ten.
    Raises:
      KeyError: Never.
    """,
    "google, keywords": """Find a city.

    Args:
        name: Its name, as in: Paris.

    Keyword Arguments:
        limit: How many (at most): ten.
    """,
    "google, roles": """Find a city.

    Args:
        name (:obj:`str`): Its name, as in: Paris.
        limit (`int`, *optional*): How many (at most): ten.
    """,
    "numpy": """Find a city.

    Parameters
    ----------
    name : str
        Its name,
        as in: Paris.
    limit
        How many (at most): ten.

    Returns
    -------
    name : str
        Not a parameter.
    """,
    "sphinx": """Find a city.

    :param name: Its name,
        as in: Paris.
    :type name: str
    :param dict[str, int] limit: How many (at most): ten.
    :returns: Not a parameter.
    """,
    "sphinx, synonyms": """Find a city.

    :parameter name: Its name, as in: Paris.
    :keyword limit: How many (at most): ten.
    """,
}


def offered(function):
    return ToolRegistry([function]).schemas()[0]["function"]


def documented(text):
    def find(name: str, limit: int = 10): ...

    find.__doc__ = text
    return offered(find)


def descriptions(schema):
    return {name: each.get("description") for name, each in schema["properties"].items()}


@pytest.mark.parametrize("style", DOCSTRINGS)
def test_a_docstring_describes_the_tool_and_its_parameters(style):
    found = documented(DOCSTRINGS[style])

    assert found["description"] == "Find a city."
    assert descriptions(found["parameters"]) == {"name": "Its name, as in: Paris.", "limit": "How many (at most): ten."}


@pytest.mark.parametrize(
    "text",
    [
        "Find.\n\nNever guess a name.\n\nArgs:\n    name: Its name.",
        "Find.\n\nArgs:\n    name: Its name.\n\nWarning:\n    Never guess a name.",
        "Find.\n\nParameters\n----------\nname : str\n    Its name.\n\nNotes\n-----\nNever guess a name.",
    ],
    ids=["prose", "google", "numpy"],
)
def test_advice_in_a_docstring_reaches_the_model(text):
    assert "Never guess a name." in documented(text)["description"]


def test_a_tool_without_a_docstring_gets_no_borrowed_one():
    class Finder:
        def __call__(self, name: str): ...

    assert documented(None)["description"] == offered(Finder())["description"] == ""


@dataclass
class Place:
    """Somewhere to go.

    Attributes:
        name: What it is called.
    """

    kind: ClassVar[str] = "place"
    name: str
    rank: Annotated[int, "From one."] = 1
    within: Place | None = None


class Trip(TypedDict):
    stops: list[Place]


def test_a_records_docstring_describes_its_fields():
    def visit(place: Place): ...

    schema = offered(visit)["parameters"]["properties"]["place"]

    assert schema["description"] == "Somewhere to go."
    assert descriptions(schema) == {"name": "What it is called.", "rank": "From one.", "within": None}


def answer(function, **arguments):
    model = ScriptedModel([ToolCall(offered(function)["name"], arguments), "done"])
    return AgentRunner(model, [function]).run("go").messages[2].content


def test_postponed_annotations_are_resolved():
    def travel(trip: Trip):
        return trip["stops"][0].within.name

    assert answer(travel, trip={"stops": [{"name": "a", "within": {"name": "b"}}]}) == "b"


def test_annotations_that_the_model_never_sees_need_not_resolve():
    def query(db: Connection, n: int) -> Connection:
        return n + 1

    assert answer(functools.partial(query, db=None), n="1") == "2"
    with pytest.raises(ConfigError, match=r"query.*db.*Connection"):
        offered(query)


def test_a_local_type_that_the_function_uses_is_found():
    class Mode(enum.Enum):
        FAST = "fast"

    def go(mode: Mode):
        return mode is Mode.FAST

    assert answer(go, mode="fast") == "true"


class Car:
    class Gear(enum.Enum):
        LOW = "low"

    def shift(self, gear: Gear):
        return gear.name


def test_a_method_can_name_a_type_of_its_own_class():
    assert answer(Car().shift, gear="low") == "LOW"
