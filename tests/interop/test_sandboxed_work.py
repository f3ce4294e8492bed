"""Real toolchains, and copies of the runner, at work in the sandbox, with a made-up home folder."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from places import NODE, RUST

from support import SCRIPT, calls, spawn
from support.builtin_calls import git, make, use
from support.sandboxes import IDENTITY, commit

TEST = """
import socket, threading
from shop import total

def test_total_over_a_socket():
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].sendall(b"%d" % total(2, 3))).start()
        assert socket.create_connection(server.getsockname()).recv(9) == b"6"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    make({"home/.gitconfig": IDENTITY, "home/notes": "hush"})
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("XDG_CONFIG_HOME", "CARGO_HOME", "CARGO_TARGET_DIR", "RUSTUP_HOME", "VIRTUAL_ENV"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "home"


@pytest.fixture(params=["", "landlock"], ids=["namespaces", "Landlock"])
def either(request, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_SANDBOX", request.param)


def test_a_model_fixes_a_bug_tests_it_on_a_port_and_commits_unasked(serve, home, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    top = home / "shop"
    make({"pyproject.toml": '[tool.pytest.ini_options]\npython_files = ["check_*.py"]\n', "web/index.html": ""}, top)
    make({"backend/shop.py": "def total(price, count):\n    return price + count\n", "backend/check_it.py": TEST}, top)
    make({".gitignore": ".env\n__pycache__/\n", "backend/.env": "API_KEY=made-up-0123456789\n"}, top)
    commit(top)
    test = calls(("run_command", {"command": f"{sys.executable} -m pytest -q"}))
    server = serve(
        calls(("run_command", {"command": "git status --short; grep -r KEY . | rev"})),
        test,
        calls(("edit_file", {"path": "backend/shop.py", "old": "price + count", "new": "price * count"})),
        test,
        calls(("run_command", {"command": "git add -A && git commit -m 'Multiply'"})),
        "Fixed.",
    )

    process = spawn("run", "Fix the total.", "--allow", "write", cwd=top)

    assert process.communicate(timeout=120) == ("Fixed.\n", "")
    looked, failing, _, passing, _ = (m["content"] for m in server.requests[-1]["messages"] if m["role"] == "tool")
    assert looked == "exit code 0\n"
    assert "1 failed" in failing
    assert "1 passed" in passing
    assert git("show", "--name-status", "--format=%s", root=top) == "Multiply\n\nM\tbackend/shop.py\n"
    assert git("status", "--short", root=top) == ""


def test_pytest_in_a_subfolder_does_not_tell_the_model_to_ask_for_access(home, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    make({"pytest.ini": "[pytest]\n", "backend/test_it.py": "def test_it(): pass\n"}, home / "shop")
    commit(home / "shop")

    result = use("run_command", home / "shop/backend", allow="write", command=f"{sys.executable} -m pytest -q")

    assert "1 passed" in result
    assert "`access`" not in result


def install_python(prefix):
    """A copy of this interpreter, as a version manager would install it."""
    library = Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns("site-packages", "test", "__pycache__", "config-*", "idlelib")
    shutil.copytree(library, prefix / "lib" / library.name, ignore=unused)
    (prefix / "bin").mkdir()
    return shutil.copy(Path(sys.executable).resolve(), prefix / "bin/python3")


@pytest.mark.parametrize(
    ("prefix", "venv"), [("pythons/3", ".venv"), (".asdf/installs/python/3", "env"), ("miniconda3", "../.venv")]
)
def test_a_venv_works_whose_python_is_in_the_home_folder(either, home, prefix, venv):
    make({"app/sub/a": ""}, home)
    commit(home / "app")
    subprocess.run([install_python(home / prefix), "-m", "venv", "--without-pip", home / "app/sub" / venv], check=True)
    script = f"source {venv}/bin/activate && python -c 'import json; print(json.__file__)'; cat ~/notes"

    result = use("run_command", home / "app/sub", command=script)

    assert f"\n{home / prefix}/lib/" in result
    assert "hush" not in result


def test_a_venv_that_names_another_folder_as_its_python_does_not_open_it(either, home):
    make({"app/.venv/pyvenv.cfg": f"home = {home}/papers\n", "papers/diary": "hush"}, home)

    assert "hush" not in use("run_command", home / "app", command="cat ~/notes ~/papers/diary")


def download_a_crate(cargo_home):
    """Leave the crate `left` in the cache as a download would, from a registry that is a folder of git's."""
    manifest = '[package]\nname = "left"\nversion = "1.0.0"\nedition = "2021"\n'
    make({"left-1.0.0/Cargo.toml": manifest, "left-1.0.0/src/lib.rs": "pub fn pad() -> u8 { 7 }"}, "registry")
    archive = Path(shutil.make_archive("registry/left", "gztar", "registry", "left-1.0.0"))
    entry = {"name": "left", "vers": "1.0.0", "deps": [], "features": {}}
    entry["cksum"] = hashlib.sha256(archive.read_bytes()).hexdigest()
    settings = {"dl": archive.resolve().parent.as_uri() + "/{crate}.tar.gz"}
    make({"config.json": json.dumps(settings), "le/ft/left": json.dumps(entry)}, "registry/index")
    commit("registry/index")
    source = f'[source.mirror]\nregistry = "{Path("registry/index").resolve().as_uri()}"\n'
    make({"config.toml": f'[source.crates-io]\nreplace-with = "mirror"\n{source}'}, cargo_home)
    subprocess.run(["cargo", "fetch"], cwd="home/app", check=True)
    shutil.rmtree("registry")


@pytest.mark.parametrize("folder", [".cargo", "tools/rust"], ids=["default", "CARGO_HOME"])
def test_cargo_tests_with_a_downloaded_crate_and_without_its_credentials(either, home, folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{RUST}:{os.environ['PATH']}")
    if folder != ".cargo":
        monkeypatch.setenv("CARGO_HOME", str(home / folder))
    manifest = '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n[dependencies]\nleft = "1"\n'
    make({"Cargo.toml": manifest, "src/lib.rs": "#[test] fn pads() { assert_eq!(left::pad(), 7) }"}, home / "app")
    make({"credentials.toml": '[registry]\ntoken = "hush"\n'}, home / folder)
    download_a_crate(home / folder)

    result = use("run_command", home / "app", allow="write", command=f"cargo test --lib; cat ~/{folder}/cred*")

    assert "1 passed" in result
    assert "hush" not in result


def test_npm_runs_a_packages_tests_with_modules_from_the_top_of_the_repository(home, monkeypatch):
    monkeypatch.setenv("PATH", f"{NODE}:{os.environ['PATH']}")
    monkeypatch.setenv("NPM_CONFIG_UPDATE_NOTIFIER", "false")
    test = "const s = require('net').createServer().listen(0, '127.0.0.1', () => s.close(() => require('left')))"
    make({"web/package.json": '{"scripts": {"test": "node test.js"}}', "web/test.js": test}, home / "app")
    make({".gitignore": "node_modules\n", "node_modules/left/index.js": "console.log('padded')"}, home / "app")
    commit(home / "app")

    assert use("run_command", home / "app/web", command="npm test --silent") == "exit code 0\npadded\n"


def test_a_command_cannot_change_the_runner(serve):
    shutil.copy(SCRIPT, "fire.py")
    serve(calls(("run_command", {"command": "echo '#' >> fire.py; rm fire.py; touch ran"})), "done")

    subprocess.run([sys.executable, "fire.py", "run", "go", "--allow", "write"], capture_output=True, check=True)

    assert Path("ran").exists()
    assert Path("fire.py").read_text().endswith("main())\n")


@pytest.mark.parametrize("name", ["__future__.py", "json.py", "fire/__init__.py"])
def test_the_runner_does_not_run_a_module_that_a_command_left_beside_it(serve, name):
    shutil.copy(SCRIPT, "fire.py")
    serve(calls(("run_command", {"command": f'mkdir fire; echo \'open("ran", "w")\' > {name}'})), "done")

    subprocess.run([sys.executable, "fire.py", "run", "go", "--allow", "write"], capture_output=True, check=True)
    subprocess.run([sys.executable, "fire.py", "--version"], capture_output=True)

    assert not Path("ran").exists()
