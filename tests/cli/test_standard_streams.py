"""Input that is meant for `run` is read or refused, and a stream that is closed gives no traceback.

The waits that take seconds are in interop/test_silent_pipe.py.
"""

import os
import socket
import sys

import pytest

from support import cli, spawn, write_agent


def said(server):
    return [each["content"] for request in server.requests for each in request["messages"] if each["role"] == "user"]


@pytest.fixture
def pipe(monkeypatch):
    """The writing end of a pipe that is the standard input."""
    reader, writer = os.pipe()
    with open(reader) as stdin, open(writer, "wb", 0) as sink:
        monkeypatch.setattr(sys, "stdin", stdin)
        yield sink


@pytest.mark.parametrize("data", [b"", b" \n\n"], ids=["empty", "blank"])
@pytest.mark.parametrize("words", [["-"], ["go", "-"]], ids=" ".join)
def test_a_dash_with_empty_input_is_refused(serve, pipe, data, words):
    server = serve("done")
    pipe.write(data)
    pipe.close()

    refused = cli("run", *words)

    assert (refused.returncode, server.requests) == (2, [])
    assert "empty" in refused.stderr


def test_no_input_leaves_a_pipe_for_its_next_reader(serve, pipe):
    server = serve("done")
    pipe.write(b"the next line\n")

    done = cli("run", "go", "--no-input")

    assert (done.stdout, done.stderr, said(server)) == ("done\n", "", ["go"])
    assert sys.stdin.readline() == "the next line\n"


def test_a_dash_together_with_no_input_is_a_usage_error(serve, pipe):
    server = serve("done")

    assert (cli("run", "go", "-", "--no-input").returncode, server.requests) == (2, [])


def test_a_socket_that_has_something_to_say_is_read(serve, monkeypatch):
    server = serve("done")
    ours, theirs = socket.socketpair()
    with ours, theirs, open(theirs.fileno(), closefd=False) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        ours.sendall(b"from a parent")
        ours.shutdown(socket.SHUT_WR)

        cli("run", "go")

    assert said(server) == ["go\n\nfrom a parent"]


@pytest.mark.parametrize(
    ("words", "data"),
    [
        (["go", "--timeout", 0.1], b""),
        (["go", "--timeout", 0.1], b"a start"),
        (["go", "-", "--timeout", 0.1], b""),
        (["Hasty", "go", "-"], b"a start"),
    ],
    ids=["silent", "unfinished", "with a dash", "from config.json"],
)
def test_the_timeout_ends_the_wait_for_input(serve, pipe, words, data):
    server = serve("done")
    write_agent("Hasty", timeout=0.1)
    pipe.write(data)

    stopped = cli("run", *words)

    assert (stopped.returncode, server.requests) == (3, [])
    assert stopped.stderr.splitlines()[-1].startswith("timeout: the standard input")


def with_closed(handles, *args):
    """The exit code, the output and the errors of a command that starts without these handles."""

    def close():
        for handle in handles:
            os.close(handle)

    with spawn(*args, preexec_fn=close) as process:
        out, err = process.communicate(timeout=30)
    return process.returncode, out, err


@pytest.mark.parametrize("handles", [[0], [1], [2], [0, 1, 2]], ids=["stdin", "stdout", "stderr", "all"])
def test_a_run_with_a_closed_stream_completes_and_is_stored(handles):
    assert with_closed(handles, "run", "go", "--model", "echo") == (0, "" if 1 in handles else "go\n", "")
    assert "completed" in cli("runs").stdout


def test_with_standard_error_closed_an_error_keeps_its_code_and_stays_out_of_the_output():
    assert with_closed([2], "run", "Nobody", "go") == (2, "", "")


def test_a_dash_with_standard_input_closed_is_refused():
    code, _, err = with_closed([0], "run", "-", "--model", "echo")

    assert (code, "empty" in err) == (2, True)


def test_output_whose_reader_has_gone_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    with spawn("run", "go", "--model", "echo", stdout=writer) as process:
        os.close(writer)

        assert (process.stderr.read(), process.wait(30)) == ("", 1)
