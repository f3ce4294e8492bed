"""Measure the installed command beside terminal agents, on one shell call and an answer.

The agents are installed into .cache/bench/ first. They then run with a made-up home, with telemetry
and update checks off, in a network namespace that has only loopback. Needs Linux, `unshare` and `ip`.
"""

import argparse
import json
import os
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import model_server
import peers
import venvs

# As process 1, this script inherits whatever an agent leaves behind, and so can count its CPU.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
CODEX_CONFIG = """
model = "m"
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none" }}
features = {{ plugins = false, apps = false }}
model_providers.mock = {{ name = "mock", base_url = "{url}", wire_api = "responses" }}
"""
LLM_TOOL = """
import subprocess

def shell(command: str) -> str:
    "Run a shell command."
    return subprocess.run(["bash", "-c", command], capture_output=True, text=True).stdout
"""


def configure(home, url):
    """Point every agent at the mock, and give their environment."""
    pi = {"baseUrl": url, "api": "openai-completions", "apiKey": "dummy", "models": [{"id": "m"}]}
    llm = {"model_id": "m", "model_name": "m", "api_base": url, "supports_tools": True}
    files = {
        ".codex/config.toml": CODEX_CONFIG.format(url=url),
        ".pi/agent/models.json": json.dumps({"providers": {"mock": pi}}),
        ".pi/agent/settings.json": json.dumps({"enableInstallTelemetry": False}),
        ".config/io.datasette.llm/extra-openai-models.yaml": json.dumps([llm]),
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    return {
        **peers.environment(url, home),
        "PATH": f"{venvs.NODE_BIN}:{os.defpath}",
        "PI_OFFLINE": "1",
        "PI_SKIP_VERSION_CHECK": "1",
        "PI_TELEMETRY": "0",
    }


def commands():
    """Each agent's command line. The prompt has the mock call that agent's shell tool with `ls`."""
    cache, task = venvs.CACHE, "script calls=1 tool={} {}=ls".format
    codex = ["exec", "--skip-git-repo-check", task("exec_command", "cmd")]
    (binary,) = cache.glob("codex/node_modules/@openai/codex-*/vendor/*/bin/codex")
    ours = ["run", "--model", "m", task("run_command", "command")]
    pi = ["--provider", "mock", "--model", "m", "--print", task("bash", "command")]
    llm = ["--model", "m", "--functions", LLM_TOOL, task("shell", "command")]
    return {
        "prometheus": [cache / "installed/bin/prometheus", *ours],
        "codex": [cache / "codex/node_modules/.bin/codex", *codex],
        "codex, without its Node launcher": [binary, *codex],
        "pi": [cache / "pi/node_modules/.bin/pi", *pi],
        "llm": [cache / "llm/bin/llm", *llm],
    }


def children_cpu():
    """The CPU milliseconds of all the processes that have ended, orphans included."""
    time.sleep(0.1)
    while os.waitpid(-1, os.WNOHANG)[0]:
        pass
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return (usage.ru_utime + usage.ru_stime) * 1000


def sample(command, options):
    before = children_cpu()
    answer, elapsed = peers.first_line(command, options)
    if answer != "saw-1":
        raise peers.ClientError(f"{command[0]} gave a wrong answer: {answer}")
    return children_cpu() - before, elapsed


def measure(repeats):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("error: the network namespace has more than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    agents = commands()
    # Codex won't set itself up in a home under /tmp.
    with tempfile.TemporaryDirectory(dir=venvs.CACHE) as home, model_server.serve() as url:
        workspace = peers.make_workspace(Path(home))
        subprocess.run(["git", "init", "-q"], cwd=workspace, check=True)
        options = {"env": configure(Path(home), url), "cwd": workspace}
        rounds = [[sample(each, options) for each in agents.values()] for _ in range(repeats + 1)]
    # The first round only fills the caches.
    medians = {
        name: [statistics.median(figures) for figures in zip(*samples[1:], strict=True)]
        for name, *samples in zip(agents, *rounds, strict=True)
    }
    print("| Agent | CPU (ms) | Start to answer (ms) | CPU / prometheus |\n|---|--:|--:|--:|")
    for name, (cpu, elapsed) in medians.items():
        print(f"| {name} | {cpu:,.0f} | {elapsed:,.0f} | {cpu / medians['prometheus'][0]:.1f}x |")
    pins = [requirements[0] for requirements in venvs.TERMINAL_PEERS.values()]
    print(f"\nMedians of {repeats}. {', '.join(pins)}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=7, metavar="N", help="default: 7")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.isolated:
        return measure(args.repeats)
    venvs.install_product()
    venvs.prepare("llm")
    venvs.prepare_node("pi")
    venvs.prepare_node("codex")
    return subprocess.call([*ISOLATED, sys.executable, *sys.argv, "--isolated"])


if __name__ == "__main__":
    sys.exit(main())
