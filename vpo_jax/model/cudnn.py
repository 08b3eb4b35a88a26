"""Attention through cuDNN's fused kernels, on NVIDIA GPUs in bfloat16. No array of scores reaches memory.

cuDNN has no mask for continuations that share a prompt. So they attend to the prompt in one call and to themselves in
another, and the two softmaxes are joined by their log-sum-exps. JAX passes no gradient through those. The backward
kernels are therefore given the joint output and log-sum-exp in place of their own, which makes each of them compute
exactly its keys' share of the joint gradient.

cuDNN's own sliding window serves where queries and keys are the same tokens. On a prompt or a page it is a stored mask,
which all heads share.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention  # `jax.nn` has no segments.
from jax.ad_checkpoint import checkpoint_name

from vpo_jax.model.attention import HIDDEN, Packing, Partial, lengths_in_sight
from vpo_jax.model.spec import COSTLY

_AS_HEADS = 16  # Up to this many queries go in as heads of one token, for which cuDNN has a faster kernel.

_Pair = tuple[jax.Array, jax.Array]
_Heads = tuple[jax.Array, jax.Array, jax.Array]  # queries, keys and values
_Kernel = Callable[[jax.Array, jax.Array, jax.Array], _Pair]  # from those to the output and the log-sum-exp


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None = None) -> jax.Array:
    """Plain causal attention on `[B, S, heads, head_dim]`."""
    return jnp.asarray(dot_product_attention(q, k, v, mask_type=MaskType.CAUSAL, sliding_window_length=window))


def masked_attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    """Causal attention, as far as `mask` `[B, S, S]` allows."""
    return jnp.asarray(dot_product_attention(q, k, v, mask=mask[:, None], mask_type=MaskType.CAUSAL))


def prefix_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array, firsts: jax.Array | None = None
) -> Partial:
    """As `attention.prefix_attention`. Not for differentiating."""
    lengths = lengths_in_sight(lengths, firsts)
    seen = None if firsts is None else jnp.arange(k.shape[2]) >= firsts[..., None]
    queries = q.reshape(len(q), -1, 1, q.shape[3]) if q.shape[2] <= _AS_HEADS and seen is None else q
    mixed, log_total = _on_prefix(lengths, queries.shape[2], "BNTH", seen)(queries, k, v)
    real = lengths[:, None, None, None] > 0  # The results for an empty prefix are undefined.
    peak = jnp.where(real, log_total.reshape(*q.shape[:3], 1), HIDDEN)
    return Partial(peak, jnp.ones_like(peak), jnp.where(real, mixed.reshape(q.shape), 0))


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None = None
) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`. The positions left over form a last segment."""
    split, starts = packing.split, jnp.pad(packing.ends, [(0, 0), (1, 0)])
    prompt, own = (k[:, :split], v[:, :split]), (k[:, split:], v[:, split:])
    tails, seen = prompt, None
    if window:
        packing, keys, values = packing.tails(window, *prompt)
        tails, seen = (keys, values), packing.sees_prompt(jnp.arange(q.shape[1] - split), window)
    continuations = _continuation_attention(window, q[:, split:], tails, own, packing.lengths, starts, seen)
    return jnp.concatenate([causal_attention(q[:, :split], *prompt, window), continuations], axis=1)


def _on_prefix(lengths: jax.Array, queries: int, layout: str, seen: jax.Array | None) -> _Kernel:
    """A query that is `seen` `[B, Q, K]` with no key gets a finite output, and a log-sum-exp far below any other."""
    return functools.partial(
        dot_product_attention,
        mask=None if seen is None else seen[:, None],
        q_seqlen=jnp.full_like(lengths, queries),
        kv_seqlen=lengths,
        mask_type=MaskType.PADDING,
        qkv_layout=layout,
        return_residual=True,
    )


