"""`run` on a real terminal: streaming, progress, conversations, Ctrl-C and approval."""

import contextlib
import json
import os
import re
import subprocess
import threading
import unicodedata
from pathlib import Path

import pytest

from support import REPO, calls, chunk, stream, until, write_agent
from support.terminals import COLUMNS, Terminal

QUESTION = "[a]lways: "


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "vt100")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("PYTHONUTF8", "1")
    monkeypatch.delenv("COLUMNS", raising=False)
    with contextlib.ExitStack() as stack:

        def start(*args, **options):
            made = Terminal("run", *args, **options)
            stack.callback(os.close, made.master)
            stack.enter_context(made.process)
            stack.callback(made.process.kill)
            return made

        yield start


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def halting(gate):
    """A reply that stops half way, until the gate opens."""
    yield chunk(content="first half")
    gate.wait(60)
    yield from (chunk(content=", second half"), chunk("stop"), "[DONE]")


def touch(*names):
    return calls(*(("run_command", {"command": f"touch {name}", "access": "full"}) for name in names))


def made():
    return sorted(path.name for path in Path().glob("?"))


def test_the_answer_streams_between_tool_lines_and_a_last_line_of_costs(serve, terminal, gate):
    serve(calls(("list_dir", {"path": "."}), ("read_file", {"path": "gone"})), stream(halting(gate)))
    screen = terminal("go")

    screen.expect("first half")
    gate.set()

    assert screen.finish() == 0
    *tools, answer, costs = screen.text.splitlines()
    assert re.fullmatch(r'✓ list_dir path="\." +\d+\.\d+ s', min(tools))
    assert re.match(r'✗ read_file path="gone" +\d+\.\d+ s', max(tools))
    assert (len(tools), answer) == (2, "first half, second half")
    assert re.fullmatch(r"2 turns, [\d,]+ tokens, \d+\.\d s", costs)


def test_a_tool_line_fits_the_terminal(serve, terminal):
    serve(calls(("read_file", {"path": "long/" * 30}), ("write_file", {"path": "a", "content": "語\n" * 99})), "done")
    screen = terminal("go")

    assert screen.finish() == 0
    widths = [sum(1 + (unicodedata.east_asian_width(c) == "W") for c in line) for line in screen.text.splitlines()]
    assert 4 < len(widths) < 30
    assert max(widths) <= COLUMNS


def test_a_redirected_answer_is_plain_while_progress_is_coloured(serve, terminal, monkeypatch):
    monkeypatch.delenv("NO_COLOR")
    serve({**calls(("list_dir", {"path": "."})), "content": "Let me look."}, "done")
    screen = terminal("go", stdout=subprocess.PIPE)

    assert (screen.finish(), screen.process.stdout.read()) == (0, "done\n")
    assert re.search(r"\x1b\[\d+m✓ list_dir", screen.text)


def test_nothing_that_the_model_writes_can_act_on_the_terminal(serve, terminal):
    nasty = "\x1b[2J\x1b]0;title\x07\x9b1m\r\b\u202e!"
    serve(calls((nasty, {nasty: nasty}), ("run_command", {"command": nasty, "access": "full"})), nasty)
    screen = terminal("go", "-vv")

    screen.expect(QUESTION, "n\n")

    assert screen.finish() == 0
    assert {char for char in screen.text if not char.isprintable()} == {"\n"}


def test_the_checklist_is_shown_when_it_changes(serve, terminal):
    def plan(*checked):
        steps = [{"step_name": name, "checked": name in checked} for name in ("dig", "sow")]
        return json.dumps({"content": "Sown.", "plan": steps})

    serve(plan(), plan(), plan("dig"), plan("dig", "sow"))
    write_agent("A", strategy_name="plan_watcher")
    screen = terminal("A", "go")

    assert screen.finish() == 0
    steps = re.findall(r"\[.\] \w+", screen.text)
    assert list(dict.fromkeys(steps)) == ["[ ] dig", "[ ] sow", "[x] dig", "[x] sow"]
    assert steps.count("[ ] dig") == 1


def test_a_conversation_remembers_edits_lines_and_outlives_ctrl_c(serve, terminal, gate):
    server = serve("Hello, Ann.", stream(halting(gate)), "Ann.")
    screen = terminal()

    screen.expect("> ", "\n")
    screen.expect("> ", "am Annx\x7f\x01I \n")  # Backspace, and Ctrl-A for the start of the line
    screen.expect("Hello, Ann.")
    screen.expect("> ", "go on and on\n")
    screen.expect("first half", "\x03")
    screen.expect("> ", "who am I?\n")
    screen.expect("Ann.\n")
    screen.expect("> ", "\x04")

    assert screen.finish() == 0
    said = [each["content"] for each in server.requests[-1]["messages"]]
    assert (said[1:3], said[-1], len(server.requests)) == (["I am Ann", "Hello, Ann."], "who am I?", 3)


