"""Each way of installing gives commands that work outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import urllib.request
import zipfile
from pathlib import Path

import pytest
from places import NODE, POETRY, VENV

import prometheus
from support import REPO, SCRIPT, until, write_agent

VERSION = prometheus.__version__


def run(*command, cwd=None, **variables):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")} | variables
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    left_out = [line.rstrip("/") for line in (REPO / ".gitignore").read_text().splitlines()]
    return shutil.copytree(REPO, folder, ignore=shutil.ignore_patterns(".git", *left_out))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A source archive, and the wheel made from that."""
    project = copy_project(tmp_path_factory.mktemp("build") / "project")
    run(sys.executable, "-m", "build", project)
    (archive,), (wheel,) = project.glob("dist/*.tar.gz"), project.glob("dist/*.whl")
    return archive, wheel


@pytest.fixture(scope="module", params=["folder", "wheel", "git"])
def commands(request, tmp_path_factory):
    """The bin folder of a new environment. What it was installed from is gone."""
    home = tmp_path_factory.mktemp(request.param)
    source = project = copy_project(home / "project")
    if request.param == "wheel":
        source = shutil.copy(request.getfixturevalue("built")[1], project)
    elif request.param == "git":
        git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        for step in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
            run(*git, *step, cwd=project)
        source = f"git+{project.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", home / "venv")
    run(sys.executable, "-m", "pip", "--python", home / "venv/bin/python", "install", source)
    shutil.rmtree(project)
    return home / "venv/bin"


def test_installing_brings_nothing_else(commands):
    listed = run(sys.executable, "-m", "pip", "--python", commands / "python", "list", "--format", "freeze")

    assert listed.replace("_", "-").split() == [f"prometheus-agent=={VERSION}"]


def test_prometheus_works_as_a_command_and_as_a_library(commands):
    program = "from prometheus import *; print(AgentRunner(EchoModel()).run('hi').output)"

    assert run(commands / "prometheus", "run", "--model", "echo", "hi") == "hi\n"
    assert VERSION in run(commands / "prometheus", "--version")
    assert run(commands / "python", "-m", "prometheus", "run", "--model", "echo", "hi") == "hi\n"
    assert run(commands / "python", "-c", program) == "hi\n"


def test_run_agent_runs_an_agent_of_the_current_folder(commands):
    write_agent("Parrot")

    assert run(commands / "run_agent", "Parrot", "hi", "--model", "echo") == "hi\n"


def test_a_command_s_exit_code_reaches_the_shell(commands):
    done = subprocess.run([commands / "run_agent", "Nobody", "hi", "--model", "echo"], capture_output=True, text=True)

    assert (done.returncode, done.stdout) == (2, "")
    assert "Nobody" in done.stderr and "Traceback" not in done.stderr


def test_run_server_serves_the_agents_of_the_current_folder(commands, tmp_path):
    write_agent("Parrot")
    log = tmp_path / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [commands / "run_server", "--port", "0", "--model", "echo"],
            env={**os.environ, "PROMETHEUS_TOKEN": "a-token-for-this-test"},
            stdout=output,
            stderr=output,
        )
    try:
        address = until(lambda: re.search(r"(http://127\.0\.0\.1:\d+)\D", log.read_text()), 60)[1]
        headers = {"Content-Type": "application/json", "Authorization": "Bearer a-token-for-this-test"}
        job = urllib.request.Request(f"{address}/Parrot/run", b'{"prompt": "hi", "wait": true}', headers)
        with urllib.request.urlopen(job, timeout=60) as answer:
            assert json.load(answer)["output"] == "hi"
    finally:
        server.kill()
        server.wait()


def test_the_wheel_holds_the_one_file_unchanged_its_marker_for_types_and_its_licence(built):
    with zipfile.ZipFile(built[1]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert names == {"prometheus.py", "prometheus/py.typed"}
        assert wheel.read("prometheus.py") == (built[1].parent.parent / "prometheus.py").read_bytes()
        assert any(name.endswith("/LICENSE") for name in wheel.namelist())


def test_the_source_archive_holds_the_manual_and_the_examples_that_it_runs(built):
    with tarfile.open(built[0]) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}

    assert names >= {"README.md", "LICENSE", "agents_config/EchoAgent/config.json", "mcp_servers/README.md"}
    assert "docs/recipes.md" in names


