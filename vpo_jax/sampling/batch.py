"""A continuous batch: requests come in as rows fall free, and the host drives the compiled functions."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import on, place
from vpo_jax.sampling import cache, decoding
from vpo_jax.sampling.draw import Distribution, Drawn
from vpo_jax.sampling.forms import Forms, FormState
from vpo_jax.sampling.layout import STEPS, Layout
from vpo_jax.sampling.padding import coarse_bucket, pad_prompts, power_of_two, round_up
from vpo_jax.sampling.protocol import Request
from vpo_jax.sampling.scheduler import Generation, Shard
from vpo_jax.types import Tree

_ADDED_AT_ONCE = 32  # tokens of an observation, or twice a reply if that is less


class Batch:
    """Groups of requests on the devices. `policy` computes their prompts, and `weights` is its form for decoding."""

    def __init__(
        self, policy: Policy, weights: Policy, groups: list[list[Request]], layout: Layout, forms: Forms | None = None
    ) -> None:
        self.held: dict[int, Generation] = {}  # the chats that wait to be extended, by request id
        self.outgrown: dict[Generation, Request] = {}  # those that wait for `grow`
        self._policy, self._weights, self._layout, self._forms = policy, weights, layout, forms
        self._waiting = collections.deque(groups)  # for their prefill
        self._shards = [Shard(layout) for _ in range(policy.spec.mesh.shape["fsdp"])]
        self._prompts: Tree = None  # their keys and values, and their states
        self._cache: Tree = {}  # the pages, and the rows' states
        self._rows, self._pages, self._width = layout.rows[0], 0, layout.longest  # R, N and M

    @property
    def running(self) -> list[Generation]:
        return [x for _, x in self._running()]

    def decode(
        self, distribution: Distribution, stops: np.ndarray, limit: int, steps: int = STEPS
    ) -> Iterator[list[Generation]]:
        """Yields the replies that each call of the device ends, until none is live and no request can get a row."""
        layout, limit = self._layout, self._forms.longest if self._forms else limit
        *options, guide = self._everywhere((distribution, stops, np.int32(limit), self._forms and self._forms.guide))
        while self._admit():
            together = self._forms.width if self._forms and self._most_wait(self._forms) else 0
            ahead = max(layout.ahead, together)
            for shard in () if layout.chats else self._shards:
                shard.make_room(ahead, limit)
            self._fit([[shard.pages_for(x, ahead, limit) for x in shard.running] for shard in self._shards])
            if self._forms and together:
                self._feed_form(self._forms, distribution)
                continue
            tables, rows, until = self._everywhere((*self._tables(), self._until(steps)))
            self._cache, *results = decoding.decode(
                self._weights, self._prompts, self._cache, tables, rows, *options, until, guide
            )
            finished = self._record(*jax.device_get(results))
            for x in finished:
                if self._forms and x.form_state:  # No draw follows the form's last text, so the model need not read it.
                    self._write(x, self._forms.text_at(x.form_state), distribution)
            if layout.chats:
                self.held |= {x.request.id: x for x in finished}
            else:
                self._release(finished)
            yield finished

    def extend(self, requests: Sequence[Request], kept: Collection[int], limit: int) -> None:
        """Appends what these held chats have gained. Any other that is not `kept` has ended, and leaves the batch."""
        self.outgrown |= {self.held.pop(request.id): request for request in requests}
        self._release([self.held.pop(number) for number in sorted(self.held.keys() - set(kept))])
        self._resume(self._width if self._layout.fixed else math.inf, limit)

    def grow(self, limit: int) -> None:
        """Makes room for the outgrown chats. It is for when no other can go on, which timing has no say in."""
        self._resume(math.inf, limit)

    def _resume(self, most: float, limit: int) -> None:
        """Extends the chats that then need at most so many pages."""
        needs = {x: len(request.prompt) - 1 - x.prompt_length + limit for x, request in self.outgrown.items()}
        pages = {x: count for x, tokens in needs.items() if (count := -(-tokens // self._layout.page)) <= most}
        for chat in pages:
            chat.begin(self.outgrown.pop(chat))
        if pages:
            self._fit([[pages.get(x, len(x.pages)) for x in shard.running] for shard in self._shards])
            added = {x: x.request.prompt[x.prompt_length + x.filled : -1] for x in pages}
            self._append(added, min(2 * limit, _ADDED_AT_ONCE))

    def _append(self, added: dict[Generation, np.ndarray], width: int) -> None:
        """Puts tokens into the running requests' pages, `width` of each at a time."""
        tokens = np.zeros((len(self._shards) * self._rows, round_up(max(map(len, added.values())), width)), np.int32)
        counts = np.zeros(len(tokens), np.int32)
        for row, chat in self._running():
            if chat in added:
                tokens[row, : len(added[chat])], counts[row] = added[chat], len(added[chat])
        for start in range(0, tokens.shape[1], width):
            inputs = self._everywhere(
                (*self._tables(), tokens[:, start : start + width], np.clip(counts - start, 0, width))
            )
            self._cache = decoding.extend(self._weights, self._prompts, self._cache, *inputs)
            for chat, ids in added.items():
                chat.filled += len(ids[start : start + width])

    def _most_wait(self, forms: Forms) -> bool:
        states = FormState(*np.array([self._state_of(forms, x) for x in self.running]).T)
        return bool(forms.guide.most_wait(states, np.array([x.live for x in self.running])))

    def _feed_form(self, forms: Forms, distribution: Distribution) -> None:
        """Each row that is at the sampler's text gets it in one call. Its last token is fed by the next step."""
        added = {}
        for x in self.running:
            text = forms.text_at(state := self._state_of(forms, x))[: forms.width * x.live]
            added[x] = np.r_[x.last, text][:-1]
            if len(text):
                self._write(x, text, distribution)
                x.form_state = FormState(state.cursor + len(text), cut=state.cut)
        self._append(added, forms.width)

    def _write(self, generation: Generation, text: Tree, distribution: Distribution) -> None:
        """Adds the sampler's own tokens to a reply."""
        if len(text):
            nothing = decoding.no_draws(self._policy.spec, distribution, True, text.shape, np.zeros)
            generation.draws.append(nothing._replace(tokens=text, chosen=0 * text - 1))
            generation.length += len(text)

    @staticmethod
    def _state_of(forms: Forms, generation: Generation) -> FormState:
        return generation.form_state or FormState(forms.starts[generation.request.form])

    def _admit(self) -> bool:
        """Gives the free rows to the next requests. Returns whether any row is live."""
        while self._waiting and any(map(self._wants_prompts, self._shards)):
            self._prefill()
        for shard in self._shards:
            shard.admit()
        return any(x.live for _, x in self._running())

    def _wants_prompts(self, shard: Shard) -> bool:
        worthwhile = min(self._layout.prefilled, -(-len(self._waiting) // len(self._shards)))
        return len(shard.running) + len(shard.ready) < shard.limit and len(shard.free_prompts()) >= worthwhile

    def _prefill(self) -> None:
        """Computes the next few prompts, dealt out to the shards that have space, the emptiest first."""
        layout, spec = self._layout, self._policy.spec
        free = [shard.free_prompts() for shard in self._shards]
        order = sorted(range(len(free)), key=lambda shard: -len(free[shard]))
        prompts = [np.zeros(1, np.int32)] * (len(free) * layout.prefilled)
        indices = np.full(len(prompts), layout.prompts, np.int32)
        for turn, shard in itertools.product(range(layout.prefilled), order):
            if self._waiting and turn < len(free[shard]):
                group, row = self._waiting.popleft(), shard * layout.prefilled + turn
                prompts[row], indices[row] = group[0].prompt, free[shard][turn]
                self._shards[shard].add(group, free[shard][turn])
        padded: Tree = pad_prompts(prompts, len(prompts))
        tokens, lengths, _ = padded
        if layout.prefilled == layout.prompts or not spec.on_cpu:  # Then fewer shapes are worth more than padding.
            tokens = np.pad(
                tokens, [(0, 0), (0, min(coarse_bucket(tokens.shape[1]), layout.positions) - tokens.shape[1])]
            )
        computed = decoding.prefill(self._policy, *place((tokens, lengths), on(spec.mesh, "fsdp")))
        if self._prompts is None and layout.prefilled == layout.prompts and not layout.per_layer:
            self._prompts = computed
            return
        self._prompts = self._prompts or _zeros(self._shapes(layout.prompts, layout.positions, layout.prompts))
        self._prompts = jax.block_until_ready(cache.store(spec, self._prompts, computed, self._everywhere(indices)))

    def _release(self, ended: list[Generation]) -> None:
        for shard in self._shards:
            shard.finish(set(ended))

    def _running(self) -> Iterator[tuple[int, Generation]]:
        """Each with its row in the whole batch."""
        for index, shard in enumerate(self._shards):
            yield from enumerate(shard.running, index * self._rows)

    def _until(self, steps: int) -> decoding.Until:
        """When the host has something to do: to admit requests, or to shrink the batch."""
        total = on_a_shard = 0
        if not self._layout.chats and (self._waiting or any(shard.ready for shard in self._shards)):
            running = sum(len(shard.running) for shard in self._shards)
            total = running - max(running // 16, 1)
        elif not self._layout.chats:
            on_a_shard = max((size for size in self._layout.rows if size < self._rows), default=0)
        return decoding.Until(np.int32(total), np.int32(on_a_shard), np.int32(steps))

    def _fit(self, counts: list[list[int]]) -> None:
        """Chooses the shapes of the next call, and gives each shard's running requests these numbers of pages."""
        layout, rows, needed = self._layout, self._rows, max(map(sum, counts))
        coming = max(min(x.limit, len(x.running) + len(x.ready) + x.limit * bool(self._waiting)) for x in self._shards)
        self._rows = min(size for size in layout.rows if size >= coming)
        while self._width < max(itertools.chain(*counts)):
            self._width *= 2
        pages = self._pages
        if layout.fixed:
            pages = self._rows * self._width
        elif not layout.reads_all:
            pages = max(pages, layout.pages) if needed <= max(pages, layout.pages) else needed * 5 // 4
        elif needed > pages or self._rows != rows:
            pages = self._rows * power_of_two(-(-needed // self._rows))
            pages = pages if layout.chats else min(pages, layout.pages)
        if pages != self._pages:
            self._resize(pages)
        for shard, own in zip(self._shards, counts, strict=True):
            shard.allocate(own)
        if self._policy.spec.architecture.linear:
            self._seat(moved=self._rows != rows)

    def _resize(self, pages: int) -> None:
        kept = self._everywhere(np.array([page for shard in self._shards for page in shard.renumber(pages)], np.int32))
        if self._pages:
            resize = functools.partial(cache.take_pages, self._policy.spec, kept=kept)
            self._cache |= _replace(resize, cache.pages_of(self._cache))
        else:
            self._cache = _zeros(self._shapes(pages, self._layout.page, self._rows))
        self._pages = pages

    def _seat(self, *, moved: bool) -> None:
        """Puts each running request's state into its row, so that no token step has to look for it."""
        sources = np.array([shard.seat(self._rows) for shard in self._shards], np.int32)
        if moved or (sources != np.arange(self._rows)).any():
            seat = functools.partial(cache.take_states, self._policy.spec, sources=self._everywhere(sources.ravel()))
            self._cache |= _replace(seat, cache.states_of(self._cache), cache.states_of(self._prompts))

    def _tables(self) -> tuple[decoding.Tables, decoding.Rows]:
        layout = self._layout
        tables, rows = decoding.blank(layout, len(self._shards), self._rows, self._pages, self._width)
        for row, x in self._running():
            shard, own = divmod(row, self._rows)
            rows.live[row], rows.last[row], rows.filled[row], rows.lengths[row] = x.live, x.last, x.filled, x.length
            tables.slots[row], tables.seeds[row], tables.pages[row, : len(x.pages)] = x.slot, x.request.seed, x.pages
            tables.prompt_lengths[row] = x.prompt_length
            tables.slot_rows[shard * layout.prompts + x.slot // layout.group, x.slot % layout.group] = own
            for number, page in enumerate(x.pages):
                tables.page_rows[shard * self._pages + page] = own, number * layout.page
        if self._forms:
            states = np.zeros((len(FormState._fields), len(rows.live)), np.int32)
            for row, x in self._running():
                states[:, row] = self._state_of(self._forms, x)
            rows = rows._replace(form_state=FormState(*states))
        return tables, rows

    def _record(self, rows: Tree, draws: Tree) -> list[Generation]:
        """Takes in the results of `decode`. Returns the requests whose replies have ended."""
        finished = []
        for row, x in self._running():
            x.form_state = rows.form_state and FormState._make(field[row] for field in rows.form_state)
            if count := int(rows.lengths[row]) - x.length:
                steps = np.flatnonzero(draws.tokens[:, row] >= 0)[:count]  # in which it did not wait
                x.draws.append(Drawn._make(None if field is None else field[steps, row] for field in draws))
                x.live, x.length, x.filled = bool(rows.live[row]), x.length + count, x.filled + count
                finished += [] if x.live else [x]
        return finished

    def _shapes(self, count: int, tokens: int, states: int) -> Tree:
        return cache.abstract(self._policy.spec, count, tokens, states, per_layer=self._layout.per_layer)

    def _everywhere(self, tree: Tree) -> Tree:
        return place(tree, on(self._policy.spec.mesh))


def _zeros(shapes: Tree) -> Tree:
    return jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype, device=like.sharding), shapes)


def _replace(function: Callable[..., jax.Array], arrays: Tree, *others: Tree) -> Tree:
    """Maps over the arrays and frees each in turn, so that the old and the new are never held whole together."""

    def one(array: jax.Array, *rest: jax.Array) -> jax.Array:
        new: jax.Array = jax.block_until_ready(function(array, *rest))
        array.delete()
        return new

    return jax.tree.map(one, arrays, *others)
