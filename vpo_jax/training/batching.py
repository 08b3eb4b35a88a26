"""From episodes and advantages to the arrays that the update sums over."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from vpo_jax import kernels
from vpo_jax.config.plan import Batching
from vpo_jax.model.logprobs import Prompts
from vpo_jax.sampling.padding import bucket, pad_prompts, power_of_two, prompt_bucket
from vpo_jax.training.credit import by_token
from vpo_jax.types import Advantages, Episode, Group, Tree

_WORTH_UNPADDING = 0.85  # of a micro-batch's positions, at most, remain
_SHORT = 256  # positions. Up to here, padding that only attention sees costs less than compiling further shapes.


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
    teacher_logprobs: jax.Array | None = None  # [B, G, L], if the loss reads them
    head_targets: jax.Array | None = None  # [B, G, L], if the method has a head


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
    teacher_logprobs: np.ndarray | None = None
    head_targets: np.ndarray | None = None

    @property
    def scored_tokens(self) -> np.ndarray:
        return self.tokens if self.targets is None else self.targets


class EpisodeRows:
    """The rows of whole episodes, and the way back from them to each episode's sampled tokens."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self.episodes = own = {(b, g): x for b, group in enumerate(groups) for g, x in enumerate(group.episodes)}
        longest = max((episode.length for episode in own.values()), default=0)
        self._shape = len(groups), max((g + 1 for _, g in own), default=0), longest
        self._rows = {at: episode_rows(episode) for at, episode in own.items() if episode.length}
        self.rows = [row for rows in self._rows.values() for row in rows]

    def padded(self, of_row: Callable[[Row], Tree], dtype: type = np.float32) -> Tree:
        """`[B, G, L]`, from a value for each position of each row."""
        array: Tree = np.zeros(self._shape, dtype)
        for at, rows in self._rows.items():
            array[at][: self.episodes[at].length] = np.concatenate([of_row(row)[row.weights != 0] for row in rows])
        return array


def minibatches(groups: Sequence[Group], advantages: Advantages, batching: Batching) -> list[list[Row]]:
    """The rows of each of a step's updates."""
    numbered, size = list(enumerate(groups)), batching.minibatch_prompts
    updates = [_weighted_rows(numbered[i : i + size], advantages, batching) for i in range(0, len(groups), size)]
    return updates * batching.passes


def is_trained(episode: Episode, batching: Batching) -> bool:
    return not (episode.unscored or (batching.mask_truncated and episode.truncated))


def _weighted_rows(groups: Sequence[tuple[int, Group]], advantages: Advantages, batching: Batching) -> list[Row]:
    episodes = [(episode, b, g) for b, group in groups for g, episode in enumerate(group.episodes)]
    lengths = np.array([episode.length * is_trained(episode, batching) for episode, _, _ in episodes])
    written = np.arange(power_of_two(max(int(lengths.max()), batching.max_new_tokens))) < lengths[:, None]
    weights = np.asarray(kernels.loss_weights(written, average=batching.average, max_length=batching.max_new_tokens))
    rows = []
    for (episode, b, g), weight in zip(episodes, weights[:, 0], strict=True):
        rows += (own := episode_rows(episode, by_token(episode, advantages, b, g), weight) if weight else [])
        if advantages.targets is not None:
            _give_targets(own, np.asarray(advantages.targets[b, g]))
    return _merged(rows) if batching.compact else rows


def _give_targets(rows: Sequence[Row], targets: np.ndarray) -> None:
    """`targets` are for the sampled tokens of one episode's rows, in order."""
    for row in rows:
        sampled, row.head_targets = np.flatnonzero(row.weights), np.zeros(len(row.tokens), np.float32)
        row.head_targets[sampled], targets = np.split(targets, [len(sampled)])


def _merged(rows: Sequence[Row]) -> list[Row]:
    """Rows that differ only in their weights become one. The update sums, so it gets the same from fewer tokens."""
    distinct, by_text = list[Row](), dict[tuple[bytes, ...], list[Row]]()
    for row in rows:
        parts = row.prompt, row.tokens, row.scored_tokens, row.weights != 0, np.array(row.scripted)
        alike = by_text.setdefault(tuple(x.tobytes() for x in (*parts, row.head_targets) if x is not None), [])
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


def episode_rows(episode: Episode, advantages: Sequence[np.ndarray] = (), weight: float = 1.0) -> list[Row]:
    """Turns merge into one row while each context extends the last. `advantages` are for each turn's tokens."""
    rows: list[Row] = []
    so_far = np.zeros(0, np.int32)
    for t, turn in enumerate(episode.turns):
        reply, ones = turn.reply, np.trim_zeros(turn.reply.sampled.astype(np.float32), "b")  # without a last tag
        tokens, drawn, end = reply.token_ids[: len(ones)], reply.drawn, len(ones)
        own, routes = (
            advantages[t][:end] if advantages else 0 * ones,
            None if reply.routes is None else reply.routes[:end],
        )
        new = Row(turn.context, episode.scripted, tokens, reply.logprobs[:end], own, ones * weight, routes)
        new.targets = None if drawn is None else np.where(ones, drawn[:end], tokens)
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


def pack(rows: Sequence[Row], batching: Batching, shards: int) -> Iterator[tuple[Batch, int, list[list[Row]]]]:
    """Micro-batches of a few shapes, on the host.

    Each comes with the positions that its continuations need end to end, and with its rows as they lie in it.
    """
    sizes = functools.partial(_sizes, batching=batching)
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


def kept_positions(batch: Batch, packed: int, shards: int) -> int | None:
    """The positions that a shard's continuations need without padding, if that saves enough to be worth a shape."""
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


def _sizes(pieces: Sequence[list[Row]], batching: Batching) -> tuple[int, int]:
    """The positions that these pieces need for a prompt, and for its continuations."""
    positions = bucket(max(sum(len(row.tokens) for row in piece) for piece in pieces))
    coarse = batching.few_shapes or (batching.compact and positions < _SHORT)
    return max(prompt_bucket(piece[0].prompt) for piece in pieces), power_of_two(positions) if coarse else positions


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
    fields = {name: name for name in ("own_logprobs", "routes", "teacher_logprobs", "head_targets")}
    swapped = {"targets": "scored_tokens"} if any(row.targets is not None for piece in pieces for row in piece) else {}
    return batch._replace(**{name: _optional(pieces, of, shape) for name, of in (fields | swapped).items()})


def _optional(pieces: Sequence[list[Row]], field: str, shape: tuple[int, ...]) -> Tree:
    """A field that rows may lack: 0 for those that do, and None if all do."""
    result = None
    for b, piece in enumerate(pieces):
        for g, row in enumerate(piece):
            if (own := getattr(row, field)) is not None:
                result = np.zeros(shape + own.shape[1:], own.dtype) if result is None else result
                result[b, g, : len(own)] = own
    return result
