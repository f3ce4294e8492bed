"""search_files: patterns and globs."""

import os
import random
import re
import threading

import pytest

from support import calls, spawn
from support.builtin_calls import make, use


def listed(**arguments):
    return set(use("search_files", pattern="", **arguments).split("\n")) - {"no matches"}


def test_matches_come_with_path_and_line_and_only_from_text_files():
    make({"work/a.py": "x\ndef spark():\n", "work/sub/b.py": "\ufeffdef é():\r\n", "outside/c.py": "def c():\n"})
    make({"work/binary": b"\0\ndef d():\n", "work/.git/config": "def e():\n"})
    os.mkfifo("work/fifo")
    os.symlink("../outside", "work/folder")
    os.symlink("../outside/c.py", "work/file")

    assert use("search_files", "work", pattern=r"^def \w+\(\):$") == "a.py:2:def spark():\nsub/b.py:1:def é():"


@pytest.mark.parametrize("pattern", ["^$", r"a\s+b", "(?i)^B.*a$", "[^ab ]", r"(?<!a)b$"])
def test_a_pattern_is_matched_line_by_line(pattern):
    chance = random.Random(3)
    lines = ["".join(chance.choices("aabb é", k=chance.randrange(5))) for _ in range(150)]
    make({"a": "".join(line + chance.choice(["\n", "\r\n"]) for line in lines)})
    expected = [f"a:{n}:{line}" for n, line in enumerate(lines, 1) if re.search(pattern, line)]

    assert use("search_files", pattern=pattern, path="a").split("\n") == expected


def test_line_numbers_hold_in_a_large_file():
    make({"a": "".join(f"line {n} é\n" for n in range(1, 120_001))})

    assert use("search_files", pattern="0000 ").split("\n") == [f"a:{n}0000:line {n}0000 é" for n in range(1, 13)]


def test_long_lines_and_many_matches_are_clipped():
    make({"a": "x" * 100_000 + "needle" + "x" * 100_000, "b": "needle\n" * 1000})
    first, *others, last = use("search_files", pattern="needle").split("\n")

    assert "needle" in first and len(first) < 500
    assert len(others) == 199 and "Narrow" in last


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"glob": "*.py"}, "a.py src/b.py"),
        ({"glob": "./src/*"}, "src/b.py src/c.js"),
        ({"glob": "./*.py"}, "a.py"),
        ({"glob": "src/**/*.{js,ts}"}, "src/c.js src/deep/d.ts"),
        ({"glob": "[ab].??"}, "a.py src/b.py"),
        ({"glob": "deep/*", "path": "src"}, "src/deep/d.ts"),
        ({"glob": "*.rs"}, ""),
    ],
)
def test_a_glob_chooses_files(arguments, expected):
    make(dict.fromkeys(["a.py", "src/b.py", "src/c.js", "src/deep/d.ts"], ""))

    assert listed(**arguments) == set(expected.split())


@pytest.mark.parametrize("arguments", [{"pattern": "spark("}, {"pattern": "a", "glob": "*.{py"}])
def test_a_wrong_pattern_or_glob_is_an_error(arguments):
    assert re.match("error:.*not valid", use("search_files", **arguments))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pythons_warnings_do_not_pass_for_matches():
    make({"a": "x[0]\n"})

    assert use("search_files", pattern="x[[]0") == "a:1:x[0]"


@pytest.mark.filterwarnings("error")
def test_a_glob_with_brackets_raises_no_warning():
    make({"a.pyc": ""})
    re.purge()  # A pattern warns only when it is compiled.

    assert listed(glob="*.py[cod]") == {"a.pyc"}


def test_a_pattern_that_could_span_lines_is_not_tried_across_them():
    make({"a": "a line\n" * 70_000, "b": "a line;\n"})  # From each line to the end, this would time out.

    assert use("search_files", pattern=r"line(\w|\s)*;") == "b:1:a line;"


def test_searching_one_file_that_is_not_utf8_does_not_claim_that_nothing_matches():
    make({"a": "needle".encode("utf-16")})

    assert re.match("error:.*UTF-16", use("search_files", pattern="needle", path="a"))


def test_a_link_that_loops_does_not_spoil_a_search():
    make({".gitignore": "build/\n", "a": ""})
    os.symlink("loop", "loop")

    assert listed() == {".gitignore", "a"}


def test_a_pattern_that_never_ends_can_be_cancelled():
    make({"a": "a" * 60 + "!"})
    threading.Timer(0.1, (cancel := threading.Event()).set).start()

    assert re.match("error|cancelled", use("search_files", pattern="(a+)+$", cancel=cancel))


def test_a_glob_with_many_stars_does_not_hang_the_run(serve):
    make({"a" * 60: ""})
    serve(calls(("search_files", {"pattern": "", "glob": "*a" * 14 + "*b"})), "done")
    with spawn("run", "look around", "--model-name", "m") as process:
        try:
            assert process.communicate(timeout=20)[0] == "done\n"
        finally:
            process.kill()


def test_without_a_repository_dependency_folders_are_skipped_and_named():
    make(dict.fromkeys(["a", "build/b", "web/node_modules/c", "env/pyvenv.cfg", "__pycache__/d"], "needle"))
    make({".gitignore": "build/\n"})

    *found, note = use("search_files", pattern="needle").split("\n")

    assert found == ["a:1:needle", "build/b:1:needle"]
    assert note.endswith("skipped: __pycache__, env, node_modules.]")


def test_finding_nothing_also_says_what_was_skipped_and_that_can_be_searched_by_name():
    make({"node_modules/left/a": "needle"})

    assert re.fullmatch(r"no matches\n\[.*skipped: node_modules\.]", use("search_files", pattern="needle"))
    assert use("search_files", pattern="needle", path="node_modules") == "node_modules/left/a:1:needle"
