"""Prompt sources: what hands a run its next problems."""

import functools
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.rollouts.problems import pose
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.types import Group, Json, Problem, Prompting, Record


class PromptSource(Protocol):
    """Every host makes the same calls, and gets the same problems."""

    state: Json  # all that a resumed run needs
    dropped: int  # prompts that were too long, since the caller last reset this

    def take(self, count: int) -> list[Problem]:
        """The next problems."""

    def pose(self, index: int, prompting: Prompting) -> Problem | None:
        """A record out of its turn. None if its prompt is too long."""

    def observe(self, groups: Sequence[Group], informative: Callable[[], Collection[int]]) -> None:
        """Is shown a step's scored episodes. `informative` finds the records whose groups give a gradient."""


class Epochs:
    """Epoch after epoch, each a fresh shuffle. A prompt over `limit` tokens is dropped and counted, never cut."""

    def __init__(
        self,
        task: Task,
        chat: Chat,
        records: Sequence[Record],
        prompting: Callable[[Record, Sequence[int]], Prompting],  # also takes a seed of the record's own
        seed: int,
        limit: int,
    ) -> None:
        self.state: Json = {"position": 0}
        self.dropped = 0
        self._task, self._chat, self._records = task, chat, records
        self._prompting, self._seed, self._limit = prompting, seed, limit
        self._warned = False

    def take(self, count: int) -> list[Problem]:
        problems: list[Problem] = []
        too_long: dict[int, int] = {}
        while len(problems) < count:
            problem = self._next()
            if len(problem.prompt) <= self._limit:
                problems.append(problem)
                continue
            too_long[problem.index] = len(problem.prompt)
            self.dropped += 1
            if len(too_long) == len(self._records):
                raise UserError(
                    f"Every prompt is over the limit of {self._limit} tokens; the shortest has "
                    f"{min(too_long.values())}. Raise --max_prompt_tokens, lower --max_new_tokens, "
                    "or use a model with a longer context."
                )
        if too_long and not self._warned:
            self._warned = True
            logging.getLogger(__name__).warning(
                "Record %d has a prompt of %d tokens, over the limit of %d. Such prompts are dropped, and counted "
                "as dropped_prompts.", *next(iter(too_long.items())), self._limit,
            )  # fmt: skip
        return problems

    def pose(self, index: int, prompting: Prompting) -> Problem | None:
        problem = pose(self._task, self._chat, index, self._records[index], prompting)
        fits = len(problem.prompt) <= self._limit
        self.dropped += not fits
        return problem if fits else None

    def observe(self, groups: Sequence[Group], informative: Callable[[], Collection[int]]) -> None:
        """The order does not depend on rewards."""

    def _skips(self, index: int, epoch: int) -> bool:
        return False

    def _next(self) -> Problem:
        while True:
            epoch, position = divmod(self.state["position"], len(self._records))
            self.state = self.state | {"position": self.state["position"] + 1}
            if not self._skips(index := int(_shuffle(self._seed, epoch, len(self._records))[position]), epoch):
                break
        record = self._records[index]
        return pose(self._task, self._chat, index, record, self._prompting(record, (self._seed, epoch, position, 1)))


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
