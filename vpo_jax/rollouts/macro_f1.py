"""Macro-F1, which is a figure of all prompts together and no mean over them."""

from collections.abc import Sequence

import numpy as np

Classes = tuple[str, str | None]  # the gold class and the predicted one, which is None if no answer was read


def class_counts(pools: Sequence[Sequence[Classes]]) -> np.ndarray:
    """`[P, 2, C]`: for each prompt and class, the shares that are F1's numerator and its denominator."""
    names = sorted({name for pool in pools for pair in pool for name in pair if name is not None})
    counts = np.zeros((len(pools), 2, len(names)))
    for own, pool in zip(counts, pools, strict=True):
        for gold, predicted in pool:
            for name in (gold, predicted):
                if name is not None:
                    own[:, names.index(name)] += np.array([gold == predicted, 1]) / len(pool)
    return counts


def macro_f1(counts: np.ndarray) -> np.ndarray:
    """`[..., 2, C] → [...]`, from counts summed over prompts: the mean F1 of the classes that occur."""
    hits, totals = counts[..., 0, :], counts[..., 1, :]
    return np.asarray((hits / np.where(totals > 0, totals, 1)).sum(-1) / (totals > 0).sum(-1))
