"""The first process of a sandbox. It forks once for each run, so Python starts once for all the tests of an answer.

It holds no expected output and gives no verdict, so a program gains nothing by attacking it. The sandbox sees this
folder alone: the modules that run in it import each other relatively, and nothing else of vpo_jax.
"""

import contextlib
import functools
import gc
import os
import resource
import select
import signal
import site
import socket
import sys
import time
from collections.abc import Callable

from . import guardian, roles, scratch

MAX_PROCESSES = 32
POLL = 0.05  # seconds between counts of processes and memory


def main(
    seconds: float,
    memory: int,
    output: int,
    preload: str,
    packages: list[str],
    folder: str | None,
    landlock: tuple[tuple[int, bytes], tuple[str, ...]] | None,
) -> None:
    """Serves the socket on standard input: each message brings a run's five files, and is answered by its ending.

    `folder` is the scratch folder, if it is on the host. `landlock` has the seccomp filter and the readable paths.
    """
    os.environ.clear()
    os.putenv("OPENBLAS_NUM_THREADS", "1")  # Else NumPy reserves memory for every core, and hits the limit.
    os.putenv("TMPDIR", os.getcwd())
    sys.path += packages
    site.setquit()
    if landlock:
        from . import confinement
    exec(preload, {})
    gc.freeze()  # A child that exits need not sweep all this.
    control = socket.socket(fileno=os.dup(0))
    control.sendall(b"ready")
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while files := socket.recv_fds(control, 1, 5)[1]:
        woken, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        ours, theirs = socket.socketpair()
        if (child := guardian.fork_ward()) == 0:
            control.close()
            with ours, theirs:
                if landlock:
                    confinement.confine(*landlock, files[1:3], theirs)
            set_limits(memory, output)
            roles.play(*files)
            return
        theirs.close()
        with ours:
            listeners = socket.recv_fds(ours, 1, 1)[1] if landlock else []
        for file in files:
            os.close(file)
        handlers: dict[int, Callable[[], object]] = {woken: functools.partial(os.read, woken, 4096)}
        handlers |= {x: functools.partial(confinement.rule_on_signal, x, child) for x in listeners}
        ending = _watch(child, handlers, time.monotonic() + seconds, memory, folder)
        guardian.kill_descendants(child)
        if folder and scratch.is_overfull(folder, ()):
            ending = "output"
            scratch.remove(folder)
            os.mkdir(folder, 0o700)
            os.chdir(folder)
        signal.set_wakeup_fd(-1)
        for file in (wake, *handlers):
            os.close(file)
        with contextlib.suppress(OSError):
            control.sendall(b"unconfined" if landlock and not listeners else ending.encode())
    if folder:
        scratch.remove(folder)  # The owner may have been killed.
    os._exit(0)


def set_limits(memory: int, output: int) -> None:
    """For this process and its children: the bytes of address space, and of each file."""
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGXFSZ):  # By default, a write past the limit kills the writer.
        signal.signal(number, signal.SIG_DFL)
    for kind, limit in ((resource.RLIMIT_AS, memory), (resource.RLIMIT_FSIZE, output), (resource.RLIMIT_CORE, 0)):
        with contextlib.suppress(ValueError):  # A lower limit is in force already, or the system has none.
            resource.setrlimit(kind, (limit, limit))


def broken_limit(memory: int, folder: str | None = None) -> str | None:
    """The limit that the descendants break together. The kernel's limits are for each process, or file, alone."""
    sizes = guardian.descendants()
    if len(sizes) > MAX_PROCESSES:
        return "processes"
    return (
        "memory"
        if sum(sizes.values()) > memory
        else "output"
        if folder and scratch.is_overfull(folder, sizes)
        else None
    )


def _watch(
    child: int, handlers: dict[int, Callable[[], object]], deadline: float, memory: int, folder: str | None
) -> str:
    """Waits until the child ends or breaks a limit, and says which: see `runner.Ending`. `handlers` are by file."""
    next_count = time.monotonic() + POLL
    while (code := guardian.reap().get(child)) is None:
        now = time.monotonic()
        if now >= deadline:
            return "time"
        if now >= next_count:
            if ending := broken_limit(memory, folder):
                return ending
            next_count = now + max(POLL, 10 * (time.monotonic() - now))  # Counting is slow on a crowded host.
        readable = select.select([0, *handlers], [], [], max(0, min(deadline, next_count) - time.monotonic()))[0]
        if 0 in readable:  # The owner hung up.
            return "error"
        for file in readable:
            handlers[file]()
    if code == 0:
        return "processes" if guardian.has_children() else "ok"
    return {-signal.SIGXFSZ: "output", roles.OUT_OF_MEMORY: "memory"}.get(code, "error")
