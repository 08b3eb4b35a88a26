"""How far apart a pool's reward vectors lie."""

import jax
from jax.typing import ArrayLike

from vpo_jax.kernels.inputs import Array, as_float


def reward_diversity(rewards: ArrayLike) -> jax.Array:
    """The mean L1 distance over unordered pairs of reward vectors; 0 for one vector. `[..., N, D] → [...]`."""
    return mean_distance(as_float(rewards, min_rank=2))


def mean_distance(rewards: Array) -> Array:
    """The formula of `reward_diversity`, for NumPy and JAX arrays alike."""
    xp, count = rewards.__array_namespace__(), rewards.shape[-2]
    # The gap above a dimension's j lowest values parts j·(N − j) pairs, so no N × N array is needed.
    gaps = xp.diff(xp.sort(rewards, axis=-2), axis=-2).sum(-1)
    below = xp.arange(1, count, dtype=xp.result_type(rewards, xp.float32))
    mean: Array = (gaps * below * (count - below)).sum(-1) / max(count * (count - 1) / 2, 1)
    return mean
