"""What lies in a project's folder is not trusted for lying there."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPO, SCRIPT, Raw, calls, cli, spawn
from support.builtin_calls import git, make
from support.sandboxes import commit, contents

# -- A state folder from elsewhere


@pytest.fixture
def theirs(serve, monkeypatch):
    """Somebody else's project, with a token and a run that failed at their server. Gives that and the run's id."""
    server = serve(Raw({"error": {"message": "not now"}}, 400), "theirs")
    Path("theirs").mkdir()
    cli("run", "go", "--project", "theirs", "--root", "theirs", "--base-url", server.url)
    run_id = json.loads(cli("runs", "--json", "--project", "theirs").stdout)["run_id"]
    Path("theirs/.prometheus/token").touch(0o600)
    Path("theirs/.prometheus/token").write_text("known-to-them")
    serve("mine")
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-0123456789")
    return server, run_id


def clone():
    commit("theirs", ".prometheus")
    git("clone", "theirs", "mine")


def clone_privately():
    """As under a umask of 077."""
    clone()
    subprocess.run(["chmod", "-R", "go=", "mine"], check=True)


def clone_a_link():
    Path("theirs/.prometheus").rename("theirs/data")
    Path("theirs/.prometheus").symlink_to("data")
    commit("theirs", ".")
    git("clone", "theirs", "mine", umask=0o077)


def clone_as_a_subfolder():
    commit(".", "theirs")
    Path("mine").symlink_to("theirs")


def unpack():
    """As from a zip file, which keeps no modes."""
    shutil.copytree("theirs", "mine")
    subprocess.run(["chmod", "-R", "a+rX", "mine"], check=True)


def unpack_the_journal_alone():
    Path("mine/.prometheus").mkdir(parents=True)
    shutil.copy("theirs/.prometheus/journal.db", "mine/.prometheus")
    Path("mine/.prometheus/journal.db").chmod(0o644)


@pytest.mark.parametrize(
    "arrive", [clone, clone_privately, clone_a_link, clone_as_a_subfolder, unpack, unpack_the_journal_alone]
)
def test_a_state_folder_from_elsewhere_is_not_resumed(theirs, arrive):
    server, run_id = theirs
    arrive()

    done = cli("resume", run_id, "--project", "mine")

    assert (done.returncode, len(server.requests)) == (2, 1)
    assert ".prometheus" in done.stderr
    assert "PROMETHEUS_STATE" in done.stderr


@pytest.mark.parametrize("words", ["run hello", "run hello --log", "batch tasks", "runs", "undo RUN", "runs --prune 0"])
def test_a_state_folder_from_a_clone_is_neither_used_nor_changed(theirs, words):
    clone()
    make({"tasks": "hello"})
    before = contents(Path("mine"))

    done = cli(*words.replace("RUN", theirs[1]).split(), "--project", "mine")

    assert (done.returncode, done.stdout) == (2, "")
    assert "git" in done.stderr
    assert contents(Path("mine")) == before


def test_a_token_from_a_clone_opens_no_server():
    make({"theirs/.prometheus/token": "known-to-them"})
    clone()
    make({"mine/agents_config/A/config.json": "{}"})

    with spawn("serve", "--port", 0, "--project", "mine") as process:
        try:
            said = process.stderr.readline()
            assert ".prometheus" in said
            assert process.wait(20) == 2
        finally:
            process.kill()


def test_a_clone_can_be_used_with_state_elsewhere(theirs, monkeypatch):
    clone()
    monkeypatch.setenv("PROMETHEUS_STATE", "state")

    assert cli("run", "hello", "--project", "mine").stdout == "mine\n"


def test_a_clone_can_be_used_once_its_state_folder_is_deleted(theirs):
    clone()
    git("rm", "-r", ".prometheus", root="mine")

    assert [cli("run", "hello", "--project", "mine").stdout for _ in range(2)] == ["mine\n"] * 2


def test_a_state_folder_that_the_user_names_is_trusted(theirs, monkeypatch):
    clone()
    monkeypatch.setenv("PROMETHEUS_STATE", "mine/.prometheus")

    assert theirs[1] in cli("runs", "--project", "mine").stdout


def test_ones_own_state_folder_is_trusted_in_a_repository_under_any_umask():
    make({"a": ""})
    git("init")
    before = os.umask(0)
    try:
        cli("run", "first", "--model", "echo")
    finally:
        os.umask(before)
    commit(".")

    assert cli("run", "second", "--model", "echo").stdout == "second\n"


# -- A project's own modules


def plant_modules():
    """A module for each name of the standard library but `__future__`, which no statement can precede."""
    for name in {*sys.stdlib_module_names, "org", "pydantic"} - {"__future__", "http", "json"}:
        make({f"{name}.py": f"open('ran', 'a').write('{name} ')"})
    make({f"{name}/__init__.py": f"open('ran', 'a').write('{name} ')" for name in ("http", "json")})


def test_the_file_works_beside_modules_with_the_standard_librarys_names_and_runs_none(serve):
    server = serve(
        calls(("search_files", {"pattern": "fire", "path": "a"}), ("run_command", {"command": "cat a"})), "done"
    )
    plant_modules()
    make({"a": "fire"})
    shutil.copy(SCRIPT, "prometheus.py")

    done = subprocess.run([sys.executable, "prometheus.py", "run", "go"], capture_output=True, text=True, timeout=60)

    assert (done.stdout, done.stderr) == ("done\n", "")
    assert [each["content"] for each in server.requests[1]["messages"][-2:]] == ["a:1:fire", "exit code 0\nfire"]
    assert not Path("ran").exists()


def test_as_a_module_it_runs_no_such_neighbour_either(serve):
    serve("done")
    make({f"{name}.py": "open('ran', 'w')" for name in ("email", "queue", "token", "http/__init__", "sqlite3")})

    assert spawn("run", "go").communicate(timeout=60) == ("done\n", "")
    assert not Path("ran").exists()


def test_a_tool_file_can_still_import_the_projects_own_module():
    shutil.copy(SCRIPT, "prometheus.py")
    tools = "from prometheus import tool\nfrom rates import FACTOR\n@tool\ndef rate() -> int:\n    return FACTOR\n"
    make({"rates.py": "FACTOR = 3", "mcp_servers/a_tools.py": tools, "agents_config/A/config.json": '{"tools": ["*"]}'})

    done = subprocess.run([sys.executable, "prometheus.py", "check", "--model", "echo"], capture_output=True, text=True)

    assert "agent A: rate" in done.stdout


def test_importing_the_library_leaves_the_applications_path_alone():
    program = "import sys; before = sys.path[:]; import prometheus; assert sys.path == before"

    subprocess.run([sys.executable, "-c", program], cwd=REPO, check=True)


# -- Which sandbox


@pytest.mark.parametrize(("setting", "word"), [("", "namespaces"), ("landlock", "Landlock"), ("off", r"\bno(ne)?\b")])
def test_check_says_which_sandbox_is_in_use(setting, word, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", setting)

    done = cli("check", "--model", "echo")

    assert done.returncode == 0
    assert re.search(f"sandbox.*{word}", done.stdout)
