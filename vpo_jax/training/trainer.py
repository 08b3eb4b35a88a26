"""One training step, for every method: collect, estimate, batch, update."""

import functools
import logging
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.episodes import Group, check_verifier, sampled_tokens
from vpo_jax.rollouts.metrics import episode_metrics, sample_record
from vpo_jax.rollouts.problems import ProblemStream
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.training.advantages import estimate
from vpo_jax.training.batching import weighted_rows
from vpo_jax.training.collection import Step
from vpo_jax.training.learner import Learner, learning_rate
from vpo_jax.training.methods import find_method
from vpo_jax.types import Record

_log = logging.getLogger(__name__)


def problem_stream(config: Any, task: Task, chat: Chat, records: Sequence[Record]) -> ProblemStream:
    ask = functools.partial(find_method(config.method).ask, config)
    return ProblemStream(task, chat, records, ask, config.seed, config.max_prompt_tokens)


class Trainer:
    """Takes a `TrainConfig` with its defaults filled in. It reads and writes no file."""

    def __init__(self, config: Any, problems: ProblemStream, collector: Collector, policy: Policy) -> None:
        self.config, self.problems, self.collector = config, problems, collector
        self.learner = Learner(config, policy, collector.sampler.distribution.softmax, collector.sampler.few_shapes)
        self.steps_done = self.sampled_tokens = 0
        self.tables: Mapping[str, list[dict[str, Any]]] = {}  # what the last step made for users to read
        self.sample: dict[str, Any] = {}  # one episode of the last step
        self._method = find_method(config.method)
        self._idle_steps = self._position = 0
        self._memory: Any = None

    @property
    def progress(self) -> dict[str, Any]:
        """With the learner's state, all that is needed to go on after the last whole step. It is JSON."""
        return {
            "step": self.steps_done,
            "position": self._position,
            "sampled_tokens": self.sampled_tokens,
            "memory": self._memory,
        }

    @progress.setter
    def progress(self, saved: dict[str, Any]) -> None:
        self.steps_done, self.sampled_tokens = saved["step"], saved["sampled_tokens"]
        self._position, self._memory = saved["position"], saved["memory"]

    @property
    def finished(self) -> bool:
        return self.steps_done >= self.config.steps or self.sampled_tokens >= (self.config.token_budget or math.inf)

    def step(self, abandon: Callable[[], bool] = lambda: False) -> dict[str, Any] | None:
        """Takes a step and returns its metrics, unless `abandon()` is true once the episodes are in."""
        started, number = time.perf_counter(), self.steps_done + 1
        self.problems.position, self.problems.dropped = self._position, 0
        found = self._method.collect(
            Step(number, self.config, self.problems, self.collector, self.learner.policy, self._memory)
        )
        if abandon():
            return None
        groups, drawn = found.groups, found.drawn
        check_verifier(drawn)
        collected = time.perf_counter()
        rate = learning_rate(self.config, number)
        turns = self.collector.task.max_turns + self.config.revisions
        advantages = estimate(self._method, groups, self.config, number, turns) if groups else np.zeros((0, 0, 0))
        updates = self._learn(groups, advantages, rate)
        self.steps_done, self._position, self._memory = number, self.problems.position, found.memory
        self.sampled_tokens += sampled_tokens(drawn) + found.further_tokens
        self.sample, self.tables = sample_record(drawn[0]), found.tables
        discarded, observed = len(drawn) - len(groups), episode_metrics(drawn)
        if self.config.potential and number == 1 and not observed.get("variance/progress"):
            _log.warning("No group's episodes differ in progress: the potential is out of this policy's reach.")
        return {
            "step": number,
            **updates,
            **observed,
            **found.figures,
            "no_gradient": float((~advantages.any(axis=(1, 2))).sum() + discarded) / len(drawn),
            "dropped_prompts": self.problems.dropped,
            "learning_rate": rate,
            "rollouts": sum(len(group.episodes) for group in drawn),
            "sampled_tokens": self.sampled_tokens,
            "sample_seconds": collected - started,
            "step_seconds": time.perf_counter() - started,
        }

    def _learn(self, groups: list[Group], advantages: np.ndarray, rate: float) -> dict[str, Any]:
        config, size = self.config, self.config.minibatch_prompts
        trained = np.array(
            [[e.judged and not (config.mask_truncated and e.stop == "truncated") for e in g.episodes] for g in groups]
        )
        parts = [slice(start, start + size) for start in range(0, len(groups), size)]
        minibatches = [
            weighted_rows(groups[part], advantages[part], trained[part], config.average, config.max_new_tokens)
            for part in parts
        ]
        updates = [self.learner.update(rows, rate) for _ in range(config.passes) for rows in minibatches]
        if not (any(updates) and advantages.any()):
            self._warn_idle()

        def mean(name: str, default: float | None) -> float | None:
            values = [update[name] for update in updates if name in update]
            return statistics.fmean(values) if values else default

        return {
            "loss": mean("loss", 0.0),
            "grad_norm": mean("grad_norm", 0.0),
            "kl": mean("kl", None),
            "logprob_gap": mean("logprob_gap", None),
            "skipped_updates": sum("skipped_updates" in update for update in updates),
        }

    def _warn_idle(self) -> None:
        self._idle_steps += 1
        if self._idle_steps.bit_count() == 1:  # the 1st, 2nd, 4th, 8th, ...
            _log.warning(
                "Step %d has nothing to train on (%d such so far): no rollout scored above or below its group. "
                "If this goes on, start from an sft run, or raise --group_size or --max_new_tokens.",
                self.steps_done + 1, self._idle_steps,
            )  # fmt: skip
