"""`batch`: a run for each line, results in order, and a way to go on."""

import json
import os
import pty
import re
import resource
import select
import shlex
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from support import Raw, calls, cli, spawn, until, write_agent


def prompt_of(request):
    return request["messages"][1]["content"]


def batch(content, *flags):
    Path("in.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli("batch", *flags, "in.txt")


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def advice(stderr):
    """The arguments of the last command that was printed."""
    return shlex.split("batch " + stderr.rpartition(" batch ")[2].splitlines()[0])


def numbers(count):
    return "".join(f"{number}\n" for number in range(1, count + 1))


def test_results_have_their_lines_number_id_and_run():
    done = batch('\ufeffplain 🔥\r\n\r\n  \n{"prompt": "two\\nlines", "id": 7}\nplain 🔥\na\u2028b', "--model", "echo")

    results = rows(done.stdout)
    assert done.returncode == 0
    assert [(row["line"], row.get("id"), row["output"]) for row in results] == [
        (1, None, "plain 🔥"),
        (4, 7, "two\nlines"),
        (5, None, "plain 🔥"),
        (6, None, "a\u2028b"),
    ]
    assert len({row["run_id"] for row in results}) == 4
    assert "lines" in cli("show", results[1]["run_id"]).stdout


def test_agent_and_typed_answers(serve):
    server = serve('{"n": 1}')
    write_agent("Counter", "Count.")
    Path("schema.json").write_text('{"type": "object", "properties": {"n": {"type": "integer"}}}')

    done = batch("one\n", "--schema", "schema.json", "Counter")

    assert rows(done.stdout)[0]["output"] == {"n": 1}
    assert server.requests[0]["messages"][0]["content"].startswith("Count.")


def test_so_many_run_at_once_and_results_stay_in_order(serve):
    barrier, places, later = threading.Barrier(3), threading.Semaphore(3), threading.Event()

    def reply(request):
        if not places.acquire(blocking=False):
            return "too many at once"
        if int(prompt := prompt_of(request)) <= 3:
            barrier.wait(20)
        if prompt == "1":
            later.wait(20)
        if prompt == "6":
            later.set()
        places.release()
        return prompt

    serve(reply)

    done = batch(numbers(20), "--concurrency", 3)

    assert [row["output"] for row in rows(done.stdout)] == numbers(20).split()


@pytest.mark.parametrize(
    ("line", "word"),
    [
        (b'{"prompt": "cut', "JSON"),
        (b'{"text": "x"}', "prompt"),
        (b'{"prompt": 5}', "prompt"),
        (b'{"prompt": " "}', "prompt"),
        (b'{"prompt": "a", "prompt": "b"}', "twice"),
        (b"caf\xe9", "UTF-8"),
        pytest.param(b'{"prompt":' + b"[" * 5000, "JSON", id="deep"),
    ],
)
def test_bad_line_is_reported_in_its_place_and_in_the_exit_code(line, word):
    done = batch(b"first\n" + line + b"\nlast\n", "--model", "echo")

    first, bad, last = rows(done.stdout)
    assert (done.returncode, first["output"], last["output"]) == (1, "first", "last")
    assert (bad["line"], bad["status"], bad["output"]) == (2, "failed", None)
    assert word in bad["error"]


@pytest.mark.parametrize("content", ["a\nb\n".encode("utf-16"), b"a\rb\r"], ids=["UTF-16", "CR"])
def test_file_in_another_form_is_refused_before_any_run(serve, content):
    server = serve("done")

    done = batch(content)

    assert (done.returncode, done.stdout, server.requests) == (2, "", [])
    assert "UTF-8" in done.stderr


def test_json_array_is_not_run_as_lines_of_text(serve):
    server = serve("done")

    done = batch(json.dumps([{"prompt": "one"}, {"prompt": "two"}], indent=2))

    assert (done.returncode, server.requests) == (2, [])
    assert "line" in done.stderr


@pytest.mark.parametrize("words", [[], ["missing.txt"], ["."], ["Nobody", "in.txt"], ["in.txt", "--concurrency", 0]])
def test_wrong_arguments_are_a_usage_error(words):
    Path("in.txt").write_text("one\n")

    done = cli("batch", "--model", "echo", *words)

    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error:")


@pytest.mark.parametrize(
    ("reply", "status", "code"),
    [
        (Raw({"error": {"message": "not this one"}}, 400), "failed", 1),
        ({"content": "cut", "finish": "length"}, "length", 3),
        (calls(("write_file", {"path": ".github/x", "content": ""})), "needs_approval", 4),
    ],
)
def test_unfinished_run_is_reported_in_its_place_and_alone_is_redone(serve, reply, status, code):
    server = serve("one", reply, "three", "two")

    done = batch(numbers(3), "--concurrency", 1, "--root", ".")
    again = cli(*advice(done.stderr), "--yes")

    assert done.returncode == code
    assert [row["status"] for row in rows(done.stdout)] == ["completed", status, "completed"]
    assert (again.returncode, [row["output"] for row in rows(again.stdout)]) == (0, ["one", "two", "three"])
    assert list(map(prompt_of, server.requests)) == ["1", "2", "3", "2"]


def test_wrong_key_stops_it_early(serve):
    server = serve(Raw({"error": {"message": "Incorrect API key"}}, 401))

    done = batch(numbers(500), "--concurrency", 4)

    assert done.returncode == 1
    assert len(server.requests) <= 5  # One of them is the probe.
    assert "Incorrect API key" in done.stderr


def test_full_disk_stops_it_early_and_it_goes_on_later():
    Path("in.txt").write_text(numbers(60))
    limit = (resource.RLIMIT_FSIZE, (200_000, 200_000))
    process = spawn("batch", "in.txt", "--model", "echo", preexec_fn=lambda: resource.setrlimit(*limit))
    out, err = process.communicate(timeout=60)

    assert process.returncode == 1
    assert len(rows(out)) < 60
    assert "space" in err
    assert [row["output"] for row in rows(cli(*advice(err)).stdout)] == numbers(60).split()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_batch_redoes_only_what_is_unfinished(serve, number):
    over = threading.Event()
    server = serve(lambda request: (prompt_of(request) not in ("3", "6") or over.wait(60)) and prompt_of(request))
    Path("my file.txt").write_text(numbers(9))
    process = spawn("batch", "my file.txt", "--concurrency", 2)
    until(lambda: len(server.requests) == 6)
    process.send_signal(number)
    out, err = process.communicate(timeout=60)
    over.set()

    again = cli(*advice(err))

    assert process.returncode == (130 if number == signal.SIGINT else -9)
    assert [row["output"] for row in rows(again.stdout)] == numbers(9).split()
    assert sorted(map(prompt_of, server.requests[6:])) == ["3", "6", "7", "8", "9"]
    assert all(row in rows(again.stdout) for row in rows(out) if row["status"] == "completed")


def test_only_a_resumed_batch_takes_earlier_results_and_only_for_unchanged_lines(serve):
    server = serve(prompt_of)
    batch("one\ntwo\n")
    done = batch("one\ntwo\n")
    assert len(server.requests) == 4
    Path("in.txt").write_text("one\nmended\n")

    again = cli(*advice(done.stderr))

    assert [row["output"] for row in rows(again.stdout)] == ["one", "mended"]
    assert len(server.requests) == 5


def test_mistyped_batch_name_does_not_redo_everything(serve):
    server = serve("done")
    batch(numbers(3))

    done = batch(numbers(3), "--resume", "typo")

    assert (done.returncode, len(server.requests)) == (2, 3)
    assert "typo" in done.stderr


def test_printed_command_works_after_a_double_dash():
    done = batch("one\n", "--model", "echo", "--")

    assert cli(*advice(done.stderr)).stdout == done.stdout


def test_result_comes_out_while_the_input_is_still_open(serve):
    serve(prompt_of)
    with spawn("batch", "-", stdin=subprocess.PIPE) as process:
        print("one", file=process.stdin, flush=True)

        assert select.select([process.stdout], [], [], 10)[0]
        assert json.loads(process.stdout.readline())["output"] == "one"

        process.send_signal(signal.SIGTERM)
        assert process.wait(10) == 130


def test_terminal_gets_a_bar_with_rate_failures_and_time_left(serve):
    shown = threading.Event()
    serve(lambda request: shown.wait(60) and "done")
    Path("in.txt").write_text("one\n{bad\n\nthree\nfour\n")
    terminal, end = pty.openpty()
    screen = ""
    with spawn("batch", "in.txt", stderr=end) as process:
        os.close(end)
        while "/4" not in screen and select.select([terminal], [], [], 10)[0]:
            screen += os.read(terminal, 4096).decode()
        before_any_result = screen
        shown.set()
        with suppress(OSError):
            while data := os.read(terminal, 4096):
                screen += data.decode()
        os.close(terminal)

        assert len(rows(process.stdout.read())) == 4
    last = re.findall(r"\[#.*", screen.replace("\r", "\n"))[-1]
    assert all(part in last for part in ("4/4", "left", "/s", "1 failed"))
    assert "0/4" in before_any_result


def test_pipe_gets_no_bar():
    assert "\r" not in batch(numbers(3), "--model", "echo").stderr
