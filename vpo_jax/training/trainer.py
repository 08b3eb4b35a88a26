"""One training step, for every method: roll out, estimate advantages, update."""

import dataclasses
import functools
import json
import logging
import statistics
import time
from collections.abc import Sequence

import numpy as np
from jax.typing import ArrayLike

from vpo_jax.errors import UserError
from vpo_jax.methods.base import Method
from vpo_jax.methods.step import Setup, Step
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.metrics import step_metrics
from vpo_jax.rollouts.problems import Limits, ProblemStream
from vpo_jax.rollouts.scorer import Scorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Sampling
from vpo_jax.training.advantages import compile_estimator, gather_rewards
from vpo_jax.training.batching import Batching, minibatches
from vpo_jax.training.learner import Learner
from vpo_jax.training.losses import Loss
from vpo_jax.training.optimizer import Optimizer
from vpo_jax.types import Group, Json, Rewards


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepPlan:
    """The parts of a plan that decide what a step computes."""

    setup: Setup
    method: Method  # with its options bound
    limits: Limits
    sampling: Sampling
    batching: Batching
    loss: Loss
    optimizer: Optimizer

    def problems(self, chat: Chat) -> ProblemStream:
        setup, prompting = self.setup, functools.partial(self.method.prompting, self.setup)
        return ProblemStream(setup.task, chat, setup.records, prompting, setup.seed, self.limits.max_prompt_tokens)


