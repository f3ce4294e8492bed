"""Put this checkout's server and another copy of prometheus.py under the same loads, in turns.

The loads are those of server_load.py. Needs Linux.
"""

import argparse
import multiprocessing
import resource
import statistics
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import model_server
import peers
import server_load

LOADS = [
    server_load.accepting,
    server_load.accepting_while_busy,
    server_load.at_once,
    server_load.all_waiting,
]


def load(script, measure):
    server_load.SCRIPT = script
    with model_server.serve() as model_url:
        rows = {title: figure.replace(",", "") for title, figure in measure(model_url)}
    return {title: float(text) for title, text in rows.items() if text.replace(".", "").isdigit()}


def sample(script, measure):
    """Use a new process, since a load imports the copy that it measures, to read its journal."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(load, script, measure).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="another prometheus.py, such as the last release")
    parser.add_argument("--repeats", type=int, default=1, metavar="N", help="default: 1")
    args = parser.parse_args()
    if args.other.name != "prometheus.py" or not args.other.is_file():
        parser.error(f"{args.other} is not a file named prometheus.py")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8192), hard))
    print("| Measure | This copy | The other | This / other |\n|---|--:|--:|--:|")
    for measure in LOADS:
        samples = defaultdict(lambda: ([], []))
        for _ in range(args.repeats):
            for side, script in enumerate([server_load.SCRIPT, args.other.resolve()]):
                for title, figure in sample(script, measure).items():
                    samples[title][side].append(figure)
        for title, sides in samples.items():
            ours, other = map(statistics.median, sides)
            cells = [title, peers.number(ours), peers.number(other), f"{ours / other:.2f}x"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
