"""Per-token losses, and the weights that average them.

Nothing is reduced here. With weights made once for a whole step, the weighted sums of its micro-batches add up to
the same loss however it is split.
"""

import functools

import chex
import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jax.typing import ArrayLike

from vpo_jax.kernels.inputs import as_float, as_mask, check_option


def policy_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    clip_low: float = 0.2,
    clip_high: float = 0.2,
    dual_clip: float | None = 3.0,
    ratio: str = "token",
) -> jax.Array:
    """PPO's clipped term, −min(ρ·A, clip(ρ, 1 − clip_low, 1 + clip_high)·A). `[..., L] → [..., L]`.

    `advantages` broadcast to the tokens. Where A < 0, `dual_clip` caps ρ (arXiv 1912.09729). With
    `ratio="sequence"`, ρ has the value of the sequence's geometric mean and the gradient of its own token
    (GSPO-token, arXiv 2507.18071). Only `logprobs` gets a gradient.
    """
    check_option("ratio", ratio, ("token", "sequence"))
    log_ratio, mask = _log_ratio(logprobs, old_logprobs, mask)
    advantages = _fixed(advantages, mask)
    if ratio == "sequence":
        mean = log_ratio.sum(-1, keepdims=True) / jnp.maximum(mask.sum(-1, keepdims=True), 1)
        log_ratio = stop_gradient(mean) + (log_ratio - stop_gradient(log_ratio))
    # The min leaves one interval for each sign of A. Clipping before the exp keeps a huge ratio from overflowing.
    low = jnp.log(jnp.where(advantages < 0, jnp.maximum(1 - clip_low, 0), 0))
    high = jnp.log(jnp.where(advantages < 0, jnp.inf if dual_clip is None else dual_clip, 1 + clip_high))
    clipped = jnp.where(log_ratio < low, low, jnp.where(log_ratio > high, high, log_ratio))
    return jnp.where(mask, -advantages * jnp.exp(clipped), 0)


def cispo_loss(
    logprobs: ArrayLike,
    old_logprobs: ArrayLike,
    advantages: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    clip_high: float = 4.0,
) -> jax.Array:
    """CISPO's term, −min(ρ, 1 + clip_high)·A·log π (arXiv 2506.13585). `[..., L] → [..., L]`.

    The clipped ratio is a weight without a gradient, so a token that has moved far still has one.
    """
    log_ratio, mask = _log_ratio(logprobs, old_logprobs, mask)
    weights = stop_gradient(jnp.exp(jnp.minimum(log_ratio, jnp.log1p(clip_high))))
    return -weights * _fixed(advantages, mask) * jnp.where(mask, as_float(logprobs), 0)


def kl_penalty(logprobs: ArrayLike, reference_logprobs: ArrayLike, *, mask: ArrayLike | None = None) -> jax.Array:
    """Schulman's k3 estimate of KL(policy ‖ reference) at each sampled token. `[..., L] → [..., L]`."""
    log_ratio, _ = _log_ratio(logprobs, reference_logprobs, mask)
    return jnp.expm1(-log_ratio) + log_ratio


@functools.partial(jax.jit, static_argnames="average")
def loss_weights(mask: ArrayLike, *, average: str = "token", max_length: int | None = None) -> jax.Array:
    """Weights whose sum with a per-token loss is its average over all axes. `[..., L] → [..., L]`.

    "token" counts every real token alike, and "sequence" every non-empty sequence. "constant" divides by the
    non-empty sequences times `max_length`, by default L (Dr. GRPO, arXiv 2503.20783).
    """
    check_option("average", average, ("token", "sequence", "constant"))
    real = as_float(mask, min_rank=1) != 0
    lengths = real.sum(-1, keepdims=True)
    sequences = (lengths > 0).sum(dtype=jnp.float32)
    if average == "token":
        divisor = lengths.sum()
    elif average == "sequence":
        divisor = sequences * lengths
    else:
        divisor = sequences * (real.shape[-1] if max_length is None else max_length)
    return real.astype(jnp.float32) / jnp.maximum(divisor, 1)


def _fixed(advantages: ArrayLike, mask: jax.Array) -> jax.Array:
    advantages = as_float(advantages)
    chex.assert_is_broadcastable(advantages.shape, mask.shape)
    return stop_gradient(jnp.where(mask, advantages, 0))


def _log_ratio(logprobs: ArrayLike, fixed: ArrayLike, mask: ArrayLike | None) -> tuple[jax.Array, jax.Array]:
    """`logprobs − fixed`, with value and gradient 0 where masked, and the full mask."""
    logprobs, fixed = as_float(logprobs, min_rank=1), as_float(fixed)
    chex.assert_equal_shape([logprobs, fixed])
    mask = as_mask(mask, logprobs.shape)
    return jnp.where(mask, logprobs - stop_gradient(fixed), 0), mask
