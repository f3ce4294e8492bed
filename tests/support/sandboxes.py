"""Ways to learn what a confined command can do, and whether it is still alive."""

import os
import shlex
import subprocess
import sys

from support import spawn
from support.builtin_calls import git

PYTHON = shlex.quote(sys.executable) + " -S"
IDENTITY = "[user]\nname = Test\nemail = test@example.invalid\n"
# A process id means nothing outside its namespace, but a lock is held for as long as any heir of this lives.
HOLD = "exec 9> lock; flock 9; echo held >&9"
# A user namespace in which the kernel refuses further ones. The limits are that namespace's own.
# Its root needs no new user namespace to make the other kinds, so mount namespaces are refused too.
WITHOUT_NAMESPACES = [
    *("unshare", "--user", "--map-root-user", "sh", "-c"),
    'echo 0 > /proc/sys/user/max_user_namespaces && echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"',
    "sh",
]


def run_under(wrapper, *words):
    """Run the command line as the last arguments of `wrapper`, with nobody to ask."""
    with spawn(*words, wrapper=wrapper) as process:
        out, err = process.communicate()
    return subprocess.CompletedProcess(words, process.returncode, out, err)


def with_mounts(script):
    """A wrapper that first runs `script` in a mount namespace of its own, which nothing else sees."""
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-ec", f'{script}\nexec "$@"', "sh"]


def was_held():
    return os.path.exists("lock") and os.path.getsize("lock") > 0


def all_are_dead():
    """Whether the command that began with HOLD has ended, with all that it started."""
    import fcntl  # This module is imported on Windows too.

    assert was_held()
    with open("lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def passing(run, commands, **more):
    """Those of `commands` that succeed. They share a shell, as each start takes a while."""
    script = "\n".join(f"({command}) >/dev/null 2>&1 && echo {n}" for n, command in enumerate(commands))
    result = run(f"{script}\necho end", **more)
    assert result.startswith("exit code 0\n") and "end" in result.split("\n"), result
    lines = result.split("\n")
    return [commands[int(n)] for n in lines[1 : lines.index("end")]]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def commit(root, *paths):
    """Make `root` a repository whose first commit has these paths, or all that is not ignored."""
    git("init", "--initial-branch=main", root=root)
    git("add", *(["--force", *paths] if paths else ["."]), root=root)
    git("commit", "-m", "First", root=root)
