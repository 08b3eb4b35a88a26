"""What a table of candidates is worth to a search: best@k and its kin, averaged over prompts.

Pools differ in size and dimensions, and every k is wanted at once, so this runs on the host and compiles nothing.
A pool with fewer than k candidates uses all that it has, as in `vpo_jax.kernels`.
"""

import dataclasses
import logging
import zlib
from collections.abc import Sequence

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.kernels.diversity import mean_distance
from vpo_jax.kernels.subsets import expected_maxima
from vpo_jax.rollouts.macro_f1 import class_counts, macro_f1

_DEFAULT_KS = (1, 3, 10, 30)
_WEIGHT_DRAWS = 1000
_BOUNDS = (0.025, 0.975)


@dataclasses.dataclass(frozen=True)
class Summary:
    """Means over prompts, and their 95% bootstrap intervals."""

    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]
    prompts: int
    pool_sizes: tuple[int, int]  # the smallest and the largest

    def __str__(self) -> str:
        return format_summary(self)


def summarize(
    rows: Sequence[CandidateRow], *, ks: Sequence[int] | None = None, seed: int = 0, resamples: int = 1000
) -> Summary:
    """Every metric that the rows allow. `resamples=0` skips the intervals, and so does a single prompt."""
    pools = _pools(rows)
    sizes = [len(pool) for pool in pools]
    ks = _choose_ks(ks, max(sizes))
    known = {field for field in ("solved", "tokens", "seconds") if _is_known(rows, field)}
    means, intervals = average([_measure(pool, ks, known, seed) for pool in pools], seed, resamples)
    if _is_known(rows, "gold_class"):
        counts = class_counts([[(str(row.gold_class), row.predicted_class) for row in pool] for pool in pools])
        means["macro_f1"] = float(macro_f1(counts.sum(0)))
        if resamples and len(pools) > 1:
            low, high = np.quantile(macro_f1(np.tensordot(_repeats(len(pools), seed, resamples), counts, 1)), _BOUNDS)
            intervals["macro_f1"] = float(low), float(high)
    return Summary(means, intervals, len(pools), (min(sizes), max(sizes)))


