"""The sampler's compiled functions: prefill each prompt once, then decode the rows that are still going.

A shard holds B prompts, each with G slots, and N pages of S tokens. Each of its R rows has one of the slots, and up to
M pages for its own keys and values. Attention treats every page as a small prompt and joins the softmaxes, so any
kernel serves, and no page is copied. Leading axes run through all shards; the numbers in the tables count within one.

Linear attention has no pages. It has a state for each prompt, and one for each row, which starts as its prompt's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from vpo_jax.model import backends, linear_attention
from vpo_jax.model.attention import HIDDEN, Partial, join, partial_attention
from vpo_jax.model.decoder import Decoded, Memory, ModelSpec
from vpo_jax.model.layers import Mixers
from vpo_jax.model.policy import Policy, decoder_of
from vpo_jax.model.sharding import on, per_device
from vpo_jax.sampling import layout
from vpo_jax.sampling.cache import BY_SHARD, axes, constrain, pages_of, take
from vpo_jax.sampling.draw import Distribution, Drawn, draw
from vpo_jax.sampling.forms import FormState, Guide
from vpo_jax.types import Tree


class Tables(NamedTuple):
    """What belongs to which row, for the length of one call."""

    seeds: Tree  # [R, 2]
    prompt_lengths: Tree  # [R]
    slots: Tree  # [R]: prompt × G + rollout
    pages: Tree  # [R, M]: in order; N for none
    slot_rows: Tree  # [B, G]: the row in each slot; R for none
    page_rows: Tree  # [N, 2]: each page's row, likewise, and how many of that row's tokens come before it


class Rows(NamedTuple):
    """What changes from token to token."""

    live: Tree  # [R]: its reply is still going
    last: Tree  # [R]: the token to feed next
    filled: Tree  # [R]: tokens in its pages
    lengths: Tree  # [R]: tokens in its reply
    form_state: FormState | None = None  # [R] each, if replies fill in forms


class Until(NamedTuple):
    """Decoding pauses once no more rows than this are live: in all, or on every shard."""

    total: Tree
    on_a_shard: Tree
    steps: Tree = np.int32(layout.STEPS)  # Decoding also pauses after this many tokens.


def blank(shapes: layout.Layout, shards: int, rows: int, pages: int, width: int) -> tuple[Tables, Rows]:
    """Host arrays for shards with R `rows`, N `pages` and M `width`, none of them in use."""
    zeros = functools.partial(np.zeros, shards * rows, np.int32)
    tables = Tables(
        np.zeros((shards * rows, 2), np.uint32),
        zeros(),
        zeros(),
        np.full((shards * rows, width), pages, np.int32),
        np.full((shards * shapes.prompts, shapes.group), rows, np.int32),
        np.full((shards * pages, 2), (rows, 0), np.int32),
    )
    return tables, Rows(zeros() > 0, zeros(), zeros(), zeros())


def no_draws(spec: ModelSpec, distribution: Distribution, guided: bool, shape: tuple[int, ...], zeros: Tree) -> Drawn:
    """`zeros` in each field that `decode` fills."""
    ids, numbers = zeros(shape, np.int32), zeros(shape, np.float32)
    draws = Drawn(ids, numbers, numbers, numbers if distribution.confidence else None, chosen=ids if guided else None)
    if top := distribution.top_logprobs:
        draws = draws._replace(top_ids=zeros((*shape, top), np.int32), top_logprobs=zeros((*shape, top), np.float32))
    sparse = sum(block.sparse for block in spec.architecture.blocks)
    return draws._replace(routes=zeros((*shape, sparse), np.uint16)) if sparse else draws


@jax.jit
def prefill(policy: Policy, tokens: jax.Array, lengths: jax.Array) -> Memory:
    """The cache of prompts `[B, P]` with `lengths` `[B]`, which are padded on the right."""
    spec = policy.spec
    recur = functools.partial(linear_attention.advance, spec, lengths)
    mixers = Mixers(lambda q, k, v, _, window: backends.causal_attention(spec, q, k, v, window), recur)
    memory = decoder_of(policy)(tokens, jnp.arange(tokens.shape[1]), mixers).memory
    return constrain(spec, memory | jax.tree.map(lambda x: x.swapaxes(2, 3), pages_of(memory)))


@functools.partial(jax.jit, donate_argnames="cache")
def decode(
    policy: Policy,
    prompts: Memory,
    cache: Memory,
    tables: Tables,
    rows: Rows,
    distribution: Distribution,
    stops: jax.Array,
    limit: jax.Array,
    until: Until,
    guide: Guide | None = None,
) -> tuple[Memory, Rows, Drawn]:
    """Samples `until` few rows are live, most wait in their forms, or one's pages are full.

    `stops` `[V]` marks the ids that end a reply, and none gets over `limit` tokens. The draws are `[STEPS, R]`.
    """
    decoder, mesh = decoder_of(policy), policy.spec.mesh
    keys, shards = jax.random.wrap_key_data(tables.seeds, impl="threefry2x32"), mesh.shape["fsdp"]
    room = (tables.pages < len(tables.page_rows) // shards).sum(1) * _page_size(cache)
    State = tuple[jax.Array, Memory, Rows, Drawn]

    def going(state: State) -> jax.Array:
        t, _, rows, _ = state
        live = rows.live.reshape(shards, -1).sum(1)
        many = (live.sum() > until.total) & (live.max() > until.on_a_shard)
        if guide is not None and rows.form_state is not None:
            many &= ~guide.most_wait(rows.form_state, rows.live)
        return jnp.logical_and(
            (t < jnp.minimum(until.steps, layout.STEPS)) & many, ~(rows.live & (rows.filled == room)).any()
        )

    def step(state: State) -> State:
        t, cache, rows, draws = state
        moves = rows.live if guide is None or rows.form_state is None else rows.live & ~guide.waits(rows.form_state)
        fed = rows._replace(live=moves), rows.last[:, None], moves.astype(int)
        hidden, cache, routes = _feed(policy, prompts, cache, tables, *fed)
        drawn = draw(jax.vmap(jax.random.fold_in)(keys, rows.lengths), decoder.logits(hidden[:, 0]), distribution)
        drawn = drawn._replace(routes=None if routes is None else routes[:, 0])
        form_state, goes_on = rows.form_state, ~stops[drawn.tokens] & (rows.lengths + 1 < limit)
        if guide is not None and form_state is not None:
            form_state, drawn, goes_on = guide.follow(form_state, drawn, stops)
            form_state = jax.tree.map(functools.partial(jnp.where, rows.live), form_state, rows.form_state)
        rows = Rows(
            live=rows.live & goes_on,
            last=jnp.where(moves, drawn.tokens, rows.last),
            filled=rows.filled + moves,
            lengths=rows.lengths + moves,
            form_state=form_state,
        )
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=t, axis=0)
        return t + 1, cache, rows, jax.tree.map(write, draws, drawn)

    draws = no_draws(policy.spec, distribution, guide is not None, (layout.STEPS, len(keys)), jnp.zeros)
    _, cache, rows, draws = jax.lax.while_loop(going, step, (jnp.int32(0), cache, rows, draws))
    rows, draws = jax.lax.with_sharding_constraint((rows, draws), on(mesh))  # Every host reads them.
    return constrain(policy.spec, cache), rows, draws


@functools.partial(jax.jit, donate_argnames="cache")
def extend(
    policy: Policy, prompts: Memory, cache: Memory, tables: Tables, rows: Rows, tokens: jax.Array, counts: jax.Array
) -> Memory:
    """Appends the first `counts` `[R]` of `tokens` `[R, T]` to the rows. Nothing earlier is computed again."""
    return _feed(policy, prompts, cache, tables, rows, tokens, counts).memory


def _feed(
    policy: Policy, prompts: Memory, cache: Memory, tables: Tables, rows: Rows, tokens: jax.Array, counts: jax.Array
) -> Decoded:
    """Runs `tokens` `[R, T]` through the decoder. The memory that it returns is the whole new cache."""
    spec, page = policy.spec, _page_size(cache)
    positions, heads = rows.filled[:, None] + jnp.arange(tokens.shape[1]), backends.by_head(spec, 2)
    lengths = per_device(spec.mesh, functools.partial(_lengths, page), BY_SHARD, BY_SHARD)(tables, rows)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, memory: Tree, window: int | None) -> Tree:
        longest = memory[0][0].shape[-2] + tables.pages.shape[1] * page
        own = functools.partial(_attend, spec, window if window and window < longest else None)
        inputs = *[BY_SHARD] * 3, *[heads] * 3, axes(spec, 4)
        return per_device(spec.mesh, own, inputs, heads)(tables, lengths, rows.filled, q, k, v, memory)

    mixers = Mixers(attend, functools.partial(linear_attention.advance, spec, counts))
    memory = cache | {name: (prompts[name], pages) for name, pages in pages_of(cache).items()}
    hidden, new, routes = decoder_of(policy)(tokens, tables.prompt_lengths[:, None] + positions, mixers, memory)
    # A NaN would spoil a page for its later owners. Asking also puts the writes after all reads, and so in place.
    wanted = rows.live[:, None] & ~jnp.isnan(hidden).any(-1)
    targets = per_device(spec.mesh, functools.partial(_targets, page), BY_SHARD, BY_SHARD)(tables, positions, wanted)

    def write(array: jax.Array, x: jax.Array) -> Tree:
        split, new_axes = axes(spec, array.ndim), PartitionSpec(*[None] * (array.ndim - 4), *heads)
        return per_device(spec.mesh, _write, (split, new_axes, BY_SHARD), split)(array, x, targets)

    return Decoded(hidden, constrain(spec, new | jax.tree.map(write, pages_of(cache), pages_of(new))), routes)


def _page_size(cache: Memory) -> int:
    """Without attention, no page fills up."""
    return next((int(x.shape[-2]) for x in jax.tree.leaves(pages_of(cache))), 2**16)


def _lengths(page: int, tables: Tables, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """The tokens to read in each prompt and each page. What no live row owns is empty, and a fused kernel skips it."""
    read = functools.partial(jnp.take, mode="fill", fill_value=0)
    in_pages = read(rows.filled * rows.live, tables.page_rows[:, 0]) - tables.page_rows[:, 1]
    return read(tables.prompt_lengths * rows.live, tables.slot_rows).max(1), jnp.clip(in_pages, 0, page)


def _targets(page: int, tables: Tables, positions: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The page and the offset of each of `positions` `[R, T]`. Those that are not `wanted` get pages out of range."""
    none = len(tables.page_rows)
    pages = jnp.take_along_axis(tables.pages, positions // page, 1, mode="fill", fill_value=none)
    return jnp.where(
        wanted & (pages < none), pages, none + jnp.arange(positions.size).reshape(positions.shape)
    ), positions % page


@jax.jit  # Every layer is then traced once.
def _write(array: jax.Array, new: jax.Array, targets: tuple[jax.Array, jax.Array]) -> jax.Array:
    *layers, _, heads, _ = jnp.indices((*array.shape[:-4], 1, array.shape[-3], 1), sparse=True)
    where = *layers, targets[0][:, None], heads, targets[1][:, None]  # Indexed in order, the array is not copied.
    return array.at[where].set(new.swapaxes(-2, -3), mode="drop", unique_indices=True)


def _attend(
    spec: ModelSpec,
    window: int | None,
    tables: Tables,
    lengths: tuple[jax.Array, jax.Array],
    filled: jax.Array,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    memory: Tree,
) -> jax.Array:
    """New tokens `[R, T, heads, d]` on their prompt, their row's pages and each other: three softmaxes, joined."""
    (count, length, kv_heads, dim), kernel = k.shape, backends.prefix_kernel(spec, window)
    grouped = q.reshape(count, length, kv_heads, -1, dim).swapaxes(1, 2).reshape(count, kv_heads, -1, dim)
    group, causal = grouped.shape[2] // length, jnp.tri(length, dtype=bool)
    in_prompt = in_page = None  # the first key that each query sees
    if window:
        firsts = jnp.repeat(filled[:, None] + jnp.arange(length) - window + 1, group, axis=1)
        in_prompt = take(firsts + tables.prompt_lengths[:, None], tables.slot_rows).reshape(len(tables.slot_rows), -1)
        in_page = take(firsts, tables.page_rows[:, 0]) - tables.page_rows[:, 1:]
        causal &= ~jnp.tri(length, k=-window, dtype=bool)

    # All of a prompt's rows read its keys in one product.
    by_prompt = take(grouped, tables.slot_rows).swapaxes(1, 2)
    shared = kernel(by_prompt.reshape(*by_prompt.shape[:2], -1, dim), *memory[0], lengths[0], in_prompt)

    def by_row(x: jax.Array) -> jax.Array:
        x = x.reshape(*by_prompt.shape[:4], -1).swapaxes(1, 2)
        return take(x.reshape(-1, *x.shape[2:]), tables.slots)

    by_page = kernel(take(grouped, tables.page_rows[:, 0]), *memory[1], lengths[1], in_page)
    peaks, totals, mixed = (take(x, tables.pages) for x in by_page)
    peaks = jnp.where((tables.pages < len(tables.page_rows))[..., None, None, None], peaks, HIDDEN)
    shares = jnp.exp(peaks - peaks.max(1, keepdims=True))
    own = Partial(peaks.max(1), (shares * totals).sum(1), (shares * mixed).sum(1))

    new = partial_attention(grouped, k.swapaxes(1, 2), v.swapaxes(1, 2), jnp.repeat(causal, group, axis=0)[None])
    joined = join(Partial(*map(by_row, shared)), own, new)
    return joined.astype(q.dtype).reshape(count, kv_heads, length, -1, dim).swapaxes(1, 2).reshape(q.shape)
