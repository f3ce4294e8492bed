"""A session is a name or a whole run id, and `last` is the run that the user drove last."""

import json
from pathlib import Path

import pytest

from prometheus import AgentRunner, Journal, OpenAIModel
from support import calls, cli
from support.served_project import Project, running

LOOK = calls(("list_dir", {"path": "."}))
NAMES = {"last": lambda run_id: "last", "a digit": lambda run_id: run_id[0], "most": lambda run_id: run_id[:-1]}


def said(request):
    return [each["content"] for each in request["messages"] if each["role"] == "user"]


def newest():
    return json.loads(cli("runs", "--json", "--limit", 1).stdout)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("names")) as server:
        yield server


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_over_http_anything_but_a_whole_id_is_a_name_of_its_own(server, name):
    session = name(server.wait("Plain", "private")["run_id"])

    server.wait("Plain", "one", session=session)
    server.wait("Plain", "two", session=session)

    assert said(server.project.model.requests[-1]) == ["one", "two"]


def test_over_http_a_whole_id_names_its_conversation(server):
    first = server.wait("Plain", "one")["run_id"]
    second = server.wait("Plain", "two", session=first)["run_id"]

    server.wait("Plain", "three", session=second)

    assert said(server.project.model.requests[-1]) == ["one", "two", "three"]


def test_over_http_no_run_is_called_last(server):
    run = server.wait("Worker", server.project.script(calls(("launch", {"target": "moon"}))))

    assert (server.get("/runs/last").status, server.post("/runs/last/approve").status) == (404, 404)
    assert server.run(run["run_id"])["status"] == "needs_approval"


@pytest.mark.parametrize("name", [*NAMES.values(), str], ids=[*NAMES, "whole"])
def test_in_the_library_only_a_whole_id_joins_that_runs_conversation(serve, name):
    model = serve("done")
    with Journal("journal.db") as journal:
        runner = AgentRunner(OpenAIModel("m"), journal=journal)
        run_id = runner.run("private").run_id

        runner.run("one", session=name(run_id))

    assert said(model.requests[-1]) == (["private", "one"] if name is str else ["one"])


def test_on_the_command_line_the_start_of_an_id_is_a_name_of_its_own(serve):
    model = serve("done")
    cli("run", "private")

    done = cli("run", "one", "--session", newest()["run_id"][:8])

    assert said(model.requests[-1]) == ["one"]
    assert "new session" in done.stderr


@pytest.mark.parametrize("words", [["--continue"], ["--session", "last"]], ids=" ".join)
def test_last_passes_over_a_batchs_rows(serve, words):
    model = serve("done")
    cli("run", "mine")
    Path("rows.txt").write_text("a row\n")
    assert cli("batch", "rows.txt").returncode == 0

    assert "a row" not in cli("show", "last").stdout
    cli("run", "more", *words)
    assert said(model.requests[-1]) == ["mine", "more"]


def test_last_passes_over_a_servers_jobs_and_a_programs_runs(tmp_path, monkeypatch):
    with Project(tmp_path) as project:
        monkeypatch.setenv("OPENAI_BASE_URL", project.model.url)
        cli("run", "Plain", "mine")
        project.serve().wait("Plain", "a job")
        with Journal(".prometheus/journal.db") as journal:
            AgentRunner(OpenAIModel("m"), journal=journal).run("a program's")

        cli("run", "--continue", "more")

        assert said(project.model.requests[-1]) == ["mine", "more"]


def test_after_only_a_batch_there_is_no_last_run(serve):
    model = serve("done")
    Path("rows.txt").write_text("a row\n")
    cli("batch", "rows.txt")

    assert (cli("run", "--continue", "more").returncode, len(model.requests)) == (2, 1)


def test_a_resume_makes_an_older_run_the_last(serve):
    model = serve(LOOK, "done")
    cli("run", "older", "--max-turns", 1)
    older = newest()["run_id"]
    cli("run", "newer")
    cli("resume", older, "--max-turns", 5)

    cli("run", "--continue", "more")

    assert said(model.requests[-1]) == ["older", "more"]


@pytest.mark.parametrize("kind", ["row", "job"])
def test_a_resumed_row_or_job_does_not_become_the_last(kind, tmp_path, monkeypatch):
    with Project(tmp_path) as project:
        monkeypatch.setenv("OPENAI_BASE_URL", project.model.url)
        cli("run", "Plain", "mine")
        theirs = project.script(calls(("launch", {"target": "it"})), "done")
        if kind == "job":
            project.serve().wait("Worker", theirs)
        else:
            Path("rows.txt").write_text(theirs)
            cli("batch", "Worker", "rows.txt")
        assert cli("resume", newest()["run_id"], "--approve").stdout == "done\n"

        cli("run", "--continue", "more")

        assert said(project.model.requests[-1]) == ["mine", "more"]


@pytest.mark.parametrize("word", ["last", "LAST"])
def test_approving_needs_the_runs_id(serve, word):
    serve(calls(("write_file", {"path": ".github/ci", "content": "on: push"})), "done")
    cli("run", "go")

    refused = cli("resume", word, "--approve")

    assert (refused.returncode, newest()["status"], Path(".github").exists()) == (2, "needs_approval", False)
    assert newest()["run_id"] in refused.stderr
    assert cli("resume", word, "--no").stdout == "done\n"
