"""read_file, write_file, edit_file and list_dir."""

import os
import random
import re
import stat
import threading
import tracemalloc
from pathlib import Path

import pytest

from prometheus import AgentRunner, ConfigError, ScriptedModel, ToolCall, builtin_tools
from support import until
from support.builtin_calls import make, told, use
from support.conversations import play, read, write

FILE_TOOLS = {
    "read_file": {},
    "write_file": {"content": "changed"},
    "edit_file": {"old": "hush", "new": "changed"},
    "list_dir": {},
    "search_files": {"pattern": "hush"},
}


def in_one_run(calls):
    return told(AgentRunner(ScriptedModel([calls, "done"]), builtin_tools(".")).run("go"))


def test_a_written_file_can_be_listed_read_and_edited():
    use("write_file", path="new/deep/née.txt", content="one\ntwo 🔥\n")
    use("edit_file", path="new/deep/née.txt", old="one", new=r"\1 \g<0>")

    assert use("read_file", path="new/deep/née.txt") == "\\1 \\g<0>\ntwo 🔥\n"
    assert use("list_dir") == "new/"
    assert use("list_dir", path="new/deep") == "née.txt"


def test_any_range_of_lines_is_read_exactly():
    chance, calls, expected = random.Random(1), [], []
    for number, size in enumerate([1, 2, 7, 7, 40, 9000, 9000]):  # The large ones span several blocks.
        lines = [
            "".join(chance.choices("ab é🔥\x0c\u2028", k=chance.randrange(20))) + chance.choice(["\n", "\r\n"])
            for _ in range(size)
        ]
        lines[-1] = chance.choice([lines[-1], "no ending"])
        make({str(number): chance.choice(["", "\ufeff"]) + "".join(lines)})
        for start in {1, size, *chance.choices(range(1, size + 1), k=12)}:
            end = start + chance.randrange(60)
            calls.append(ToolCall("read_file", {"path": str(number), "start_line": start, "end_line": end}))
            expected.append("".join(lines[start - 1 : end]))

    assert in_one_run(calls) == expected


@pytest.mark.parametrize(
    ("lines", "word"), [({"start_line": 3}, "lines"), ({"start_line": 2, "end_line": 1}, "before")]
)
def test_an_impossible_range_is_an_error(lines, word):
    make({"a": "one\ntwo\n"})

    assert re.match(f"error:.*{word}", use("read_file", path="a", **lines))


def test_following_the_advice_reads_all_of_a_long_file():
    text = "".join(f"line {n} é\n" for n in range(9000))
    make({"a": text})
    whole, part = "", use("read_file", path="a")
    while gap := re.search(r"\[\.\.\..*start_line=(\d+)", part):
        assert len(part.encode()) < 31_000 and "line 8999" not in part
        whole, part = whole + part[: gap.start()], use("read_file", path="a", start_line=int(gap[1]))

    assert whole and whole + part == text


@pytest.mark.parametrize("shift", range(4))
def test_one_long_line_is_clipped_between_characters(shift):
    make({"a": "x" * shift + "🔥" * 20_000 + "x" * shift})

    assert re.fullmatch(r"x*🔥+\n?\[.*left out.*\]\n", use("read_file", path="a"))


