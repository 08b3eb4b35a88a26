"""Vector Policy Optimization (arXiv 2605.22817): reward a set of answers for its best under random weights."""

import operator

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vpo_jax.kernels.dirichlet import dirichlet_weights
from vpo_jax.kernels.inputs import as_float, as_mask, check_option
from vpo_jax.kernels.normalize import group_normalize, merge_ties
from vpo_jax.kernels.subsets import centred_gains


def set_reward(rewards: ArrayLike, weights: ArrayLike, *, candidate_mask: ArrayLike | None = None) -> jax.Array:
    """The mean over weights w of the best candidate's w·r. `[..., M, D], [..., K, D] → [...]`.

    A masked candidate never wins, and a set with none left scores 0.
    """
    rewards, weights = as_float(rewards, min_rank=2), as_float(weights, min_rank=2)
    chex.assert_equal_shape_suffix([rewards, weights], 1)
    batch = jnp.broadcast_shapes(rewards.shape[:-2], weights.shape[:-2])
    real = as_mask(candidate_mask, (*batch, rewards.shape[-2]))
    best = _weigh(rewards, weights, real).max(-1, where=real[..., None, :], initial=-jnp.inf)
    return jnp.where(real.any(-1), best.mean(-1), 0)


def vpo_advantages(
    key: jax.Array,
    rewards: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    num_samples: int = 100,
    alpha: ArrayLike = 1.0,
    dim_mask: ArrayLike | None = None,
    candidate_mask: ArrayLike | None = None,
    sobol: bool = False,
    ddof: int = 0,
) -> jax.Array:
    """Each rollout's set reward, normalised in its group. `[..., G, M, D] → [..., G]`.

    Every group draws its own weights, and its rollouts share them.
    """
    rewards = as_float(rewards, min_rank=3)
    *batch, size, candidates, dims = rewards.shape
    mask, dim_mask = as_mask(mask, (*batch, size)), as_mask(dim_mask, (*batch, dims))
    candidate_mask = as_mask(candidate_mask, (*batch, size, candidates)) & mask[..., None]

    weights = dirichlet_weights(key, num_samples, dims, alpha=alpha, dim_mask=dim_mask, sobol=sobol)
    scores = set_reward(rewards, weights[..., None, :, :], candidate_mask=candidate_mask)
    return group_normalize(merge_ties(scores, mask), mask=mask, ddof=ddof)


def pool_advantages(
    key: jax.Array,
    rewards: ArrayLike,
    *,
    k: int,
    mask: ArrayLike | None = None,
    num_samples: int = 100,
    alpha: ArrayLike = 1.0,
    dim_mask: ArrayLike | None = None,
    sobol: bool = False,
    ddof: int = 0,
) -> jax.Array:
    """VPO for single answers: the mean over weights w of `max_at_k_rewards` on w·r, normalised in the group.

    `[..., G, D] → [..., G]`. Up to the normalisation, this is the policy gradient of E_w[best of k samples].
    """
    return answer_advantages(
        key,
        as_float(rewards, min_rank=2)[..., None, :],
        k=k,
        mask=mask,
        num_samples=num_samples,
        alpha=alpha,
        dim_mask=dim_mask,
        sobol=sobol,
        ddof=ddof,
    )[..., 0]


def answer_advantages(
    key: jax.Array,
    rewards: ArrayLike,
    *,
    k: int,
    credit: str = "greedy",
    mask: ArrayLike | None = None,
    num_samples: int = 100,
    alpha: ArrayLike = 1.0,
    dim_mask: ArrayLike | None = None,
    sobol: bool = False,
    ddof: int = 0,
) -> jax.Array:
    """Each answer's credit for E_w[best w·r among k answers], which a search draws as k / M replies.

    `[..., G, M, D] → [..., G, M]`, normalised over the group's answers. A missing answer must hold the floors. An
    answer's gain is what it adds to the earlier answers of its reply and to the search's other replies. "greedy"
    credits it with that gain. "unbiased" adds the gains of the later answers, and is the policy gradient up to the
    normalisation. With M = 1, both are `pool_advantages`.
    """
    check_option("credit", credit, ("greedy", "unbiased"))
    rewards = as_float(rewards, min_rank=3)
    *batch, size, answers, dims = rewards.shape
    replies, rest = divmod(operator.index(k), answers)
    if rest or not 1 <= replies <= size:
        raise ValueError(f"k is {k}, but must be from {answers} to {size * answers}, in whole replies of {answers}.")
    mask, dim_mask = as_mask(mask, (*batch, size)), as_mask(dim_mask, (*batch, dims))
    real, count = jnp.repeat(mask, answers, -1), jnp.maximum(mask.sum(-1, keepdims=True), 1)

    weights = dirichlet_weights(key, num_samples, dims, alpha=alpha, dim_mask=dim_mask, sobol=sobol)
    scores = _weigh(rewards.reshape(*batch, -1, dims), weights, real)
    by_weight = jnp.broadcast_to(mask[..., None, :], (*batch, num_samples, size))
    so_far = centred_gains(scores.reshape(*by_weight.shape, answers), replies, by_weight).mean(-3)
    before = jnp.concatenate([jnp.zeros_like(so_far[..., :1]), so_far[..., :-1]], -1)
    credits = ((so_far if credit == "greedy" else so_far[..., -1:]) - before).reshape(real.shape)
    # At the scale of `max_at_k_rewards`, against which the normalisation's eps and the rounding of scores are measured.
    share = replies / count
    credits = merge_ties(credits * share * (1 - share), real, magnitude=share * jnp.abs(scores).mean(-2))
    return group_normalize(credits, mask=real, ddof=ddof).reshape(so_far.shape)


def _weigh(rewards: jax.Array, weights: jax.Array, real: jax.Array) -> jax.Array:
    """Every w·r, `[..., K, M]`. Masked vectors, and dimensions without any weight, may hold NaN."""
    counted = real[..., None] & (weights != 0).any(-2, keepdims=True)
    # No matmul: accelerators would round its inputs, and it refuses rewards sharded on an explicit mesh axis.
    return (weights[..., None, :] * jnp.where(counted, rewards, 0)[..., None, :, :]).sum(-1)
