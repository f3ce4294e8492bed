"""The filters of `GET /runs`."""

from urllib.parse import urlencode

import pytest

from support import Raw, calls
from support.served_project import running

LONG = "ash " * 100 + "phoenix"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("finding")) as server:
        script = server.project.script
        first = server.wait("Plain", "Light the Fire")
        server.wait("Worker", "Feed the fire", session=first["run_id"])
        server.wait("Worker", script(calls(("launch", {"target": "moon"})), prompt="Launch it"), session="sky")
        server.wait("Plain", script(Raw({"error": {"message": "no"}}, 400), prompt="Größe: 100% of ÖL"))
        server.wait("Plain", LONG)
        yield server


def found(server, field="prompt", **query):
    return [run[field] for run in server.get(f"/runs?{urlencode(query)}").json]


@pytest.mark.parametrize(
    ("query", "prompts"),
    [
        ({"status": "needs_approval"}, ["Launch it"]),
        ({"status": "interrupted"}, []),
        ({"agent": "worker"}, ["Launch it", "Feed the fire"]),
        ({"agent": "Nobody"}, []),
        ({"session": "sky"}, ["Launch it"]),
        ({"q": "FIRE"}, ["Feed the fire", "Light the Fire"]),
        ({"q": "öl"}, ["Größe: 100% of ÖL"]),
        ({"q": "%"}, ["Größe: 100% of ÖL"]),
        ({"q": "' OR 1 --"}, []),
        ({"q": "fire", "agent": "Plain", "status": "completed"}, ["Light the Fire"]),
    ],
    ids=str,
)
def test_filters_give_the_matching_runs_newest_first(server, query, prompts):
    assert found(server, **query) == prompts


def test_a_search_reads_a_long_prompt_to_its_end(server):
    assert found(server, "output", q="phoenix") == [f"heard: {LONG}"]


def test_a_filtered_list_comes_in_pages(server):
    (newest,) = found(server, "run_id", q="fire", limit=1)

    assert found(server, q="fire", before=newest) == ["Light the Fire"]


def test_a_conversation_includes_the_job_that_began_it_and_has_its_title(server):
    (first,) = found(server, "run_id", q="Light")

    assert found(server, session=first) == ["Feed the fire", "Light the Fire"]
    assert found(server, "title", session=first) == ["Light the Fire"] * 2


def test_a_brief_list_leaves_out_the_answers(server):
    assert found(server, "output", q="fire", brief="") == [None, None]


def test_an_unknown_status_is_refused_with_the_choices(server):
    answer = server.get("/runs?status=complete")

    assert answer.status == 400
    assert "'completed'" in answer.error
