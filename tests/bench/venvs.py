"""The virtual environments that the clients run in, made on first use."""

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


def prepare(name):
    """Give a client's Python, making its environment anew if the pins or the Python changed."""
    folder, requirements = CACHE / name, PEERS.get(name, [])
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


def copy_product(folder):
    """Copy the product, so that an edit during the benchmark can't change what is measured."""
    shutil.copy(ROOT / "prometheus.py", folder)
