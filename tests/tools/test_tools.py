"""Which callables can be tools, and what the model hears from them."""

import dataclasses
import datetime
import functools
import json
from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel, Tool, ToolCall, ToolError, ToolRegistry, tool


def greet(name: str, greeting: str = "hello") -> str:
    """Greet someone."""
    return f"{greeting} {name}"


def offered(function):
    return ToolRegistry([function]).schemas()[0]["function"]


def answer(function, arguments=None, name=None):
    model = ScriptedModel([ToolCall(name or offered(function)["name"], arguments), "done"])
    assert AgentRunner(model, [function]).run("go").output == "done"
    return model.requests[1].messages[-1].content


def test_a_registry_gives_chat_completions_entries():
    properties = {"name": {"type": "string"}, "greeting": {"type": "string", "default": "hello"}}
    parameters = {"type": "object", "properties": properties, "required": ["name"], "additionalProperties": False}

    assert json.loads(json.dumps(ToolRegistry([greet]).schemas())) == [
        {"type": "function", "function": {"name": "greet", "description": "Greet someone.", "parameters": parameters}}
    ]


def test_a_registrys_entries_are_a_plain_list_of_the_callers_own():
    registry = ToolRegistry([greet])

    entries = registry.schemas()
    entries.clear()

    assert type(entries) is list
    assert len(registry.schemas()) == 1


def test_a_decorated_function_stays_callable_and_takes_its_options():
    @tool(name="twice", description="Doubles.", needs_approval=True, sequential=True)
    def double(n: int):
        return 2 * n

    (found,) = ToolRegistry([double])

    assert (double(2), double.__name__) == (4, "double")
    assert (found.name, found.description, found.needs_approval, found.sequential) == ("twice", "Doubles.", True, True)


def test_one_function_can_be_two_tools():
    def ping():
        return "pong"

    assert [each.name for each in ToolRegistry([tool(name="a")(ping), tool(name="b")(ping)])] == ["a", "b"]


class Greeter:
    def method(self, name: str):
        return greet(name)

    @tool(name="renamed")
    def decorated(self, name: str):
        return greet(name)

    @classmethod
    def of_class(cls, name: str):
        return greet(name)

    @tool
    @staticmethod
    def static(name: str):
        return greet(name)

    async def __call__(self, name: str):
        return greet(name)


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def with_client(client: Greeter, name: str):
    return client.method(name)


@pytest.mark.parametrize(
    "function",
    [
        Greeter().method,
        Greeter().decorated,
        Greeter.of_class,
        Greeter.static,
        Greeter(),
        tool(name="bound")(Greeter().method),
        tool(name="anonymous")(lambda name, /: greet(name)),
        logged(Greeter().method),
        functools.cache(Greeter().method),
        functools.partial(greet, greeting="hello"),
        functools.partial(with_client, Greeter()),
        functools.partial(with_client, client=Greeter()),
        tool(name="partial")(functools.partial(with_client, client=Greeter())),
        logged(functools.update_wrapper(functools.partial(with_client, client=Greeter()), with_client)),
        functools.update_wrapper(functools.partial(with_client, Greeter()), with_client),
    ],
)
def test_any_callable_is_a_tool_that_shows_only_its_open_parameters(function):
    assert list(offered(function)["parameters"]["properties"]) == ["name"]
    assert answer(function, {"name": "ada"}) == "hello ada"


def test_a_wrapped_partial_hides_its_bound_keywords():
    function = logged(functools.partial(greet, greeting="secret"))

    assert "secret" not in json.dumps(offered(tool(name="greet")(function)))


def test_the_model_cannot_override_a_bound_keyword():
    def query(user: str, **filters: int):
        return [user, filters]

    bound = functools.partial(query, user="ada")

    assert answer(bound, {"age": "3"}) == '["ada",{"age":3}]'
    assert answer(bound, {"user": 1}).startswith("error:")
    assert answer(functools.partial(greet, greeting="hi"), {"name": "a", "greeting": "x"}).startswith("error:")


