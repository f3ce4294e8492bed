"""A conversation goes on with its own settings, and neither it nor a key goes to another server unasked."""

import json
from pathlib import Path

import pytest

from prometheus import AgentRunner, Journal, OpenAIModel, ScriptedModel
from support import calls, cli, write_agent
from support.builtin_calls import make

LOOK = calls(("list_dir", {"path": "."}))
JOURNAL = ".prometheus/journal.db"
FIRST_KEY, SECOND_KEY = "sk-made-up-first-0123456789", "sk-made-up-second-0123456789"


def newest():
    return json.loads(cli("runs", "--json", "--limit", 1).stdout)["run_id"]


def said(server):
    return [each["content"] for each in server.requests[-1]["messages"] if each["role"] == "user"]


def system(server):
    return server.requests[-1]["messages"][0]["content"]


def offered(server):
    return {each["function"]["name"] for each in server.requests[-1].get("tools", ())}


@pytest.fixture(params=["name", "run id", "--continue"])
def follow_up(request):
    """`follow_up(*words)` is the next `run` in the conversation "talk", in one of the ways to name it."""

    def run(*words):
        ways = {"name": ["--session", "talk"], "run id": ["--session", newest()], "--continue": ["--continue"]}
        return cli("run", *words, *ways[request.param])

    return run


def begin(*words):
    return cli("run", *words, "--session", "talk")


def test_the_agent_the_model_the_server_and_the_workspace_are_kept(serve, follow_up):
    private, usual = serve("done", "done", LOOK, "done"), serve("done")
    write_agent("A", "You are A.", tools=["filesystem"])
    make({"work/only-here": ""})
    begin("A", "one", "--model", "big", "--base-url", private.url, "--param", "seed=7", "--root", "work")

    follow_up("two")
    follow_up("three")

    request = private.requests[-1]
    assert (said(private), usual.requests) == (["one", "two", "three"], [])
    assert (request["model"], request["seed"], system(private)[:10]) == ("big", 7, "You are A.")
    assert "only-here" in request["messages"][-1]["content"]


def test_a_model_from_the_environment_is_kept_when_that_names_another(serve, follow_up, monkeypatch):
    server = serve("done")
    monkeypatch.setenv("OPENAI_MODEL", "first")
    begin("one")
    monkeypatch.setenv("OPENAI_MODEL", "second")

    follow_up("two")

    assert [each["model"] for each in server.requests] == ["first", "first"]


@pytest.mark.parametrize(
    ("flag", "tool"),
    [
        ("--read-only", "write_file"),
        ("--no-filesystem", "read_file"),
        ("--no-shell", "run_command"),
        ("--no-http", "http_get"),
    ],
)
def test_a_restriction_is_kept(serve, follow_up, flag, tool):
    server = serve("done")
    begin("one", flag)
    before = offered(server)

    follow_up("two")

    assert (said(server), offered(server)) == (["one", "two"], before)
    assert before and tool not in before


@pytest.mark.parametrize(("level", "writes"), [("read", False), ("write", True), ("full", True)])
def test_allowing_writes_lifts_read_only_from_then_on(serve, level, writes):
    server = serve("done")
    begin("one", "--read-only", "--no-http")

    begin("two", "--allow", level)
    assert ("write_file" in offered(server)) == writes
    begin("three")
    assert ("write_file" in offered(server)) == writes
    assert "http_get" not in offered(server)


@pytest.mark.parametrize("permission", [["--yes"], ["--allow", "full"]], ids=" ".join)
def test_a_permission_is_not_kept(serve, follow_up, permission):
    serve("done", calls(("run_command", {"command": "touch a", "access": "full"})), "done")
    begin("one", *permission)

    assert (follow_up("two").returncode, Path("a").exists()) == (4, False)


def test_a_flag_changes_what_is_kept(serve, follow_up):
    first, second = serve("done"), serve("done")
    begin("one", "--model", "small", "--base-url", first.url)

    follow_up("two", "--model", "big", "--base-url", second.url)
    follow_up("three")

    assert (len(first.requests), [each["model"] for each in second.requests]) == (1, ["big", "big"])


def test_another_agent_takes_over_with_its_own_prompt_on_the_same_server_and_as_restricted(serve, follow_up):
    private, usual = serve("done"), serve("done")
    write_agent("A")
    write_agent("B", "You are B.", tools=["filesystem"])
    begin("A", "one", "--system", "Only for A.", "--base-url", private.url, "--read-only")

    follow_up("B", "two")
    follow_up("three")

    assert (said(private)[0], said(private)[-1], usual.requests) == ("one", "three", [])
    assert system(private).startswith("You are B.")
    assert offered(private) & {"read_file", "write_file"} == {"read_file"}


def test_a_system_prompt_from_a_flag_is_kept(serve, follow_up):
    server = serve("done")
    begin("one", "--system", "Rhyme.")

    follow_up("two")

    assert (said(server), system(server)) == (["one", "two"], "Rhyme.")


