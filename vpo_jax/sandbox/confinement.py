"""Landlock and seccomp in a sandbox: each run confines itself, and its warden stays outside and rules on signals."""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct

from landlock import FSAccess, Ruleset

_DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom")
_FACTS = ["/etc/mime.types", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat"]
_FACTS += [f"/proc/self/{name}" for name in ("environ", "maps", "stat", "statm", "status")]

# From linux/capability.h and linux/seccomp.h.
_CAPABILITY_VERSION = 0x20080522
_SET_MODE_FILTER, _NEW_LISTENER, _CONTINUE = 1, 8, 1
_RECEIVE, _NOTIFICATION = 0xC0502100, struct.Struct("Q24xi44x")  # its id, and the call's first argument
_SEND, _RESPONSE = 0xC0182101, struct.Struct("QqiI")

_libc = ctypes.CDLL(None, use_errno=True)


def confine(seccomp: tuple[int, bytes], readable: tuple[str, ...], streams: list[int], warden: socket.socket) -> None:
    """Confines this process and its children to the current folder, and sends the warden the filter's listener."""
    rules, read = Ruleset(), FSAccess.READ_FILE | FSAccess.EXECUTE
    rules.allow(".")
    for path in filter(os.path.exists, (*readable, *_FACTS)):
        rules.allow(path, rules=read | FSAccess.READ_DIR if os.path.isdir(path) else read)
    reopened = (f"/proc/self/fd/{stream}" for stream in streams)  # as /dev/stdin and /dev/stdout
    rules.allow(*filter(os.path.exists, _DEVICES), *reopened, rules=FSAccess.all_file())
    rules.apply()  # It also sets no_new_privs, so root does not get its capabilities back by starting a program.
    _checked(_libc.capset((ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()))
    number, program = seccomp
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    listener = _checked(_libc.syscall(*map(ctypes.c_long, (number, _SET_MODE_FILTER, _NEW_LISTENER)), header))
    socket.send_fds(warden, [b"l"], [listener])
    os.close(listener)


def rule_on_signal(listener: int, group: int) -> None:
    """Lets a waiting signal go to a process of the run's group. For the sender, no other process exists."""
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in waiting.poll(0)):  # The listener also wakes when the run ends.
        return
    with contextlib.suppress(OSError):  # The sender may have died meanwhile.
        key, target = _NOTIFICATION.unpack(fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size)))
        error, flags = (0, _CONTINUE) if _is_in(group, target) else (-errno.ESRCH, 0)
        fcntl.ioctl(listener, _SEND, _RESPONSE.pack(key, 0, error, flags))


def _is_in(group: int, target: int) -> bool:
    try:
        return target > 0 and os.getpgid(target) == group  # No group is a target, since the run cannot make one.
    except OSError:
        return False


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
