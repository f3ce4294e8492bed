"""What a batch reads: tables as people save them, templates, and JSON Lines with stray lines."""

import json
from pathlib import Path

import pytest

from support import cli

TEMPLATE = ("--template", "Rate {name}: {review}")
CLEAN = 'id,name,review\n1,Zoë,"good, really; yes"\n2,Bob,"two\nlines, ""quoted"""\n'


def batch(name, content, *flags):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("batch", name, *flags)


def column(done, key):
    return [json.loads(line).get(key) for line in done.stdout.splitlines()]


@pytest.fixture
def parrot(serve):
    return serve(lambda request: request["messages"][-1]["content"])


FORMS = {
    "clean.csv": CLEAN,
    "CAPITALS.CSV": CLEAN,
    "byte order mark.csv": "\ufeff" + CLEAN,
    "windows.csv": CLEAN.replace("\n", "\r\n"),
    "old mac.csv": CLEAN.replace("\n", "\r"),
    "no last line break.csv": CLEAN.rstrip(),
    "empty rows.csv": "\n,,\n" + CLEAN.replace("\n2", "\n\n , ,\n2") + ",,\n\n",
    "empty columns.csv": ',id,name,review,,\n,1,Zoë,"good, really; yes",,\n,2,Bob,"two\nlines, ""quoted""",,\n',
    "spaces.csv": 'id, name, review\n1, Zoë, "good, really; yes"\n2, Bob, "two\nlines, ""quoted"""\n',
    "semicolons.csv": 'id;name;review\n1;Zoë;"good, really; yes"\n2;Bob;"two\nlines, ""quoted"""\n',
    "declared separator.csv": "sep=,\n" + CLEAN,
    "tabs.tsv": 'id\tname\treview\n1\tZoë\tgood, really; yes\n2\tBob\t"two\nlines, ""quoted"""\n',
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_gives_the_same_results_however_it_was_saved(name):
    done = batch(name, FORMS[name], "--model", "echo", *TEMPLATE)

    assert done.returncode == 0
    assert column(done, "output") == ["Rate Zoë: good, really; yes", 'Rate Bob: two\nlines, "quoted"']
    assert column(done, "id") == ["1", "2"]
    assert column(done, "input")[0] == {"id": "1", "name": "Zoë", "review": "good, really; yes"}


def test_the_prompt_is_the_prompt_column_in_any_case_and_the_line_is_the_spreadsheet_s_row():
    done = batch("in.csv", 'note, Prompt\na,"one\nmore"\n\nb,two\n', "--model", "echo")

    assert column(done, "output") == ["one\nmore", "two"]
    assert column(done, "line") == [2, 4]


def test_a_table_of_one_column_keeps_its_commas():
    done = batch("in.csv", 'prompt\nwell, yes\n"well, no"\n', "--model", "echo")

    assert column(done, "output") == ["well, yes", "well, no"]


def test_a_very_long_cell_is_read_whole():
    done = batch("in.csv", "id,prompt\n1," + "x" * 140_000, "--model", "echo")

    assert column(done, "output") == ["x" * 140_000]


def test_a_row_without_a_prompt_fails_alone():
    done = batch("in.csv", "id,prompt\n1,\n2,two\n", "--model", "echo")

    assert (done.returncode, column(done, "status")) == (1, ["failed", "completed"])


FAULTS = {
    "missing column": ("id,name,reveiw\n1,a,b\n", "column 'review'"),
    "title": ("Reviews of May\n\n" + CLEAN, "row 3"),
    "no header": ("1,Ada,good\n", "first row"),
    "column twice": ("name,review,Review\na,b,c\n", "2 columns"),
    "unquoted comma": (CLEAN + "3,Cy,good, really\n", "row 4"),
    "open quote": (CLEAN + '3,Cy,"good\n4,Di,bad\n', "row 4"),
    "empty": ("", "empty"),
    "Windows-1252": (CLEAN.encode("cp1252"), "UTF-8"),
    "UTF-16": (CLEAN.encode("utf-16"), "UTF-8"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_table_is_refused_with_the_cause_before_anything_is_spent(parrot, fault):
    content, cause = FAULTS[fault]

    done = batch("in.csv", content, *TEMPLATE)

    assert (done.returncode, done.stdout, parrot.requests) == (2, "", [])
    assert cause in done.stderr


def test_a_table_without_a_prompt_column_is_told_of_templates(parrot):
    done = batch("in.csv", CLEAN)

    assert (done.returncode, parrot.requests) == (2, [])
    assert "--template" in done.stderr and "review" in done.stderr


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{review}", r"{name} {{0}} \1"),
        ("{First Name}, {a.b}", "Ada, dotted"),
        ("{{name}} is {name}", "{name} is Bob"),
        ('Answer as {"who": "{name}"}', 'Answer as {"who": "Bob"}'),
        ('{name}: answer as {"score": {"taste": 1}}', 'Bob: answer as {"score": {"taste": 1}}'),
    ],
)
def test_a_template_fills_in_columns_and_leaves_other_braces_as_text(template, prompt):
    table = "name,review,first name,a.b\nBob,{name} {{0}} \\1,Ada,dotted\n"

    assert column(batch("in.csv", table, "--model", "echo", "--template", template), "output") == [prompt]


def test_a_template_without_a_column_is_refused(parrot):
    done = batch("in.csv", CLEAN, "--template", "Rate it")

    assert (done.returncode, parrot.requests) == (2, [])


def test_a_template_takes_a_json_line_s_keys_and_a_line_without_one_fails_alone(parrot):
    record = {"name": 7, "review": ["très", None]}

    done = batch("in.jsonl", f'{json.dumps(record)}\n{{"name": "Bob"}}\n', *TEMPLATE)

    assert column(done, "output") == ['Rate 7: ["très",null]', None]
    assert column(done, "input") == [record, {"name": "Bob"}]
    assert "review" in column(done, "error")[1]


@pytest.mark.parametrize(("template", "prompt"), [("Say {prompt}", "Say hi"), ("{prompt}, {prompt}", "hi, hi")])
def test_a_template_takes_a_line_of_text_as_prompt(template, prompt):
    done = batch("in.txt", "hi\n", "--model", "echo", "--template", template)

    assert (column(done, "output"), column(done, "input")) == ([prompt], ["hi"])


@pytest.mark.parametrize("name", ["in.jsonl", "in.txt"])
def test_fences_and_comments_among_json_lines_are_passed_over(parrot, name):
    done = batch(name, '```json\n# exported\n{"prompt": "one"}\n// more\n{"prompt": "two"}\n```\n')

    assert (done.returncode, column(done, "output"), len(parrot.requests)) == (0, ["one", "two"], 2)


def test_prose_among_json_lines_is_reported_and_not_sent(parrot):
    done = batch("in.jsonl", 'Here is your data:\n{"prompt": "one"}\nEnjoy!\n')

    assert (done.returncode, column(done, "status")) == (1, ["failed", "completed", "failed"])
    assert len(parrot.requests) == 1


def test_in_a_file_of_text_a_line_like_a_comment_is_a_prompt():
    done = batch("in.txt", "#1 of the week?\nplain\n// why\n", "--model", "echo")

    assert column(done, "output") == ["#1 of the week?", "plain", "// why"]
