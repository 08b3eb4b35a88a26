import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vpo_jax import kernels

normalize = jax.jit(kernels.group_normalize, static_argnames=("scale", "ddof"))


@pytest.mark.parametrize(("scale", "ddof"), [("std", 0), ("std", 1), ("mean", 0), ("none", 0)])
def test_each_group_follows_the_formula_on_its_real_rollouts(scale, ddof):
    rewards = np.random.default_rng(0).random((7, 6))
    mask = np.tri(7, 6, -1, dtype=bool)[:, ::-1]  # groups of 0 to 6
    expected = np.zeros((7, 6))
    for row in range(2, 7):
        real = rewards[row, mask[row]]
        divisor = {"std": real.std(ddof=ddof) + 1e-6, "mean": real.mean() + 1e-6, "none": 1}[scale]
        expected[row, mask[row]] = (real - real.mean()) / divisor
    result = normalize(np.where(mask, rewards, np.nan), mask=mask, scale=scale, ddof=ddof)
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert not np.any(result[~mask])


@pytest.mark.parametrize("scale", ["std", "mean", "none"])
def test_equal_rewards_give_exactly_zero(scale):
    rewards = np.array([[value] * 8 for value in (0.35, 1000.1, -1000.1, 0, 1e30)] + [[0.35] * 7 + [0.350001]])
    assert not np.any(normalize(rewards, scale=scale))
    assert not np.any(normalize(rewards, mask=np.arange(8) > 0, scale=scale))


def test_an_offset_costs_no_accuracy():
    np.testing.assert_allclose(normalize(np.array([1e7, 1e7 + 1] * 4)), [-1, 1] * 4, atol=1e-5)


def test_dividing_by_the_mean_keeps_the_sign_and_stays_bounded_under_zero():
    result = normalize(np.array([[-3.0, -1.0], [-1.0, 1.0]]), scale="mean")
    np.testing.assert_allclose(result, [[-0.5, 0.5], [-1, 1]], atol=1e-5)


def test_a_nan_in_a_real_reward_is_not_hidden():
    assert np.isnan(normalize(np.array([1.0, np.nan]))).all()


@pytest.mark.parametrize("dtype", [bool, np.int32, np.uint8, np.float64, jnp.bfloat16])
def test_any_dtype_gives_float32(dtype):
    result = normalize(np.array([0, 1], dtype))
    assert result.dtype == jnp.float32
    np.testing.assert_allclose(result, [-1, 1], atol=1e-5)


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="std, mean, none"):
        kernels.group_normalize(np.ones(3), scale="max")
    with pytest.raises(AssertionError, match="broadcastable"):
        kernels.group_normalize(np.ones(3), mask=np.ones(2, bool))
    with pytest.raises(AssertionError, match="rank"):
        kernels.group_normalize(1.0)


def test_a_turn_is_normalised_over_those_that_reach_it_or_else_over_all_turns():
    rewards = np.random.default_rng(0).normal(size=(2, 6, 5))
    mask = np.arange(5) < np.array([[5, 4, 3, 3, 2, 1], [1, 1, 2, 0, 0, 0]])[..., None]
    expected = np.zeros_like(rewards)
    for batch, row, turn in np.argwhere(mask):
        peers = rewards[batch, mask[batch, :, turn], turn]
        peers = peers if len(peers) >= 4 else rewards[batch][mask[batch]]
        expected[batch, row, turn] = (rewards[batch, row, turn] - peers.mean()) / (peers.std() + 1e-6)
    result = jax.jit(kernels.turn_advantages)(np.where(mask, rewards, np.inf), mask)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_merge_ties_evens_out_rounding_and_nothing_else():
    near = np.nextafter(np.float32(1000), np.float32(0))
    scores = np.array([[1000, near, np.nan], [1000, near, 999]], np.float32)
    merged = jax.jit(kernels.merge_ties)(scores, ~np.isnan(scores))
    np.testing.assert_array_equal(merged, [[1000, 1000, 0], scores[1]])
    cancelled = np.array([1000 - near, 0], np.float32)
    np.testing.assert_array_equal(kernels.merge_ties(cancelled), cancelled)
    assert not np.ptp(kernels.merge_ties(cancelled, magnitude=np.full(2, 2000)))
