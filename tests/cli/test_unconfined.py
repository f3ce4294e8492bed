"""A level that can't be enforced is not granted: where namespaces are refused, and where there is no sandbox."""

import json
import re
from pathlib import Path

import pytest

from support import calls, cli, write_agent
from support.builtin_calls import make
from support.sandboxes import WITHOUT_NAMESPACES, run_under
from support.terminals import Terminal

TOUCH = calls(("run_command", {"command": "touch made"}))
QUESTION = "[y]es, [n]o: "


def without_namespaces(*words):
    return run_under(WITHOUT_NAMESPACES, *words)


def test_check_says_landlock_where_the_kernel_refuses_namespaces():
    assert re.search("sandbox.*Landlock.*needs approval", without_namespaces("check", "--model", "echo").stdout)


def test_without_namespaces_a_command_runs_once_sees_no_secret_and_changes_nothing(serve):
    make({"a": "text\n", "deep/er/.env": "hush"})
    before = Path("a").stat()
    server = serve(calls(("run_command", {"command": "cat a deep/er/.env; chmod +x a; touch a; rm a"})), "done")

    assert without_namespaces("run", "go").stdout == "done\n"
    (result,) = server.results()
    assert (result.count("text"), result.count("hush")) == (1, 0)
    assert Path("a").stat().st_ctime_ns == before.st_ctime_ns


def test_root_without_capabilities_can_run_a_confined_command(serve):
    server = serve(calls(("run_command", {"command": "echo ran; touch made"})), "done")

    run_under([*WITHOUT_NAMESPACES, "setpriv", "--bounding-set=-all"], "run", "go")  # as with --cap-drop ALL

    assert server.results()[0].startswith("exit code 1\nran\n")
    assert not Path("made").exists()


def test_without_namespaces_write_needs_approval_and_the_request_says_why_and_names_both_cures(serve):
    serve(TOUCH, "done")

    done = without_namespaces("run", "go", "--allow", "write")

    assert done.returncode == 4
    assert re.search("--allow full, or PROMETHEUS_SANDBOX=landlock.*refuses namespaces.*secret files", done.stderr)
    assert not Path("made").exists()


def test_without_namespaces_the_question_in_a_terminal_says_so_too(serve):
    serve(TOUCH, "done")

    with Terminal("run", "go", "--allow", "write", wrapper=WITHOUT_NAMESPACES) as terminal:
        terminal.expect("--allow full, or PROMETHEUS_SANDBOX=landlock")
        terminal.expect("[a]lways: ", then="y\n")

        assert terminal.finish() == 0
    assert Path("made").exists()


def test_without_namespaces_a_command_that_asks_only_to_read_needs_no_approval(serve):
    server = serve(calls(("run_command", {"command": "echo ran", "access": "read"})), "done")

    assert without_namespaces("run", "go", "--allow", "write").returncode == 0
    assert server.results() == ["exit code 0\nran\n"]
    assert "unless you give them only read access" in server.requests[0]["messages"][0]["content"]


@pytest.mark.parametrize(
    ("setting", "flags"),
    [("", "--allow write --yes"), ("", "--allow full"), ("landlock", "--allow write")],
    ids=["approved", "full", "accepted"],
)
def test_without_namespaces_write_that_is_granted_is_still_confined(serve, monkeypatch, setting, flags):
    make({"work/a": "", "outside": "hush"})
    monkeypatch.setenv("PROMETHEUS_SANDBOX", setting)
    monkeypatch.setenv("SHOP_TOKEN", "hush")
    script = "echo once >> made; cat ../outside; touch ../new; echo $SHOP_TOKEN"
    server = serve(calls(("run_command", {"command": script, "access": "write"})), "done")

    assert without_namespaces("run", "go", "--root", "work", *flags.split()).returncode == 0
    assert Path("work/made").read_text() == "once\n"
    assert not Path("new").exists()
    assert "hush" not in server.results()[0]


def test_without_namespaces_a_check_runs_at_read_but_is_refused_at_write(serve):
    server = serve("Done.")

    refused = without_namespaces("run", "go", "--until", "true", "--allow", "write")

    assert (refused.returncode, server.requests) == (2, [])
    assert "--allow full, or PROMETHEUS_SANDBOX=landlock" in refused.stderr
    assert without_namespaces("run", "go", "--until", "true").stdout == "Done.\n"


@pytest.fixture
def server(serve, monkeypatch):
    """A model that only ever answers, on a machine without a sandbox."""
    monkeypatch.setenv("PROMETHEUS_SANDBOX", "off")
    return serve("Done.")


@pytest.mark.parametrize("words", ["go --until ./check", "go --until ./check --allow write", "Clerk go"])
def test_an_unconfined_check_is_refused_before_any_request(server, words):
    write_agent("Clerk", until="./check")

    done = cli("run", *words.split())

    assert (done.returncode, server.requests) == (2, [])
    assert re.search(r"\./check.*--allow full", done.stderr)


@pytest.mark.parametrize("flags", ["--allow full", "--yes"])
def test_an_unconfined_check_runs_with_leave(server, flags):
    assert cli("run", "go", "--until", "touch made", *flags.split()).stdout == "Done.\n"
    assert Path("made").exists()


def test_one_approval_in_a_terminal_covers_every_try_of_an_unconfined_check(server):
    with Terminal("run", "go", "--until", "echo >> tries; test $(wc -l < tries) = 3") as terminal:
        terminal.expect(QUESTION)
        assert server.requests == []
        terminal.type("y\n")

        assert terminal.finish() == 0
    assert (terminal.text.count(QUESTION), len(server.requests)) == (1, 3)


@pytest.mark.parametrize("answer", ["n\n", "\n"])
def test_an_unconfined_check_that_is_not_approved_ends_the_run_before_any_request(server, answer):
    with Terminal("run", "go", "--until", "touch made") as terminal:
        terminal.expect(QUESTION, then=answer)

        assert terminal.finish() == 2
    assert server.requests == []
    assert not Path("made").exists()


@pytest.mark.parametrize("flags", ["", "--yes", "--allow full"])
def test_with_read_only_a_check_never_runs_unconfined(server, flags):
    done = cli("run", "go", "--until", "touch made", "--read-only", *flags.split())

    assert (done.returncode, server.requests) == (2, [])
    assert "--read-only" in done.stderr
    assert not Path("made").exists()


def test_a_check_that_was_confined_is_not_resumed_unconfined(serve, monkeypatch):
    serve("Done.")
    cli("run", "go", "--until", "touch made", "--max-turns", 1)
    monkeypatch.setenv("PROMETHEUS_SANDBOX", "off")

    done = cli("resume", json.loads(cli("runs", "--json").stdout)["run_id"], "--max-turns", 3)

    assert done.returncode == 2
    assert not Path("made").exists()