def _on_segments(starts: jax.Array, positions: int, window: int | None) -> _Kernel:
    """Causal within each segment. Its log-sum-exp is `[B × segments, heads, T]`, counted from the segment's start."""
    lengths = jnp.diff(starts, append=positions)
    offsets = jnp.pad(starts, [(0, 0), (0, 1)], constant_values=-1)  # A row's last segment ends where the next begins.
    kernel = functools.partial(
        dot_product_attention,
        q_seqlen=lengths,
        kv_seqlen=lengths,
        q_offsets=offsets,
        kv_offsets=offsets,
        mask_type=MaskType.PADDING_CAUSAL,
        sliding_window_length=window,
        return_residual=True,
    )
    # JAX before 0.11.1 scales the keys' offsets by the number of query heads. So each of those gets its own keys.
    return lambda q, k, v: kernel(q, *(x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _continuation_attention(
    window: int | None,
    q: jax.Array,
    prompt: _Pair,
    own: _Pair,
    lengths: jax.Array,
    starts: jax.Array,
    seen: jax.Array | None,
) -> jax.Array:
    """Queries `[B, T, heads, d]` on `lengths` `[B]` keys of the prompt, and causally on their own segment's.

    The segments begin at `starts` `[B, segments]`, in order from 0, and cover all T positions. With a `window`, `seen`
    `[B, T, P]` tells which of the prompt's keys are in it.
    """
    return _forward(window, q, prompt, own, lengths, starts, seen)[0]


_Saved = tuple[jax.Array, _Pair, _Pair, jax.Array, jax.Array, jax.Array | None, jax.Array, jax.Array]


def _forward(
    window: int | None,
    q: jax.Array,
    prompt: _Pair,
    own: _Pair,
    lengths: jax.Array,
    starts: jax.Array,
    seen: jax.Array | None,
) -> tuple[jax.Array, _Saved]:
    rows, count, heads, _ = q.shape
    # An empty prompt counts as one key, so that the results are defined, and then gets no weight.
    on_prompt, prompt_total = _on_prefix(jnp.maximum(lengths, 1), count, "BTNH", seen)(q, *prompt)
    on_own, by_segment = _on_segments(starts, count, window)(q, *own)
    positions = jnp.arange(count)
    segment = (positions[:, None] >= starts[:, None]).sum(-1) - 1  # [B, T]
    within = positions - jnp.take_along_axis(starts, segment, 1)
    own_total = by_segment.reshape(rows, -1, heads, count)[jnp.arange(rows)[:, None], segment, :, within]
    prompt_total = jnp.where(lengths[:, None, None] > 0, prompt_total.swapaxes(1, 2), HIDDEN)
    share = jax.nn.sigmoid(prompt_total - own_total)[..., None]
    mixed = (share * on_prompt + (1 - share) * on_own).astype(q.dtype)
    mixed, log_total = checkpoint_name((mixed, jnp.logaddexp(prompt_total, own_total).swapaxes(1, 2)), COSTLY)
    return mixed, (q, prompt, own, lengths, starts, seen, mixed, log_total)


def _backward(
    window: int | None, saved: _Saved, cotangent: jax.Array
) -> tuple[jax.Array, _Pair, _Pair, None, None, None]:
    q, prompt, own, lengths, starts, seen, mixed, log_total = saved
    _, count, heads, _ = q.shape
    for_prompt = jnp.where(lengths[:, None, None] > 0, log_total, -HIDDEN)
    on_prompt = _on_prefix(jnp.maximum(lengths, 1), count, "BTNH", seen)
    dq, dk, dv = _share_of_gradient(on_prompt, (q, *prompt), (mixed, for_prompt), cotangent)
    real = (jnp.arange(dk.shape[1]) < lengths[:, None])[..., None, None]  # The kernel leaves the others unwritten.
    positions = starts[:, :, None, None] + jnp.arange(count)
    by_segment = jnp.take_along_axis(log_total[:, None], positions, 3, mode="clip").reshape(-1, heads, count)
    on_own = _on_segments(starts, count, window)
    own_dq, own_dk, own_dv = _share_of_gradient(on_own, (q, *own), (mixed, by_segment), cotangent)
    return dq + own_dq, (jnp.where(real, dk, 0), jnp.where(real, dv, 0)), (own_dk, own_dv), None, None, None


_continuation_attention.defvjp(_forward, _backward)


def _share_of_gradient(kernel: _Kernel, heads: _Heads, joint: _Pair, cotangent: jax.Array) -> _Heads:
    """The kernel's backward pass, had its forward pass returned `joint`. That pass is then unused, and is not run."""
    results, pullback = jax.vjp(kernel, *heads)
    saved, structure = jax.tree.flatten(pullback)
    replacements = {id(result): new for result, new in zip(results, joint, strict=True)}
    if not replacements.keys() <= set(map(id, saved)):
        raise NotImplementedError("this JAX does not save the kernel's results for its backward pass")
    pullback = jax.tree.unflatten(structure, [replacements.get(id(x), x) for x in saved])
    dq, dk, dv = pullback(jax.tree.unflatten(jax.tree.structure(results), [cotangent, jnp.zeros_like(joint[1])]))
    return dq, dk, dv
