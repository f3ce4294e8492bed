"""Long files in pages, and searches with context and on long lines."""

import json
import random
import re
import subprocess

import pytest

from support.builtin_calls import make, use


def test_the_pages_of_a_long_file_add_up_to_it():
    content = "".join(f"{number} {'語' * (number % 40)}\r\n" for number in range(2000))
    make({"f": content})
    pages = [use("read_file", path="f")]

    while note := re.search(r"\n?\[[^\n]*start_line=(\d+)\.\]\n?$", pages[-1]):
        pages[-1] = pages[-1][: note.start()]
        pages.append(use("read_file", path="f", start_line=int(note[1])))

    assert len(pages) > 2
    assert "".join(pages).split() == content.split()


def test_the_plots_of_a_notebook_do_not_hide_its_cells():
    cells = [{"source": f"plot({number})", "image/png": "iVBOR" * 20_000} for number in range(20)]
    make({"n.ipynb": json.dumps({"cells": cells}, indent=1)})

    page = use("read_file", path="n.ipynb")

    assert re.findall(r"plot\((\d+)\)", page) == [str(number) for number in range(20)]


def test_a_cut_line_is_named_and_can_be_read_alone():
    make({"f": "top\n" + "語" * 3000 + "end\n" + "more\n" * 9000})

    assert "left out of line 2" in use("read_file", path="f")
    assert use("read_file", path="f", start_line=2, end_line=2) == "語" * 3000 + "end\n"


def test_a_long_line_in_a_short_file_is_whole():
    make({"f": "a\n" + "x" * 9000 + "\nb\n"})

    assert use("read_file", path="f") == "a\n" + "x" * 9000 + "\nb\n"


def grep(pattern, context, names):
    command = ["grep", "-HnE", f"-C{context}", "--no-group-separator", pattern, *names]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()


@pytest.mark.parametrize(("pattern", "context"), [("hit", 1), ("^$", 2), ("^[^a]+t$", 5)])
def test_context_is_what_grep_shows(pattern, context):
    chance = random.Random(context)
    words = ["hit", "", "a hit b", *"abcdefgh"]
    files = {f"f{n:02}": "\n".join(chance.choices(words, k=chance.randrange(25))) for n in range(30)}
    make(files)

    assert use("search_files", pattern=pattern, context=context).splitlines() == grep(pattern, context, files)


def test_context_is_what_grep_shows_around_each_megabyte():
    files = {}
    for distance in range(-4, 5):
        lines = [f"{number:0127}" for number in range(8300)]
        lines[8192 + distance] = "hit".ljust(127, "x")
        files[f"f{distance + 4}"] = "\n".join(lines) + "\n"
    make(files)

    assert use("search_files", pattern="hit", context=3).splitlines() == grep("hit", 3, files)


def test_a_line_of_megabytes_is_one_line():
    make({"f": "a" + "x" * (2**20 - 3) + "needle" + "x" * 2**20 + "z\nneedle\n"})

    assert re.findall(r"(?m)^f:(\d+):.*needle", use("search_files", pattern="needle")) == ["1", "2"]
    assert use("search_files", pattern="^x|x$") == "no matches"


@pytest.mark.parametrize("context", [-1, 1000])
def test_a_senseless_context_is_refused(context):
    assert use("search_files", pattern="a", context=context).startswith("error: ")
