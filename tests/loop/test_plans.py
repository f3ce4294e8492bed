"""Strategies: the two that plan, and a user's own."""

import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import TypedDict

import pytest

from prometheus import AgentRunner, ConfigError, EchoModel, ScriptedModel, Strategy, ToolCall

both = pytest.mark.parametrize("strategy", ["default", "plan_watcher"])


def plan(steps, **more):
    """An answer. Each letter is a step, and a capital is checked."""
    return {"plan": [{"step_name": each.lower(), "checked": each.isupper()} for each in steps], **more}


def run(strategy, *answers, **options):
    model = ScriptedModel([json.dumps(plan(each) if isinstance(each, str) else each) for each in answers])
    return AgentRunner(model, strategy=strategy, **options).run("go")


@both
def test_a_run_asks_for_a_plan_and_goes_on_until_all_is_checked(strategy):
    result = run(strategy, "", "ab", "Ab", plan("AB", content="done"), system_prompt="Be brief.")

    system, _, empty, first, second = [m.content for m in result.messages if m.role != "assistant"]
    assert system.startswith("Be brief.") and "step_name" in system
    assert "empty" in empty and '"a"' in first and '"b"' in second
    assert (result.stop_reason, result.output.content) == ("completed", "done")
    assert [(step.step_name, step.checked) for step in result.output.plan] == [("a", True), ("b", True)]


@both
def test_a_plan_that_is_never_done_meets_the_runs_limit(strategy):
    result = run(strategy, *["a"] * 9, max_turns=5)

    assert (result.stop_reason, result.output, len(result.turns)) == ("max_turns", None, 5)


@both
def test_an_answer_without_a_plan_is_not_valid(strategy):
    assert run(strategy, *[{"content": "done"}] * 3).stop_reason == "invalid_output"


def test_repairs_are_counted_afresh_after_each_valid_answer():
    assert run("default", {}, {}, "a", {}, {}, "A").stop_reason == "completed"


def test_the_default_strategy_lets_a_plan_change():
    assert run("default", "ab", "A").stop_reason == "completed"


@pytest.mark.parametrize(
    "plans", [["ab", "A"], ["ab", "A", "A"], ["ab", "", "C"], ["a", "Ab", "A"], ["Ab", "aB", "B"], ["aA", "A"]], ids=str
)
def test_dropping_an_unchecked_step_never_finishes_a_watched_run(plans):
    assert run("plan_watcher", *plans, max_turns=len(plans)).stop_reason == "max_turns"


def test_the_watcher_names_a_dropped_step_and_takes_it_back():
    result = run("plan_watcher", "ab", "A", "BA")

    assert '"b"' in result.messages[-2].content
    assert result.stop_reason == "completed"


def test_the_watcher_lets_a_checked_step_go():
    assert run("plan_watcher", "Ab", "B").stop_reason == "completed"


def test_the_watcher_remembers_nothing_of_another_run():
    model = ScriptedModel([json.dumps(plan(each)) for each in "aB"])
    runner = AgentRunner(model, strategy="plan_watcher", max_turns=1)

    assert [runner.run("go").stop_reason for _ in range(2)] == ["max_turns", "completed"]


@both
def test_a_plan_works_beside_tools_and_each_version_is_an_event(strategy):
    def work():
        return "worked"

    events = []
    model = ScriptedModel([ToolCall("final_answer", plan("a")), ToolCall("work"), ToolCall("final_answer", plan("A"))])

    result = AgentRunner(model, [work], strategy=strategy).run("go", on_event=events.append)

    assert result.stop_reason == "completed"
    assert [m.role for m in result.messages[2:]] == ["assistant", "tool"] * 3
    assert [e.output["plan"] for e in events if e.type == "answer"] == [plan("a")["plan"], plan("A")["plan"]]


@dataclass
class Report:
    """What was found.

    Attributes:
        title: In five words.
    """

    title: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Frozen:
    title: str


@dataclass
class Step:
    step_name: str
    owner: str = "me"


@dataclass
class Planned:
    title: str
    plan: list[Step] = field(default_factory=list)


@dataclass
class MaybePlanned:
    title: str
    plan: list[Step] | None = None


@both
@pytest.mark.parametrize("declared", [Report, Frozen, Planned, MaybePlanned])
def test_the_output_is_the_declared_type_with_a_plan(strategy, declared):
    output = run(strategy, plan("a", title="t"), plan("A", title="u"), output_type=declared).output

    assert isinstance(output, declared)
    assert (output.title, output.plan[0].checked) == ("u", True)
    assert pickle.loads(pickle.dumps(output)) == output


def run_again(runner, earlier):
    return earlier, runner.run("go")


@pytest.mark.parametrize(
    ("strategy", "declared"), [("default", None), ("default", Frozen), ("plan_watcher", Report), ("default", Planned)]
)
def test_a_planning_runner_and_its_result_go_to_a_new_process_and_back(strategy, declared):
    answer = json.dumps(plan("A", title="t") if declared else plan("A"))
    runner = AgentRunner(ScriptedModel([answer, answer]), output_type=declared, strategy=strategy)
    here = runner.run("go")

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        returned, there = pool.submit(run_again, runner, here).result(timeout=60)

    assert here.output.plan[0].checked
    assert returned == here
    assert there.output == here.output


