import random
from typing import NamedTuple

import numpy as np
import pytest

from tests.zoo.tasks.episodes import with_signals
from vpo_jax.types import Prompting


class Played(NamedTuple):
    success: float
    credits: float
    marks: list
    rewards: np.ndarray  # [turns, 5] success, oracle, violations, credits and progress
    texts: list  # the opening, then each reply and observation
    last: object


def _play(task, record, replies=(), *, rng=None, turns=None):
    """Plays `replies`; with an `rng`, the task's script then takes over."""
    messages, state = task.start(record, Prompting())
    texts, steps = [messages[-1]["content"]], []
    for turn in range((turns or task.max_turns) if rng else len(replies)):
        texts.append(replies[turn] if turn < len(replies) else task.demonstrate(state, rng))
        steps.append(task.step(state, texts[-1]))
        state = steps[-1].state
        if steps[-1].observation is None:
            break
        texts.append(steps[-1].observation)
    rewards = np.array([with_signals(step) for step in steps])
    marks = [mark for step in steps for mark in step.marks]
    return Played(rewards[:, 0].sum(), rewards[:, 3].sum(), marks, rewards, texts, steps[-1])


@pytest.fixture(scope="session")
def play():
    return _play


@pytest.fixture
def rng():
    return random.Random(0)
