"""Vector Policy Optimization (arXiv 2605.22817), and the paper's baselines that draw weights or ask for sets."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax import Advantages, Environment, Prompting, Record, Rewards, Setup, UserError, kernels, method
from vpo_jax.config.fields import Count, Positive, Whole
from vpo_jax.methods.grpo import Ddof, check_subsets, grpo, subset_size

Alpha = Positive | tuple[Positive, ...]  # the Dirichlet concentration: one for all objectives, or one for each


def alpha_at(step: jax.Array, alpha: Alpha, final_alpha: Alpha | None, alpha_steps: int) -> jax.Array:
    """α moves geometrically from `alpha` at step 1 to `final_alpha`, `alpha_steps` later."""
    first = jnp.asarray(alpha, jnp.float32)
    return (
        first * (jnp.asarray(final_alpha) / first) ** jnp.minimum((step - 1) / alpha_steps, 1) if alpha_steps else first
    )


def _check_alpha(setup: Setup, *, alpha: Alpha = 1.0, final_alpha: Alpha | None = None, alpha_steps: Whole = 0) -> None:
    if (final_alpha is None) != (alpha_steps == 0):
        raise UserError("A schedule for α needs both final_alpha and alpha_steps. Give both, or neither.")
    for name, count in ("alpha", np.size(alpha)), ("final_alpha", np.size(final_alpha or 1)):
        for record in setup.records if count > 1 else ():
            if len(objectives := setup.task.dimensions(record)) != count:
                raise UserError(
                    f"{name} has {count} values, but a record has the objectives {', '.join(objectives)}. "
                    "Give one value for each, or one for all."
                )


@method(candidates=3, check=_check_alpha, turn_rewards=True)
def vpo(
    key: jax.Array,
    rewards: Rewards,
    *,
    alpha: Alpha = 1.0,
    final_alpha: Alpha | None = None,
    alpha_steps: Whole = 0,
    num_weights: Count = 100,
    sobol: bool = False,
    ddof: Ddof = 0,
) -> jax.Array:
    """The mean over random weights w of the best candidate's w·r, normalised in the group.

    Options of VPO and the GRPO family:
      alpha: The concentration of the Dirichlet distribution that random weights are drawn from: one number, or one for
        each objective. Under 1, a draw tends to favour a single objective.
      final_alpha: The value that alpha moves to, over alpha_steps.
      alpha_steps: The number of steps over which alpha moves, geometrically, to final_alpha.
      num_weights: How many weight vectors vpo and vpo_pool draw for each group.
      sobol: Draw those weights from a scrambled Sobol sequence, which has less noise.
    """
    return kernels.vpo_advantages(
        key,
        rewards.values,
        mask=rewards.mask,
        dim_mask=rewards.dim_mask,
        alpha=alpha_at(rewards.step, alpha, final_alpha, alpha_steps),
        num_samples=num_weights,
        sobol=sobol,
        ddof=ddof,
    )


def _check_pool(
    setup: Setup,
    *,
    k: Count | None = None,
    alpha: Alpha = 1.0,
    final_alpha: Alpha | None = None,
    alpha_steps: Whole = 0,
) -> None:
    check_subsets(setup, k=k)
    _check_alpha(setup, alpha=alpha, final_alpha=final_alpha, alpha_steps=alpha_steps)


@method(candidates=None, check=_check_pool, turn_rewards=True)
def vpo_pool(
    key: jax.Array,
    rewards: Rewards,
    *,
    k: Count | None = None,
    credit: Literal["greedy", "unbiased"] = "greedy",
    alpha: Alpha = 1.0,
    final_alpha: Alpha | None = None,
    alpha_steps: Whole = 0,
    num_weights: Count = 100,
    sobol: bool = False,
    ddof: Ddof = 0,
) -> jax.Array | Advantages:
    """The mean over random weights w of what each answer adds to the best w·r among k, normalised in the group.

    Options of VPO and the GRPO family:
      credit: What vpo_pool credits each of a reply's several answers with. greedy is its own gain, and unbiased adds
        the gains of the answers after it.
    """
    _, size, answers, _ = rewards.values.shape
    advantages = kernels.answer_advantages(
        key,
        rewards.values,
        k=subset_size(k, size, answers),
        credit=credit,
        mask=rewards.mask,
        dim_mask=rewards.dim_mask,
        alpha=alpha_at(rewards.step, alpha, final_alpha, alpha_steps),
        num_samples=num_weights,
        sobol=sobol,
        ddof=ddof,
    )
    if answers == 1:
        return advantages[..., 0]
    if credit == "greedy":
        return Advantages(answers=advantages)
    # Reasoning gets the sum over the answers, which counts later gains again. This shift leaves it each gain once.
    shift = advantages[..., 1:].mean(-1)
    return Advantages(episodes=shift, answers=advantages - shift[..., None])


@method(check=_check_alpha, turn_rewards=True)
def random_w(
    key: jax.Array,
    rewards: Rewards,
    *,
    alpha: Alpha = 1.0,
    final_alpha: Alpha | None = None,
    alpha_steps: Whole = 0,
    ddof: Ddof = 0,
) -> jax.Array:
    """`grpo` under one random weight vector for each group."""
    now = alpha_at(rewards.step, alpha, final_alpha, alpha_steps)
    weights = kernels.dirichlet_weights(key, 1, rewards.dim_mask.shape[1], alpha=now, dim_mask=rewards.dim_mask)
    return grpo(key, rewards._replace(weights=weights[:, 0]), ddof=ddof)


def draw_goal(
    setup: Setup, record: Record, seed: Sequence[int] | np.random.Generator, *, alpha: Alpha = 1.0
) -> Prompting:
    """One answer, for weights that are drawn afresh and written into the prompt."""
    alphas = np.broadcast_to(alpha, len(setup.task.dimensions(record)))
    return Prompting(goal=tuple(np.random.default_rng(seed).dirichlet(alphas).tolist()))


def check_goal(setup: Setup, *, alpha: Alpha = 1.0) -> None:
    _check_alpha(setup, alpha=alpha)


def _check_one_turn(setup: Setup, *, alpha: Alpha = 1.0) -> None:
    if isinstance(task := setup.task, Environment):
        raise UserError(f"Task {task.name!r} takes one action a turn, and no goal. Use random_w or vpo_pool.")
    check_goal(setup, alpha=alpha)


goal_cond = method(grpo, prompting=draw_goal, check=_check_one_turn, goal="deployment", turn_rewards=False)


@method(candidates=3, turn_rewards=True)
def multi_rlvr(key: jax.Array, rewards: Rewards, *, ddof: Ddof = 0) -> jax.Array:
    """The sum of the deployment score over distinct candidates, normalised in the group.

    A repeat counts as a missing candidate and both hold the floor, so neither beats an answer that scores under 0.
    """
    values = jnp.where(rewards.distinct[..., None], rewards.values, rewards.floors[:, None, None])
    return grpo(key, rewards._replace(values=values.sum(2, keepdims=True)), ddof=ddof)
