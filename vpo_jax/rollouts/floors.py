"""A reply that breaks the verifier gets the floors, which are lowered until nothing in its group does worse."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vpo_jax.tasks.base import Task
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Episode, Feedback, Group, Problem, Turn
from vpo_jax.verify.failures import lowest


def group_of(task: Task, problem: Problem, episodes: Sequence[Episode]) -> Group:
    """A problem's episodes as a group, in which no failure has paid."""
    if isinstance(task, Environment):
        return Group(problem, _floored_attempts(task, problem, episodes))
    names = task.dimensions(problem.record)
    answers = [x for episode in episodes for turn in episode.turns for x in turn.feedback.candidates]
    floors = lowest(task.floors(problem.record), answers)
    if (lowered := tuple(floors[names.index(name)] for name in problem.objectives)) != problem.floors:
        problem = dataclasses.replace(problem, floors=lowered)
    floored = [
        dataclasses.replace(x, turns=(*x.turns[:-1], _rescored(names, problem, x.turns[-1], floors))) if x.failed else x
        for x in episodes
    ]
    return Group(problem, tuple(floored))


def parted(
    names: Sequence[str], problem: Problem, feedback: Feedback, attempt: int
) -> tuple[np.ndarray, dict[str, float]]:
    """A turn's objectives `[M, D]` and signals, from its candidates' rewards, which have these names."""
    named = [dict(zip(names, candidate.rewards, strict=True)) for candidate in feedback.candidates]
    rewards = np.zeros((problem.prompting.candidates, len(problem.objectives)), np.float32)
    for row, own in zip(rewards[attempt:], named, strict=False):
        row[:] = [own[name] for name in problem.objectives]
    return rewards, {name: named[0][name] if named else 0.0 for name in problem.signals}


def _rescored(names: Sequence[str], problem: Problem, turn: Turn, rewards: Sequence[float]) -> Turn:
    """The turn, with these rewards for each of its candidates that failed."""
    answers = tuple(dataclasses.replace(x, rewards=tuple(rewards)) if x.error else x for x in turn.feedback.candidates)
    feedback = dataclasses.replace(turn.feedback, candidates=answers)
    objectives, signals = parted(names, problem, feedback, turn.attempt)
    return dataclasses.replace(turn, rewards=objectives, feedback=feedback, signals={**turn.signals, **signals})


def _floored_attempts(task: Environment, problem: Problem, episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    """The turn that fails takes back what its attempt has earned over the floors."""
    if not any(episode.failed for episode in episodes):
        return tuple(episodes)
    names = task.dimensions(problem.record)
    attempts = {
        (row, n): [x for turn in episode.turns if turn.attempt == n for x in turn.feedback.candidates]
        for row, episode in enumerate(episodes)
        for n in range(episode.turns[-1].attempt + 1)
    }
    earned = {
        key: np.reshape([x.rewards for x in own if not x.error], (-1, len(names))) for key, own in attempts.items()
    }
    broken = [key for key, own in attempts.items() if own and own[-1].error]
    worst = _worst_totals(task, problem, list(earned.values()), [earned[key] for key in broken])
    violations = max(own.sum(0)[names.index("violations")] for own in earned.values())

    def floored(row: int, turn: Turn) -> Turn:
        if not any(x.error for x in turn.feedback.candidates):
            return turn
        before = earned[row, turn.attempt].sum(0)
        rewards = dict(zip(names, (worst - before).tolist(), strict=True))
        # A signal marks one action. This one is illegal, and no attempt of the group has broken more rules.
        broke = float(max(violations - before[names.index("violations")], bool(task.rules)))
        rewards |= {"oracle": -1.0, "violations": broke, "progress": 0.0}
        return _rescored(names, problem, turn, list(rewards.values()))

    return tuple(
        dataclasses.replace(x, turns=tuple(floored(row, turn) for turn in x.turns)) if x.failed else x
        for row, x in enumerate(episodes)
    )


def _worst_totals(
    task: Environment, problem: Problem, played: Sequence[np.ndarray], broken: Sequence[np.ndarray]
) -> np.ndarray:
    """`[D]` from the rewards `[T, D]` of a group's attempts, and of those among them that then failed.

    Where costs have taken an attempt under a floor, a failure is charged for playing on badly to the turn limit.
    """
    floors = np.array(task.floors(problem.record))
    reached = np.concatenate([own.cumsum(0) for own in played]).min(0, initial=np.inf)
    last = np.concatenate(played).min(0, initial=0)
    each = np.concatenate([*(own[:-1] for own in played), *broken]).min(0, initial=0)
    turns = task.max_turns - problem.turns_taken
    played_on = np.min([own.sum(0) + (turns - len(own) - 1) * each + last for own in broken], axis=0)
    return np.asarray(np.where(reached < floors, np.minimum(reached, played_on), floors))
