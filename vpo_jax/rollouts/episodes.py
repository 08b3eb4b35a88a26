"""What was sampled and how it was judged. Ids are kept as sampled, never decoded and encoded again."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.sampling.sampler import Reply
from vpo_jax.tasks.environment import DIMENSIONS, SUCCESS, VIOLATIONS
from vpo_jax.types import Feedback, Message, Prompting, Record

# Why an episode ended: the task said so, its last reply hit the token limit or held no legal action, it ran out of
# turns or of context, or its verifier crashed or hung.
Stop = Literal["done", "truncated", "unparsed", "turn_limit", "context", "crash", "timeout"]


@dataclasses.dataclass(frozen=True)
class Problem:
    """A record, posed."""

    index: int  # among the records
    record: Record
    prompting: Prompting
    messages: list[Message]
    prompt: np.ndarray  # the messages as ids
    state: Any
    dimensions: tuple[str, ...]
    weights: tuple[float, ...]  # the goal if one is asked for, else the deployment weights
    floors: tuple[float, ...]
    turns_taken: int = 0  # if it is posed from the middle of an episode

    @property
    def is_environment(self) -> bool:
        return self.dimensions == DIMENSIONS


@dataclasses.dataclass(frozen=True)
class Turn:
    """One reply, and the verdict on it."""

    context: np.ndarray  # all the ids that it was sampled after
    reply: Reply
    text: str
    rewards: np.ndarray  # [M, D]
    feedback: Feedback  # without candidates if the verifier failed
    value: float = 0.0  # the chance of success before this turn, where a method has estimated it


@dataclasses.dataclass(frozen=True)
class Episode:
    """One rollout. A single-turn task's has one turn."""

    turns: tuple[Turn, ...]
    stop: Stop
    error: str = ""  # what the verifier said when it failed

    @property
    def judged(self) -> bool:
        """False if the verifier failed, which says nothing about the answer."""
        return self.stop not in ("crash", "timeout")

    @property
    def scripted(self) -> bool:
        return self.turns[0].reply.logprobs is None

    @functools.cached_property
    def rewards(self) -> np.ndarray:
        """`[M, D]`, summed over the turns."""
        return functools.reduce(np.add, [turn.rewards for turn in self.turns])

    @functools.cached_property
    def length(self) -> int:
        """Tokens that the policy wrote."""
        return sum(len(turn.reply.tokens) for turn in self.turns)

    def transcript(self, opening: str) -> list[dict[str, Any]]:
        """An environment's turns as plain data: what the policy saw and wrote, and how that was marked."""
        seen = [opening, *(turn.feedback.observation for turn in self.turns[:-1])]
        return [
            {
                "observation": observation,
                "reply": turn.text,
                "rewards": dict(zip(DIMENSIONS, turn.rewards[0].tolist(), strict=True)),
                "violations": list(turn.feedback.marks),
            }
            for observation, turn in zip(seen, self.turns, strict=True)
        ]

    def figures(self) -> dict[str, float]:
        """An environment's metrics of the whole episode."""
        rewards = self.rewards[0]
        own = {"success": rewards[SUCCESS], "violation_free": rewards[VIOLATIONS] == 0, "turns": len(self.turns)}
        return {name: float(value) for name, value in (own | dict(self.turns[-1].feedback.metrics)).items()}


@dataclasses.dataclass(frozen=True)
class Group:
    """The episodes of one problem."""

    problem: Problem
    episodes: tuple[Episode, ...]


def sampled_tokens(groups: Sequence[Group]) -> int:
    return sum(episode.length for group in groups for episode in group.episodes if not episode.scripted)


def check_verifier(groups: Sequence[Group]) -> None:
    """Stops if the verifier failed on most episodes, and shows why."""
    episodes = [episode for group in groups for episode in group.episodes]
    failed = [episode for episode in episodes if not episode.judged]
    if 2 * len(failed) > len(episodes):
        raise UserError(
            f"The verifier failed on {len(failed)} of {len(episodes)} rollouts. Mend it and run the command again. "
            f"The first failure:\n{failed[0].error}"
        )
