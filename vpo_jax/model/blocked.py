"""Attention in plain XLA, over a prompt and the continuations that share it.

Queries go through in blocks, so that no `[length, length]` scores exist. As in flash attention, the backward pass
computes a block's scores again, and takes their normalizer from the forward pass.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from vpo_jax.model.attention import HIDDEN, Packing
from vpo_jax.model.products import einsum
from vpo_jax.model.spec import COSTLY
from vpo_jax.types import Tree

_BLOCK = 128  # queries at a time
_SPANS = 4  # A causal span reads only the keys up to its own end. More spans waste less, and compile longer.

_Pair = tuple[jax.Array, jax.Array]  # keys and values `[B, kv_heads, K, d]`


@dataclasses.dataclass(frozen=True)
class _Span:
    """Consecutive queries that read the same keys: all of one set, or a stretch of one that moves along, or both."""

    first: int  # the position of the first query among the keys that are masked causally
    block: int
    stretch: int = 0  # the keys of the last set that a block reads; 0 for all
    window: int | None = None


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None = None) -> jax.Array:
    """Causal attention on `[B, S, heads, head_dim]`. Padding goes on the right, where nothing real sees it."""
    length, k, v = q.shape[1], k.swapaxes(1, 2), v.swapaxes(1, 2)
    if window and 2 * (window + _BLOCK) <= length:  # Under a longer window, the spans read fewer keys.
        return _attend(_Span(0, _BLOCK, window + _BLOCK, window), q, [(k, v)], None)
    size = _BLOCK * -(-length // (_BLOCK * _SPANS))
    spans = []
    for first in range(0, length, size):
        end = min(first + size, length)
        span = _Span(first, min(_BLOCK, end - first), window=window)
        spans.append(_attend(span, q[:, first:end], [(k[:, :, :end], v[:, :, :end])], None))
    return jnp.concatenate(spans, axis=1)


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None = None
) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    split, length = packing.split, q.shape[1] - packing.split
    prompt = causal_attention(q[:, :split], k[:, :split], v[:, :split], window)
    tails = packing.tails(window, k[:, :split], v[:, :split]) if window else None
    k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
    block = min(_BLOCK, max(32, 1 << packing.longest.bit_length() - 1), length)
    behind = min(packing.longest, window or length)  # No query sees further back among the continuations.
    span = _Span(0, block, min(behind + block, length), window)
    keys = [(k[:, :, :split], v[:, :, :split]), (k[:, :, split:], v[:, :, split:])]
    if tails:
        packing, keys[0] = tails[0], (tails[1].swapaxes(1, 2), tails[2].swapaxes(1, 2))
    return jnp.concatenate([prompt, _attend(span, q[:, split:], keys, packing)], axis=1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(span: _Span, q: jax.Array, keys: list[_Pair], packing: Packing | None) -> jax.Array:
    """Queries `[B, Q, heads, d]`, causally on one set of keys, or with a `packing` on the prompt's and their own."""
    return _forward(span, q, keys, packing)[0]


def _forward(span: _Span, q: jax.Array, keys: list[_Pair], packing: Packing | None) -> tuple[jax.Array, Tree]:
    def one_block(index: jax.Array, queries: jax.Array) -> _Pair:
        seen, scores = _scores(span, index, queries, keys, packing)
        peak = functools.reduce(jnp.maximum, [x.max(-1, keepdims=True) for x in scores])
        odds = [jnp.exp(x - peak) for x in scores]
        total = sum(x.sum(-1, keepdims=True) for x in odds)
        mixed = sum(_times(x, v) for x, (_, v) in zip(odds, seen, strict=True))
        return jnp.asarray(mixed / total, q.dtype), peak + jnp.log(total)

    blocks = _to_blocks(q, span.block, keys[0][0].shape[1])
    _, (mixed, log_total) = _scan(lambda _, *x: (None, one_block(*x)), None, blocks)
    mixed, log_total = checkpoint_name((_from_blocks(mixed, q.shape), log_total), COSTLY)
    return mixed, (q, keys, packing, mixed, log_total)


