"""The owner's side of a sandbox: start one for an answer, and run that answer once for each test."""

import contextlib
import dataclasses
import marshal
import os
import socket
import subprocess
from collections.abc import Iterator, Sequence
from tempfile import TemporaryFile, mkdtemp
from typing import IO, Literal, NamedTuple, cast, get_args

from vpo_jax.errors import NoVerdictError
from vpo_jax.sandbox import scratch
from vpo_jax.sandbox.jail import Jail, readable, site_folders, start_environment

Ending = Literal["ok", "error", "time", "memory", "output", "processes"]  # "processes": too many, or one left running
_Arguments = tuple[str | tuple[str, ...], ...]

START_SECONDS = 20.0  # for Python to start, on a busy host
GRACE_SECONDS = 3.0  # for the warden to clear up after a run
CHECK_PRELOAD = "import typing, _sandbox.proxy"  # for both sandboxes of `check`


@dataclasses.dataclass(frozen=True)
class Limits:
    """For each run."""

    seconds: float  # by the clock
    memory: int  # bytes
    output: int  # bytes, for standard output and for each file

    def describe(self, ending: str) -> str:
        """The limit that a run broke, in words that follow "Your code"; empty if it broke none."""
        return {
            "time": f"ran past the limit of {self.seconds:g} seconds",
            "memory": f"needed more than {self.memory >> 20:,} MiB of memory",
            "output": "wrote too much output",
            "processes": "started too many processes, or left one running",
        }.get(ending, "")


class Run(NamedTuple):
    ending: Ending
    output: bytes  # untrusted


class Sandbox(contextlib.AbstractContextManager["Sandbox"]):
    """Fresh processes for one answer's runs, which share a scratch folder. Use it in a `with`, from one thread.

    An answer is a list of sources that run in turn in one namespace. `preload` is trusted code that runs once, to
    take imports out of the runs' time. The sandbox starts in the background, so that two can start side by side.
    """

    def __init__(self, limits: Limits, jail: Jail, *, preload: str = "") -> None:
        self._limits = limits
        self._state: Literal["starting", "ready", "broken"] = "starting"
        self._ending: Ending = "ok"
        settings = (limits.seconds, limits.memory, limits.output, preload, site_folders())
        with contextlib.ExitStack() as stack:
            folder = None  # Bubblewrap gives its own.
            if not jail.prefix:
                stack.callback(scratch.remove, folder := os.path.realpath(mkdtemp(prefix=scratch.PREFIX)))
            self._control, theirs = map(stack.enter_context, socket.socketpair())
            self._errors, self._report = stack.enter_context(_file()), stack.enter_context(_file())
            self._process = subprocess.Popen(
                jail.main("warden", *settings, folder, jail.seccomp and (jail.seccomp, readable())),
                stdin=theirs.fileno(),
                stdout=self._errors,
                stderr=self._errors,
                cwd=folder,
                env=start_environment(),
                start_new_session=True,
            )
            theirs.close()
            self._resources = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        with self._resources:
            hang_up(self._control, self._process)

    @property
    def fault(self) -> str:
        """Why the last run failed, in words that follow "Your code"; empty if it did not. The text is untrusted."""
        if self._ending == "error":
            report = os.pread(self._report.fileno(), self._limits.output, 0)
            return report.decode(errors="replace") or "stopped before its end"
        return self._limits.describe(self._ending)

    @property
    def broken(self) -> bool:
        """Whether every further run fails: an answer has killed or stopped the warden, or a run was interrupted."""
        return self._state == "broken"

    def run(self, answer: Sequence[str], stdin: bytes) -> Run:
        """Runs the answer as a program. The output is what it printed."""
        with _file() as stdout, _file() as unused:
            self._begin("program", (tuple(answer),), stdin, stdout.fileno(), unused.fileno())
            return Run(self._end(), self._read(stdout))

    def call(self, answer: Sequence[str], name: str, arguments: bytes) -> Run:
        """Calls the answer's function with one JSON argument per line. The output is the result, as JSON."""
        with _file() as stdout, _file() as result:
            self._begin("call", (tuple(answer), name), arguments, stdout.fileno(), result.fileno())
            return Run(self._end(), self._read(result))

    def check(
        self,
        answer: Sequence[str],
        *,
        tester: "Sandbox",
        setup: str,
        names: Sequence[str],
        test: str,
        errors: Sequence[str] = (),
    ) -> bool:
        """Whether `setup` and `test` run to their end in `tester`, where `names` are proxies for the answer's own.

        `errors` are those of the names that are exception classes.
        """
        self._wait_ready()
        tester._wait_ready()  # Neither side's start counts against the other's time.
        ours, theirs = socket.socketpair()
        with ours, theirs, _file() as stdout, _file() as tester_stdout:
            self._begin("serve", (tuple(answer),), b"", stdout.fileno(), ours.fileno())
            tester._begin(
                "check", (setup, tuple(names), tuple(errors), test), b"", tester_stdout.fileno(), theirs.fileno()
            )
        return [tester._end(), self._end()] == ["ok", "ok"]

    def _wait_ready(self) -> None:
        if self._state == "starting":
            if self._receive(START_SECONDS) != "ready":
                raise self._outage()
            self._state = "ready"

    def _outage(self) -> NoVerdictError:
        """Only for a failure that comes before the answer runs."""
        errors = self._read(self._errors).decode(errors="replace").strip()
        return NoVerdictError(f"the sandbox did not start: {errors or 'it gave no answer'}")

    def _begin(self, role: str, arguments: _Arguments, stdin: bytes, stdout: int, channel: int) -> None:
        self._wait_ready()
        os.ftruncate(self._report.fileno(), 0)
        if self._state == "ready":
            with (
                _file(marshal.dumps((role, arguments))) as request,
                _file(stdin) as given,
                contextlib.suppress(ConnectionError),
            ):
                files = [request.fileno(), given.fileno(), stdout, channel, self._report.fileno()]
                socket.send_fds(self._control, [b"r"], files)

    def _end(self) -> Ending:
        ready, self._state = self._state == "ready", "broken"  # until the warden has answered
        ending = self._receive(self._limits.seconds + GRACE_SECONDS) if ready else ""
        if ending == "unconfined":
            raise self._outage()
        # Without an ending, the answer has killed or stopped its warden, and fails the other tests.
        self._state, ending = ("ready", ending) if ending in get_args(Ending) else ("broken", "error")
        self._ending = cast(Ending, ending)
        return self._ending

    def _receive(self, seconds: float) -> str:
        self._control.settimeout(seconds)
        try:
            return self._control.recv(64).decode(errors="replace")
        except OSError:
            return ""

    def _read(self, file: IO[bytes]) -> bytes:
        size = file.seek(0, 2)
        file.seek(0)
        return file.read(min(size, self._limits.output))


def hang_up(control: socket.socket, warden: "subprocess.Popen[bytes]") -> None:
    """The warden then kills what is running, and exits. Returns once it is gone."""
    with contextlib.suppress(OSError):
        control.shutdown(socket.SHUT_RDWR)
    try:
        warden.wait(GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        warden.kill()
        warden.wait()


@contextlib.contextmanager
def _file(content: bytes = b"") -> Iterator[IO[bytes]]:
    """A file without a name. Unlike a pipe it needs no pumping, and the kernel limits its size."""
    with TemporaryFile() as file:
        file.write(content)
        file.seek(0)
        yield file
