"""Generalized advantage estimation (Schulman et al., arXiv 1506.02438)."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vpo_jax.kernels.inputs import as_float, as_mask


def gae(
    rewards: ArrayLike, values: ArrayLike, *, mask: ArrayLike | None = None, gamma: float = 1.0, lam: float = 0.95
) -> jax.Array:
    """The sum of the later errors r + γ·V′ − V, discounted by γ·λ. `[..., T] → [..., T]`.

    The steps are tokens or turns, and `values` are those before each. A masked step is passed over, and the value
    after the last one is 0. The result plus `values` is the critic's target.
    """
    rewards, values = as_float(rewards, min_rank=1), as_float(values)
    chex.assert_equal_shape([rewards, values])
    mask = as_mask(mask, rewards.shape)

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, value, real = step
        advantage = reward + gamma * later - value
        return jnp.where(real, value + lam * advantage, later), jnp.where(real, advantage, 0)

    steps = tuple(jnp.moveaxis(x, -1, 0) for x in (jnp.where(mask, rewards, 0), jnp.where(mask, values, 0), mask))
    _, advantages = jax.lax.scan(back, jnp.zeros_like((steps[0] + steps[1]).sum(0)), steps, reverse=True)
    return jnp.moveaxis(advantages, 0, -1)