def test_a_follow_up_is_refused_if_the_environment_names_another_server(serve, follow_up):
    first = serve("done")
    begin("one")
    second = serve("done")

    refused = follow_up("two")

    assert (refused.returncode, len(first.requests), second.requests) == (2, 1, [])
    assert all(words in refused.stderr for words in (first.url, second.url, "--base-url"))


def test_a_resume_is_refused_if_the_environment_names_another_server(serve):
    first = serve(LOOK, "from the first")
    cli("run", "one", "--max-turns", 1)
    second = serve("from the second")

    refused = cli("resume", "last", "--max-turns", 5)

    assert (refused.returncode, len(first.requests), second.requests) == (2, 1, [])
    assert "--base-url" in refused.stderr
    assert cli("resume", "last", "--max-turns", 5, "--base-url", second.url).stdout == "from the second\n"


@pytest.mark.parametrize("meant", ["old", "new"])
def test_base_url_settles_which_server_is_meant_for_good(serve, meant):
    servers = {"old": serve("old")}
    begin("one")
    servers["new"] = serve("new")

    assert begin("two", "--base-url", servers[meant].url).stdout == f"{meant}\n"
    assert begin("three").stdout == f"{meant}\n"


def test_a_conversation_with_an_agents_own_server_goes_to_no_other_unasked(serve, follow_up):
    private, usual = serve("done"), serve("done")
    write_agent("Private", base_url=private.url, model="local")
    write_agent("Usual")
    begin("Private", "one")

    refused = follow_up("Usual", "two")

    assert (refused.returncode, usual.requests) == (2, [])
    assert private.url in refused.stderr
    assert follow_up("Usual", "two", "--base-url", usual.url).stdout == "done\n"


def test_a_slash_at_the_end_makes_no_other_server(serve, monkeypatch):
    server = serve("done")
    begin("one")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")

    assert begin("two").stdout == "done\n"


def keys(server):
    return [headers.get("Authorization", "").removeprefix("Bearer ") for headers in server.headers]


def test_a_changed_key_goes_to_a_stored_server_only_once_that_is_named_again(serve, follow_up, monkeypatch):
    private, _ = serve("done"), serve("done")
    monkeypatch.setenv("OPENAI_API_KEY", FIRST_KEY)
    begin("one", "--base-url", private.url)
    follow_up("two")
    monkeypatch.setenv("OPENAI_API_KEY", SECOND_KEY)

    warned = follow_up("three")
    follow_up("four")
    follow_up("five", "--base-url", private.url)
    follow_up("six")

    assert keys(private) == [FIRST_KEY, FIRST_KEY, "", "", SECOND_KEY, SECOND_KEY]
    assert "--base-url" in warned.stderr


def test_a_key_that_was_set_later_is_not_sent_on_resume(serve, monkeypatch):
    private, _ = serve(LOOK, "done"), serve("done")
    cli("run", "one", "--base-url", private.url, "--max-turns", 1)
    monkeypatch.setenv("OPENAI_API_KEY", SECOND_KEY)

    assert cli("resume", "last", "--max-turns", 5).stdout == "done\n"
    assert keys(private) == ["", ""]


def test_a_changed_key_goes_to_the_server_that_the_environment_names_too(serve, monkeypatch):
    server = serve("done")
    monkeypatch.setenv("OPENAI_API_KEY", FIRST_KEY)
    begin("one", "--base-url", server.url)
    monkeypatch.setenv("OPENAI_API_KEY", SECOND_KEY)

    begin("two")

    assert keys(server) == [FIRST_KEY, SECOND_KEY]


def test_a_programs_conversation_is_followed_up_only_on_a_server_that_is_named(serve):
    server = serve("done")
    with Journal(JOURNAL) as journal:
        AgentRunner(ScriptedModel(["noted"]), journal=journal).run("one", session="talk")

    refused = begin("two")

    assert (refused.returncode, server.requests) == (2, [])
    assert "--base-url" in refused.stderr
    assert begin("two", "--base-url", server.url).returncode == 0
    assert said(server) == ["one", "two"]


def test_the_library_goes_on_with_the_runner_that_was_called(serve):
    def own_tool():
        """A tool of the program's."""

    stored, own = serve("done"), serve("done")
    begin("one", "--model", "stored", "--base-url", stored.url, "--read-only")

    with Journal(JOURNAL) as journal:
        AgentRunner(OpenAIModel("own", own.url), [own_tool], "Mine.", journal=journal).run("two", session="talk")

    assert (len(stored.requests), said(own), offered(own)) == (1, ["one", "two"], {"own_tool"})
    assert (own.requests[0]["model"], system(own)) == ("own", "Mine.")


def test_a_programs_message_in_between_does_not_lose_the_conversations_settings(serve):
    private, usual = serve("done"), serve("done")
    begin("one", "--base-url", private.url, "--read-only")
    with Journal(JOURNAL) as journal:
        AgentRunner(ScriptedModel(["noted"]), journal=journal).run("two", session="talk")

    begin("three")

    assert (said(private)[-1], usual.requests) == ("three", [])
    assert "write_file" not in offered(private)
