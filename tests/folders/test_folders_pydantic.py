"""A return_type.py that was written for pydantic, on a Python that lacks it."""

import json
import sys
import types

import pytest

from prometheus import ConfigError, PrometheusError, ScriptedModel, load_agents
from support import cli, write_agent

HEAD = "from typing import *\nfrom pydantic import BaseModel, Field\n"
TRIP = """
class Leg(BaseModel):
    town: str = Field(..., description="Where it ends.")
    hours: int | None = None

class Route(BaseModel):
    legs: List[Leg] = Field(default_factory=list)
    tags: list[str] = []

class Answer(Route):
    content: str
    pace: Literal["slow", "fast"] = Field(default="slow")
"""


@pytest.fixture(autouse=True)
def without_pydantic(monkeypatch):
    monkeypatch.setitem(sys.modules, "pydantic", None)


def agent(source, *answers, head=HEAD):
    (write_agent("A", return_type="Answer") / "return_type.py").write_text(head + source)
    return load_agents(model=ScriptedModel([json.dumps(each) for each in answers]))["A"]


def with_field(line, *answers):
    return agent(f"class Answer(BaseModel):\n    {line}\n", *answers)


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_inheritance_nesting_and_defaults_work(future):
    runner = agent(TRIP, {"content": "a", "legs": [{"town": "Ely"}], "extra": 1}, head=future + HEAD)

    output = runner.run("go").output

    whole = {"legs": [{"town": "Ely", "hours": None}], "tags": [], "content": "a", "pace": "slow"}
    assert output.legs[0].town == "Ely"
    assert output.model_dump() == json.loads(output.model_dump_json()) == whole
    assert type(output).model_validate(whole) == output


def test_answers_share_no_default():
    runner = agent(TRIP, {"content": "a"}, {"content": "b"})

    runner.run("go").output.tags.append("changed")

    assert runner.run("go").output.tags == []


def test_the_model_is_shown_descriptions_and_what_is_required(serve):
    server = serve('{"content": "a"}')
    agent(TRIP)

    assert cli("run", "A", "go").returncode == 0
    assert "Where it ends." in json.dumps(server.requests[0])


@pytest.mark.parametrize(
    ("line", "bad", "good"),
    [
        ("x: int = Field(ge=1)", 0, 1),
        ("x: int = Field(5, gt=0)", 0, 1),
        ("x: float = Field(le=1)", 1.5, 1),
        ("x: Optional[int] = Field(None, lt=0)", 0, -1),
        ("x: int | str = Field(ge=1)", 0, 1),
        ("x: int = Field(multiple_of=5)", 7, 10),
        ("x: str = Field(min_length=2)", "a", "ab"),
        ("x: List[int] = Field(default_factory=list, max_length=1)", [1, 2], [1]),
        ("x: Dict[str, int] = Field(min_length=1)", {}, {"a": 1}),
        ("x: str = Field(pattern='^a+$')", "b", "aa"),
        ("x: Annotated[int, Field(ge=1)]", 0, 1),
        ("x: List[Annotated[str, Field(max_length=1)]]", ["ab"], ["a"]),
        ("x: Annotated[int, Field(ge=1)] = Field(le=5)", 0, 1),
        ("x: Literal['a', 'bb'] = Field(min_length=2)", "a", "bb"),
        ("x: Any = Field(ge=1)", 0, 1),
    ],
    ids=str,
)
def test_a_constraint_is_never_ignored(line, bad, good):
    try:
        runner = with_field(line, {"x": bad}, {"x": good})
    except ConfigError:
        assert any(kind in line for kind in ("Any", "Literal", "int | str"))  # Those may be refused instead.
    else:
        assert runner.run("go").output.x == good


def test_a_constraint_holds_when_a_file_makes_the_model_itself():
    answer = with_field("x: int = Field(ge=1)").output_type

    with pytest.raises((ValueError, PrometheusError), match="x"):
        answer(x=0)


def test_the_older_method_names_work_or_say_to_install_pydantic():
    output = with_field("x: int", {"x": 1}).run("go").output

    try:
        assert output.dict() == {"x": 1}
    except (AttributeError, ConfigError) as error:
        assert "install pydantic" in str(error)


@pytest.mark.parametrize("field", ["Field(default=3)", "Field(default_factory=lambda: 3)"])
def test_a_default_inside_annotated_is_a_default(field):
    assert with_field(f"x: Annotated[int, {field}]", {}, {"x": 0}).run("go").output.x == 3


def test_a_subclass_can_make_a_field_required_again():
    runner = agent("class Base(BaseModel):\n    x: int = 1\nclass Answer(Base):\n    x: int\n", {}, {"x": 2})

    assert runner.run("go").output.x == 2


def test_a_model_can_hold_itself():
    source = "class Answer(BaseModel):\n    parts: List['Answer'] = []\nAnswer.model_rebuild()\n"

    try:
        assert agent(source, {"parts": [{}]}).run("go").output.parts[0].parts == []
    except ConfigError as error:
        assert "install pydantic" in str(error)


@pytest.mark.parametrize(
    "source",
    [
        "from pydantic import field_validator",
        "from pydantic import ConfigDict, EmailStr",
        "from pydantic.dataclasses import dataclass",
        "import pydantic\npydantic.conint(ge=1)",
        "class Answer(BaseModel):\n    x: int = Field(alias='y')",
        "class Answer(BaseModel):\n    x: int = Field(strict=True)",
        "class Answer(BaseModel, extra='forbid'):\n    x: int",
        "class Answer(BaseModel):\n    model_config = {'extra': 'forbid'}",
        "class Answer(BaseModel):\n    class Config:\n        extra = 'forbid'",
        "class Answer(BaseModel):\n    def model_post_init(self, context): ...",
    ],
)
def test_anything_beyond_the_stand_in_says_to_install_pydantic(source):
    with pytest.raises(ConfigError, match=r"return_type\.py, line \d.*install pydantic"):
        agent(source)


def test_no_stand_in_is_left_among_the_modules():
    before = set(sys.modules)

    agent("import agents.mcp\n" + TRIP)

    assert sys.modules["pydantic"] is None
    assert [name for name in set(sys.modules) - before if name.startswith(("pydantic", "agents"))] == []


def test_an_installed_pydantic_is_used(monkeypatch):
    installed = types.ModuleType("pydantic")
    installed.__spec__, installed.Marker = types.__spec__, list[int]
    monkeypatch.setitem(sys.modules, "pydantic", installed)

    assert agent("from pydantic import Marker as Answer", head="").output_type is installed.Marker
