"""What the sandbox adds to a command, in a repository of many files with secret files among them.

python tests/bench/command_cost.py [--files 50000] [--per-folder 20] [--commands 30]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools

TARGET = 30  # milliseconds
SANDBOXES = {"namespaces": "", "Landlock": "landlock"}


def plant(top, args):
    """Ten packages, each with an ignored .env two folders down."""
    for number in range(args.files):
        index = number // args.per_folder
        folder = top / f"package{index % 10}/part{index // 10 % 10}/folder{index}"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"file{number}.py").write_text(f"NUMBER = {number}\n")
    for package in top.iterdir():
        (package / "part0/.env").write_text(f"API_KEY=made-up-0123456789-{package.name}\n")
    (top / ".gitignore").write_text(".env\n")
    for step in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *step], cwd=top, check=True)


def bare(count):
    for _ in range(count):
        started = time.perf_counter()
        subprocess.run(["bash", "-c", "true"], check=True)
        yield (time.perf_counter() - started) * 1000


def confined(root, allow, count):
    """The milliseconds from each call's start to the model's next turn."""
    model = ScriptedModel([*(ToolCall("run_command", {"command": f"true {n}"}) for n in range(count)), "done"])
    times = []

    def listen(event):
        if event.type == "reply":
            times.append(time.perf_counter() * 1000)
        assert event.type != "tool_finished" or event.content == "exit code 0\n", event.content

    AgentRunner(model, builtin_tools(root, allow=allow), max_turns=count + 1).run("go", on_event=listen)
    return [times[index + 1] - times[index] for index in range(count)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=50_000)
    parser.add_argument("--per-folder", type=int, default=20, help="files in a folder")
    parser.add_argument("--commands", type=int, default=30, help="commands after the first")
    args = parser.parse_args()
    worst = 0
    with tempfile.TemporaryDirectory() as home:
        os.environ["HOME"] = home
        plant(top := Path(home, "repository"), args)
        time.sleep(2)  # A folder that has just changed may be scanned again.
        shell = statistics.median(bare(args.commands))
        print(f"{args.files:,} files; bash alone takes {shell:.1f} ms. Overhead in ms (target {TARGET}):\n")
        print("| Sandbox | Workspace | Level | First command | Median of the rest |\n|---|---|---|--:|--:|")
        for sandbox, setting in SANDBOXES.items():
            os.environ["PROMETHEUS_SANDBOX"] = setting
            for place, root in {"the repository": top, "a subfolder": top / "package0"}.items():
                for allow in ("read", "write"):
                    first, *rest = confined(root, allow, args.commands + 1)
                    cost = statistics.median(rest) - shell
                    worst = max(worst, cost)
                    print(f"| {sandbox} | {place} | {allow} | {first - shell:.0f} | {cost:.1f} |")
    return int(worst > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
