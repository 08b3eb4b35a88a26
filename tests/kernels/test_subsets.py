import itertools
from math import comb

import jax
import numpy as np
import pytest

from vpo_jax import kernels
from vpo_jax.kernels.subsets import expected_maxima

best_at_k, pass_at_k, max_at_k = (
    jax.jit(kernel, static_argnums=1) for kernel in (kernels.best_at_k, kernels.pass_at_k, kernels.max_at_k_rewards)
)


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_closed_forms_equal_brute_force_with_ties_masks_and_negative_rewards(k):
    rng = np.random.default_rng(k)
    scores = rng.integers(-3, 3, (28, 6))
    mask = rng.permuted(np.arange(6) < np.arange(28)[:, None] % 7, axis=1)  # groups of 0 to 6
    credit = np.zeros(scores.shape)
    for row in np.flatnonzero(mask.any(-1)):
        subsets = list(itertools.combinations(np.flatnonzero(mask[row]), min(k, mask[row].sum())))
        for subset in map(list, subsets):
            credit[row, subset] += scores[row, subset].max() / len(subsets)
    maxima = scores[:, list(itertools.combinations(range(6), k))].max(-1)

    np.testing.assert_allclose(max_at_k(np.where(mask, scores, np.nan), k, mask=mask), credit, atol=1e-6)
    np.testing.assert_allclose(best_at_k(scores, k), maxima.mean(-1), atol=1e-6)
    np.testing.assert_allclose(pass_at_k(scores > 0, k), (maxima > 0).mean(-1), atol=1e-6)


@pytest.mark.parametrize("k", [1, 30, 500, 1000])
def test_closed_forms_are_accurate_for_a_thousand_samples(k):
    size, subsets = 1000, comb(1000, k)
    ascending = np.sort(np.random.default_rng(0).random(size))
    own = ascending * [comb(below, k - 1) / subsets for below in range(size)]
    shared = ascending * [comb(below - 1, k - 2) / subsets if below and k > 1 else 0 for below in range(size)]
    counts = [0, 1, 7, 500, 1000]
    passed = pass_at_k(np.arange(size) < np.array(counts)[:, None], k)

    np.testing.assert_allclose(best_at_k(ascending, k), own.sum(), rtol=1e-5)
    np.testing.assert_allclose(max_at_k(ascending, k), own + shared.sum() - shared.cumsum(), rtol=1e-5)
    np.testing.assert_allclose(passed, [1 - comb(size - count, k) / subsets for count in counts], rtol=1e-5)
    assert (passed[0], passed[-1]) == (0, 1)


def test_credit_is_exactly_equal_when_every_subset_has_the_same_maximum():
    rewards = np.array([[1000.1] * 6, [1000.1, 3.3, 1000.1, -7.7, 1000.1, 0.1]])
    assert not np.ptp(max_at_k(rewards, 4), axis=-1).any()
    np.testing.assert_array_equal(best_at_k(rewards, 4), np.float32(1000.1))


@pytest.mark.parametrize("kernel", [best_at_k, pass_at_k, max_at_k])
@pytest.mark.parametrize("k", [0, 4])
def test_k_out_of_range_is_refused(kernel, k):
    with pytest.raises(ValueError, match="from 1 to the number of samples, 3"):
        kernel(np.ones(3), k)


@pytest.mark.filterwarnings("error")
def test_the_formula_keeps_numpy_arrays_on_the_host_in_double_precision():
    scores = np.random.default_rng(0).normal(size=(2, 6))
    maxima = [scores[:, list(itertools.combinations(range(6), k))].max(-1).mean(-1) for k in (1, 3, 6, 6)]
    found = expected_maxima(scores, [1, 3, 6, 9])
    assert type(found) is np.ndarray and isinstance(kernels.best_at_k(scores, 3), jax.Array)
    np.testing.assert_allclose(found, np.transpose(maxima), rtol=1e-13)


def test_a_score_that_cannot_win_may_be_minus_infinity():
    assert best_at_k(np.array([-np.inf, 1, 4]), 2) == pytest.approx(3)
