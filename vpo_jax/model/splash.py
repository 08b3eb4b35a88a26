"""Packed attention through JAX's TPU kernel (splash attention), for `--attention=splash`.

The kernel takes the packing as a mask and skips its empty blocks, so the prompt is still computed once. Off a TPU it
runs in Pallas's interpreter, which is slow and serves to check it.
"""

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from vpo_jax.model.attention import Packing

_BLOCK = 128


def packed_attention(q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    length, split = q.shape[1], packing.split
    padding = -length % _BLOCK
    places = jnp.arange(length + padding)

    def one_row(row: tuple[jax.Array, ...]) -> jax.Array:
        *heads, prompt_mask, starts = row
        shared = jnp.pad(prompt_mask, (0, places.size - split))
        starts = jnp.concatenate([places[:split], split + starts, places[length:]])
        visible = (places <= places[:, None]) & (shared | (starts[:, None] <= places))
        padded = [jnp.pad(x, [(0, padding), (0, 0), (0, 0)]).swapaxes(0, 1) for x in heads]

        def run(interpret: bool) -> jax.Array:
            kernel = splash.make_splash_mha_single_device(visible[None], interpret=interpret)
            # JAX traces this flag and then branches on it, though only to name a scope.
            kernel.fwd_mask_info = kernel.fwd_mask_info._replace(is_dynamic_mask=None)
            return jnp.asarray(kernel(*padded))

        mixed: jax.Array = jax.lax.platform_dependent(tpu=lambda: run(False), default=lambda: run(True))
        return mixed.swapaxes(0, 1)[:length]

    return jnp.asarray(jax.lax.map(one_row, (q, k, v, packing.prompt_mask, packing.starts(places[: length - split]))))
