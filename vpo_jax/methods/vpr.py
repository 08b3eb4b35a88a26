"""VPR (arXiv 2605.10325), which gives each turn of an environment its own reward, and the paper's baselines."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp

from vpo_jax import Environment, Episode, Group, Problem, Rewards, Setup, Step, UserError, kernels, method
from vpo_jax.config.fields import Count
from vpo_jax.methods.grpo import grpo

_VALUE_ROLLOUTS_AT_ONCE = 1024

Baseline = Literal["batch", "group"]
outcome = method(grpo)


def environment_of(setup: Setup) -> Environment:
    if not isinstance(task := setup.task, Environment):
        raise UserError(f"{setup.method} credits an environment's turns, and {task.name!r} has one. Use grpo or vpo.")
    return task


def with_one_outcome(setup: Setup) -> Environment:
    task = environment_of(setup)
    if any(len(task.dimensions(record)) > 1 for record in setup.records[:1]):
        raise UserError(
            f"{setup.method} reads one outcome, and {task.name!r} has several. Use outcome or vpo_pool, to which "
            "--path_penalty, --path_bonus and --oracle_weight add rewards for each turn."
        )
    return task


def _by_turn(values: jax.Array, rewards: Rewards, baseline: str) -> jax.Array:
    real = rewards.mask[..., None] & (rewards.turn_lengths > 0)
    shape = (-1, values.shape[-1]) if baseline == "batch" else values.shape
    return kernels.turn_advantages(values.reshape(shape), real.reshape(shape)).reshape(values.shape)


def _check_oracle(setup: Setup) -> None:
    if type(task := environment_of(setup)).oracle is Environment.oracle:
        raise UserError(f"vpr learns from an oracle, and {task.name!r} has none. Give it one, or use mc_pr or rlvp.")


@method(check=_check_oracle)
def vpr(key: jax.Array, rewards: Rewards, *, turn_baseline: Baseline = "batch") -> jax.Array:
    """The oracle's mark on each action, normalised over the episodes that reach that turn.

    Options of VPR and RLVP:
      turn_baseline: Whether vpr and mc_pr compare a turn with the whole batch's, or with its own group's.
    """
    return _by_turn(rewards.signals["oracle"], rewards, turn_baseline)


def _sample_with_values(step: Step, *, value_rollouts: Count = 100) -> list[Group]:
    """Gives each turn the signal "value": the share of fresh rollouts from the state before it that succeed.

    Options of VPR and RLVP:
      value_rollouts: How many rollouts mc_pr plays from each state to estimate its value.
    """
    groups = step.sample(step.problems())
    states: dict[tuple[int, int, bytes], Problem] = {}  # Episodes of a group that meet in a state share its value.
    for b, group in enumerate(groups):
        for episode in group.episodes:
            before = [group.problem.state, *(turn.feedback.state for turn in episode.turns)]
            for t, turn in enumerate(episode.turns):
                posed = dataclasses.replace(group.problem, prompt=turn.context, state=before[t], turns_taken=t)
                states.setdefault((b, t, turn.context.tobytes()), posed)
    problems, size, rollouts = list(states.values()), max(_VALUE_ROLLOUTS_AT_ONCE // value_rollouts, 1), []
    for start in range(0, len(problems), size):
        rollouts += step.sample(problems[start : start + size], value_rollouts, draw=1 + start, measured=False)
    values = dict(zip(states, map(_success_rate, rollouts), strict=True))

    def valued(b: int, episode: Episode) -> Episode:
        turns = [
            dataclasses.replace(turn, signals={**turn.signals, "value": values[b, t, turn.context.tobytes()]})
            for t, turn in enumerate(episode.turns)
        ]
        return dataclasses.replace(episode, turns=tuple(turns))

    return [Group(group.problem, tuple(valued(b, x) for x in group.episodes)) for b, group in enumerate(groups)]


def _success_rate(group: Group) -> float:
    outcomes = [episode.rewards[0, 0] for episode in group.episodes if not episode.unscored]
    return float(sum(outcomes)) / max(len(outcomes), 1)


def _check_turns(setup: Setup) -> None:
    if not (task := with_one_outcome(setup)).replayable:
        raise UserError(
            f"{setup.method} plays on from the middle of episodes, and {task.name!r} cannot rebuild its live world. "
            "Set `replayable = True` on it if the same replies always give the same episode, or use another method."
        )


@method(collect=_sample_with_values, check=_check_turns)
def mc_pr(key: jax.Array, rewards: Rewards, *, turn_baseline: Baseline = "batch") -> jax.Array:
    """The same for each action's change in the chance of success. After the last turn, the outcome is known."""
    values = rewards.signals["value"]
    following = jnp.roll(values, -1, axis=-1).at[..., -1].set(0)  # 0 past an episode's end
    return _by_turn(following + rewards.turn_values[..., 0] - values, rewards, turn_baseline)
