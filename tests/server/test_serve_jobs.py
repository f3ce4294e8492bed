"""Jobs over HTTP: starting, reading, following, approving and cancelling them."""

import concurrent.futures

import pytest

from support import Raw, calls
from support.served_project import Gate, events_in, running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("jobs"), "--workers", 2) as server:
        yield server


@pytest.fixture
def script(server):
    return server.project.script


def said(messages):
    return [each["content"] for each in messages if each["role"] != "system"]


def test_a_plain_job_finishes_by_itself(server):
    answer = server.post("/Plain/run", {"prompt": "Hello"})

    run = server.ended(answer.json["run_id"])
    assert (answer.status, answer.json) == (200, {"status": "started", "agent": "Plain", "run_id": run["run_id"]})
    assert (run["agent"], run["status"], run["output"]) == ("Plain", "completed", "heard: Hello")
    assert run["usage"]["completion_tokens"] == 5


def test_wait_answers_with_the_finished_run(server, script):
    run = server.wait("Typed", script('{"embers": 3}'))

    assert (run["status"], run["output"]) == ("completed", {"embers": 3})
    assert run == server.run(run["run_id"][:10])


@pytest.mark.parametrize("prompt", ["Ünï 🔥 \u2028 火", "two\r\nlines\0", "x" * 1_000_000], ids=len)
def test_a_prompt_reaches_the_model_unchanged(server, prompt):
    assert server.wait("Plain", prompt)["output"] == f"heard: {prompt}"


def test_half_a_surrogate_pair_does_no_harm(server):
    assert server.wait("Plain", "cut \ud83d", session="cut \ud83d")["status"] == "completed"


def test_a_failed_run_says_why(server, script):
    run = server.wait("Plain", script(Raw({"error": {"message": "out of embers"}}, 400)))

    assert (run["status"], run["output"]) == ("failed", None)
    assert "out of embers" in run["error"]


def test_agents_are_listed_with_what_they_take(server):
    assert {"name": "Plain", "description": "Any question."} in server.get("/agents").json


def test_runs_are_listed_newest_first_in_pages(server):
    first, second, third = (server.wait("Plain", "Hello")["run_id"] for _ in range(3))

    assert [run["run_id"] for run in server.get("/runs?limit=2").json] == [third, second]
    assert [run["run_id"] for run in server.get(f"/runs?limit=1&before={second}").json] == [first]


def test_no_more_runs_work_at_once_than_there_are_workers(server, script):
    prompt = script(gate := Gate())
    ids = [server.start("Plain", prompt) for _ in range(3)]
    gate.reached()
    gate.reached()

    statuses = [server.run(each)["status"] for each in ids]
    gate.open()

    assert statuses == ["running", "running", "queued"]
    assert [server.ended(each)["output"] for each in ids] == ["released"] * 3


def test_clients_at_once_each_get_their_own_answer(server):
    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        runs = list(pool.map(lambda n: server.wait("Plain", f"n{n}", session=f"many-{n % 3}"), range(12)))

    assert [run["output"] for run in runs] == [f"heard: n{n}" for n in range(12)]


def test_runs_of_a_session_take_turns_and_hold_no_worker_meanwhile(server, script):
    prompt = script(gate := Gate())
    ids = [server.start("Plain", each, session="turns") for each in (prompt, "second", "third")]
    gate.reached()

    other = server.wait("Plain", "Hello")
    statuses = [server.run(each)["status"] for each in ids]
    gate.open()
    server.ended(ids[2])

    assert (other["status"], statuses) == ("completed", ["running", "queued", "queued"])
    assert said(server.project.asked("third")[0]) == [prompt, "released", "second", "heard: second", "third"]


def test_a_cancelled_job_leaves_its_sessions_line(server, script):
    prompt = script(gate := Gate())
    _, dropped, last = (server.start("Plain", each, session="gap") for each in (prompt, "dropped", "kept"))

    cancelled = server.post(f"/runs/{dropped}/cancel").json
    gate.open()

    assert (cancelled["status"], server.ended(last)["status"]) == ("cancelled", "completed")
    assert not server.project.asked("dropped")
    assert server.events(dropped)[-1]["stop_reason"] == "cancelled"


def test_a_session_goes_on_past_a_call_that_was_never_approved(server, script):
    server.wait("Worker", script(calls(("launch", {"target": "never"}))), session="left")

    assert server.wait("Worker", "never mind", session="left")["output"] == "heard: never mind"
    assert "never" not in server.project.notes()


def test_cancel_stops_a_run_whose_model_hangs(server, script):
    run_id = server.start("Plain", script(gate := Gate()))
    gate.reached()

    assert server.post(f"/runs/{run_id}/cancel", {}).status == 200
    assert server.ended(run_id)["status"] == "cancelled"


@pytest.mark.parametrize("action", ["cancel", "approve", "deny"])
def test_a_finished_run_cannot_be_steered(server, action):
    run = server.wait("Plain", "Hello")

    answer = server.post(f"/runs/{run['run_id']}/{action}")

    assert answer.status == 409 and "completed" in answer.error
    assert server.run(run["run_id"]) == run


