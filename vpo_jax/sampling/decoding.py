"""The sampler's compiled parts: prefill each prompt once, then decode the rows that are still going.

B prompts have G slots each. The R rows that are decoded each know their slot among the B × G, so that a finished one
can leave or take another, and each has a cache of its own C tokens. Only the caches stay on the devices between calls.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from vpo_jax.model import backends
from vpo_jax.model.attention import Partial, join, partial_attention
from vpo_jax.model.decoder import KeysValues, ModelSpec, abstract_params, used_as
from vpo_jax.model.policy import Policy, decoder_of
from vpo_jax.model.sharding import on
from vpo_jax.sampling.draw import Distribution, Drawn, draw
from vpo_jax.types import Tree

STEPS = 64  # in one call of `decode`, at most


class Shared(NamedTuple):
    """What a prompt's rows have in common."""

    lengths: jax.Array  # [B]
    cache: KeysValues  # [layers, B, kv_heads, P, head_dim]


class Rows(NamedTuple):
    """The rows in the decode batch. If there are B × G of them, each stands in its own slot."""

    slots: jax.Array  # [R]: prompt × G + rollout, or B × G for none
    live: jax.Array  # [R]: its reply is still going
    last: jax.Array  # [R]: the token to feed next
    filled: jax.Array  # [R]: tokens in its cache
    lengths: jax.Array  # [R]: tokens in its reply
    seeds: jax.Array  # [R, 2]


def abstract_weights(spec: ModelSpec, *, per_layer: bool) -> Policy:
    """The weights as decoding reads them: in the type of the arithmetic.

    If `per_layer`, they are in lists of layers, and whole along `fsdp`. Then no token step has to copy a layer out of
    the stack, or gather it from other devices.
    """
    params = dict[str, Tree]()
    for name, like in abstract_params(spec).items():
        listed = per_layer and name.startswith("layers.")
        axes = [None if per_layer and axis == "fsdp" else axis for axis in like.sharding.spec]
        one = jax.ShapeDtypeStruct(like.shape[listed:], used_as(name, spec), sharding=on(spec.mesh, *axes[listed:]))
        params[name] = [one] * like.shape[0] if listed else one
    return Policy(spec, params)


@functools.partial(jax.jit, static_argnames="per_layer")
def decoding_weights(policy: Policy, *, per_layer: bool) -> Policy:
    """A copy of the policy, as `abstract_weights` describes it."""
    shapes: Tree = abstract_weights(policy.spec, per_layer=per_layer).params
    params = {name: list(x) if isinstance(shapes[name], list) else x for name, x in policy.params.items()}

    def convert(x: jax.Array, like: jax.ShapeDtypeStruct) -> Tree:
        return jax.lax.with_sharding_constraint(x.astype(like.dtype), like.sharding)

    return Policy(policy.spec, jax.tree.map(convert, params, shapes))


def abstract_cache(spec: ModelSpec, count: int, capacity: int, *, per_layer: bool) -> KeysValues:
    """The shapes and shardings of a cache for `count` prompts or rows."""
    layers, kv_heads, head_dim = spec.architecture.layers, spec.architecture.kv_heads, spec.architecture.head_dim
    shape = (layers, count, kv_heads, capacity, head_dim)[per_layer:]
    like = jax.ShapeDtypeStruct(shape, spec.dtype, sharding=_cache_sharding(spec, len(shape)))
    return ([like] * layers,) * 2 if per_layer else (like, like)


@jax.jit
def prefill(policy: Policy, tokens: jax.Array) -> KeysValues:
    """The keys and values `[layers, N, kv_heads, P, head_dim]` of prompts `[N, P]`, which are padded on the right."""
    spec, places = policy.spec, jnp.arange(tokens.shape[1])
    _, (k, v) = decoder_of(policy)(tokens, places, lambda q, k, v, _: backends.causal_attention(spec, q, k, v))
    return _constrain(spec, (k.swapaxes(2, 3), v.swapaxes(2, 3)))


