import functools

import jax
import numpy as np
import pytest

from vpo_jax import kernels

RNG = np.random.default_rng(0)
OLD = -RNG.random((5, 12))
NEW = OLD + RNG.normal(size=(5, 12)) * 0.7 + np.array([[-0.5], [0], [0.1], [1.5], [0]])
ADVANTAGES = RNG.normal(size=(5, 12))
MASK = np.arange(12) < np.array([[12], [7], [1], [10], [0]])


def with_gradient(kernel, *arrays, **options):
    def run(logprobs, *rest):
        loss = functools.partial(kernel, **options)
        return loss(logprobs, *rest), jax.grad(lambda x: loss(x, *rest).sum())(logprobs)

    return jax.jit(run)(*arrays)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
@pytest.mark.parametrize("dual_clip", [3.0, None])
def test_policy_loss_and_gradient_follow_the_formula_whatever_is_masked(ratio, dual_clip):
    expected, slope = np.zeros((2, 5, 12))
    for row, token in np.argwhere(MASK):
        logs, advantage = (NEW - OLD)[row, MASK[row]], ADVANTAGES[row, token]
        rho = np.exp(logs[token] if ratio == "token" else logs.mean())
        gain = min(rho * advantage, np.clip(rho, 0.9, 1.28) * advantage)
        if dual_clip and advantage < 0:
            gain = max(gain, dual_clip * advantage)
        expected[row, token], slope[row, token] = -gain, -gain * (gain == rho * advantage)

    arrays = np.where(MASK, NEW, np.nan), np.where(MASK, OLD, -np.inf), np.where(MASK, ADVANTAGES, np.inf)
    options = {"clip_low": 0.1, "clip_high": 0.28, "dual_clip": dual_clip, "ratio": ratio}
    loss, gradient = with_gradient(kernels.policy_loss, *arrays, mask=MASK, **options)
    np.testing.assert_allclose(loss, expected, rtol=1e-5)
    np.testing.assert_allclose(gradient, slope, rtol=1e-5)


def test_logprobs_as_their_own_old_logprobs_give_the_plain_policy_gradient():
    _, gradient = with_gradient(lambda x: kernels.policy_loss(x, x, ADVANTAGES[:, :1], clip_low=0, clip_high=0), NEW)
    np.testing.assert_allclose(gradient, -ADVANTAGES[:, :1].repeat(12, 1), rtol=1e-6)


def test_a_huge_ratio_is_clipped_without_overflow():
    loss, gradient = with_gradient(kernels.policy_loss, np.zeros(3), np.full(3, -200.0), np.array([1, 0, -1]))
    np.testing.assert_allclose(loss, [-1.2, 0, 3], rtol=1e-6)
    np.testing.assert_array_equal(gradient, 0)


def test_kl_penalty_is_k3_whatever_is_masked():
    arrays = np.where(MASK, NEW, -np.inf), np.where(MASK, OLD, np.nan)
    penalty, gradient = with_gradient(kernels.kl_penalty, *arrays, mask=MASK)
    np.testing.assert_allclose(penalty, MASK * (np.exp(OLD - NEW) - (OLD - NEW) - 1), rtol=1e-3)
    np.testing.assert_allclose(gradient, MASK * (1 - np.exp(OLD - NEW)), rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, NEW[MASK].mean()),
        ({"average": "sequence"}, np.mean([NEW[row, MASK[row]].mean() for row in range(4)])),
        ({"average": "constant"}, NEW[MASK].sum() / (4 * 12)),
        ({"average": "constant", "max_length": 20}, NEW[MASK].sum() / (4 * 20)),
    ],
)
def test_loss_weights_give_the_average_and_zeros_for_an_empty_mask(options, expected):
    assert (kernels.loss_weights(MASK[None], **options) * NEW).sum() == pytest.approx(expected, rel=1e-5)
    assert not kernels.loss_weights(np.zeros((1, 5, 12), bool), **options).any()


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="token, sequence"):
        kernels.policy_loss(NEW, OLD, ADVANTAGES, ratio="batch")
    with pytest.raises(ValueError, match="token, sequence, constant"):
        kernels.loss_weights(MASK, average="sum")
    with pytest.raises(AssertionError, match="broadcastable"):
        kernels.policy_loss(NEW, OLD, np.ones(5))


def test_cispo_equals_the_papers_objective_under_torchs_gradient():
    torch = pytest.importorskip("torch")
    new, old, advantages, mask = map(torch.tensor, (NEW, OLD, ADVANTAGES, MASK))
    wanted = -torch.exp(new.requires_grad_() - old).clamp(max=1.5).detach() * advantages * new * mask
    wanted.sum().backward()
    arrays = np.where(MASK, [NEW, OLD, ADVANTAGES], np.nan)
    value, gradient = with_gradient(kernels.cispo_loss, *arrays, mask=MASK, clip_high=0.5)
    np.testing.assert_allclose([value, gradient], [wanted.detach(), new.grad], atol=1e-5)
    assert (np.exp(NEW - OLD)[MASK] > 1.5).any() and gradient[MASK].all()
