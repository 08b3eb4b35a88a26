"""Training's attention on GPUs before Hopper, where cuDNN has no segments. A stored mask takes their place.

All heads share it, and no scores reach memory. The kernel also computes the pairs of different continuations.
"""

import jax
import jax.numpy as jnp

from vpo_jax.model.attention import Packing
from vpo_jax.model.cudnn import causal_attention as causal_attention, masked_attention


def packed_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None = None
) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    split, reach = packing.split, window or q.shape[1]
    positions, keys = jnp.arange(q.shape[1] - split), jnp.arange(q.shape[1])
    first = jnp.maximum(packing.starts(positions), positions - reach + 1)
    continuations = jnp.concatenate([packing.sees_prompt(positions, reach), positions >= first[..., None]], 2)
    prompt = jnp.broadcast_to(keys > keys[:split, None] - reach, (len(q), split, len(keys)))
    return masked_attention(q, k, v, jnp.concatenate([prompt, continuations], 1))
