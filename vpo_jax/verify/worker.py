"""One verifier process: `Worker` is the pool's handle on it, and `main` is what runs in it. Neither imports JAX.

The two talk in pickles over a socket of their own, so nothing that a verifier prints can be taken for a result.
"""

import contextlib
import dataclasses
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
from typing import Any, BinaryIO, Literal

import cloudpickle

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import Task
from vpo_jax.types import Feedback
from vpo_jax.verify.sandbox.guardian import fork_under_guard

_SLICE = 0.02  # Seconds after which a worker hands back the rest of its chunk, for others to share.
_BOOT = "import sys; sys.path[:] = sys.argv[2:]; from vpo_jax.verify.worker import main; main(int(sys.argv[1]))"


@dataclasses.dataclass(frozen=True)
class Failure:
    """A job without a verdict. It is not a wrong answer."""

    kind: Literal["crash", "timeout"]
    message: str  # the traceback, where there is one


class Worker:
    """A process that runs `task.step` on its main thread.

    It is sent the task, and answers None or the error that loading raised. Then it is sent chunks of jobs. It answers
    each job as it finishes, so that the owner knows which one hung or crashed, with (outcome, whether more follow).
    """

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._reader = self._socket.makefile("rb")
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, str(theirs.fileno()), *map(os.path.abspath, sys.path)],
                stdin=subprocess.PIPE,  # the guardian's lifeline
                stdout=2,  # The owner's standard output carries its results.
                bufsize=0,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "JAX_PLATFORMS": "cpu"},
                start_new_session=True,  # out of reach of a terminal's Ctrl-C
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: bytes) -> None:
        self._socket.settimeout(None)
        _write(self._socket, message)

    def receive(self, timeout: float | None) -> Any:
        """The next message. Raises TimeoutError, or EOFError or another OSError if the process is dead."""
        if timeout != self._socket.gettimeout():
            self._socket.settimeout(timeout)
        return pickle.loads(_read(self._reader))

    def kill(self) -> None:
        """Has the guardian kill the process and its descendants. Any thread may call this; it does not wait."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(b"x")  # Closing would not do: a fork of the owner may hold the pipe too.

    def close(self) -> str:
        """Kills the process and its descendants, waits for that, and says how it ended."""
        assert self._process.stdin is not None
        self.kill()
        code = self._process.wait()
        for handle in (self._process.stdin, self._reader, self._socket):
            handle.close()
        number = -code if code < 0 else code - 128
        return f"signal {number}: {signal.strsignal(number)}" if 0 < number < signal.NSIG else f"exit status {code}"


def main(descriptor: int) -> None:
    """Serves the owner at the other end of the socket `descriptor`, until it hangs up."""
    # A scheduler may signal every process of a job, and the trainer needs its verifiers to finish the step.
    _handle_stop_signals(lambda *_: None)
    fork_under_guard()
    os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
    del sys.argv[1:]
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(channel, channel.makefile("rb"))


def _handle_stop_signals(handler: Any) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _serve(channel: socket.socket, reader: BinaryIO) -> None:
    pickled_task = _read(reader)
    try:
        task = pickle.loads(pickled_task)
        task.load()
    except BaseException as error:
        _write(channel, cloudpickle.dumps(_portable(error)))
        return
    _write(channel, pickle.dumps(None))
    while True:
        _run_chunk(task, _read(reader), channel)


def _run_chunk(task: Task, chunk: bytes, channel: socket.socket) -> None:
    try:
        jobs = pickle.loads(chunk)
    except Exception as error:
        refusal = UserError(f"A verifier worker could not unpickle a state ({error!r}). Keep states to plain data.")
        _write(channel, pickle.dumps((refusal, False)))
        return
    end = time.monotonic() + _SLICE
    for number, (state, reply) in enumerate(jobs, 1):
        outcome = _run_job(task, state, reply)
        more = number < len(jobs) and time.monotonic() < end
        try:
            message = cloudpickle.dumps((outcome, more))
        except Exception:
            message = pickle.dumps((Failure("crash", traceback.format_exc()), more))
        _write(channel, message)
        if not more:
            return


def _run_job(task: Task, state: Any, reply: str) -> Feedback | Failure | BaseException:
    try:
        return task.step(state, reply)
    except UserError as error:
        return _portable(error)
    except BaseException:  # A verifier's sys.exit() is a crash like any other.
        return Failure("crash", traceback.format_exc())


def _portable(error: BaseException) -> BaseException:
    """The error being handled, in a form that the owner can unpickle and raise."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    if isinstance(error, UserError):
        return copy if copy is not None and str(copy) == str(error) else UserError(str(error))
    if not isinstance(copy, Exception):
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a verifier worker:\n{traceback.format_exc()}")
    return copy


def _write(channel: socket.socket, message: bytes) -> None:
    channel.sendall(len(message).to_bytes(8) + message)


def _read(reader: BinaryIO) -> bytes:
    header = reader.read(8)
    size = int.from_bytes(header)
    if len(header) < 8 or len(message := reader.read(size)) < size:
        raise EOFError
    return message
