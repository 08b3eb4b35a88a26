"""A pool of killable processes that run `Task.step`, so that an answer that breaks the verifier harms no other."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import cast

import cloudpickle

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import Question, Task
from vpo_jax.types import Feedback, Value
from vpo_jax.verify.blame import rescored
from vpo_jax.verify.jobs import Failure, Outcome, Replies, Script, is_blamed
from vpo_jax.verify.schedule import Call, Schedule, Seat
from vpo_jax.verify.worker import Worker

__all__ = ["DEFAULT_CONCURRENCY", "Failure", "Lease", "VerifierPool"]

DEFAULT_CONCURRENCY = 64
_MAX_DEFAULT_WORKERS = 16


class Lease(contextlib.AbstractContextManager["Lease"]):
    """Ties the jobs of a live task's episode to one worker. When it ends, the worker closes what the episode owns."""

    _numbers = itertools.count()

    def __init__(self) -> None:
        self.number = next(self._numbers)
        self.ended: concurrent.futures.Future[None] = concurrent.futures.Future()

    def __exit__(self, *_: object) -> None:
        self.end()

    def end(self) -> None:
        """Does not wait for the closing, which comes before any later job of that worker's episodes."""
        if not self.ended.done():
            self.ended.set_result(None)


class VerifierPool(contextlib.AbstractContextManager["VerifierPool"]):
    """Runs `task.step` in worker processes, which start in the background as soon as the pool is made.

    `workers` defaults to the usable CPUs, 16 at most; a task's `max_workers`, if it has one, caps it. Each worker has
    a thread here that feeds it, times it, and replaces it when it dies or overruns. A worker whose job awaits a
    coroutine takes another, until `concurrency` jobs are under way in all.
    """

    def __init__(self, task: Task, *, workers: int | None = None, concurrency: int | None = None) -> None:
        for what, count in [("number of verifier workers", workers), ("concurrency", concurrency)]:
            if count is not None and count < 1:
                raise UserError(f"The {what} is {count}. Give 1 or more.")
        workers = workers or min(_usable_cpus(), _MAX_DEFAULT_WORKERS)
        self.workers: int = min(workers, getattr(task, "max_workers", None) or workers, concurrency or workers)
        self._task, self._pickled_task = task, _pickle(task, "task")
        self._changed = threading.Condition()  # guards all that follows
        concurrency = concurrency or max(DEFAULT_CONCURRENCY, self.workers)
        self._schedule = Schedule(self.workers, concurrency, replayable=task.replayable)
        self._calls: set[Call] = set()
        self._running: set[Worker] = set()
        self._ready: set[Seat] = set()
        self._error: BaseException | None = None  # why the pool takes no more jobs
        self._shown: set[str] = set()  # the kinds of failure that have been warned of
        self._threads = [
            threading.Thread(target=self._tend, args=[seat], name="verifier", daemon=True)
            for seat in self._schedule.seats
        ]
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait_ready(self) -> None:
        """Blocks until `task.load()` has finished in every worker, and raises what it raised."""
        with self._changed:
            self._changed.wait_for(lambda: self._error is not None or len(self._ready) == self.workers)
            if self._error is not None:
                raise self._error

    def step(
        self, states: Sequence[Value], replies: Sequence[str], *, candidates: int = 1, leases: Sequence[Lease] = ()
    ) -> list[Feedback | Failure]:
        """`task.step(state, reply)` for each pair, in order. Several threads may call this at once.

        Each job has `task.deadline * candidates` seconds. A `UserError` in any of them is raised here. A live task
        needs the lease of each job's episode, or else nothing that the job opens outlasts it.
        """
        outcomes = self._run(states, replies, candidates, leases)
        return [own[0] for own in self._apportioned(states, [[reply] for reply in replies], outcomes)]

    def step_each(
        self,
        states: Sequence[Value],
        replies: Sequence[str],
        leases: Sequence[Lease],
        report: Callable[[int, Value], None],
    ) -> None:
        """The same for replies of one answer. `report` gets each index and outcome as it comes, and must not block."""
        self._run(states, replies, 1, leases, report)

    def step_groups(
        self, states: Sequence[Value], groups: Sequence[Sequence[str]], *, candidates: int = 1
    ) -> list[list[Feedback | Failure]]:
        """The same with `task.step_group`. A group has the time of all its replies."""
        outcomes = self._run(states, list(map(tuple, groups)), candidates * max(map(len, groups), default=0), ())
        return self._apportioned(states, groups, outcomes)

    def _apportioned(
        self, states: Sequence[Value], groups: Sequence[Sequence[str]], outcomes: Sequence[Outcome]
    ) -> list[list[Feedback | Failure]]:
        """An outcome for each reply of each job. A failure on several answers falls only on those at fault."""

        def run(state: Value, jobs: Sequence[Replies]) -> list[Outcome]:
            return self._run(
                [state] * len(jobs), jobs, max((len(x) for x in jobs if isinstance(x, tuple)), default=1), ()
            )

        def is_shared(state: Value, group: Sequence[str], outcome: Outcome) -> bool:
            count = state.prompting.candidates if isinstance(state, Question) else 1
            if isinstance(outcome, list):
                return count > 1 and any(map(is_blamed, outcome))
            return count * len(group) > 1 and is_blamed(outcome)

        jobs = list(zip(states, groups, outcomes, strict=True))
        threads = concurrent.futures.ThreadPoolExecutor(DEFAULT_CONCURRENCY, "blame")
        again = {i: threads.submit(rescored, self._task, run, *x[:2]) for i, x in enumerate(jobs) if is_shared(*x)}
        threads.shutdown(wait=False)
        return [
            again[i].result() if i in again else outcome if isinstance(outcome, list) else [outcome] * len(group)
            for i, (_, group, outcome) in enumerate(jobs)
        ]

    def demonstrate(
        self, task: Task, states: Sequence[Value], seeds: Sequence[int], leases: Sequence[Lease]
    ) -> list[Feedback | Failure]:
        """`task.demonstrate` where the live worlds are. Each scripted reply comes back as an observation."""
        pickled = None if task is self._task else _pickle(task, "task")
        return cast(list[Feedback | Failure], self._run(states, [Script(x, pickled) for x in seeds], 1, leases))

    def _run(
        self,
        states: Sequence[Value],
        replies: Sequence[Replies],
        candidates: int,
        leases: Sequence[Lease],
        report: Callable[[int, Outcome], None] | None = None,
    ) -> list[Outcome]:
        leases = leases if self._task.live else ()
        episodes: list[int | None] = [lease.number for lease in leases] or [None] * len(states)
        if not (jobs := list(zip(states, replies, episodes, strict=True))):
            return []
        with self._changed:
            if self._error is not None:
                raise self._error
            new = {lease for lease in leases if lease.number not in self._schedule.seat_of}
            self._calls.add(call := self._schedule.add(jobs, self._task.deadline * candidates))
            call.report = report
            for lease in new:
                lease.ended.add_done_callback(functools.partial(self._end, lease.number))
            self._changed.notify_all()
        try:
            call.finished.wait()
        finally:
            with self._changed:
                call.finished.set()  # If this thread was interrupted, the queued jobs are dropped.
                self._calls.remove(call)
        if call.error is not None:
            raise call.error
        return [call.outcomes[index] for index in range(len(jobs))]

    def _end(self, episode: int, _: object) -> None:
        with self._changed:
            self._schedule.end(episode, self._task.deadline)
            self._changed.notify_all()

    def close(self) -> None:
        """Kills the workers and their descendants, busy or not, and waits until they are gone.

        A live task's workers first close their episodes.
        """
        self._stop(RuntimeError("The verifier pool is closed."))
        for thread in self._threads:
            thread.join()

    def _stop(self, error: BaseException) -> None:
        with self._changed:
            self._error = self._error or error
            for call in self._calls:
                call.fail(self._error)
            for worker in self._running:
                worker.stop()
            self._changed.notify_all()

    def _tend(self, seat: Seat) -> None:
        """Keeps one worker going until the pool stops."""
        try:
            while self._error is None:
                worker = Worker(room=seat.room, live=self._task.live)
                try:
                    self._load(seat, worker)
                    self._feed(seat, worker)
                finally:
                    with self._changed:
                        self._running.discard(worker)
                        self._schedule.vacate(seat)
                    worker.close()
        except BaseException as error:
            self._stop(error)

    def _load(self, seat: Seat, worker: Worker) -> None:
        with self._changed:
            if self._error is not None:
                return
            self._running.add(worker)
        worker.load(self._pickled_task)
        with self._changed:
            self._ready.add(seat)
            self._changed.notify_all()

    def _feed(self, seat: Seat, worker: Worker) -> None:
        """Hands chunks of jobs to a worker, and asks after those that it has suspended, for as long as it lives."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._error is not None or self._schedule.has_work(seat))
                if self._error is not None or not (worker.alive or seat.suspended):  # It may have died while idle.
                    return
                chunk = self._schedule.take(seat)
                if not (tickets := [*chunk[:1], *seat.suspended.values()]):
                    continue
            try:
                orders = _pickle([ticket.order for ticket in chunk], "task's state")
            except UserError as error:
                chunk[0].call.fail(error)
                continue
            reports, failure = worker.run(orders, max(ticket.order.deadline for ticket in tickets))
            with self._changed:
                suspects = self._schedule.record(seat, chunk, reports, failure)
                if failure:
                    self._warn(failure, several=suspects > 1)
                if failure or len(reports) < len(chunk):
                    self._changed.notify_all()
            if failure or reports[-1].spent:
                return

    def _warn(self, failure: Failure, *, several: bool) -> None:
        """Shows the first timeout and the first death at once: the rest of their call may take minutes."""
        if self._error is None and failure.kind not in self._shown:
            self._shown.add(failure.kind)
            fate = "Its jobs are run again, one at a time." if several else "The answer that caused it gets the floors."
            message = "%s %s Later failures of this kind are only counted."
            logging.getLogger(__name__).warning(message, failure.message, fate)


def _pickle(value: object, what: str) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise UserError(
            f"The {what} cannot be sent to a verifier worker: {error}. Open files, locks and connections inside the "
            "verifier, or in the task's `load()`. For a world that holds one, subclass vpo_jax.LiveEnvironment."
        ) from error


def _usable_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
