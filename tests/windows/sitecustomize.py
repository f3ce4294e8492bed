"""Corrects Wine where it differs from Windows. run.sh installs this, so that every Python process there loads it."""

import errno
import msvcrt

_locking = msvcrt.locking


def locking(fd, mode, nbytes):
    """Windows gives EACCES for a lock that someone else holds. Wine leaves errno as it was."""
    try:
        _locking(fd, mode, nbytes)
    except OSError as error:
        raise PermissionError(errno.EACCES, "Permission denied") from error


msvcrt.locking = locking