def test_a_large_file_is_not_held_in_memory():
    make({"a": (b"x" * 99 + b"\n") * 200_000})
    tracemalloc.start()
    try:
        parts = [use("read_file", path="a"), use("read_file", path="a", start_line=100_000, end_line=199_999)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert all("left out" in part for part in parts)
    assert peak < 2_000_000


def test_an_edit_changes_its_one_match_and_no_other_byte():
    chance, calls, expected = random.Random(2), [], []
    for number in range(120):
        text = "".join(chance.choices(["a", "b", " ", "\t", "é", ".*", "\\", "\n", "\n"], k=30)) + "\nend"
        start = chance.randrange(len(text))
        old, new = text[start : start + chance.randint(1, 6)], "".join(chance.choices("xy\\1\n", k=chance.randrange(5)))
        if old == new or (old[0] in " \t" and old.strip()):  # An indented text also says how deep its line is.
            old = "end"
        unique = text.find(old) == text.rfind(old)
        mark, ending = chance.choice(["", "\ufeff"]), chance.choice(["\n", "\r\n"])
        make({str(number): mark + text.replace("\n", ending)})
        calls.append(ToolCall("edit_file", {"path": str(number), "old": old, "new": new}))
        expected.append((unique, (mark + (text.replace(old, new) if unique else text).replace("\n", ending)).encode()))

    results = in_one_run(calls)

    assert [(not each.startswith("error:"), Path(str(n)).read_bytes()) for n, each in enumerate(results)] == expected


def test_an_edit_leaves_mixed_line_endings_around_it():
    make({"a": "one\r\ntwo\nthree\r\nfour\rfive"})
    use("edit_file", path="a", old="three", new="3\n3")

    assert Path("a").read_bytes() == b"one\r\ntwo\n3\r\n3\r\nfour\rfive"


@pytest.mark.parametrize(
    ("old", "help"), [("x = 1", "2 times.*lines 2 and 3"), ("def sparks():", "not found.*line 1"), ("", "empty")]
)
def test_a_failed_edit_says_what_to_do_and_changes_nothing(old, help):
    make({"a": (text := "def spark():\n    x = 1\n    x = 1\n")})

    assert re.match(f"error:.*{help}", use("edit_file", path="a", old=old, new="y"))
    assert Path("a").read_text() == text


def test_edits_of_one_turn_apply_in_order():
    make({"a": "<0>"})
    in_one_run([ToolCall("edit_file", {"path": "a", "old": f"<{n}>", "new": f"<{n + 1}>"}) for n in range(10)])

    assert Path("a").read_text() == "<10>"


@pytest.mark.parametrize("name", ["write_file", "edit_file"])
@pytest.mark.parametrize("mode", [0o600, 0o755])
def test_a_write_keeps_the_mode_and_a_link_and_leaves_no_draft(name, mode):
    make({"a": "hush"})
    os.chmod("a", mode)
    os.symlink("a", "link")
    play(read("link"), ToolCall(name, {"path": "link", **FILE_TOOLS[name]}))

    assert (Path("a").read_text(), stat.S_IMODE(os.stat("a").st_mode)) == ("changed", mode)
    assert sorted(os.listdir()) == ["a", "link"] and os.path.islink("link")


def test_a_reader_never_sees_half_a_write():
    versions, seen = [f"{letter * 99}\n" * 2000 for letter in "ab"], set()
    (writer := threading.Thread(target=play, args=[write("a", each) for each in versions * 3])).start()
    until(Path("a").exists)
    while writer.is_alive():
        seen.add(Path("a").read_text())

    assert seen <= set(versions) and Path("a").read_text() == versions[1]


@pytest.mark.parametrize("name", ["write_file", "edit_file"])
def test_a_read_only_file_stays_as_it_is_even_for_root(name):
    make({"a": "hush"})
    os.chmod("a", 0o444)

    assert re.match("error:.*read-only", use(name, path="a", **FILE_TOOLS[name]))
    assert Path("a").read_text() == "hush"


@pytest.mark.parametrize("name", FILE_TOOLS)
def test_paths_outside_the_root_are_refused_even_with_approval(name, tmp_path, monkeypatch):
    make({"work/a": "", "work-2/a": "hush"})
    monkeypatch.setenv("HOME", str(tmp_path / "work-2"))
    for link, target in {"file": "../work-2/a", "folder": "../work-2", "broken": "../work-2/b", "loop": "loop"}.items():
        os.symlink(target, f"work/{link}")
    paths = ["..", "../work-2/a", "x/../../work-2/a", str(tmp_path / "work-2/a"), "~/a", "file", "folder", "folder/a"]

    for path in (*paths, "broken", "folder/new/b", "folder/../work-2/a", "loop/../file"):
        assert re.match("error:.*outside", use(name, "work", approve=bool, path=path, **FILE_TOOLS[name])), path
    assert {each.name: each.read_text() for each in Path("work-2").iterdir()} == {"a": "hush"}


def test_any_spelling_of_a_path_inside_the_root_works(tmp_path):
    make({"work/sub/a": "text", "work/..b": "text", "work/~c": "text"})
    os.symlink("work", "alias")

    for path in ("sub/a", "./sub/../sub//a", "../work/sub/a", str(tmp_path / "alias/sub/a"), "..b", "~c"):
        assert use("read_file", "alias", path=path) == "text", path


@pytest.mark.parametrize("name", ["read_file", "edit_file"])
@pytest.mark.parametrize(
    ("data", "word"),
    [
        (b"hush\0\1", "binary"),
        ("hush".encode("utf-16"), "UTF-16"),
        ("hush é.".encode("latin-1"), "encoding"),
        (b"hush" + b"\n" * 5000 + b"\xe9", "encoding"),
    ],
    ids=["binary", "utf-16", "latin-1", "late latin-1"],
)
def test_what_is_not_utf8_text_is_named_and_left_alone(name, data, word):
    make({"a": data})

    assert re.match(f"error:.*{word}", use(name, path="a", **FILE_TOOLS[name]))
    assert Path("a").read_bytes() == data


@pytest.mark.parametrize("name", ["read_file", "write_file", "edit_file", "search_files"])
@pytest.mark.parametrize("kind", [stat.S_IFIFO, stat.S_IFSOCK], ids=["fifo", "socket"])
def test_a_special_file_is_refused_without_opening_it(name, kind):
    os.mknod("a", kind | 0o600)

    assert re.match("error:.*not a regular file", use(name, path="a", **FILE_TOOLS[name]))
    assert stat.S_IFMT(os.stat("a").st_mode) == kind


@pytest.mark.parametrize(
    ("name", "path", "words"),
    [
        ("read_file", "missing", "not exist"),
        ("edit_file", "missing", "not exist"),
        ("read_file", "folder", "list_dir"),
        ("write_file", "folder", "folder"),
        ("write_file", "", "folder"),
        ("list_dir", "folder/a", "not a folder"),
        ("list_dir", "missing", "not exist|not a folder"),
        ("write_file", "folder/a/b", "not a (folder|directory)"),
        ("write_file", "new/", "folder"),
        ("read_file", "a\0b", "null"),
    ],
)
def test_a_wrong_path_is_explained(name, path, words):
    make({"folder/a": "hush"})

    assert re.match(f"(?i)error:.*({words})", use(name, path=path, **FILE_TOOLS[name]))
    assert os.listdir() == ["folder"]


def test_odd_entries_do_not_spoil_a_listing():
    make({"a": "", os.fsdecode(b"caf\xe9"): ""})
    os.symlink("missing", "broken")
    os.symlink("loop", "loop")

    assert use("list_dir").split("\n") == ["a", "broken", "caf?", "loop"]


def test_a_long_listing_is_clipped():
    make({f"{n:03}" + "x" * 200: "" for n in range(200)})

    assert re.fullmatch(r"(?s)000.*left out.*\n199x+", use("list_dir"))


@pytest.mark.parametrize(("options", "word"), [({"root": "missing"}, "missing"), ({"allow": "wirte"}, "write")])
def test_wrong_settings_are_refused_at_once(options, word):
    with pytest.raises(ConfigError, match=word):
        builtin_tools(**options)
