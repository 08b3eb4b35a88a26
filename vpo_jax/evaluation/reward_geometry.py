"""How the reward vectors of one prompt's candidates lie. Everything here takes rewards `[N, D]`."""

from typing import NamedTuple

import numpy as np

_MIN_SPREAD = 1e-6  # Below this standard deviation, group normalisation gives no gradient either.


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
    return np.array([not ((rewards >= own).all(axis=1) & (rewards > own).any(axis=1)).any() for own in rewards])


def value_of_choice(rewards: np.ndarray, weights: np.ndarray) -> Choice:
    """Compares the pool with its best single candidate, over weights `[K, D]`. A tie is a win for both."""
    scores = weights @ (rewards - rewards.mean(axis=0)).T
    regret = scores.max(axis=1, keepdims=True) - scores
    return Choice(
        winner_changes=float((regret > _MIN_SPREAD).mean(axis=0).min()),
        gain=float(regret.mean(axis=0).min()),
        spread=float(scores.std(axis=1).mean()),
    )