def _backward(span: _Span, saved: Tree, cotangent: jax.Array) -> tuple[jax.Array, list[_Pair], None]:
    q, keys, packing, mixed, log_total = saved
    mean = (cotangent.astype(jnp.float32) * mixed).sum(-1, keepdims=True)  # of the derivatives by the weights

    def one_block(sums: list[_Pair], index: jax.Array, *block: jax.Array) -> tuple[list[_Pair], jax.Array]:
        queries, cotangent, mean, log_total = block
        seen, scores = _scores(span, index, queries, keys, packing)
        dq, terms = jnp.float32(0), []
        for (k, v), x in zip(seen, scores, strict=True):
            weights = jnp.exp(x - log_total)
            by_score = weights * (einsum("bhqd,bhkd->bhqk", cotangent, v, jnp.float32) - mean)
            dq += _times(by_score, k)
            # With the keys' axis last, it is the small factor that has to be transposed.
            terms.append((_times_left(queries, by_score), _times_left(cotangent, weights)))
        whole = len(keys) - bool(span.stretch)
        added = jax.tree.map(jnp.add, sums[:whole], terms[:whole])
        if span.stretch:
            first = _stretch_start(span, index, keys[-1][0].shape[2])
            added.append(jax.tree.map(functools.partial(_add_at, first=first), sums[-1], terms[-1]))
        return added, dq.astype(q.dtype)

    blocks = [_to_blocks(x, span.block, keys[0][0].shape[1]) for x in (q, cotangent, mean)]
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x.mT, jnp.float32), keys)
    sums, dq = _scan(one_block, zeros, *blocks, log_total)
    return _from_blocks(dq, q.shape), jax.tree.map(lambda x: x.mT.astype(q.dtype), sums), None


_attend.defvjp(_forward, _backward)


def _scores(
    span: _Span, index: jax.Array, queries: jax.Array, keys: list[_Pair], packing: Packing | None
) -> tuple[list[_Pair], list[jax.Array]]:
    """The keys and values that a block reads, and its masked scores `[B, kv_heads, block × group, K]` on each set."""
    group = queries.shape[2] // span.block
    positions = span.first + index * span.block + jnp.arange(span.block * group) // group
    own = jnp.arange(span.stretch or keys[-1][0].shape[2])
    if span.stretch:
        first = _stretch_start(span, index, keys[-1][0].shape[2])
        keys = [*keys[:-1], jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, first, span.stretch, 2), keys[-1])]
        own = first + own
    causal = own <= positions[:, None]
    if span.window:
        causal &= own > positions[:, None] - span.window
    if packing is None:
        visible = [causal[None]]
    else:
        prompt = packing.sees_prompt(positions, span.window) if span.window else packing.prompt_mask[:, None]
        visible = [prompt, (packing.starts(positions)[..., None] <= own) & causal]
    return keys, [
        einsum("bhqd,bhkd->bhqk", queries, k, jnp.float32) + jnp.where(mask, 0, HIDDEN)[:, None]
        for (k, _), mask in zip(keys, visible, strict=True)
    ]


def _stretch_start(span: _Span, index: jax.Array, length: int) -> jax.Array:
    return jnp.clip((index + 1) * span.block - span.stretch, 0, length - span.stretch)


def _add_at(total: jax.Array, term: jax.Array, first: jax.Array) -> jax.Array:
    term += jax.lax.dynamic_slice_in_dim(total, first, term.shape[3], 3)
    return jax.lax.dynamic_update_slice_in_dim(total, term, first, 3)


def _times(weights: jax.Array, x: jax.Array) -> jax.Array:
    return einsum("bhqk,bhkd->bhqd", weights.astype(x.dtype), x, jnp.float32)


def _times_left(x: jax.Array, weights: jax.Array) -> jax.Array:
    return einsum("bhdq,bhqk->bhdk", jax.lax.optimization_barrier(x.mT), weights, jnp.float32)


def _scan(step: Callable[..., Tree], carry: Tree, *blocks: jax.Array) -> Tree:
    return jax.lax.scan(lambda carry, x: step(carry, *x), carry, (jnp.arange(len(blocks[0])), *blocks))


def _to_blocks(x: jax.Array, block: int, kv_heads: int) -> jax.Array:
    """`[B, Q, heads, d]` as `[blocks, B, kv_heads, block × group, d]`."""
    rows, length, heads, dim = x.shape
    x = jnp.pad(x, [(0, 0), (0, -length % block), (0, 0), (0, 0)]).reshape(
        rows, -1, block, kv_heads, heads // kv_heads, dim
    )
    return x.transpose(1, 0, 3, 2, 4, 5).reshape(-1, rows, kv_heads, block * heads // kv_heads, dim)


def _from_blocks(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    (count, rows, kv_heads, _, dim), (_, length, heads, _) = x.shape, shape
    x = x.reshape(count, rows, kv_heads, -1, heads // kv_heads, dim).transpose(1, 0, 3, 2, 4, 5)
    return x.reshape(rows, -1, heads, dim)[:, :length]
