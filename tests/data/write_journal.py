"""Print the SQL of a journal that has a bit of everything: `python tests/data/write_journal.py PROMETHEUS_PY`.

Use it for each new format. Once a version is released, the file of its format is never made again.
"""

import contextlib
import re
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

sys.path[:0] = map(str, Path(__file__).resolve().parents[1:3])
from support import calls
from support.served_project import Gate
from support.troubles import TroubledProject, error

CHAT = "/v1/chat/completions"
HISTORY = [{"role": "user", "content": "Who stole fire?"}, {"role": "assistant", "content": "A titan."}]


def use_the_command_line(project):
    def command(*words):
        project.spawn(*words).communicate()

    command("run", "Plain", "Monday", "--session", "diary")
    command("run", "Plain", "Tuesday", "--session", "diary")
    (project.path / "notes.txt").write_bytes(b"cold\r\ndark\r\n")
    project.script(
        calls(("edit_file", {"path": "notes.txt", "old": "cold", "new": "warm"})),
        calls(("edit_file", {"path": "notes.txt", "old": "dark", "new": "light"})),
        calls(("write_file", {"path": "new/torch.txt", "content": "lit"})),
        "Edited.",
        prompt="Edit the notes.",
    )
    command("run", "Scribe", "Edit the notes.")
    (project.path / "lines.txt").write_text("line one\nline two\nline three\n")
    project.script(error(400), prompt="line two")
    command("batch", "Plain", "lines.txt", "--concurrency", 1)


def use_a_server_and_kill_it(project):
    server = project.serve("--workers", 1)
    server.post(CHAT, {"model": "Plain", "messages": [*HISTORY, {"role": "user", "content": "Answered chat"}]})
    server.wait("Worker", project.script(calls(("launch", {"target": "approved"})), prompt="Launch it."))
    server.wait("Remote", "During an outage")
    server.start("Worker", project.script(calls(("note", {"text": "once"})), gate := Gate(), prompt="Cut off"))
    gate.reached()
    server.start("Plain", "Queued")
    server.start("Plain", "Wednesday", session="diary")
    with server.send(
        "POST", CHAT, {"model": "Plain", "messages": [*HISTORY, {"role": "user", "content": "Lost chat"}]}
    ):
        server.run_of("Lost chat")
        server.kill()


def dump(project):
    with contextlib.closing(sqlite3.connect(project.path / ".prometheus/journal.db")) as database:
        names = ("page_size", "auto_vacuum", "journal_mode", "user_version", "application_id")
        pragmas = [f"PRAGMA {name} = {database.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        script = "\n".join([*pragmas, *database.iterdump()])
    stored_path = f"X'({bytes(project.path).hex().upper()}[0-9A-F]*)'"
    script = re.sub(stored_path, lambda found: f"CAST('{bytes.fromhex(found[1]).decode()}' AS BLOB)", script)
    return script.replace(str(project.path), "/project").replace(project.model.url, "http://127.0.0.1:9/v1")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, TroubledProject(Path(folder).resolve()) as project:
        shutil.copy(sys.argv[1], project.path / "prometheus.py")  # `python -m` looks there first.
        project.agent("Scribe", tools=["filesystem"])
        project.troubled_agent("Remote", error(503))
        use_the_command_line(project)
        use_a_server_and_kill_it(project)
        print("-- Made by write_journal.py. Every later version must read it, so never make it again.")
        print(dump(project))
