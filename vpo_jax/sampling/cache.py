"""The arrays that the sampler keeps for each stack of layers, and how they are moved about.

Attention has keys and values `[layers, prompts or pages, kv_heads, tokens, head_dim]`. Linear attention has a `State`,
whose arrays are `[layers, prompts or rows, heads, ...]`. The axis of layers may be a list.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vpo_jax.model import backends, linear_attention
from vpo_jax.model.decoder import Memory, ModelSpec
from vpo_jax.model.devices import stored_width
from vpo_jax.model.sharding import on, per_device
from vpo_jax.types import Tree

BY_SHARD = PartitionSpec("fsdp")


def abstract(spec: ModelSpec, count: int, tokens: int, states: int, *, per_layer: bool) -> Memory:
    """The shapes and shardings of a cache with `count` prompts or pages, and so many `states`, on each shard."""
    shape, shards = spec.architecture, spec.mesh.shape["fsdp"]
    keys = jax.ShapeDtypeStruct((shape.kv_heads, tokens, shape.head_dim), spec.dtype)
    state = linear_attention.abstract_state(shape.linear, spec.dtype) if shape.linear else None

    def stacked(layers: int, linear: bool, one: jax.ShapeDtypeStruct) -> Tree:
        sizes = (layers, shards * (states if linear else count), *one.shape)[per_layer:]
        like = jax.ShapeDtypeStruct(sizes, one.dtype, sharding=on(spec.mesh, *axes(spec, len(sizes), linear)))
        return [like] * layers if per_layer else like

    return {
        name: jax.tree.map(
            functools.partial(stacked, len(layers), block.linear), state if block.linear else (keys, keys)
        )
        for name, block, layers in shape.stacks.values()
    }


def as_stored(spec: ModelSpec, shapes: Tree) -> Tree:
    """A cache's shapes with the device's padding, for counting its bytes."""
    return jax.tree.map(lambda x: x.update(shape=(*x.shape[:-1], stored_width(spec.platform, x.shape[-1]))), shapes)


def token_bytes(spec: ModelSpec) -> int:
    """On one device. A model without attention is counted as if it had one such layer."""
    shape = spec.architecture
    kv_heads = shape.kv_heads // (spec.mesh.shape["tp"] if backends.by_head(spec, 1)[1] else 1)
    layers = max(sum(not block.linear for block in shape.blocks), 1)
    return 2 * layers * kv_heads * stored_width(spec.platform, shape.head_dim) * jnp.dtype(spec.dtype).itemsize


def state_tokens(spec: ModelSpec) -> int:
    """How many tokens take as much memory as the states of one prompt or row."""
    if not (shape := spec.architecture).linear:
        return 0
    state = as_stored(spec, linear_attention.abstract_state(shape.linear, spec.dtype))
    size = sum(math.prod(x.shape) * x.dtype.itemsize for x in state)
    size //= spec.mesh.shape["tp"] if linear_attention.head_axis(spec) else 1
    return int(-(-size * sum(block.linear for block in shape.blocks) // token_bytes(spec)))


def pages_of(cache: Memory) -> Memory:
    """The stacks with keys and values."""
    return {name: x for name, x in cache.items() if not isinstance(x, linear_attention.State)}


def states_of(cache: Memory) -> Memory:
    return {name: x for name, x in cache.items() if isinstance(x, linear_attention.State)}


def axes(spec: ModelSpec, ndim: int, linear: bool = False) -> PartitionSpec:
    heads = ("fsdp", linear_attention.head_axis(spec)) if linear else backends.by_head(spec, 1)
    return PartitionSpec(*[None] * (ndim - 4), *heads)


def constrain(spec: ModelSpec, cache: Memory) -> Memory:
    return _each_array(functools.partial(_constrain, spec), cache)


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="prompts")
def store(spec: ModelSpec, prompts: Memory, prefilled: Memory, indices: jax.Array) -> Memory:
    """Puts prefilled prompts at these `indices` among their shards' prompts. Those out of range are left out."""

    def put(array: jax.Array, new: jax.Array, indices: jax.Array) -> jax.Array:
        return array.at[..., indices, :, : new.shape[-2], :].set(new, mode="drop")

    def on_shards(linear: bool, array: jax.Array, new: jax.Array) -> Tree:
        split = axes(spec, array.ndim, linear)
        return per_device(spec.mesh, put, (split, split, BY_SHARD), split)(array, new, indices)

    like = jax.tree.map(lambda new, x: list(new) if isinstance(x, list) else new, prefilled, prompts)
    return constrain(spec, _each_array(on_shards, prompts, like))


@functools.partial(jax.jit, static_argnames="spec")
def take_pages(spec: ModelSpec, array: jax.Array, kept: jax.Array) -> Tree:
    """One array of keys or values, with these of each shard's pages."""
    split, pages = axes(spec, array.ndim), functools.partial(take, axis=-4)
    return _constrain(spec, False, per_device(spec.mesh, pages, (split, BY_SHARD), split)(array, kept))


@functools.partial(jax.jit, static_argnames="spec")
def take_states(spec: ModelSpec, rows: jax.Array, prompts: jax.Array, sources: jax.Array) -> Tree:
    """One array of the rows' states. Each is that of an earlier row, or where `sources` is -1 - p, that of prompt p."""

    def gather(rows: jax.Array, prompts: jax.Array, sources: jax.Array) -> jax.Array:
        new = (sources < 0)[:, None, None, None]
        return jnp.where(new, take(prompts, -1 - sources, axis=-4), take(rows, sources, axis=-4))

    split = axes(spec, rows.ndim, linear=True)
    return _constrain(
        spec, True, per_device(spec.mesh, gather, (split, split, BY_SHARD), split)(rows, prompts, sources)
    )


def take(array: jax.Array, indices: jax.Array, axis: int = 0) -> jax.Array:
    """An index out of range gives the nearest entry."""
    return jnp.take(array, indices, axis=axis, mode="clip")


def _each_array(function: Callable[..., Tree], cache: Memory, *others: Memory) -> Memory:
    """`function` first gets whether the array belongs to a state."""
    linear = states_of(cache)
    return {
        name: jax.tree.map(functools.partial(function, name in linear), x, *(other[name] for other in others))
        for name, x in cache.items()
    }


def _constrain(spec: ModelSpec, linear: bool, array: jax.Array) -> Tree:
    return jax.lax.with_sharding_constraint(array, on(spec.mesh, *axes(spec, array.ndim, linear)))
