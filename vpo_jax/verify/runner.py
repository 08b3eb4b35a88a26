"""Runs a worker's jobs. Each is a greenlet on the main thread, and gives way to others while it awaits a coroutine.

So a user's plain functions never run at the same time as each other, and may use signals.
"""

import contextlib
import contextvars
import dataclasses
import functools
import logging
import math
import pickle
import queue
import random
import select
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import cast

import cloudpickle
import greenlet

from vpo_jax.errors import UserError
from vpo_jax.tasks.awaiting import DUE, Suspendable, event_loop
from vpo_jax.tasks.base import ScoresGroups, SingleTurnTask, Task
from vpo_jax.tasks.live import Holdings
from vpo_jax.types import Feedback, Value
from vpo_jax.verify.failures import failure_of
from vpo_jax.verify.jobs import Failure, Order, Outcome, Report, Script, Split

_TICK = 0.02  # the most seconds that a poll waits
_MAX_CHARGE = 0.1  # Seconds between polls that count against a waiting job. Beyond them, another job was blocking.
_PATIENCE = 2.0  # seconds between the interruptions of a hook that goes on regardless


class _Overrun(BaseException):
    """Raised within a job whose time is up. No `except Exception` in a user's code stops it."""


@dataclasses.dataclass(eq=False)
class _Running:
    order: Order
    body: Suspendable
    holdings: Holdings | None
    left: float  # seconds
    last: bool  # its episode ends with it
    awaited: Future[Value] | None = None


class Watchdog:
    """Interrupts a live task's hook, since killing the worker would cost all the other episodes that it holds."""

    def __init__(self) -> None:
        self._due, self._abandonable = math.inf, False

    def watch(self, descriptor: int) -> None:
        """Starts to interrupt hooks that are overdue, and those whose owner has hung up on the socket `descriptor`."""
        signal.signal(signal.SIGUSR2, self._interrupt)
        threading.Thread(target=self._watch, args=[descriptor], name="watchdog", daemon=True).start()

    @contextlib.contextmanager
    def limit(self, seconds: float, *, abandonable: bool) -> Iterator[None]:
        self._due, self._abandonable = time.monotonic() + seconds, abandonable
        try:
            yield
        finally:
            self._due, self._abandonable = math.inf, False

    def _watch(self, descriptor: int) -> None:
        (hang_up := select.poll()).register(descriptor, select.POLLHUP)
        while True:
            time.sleep(0.05)
            if self._abandonable and hang_up.poll(0):
                self._due, self._abandonable = 0, False
            if time.monotonic() > self._due:
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    def _interrupt(self, *_: object) -> None:
        if time.monotonic() > self._due and greenlet.getcurrent().parent is not None:
            self._due = time.monotonic() + _PATIENCE
            raise _Overrun


