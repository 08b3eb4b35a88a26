"""A real step of every built-in method equals its formulas, and the gradient of a plain loss over whole sequences.

A method that is wired to another estimator, collector or default fails here. `recorded/` holds a starting model of
about 25,000 weights for each task.
"""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpo_jax
from tests.methods.formulas import advantages_of
from tests.support import repeated
from vpo_jax.config.plan import SMALL, STANDARD
from vpo_jax.methods.base import METHODS

MODELS = Path(__file__).with_name("recorded")
B, G = 4, 6
SHARED = {"prompts_per_step": B, "group_size": G, "mesh": "fsdp=1", "workers": 1}
TASKS = {
    "maze": {"train_size": 10},
    "mini_sudoku": {"train_size": 20, "min_blanks": 3, "max_blanks": 5},
    "tictactoe": {},
    "fileops": {"turns": 5},
    "rob": {"train_size": 20},
}
# A case's name starts with its method's.
CASES = {
    **{name: ("maze", {}) for name in ("sft", "grpo", "gdpo", "maxrl", "max_at_k", "multi_axis", "random_w")},
    **{name: ("maze", {}) for name in ("goal_cond", "multi_rlvr", "vpo", "vpo_pool", "distill")},
    "dapo": ("maze", {"max_new_tokens": 10}),
    "vpo, free form": (
        "maze",
        {"free_form": True, "alpha": (1, 2, 0.5, 1), "final_alpha": 0.1, "alpha_steps": 2, "sobol": True, "ddof": 1},
    ),
    "grpo, loss": (
        "maze",
        {"kl_coef": 0.1, "entropy_coef": 0.01, "average": "sequence", "ratio": "sequence"}
        | {"max_new_tokens": 10, "mask_truncated": True},
    ),
    "grpo, cispo": ("maze", {"loss": "cispo", "clip_high": 0.5}),
    "reves": ("mini_sudoku", {"rebuild_every": 4}),
    "outcome, chains": ("mini_sudoku", {"revisions": 2}),
    "vpr": ("tictactoe", {}),
    "mc_pr": ("tictactoe", {"value_rollouts": 2}),
    "outcome": ("tictactoe", {}),
    "sft, turns": ("fileops", {}),
    "rlvp": ("fileops", {"potential": True}),
    "grpo, rules": ("fileops", {"path_penalty": 0.5, "path_bonus": 0.1}),
    "vprm": ("rob", {}),
}
LOSS = {"kl_coef": 1e-3, "clip_high": 0.2, "entropy_coef": 0.0, "average": "token", "ratio": "token"}
OWN_LOSS = {name: {"kl_coef": 0.0} for name in ("sft", "rlvp", "distill")} | {"dapo": {"kl_coef": 0, "clip_high": 0.28}}


def test_every_method_has_a_case():
    assert {case.partition(",")[0] for case in CASES} == set(METHODS) - {"ppo"}  # It has test_ppo.py.


