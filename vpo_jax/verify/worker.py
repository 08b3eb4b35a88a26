"""One verifier process: `Worker` is the pool's handle on it, and `main` is what runs in it. Neither imports JAX.

The two talk over a connection of their own, so nothing that a verifier prints can be taken for a result.
"""

import contextlib
import math
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection

import cloudpickle

from vpo_jax.errors import UserError
from vpo_jax.sandbox.guardian import fork_under_guard
from vpo_jax.verify.jobs import Failure, Report
from vpo_jax.verify.runner import Runner, load_task, portable

_SLICE = 0.02  # Seconds after which a worker hands back the rest of its chunk, for others to share.
_FOREVER = 1e8  # seconds
_GRACE = 30.0  # seconds in which a live task's worker must close all its episodes, once it is told to stop
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from vpo_jax.verify.worker import main; main(*map(int, sys.argv[1:4]))"


class Worker:
    """A process that runs `task.step` on its main thread.

    It is sent the task, and answers None or the error that loading raised. Then it is sent chunks of orders. It reports
    on each as it ends or is suspended, so that the owner knows which one hung or crashed, with (report, whether more
    follow). An empty chunk asks for news of the suspended jobs, of which it takes `room` at most.
    `multiprocessing` does not start it, because that would run the user's main script again.
    """

    def __init__(self, *, room: int, live: bool) -> None:
        self._live, self._loaded = live, False
        self._socket, theirs = socket.socketpair()
        for end in (self._socket, theirs):
            end.setblocking(True)  # A connection needs this, whatever the user gave to `socket.setdefaulttimeout`.
        self._connection = Connection(os.dup(self._socket.fileno()))
        with theirs:
            arguments = map(str, (theirs.fileno(), room, int(live)))
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, *arguments, *map(os.path.abspath, sys.path)],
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

    def load(self, task: bytes) -> None:
        """Has the process load a pickled task, for as long as that takes, and raises what loading raised."""
        try:
            self._connection.send_bytes(task)
            error = self._connection.recv()
        except (EOFError, OSError):
            error = RuntimeError(f"A verifier worker died while it loaded the task ({self.close()}).")
        if error is not None:
            raise error
        self._loaded = True

    def run(self, orders: bytes, deadline: float) -> tuple[list[Report], Failure | None]:
        """Reports on the first of some pickled orders; and if the process then died or overran, why it is closed."""
        # A live task's hook is first interrupted by its own worker, which then needs time to close the episode.
        patience = 2 * deadline + 1 if self._live else deadline
        # The kernel times each read and write, since `Connection.poll` would not notice a stall within a message.
        timeval = struct.pack("ll", *divmod(math.ceil(min(_FOREVER, patience) * 1e6) or 1, 10**6))
        reports, more = [], True
        try:
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)
            self._connection.send_bytes(orders)
            while more:
                *report, more = self._connection.recv()
                reports.append(Report(*report))
        except BlockingIOError:
            self.stop(at_once=True)
            self.close()
            return reports, Failure("timeout", f"The verifier took more than {deadline:g} s, and was killed.")
        except (EOFError, OSError):
            return reports, Failure("crash", f"The verifier's process died ({self.close()}).")
        return reports, None

    def stop(self, *, at_once: bool = False) -> None:
        """Has the guardian kill the process and its descendants, after a live task has closed its episodes.

        Any thread may call this; it does not wait.
        """
        assert self._process.stdin is not None
        gently = self._live and self._loaded and not at_once
        with contextlib.suppress(OSError, ValueError):
            # Closing would not do: a fork of the owner may hold the pipe and the socket too.
            self._process.stdin.write(b"." if gently else b"x")
            if gently:
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> str:
        """Stops the process and its descendants, waits for that, and says how it ended."""
        assert self._process.stdin is not None
        self.stop()
        code = self._process.wait()
        for handle in (self._process.stdin, self._connection, self._socket):
            handle.close()
        number = -code if code < 0 else code - 128
        return f"signal {number}: {signal.strsignal(number)}" if 0 < number < signal.NSIG else f"exit status {code}"


def main(descriptor: int, room: int, live: int) -> None:
    """Serves the owner at the other end of the socket `descriptor`, until it hangs up."""
    # A scheduler may signal every process of a job, and the trainer needs its verifiers to finish the step.
    _handle_stop_signals(lambda *_: None)
    if live:  # The guardian removes the episodes' files, even if their worker dies.
        scratch = tempfile.TemporaryDirectory(prefix="vpo-", ignore_cleanup_errors=True)
        fork_under_guard(_GRACE, scratch.cleanup)
        tempfile.tempdir = os.environ["TMPDIR"] = scratch.name
    else:
        fork_under_guard()
    os.register_at_fork(after_in_child=lambda: _handle_stop_signals(signal.SIG_DFL))
    del sys.argv[1:]
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, OSError):
        _serve(Connection(descriptor), room)
    if live:
        os._exit(0)  # The guardian is waiting, and a thread that some world left behind must not hold it up.


def _handle_stop_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _serve(channel: Connection, room: int) -> None:
    pickled_task = channel.recv_bytes()
    try:
        task = load_task(pickled_task)
    except BaseException as error:
        channel.send_bytes(cloudpickle.dumps(portable(error)))
        return
    with contextlib.closing(Runner(task)) as runner:
        if task.live:
            runner.watchdog.watch(channel.fileno())
        channel.send(None)
        while True:
            _run_chunk(runner, channel.recv_bytes(), channel, room)


def _run_chunk(runner: Runner, chunk: bytes, channel: Connection, room: int) -> None:
    try:
        orders = pickle.loads(chunk)
    except Exception as error:
        refusal = UserError(f"A verifier worker could not unpickle a state ({error!r}). Keep states to plain data.")
        _send(channel, Report(None, refusal), False)
        return
    if not orders:
        _send(channel, runner.poll(), False)
    end = time.monotonic() + _SLICE
    for count, order in enumerate(orders, 1):
        report = runner.start(order)
        halted = isinstance(report.outcome, UserError) or report.spent or runner.suspended >= room
        _send(channel, report, more := count < len(orders) and time.monotonic() < end and not halted)
        if not more:
            return


def _send(channel: Connection, report: Report, more: bool) -> None:
    try:
        message = cloudpickle.dumps((*report, more))  # A class costs more to pickle than all of this.
    except Exception:
        message = pickle.dumps((*report._replace(outcome=Failure("crash", traceback.format_exc())), more))
    channel.send_bytes(message)
