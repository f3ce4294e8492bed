"""edit_file with text that is nearly right, with several edits, and with a miss."""

import random
from pathlib import Path

import pytest

from prometheus import ToolError, builtin_tools
from support.builtin_calls import make, use


def edit(content, **arguments):
    """What the model is told, and what the file then holds."""
    make({"f": content})
    answer = use("edit_file", path="f", **arguments)
    return answer, Path("f").read_bytes().decode()


FORGIVEN = {
    "blanks after the file's lines": ("a = 1  \nb = 2\t\nc\n", "a = 1\nb = 2", "a = 1\nb = 3", "a = 1  \nb = 3\t\nc\n"),
    "blanks after the model's lines": ("a = 1\nb = 2\n", "a = 1  \nb = 2 \n", "a = 1  \nb = 3\n", "a = 1\nb = 3\n"),
    "blanks on an empty line": ("a\n    \nb\n", "a\n\nb", "a\n\nc", "a\n    \nc\n"),
    "spaces for a Makefile's tabs": (
        "all:\n\tcc a\n",
        "all:\n    cc a",
        "all:\n    cc a\n    ld",
        "all:\n\tcc a\n\tld\n",
    ),
    "tabs for spaces": ("if a:\n    b\n", "if a:\n\tb", "if a:\n\tif c:\n\t\tb", "if a:\n    if c:\n        b\n"),
    "no indentation": (
        "def f():\n    a\n    b\n",
        "a\nb",
        "a\nif c:\n    b",
        "def f():\n    a\n    if c:\n        b\n",
    ),
    "too much indentation": (
        "x:\n  a: 1\n  b: 2\n",
        "    a: 1\n    b: 2",
        "    a: 1\n    c: 3",
        "x:\n  a: 1\n  c: 3\n",
    ),
    "steps of four for two": ("a:\n  b: 1\n", "a:\n    b: 1", "a:\n    b:\n        c: 1", "a:\n  b:\n    c: 1\n"),
    "a line that steps out": (
        "def f():\n\tif a:\n\t\tb\n",
        "        b",
        "        b\n    c",
        "def f():\n\tif a:\n\t\tb\n\tc\n",
    ),
    "straight quotes": ("It’s “old” news\n", 'It\'s "old" news', 'It\'s "new" news', "It’s “new” news\n"),
    "curly quotes": ("x = 'a' + 1\n", "x = ‘a’ + 1", "x = ‘a’ + 2", "x = 'a' + 2\n"),
    "quotes between two changes": ("a = 'x' + 1\n", "a = ‘x’ + 1", "b = ‘x’ + 2", "b = 'x' + 2\n"),
    "a dash and a hard space": ("1–2\xa0km away\n", "1-2 km away", "1-2 km off", "1–2\xa0km off\n"),
    "tabs inside a line": ("ann\t1\tred\n", "ann    1    red", "ann    1    blue", "ann\t1\tblue\n"),
    "a BOM and CRLF": ("\ufeffa \r\n\tb\r\n", "a\n  b", "a\n  c\n  d", "\ufeffa \r\n\tc\r\n\td\r\n"),
    "mixed line ends": ("a \r\nb\nc\r\n", "a\nb\nc", "a\nb\nd", "a \r\nb\nd\r\n"),
    "a whole line deleted": ("\ta\n\tb \n\tc\n", "    b\n", "", "\ta\n\tc\n"),
    "a blank at the end of both": ("if a\tand b:\n", "if a and ", "if c and ", "if c\tand b:\n"),
    "a line break that the file lacks": ("a\nb", "a\nb\n", "a\nc\n", "a\nc"),
}


@pytest.mark.parametrize(("before", "old", "new", "after"), FORGIVEN.values(), ids=FORGIVEN)
def test_a_near_match_is_edited_in_the_style_of_the_file(before, old, new, after):
    answer, content = edit(before, old=old, new=new)

    assert content == after, answer


REFUSED = {
    "two near matches": ("\tx = 1\n\ty\n\tx = 1\n", "    x = 1"),
    "two near matches that overlap": ("a \na \na \n", "a\na"),
    "another nesting": ("if a:\n    b\nc\n", "if a:\n    b\n    c"),
    "a missing blank": ("a = 1\n", "a=1"),
    "another case": ("Name\n", "name"),
    "the start of a longer word": ("total = 10\n", "total = 1 "),
    "one line, deeper": ("if a:\n        b\n", "    b"),
    "one line, shallower": ("def f():\n    return None\n", "        return None\n"),
    "one line, said to be at the margin": ("if a:\n    b\n", "\nb\n"),
    "only blanks": ("a\n", "  "),
}


