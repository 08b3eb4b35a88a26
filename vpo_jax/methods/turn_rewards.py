"""RLVP's path penalties and VPR's oracle rewards, added to the advantages of a method that rewards whole episodes."""

import logging

import jax
import jax.numpy as jnp

from vpo_jax import kernels
from vpo_jax.config.fields import NonNegative, Whole
from vpo_jax.errors import UserError
from vpo_jax.methods.step import Setup
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Advantages, Rewards

_log = logging.getLogger(__name__)


def add_turn_rewards(
    advantages: jax.Array | Advantages,
    rewards: Rewards,
    *,
    path_penalty: NonNegative = 0.0,
    path_bonus: NonNegative = 0.0,
    shaping_steps: Whole = 0,
    oracle_weight: NonNegative = 0.0,
) -> jax.Array | Advantages:
    """`advantages`, plus those of `rlvp` without its outcome, plus `oracle_weight` times those of `vpr`.

    They are added after the method has compared whole episodes. A set's reward looks only at its best members, and
    would otherwise let the others break rules for free.

    Options of VPR and RLVP:
      path_penalty: Adds rlvp's charge for each violation to vpo, vpo_pool, grpo, gdpo and their like.
      path_bonus: Adds rlvp's pay for each credit to those methods.
      oracle_weight: Adds this many times vpr's advantage of each turn to those methods.
    """
    if not (path_penalty or path_bonus or oracle_weight):
        return advantages
    lengths, mask = rewards.turn_lengths, rewards.mask
    real = mask[..., None] & (lengths > 0)
    given = advantages.turns if isinstance(advantages, Advantages) else advantages
    total = real * jnp.atleast_3d(0.0 if given is None else given)
    if path_penalty or path_bonus:
        shaped = (rewards.step <= shaping_steps) | (not shaping_steps)
        episode, path = kernels.path_advantages(
            0.0 * mask,
            rewards.signals["violations"],
            rewards.signals["credits"],
            lengths,
            mask=mask,
            scripted=rewards.scripted,
            penalty=path_penalty * shaped,
            bonus=path_bonus * shaped,
        )
        total += (rewards.lengths * mask).sum() * kernels.path_token_weights(episode, path, lengths, mask=mask)
    if oracle_weight:
        marks, batch = rewards.signals["oracle"], (-1, lengths.shape[-1])
        total += oracle_weight * kernels.turn_advantages(marks.reshape(batch), real.reshape(batch)).reshape(real.shape)
    return advantages._replace(turns=total) if isinstance(advantages, Advantages) else total


def check_turn_rewards(
    setup: Setup, *, path_penalty: float, path_bonus: float, shaping_steps: int, oracle_weight: float
) -> None:
    task, given = setup.task, {"path_penalty": path_penalty, "path_bonus": path_bonus, "oracle_weight": oracle_weight}
    if shaping_steps and not (path_penalty or path_bonus):
        _log.warning("--shaping_steps is not read: it needs --path_penalty or --path_bonus.")
    for name in (name for name, value in given.items() if value):
        if not isinstance(task, Environment):
            raise UserError(f"{name} rewards an environment's turns, and {task.name!r} has one. Leave it out.")
        if name == "oracle_weight" and type(task).oracle is Environment.oracle:
            raise UserError(f"{name} needs an oracle, and {task.name!r} has none. Give it one, or leave that out.")
        if name != "oracle_weight" and not task.rules:
            raise UserError(f"{name} needs rules, and {task.name!r} has none. Give it some, or leave that out.")
