"""Run one client at one work and print the figure: `python measure.py MODULE WORK`.

A client module has `run(prompt)` and `stream(prompt)`, which give the answer, and either
`run_many(prompts)` or `async arun(prompt)`. This file is part of the start that is timed, so it
imports nothing costly at the top.
"""

import sys
import time

from toolbox import CALLS

RUNS_AT_ONCE = 200


def check(answers, runs, calls, chunks=1):
    """Stop unless every run gave the whole answer, and ran and sent back all its tool calls."""
    expected = "".join(f"w{n} " for n in range(1, chunks)) + f"saw-{calls}"
    if answers != [expected] * runs:
        sys.exit(f"wrong answers: {[str(answer)[-80:] for answer in set(answers) - {expected}]}")
    if len(CALLS) != runs * calls:
        sys.exit(f"{len(CALLS)} tool calls ran, not {runs * calls}")
    CALLS.clear()


def cpu_seconds(run, calls, chunks=1):
    """Give the CPU time of one run, on all threads."""
    started = time.process_time()
    answer = run(f"script calls={calls} chunks={chunks}")
    spent = time.process_time() - started
    check([answer], 1, calls, chunks)
    return spent


def warm_cpu_seconds(run, calls, chunks=1):
    """Give the median of the runs that start within a second, after two short ones to warm up."""
    from statistics import median

    for _ in range(2):
        cpu_seconds(run, calls=5)
    deadline = time.perf_counter() + 1
    samples = []
    while time.perf_counter() < deadline:
        samples.append(cpu_seconds(run, calls, chunks))
    return median(samples)


def peak_megabytes():
    # getrusage() would include the peak of the parent, which outlives exec.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) / 1024


def gathered(arun):
    """Turn `arun` into `run_many`. Async clients belong to one event loop, so keep to one."""
    import asyncio

    async def gather(prompts):
        return await asyncio.gather(*map(arun, prompts))

    loop = asyncio.new_event_loop()
    return lambda prompts: loop.run_until_complete(gather(prompts))


def many(client):
    run_many = getattr(client, "run_many", None) or gathered(client.arun)
    check(run_many(["script calls=5"]), runs=1, calls=5)
    prompts = [f"Job {n}: script calls=5 delay_ms=100" for n in range(RUNS_AT_ONCE)]
    started = time.perf_counter()
    answers = run_many(prompts)
    elapsed = time.perf_counter() - started
    check(answers, RUNS_AT_ONCE, calls=5)
    return elapsed


def start(client):
    check([client.run("script calls=1")], runs=1, calls=1)
    return peak_megabytes()


WORKS = {
    "turn": lambda client: warm_cpu_seconds(client.run, calls=5) / 6 * 1e3,
    "long": lambda client: warm_cpu_seconds(client.run, calls=100) / 101 * 1e3,
    "chunk": lambda client: warm_cpu_seconds(client.stream, calls=0, chunks=10_000) / 10_000 * 1e6,
    "start": start,
    "many": many,
}

if __name__ == "__main__":
    module, work = sys.argv[1:]
    print(WORKS[work](__import__(module)), flush=True)
