"""Closed forms for the best of a random k-subset.

They are products of ratios, never of binomials, which overflow float32 from N = 132.
"""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from vpo_jax.kernels.inputs import Array, as_float, as_mask


def best_at_k(scores: ArrayLike, k: int) -> jax.Array:
    """The expected maximum of k of the N scores, drawn without replacement. `[..., N] → [...]`."""
    scores = as_float(scores, min_rank=1)
    _check_k(k, scores.shape[-1])
    return expected_maxima(scores, [k])[..., 0]


def pass_at_k(correct: ArrayLike, k: int) -> jax.Array:
    """1 − C(N − c, k) / C(N, k) for c correct samples (arXiv 2107.03374). `[..., N] → [...]`."""
    return best_at_k(as_float(correct, min_rank=1) != 0, k)


def expected_maxima(scores: Array, ks: Sequence[int]) -> Array:
    """The formula of `best_at_k`, for NumPy and JAX arrays alike, at each of `ks`. `[..., N] → [..., len(ks)]`.

    A k above N takes all N scores.
    """
    xp, size = scores.__array_namespace__(), scores.shape[-1]
    rank, drawn = xp.arange(size), xp.asarray([min(k, size) for k in ks])[:, None]
    ranked = xp.flip(xp.sort(scores, axis=-1), axis=-1)[..., None, :]
    can_win = rank <= size - drawn
    expected = (_chance_of_winning(rank, size, drawn) * xp.where(can_win, ranked, 0)).sum(-1)
    # Rounding must not carry the result outside the scores that can win.
    bounded: Array = xp.clip(expected, xp.where(can_win, ranked, xp.inf).min(-1), ranked[..., 0])
    return bounded


def max_at_k_rewards(rewards: ArrayLike, k: int, *, mask: ArrayLike | None = None) -> jax.Array:
    """Each rollout's sum of maxima over the k-subsets that hold it, divided by C(G, k) (arXiv 2505.15201).

    `[..., G] → [..., G]`. A group with fewer than k real rollouts has one subset: all of them.
    """
    rewards = as_float(rewards, min_rank=1)
    mask = as_mask(mask, rewards.shape)
    _check_k(k, rewards.shape[-1])
    count = jnp.maximum(mask.sum(-1, keepdims=True), 1)
    drawn = jnp.minimum(k, count)
    rank = jnp.arange(rewards.shape[-1])
    order = jnp.argsort(jnp.where(mask, -rewards, jnp.inf))
    ranked = jnp.take_along_axis(jnp.where(mask, rewards, 0), order, axis=-1)

    # Every subset reaches `minimum`. Counting from there keeps equal results exactly equal.
    minimum = jnp.take_along_axis(ranked, count - drawn, axis=-1)
    as_winner = jnp.where(rank < count - drawn, ranked - minimum, 0) * _chance_of_winning(rank, count, drawn)
    # A winner's other k − 1 places are spread evenly over the ranks below it.
    to_each_below = as_winner * (drawn - 1) / jnp.maximum(count - 1 - rank, 1)
    total = minimum * (drawn / count) + (as_winner + _sum_before(to_each_below))
    return jnp.where(mask, jnp.take_along_axis(total, jnp.argsort(order), axis=-1), 0)


def centred_gains(scores: jax.Array, replies: int, mask: jax.Array) -> jax.Array:
    """What the answers of a reply, up to each one, add to a search of `replies`. `[..., G, M], [..., G] → [..., G, M]`.

    That is the expected best among those answers and `replies − 1` other replies, less a baseline that leaves this
    reply out: the same figure's mean over the others. A group with no more real replies than the search takes gets 0.
    """
    *batch, size, answers = scores.shape
    real, count = mask[..., None], mask.sum(-1, keepdims=True)
    best = jax.lax.cummax(scores, axis=scores.ndim - 1)
    best = jnp.where(real, best, jnp.where(real, best, -jnp.inf).max((-1, -2), keepdims=True)).reshape(*batch, -1)
    # An expected maximum is a sum over the gaps between sorted scores, each times the chance that it is exceeded.
    order = jnp.argsort(best, stable=True)
    gaps = jnp.diff(jnp.take_along_axis(best, order, -1))[..., None]
    counted = jnp.take_along_axis(mask, order // answers, -1)[..., None] & (
        order[..., None] % answers == jnp.arange(answers)
    )
    begun = jnp.cumsum(counted, -2)[..., :-1, :]  # [..., gaps, M]: the replies that are under a gap up to each answer
    whole, others = begun[..., -1:], count[..., None] - 1

    def among(under: jax.Array, population: jax.Array) -> jax.Array:
        chances = all_under(size, population[..., 0], replies - 1)[..., None]
        return jnp.take_along_axis(chances, jnp.maximum(under, 0), -2)

    def total(own_begun: int, own_whole: int) -> jax.Array:
        """The sums below each rank, for a reply that is itself under the gaps so far, or wholly, or not at all."""
        under, partly = whole - own_whole, begun - whole - own_begun + own_whole
        baseline = (under * among(under - 1, others - 1) + partly * among(under, others - 1)) / jnp.maximum(others, 1)
        terms = gaps * (baseline - own_begun * among(under, others))
        return jnp.cumsum(jnp.concatenate([jnp.zeros_like(counted[..., :1, :], terms.dtype), terms], -2), -2)

    ranks = jnp.argsort(order).reshape(scores.shape)
    above, between, below = total(0, 0), total(1, 0), total(1, 1)
    gains = jnp.take_along_axis(above - between, ranks, -2) + below[..., -1:, :]
    gains += jnp.take_along_axis(between - below, ranks[..., -1:], -2)
    return jnp.where(real & (count[..., None] > replies), gains, 0)


def all_under(size: int, population: Array, drawn: int) -> Array:
    """C(c, drawn) / C(population, drawn) for c from 0 to `size`: that a subset lies within c of its population.

    `[..., 1] → [..., size + 1]`, for NumPy and JAX arrays alike.
    """
    xp = population.__array_namespace__()
    members = xp.arange(size + 1, 0, -1)
    kept = xp.where(members <= population, xp.maximum(members - drawn, 0) / members, 1)
    chances: Array = xp.flip(xp.cumprod(kept, axis=-1), axis=-1)
    return chances


def _chance_of_winning(rank: Array, count: Array | int, k: Array) -> Array:
    """That a rank (0 is best) is the best in the subset: it is drawn, and no better one is."""
    xp, left = rank.__array_namespace__(), count - rank
    enters = xp.where(left > k, k / xp.maximum(left, 1), 0)  # given that no better one has
    chance: Array = xp.where(left == k, 1, enters) * xp.exp(_sum_before(xp.log1p(-enters)))
    return chance


def _sum_before(values: Array) -> Array:
    xp = values.__array_namespace__()
    sums: Array = xp.concatenate([xp.zeros_like(values[..., :1]), xp.cumsum(values, axis=-1)[..., :-1]], axis=-1)
    return sums


def _check_k(k: int, size: int) -> None:
    if not 1 <= operator.index(k) <= size:
        raise ValueError(f"k is {k}, but must be from 1 to the number of samples, {size}.")
