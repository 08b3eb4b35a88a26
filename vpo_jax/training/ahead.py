"""Sampling ahead: which weights sample which step, and the rollouts that wait for their update.

Step s is sampled by the weights after step s - 1 - `staleness`, or else by the first ones. Timing has no say in that.

On devices of its own, the sampler runs whenever it has work. On the trainer's, the two take turns, so that they never
need memory at once and all hosts start their programs in the same order: the sampler decodes within `extend`, and the
verifier scores the newest replies during the update.
"""

import concurrent.futures
import dataclasses
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from jax.sharding import Mesh

from vpo_jax import hosts
from vpo_jax.errors import UserError
from vpo_jax.model.decoder import Params
from vpo_jax.model.policy import Policy, snapshot, trainable
from vpo_jax.training.rollout import Actor, Rollout
from vpo_jax.training.signals import checking

_Item = TypeVar("_Item")


class _Job:
    """A step's rollout, which a thread makes once the one before it is there. It is that thread's `Pace`."""

    def __init__(self, step: int, version: int, actor: Actor, *, takes_turns: bool, agreed: bool) -> None:
        self.step, self.version = step, version
        self.rollout: concurrent.futures.Future[Rollout] = concurrent.futures.Future()
        self.paused, self.released = threading.Event(), threading.Event()
        self.dropped = False
        self.spare = takes_turns  # Its weights are still the trainer's, so a signal may end it.
        self._actor, self._agreed = actor, agreed

    def run(self, before: "_Job | Rollout", policy: Policy, mesh: Mesh | None) -> None:
        try:
            with hosts.exchanging_over(mesh):
                parts = before.rollout.result().states if isinstance(before, _Job) else before.parts
                self._check()
                self.rollout.set_result(self._actor.extend(Rollout(self.step, self.version, parts), policy, self))
        except BaseException as error:
            self.rollout.set_exception(error)
        self.paused.set()

    def between(self, items: Iterable[_Item]) -> Iterator[_Item]:
        return checking(self._check, items)

    def idle(self) -> None:
        self.paused.set()
        self.released.wait()

    def _check(self) -> None:
        if self.spare:
            self._actor.stop.check()
        if hosts.maximum(self.dropped) if self._agreed else self.dropped:
            raise concurrent.futures.CancelledError


class Ahead:
    """Gives the trainer its rollouts. `mesh` has the sampler's own devices, and `waiting` is a checkpoint's."""

    def __init__(self, actor: Actor, staleness: int, mesh: Mesh | None, waiting: Sequence[Rollout] = ()) -> None:
        self._actor, self._staleness, self._mesh = actor, staleness, mesh
        self._frozen: Params | None = None  # the weights that are not trained, on the sampler's devices
        self._jobs = [self._job(rollout.step, rollout.version) for rollout in waiting]
        for job, rollout in zip(self._jobs, waiting, strict=True):
            job.rollout.set_result(rollout)
            job.paused.set()

    def extend(self, rollout: Rollout, policy: Policy) -> Rollout:
        """The step's rollout, with episodes on the next problems. `policy` also begins on the steps after it."""
        if not self._staleness:
            return self._actor.extend(rollout, self._for_the_sampler(policy) if self._mesh else policy)
        if rollout.groups:
            raise UserError(
                "Under --staleness a step has one rollout, since the next problems are already taken. "
                "Draw further ones in the method's `collect`, or leave --staleness out."
            )
        if self._jobs and self._jobs[-1].step < rollout.step:  # A loop of the user's own has skipped them all.
            self.close()
        jobs = self._jobs = [job for job in self._jobs if job.step >= rollout.step]
        weights = None
        for step in range(rollout.step + len(jobs), rollout.step + self._staleness + 1):
            weights = weights or self._for_the_sampler(policy)
            jobs.append(job := self._job(step, rollout.version))
            arguments = jobs[-2] if len(jobs) > 1 else rollout, weights, self._mesh
            threading.Thread(target=job.run, args=arguments, name="sampler", daemon=True).start()
        for job in jobs if self._mesh else jobs[:-1]:
            job.released.set()
        if not self._mesh:
            jobs[-1].paused.wait()
        for job in jobs:
            job.spare = False
        if jobs[0].rollout.exception():  # The later ones fail with it, and a further call tries again.
            self._jobs = []
        return jobs[0].rollout.result()

    def settle(self, steps_done: int) -> list[Rollout]:
        """Waits for the rollouts of earlier weights, which could not be sampled again, and leaves the sampler idle.

        One that has failed is left out, with those after it. A resumed run samples them with the weights that it has.
        """
        self._end([job for job in self._jobs if job.version >= steps_done])
        self._jobs = [job for job in self._jobs if job.version < steps_done]
        return [job.rollout.result() for job in self._jobs if job.step > steps_done and not job.rollout.exception()]

    def close(self) -> None:
        self._end(self._jobs)

    def _end(self, dropped: Sequence[_Job]) -> None:
        for job in dropped:
            job.dropped = True
        for job in self._jobs:
            job.released.set()
        concurrent.futures.wait([job.rollout for job in self._jobs])

    def _job(self, step: int, version: int) -> _Job:
        agreed = bool(self._mesh and self._mesh.is_multi_process)
        return _Job(step, version, self._actor, takes_turns=not self._mesh, agreed=agreed)

    def _for_the_sampler(self, policy: Policy) -> Policy:
        """A copy that outlasts the next update. Frozen weights are moved once, if at all."""
        spec, trained = dataclasses.replace(policy.spec, mesh=self._mesh or policy.spec.mesh), trainable(policy)
        if self._frozen is None:
            frozen = {name: x for name, x in policy.params.items() if name not in trained}
            self._frozen = snapshot(frozen, spec) if self._mesh else frozen
        return Policy(spec, self._frozen | snapshot(trained, spec), policy.origin)
