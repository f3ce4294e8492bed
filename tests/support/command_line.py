"""Ways to run the command line, to give it an agent, and to wait for what it does."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import prometheus

REPO = Path(__file__).resolve().parents[2]
SCRIPT = REPO / "prometheus.py"


def cli(*args):
    """Run the command line in this process, which is quick. Use `spawn` for signals and terminals."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = prometheus.main([str(each) for each in args])
    return subprocess.CompletedProcess(args, code, out.getvalue(), err.getvalue())


def spawn(*args, wrapper=(), **options):
    """Start the command line as a process, from cached bytecode, as the last arguments of `wrapper`."""
    env = {**options.pop("env", os.environ), "PYTHONPATH": str(REPO)}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*wrapper, sys.executable, "-m", "prometheus", *map(str, args)]
    return subprocess.Popen(command, env=env, **{**pipes, **options})


def until(condition, seconds=20):
    """Wait for `condition()` to be true, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def write_agent(name, prompt="Be brief.", project=".", **config):
    folder = Path(project, "agents_config", name)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"name": name, "prompt_file": "prompt.md", **config}))
    (folder / "prompt.md").write_text(prompt)
    return folder
