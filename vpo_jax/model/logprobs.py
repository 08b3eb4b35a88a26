"""Log-probs of continuations, with each prompt computed once and no work on padding between them."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from vpo_jax.model import backends, linear_attention
from vpo_jax.model.attention import HIDDEN, Packing
from vpo_jax.model.decoder import COSTLY, Decoder, undivided_axes
from vpo_jax.model.layers import Mixers
from vpo_jax.model.products import logits_of
from vpo_jax.model.sharding import on
from vpo_jax.model.unpadding import Unpadding

_HEAD_LOGITS = {"cpu": 2**21, "tpu": 2**26, "gpu": 2**28}  # on a device at a time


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


class Scored(NamedTuple):
    """Continuations' tokens `[B, G, L]`, with 0 past their ends."""

    logprobs: jax.Array
    entropy: jax.Array
    routes: jax.Array | None  # [B, G, L, layers] in a mixture of experts: those by which each token was predicted
    predictions: jax.Array | None = None


def continuation_routes(
    decoder: Decoder,
    prompts: Prompts,
    tokens: jax.Array,
    lengths: jax.Array,
    *,
    packed: int,
    softmax: Softmax,
    kept: int | None = None,
    scored: jax.Array | None = None,
    predict: Callable[[jax.Array], jax.Array] | None = None,
) -> Scored:
    """Scores continuations `[B, G, L]` with `lengths` `[B, G]`. `predict` reads the hidden state before each token.

    A prompt's continuations are laid end to end in `packed` positions, which must hold them all.
    With `kept`, the continuations of all prompts on an `fsdp` shard share that many positions, except in attention.
    The log-probs are those of the tokens `scored`, if these are given: the continuations are then only their context.
    """
    rows, group, longest = tokens.shape
    split = prompts.tokens.shape[1]
    ends = jnp.cumsum(lengths, axis=1)
    positions = jnp.arange(packed)
    packing = Packing(prompts.lengths, ends, split, longest)
    owner = (positions[:, None] >= ends[:, None]).sum(-1)  # [B, T]; G for the positions left over
    offsets = positions - packing.starts(positions)

    def end_to_end(ids: jax.Array) -> jax.Array:
        ids = jnp.take_along_axis(ids.reshape(rows, -1), owner * longest + offsets, 1, mode="clip")
        return jnp.where(owner < group, ids, 0)

    targets = end_to_end(tokens if scored is None else scored)
    inputs = jnp.where(offsets == 0, prompts.last[:, None], jnp.roll(end_to_end(tokens), 1, axis=1))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, _: None, window: int | None) -> jax.Array:
        return backends.packed_attention(decoder.spec, q, k, v, packing, window)

    def recur(signals: linear_attention.Signals, filters: linear_attention.Filters, _: None) -> tuple[jax.Array, None]:
        return linear_attention.packed(decoder.spec, prompts.lengths, offsets, signals, filters), None

    def heads(hidden: jax.Array, targets: jax.Array) -> list[jax.Array]:
        predictions = [predict(hidden.astype(jnp.float32))] if predict else []
        return [*_chunked_head(decoder, hidden, targets, softmax), *predictions]

    in_chat = [jnp.broadcast_to(jnp.arange(split), (rows, split)), prompts.lengths[:, None] + offsets]
    row, mixers = (jnp.hstack([prompts.tokens, inputs]), jnp.hstack(in_chat)), Mixers(attend, recur)
    if kept is None:
        hidden, _, routes = decoder(*row, mixers)
        results = heads(hidden[:, split:], targets)
    else:
        own = Unpadding.of(owner < group, decoder.spec.mesh.shape["fsdp"], kept)
        whole = own.after(split)
        hidden, _, routes = decoder(whole.unpad(row[0]), whole.unpad(row[1]), whole.around(mixers))
        results = [own.pad(x) for x in heads(hidden[:, -kept:], own.unpad(targets))]
        routes = None if routes is None else whole.pad(routes)
    source = ((ends - lengths)[..., None] + jnp.arange(longest)).reshape(rows, -1)
    valid = jnp.arange(longest) < lengths[..., None]
    logprobs, entropies, *predictions = (
        jnp.where(valid, jnp.take_along_axis(x, source, 1, mode="clip").reshape(tokens.shape), 0) for x in results
    )
    if routes is not None:
        routes = jnp.take_along_axis(routes[:, split:], source[..., None], 1, mode="clip").reshape(*tokens.shape, -1)
    return Scored(logprobs, entropies, routes, *predictions)


def _chunked_head(decoder: Decoder, hidden: jax.Array, targets: jax.Array, softmax: Softmax) -> list[jax.Array]:
    """Log-probs of `targets` and entropies, `[B, T]`. A chunk's logits are computed again in the backward pass.

    The chunks divide the vocabulary, and not the tokens. Each row of the output table is then gathered from the other
    devices once in each pass, and gets its gradient once.
    """
    spec, table = decoder.spec, decoder.output_table
    size, split = len(table), 1 if "vocab_size" in undivided_axes(spec) else spec.mesh.shape["tp"]

    def head(table: jax.Array, ids: jax.Array) -> list[jax.Array]:
        logits = jax.lax.with_sharding_constraint(logits_of(spec, hidden, table), on(spec.mesh, "fsdp", None, "tp"))
        if softmax.vocabulary < size or size % (count * split):
            logits += jnp.where(ids < min(softmax.vocabulary, size), 0, HIDDEN)
        logits /= softmax.temperature or 1.0
        peak = checkpoint_name(jax.lax.stop_gradient(logits.max(-1)), COSTLY)
        odds = jnp.exp(logits - peak[..., None])
        chosen = jnp.where(ids == targets[..., None], logits, 0).sum(-1)
        return [peak, odds.sum(-1), (odds * (logits - peak[..., None])).sum(-1), chosen]

    def in_chunks(x: jax.Array) -> jax.Array:
        """Every chunk takes a slice of each `tp` shard."""
        return x.reshape(split, count, -1, *x.shape[1:]).swapaxes(0, 1).reshape(count, -1, *x.shape[1:])

    wanted = min(-(-targets.size * size // (_HEAD_LOGITS[spec.platform] * spec.mesh.size)), size // split)
    count = next((x for x in range(wanted, 2 * wanted) if not size % (x * split)), wanted)
    if count == 1:
        peaks, totals, spreads, chosen = (x[None] for x in head(table, jnp.arange(size)))
    else:
        table = jnp.pad(table, [(0, -size % (count * split)), (0, 0)])
        kept = jax.checkpoint_policies.save_only_these_names(COSTLY)
        again = jax.checkpoint(lambda chunk: head(*chunk), prevent_cse=False, policy=kept)
        peaks, totals, spreads, chosen = jax.lax.map(again, (in_chunks(table), in_chunks(jnp.arange(len(table)))))
    below = peaks - peaks.max(0)
    total = (jnp.exp(below) * totals).sum(0)
    mean = (jnp.exp(below) * (spreads + jnp.maximum(below, -1e4) * totals)).sum(0) / total
    return [chosen.sum(0) - peaks.max(0) - jnp.log(total), jnp.log(total) - mean]