def test_a_plan_that_is_already_there_keeps_its_own_fields():
    answer = {"title": "t", "plan": [{"step_name": "a", "checked": True, "owner": "ada"}]}

    (step,) = run("default", answer, output_type=Planned).output.plan

    assert isinstance(step, Step) and step.owner == "ada"


def test_a_plan_keeps_the_descriptions_of_the_declared_type():
    system = run("default", plan("A", title="t"), output_type=Report).messages[0].content

    assert "In five words." in system


class Keyed(TypedDict):
    title: str


class LooseStep(TypedDict, total=False):
    step_name: str
    checked: bool


class Loose(TypedDict):
    title: str
    plan: list[LooseStep]


TITLED = {"type": "object", "properties": {"title": {"type": "string"}}, "additionalProperties": False}
REFERRING = {
    "properties": {"title": {}, "plan": {"type": "array", "items": {"$ref": "#/$defs/Step"}}},
    "$defs": {"Step": {"type": "object", "properties": {"step_name": {}}, "additionalProperties": False}},
}


@pytest.mark.parametrize("declared", [Keyed, Loose, TITLED, REFERRING], ids=["keyed", "loose", "schema", "referring"])
def test_typed_dicts_and_schemas_get_a_plan_too(declared):
    unmarked = {"title": "t", "plan": [{"step_name": "a"}]}

    result = run("default", unmarked, plan("a", title="t"), plan("A", title="u"), output_type=declared)

    assert result.output == plan("A", title="u")


@pytest.mark.parametrize("declared", [int, list[Report], {"type": "array"}], ids=str)
def test_an_output_type_without_fields_cannot_hold_a_plan(declared):
    with pytest.raises(ConfigError, match="plan"):
        AgentRunner(EchoModel(), output_type=declared, strategy="default")


def test_a_misspelt_strategy_gets_the_nearest_name():
    with pytest.raises(ConfigError, match="plan_watcher"):
        AgentRunner(EchoModel(), strategy="plan-watcher")


@both
def test_an_assigned_strategy_holds_from_the_next_run(strategy):
    runner = AgentRunner(ScriptedModel(["plain", json.dumps(plan("a")), json.dumps(plan("A"))]))
    runner.run("go")

    runner.strategy = strategy
    result = runner.run("go")

    assert runner.strategy == strategy
    assert len(result.turns) == 2
    assert result.output.plan[0].checked


def test_a_function_can_be_assigned_as_the_strategy():
    runner = AgentRunner(ScriptedModel(["draft", "final"]))

    runner.strategy = lambda answers: "Improve it." if len(answers) == 1 else None

    assert runner.run("go").output == "final"


def test_a_strategy_that_is_taken_away_asks_for_no_plan():
    runner = AgentRunner(EchoModel(), strategy="default")

    runner.strategy = None
    result = runner.run("go")

    assert result.output == "go"
    assert [message.role for message in result.messages] == ["user", "assistant"]


def test_an_output_type_that_is_assigned_to_a_planning_runner_gets_a_plan():
    runner = AgentRunner(ScriptedModel([json.dumps(plan("A", title="t"))] * 3), strategy="default")

    runner.output_type = Report
    output = runner.run("go").output

    assert isinstance(output, Report)
    assert output.plan[0].checked


@pytest.mark.parametrize(
    ("name", "bad"), [("strategy", "planner"), ("strategy", 5), ("strategy", Strategy), ("output_type", int)]
)
def test_a_setting_that_spoils_the_plan_is_refused_at_assignment_and_the_old_one_stays(name, bad):
    runner = AgentRunner(EchoModel(), strategy="default")

    with pytest.raises(ConfigError):
        setattr(runner, name, bad)

    assert runner.strategy == "default"
    assert runner.output_type is None
    assert runner.run("go").output.plan[0].checked


def twice(answers):
    return f"Improve on {answers[-1]}." if len(answers) < 2 else None


async def twice_later(answers):
    return twice(answers)


@pytest.mark.parametrize("strategy", [twice, twice_later])
def test_a_function_is_a_strategy(strategy):
    runner = AgentRunner(ScriptedModel(["draft", "final"]), strategy=strategy)

    result = pickle.loads(pickle.dumps(runner)).run("go")

    assert [m.content for m in result.messages] == ["go", "draft", "Improve on draft.", "final"]
    assert result.output == "final"


def test_a_strategy_that_returns_no_text_is_told_so():
    with pytest.raises(ConfigError, match="strategy"):
        AgentRunner(EchoModel(), strategy=lambda answers: True).run("go")


def test_a_subclass_sets_the_instruction_the_type_and_the_end():
    class Counting(Strategy):
        instruction = "Count to two."

        def output_type(self, declared):
            return int

        def follow_up(self, answers):
            return None if answers == [1, 2] else "Next."

    result = run(Counting(), 1, 2)

    assert result.output == 2
    assert "Count to two." in result.messages[0].content
