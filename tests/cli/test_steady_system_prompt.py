"""A conversation's system prompt changes only when the user changes it. Other news comes in a note."""

import json
import time
from pathlib import Path

import pytest

from support import calls, cli, write_agent

LOOK = calls(("list_dir", {"path": "."}))


@pytest.fixture
def today(monkeypatch):
    """`today(date)` sets the date that is read from the clock."""
    strftime = time.strftime

    def set_date(date):
        now = time.strptime(date, "%Y-%m-%d")
        monkeypatch.setattr(time, "strftime", lambda form, when=now: strftime(form, when))

    set_date("2031-03-04")
    return set_date


def talk(*words):
    done = cli("run", *words, "--session", "talk")
    assert done.returncode == 0, done.stderr
    return done


def system(server):
    return server.requests[-1]["messages"][0]["content"]


def added(server):
    """The texts that the last request has beyond the one before, which must be its start."""
    before, after = (each["messages"] for each in server.requests[-2:])
    assert after[: len(before)] == before
    return [each["content"] for each in after[len(before) :]]


def test_a_later_day_is_told_once_in_a_note_before_the_unaltered_prompt(serve, today):
    server = serve("done")
    talk("one")
    today("2031-03-05")

    talk("two")
    answer, note, prompt = added(server)
    talk("three")

    assert (answer, "2031-03-05" in note, prompt) == ("done", True, "two")
    assert added(server) == ["done", "three"]
    assert "2031-03-04" in system(server)


def test_each_later_day_gets_its_note(serve, today):
    server = serve("done")
    talk("one")

    for date in ("2031-03-05", "2031-04-01"):
        today(date)
        talk("again")
        assert date in added(server)[1]


def test_on_the_same_day_there_is_no_note(serve, today):
    server = serve("done")
    talk("one")

    talk("two")

    assert added(server) == ["done", "two"]


def test_the_note_is_an_event_and_no_part_of_the_stored_prompt(serve, today):
    serve("done")
    talk("one")
    today("2031-03-05")

    events = [json.loads(line) for line in talk("two", "--json").stdout.splitlines()]

    assert ["2031-03-05" in each["text"] for each in events if each["type"] == "note"] == [True]
    assert json.loads(cli("runs", "--json", "--limit", 1).stdout)["prompt"] == "two"


def test_a_resume_on_a_later_day_gets_the_note_after_what_was_sent(serve, today):
    server = serve(LOOK, "done")
    cli("run", "go", "--max-turns", 1)
    today("2031-03-05")

    assert cli("resume", "last", "--max-turns", 5).stdout == "done\n"
    assert "2031-03-05" in added(server)[-1]


def test_another_access_level_is_told_in_a_note_and_so_is_its_end(serve, today):
    server = serve("done")
    talk("one")

    talk("two", "--allow", "full")
    _, granted, prompt = added(server)
    talk("three")
    _, ended, _ = added(server)

    assert ("full" in granted, prompt) == (True, "two")
    assert ended != granted


@pytest.mark.parametrize("agent", [[], ["Plain"]], ids=["built-in", "folder"])
def test_a_check_that_comes_and_goes_is_told_in_notes(serve, today, agent):
    server = serve("done")
    write_agent("Plain")
    talk(*agent, "one")

    talk("two", "--until", "exit 0")
    _, begun, prompt = added(server)
    talk("three")
    _, ended, _ = added(server)

    assert ("exit 0" in begun, prompt) == (True, "two")
    assert "no longer" in ended and "exit 0" in ended


def test_a_check_of_the_first_run_stays_in_the_system_prompt_and_is_taken_back_in_a_note(serve, today):
    server = serve("done")
    talk("one", "--until", "exit 0")

    talk("two")

    assert "exit 0" in system(server)
    assert "no longer" in added(server)[1]


@pytest.mark.parametrize("file", ["agents_config/A/prompt.md", "AGENTS.md"])
def test_what_the_user_changes_applies_and_the_date_stays(serve, today, file):
    server = serve("done")
    write_agent("A", tools=["filesystem"], agents_md=True)
    Path(file).write_text("Use tabs.")
    talk("A", "one")
    before = system(server)
    Path(file).write_text("Use spaces.")
    today("2031-03-05")

    talk("two")

    assert system(server) == before.replace("Use tabs.", "Use spaces.") != before


@pytest.mark.parametrize("tools", [["filesystem"], ["read_file"], ["shell"]], ids=str)
def test_an_agent_folder_with_built_in_tools_is_told_the_date_and_the_workspace(serve, today, tools):
    server = serve("done")
    write_agent("A", "You are A.", tools=tools)

    talk("A", "one")

    assert system(server).startswith("You are A.")
    assert "2031-03-04" in system(server)
    assert str(Path.cwd()) in system(server)


def test_an_agent_folder_without_them_gets_only_its_own_prompt_on_any_day(serve, today):
    server = serve("done")
    write_agent("A", "You are A.")
    talk("A", "one")
    today("2031-03-05")

    talk("two")

    assert (system(server), added(server)) == ("You are A.", ["done", "two"])
