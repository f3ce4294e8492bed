"""The agents and servers that come with the project."""

import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import EchoModel, ScriptedModel, ToolCall, load_agents
from support import REPO, calls, cli, write_agent

REVIEW = {
    "summary": "One.",
    "findings": [{"path": "a.py", "line": 1, "severity": "high", "problem": "It divides by 0."}],
}


@pytest.fixture(autouse=True)
def state_outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("PYTHON", sys.executable)


def test_echo_agent_answers_without_a_model():
    done = cli("run", "EchoAgent", 'say "é"', "--model", "echo", "--project", REPO)

    assert (done.returncode, json.loads(done.stdout), done.stderr) == (0, {"content": 'say "é"'}, "")


def test_reviewer_reads_the_workspace_and_gives_typed_findings(serve):
    Path("a.py").write_text("1 / 0")
    vague = {**REVIEW, "findings": [{**REVIEW["findings"][0], "severity": "dire"}]}
    server = serve(calls(("read_file", {"path": "a.py"})), json.dumps(vague), json.dumps(REVIEW))

    done = cli("run", "Reviewer", "Review a.py", "--project", REPO, "--read-only")

    assert (done.returncode, json.loads(done.stdout)) == (0, REVIEW)
    assert "1 / 0" in server.requests[1]["messages"][-1]["content"]


def test_planner_delegates_and_finishes_its_plan(serve):
    def plan(checked):
        return {"content": "Not ready.", "plan": [{"step_name": "review", "checked": checked}]}

    delegate = calls(("Reviewer", {"inputs": "a.py"}))
    server = serve(json.dumps(plan(False)), delegate, json.dumps(REVIEW), json.dumps(plan(True)))

    done = cli("run", "Planner", "Can we release?", "--project", REPO)

    assert (done.returncode, json.loads(done.stdout)) == (0, plan(True))
    assert json.loads(server.requests[-1]["messages"][-1]["content"]) == REVIEW


@pytest.mark.parametrize(
    ("source", "call", "result"),
    [
        ("calendar_tools", ToolCall("days_between", {"start": "2024-02-28", "end": "2024-03-01"}), "2"),
        ("calendar_tools", ToolCall("today", {}), r'"?\d{4}-\d\d-\d\d"?'),
        ("words", ToolCall("count_words", {"text": "one two three"}), "3"),
        ("words-from-json", ToolCall("count_words", {"text": "één"}), "1"),
    ],
)
def test_each_kind_of_server_file_works_offline(tmp_path, source, call, result):
    write_agent("A", tools=[source])

    with load_agents(REPO, tmp_path / "agents_config", model=ScriptedModel([call, "done"]))["A"] as runner:
        assert re.fullmatch(result, runner.run("go").messages[-2].content)


def test_check_passes_on_the_examples():
    done = cli("check", "--model", "echo", "--project", REPO)

    assert (done.returncode, done.stderr) == (0, "")
    assert re.findall(r"(?m)^ok +agent (\w+)", done.stdout) == ["EchoAgent", "Planner", "Reviewer"]
    assert len(re.findall("(?m)^ok +server", done.stdout)) == 3


def test_a_loaded_agent_can_be_sent_to_another_process():
    runner = load_agents(REPO, model=EchoModel())["EchoAgent"]
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).run('hi').output.content)"

    done = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(runner), capture_output=True, cwd=REPO)

    assert (done.stdout.strip(), done.stderr) == (b"hi", b"")