@pytest.mark.parametrize(("before", "old"), REFUSED.values(), ids=REFUSED)
def test_a_doubtful_match_changes_nothing(before, old):
    answer, content = edit(before, old=old, new="z")

    assert content == before
    assert answer.startswith("error: ")


def test_an_exact_match_wins_over_a_near_one():
    assert edit("it’s\nit's\n", old="it's", new="it is")[1] == "it’s\nit is\n"


def test_every_occurrence_can_be_replaced():
    answer, content = edit("aaa\nb\na\n", old="a", new="aa", replace_all=True)

    assert content == "aaaaaa\nb\naa\n"
    assert answer == "edited f at lines 1, 1, 1, 3"


def test_each_near_occurrence_keeps_its_own_indentation():
    _, content = edit("\ta\n\tb\n\t\ta\n\t\tb\n", old="a\nb", new="a\nc", replace_all=True)

    assert content == "\ta\n\tc\n\t\ta\n\t\tc\n"


def test_several_edits_are_made_in_order():
    edits = [{"old": "a", "new": "x"}, {"old": "x b", "new": "y"}, {"old": "c", "new": "z", "replace_all": True}]

    assert edit("a b c c\n", edits=edits)[1] == "y z z\n"


def test_one_failing_edit_stops_them_all_and_is_named():
    answer, content = edit("a b\n", edits=[{"old": "a", "new": "x"}, {"old": "q", "new": "y"}])

    assert content == "a b\n"
    assert "edit 2 of 2" in answer


def test_replace_all_beside_edits_is_not_dropped_with_advice_to_set_it():
    assert edit("a a\n", edits=[{"old": "a", "new": "x"}], replace_all=True)[1] == "x x\n"


@pytest.mark.parametrize("arguments", [{}, {"old": "a"}, {"new": "b"}, {"edits": []}, {"edits": [{"old": "a"}]}])
def test_half_an_edit_is_refused(arguments):
    answer, content = edit("a\n", **arguments)

    assert (answer[:7], content) == ("error: ", "a\n")


def test_a_miss_shows_the_first_line_that_really_differs():
    answer, _ = edit("x\n\tif a: \n\t\tsay(“hi”)\n\t\treturn 1\n", old='if a:\n  say("hi")\n  return 2', new="")

    assert "line 4" in answer
    assert "return 1" in answer


def test_a_miss_that_starts_within_a_line_does_not_blame_that_line():
    answer, _ = edit("x = call(a,\n    b,\n    c)\n", old="call(a,\n    b,\n    d)", new="")

    assert "line 3" in answer


def test_a_miss_on_a_long_line_shows_the_part_that_differs():
    start = "word " * 80
    answer, _ = edit(f"a\n{start}right\n", old=f"a\n{start}wrong", new="")

    assert "right" in answer


def written(lines, unit, shift=0):
    return [unit * (depth + shift) + text for depth, text in lines]


def test_however_the_model_indents_the_edit_is_the_one_that_exact_text_would_make():
    chance = random.Random(1)
    edit_file = next(each for each in builtin_tools(".") if each.name == "edit_file")
    wrong = []
    for _ in range(100):
        lines = [(0, "top:")]
        for number in range(12):
            lines.append((chance.randint(1, min(lines[-1][0] + 1, 3)), f"step('{number}');"))
        start = chance.randrange(10)
        end = start + chance.randint(2, 4)
        old = lines[start:end]
        place = chance.randrange(len(old))
        new = [*old[: place + 1], (old[place][0] + chance.randint(0, 1), "added()"), *old[place + 1 :]]
        ours, theirs = chance.choice(["\t", "  ", "    "]), chance.choice(["\t", "  ", "    "])
        shift = chance.randint(-min(depth for depth, _ in old), 1)
        line_end = chance.choice(["\n", "\r\n"])
        before = line_end.join(written(lines, ours)) + line_end
        after = line_end.join(written(lines[:start] + new + lines[end:], ours)) + line_end
        given = {"old": "\n".join(written(old, theirs, shift)), "new": "\n".join(written(new, theirs, shift))}
        if given["old"] in before.replace("\r", "") and (ours, shift) != (theirs, 0):
            continue  # It matches exactly by chance, and is rightly taken at its word.
        make({"f": before})

        try:
            edit_file.function(path="f", **given)
        except ToolError as error:
            wrong.append((given, str(error)))
        else:
            if (content := Path("f").read_bytes().decode()) != after:
                wrong.append((given, ours, content))

    assert wrong == []


def test_replacing_all_does_not_forgive_the_depth_of_a_line():
    assert (
        edit("if a:\n        x\n    x\n", old="    x\n", new="    y\n", replace_all=True)[1]
        == "if a:\n        x\n    y\n"
    )
