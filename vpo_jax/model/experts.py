"""The mixture-of-experts block of Qwen3-MoE and Qwen3.5-MoE. No token is dropped.

The pairs of a token and one of its experts are sorted by expert, and cut into tiles. A loop takes as many tiles as
there are, so the cost follows the active experts, and no array has a row for each pair. `jax.lax.ragged_dot` would not
do: on a CPU and on a GPU it multiplies every pair by every expert.

On a mesh the experts are split over `fsdp`, and each expert's width over `tp`. Their weights never move. Every shard
gets all tokens, computes its own experts' terms, and the terms are summed.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, custom_vjp_primal_tree_values
from jax.sharding import Mesh, PartitionSpec

from vpo_jax.model.products import einsum
from vpo_jax.model.quantized import dequantize
from vpo_jax.model.sharding import per_device
from vpo_jax.types import Tree

_CPU_TILE, _TILE = 256, 2048  # rows, at most
_FREE_ROWS = 256  # An accelerator multiplies about this many rows in the time that it takes to read the weights.
_CHECKSUMS = 2**16 - 1


class Experts(NamedTuple):
    """One layer's E gated MLPs, each of width F. Each weight is an array, or `Quantized`."""

    gate: Tree  # [E, F, D]
    up: Tree  # [E, F, D]
    down: Tree  # [E, D, F]

    @property
    def total(self) -> int:
        return len(jax.tree.leaves(self)[0])


class Shared(NamedTuple):
    """An expert that every token goes through, as far as a sigmoid lets it."""

    mlp: Callable[[jax.Array], jax.Array]
    gate: jax.Array  # [1, D]


class _Tiling(NamedTuple):
    experts: int  # at a time
    rows: int  # for each of them


