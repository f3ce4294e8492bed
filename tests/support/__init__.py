"""What the tests share. The names that most of them need are here, and each module says what else it holds."""

from support.command_line import REPO, SCRIPT, cli, spawn, until, write_agent
from support.model_server import DEAD_URL, ModelServer, Raw, calls, chunk, stream

__all__ = [
    "DEAD_URL",
    "REPO",
    "SCRIPT",
    "ModelServer",
    "Raw",
    "calls",
    "chunk",
    "cli",
    "spawn",
    "stream",
    "until",
    "write_agent",
]