@pytest.mark.parametrize("case", CASES)
def test_a_step_equals_the_formulas(case, tmp_path, monkeypatch):
    # These models' own default has no KL, which would hide whether a method turns it off.
    monkeypatch.setattr("vpo_jax.training.planning.SMALL", dataclasses.replace(SMALL, kl_coef=STANDARD.kl_coef))
    method, (task, options) = case.partition(",")[0], CASES[case]
    start, teacher = vpo_jax.load_policy(MODELS / task, mesh="fsdp=1"), None
    settings = SHARED | options | {"task": task, "task_options": TASKS[task], "model": MODELS / task, "method": method}
    if method == "distill":
        teacher = scaled(start, 0.9)
        vpo_jax.export(teacher, settings.setdefault("teacher", tmp_path / "teacher"))

    with vpo_jax.Trainer(vpo_jax.TrainConfig(**settings)) as trainer:
        if "alpha_steps" in options or method == "dapo":  # In step 2, α has moved, and a group does not vary.
            trainer.step()
        trainer.policy.params.update(scaled(trainer.policy, 1.1).params)  # It leaves its reference, at no step's cost.
        groups = off_policy(trainer.rollout())
        expected, found = advantages_of(method, groups, trainer.steps_done + 1, **options), trainer.advantages(groups)
        loss = LOSS | OWN_LOSS.get(method, {}) | options
        plain = plain_update(trainer.policy, start, teacher, groups, expected, **loss)
        metrics = trainer.update(groups, found)

    check_episodes(method, task, options, groups, metrics)
    assert plain["grad_norm"] > 0.01 and (expected.any() or method == "distill")
    for b, g in np.ndindex(found.shape[:2]):
        turns = len(groups[b].episodes[g].turns)
        np.testing.assert_allclose(expected[b, g, :turns], np.resize(found[b, g], turns), atol=2e-4)
    assert (metrics["kl"] is not None) == ("kl" in plain)
    assert {name: metrics[name] for name in plain} == pytest.approx(plain, rel=1e-4, abs=2e-6)


def check_episodes(method, task, options, groups, metrics):
    """What each method asks the policy for, and which episodes it trains on."""
    asked = [group.problem.prompting for group in groups]
    scripted = {"sft": [True], "rlvp": [False] * (G - 1) + [True]}.get(method, [False] * G)
    assert [[episode.scripted for episode in group.episodes] for group in groups] == [scripted] * B
    if method == "sft":
        assert {x.candidates for x in asked} == ({1, 3} if task == "maze" else {1})
        return
    episodes, sets = [episode for group in groups for episode in group.episodes], method in ("vpo", "multi_rlvr")
    assert {len(episode.candidates) for episode in episodes} == {3 if sets else 1}
    assert {not x.turns[0].reply.sampled.all() for x in episodes} == {sets and "free_form" not in options}
    assert len({x.goal for x in asked} - {None}) == (B if method == "goal_cond" else 0)
    kinds = sorted("revise" if x.revise else "verify" if x.verify else "answer" for x in asked)
    assert kinds == (["answer", "answer", "revise", "verify"] if method == "reves" else ["answer"] * B)
    if task not in ("tictactoe", "fileops"):
        assert max(len(episode.turns) for episode in episodes) == 1 + options.get("revisions", 0)
    if method == "dapo":
        assert metrics["rollouts"] > B * G
        assert all(len({x.rewards[0] @ group.problem.weights for x in group.episodes}) > 1 for group in groups)
    else:
        assert metrics["rollouts"] == B * scripted.count(False)
    if method == "mc_pr":
        assert {turn.signals["value"] for episode in episodes for turn in episode.turns} == {0, 0.5, 1}


def scaled(policy, factor):
    params = {name: jax.device_put(factor * np.asarray(x), x.sharding) for name, x in policy.params.items()}
    return dataclasses.replace(policy, params=params)


def off_policy(groups):
    """The groups as if other weights had sampled them, so that ratios fall beyond each clip."""
    rng, replace = np.random.default_rng(0), dataclasses.replace

    def moved(turn):
        noise = rng.normal(0, 0.7, len(turn.reply.logprobs)).astype(np.float32)
        return replace(turn, reply=replace(turn.reply, logprobs=turn.reply.logprobs + noise))

    return [
        replace(x, episodes=tuple(replace(y, turns=tuple(map(moved, y.turns))) for y in x.episodes)) for x in groups
    ]


@jax.jit
def scored(policy, sequences, targets):
    """The targets' log-probs, and the entropies. A target differs from the next token where a tag replaced a stop."""
    logprobs = jax.nn.log_softmax(policy.logits(sequences[:, :-1]))
    return jnp.take_along_axis(logprobs, targets[..., None], -1)[..., 0], -(jnp.exp(logprobs) * logprobs).sum(-1)