def test_in_a_conversation_a_typed_answer_shows_its_content(terminal, monkeypatch, tmp_path):
    monkeypatch.setenv("PROMETHEUS_STATE", str(tmp_path / "state"))
    screen = terminal("EchoAgent", "--model", "echo", "--project", REPO)

    screen.expect("> ", "ping\n")
    screen.expect("ping\n")  # as it was typed
    screen.expect("ping\n")
    screen.expect("> ", "exit\n")

    assert screen.finish() == 0
    assert "content" not in screen.text


def test_without_a_model_a_conversation_says_how_to_set_one(terminal, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    screen = terminal()  # No prompt is ever typed, so there is nothing to send.

    assert screen.finish() == 2
    assert all(way in screen.text for way in ("OPENAI_API_KEY", "--base-url", "--model echo"))


def test_approval_can_be_given_refused_or_given_for_good(serve, terminal):
    server = serve(touch("a", "b", "c", "d", "e"), touch("f"), "done")
    screen = terminal("go")

    screen.expect("$ touch a")
    for answer in ("what?", "Y", "no", "", "a"):
        screen.expect(QUESTION, answer + "\n")

    assert (screen.finish(), made()) == (0, ["a", "d", "e", "f"])
    assert ["denied" in each["content"] for each in server.requests[1]["messages"][-5:]] == [0, 1, 1, 0, 0]


def test_always_does_not_reach_a_higher_level(serve, terminal):
    serve(calls(("run_command", {"command": "touch a"})), touch("b"), "done")
    write_agent("A", tools=["shell"], needs_approval=["shell"])
    screen = terminal("A", "go")

    screen.expect(QUESTION, "a\n")
    screen.expect(QUESTION, "n\n")

    assert screen.finish() == 0
    assert "b" not in made()


def test_sub_agents_ask_one_at_a_time_under_their_own_names(serve, terminal):
    def reply(request):
        last = request["messages"][-1]
        return "done" if last["role"] == "tool" else touch(last["content"])

    serve(calls(("Kid", {"inputs": "a"}), ("Kid", {"inputs": "b"})), reply)
    write_agent("Boss", tools=["Kid"])
    write_agent("Kid", tools=["shell"])
    screen = terminal("Boss", "go")

    for _ in "ab":
        screen.expect("Kid wants")
        screen.expect(QUESTION)
        screen.type("y\n" if re.findall(r"  \$ touch (.)", screen.text)[-1] == "b" else "n\n")

    assert (screen.finish(), made()) == (0, ["b"])
    assert re.search("(?m)^ +Kid: ✓ run_command", screen.text)


def test_what_was_typed_before_the_question_does_not_answer_it(serve, terminal, gate):
    server = serve(lambda request: gate.wait(60) and touch("a"), "done")
    screen = terminal("go")
    until(lambda: server.requests)

    screen.type("y\n")
    screen.expect("y\n")
    gate.set()
    screen.expect(QUESTION)
    with contextlib.suppress(OSError):
        screen.type("n\n")

    assert (screen.finish(), made()) == (0, [])


@pytest.mark.parametrize(("key", "code"), [("\x03", 130), ("\x04", 0)], ids=["Ctrl-C", "Ctrl-D"])
def test_leaving_the_question_runs_nothing_and_ends_its_line(serve, terminal, key, code):
    serve(touch("a"), "done")
    screen = terminal("go")

    screen.expect(QUESTION, key)

    assert (screen.finish(), made()) == (code, [])
    assert re.search(re.escape(QUESTION) + r"(\^C)?\n", screen.text)


def said(server):
    return [each["content"] for each in server.requests[-1]["messages"] if each["role"] == "user"]


def test_a_paste_is_one_message_and_a_backslash_continues_a_line(serve, terminal):
    server = serve("Noted.")
    screen = terminal()

    screen.expect("> ")
    paste = "/app/x.py:\r\tif a: \\\r\r  é"
    if "\x1b[?2004h" in screen.text:  # A terminal marks a paste only when asked to, and libedit does not ask.
        paste = f"\x1b[200~{paste}\x1b[201~"
    screen.type(f"{paste} why?\r")
    screen.expect("Noted.")
    screen.expect("> ", "one\r\r  two\rexit\r")  # from a terminal that does not mark a paste
    screen.expect("Noted.")
    screen.expect("> ", "first\\\r")
    screen.expect(". ", "second\r")
    screen.expect("Noted.")
    screen.expect("> ", "\x04")

    assert screen.finish() == 0
    assert said(server) == ["/app/x.py:\n\tif a: \\\n\n  é why?", "one\n\n  two\nexit", "first\nsecond"]


def test_a_paste_that_is_not_marked_keeps_its_tabs(serve, terminal):
    server = serve("Noted.")
    screen = terminal()

    screen.expect("> ", "all:\r\tcc a.c\r")
    screen.expect("Noted.")

    assert said(server) == ["all:\n\tcc a.c"]


def test_slash_commands_never_reach_the_model(serve, terminal):
    server = serve("Noted.")
    screen = terminal()

    screen.expect("> ", "/help\n")
    screen.expect("/undo")
    screen.expect("> ", "/compact now\n")
    screen.expect("not sent")
    screen.expect("> ", "/etc/hosts is wrong\n")
    screen.expect("Noted.")
    screen.expect("> ", "/COST\n")
    screen.expect("1 turn, ")
    screen.expect("> ", "/new\n")
    screen.expect("> ", "afresh\n")
    screen.expect("Noted.")

    assert (len(server.requests), said(server)) == (2, ["afresh"])


def write(content, path="a"):
    return calls(("write_file", {"path": path, "content": content}))


def test_undo_goes_back_a_turn_at_a_time_and_the_model_is_told(serve, terminal):
    server = serve(write("one"), "Done.", write("two"), "Done.", "Noted.")
    screen = terminal()
    screen.expect("> ", "write\n")
    screen.expect("> ", "change\n")

    screen.expect("> ", "/undo\n")
    screen.expect("> ")
    assert Path("a").read_text() == "one"
    screen.type("/undo\n")
    screen.expect("> ", "/undo\n")
    screen.expect("> ", "and now?\n")
    screen.expect("Noted.")

    assert made() == []
    assert "undone" in said(server)[-1]
    assert "nothing to undo" in screen.text


def test_an_edit_and_a_request_for_one_show_a_coloured_diff_and_a_denial_has_its_reason(serve, terminal, monkeypatch):
    monkeypatch.delenv("NO_COLOR")
    Path("a").write_text("old\n")
    server = serve(
        calls(("edit_file", {"path": "a", "old": "old", "new": "new"})), write("on: push\n", ".github/ci"), "ok"
    )
    screen = terminal("go")

    screen.expect("\x1b[31m  -old")
    screen.expect("\x1b[32m  +new")
    screen.expect("\x1b[32m  +on: push")
    screen.expect(QUESTION, "No, leave CI alone\n")

    assert (screen.finish(), Path(".github").exists()) == (0, False)
    assert "leave CI alone" in server.requests[-1]["messages"][-1]["content"]


def test_a_command_is_asked_about_as_the_shell_gets_it_with_nothing_invisible(serve, terminal):
    serve(calls(("run_command", {"command": 'echo "a\\b"\nls\u200b\xa0\u3164\ufe0f', "access": "full"})), "done")
    screen = terminal("go")

    screen.expect(QUESTION, "n\n")

    assert '$ echo "a\\b"\n  > ls\\u200b\\xa0\\u3164\\ufe0f\n' in screen.text


def typing_ahead(screen, server, gate, keys):
    """Send a first message, and type `keys` while the model works on it."""
    screen.expect("> ", "go\n")
    until(lambda: server.requests)
    screen.type(keys)
    screen.expect(keys)
    gate.set()


@pytest.mark.parametrize("line", ["y", "a", "no, use tabs"])
def test_a_line_typed_while_the_model_works_is_the_next_message_and_no_answer(serve, terminal, gate, line):
    server = serve(lambda request: gate.wait(60) and touch("a"), "Done.", "Noted.")
    screen = terminal()

    typing_ahead(screen, server, gate, f"{line}\n")
    screen.expect(QUESTION, "no, not now\n")
    screen.expect("Noted.")

    assert (said(server), made()) == (["go", line], [])
    assert "not now" in server.requests[1]["messages"][-1]["content"]


def test_half_a_line_is_finished_as_the_next_message_and_not_as_the_answer(serve, terminal, gate):
    server = serve(lambda request: gate.wait(60) and touch("a"), "Done.", "Noted.")
    screen = terminal()

    typing_ahead(screen, server, gate, "yes")
    screen.expect(QUESTION, "terday's too\n")
    screen.expect(QUESTION, "n\n")
    screen.expect("Noted.")

    assert (said(server), made()) == (["go", "yesterday's too"], [])


def test_the_end_of_a_word_does_not_approve_and_a_slash_command_stands_alone(serve, terminal, gate):
    server = serve(lambda request: gate.wait(60) and touch("a"), "Done.", "Noted.")
    screen = terminal()

    typing_ahead(screen, server, gate, "/cost\nand the librar")
    screen.expect(QUESTION, "y\n")
    screen.expect(QUESTION, "n\n")
    screen.expect("Noted.")

    assert (said(server), made()) == (["go", "and the library"], [])


def test_a_line_typed_ahead_is_the_next_message_when_nothing_is_asked(serve, terminal, gate):
    server = serve(lambda request: gate.wait(60) and "Done.", "Noted.")
    screen = terminal()

    typing_ahead(screen, server, gate, "and then this\n")
    screen.expect("Noted.")

    assert said(server) == ["go", "and then this"]


@pytest.mark.parametrize(("level", "warns"), [("read", False), ("write", True)])
def test_undo_says_if_the_turn_had_commands_that_could_write(serve, terminal, level, warns):
    serve(write("one"), calls(("run_command", {"command": "true"})), "Done.")
    screen = terminal("--allow", level)
    screen.expect("> ", "write\n")
    screen.expect("Done.")

    screen.expect("> ", "/undo\n")
    screen.expect("> ", "\x04")

    assert (screen.finish(), made()) == (0, [])
    assert ("commands may have changed" in screen.text) == warns
