"""The best of k candidates for a search that takes whole replies, each in the order of writing."""

import collections
from collections.abc import Sequence

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.kernels.subsets import all_under


def replies_in(pool: Sequence[CandidateRow]) -> tuple[np.ndarray, list[int]]:
    """The positions `[N, M]` of the whole replies' candidates, and those of the rest.

    A whole reply has the most candidates. A pool's size may cut its last reply short.
    """
    replies = collections.defaultdict(list)
    for position, row in sorted(enumerate(pool), key=lambda item: (item[1].rollout, item[1].candidate)):
        replies[row.rollout].append(position)
    size = max(map(len, replies.values()))
    rest = [position for own in replies.values() if len(own) < size for position in own]
    return np.array([own for own in replies.values() if len(own) == size]), rest


def ordered_maxima(scores: np.ndarray, pool: Sequence[CandidateRow], ks: Sequence[int]) -> np.ndarray:
    """At each of `ks`, the mean over the rows of `scores` `[W, pool]` of the expected best.

    The search takes random whole replies, and then the first candidates of one more. Shorter replies come last.
    """
    whole, rest = replies_in(pool)
    count, size = whole.shape
    best = np.maximum.accumulate(scores[:, whole], axis=-1).reshape(len(scores), -1)
    order = np.argsort(best, kind="stable")
    ranked = np.take_along_axis(best, order, -1)
    # The expected best is the highest score less each gap between two scores, times the chance of staying under it.
    gaps, under = np.diff(ranked), np.cumsum(order % size == size - 1, -1)[:, :-1]
    shares = []  # for each count of replies that are wholly under, the gaps times the replies under up to an answer
    for answer in range(size):
        begun = np.cumsum(order % size == answer, -1)[:, :-1]
        shares.append(np.bincount(under.ravel(), (gaps * begun).ravel(), count + 1) / (count * len(scores)))

    def expected(k: int) -> float:
        if k >= whole.size:
            return float(scores[:, [*whole.flat, *rest[: k - whole.size]]].max(1).mean())
        others, answer = divmod(k - 1, size)
        chances = all_under(count, np.array([count - 1]), others)
        return float(ranked[:, -1].mean() - (shares[answer] - shares[-1]) @ chances - shares[-1][1:] @ chances[:-1])

    return np.array([expected(k) for k in ks])