def test_parameters_may_be_named_like_schema_keywords():
    def post(title: str, type: str, properties: int, required: bool, self: str, function: str, default: str = "d"):
        return [title, type, properties, required, self, function, default]

    given = {"title": "t", "type": "y", "properties": 1, "required": True, "self": "s", "function": "f"}

    assert list(offered(post)["parameters"]["properties"]) == [*given, "default"]
    assert json.loads(answer(post, given)) == [*given.values(), "d"]


def test_a_tool_can_be_made_from_a_schema():
    schema = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}
    double = Tool("double", "Doubles.", schema, lambda n: 2 * n)

    assert answer(double, {"n": "4"}) == "8"
    assert "at least 1" in answer(double, {"n": 0})


def test_registries_nest_and_take_the_same_function_twice():
    assert [each.name for each in ToolRegistry([greet, ToolRegistry([greet, Greeter().method])])] == ["greet", "method"]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ToolRegistry([greet, tool(name="greet")(lambda: 1)]), "two tools.*greet"),
        (lambda: ToolRegistry([lambda: 1]), "name="),
        (lambda: ToolRegistry([tool(name="has space")(lambda: 1)]), "has space"),
        (lambda: ToolRegistry(["greet"]), "greet"),
        (lambda: ToolRegistry([{"type": "function"}]), "no tool"),
        (lambda: tool("greet"), "name="),
        (lambda: tool(sequental=True), "sequential"),
    ],
)
def test_a_wrong_registration_says_how_to_do_it(make, words):
    with pytest.raises(ConfigError, match=words):
        make()


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("gret", {}, ["gret", "greet"]),
        ("", {}, ["greet"]),
        ("greet", {}, ["name", "required"]),
        ("greet", {"name": "a", "greting": "b"}, ["greting", "greeting"]),
        ("greet", {"name": [], "greeting": {}}, ["name: expected string", "greeting: expected string"]),
        ("greet", '{"name": "a', ["JSON", "again"]),
        ("greet", "[1]", ["object", "again"]),
    ],
)
def test_a_wrong_call_is_told_how_to_do_better(name, arguments, words):
    result = AgentRunner(ScriptedModel([ToolCall(name, arguments), "done"]), [greet]).run("go")
    said = result.messages[2].content

    assert result.output == "done"
    assert said.startswith("error:") and all(word in said for word in words)


class Unprintable(Exception):
    def __str__(self):
        return self.never_set


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("city"), "KeyError: 'city'"),
        (ToolError("try later"), "error: try later"),
        (SystemExit(2), "SystemExit"),
        (StopIteration(), "StopIteration"),
        (IndexError("far"), "far"),
        (Unprintable(), "Unprintable"),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_tools_exception_goes_to_the_model(error, words):
    def fail():
        raise error

    said = answer(fail)

    assert said.startswith("error:") and words in said


@dataclasses.dataclass
class Visit:
    day: datetime.date
    path: Path


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("é\n", "é\n"),
        (None, "ok"),
        (False, "false"),
        (b"bytes", "bytes"),
        ("\ud83d", "\ufffd"),
        ({"a": (1, {2})}, '{"a":[1,[2]]}'),
        ([float("nan")], '["nan"]'),
        (iter("ab"), '["a","b"]'),
        (Visit(datetime.date(2024, 2, 29), Path("a")), '{"day":"2024-02-29","path":"a"}'),
    ],
    ids=lambda each: type(each).__name__,
)
def test_a_result_reaches_the_model_as_text_or_json(value, text):
    assert answer(tool(name="give")(lambda: value)) == text


def test_an_async_generator_is_read_like_a_plain_one():
    async def count():
        yield 1
        yield 2

    assert answer(count) == "[1,2]"


def test_a_result_that_holds_itself_is_an_error():
    endless = []
    endless.append(endless)

    assert answer(tool(name="give")(lambda: endless)).startswith("error:")


def test_a_tool_that_changes_its_arguments_does_not_rewrite_the_history():
    def drain(rows: list, extra):
        rows[0].clear()
        extra["deep"].clear()

    model = ScriptedModel([ToolCall("drain", {"rows": [[1]], "extra": {"deep": [2]}}), "done"])

    result = AgentRunner(model, [drain]).run("go")

    assert result.turns[0].tool_calls[0].arguments == {"rows": [[1]], "extra": {"deep": [2]}}
