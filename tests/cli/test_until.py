"""A command that must pass before a run is completed."""

import json
from pathlib import Path

from support import calls, cli, write_agent
from support.wire_formats import refusal

MAKE = calls(("write_file", {"path": "made", "content": "x"}))


def events(done, kind):
    return [event for event in map(json.loads, done.stdout.splitlines()) if event["type"] == kind]


def newest():
    return json.loads(cli("runs", "--json", "--limit", 1).stdout)


def test_only_the_answer_that_passes_is_printed(serve):
    server = serve("Too early.", MAKE, "Made.")

    done = cli("run", "go", "--until", "cat made", "--allow", "write")

    assert (done.returncode, done.stdout) == (0, "Made.\n")
    assert "No such file" in server.requests[1]["messages"][-1]["content"]
    assert "cat made" in cli("show", newest()["run_id"]).stdout


def test_five_failures_stop_the_run_and_a_resume_checks_again(serve):
    server = serve("Done.")

    done = cli("run", "go", "--until", "test -f made")

    assert (done.returncode, done.stdout, len(server.requests)) == (3, "", 5)
    assert "test -f made" in done.stderr
    assert "check_failed" in newest().values()
    Path("made").touch()
    resumed = cli("resume", newest()["run_id"], "--json")
    assert resumed.returncode == 0
    assert [event["passed"] for event in events(resumed, "check")][-1:] == [True]


def test_the_check_survives_a_failed_request(serve):
    serve(refusal(401), "Done.")
    assert cli("run", "go", "--until", "false", "--max-turns", 1).returncode == 1

    done = cli("resume", newest()["run_id"])

    assert (done.returncode, done.stdout) == (3, "")


def test_the_model_gets_the_end_of_a_long_output(serve):
    server = serve("Done.")

    cli("run", "go", "--until", "seq 100000; echo the verdict >&2; exit 7", "--max-turns", 2)

    told = server.requests[1]["messages"][-1]["content"]
    assert "100000\nthe verdict\n[This ran with read access" in told
    assert "exit code 7" in told
    assert len(told) < 5000


def test_the_check_runs_in_the_workspace_and_is_confined(serve):
    serve("Done.")
    Path("work").mkdir()
    Path("work/inside").touch()

    done = cli("run", "go", "--root", "work", "--until", "ls; touch new", "--json", "--max-turns", 1)

    (check,) = events(done, "check")
    assert not check["passed"]
    assert "inside" in check["output"] and "--allow write" in check["output"]
    assert not Path("work/new").exists()


def test_the_check_is_not_given_the_key(serve, monkeypatch):
    serve("Done.")
    monkeypatch.setenv("OPENAI_API_KEY", "made-up-0123456789")

    assert cli("run", "go", "--until", 'test -z "$OPENAI_API_KEY"', "--max-turns", 1).returncode == 0


def test_the_check_needs_no_shell_tool_and_no_approval(serve):
    serve("Done.")
    write_agent("Clerk", until="echo fine", tools=["run_command"], needs_approval=["run_command"])

    (check,) = events(cli("run", "Clerk", "go", "--no-shell", "--json"), "check")

    assert (check["command"], check["passed"]) == ("echo fine", True)


def test_the_flag_overrides_the_config(serve):
    serve("Done.")
    write_agent("Clerk", until="false")

    assert cli("run", "Clerk", "go", "--until", "true").stdout == "Done.\n"


def test_an_empty_command_is_refused_and_not_taken_for_a_pass(serve):
    serve("Done.")

    assert cli("run", "go", "--until", "").returncode == 2
    assert cli("run", "go", "--until", " ").returncode == 2


def test_only_a_valid_typed_answer_is_checked(serve):
    Path("count.json").write_text(json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}}))
    serve(*(calls(("final_answer", {"n": n})) for n in ("many", 1)), MAKE, calls(("final_answer", {"n": 2})))

    done = cli("run", "go", "--schema", "count.json", "--until", "test -f made", "--allow", "write", "--json")

    assert [event["passed"] for event in events(done, "check")] == [False, True]
    assert events(done, "run_finished")[0]["output"] == {"n": 2}


def test_a_plan_is_checked_only_once_it_is_done(serve):
    write_agent("Clerk", strategy_name="default", until="true")
    plans = [{"plan": [{"step_name": "a", "checked": checked}], "content": "x"} for checked in (False, True)]
    server = serve(*map(json.dumps, plans))

    done = cli("run", "Clerk", "go", "--json")

    assert (done.returncode, len(server.requests), len(events(done, "check"))) == (0, 2, 1)


def test_the_runs_timeout_ends_a_check_that_hangs(serve):
    serve("Done.")

    done = cli("run", "go", "--until", "sleep 600", "--timeout", 0.2)

    assert (done.returncode, done.stdout) == (3, "")
    assert "timeout" in newest().values()
