import numpy as np
import pytest
from scipy import signal

from vpo_jax import kernels

RNG = np.random.default_rng(0)
REWARDS, VALUES = RNG.normal(size=(2, 4, 9))
MASK = np.vstack([RNG.random((3, 9)) < 0.7, np.zeros(9, bool)])


def filtered(rewards, values, gamma, lam):
    errors = rewards + gamma * np.append(values[1:], 0) - values
    return signal.lfilter([1], [1, -gamma * lam], errors[::-1])[::-1]


def averaged(rewards, values, gamma, lam):
    """The paper's definition: the n-step advantages, weighted by powers of λ."""
    values, size = np.append(values, 0), len(rewards)

    def n_step(t, n):
        return rewards[t : t + n] @ gamma ** np.arange(n) + gamma**n * values[t + n] - values[t]

    shorter = [sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, size - t)) for t in range(size)]
    return [shorter[t] + lam ** (size - t - 1) * n_step(t, size - t) for t in range(size)]


@pytest.mark.parametrize("reference", [filtered, averaged])
@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 0.95), (0.9, 0.5), (0.9, 1.0), (1.0, 0.0)])
def test_gae_equals_its_references_and_passes_over_masked_steps(reference, gamma, lam):
    found = kernels.gae(*np.where(MASK, [REWARDS, VALUES], np.nan), mask=MASK, gamma=gamma, lam=lam)
    assert not found[~MASK].any()
    for row, real in enumerate(MASK[:3]):
        wanted = reference(REWARDS[row, real], VALUES[row, real], gamma, lam)
        np.testing.assert_allclose(found[row][real], wanted, atol=1e-5)
