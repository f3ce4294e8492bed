"""A batch's tools, its totals, and the terms that must hold for it to be resumed."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import Raw, calls, cli, write_agent
from support.stored_journals import install_busy_journal

REFUSAL = Raw({"error": {"message": "not this one"}}, 400)
PRICED = {"content": "done", "usage": {"prompt_tokens": 900, "completion_tokens": 100, "cost": 0.25}}


@pytest.fixture(autouse=True)
def files(isolated):
    Path("in.txt").write_text("one\ntwo\n")
    Path("object.json").write_text('{"type": "object"}')


def batch(*words):
    return cli("batch", "--concurrency", 1, *words, "in.txt")


def column(done, key):
    return [json.loads(line)[key] for line in done.stdout.splitlines()]


def resuming(done):
    return "--resume", re.search(r"--resume (\w+)", done.stderr)[1]


def test_without_an_agent_or_a_root_a_record_can_write_nothing(serve):
    server = serve(calls(("write_file", {"path": "planted", "content": "x"})), "done")

    batch("--yes")

    assert not any("tools" in request for request in server.requests)
    assert not Path("planted").exists()


def test_a_record_s_run_gains_no_tools_by_being_resumed_alone(serve):
    server = serve(REFUSAL, "done")

    done = cli("resume", column(batch(), "run_id")[0])

    assert done.stdout == "done\n"
    assert "tools" not in server.requests[-1]


@pytest.mark.parametrize("words", [["--root", "."], ["Scribe"]])
def test_a_root_or_an_agent_brings_tools(serve, words):
    serve(calls(("write_file", {"path": "note", "content": "x"})), "done")
    write_agent("Scribe", tools=["filesystem"])

    batch(*words)

    assert Path("note").read_text() == "x"


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--system", "In German."], "prompt"),
        (["--model-name", "other"], "model"),
        (["--param", "temperature=1"], "model"),
        (["--schema", "object.json"], "schema"),
    ],
)
def test_a_batch_is_not_resumed_on_other_terms(serve, flags, named):
    server = serve("un", REFUSAL)

    done = batch(*resuming(batch()), *flags)

    assert (done.returncode, done.stdout, len(server.requests)) == (2, "", 2)
    assert f"another {named}." in done.stderr and "--allow-changes" in done.stderr


def test_an_edit_of_the_agent_s_prompt_is_mixed_in_only_when_that_is_allowed(serve):
    serve("un", REFUSAL, "zwei")
    folder = write_agent("Translator", "In French.")
    again = resuming(batch("Translator"))
    (folder / "prompt.md").write_text("In German.")

    assert batch(*again, "Translator").returncode == 2
    assert column(batch(*again, "--allow-changes", "Translator"), "output") == ["un", "zwei"]


def test_another_template_keeps_no_earlier_result(serve):
    serve(lambda request: request["messages"][-1]["content"])
    again = resuming(batch("--template", "French {prompt}"))

    assert "French" not in batch(*again, "--template", "German {prompt}").stdout


def test_a_mistyped_model_can_be_mended_if_nothing_has_completed(serve):
    serve(lambda request: REFUSAL if request["model"] == "typo" else "done")
    again = resuming(batch("--model-name", "typo"))

    assert column(batch(*again, "--model-name", "right"), "output") == ["done", "done"]


def test_another_folder_server_and_limit_are_no_change(serve, monkeypatch):
    serve("un", REFUSAL)
    Path("before").mkdir()
    shutil.copy("in.txt", "before")
    monkeypatch.chdir("before")
    again = resuming(batch("--root", "."))
    monkeypatch.chdir("..")
    monkeypatch.chdir(Path("before").rename("after"))
    server = serve("deux")

    done = batch(*again, "--root", ".", "--max-turns", 3)

    assert (column(done, "output"), len(server.requests)) == (["un", "deux"], 1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("prompt", "flags", "code"),
    [
        ("Be brief.", [], 0),
        ("In German.", [], 2),
        ("Be brief.", ["--model-name", "other"], 2),
        ("Be brief.", ["--schema", "object.json"], 2),
        ("In German.", ["--allow-changes"], 0),
    ],
)
def test_a_batch_stored_by_an_earlier_version_resumes_on_the_same_terms(serve, tmp_path, version, prompt, flags, code):
    server = serve("done")
    install_busy_journal(version, tmp_path)
    write_agent("Plain", prompt)
    Path("in.txt").write_text("line one\nline two\nline three\n")
    listed = cli("runs", "--json")
    name = column(listed, "run_id")[column(listed, "prompt").index("line one")][:8]

    done = batch("--resume", name, *flags, "Plain")

    assert (done.returncode, len(server.requests)) == (code, 0 if code else 1)


def test_a_batch_ends_with_its_totals(serve):
    serve(PRICED, REFUSAL)

    last = batch().stderr.splitlines()[-1]

    assert re.fullmatch(r"1 completed, 1 failed, 1,000 tokens, \$0\.250*, [\d.]+ s", last)


@pytest.fixture
def history(serve):
    serve(PRICED, REFUSAL, PRICED)
    write_agent("Rater")
    batch("Rater")
    cli("run", "three")


@pytest.mark.parametrize(
    ("flags", "prompts"),
    [
        (["--agent", "rater"], ["two", "one"]),
        (["--status", "completed"], ["three", "one"]),
        (["--status", "completed", "--agent", "Rater", "--limit", 1], ["one"]),
        (["--since", "1h"], ["three", "two", "one"]),
        (["--since", "0.000001m"], []),
    ],
)
def test_runs_are_filtered_by_agent_status_and_age(history, flags, prompts):
    assert column(cli("runs", "--json", *flags), "prompt") == prompts


def test_runs_sums_all_that_match_and_not_only_those_shown(history):
    assert "3 runs, 2,000 tokens, $0.5" in cli("runs", "--limit", 1).stderr
    assert "2 runs, 1,000 tokens, $0.25" in cli("runs", "--agent", "Rater").stderr


@pytest.mark.parametrize("flags", [["--status", "complete"], ["--since", "May"], ["--prune", 0, "--status", "failed"]])
def test_a_wrong_filter_is_a_usage_error_and_deletes_nothing(history, flags):
    assert cli("runs", *flags).returncode == 2
    assert len(column(cli("runs", "--json"), "prompt")) == 3
