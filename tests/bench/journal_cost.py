"""The journal's CPU time for an event: the same runs, with 2 KB tool results, with one and without.

python tests/bench/journal_cost.py [--turns 10] [--runs 100] [--rounds 9]
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from prometheus import AgentRunner, AssistantReply, Journal, ToolCall

TARGET = 60  # microseconds


class Model:
    def __init__(self, turns):
        self.turns = turns

    def complete(self, messages):
        if len(messages) > 2 * self.turns:
            return AssistantReply("done")
        return AssistantReply(tool_calls=[ToolCall("page", {"number": len(messages)})])


def page(number: int) -> str:
    """Read a page."""
    return os.urandom(1024).hex()


def cpu_seconds(journal, args):
    """User and system time, the last checkpoint included."""
    runner = AgentRunner(Model(args.turns), [page], max_turns=args.turns + 1, journal=journal)
    started = time.process_time()
    for _ in range(args.runs):
        assert runner.run("Read the pages.").output == "done"
    if journal:
        journal.close()
    return time.process_time() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=10, help="tool calls in a run")
    parser.add_argument("--runs", type=int, default=100, help="runs in a round")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    costs = []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "journal.db")) as journal:
            extra = cpu_seconds(journal, args) - cpu_seconds(None, args)
            events = sum(len(journal.events(run["run_id"])) for run in journal.runs())
            costs.append(extra / events * 1e6)
    median = statistics.median(costs)
    print(f"{median:.0f} µs of CPU an event (target {TARGET}): the median of {args.rounds} rounds", end=" ")
    print(f"of {events:,} events, which ranged from {min(costs):.0f} to {max(costs):.0f}")
    return int(median > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
