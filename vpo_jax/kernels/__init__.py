"""Pure functions from arrays to arrays: advantages, losses and metrics.

`...` is any batch shape. G counts the rollouts of a group, M a rollout's candidates, D reward dimensions, K weight
draws, N samples or trajectories, T turns and L tokens. Masks are true for real entries and broadcast; a masked entry
may hold anything, and its result is 0.
"""

from vpo_jax.kernels.dirichlet import dirichlet_weights
from vpo_jax.kernels.diversity import reward_diversity
from vpo_jax.kernels.gae import gae
from vpo_jax.kernels.losses import cispo_loss, kl_penalty, loss_weights, policy_loss
from vpo_jax.kernels.normalize import group_normalize, merge_ties, turn_advantages
from vpo_jax.kernels.path import path_advantages, path_token_weights
from vpo_jax.kernels.subsets import best_at_k, max_at_k_rewards, pass_at_k
from vpo_jax.kernels.vpo import answer_advantages, pool_advantages, set_reward, vpo_advantages

__all__ = [
    "answer_advantages",
    "best_at_k",
    "cispo_loss",
    "dirichlet_weights",
    "gae",
    "group_normalize",
    "kl_penalty",
    "loss_weights",
    "max_at_k_rewards",
    "merge_ties",
    "pass_at_k",
    "path_advantages",
    "path_token_weights",
    "policy_loss",
    "pool_advantages",
    "reward_diversity",
    "set_reward",
    "turn_advantages",
    "vpo_advantages",
]
