"""The metrics of a mixture: each part's under its name, as in `math/best@1`, and means over the parts."""

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from vpo_jax.evaluation.metrics import Summary
from vpo_jax.evaluation.replies import Replies

_Value = TypeVar("_Value")


def combine(summaries: Mapping[str, Summary], shares: Mapping[str, float]) -> Summary:
    """The means are weighted by the shares, and are of the metrics that all parts have, but for reward dimensions.

    The parts are independent, so the distances from their means to their intervals' ends add in quadrature.
    """
    if "" in summaries:
        return summaries[""]
    parts, weights = list(summaries.values()), np.array([shares[name] for name in summaries], float)
    weights /= weights.sum()
    metrics, intervals = {}, {}
    for name in (x for x in parts[0].metrics if "/" not in x and all(x in part.metrics for part in parts)):
        means = np.array([part.metrics[name] for part in parts])
        metrics[name] = mean = float(weights @ means)
        if all(name in part.intervals for part in parts):
            distances = np.transpose([part.intervals[name] for part in parts]) - means
            below, above = np.linalg.norm(weights * distances, axis=1).tolist()
            intervals[name] = mean - below, mean + above
    for prefix, part in summaries.items():
        metrics |= {f"{prefix}/{name}": x for name, x in part.metrics.items()}
        intervals |= {f"{prefix}/{name}": x for name, x in part.intervals.items()}
    sizes = [size for part in parts for size in part.pool_sizes]
    counts = [dataclasses.astuple(part.replies) for part in parts if part.replies]
    replies = Replies(*map(sum, zip(*counts, strict=True))) if counts else None
    return Summary(metrics, intervals, sum(x.prompts for x in parts), (min(sizes), max(sizes)), replies=replies)


def of_part(values: Mapping[str, _Value], part: str) -> dict[str, _Value]:
    """One part's entries, under the names that they would have in a run of its own. The empty name gets the whole's."""
    if not part:
        return {name: x for name, x in values.items() if "/" not in name}
    return {name.removeprefix(f"{part}/"): x for name, x in values.items() if name.startswith(f"{part}/")}