class BaseTrainer:
    """The step, on a policy that is already loaded. It reads and writes no file."""

    def __init__(self, plan: StepPlan, chat: Chat, policy: Policy, scorer: Scorer) -> None:
        self._plan, self._chat, self._scorer, self._problems = plan, chat, scorer, plan.problems(chat)
        self._estimate = compile_estimator(plan.method.estimator, plan.setup)
        softmax = Softmax(plan.sampling.temperature, chat.size)
        self._learner = Learner(policy, softmax, plan.loss, plan.optimizer, plan.batching)
        # With the learner's state, all that is needed to go on after the last whole step.
        self._progress: Json = {"step": 0, "position": 0, "sampled_tokens": 0, "memory": None}
        self._step: Step | None = None  # the one under way
        self._started = self._sample_seconds = 0.0
        self._idle_steps = 0
        self._updates_at_step_end = 0  # With more, the weights are those of no whole step.

    @property
    def policy(self) -> Policy:
        """The policy as it is now. The next update reuses its buffers, so ask again after each step."""
        return self._learner.policy

    @property
    def steps_done(self) -> int:
        """The number of steps so far, with those before a resume."""
        return int(self._progress["step"])

    def step(self) -> Json:
        """Takes a whole step: `rollout`, `advantages` and `update` in one."""
        self._step = None  # It starts afresh, also after one that was interrupted.
        groups = self.rollout()
        return self.update(groups, self.advantages(groups))

    def rollout(self) -> list[Group]:
        """Collects scored episodes on the next problems, in the method's way. A second call takes further problems."""
        started, step = time.perf_counter(), self._current_step()
        try:
            groups = list(self._plan.method.collect(step))
        except BaseException:
            self._step = None  # Its sampler is in the middle of something, so another try starts the step afresh.
            raise
        self._sample_seconds += time.perf_counter() - started
        return groups

    def rewards(self, groups: Sequence[Group]) -> Rewards:
        """The groups' rewards as an estimator gets them, padded with masked groups to `prompts_per_step`."""
        return gather_rewards(groups, self._plan.setup, self.steps_done + 1)

    def advantages(self, groups: Sequence[Group]) -> np.ndarray:
        """The method's advantage for each episode, `[B, G]`, or for each turn, `[B, G, T]`."""
        if not groups:
            return np.zeros((0, self._plan.setup.group_size), np.float32)
        rewards = self.rewards(groups)
        return np.where(rewards.mask.T, np.asarray(self._estimate(rewards), np.float32).T, 0).T[: len(groups)]

    def update(self, groups: Sequence[Group], advantages: ArrayLike) -> Json:
        """Trains on the groups with these advantages, and ends the step. Returns its line of metrics.jsonl."""
        step, values = self._current_step(), _checked(groups, advantages, self._plan.setup)
        drawn, memory = step.drawn or groups, _as_stored(step.memory)
        if not drawn:
            raise UserError("The step has no episodes. Sample some, and give their groups to the update.")
        rate = self._plan.optimizer.rate(step.number) if self._plan.optimizer.rate else None
        updates = [self._learner.update(rows, rate) for rows in minibatches(groups, values, self._plan.batching)]
        sampled = self._progress["sampled_tokens"] + step.sampled_tokens
        self._progress |= {"step": step.number, "position": self._problems.position, "sampled_tokens": sampled}
        self._progress["memory"], self._step, self._updates_at_step_end = memory, None, self._learner.updates
        if not (any(updates) and values.any()):
            self._warn_idle()

        def mean(name: str, default: float | None) -> float | None:
            found = [update[name] for update in updates if name in update]
            return statistics.fmean(found) if found else default

        return {
            "step": step.number,
            "loss": mean("loss", 0.0),
            "grad_norm": mean("grad_norm", 0.0),
            "kl": mean("kl", None),
            "logprob_gap": mean("logprob_gap", None),
            "skipped_updates": sum("skipped_updates" in update for update in updates),
            **step_metrics(drawn),
            **{name: float(value) for name, value in step.metrics.items()},
            "no_gradient": 1 - sum(bool(group.any()) for group in values) / max(len(drawn), len(groups)),
            "dropped_prompts": self._problems.dropped,
            "learning_rate": rate,
            "rollouts": sum(len(group.episodes) for group in drawn),
            "sampled_tokens": sampled,
            "sample_seconds": self._sample_seconds,
            "step_seconds": time.perf_counter() - self._started,
        }

    def _current_step(self) -> Step:
        if self._step is None:
            self._started, self._sample_seconds = time.perf_counter(), 0.0
            self._problems.position, self._problems.dropped = self._progress["position"], 0
            memory, collector = _as_stored(self._progress["memory"]), self._collector(self._plan.sampling)
            self._step = Step(self.steps_done + 1, self._plan.setup, memory, self._problems, collector)
        return self._step

    def _collector(self, sampling: Sampling) -> Collector:
        engine = Engine(self.policy, self._chat, sampling)
        return Collector(self._plan.setup.task, self._chat, engine, self._scorer, self._plan.limits)

    def _warn_idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps.bit_count() == 1:  # the 1st, 2nd, 4th, 8th, ...
            logging.getLogger(__name__).warning(
                "Step %d has nothing to train on (%d such so far): no rollout scored above or below its group. "
                "If this goes on, start from an sft run, or raise --group_size or --max_new_tokens.",
                self.steps_done, self._idle_steps,
            )  # fmt: skip


def _checked(groups: Sequence[Group], advantages: ArrayLike, setup: Setup) -> np.ndarray:
    values = np.asarray(advantages, np.float32)
    size = len(groups), max((len(group.episodes) for group in groups), default=0)
    turns = max((len(episode.turns) for group in groups for episode in group.episodes), default=0)
    if groups and values.shape not in (
        size,
        (*size, turns),
        (*size, max(turns, setup.task.max_turns + setup.revisions)),
    ):
        raise UserError(
            f"The advantages have the shape {values.shape}. For these groups give [B, G] = {size}, "
            f"or [B, G, T] = {(*size, turns)} for turns."
        )
    return values


def _as_stored(memory: object) -> object:
    """A copy, as a checkpoint would give it back, so that a resumed run sees the same."""
    try:
        return json.loads(json.dumps(memory))
    except (TypeError, ValueError) as error:
        raise UserError(f"A step's memory is saved in checkpoints, so it must be JSON: {error}.") from error
