"""One training step, for every method: roll out, estimate advantages, update."""

import dataclasses
import functools
import json
import logging
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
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
from vpo_jax.training.advantages import compile_estimator, gather_rewards, most_turns
from vpo_jax.training.batching import Batching, minibatches
from vpo_jax.training.learner import Learner
from vpo_jax.training.losses import Loss
from vpo_jax.training.mixture import gather_advantages, interleave, naming, places_of
from vpo_jax.training.optimizer import Optimizer
from vpo_jax.training.update import SHARES
from vpo_jax.types import Group, Json, Rewards, Value

_MAX_SKIPPED_STEPS = 2  # in a row, once a gradient has been finite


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
    teacher_coef: float = 1.0
    # In a mixture, each part collects and estimates by its own plan, and this one only updates.
    parts: Mapping[str, "StepPlan"] = dataclasses.field(default_factory=dict)

    @property
    def by_part(self) -> Mapping[str, "StepPlan"]:
        """A run of one task has one part, whose name is empty."""
        return self.parts or {"": self}

    def problems(self, chat: Chat) -> ProblemStream:
        setup, prompting = self.setup, functools.partial(self.method.prompting, self.setup)
        return ProblemStream(setup.task, chat, setup.records, prompting, setup.seed, self.limits.max_prompt_tokens)


class _Part(NamedTuple):
    plan: StepPlan
    scorer: Scorer
    problems: ProblemStream
    estimate: Callable[[Rewards], jax.Array]


