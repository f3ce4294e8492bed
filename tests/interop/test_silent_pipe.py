"""A standard input that stays open and says nothing, or says too much; and a model that never stops."""

import itertools
import socket
import subprocess
from pathlib import Path

import pytest

from prometheus import AgentRunner, ModelError, OpenAIModel
from support import chunk, spawn, stream

LIMIT = 32 * 2**20


def test_a_silent_pipe_is_refused_with_the_cures_while_a_dash_waits_for_it(serve):
    server = serve(lambda request: request["messages"][-1]["content"])
    with spawn("run", "go", "-", stdin=subprocess.PIPE) as waiting:
        assert "Waiting for the end" in waiting.stderr.readline()
        with spawn("run", "go", stdin=subprocess.PIPE) as hasty:
            assert (hasty.wait(15), hasty.stdout.read(), server.requests) == (2, "", [])
            error = hasty.stderr.read()

        assert waiting.communicate("late", timeout=15)[0] == "go\n\nlate\n"
    assert all(cure in error for cure in ("add -", "--no-input", "</dev/null", "ssh -n"))


def test_a_silent_socket_is_left_unread():
    ours, theirs = socket.socketpair()
    with ours, theirs, spawn("run", "go", "--model", "echo", stdin=theirs) as process:
        out, err = process.communicate(timeout=15)

    assert (process.returncode, out) == (0, "go\n")
    assert "left unread" in err


def test_a_pipe_that_has_begun_is_waited_for_with_a_notice_however_long_it_pauses():
    with spawn("run", "go", "--model", "echo", stdin=subprocess.PIPE) as process:
        process.stdin.write("early, ")
        process.stdin.flush()

        assert "Waiting for the end" in process.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(3)
        assert process.communicate("late", timeout=15)[0] == "go\n\nearly, late\n"


@pytest.mark.parametrize("words", [["go"], ["go", "-"]], ids=" ".join)
def test_an_endless_pipe_is_refused(serve, words):
    server = serve("done")
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as yes, spawn("run", *words, stdin=yes.stdout) as process:
        _, err = process.communicate(timeout=30)

    assert (process.returncode, server.requests) == (2, [])
    assert "32 MB" in err


@pytest.mark.parametrize(("size", "code", "length"), [(LIMIT, 0, LIMIT + 1), (LIMIT + 1, 2, 0)])
def test_input_may_have_32_mb_and_no_byte_more(size, code, length):
    Path("input").write_bytes(b"a" * size)
    with open("input") as file, spawn("run", "--model", "echo", stdin=file) as process:
        out, _ = process.communicate(timeout=60)

    assert (process.returncode, len(out)) == (code, length)


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_an_endless_stream_from_the_model_ends_in_an_error_and_is_not_asked_for_again(serve, field):
    server = serve(lambda request: stream(itertools.repeat(chunk(**{field: "more " * 20_000}))))

    with pytest.raises(ModelError, match="128 MB"):
        AgentRunner(OpenAIModel("m")).run("go", on_event=lambda event: None)

    assert len(server.requests) == 1
