import functools

import jax
import numpy as np
import pytest

from tests.methods import formulas
from tests.methods.formulas import subset_credit
from vpo_jax import kernels
from vpo_jax.config.options import own_options
from vpo_jax.methods.base import find_method
from vpo_jax.methods.vpo import alpha_at
from vpo_jax.types import Rewards

B, G, D = 8, 6, 4
KEY = jax.random.key(0)
OPTIONS = {"num_weights": 10, "ddof": 1, "overlong_tokens": 8, "alpha": (0.5, 1, 2, 1)}
METHODS = ["grpo", "dapo", "random_w", "gdpo", "maxrl", "max_at_k", "multi_axis", "multi_rlvr", "vpo", "vpo_pool"]


def run(name, scores, **changes):
    """The estimator that the trainer finds under this name."""
    estimator = find_method(name).estimator
    return np.asarray(jax.jit(functools.partial(estimator, **own_options(estimator, OPTIONS | changes)))(KEY, scores))


def make_scores(method):
    """Groups of 0 to G real rollouts and 1 to D dimensions, with negative floors, and NaN where masked."""
    rng = np.random.default_rng(0)
    candidates = 3 if method in ("vpo", "multi_rlvr") else 1
    mask = rng.permuted(np.arange(G) < np.array([6, 6, 6, 5, 4, 2, 1, 0])[:, None], axis=1)
    dim_mask = np.arange(D) < np.array([4, 2, 1, 3, 4, 3, 2, 4])[:, None]
    weights = rng.random((B, D)) * dim_mask
    rewards = rng.uniform(-2, 1, (B, G, candidates, D)) * dim_mask[:, None, None]
    return Rewards(
        values=np.where(mask[..., None, None], rewards, np.nan),
        mask=mask,
        dim_mask=dim_mask,
        weights=weights / weights.sum(-1, keepdims=True),
        distinct=rng.random((B, G, candidates)) < 0.7,
        lengths=(lengths := rng.integers(5, 21, (B, G))),
        turn_lengths=lengths[..., None],
        scripted=None,
        turn_values=None,
        signals={},
        step=1,
        max_new_tokens=20,
        floors=-2.0 * dim_mask,
    )


def plain_scores(method):
    """As `make_scores`, with nothing masked, uniform weights, and rollouts that differ only in their rewards."""
    scores = make_scores(method)
    return scores._replace(
        mask=np.ones((B, G), bool),
        dim_mask=np.ones((B, D), bool),
        weights=np.full((B, D), 1 / D),
        distinct=np.ones_like(scores.distinct),
        turn_lengths=np.full((B, G, 1), 15),
        floors=np.full((B, D), -2000.0),
    )


@functools.cache
def drawn_weights(count, sobol):
    scores = make_scores("vpo")
    draw = jax.jit(functools.partial(kernels.dirichlet_weights, KEY, count, D, sobol=sobol))
    return np.asarray(draw(alpha=np.array(OPTIONS["alpha"]), dim_mask=scores.dim_mask), float)


normalize = functools.partial(formulas.normalize, ddof=1)


def reference_group(method, scores, row, sobol):
    real, weights = scores.mask[row], scores.weights[row]
    sets = scores.values[row, real]
    answers = sets[:, 0]
    score, floor = answers @ weights, scores.floors[row] @ weights
    match method:
        case "grpo":
            return normalize(score)
        case "dapo":
            return normalize(score + np.interp(scores.lengths[row, real], [12, 20], [0, -1]))
        case "random_w":
            return normalize(answers @ drawn_weights(1, False)[row, 0])
        case "gdpo":
            return sum(weight * normalize(column) for weight, column in zip(weights, answers.T, strict=True))
        case "maxrl":
            return (score - score.mean()) / (score.mean() - floor + 1e-6)
        case "max_at_k":
            return normalize(subset_credit(score, 3))
        case "multi_axis":
            return sum(normalize(subset_credit(column, 3)) for column in answers.T)
        case "multi_rlvr":
            kept = zip(sets, scores.distinct[row, real], strict=True)
            return normalize([sum(r @ weights - floor for r in each[distinct]) for each, distinct in kept])
        case "vpo":
            draws = drawn_weights(10, sobol)[row]
            return normalize([np.mean([max(w @ r for r in each) for w in draws]) for each in sets])
        case "vpo_pool":
            return normalize(np.mean([subset_credit(answers @ w, 3) for w in drawn_weights(10, sobol)[row]], 0))


def reference(method, scores, sobol=False):
    expected = np.zeros((B, G))
    for row in np.flatnonzero(scores.mask.any(-1)):
        expected[row, scores.mask[row]] = reference_group(method, scores, row, sobol)
    if method == "gdpo":
        expected[scores.mask] = normalize(expected[scores.mask])
    return expected


