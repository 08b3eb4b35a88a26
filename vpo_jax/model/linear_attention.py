"""Linear attention by the gated delta rule (Yang et al., 2025), after a short causal convolution.

Each head has a matrix S that maps keys to values. A token lets it decay, moves what it gives for the token's key
towards the token's value, and reads it with its query:

    S ← exp(decay) S        S ← S + strength · key (value − keyᵀ S)ᵀ        output = queryᵀ S

All that a prompt leaves behind is that matrix and the convolution's last inputs, and its continuations all start from
those. Tokens go through in chunks: what a chunk writes solves a triangular system, and only S passes between chunks.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from vpo_jax.model.architecture import LinearAttention
from vpo_jax.model.products import einsum
from vpo_jax.model.sharding import per_device
from vpo_jax.model.spec import ModelSpec
from vpo_jax.types import Tree

CHUNK = 64  # tokens

Filters = tuple[jax.Array, jax.Array, jax.Array]  # of queries, keys and values: `[heads, dim, taps]`


class Signals(NamedTuple):
    """What tokens `[B, T]` give the layer."""

    q: jax.Array  # [B, T, key heads, key dim]
    k: jax.Array
    v: jax.Array  # [B, T, value heads, value dim]
    decay: jax.Array  # [B, T, value heads], at most 0
    strength: jax.Array  # [B, T, value heads], in 0 to 1


class State(NamedTuple):
    """All that a layer remembers of B sequences."""

    matrix: Tree  # [B, value heads, key dim, value dim], in float32
    q: Tree  # [B, heads, taps - 1, dim]: the convolution's last inputs
    k: Tree
    v: Tree


def abstract_state(shape: LinearAttention, dtype: str) -> State:
    """The shapes and dtypes for one sequence."""
    keys = jax.ShapeDtypeStruct((shape.key_heads, shape.taps - 1, shape.key_dim), dtype)
    values = jax.ShapeDtypeStruct((shape.value_heads, shape.taps - 1, shape.value_dim), dtype)
    matrix = jax.ShapeDtypeStruct((shape.value_heads, shape.key_dim, shape.value_dim), jnp.float32)
    return State(matrix, keys, keys, values)


def head_axis(spec: ModelSpec) -> str | None:
    """The mesh axis that splits the heads, if it divides them."""
    return "tp" if (shape := spec.architecture.linear) and not shape.key_heads % spec.mesh.shape["tp"] else None


def advance(
    spec: ModelSpec, counts: jax.Array, signals: Signals, filters: Filters, state: State | None
) -> tuple[jax.Array, State]:
    """Outputs like `signals.v`, and the state after each row's first `counts` `[B]` tokens. None is the empty state."""
    rows, tokens, heads, states = _axes(spec)
    run = per_device(spec.mesh, _advance, (rows, tokens, heads, states), (tokens, states))
    outputs, after = run(counts, signals, filters, state)
    return outputs, after


def packed(spec: ModelSpec, lengths: jax.Array, offsets: jax.Array, signals: Signals, filters: Filters) -> jax.Array:
    """Outputs for rows of P + T positions: a prompt of `lengths` `[B]`, and its continuations end to end.

    `offsets` `[B, T]` count each continuation's tokens from 0.
    """
    rows, tokens, heads, _ = _axes(spec)
    run = per_device(spec.mesh, _packed, (rows, rows, tokens, heads), tokens)
    return jnp.asarray(run(lengths, offsets, signals, filters))


def _axes(spec: ModelSpec) -> list[PartitionSpec]:
    heads = head_axis(spec)
    return [PartitionSpec(*axes) for axes in (["fsdp"], ["fsdp", None, heads], [heads], ["fsdp", heads])]


