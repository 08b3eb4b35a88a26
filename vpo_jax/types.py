"""The types that the parts of the package hand to each other. Importing this loads neither JAX nor NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

Value: TypeAlias = Any  # the user's own data: a field of a record, an option, or an environment's world or action
Tree: TypeAlias = Any  # a pytree of arrays, such as weights or an optimizer's state

Record: TypeAlias = Mapping[str, Value]
Json: TypeAlias = dict[str, Value]  # a record as it is stored
Message: TypeAlias = dict[str, str]  # {"role": ..., "content": ...}
Split: TypeAlias = Literal["train", "test"]


@dataclasses.dataclass(frozen=True)
class Attempt:
    """An earlier answer, to be revised or verified."""

    text: str
    feedback: str = ""  # shown when it is revised
    solved: bool = False  # never shown: a verdict on it is scored against this


@dataclasses.dataclass(frozen=True)
class Prompting:
    """What a method asks of the policy, beyond the problem itself."""

    candidates: int = 1  # answers in one reply
    goal: tuple[float, ...] | None = None  # weights over the dimensions, to be written into the prompt
    revise: Attempt | None = None  # answer again, having seen this
    verify: Attempt | None = None  # say whether this is right: the reply is one "True" or "False"
    review: bool = False  # also run the task's public checks on each candidate


@dataclasses.dataclass(frozen=True)
class Review:
    """What can be told of an answer without the private tests or the gold answer."""

    passed: bool
    score: float  # higher is better, and 0 is as bad as no answer; it guides search
    feedback: str = ""  # for the policy's next try


@dataclasses.dataclass(frozen=True)
class Candidate:
    """One answer within a reply."""

    text: str  # as written; empty if the reply lacks it
    answer: str | None  # parsed, equal for equal answers; None if it is missing or did not parse
    rewards: tuple[float, ...]  # one per dimension of its record
    solved: bool
    review: Review | None = None  # if it was asked for, and the record has public checks
    metrics: Mapping[str, float] | None = None  # for the metrics
    classes: tuple[str, str | None] | None = None  # for macro-F1: the gold class, and the one that it names, if any


@dataclasses.dataclass(frozen=True)
class Feedback:
    """A task's response to one reply."""

    candidates: tuple[Candidate, ...]
    observation: str | None = None  # the next user message; None ends the episode
    state: Value = None  # what the next `step` takes
    marks: tuple[str, ...] = ()  # for transcripts: the rules that this turn broke
    metrics: Mapping[str, float] = dataclasses.field(default_factory=dict)  # of the episode so far, for the metrics