class Runner:
    """The jobs that are under way in one worker, and what their episodes own."""

    def __init__(self, task: Task) -> None:
        self.watchdog = Watchdog()
        self._task = task
        self._holdings: dict[int, Holdings] = {}
        self._suspended: dict[int, _Running] = {}
        self._news: queue.SimpleQueue[int | None] = queue.SimpleQueue()  # the number of a job that can go on, or a tick
        self._ticking, self._polled = False, time.monotonic()
        self._spoilt = False

    @property
    def suspended(self) -> int:
        return len(self._suspended)

    def start(self, order: Order) -> Report:
        """Runs a job until it ends, or until it awaits something."""
        holdings, last = None, order.episode is None or order.reply is None
        if self._task.live:
            holdings = Holdings() if order.episode is None else self._holdings.setdefault(order.episode, Holdings())
        if order.reply is None and (busy := [x for x in self._suspended.values() if x.order.episode == order.episode]):
            busy[0].left, busy[0].last = 0, True  # It is abandoned, and the next poll ends it.
            return Report(order.number, Feedback(()))
        body = Suspendable(functools.partial(self._answer, order))
        body.gr_context = contextvars.copy_context() if holdings is None else holdings.context()
        body.gr_context.run(DUE.set, time.monotonic() + order.deadline)
        return self._proceed(_Running(order, body, holdings, order.deadline, last), body.switch)

    def poll(self) -> Report:
        """Carries on with one suspended job, if one is ready or overdue. It blocks while the event loop does."""
        if not self._ticking:
            self._ticking = True
            event_loop().call_soon_threadsafe(lambda: event_loop().call_later(_TICK, lambda: self._news.put(None)))
        if overdue := [x for x in self._suspended.values() if x.left <= 0 and x.awaited and not x.awaited.done()]:
            return self._proceed(overdue[0], functools.partial(overdue[0].body.throw, _Overrun))
        number, before, self._polled = self._news.get(), self._polled, time.monotonic()
        for running in self._suspended.values():
            running.left -= min(self._polled - before, _MAX_CHARGE)
        if number is None:
            self._ticking = False
        elif (ready := self._suspended.get(number)) and ready.awaited and ready.awaited.done():
            return self._proceed(ready, ready.body.switch)
        return Report(None)

    def close(self) -> None:
        """Closes what every episode owns."""
        for running in list(self._suspended.values()):
            running.last = True
            self._proceed(running, functools.partial(running.body.throw, _Overrun))
        while self._holdings:
            self._release(self._holdings.popitem()[1])

    def _answer(self, order: Order) -> Outcome:
        if isinstance(reply := order.reply, str):
            return self._task.step(order.state, reply)
        if reply is None:
            return Feedback(())
        if isinstance(reply, Script):
            task = self._task if reply.task is None else load_task(reply.task)
            return Feedback((), task.demonstrate(order.state, random.Random(reply.seed)))
        if isinstance(reply, Split):
            assert isinstance(self._task, SingleTurnTask)
            return Feedback((), state=self._task.split(reply.reply, order.state.prompting.candidates))
        texts = cast(tuple[str, ...], reply)  # `split` hands a lone answer through, also a missing one.
        if not isinstance(self._task, ScoresGroups):
            return [self._task.step(order.state, text) for text in texts]
        return [x if isinstance(x, Feedback) else failure_of(x) for x in self._task.step_group(order.state, texts)]

    def _proceed(self, running: _Running, switch: Callable[[], Value]) -> Report:
        order, holdings, started = running.order, running.holdings, time.monotonic()
        self._suspended.pop(order.number, None)
        try:
            with self.watchdog.limit(max(running.left, _MAX_CHARGE), abandonable=True):
                outcome = switch()
        except UserError as error:
            outcome = portable(error)
        except _Overrun:
            outcome = Failure("timeout", f"The verifier took more than {order.deadline:g} s, and was interrupted.")
            self._spoilt |= self._task.live
        except BaseException as error:  # A verifier's sys.exit() is a crash like any other.
            outcome = failure_of(error)
        if not running.body.dead:
            running.left, running.awaited = running.left - (time.monotonic() - started), outcome
            self._suspended[order.number] = running
            outcome.add_done_callback(lambda _: self._news.put(order.number))
            return Report(order.number)
        if outcome is None:
            outcome = Failure("crash", "The task's `step` returned None.")
        if holdings is not None and (running.last or getattr(outcome, "observation", None) is None):
            self._holdings = {episode: own for episode, own in self._holdings.items() if own is not holdings}
            self._release(holdings)
        spent = self._spoilt and not self._suspended and not any(self._holdings.values())
        return Report(order.number, outcome, bool(holdings), spent)

    def _release(self, holdings: Holdings) -> None:
        """A failure to close takes nothing from the episode's rewards."""
        try:
            with self.watchdog.limit(self._task.deadline, abandonable=False):
                greenlet.greenlet(holdings.close).switch()
        except BaseException as error:
            self._spoilt = True
            why = "It took too long." if isinstance(error, _Overrun) else traceback.format_exc()
            logging.getLogger(__name__).warning("An episode of task %r did not close. %s", self._task.name, why)


@functools.cache
def load_task(pickled: bytes) -> Task:
    task: Task = pickle.loads(pickled)
    task.load()
    return task


def portable(error: BaseException) -> BaseException:
    """The error being handled, in a form that the owner can unpickle and raise."""
    try:
        copy: BaseException | None = pickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = None
    if isinstance(error, UserError):
        return copy if copy is not None and str(copy) == str(error) else UserError(str(error))
    if not isinstance(copy, Exception):
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a verifier worker:\n{traceback.format_exc()}")
    return copy
