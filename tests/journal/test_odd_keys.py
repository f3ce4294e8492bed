"""A key is masked in the journal whatever it looks like, and the run can still be read."""

import json

import pytest

from prometheus import AgentRunner, Journal, OpenAIModel
from support import calls


def look_up(number: int):
    return "found"


def stored(key, prompt):
    """The run and its events, as a journal that is opened afterwards has them."""
    with Journal("journal.db") as journal:
        run_id = AgentRunner(OpenAIModel("m", api_key=key), [look_up], journal=journal).run(prompt).run_id
    with Journal("journal.db") as journal:
        return journal.run(run_id), journal.events(run_id)


def test_a_numeric_key_is_masked_in_text_and_breaks_no_number(serve):
    serve(calls(("look_up", {"number": 94815162342})), "It is 481516234.")

    run, events = stored("481516234", "Is it 481516234?")

    assert (run["status"], run["prompt"], run["output"]) == ("completed", "Is it [secret]?", "It is [secret].")
    assert [each.arguments for each in events if each.type == "tool_finished"] == [{"number": 94815162342}]


@pytest.mark.parametrize("key", ['made"up"key-7301', "made\\up\\key-7302", '7303","made":"up'])
def test_a_key_that_json_escapes_is_masked(serve, key):
    serve(f"It is {key}.")

    run, events = stored(key, f"Is it {key}?")

    assert (run["prompt"], run["output"]) == ("Is it [secret]?", "It is [secret].")
    assert json.dumps(key)[1:-1] not in json.dumps(events)
