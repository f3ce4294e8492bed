"""The state folder on a disk that is really full: a small tmpfs, in a mount namespace of the test's own."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from support import REPO, calls, until
from support.served_project import Gate, Project, clean_environment
from support.stored_journals import install_busy_journal, size_of
from support.troubles import rows

MOUNT = "mount -t tmpfs -o size=24m,mode=700 small .prometheus && echo mounted && exec cat"


class CrampedProject(Project):
    """Its commands run in the namespace. `state` is the state folder as this process can reach it."""

    def __init__(self, path):
        super().__init__(path)
        (path / ".prometheus").mkdir()
        command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", MOUNT]
        holder = subprocess.Popen(command, cwd=path, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.processes.append(holder)
        assert holder.stdout.readline() == b"mounted\n"
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials", "--wd"]
        self.state = Path(f"/proc/{holder.pid}/cwd/.prometheus")

    def spawn(self, *args, env=(), **options):
        env = clean_environment(self.model.url, PYTHONPATH=str(REPO), **dict(env))
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        command = [*self.enter, sys.executable, "-m", "prometheus", *map(str, args)]
        self.processes.append(subprocess.Popen(command, env=env, text=True, **options))
        return self.processes[-1]

    def command(self, *args):
        process = self.spawn(*args)
        out, err = process.communicate(timeout=60)
        assert process.returncode == 0, err
        return out

    def use(self, runs, size):
        """Leave so many runs in the journal, with prompts of this size."""
        (self.path / "in.txt").write_text("".join(os.urandom(size // 2).hex() + "\n" for _ in range(runs)))
        self.command("batch", "Plain", "in.txt", "--model", "echo")

    def fill(self):
        with (self.state / "filler").open("ab", 0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(4096))
        assert shutil.disk_usage(self.state).free == 0

    def free(self, size):
        filler = self.state / "filler"
        os.truncate(filler, filler.stat().st_size - size)

    def size(self):
        return size_of(self.state / "journal.db")


@pytest.fixture
def project(tmp_path):
    with CrampedProject(tmp_path) as project:
        yield project


@pytest.mark.parametrize(("runs", "size"), [(600, 2000), (3, 1_000_000)], ids=["many small runs", "a few large ones"])
def test_prune_asks_for_a_few_megabytes_and_then_gives_the_space_back(project, runs, size):
    project.use(runs, size)
    project.fill()

    refused = project.spawn("runs", "--prune", 0)
    error = refused.communicate(timeout=60)[1]
    project.free(3_000_000)
    project.command("runs", "--prune", 0)

    assert (refused.returncode, len(error.splitlines())) == (1, 1)
    assert "a few megabytes" in error
    assert project.size() < 700_000
    assert project.command("run", "Plain", "Hello") == "heard: Hello\n"


def test_a_format_1_journal_is_left_whole_until_there_is_room_to_migrate_it(project, tmp_path):
    """The migration copies the undo data, which is most of a large journal."""
    (tmp_path / "old").mkdir()
    old = install_busy_journal(1, tmp_path / "old")
    with contextlib.closing(sqlite3.connect(old)) as database, database:
        database.execute("UPDATE files SET before = zeroblob(3000000)")
    shutil.copy(old, project.state)
    project.fill()
    project.free(1_000_000)

    refused = project.spawn("runs", "--prune", 0)

    assert "disk is full" in refused.communicate(timeout=60)[1]
    assert (project.state / "journal.db").read_bytes() == old.read_bytes()
    (project.state / "filler").unlink()
    project.command("runs", "--prune", 0)
    assert project.size() < 700_000


def test_a_job_is_refused_or_done_and_the_server_recovers(project):
    project.use(50, 20_000)
    server = project.serve("--workers", 4, PROMETHEUS_TOKEN="made-up-token-1")
    gate = Gate(calls(("count", {})))
    accepted = [server.start("Worker", project.script(gate, "done")) for _ in range(10)]
    gate.reached()
    project.fill()

    while (answer := server.post("/Plain/run", {"prompt": "late " * 1000})).status == 200:
        accepted.append(answer.json["run_id"])
    health = server.get("/health")
    gate.open()
    waited = server.post("/Plain/run", {"prompt": "refused", "wait": True})
    project.free(3_000_000)

    assert (answer.status, waited.status) == (503, 503)
    assert (health.status, health.json["status"]) == (503, "failing")
    assert "full" in health.json["reason"]
    until(lambda: all(server.run(each)["status"] == "completed" for each in accepted))
    until(lambda: server.get("/health").json == {"status": "ok"})
    assert server.wait("Plain", "Hello")["status"] == "completed"
    assert "refused" not in [run["prompt"] for run in rows(project.command("runs", "--json"))]
    project.command("runs", "--prune", 0)
    assert project.size() < 700_000
    assert "Traceback" not in server.log.read_text()
