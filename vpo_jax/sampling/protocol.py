"""What the rest of the package asks of a sampler."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from vpo_jax.types import Reply


class Form(NamedTuple):
    """Text that the sampler writes itself. Each empty element, such as `<a></a>`, and each `LINE` is a blank."""

    text: str
    budget: int  # tokens for all blanks together, in place of `max_new_tokens`
    closing_tags: bool = False  # whether a blank's share includes its end. Otherwise one more token is drawn for that.


class Request(NamedTuple):
    """One reply to be sampled. It depends on the prompt and the seed, and on nothing else."""

    id: int
    group: int  # Neighbours with the same number have the same prompt, which is computed once.
    prompt: np.ndarray  # [P] all the ids so far
    seed: np.ndarray  # [2] uint32
    reserve: int = 0  # If the chat may go on, the tokens that it is likely to gain, replies included.
    form: Form | None = None


class Sampler(Protocol):
    """Requests go in, and replies come out as they finish. Every host makes the same calls, and gets all replies."""

    def submit(self, requests: Sequence[Request]) -> None:
        """Queues requests. One with the id of a chat that `results` has just left open extends that chat."""

    def keep(self, ids: Collection[int]) -> None:
        """Leaves these chats open during the next call of `results`, although they have not been extended."""

    def results(self) -> Iterator[dict[int, Reply]]:
        """Replies by id, until none is left, or the rest must wait for open chats to be extended.

        An open chat that has been neither extended nor kept since the last call is over. A dict may be empty: it lets
        the caller stop while replies are long.
        """


def replies_to(sampler: Sampler, requests: Sequence[Request]) -> list[Reply]:
    """All replies, in the order of their requests."""
    sampler.submit(requests)
    replies = {number: reply for finished in sampler.results() for number, reply in finished.items()}
    return [replies[request.id] for request in requests]
