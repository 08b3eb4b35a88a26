"""The one sampler. It decodes on the policy's mesh, from the weights that are being trained."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import on, place
from vpo_jax.sampling import decoding
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Distribution
from vpo_jax.sampling.padding import pad_prompts, power_of_two, prompt_bucket, round_up
from vpo_jax.sampling.protocol import Request, Sampling
from vpo_jax.types import Reply, Tree

_HALVINGS = 3  # The decode batch halves at most this often, since each size is compiled.
_FEWEST_ROWS = 4  # on a device; below this a step costs only the reading of the weights
_SMALL_BATCH = 32  # rows; a later, smaller batch is padded to this many
_FIRST_CAPACITY = 128  # A row's cache starts with room for at most this many tokens, and doubles.
_ADDED_AT_ONCE = 32  # tokens of an observation, or twice a reply if that is less
_TAIL = 200  # the last tokens of a reply, over which its confidence is averaged


class Engine:
    """A `Sampler` for one rollout or one evaluation. It holds device memory only while it has work.

    Each size of batch is compiled. `usual` is the number of prompts, and of replies to each, that is worth its own
    size: by default those of the first requests. Other numbers are rounded up.
    """

    def __init__(self, policy: Policy, chat: Chat, sampling: Sampling, usual: tuple[int, int] | None = None) -> None:
        self._policy, self._chat, self._sampling, self._usual = policy, chat, sampling, usual
        self._batches: collections.deque[tuple[list[list[Request]], int, int]] = collections.deque()
        self._open: Conversations | None = None
        self._held: dict[int, tuple[int, int]] = {}  # by request id: its slot in `_open`, and the tokens so far
        self._extensions: list[Request] = []

    def submit(self, requests: Sequence[Request]) -> None:
        self._extensions += [request for request in requests if request.id in self._held]
        new = (request for request in requests if request.id not in self._held)
        groups = [list(group) for _, group in itertools.groupby(new, lambda request: request.group)]
        if not groups:
            return
        groups.sort(key=lambda group: -prompt_bucket(group[0].prompt))
        first, replies = groups[0][0], max(map(len, groups))
        tokens = prompt_bucket(first.prompt) + replies * (first.reserve or self._sampling.max_new_tokens)
        shards = self._policy.spec.mesh.shape["fsdp"]
        size = batch_size(self._sampling, self._padded(len(groups), replies), tokens, shards)
        self._batches += ((groups[start : start + size], size, replies) for start in range(0, len(groups), size))

    def results(self) -> Iterator[dict[int, Reply]]:
        extensions, self._extensions = self._extensions, []
        if self._open and extensions:
            places = [self._held[request.id] for request in extensions]
            self._open.extend({slot: x.prompt[known:] for (slot, known), x in zip(places, extensions, strict=True)})
            yield from self._reply(self._open, {slot: x for (slot, _), x in zip(places, extensions, strict=True)})
            return
        self._open, self._held = None, {}
        while self._batches and not self._held:
            groups, size, replies = self._batches.popleft()
            prompts = [group[0].prompt for group in groups]
            self._open = Conversations(self._policy, self._chat, self._sampling, prompts, size, replies)
            slots = {b * replies + g: request for b, group in enumerate(groups) for g, request in enumerate(group)}
            yield from self._reply(self._open, slots)
            if not self._held:
                self._open = None

    def _reply(self, conversations: "Conversations", requests: Mapping[int, Request]) -> Iterator[dict[int, Reply]]:
        self._held, keep = {}, any(request.reserve for request in requests.values())
        for finished in conversations.reply({slot: x.seed for slot, x in requests.items()}, only=not keep):
            for slot, reply in finished.items() if keep else ():
                self._held[requests[slot].id] = slot, len(requests[slot].prompt) + len(reply.token_ids)
            yield {requests[slot].id: reply for slot, reply in finished.items()}

    def _padded(self, prompts: int, replies: int) -> int:
        count, size = self._usual = self._usual or (prompts, replies)
        if replies == size and count // 2 < prompts <= count:
            return count
        return max(power_of_two(prompts), min(count * size, _SMALL_BATCH) // replies)


class Conversations:
    """One batch on the devices: `group` conversations on each prompt, known by slot (prompt × group + rollout).

    Their keys and values are kept from one reply to the next.
    """

    def __init__(
        self, policy: Policy, chat: Chat, sampling: Sampling, prompts: Sequence[np.ndarray], size: int, group: int
    ) -> None:
        self._policy, self._chat, self._sampling, self._slots = policy, chat, sampling, size * group
        shards = policy.spec.mesh.shape["fsdp"]
        self._counts = [self._slots] if sampling.few_shapes else _row_counts(self._slots, shards)
        self._filled = np.zeros(self._slots, np.int32)  # tokens in each slot's cache
        padded = place(pad_prompts(prompts, size), on(policy.spec.mesh, "fsdp"))
        capacity = min(sampling.max_new_tokens, _FIRST_CAPACITY)
        self._shared, self._rows = decoding.prefill(policy, padded, group=group, capacity=capacity)

    def extend(self, added: Mapping[int, np.ndarray]) -> None:
        """Appends ids to these slots' conversations. The others have ended, and leave the batch."""
        live = np.isin(np.arange(self._slots), list(added))
        width = min(2 * self._sampling.max_new_tokens, _ADDED_AT_ONCE)
        longest = round_up(max(map(len, added.values())), width)
        tokens, counts = np.zeros((self._slots, longest), np.int32), np.zeros(self._slots, np.int32)
        for slot, ids in added.items():
            tokens[slot, : len(ids)], counts[slot] = ids, len(ids)
        self._fit(live, room=longest + self._sampling.max_new_tokens, shrink=True)
        for start in range(0, longest, width):
            part = tokens[:, start : start + width], np.clip(counts - start, 0, width)
            self._rows = decoding.listen(self._policy, self._shared, self._rows, *self._everywhere(part))
        self._filled += counts

    def reply(self, seeds: Mapping[int, np.ndarray], *, only: bool) -> Iterator[dict[int, Reply]]:
        """Samples a reply in each of these slots. If it is the `only` one, a row leaves the batch when it finishes."""
        sampling, all_seeds = self._sampling, np.zeros((self._slots, 2), np.uint32)
        all_seeds[list(seeds)] = list(seeds.values())
        stops = _mark(self._chat.stop_ids, self._policy.spec.architecture.vocab_size)
        written = blank_replies(np.isin(np.arange(self._slots), list(seeds)), sampling.max_new_tokens)
        if sampling.confidence:
            written = written._replace(confidences=np.zeros_like(written.logprobs))
        distribution = distribution_of(sampling, self._chat.size)
        while (live := written.live).any():
            self._fit(live, room=int(written.lengths.max()) + 1, shrink=only)
            until = max(count for count in [0, *self._counts] if count < len(self._rows.slots)) if only else 0
            inputs = self._everywhere((written, all_seeds, stops, np.int32(until)))
            self._rows, written = decoding.decode(
                self._policy, self._shared, self._rows, *inputs, distribution=distribution, in_step=only
            )
            written = jax.device_get(written)
            yield {slot: self._read(written, slot) for slot in np.flatnonzero(live & ~written.live).tolist()}
        self._filled += written.lengths

    def _read(self, written: Tree, slot: int) -> Reply:
        own = slot, slice(written.lengths[slot])
        ids, entropy = written.tokens[own], float(written.entropies[slot])
        confidence = None if written.confidences is None else float(written.confidences[own][-_TAIL:].mean())
        ended = ids[-1] in self._chat.stop_ids
        text = self._chat.reply_text(ids)
        return Reply(text, ids, written.logprobs[own], "stop" if ended else "length", entropy, confidence)

    def _fit(self, live: np.ndarray, *, room: int, shrink: bool) -> None:
        """Drops finished rows if a smaller size holds the rest, and makes room for more tokens."""
        _, count, _, capacity, _ = shape = self._rows.cache[0].shape
        if shrink:
            count = min(size for size in self._counts if size >= live.sum())
        while capacity < self._filled[live].max() + room:
            limit = self._sampling.max_new_tokens
            capacity = min(2 * capacity, limit) if capacity < limit else max(2 * capacity, _FIRST_CAPACITY // 2)
        if (count, capacity) != (shape[1], shape[3]):
            live = self._everywhere(live)
            self._rows = decoding.resize(self._policy, self._rows, live, count=count, capacity=capacity)

    def _everywhere(self, tree: Tree) -> Tree:
        return place(tree, on(self._policy.spec.mesh))


def distribution_of(sampling: Sampling, vocabulary: int) -> Distribution:
    return Distribution(Softmax(sampling.temperature, vocabulary), sampling.top_k, sampling.top_p, sampling.confidence)


def batch_size(sampling: Sampling, count: int, tokens: int, shards: int) -> int:
    """Even shares of `count` prompts, as large as the cache allows at `tokens` for each."""
    maximum = shards * max(sampling.cache_tokens // tokens, 1)
    return round_up(-(-count // -(-count // maximum)), shards)


def blank_replies(live: np.ndarray, length: int) -> Tree:
    """Host arrays for replies that have not begun."""
    ids: Tree = np.zeros((len(live), length), np.int32)
    floats: Tree = np.zeros((len(live), length), np.float32)
    return decoding.Written(live, ids, floats, floats[:, 0], ids[:, 0])  # type: ignore[arg-type]


def _row_counts(rows: int, shards: int) -> list[int]:
    """The sizes that the decode batch may have."""
    halves = (round_up(rows >> halvings, shards) for halvings in range(1, _HALVINGS + 1))
    return [rows, *(count for count in halves if count >= _FEWEST_ROWS * shards)]


@functools.cache
def _mark(ids: tuple[int, ...], size: int) -> np.ndarray:
    return np.isin(np.arange(size), ids)
