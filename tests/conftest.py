import compileall
import os

import pytest

from support import DEAD_URL, SCRIPT, ModelServer

# Else each process that a test starts may compile it anew, and one on a "full disk" would leave half a .pyc.
compileall.compile_file(SCRIPT, quiet=2)


@pytest.fixture(autouse=True, scope="session")
def empty_home(tmp_path_factory):
    """No test sees the skills or the logins of whoever runs it. One that writes to a home makes its own."""
    folder = str(tmp_path_factory.mktemp("home"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", folder)
        patch.setenv("USERPROFILE", folder)
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test works in an empty folder, with no key, no proxy, and a base URL that refuses connections."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "PROMETHEUS_")) or name.upper().endswith("_PROXY") or name == "NO_COLOR":
            monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_BASE_URL", DEAD_URL)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def serve(monkeypatch):
    """`serve(reply, ...)` starts a ModelServer, and makes it the default server."""
    servers = []

    def start(*replies):
        servers.append(ModelServer(replies))
        monkeypatch.setenv("OPENAI_BASE_URL", servers[-1].url)
        return servers[-1]

    yield start
    for server in servers:
        server.close()
