"""A write destroys no text that the model has not seen."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools
from support import REPO, calls, cli, spawn
from support.builtin_calls import make, told, use
from support.conversations import command, converse, edit, play, read, write

SECRET = "zq-0123456789-ABCDEFGHIJKLMNOPQRSTUVWXYZ"
SIX_LINES = "1\n2\n3\n4\n5\n6\n"
LONG = "".join(f"row {n} of the tablé\n" for n in range(3000))


def is_refusal(result):
    return result.startswith("error:") and "read" in result.lower() and "edit_file" in result


def after_saving(files, call):
    """A step in which the user saves these files just before the call."""
    return lambda last: make(files) or call


def test_a_file_that_was_never_read_is_not_replaced():
    make({"a": "mine"})

    assert is_refusal(use("write_file", path="a", content="new"))
    assert Path("a").read_text() == "mine"


def test_approval_does_not_replace_a_file_that_was_never_read():
    make({".github/ci.yml": "mine"})

    assert is_refusal(use("write_file", approve=bool, path=".github/ci.yml", content="new"))
    assert Path(".github/ci.yml").read_text() == "mine"


def test_an_empty_file_has_nothing_to_lose():
    make({"a": ""})
    use("write_file", path="a", content="new")

    assert Path("a").read_text() == "new"


ENOUGH = {
    "whole": [read("a")],
    "another spelling": [read("./sub/../a")],
    "through a link": [read("link")],
    "a range past the end": [read("a", 1, 99)],
    "ranges": [read("a", 1, 2), read("a", 3, 4), read("a", 5)],
    "ranges out of order": [read("a", 4, 6), read("a", 1, 3)],
    "ranges that overlap": [read("a", 1, 5), read("a", 2, 3), read("a", 4)],
    "ranges in one turn": [[read("a", 1, 3), read("a", 4)]],
    "then edited": [read("a"), edit("a", "3\n", "three\nand more\n"), edit("a", "1", "one")],
    "then written": [read("a"), write("a", "draft")],
    "then refused an edit": [read("a"), edit("a", "absent", "x")],
    "then saved unchanged": [read("a"), after_saving({"a": SIX_LINES}, read("sub/b"))],
    "again after a save": [read("a"), after_saving({"a": "mine\n"}, read("a"))],
}
TOO_LITTLE = {
    "no first line": [read("a", 2)],
    "no last line": [read("a", 1, 5)],
    "a gap": [read("a", 1, 2), read("a", 4)],
    "one half twice": [read("a", 1, 3), read("a", 1, 3)],
    "a failed read": [read("a", 99)],
    "another file": [read("sub/b")],
    "a search": [ToolCall("search_files", {"pattern": "3"})],
    "an edit": [edit("a", "3", "three")],
    "a range and an edit": [read("a", 1, 3), edit("a", "3", "three")],
    "a refused write": [write("a", "new")],
    "halves of two versions": [read("a", 1, 3), after_saving({"a": SIX_LINES.replace("1", "X")}, read("a", 4))],
    "an edit after a save": [read("a"), after_saving({"a": SIX_LINES + "mine\n"}, edit("a", "3", "three"))],
    "then changed by a command": [read("a"), command("echo 7 >> a")],
}


@pytest.fixture
def six_lines():
    make({"a": SIX_LINES, "sub/b": "other"})
    Path("link").symlink_to("a")


@pytest.mark.parametrize("steps", ENOUGH.values(), ids=ENOUGH)
def test_a_file_that_was_wholly_seen_can_be_replaced(six_lines, steps):
    play(*steps, write("a", "new"))

    assert Path("a").read_text() == "new"


@pytest.mark.parametrize("steps", TOO_LITTLE.values(), ids=TOO_LITTLE)
def test_a_file_that_was_not_wholly_seen_is_not_replaced(six_lines, steps):
    results = play(*steps, write("a", "new"), allow="write")

    assert is_refusal(results[-1])
    assert Path("a").read_text() != "new"


def test_a_file_that_the_model_made_can_be_replaced():
    play(write("a", "one"), write("a", "two"), edit("a", "two", "three"), write("a", "four"))

    assert Path("a").read_text() == "four"


def test_a_read_in_the_same_turn_is_too_late(six_lines):
    results = play([read("a"), write("a", "new")])

    assert is_refusal(results[1])
    assert Path("a").read_text() == SIX_LINES


@pytest.mark.parametrize("first", [read("a"), write("a", "milk\n")], ids=["read", "written"])
def test_a_save_that_keeps_the_size_and_the_time_is_not_lost(first):
    def save(last):
        subprocess.run("touch -r a stamp; echo eggs > a; touch -r stamp a", shell=True, check=True)
        return write("a", "new")

    make({"a": "milk\n"} if first.name == "read_file" else {})

    assert is_refusal(play(first, save)[-1])
    assert Path("a").read_text() == "eggs\n"


def test_a_save_while_approval_is_awaited_is_not_lost():
    make({".github/ci.yml": "old"})
    steps = [read(".github/ci.yml"), write(".github/ci.yml", "new")]

    results = play(*steps, approve=lambda call: make({".github/ci.yml": "mine"}) or True)

    assert is_refusal(results[-1])
    assert Path(".github/ci.yml").read_text() == "mine"


@pytest.mark.parametrize("text", [LONG, "x" * 50_000], ids=["many lines", "one line"])
def test_a_clipped_read_is_not_the_whole_file(text):
    make({"a": text})

    assert is_refusal(play(read("a"), write("a", "new"))[-1])
    assert Path("a").read_text() == text


def test_following_the_advice_of_a_clipped_read_shows_the_whole_file():
    def read_on(last):
        gap = re.search(r"start_line=(\d+)", last)
        return read("a", int(gap[1])) if gap else write("a", "new")

    make({"a": LONG})
    play(read("a"), read_on, read_on, read_on)

    assert Path("a").read_text() == "new"


# -- Whose sight counts


def test_a_runner_does_not_lend_one_runs_reads_to_the_next(six_lines):
    runner = AgentRunner(ScriptedModel([read("a"), "done", write("a", "new"), "done"]), builtin_tools("."))
    runner.run("look")

    assert is_refusal(told(runner.run("write"))[0])


def test_a_sub_agents_read_is_not_its_parents(six_lines):
    tools = builtin_tools(".")
    scout = AgentRunner(ScriptedModel([read("a"), "seen"]), tools, name="scout")
    model = ScriptedModel([ToolCall("scout", {"inputs": "look"}), write("a", "new"), "done"])

    assert is_refusal(told(AgentRunner(model, [tools, scout]).run("go"))[-1])


@pytest.mark.parametrize("as_json", [False, True])
def test_a_read_in_the_history_counts(six_lines, as_json):
    history = converse(read("a")).messages
    history = json.loads(json.dumps([each.to_dict() for each in history])) if as_json else history

    play(write("a", "new"), history=history)

    assert Path("a").read_text() == "new"


def test_a_read_in_the_history_does_not_cover_a_later_save(six_lines):
    history = converse(read("a")).messages
    make({"a": "mine"})

    assert is_refusal(play(write("a", "new"), history=history)[-1])


@pytest.mark.parametrize(("saved", "left"), [(SIX_LINES, "new"), ("mine", "mine")], ids=["unchanged", "changed"])
@pytest.mark.parametrize("way", ["resume", "session"])
def test_what_was_seen_is_kept_in_the_journal(serve, six_lines, way, saved, left):
    serve(calls(("read_file", {"path": "a"})), calls(("write_file", {"path": "a", "content": "new"})), "done")
    cli("run", "look", "--session", "talk", "--max-turns", 1)
    run_id = json.loads(cli("runs", "--json").stdout)["run_id"]
    make({"a": saved})

    words = ["resume", run_id] if way == "resume" else ["run", "write", "--session", "talk"]

    assert cli(*words, "--max-turns", 9).stdout == "done\n"
    assert Path("a").read_text() == left


def test_the_record_of_what_was_seen_is_not_sent_to_the_server(serve, six_lines):
    server = serve(calls(("read_file", {"path": "a"})), "done")
    cli("run", "look")

    sent = server.requests[1]["messages"][-1]

    assert sent.keys() == {"role", "tool_call_id", "content"}
    assert sent["content"] == SIX_LINES


# -- Stand-ins for text


@pytest.fixture
def masked(monkeypatch):
    monkeypatch.setenv("SERVICE_TOKEN", SECRET)
    make({"a": (text := f"port: 80\ntoken: {SECRET}\n")})
    return text


MASK_WRITERS = {
    "written back": lambda last: write("a", last.replace("80", "81")),
    "dropped": write("a", "port: 81\n"),
    "copied to a new file": lambda last: write("b", last),
    "edited in": edit("a", "port: 80", "port: 80\nspare: [secret]"),
}


@pytest.mark.parametrize("step", MASK_WRITERS.values(), ids=MASK_WRITERS)
def test_a_masked_value_is_neither_lost_nor_written_as_its_mask(masked, step):
    assert play(read("a"), step)[-1].startswith("error:")
    assert Path("a").read_text() == masked
    assert not Path("b").exists()


def test_a_mask_from_a_command_is_not_written_either(masked):
    assert play(command("cat a"), write("b", "token: [secret]"))[-1].startswith("error:")


def test_a_file_with_a_masked_value_can_be_edited_around_it(masked):
    play(read("a"), edit("a", "80", "81"))

    assert Path("a").read_text() == masked.replace("80", "81")


def test_the_word_for_a_mask_can_be_written_where_nothing_was_masked():
    play(write("a", "Keys are shown as [secret]."))

    assert Path("a").read_text() == "Keys are shown as [secret]."


def test_a_file_keeps_the_word_for_a_mask_that_it_had(masked):
    make({"b": "Keys are shown as [secret]."})
    play(read("a"), read("b"), write("b", "Tokens are shown as [secret]."), edit("b", "as [secret]", "so: [secret]"))

    assert Path("b").read_text() == "Tokens are shown so: [secret]."


@pytest.mark.parametrize(
    "source",
    [read("long"), command("cat long"), ToolCall("search_files", {"pattern": "row"})],
    ids=lambda call: call.name,
)
@pytest.mark.parametrize("name", ["write_file", "edit_file"])
def test_a_left_out_note_is_never_written(source, name):
    def copy(last):
        return write("copy", last) if name == "write_file" else edit("a", "old", last)

    make({"long": LONG, "a": "old"})

    assert re.match("error:.*left out", play(source, copy)[-1])
    assert Path("a").read_text() == "old"
    assert not Path("copy").exists()


def test_prose_about_what_was_left_out_can_be_written():
    play(write("a", (text := "Three bytes left out of ten [...] were left out.\n")))

    assert Path("a").read_text() == text


# -- The form of a file


@pytest.mark.parametrize("given", ["one\ntwo\n", "one\r\ntwo\r\n"], ids=["given LF", "given CRLF"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "BOM"])
def test_a_replaced_file_keeps_its_byte_order_mark_and_line_endings(mark, ending, given):
    make({"a": f"{mark}1{ending}2{ending}"})
    play(read("a"), write("a", "draft\n"), write("a", given))

    assert Path("a").read_bytes() == f"{mark}one{ending}two{ending}".encode()


def test_a_byte_order_mark_is_not_doubled():
    make({"a": "\ufeffold"})
    play(read("a"), write("a", "\ufeffnew"))

    assert Path("a").read_bytes() == "\ufeffnew".encode()


def test_mixed_line_endings_that_are_written_back_stay_as_they_were():
    make({"a": "one\r\ntwo\nthree\r\n"})
    play(read("a"), lambda last: write("a", last.replace("one", "1")))

    assert Path("a").read_bytes() == b"1\r\ntwo\nthree\r\n"


def test_a_file_of_one_very_long_line_can_be_replaced(serve):
    serve(*(calls(("write_file", {"path": "a", "content": letter * 1_000_000})) for letter in "ab"), "done")

    with spawn("run", "go") as process:  # Only a process can be stopped in the middle of a regex.
        try:
            process.communicate(timeout=15)
        finally:
            process.kill()

    assert set(Path("a").read_text()) == {"b"}


def test_a_new_file_is_written_as_given():
    play(write("a", "one\r\ntwo\n"))

    assert Path("a").read_bytes() == b"one\r\ntwo\n"


# -- Several processes

EDITOR = """
import sys
from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools
who, root, path = sys.argv[1:]
edits = [ToolCall("edit_file", {"path": path, "old": f"<{who}{n} todo>", "new": "done"}) for n in range(25)]
runner = AgentRunner(ScriptedModel([edits, "done"]), builtin_tools(root))
print(flush=True)
sys.stdin.read()
runner.run("go")
"""


def test_processes_that_edit_one_file_lose_no_edit_whatever_their_roots(tmp_path):
    make({"sub/a": "".join(f"<{who}{n} todo>\n" for who in "xy" for n in range(25))})
    places = [("x", tmp_path, "sub/a"), ("y", tmp_path / "sub", "a")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    editors = [subprocess.Popen([sys.executable, "-c", EDITOR, *each], cwd=REPO, **pipes) for each in places]
    for editor in editors:
        editor.stdout.readline()
    for editor in editors:
        editor.stdin.close()
    for editor in editors:
        with editor:
            assert editor.wait(60) == 0

    assert Path("sub/a").read_text() == "done\n" * 50
    assert [path.name for path in Path("sub").iterdir()] == ["a"]
