"""A journal grows with what was said and changed, gives its space back, and still undoes exactly."""

import contextlib
import os
import random
from pathlib import Path

import pytest

from prometheus import AgentRunner, EchoModel, Journal, Message, OpenAIModel
from support import calls, until
from support.conversations import converse, edit
from support.stored_journals import size_of

PATH = Path("state/journal.db")


@pytest.fixture
def journal():
    with Journal(PATH) as journal:
        yield journal


def settled_size(journal):
    journal.close()  # That empties its log.
    return size_of(PATH)


def noise(rng, size):
    return rng.randbytes(size // 2).hex()


CLIENTS = {
    "all of it": lambda said: said,
    "the latest part": lambda said: said[-30:],
    "under a changing head": lambda said: [Message("user", f"It is {len(said)} o'clock."), *said],
}


@pytest.mark.parametrize("sent_part", CLIENTS.values(), ids=CLIENTS)
def test_a_history_that_is_sent_again_each_time_is_stored_once(journal, sent_part):
    rng, said, empty = random.Random(0), [], settled_size(journal)
    runner = AgentRunner(EchoModel(), journal=journal)
    for _ in range(30):
        history = sent_part(list(said))
        run_id = runner.run("And then?", history).run_id
        said += [Message("user", noise(rng, 4000)), Message("assistant", noise(rng, 4000))]

    assert settled_size(journal) - empty < 2 * 30 * 8000
    assert [each["content"] for each in journal.events(run_id)[0].history] == [each.content for each in history]


def test_a_history_comes_back_in_order_whatever_repeats_in_it(journal):
    texts = random.Random(0).choices(["yes", "no", "#", "# 0 1", "é😀"], k=300)

    result = AgentRunner(EchoModel(), journal=journal).run("go", [Message("user", text) for text in texts])

    assert [each["content"] for each in journal.events(result.run_id)[0].history] == texts


def test_prune_removes_the_history_that_only_old_runs_have_and_keeps_what_is_shared(journal):
    runner = AgentRunner(EchoModel(), journal=journal)
    runner.run("old", [Message("user", "shared"), Message("assistant", "private " * 2000)])

    def prune_meanwhile(event):
        if event.type == "reply":
            assert journal.prune(0) == 1

    run_id = runner.run("new", [Message("user", "shared")], on_event=prune_meanwhile).run_id

    assert [each["content"] for each in journal.events(run_id)[0].history] == ["shared"]
    assert not any(b"private" in each.read_bytes() for each in PATH.parent.iterdir())


def test_prune_gives_the_space_back_while_another_connection_is_open(journal):
    empty = settled_size(journal)
    with Journal(PATH) as other:
        list(AgentRunner(EchoModel(), journal=other).map(["fire " * 20_000] * 10))

        assert journal.prune(0) == 10
        assert size_of(PATH) - empty < 100_000


def numbered(rng, size):
    return "".join(f"{n} {noise(rng, 60)}\n" for n in range(size // 66))


FILLINGS = {
    "random lines": numbered,
    "one line again and again": lambda rng, size: "the same\r\n" * (size // 10),
    "one letter": lambda rng, size: "é" * (size // 2),
    "a few long lines": lambda rng, size: "".join(rng.choices([noise(rng, 300) for _ in range(3)], k=size // 300)),
}


@pytest.mark.parametrize("filling", FILLINGS.values(), ids=FILLINGS)
def test_small_edits_of_a_large_file_take_little_space_and_are_undone(journal, filling):
    rng, empty = random.Random(0), settled_size(journal)
    original = "".join(f"<{n}>{filling(rng, 100_000)}" for n in range(4)).encode()
    Path("large").write_bytes(original)

    result = converse(*(edit("large", f"<{n}>", "fire" * n) for n in (2, 0, 3)), journal=journal)

    assert settled_size(journal) - empty < 50_000
    assert list(journal.undo(result.run_id).values()) == ["restored"]
    assert Path("large").read_bytes() == original


def random_edit(rng, text):
    """A call that replaces a piece of `text`, and the new text. It cuts, inserts, repeats or swaps."""
    while True:
        start = rng.choice([0, rng.randrange(len(text))])
        old = text[start : start + rng.choice([20, 255, 256, 257, 3000])]
        if text.find(old) == text.rfind(old):
            break
    middle = rng.randrange(len(old))
    choices = [old[:middle] + "é", noise(rng, rng.choice([2, 256, 70_000])) + old, old * 2, old[middle:] + old[:middle]]
    new = rng.choice(choices) + noise(rng, 8)
    return edit("file", old, new), text.replace(old, new)


@pytest.mark.parametrize("seed", range(6))
def test_undo_takes_random_edits_back_exactly_run_by_run(journal, seed):
    rng, states = random.Random(seed), []
    text = numbered(rng, rng.choice([200, 5000, 100_000]))
    Path("file").write_text(text, encoding="utf-8")
    for _ in range(2):
        before, steps = text, []
        for _ in range(rng.randint(1, 4)):
            step, text = random_edit(rng, text)
            steps.append(step)
        states.append((converse(*steps, journal=journal).run_id, before))
        assert Path("file").read_text(encoding="utf-8") == text

    for run_id, before in reversed(states):
        assert list(journal.undo(run_id).values()) == ["restored"]
        assert Path("file").read_text(encoding="utf-8") == before


def open_files():
    names = set()
    for handle in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.add(os.readlink(f"/proc/self/fd/{handle}"))
    return names


def test_close_closes_the_connections_of_the_runner_its_sub_agents_and_its_journal(serve):
    serve(calls(("inner", {"inputs": "Hello"})), "done")
    before = open_files()
    inner = AgentRunner(OpenAIModel("m"), name="inner")
    runner = AgentRunner(OpenAIModel("m"), [inner], journal=Journal(PATH))
    runner.run("go")

    runner.close()

    until(lambda: open_files() <= before)  # The mock server closes its ends in turn.
    assert runner.run("It still works.").output == "done"
