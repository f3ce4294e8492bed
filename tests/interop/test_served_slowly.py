"""What the server does only after seconds: keep-alives, clients that leave or dawdle, a busy stop."""

import json
import select
import socket
import subprocess
import time

import pytest

from support import Raw, calls, chunk
from support.served_project import PATIENCE, Gate, Project, events_in, running

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running(tmp_path_factory.mktemp("slowly")) as server:
        yield server


def chat(agent, prompt, streamed):
    return {"model": agent, "messages": [{"role": "user", "content": prompt}], "stream": streamed}


def test_an_agent_with_tools_sends_keep_alives_and_then_its_answer(server):
    prompt = server.project.script(gate := Gate())

    with server.open("POST", CHAT, chat("Worker", prompt, True)) as response:
        assert any(line.startswith(b":") for line in response)
        gate.open()
        assert next(events_in(response))["choices"][0]["delta"] == {"content": "released"}


def test_an_agent_with_tools_streams_a_short_answer_that_comes_slowly(server):
    def pieces():
        yield f"data: {json.dumps(chunk(content='one'))}\n\n".encode()
        time.sleep(2)  # Longer than the start of a text is held back.
        yield from gate.pieces()

    gate = Gate(" three", first=" two")
    prompt = server.project.script(Raw(pieces(), headers={"Content-Type": "text/event-stream"}))

    with server.open("POST", CHAT, chat("Worker", prompt, True)) as response:
        texts = filter(None, (each["choices"][0]["delta"].get("content") for each in events_in(response)))

        assert next(texts) == "one two"
        gate.open()
        assert next(texts) == " three"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_chat_is_cancelled_when_its_client_leaves(server, streamed):
    prompt = server.project.script(gate := Gate())

    with server.send("POST", CHAT, chat("Worker", prompt, streamed)):
        gate.reached()

    assert server.ended(server.run_of(prompt)["run_id"])["status"] == "cancelled"


def test_a_job_goes_on_when_the_client_that_waits_for_it_leaves(server):
    prompt = server.project.script(gate := Gate())
    with server.send("POST", "/Plain/run", {"prompt": prompt, "wait": True}):
        gate.reached()

    time.sleep(2)  # Long enough for a chat to be cancelled.
    gate.open()

    assert server.ended(server.run_of(prompt)["run_id"])["status"] == "completed"


def test_a_client_that_trickles_is_dropped_but_not_one_that_waits_or_was_idle(server):
    prompt = server.project.script(gate := Gate())
    with (
        server.send("POST", "/Plain/run", {"prompt": prompt, "wait": True}) as waiting,
        socket.create_connection(("127.0.0.1", server.port)) as slow,
        server.send("GET", "/health") as idle,
    ):
        gate.reached()
        idle.getresponse().read()
        slow.sendall(b"POST /Plain/run HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000\r\n\r\n")
        for round_ in range(8):
            if dropped := select.select([slow], [], [], 7)[0]:
                break
            slow.sendall(b" ")
            if round_ == 2:
                idle.request("GET", "/health", headers={"Content-Length": "1"})
            assert server.get("/health").status == 200
        gate.open()
        time.sleep(1)  # The idle connection is now older than a request may be.
        idle.send(b" ")

        assert dropped and b"released" in waiting.getresponse().read()
        assert idle.getresponse().status == 200


def test_sigterm_interrupts_a_busy_run_and_the_next_server_finishes_it(tmp_path):
    with Project(tmp_path) as project:
        old = project.serve("--workers", 1)
        prompt = project.script(calls(("note", {"text": "once"})), gate := Gate())
        ids = [old.start("Worker", prompt), old.start("Plain", "Hello")]
        gate.reached()

        old.process.terminate()
        assert (old.process.wait(PATIENCE), "Traceback" in old.log.read_text()) == (0, False)
        gate.open()
        new = project.serve()

        assert [new.ended(each)["output"] for each in ids] == ["released", "heard: Hello"]
        assert project.notes() == ["once"]


def test_sigterm_tells_a_client_whose_job_is_still_queued_which_run_it_is(tmp_path):
    with Project(tmp_path) as project:
        server = project.serve("--workers", 1)
        server.start("Plain", project.script(Gate()))
        with server.send("POST", "/Plain/run", {"prompt": "queued", "wait": True}) as waiting:
            run_id = server.run_of("queued")["run_id"]

            server.process.terminate()

            assert run_id.encode() in waiting.getresponse().read()


def test_a_chat_that_a_kill_cut_off_is_not_done_behind_its_clients_back(tmp_path):
    """Its client got an error and no run id, and asks again: the tools would act twice."""
    with Project(tmp_path) as project:
        old = project.serve()
        prompt = project.script(gate := Gate(calls(("note", {"text": "unwanted"}))), "done")
        with old.send("POST", CHAT, chat("Worker", prompt, False)):
            gate.reached()
            old.kill()
        gate.open()

        new = project.serve()

        assert new.ended(new.run_of(prompt)["run_id"])["status"] != "completed"
        assert project.notes() == []


def test_sigterm_leaves_no_stdio_call_queued_for_ever(tmp_path):
    with Project(tmp_path) as project:
        server, stdio = project.serve(), project.spawn("serve", "--stdio", "--workers", 1, stdin=subprocess.PIPE)
        for id, prompt in enumerate((project.script(Gate()), "behind")):
            params = {"name": "Plain", "arguments": {"inputs": prompt}}
            message = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
            print(json.dumps(message), file=stdio.stdin, flush=True)
            run_id = server.run_of(prompt)["run_id"]

        stdio.terminate()

        assert stdio.wait(PATIENCE) == 0
        assert server.run(run_id)["status"] != "queued"


def test_wait_never_answers_with_a_run_that_is_still_going(tmp_path):
    """A second server on the project takes up what is queued at the first."""
    with Project(tmp_path) as project:
        first, busy, wanted = project.serve("--workers", 1), Gate(), Gate()
        first.start("Plain", project.script(busy))
        busy.reached()
        with first.send("POST", "/Plain/run", {"prompt": (prompt := project.script(wanted)), "wait": True}) as waiting:
            first.run_of(prompt)
            project.serve()
            busy.open()
            wanted.reached()
            select.select([waiting.sock], [], [], 2)
            wanted.open()

            assert json.load(waiting.getresponse())["status"] == "completed"
