"""From chats of several attempts at an environment to the attempts, each as an episode of its own."""

import dataclasses

import numpy as np

from vpo_jax.types import Candidate, Episode, Feedback, Group, Problem, Reply, Turn


def attempts_of(group: Group) -> list[list[Episode]]:
    """Each episode's attempts, with rewards `[1, D]`. An episode that is no chat of attempts, or is unscored, is whole.

    An attempt that its chat had no room for is like a missing answer: it is unparsed, and holds the floor. Rewards that
    add up over turns can be under an environment's floor, so that is lowered to the group's lowest.
    """
    problem = group.problem
    played = [[x] if x.unscored or not problem.restarts else _split(x) for x in group.episodes]
    if not problem.restarts:
        return played
    floors = np.min([problem.floors, *(x.rewards[0] for own in played for x in own if not x.unscored)], axis=0)
    for own in played:
        if not own[0].unscored:
            own += [_unplayed(problem, n, floors) for n in range(len(own), len(problem.restarts) + 1)]
    return played


def _split(chat: Episode) -> list[Episode]:
    attempts: list[list[Turn]] = [[] for _ in range(chat.turns[-1].attempt + 1)]
    for turn in chat.turns:
        attempts[turn.attempt].append(dataclasses.replace(turn, rewards=turn.rewards[turn.attempt, None]))
    return [
        Episode(tuple(turns), turns[-1].stop or chat.stop, chat.scripted, turns[-1].feedback.candidates[0].error)
        for turns in attempts
    ]


def _unplayed(problem: Problem, attempt: int, floors: np.ndarray) -> Episode:
    nothing, signals = np.zeros(0, np.int32), dict.fromkeys(problem.signals, 0.0)
    reply, feedback = Reply("", nothing, nothing, "stop"), Feedback((Candidate("", None, (), solved=False),))
    return Episode((Turn(nothing, reply, floors[None].astype(np.float32), feedback, signals, attempt),), "context")
