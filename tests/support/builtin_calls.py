"""Calls a built-in tool as a model would: in this process, or in one of an ordinary user."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import prometheus
from prometheus import AgentRunner, ScriptedModel, ToolCall, builtin_tools

NOBODY = 65534
PRIVATE_KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nhush\n-----END OPENSSH PRIVATE KEY-----\n"


def use(name, root=".", *, approve=None, cancel=None, allow="read", allow_hosts=(), read_only=False, **arguments):
    """What the model is told of its call; or, if it did not run, the stop reason and why."""
    tools = builtin_tools(root, allow=allow, allow_hosts=allow_hosts, read_only=read_only)
    model = ScriptedModel([ToolCall(name, arguments), "done"])
    result = AgentRunner(model, tools, approve=approve).run("go", cancel=cancel)
    return next(iter(told(result)), f"{result.stop_reason}: {result.error}")


def told(result):
    return [message.content for message in result.messages if message.role == "tool"]


def make(files, root="."):
    for name, content in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def git(*args, root=".", **options):
    """Real git, without the settings of whoever runs the tests."""
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", *args]
    return subprocess.run(command, cwd=root, env=env, check=True, capture_output=True, text=True, **options).stdout


def hand_over(folder):
    """Under root, give a test's own folder to the ordinary user."""
    for path in (folder, *folder.rglob("*")) if os.geteuid() == 0 else ():
        os.lchown(path, NOBODY, NOBODY)


def _python_for(identity, folder):
    """This interpreter; or, if it is in a closed folder such as root's home, a copy of it."""
    python = Path(sys.executable).resolve()
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        subprocess.run([python, "-I", "-S", "-c", "import ctypes"], check=True, cwd=folder, **identity)
        return python
    library = Path(sysconfig.get_path("stdlib"))
    unused = "site-packages test idlelib tkinter lib2to3 distutils ensurepip pydoc_data config-* *.opt-?.pyc"
    shutil.copytree(library, folder / "lib" / library.name, ignore=shutil.ignore_patterns(*unused.split()))
    for shared in library.parent.glob("*.so*"):
        shutil.copy(shared, folder / "lib", follow_symlinks=False)
    (folder / "bin").mkdir()
    return Path(shutil.copy(python, folder / "bin/python3"))


@contextlib.contextmanager
def ordinary_user():
    """A `use` that works in a child process, which is unprivileged even if we are root."""
    identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        python = _python_for(identity, folder)
        shutil.copy(prometheus.__file__, folder)
        script = shutil.copy(__file__, folder)
        hand_over(folder)
        env = {"PATH": f"{python.parent}:{os.defpath}", "LD_LIBRARY_PATH": str(folder / "lib")}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([python, script], cwd=folder, env=env, **pipes, **identity) as child:

            def use_there(name, root, env, **arguments):
                print(json.dumps([name, str(root), env, arguments]), file=child.stdin, flush=True)
                return json.loads(child.stdout.readline())

            yield use_there


def _serve():
    usual = dict(os.environ)
    for line in sys.stdin:
        name, root, env, arguments = json.loads(line)
        os.environ.clear()
        os.environ.update(usual, **env)
        print(json.dumps(use(name, root, **arguments)), flush=True)


if __name__ == "__main__":
    _serve()
