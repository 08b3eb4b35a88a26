"""The ways in which methods pose problems and collect a step's episodes."""

import dataclasses
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector, Key
from vpo_jax.rollouts.episodes import Episode, Group, Problem, check_verifier, sampled_tokens
from vpo_jax.rollouts.problems import ProblemStream
from vpo_jax.rollouts.revision import attempt_of, sample_chains
from vpo_jax.tasks import base
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.environment import SUCCESS
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting, Record

_REDRAW_ROUNDS = 6
_VALUE_ROLLOUTS_AT_ONCE = 1024

_Rng = Callable[[], np.random.Generator]
Asker = Callable[[Any, Task, Record, _Rng], Prompting]  # (config, ...)


@dataclasses.dataclass(frozen=True)
class Step:
    """What a method has to collect with."""

    number: int
    config: Any  # a `TrainConfig` with its defaults filled in
    problems: ProblemStream
    collector: Collector
    policy: Policy
    memory: Any = None  # what the method's last step left

    def key(self, draw: int = 0) -> Key:
        return self.config.seed, 0, self.number, draw


class Collected(NamedTuple):
    groups: list[Group]  # to train on
    drawn: list[Group]  # all that were sampled, for the metrics
    further_tokens: int = 0  # sampled besides
    memory: Any = None  # JSON, which the next step gets, and a checkpoint holds
    tables: Mapping[str, list[dict[str, Any]]] = {}  # for the run's folder, by file name
    figures: Mapping[str, float] = {}  # for the metrics


def sample(step: Step, draw: int = 0) -> Collected:
    """A group of the policy's episodes on each of the next problems. With `revisions`, an episode is a chain."""
    config, problems = step.config, step.problems.take(step.config.prompts_per_step)
    if config.revisions:
        groups = sample_chains(
            step.collector, step.policy, problems, config.group_size, step.key(draw), config.revisions
        )
    else:
        groups = step.collector.sample(step.policy, problems, config.group_size, step.key(draw))
    return Collected(groups, groups)


def demonstrate(step: Step) -> Collected:
    """One scripted episode on each of the next problems."""
    groups = step.collector.demonstrate(step.problems.take(step.config.prompts_per_step), step.key())
    return Collected(groups, groups)


def redraw(step: Step) -> Collected:
    """DAPO's dynamic sampling: groups whose scores are all alike give way to groups on new problems."""
    kept: list[Group] = []
    drawn: list[Group] = []
    for draw in range(_REDRAW_ROUNDS):
        drawn += sample(step, draw).groups
        kept = [group for group in drawn if _varies(group)]
        if len(kept) >= step.config.prompts_per_step:
            break
    return Collected(kept[: step.config.prompts_per_step], drawn)


def sample_with_script(step: Step) -> Collected:
    """RLVP's seeding: in each group, the task's flawless script plays one of the episodes."""
    if not step.config.scripted_episode:
        return sample(step)
    problems = step.problems.take(step.config.prompts_per_step)
    drawn = step.collector.sample(step.policy, problems, step.config.group_size - 1, step.key())
    flawless = dataclasses.replace(step.collector, task=make_task(step.collector.task, {"script_noise": 0}))
    scripted = flawless.demonstrate(problems, step.key())
    return Collected([Group(a.problem, a.episodes + b.episodes) for a, b in zip(drawn, scripted, strict=True)], drawn)


def sample_with_values(step: Step) -> Collected:
    """Episodes in which each state has a value: the share of fresh rollouts from there that succeed."""
    groups = sample(step).groups
    states: dict[tuple[int, int, bytes], Problem] = {}  # Episodes of a group that meet in a state share its value.
    for b, group in enumerate(groups):
        for episode in group.episodes:
            before = [group.problem.state, *(turn.feedback.state for turn in episode.turns)]
            for t, turn in enumerate(episode.turns):
                posed = dataclasses.replace(group.problem, prompt=turn.context, state=before[t], turns_taken=t)
                states.setdefault((b, t, turn.context.tobytes()), posed)
    problems, count = list(states.values()), step.config.value_rollouts
    size, rollouts = max(_VALUE_ROLLOUTS_AT_ONCE // count, 1), []
    for start in range(0, len(problems), size):
        rollouts += step.collector.sample(step.policy, problems[start : start + size], count, step.key(1 + start), size)
    check_verifier(rollouts)
    values = dict(zip(states, map(_success_rate, rollouts), strict=True))

    def valued(b: int, episode: Episode) -> Episode:
        turns = [dataclasses.replace(x, value=values[b, t, x.context.tobytes()]) for t, x in enumerate(episode.turns)]
        return dataclasses.replace(episode, turns=tuple(turns))

    groups = [Group(group.problem, tuple(valued(b, e) for e in group.episodes)) for b, group in enumerate(groups)]
    return Collected(groups, groups, sampled_tokens(rollouts))


def _success_rate(group: Group) -> float:
    outcomes = [episode.rewards[0, SUCCESS] for episode in group.episodes if episode.judged]
    return float(sum(outcomes)) / max(len(outcomes), 1)


def _varies(group: Group) -> bool:
    scores = [episode.rewards[0] @ group.problem.weights for episode in group.episodes if episode.judged]
    return len(scores) > 1 and bool(np.std(scores) >= 1e-6)


def ask_plainly(config: Any, task: Task, record: Record, rng: _Rng) -> Prompting:
    return Prompting(config.candidates)


def ask_with_goal(config: Any, task: Task, record: Record, rng: _Rng) -> Prompting:
    """One answer, for weights that are drawn afresh and written into the prompt."""
    alpha = np.broadcast_to(config.alpha, len(task.dimensions(record)))
    return Prompting(1, tuple(rng().dirichlet(alpha).tolist()))


def ask_every_way(config: Any, task: Task, record: Record, rng: _Rng) -> Prompting:
    """Teaches the formats that the other methods use: half with one answer, half with several.

    The tiny policy also has to learn to read past a goal. A user's own demonstration is one answer. Where a task
    scripts mistakes, a quarter of the prompts ask for a revision and a quarter for a verdict.
    """
    if "completion" in record or not isinstance(task, base.SingleTurnTask):
        return Prompting()
    generator = rng()
    eighth = generator.integers(8)
    if eighth == 0 and task.small:
        return ask_with_goal(config, task, record, rng)
    script = random.Random(int(generator.spawn(1)[0].integers(2**63)))
    if eighth < 3 or (wrong := task.mistake(record, script)) is None:
        return Prompting(1 if eighth < 4 else config.candidates)
    if eighth == 3:
        return Prompting(config.candidates)
    text = task.example(record, script) if eighth == 7 else wrong
    attempt = attempt_of(task.step(task.start(record, Prompting(review=True))[1], text or wrong).candidates[0])
    return Prompting(revise=attempt) if eighth < 6 else Prompting(verify=attempt)