APPLICATION = """
from dataclasses import dataclass
from typing import Generic, TypeVar
from prometheus import AgentRunner, EchoModel, RunResult

T = TypeVar("T")

@dataclass
class Bill:
    total: int

@dataclass
class Page(Generic[T]):
    items: list[T]

runner = AgentRunner(EchoModel(), output_type=Bill, timeout=5)
result: RunResult[Bill] = runner.run("go", session="ada")
print(result.output.total + 1, result.stop_reason == "completed")
print(runner.run("go").output.totl)  # wrong
print(runner.resume("last").output.totl)  # wrong
print(next(runner.map(["go"])).output.totl)  # wrong
if runner.run("go").stop_reason == "complete":  # wrong
    pass

text = AgentRunner(EchoModel(), system_prompt=lambda: "Be brief.").run("go").output
print(text.upper())
print(text.total)  # wrong

page = AgentRunner(EchoModel(), output_type=Page[Bill]).run("go").output
print(page.items[0].total)
print(page.items[0].totl)  # wrong
print(AgentRunner(EchoModel(), output_type=list[Bill]).run("go").output[0].totl)  # wrong
print(AgentRunner(EchoModel(), output_type={"type": "object"}).run("go").output["anything"])

async def main() -> None:
    print((await runner.arun("go")).output.totl)  # wrong
    async for event in runner.astream("go"):
        print(event.type)
"""
WRONG_LINES = {number for number, line in enumerate(APPLICATION.splitlines(), 1) if line.endswith("# wrong")}


def mypy(python):
    return [sys.executable, "-m", "mypy", "--strict", "--python-executable", python]


def pyright(python):
    """Its own program, without the launcher that looks for updates. It compares literals only if it is strict."""
    Path("pyrightconfig.json").write_text('{"typeCheckingMode": "strict"}')
    (program,) = VENV.glob("lib/*/site-packages/pyright/dist/index.js")
    return [NODE / "node", program, "--pythonpath", python]


def flagged_by(command):
    """The places of the errors that a type checker finds in the application, and its whole report."""
    Path("app.py").write_text(APPLICATION)
    done = subprocess.run([*command, "app.py"], capture_output=True, text=True, timeout=600)
    places = re.findall(r"(\w+\.py):(\d+):(?:\d+ -)? error", done.stdout)
    return {(name, int(number)) for name, number in places}, done.stdout + done.stderr


@pytest.mark.parametrize("checker", [mypy, pyright])
@pytest.mark.parametrize("commands", ["wheel"], indirect=True)
def test_a_type_checker_finds_just_the_mistakes_with_the_installed_package(commands, checker):
    places, report = flagged_by(checker(commands / "python"))

    assert places == {("app.py", number) for number in WRONG_LINES}, report


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_type_checker_finds_just_the_mistakes_with_the_vendored_file(checker):
    shutil.copy(SCRIPT, ".")

    places, report = flagged_by(checker(sys.executable))

    assert places == {("app.py", number) for number in WRONG_LINES}, report


@pytest.fixture(scope="module")
def poetry(tmp_path_factory):
    """Runs poetry in a copy of the project, after `poetry install`."""
    home = tmp_path_factory.mktemp("poetry")
    project = copy_project(home / "project")
    settings = {f"POETRY_{kind}_DIR": str(home / kind.lower()) for kind in ("CACHE", "CONFIG", "DATA")}

    def command(*args):
        return run(POETRY / "bin/poetry", *args, cwd=project, POETRY_KEYRING_ENABLED="false", **settings)

    command("install")
    return command


def test_poetry_runs_the_command(poetry):
    assert poetry("run", "prometheus", "run", "--model", "echo", "hi") == "hi\n"


def test_poetry_runs_the_tests(poetry):
    assert " passed" in poetry("run", "pytest")