def average(
    measured: Sequence[dict[str, float]], seed: int, resamples: int = 1000
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """The means of each prompt's own metrics, and their intervals."""
    names = list(dict.fromkeys(name for metrics in measured for name in metrics))
    values = np.array([[metrics.get(name, np.nan) for name in names] for metrics in measured])
    means = dict(zip(names, np.nanmean(values, axis=0).tolist(), strict=True))
    return means, _bootstrap(names, values, seed, resamples)


def best_at_k_curve(rows: Sequence[CandidateRow]) -> np.ndarray:
    """best@k for k = 1 … N, where N is the size of the largest pool. Shape `[N]`."""
    pools = _pools(rows)
    ks = tuple(range(1, max(map(len, pools)) + 1))
    return np.mean([expected_maxima(np.array([row.score for row in pool]), ks) for pool in pools], axis=0)


def objective_matrix(pool: Sequence[CandidateRow]) -> tuple[list[str], np.ndarray]:
    """The names of one prompt's objectives, and its candidates' rewards in them, `[N, D]`."""
    first, names = pool[0], list(pool[0].objectives)
    if any(row.rewards.keys() != first.rewards.keys() or set(row.signals) != set(first.signals) for row in pool):
        raise UserError(
            f"The candidates of prompt {first.prompt_id!r} must all have the dimensions {list(first.rewards)}, "
            f"with the signals {list(first.signals)}."
        )
    if not names:
        raise UserError(f"Prompt {first.prompt_id!r} has no objective. Give it a reward that is not among its signals.")
    return names, np.array([[row.rewards[name] for name in names] for row in pool], dtype=float)


def draw_weights(pool: Sequence[CandidateRow], seed: int = 0) -> np.ndarray:
    """Dirichlet(1) weights `[K, D]` on a prompt's simplex. Tables that share the prompt share its draws."""
    rng = np.random.default_rng([seed, zlib.crc32(pool[0].prompt_id.encode(errors="replace"))])
    names = list(pool[0].objectives)
    return rng.dirichlet(np.ones(len(names)), _WEIGHT_DRAWS)[:, np.argsort(np.argsort(names))]


def format_summary(summary: Summary) -> str:
    """A plain text table, a metric to a line."""
    smallest, largest = summary.pool_sizes
    width = max(map(len, summary.metrics))
    heading = f"{'metric':<{width}}  {'mean':>9}" + ("  95% interval" if summary.intervals else "")
    lines = [heading]
    for name, value in summary.metrics.items():
        interval = "  {:.3f} to {:.3f}".format(*summary.intervals[name]) if name in summary.intervals else ""
        lines.append(f"{name:<{width}}  {value:9.3f}{interval}")
    size = str(largest) if smallest == largest else f"{smallest} to {largest}; a pool under k uses all that it has"
    return "\n".join([*lines, f"Prompts: {summary.prompts}. Candidates per prompt: {size}."])


def _pools(rows: Sequence[CandidateRow]) -> list[list[CandidateRow]]:
    if not rows:
        raise UserError("There are no candidates to measure. Sample at least one for one prompt.")
    return list(by_prompt(rows).values())


def _choose_ks(ks: Sequence[int] | None, pool_size: int) -> tuple[int, ...]:
    if ks is None:
        return (*(k for k in _DEFAULT_KS if k < pool_size), pool_size)
    if not ks or not all(1 <= k <= pool_size for k in ks):
        raise UserError(f"Each k must be from 1 to the pool size, {pool_size}, not {list(ks)}. Sample a larger pool.")
    return tuple(sorted(set(ks)))


def _is_known(rows: Sequence[CandidateRow], field: str) -> bool:
    missing = sum(getattr(row, field) is None for row in rows)
    if 0 < missing < len(rows):
        logging.getLogger(__name__).warning(
            "%d of %d candidates have no %r, so the metrics that need it are left out.", missing, len(rows), field
        )
    return not missing


def _measure(pool: Sequence[CandidateRow], ks: tuple[int, ...], known: set[str], seed: int) -> dict[str, float]:
    """One prompt's metrics."""
    _, rewards = objective_matrix(pool)
    curves = {"best": expected_maxima(np.array([row.score for row in pool]), ks)}
    if "solved" in known:
        curves["pass"] = expected_maxima(np.array([row.solved for row in pool], dtype=float), ks)
    # best@k is linear in the sorted scores, so the mean over the weights can be taken first.
    curves["weighted_best"] = expected_maxima(np.sort(draw_weights(pool, seed) @ rewards.T).mean(axis=0), ks)
    for cost in ("tokens", "seconds"):
        if cost in known:
            curves[cost] = np.minimum(ks, len(pool)) * np.mean([getattr(row, cost) for row in pool])
    metrics = {f"{name}@{k}": value for name, curve in curves.items() for k, value in zip(ks, curve, strict=True)}

    figures = [row.figures for row in pool if row.figures]
    for name in dict.fromkeys(name for own in figures for name in own):
        values = np.array([own[name] for own in figures if name in own])
        metrics[name] = values.mean()
        if name in ("success", "violation_free"):  # in all of k tries: the expected minimum
            metrics |= {
                f"{name}_all@{k}": 1 - x for k, x in zip(ks, expected_maxima(1 - values, ks), strict=True) if k > 1
            }
    if len(pool) > 1:
        metrics["diversity"] = mean_distance(rewards)
    best_of_rollout = {row.rollout: row.score for row in sorted(pool, key=lambda row: row.score)}
    metrics["own_best"] = np.mean(list(best_of_rollout.values()))
    metrics["unparsed"] = np.mean([not row.parsed for row in pool])
    return metrics | {f"reward/{name}": np.mean([row.rewards[name] for row in pool]) for name in pool[0].rewards}


def _bootstrap(names: list[str], values: np.ndarray, seed: int, resamples: int) -> dict[str, tuple[float, float]]:
    """Percentile intervals. `values` is `[prompts, metrics]`, with NaN where a prompt lacks a metric."""
    intervals: dict[str, tuple[float, float]] = {}
    present = ~np.isnan(values)
    for prompts in np.unique(present, axis=1).T:  # Metrics that cover the same prompts share their resamples.
        count = int(prompts.sum())
        if resamples and count > 1:
            columns = np.flatnonzero((present == prompts[:, None]).all(axis=0))
            resampled = _repeats(count, seed, resamples) @ values[prompts][:, columns] / count
            bounds = np.quantile(resampled, _BOUNDS, axis=0)
            intervals |= {names[i]: (low, high) for i, (low, high) in zip(columns, bounds.T.tolist(), strict=True)}
    return {name: intervals[name] for name in names if name in intervals}


def _repeats(prompts: int, seed: int, resamples: int) -> np.ndarray:
    """`[resamples, prompts]`: how often each resample holds each prompt."""
    return np.random.default_rng(seed).multinomial(prompts, np.full(prompts, 1 / prompts), resamples)
