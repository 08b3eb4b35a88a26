"""Records, in a seeded order, posed as problems."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

import numpy as np

from vpo_jax.data.messages import with_request
from vpo_jax.errors import UserError
from vpo_jax.rollouts.metrics import verdicts
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.attempts import open_chat
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.calls import CALL_FORMAT
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Group, Message, Problem, Prompting, Record
from vpo_jax.verify.failures import Watch


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """How long prompts and replies may be, in tokens."""

    max_prompt_tokens: int
    max_new_tokens: int
    max_context_tokens: int  # of a chat so far and its next reply together
    free_form: bool = True  # Otherwise the sampler writes the tags of several answers, and each gets a share of tokens.

    def fits(self, context: np.ndarray) -> bool:
        return len(context) + self.max_new_tokens <= self.max_context_tokens


def objectives_of(task: Task, record: Record) -> tuple[tuple[str, ...], tuple[float, ...], tuple[float, ...]]:
    """Their names, deployment weights and floors. A signal is one only if the task gives it a weight."""
    rewards = zip(task.dimensions(record), task.weights(record), task.floors(record), strict=True)
    names, weights, floors = zip(*(x for x in rewards if x[0] not in task.signals or x[1]), strict=True)
    return names, weights, floors


def check_room(task: Task, candidates: int, max_new_tokens: int) -> None:
    """Refuses more answers than a reply can hold. An environment's are attempts, with replies of their own."""
    needed = candidates * max(1, task.answer_form.count("</")) if isinstance(task, SingleTurnTask) else 0
    if candidates > 1 and needed > max_new_tokens:
        raise UserError(
            f"A reply of {max_new_tokens} tokens cannot hold {candidates} answers, which take at least {needed}. "
            "Lower --candidates, or raise --max_new_tokens."
        )


def pose(task: Task, chat: Chat, index: int, record: Record, prompting: Prompting) -> Problem:
    posed = {**record, CALL_FORMAT: chat.call_format} if CALL_FORMAT in record else record
    messages, state, restarts = open_chat(task, posed, prompting)
    try:
        prompt = chat.prompt_ids(messages)
    except UserError as error:
        raise UserError(f"Record {index}: {error}") from error
    if not len(prompt):
        raise UserError(f"The prompt of record {index} is empty. Give the record some text, or remove it.")
    turns = isinstance(task, Environment)
    names, weights, floors = objectives_of(task, record)
    weights = prompting.goal or weights
    return Problem(
        index, record, prompting, messages, prompt, state, names, weights, floors, task.signals, turns, 0, restarts
    )


def asking_for(count: int, task: Task | None, messages: Sequence[Message]) -> list[Message]:
    """Someone else's messages, with the task's request for `count` answers in one reply."""
    if count == 1 or not isinstance(task, SingleTurnTask):
        return list(messages)
    return with_request(messages, task.ask_for_several(count))


class ProblemStream:
    """Epoch after epoch, each a fresh shuffle. `position` is all of its state, and every host sees the same."""

    def __init__(
        self,
        task: Task,
        chat: Chat,
        records: Sequence[Record],
        prompting: Callable[[Record, Sequence[int]], Prompting],  # also takes a seed of the record's own
        seed: int,
        limit: int,
    ) -> None:
        self.position = 0
        self.dropped = 0  # prompts over `limit` tokens, since this was last reset
        self._task, self._chat, self._records = task, chat, records
        self._prompting, self._seed, self._limit = prompting, seed, limit
        self._warned, self._watch = False, Watch()

    def see(self, groups: Sequence[Group]) -> None:
        """Shows the first failures of the verifier, and raises once they prove it broken. Steps add up as evidence."""
        self._watch.add(*verdicts(groups))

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
        self.position += 1
        return pose(self._task, self._chat, index, record, self._prompting(record, (self._seed, epoch, place, 1)))


@functools.lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)
