"""What the rest of the package asks of a scorer, and the one that runs a task's verifier in worker processes."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import queue
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax

from vpo_jax import hosts
from vpo_jax.tasks.base import ScoresGroups, Task
from vpo_jax.types import Feedback, Value
from vpo_jax.verify.pool import DEFAULT_CONCURRENCY, Failure, Lease, VerifierPool

_PATIENCE = 0.1  # seconds between a scorer's yields


class Job(NamedTuple):
    """A reply to be scored."""

    id: int
    state: Value
    text: str
    candidates: int  # in the reply; each has the task's deadline
    group_size: int = 1  # Ids run from 0, so `id // group_size` is the same for the replies to one problem.
    lease: Lease | None = None  # of its episode, which then keeps its id from turn to turn
    script: tuple[Task, int] | None = None  # With a seed, asks for this task's scripted reply, as an observation.


@dataclasses.dataclass
class Pending:
    """Jobs that are being scored."""

    calls: set[concurrent.futures.Future[None]] = dataclasses.field(default_factory=set)
    outcomes: queue.SimpleQueue[tuple[int, Feedback | Failure]] = dataclasses.field(default_factory=queue.SimpleQueue)


class Scorer(Protocol):
    def score(
        self, batches: Iterable[Sequence[Job]], pending: Pending | None = None
    ) -> Iterator[dict[int, Feedback | Failure]]:
        """Outcomes by id, as they finish. Each batch starts when it arrives, so scoring overlaps its making.

        While it waits, it yields ten times a second, if only an empty dict. The caller may stop there, and a later
        call with the same `pending` gives the rest. Hosts that share the jobs get the same outcomes at each yield.
        """


class PoolScorer(contextlib.ExitStack):
    """Its workers start on first use. If it is `shared`, each host scores a share of the jobs, and all get all."""

    def __init__(self, task: Task, *, workers: int | None, shared: bool, concurrency: int | None = None) -> None:
        super().__init__()
        self._task, self._workers = task, workers
        self._host, self._hosts = jax.process_index() * shared, int(jax.process_count()) if shared else 1
        self._concurrency = concurrency
        threads = max(concurrency or 0, DEFAULT_CONCURRENCY)  # A batch may hold a single job.
        self._threads = self.enter_context(concurrent.futures.ThreadPoolExecutor(threads, "scorer"))

    @functools.cached_property
    def pool(self) -> VerifierPool:
        return self.enter_context(VerifierPool(self._task, workers=self._workers, concurrency=self._concurrency))

    def score(
        self, batches: Iterable[Sequence[Job]], pending: Pending | None = None
    ) -> Iterator[dict[int, Feedback | Failure]]:
        pending, busy = pending or Pending(), True
        if isinstance(self._task, ScoresGroups):
            shares = _whole_groups([x for x in batch if self._owns(x.id // x.group_size)] for batch in batches)
            pending.calls |= {self._threads.submit(_run_group, self.pool, jobs, pending) for jobs in shares}
        else:
            shares = ([job for job in batch if self._owns(job.id)] for batch in batches)
            pending.calls |= {self._threads.submit(_run, self.pool, jobs, pending) for jobs in shares if jobs}
        while busy:
            done, pending.calls = concurrent.futures.wait(pending.calls, _PATIENCE, concurrent.futures.FIRST_EXCEPTION)
            outcomes = dict(pending.outcomes.get() for _ in range(pending.outcomes.qsize()))
            own = outcomes, [error for call in done if (error := call.exception())], bool(pending.calls)
            reports = hosts.gather(own) if self._hosts > 1 else [own]
            for error in (error for _, errors, _ in reports for error in errors):
                raise error  # All hosts raise it, so that none is left waiting.
            busy = any(more for *_, more in reports)
            yield {number: outcome for outcomes, *_ in reports for number, outcome in outcomes.items()}

    def _owns(self, number: int) -> bool:
        return number % self._hosts == self._host


def _whole_groups(batches: Iterable[Sequence[Job]]) -> Iterator[list[Job]]:
    """Each group as soon as its last reply has come, in the order of the ids."""
    waiting = collections.defaultdict(list)
    for job in (job for batch in batches for job in batch):
        waiting[number := job.id // job.group_size].append(job)
        if len(waiting[number]) == job.group_size:
            yield sorted(waiting.pop(number))
    yield from map(sorted, waiting.values())


def _run_group(pool: VerifierPool, jobs: Sequence[Job], pending: Pending) -> None:
    (outcomes,) = pool.step_groups([jobs[0].state], [[job.text for job in jobs]], candidates=jobs[0].candidates)
    for job, outcome in zip(jobs, outcomes, strict=True):
        pending.outcomes.put((job.id, outcome))


def _run(pool: VerifierPool, jobs: Sequence[Job], pending: Pending) -> None:
    states, leases = [job.state for job in jobs], [job.lease for job in jobs if job.lease]
    texts, outcomes = [job.text for job in jobs], list[Feedback | Failure]()

    def report(index: int, outcome: Feedback | Failure) -> None:
        pending.outcomes.put((jobs[index].id, outcome))

    if scripts := [job.script for job in jobs if job.script]:
        outcomes = pool.demonstrate(scripts[0][0], states, [seed for _, seed in scripts], leases)
    elif (candidates := max(job.candidates for job in jobs)) > 1:
        outcomes = pool.step(states, texts, candidates=candidates, leases=leases)
    else:
        pool.step_each(states, texts, leases, report)
    for index, outcome in enumerate(outcomes):
        report(index, outcome)
