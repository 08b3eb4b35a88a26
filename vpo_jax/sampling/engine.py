"""The one sampler. It decodes on the policy's mesh, from the weights that are being trained."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from vpo_jax.config.plan import Sampling
from vpo_jax.model.decoding_weights import decoding_weights, give_back_memory
from vpo_jax.model.policy import Policy
from vpo_jax.sampling.batch import Batch
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Distribution, Drawn
from vpo_jax.sampling.forms import Forms
from vpo_jax.sampling.layout import STEPS, Layout, free_cache_tokens, lay_out
from vpo_jax.sampling.padding import coarse_bucket, power_of_two, prompt_bucket
from vpo_jax.sampling.protocol import Request
from vpo_jax.sampling.scheduler import Generation
from vpo_jax.types import Reply, Tree

_SMALL_BATCH = 32  # rows; a later, smaller batch is padded to this many
_FIRST_PAGES = 4  # of a chat on a CPU
_TAIL = 200  # the last tokens of a reply, over which its confidence is averaged


class Engine:
    """A `Sampler` for one rollout or one evaluation. It holds device memory only while it has work.

    Each size of batch is compiled. `usual` is the number of prompts, and of replies to each, that is worth its own
    size: by default those of the first requests. Other numbers are rounded up.
    """

    def __init__(self, policy: Policy, chat: Chat, sampling: Sampling, usual: tuple[int, int] | None = None) -> None:
        self._policy, self._chat, self._sampling, self._usual = policy, chat, sampling, usual
        self._queue: collections.deque[tuple[list[list[Request]], Layout, Forms | None]] = collections.deque()
        self._batch: Batch | None = None
        self._weights: Policy | None = None
        self._extensions: list[Request] = []
        self._kept: Collection[int] = ()
        self._latest: list[Generation] = []

    def submit(self, requests: Sequence[Request]) -> None:
        held = self._batch.held if self._batch else {}
        self._extensions += [request for request in requests if request.id in held]
        new = (request for request in requests if request.id not in held)
        groups = [list(group) for _, group in itertools.groupby(new, lambda request: request.group)]
        groups.sort(key=lambda group: -prompt_bucket(group[0].prompt))
        forms = Forms.of(self._chat, (x.form for group in groups for x in group), self._sampling.max_new_tokens)
        while groups:
            layout, count = self._lay_out(groups, forms), len(groups)
            if layout.reads_all and not (layout.chats or self._sampling.few_shapes):
                # Much shorter prompts would pay for the long ones' positions, and go in a later batch.
                alike = sum(2 * prompt_bucket(group[0].prompt) > layout.positions for group in groups)
                count = max(alike, layout.prompts * self._policy.spec.mesh.shape["fsdp"])
            self._queue.append((groups[:count], layout, forms))
            groups = groups[count:]

    def keep(self, ids: Collection[int]) -> None:
        self._kept = ids

    def results(self) -> Iterator[dict[int, Reply]]:
        limit, distribution = self._sampling.max_new_tokens, Distribution.of(self._sampling, self._chat.size)
        stops = _mark(self._chat.stop_ids, self._policy.spec.architecture.vocab_size)
        if self._batch:
            self._batch.extend(self._extensions, self._kept, limit)
        self._extensions, self._kept = [], ()
        while self._batch or self._queue:
            self._weights = self._weights or decoding_weights(self._policy)
            self._batch = self._batch or Batch(self._policy, self._weights, *self._queue.popleft())
            for finished in self._batch.decode(distribution, stops, limit, self._sampling.report_every or STEPS):
                self._latest = [*self._batch.running, *finished]
                yield {x.request.id: self._reply(x) for x in finished}
            if self._batch.held:
                return
            if self._batch.outgrown:
                self._batch.grow(limit)
            else:
                self._batch = None
        self._weights = None
        give_back_memory(self._policy.spec)

    def progress(self) -> dict[int, list[Drawn]]:
        """The draws so far, call by call, of the replies that are under way or that `results` has just given."""
        return {x.request.id: x.draws for x in self._latest}

    def _lay_out(self, groups: list[list[Request]], forms: Forms | None) -> Layout:
        size, first = max(map(len, groups)), groups[0][0]
        positions, few_shapes = prompt_bucket(first.prompt), self._sampling.few_shapes
        layout = lay_out(
            self._policy.spec,
            self._cache_tokens,
            count=self._padded(len(groups), size),
            group=size,
            positions=coarse_bucket(positions) if few_shapes else positions,
            room=first.reserve or (forms.longest if forms else self._sampling.max_new_tokens),
            chats=bool(first.reserve),
        )
        # Other shapes round otherwise, so those that a chat meets must not depend on how fast its tools answer.
        if layout.chats and self._policy.spec.on_cpu:
            pages = power_of_two(max(self._sampling.max_new_tokens // layout.page + 2, _FIRST_PAGES))
            layout = dataclasses.replace(layout, longest=max(min(layout.longest, pages), pages // 2), fixed=True)
        return dataclasses.replace(layout, rows=layout.rows[:1]) if few_shapes or layout.chats else layout

    @functools.cached_property
    def _cache_tokens(self) -> int:
        return free_cache_tokens(self._policy) if (given := self._sampling.cache_tokens) == "auto" else given

    def _padded(self, prompts: int, replies: int) -> int:
        count, size = self._usual = self._usual or (prompts, replies)
        if replies == size and count // 2 < prompts <= count:
            return count
        return max(power_of_two(prompts), min(count * size, _SMALL_BATCH) // replies)

    def _reply(self, generation: Generation) -> Reply:
        fields = zip(*generation.draws, strict=True)
        drawn: Tree = Drawn._make(None if calls[0] is None else np.concatenate(calls) for calls in fields)
        ids, chosen = drawn.tokens, drawn.chosen if generation.request.form else None
        own = slice(None) if chosen is None else chosen >= 0
        cut = generation.form_state.cut if generation.form_state else ids[-1] not in self._chat.stop_ids
        return Reply(
            text=self._chat.reply_text(ids),
            token_ids=ids,
            logprobs=drawn.logprobs,
            stop="length" if cut else "stop",
            entropy=float(drawn.entropies.sum()),
            confidence=float(drawn.confidences[own][-_TAIL:].mean()) if self._sampling.confidence else None,
            routes=drawn.routes,
            drawn=chosen,
        )


@functools.cache
def _mark(ids: tuple[int, ...], size: int) -> np.ndarray:
    return np.isin(np.arange(size), ids)
