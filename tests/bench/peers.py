"""Measure Prometheus beside a bare HTTP loop and other agent libraries; print a Markdown table.

Every sample comes from a new process, the clients take turns, and a figure is the median of the
repeats. The first use installs each peer into .cache/bench/. Needs Linux.
"""

import argparse
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from pathlib import Path

import model_server
import venvs

MEASURE = Path(__file__).resolve().parent / "clients" / "measure.py"
CLIENTS = ["prometheus", "bare", *venvs.PEERS]
WORKS = ["turn", "long", "chunk", "responses", "messages", "start", "cli", "many"]
# Only Prometheus has these rows. Each is set against the others' figure for the row it maps to.
SET_AGAINST = {"responses": "chunk", "messages": "chunk", "cli": "start", "module": "start"}
ROWS = {
    "turn": "CPU a turn, 6-turn runs (ms)",
    "long": "CPU a turn, 101-turn run (ms)",
    "chunk": "CPU a streamed chunk, Chat Completions (µs)",
    "responses": "CPU a streamed chunk, Responses (µs)",
    "messages": "CPU a streamed chunk, Messages (µs)",
    "start": "Start to answer, imported (ms)",
    "memory": "Peak memory of that (MB)",
    "cli": "Start to answer, `python prometheus.py run` (ms)",
    "module": "Start to answer, `python -m prometheus run` (ms)",
    "many": "200 runs at once (s)",
}
# When it streams, smolagents draws the answer as Markdown, parsing all of it anew for each chunk.
LEFT_OUT = {("smolagents", "chunk")}
TIME_LIMIT = 120


class ClientError(Exception):
    """A client crashed, ran out of time or gave a wrong answer."""


def environment(url, folder):
    """Inherit nothing: no real key, proxy or Python setting may reach a client."""
    return {
        "PATH": os.defpath,
        "LANG": "C.UTF-8",
        "HOME": str(folder),
        "PYTHONPATH": str(folder),
        "PROMETHEUS_STATE": str(folder / "state"),
        "OPENAI_BASE_URL": url,
        "OPENAI_API_KEY": "dummy",
        "AGNO_TELEMETRY": "false",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "PYDANTIC_AI_NO_BANNER": "1",
        "LANGSMITH_TRACING": "false",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
    }


def make_workspace(folder):
    """Make the clients' working folder, whose listing is a tool result of about 2 KB."""
    workspace = folder / "workspace"
    workspace.mkdir()
    for name in ["tool-result", *(f"notes-on-the-subject-of-fire-part-{n}" for n in range(48))]:
        (workspace / f"{name}.txt").touch()
    return workspace


def first_line(command, options):
    """Run a command; give its first line and the milliseconds until that came."""
    with tempfile.TemporaryFile("w+") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        started = time.perf_counter()
        with subprocess.Popen(command, text=True, **streams, **options) as process:
            watchdog = threading.Timer(TIME_LIMIT, process.kill)
            watchdog.daemon = True
            watchdog.start()
            line = process.stdout.readline()
            elapsed = time.perf_counter() - started
            process.stdout.read()
        watchdog.cancel()
        if process.returncode:
            errors.seek(0)
            reason = "out of time" if elapsed >= TIME_LIMIT else f"exit code {process.returncode}"
            raise ClientError(f"{reason}\n{errors.read()[-2000:]}")
    return line.strip(), elapsed * 1000


def launches(command, options):
    """Launch a command for a second, so that a quick one isn't judged by one noisy start."""
    deadline = time.perf_counter() + 1
    results = []
    while time.perf_counter() < deadline:
        results.append(first_line(command, options))
    lines, times = zip(*results, strict=True)
    return lines, statistics.median(times)


def sample_cli(python, options):
    env = options["env"]
    args = ["run", "--base-url", env["OPENAI_BASE_URL"], "--model-name", "m", "script calls=1 tool=list_dir path=."]
    figures = {}
    for row, program in (("cli", [Path(env["PYTHONPATH"], "prometheus.py")]), ("module", ["-m", "prometheus"])):
        answers, figures[row] = launches([python, *program, *args], options)
        if set(answers) != {"saw-1"}:
            raise ClientError(f"wrong answer: {set(answers)}")
    return figures


