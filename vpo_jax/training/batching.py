"""From episodes and advantages to the arrays that the update sums over."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from vpo_jax import kernels
from vpo_jax.model.logprobs import Prompts
from vpo_jax.sampling.padding import bucket, pad_prompts, power_of_two, prompt_bucket
from vpo_jax.types import Episode, Group, Tree

_WORTH_UNPADDING = 0.85  # of a micro-batch's places, at most, remain


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
    """How a step's episodes are weighted and cut up."""

    prompts_per_step: int
    group_size: int
    max_new_tokens: int
    minibatch_prompts: int
    passes: int
    average: str
    mask_truncated: bool
    micro_batch_tokens: int  # on an `fsdp` shard
    few_shapes: bool  # pad chats coarsely, where that costs less than compiling
    compact: bool = False  # merge equal rows and take out padding, at the price of more shapes to compile


class Batch(NamedTuple):
    """All that the update sees. It only sums, so every way of averaging is a choice of weights."""

    prompts: Prompts  # each once
    tokens: jax.Array  # [B, G, L]: the rows that share a prompt
    lengths: jax.Array  # [B, G]
    old_logprobs: jax.Array  # [B, G, L]
    advantages: jax.Array  # [B, G, L]
    weights: jax.Array  # [B, G, L]; 0 on observations and padding
    scripted: jax.Array  # [B, G]: rows that were not sampled, and have no old log-probs
    own_logprobs: jax.Array | None = None  # [B, G, L]: the trainer's before the step; None if no update came since
    routes: jax.Array | None = None  # [B, G, L, layers]: the sampler's, in a mixture of experts; 0 where unknown
    targets: jax.Array | None = None  # [B, G, L]: the tokens that are scored, if not all are the ones that are fed


@dataclasses.dataclass
class Row:
    """One continuation of a prompt: a reply, or a growing chat's replies with the observations between them."""

    prompt: np.ndarray
    scripted: bool
    tokens: np.ndarray
    old_logprobs: np.ndarray
    advantages: np.ndarray
    weights: np.ndarray  # of each token in the loss; 0 on observations
    routes: np.ndarray | None = None
    own_logprobs: np.ndarray | None = None
    targets: np.ndarray | None = None  # like the batch's


def minibatches(groups: Sequence[Group], advantages: np.ndarray, batching: Batching) -> list[list[Row]]:
    """The rows of each of a step's updates, from advantages `[B, G]` or `[B, G, T]`."""
    parts = [
        slice(start, start + batching.minibatch_prompts) for start in range(0, len(groups), batching.minibatch_prompts)
    ]
    return [_weighted_rows(groups[part], advantages[part], batching) for part in parts] * batching.passes


def _weighted_rows(groups: Sequence[Group], advantages: np.ndarray, batching: Batching) -> list[Row]:
    episodes = [(x, advantages[b, g]) for b, group in enumerate(groups) for g, x in enumerate(group.episodes)]
    lengths = np.array(
        [0 if x.unscored or (batching.mask_truncated and x.truncated) else x.length for x, _ in episodes]
    )
    written = np.arange(power_of_two(max(int(lengths.max()), batching.max_new_tokens))) < lengths[:, None]
    weights = np.asarray(kernels.loss_weights(written, average=batching.average, max_length=batching.max_new_tokens))
    rows = [
        row
        for (episode, own), weight in zip(episodes, weights[:, 0], strict=True)
        for row in (episode_rows(episode, own, weight) if weight else ())
    ]
    return _merged(rows) if batching.compact else rows


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Rows that differ only in their weights become one. The update sums, so it gets the same from fewer tokens."""
    distinct, by_text = list[Row](), dict[tuple[bytes, ...], list[Row]]()
    for row in rows:
        parts = row.prompt, row.tokens, _targets(row), row.weights != 0, np.array(row.scripted)
        alike = by_text.setdefault(tuple(x.tobytes() for x in parts), [])
        if first := next((other for other in alike if _trains_alike(other, row)), None):
            first.weights = first.weights + row.weights
        else:
            alike.append(row)
            distinct.append(row)
    return distinct


def _trains_alike(one: Row, other: Row) -> bool:
    """Whether two rows of the same tokens have the same advantages and old log-probs, but for rounding."""
    same_advantages = np.allclose(one.advantages, other.advantages, rtol=1e-5, atol=0)
    return same_advantages and np.allclose(one.old_logprobs, other.old_logprobs, rtol=0, atol=1e-4)


def episode_rows(episode: Episode, advantages: np.ndarray, weight: float) -> list[Row]:
    """Turns merge into one row while each context extends the last. A turn's advantage lands on its own tokens."""
    rows: list[Row] = []
    so_far = np.zeros(0, np.int32)
    for t, turn in enumerate(episode.turns):
        tokens, drawn = turn.reply.token_ids, turn.reply.drawn
        ones = np.ones(len(tokens), np.float32) if drawn is None else (drawn >= 0).astype(np.float32)
        own = ones * (advantages[t] if advantages.ndim else advantages)
        new = Row(turn.context, episode.scripted, tokens, turn.reply.logprobs, own, ones * weight, turn.reply.routes)
        new.targets = None if drawn is None else np.where(drawn >= 0, drawn, tokens)
        if rows and drawn is None and rows[-1].targets is None and np.array_equal(turn.context[: len(so_far)], so_far):
            row, observed = rows[-1], turn.context[len(so_far) :]
            row.tokens = np.concatenate([row.tokens, observed, tokens])
            for name in ("old_logprobs", "advantages", "weights"):
                setattr(row, name, np.concatenate([getattr(row, name), np.zeros(len(observed)), getattr(new, name)]))
            if row.routes is None or new.routes is None:
                row.routes = None
            else:
                row.routes = np.concatenate([row.routes, np.pad(new.routes, [(len(observed), 0), (0, 0)])])
        else:
            rows.append(new)
        so_far = np.concatenate([turn.context, tokens])
    return rows


