"""Following a run up, piped input, and the commands that say how to go on."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from support import Raw, calls, cli, write_agent
from support.builtin_calls import make

LOOK = calls(("list_dir", {"path": "."}))


@pytest.fixture(autouse=True)
def model_name(isolated, monkeypatch):
    monkeypatch.setenv("OPENAI_MODEL", "usual")


def said(server):
    return [each["content"] for each in server.requests[-1]["messages"] if each["role"] == "user"]


def newest():
    return json.loads(cli("runs", "--json", "--limit", "1").stdout)


def test_continue_follows_up_the_newest_run_again_and_again(serve):
    server = serve("done")
    cli("run", "other")
    cli("run", "one")
    cli("run", "--continue", "two")
    cli("run", "--continue", "three")

    assert said(server) == ["one", "two", "three"]


def test_an_older_run_is_followed_up_by_its_id(serve):
    server = serve("done")
    cli("run", "one")
    run_id = newest()["run_id"]
    cli("run", "other")

    cli("run", "--session", run_id, "two")

    assert said(server) == ["one", "two"]
    assert newest()["session"] == run_id


def test_a_follow_up_keeps_the_agent_the_model_and_the_workspace(serve):
    server = serve("done", LOOK, "done")
    write_agent("A", "You are A.", tools=["filesystem"])
    make({"work/only-here": ""})
    cli("run", "A", "one", "--model", "Big-1", "--root", "work")

    cli("run", "--continue", "two")

    request = server.requests[-1]
    assert (request["model"], request["messages"][0]["content"][:10]) == ("Big-1", "You are A.")
    assert "only-here" in request["messages"][-1]["content"]


def test_a_follow_up_keeps_no_permission_schema_or_limit(serve):
    serve('{"a": 1}', LOOK, calls(("run_command", {"command": "touch a", "access": "write"})))
    make({"schema.json": '{"type": "object", "properties": {"a": {"type": "integer"}}}'})
    cli("run", "one", "--yes", "--allow", "full", "--max-turns", "1", "--schema", "schema.json")

    assert cli("run", "--continue", "two").returncode == 4
    assert not Path("a").exists()


def test_a_model_that_is_named_for_a_follow_up_replaces_echo(serve):
    serve("from the server")
    cli("run", "one", "--model", "echo")

    assert cli("run", "--continue", "two", "--model", "big").stdout == "from the server\n"


def test_taking_more_tools_away_gives_none_back(serve):
    server = serve("done", "done")
    cli("run", "one", "--no-shell")

    cli("run", "--continue", "two", "--no-http")

    offered = {entry["function"]["name"] for entry in server.requests[-1]["tools"]}
    assert "read_file" in offered
    assert offered.isdisjoint({"run_command", "http_get"})


def test_continue_with_nothing_to_follow_sends_nothing(serve):
    server = serve("done")

    assert (cli("run", "--continue", "two").returncode, server.requests) == (2, [])


def test_a_new_session_says_so_once_and_runs_shows_it(serve):
    serve("done")

    assert "new session notes" in cli("run", "one", "--session", "notes").stderr
    assert cli("run", "two", "--session", "notes").stderr == ""
    assert re.search(r"(?s)SESSION.*notes", cli("runs").stdout)


def test_last_stands_for_the_newest_run(serve):
    serve("done", calls(("write_file", {"path": "a", "content": "new\n"})), "done")
    cli("run", "one")
    cli("run", "two")

    assert "+new" in cli("show", "last").stdout
    assert (cli("undo", "last").returncode, Path("a").exists()) == (0, False)


def go_on(stopped):
    words = shlex.split(re.search("To go on: (.*)", stopped.stderr)[1])
    return cli(*words[words.index("resume") :])


@pytest.mark.parametrize(
    "limit", [["--max-turns", "1"], ["--token-budget", "10"], ["--max-cost", "0.01", "--prices", "input=90,output=90"]]
)
def test_the_command_to_go_on_goes_on_after_a_limit(serve, limit):
    serve(LOOK, "done")

    assert go_on(cli("run", "go", *limit)).stdout == "done\n"


def test_the_command_to_go_on_goes_on_after_two_limits_at_once(serve):
    serve(LOOK, "done")

    assert go_on(cli("run", "go", "--max-turns", "1", "--token-budget", "10")).stdout == "done\n"


def test_the_command_to_go_on_goes_on_after_a_failure(serve):
    serve(Raw({"error": {"message": "no"}}, 400), "done")

    assert go_on(cli("run", "go")).stdout == "done\n"


def test_check_asks_for_tool_calls_only_if_an_agent_has_tools(serve):
    serve("OK")
    write_agent("Talker")
    assert cli("check").returncode == 0

    write_agent("Worker", tools=["filesystem"])
    assert cli("check").returncode != 0


@pytest.fixture
def piped(monkeypatch):
    """`piped(data)` makes the standard input a pipe that holds just that."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb") as sink:

        def fill(data):
            monkeypatch.setattr(sys, "stdin", stdin)
            sink.write(data)
            sink.close()

        yield fill


def test_piped_input_follows_the_prompt_with_a_notice(serve, piped):
    server = serve("done")
    piped("é\n+b\n".encode())

    done = cli("run", "Review this")

    assert said(server) == ["Review this\n\né\n+b\n"]
    assert "standard input" in done.stderr


def test_an_empty_pipe_adds_nothing(serve, piped):
    server = serve("done")
    piped(b"")

    assert (cli("run", "go").stderr, said(server)) == ("", ["go"])


def test_a_pipe_that_is_not_text_is_refused(serve, piped):
    server = serve("done")
    piped(b"\x89PNG\0\xff")

    assert (cli("run", "go").returncode, server.requests) == (2, [])


@pytest.mark.parametrize(("position", "prompt"), [(0, "go\n\na\nb\n"), (2, "go")])
def test_a_redirected_file_is_read_unless_the_shell_has_begun_it(serve, monkeypatch, position, prompt):
    server = serve("done")
    make({"list": "a\nb\n"})
    with open("list") as file:
        file.seek(position)
        monkeypatch.setattr(sys, "stdin", file)

        cli("run", "go")

        assert said(server) == [prompt]
        assert file.read() == ("b\n" if position else "")