@functools.partial(jax.jit, static_argnames="spec", donate_argnames="cache")
def store(spec: ModelSpec, cache: KeysValues, prefilled: KeysValues, places: jax.Array) -> KeysValues:
    """Puts N prefilled prompts into these `places` `[N]` of a per-layer cache. Those out of range are left out."""
    k, v = (
        [layer.at[places, :, : new.shape[3]].set(new[i], mode="drop") for i, layer in enumerate(layers)]
        for layers, new in zip(cache, prefilled, strict=True)
    )
    return _constrain(spec, (k, v))


@functools.partial(jax.jit, static_argnames=("group", "in_step"), donate_argnames="cache")
def decode(
    policy: Policy,
    shared: Shared,
    cache: KeysValues,
    rows: Rows,
    distribution: Distribution,
    stops: jax.Array,
    limit: jax.Array,
    until: jax.Array,
    *,
    group: int,
    in_step: bool,
) -> tuple[KeysValues, Rows, Drawn]:
    """Samples until at most `until` rows are live, or a live row's cache is full. Returns the draws `[STEPS, R]`.

    `stops` `[V]` marks the ids that end a reply, and no reply gets more than `limit` tokens. `in_step` says that all
    live rows hold equally many tokens, and that finished ones will not be read again.
    """
    decoder, capacity = decoder_of(policy), jax.tree.leaves(cache)[0].shape[-2]
    keys = jax.random.wrap_key_data(rows.seeds, impl="threefry2x32")
    State = tuple[jax.Array, KeysValues, Rows, Drawn]

    def going(state: State) -> jax.Array:
        t, _, rows, _ = state
        return jnp.logical_and(t < STEPS, (rows.live.sum() > until) & ~(rows.live & (rows.filled == capacity)).any())

    def step(state: State) -> State:
        t, cache, rows, draws = state
        hidden, cache = _feed(policy, shared, cache, rows, rows.last[:, None], group, in_step)
        drawn = draw(jax.vmap(jax.random.fold_in)(keys, rows.lengths), decoder.logits(hidden[:, 0]), distribution)
        rows = rows._replace(
            live=rows.live & ~stops[drawn.tokens] & (rows.lengths + 1 < limit),
            last=jnp.where(rows.live, drawn.tokens, rows.last),
            filled=rows.filled + rows.live,
            lengths=rows.lengths + rows.live,
        )
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=t, axis=0)
        return t + 1, cache, rows, jax.tree.map(write, draws, drawn)

    blank = jnp.zeros((STEPS, len(keys)), jnp.float32)
    draws = Drawn(blank.astype(jnp.int32), blank, blank, blank if distribution.confidence else None)
    _, cache, rows, draws = jax.lax.while_loop(going, step, (jnp.int32(0), cache, rows, draws))
    rows, draws = jax.lax.with_sharding_constraint((rows, draws), on(policy.spec.mesh))  # Every host reads them.
    return _constrain(policy.spec, cache), rows, draws


@functools.partial(jax.jit, static_argnames="group", donate_argnames="cache")
def extend(
    policy: Policy, shared: Shared, cache: KeysValues, rows: Rows, tokens: jax.Array, *, group: int
) -> KeysValues:
    """Writes `tokens` `[R, T]` into each row's cache, after those it holds. Nothing earlier is computed again."""
    return _feed(policy, shared, cache, rows, tokens, group, False)[1]


@functools.partial(jax.jit, static_argnames=("spec", "capacity"))
def resize(spec: ModelSpec, array: jax.Array, kept: jax.Array | None, *, capacity: int) -> jax.Array:
    """The `kept` rows, or all, of one array of a cache, with room for `capacity` tokens."""
    array = array if kept is None else array[..., kept, :, :, :]
    array = jnp.pad(array, [(0, 0)] * (array.ndim - 2) + [(0, capacity - array.shape[-2]), (0, 0)])
    return jnp.asarray(jax.lax.with_sharding_constraint(array, _cache_sharding(spec, array.ndim)))


