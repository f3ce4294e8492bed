"""The manual's recipes do what it says. Those that need other packages are in tests/interop."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from prometheus import AgentRunner, Journal, ModelError, ScriptedModel, ToolCall, ToolRegistry
from support import Raw, calls, chunk, stream
from support.recipes import RECIPES, recipe

FALLBACK = "Fall back to a second model"
GUARD = "Guard the calls of tools"
REPLAY = "Replay a run to test your tools"


@dataclass
class Bill:
    total: int


def price(item: str) -> int:
    return len(item)


@pytest.mark.parametrize("title", RECIPES)
def test_a_recipe_is_short_and_uses_no_private_name(title):
    lines = [line for line in RECIPES[title].splitlines() if line]

    assert len(lines) <= 15
    assert not re.search(r"\b_[a-zA-Z]", RECIPES[title])


def test_the_second_model_is_left_alone_while_the_first_works(serve):
    server = serve("fine")

    assert recipe(FALLBACK).runner.run("go").output == "fine"
    assert [request["model"] for request in server.requests] == ["large"]


@pytest.mark.parametrize("status", [404, 429, 503])
def test_the_second_model_answers_at_once_when_the_first_fails(serve, status):
    refusal = Raw({"error": {"message": "not now"}}, status)
    server = serve(lambda request: refusal if request["model"] == "large" else "fine")

    assert recipe(FALLBACK).runner.run("go").output == "fine"
    assert [request["model"] for request in server.requests] == ["large", "small"]


def test_a_listener_is_told_to_drop_the_text_of_a_model_that_broke_off(serve):
    serve(stream([chunk(content="Half of a long sentence")], cut=True), "Whole.")

    events = list(recipe(FALLBACK).runner.stream("go"))

    shown = "".join(event.get("text", "|") for event in events if event.type in ("text", "retry"))
    assert shown == "Half of a long sentence|Whole."
    assert events[0].model == "large"


def test_the_run_fails_when_both_models_do(serve):
    serve(Raw({"error": {"message": "not this one"}}, 400))

    with pytest.raises(ModelError, match="not this one"):
        recipe(FALLBACK).runner.run("go")


def test_the_guard_refuses_a_call(serve):
    serve(calls(("write_file", {"path": "uv.lock", "content": "x"})), "done")

    result = recipe(GUARD).runner.run("go")

    assert result.messages[-2].content == "error: Lock files are generated. Leave them alone."
    assert not Path("uv.lock").exists()


def test_the_guard_changes_a_call(serve):
    serve(calls(("write_file", {"path": "a.py", "content": "\tpass"})), "done")

    recipe(GUARD).runner.run("go")

    assert Path("a.py").read_text() == "    pass"


def test_the_guard_changes_a_result(serve):
    Path("note").write_text("Write to ada@example.invalid.")
    serve(calls(("read_file", {"path": "note"})), "done")

    assert "Write to [email]." in recipe(GUARD).runner.run("go").messages[-2].content


def test_a_guarded_tool_still_needs_its_approval(serve):
    serve(calls(("write_file", {"path": ".github/x", "content": ""})), "done")

    assert recipe(GUARD).runner.run("go").stop_reason == "needs_approval"


def test_the_guard_fits_a_function_of_one_s_own():
    tools = map(recipe(GUARD).guarded, ToolRegistry([price]))

    result = AgentRunner(ScriptedModel([ToolCall("price", {"item": "tea"}), "done"]), tools).run("go")

    assert result.messages[-2].content == "3"


def record(answer="done", **settings):
    model = ScriptedModel([[ToolCall("price", {"item": "tea"}), ToolCall("price", {"item": "cake"})], answer])
    with Journal("journal.db") as journal:
        return AgentRunner(model, [price], journal=journal, **settings).run("go").run_id


def test_a_replay_passes_with_the_same_tools():
    recipe(REPLAY).assert_replays("journal.db", record()[:4], [price])


def test_a_replay_passes_for_a_typed_run():
    run_id = record(ToolCall("final_answer", {"total": 7}), output_type=Bill)

    recipe(REPLAY).assert_replays("journal.db", run_id, [price], output_type=Bill)


def test_a_replay_notices_that_a_tool_has_changed():
    def price(item: str) -> int:
        return 99

    with pytest.raises(AssertionError, match=r"now give .*99"):
        recipe(REPLAY).assert_replays("journal.db", record(), [price])


def test_a_function_sends_the_model_back_until_it_is_satisfied(serve):
    server = serve("print(1", "print(1)")

    assert recipe("Go on until a function is satisfied").runner.run("go").output == "print(1)"
    assert "not valid Python" in server.requests[1]["messages"][-1]["content"]
