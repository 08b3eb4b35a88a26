"""What every way of computing attention shares: the layout of a packed row, and softmaxes over some of the keys.

A packed row is `[prompt | continuation 1 | continuation 2 | ...]`. A continuation's token sees the prompt and the
earlier tokens of its own continuation. With a sliding `window`, it sees only that many, counting back from itself.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vpo_jax.model.products import einsum

HIDDEN = -1e30  # the score of a key that is out of sight; finite, so that a row of padding stays finite
_ROUND = 64  # keys; fused kernels want a multiple


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """How B packed rows are laid out: P positions for the prompt, then T for the continuations."""

    lengths: jax.Array  # [B]: of the prompts
    ends: jax.Array  # [B, G]: where among the T positions each continuation ends
    split: int = dataclasses.field(metadata={"static": True})  # P
    longest: int = dataclasses.field(metadata={"static": True})  # no continuation is longer

    @property
    def prompt_mask(self) -> jax.Array:
        """`[B, P]`."""
        return jnp.arange(self.split) < self.lengths[:, None]

    def starts(self, positions: jax.Array) -> jax.Array:
        """Where the continuations at these of the T positions begin, `[B, positions]`. One left over stands alone."""
        ends = self.ends[:, None]
        return jnp.where(positions < ends[..., -1], jnp.where(ends <= positions[:, None], ends, 0).max(-1), positions)

    def sees_prompt(self, positions: jax.Array, window: int) -> jax.Array:
        """Which of the prompt's keys are in the window of each of these of the T positions, `[B, positions, P]`."""
        in_chat = self.lengths[:, None] + positions - self.starts(positions)
        return self.prompt_mask[:, None] & (jnp.arange(self.split) > in_chat[..., None] - window)

    def tails(self, window: int, k: jax.Array, v: jax.Array) -> tuple["Packing", jax.Array, jax.Array]:
        """The prompts' keys and values `[B, P, ...]` without those that no window reaches, and their packing."""
        size = min(window + -window % _ROUND, self.split)
        lengths = jnp.minimum(self.lengths, size)
        tail = jax.vmap(functools.partial(jax.lax.dynamic_slice_in_dim, slice_size=size))
        k, v = (tail(x, self.lengths - lengths) for x in (k, v))
        return dataclasses.replace(self, lengths=lengths, split=size), k, v


class Partial(NamedTuple):
    """Attention on some of the keys, before it is normalized."""

    peak: jax.Array  # [..., 1]: no score is larger
    total: jax.Array  # [..., 1]: the sum of exp(score - peak)
    mixed: jax.Array  # [..., head_dim]: the values, so weighted


def prefix_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, firsts: jax.Array | None = None
) -> Partial:
    """Queries `[B, heads, Q, d]` on the first `lengths` `[B]` of keys `[B, heads, K, d]`.

    Under a window, each query sees only the keys from its own of `firsts` `[B, Q]` on, which may be all or none.
    """
    positions = jnp.arange(k.shape[2])
    visible = positions < lengths[:, None, None]
    return partial_attention(q, k, v, visible if firsts is None else visible & (positions >= firsts[..., None]))


def lengths_in_sight(lengths: jax.Array, firsts: jax.Array | None) -> jax.Array:
    """0 for a prefix that every query's window has left behind. A fused kernel then skips it."""
    return lengths if firsts is None else jnp.where(firsts.min(1) < lengths, lengths, 0)


def partial_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> Partial:
    """Queries `[B, heads, Q, d]` on keys `[B, heads, K, d]`, where `visible` `[B, Q, K]` allows."""
    scores = jnp.where(visible[:, None], einsum("bhqd,bhkd->bhqk", q, k, jnp.float32), HIDDEN)
    peak = scores.max(-1, keepdims=True)
    odds = jnp.exp(scores - peak)
    return Partial(peak, odds.sum(-1, keepdims=True), einsum("bhqk,bhkd->bhqd", odds.astype(v.dtype), v, jnp.float32))


def join(*partials: Partial) -> jax.Array:
    """Attention on all the partials' keys together, in float32."""
    peak = functools.reduce(jnp.maximum, [x.peak for x in partials])
    total = sum(jnp.exp(x.peak - peak) * x.total for x in partials)
    return jnp.asarray(sum(jnp.exp(x.peak - peak) * x.mixed for x in partials) / total)
