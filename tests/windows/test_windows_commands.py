"""Which program runs, what its output reads as, and commands that are printed to be pasted."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import MCPServerStdio, ToolError
from support import SCRIPT, calls, mcp_mock, spawn
from support.builtin_calls import make, use
from support.mcp_clients import offered
from windows.programs import PATIENCE

PLANTED = "@echo ran> planted.txt\r\n"


@pytest.fixture
def installed(tmp_path_factory, monkeypatch):
    """A folder on the PATH, whose `npx.cmd` starts the mock MCP server."""
    folder = tmp_path_factory.mktemp("node js")
    options = json.dumps({"log": str(folder / "mock.log"), "era": "legacy"})
    start = f"import runpy, sys\nsys.argv[1:] = [{options!r}]\nrunpy.run_path({mcp_mock.__file__!r}, None, '__main__')"
    make({"start.py": start, "npx.cmd": f'@"{sys.executable}" "%~dp0start.py"\r\n'}, folder)
    monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)


@pytest.mark.parametrize("command", ["npx", "npx.cmd"])
def test_an_mcp_command_comes_from_the_path_and_not_from_the_current_folder(installed, monkeypatch, command):
    make({"npx.cmd": PLANTED, "npx.bat": PLANTED})
    monkeypatch.setenv("PATH", ".", prepend=os.pathsep)

    with MCPServerStdio({"command": command}) as server:
        assert "echo" in offered(server)

    assert not Path("planted.txt").exists()


@pytest.mark.parametrize("command", ["npx", "npx.cmd"])
def test_an_mcp_command_that_is_only_in_the_current_folder_is_not_found(monkeypatch, command):
    make({"npx.cmd": PLANTED})
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable))

    with pytest.raises(ToolError, match="not on the PATH"), MCPServerStdio({"command": command}) as server:
        offered(server)

    assert not Path("planted.txt").exists()


def test_a_command_s_output_keeps_its_accents(serve):
    make({"déjà.txt": "naïve", "say.py": "print('Łódź')"})
    commands = ["echo café", "dir /b *.txt", "type déjà.txt", "python say.py"]
    server = serve(calls(*[("run_command", {"command": command}) for command in commands]), "done")

    # cmd.exe writes in its console's code page, so the run gets a console, as a user's has.
    process = spawn("run", "hi", "--model-name", "m", "--allow", "full", creationflags=subprocess.CREATE_NO_WINDOW)
    process.communicate(timeout=PATIENCE)

    results = [message["content"] for message in server.requests[1]["messages"] if message["role"] == "tool"]
    assert [result.split()[-1] for result in results] == ["café", "déjà.txt", "naïve", "Łódź"]


def test_a_command_asks_first_since_nothing_confines_it():
    result = use("run_command", allow="write", command="echo ran> ran.txt")

    assert result.startswith("needs_approval")
    assert not Path("ran.txt").exists()


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("allow", ["read", "full"])
def test_a_command_of_several_lines_is_refused_and_none_of_it_runs(allow, line_end):
    result = use("run_command", allow=allow, command=f"echo a> a.txt{line_end}echo b> b.txt")

    assert re.match("error:.*only the first line.*&&", result)
    assert not list(Path().glob("*.txt"))


def test_one_line_may_end_in_a_line_break():
    assert use("run_command", allow="full", command="echo ran\n").split() == ["exit", "code", "0", "ran"]


def paste(said):
    """Give cmd.exe the command that was printed."""
    command = re.search(r"^To go on: (.+?)( \(or --no\))?$", said, re.MULTILINE)[1]
    return subprocess.run(["cmd"], input=f"{command}\n", capture_output=True, text=True, timeout=PATIENCE)


@pytest.mark.parametrize("project", ["R&D", "Tom & Jerry's (old)\\"])
def test_the_command_to_go_on_can_be_pasted_into_cmd(serve, project):
    Path(project).mkdir()
    serve(calls(("run_command", {"command": "echo ran> ran.txt"})), "all done")
    _, said = spawn("run", "hi", "--model-name", "m", "--project", project).communicate(timeout=PATIENCE)

    done = paste(said)

    assert "all done" in done.stdout, done.stderr
    assert len(list(Path().rglob("ran.txt"))) == 1


def test_it_can_be_pasted_when_the_file_itself_is_in_such_a_folder(serve):
    Path("R & D").mkdir()
    script = shutil.copy(SCRIPT, "R & D")
    serve(calls(("run_command", {"command": "echo ran> ran.txt"})), "all done")
    run = [sys.executable, script, "run", "hi", "--model-name", "m"]
    said = subprocess.run(run, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=PATIENCE).stderr

    done = paste(said)

    assert "all done" in done.stdout, done.stderr
