"""Taking the padding out of a micro-batch, so that only attention, which needs the rows, pays for it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from vpo_jax.model.layers import Mixers
from vpo_jax.model.linear_attention import Filters, Signals
from vpo_jax.types import Tree


class Unpadding(NamedTuple):
    """Between rows `[B, T]` and one line of K positions for each of S shards. An index out of range stands for none."""

    sources: jax.Array  # [S, K]: for each position of a line, its position in that shard's rows laid end to end
    targets: jax.Array  # [B, T]: the reverse

    @classmethod
    def of(cls, real: jax.Array, shards: int, kept: int) -> Self:
        """`real` `[B, T]` marks the positions to keep: at most `kept` on a shard."""
        lines = real.reshape(shards, -1)
        sources = jax.vmap(lambda line: jnp.nonzero(line, size=kept, fill_value=len(line))[0])(lines)
        return cls(sources, jnp.where(lines, lines.cumsum(1) - 1, kept).reshape(real.shape))

    def after(self, split: int) -> "Unpadding":
        """For rows with `split` more positions in front. Those are all kept, and come first in a line."""
        (shards, _), (rows, length) = self.sources.shape, self.targets.shape
        first = jnp.arange(rows // shards * split)
        sources = first + first // split * length, self.sources + (self.sources // length + 1) * split
        targets = jnp.tile(first.reshape(-1, split), (shards, 1)), self.targets + len(first)
        return Unpadding(jnp.hstack([jnp.tile(sources[0], (shards, 1)), sources[1]]), jnp.hstack(targets))

    def unpad(self, x: jax.Array) -> jax.Array:
        """From `[B, T, ...]` to `[S, K, ...]`."""
        return _move(x, self.sources, self.targets)

    def pad(self, x: jax.Array) -> jax.Array:
        """From `[S, K, ...]` to `[B, T, ...]`, with 0 on the padding."""
        return _move(x, self.targets, self.sources)

    def around(self, mixers: Mixers) -> Mixers:
        """Mixers for lines, from those for rows."""

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, memory: Tree, window: int | None) -> jax.Array:
            return self.unpad(mixers.attend(self.pad(q), self.pad(k), self.pad(v), memory, window))

        def recur(signals: Signals, filters: Filters, memory: Tree) -> Tree:
            mixed, state = mixers.recur(jax.tree.map(self.pad, signals), filters, memory)
            return self.unpad(mixed), state

        return Mixers(attend, recur)


def _gather(x: jax.Array, positions: jax.Array, back: jax.Array) -> jax.Array:
    shards = min(len(positions), len(back))
    lines = x.reshape(shards, -1, *x.shape[2:]), positions.reshape(shards, -1)
    taken = jax.vmap(lambda line, own: jnp.take(line, own, axis=0, mode="fill", fill_value=0))(*lines)
    return taken.reshape(*positions.shape, *x.shape[2:])


# No position is taken twice, so the gradient is the gather back, where JAX would scatter.
_move = jax.custom_vjp(_gather)
_move.defvjp(
    lambda x, positions, back: (_gather(x, positions, back), (positions, back)),
    lambda both, change: (_gather(change, both[1], both[0]), None, None),
)
