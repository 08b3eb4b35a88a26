"""A parent process whose one job is to leave nothing behind.

A process that is stuck in C code cannot notice that its owner is gone, and its children may leave its process group.
So it gets a guardian, which runs none of its code and adopts its orphans. Only the standard library is used here.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Callable

from . import scratch

_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_CHILD_SUBREAPER = 1, 4, 36


def fork_under_guard(grace: float = 0, tidy: Callable[[], None] = lambda: None) -> None:
    """Forks, and returns in the child alone. Call it first thing in a process that has one thread.

    Standard input is the lifeline. Once it is readable or closed, or the owner or the child is gone, the guardian
    kills all its descendants and exits with the child's status (128 + N for signal N). Unless the lifeline holds an
    "x", the child first gets `grace` seconds to end by itself. Last, its sandboxes' scratch folders are
    removed, and `tidy` is called.
    """
    import glob  # Not at the top, where each sandbox's start would pay for these.
    import tempfile

    owner, leftovers = os.getppid(), glob.escape(os.path.join(tempfile.gettempdir(), scratch.PREFIX)) + "*"
    if (child := fork_ward()) == 0:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        return
    os.closerange(3, min(os.sysconf("SC_OPEN_MAX"), 1 << 16))  # The child's pipes must close when it dies.
    code = None
    while code is None and os.getppid() == owner and not select.select([0], [], [], 0.2)[0]:
        code = reap().get(child)
    hurried = select.select([0], [], [], 0)[0] and os.read(0, 1) == b"x"
    end = time.monotonic() + (0 if hurried else grace)
    while code is None and time.monotonic() < end:
        time.sleep(0.01)
        code = reap().get(child)
    code = kill_descendants(child).get(child, code) or 0
    for folder in glob.glob(leftovers):
        scratch.remove(folder)
    tidy()
    os._exit(code if code >= 0 else 128 - code)


def fork_ward() -> int:
    """`os.fork`, for a child that leads its own process group and, on Linux, dies with us and leaves us its orphans."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    _prctl(_PR_SET_DUMPABLE, 0)  # The child may not trace us, or open our files through /proc.
    child = os.fork()
    with contextlib.suppress(OSError):
        os.setpgid(child, child)  # Both sides do this, so the group exists whichever runs first.
    if child == 0:
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(_PR_SET_DUMPABLE, 1)
    return child


def reap() -> dict[int, int]:
    """The exit codes of the children that have ended since the last call, by process id."""
    codes = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return codes


def has_children() -> bool:
    """Whether any child is still running."""
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def kill_descendants(ward: int) -> dict[int, int]:
    """Kills the ward's group, then every child and adopted orphan until none is left. Returns as `reap` does."""
    codes = reap()
    with contextlib.suppress(OSError):
        os.killpg(ward, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status = os.waitpid(-1, os.WNOHANG)
            if pid == 0:
                # Only children are signalled: their ids cannot pass to other processes before we reap them.
                for child, _ in _families().get(os.getpid(), ()):
                    os.kill(child, signal.SIGKILL)
                pid, status = os.waitpid(-1, 0)
            codes[pid] = os.waitstatus_to_exitcode(status)
    return codes


def descendants() -> dict[int, int]:
    """The resident bytes of each descendant, by process id. Empty where there is no /proc."""
    families = _families()
    found = families.pop(os.getpid(), [])
    for pid, _ in found:
        found.extend(families.pop(pid, ()))
    return dict(found)


def _families() -> dict[int, list[tuple[int, int]]]:
    """Each process's children, as (process id, resident bytes)."""
    families: dict[int, list[tuple[int, int]]] = {}
    page = os.sysconf("SC_PAGE_SIZE")
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            fields = stat.read().rpartition(b")")[2].split()
            families.setdefault(int(fields[1]), []).append((int(name), int(fields[21]) * page))
    return families


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *(ctypes.c_ulong(argument) for argument in (value, 0, 0, 0)))
