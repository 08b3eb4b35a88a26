"""Playing an episode of a live environment in the test's own process."""

import random
from typing import NamedTuple

from vpo_jax.tasks.live import Holdings
from vpo_jax.types import Prompting


class Played(NamedTuple):
    observations: list  # the opening, then one for each turn; None ends the episode
    rewards: dict  # each objective's and signal's values, turn by turn
    marks: list
    solved: bool
    metrics: dict


def with_signals(feedback):
    """A turn's objectives, and then its oracle, violations, credits and progress."""
    return (*feedback.candidates[0].rewards, *feedback.signals.values())


def play(task, record, replies=(), *, script=False):
    """Plays `replies`. With `script`, the task's script then takes over."""
    messages, state = task.start(record, Prompting())
    observations, steps, rng = [messages[-1]["content"]], [], random.Random(0)
    with Holdings():
        for turn in range(task.max_turns if script else len(replies)):
            steps.append(task.step(state, replies[turn] if turn < len(replies) else task.demonstrate(state, rng)))
            state = steps[-1].state
            observations.append(steps[-1].observation)
            if observations[-1] is None:
                break
    columns = zip(*map(with_signals, steps), strict=True)
    rewards = dict(zip([*task.dimensions(record), *task.signals], map(list, columns), strict=True))
    marks = [mark for step in steps for mark in step.marks]
    return Played(observations, rewards, marks, steps[-1].candidates[0].solved, steps[-1].metrics)


def actions(*commands):
    return [f"<action>{command}</action>" for command in commands]