def _advance(counts: jax.Array, signals: Signals, filters: Filters, state: State | None) -> tuple[jax.Array, State]:
    (rows, length, heads, dim), taps = signals.v.shape, filters[0].shape[-1]
    if state is None:
        tails = (jnp.zeros((rows, x.shape[2], taps - 1, x.shape[3]), x.dtype) for x in signals[:3])
        state = State(jnp.zeros((rows, heads, signals.k.shape[3], dim), jnp.float32), *tails)
    inputs = [jnp.concatenate([tail.swapaxes(1, 2), x], 1) for tail, x in zip(state[1:], signals[:3], strict=True)]
    real = (jnp.arange(length) < counts[:, None])[..., None]
    gates = jnp.where(real, signals.decay, 0), jnp.where(real, signals.strength, 0)  # Padding changes nothing.
    ready = _activate(list(map(_convolve, inputs, filters)), *gates, signals.v.dtype)
    outputs, matrix = _one_token(ready, state.matrix) if length == 1 else _in_chunks(ready, state.matrix, None)
    last = (counts[:, None] + jnp.arange(taps - 1))[..., None, None]
    return outputs, State(matrix, *(jnp.take_along_axis(x, last, 1, mode="clip").swapaxes(1, 2) for x in inputs))


def _packed(lengths: jax.Array, offsets: jax.Array, signals: Signals, filters: Filters) -> jax.Array:
    split = signals.v.shape[1] - offsets.shape[1]
    prompt, state = _advance(lengths, Signals._make(x[:, :split] for x in signals), filters, None)
    own = Signals._make(x[:, split:] for x in signals)
    convolved = [_convolve_packed(*x, offsets) for x in zip(own[:3], state[1:], filters, strict=True)]
    outputs, _ = _in_chunks(_activate(convolved, own.decay, own.strength, own.v.dtype), state.matrix, offsets)
    return jnp.concatenate([prompt, outputs], 1)


def _convolve(x: jax.Array, weights: jax.Array) -> jax.Array:
    """`[B, taps - 1 + T, heads, dim]` to `[B, T, heads, dim]`, in float32."""
    taps = weights.shape[-1]
    length = x.shape[1] - taps + 1
    return jnp.asarray(sum(x[:, i : i + length].astype(jnp.float32) * weights[..., i] for i in range(taps)))


def _convolve_packed(x: jax.Array, tail: jax.Array, weights: jax.Array, offsets: jax.Array) -> jax.Array:
    """A tap that reaches past a continuation's start reads the prompt's `tail`, not the continuation before."""
    reach, offsets = tail.shape[2], offsets[..., None, None]
    padded, total = jnp.pad(x, [(0, 0), (reach, 0), (0, 0), (0, 0)]), jnp.zeros(x.shape, jnp.float32)
    for back in range(reach + 1):
        read = padded[:, reach - back :][:, : x.shape[1]]
        for offset in range(back):
            read = jnp.where(offsets == offset, tail[:, None, :, reach + offset - back], read)
        total += read.astype(jnp.float32) * weights[..., reach - back]
    return total


