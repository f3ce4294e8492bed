import os
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.builtin_calls import hand_over, make, ordinary_user, use
from support.sandboxes import PYTHON


@pytest.fixture(scope="session")
def use_there():
    with ordinary_user() as function:
        yield function


@pytest.fixture(params=["this user", "ordinary user"])
def user(request, monkeypatch):
    """A workspace in a fake home, outside pytest's folders, which are closed to other users."""
    there = request.param == "ordinary user" and request.getfixturevalue("use_there")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name).resolve()
        make({"notes": "hush", ".ssh/id_rsa": "hush", "work-2/a": "hush", "work/a": "text\n", "work/sub/b": ""}, home)
        usual = {"HOME": str(home)}

        def call(name, env=(), root=home / "work", **arguments):
            env = {**usual, **dict(env)}
            if there:
                hand_over(home)
                return there(name, root, env, **arguments)
            with monkeypatch.context() as patch:
                for variable in env.items():
                    patch.setenv(*variable)
                return use(name, root, **arguments)

        def run(command, **more):
            return call("run_command", command=command, **more)

        python = "python3" if there else PYTHON
        yield SimpleNamespace(home=home, work=home / "work", env=usual, use=call, run=run, python=python)


@pytest.fixture(params=["namespaces", "Landlock"])
def either(request, user):
    """Such a user, under each of the two sandboxes."""
    if request.param == "Landlock":
        user.env["PROMETHEUS_SANDBOX"] = "landlock"
    return user


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    make({"work/a": "text\n", "home/notes": "hush"})
    return tmp_path / "home"


@pytest.fixture
def value():
    """A new secret. A process masks for good what it has once found, so tests can't share one."""
    return f"zq0{os.urandom(10).hex()}"
