"""Time `search_files` beside `grep -rnE` on a large tree: copies of CPython's library."""

import argparse
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools

# Each matches only the planted line, so that no search can stop early.
PATTERNS = ["steal_the_fire", r"def \w+_the_fire\(", "steal_the_fire|hide_the_fennel", "[a-z]{5}_the_f[aeiou]re"]
PLANTED = "def steal_the_fire():"


def plant(top, copies):
    library = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in library.rglob("*.py") if "site-packages" not in path.parts]
    for number in range(copies):
        for path in paths:
            copy = top / f"copy{number}" / path.relative_to(library)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    (top / "planted.py").write_text(f"{PLANTED}\n")
    megabytes = copies * sum(path.stat().st_size for path in paths) / 1e6
    print(f"{copies * len(paths):,} files, {megabytes:.0f} MB.\n")


def search_files(top, pattern):
    model = ScriptedModel([ToolCall("search_files", {"pattern": pattern}), "done"])
    return AgentRunner(model, builtin_tools(top)).run("go").messages[-2].content


def grep(top, pattern):
    return subprocess.check_output(["grep", "-rnE", pattern, "."], cwd=top, text=True)


def milliseconds(search, top, pattern):
    started = time.perf_counter()
    found = search(top, pattern)
    elapsed = time.perf_counter() - started
    assert PLANTED in found, found
    return elapsed * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--copies", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="default: 3")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plant(top := Path(folder), args.copies)
        print("| Pattern | search_files (ms) | grep (ms) | Ratio |\n|---|--:|--:|--:|")
        for pattern in PATTERNS:
            rounds = [[milliseconds(each, top, pattern) for each in (search_files, grep)] for _ in range(args.repeats)]
            ours, theirs = map(statistics.median, zip(*rounds, strict=True))
            shown = pattern.replace("|", r"\|")
            print(f"| `{shown}` | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
