"""GRPO (arXiv 2402.03300) and its family: methods that weigh the objectives into one score, with fixed weights.

Every estimator gives 0 to a masked episode, and exactly 0 to a group whose episodes all score alike.
"""

import logging
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax import Group, Rewards, Setup, Step, UserError, kernels, method
from vpo_jax.config.fields import Count, Range, Whole

Ddof = Annotated[int, Range(0, 1)]
_REDRAW_ROUNDS = 6


def score(rewards: Rewards) -> jax.Array:
    """The deployment score of each episode's first candidate, `[B, G]`."""
    terms = rewards.weights[:, None] * rewards.values[:, :, 0]
    return kernels.merge_ties(terms.sum(-1), rewards.mask, magnitude=jnp.abs(terms).sum(-1))


def normalize(scores: jax.Array, rewards: Rewards, ddof: int) -> jax.Array:
    return kernels.group_normalize(kernels.merge_ties(scores, rewards.mask), mask=rewards.mask, ddof=ddof)


def warn_of_step_rewards(setup: Setup) -> None:
    if getattr(setup.task, "rewards_steps", False):
        advice = "With rob's step rewards, %s is vprm. For the verdict alone, pass --task_options=rewards=verdict."
        logging.getLogger(__name__).warning(advice, setup.method)


@method(check=warn_of_step_rewards, turn_rewards=True)
def grpo(key: jax.Array, rewards: Rewards, *, ddof: Ddof = 0) -> jax.Array:
    """The deployment score, normalised in the group.

    Options of VPO and the GRPO family:
      ddof: 0 divides advantages by the population's standard deviation, and 1 by the sample's.
    """
    return normalize(score(rewards), rewards, ddof)


def _redraw(step: Step) -> list[Group]:
    """Dynamic sampling: groups whose scores are all alike give way to groups on new problems."""
    kept: list[Group] = []
    for _ in range(_REDRAW_ROUNDS):
        kept += filter(_varies, step.sample(step.problems()))
        if len(kept) >= step.setup.prompts_per_step:
            break
    return kept[: step.setup.prompts_per_step]


def _varies(group: Group) -> bool:
    scores = [episode.rewards[0] @ group.problem.weights for episode in group.episodes if not episode.unscored]
    return len(scores) > 1 and bool(np.std(scores) >= 1e-6)


def _penalty_zone(setup: Setup) -> dict[str, int]:
    return {"overlong_tokens": setup.max_new_tokens // 5 if setup.task.max_turns == 1 else 0}


@method(collect=_redraw, check=_penalty_zone, defaults={"kl_coef": 0.0, "clip_high": 0.28})
def dapo(key: jax.Array, rewards: Rewards, *, overlong_tokens: Whole | None = None, ddof: Ddof = 0) -> jax.Array:
    """`grpo`, less a penalty that rises from 0 to 1 as an episode's longest reply nears the token limit.

    Options of VPO and the GRPO family:
      overlong_tokens: dapo's length penalty grows over this many tokens before the limit. The default is a fifth of
        max_new_tokens, or none on an environment.
    """
    scores = score(rewards)
    if overlong_tokens:
        excess = rewards.turn_lengths.max(-1) - (rewards.max_new_tokens - overlong_tokens)
        scores -= jnp.clip(excess / overlong_tokens, 0, 1)
    return normalize(scores, rewards, ddof)


@method(turn_rewards=True)
def gdpo(key: jax.Array, rewards: Rewards, *, ddof: Ddof = 0) -> jax.Array:
    """Each objective normalised in the group, summed with the deployment weights, then whitened over the batch."""
    by_objective = kernels.group_normalize(rewards.values[:, :, 0].mT, mask=rewards.mask[:, None], ddof=ddof)
    terms = rewards.weights[..., None] * by_objective  # [B, D, G]
    # Opposed objectives cancel but for a trace of the normalisation's eps, which whitening would blow up.
    has_signal = jnp.abs(terms.sum(1)).max(-1, keepdims=True) > 1e-3 * jnp.abs(terms).sum(1).max(-1, keepdims=True)
    summed = jnp.where(has_signal, terms.sum(1), 0)
    whitened = kernels.group_normalize(summed.ravel(), mask=rewards.mask.ravel(), ddof=ddof)
    return jnp.where(has_signal, whitened.reshape(summed.shape), 0)


@method(turn_rewards=True)
def maxrl(key: jax.Array, rewards: Rewards) -> jax.Array:
    """(s − mean) / mean. The score s counts from the floor, so the mean is positive unless all are at the floor."""
    scores = score(rewards) - (rewards.weights * rewards.floors).sum(-1, keepdims=True)
    return kernels.group_normalize(scores, mask=rewards.mask, scale="mean")


def subset_size(k: int | None, group_size: int, candidates: int = 1) -> int:
    return k or max(2, group_size // 2) * candidates


def check_subsets(setup: Setup, *, k: Count | None = None) -> None:
    size, count = setup.group_size, setup.candidates
    if (k := subset_size(k, size, count)) % count:
        raise UserError(f"A search takes whole replies, so k={k} must be a multiple of candidates={count}. Change --k.")
    if k >= size * count:
        several = count > 1
        raise UserError(
            f"{setup.method} needs k under group_size{' × candidates' * several}, but k={k} and group_size={size}"
            f"{f' × {count}' * several}: every rollout would get the same credit. Raise --group_size, or lower --k."
        )


@method(check=check_subsets, turn_rewards=True)
def max_at_k(key: jax.Array, rewards: Rewards, *, k: Count | None = None, ddof: Ddof = 0) -> jax.Array:
    """Each episode's credit for the best deployment score among k, normalised in the group.

    Options of VPO and the GRPO family:
      k: max_at_k, multi_axis and vpo_pool reward the best of this many answers. The default is half of a group's.
    """
    credits = kernels.max_at_k_rewards(score(rewards), subset_size(k, rewards.mask.shape[1]), mask=rewards.mask)
    return normalize(credits, rewards, ddof)


@method(check=check_subsets, turn_rewards=True)
def multi_axis(key: jax.Array, rewards: Rewards, *, k: Count | None = None, ddof: Ddof = 0) -> jax.Array:
    """Multi-Axis Max@K (arXiv 2607.14962): the sum over the objectives of `max_at_k` on each alone."""

    def alone(values: jax.Array) -> jax.Array:
        own = rewards._replace(values=values[..., None], weights=jnp.ones((len(values), 1)))
        return max_at_k(key, own, k=k, ddof=ddof)

    terms = jnp.where(rewards.dim_mask[:, None], jax.vmap(alone, -1, -1)(rewards.values), 0)
    return jnp.where(jnp.abs(terms.sum(-1)) > 1e-5 * jnp.abs(terms).sum(-1), terms.sum(-1), 0)  # Terms may cancel.
