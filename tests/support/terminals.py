"""The command line on a pseudo-terminal."""

import fcntl
import os
import select
import signal
import struct
import termios

from support import spawn

COLUMNS = 80


class Terminal:
    """The command line, with a pseudo-terminal as its controlling terminal."""

    def __init__(self, *args, **options):
        self.master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, COLUMNS, 0, 0))
        streams = {"stdin": slave, "stdout": slave, "stderr": slave, **options}
        self.process = spawn(*args, start_new_session=True, preexec_fn=self.take_control, **streams)
        os.close(slave)
        self.data, self.seen, self.ended = b"", 0, False

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with self.process:
            self.process.kill()
        os.close(self.master)

    @staticmethod
    def take_control():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.

    @property
    def text(self):
        return self.data.decode(errors="replace").replace("\r\n", "\n")

    def read(self):
        assert select.select([self.master], [], [], 30)[0], f"it hangs after {self.text!r}"
        try:
            data = os.read(self.master, 65536)
        except OSError:
            data = b""
        self.data, self.ended = self.data + data, not data

    def expect(self, words, then=""):
        """Wait for new output with `words`, and then type."""
        while (found := self.text.find(words, self.seen)) < 0:
            assert not self.ended, f"no {words!r} in {self.text!r}"
            self.read()
        self.seen = found + len(words)
        self.type(then)

    def type(self, keys):
        if keys:
            os.write(self.master, keys.encode())

    def finish(self):
        while not self.ended:
            self.read()
        return self.process.wait(30)
