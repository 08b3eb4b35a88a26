"""Log-probs of continuations, with each prompt computed once and no work on padding between them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from vpo_jax.model import backends
from vpo_jax.model.attention import HIDDEN, Packing
from vpo_jax.model.decoder import Decoder
from vpo_jax.model.sharding import on

# Logits on a device at a time. Each chunk reads the whole output table, and adds to its whole gradient.
_HEAD_LOGITS = {"cpu": 2**24, "tpu": 2**27, "gpu": 2**29}


class Softmax(NamedTuple):
    """How logits become the policy's distribution: the same in the sampler, the policy and the reference."""

    temperature: float
    vocabulary: int  # the tokenizer's size; a padded head has more rows

    def scale(self, logits: jax.Array) -> jax.Array:
        if self.vocabulary < logits.shape[-1]:  # A loop over chunks would hold a `where`'s constants at full size.
            logits += jnp.where(jnp.arange(logits.shape[-1]) < self.vocabulary, 0, HIDDEN)
        return logits / (self.temperature or 1.0)


class Prompts(NamedTuple):
    """Prompts without their last token, which opens each continuation: then no prompt position needs logits."""

    tokens: jax.Array  # [B, P], padded on the right
    lengths: jax.Array  # [B]
    last: jax.Array  # [B]


def continuation_logprobs(
    decoder: Decoder, prompts: Prompts, tokens: jax.Array, lengths: jax.Array, *, packed: int, softmax: Softmax
) -> tuple[jax.Array, jax.Array]:
    """Log-probs and entropies `[B, G, L]` of continuations `[B, G, L]` with `lengths` `[B, G]`; 0 past their ends.

    A prompt's continuations are laid end to end in `packed` places, which must hold them all.
    """
    rows, group, longest = tokens.shape
    split = prompts.tokens.shape[1]
    ends = jnp.cumsum(lengths, axis=1)
    places = jnp.arange(packed)
    packing = Packing(prompts.lengths, ends, split, longest)
    owner = (places[:, None] >= ends[:, None]).sum(-1)  # [B, T]; G for the places left over
    offsets = places - packing.starts(places)
    targets = jnp.take_along_axis(tokens.reshape(rows, -1), owner * longest + offsets, 1, mode="clip")
    targets = jnp.where(owner < group, targets, 0)
    inputs = jnp.where(offsets == 0, prompts.last[:, None], jnp.roll(targets, 1, axis=1))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, _: None) -> jax.Array:
        return backends.packed_attention(decoder.spec, q, k, v, packing)

    positions = [jnp.broadcast_to(jnp.arange(split), (rows, split)), prompts.lengths[:, None] + offsets]
    hidden, _ = decoder(jnp.concatenate([prompts.tokens, inputs], 1), jnp.concatenate(positions, 1), attend)
    source = ((ends - lengths)[..., None] + jnp.arange(longest)).reshape(rows, -1)
    valid = jnp.arange(longest) < lengths[..., None]
    logprobs, entropies = (
        jnp.where(valid, jnp.take_along_axis(x, source, 1, mode="clip").reshape(tokens.shape), 0)
        for x in _chunked_head(decoder, hidden[:, split:], targets, softmax)
    )
    return logprobs, entropies


def _chunked_head(decoder: Decoder, hidden: jax.Array, targets: jax.Array, softmax: Softmax) -> list[jax.Array]:
    """Log-probs of `targets` and entropies, `[B, T]`. A chunk's logits are computed again in the backward pass."""
    mesh, (rows, length) = decoder.spec.mesh, targets.shape

    def head(chunk: tuple[jax.Array, jax.Array]) -> list[jax.Array]:
        logits = jax.lax.with_sharding_constraint(decoder.logits(chunk[0]), on(mesh, "fsdp", None, "tp"))
        logits = softmax.scale(logits)
        logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        odds = jnp.exp(logits)
        total = odds.sum(-1)
        chosen = jnp.where(jnp.arange(logits.shape[-1]) == chunk[1][..., None], logits, 0).sum(-1)
        return [chosen - jnp.log(total), jnp.log(total) - (odds * logits).sum(-1) / total]

    maximum = _HEAD_LOGITS[decoder.spec.platform] * mesh.size
    count = min(-(-targets.size * decoder.spec.architecture.vocab_size // maximum), length)
    if count == 1:
        return head((hidden, targets))

    def in_chunks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0), (0, -length % count)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(rows, count, -1, *x.shape[2:]).swapaxes(0, 1)

    results = jax.lax.map(jax.checkpoint(head, prevent_cse=False), (in_chunks(hidden), in_chunks(targets)))
    return [x.swapaxes(0, 1).reshape(rows, -1)[:, :length] for x in results]
