"""Advantages as rewards relative to their peers."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from vpo_jax.kernels.inputs import as_float, as_mask, check_option


def group_normalize(
    rewards: ArrayLike, *, mask: ArrayLike | None = None, scale: str = "std", ddof: int = 0, eps: float = 1e-6
) -> jax.Array:
    """(r − mean) / (scale + eps) within each group (GRPO, arXiv 2402.03300). `[..., G] → [..., G]`.

    `scale` is "std", "mean" (MaxRL) or "none" (no division). "mean" divides by the mean of |r|: that is MaxRL's
    divisor where rewards are not negative, and elsewhere it neither vanishes nor flips the sign.
    A group whose std is under `eps` gets exactly 0.
    """
    check_option("scale", scale, ("std", "mean", "none"))
    rewards = as_float(rewards, min_rank=1)
    mask = as_mask(mask, rewards.shape)
    rewards = jnp.where(mask, rewards, 0)
    count = mask.sum(-1, keepdims=True)

    def average(values: jax.Array, ddof: int = 0) -> jax.Array:
        return values.sum(-1, keepdims=True) / jnp.maximum(count - ddof, 1)

    # The mean of equal floats need not equal them, but their differences from one of them are exactly 0.
    shifted = jnp.where(mask, rewards - _largest(rewards, mask), 0)
    centered = jnp.where(mask, shifted - average(shifted), 0)
    variance = average(centered**2, ddof)
    flat = (variance < eps**2) | (variance == 0)
    if scale != "none":
        divisor = jnp.sqrt(jnp.where(flat, 1, variance)) if scale == "std" else average(jnp.abs(rewards))
        centered /= jnp.where(flat, 1, divisor + eps)
    return jnp.where(flat | ~mask, 0, centered)


def turn_advantages(rewards: ArrayLike, mask: ArrayLike, *, min_count: int = 4) -> jax.Array:
    """Each turn's reward, normalised over the trajectories that reach it (VPR, arXiv 2605.10325).

    `[..., N, T] → [..., N, T]`. A turn that fewer than `min_count` reach is normalised with the mean and std of all
    real turns of the N trajectories.
    """
    rewards = as_float(rewards, min_rank=2)
    mask = as_mask(mask, rewards.shape)
    merged = (*rewards.shape[:-2], rewards.shape[-2] * rewards.shape[-1])
    by_turn = group_normalize(rewards.mT, mask=mask.mT).mT
    overall = group_normalize(rewards.reshape(merged), mask=mask.reshape(merged)).reshape(rewards.shape)
    return jnp.where(mask.sum(-2, keepdims=True) >= min_count, by_turn, overall)


def merge_ties(scores: ArrayLike, mask: ArrayLike | None = None, *, magnitude: ArrayLike | None = None) -> jax.Array:
    """Makes a group's scores equal if only rounding parts them, and leaves other groups alone. `[..., G] → [..., G]`.

    Call it on scores that you have computed, such as weighted sums, before `group_normalize`. Near 1,000 one rounding
    is 6e-5, which normalising would blow up to an advantage of 1. Where a score is a sum of terms that may cancel,
    pass the sum of their absolute values as `magnitude`, `[..., G]`. Masked scores take no part in the comparison.
    """
    scores = as_float(scores, min_rank=1)
    mask = as_mask(mask, scores.shape)
    magnitude = jnp.abs(scores) if magnitude is None else as_float(magnitude)
    chex.assert_equal_shape([scores, magnitude])
    top = _largest(scores, mask)
    rounding = 4 * np.finfo(scores.dtype).eps * _largest(magnitude, mask)
    tied = jnp.all(top - scores < rounding, axis=-1, where=mask, keepdims=True)
    return jnp.where(mask, jnp.where(tied, top, scores), 0)


def _largest(values: jax.Array, mask: jax.Array) -> jax.Array:
    return jnp.max(values, axis=-1, where=mask, initial=np.finfo(values.dtype).min, keepdims=True)
