"""From a step's episodes to the estimator's arrays, and through it to each turn's advantage."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from vpo_jax.rollouts.episodes import Group
from vpo_jax.tasks.environment import DIMENSIONS
from vpo_jax.training.estimators import EstimatorOptions, Scores
from vpo_jax.training.methods import Method
from vpo_jax.training.turn_estimators import TurnOptions, TurnScores


def estimate(method: Method, groups: Sequence[Group], config: Any, step: int, max_turns: int) -> np.ndarray:
    """Advantages `[B, G, T]` for turn t of episode g of group b."""
    scores: Any
    if method.by_turn:
        kind: Any = TurnOptions
        scores = gather_turn_scores(groups, max_turns, config, step)
    else:
        kind = EstimatorOptions
        scores = gather_scores(groups, config.prompts_per_step, alpha_at(config, step))
    options = kind(**{name: getattr(config, name) for name in kind.__annotations__})
    advantages = np.asarray(_run(np.uint32(config.seed), np.uint32(step), scores, method.estimator, options))
    return np.broadcast_to(np.atleast_3d(advantages), (*scores.mask.shape, max_turns))[: len(groups)]


def alpha_at(config: Any, step: int) -> np.ndarray:
    """α moves geometrically from `alpha` at step 1 to `final_alpha`, `alpha_steps` later."""
    if not config.alpha_steps:
        return np.asarray(config.alpha)
    progress = min((step - 1) / config.alpha_steps, 1)
    return np.asarray(config.alpha) ** (1 - progress) * np.asarray(config.final_alpha) ** progress


def gather_scores(groups: Sequence[Group], count: int, alpha: np.ndarray) -> Scores:
    """Host arrays for `count` groups; those beyond the given ones are masked."""
    rollouts = count, len(groups[0].episodes)
    candidates = max(group.problem.prompting.candidates for group in groups)
    dims = max(len(group.problem.dimensions) for group in groups)
    arrays: dict[str, Any] = {
        "rewards": np.zeros((*rollouts, candidates, dims), np.float32),
        "mask": np.zeros(rollouts, bool),
        "dim_mask": np.ones((count, dims), bool),
        "weights": np.zeros((count, dims), np.float32),
        "distinct": np.zeros((*rollouts, candidates), bool),
        "lengths": np.zeros(rollouts, np.int32),
        "alpha": np.broadcast_to(alpha, dims).astype(np.float32),
        "floors": np.zeros((count, dims), np.float32),
    }
    for b, group in enumerate(groups):
        own = len(group.problem.dimensions)
        arrays["dim_mask"][b, own:] = False
        arrays["weights"][b, :own], arrays["floors"][b, :own] = group.problem.weights, group.problem.floors
        for g, episode in enumerate(group.episodes):
            arrays["rewards"][b, g, : len(episode.rewards), :own] = episode.rewards
            arrays["mask"][b, g], arrays["lengths"][b, g] = episode.judged, episode.length
            answers = [candidate.answer for candidate in episode.turns[-1].feedback.candidates]
            for m, answer in enumerate(answers):
                arrays["distinct"][b, g, m] = answer is not None and answer not in answers[:m]
    return Scores(**arrays)


def gather_turn_scores(groups: Sequence[Group], max_turns: int, config: Any, step: int) -> TurnScores:
    """Host arrays. Penalty and bonus drop to 0 after `shaping_steps`."""
    shape = len(groups), len(groups[0].episodes), max_turns
    shaped = not config.shaping_steps or step <= config.shaping_steps
    arrays: dict[str, Any] = {
        "rewards": np.zeros((*shape, len(DIMENSIONS)), np.float32),
        "lengths": np.zeros(shape, np.int32),
        "values": np.zeros(shape, np.float32),
        "mask": np.array([[episode.judged for episode in group.episodes] for group in groups]),
        "scripted": np.array([[episode.scripted for episode in group.episodes] for group in groups]),
        "penalty": np.float32(config.penalty * shaped),
        "bonus": np.float32(config.bonus * shaped),
    }
    for b, g in np.ndindex(shape[:2]):
        for t, turn in enumerate(groups[b].episodes[g].turns):
            arrays["rewards"][b, g, t], arrays["values"][b, g, t] = turn.rewards[0], turn.value
            arrays["lengths"][b, g, t] = len(turn.reply.tokens)
    return TurnScores(**arrays)


@jax.jit(static_argnames=("estimator", "options"))
def _run(seed: jax.Array, step: jax.Array, scores: Any, estimator: Any, options: Any) -> jax.Array:
    return estimator(jax.random.fold_in(jax.random.key(seed), step), scores, options)
