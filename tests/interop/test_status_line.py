"""What a terminal shows while a run takes its time."""

import os
import re
import threading
from pathlib import Path

from support import calls
from support.terminals import Terminal


def test_waiting_and_a_running_command_show_and_a_failed_one_ends_with_its_output(serve):
    gate = threading.Event()
    command = "echo first$?; until test -e go; do sleep 0.02; done; seq 100; exit 3"
    serve(lambda request: gate.wait(30) and calls(("run_command", {"command": command})), "done")
    screen = Terminal("run", "go", env={**os.environ, "TERM": "vt100", "NO_COLOR": "1", "PYTHONUTF8": "1"})

    with screen.process:
        try:
            screen.expect("waiting for the model")
            gate.set()
            screen.expect("$ echo first")
            screen.expect(" s  first0")
            Path("go").touch()
            assert screen.finish() == 0
        finally:
            screen.process.kill()
            os.close(screen.master)

    assert re.search(r"✗ .*exit code 3\n(  9\d\n)+  100\ndone", screen.text)
