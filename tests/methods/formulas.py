"""Each method's advantages, as plain loops over a step's episodes. Only the random weights come from the package."""

import itertools

import jax
import numpy as np

from vpo_jax import kernels


def normalize(values, ddof=0):
    values = np.asarray(values, float)
    if len(values) < 2 or values.std() < 1e-6:
        return np.zeros(len(values))
    return (values - values.mean()) / (values.std(ddof=ddof) + 1e-6)


def subset_credit(values, k):
    credit = np.zeros(len(values))
    subsets = list(itertools.combinations(range(len(values)), min(k, len(values))))
    for subset in map(list, subsets):
        credit[subset] += values[subset].max() / len(subsets)
    return credit


def advantages_of(method, groups, step, **options):
    """`[B, G, T]`: what each turn's tokens get. `options` are the run's, and their defaults here are the manual's."""
    turns = _of_turns(groups, lambda turn: 1.0)
    if method in ("vpr", "mc_pr"):
        return _by_turn(groups, _of_turns(groups, _signal("oracle")) if method == "vpr" else _value_changes(groups))
    if method == "rlvp":
        return _rlvp(groups, 1, 0.25, 0.25, options.get("potential", False))
    count = {"random_w": 1, "vpo": 100, "vpo_pool": 100}.get(method)
    draws = _drawn_weights(groups, step, count, **options) if count else [None] * len(groups)
    found = np.array([_of_group(method, group, own, **options) for group, own in zip(groups, draws, strict=True)])
    if method == "gdpo":
        found = normalize(found.ravel()).reshape(found.shape) * found.any(-1, keepdims=True)
    rules = 0
    if "path_penalty" in options:
        rules = _rlvp(groups, 0, options["path_penalty"], options["path_bonus"], potential=False)
    return found[..., None] * turns + rules


_dirichlet = jax.jit(kernels.dirichlet_weights, static_argnums=(1, 2), static_argnames="sobol")


def _drawn_weights(groups, step, count, alpha=1.0, final_alpha=1.0, alpha_steps=np.inf, sobol=False, **_):
    """`[B, K, D]`, from the key of this step of a run with seed 0."""
    alpha = np.multiply(alpha, np.divide(final_alpha, alpha) ** min((step - 1) / alpha_steps, 1))
    key, dims = jax.random.fold_in(jax.random.key(0), step), len(groups[0].problem.objectives)
    real = np.ones((len(groups), dims), bool)
    return np.asarray(_dirichlet(key, count, dims, alpha=alpha, dim_mask=real, sobol=sobol), float)


def _of_group(method, group, draws, ddof=0, max_new_tokens=None, **_):
    weights, floors = np.array(group.problem.weights), np.array(group.problem.floors)
    sets = np.array([sum(turn.rewards for turn in episode.turns) for episode in group.episodes], float)  # [G, M, D]
    answers, k = sets[:, 0], len(sets) // 2
    score = answers @ weights
    match method:
        case "sft":
            return np.ones(len(sets))
        case "distill":
            return np.zeros(len(sets))
        case "grpo" | "outcome" | "reves" | "vprm":
            return normalize(score)
        case "goal_cond":
            return normalize(answers @ group.problem.prompting.goal)
        case "random_w":
            return normalize(answers @ draws[0])
        case "dapo":
            lengths = [max(turn.reply.length for turn in episode.turns) for episode in group.episodes]
            return normalize(score - np.interp(lengths, [max_new_tokens * 4 / 5, max_new_tokens], [0, 1]))
        case "gdpo":
            return sum(weight * normalize(column) for weight, column in zip(weights, answers.T, strict=True))
        case "maxrl":
            return (score - score.mean()) / (score.mean() - floors @ weights + 1e-6)
        case "max_at_k":
            return normalize(subset_credit(score, k))
        case "multi_axis":
            return sum(normalize(subset_credit(column, k)) for column in answers.T)
        case "multi_rlvr":
            distinct = [{x.answer: x.rewards for x in own.candidates if x.answer is not None} for own in group.episodes]
            return normalize([sum((r - floors) @ weights for r in own.values()) for own in distinct])
        case "vpo":
            return normalize([np.mean([max(w @ r for r in own) for w in draws]) for own in sets], ddof)
        case "vpo_pool":
            return normalize(np.mean([subset_credit(answers @ w, k) for w in draws], 0))


def _signal(name):
    return lambda turn: turn.signals[name]


def _of_turns(groups, value):
    """`[B, G, T]`, with 0 where there is no turn."""
    longest = max(len(episode.turns) for group in groups for episode in group.episodes)
    return np.array(
        [[[*map(value, x.turns), *[0] * (longest - len(x.turns))] for x in group.episodes] for group in groups], float
    )


def _value_changes(groups):
    changes = _of_turns(groups, lambda turn: 0)
    for b, group in enumerate(groups):
        for g, episode in enumerate(group.episodes):
            values = [*(turn.signals["value"] for turn in episode.turns), episode.candidates[0].solved]
            changes[b, g, : len(episode.turns)] = np.diff(values)
    return changes


def _by_turn(groups, rewards):
    real, result = _of_turns(groups, lambda turn: 1) > 0, np.zeros(rewards.shape)
    for b, g, t in np.argwhere(real):
        peers = rewards[..., t][real[..., t]] if real[..., t].sum() >= 4 else rewards[real]
        result[b, g, t] = (rewards[b, g, t] - peers.mean()) / (peers.std() + 1e-6)
    return result


def _rlvp(groups, outcome_weight, penalty, bonus, potential):
    """The paper's token weights, times the step's tokens, by which the loss divides."""
    violations, credits, progress = (_of_turns(groups, _signal(x)) for x in ("violations", "credits", "progress"))
    lengths = _of_turns(groups, lambda turn: turn.reply.length)
    sampled = np.array([[not episode.scripted for episode in group.episodes] for group in groups])
    reward = outcome_weight * _of_turns(groups, lambda turn: turn.rewards[0, 0]).sum(-1)
    reward += bonus * credits.sum(-1).clip(max=2) - penalty * violations.sum(-1).clip(max=2)
    episode = sampled * (reward - reward.mean(-1, where=sampled, keepdims=True))
    path = bonus * (credits + potential * progress) - penalty * violations
    return episode[..., None] * (lengths > 0) + path * lengths.sum() / max(lengths[path != 0].sum(), 1)
