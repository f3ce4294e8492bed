"""Makes Python on Linux pass for Python on macOS. run.sh installs this, so that every process of its venv loads it."""

import _socket
import errno
import fcntl
import os
import resource
import select
import signal
import struct
import sys
import sysconfig
import types

LINUX_ONLY = {
    os: """fdatasync pipe2 posix_fadvise posix_fallocate copy_file_range splice memfd_create eventfd pidfd_open waitid
        sched_getaffinity sched_setaffinity getxattr setxattr listxattr removexattr getresuid getresgid setresuid
        setresgid getrandom unshare setns O_PATH O_TMPFILE O_DIRECT O_NOATIME P_PIDFD""",
    fcntl: "F_GETPIPE_SZ F_SETPIPE_SZ F_GETLEASE F_SETLEASE F_NOTIFY F_ADD_SEALS F_GET_SEALS",
    resource: "prlimit",
    select: "epoll",
    signal: "SIGPWR SIGRTMIN SIGRTMAX pidfd_send_signal sigtimedwait sigwaitinfo",
    _socket: "AF_NETLINK SO_PEERCRED SOCK_CLOEXEC SOCK_NONBLOCK TCP_CORK TCP_KEEPIDLE TCP_QUICKACK TCP_USER_TIMEOUT",
}
F_FULLFSYNC = 51
OFD_COMMANDS = {90: fcntl.F_OFD_SETLK, 91: fcntl.F_OFD_SETLKW}  # Each maps Darwin's number to Linux's.
LOCK_TYPES = {1: fcntl.F_RDLCK, 2: fcntl.F_UNLCK, 3: fcntl.F_WRLCK}
DARWIN_FLOCK = struct.Struct("qqihh")  # start, length, pid, type, whence
LINUX_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
UNAME = os.uname_result(("Darwin", "imitation", "24.0.0", "Darwin Kernel Version 24.0.0", "arm64"))

linux_fcntl = fcntl.fcntl


def darwin_fcntl(file, command, argument=0):
    handle = file if isinstance(file, int) else file.fileno()
    if command == F_FULLFSYNC:
        os.fsync(handle)
        if log := os.environ.get("FULL_SYNC_LOG"):
            with open(log, "a", encoding="utf-8") as listed:
                print(os.readlink(f"/proc/self/fd/{handle}"), file=listed)
        return 0
    if command in OFD_COMMANDS:
        # Linux's layout has the length where Darwin's has the type, and so gives no valid one.
        start, length, _, kind, whence = DARWIN_FLOCK.unpack_from(bytes(argument).ljust(DARWIN_FLOCK.size, b"\0"))
        if kind not in LOCK_TYPES:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        linux_fcntl(handle, OFD_COMMANDS[command], LINUX_FLOCK.pack(LOCK_TYPES[kind], whence, start, length, 0))
        return argument
    return linux_fcntl(handle, command, argument)


sysconfig.get_config_vars()  # The file that these come from is named after the real platform.
sys.platform = "darwin"
os.uname = lambda: UNAME
for module, names in LINUX_ONLY.items():
    for name in names.split():
        vars(module).pop(name, None)
vars(fcntl).update(F_OFD_SETLK=90, F_OFD_SETLKW=91, F_OFD_GETLK=92, F_RDLCK=1, F_UNLCK=2, F_WRLCK=3)
vars(fcntl).update(F_FULLFSYNC=F_FULLFSYNC, fcntl=darwin_fcntl)

# On macOS, urllib asks this module for the system's proxies.
scproxy = sys.modules["_scproxy"] = types.ModuleType("_scproxy")
vars(scproxy).update(_get_proxies=dict, _get_proxy_settings=lambda: {"exclude_simple": False, "exceptions": ()})