@jax.jit
def pulled_back(policy, sequences, targets, cotangents):
    return jax.vjp(lambda own: scored(own, sequences, targets), policy)[1](cotangents)[0].params


def plain_update(policy, start, teacher, groups, advantages, *, kl_coef, average, mask_truncated=False, **loss):
    """The step's metrics. Each turn is a sequence of its own, with all that came before it."""
    turns = [
        (turn, episode, advantages[b, g, t])
        for b, group in enumerate(groups)
        for g, episode in enumerate(group.episodes)
        for t, turn in enumerate(episode.turns)
        if not (mask_truncated and turn.reply.stop == "length")
    ]
    assert not mask_truncated or len(turns) < B * G
    pairs = [(turn.context, turn.reply.token_ids) for turn, *_ in turns]
    sequences, where = repeated(pairs, 128 * -(-max(len(a) + len(b) for a, b in pairs) // 128))
    targets, old, weights = sequences[:, 1:].copy(), np.zeros(where.shape), np.zeros(where.shape)
    for row, (turn, episode, _) in enumerate(turns):
        drawn = turn.reply.token_ids if turn.reply.drawn is None else turn.reply.drawn  # -1 at the sampler's tags
        targets[row, where[row]], old[row, where[row]] = drawn.clip(min=0), turn.reply.logprobs
        weights[row, where[row]] = (drawn >= 0) / (episode.length if average == "sequence" else 1)
    weights /= weights.sum()

    def in_chunks(function, model, *more):
        """Sequences go 8 at a time, so that few shapes are compiled."""
        model = vpo_jax.Policy(start.spec, model.params)
        padded = jax.tree.map(lambda x: np.pad(x, [(0, -len(x) % 8), (0, 0)]), (sequences, targets, *more))
        return [function(model, *jax.tree.map(lambda x, i=i: x[i : i + 8], padded)) for i in range(0, len(turns), 8)]

    def under(model):
        return [np.concatenate(x)[: len(turns)].astype(float) for x in zip(*in_chunks(scored, model), strict=True)]

    (logprobs, entropy), reference = under(policy), under(start)[0]
    gains = np.array([[advantage] for *_, advantage in turns]) + (under(teacher)[0] - old if teacher else 0)
    scripted = np.array([[episode.scripted] for _, episode, _ in turns])
    values, slopes = clipped(logprobs, old, gains, weights > 0, **loss)
    values, slopes = np.where(scripted, -gains * logprobs, values), np.where(scripted, -gains, slopes)
    kl, bonus = np.exp(reference - logprobs) - (reference - logprobs) - 1, loss["entropy_coef"]
    slopes = slopes + kl_coef * (1 - np.exp(reference - logprobs))
    grads = in_chunks(pulled_back, policy, (np.float32(weights * slopes), np.float32(-bonus * weights)))
    total = jax.tree.map(lambda *parts: sum(map(np.asarray, parts)), *grads)
    return {
        "loss": np.sum(weights * (values + kl_coef * kl - bonus * entropy)),
        "grad_norm": np.sqrt(sum(np.sum(x**2) for x in total.values())),
    } | ({"kl": np.sum(weights * kl)} if kl_coef else {})


def clipped(logprobs, old, advantages, mask, *, clip_high, ratio, loss=None, **_):
    """PPO's term with a dual clip of 3, and its derivative by each log-prob."""
    log_ratio = np.where(mask, logprobs - old, 0)
    ratios = np.exp(log_ratio.mean(-1, where=mask, keepdims=True) if ratio == "sequence" else log_ratio)
    if loss == "cispo":
        return (slopes := -ratios.clip(max=1 + clip_high) * advantages) * logprobs, slopes
    term = np.minimum(ratios * advantages, ratios.clip(0.8, 1 + clip_high) * advantages)
    term = np.where(advantages < 0, np.maximum(term, 3 * advantages), term)
    return -term, np.where(term == ratios * advantages, -term, 0)
