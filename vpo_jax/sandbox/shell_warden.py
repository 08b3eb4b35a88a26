"""The first process of a shell's sandbox. It keeps one bash, times each command, and reports what the command did.

It runs only under bubblewrap, as process 1 of a namespace: no command can signal it, and all others die with it.
"""

import contextlib
import fcntl
import json
import os
import select
import shlex
import signal
import socket
import sys
import time

from . import guardian, warden
from .folder import Entry, TooLargeError, read_folder, write_folder

ROOT = "/tmp/work"
_PROGRAMS = "/tmp/.bin"
_RUN, _STATUS = "builtin eval -- ", "builtin echo $? 1>&0"
_TRACE_BYTES = 1 << 16
_TRACE_FILE = 150  # a number that scripts do not use


def main(seconds: float, memory: int, output: int, shown: int, packages: list[str]) -> None:
    """Reads lines of JSON: a greeting, a folder, and then commands. Each is answered with one line."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    input()
    print('"started"', flush=True)
    write_folder(ROOT, {path: Entry(*entry) for path, entry in json.loads(input()).items()})
    write_folder(_PROGRAMS, dict.fromkeys(("python", "python3"), Entry(sys.executable, "link")))
    environment = {
        "HOME": "/tmp",
        "LANG": "C.UTF-8",
        "LD_LIBRARY_PATH": os.environ["LD_LIBRARY_PATH"],
        "OPENBLAS_NUM_THREADS": "1",
        "PATH": f"{_PROGRAMS}:/usr/local/bin:/usr/bin:/bin",
        "PYTHONDONTWRITEBYTECODE": "1",
        "PYTHONHASHSEED": "0",
        "PYTHONPATH": os.pathsep.join(packages),
        "TERM": "dumb",
    }
    print('"ready"', flush=True)
    bash = None
    for line in sys.stdin:
        bash = bash or _Bash(environment, memory, output)
        printed, trace = _Tape(shown // 2, shown - shown // 2), _Tape(0, _TRACE_BYTES)
        ending, status = bash.run(json.loads(line), seconds, printed, trace)
        if ending != "ok":
            bash.close()
            bash = None
        try:
            folder = read_folder(ROOT)
        except TooLargeError:
            folder = None
        ran = [x for x in trace.text().split("\0")[:-1] if x != _STATUS and not x.startswith(_RUN)]
        print(json.dumps([ending, status, printed.text(), ran, folder]), flush=True)


class _Tape:
    """The start and the end of a stream."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._end = start, end
        self._kept = bytearray()
        self.size = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._kept += data
        del self._kept[self._start : max(len(self._kept) - self._end, 0)]

    def text(self) -> str:
        left_out = self.size - len(self._kept)
        mark = f"\n[{left_out:,} bytes are left out]\n".encode() if left_out else b""
        return (self._kept[: self._start] + mark + self._kept[self._start :]).decode(errors="replace")


class _Bash:
    """A shell that reads its script from a socket, and answers there with each command's status."""

    def __init__(self, environment: dict[str, str], memory: int, output: int) -> None:
        self._memory, self._output = memory, output
        self._script, theirs = socket.socketpair()
        (self._printed, printed), (self._trace, trace) = os.pipe(), os.pipe()
        self._pid = guardian.fork_ward()
        if self._pid == 0:
            try:
                warden.set_limits(memory, output)
                signal.signal(signal.SIGPIPE, signal.SIG_DFL)
                for target, source in ((0, theirs.fileno()), (1, printed), (2, printed), (_TRACE_FILE, trace)):
                    os.dup2(source, target)
                with contextlib.suppress(OSError):  # An earlier command may have removed it.
                    os.chdir(ROOT)
                os.execve("/bin/bash", ["bash", "--norc", "--noprofile", "-s"], environment)
            finally:
                os._exit(127)
        theirs.close()
        for ours, other in ((self._printed, printed), (self._trace, trace)):
            fcntl.fcntl(ours, fcntl.F_SETFL, os.O_NONBLOCK)
            os.close(other)
        # Before each simple command, its text goes to the trace. The last argument keeps `$_` as it was.
        trap = f'builtin printf "%s\\0%.0s" "$BASH_COMMAND" "$_" >&{_TRACE_FILE}'
        self._script.sendall(f"set -T; trap {shlex.quote(trap)} DEBUG\n".encode())

    def run(self, command: str, seconds: float, printed: _Tape, trace: _Tape) -> tuple[str, int]:
        """How the command ended, and its status. Afterwards no process runs, until the next command."""
        _signal_all(signal.SIGCONT)
        self._script.settimeout(seconds)
        with contextlib.suppress(OSError):
            self._script.sendall(f"{_RUN}{shlex.quote(command)} </dev/null; {_STATUS}\n".encode(errors="replace"))
        tapes = {self._printed: printed, self._trace: trace}
        ending, status = self._watch(time.monotonic() + seconds, tapes)
        _signal_all(signal.SIGSTOP)
        for pipe, tape in tapes.items():
            _pump(pipe, tape)
        return ending, status

    def close(self) -> None:
        guardian.kill_descendants(self._pid)
        self._script.close()
        os.close(self._printed)
        os.close(self._trace)

    def _watch(self, deadline: float, tapes: dict[int, _Tape]) -> tuple[str, int]:
        watched, next_count = [0, self._script.fileno(), *tapes], time.monotonic() + warden.POLL
        while (code := guardian.reap().get(self._pid)) is None:
            if (now := time.monotonic()) >= deadline or tapes[self._printed].size > self._output:
                return "time" if now >= deadline else "output", 1
            if now >= next_count:
                if ending := warden.broken_limit(self._memory):
                    return ending, 1
                next_count = now + warden.POLL
            for file in select.select(watched, [], [], warden.POLL)[0]:
                if file == 0:  # The owner hung up.
                    os._exit(0)
                if file in tapes:
                    watched = watched if _pump(file, tapes[file]) else [x for x in watched if x != file]
                elif (status := self._read_status()) is None:
                    watched.remove(file)
                else:
                    return warden.broken_limit(self._memory) or "ok", status
        return "exit", code if code >= 0 else 128 - code

    def _read_status(self) -> int | None:
        try:
            return int(self._script.recv(16))
        except (OSError, ValueError):
            return None


def _pump(pipe: int, tape: _Tape) -> bool:
    """Moves what a pipe holds to the tape, and says whether more may come."""
    try:
        tape.add(data := os.read(pipe, 1 << 20))
    except BlockingIOError:
        return True
    return bool(data)


def _signal_all(number: int) -> None:
    """Also reaches a child that is forked meanwhile."""
    done: set[int] = set()
    for _ in range(warden.MAX_PROCESSES):
        if not (new := guardian.descendants().keys() - done):
            return
        for pid in new:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        done |= new