def _activate(convolved: list[jax.Array], decay: jax.Array, strength: jax.Array, dtype: Tree) -> Signals:
    """Queries and keys get unit length, and one copy for each value head that they serve."""
    q, k, v = map(jax.nn.silu, convolved)
    q, k = (x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, k = (jnp.repeat(x.astype(dtype), v.shape[2] // x.shape[2], 2) for x in (q * q.shape[3] ** -0.5, k))
    return Signals(q, k, v.astype(dtype), decay, strength)


def _one_token(signals: Signals, matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Query and key both read the old matrix, which can then be updated in place."""
    q, k, v, decay, strength = (x[:, 0].astype(jnp.float32) for x in signals)
    left = jnp.exp(decay)[..., None]
    asked, known = (left * (x[..., None] * matrix).sum(2) for x in (q, k))
    written = strength[..., None] * (v - known)
    output = asked + (q * k).sum(-1, keepdims=True) * written
    return output[:, None].astype(signals.v.dtype), left[..., None] * matrix + k[..., None] * written[:, :, None]


def _in_chunks(signals: Signals, start: jax.Array, offsets: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """Outputs, and the last matrix. With `offsets`, the matrix goes back to `start` wherever one is 0.

    That may happen in the middle of a chunk. A token then sees only its own continuation's span of the chunk, and reads
    `start` in place of the matrix that the chunk before has left.
    """
    (rows, length, heads, dim), dtype = signals.v.shape, signals.v.dtype
    size = min(CHUNK, length)

    def in_chunks(x: jax.Array) -> jax.Array:
        """`[B, T, heads, ...]` as `[chunks, B, heads, size, dim or 1]`."""
        x = x.reshape(*x.shape[:3], -1)
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
        return x.reshape(rows, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4)

    def times(a: jax.Array, b: jax.Array) -> jax.Array:
        return einsum("...ij,...jk->...ik", a.astype(dtype), b, jnp.float32)

    def from_start(x: jax.Array) -> jax.Array:
        return einsum("nbhck,bhkv->nbhcv", x, start, jnp.float32)

    q, k, v, decay, strength = map(in_chunks, signals)
    positions = jnp.arange(size)[:, None]
    visible, begun = positions >= positions.T, None  # whether a token's continuation has begun in its chunk
    if offsets is not None:
        first = positions - in_chunks(offsets[..., None])
        visible, begun = visible & (first <= positions.T), first >= 0
    decayed = jnp.where(visible, decay.mT, 0).sum(-1, keepdims=True)
    between = jnp.exp(jnp.where(visible, decayed - decayed.mT, -jnp.inf))  # what is left at token i of token j's write
    # What is left at each token of the matrix that its chunk was handed, and of `start`.
    carried = jnp.exp(decayed) if begun is None else jnp.where(begun, 0, jnp.exp(decayed))
    renewed = None if begun is None else jnp.where(begun, jnp.exp(decayed), 0)

    # A token writes `own - known @ matrix`.
    wanted = v if renewed is None else v - renewed * from_start(k)
    solver = _inverse(jnp.where(positions > positions.T, strength * between * times(k, k.mT), 0)) * strength.mT
    own, known = times(solver, wanted), times(solver, carried * k).astype(dtype)

    def one_chunk(matrix: jax.Array, chunk: Tree) -> tuple[jax.Array, Tree]:
        own, known, keys, carried, renewed = chunk
        written = (own - times(known, matrix)).astype(dtype)
        after = carried * matrix + times(keys.mT, written)
        return after if renewed is None else after + renewed * start, (matrix.astype(dtype), written)

    at_end = jax.tree.map(lambda x: x[..., -1:, :], (carried, renewed))
    keys = (between[..., -1, :, None] * k).astype(dtype)
    chunks: Tree = own, known, keys, *at_end
    last, (matrices, written) = jax.lax.scan(one_chunk, start, chunks)
    outputs = carried * times(q, matrices) + times(between * times(q, k.mT), written)
    outputs = outputs if renewed is None else outputs + renewed * from_start(q)
    return outputs.astype(dtype).transpose(1, 0, 3, 2, 4).reshape(rows, -1, heads, dim)[:, :length], last


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus strictly lower triangular matrices, from the inverses of ever larger diagonal blocks.

    It takes only products. On a CPU, `triangular_solve` waits for XLA's own threads, and several at once can deadlock.
    """
    size = lower.shape[-1]
    apart = jnp.arange(size)[:, None] ^ jnp.arange(size)  # The top bit tells a pair's smallest common block.

    def double(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - _between(inverse, jnp.where(apart >> level == 1, lower, 0))

    pairs = jnp.eye(size, dtype=lower.dtype) - jnp.where(apart == 1, lower, 0)
    return jnp.asarray(jax.lax.fori_loop(1, (size - 1).bit_length(), double, pairs))


@_inverse.defjvp
def _inverse_derivative(primals: Tree, tangents: Tree) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_between(inverse, *tangents)


def _between(outer: jax.Array, inner: jax.Array) -> jax.Array:
    return einsum("...ij,...jk->...ik", einsum("...ij,...jk->...ik", outer, inner), outer)
