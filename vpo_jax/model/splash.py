"""Attention on a TPU, for training and prefill, through JAX's splash kernel. No array of scores or masks is stored.

The kernel computes its mask from one number for each query. Here that number holds both the query's position and its
offset in its continuation, so the prompt is still computed once. Off a TPU the kernel runs in Pallas's interpreter,
which is slow and serves to check it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from vpo_jax.model import blocked
from vpo_jax.model.attention import Packing
from vpo_jax.model.spec import COSTLY
from vpo_jax.types import Tree

_BLOCK, _SHORT_BLOCK = 512, 128  # positions


class _Band(splash.CausalMask):
    """All that any packing lets a query see: the prompt, and the `longest` positions up to its own.

    Under a `window`, every prompt must end at `split`. A key's distance then does not depend on the prompt's length.

    The kernel skips the blocks outside it. `q_sequence` is then replaced by the packing's own.
    """

    def __init__(self, size: int, split: int, longest: int, window: int | None) -> None:
        super().__init__((size, size))
        self.bits = bits = (longest - 1).bit_length()

        def visible(query: Tree, key: Tree) -> Tree:
            position, offset = query >> bits, query & (1 << bits) - 1
            if not window:
                return (key <= position) & ((key < split) | (key >= position - offset))
            near = key > position - window
            in_prompt = (key < split) & (
                ((position < split) & near) | ((position >= split) & (key > split + offset - window))
            )
            return (key <= position) & (in_prompt | (near & (key >= position - offset)))

        self.q_sequence, self.mask_function = (np.arange(size, dtype=np.int32) << bits) + longest - 1, visible

    def __getitem__(self, where: tuple[slice, slice]) -> np.ndarray:
        """The last position of a continuation sees the most of it, and the first position the most of the prompt."""
        firsts, keys = self.q_sequence[where[0], None] >> self.bits << self.bits, np.arange(self.shape[1])[where[1]]
        return np.asarray(super().__getitem__(where) | self.mask_function(firsts, keys))

    __eq__, __hash__ = object.__eq__, object.__hash__


_band = functools.cache(_Band)  # Compiled functions are keyed on its `mask_function`.


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array, window: int | None = None) -> jax.Array:
    """Causal attention on `[B, S, heads, head_dim]`."""
    rows, length = q.shape[:2]
    return packed_attention(q, k, v, Packing(jnp.full(rows, length), jnp.zeros((rows, 1), int), length, 1), window)


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None = None
) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    (_, length, heads, _), split = q.shape, packing.split
    block = _BLOCK if length >= 2 * _BLOCK else _SHORT_BLOCK
    size = length + -length % block
    if size << (packing.longest - 1).bit_length() > 2**31:  # Past 65,536 positions, the number may not fit 32 bits.
        return blocked.packed_attention(q, k, v, packing, window)
    band, own = _band(size, split, packing.longest, window), jnp.arange(length - split)
    codes = (jnp.arange(size) << band.bits) + jnp.pad(own - packing.starts(own), [(0, 0), (split, size - length)])
    padding = jnp.pad(~packing.prompt_mask, [(0, 0), (0, size - split)]).astype(jnp.int32)  # Padding sees itself.
    sizes: Tree = {f"block_{axis}{use}": block for axis in ("q", "kv") for use in ("", "_dq", "_dkv")}

    def one_row(interpret: bool, row: tuple[jax.Array, ...]) -> jax.Array:
        codes, padding, *arrays = row
        kernel = splash.make_splash_mha_single_device(
            splash.MultiHeadMask([band] * heads),
            block_sizes=splash.BlockSizes(**sizes),
            residual_checkpoint_name=COSTLY,
            interpret=interpret,
        )
        for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
            info = getattr(kernel, name)  # A block that the band covers whole (2) still needs its mask (1).
            setattr(kernel, name, info._replace(q_sequence=codes, block_mask=jnp.minimum(info.block_mask, 1)))
        return jnp.asarray(kernel(*arrays, splash.SegmentIds(padding, padding)))

    moved = bool(window) and split < length
    if moved:
        padding, q, k, v = (_roll_prompts(x, split, split - packing.lengths) for x in (padding, q, k, v))
    rows = codes, padding, *(jnp.pad(x, [(0, 0), (0, size - length), (0, 0), (0, 0)]).swapaxes(1, 2) for x in (q, k, v))
    mixed: jax.Array = jax.lax.platform_dependent(
        tpu=lambda: jax.lax.map(functools.partial(one_row, False), rows),
        default=lambda: jax.lax.map(functools.partial(one_row, True), rows),
    )
    mixed = mixed.swapaxes(1, 2)[:, :length]
    return _roll_prompts(mixed, split, packing.lengths) if moved else mixed


def _roll_prompts(x: jax.Array, split: int, shifts: jax.Array) -> jax.Array:
    """Turns the first `split` positions of each row of `[B, S, ...]` to the right."""
    rolled = jax.vmap(functools.partial(jnp.roll, axis=0))(x[:, :split], shifts)
    return jnp.concatenate([rolled, x[:, split:]], axis=1)
