"""What the rest of the package asks of a scorer, and the one that runs a task's verifier in worker processes."""

import collections
import concurrent.futures
import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax

from vpo_jax import hosts
from vpo_jax.tasks.base import ScoresGroups, Task
from vpo_jax.types import Feedback, Value
from vpo_jax.verify.pool import DEFAULT_CONCURRENCY, Failure, Lease, VerifierPool

_PATIENCE = 0.5  # seconds between a scorer's yields


class Job(NamedTuple):
    """A reply to be scored."""

    id: int
    state: Value
    text: str
    candidates: int  # in the reply; each has the task's deadline
    group_size: int = 1  # Ids run from 0, so `id // group_size` is the same for the replies to one problem.
    lease: Lease | None = None  # of its episode, which then keeps its id from turn to turn
    script: tuple[Task, int] | None = None  # With a seed, asks for this task's scripted reply, as an observation.


class Scorer(Protocol):
    def score(self, batches: Iterable[Sequence[Job]]) -> Iterator[dict[int, Feedback | Failure]]:
        """Outcomes by id, as they finish. Each batch starts when it arrives, so scoring overlaps its making.

        While it waits, it yields twice a second, if only an empty dict, which lets the caller stop. Hosts that share
        the jobs get the same outcomes.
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

    def score(self, batches: Iterable[Sequence[Job]]) -> Iterator[dict[int, Feedback | Failure]]:
        if isinstance(self._task, ScoresGroups):
            shares = _whole_groups([x for x in batch if self._owns(x.id // x.group_size)] for batch in batches)
            pending = {self._threads.submit(_run_group, self.pool, jobs) for jobs in shares}
        else:
            shares = ([job for job in batch if self._owns(job.id)] for batch in batches)
            pending = {self._threads.submit(_run, self.pool, jobs) for jobs in shares if jobs}
        busy = True
        while busy:
            done, pending = concurrent.futures.wait(pending, _PATIENCE, concurrent.futures.FIRST_EXCEPTION)
            own = [future.exception() or future.result() for future in done], bool(pending)
            reports = hosts.gather(own) if self._hosts > 1 else [own]
            outcomes: dict[int, Feedback | Failure] = {}
            for result in (result for results, _ in reports for result in results):
                if isinstance(result, BaseException):  # All hosts raise it, so that none is left waiting.
                    raise result
                outcomes |= result
            busy = any(more for _, more in reports)
            yield outcomes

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


def _run_group(pool: VerifierPool, jobs: Sequence[Job]) -> dict[int, Feedback | Failure]:
    (outcomes,) = pool.step_groups([jobs[0].state], [[job.text for job in jobs]], candidates=jobs[0].candidates)
    return {job.id: outcome for job, outcome in zip(jobs, outcomes, strict=True)}


def _run(pool: VerifierPool, jobs: Sequence[Job]) -> dict[int, Feedback | Failure]:
    states, leases = [job.state for job in jobs], [job.lease for job in jobs if job.lease]
    if scripts := [job.script for job in jobs if job.script]:
        outcomes = pool.demonstrate(scripts[0][0], states, [seed for _, seed in scripts], leases)
    else:
        candidates = max(job.candidates for job in jobs)
        outcomes = pool.step(states, [job.text for job in jobs], candidates=candidates, leases=leases)
    return {job.id: outcome for job, outcome in zip(jobs, outcomes, strict=True)}
