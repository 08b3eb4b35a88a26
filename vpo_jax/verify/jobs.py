"""What the pool and its workers send each other."""

import dataclasses
from typing import Literal, NamedTuple

from vpo_jax.errors import UserError
from vpo_jax.types import Candidate, Feedback, Value


@dataclasses.dataclass(frozen=True)
class Failure:
    """A job without a verdict. A crash or a timeout is the reply's doing, and scores the floors."""

    kind: Literal["crash", "timeout", "unscored"]
    message: str  # the traceback, where there is one

    def candidate(self, text: str, floors: tuple[float, ...]) -> Candidate:
        """The answer that broke the verifier."""
        return Candidate(text, None, floors, solved=False, error=self.message)


@dataclasses.dataclass(frozen=True)
class Script:
    """In place of a reply, asks for the task's scripted one. That comes back as the observation of a `Feedback`."""

    seed: int
    task: bytes | None = None  # pickled, if it has other settings than the pool's


@dataclasses.dataclass(frozen=True)
class Split:
    """Asks for the text of each answer in a reply. Those come back as the state of a `Feedback`."""

    reply: str


Replies = str | tuple[str | None, ...] | Script | Split  # one, or a group, in which None is a missing answer
Outcome = Feedback | Failure | list[Feedback | Failure]  # of a job: a list for a group, unless it fails as a whole


def is_blamed(outcome: Outcome) -> bool:
    """Whether a job as a whole failed through its replies."""
    return isinstance(outcome, Failure) and outcome.kind != "unscored"


class Order(NamedTuple):
    """A job, as a worker gets it."""

    number: int
    state: Value
    reply: Replies | None  # None closes what the episode owns
    deadline: float  # seconds
    episode: int | None  # the number of its lease


class Report(NamedTuple):
    """What became of a job."""

    number: int | None  # None if there is no news of any
    outcome: Outcome | UserError | None = None  # None while it awaits a coroutine
    holds: bool = False  # its episode owns something on the worker
    spent: bool = False  # the worker is idle, and a hook that was broken off may have left processes behind
