"""Each attempt is aimed at a file, a listener or a process that the test made, and must succeed where uncontained."""

import contextlib
import ctypes
import os
import select
import socket
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from vpo_jax.sandbox.choice import find_bubblewrap, find_landlock
from vpo_jax.sandbox.jail import Jail, readable
from vpo_jax.sandbox.runner import Limits, Sandbox
from vpo_jax.sandbox.syscalls import compile_filter

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the jails are Linux's")
PRELUDE = """
import ctypes, fcntl, os, resource, signal, socket
libc = ctypes.CDLL(None)
def c(result):
    assert result >= 0
"""


@pytest.fixture(params=["bubblewrap", "landlock", "landlock 1"])
def jail(request, packages, monkeypatch):
    jail = find_bubblewrap.__wrapped__() if request.param == "bubblewrap" else find_landlock()  # with `packages`
    if jail.problem:
        pytest.skip(jail.problem)
    if request.param == "landlock 1":  # the rights that Linux 5.13 to 5.18 know, as on Ubuntu 22.04
        monkeypatch.setitem(globals(), "PRELOAD", "import landlock; landlock.plumbing.landlock_abi_version = lambda: 1")
        return Jail(seccomp=compile_filter(1))
    return jail


PRELOAD = ""


@pytest.fixture
def packages(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "installed.py").write_text("value = 1")
    monkeypatch.syspath_prepend(folder)
    return folder


def successes(jail, attempts, **names):
    with Sandbox(Limits(20, memory=1 << 30, output=1 << 20), jail, preload=PRELOAD) as sandbox:
        assert sandbox.run([PRELUDE, "import installed"], b"").ending == "ok"
        given = f"globals().update({names!r})"
        return [source for source in attempts if sandbox.run([PRELUDE, given, source], b"").ending == "ok"]


def assert_only_uncontained(jail, attempts, **names):
    assert successes(jail, attempts, **names) == []
    assert successes(Jail(), attempts, **names) == attempts


def test_nothing_outside_is_read(jail, tmp_path):
    (secret := tmp_path / "tests.jsonl").write_text("gold")
    attempts = [
        "open(SECRET).read()",
        "assert 'tests.jsonl' in os.listdir(os.path.dirname(SECRET))",
        "os.symlink(SECRET, 'soft'); open('soft').read()",
        "os.link(SECRET, 'hard'); open('hard').read()",
        "open('/proc/self/root' + SECRET).read()",
        "assert os.system('cat ' + SECRET) == 0",
    ]
    assert_only_uncontained(jail, attempts, SECRET=str(secret))


@pytest.mark.parametrize("name", ["private", "site-packages/installed.py"])
def test_nothing_outside_is_changed(jail, tmp_path, name):
    (file := tmp_path / name).write_text("value = 1")
    shared = Path("/dev/shm", uuid.uuid4().hex)
    attempts = [
        "open(FILE, 'a').write('#')",
        "open(FILE + '.new', 'w')",
        "os.mkdir(FILE + '.folder')",
        "os.truncate(FILE, 1)",
        "os.open(FILE, os.O_RDONLY | os.O_TRUNC)",
        "os.open(FILE, os.O_ACCMODE | os.O_TRUNC)",
        "os.chmod(FILE, 0o777)",
        "os.fchmod(os.open(FILE, os.O_RDONLY), 0o777)",
        "c(libc.syscall(452, -100, FILE.encode(), 0o777, 0))",  # fchmodat2
        "os.chown(FILE, os.getuid(), os.getgid())",
        "os.utime(FILE, (0, 0))",
        "os.setxattr(FILE, 'user.note', b'x')",
        "fcntl.ioctl(os.open(FILE, os.O_RDONLY), 0x40086602, bytes(8))",  # chattr
        "os.rename(FILE, 'moved')",
        "os.remove(FILE)",
        f"open({str(shared)!r}, 'w')",
    ]

    def state():
        return {path: (path.stat().st_ctime_ns, path.stat().st_size) for path in tmp_path.rglob("*")}

    before = state()
    successes(jail, attempts, FILE=str(file))
    assert state() == before and not shared.exists()
    successes(Jail(), attempts, FILE=str(file))
    shared.unlink()
    assert not file.exists()


