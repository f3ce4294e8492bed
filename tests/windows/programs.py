"""Programs for the tests to run, and ways to press Ctrl-C and to see whether a process has ended."""

import _winapi
import contextlib
import os
import subprocess
import sys
from pathlib import Path

from support import REPO

PATIENCE = 30  # seconds; only a guard against hangs

# It starts a child that Ctrl-C does not reach. Each writes down its process id, and sleeps. With "leave", only the
# child does.
FAMILY = """
import os, subprocess, sys, time
role = sys.argv[1] if sys.argv[1:] else "parent"
with open(f"{role}.draft", "w") as file:
    file.write(str(os.getpid()))
os.rename(f"{role}.draft", f"{role}.pid")
if role != "child":
    subprocess.Popen([sys.executable, __file__, "child"], creationflags=subprocess.DETACHED_PROCESS)
while role == "leave" and not os.path.exists("child.pid"):
    time.sleep(0.01)
time.sleep(0 if role == "leave" else 120)
"""

# It runs a program on its own console, and presses Ctrl-C there when its input ends.
KEYBOARD = """
import ctypes, subprocess, sys
kernel = ctypes.windll.kernel32
kernel.SetConsoleCtrlHandler(None, False)
program = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, stdout=sys.stdout, stderr=sys.stderr)
kernel.SetConsoleCtrlHandler(None, True)
sys.stdin.read()
assert kernel.GenerateConsoleCtrlEvent(0, 0), "Ctrl-C could not be pressed"
try:
    sys.exit(program.wait(20))
finally:
    program.kill()
"""


def on_a_console(*args):
    """Start the command line. `communicate()` presses Ctrl-C."""
    argv = [sys.executable, "-c", KEYBOARD, sys.executable, "-m", "prometheus", *args]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env = {**os.environ, "PYTHONPATH": str(REPO)}
    return subprocess.Popen(argv, env=env, creationflags=subprocess.CREATE_NO_WINDOW, **pipes)


def has_ended(role):
    """Whether that member of the FAMILY has ended, or does so soon."""
    pid = int(Path(f"{role}.pid").read_text())
    with contextlib.suppress(OSError):  # There is no such process.
        handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, pid)
        outcome = _winapi.WaitForSingleObject(handle, 10_000)
        _winapi.CloseHandle(handle)
        return outcome == _winapi.WAIT_OBJECT_0
    return True
