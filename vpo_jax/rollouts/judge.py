"""The compiled scoring step: sampled ids go to the verifier workers through the host callback."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vpo_jax.model import hosts
from vpo_jax.model.sharding import on, place
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.padding import bucket, round_up
from vpo_jax.types import Feedback
from vpo_jax.verify.callback import host_callback
from vpo_jax.verify.pool import Failure, VerifierPool

_FINE, _FAILED, _FATAL = range(3)


@dataclasses.dataclass(frozen=True)
class Verdict:
    text: str
    rewards: np.ndarray  # [M, D]; zeros after a failure
    outcome: Feedback | Failure


class Judge:
    """Scores each row once, on the host that holds it. Rewards and a status come back as arrays; text and states
    stay on the hosts, which then share them."""

    def __init__(self, pool: VerifierPool, chat: Chat, mesh: Mesh, max_new_tokens: int) -> None:
        self._pool, self._chat, self._mesh, self._length = pool, chat, mesh, max_new_tokens
        self._states: Sequence[Any] = ()
        self._notes: dict[int, Any] = {}
        self._score = jax.jit(self._score_rows, static_argnames="shape")

    def __call__(self, states: Sequence[Any], replies: Sequence[np.ndarray], shape: tuple[int, int]) -> list[Verdict]:
        """Judges each reply in its state. `shape` is (M, D), the most candidates and dimensions among them."""
        count = round_up(bucket(len(replies)), self._mesh.size)
        tokens, lengths = np.zeros((count, self._length), np.int32), np.zeros(count, np.int32)
        for row, reply in enumerate(replies):
            tokens[row, : len(reply)], lengths[row] = reply, len(reply)
        self._states, self._notes = states, {}
        rows = place((np.arange(count, dtype=np.int32), tokens, lengths), on(self._mesh, ("fsdp", "tp")))
        # Gathered only once they are in: a collective in the same program would time out behind a slow verifier.
        rewards, status = map(hosts.to_host, jax.block_until_ready(self._score(*rows, shape=shape)))
        notes = {row: note for part in hosts.gather(self._notes) for row, note in part.items()}
        if (status == _FATAL).any():
            raise notes[int(status.argmax())]
        return [Verdict(notes[row][0], rewards[row], notes[row][1]) for row in range(len(replies))]

    def scripted(self, states: Sequence[Any], texts: Sequence[str], shape: tuple[int, int]) -> list[Verdict]:
        """The same for replies that a script wrote. One host judges them, so that all agree."""
        verify = functools.partial(self._verify, states, texts, shape)
        return hosts.on_first_host(verify) if self._mesh.is_multi_process else verify()

    def _verify(self, states: Sequence[Any], texts: Sequence[str], shape: tuple[int, int]) -> list[Verdict]:
        outcomes = self._pool.step(states, texts, candidates=shape[0])
        return [Verdict(text, _rewards(outcome, shape), outcome) for text, outcome in zip(texts, outcomes, strict=True)]

    def _score_rows(self, rows: jax.Array, tokens: jax.Array, lengths: jax.Array, *, shape: tuple[int, int]) -> Any:
        def verify(rows: np.ndarray, tokens: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            rewards, status = np.zeros((len(rows), *shape)), np.full(len(rows), _FINE)
            real = np.flatnonzero(lengths)
            try:
                texts = [self._chat.reply_text(tokens[i, : lengths[i]]) for i in real]
                verdicts = self._verify([self._states[row] for row in rows[real]], texts, shape)
            except Exception as error:  # Raised here, it would lose its type, and strand the other hosts.
                self._notes[int(rows[0])], status[0] = error, _FATAL
                return rewards, status
            for i, verdict in zip(real, verdicts, strict=True):
                rewards[i], status[i] = verdict.rewards, _FAILED if isinstance(verdict.outcome, Failure) else _FINE
                self._notes[int(rows[i])] = verdict.text, verdict.outcome
            return rewards, status

        result = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct((), np.int32)
        return host_callback(verify, result, mesh=self._mesh)(rows, tokens, lengths)


def _rewards(outcome: Feedback | Failure, shape: tuple[int, int]) -> np.ndarray:
    rewards = np.zeros(shape, np.float32)
    if isinstance(outcome, Feedback):
        for row, candidate in enumerate(outcome.candidates):
            rewards[row, : len(candidate.rewards)] = candidate.rewards
    return rewards