def sample(name, work, python, options):
    """Measure one client at one work; give its figures by row."""
    if work == "cli" and name == "prometheus":
        return sample_cli(python, options)
    if work in ("responses", "messages"):
        options = {**options, "env": {**options["env"], "BENCH_API": work}}
        return {work: sample(name, "chunk", python, options)["chunk"]}
    command = [python, MEASURE, "with_" + name.replace("-", "_"), work]
    if work == "start":
        peaks, elapsed = launches(command, options)
        return {"start": elapsed, "memory": statistics.median(map(float, peaks))}
    return {work: float(first_line(command, options)[0])}


def counterpart(name, row):
    return row if name == "prometheus" else SET_AGAINST.get(row, row)


def plan(names, works):
    """List a repeat's (client, work) pairs."""
    pairs = [(name, counterpart(name, work)) for work in works for name in names]
    return [pair for pair in dict.fromkeys(pairs) if pair not in LEFT_OUT]


def collect(pairs, repeats, options):
    """Give the median for each (row, client), and the (client, work) pairs that failed."""
    pythons = {name: venvs.prepare(name) for name in dict(pairs)}
    samples, failed = defaultdict(list), []
    # Repeat 0 only fills the bytecode and disk caches.
    for repeat in range(repeats + 1):
        print(f"repeat {repeat} of {repeats}" if repeat else "warming up", file=sys.stderr)
        for name, work in pairs if repeat else [(name, "start") for name in pythons]:
            if (name, work) in failed:
                continue
            try:
                figures = sample(name, work, pythons[name], options)
            except ClientError as error:
                print(f"{name} failed at {work}: {error}", file=sys.stderr)
                failed.append((name, work))
                continue
            if repeat:
                for row, figure in figures.items():
                    samples[row, name].append(figure)
    return {key: statistics.median(values) for key, values in samples.items()}, failed


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}".rstrip(".")


def ratios(figures):
    """Give the best peer, how many times better the product is, and its multiple of bare."""
    best = min((name for name in figures if name in venvs.PEERS), key=figures.get, default=None)
    ours, bare = figures.get("prometheus"), figures.get("bare")
    return [
        best or "-",
        f"{figures[best] / ours:.1f}x" if ours and best else "-",
        f"{ours / bare:.2f}x" if ours and bare else "-",
    ]


def table(medians, names, works):
    head = ["Work", *names, "Best peer", "Best peer / prometheus", "prometheus / bare"]
    lines = [head, ["---"] * len(head)]
    for row, title in ROWS.items():
        if {"memory": "start", "module": "cli"}.get(row, row) not in works:
            continue
        keys = {n: (counterpart(n, row), n) for n in names}
        figures = {name: medians[key] for name, key in keys.items() if key in medians}
        cells = [number(figures[name]) if name in figures else "-" for name in names]
        lines.append([title, *cells, *ratios(figures)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def some_of(known):
    def parse(text):
        chosen = text.split(",")
        if not set(chosen) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from: {', '.join(known)}")
        return [name for name in known if name in chosen]

    return {"type": parse, "default": known, "metavar": "NAME,...", "help": ", ".join(known)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", **some_of(CLIENTS))
    parser.add_argument("--work", **some_of(WORKS))
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as temporary, model_server.serve() as url:
        folder = Path(temporary)
        if "prometheus" in args.only:
            venvs.copy_product(folder)
        options = {"env": environment(url, folder), "cwd": make_workspace(folder)}
        medians, failed = collect(plan(args.only, args.work), args.repeats, options)
    print(table(medians, args.only, args.work))
    machine = f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores"
    pins = sorted({pin for name in args.only for pin in venvs.PEERS.get(name, [])})
    print(f"\nMedians of {args.repeats}. {', '.join([machine, *pins])}.")
    for name, work in failed:
        print(f"Failed: {name} at {work}.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
