"""A job keeps the flags of the server that accepted it, and a conversation keeps its settings over HTTP too."""

import json

import pytest

from support import DEAD_URL, calls, until
from support.served_project import Gate, Project

GUARDED = calls(("write_file", {"path": ".github/ci", "content": "on: push"}))


@pytest.fixture
def project(tmp_path):
    with Project(tmp_path) as project:
        project.agent("Clerk", tools=["filesystem", "shell", "http"], params={"max_retries": 0})
        yield project


def offered(request):
    return {each["function"]["name"] for each in request["tools"]}


def said(request):
    return [each["content"] for each in request["messages"] if each["role"] == "user"]


def left_behind(project, *flags, then="done", **env):
    """The id of a job whose server was killed while the model thought. Asked again, that answers `then`."""
    gate = Gate()
    replies = iter([gate])
    prompt = project.script(lambda request: gate(request) if next(replies, None) else then, "done")
    server = project.serve(*flags, **env)
    run_id = server.start("Clerk", prompt)
    gate.reached()
    server.kill()
    gate.open()
    return run_id


def held(server, run_id):
    run = until(lambda: (run := server.run(run_id))["error"] and run)
    assert run["status"] == "queued"
    return run


def test_a_job_keeps_the_server_the_model_the_workspace_and_the_restrictions_of_its_server(project, serve):
    private = serve(project.reply)
    (project.path / "work").mkdir()
    (project.path / "work/only-here").touch()
    flags = ["--base-url", private.url, "--model", "big", "--root", "work", "--read-only"]
    run_id = left_behind(project, *flags, then=calls(("list_dir", {"path": "."})))

    later = project.serve()

    assert (later.ended(run_id)["output"], project.model.requests) == ("done", [])
    request = private.requests[-1]
    assert (request["model"], "write_file" in offered(request)) == ("big", False)
    assert "only-here" in request["messages"][-1]["content"]
    assert later.wait("Clerk", "new")["output"] == "heard: new"
    assert "write_file" in offered(project.model.requests[-1])


def test_a_later_servers_flags_win_and_its_restrictions_add(project, serve):
    first, second = serve(project.reply), serve(project.reply)
    run_id = left_behind(project, "--base-url", first.url, "--model", "small", "--no-shell")

    later = project.serve("--base-url", second.url, "--model", "big", "--no-http")

    assert (later.ended(run_id)["output"], len(first.requests)) == ("done", 1)
    (request,) = second.requests
    assert request["model"] == "big"
    assert offered(request) & {"read_file", "run_command", "http_get"} == {"read_file"}


@pytest.mark.parametrize(
    ("first", "later", "status"), [(["--yes"], [], "needs_approval"), ([], ["--yes"], "completed")], ids=["had", "has"]
)
def test_a_job_has_only_the_permissions_of_the_server_that_drives_it(project, first, later, status):
    run_id = left_behind(project, *first, then=GUARDED)

    assert project.serve(*later).ended(run_id)["status"] == status
    assert (project.path / ".github/ci").exists() == (status == "completed")


def test_a_changed_environment_cures_a_held_job(project):
    first = project.serve("--param", "seed=7", OPENAI_BASE_URL=DEAD_URL, OPENAI_MODEL="wrong")
    run_id = first.start("Clerk", "Hello")
    held(first, run_id)
    first.kill()

    later = project.serve(OPENAI_MODEL="right")

    assert later.ended(run_id)["output"] == "heard: Hello"
    assert (project.model.requests[-1]["model"], project.model.requests[-1]["seed"]) == ("right", 7)


def test_an_old_job_whose_server_is_down_holds_no_new_job_of_the_same_agent(project):
    first = project.serve("--base-url", DEAD_URL)
    run_id = first.start("Clerk", "old")
    first.kill()
    later = project.serve()

    assert DEAD_URL in held(later, run_id)["error"]
    assert later.wait("Clerk", "new")["output"] == "heard: new"
    assert (later.run(run_id)["status"], project.asked("old")) == ("queued", [])


def test_a_server_leaves_another_projects_job_in_a_shared_state_folder_alone(project, tmp_path_factory):
    shared = {"PROMETHEUS_STATE": str(tmp_path_factory.mktemp("state")), "PROMETHEUS_TOKEN": "made-up"}
    run_id = left_behind(project, **shared)

    with Project(tmp_path_factory.mktemp("other")) as other:
        other.agent("Clerk")
        assert other.serve(**shared).wait("Clerk", "own")["output"] == "heard: own"
        assert len(other.model.requests) == 1

    assert project.serve(**shared).ended(run_id)["output"] == "done"


def test_a_later_servers_key_is_not_sent_to_the_server_that_a_job_has_kept(project, serve):
    private = serve(project.reply)
    run_id = left_behind(project, "--base-url", private.url)

    later = project.serve(OPENAI_API_KEY="sk-made-up-later-0123456789")

    assert later.ended(run_id)["output"] == "done"
    assert [each["Authorization"] for each in private.headers] == [None, None]


@pytest.mark.parametrize("by", ["name", "run id"])
def test_a_follow_up_on_a_later_server_keeps_the_conversations_settings(project, serve, by):
    private = serve(project.reply)
    first = project.serve("--base-url", private.url, "--read-only")
    run = first.wait("Clerk", "one", session="talk")
    first.kill()

    project.serve().wait("Clerk", "two", session="talk" if by == "name" else run["run_id"])

    assert (said(private.requests[-1]), project.model.requests) == (["one", "two"], [])
    assert "write_file" not in offered(private.requests[-1])


def test_a_conversation_from_the_command_line_keeps_its_settings_over_http(project, serve):
    private = serve(project.reply)
    project.spawn("run", "Clerk", "one", "--session", "talk", "--base-url", private.url, "--read-only").communicate()

    project.serve().wait("Clerk", "two", session="talk")

    assert (said(private.requests[-1]), project.model.requests) == (["one", "two"], [])
    assert "write_file" not in offered(private.requests[-1])


def test_a_conversation_from_the_command_line_does_not_go_to_the_servers_other_environment(project, serve):
    project.spawn("run", "Clerk", "one", "--session", "talk").communicate()
    other = serve("done")
    server = project.serve(OPENAI_BASE_URL=other.url)

    refused = server.post("/Clerk/run", {"prompt": "two", "session": "talk", "wait": True})

    assert (refused.status, other.requests) == (409, [])
    assert "--base-url" in refused.error


def test_a_run_from_the_command_line_that_is_approved_over_http_keeps_its_own_server_and_model(project, serve):
    private, other = serve(GUARDED, "done"), serve("done")
    events, _ = project.spawn("run", "Clerk", "go", "--base-url", private.url, "--model", "own", "--json").communicate()
    run_id = json.loads(events.splitlines()[-1])["run_id"]
    server = project.serve("--base-url", other.url, "--model", "other", "--no-shell")

    server.post(f"/runs/{run_id}/approve")

    assert (server.ended(run_id)["output"], other.requests) == ("done", [])
    assert (private.requests[-1]["model"], "run_command" in offered(private.requests[-1])) == ("own", False)