@pytest.mark.parametrize("method", METHODS)
def test_estimator_equals_a_plain_loop(method):
    scores = make_scores(method)
    result = run(method, scores)
    np.testing.assert_allclose(result, reference(method, scores), atol=1e-4)
    assert result[:5].any(-1).all()
    assert not result[~scores.mask].any()
    assert not result[6].any()  # A rollout alone has no baseline.


@pytest.mark.parametrize("method", ["vpo", "vpo_pool"])
def test_sobol_reaches_the_draws(method):
    scores = make_scores(method)
    np.testing.assert_allclose(run(method, scores, sobol=True), reference(method, scores, sobol=True), atol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [0.35, 1000.1, -1000.1])
def test_a_group_that_scores_alike_gets_exactly_zero_beside_one_that_does_not(method, size):
    rng, scores = np.random.default_rng(1), plain_scores(method)
    candidates = scores.values.shape[2]
    sets = size * rng.random((B, candidates, D))
    sets[1] = size
    rewards = np.stack([sets[:, rng.permutation(candidates)] for _ in range(G)], axis=1)
    rewards[0] = rng.random(rewards[0].shape)
    result = run(method, scores._replace(values=rewards, mask=make_scores(method).mask))
    assert result[0].any()
    assert not result[1:].any()


@pytest.mark.parametrize("method", ["grpo", "dapo", "maxrl", "max_at_k"])
def test_scores_that_differ_only_by_rounding_get_exactly_zero(method):
    rng = np.random.default_rng(0)
    rewards = rng.permuted(rng.uniform(-1000, 1000, (B, 1, 1, D)).repeat(G, 1), axis=-1)
    assert not run(method, plain_scores(method)._replace(values=rewards)).any()


def test_a_small_real_gap_between_large_rewards_survives():
    rewards = np.full((B, G, 1, D), 1000.1)
    rewards[:, 0] += 0.01
    assert (run("grpo", plain_scores("grpo")._replace(values=rewards))[:, 0] > 2).all()


def test_gdpo_does_not_whiten_cancelling_dimensions_into_a_signal():
    rewards = np.zeros((B, G, 1, D))
    rewards[:, 0, 0, 0], rewards[:, 1:, 0, 1] = 1, 0.05
    assert not run("gdpo", plain_scores("gdpo")._replace(values=rewards)).any()


def test_multi_rlvr_ranks_negative_answers_above_repeats_and_silence():
    scores = plain_scores("multi_rlvr")._replace(floors=np.full((B, D), -2.0), values=np.full((B, G, 3, D), -1.0))
    scores.distinct[:, 1:3, 1:] = False  # Rollout 1 repeats its first answer, and rollout 2 gives only one.
    scores.values[:, 2, 1:] = -2
    scores.distinct[:, 3], scores.values[:, 3] = False, -2
    three, repeats, one, silent = run("multi_rlvr", scores)[0, :4]
    assert three > repeats == one > silent


def test_options_turn_the_penalty_off_and_set_k():
    scores = make_scores("grpo")
    for method in ("dapo", "max_at_k"):
        np.testing.assert_allclose(run(method, scores, k=1, overlong_tokens=0), reference("grpo", scores), atol=1e-4)


def test_sft_gives_one_to_every_real_rollout():
    scores = make_scores("sft")
    np.testing.assert_array_equal(run("sft", scores), scores.mask)


@pytest.mark.parametrize("method", ["outcome", "goal_cond", "reves", "vprm"])
def test_methods_that_differ_only_in_their_episodes_estimate_as_grpo(method):
    scores = make_scores("grpo")
    np.testing.assert_allclose(run(method, scores), reference("grpo", scores), atol=1e-4)


def test_dapo_penalises_a_long_reply_and_not_a_long_chain_of_short_ones():
    lengths = np.zeros((B, G, 4), int)
    lengths[:, 0], lengths[:, 1, :2], lengths[:, 2:, 0] = 10, (20, 3), 10
    scores = plain_scores("dapo")._replace(values=np.ones((B, G, 1, D)), turn_lengths=lengths, lengths=lengths.sum(-1))
    chain, long, short, *_ = run("dapo", scores)[0]
    assert chain == short > 0 > long


def test_alpha_follows_its_schedule():
    found = [alpha_at(step, (1.0, 4.0), 0.01, 2) for step in (1, 2, 3, 9)]
    np.testing.assert_allclose(found, [[1, 4], [0.1, 0.2], *[[0.01] * 2] * 2], rtol=1e-6)