def pack(rows: Sequence[Row], batching: Batching, shards: int) -> Iterator[tuple[Batch, int]]:
    """Micro-batches of a few shapes, on the host, each with the places that its continuations need end to end."""
    return ((batch, packed) for batch, packed, _ in pack_with_rows(rows, batching, shards))


def pack_with_rows(
    rows: Sequence[Row], batching: Batching, shards: int
) -> Iterator[tuple[Batch, int, list[list[Row]]]]:
    """The same, each with its rows as they lie along its first two axes."""
    sizes = functools.partial(_sizes, few_shapes=batching.few_shapes)
    pieces = sorted(_pieces(rows, batching), key=lambda piece: sizes([piece]), reverse=True)
    prompts = min(batching.prompts_per_step, batching.minibatch_prompts)
    # There are more pieces than prompts when each turn has a prompt of its own.
    maximum = power_of_two(-(-len(pieces) // shards)) if len(pieces) > prompts else -(-prompts // shards)
    while pieces:
        count = maximum
        while count > 1 and count * sum(sizes(pieces[: count * shards])) > batching.micro_batch_tokens:
            count = -(-count // 2)
        size = count * shards
        yield _batch(pieces[:size], size, batching), sizes(pieces[:size])[1], pieces[:size]
        pieces = pieces[size:]


def kept_places(batch: Batch, packed: int, shards: int) -> int | None:
    """The places that a shard's continuations need without padding, if that saves enough to be worth a shape."""
    rows, prompt = batch.prompts.tokens.shape
    kept, rows = bucket(int(batch.lengths.reshape(shards, -1).sum(1).max())), rows // shards
    return kept if rows * prompt + kept <= _WORTH_UNPADDING * rows * (prompt + packed) else None


def _pieces(rows: Sequence[Row], batching: Batching) -> list[list[Row]]:
    """Rows by prompt. A prompt is repeated only if its rows are over the budget, and outweigh it."""
    by_prompt: dict[bytes, list[list[Row]]] = {}
    for row in rows:
        pieces = by_prompt.setdefault(row.prompt.tobytes(), [[]])
        room = max(batching.micro_batch_tokens - len(row.prompt), len(row.prompt))
        used = sum(len(other.tokens) for other in pieces[-1])
        if pieces[-1] and (used + len(row.tokens) > room or len(pieces[-1]) == batching.group_size):
            pieces.append([])
        pieces[-1].append(row)
    return [piece for pieces in by_prompt.values() for piece in pieces]


def _sizes(pieces: Sequence[list[Row]], few_shapes: bool) -> tuple[int, int]:
    """The places that these pieces need for a prompt, and for its continuations."""
    places = bucket(max(sum(len(row.tokens) for row in piece) for piece in pieces))
    return max(prompt_bucket(piece[0].prompt) for piece in pieces), power_of_two(places) if few_shapes else places


def _batch(pieces: Sequence[list[Row]], size: int, batching: Batching) -> Batch:
    longest = max(len(row.tokens) for piece in pieces for row in piece)
    chat = power_of_two(max(longest, 64)) if batching.few_shapes else bucket(longest)
    shape = size, batching.group_size, batching.max_new_tokens if longest <= batching.max_new_tokens else chat
    floats = [np.zeros(shape, np.float32) for _ in range(3)]
    arrays: Tree = [np.zeros(shape, np.int32), np.zeros(shape[:2], np.int32), *floats, np.zeros(shape[:2], bool)]
    tokens, lengths, old_logprobs, advantages, weights, scripted = arrays
    for b, piece in enumerate(pieces):
        for g, row in enumerate(piece):
            real = b, g, slice(len(row.tokens))
            tokens[real], lengths[b, g], scripted[b, g] = row.tokens, len(row.tokens), row.scripted
            old_logprobs[real], advantages[real], weights[real] = row.old_logprobs, row.advantages, row.weights
    batch = Batch(pad_prompts([piece[0].prompt for piece in pieces], size), *arrays)
    fields = {name: operator.attrgetter(name) for name in ("own_logprobs", "routes")}
    swapped = {"targets": _targets} if any(row.targets is not None for piece in pieces for row in piece) else {}
    return batch._replace(**{name: _optional(pieces, of, shape) for name, of in (fields | swapped).items()})


def _targets(row: Row) -> np.ndarray:
    return row.tokens if row.targets is None else row.targets


def _optional(pieces: Sequence[list[Row]], field: Callable[[Row], Tree], shape: tuple[int, ...]) -> Tree:
    """A field that rows may lack: 0 for those that do, and None if all do."""
    result = None
    for b, piece in enumerate(pieces):
        for g, row in enumerate(piece):
            if (own := field(row)) is not None:
                result = np.zeros(shape + own.shape[1:], own.dtype) if result is None else result
                result[b, g, : len(own)] = own
    return result
