"""Where install.sh puts the real clients and servers."""

from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "interop"

VENV = CACHE / "venv"  # runs these tests; has mcp 2.x
MCP1 = CACHE / "mcp1"  # a venv with mcp 1.x, mcp-server-time and mcp-server-git
NODE = CACHE / "node" / "bin"  # a folder for PATH: the conformance suite needs Node 22
NPM_BIN = CACHE / "npm" / "node_modules" / ".bin"
RUST = CACHE / "rust" / "bin"  # a folder for PATH, with cargo
POETRY = CACHE / "poetry"  # a venv with poetry
GUNICORN = CACHE / "gunicorn" / "bin" / "gunicorn"
STRACE = CACHE / "strace" / "bin" / "strace"
NGINX = CACHE / "nginx" / "sbin" / "nginx"
LANGCHAIN = CACHE / "langchain"  # a venv with langchain-openai
LLAMA = CACHE / "llama"
