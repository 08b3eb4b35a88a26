"""`vpo_advantages` and `pool_advantages` meet their NumPy references in tests/training/test_estimators.py."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vpo_jax import kernels
from vpo_jax.kernels.subsets import centred_gains

set_reward = jax.jit(kernels.set_reward)


def test_set_reward_is_the_mean_of_the_best_candidate():
    weights = np.array([[1, 0], [0, 1], [0.5, 0.5]])
    rewards = np.array([[[1, 0], [0, 1]], [[1, 0], [1, 0]]])
    np.testing.assert_allclose(set_reward(rewards, weights), [2.5 / 3, 0.5], rtol=1e-6)


def test_a_masked_candidate_never_wins_and_an_empty_set_scores_zero():
    rewards = np.array([[-2, -4], [np.nan, np.inf], [9, 9]])
    candidate_mask = np.array([[True, False, False], [False, False, False]])
    result = set_reward(np.stack([rewards] * 2), np.eye(2), candidate_mask=candidate_mask)
    np.testing.assert_array_equal(result, [-3, 0])


def test_the_three_masks_hide_nan_and_mean_different_things():
    nan = np.nan
    rewards = np.array([[[-2, nan], [nan, nan]], [[nan, nan]] * 2, [[2, nan], [1, nan]], [[nan, nan]] * 2])
    result = jax.jit(kernels.vpo_advantages)(
        jax.random.key(0),
        rewards,
        mask=np.array([True, True, True, False]),
        dim_mask=np.array([True, False]),
        candidate_mask=np.array([[1, 0], [0, 0], [1, 1], [1, 1]]),
    )
    np.testing.assert_allclose(result, np.array([-1, 0, 1, 0]) * 1.5**0.5, atol=1e-5)  # Set rewards are -2, 0 and 2.


def test_mismatched_shapes_are_refused():
    with pytest.raises(AssertionError):
        kernels.set_reward(np.ones((2, 3)), np.ones((5, 4)))
    with pytest.raises(AssertionError, match="rank"):
        kernels.vpo_advantages(jax.random.key(0), np.ones((8, 4)))


def gains_over_subsets(scores, replies, floor):
    """`[G, M]`: each answer's gain, less the other replies' mean gain at that position once its reply is left out."""

    def gain(own, answer, others):
        subsets = itertools.combinations(others, replies - 1)
        rivals = [max([floor, *scores[own, :answer], *scores[list(subset)].ravel()]) for subset in subsets]
        return np.maximum(scores[own, answer] - np.array(rivals), 0).mean()

    result, everyone = np.zeros(scores.shape), set(range(len(scores)))
    for g, m in np.ndindex(scores.shape):
        result[g, m] = gain(g, m, everyone - {g}) - np.mean([gain(j, m, everyone - {g, j}) for j in everyone - {g}])
    return result


@pytest.mark.parametrize(("answers", "replies"), [(1, 1), (1, 3), (3, 1), (3, 3), (2, 4)])
@pytest.mark.parametrize("credit", ["greedy", "unbiased"])
def test_each_answers_credit_is_that_of_brute_force_over_subsets(answers, replies, credit):
    key, rng = jax.random.key(0), np.random.default_rng(answers + replies)
    rewards = rng.integers(-2, 3, (3, 6, answers, 2)).astype(np.float32)  # with ties
    mask = np.array([[1] * 6, [1, 0, 1, 1, 1, 1], [1] * replies + [0] * (6 - replies)], bool)
    rewards[~mask] = np.nan
    found = jax.jit(kernels.answer_advantages, static_argnames=("k", "credit", "num_samples"))(
        key, rewards, k=answers * replies, credit=credit, mask=mask, num_samples=3
    )
    weights = np.asarray(kernels.dirichlet_weights(key, 3, 2, dim_mask=np.ones((3, 2), bool)))
    for b in range(2):
        gains = np.mean([gains_over_subsets(rewards[b, mask[b]] @ w, replies, -2) for w in weights[b]], axis=0)
        gains = gains if credit == "greedy" else np.cumsum(gains[:, ::-1], 1)[:, ::-1]
        np.testing.assert_allclose(found[b, mask[b]], gains / gains.std(), atol=2e-4)
    assert not found[~mask].any() and not found[2].any()  # The search takes all of the last group.


@pytest.mark.parametrize("replies", [1, 2])
def test_on_a_bandit_the_unbiased_credits_mean_gradient_is_the_exact_one_and_the_greedy_ones_is_not(replies):
    """A reply is two pulls of three arms, and the second sees the first. Every group of three replies is listed."""
    arms, weights = np.array([[1, 0], [0, 1], [0.6, 0.6]]), np.array([[0.9, 0.1], [0.2, 0.8]])
    pulls = np.array([*itertools.product(range(3), repeat=2)])
    scores, logits = np.moveaxis(arms[pulls] @ weights.T, -1, 0), np.random.default_rng(0).normal(size=(4, 3))

    def logprobs(logits):
        table = jax.nn.log_softmax(logits)
        return jnp.stack([table[0, pulls[:, 0]], table[1 + pulls[:, 0], pulls[:, 1]]], -1)

    def listed(count, logits):
        draws = np.array([*itertools.product(range(9), repeat=count)])
        return draws, jnp.exp(logprobs(logits).sum(-1)[draws].sum(-1))

    def objective(logits):
        searches, chances = listed(replies, logits)
        return chances @ scores[:, searches].max((-1, -2)).mean(0)

    groups, chances = listed(3, logits)
    so_far = centred_gains(jnp.asarray(scores[:, groups]), replies, jnp.ones((2, *groups.shape), bool)).mean(0)
    greedy = jnp.diff(so_far, prepend=0)

    def mean_gradient(credits):
        return jax.grad(lambda x: replies * chances @ (credits * logprobs(x)[groups]).sum(-1).mean(-1))(logits)

    exact = jax.grad(objective)(logits)
    np.testing.assert_allclose(mean_gradient(jnp.cumsum(greedy[..., ::-1], -1)[..., ::-1]), exact, atol=1e-6)
    assert np.abs(mean_gradient(greedy) - exact).max() > 1e-3


@pytest.mark.parametrize(("size", "k"), [(8, 1), (8, 4), (200, 150)])
def test_single_answers_get_the_normalised_credit_of_max_at_k(size, k):
    key, rewards = jax.random.key(1), np.random.default_rng(k).random((size, 3), np.float32)
    credits = kernels.max_at_k_rewards(kernels.dirichlet_weights(key, 100, 3) @ rewards.T, k).mean(0)
    expected = kernels.group_normalize(credits)
    np.testing.assert_allclose(
        jax.jit(kernels.pool_advantages, static_argnames="k")(key, rewards, k=k), expected, atol=2e-3
    )


def test_a_search_takes_whole_replies_and_equal_replies_get_exactly_nothing():
    key, rewards = jax.random.key(0), np.tile(1000 * np.random.default_rng(0).random((3, 2)), (5, 1, 1))
    assert not jax.jit(kernels.answer_advantages, static_argnames="k")(key, rewards, k=6).any()
    with pytest.raises(ValueError, match="whole replies of 3"):
        kernels.answer_advantages(key, rewards, k=4)
