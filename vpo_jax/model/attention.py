"""Blocked attention over a prompt and the continuations that share it.

A packed row is `[prompt | continuation 1 | continuation 2 | ...]`. A continuation's token sees the prompt and the
earlier tokens of its own continuation. Queries go through in blocks, so that no `[length, length]` scores exist.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from vpo_jax.model.decoder import einsum

_BLOCK = 128  # queries at a time
_FEW_SCORES = 2**20  # If all blocks together have no more, they go through at once.
_SPANS = 4  # A causal span reads only the keys up to its own end. More spans waste less, and compile longer.
HIDDEN = -1e30  # the score of a key that is out of sight; finite, so that a row of padding stays finite


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """How B packed rows are laid out: P places for the prompt, then T for the continuations."""

    lengths: jax.Array  # [B]: of the prompts
    ends: jax.Array  # [B, G]: where among the T places each continuation ends
    split: int = dataclasses.field(metadata={"static": True})  # P
    longest: int = dataclasses.field(metadata={"static": True})  # no continuation is longer

    @property
    def prompt_mask(self) -> jax.Array:
        """`[B, P]`."""
        return jnp.arange(self.split) < self.lengths[:, None]

    def starts(self, places: jax.Array) -> jax.Array:
        """Where the continuations at these of the T places begin, `[B, places]`. A place left over stands alone."""
        ends = self.ends[:, None]
        return jnp.where(places < ends[..., -1], jnp.where(ends <= places[:, None], ends, 0).max(-1), places)


class Partial(NamedTuple):
    """Attention on some of the keys, before it is normalized."""

    peak: jax.Array  # [..., 1]: no score is larger
    total: jax.Array  # [..., 1]: the sum of exp(score - peak)
    mixed: jax.Array  # [..., head_dim]: the values, so weighted


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, *, remat: bool = False) -> jax.Array:
    """Plain causal attention on `[B, S, heads, head_dim]`. Padding goes on the right, where nothing real sees it."""
    length, k, v = q.shape[1], k.swapaxes(1, 2), v.swapaxes(1, 2)
    span = _BLOCK * -(-length // (_BLOCK * _SPANS))

    def attend(start: int, queries: jax.Array, places: jax.Array) -> jax.Array:
        end = min(start + span, length)
        return _attend(queries, k[:, :, :end], v[:, :, :end], (jnp.arange(end) <= start + places[:, None])[None])

    spans = [
        _in_blocks(functools.partial(attend, start), q[:, start : start + span], _BLOCK, length, remat)
        for start in range(0, length, span)
    ]
    return jnp.concatenate(spans, axis=1)


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, *, remat: bool = False) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    rows, split, length = len(q), packing.split, q.shape[1] - packing.split
    prompt = causal_attention(q[:, :split], k[:, :split], v[:, :split], remat=remat)
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    block = min(_BLOCK, max(32, 1 << packing.longest.bit_length() - 1), length)
    window = min(packing.longest + block, length)  # A block's own continuations lie within this many places.

    def attend(queries: jax.Array, places: jax.Array) -> jax.Array:
        first = jnp.clip(places[-1] + 1 - window, 0, length - window)
        seen = first + jnp.arange(window)
        own = (packing.starts(places)[..., None] <= seen) & (seen <= places[:, None])
        shared = jnp.broadcast_to(packing.prompt_mask[:, None], (rows, block, split))
        keys, values = (
            jnp.concatenate([x[:, :, :split], jax.lax.dynamic_slice_in_dim(x[:, :, split:], first, window, 2)], 2)
            for x in (k, v)
        )
        return _attend(queries, keys, values, jnp.concatenate([shared, own], axis=-1))

    return jnp.concatenate([prompt, _in_blocks(attend, q[:, split:], block, split + window, remat)], axis=1)


def prefix_attention(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> Partial:
    """Queries `[B, heads, Q, d]` on the first `lengths` `[B]` of keys `[B, heads, K, d]`."""
    return partial_attention(q, k, v, jnp.arange(k.shape[2]) < lengths[:, None, None])


def partial_attention(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> Partial:
    """Queries `[B, heads, Q, d]` on keys `[B, heads, K, d]`, where `visible` `[B, Q, K]` allows."""
    scores = jnp.where(visible[:, None], einsum("bhqd,bhkd->bhqk", q, k, jnp.float32), HIDDEN)
    peak = scores.max(-1, keepdims=True)
    odds = jnp.exp(scores - peak)
    return Partial(peak, odds.sum(-1, keepdims=True), einsum("bhqk,bhkd->bhqd", odds.astype(v.dtype), v, jnp.float32))


def join(*parts: Partial) -> jax.Array:
    """Attention on all the parts' keys together, in float32."""
    peak = functools.reduce(jnp.maximum, [part.peak for part in parts])
    total = sum(jnp.exp(part.peak - peak) * part.total for part in parts)
    return jnp.asarray(sum(jnp.exp(part.peak - peak) * part.mixed for part in parts) / total)


def _in_blocks(
    attend: Callable[[jax.Array, jax.Array], jax.Array], q: jax.Array, block: int, keys: int, remat: bool
) -> jax.Array:
    """Calls `attend(queries, their places)` on one block of `q` after another. Each reads up to `keys` keys."""
    rows, length, *rest = q.shape
    if remat:
        attend = jax.checkpoint(attend, prevent_cse=False)
    if length <= block:
        return attend(q, jnp.arange(length))
    count = -(-length // block)
    blocks = jnp.pad(q, [(0, 0), (0, count * block - length), (0, 0), (0, 0)]).reshape(rows, count, block, *rest)
    work = blocks.swapaxes(0, 1), jnp.arange(count * block).reshape(count, block)
    few = rows * rest[0] * length * keys <= _FEW_SCORES
    mixed = jax.vmap(attend)(*work) if few else jax.lax.map(lambda x: attend(*x), work)
    return mixed.swapaxes(0, 1).reshape(rows, -1, *rest)[:, :length]


def _attend(q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array) -> jax.Array:
    """Queries `[B, Q, heads, d]` on keys and values `[B, kv_heads, K, d]`, where `visible` `[B, Q, K]` allows."""
    rows, count, _, dim = q.shape
    grouped = q.reshape(rows, count, k.shape[1], -1, dim).transpose(0, 2, 3, 1, 4)
    scores = jnp.where(visible[:, None, None], einsum("bhrqd,bhkd->bhrqk", grouped, k, jnp.float32), HIDDEN)
    weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
    mixed = einsum("bhrqk,bhkd->bhrqd", weights.astype(v.dtype), v, jnp.float32) / weights.sum(-1, keepdims=True)
    return mixed.astype(q.dtype).transpose(0, 3, 1, 2, 4).reshape(q.shape)
