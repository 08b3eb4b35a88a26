"""Attention on a TPU, for decoding: a Pallas kernel that reads only the keys that are in use.

JAX's paged and ragged kernels do not return the softmax's normalizer, without which a shared prompt cannot be joined
with a row's own keys.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from vpo_jax.model.attention import HIDDEN, Partial, lengths_in_sight
from vpo_jax.model.products import einsum
from vpo_jax.types import Tree

_BLOCK = 256  # keys at a time
# A step's blocks must fit the chip's vector memory (VMEM), of which a v5e gives a kernel 16 MiB.
_TILE = 512  # queries at a time, at most
_FEW_QUERIES = 64  # With more queries, one head goes through at a time.


def prefix_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, firsts: jax.Array | None = None
) -> Partial:
    """As `attention.prefix_attention`. Not for differentiating."""
    lengths = lengths_in_sight(lengths, firsts)
    (rows, heads, count, dim), keys = q.shape, k.shape[2]
    tiles = pl.cdiv(count, _TILE)
    tile = 16 * pl.cdiv(count, 16 * tiles)
    queries = tiles * tile
    q = jnp.pad(q, [(0, 0), (0, 0), (0, queries - count), (0, 0)])
    block = keys if keys % _BLOCK else _BLOCK
    together = math.gcd(heads, 8) if queries <= _FEW_QUERIES else 1
    # A block is fetched only if it differs from the step before. So a step without work names the last one with work.
    source = jax.lax.cummax(jnp.where(lengths > 0, jnp.arange(rows), 0))
    last = jnp.maximum(lengths[source] - 1, 0) // block
    scalars, arrays = [lengths, source, last], [q, k, v]
    if firsts is not None:  # Each row's first block with work, and each query's first key.
        scalars.append(jnp.maximum(firsts.min(1), 0) // block)
        arrays.append(jnp.pad(firsts, [(0, 0), (0, queries - count)])[..., None])

    def keys_at(head: Tree, row: Tree, _: Tree, step: Tree, *scalars: Tree) -> Tree:
        lengths, source, last, *begin = scalars
        wanted = jnp.maximum(step, begin[0][row]) if begin else step
        return source[row], head, jnp.where(step * block < lengths[row], wanted, last[row]), 0

    def by_query(width: int) -> pl.BlockSpec:
        return pl.BlockSpec((None, together, tile, width), lambda head, row, at, *_: (row, head, at, 0))

    def run(interpret: bool) -> Tree:
        by_key = pl.BlockSpec((None, together, block, dim), keys_at)
        by_row = pl.BlockSpec((None, tile, 1), lambda head, row, at, *_: (row, at, 0))
        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=len(scalars),
            grid=(heads // together, rows, tiles, keys // block),
            in_specs=[by_query(dim), by_key, by_key, by_row][: len(arrays)],
            out_specs=[by_query(width) for width in (1, 1, dim)],
        )
        shapes = [jax.ShapeDtypeStruct((rows, heads, queries, width), jnp.float32) for width in (1, 1, dim)]
        return pl.pallas_call(_kernel, shapes, grid_spec=grid, interpret=interpret)(*scalars, *arrays)

    results = jax.lax.platform_dependent(tpu=functools.partial(run, False), default=functools.partial(run, True))
    return Partial(*(x[:, :, :count] for x in results))


def _kernel(lengths: Tree, _: Tree, __: Tree, *others: Tree) -> None:
    """Adds one block of keys to a running softmax."""
    *inputs, peak, total, mixed = others
    begins, firsts = (inputs.pop(0), inputs.pop()) if len(inputs) > 3 else (None, None)  # under a window
    q, k, v = inputs
    row, step = pl.program_id(1), pl.program_id(3)
    first, length = step * k.shape[1], lengths[row]

    def begin() -> None:
        peak[...], total[...], mixed[...] = jnp.full_like(peak, HIDDEN), jnp.zeros_like(total), jnp.zeros_like(mixed)

    def add() -> None:
        scores = einsum("hqd,hkd->hqk", q[...], k[...], jnp.float32)
        positions = first + jax.lax.broadcasted_iota(jnp.int32, scores.shape, 2)
        visible = positions < length if firsts is None else (positions < length) & (positions >= firsts[...][None])
        scores = jnp.where(visible, scores, HIDDEN)
        highest = jnp.maximum(peak[...], scores.max(-1, keepdims=True))
        odds, earlier = jnp.exp(scores - highest), jnp.exp(peak[...] - highest)
        peak[...], total[...] = highest, earlier * total[...] + odds.sum(-1, keepdims=True)
        mixed[...] = earlier * mixed[...] + einsum("hqk,hkd->hqd", odds.astype(v.dtype), v[...], jnp.float32)

    pl.when(first == 0)(begin)
    pl.when(first < length if begins is None else (first < length) & (step >= begins[row]))(add)
