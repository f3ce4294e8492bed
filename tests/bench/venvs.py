"""The environments that the clients run in, made on first use."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = ROOT / ".cache" / "bench"
OPENAI = "openai==3.77.0"
PEERS = {
    "agno": ["agno==3.1.10", OPENAI],
    "openai-agents": ["openai-agents==0.30.0", OPENAI],
    "pydantic-ai": ["pydantic-ai-slim[openai]==2.85.0", OPENAI],
    "langchain": ["langchain==1.7.1", "langchain-openai==1.8.11", OPENAI],
    "smolagents": ["smolagents[openai]==1.26.0", OPENAI],
}
TERMINAL_PEERS = {
    "codex": ["@openai/codex@0.177.4"],
    "pi": ["@earendil-works/pi-coding-agent@1.11.0"],
    "llm": ["llm==0.36", OPENAI],
}
NODE_BIN = ROOT / ".cache" / "interop" / "node" / "bin"


def prepare(name):
    """Give a client's Python, making its environment anew if the pins or the Python changed."""
    folder, requirements = CACHE / name, {**PEERS, **TERMINAL_PEERS}.get(name, [])
    python, stamp = folder / "bin" / "python", folder / "made-from.txt"
    wanted = "\n".join([sys.version, *requirements])
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"making {folder}", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=bool(requirements))
        if requirements:
            install = [python, "-m", "pip", "install", "--quiet", *requirements]
            subprocess.run(install, stdout=sys.stderr, check=True)
        stamp.write_text(wanted)
    return python


def prepare_node(name):
    """Install a peer from npm, unless its pin is there already."""
    folder, (pin,) = CACHE / name, TERMINAL_PEERS[name]
    stamp = folder / "made-from.txt"
    if not NODE_BIN.exists():
        subprocess.run([ROOT / "tests/interop/install.sh", "node"], stdout=sys.stderr, check=True)
    if not stamp.exists() or stamp.read_text() != pin:
        print(f"making {folder}", file=sys.stderr)
        install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", pin]
        env = {**os.environ, "PATH": f"{NODE_BIN}:{os.environ['PATH']}"}
        subprocess.run(install, env=env, stdout=sys.stderr, check=True)
        stamp.write_text(pin)


def install_product():
    """Install the checkout as a user would, for its `prometheus` command."""
    folder = CACHE / "installed"
    if not (folder / "bin/pip").exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
    install = [folder / "bin/pip", "install", "--quiet", "--force-reinstall", ROOT]
    subprocess.run(install, stdout=sys.stderr, check=True)


def copy_product(folder):
    """Copy the product, so that an edit during the benchmark can't change what is measured."""
    shutil.copy(ROOT / "prometheus.py", folder)
