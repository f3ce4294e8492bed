"""The journal under gunicorn, with few open files, with large things, and as the system sees its writes."""

import contextlib
import itertools
import os
import random
import re
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from places import GUNICORN, STRACE

from prometheus import Journal
from support import REPO, calls, cli, until
from support.conversations import converse, edit
from support.served_project import Project, Server
from support.stored_journals import install_busy_journal, size_of
from support.troubles import rows

JOURNAL = Path(".prometheus/journal.db")
PROMETHEUS = [sys.executable, "-m", "prometheus"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(REPO))


APPLICATION = """
import threading
from prometheus import AgentRunner, Journal, OpenAIModel

runner = AgentRunner(OpenAIModel("m"), journal=Journal("journal.db"))
runner.run("warm up")

def keep_busy():
    while True:
        runner.run("in the master")

threading.Thread(target=keep_busy, daemon=True).start()

def app(environ, start_response):
    result = runner.run(environ["PATH_INFO"])
    start_response("200 OK", [])
    return [f"{result.run_id} {result.output}".encode()]
"""


@pytest.mark.parametrize(("threads", "ending"), [(1, signal.SIGTERM), (4, signal.SIGKILL)])
def test_gunicorn_with_preload_loses_no_run_while_its_workers_come_and_go(serve, tmp_path, threads, ending):
    serve(lambda request: request["messages"][-1]["content"])
    Path("application.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listener, open("log", "w") as log:
        flags = f"--preload --workers 3 --threads {threads} --max-requests 15 --bind fd://{listener.fileno()}"
        options = {"pass_fds": [listener.fileno()], "stderr": log, "env": {**os.environ, "HOME": str(tmp_path)}}
        options["env"].pop("XDG_RUNTIME_DIR", None)

        def ask(number):
            # A threaded worker that retires drops the connections that it has not begun on.
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{number}"
            for _ in range(5):
                with contextlib.suppress(ConnectionError), urllib.request.urlopen(url, timeout=20) as response:
                    return response.read().decode().split()

        with subprocess.Popen(
            [GUNICORN, *flags.split(), "application:app"], start_new_session=True, **options
        ) as master:
            try:
                with ThreadPoolExecutor(6) as pool:
                    answers = dict(pool.map(ask, range(100)))
                master.send_signal(ending)
                master.wait(40)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(master.pid, signal.SIGKILL)

    with Journal("journal.db") as journal:
        outputs = {run["run_id"]: run["output"] for run in journal.runs()}
    assert list(answers.values()) == [f"/{number}" for number in range(100)]
    assert {run_id: outputs.get(run_id) for run_id in answers} == answers
    assert Path("log").read_text().count("Booting worker") > 3


AT_ONCE = """
import collections, resource, threading
from prometheus import *

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
everyone = threading.Barrier(2000)

@tool(sequential=True)
def meet() -> None:
    "Wait until all runs are under way."
    everyone.wait(30)

inner = AgentRunner(OpenAIModel("inner"), name="inner")
with AgentRunner(OpenAIModel("outer"), [meet, inner], journal=Journal("journal.db")) as runner:
    results = list(runner.map(["go"] * 2000, concurrency=2000))
    print(*collections.Counter(each.error or each.output for each in results))
    print(*collections.Counter(run["status"] for run in runner.journal.runs()).most_common())
"""


def test_2000_journalled_runs_at_once_work_under_1024_open_files(serve):
    """Each of two models answers nobody until 700 requests are open, as a slow one would."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    crowds = {model: (itertools.count(1), threading.Event()) for model in ("inner", "outer")}

    def reply(request):
        arrivals, is_crowded = crowds[request["model"]]
        if next(arrivals) < 700:
            is_crowded.wait(3)
        is_crowded.set()
        last = request["messages"][-1]
        if request["model"] == "inner" or last["role"] == "tool":
            return last["content"]
        return calls(("meet", {}), ("inner", {"inputs": "ok"}))

    serve(reply)

    done = subprocess.run([sys.executable, "-c", AT_ONCE], capture_output=True, text=True, timeout=120)

    assert done.stdout.splitlines() == ["ok", "('completed', 2000)"], done.stderr


def test_ten_small_edits_of_a_10_mb_file_take_little_space_and_are_undone():
    rng = random.Random(0)
    original = "".join(f"<{n}> {rng.randbytes(46).hex()}\n" for n in range(100_000)).encode()
    Path("large").write_bytes(original)
    edits = [edit("large", f"<{n}>", "fire" * rng.randrange(9)) for n in rng.sample(range(100_000), 10)]

    with Journal(JOURNAL) as journal:
        run_id = converse(*edits, journal=journal).run_id

    assert Path("large").read_bytes().count(b"<") == 100_000 - 10
    assert size_of(JOURNAL) < 1_000_000
    assert cli("undo", run_id).returncode == 0
    assert Path("large").read_bytes() == original


def test_a_long_chat_takes_a_few_times_its_own_size_and_prune_gives_that_back_beside_the_server(tmp_path):
    rng, messages = random.Random(0), []
    with Project(tmp_path) as project:
        server = project.serve("--model", "echo")
        for _ in range(100):
            messages.append({"role": "user", "content": rng.randbytes(1750).hex()})
            answer = server.post("/v1/chat/completions", {"model": "Plain", "messages": messages})
            messages.append(answer.json["choices"][0]["message"])
        with contextlib.closing(sqlite3.connect(JOURNAL)) as database:
            ((used,),) = database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")

        assert used < 5 * 700_000
        assert cli("runs", "--prune", 0).returncode == 0
        assert size_of(JOURNAL) < 700_000
        assert server.wait("Plain", "Hello")["status"] == "completed"


def test_pruning_again_and_again_beside_a_busy_server_costs_no_job(tmp_path):
    with Project(tmp_path) as project, ThreadPoolExecutor(8) as pool:
        server = project.serve()

        def job(number):
            prompt = project.script(calls(("note", {"text": f"{number}"})), "done")
            return server.post("/Worker/run", {"prompt": prompt, "wait": True})

        jobs = [pool.submit(job, number) for number in range(200)]
        while not jobs[-1].done():
            assert cli("runs", "--prune", 0).returncode == 0
            time.sleep(0.05)

        assert [each.result().body for each in jobs if each.result().status != 200] == []
        assert sorted(map(int, project.notes())) == list(range(200))


def traced(*words):
    """A command that runs the command line, and lists its writes, syncs and answers in the file `trace`."""
    watched = "trace=pwrite64,fsync,fdatasync,sendto,rename,renameat,renameat2"
    return [STRACE, "-f", "-qq", "-y", "-s", "4200", "-e", watched, "-o", "trace", *PROMETHEUS, *words]


def is_synced_between(stored, acted):
    """Whether the journal's log is synced after it first holds `stored`, and before the first call like `acted`."""
    before = re.split(acted, Path("trace").read_text(), maxsplit=1)
    assert len(before) == 2
    return bool(re.search(rf"(?s)pwrite64\(\d+<[^>]*-wal>[^\n]*{stored}.*sync\(\d+<[^>]*-wal>", before[0]))


def test_a_job_is_synced_before_its_200(tmp_path):
    with Project(tmp_path) as project, open("log", "w") as log:
        env = {**os.environ, "PROMETHEUS_TOKEN": "made-up-token-for-a-test"}
        command = traced("serve", "--port", "0", "--model", "echo")
        with subprocess.Popen(command, stderr=log, env=env, start_new_session=True) as process:
            try:
                port = until(lambda: re.search(r"127\.0\.0\.1:(\d+)", Path("log").read_text()))[1]
                server = Server(project, int(port), env["PROMETHEUS_TOKEN"])
                ids = [server.start("Plain", f"job {n}") for n in range(3)]
            finally:
                os.killpg(process.pid, signal.SIGTERM)

    assert [is_synced_between(run_id, rf"sendto\([^\n]*{run_id}") for run_id in ids] == [True] * 3


def test_undo_data_is_synced_before_the_file_is_replaced(serve):
    Path("notes.txt").write_text("irreplaceable and cold")
    serve(calls(("edit_file", {"path": "notes.txt", "old": "cold", "new": "warm"})), "done")

    subprocess.run(traced("run", "go"), check=True, capture_output=True)

    assert is_synced_between("irreplaceable", r'rename\w*\([^\n]*notes\.txt"')


def test_a_kill_at_any_write_of_the_migration_leaves_one_format_or_the_other(tmp_path):
    install_busy_journal(1, tmp_path)
    shutil.copytree(".prometheus", "format 1")
    expected, formats = rows(cli("runs", "--json").stdout), set()

    for write in range(1, 1000, 5):
        shutil.rmtree(".prometheus")
        shutil.copytree("format 1", ".prometheus")
        killer = [
            STRACE,
            "-qq",
            "-o",
            os.devnull,
            "-e",
            "trace=pwrite64",
            "-e",
            f"inject=pwrite64:signal=KILL:when={write}",
        ]
        if subprocess.run([*killer, *PROMETHEUS, "runs"], capture_output=True).returncode == 0:
            break
        with contextlib.closing(sqlite3.connect(JOURNAL)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            formats.add(database.execute("PRAGMA user_version").fetchone()[0])
        assert rows(cli("runs", "--json").stdout) == expected

    assert formats == {1, 3}
    (edits,) = (run for run in expected if run["prompt"] == "Edit the notes.")
    assert cli("undo", edits["run_id"]).returncode == 0


def test_commands_that_open_an_old_journal_together_migrate_it_once(tmp_path):
    install_busy_journal(1, tmp_path)

    processes = [subprocess.Popen([*PROMETHEUS, "runs", "--json"], stdout=subprocess.PIPE) for _ in range(6)]

    assert [len(rows(each.communicate()[0])) for each in processes] == [13] * 6
