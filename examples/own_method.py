"""Your own method, loss and optimizer, from public names alone.

vpo train --task=maze --method=examples/own_method.py:worst_case --method_options=power=2 --out=runs/worst_case
"""

import jax.numpy as jnp
import optax

import vpo_jax
from vpo_jax import kernels


@vpo_jax.method
def my_grpo(key, rewards):
    """GRPO: each episode's weighted score, compared with the others of its group."""
    scores = (rewards.values[:, :, 0] * rewards.weights[:, None]).sum(-1)
    return kernels.group_normalize(scores, mask=rewards.mask)


@vpo_jax.method
def worst_case(key, rewards, *, power=1.0):
    """An answer is as good as its weakest objective."""
    weakest = jnp.min(rewards.values[:, :, 0], axis=-1, where=rewards.dim_mask[:, None], initial=jnp.inf)
    return kernels.group_normalize(weakest**power, mask=rewards.mask)


def keep_the_hardest(step, *, spare=2):
    """Samples more problems than a step needs, and keeps those that were solved least often."""
    groups = step.sample(step.problems(spare * step.setup.prompts_per_step))
    groups.sort(key=lambda group: sum(answer.solved for episode in group.episodes for answer in episode.candidates))
    return groups[: step.setup.prompts_per_step]


hardest = vpo_jax.method(my_grpo, collect=keep_the_hardest)


def plain_gradient(tokens):
    """REINFORCE, with a pull towards the starting policy."""
    return -tokens.advantages * tokens.logprobs + 0.01 * kernels.kl_penalty(tokens.logprobs, tokens.reference_logprobs)


lion = optax.lion(optax.linear_schedule(1e-4, 1e-5, 100))
