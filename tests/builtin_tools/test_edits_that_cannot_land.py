"""An edit lands where it was meant, or says why it did not."""

import os
import re
from pathlib import Path

import pytest

from support import calls, cli
from support.builtin_calls import make, use
from support.conversations import edit, play, read, write
from support.sandboxes import run_under, with_mounts

NESTED = "def f():\n    if a:\n        return 1\n    return 1\n"


@pytest.mark.parametrize(
    ("old", "new", "after"),
    [
        ("    return 1", "    return 2", "def f():\n    if a:\n        return 1\n    return 2\n"),
        ("        return 1", "        return 2", "def f():\n    if a:\n        return 2\n    return 1\n"),
        ("\treturn 1", "\treturn 2", "def f():\n    if a:\n        return 1\n    return 2\n"),
    ],
    ids=["outer", "inner", "a tab"],
)
def test_of_two_like_lines_the_one_at_the_given_depth_is_edited(old, new, after):
    make({"f": NESTED})

    use("edit_file", path="f", old=old, new=new)

    assert Path("f").read_text() == after


@pytest.mark.parametrize("old", ["  return 1", "      return 1\n", "            return 1", "\t\t\treturn 1"])
def test_one_line_at_a_depth_that_the_file_lacks_is_not_found(old):
    make({"f": NESTED})

    assert use("edit_file", path="f", old=old, new=old.replace("1", "2")).startswith("error: old was not found")
    assert Path("f").read_text() == NESTED


UNCHANGED = {
    "the same content": (write("f", "a\r\nb\r\n"), "has this content already"),
    "a write of other line ends": (write("f", "a\nb\n"), "CRLF"),
    "an edit of line ends": (edit("f", "a\r\n", "a\n"), "CRLF"),
    "the same text": (edit("f", "a", "a"), "same"),
    "blanks that the file lacks": (edit("f", "a  \nb", "a\nb"), "blanks"),
}


@pytest.mark.parametrize(("call", "why"), UNCHANGED.values(), ids=UNCHANGED)
def test_a_call_that_changes_no_byte_says_so_and_why_and_leaves_the_file_alone(call, why):
    make({"f": "a\r\nb\r\n"})
    before = os.stat("f")

    result = play(read("f"), call)[-1]

    assert re.match(f"(error: )?f was not changed: .*{why}", result)
    assert (os.stat("f").st_ino, os.stat("f").st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


def test_a_write_that_changes_no_byte_has_no_diff(serve):
    make({"f": "a\n"})
    serve(calls(("read_file", {"path": "f"})), calls(("write_file", {"path": "f", "content": "a\n"})), "done")

    events = cli("run", "go", "--json").stdout

    assert "was not changed" in events
    assert '"diff"' not in events


def test_an_empty_file_can_be_created():
    assert use("write_file", path="f", content="").startswith("wrote")
    assert Path("f").read_bytes() == b""


def edit_a_mount(serve, options):
    """Edit `work/f`, on which the file `host` is mounted."""
    make({"host": "old and long\n", "work/f": ""})
    server = serve(calls(("edit_file", {"path": "f", "old": "old and long", "new": "new"})), "done")
    done = run_under(with_mounts(f"mount -o {options} host work/f"), "run", "go", "--root", "work")
    assert (done.returncode, os.listdir("work")) == (0, ["f"]), done.stderr
    assert "Traceback" not in done.stderr
    return server.results()[0]


def test_a_single_file_mount_is_written_in_place(serve):
    assert edit_a_mount(serve, "bind").startswith("edited f")
    assert Path("host").read_text() == "new\n"


def test_a_read_only_mount_is_refused_with_the_reason(serve):
    assert re.match("error: f.*[Rr]ead-only", edit_a_mount(serve, "bind,ro"))
    assert Path("host").read_text() == "old and long\n"


@pytest.mark.parametrize("user", ["ordinary user"], indirect=True)
def test_a_file_in_a_read_only_folder_is_refused_with_the_reason(user):
    make({"sub/b": "old"}, user.work)
    (user.work / "sub").chmod(0o555)

    edited = user.use("edit_file", path="sub/b", old="old", new="new")
    created = user.use("write_file", path="sub/c", content="new")

    assert re.match("error: sub/b: Permission denied.*folder", edited)
    assert re.match("error: sub/c: Permission denied.*folder", created)
    assert {path.name: path.read_text() for path in (user.work / "sub").iterdir()} == {"b": "old"}
