"""How the reward vectors of one prompt's candidates lie. Everything here takes rewards `[N, D]`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_MIN_SPREAD = 1e-6  # Below this standard deviation, group normalisation gives no gradient either.
_BLOCK = 1024
_SCORES_AT_ONCE = 2**18


class Choice(NamedTuple):
    """What it is worth to pick a candidate after the weights are known."""

    winner_changes: float  # the share of weights under which the most frequent winner loses
    gain: float  # the best for each weighting, less the best single candidate
    spread: float  # the standard deviation of the weighted score, which gives the gain its scale


def covariance(rewards: np.ndarray) -> np.ndarray:
    """`[D, D]`, with exact zeros for the dimensions that do not vary."""
    if len(rewards) < 2:
        return np.zeros((rewards.shape[1],) * 2)
    centred = (rewards - rewards.mean(axis=0)) * (rewards.std(axis=0) > _MIN_SPREAD)
    return np.asarray(centred.T @ centred / len(rewards))


def correlation_terms(rewards: np.ndarray) -> np.ndarray:
    """`[D, D, 2]`: each correlation's numerator and denominator, so that they can be summed over prompts."""
    matrix = covariance(rewards)
    spread = np.sqrt(matrix.diagonal())
    return np.stack([matrix, np.outer(spread, spread)], axis=-1)


def effective_rank(rewards: np.ndarray) -> float:
    """The exponential of the entropy of the correlation matrix's spectrum. Some dimension must vary."""
    varying = rewards[:, covariance(rewards).diagonal() > 0]
    spectrum = np.linalg.svd((varying - varying.mean(axis=0)) / varying.std(axis=0), compute_uv=False) ** 2
    shares = spectrum[spectrum > 0] / spectrum.sum()
    return float(np.exp(-(shares * np.log(shares)).sum()))


def on_pareto_front(rewards: np.ndarray) -> np.ndarray:
    """`[N]`: true where no other candidate is as good in every dimension and better in one."""
    points, inverse = np.unique(rewards, axis=0, return_inverse=True)
    front = np.zeros(len(points), bool)
    left = np.arange(len(points))[::-1]  # In this order, a point can be dominated only by earlier ones.
    while len(left):
        leaders = left[:_BLOCK]
        counts = _count_as_good(points[leaders], points[left])
        front[leaders] = counts[:_BLOCK] == 1  # itself
        left = left[_BLOCK:][counts[_BLOCK:] == 0]
    return front[inverse.ravel()]


def _count_as_good(rivals: np.ndarray, points: np.ndarray) -> np.ndarray:
    """For each point, how many rivals are as good in every dimension. Sets of rivals are rows of bits."""
    members = np.packbits(np.eye(len(rivals) + 1, len(rivals), -1, bool), axis=1)  # nobody, and then each rival
    common = np.full((len(points), members.shape[1]), 255, np.uint8)
    for theirs, ours in zip(-rivals.T, -points.T, strict=True):
        order = np.argsort(theirs)
        best_few = np.bitwise_or.accumulate(members[np.r_[0, order + 1]])
        common &= best_few[np.searchsorted(theirs[order], ours, side="right")]
    return np.asarray(np.bitwise_count(common).sum(axis=1))


def weighted_scores(rewards: np.ndarray, weights: np.ndarray) -> Iterator[np.ndarray]:
    """The scores `[K, N]` under weights `[K, D]`, a few rows at a time, so that a large pool fits in memory."""
    rows = max(_SCORES_AT_ONCE // len(rewards), 1)
    return (weights[start : start + rows] @ rewards.T for start in range(0, len(weights), rows))


def value_of_choice(rewards: np.ndarray, weights: np.ndarray) -> Choice:
    """Compares the pool with its best single candidate, over weights `[K, D]`. A tie is a win for both."""
    losses, regrets, spread = np.zeros(len(rewards)), np.zeros(len(rewards)), 0.0
    for scores in weighted_scores(rewards - rewards.mean(axis=0), weights):
        regret = scores.max(axis=1, keepdims=True) - scores
        losses += (regret > _MIN_SPREAD).sum(axis=0)
        regrets += regret.sum(axis=0)
        spread += scores.std(axis=1).sum()
    return Choice(*(float(total / len(weights)) for total in (losses.min(), regrets.min(), spread)))