def mixture_of_experts(
    mesh: Mesh,
    x: jax.Array,
    router: jax.Array,
    experts: Experts,
    *,
    active: int,
    normalize: bool,
    shared: Shared | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The block's output for `x` `[rows, ..., D]`, and for each token a checksum of the set of experts that it chose.

    `router` is `[E, D]`. With `normalize`, the shares of a token's `active` experts add up to 1. No checksum is 0.
    """
    count, width = experts.total, jax.tree.leaves(experts.down)[-1].shape[-1]  # in blocks, if it is quantized
    by_expert, by_width = (
        axis if mesh.shape[axis] > 1 and not size % mesh.shape[axis] else None
        for axis, size in [("fsdp", count), ("tp", width)]
    )

    def on_device(x: jax.Array, router: jax.Array, own: Experts) -> tuple[jax.Array, jax.Array]:
        tokens = x.reshape(-1, x.shape[-1])
        shares, chosen = jax.lax.top_k(jax.nn.softmax(einsum("ni,ei->ne", tokens, router, jnp.float32)), active)
        if normalize:
            shares /= shares.sum(-1, keepdims=True)
        routes = _checksums(chosen, count).reshape(x.shape[:-1])
        if by_expert:
            tokens, shares, chosen = jax.lax.all_gather((tokens, shares, chosen), by_expert, tiled=True)
            chosen -= jax.lax.axis_index(by_expert) * own.total
        tiling = _tiling(mesh.devices.flat[0].platform, len(tokens), chosen.size / count, own.total)
        y = _grouped(tiling, own, tokens, shares, chosen)
        if by_expert:
            y = jax.lax.psum_scatter(y, by_expert, tiled=True)
        return (jax.lax.psum(y, by_width) if by_width else y).reshape(x.shape), routes

    rows, inward = PartitionSpec("fsdp"), PartitionSpec(by_expert, by_width)
    split = Experts._make([inward, inward, PartitionSpec(by_expert, None, by_width)])
    y, routes = per_device(mesh, on_device, (rows, PartitionSpec(), split), (rows, rows))(x, router, experts)
    if shared:
        y += jax.nn.sigmoid(einsum("...i,oi->...o", x, shared.gate)) * shared.mlp(x)
    return y, routes


def _checksums(chosen: jax.Array, count: int) -> jax.Array:
    """Sets that differ in one expert never get the same, and others once in 65,535 times."""
    marks = jnp.asarray(np.random.default_rng(0).choice(_CHECKSUMS, count, replace=False), jnp.int32)
    return (marks[chosen].sum(-1) % _CHECKSUMS + 1).astype(jnp.uint16)


def _tiling(platform: str, tokens: int, load: float, count: int) -> _Tiling:
    """For `count` experts with a mean `load` of rows. Each expert's last tile is half empty, on average."""
    half = 1 << max(int(load) - 1, 2).bit_length() - 1
    if platform == "cpu":
        return _Tiling(1, min(half, _CPU_TILE, tokens))
    # In decoding, most experts have a few rows. Their weights are then read in one product, and not in a long loop.
    return _Tiling(count if 1 <= load < _FREE_ROWS else 1, min(max(half, _FREE_ROWS), _TILE, tokens))


def _sum_over_tiles(tiling: _Tiling, experts: Experts, x: jax.Array, shares: jax.Array, chosen: jax.Array) -> jax.Array:
    """The sum of each token's experts, `[N, D]`. `shares` and `chosen` are `[N, K]`; other ids add nothing."""

    def add(total: jax.Array, tile: _Tile) -> jax.Array:
        return total.at[tile.tokens].add(_mlps(*tile.read(experts, x, shares)).astype(total.dtype), mode="drop")

    total = _for_each_tile(tiling, chosen, experts.total, add, jnp.zeros(x.shape, jnp.float32))
    return jnp.asarray(total, x.dtype)


def _forward(tiling: _Tiling, experts: Tree, *others: CustomVJPPrimal) -> tuple[jax.Array, Tree]:
    inputs = custom_vjp_primal_tree_values((experts, *others))
    # A bool would not stay static.
    trained = () if any(weight.perturbed for weight in jax.tree.leaves(experts)) else None
    return _sum_over_tiles(tiling, *inputs), (inputs, trained)


def _backward(tiling: _Tiling, saved: Tree, cotangent: jax.Array) -> Tree:
    """Each tile's activations are computed again. Frozen experts get no gradient, and no array for one."""
    (experts, x, shares, chosen), trained = saved

    def add(sums: Tree, tile: _Tile) -> Tree:
        by_weight, by_row, by_share = jax.vjp(_mlps, *tile.read(experts, x, shares))[1](_rows(cotangent, tile.tokens))
        return (
            sums[0] and jax.tree.map(tile.add_to_experts, sums[0], by_weight),
            sums[1].at[tile.tokens].add(by_row.astype(jnp.float32), mode="drop"),
            sums[2].at[tile.tokens, tile.choices].set(by_share, mode="drop"),
        )

    inputs = None if trained is None else experts, x, shares
    zeros = jax.tree.map(lambda like: jnp.zeros(like.shape, jnp.float32), inputs)
    sums = _for_each_tile(tiling, chosen, experts.total, add, zeros)
    return *jax.tree.map(lambda total, like: total.astype(like.dtype), sums, inputs), None


_grouped = jax.custom_vjp(_sum_over_tiles, nondiff_argnums=(0,))  # JAX cannot reverse a loop of unknown length.
_grouped.defvjp(_forward, _backward, symbolic_zeros=True)


class _Tile(NamedTuple):
    """Some rows for each of a few consecutive experts."""

    first: jax.Array  # the first of those experts
    tokens: jax.Array  # [experts, rows]; N for none
    choices: jax.Array  # [experts, rows]: which of its token's K choices each row is

    def read(self, experts: Experts, x: jax.Array, shares: jax.Array) -> tuple[Experts, jax.Array, jax.Array]:
        own = Experts._make(dequantize(jax.tree.map(self._of, weight), x.dtype) for weight in experts)
        return own, _rows(x, self.tokens), shares.at[self.tokens, self.choices].get(mode="fill", fill_value=0)

    def add_to_experts(self, total: jax.Array, term: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(total, self._of(total) + term, self.first, 0)

    def _of(self, array: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice_in_dim(array, self.first, len(self.tokens))


def _for_each_tile(
    tiling: _Tiling, chosen: jax.Array, count: int, step: Callable[[Tree, _Tile], Tree], carry: Tree
) -> Tree:
    owners = jnp.where(chosen < 0, count, chosen).ravel()
    pairs, loads = jnp.argsort(owners), (owners[:, None] == jnp.arange(count)).sum(0)
    starts, loads = (x.reshape(-1, tiling.experts, 1) for x in (jnp.cumsum(loads) - loads, loads))
    tiles = -(-loads.max((1, 2)) // tiling.rows)
    ends = jnp.cumsum(tiles)

    def one_tile(index: jax.Array, carry: Tree) -> Tree:
        at = (ends <= index).sum()
        ranks = (index - (ends - tiles)[at]) * tiling.rows + jnp.arange(tiling.rows)
        own = jnp.where(ranks < loads[at], jnp.take(pairs, starts[at] + ranks, mode="clip"), chosen.size)
        return step(carry, _Tile(at * tiling.experts, *jnp.divmod(own, chosen.shape[1])))

    return jax.lax.fori_loop(0, ends[-1], one_tile, carry)


def _mlps(experts: Experts, x: jax.Array, shares: jax.Array) -> jax.Array:
    """Rows `[experts, rows, D]`. With the shares applied before the last product, no derivative needs its result."""
    project = functools.partial(einsum, "eri,eoi->ero")
    hidden = jax.nn.silu(project(x, experts.gate)) * project(x, experts.up)
    return project((hidden * shares[..., None]).astype(x.dtype), experts.down)


def _rows(x: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take(x, tokens, axis=0, mode="fill", fill_value=0)
