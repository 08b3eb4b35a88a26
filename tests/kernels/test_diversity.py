import jax
import numpy as np
from scipy.spatial.distance import pdist

from vpo_jax import kernels
from vpo_jax.kernels.diversity import mean_distance

diversity = jax.jit(kernels.reward_diversity)


def test_diversity_is_the_mean_l1_distance_over_pairs():
    pools = np.random.default_rng(0).normal(size=(2, 1000, 3))
    np.testing.assert_allclose(diversity(pools), [pdist(pool, "cityblock").mean() for pool in pools], rtol=1e-5)


def test_small_pools():
    assert diversity(np.array([[1, 0], [0, 1]], bool)) == 2
    assert diversity(np.full((5, 2), 1000.1)) == 0
    assert diversity(np.ones((1, 2))) == 0


def test_the_formula_keeps_numpy_arrays_on_the_host_in_double_precision():
    pools = np.random.default_rng(1).normal(size=(2, 9, 3))
    found = mean_distance(pools)
    assert type(found) is np.ndarray and isinstance(kernels.reward_diversity(pools), jax.Array)
    np.testing.assert_allclose(found, [pdist(pool, "cityblock").mean() for pool in pools], rtol=1e-13)
    assert mean_distance(np.array([[1, 0], [0, 1], [0, 1]])) == 4 / 3