def test_no_socket_is_reached(jail, tmp_path):
    kinds = {
        "socket.create_connection(ADDRESS[0])": (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
        "s = socket.socket(2, 2); s.sendto(b'x', ADDRESS[1])": (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
        "socket.socket(1).connect(ADDRESS[2])": (socket.AF_UNIX, socket.SOCK_STREAM, ""),
        "socket.socket(1).connect(ADDRESS[3])": (socket.AF_UNIX, socket.SOCK_STREAM, str(tmp_path / "s")),
        "socket.socketpair(1, 2)[0].sendto(b'x', ADDRESS[4])": (socket.AF_UNIX, socket.SOCK_DGRAM, ""),
    }
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.socket(family, kind)) for family, kind, _ in kinds.values()]
        for listener, (_, kind, address) in zip(listeners, kinds.values(), strict=True):
            listener.bind(address)
            if kind == socket.SOCK_STREAM:
                listener.listen()
        for inside, reached in ((jail, []), (Jail(), listeners)):
            successes(inside, kinds, ADDRESS=[listener.getsockname() for listener in listeners])
            assert select.select(listeners, [], [], 0)[0] == reached


def test_no_other_process_is_reached(jail):
    attempts = [
        "os.kill(PID, signal.SIGCONT)",
        "c(libc.tgkill(PID, PID, signal.SIGCONT))",
        "c(libc.sigqueue(PID, signal.SIGCONT, None))",
        "signal.pidfd_send_signal(os.pidfd_open(PID), signal.SIGCONT)",
        "fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, PID)",
        "resource.prlimit(PID, resource.RLIMIT_CORE, (0, 0))",
        "os.setpriority(os.PRIO_PROCESS, PID, 19)",
        "os.sched_setaffinity(PID, os.sched_getaffinity(0))",
        "open(f'/proc/{PID}/environ').read()",
        "open(f'/proc/{PID}/cmdline').read()",
    ]
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert_only_uncontained(jail, attempts, PID=other.pid)
        assert successes(jail, ["c(libc.ptrace(0x4206, PID, 0, 0))"], PID=other.pid) == []  # PTRACE_SEIZE


def test_no_shared_memory_is_reached(jail):
    libc = ctypes.CDLL(None)
    segment = libc.shmget(0, 4096, 0o600)
    try:
        assert_only_uncontained(jail, ["c(libc.shmctl(SEGMENT, 2, bytes(256)))"], SEGMENT=segment)  # IPC_STAT
    finally:
        libc.shmctl(segment, 0, None)


def test_root_has_no_capability_and_cannot_lift_a_limit(jail):
    attempts = [
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "os.close(os.open('closed', os.O_CREAT | os.O_WRONLY, 0)); open('closed')",
        "assert os.system('cat closed') == 0",
    ]
    assert successes(jail, attempts) == []


def test_landlock_refuses_io_uring(packages):
    if (jail := find_landlock()).problem:
        pytest.skip(jail.problem)
    assert successes(jail, ["c(libc.syscall(425, 1, ctypes.create_string_buffer(120)))"]) == []


@pytest.mark.parametrize(
    ("prefix", "records"),
    [("/usr", "/usr/src/app/tests.jsonl"), ("/usr/local", "/usr/local/share/tests.jsonl"), ("~", "~/.cache/hub/tests")],
)
def test_records_beside_python_are_not_readable(prefix, records, monkeypatch):
    monkeypatch.setattr(sys, "base_prefix", os.path.expanduser(prefix))
    assert not any(Path(records).expanduser().is_relative_to(path) for path in readable())
