"""PPO (Schulman et al., arXiv 1707.06347): a value head on the policy, and GAE over tokens or over turns."""

from collections.abc import Mapping
from typing import Literal

import jax
import jax.numpy as jnp

from vpo_jax import Advantages, Head, Rewards, Setup, SingleTurnTask, kernels, method
from vpo_jax.config.fields import NonNegative, Positive, Share


def _init(key: jax.Array, width: int) -> dict[str, jax.Array]:
    return {"weight": jnp.zeros(width), "bias": jnp.zeros(())}


def _value(weights: Mapping[str, jax.Array], hidden: jax.Array, *, critic_rate: Positive = 10.0) -> jax.Array:
    """Adam's steps have one size whatever the gradient's, so a factor here acts as one on the learning rate.

    Options of PPO:
      critic_rate: The value head learns this many times as fast as the policy.
    """
    return critic_rate * (hidden @ weights["weight"] + weights["bias"])


def _error(values: jax.Array, returns: jax.Array, *, value_coef: NonNegative = 1.0) -> jax.Array:
    """The critic's loss.

    Options of PPO:
      value_coef: The weight of the critic's squared error in the loss.
    """
    return value_coef * (values - returns) ** 2


def _usual_steps(setup: Setup) -> dict[str, str]:
    return {"gae_over": "tokens" if isinstance(setup.task, SingleTurnTask) else "turns"}


@method(head=Head(_init, _value, _error), check=_usual_steps)
def ppo(
    key: jax.Array,
    rewards: Rewards,
    *,
    gae_over: Literal["tokens", "turns"] | None = None,
    gae_lambda: Share = 0.95,
    gamma: Share = 1.0,
) -> Advantages:
    """GAE of each turn's score, whitened over the step.

    The critic predicts in standard deviations of the step's returns, from their mean, so the rewards' scale is of no
    account.

    Options of PPO:
      gae_over: What counts as one action. The default is turns on an environment, and otherwise tokens.
      gae_lambda: With 1 an advantage rests on the episode's rewards, and with 0 on the critic's next value.
      gamma: The discount from one action to the next.
    """
    assert rewards.predictions is not None
    predictions, lengths = rewards.predictions, rewards.turn_lengths * rewards.mask[..., None]
    scores = (rewards.turn_values * rewards.weights[:, None, None]).sum(-1)  # [B, G, T]
    ends, positions = lengths.cumsum(-1), jnp.arange(predictions.shape[-1])
    turn = (positions[:, None] >= ends[:, :, None]).sum(-1)  # [B, G, L]; T on padding

    def by_token(of_turns: jax.Array) -> jax.Array:
        return jnp.take_along_axis(of_turns, turn, -1, mode="fill", fill_value=0)

    if over_turns := gae_over == "turns":  # A turn's value is that before its first token.
        predictions, real = jnp.take_along_axis(predictions, ends - lengths, -1, mode="clip"), lengths > 0
    else:  # A turn's score comes with its last token.
        scores, real = by_token(scores) * (by_token(ends) == positions + 1), positions < ends[..., -1:]
    returns = kernels.gae(scores, 0 * scores, mask=real, gamma=gamma, lam=1.0)
    mean, spread = returns.mean(where=real), returns.std(where=real)
    varies = spread > 1e-5 * jnp.abs(returns).max()  # Rounding alone must not become a full-size advantage.
    values = mean + spread * predictions
    advantages = jnp.where(varies, kernels.gae(scores, values, mask=real, gamma=gamma, lam=gae_lambda) / spread, 0)
    whitened = kernels.group_normalize(advantages.ravel(), mask=real.ravel()).reshape(real.shape)
    explained = jnp.where(varies, 1 - (returns - values).var(where=real) / spread**2, jnp.nan)
    targets, metrics = advantages + predictions, {"explained_variance": explained}
    if over_turns:
        return Advantages(turns=whitened, targets=by_token(targets), metrics=metrics)
    return Advantages(tokens=whitened, targets=targets, metrics=metrics)