@pytest.mark.parametrize(
    ("action", "status"), [("approve", "completed"), ("deny", "completed"), ("cancel", "cancelled")]
)
def test_a_call_runs_only_if_it_is_approved(server, script, action, status):
    run = server.wait("Worker", script(calls(("launch", {"target": action})), "done"))
    assert run["status"] == "needs_approval"
    assert [(each["name"], each["arguments"]) for each in run["pending"]] == [("launch", {"target": action})]

    server.post(f"/runs/{run['run_id']}/{action}")

    assert server.ended(run["run_id"])["status"] == status
    assert server.project.notes().count(action) == (action == "approve")


def test_jobs_that_wait_for_approval_hold_no_worker(server, script):
    prompt = script(calls(("launch", {"target": "idle"})))

    assert [server.wait("Worker", prompt)["status"] for _ in range(3)] == ["needs_approval"] * 3
    assert server.wait("Plain", "Hello")["status"] == "completed"


def test_calls_are_answered_one_by_one_and_a_stale_answer_approves_nothing(server, script):
    run = server.wait("Worker", script(calls(("launch", {"target": "yes"}), ("launch", {"target": "no"})), "done"))
    path, first = f"/runs/{run['run_id']}", {"call_id": run["pending"][0]["call_id"]}

    server.post(f"{path}/approve", first)
    (second,) = server.ended(run["run_id"])["pending"]
    assert server.post(f"{path}/approve", first).status == 409
    server.post(f"{path}/deny", {"call_id": second["call_id"]})

    assert server.ended(run["run_id"])["status"] == "completed"
    assert [each for each in server.project.notes() if each in ("yes", "no")] == ["yes"]


def test_a_misspelt_call_id_does_not_approve_whatever_waits(server, script):
    run = server.wait("Worker", script(calls(("launch", {"target": "unmeant"})), "done"))

    answer = server.post(f"/runs/{run['run_id']}/approve", {"callId": "another"})

    assert answer.status == 400 and "callId" in answer.error
    assert server.run(run["run_id"]) == run


def test_approving_many_times_at_once_runs_the_call_once(server, script):
    run_id = server.wait("Worker", script(calls(("launch", {"target": "once"})), "done"))["run_id"]

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        statuses = sorted(pool.map(lambda _: server.post(f"/runs/{run_id}/approve").status, range(6)))

    assert statuses == [200] + [409] * 5
    assert (server.ended(run_id)["status"], server.project.notes().count("once")) == ("completed", 1)


def test_events_arrive_while_the_run_works(server, script):
    first, second = Gate(calls(("note", {"text": "live"}))), Gate(" and rest", first="start")
    run_id = server.start("Worker", script(first, second))
    first.reached()

    with server.open("GET", f"/runs/{run_id}/events") as response:
        events = events_in(response)
        assert next(events)["type"] == "run_started"
        first.open()
        assert [next(events)["type"] for _ in range(4)] == ["reply", "tool_started", "tool_finished", "text"]
        second.open()
        rest = list(events)

    assert response.headers["Content-Type"] == "text/event-stream"
    assert (rest[0]["text"], rest[-1]["output"]) == (" and rest", "start and rest")


def test_the_end_of_a_job_that_was_cancelled_while_it_waited_has_a_depth_too(server, script):
    run = server.wait("Worker", script(calls(("launch", {"target": "nowhere"}))))

    server.post(f"/runs/{run['run_id']}/cancel")

    events = server.events(run["run_id"])
    assert events[-1]["stop_reason"] == "cancelled"
    assert {event["depth"] for event in events} == {0}


def test_events_go_on_after_the_last_event_id(server, script):
    run_id = server.wait("Worker", script(calls(("Plain", {"inputs": "Hello"})), "done"))["run_id"]
    events = server.events(run_id)

    assert {(each["agent"], each["run_id"]) for each in events} == {("Worker", run_id), ("Plain", f"{run_id}.1")}
    assert b"id: 3\n" in server.get(f"/runs/{run_id}/events").body
    for seen in (0, 3, len(events), 999):
        assert server.events(run_id, Last_Event_ID=str(seen)) == events[seen:]


def test_a_follower_gets_each_event_once_whenever_it_joins(server, script):
    prompt = script(*[calls(("count", {}), ("count", {})) for _ in range(3)], "done")
    for _ in range(4):
        events = server.events(server.start("Worker", prompt))

        numbers = [each["seq"] for each in events if "seq" in each]
        assert (numbers, events[-1]["type"]) == (list(range(1, len(numbers) + 1)), "run_finished")


def test_a_follower_that_leaves_does_not_stop_the_job(server, script):
    run_id = server.start("Plain", script(gate := Gate()))
    with server.open("GET", f"/runs/{run_id}/events") as response:
        next(events_in(response))

    gate.open()

    assert server.ended(run_id)["status"] == "completed"