def _feed(
    policy: Policy, shared: Shared, cache: KeysValues, rows: Rows, tokens: jax.Array, group: int, in_step: bool
) -> tuple[jax.Array, KeysValues]:
    """Runs `tokens` `[R, T]` through the decoder, and writes their keys and values after those that each row holds."""
    places = rows.filled[:, None] + jnp.arange(tokens.shape[1])
    positions = jnp.take(shared.lengths, rows.slots // group, mode="clip")[:, None] + places
    # The row in each slot. A prompt or a row that is not live counts as empty, so that a fused kernel skips it.
    count, slots = len(tokens), jnp.where(rows.live, rows.slots, len(shared.lengths) * group)
    owners = jnp.full(len(shared.lengths) * group, count).at[slots].set(jnp.arange(count), mode="drop")
    lengths = shared.lengths * (owners < count).reshape(-1, group).any(1), rows.filled * rows.live
    attend = functools.partial(_attend, policy.spec, rows.slots, owners, lengths)
    # The barrier puts the writes after every read, so that they can be made in place.
    hidden, new = jax.lax.optimization_barrier(decoder_of(policy)(tokens, positions, attend, (shared.cache, cache)))

    def write(array: jax.Array, x: jax.Array) -> jax.Array:
        if in_step:
            return jax.lax.dynamic_update_slice_in_dim(array, x.swapaxes(-2, -3), rows.filled.max(), array.ndim - 2)
        *leading, _ = jnp.indices((*array.shape[:-2], 1), sparse=True)  # Indexed in order, it is not copied.
        return array.at[*leading, places[:, None]].set(x.swapaxes(-2, -3), mode="drop", unique_indices=True)

    return hidden, _constrain(policy.spec, jax.tree.map(write, cache, new))


def _attend(
    spec: ModelSpec,
    slots: jax.Array,
    owners: jax.Array,
    lengths: tuple[jax.Array, jax.Array],
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: tuple[KeysValues, KeysValues],
) -> jax.Array:
    """New tokens `[R, T, heads, d]` on their prompt, their row's cache and each other: three softmaxes, joined."""
    count, length, kv_heads, dim = k.shape
    grouped = q.reshape(count, length, kv_heads, -1, dim).swapaxes(1, 2).reshape(count, kv_heads, -1, dim)

    # All of a prompt's rows read its keys in one product.
    in_place = count == len(owners)
    by_slot = grouped if in_place else jnp.take(grouped, owners, axis=0, mode="clip")
    by_prompt = by_slot.reshape(len(lengths[0]), -1, *grouped.shape[1:]).swapaxes(1, 2)
    shared = backends.prefix_attention(spec, by_prompt.reshape(*by_prompt.shape[:2], -1, dim), *memory[0], lengths[0])

    def by_row(x: jax.Array) -> jax.Array:
        x = x.reshape(*by_prompt.shape[:4], -1).swapaxes(1, 2).reshape(*by_slot.shape[:3], -1)
        return x if in_place else jnp.take(x, slots, axis=0, mode="clip")

    causal = jnp.repeat(jnp.tri(length, dtype=bool), grouped.shape[2] // length, axis=0)[None]
    mixed = join(
        Partial(*map(by_row, shared)),
        backends.prefix_attention(spec, grouped, *memory[1], lengths[1]),
        partial_attention(grouped, k.swapaxes(1, 2), v.swapaxes(1, 2), causal),
    )
    return mixed.astype(q.dtype).reshape(count, kv_heads, length, -1, dim).swapaxes(1, 2).reshape(q.shape)


def _cache_sharding(spec: ModelSpec, ndim: int) -> NamedSharding:
    heads = None if spec.architecture.kv_heads % spec.mesh.shape["tp"] else "tp"
    return on(spec.mesh, *[None] * (ndim - 4), "fsdp", heads)


def _constrain(spec: ModelSpec, cache: KeysValues) -> KeysValues:
    k, v = jax.lax.with_sharding_constraint(cache, _cache_sharding(spec, jax.tree.leaves(cache)[0].ndim))
    return k, v
