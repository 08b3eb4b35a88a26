"""Drawing one token per row from logits."""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from vpo_jax.config.plan import Sampling
from vpo_jax.model.attention import HIDDEN
from vpo_jax.model.logprobs import Softmax
from vpo_jax.sampling.padding import power_of_two


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Distribution:
    """What tokens are drawn from. Its numbers are arguments of a compiled function, so a new one costs nothing."""

    inverse_temperature: ArrayLike | None  # None is greedy
    top_k: ArrayLike | None
    top_p: ArrayLike | None
    vocabulary: int = dataclasses.field(metadata={"static": True})  # the tokenizer's size
    ranked: int = dataclasses.field(metadata={"static": True})  # at least `top_k`
    confidence: bool = dataclasses.field(metadata={"static": True})
    top_logprobs: int = dataclasses.field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, sampling: Sampling, vocabulary: int) -> Self:
        top_k = sampling.top_k if sampling.top_k < vocabulary else 0
        return cls(
            np.float32(1) / np.float32(sampling.temperature) if sampling.temperature else None,
            np.int32(top_k) if top_k else None,
            np.float32(sampling.top_p) if sampling.top_p < 1 else None,
            vocabulary,
            min(power_of_two(max(top_k, 64)), vocabulary),
            sampling.confidence,
            min(sampling.top_logprobs, vocabulary),
        )


class Drawn(NamedTuple):
    """One token for each row."""

    tokens: jax.Array
    logprobs: jax.Array
    entropies: jax.Array
    confidences: jax.Array | None  # minus the mean of the 3 largest log-probs, before temperature and truncation
    top_ids: jax.Array | None = None  # [R, K] the likeliest tokens, if they were asked for
    top_logprobs: jax.Array | None = None
    routes: jax.Array | None = None  # [R, layers with experts]: those by which the token was predicted
    chosen: jax.Array | None = None  # in a form, the policy's own draws: see `Reply.drawn`


def draw(keys: jax.Array, logits: jax.Array, distribution: Distribution) -> Drawn:
    """Draws with keys `[R]` from logits `[R, V]`."""
    logits = Softmax(1.0, distribution.vocabulary).scale(logits)
    confidences = -jax.lax.top_k(jax.nn.log_softmax(logits), 3)[0].mean(-1) if distribution.confidence else None
    if distribution.inverse_temperature is not None:
        logits *= distribution.inverse_temperature
    logits = _truncate(logits, distribution)
    logits -= logits.max(-1, keepdims=True)
    rows, size = logits.shape
    # A block of the vocabulary, then a token within it: exact, with 2√V random numbers in place of V.
    width = 1 << math.ceil(math.log2(size) / 2)
    blocks = jnp.pad(logits, [(0, 0), (0, -size % width)], constant_values=HIDDEN).reshape(rows, -1, width)
    odds = jnp.exp(blocks)
    masses = odds.sum(-1)
    if distribution.inverse_temperature is None:
        tokens = logits.argmax(-1)
    else:
        count = masses.shape[1]
        noise = jax.vmap(lambda key: jax.random.gumbel(key, (count + width,)))(keys)
        block = (jnp.log(masses) + noise[:, :count]).argmax(-1)
        tokens = block * width + (blocks[jnp.arange(rows), block] + noise[:, count:]).argmax(-1)
    total = masses.sum(-1)
    entropies = jnp.log(total) - (odds * blocks).sum((1, 2)) / total
    drawn = Drawn(tokens.astype(jnp.int32), logits[jnp.arange(rows), tokens] - jnp.log(total), entropies, confidences)
    if not distribution.top_logprobs:
        return drawn
    top, ids = jax.lax.top_k(logits, distribution.top_logprobs)
    return drawn._replace(top_ids=ids, top_logprobs=top - jnp.log(total)[:, None])


def _truncate(logits: jax.Array, distribution: Distribution) -> jax.Array:
    if distribution.top_k is not None:
        ranked = jax.lax.top_k(logits, distribution.ranked)[0]
        logits = jnp.where(logits >= ranked[:, distribution.top_k - 1, None], logits, HIDDEN)
    if distribution.top_p is not None:
        ranked = jnp.sort(logits, descending=True)
        probabilities = jax.nn.softmax(ranked)
        kept = jnp.cumsum(probabilities, -1) - probabilities < distribution.top_p
        logits = jnp.where(logits >= jnp.where(kept, ranked, jnp.inf).min(-1, keepdims=True), logits, HIDDEN)
    return logits
