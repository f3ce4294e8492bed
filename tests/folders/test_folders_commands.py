"""The commands `init` and `check`."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import REPO, Raw, calls, cli, write_agent


def able(request):
    """A model that calls the tool that it is offered."""
    if not request.get("tools"):
        return "OK"
    return "42" if request["messages"][-1]["role"] == "tool" else calls((request["tools"][0]["function"]["name"], {}))


def test_init_writes_a_folder_that_runs():
    Path("app").mkdir()

    done = cli("init", "Scout", "--project", "app")

    assert (done.returncode, done.stdout) == (0, "")
    assert "run Scout Hello --model echo --project app" in done.stderr
    assert cli("run", "Scout", "Hello", "--model", "echo", "--project", "app").stdout == "Hello\n"


@pytest.mark.parametrize("name", ["Taken", "../Out", "a/b", "two words", "", "*", "shell", "x" * 300])
def test_init_refuses_a_name_that_is_taken_or_unusable(name):
    write_agent("Taken", "Mine.")
    before = sorted(Path().rglob("*"))

    assert cli("init", name).returncode == 2
    assert sorted(Path().rglob("*")) == before
    assert Path("agents_config/Taken/prompt.md").read_text() == "Mine."


def test_check_reports_agents_servers_and_each_model_once(serve):
    server = serve(able)
    Path("mcp_servers").mkdir()
    shutil.copy(REPO / "mcp_servers/words_mcp_server.py", "mcp_servers")
    write_agent("A", model="small", tools=["words"])
    write_agent("B", model="small")
    write_agent("C", model="large")

    done = cli("check")

    assert done.returncode == 0
    for line in ["agent A: count_words", "agent B", "server words: count_words", "model small", "model large"]:
        assert re.search(f"(?m)^ok +{line}", done.stdout)
    assert [request["model"] for request in server.requests] == ["small", "small", "large"]


def test_check_lists_only_the_tools_that_the_user_gave():
    write_agent("A", tools=["list_dir"], strategy_name="default")

    assert "agent A: list_dir\n" in cli("check", "--model", "echo").stdout


def test_check_goes_on_past_every_failure():
    write_agent("Bad", tools=["nothing"])
    write_agent("Good")
    Path("mcp_servers").mkdir()
    Path("mcp_servers/exits_mcp_server.py").write_text("raise SystemExit('no token')")
    Path("mcp_servers/empty_tools.py").write_text("")
    dies = {"command": sys.executable, "args": ["-Sc", "raise SystemExit('no database')"]}
    Path("mcp_servers/all.json").write_text(json.dumps({"mcpServers": {"dies": dies}}))

    done = cli("check", "--model", "echo")

    assert done.returncode == 2
    for line in ["FAIL +agent Bad", "ok +agent Good", "FAIL .*exits_mcp_server.*no token", "FAIL .*empty_tools"]:
        assert re.search(f"(?m)^{line}", done.stdout)
    assert re.search("(?s)FAIL +server dies.*no database.*model echo", done.stdout)


@pytest.mark.parametrize(
    ("reply", "words"),
    [("I only talk.", "did not call a tool"), (Raw({"error": {"message": "bad key"}}, 401), "bad key")],
)
def test_check_fails_on_a_model_that_cannot_do_the_job(serve, reply, words):
    serve(reply)

    done = cli("check")

    assert done.returncode == 1
    assert re.search(f"FAIL +model.*{words}", done.stdout)


def test_check_says_when_it_found_no_agents():
    done = cli("check", "--model", "echo")

    assert "agents_config" in done.stdout + done.stderr
