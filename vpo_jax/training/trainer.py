"""The one trainer, for every method."""

import dataclasses
import logging
import math
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import numpy as np
from jax.typing import ArrayLike

from vpo_jax import hosts
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.model.policy import Policy
from vpo_jax.store.checkpoints import CheckpointError
from vpo_jax.store.progress import dump_state, load_state
from vpo_jax.training import credit
from vpo_jax.training.ahead import Ahead
from vpo_jax.training.assembly import Components, open_run
from vpo_jax.training.batching import minibatches
from vpo_jax.training.mixture import interleave
from vpo_jax.training.rollout import Rollout
from vpo_jax.training.signals import Aborted, Stopped
from vpo_jax.types import Advantages, Group, Json, Rewards, Tokens

_MAX_SKIPPED_STEPS = 2  # in a row, once a gradient has been finite


class Trainer:
    """Trains step by step, for a loop of your own. Use it in a `with`, which stops its workers and saves.

    It writes files only if `config.out` is given. It then resumes the run that is there, and each `update` logs,
    evaluates and saves as `train` would.

    Attributes:
      state: a dict of your own, for arrays, pytrees, JSON and groups. It is saved with each checkpoint.
    """

    def __init__(self, config: TrainConfig | Components) -> None:
        self._given = given = open_run(config) if isinstance(config, TrainConfig) else config
        self._actor, self._estimator, self._learner = given.actor, given.actor.estimator, given.learner
        self._evaluator, self._folder = given.evaluator, given.folder
        self._plan, self._progress = given.run.plan, dataclasses.replace(given.progress, waiting="")
        self._rollout: Rollout | None = None  # of the step under way
        self._started = self._saved_at = time.monotonic()
        self._idle_steps = self._updates_at_step_end = 0
        try:
            self.state, waiting = load_state(self._progress.state), load_state(given.progress.waiting)
            self._ahead = Ahead(given.actor, self._plan.staleness, given.run.sampler_mesh, list(waiting.values()))
            self._catch_up()
        except BaseException:
            given.stack.__exit__(*sys.exc_info())
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        """Saves the last whole step, also after an error, unless the other hosts may not have met that error too."""
        with self._given.stack:
            together = error is None or isinstance(error, UserError | Stopped) or jax.process_count() == 1
            mid_step = self._learner.updates != self._updates_at_step_end  # Those weights are of no whole step.
            if not together or isinstance(error, Aborted):
                return
            self._given.stack.callback(self._ahead.close)
            if self._folder and not mid_step and not isinstance(error, CheckpointError):
                if self._rollout is None:
                    self._note_state()
                self._save()

    @property
    def policy(self) -> Policy:
        """The policy as it is now. The next update reuses its buffers, so ask again after each step."""
        return self._learner.policy

    @property
    def steps_done(self) -> int:
        """The number of steps so far, with those before a resume."""
        return self._progress.step

    @property
    def finished(self) -> bool:
        """Whether the config's `steps` or `token_budget` has been reached. Your own loop may go on regardless."""
        return self._progress.has_reached(self._plan.schedule)

    def step(self) -> Json:
        """Takes a whole step: `rollout`, `advantages` and `update` in one."""
        self._rollout = None  # It starts afresh, also after one that was interrupted.
        groups = self.rollout()  # prompt source → problems → sampler ⇄ scorer → rollout
        advantages = self.advantages(groups)  # rewards → method → advantages
        return self.update(groups, advantages)  # batch → learner → store

    def rollout(self) -> list[Group]:
        """Collects scored episodes on the next problems, in the method's way. A second call takes further problems."""
        before = self._step_under_way()
        self._rollout = self._ahead.extend(before, self.policy)
        self._actor.stop.check()
        return list(self._rollout.groups[len(before.groups) :])

    def rewards(self, groups: Sequence[Group]) -> Rewards:
        """The groups' rewards as an estimator gets them, padded with masked groups to `prompts_per_step`."""
        return self._estimator.rewards(groups, self.steps_done + 1, self._learner.predictions(groups))

    def advantages(self, groups: Sequence[Group]) -> np.ndarray | Advantages:
        """The method's advantages: `[B, G]` for episodes, `[B, G, T]` for turns, or its own `Advantages`."""
        return self._estimator.advantages(groups, self.steps_done + 1, self._learner.predictions(groups))

    def tokens(self, groups: Sequence[Group]) -> Tokens:
        """The episodes' sampled tokens under the present weights, each field a `[B, G, L]` NumPy array.

        Its `advantages` are 0. Its reference's and teacher's log-probs are None if the run has no such policy.
        """
        return self._learner.tokens(groups, self.steps_done + 1)

    def update(self, groups: Sequence[Group], advantages: Advantages | ArrayLike) -> Json:
        """Trains on the groups with these advantages, and ends the step. Returns its line of metrics.jsonl."""
        rollout, number, was_finished = self._step_under_way(), self.steps_done + 1, self.finished
        advantages = credit.checked(groups, advantages, self._estimator.padded_turns)
        if not (drawn := rollout.drawn(groups)):
            raise UserError("The step has no episodes. Sample some, and give their groups to the update.")
        if advantages.targets is not None and not self._given.run.loss.head:
            raise UserError("The advantages have targets, but the method has no head. Give it one, or leave them out.")
        state = dump_state(self.state) if self._folder else ""
        if self._folder:
            self._folder.begin(self.policy.origin.require(), self.steps_done)

        learned = self._learner.train(minibatches(groups, advantages, self._plan.batching), number)

        taught = "teacher_kl" in learned.metrics
        has_gradient = [taught or own for own in credit.has_gradient(advantages, len(groups))]
        sampled = self._progress.sampled_tokens + sum(part.sampled_tokens for part in rollout.parts.values())
        metrics: Json = {
            "step": number,
            **learned.metrics,
            **rollout.metrics(groups, has_gradient),
            "sampled_tokens": sampled,
            **({"staleness": self.steps_done - rollout.version} if self._plan.staleness else {}),
        }
        metrics |= {"sample_seconds": rollout.seconds, "step_seconds": time.monotonic() - self._started}
        metrics = _with_own(metrics, {**learned.own_metrics, **(advantages.metrics or {})})
        self._progress = dataclasses.replace(
            self._progress,
            step=number,
            sampled_tokens=sampled,
            sources={name: part.source for name, part in rollout.parts.items()},
            memory={name: part.memory for name, part in rollout.parts.items()},
            skips_left=self._skips_left(learned.applied, learned.metrics["skipped_updates"]),
            unlogged=metrics,  # A checkpoint that is saved before the line is logged holds it.
            state=state,
        )
        self._rollout, self._updates_at_step_end, self._actor.stop.step = None, self._learner.updates, number
        if not (learned.applied and any(has_gradient)) and not learned.metrics["skipped_updates"]:
            self._warn_idle()
        if self._folder:
            due = number <= 10 or number % 10 == 0
            self._folder.log_step(metrics, interleave({name: own[:due] for name, own in drawn.items()}), rollout.tables)
        return self._end_step(last=self.finished and not was_finished)

    def _step_under_way(self) -> Rollout:
        if self._rollout is None:
            self._note_state()
            self._started, self._rollout = time.monotonic(), self._actor.begin(self._progress)
        return self._rollout

    def _note_state(self) -> None:
        """What the user does to `state` between two steps belongs to the earlier one, and goes into its checkpoint."""
        if self._folder and hosts.maximum((state := dump_state(self.state)) != self._progress.state):
            self._progress = dataclasses.replace(self._progress, state=state)
            self._folder.amend(self._progress)

    def _end_step(self, *, last: bool) -> Json:
        """Saves before it evaluates, so that no evaluation can cost a step."""
        schedule, metrics = self._plan.schedule, dict(self._progress.unlogged or {})
        try:
            if (regular := _due(self.steps_done, schedule.eval_every)) or (last and self._evaluator):
                self._save()
                metrics |= {f"eval/{name}": value for name, value in self._evaluate().items() if regular}
        finally:
            if self._folder:
                self._folder.log_metrics(metrics)
        self._progress = dataclasses.replace(self._progress, unlogged=None)
        if self._folder:
            self._folder.amend(self._progress)
        overdue = 0 < 60 * schedule.checkpoint_minutes <= time.monotonic() - self._saved_at
        if (self._folder and hosts.maximum(overdue)) or _due(self.steps_done, schedule.checkpoint_every):
            self._save()
        for callback in self._given.run.callbacks:
            callback(dict(metrics))
        return metrics

    def _catch_up(self) -> None:
        """Makes the evaluation that is due before the next step: the first one, or one that was cut short."""
        self._actor.stop.step, unlogged = self.steps_done, bool(self._progress.unlogged)
        if not self._folder:
            return
        if unlogged or not self.finished:
            self._folder.begin(self.policy.origin.require(), self.steps_done, unlogged=unlogged)
        with self._actor.stop:
            if unlogged:
                self._end_step(last=self.finished)
            elif not self.steps_done:
                self._evaluate()
            self._actor.stop.check()

    def _evaluate(self) -> Mapping[str, float]:
        if not self._evaluator:
            return {}
        summary = self._evaluator.evaluate(self.policy, self.steps_done)
        best = self._evaluator.best(self._progress.best, self.steps_done, summary.metrics)
        self._progress = dataclasses.replace(self._progress, best=best)
        if self._folder:
            self._folder.log_evaluation(self.steps_done, summary.metrics, summary.intervals)
        return summary.metrics

    def _save(self) -> None:
        """It also leaves the sampler idle, for an evaluation."""
        self._saved_at, rollouts = time.monotonic(), self._ahead.settle(self.steps_done)
        if self._folder:
            waiting = dump_state({str(rollout.step): rollout for rollout in rollouts})
            self._folder.save(self._learner.state, dataclasses.replace(self._progress, waiting=waiting))

    def _skips_left(self, applied: int, skipped: int) -> int:
        """Skipping gets a run past a rare overflow. It must not hide that the run cannot learn."""
        if skipped and not applied and not self._progress.skips_left:
            raise UserError(
                f"No gradient of step {self.steps_done + 1} is finite, and the run cannot learn. Look for a NaN in "
                "your own estimator or loss, or try a lower learning rate, or --dtype=float32."
            )
        return _MAX_SKIPPED_STEPS if applied else self._progress.skips_left - bool(skipped)

    def _warn_idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps.bit_count() == 1:  # the 1st, 2nd, 4th, 8th, ...
            logging.getLogger(__name__).warning(
                "Step %d has nothing to train on (%d such so far): no rollout scored above or below its group. "
                "If this goes on, start from an sft run, or raise --group_size or --max_new_tokens.",
                self.steps_done, self._idle_steps,
            )  # fmt: skip


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _with_own(metrics: Json, own: Mapping[str, ArrayLike]) -> Json:
    """Adds the metrics of the user's estimator and loss."""
    for name in (name for name, value in own.items() if name in metrics or np.ndim(value)):
        raise UserError(f"The metric {name!r} must be one number, under a name that the trainer does not use itself.")
    return metrics | {
        name: x if math.isfinite(x := np.asarray(value, float).item()) else None for name, value in own.items()
    }
