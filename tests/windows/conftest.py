"""What the Windows-only tests share. Wine's own differences are corrected in sitecustomize.py."""

import threading

import pytest

from support import Raw, calls
from windows.programs import FAMILY


@pytest.fixture(autouse=True)
def made_up_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("USERPROFILE", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(params=["a stalled model", "a retry", "a command"])
def waiting(request, serve, tmp_path):
    """A server whose run waits for longer than any test does. Gives a test of whether that wait has begun."""
    over = threading.Event()
    if request.param == "a stalled model":
        server = serve(lambda request: over.wait(120) and "late")
        yield lambda: server.requests
    elif request.param == "a retry":
        server = serve(Raw({"error": {"message": "busy"}}, 429, {"Retry-After": "55"}))
        yield lambda: server.requests
    else:
        (tmp_path / "family.py").write_text(FAMILY)
        serve(calls(("run_command", {"command": "python family.py"})))
        yield (tmp_path / "child.pid").exists
    over.set()
