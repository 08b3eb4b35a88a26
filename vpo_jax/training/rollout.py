"""A `Rollout`, and the `Actor` that makes one: prompt source, sampler and scorer, driven by the method."""

import collections
import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from vpo_jax.config.plan import Sampling
from vpo_jax.errors import UserError, naming
from vpo_jax.methods.step import Step
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.metrics import step_metrics
from vpo_jax.rollouts.scorer import Scorer
from vpo_jax.rollouts.sources import PromptSource
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.protocol import Sampler
from vpo_jax.store.progress import Progress
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.training.advantages import Estimator
from vpo_jax.training.mixture import interleave, positions_of
from vpo_jax.training.planning import Part
from vpo_jax.training.signals import StopRequest
from vpo_jax.types import Group, Json, Record, Value
from vpo_jax.verify.failures import Watch


class Collected(NamedTuple):
    """One part's side of a rollout."""

    source: Json  # the state of its prompt source afterwards
    memory: Value  # the method's
    drawn: Sequence[Group] = ()  # what the metrics describe
    metrics: Mapping[str, float] = {}
    tables: Mapping[str, Sequence[Record]] = {}
    sampled_tokens: int = 0
    dropped_prompts: int = 0
    draws: int = 0  # calls of `Step.sample`, which seed the next one


@dataclasses.dataclass(frozen=True)
class Rollout:
    """What one version of the weights has sampled. It is plain data, so it can wait for its update."""

    step: int  # that trains on it
    version: int  # the steps that those weights had taken
    parts: dict[str, Collected]
    groups: Sequence[Group] = ()  # to train on
    seconds: float = 0.0

    @property
    def states(self) -> dict[str, Collected]:
        """The parts that the next rollout starts from."""
        return {name: Collected(part.source, part.memory) for name, part in self.parts.items()}

    def drawn(self, trained: Sequence[Group]) -> dict[str, Sequence[Group]]:
        """The groups that the metrics describe, for each part that has any: else those that it trains on."""
        positions = positions_of(trained, self.parts)
        drawn = {name: x.drawn or [trained[i] for i in positions.get(name, ())] for name, x in self.parts.items()}
        return {name: own for name, own in drawn.items() if own}

    def metrics(self, trained: Sequence[Group], has_gradient: Sequence[bool]) -> Json:
        """A mixture has each part's under its name, and over all its episodes those that name no dimension."""
        drawn, positions = self.drawn(trained), positions_of(trained, self.parts)

        def over(*names: str) -> Json:
            shown = [group for name in names for group in drawn[name]]
            useful = [has_gradient[i] for name in names for i in positions.get(name, ())]
            return step_metrics(shown) | {
                "no_gradient": 1 - sum(useful) / max(len(shown), len(useful)),
                "dropped_prompts": sum(self.parts[name].dropped_prompts for name in names),
                "rollouts": sum(len(group.episodes) for group in shown),
            }

        parts = {name: over(name) | {x: float(v) for x, v in self.parts[name].metrics.items()} for name in drawn}
        if "" in parts:
            return parts[""]
        whole = {name: value for name, value in over(*drawn).items() if "/" not in name}
        return whole | {f"{part}/{name}": value for part, own in parts.items() for name, value in own.items()}

    @property
    def tables(self) -> dict[str, Sequence[Record]]:
        """By their paths in the run's folder."""
        folders = {name: f"mixture/{name}/" * bool(name) for name in self.parts}
        return {folders[name] + path: rows for name, own in self.parts.items() for path, rows in own.tables.items()}


class Pace(Protocol):
    """How sampling shares its time with the update. These are the `Collector`'s fields of the same names."""

    def between(self, items: Iterable[Value]) -> Iterable[Value]: ...

    def idle(self) -> None: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Actor:
    parts: Mapping[str, Part]
    chat: Chat
    sources: Mapping[str, PromptSource]
    scorers: Mapping[str, Scorer]
    estimator: Estimator
    sampler: Callable[[Policy, Chat, Sampling], Sampler]
    stop: StopRequest
    _watches: dict[str, Watch] = dataclasses.field(default_factory=lambda: collections.defaultdict(Watch))

    def begin(self, progress: Progress) -> Rollout:
        """The empty rollout of the next step."""
        parts = {name: Collected(progress.sources[name], progress.memory.get(name)) for name in self.parts}
        return Rollout(progress.step + 1, progress.step, parts)

    def extend(self, rollout: Rollout, policy: Policy, pace: Pace | None = None) -> Rollout:
        """The rollout, with the method's episodes on the next problems."""
        started, groups, parts = time.perf_counter(), {}, {}
        for name, before in rollout.parts.items():
            with naming(name):
                collector = self.collector(name, policy, self.parts[name].plan.sampling, pace)
                groups[name], parts[name] = self._collect(name, before, rollout.step, collector)
        seconds = rollout.seconds + time.perf_counter() - started
        return Rollout(rollout.step, rollout.version, parts, [*rollout.groups, *interleave(groups)], seconds)

    def collector(self, name: str, policy: Policy, sampling: Sampling, pace: Pace | None = None) -> Collector:
        part, sampler = self.parts[name], self.sampler(policy, self.chat, sampling)
        task, between = part.setup.task, (pace or self.stop).between
        collector = Collector(task, self.chat, sampler, self.scorers[name], part.plan.limits, between)
        chats = task.growing_chat or (part.plan.candidates > 1 and not isinstance(task, SingleTurnTask))
        if pace is None or (chats and sampling.cache_tokens == "auto"):  # Such chats may hold all the free memory.
            return collector
        return dataclasses.replace(collector, idle=pace.idle)

    def _collect(
        self, name: str, before: Collected, number: int, collector: Collector
    ) -> tuple[list[Group], Collected]:
        part, source = self.parts[name], self.sources[name]
        source.state, source.dropped = _copy(before.source), before.dropped_prompts
        step = Step(number, part.setup, _copy(before.memory), source, collector, self._watches[name], before.draws)
        groups = list(part.method.collect(step))

        def informative() -> set[int]:
            useful = self.estimator.informative(interleave({name: groups}), number)
            return {group.problem.index for group in itertools.compress(groups, useful)}

        source.observe(list(dict.fromkeys([*step.drawn, *groups])), informative)
        return groups, Collected(
            source=_copy(source.state),
            memory=_copy(step.memory),
            drawn=[*before.drawn, *step.drawn],
            metrics={**before.metrics, **step.metrics},
            tables={**before.tables, **step.tables},
            sampled_tokens=before.sampled_tokens + step.sampled_tokens,
            dropped_prompts=source.dropped,
            draws=step._draws,
        )


def _copy(value: Value) -> Value:
    """As a checkpoint would give it back, so that a resumed run sees the same."""
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise UserError(f"A step's memory is saved in checkpoints, so it must be JSON: {error}.") from error
