"""A standard input that stays open and says nothing."""

import subprocess

from support import spawn


def test_a_silent_pipe_is_left_unread_while_a_dash_waits_for_it():
    with spawn("run", "go", "-", "--model", "echo", stdin=subprocess.PIPE) as waiting:
        with spawn("run", "go", "--model", "echo", stdin=subprocess.PIPE) as hasty:
            assert hasty.wait(15) == 0
            assert "left unread" in hasty.stderr.read()

        assert "late" in waiting.communicate("late", timeout=15)[0]
