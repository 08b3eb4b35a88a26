"""Records, in a seeded order, posed as problems."""

import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.rollouts.episodes import Problem
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.types import Prompting, Record

# What to ask of a record, given a generator that depends only on the seed and the place in the stream.
Asker = Callable[[Task, Record, Callable[[], np.random.Generator]], Prompting]


def pose(task: Task, chat: Chat, index: int, record: Record, prompting: Prompting) -> Problem:
    messages, state = task.start(record, prompting)
    weights = prompting.goal or task.weights(record)
    prompt = chat.prompt_ids(messages)
    if not len(prompt):
        raise UserError(f"The prompt of record {index} is empty. Give the record some text, or remove it.")
    return Problem(
        index, record, prompting, messages, prompt, state, task.dimensions(record), weights, task.floors(record)
    )


class ProblemStream:
    """Epoch after epoch, each a fresh shuffle. `position` is all of its state, and every host sees the same."""

    def __init__(
        self, task: Task, chat: Chat, records: Sequence[Record], prompting: Asker, seed: int, limit: int
    ) -> None:
        self.position = 0
        self.dropped = 0  # prompts over `limit` tokens, since this was last reset
        self._task, self._chat, self._records = task, chat, records
        self._ask, self._seed, self._limit = prompting, seed, limit
        self._warned = False

    def __len__(self) -> int:
        return len(self._records)

    def pose(self, index: int, prompting: Prompting) -> Problem | None:
        """A record out of its turn. None, and counted, if its prompt is over the limit."""
        problem = pose(self._task, self._chat, index, self._records[index], prompting)
        fits = len(problem.prompt) <= self._limit
        self.dropped += not fits
        return problem if fits else None

    def take(self, count: int) -> list[Problem]:
        """The next problems. A prompt over the limit is dropped and counted, never cut."""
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

    def _next(self) -> Problem:
        epoch, place = divmod(self.position, len(self._records))
        index = int(_shuffle(self._seed, epoch, len(self._records))[place])
        record = self._records[index]
        prompting = self._ask(
            self._task, record, functools.partial(np.random.default_rng, [self._seed, epoch, place, 1])
        )
        self.position += 1
        return pose(self._task, self._chat, index, record, prompting)


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
