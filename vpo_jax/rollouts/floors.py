"""A reply that breaks the verifier gets the floors, which are lowered until nothing in its group does worse."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from vpo_jax.rollouts.metrics import signal_total
from vpo_jax.tasks.base import Task
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Episode, Feedback, Group, Problem, Turn
from vpo_jax.verify.failures import lowest


def group_of(task: Task, problem: Problem, episodes: Sequence[Episode]) -> Group:
    """A problem's episodes as a group, in which no failure has paid."""
    if isinstance(task, Environment):
        return Group(problem, _floored_attempts(task, problem, episodes))
    answers = [x for episode in episodes for turn in episode.turns for x in turn.feedback.candidates]
    if (floors := lowest(task.floors(problem.record), answers)) != problem.floors:
        problem = dataclasses.replace(problem, floors=floors)
    floored = [
        dataclasses.replace(x, turns=(*x.turns[:-1], _rescored(problem, x.turns[-1], floors))) if x.failed else x
        for x in episodes
    ]
    return Group(problem, tuple(floored))


def reward_rows(problem: Problem, feedback: Feedback, attempt: int) -> np.ndarray:
    """A turn's rewards `[M, D]`. An attempt has one candidate, in the row of its number."""
    rewards = np.zeros((problem.prompting.candidates, len(problem.objectives)), np.float32)
    for row, candidate in zip(rewards[attempt:], feedback.candidates, strict=False):
        row[:] = candidate.rewards
    return rewards


def _rescored(problem: Problem, turn: Turn, rewards: Sequence[float], **signals: float) -> Turn:
    """The turn, with these rewards for each of its candidates that failed."""
    answers = tuple(dataclasses.replace(x, rewards=tuple(rewards)) if x.error else x for x in turn.feedback.candidates)
    feedback = dataclasses.replace(turn.feedback, candidates=answers, signals=signals)
    rows = reward_rows(problem, feedback, turn.attempt)
    return dataclasses.replace(turn, rewards=rows, feedback=feedback, signals={**turn.signals, **signals})


def _floored_attempts(task: Environment, problem: Problem, episodes: Sequence[Episode]) -> tuple[Episode, ...]:
    """The turn that fails takes back what its attempt has earned over the floors, and its credits."""
    if not any(episode.failed for episode in episodes):
        return tuple(episodes)
    attempts = {
        (row, n): [turn for turn in episode.turns if turn.attempt == n and turn.feedback.candidates]
        for row, episode in enumerate(episodes)
        for n in range(episode.turns[-1].attempt + 1)
    }
    sound = {key: [turn for turn in own if not _broke(turn)] for key, own in attempts.items()}
    earned = {
        key: np.reshape([turn.feedback.candidates[0].rewards for turn in own], (-1, len(problem.objectives)))
        for key, own in sound.items()
    }
    broken = [earned[key] for key, own in attempts.items() if own and _broke(own[-1])]
    worst = _worst_totals(task, problem, list(earned.values()), broken)
    violations = max(signal_total(own, "violations") for own in sound.values())

    def floored(row: int, turn: Turn) -> Turn:
        if not _broke(turn):
            return turn
        before, rewards = sound[row, turn.attempt], (worst - earned[row, turn.attempt].sum(0)).tolist()
        # A signal marks one action. This one is illegal, and no attempt of the group has broken more rules.
        broke = float(max(violations - signal_total(before, "violations"), bool(task.rules)))
        signals = {**task.signals, "violations": broke, "credits": 0.0 - signal_total(before, "credits")}
        return _rescored(problem, turn, rewards, **signals)

    return tuple(
        dataclasses.replace(x, turns=tuple(floored(row, turn) for turn in x.turns)) if x.failed else x
        for row, x in enumerate(episodes)
    )


def _broke(turn: Turn) -> bool:
    return any(x.error for x in turn.feedback.candidates)


def _worst_totals(
    task: Environment, problem: Problem, played: Sequence[np.ndarray], broken: Sequence[np.ndarray]
) -> np.ndarray:
    """`[D]` from the rewards `[T, D]` of a group's attempts, and of those among them that then failed.

    Where costs have taken an attempt under a floor, a failure is charged for playing on badly to the turn limit.
    """
    floors = np.array(problem.floors)
    reached = np.concatenate([own.cumsum(0) for own in played]).min(0, initial=np.inf)
    last = np.concatenate(played).min(0, initial=0)
    each = np.concatenate([*(own[:-1] for own in played), *broken]).min(0, initial=0)
    turns = task.max_turns - problem.turns_taken
    played_on = np.min([own.sum(0) + (turns - len(own) - 1) * each + last for own in broken], axis=0)
    return np.asarray(np.where(reached < floors, np.minimum(reached, played_on), floors))