class BaseTrainer:
    """The step, on a policy that is already loaded. It reads and writes no file."""

    def __init__(
        self, plan: StepPlan, chat: Chat, policy: Policy, *scorers: Scorer, teacher: Policy | None = None
    ) -> None:
        """It takes a scorer for each part."""
        self._plan, self._chat, self._teacher = plan, chat, teacher
        self._parts = {
            name: _Part(own, scorer, own.problems(chat), compile_estimator(own.method.estimator, own.setup))
            for (name, own), scorer in zip(plan.by_part.items(), scorers, strict=True)
        }
        softmax = Softmax(plan.sampling.temperature, chat.size)
        self._learner = Learner(policy, softmax, plan.loss, plan.optimizer, plan.batching)
        # With the learner's state, all that is needed to go on after the last whole step.
        self._progress: Json = {"step": 0, "sampled_tokens": 0, "skips_left": 0}
        self._note_places(position=dict.fromkeys(self._parts, 0), memory=dict.fromkeys(self._parts))
        self._steps: dict[str, Step] = {}  # each part's side of the one under way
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
        self._steps = {}  # It starts afresh, also after one that was interrupted.
        groups = self.rollout()
        return self.update(groups, self.advantages(groups))

    def rollout(self) -> list[Group]:
        """Collects scored episodes on the next problems, in the method's way. A second call takes further problems."""
        started, groups = time.perf_counter(), {}
        try:
            for name, step in self._current_steps().items():
                with naming(name):
                    groups[name] = list(self._parts[name].plan.method.collect(step))
        except BaseException:
            self._steps = {}  # Its sampler is in the middle of something, so another try starts the step afresh.
            raise
        self._sample_seconds += time.perf_counter() - started
        return interleave(groups)

    def rewards(self, groups: Sequence[Group]) -> Rewards:
        """The groups' rewards as an estimator gets them, padded with masked groups to `prompts_per_step`."""
        setups = [self._parts[name].plan.setup for name in places_of(groups, self._parts)]
        longest = max(setups, key=most_turns)
        setup = dataclasses.replace(longest, prompts_per_step=sum(setup.prompts_per_step for setup in setups))
        return gather_rewards(groups, setup, self.steps_done + 1)

    def advantages(self, groups: Sequence[Group]) -> np.ndarray:
        """The method's advantage for each episode, `[B, G]`, or for each turn, `[B, G, T]`."""
        if not groups:
            return np.zeros((0, self._plan.setup.group_size), np.float32)
        places, advantages = places_of(groups, self._parts), {}
        for name, own in places.items():
            rewards = self.rewards([groups[place] for place in own])
            estimates = np.asarray(self._parts[name].estimate(rewards), np.float32)
            advantages[name] = np.where(rewards.mask.T, estimates.T, 0).T[: len(own)]
        return gather_advantages(advantages, places)

    def update(self, groups: Sequence[Group], advantages: ArrayLike) -> Json:
        """Trains on the groups with these advantages, and ends the step. Returns its line of metrics.jsonl."""
        steps, values, number = self._current_steps(), _checked(groups, advantages, self._plan), self.steps_done + 1
        drawn, memory = self._drawn(groups), {name: _as_stored(step.memory) for name, step in steps.items()}
        if not drawn:
            raise UserError("The step has no episodes. Sample some, and give their groups to the update.")
        rate = self._plan.optimizer.rate(number) if self._plan.optimizer.rate else None
        rows = minibatches(groups, values, self._plan.batching)
        taught = self._learner.consult(self._teacher, rows, self._plan.teacher_coef) if self._teacher else {}
        updates = self._learner.train(rows, rate)
        self._check_finite(updates)
        sampled = self._progress["sampled_tokens"] + sum(step.sampled_tokens for step in steps.values())
        self._progress |= {"step": number, "sampled_tokens": sampled}
        self._note_places(position={name: part.problems.position for name, part in self._parts.items()}, memory=memory)
        self._steps, self._updates_at_step_end = {}, self._learner.updates
        if not (any(updates) and (values.any() or taught)):
            self._warn_idle()

        def mean(name: str, default: float | None) -> float | None:
            found = [update[name] for update in updates if name in update]
            return statistics.fmean(found) if found else default

        return {
            "step": number,
            "loss": mean("loss", 0.0),
            "grad_norm": mean("grad_norm", 0.0),
            "kl": mean("kl", None),
            "logprob_gap": mean("logprob_gap", None),
            **{name: mean(name, None) for name in SHARES if any(name in update for update in updates)},
            **taught,
            "skipped_updates": sum("skipped_updates" in update for update in updates),
            **self._episode_metrics(steps, drawn, groups, values),
            "learning_rate": rate,
            "sampled_tokens": sampled,
            "sample_seconds": self._sample_seconds,
            "step_seconds": time.perf_counter() - self._started,
        }

    def _check_finite(self, updates: Sequence[Mapping[str, float]]) -> None:
        """Skipping gets a run past a rare overflow. It must not hide that the run cannot learn."""
        if any("grad_norm" in update for update in updates):
            self._progress["skips_left"] = _MAX_SKIPPED_STEPS
        elif any(updates):
            if not (left := self._progress.get("skips_left", _MAX_SKIPPED_STEPS)):
                raise UserError(
                    f"No gradient of step {self.steps_done + 1} is finite, and the run cannot learn. Look for a NaN in "
                    "your own estimator or loss, or try a lower learning rate, or --dtype=float32."
                )
            self._progress["skips_left"] = left - 1

    def _drawn(self, groups: Sequence[Group]) -> dict[str, Sequence[Group]]:
        """What the metrics of the step under way describe, for each part that has any: else what it trains on."""
        places = places_of(groups, self._parts)
        drawn = {name: x.drawn or [groups[i] for i in places.get(name, ())] for name, x in self._steps.items()}
        return {name: own for name, own in drawn.items() if own}

    def _episode_metrics(
        self,
        steps: Mapping[str, Step],
        drawn: Mapping[str, Sequence[Group]],
        groups: Sequence[Group],
        advantages: np.ndarray,
    ) -> Json:
        """A mixture has each part's under its name, and over all its episodes those that name no dimension."""
        places = places_of(groups, self._parts)

        def over(*names: str) -> Json:
            shown = [group for name in names for group in drawn[name]]
            trained = [
                bool(self._teacher or advantages[place].any()) for name in names for place in places.get(name, ())
            ]
            return step_metrics(shown) | {
                "no_gradient": 1 - sum(trained) / max(len(shown), len(trained)),
                "dropped_prompts": sum(self._parts[name].problems.dropped for name in names),
                "rollouts": sum(len(group.episodes) for group in shown),
            }

        parts = {name: over(name) | {x: float(value) for x, value in steps[name].metrics.items()} for name in drawn}
        if not self._plan.parts:
            return parts[""]
        whole = {name: value for name, value in over(*drawn).items() if "/" not in name}
        return whole | {f"{part}/{name}": value for part, own in parts.items() for name, value in own.items()}

    def _note_places(self, **by_part: Json) -> None:
        """A run of one task stores its part's values bare."""
        self._progress |= {name: values if self._plan.parts else values[""] for name, values in by_part.items()}

    def _noted(self, name: str, part: str) -> Value:
        return self._progress[name][part] if part else self._progress[name]

    def _current_steps(self) -> dict[str, Step]:
        if not self._steps:
            self._started, self._sample_seconds = time.perf_counter(), 0.0
            self._steps = {name: self._begin(name, part) for name, part in self._parts.items()}
        return self._steps

    def _begin(self, name: str, part: _Part) -> Step:
        part.problems.position, part.problems.dropped = self._noted("position", name), 0
        memory, collector = _as_stored(self._noted("memory", name)), self._collector(name, part.plan.sampling)
        return Step(self.steps_done + 1, part.plan.setup, memory, part.problems, collector)

    def _collector(self, part: str, sampling: Sampling) -> Collector:
        own, engine = self._parts[part], Engine(self.policy, self._chat, sampling)
        return Collector(own.plan.setup.task, self._chat, engine, own.scorer, own.plan.limits)

    def _warn_idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps.bit_count() == 1:  # the 1st, 2nd, 4th, 8th, ...
            logging.getLogger(__name__).warning(
                "Step %d has nothing to train on (%d such so far): no rollout scored above or below its group. "
                "If this goes on, start from an sft run, or raise --group_size or --max_new_tokens.",
                self.steps_done, self._idle_steps,
            )  # fmt: skip


def _checked(groups: Sequence[Group], advantages: ArrayLike, plan: StepPlan) -> np.ndarray:
    values = np.asarray(advantages, np.float32)
    size = len(groups), max((len(group.episodes) for group in groups), default=0)
    turns = max((len(episode.turns) for group in groups for episode in group.episodes), default=0)
    padded = [max(turns, most_turns(x.setup)) for x in plan.by_part.values()]
    if groups and values.shape not in (size, *((*size, count) for count in (turns, *padded))):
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
