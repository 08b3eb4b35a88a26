"""What a table of candidates is worth to a search: best@k and its kin, averaged over prompts.

Pools differ in size and dimensions, and every k is wanted at once, so this runs on the host and compiles nothing.
A pool with fewer than k candidates uses all that it has, as in `vpo_jax.kernels`.
"""

import collections
import dataclasses
import logging
import zlib
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.ordered import ordered_maxima, replies_in
from vpo_jax.evaluation.replies import SHARES, Replies, replies_of
from vpo_jax.evaluation.reward_geometry import weighted_scores
from vpo_jax.kernels.diversity import mean_distance
from vpo_jax.kernels.subsets import expected_maxima
from vpo_jax.rollouts.macro_f1 import class_counts, macro_f1

DEFAULT_KS = (1, 3, 10, 30)
_COLUMNS = "solved", "tokens", "seconds", "gold_class", "shares", "retrieves", "truncated", "failed"
_WEIGHT_DRAWS = 1000
_RESAMPLES = 1000
_BOUNDS = (0.025, 0.975)


@dataclasses.dataclass(frozen=True)
class Estimates:
    """Means over prompts, and their 95% bootstrap intervals."""

    metrics: dict[str, float]
    intervals: dict[str, tuple[float, float]]

    def ks(self, family: str) -> list[int]:
        """Each k for which there is a metric `family@k`, in rising order."""
        pieces = (metric.partition("@") for metric in self.metrics)
        return sorted(int(k) for name, _, k in pieces if name == family and k.isdecimal())


@dataclasses.dataclass(frozen=True)
class Summary(Estimates):
    """The metrics of a candidate table, their 95% bootstrap intervals, and the table's size."""

    prompts: int
    pool_sizes: tuple[int, int]  # the smallest and the largest
    replies: Replies | None = dataclasses.field(default=None, kw_only=True)  # of a table that has just been sampled

    def __str__(self) -> str:
        """A plain text table, a metric to a line."""
        smallest, largest = self.pool_sizes
        shown = shown_metrics([self])
        width = max(map(len, shown))
        lines = [f"{'metric':<{width}}  {'mean':>9}" + ("  95% interval" if self.intervals else "")]
        for name, value in (item for item in self.metrics.items() if item[0] in shown):
            interval = "  {:.3f} to {:.3f}".format(*self.intervals[name]) if name in self.intervals else ""
            lines.append(f"{name:<{width}}  {value:9.3f}{interval}")
        size = str(largest) if smallest == largest else f"{smallest} to {largest}; a pool under k uses all that it has"
        lines.append(f"Prompts: {self.prompts}. Candidates per prompt: {size}.")
        if self.replies and self.replies.mostly_truncated:
            lines.insert(0, next(self.replies.notes()))
        return "\n".join([*lines, str(self.replies)] if self.replies else lines)


def summarize(
    rows: Sequence[CandidateRow], *, ks: Sequence[int] | None = None, seed: int = 0, resamples: int = _RESAMPLES
) -> Summary:
    """Every metric that the rows allow. `resamples=0` skips the intervals, and so does a single prompt."""
    pools = _pools(rows)
    sizes = [len(pool) for pool in pools]
    ks = _choose_ks(ks, max(sizes), replies_in(pools[0])[0].shape[1])
    found = _estimate(_measure(pools, ks, seed, resamples), seed, resamples)
    if (replies := replies_of(rows)) and replies.unscored:  # No row shows them.
        found.metrics["unscored"] = replies.unscored / replies.sampled
    return Summary(found.metrics, found.intervals, len(pools), (min(sizes), max(sizes)), replies=replies)


def measure_prompts(
    rows: Sequence[CandidateRow], ks: Sequence[int], seed: int
) -> tuple[Estimates, list[dict[str, float]]]:
    """The means at those of these k that a pool reaches, and each prompt's own metrics."""
    pools = _pools(rows)
    measured = _measure(pools, sorted({1, *(k for k in ks if k <= max(map(len, pools)))}), seed, _RESAMPLES)
    return _estimate(measured, seed, _RESAMPLES), measured.prompts


def paired_differences(rows: Sequence[CandidateRow], baseline: Sequence[CandidateRow], seed: int = 0) -> Estimates:
    """Each metric of `rows` less that of `baseline`, on the prompts that both have, up to the k that both reach.

    The caller answers for an id's meaning the same problem in both tables.
    """
    tables = by_prompt(rows), by_prompt(baseline)
    pools = [[table[prompt] for prompt in tables[1] if prompt in tables[0]] for table in tables]
    ks = min((curve_ks([row for pool in side for row in pool]) for side in pools), key=max)
    own, other = (_measure(side, ks, seed, _RESAMPLES) for side in pools)
    pairs = zip(own.prompts, other.prompts, strict=True)
    gains = [{name: a[name] - b[name] for name in a if name in b} for a, b in pairs]
    f1 = None if own.macro_f1 is None or other.macro_f1 is None else own.macro_f1 - other.macro_f1
    return _estimate(_Measured(gains, f1), seed, _RESAMPLES)


def average(
    measured: Sequence[dict[str, float]], seed: int, resamples: int = _RESAMPLES
) -> tuple[dict[str, float], dict[str, tuple[float, float]]]:
    """The means of each prompt's own metrics, and their intervals."""
    names = list(dict.fromkeys(name for metrics in measured for name in metrics))
    values = np.array([[metrics.get(name, np.nan) for name in names] for metrics in measured])
    means = dict(zip(names, np.nanmean(values, axis=0).tolist(), strict=True))
    return means, _bootstrap(names, values, seed, resamples)


def usual_ks(reply_size: int) -> list[int]:
    """The default k, and for replies of several answers also those of one, two and three whole replies."""
    return sorted({*DEFAULT_KS, *(reply_size * count for count in (1, 2, 3) if reply_size > 1)})


def shown_metrics(found: Iterable[Estimates]) -> set[str]:
    """Those that tables show: none that only repeats another, as the ordered ones do where replies hold one answer."""
    metrics = [x.metrics for x in found]
    ordered = any(
        abs(value - own.get(name.removeprefix("ordered_"), value)) > 1e-9
        for own in metrics
        for name, value in own.items()
    )
    hidden = ("own_best", "own_weighted_best", *["ordered_best@", "ordered_weighted_best@"] * (not ordered))
    return {name for own in metrics for name in own if not name.startswith(hidden)}


def curve_ks(rows: Sequence[CandidateRow]) -> list[int]:
    """Enough k for a smooth curve: each up to 32, and then a geometric series up to the largest pool's size."""
    size = max(map(len, _pools(rows)))
    return sorted({*range(1, min(size, 32) + 1), *np.geomspace(min(size, 32), size, 24).round().astype(int).tolist()})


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


def _pools(rows: Sequence[CandidateRow]) -> list[list[CandidateRow]]:
    if not rows:
        raise UserError("There are no candidates to measure. Sample at least one for one prompt.")
    return list(by_prompt(rows).values())


def _choose_ks(ks: Sequence[int] | None, pool_size: int, reply_size: int) -> tuple[int, ...]:
    if ks is None:
        return (*(k for k in usual_ks(reply_size) if k < pool_size), pool_size)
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


class _Measured(NamedTuple):
    prompts: list[dict[str, float]]  # each one's own metrics
    macro_f1: np.ndarray | None  # it is no mean over prompts: its value on all of them, and then on each resample


def _measure(pools: Sequence[Sequence[CandidateRow]], ks: Sequence[int], seed: int, resamples: int) -> _Measured:
    rows = [row for pool in pools for row in pool]
    known = {x for x in _COLUMNS if _is_known(rows, x)}
    f1 = None
    if "gold_class" in known:
        counts = class_counts([[(str(row.gold_class), row.predicted_class) for row in pool] for pool in pools])
        repeats = _repeats(len(pools), seed, resamples if len(pools) > 1 else 0)
        f1 = macro_f1(np.tensordot(np.vstack([np.ones(len(pools)), repeats]), counts, 1))
    return _Measured([_prompt_metrics(pool, ks, known, seed) for pool in pools], f1)


def _estimate(measured: _Measured, seed: int, resamples: int) -> Estimates:
    means, intervals = average(measured.prompts, seed, resamples)
    if measured.macro_f1 is not None:
        means["macro_f1"], *resampled = measured.macro_f1.tolist()
        if resampled:
            intervals["macro_f1"] = tuple(np.quantile(resampled, _BOUNDS).tolist())
    return Estimates(means, intervals)


def _prompt_metrics(pool: Sequence[CandidateRow], ks: Sequence[int], known: set[str], seed: int) -> dict[str, float]:
    _, rewards = objective_matrix(pool)
    own_scores, weights = np.array([row.score for row in pool]), draw_weights(pool, seed)
    curves, size = {"best": expected_maxima(own_scores, ks)}, replies_in(pool)[0].shape[1]
    if "solved" in known:
        curves["pass"] = expected_maxima(np.array([row.solved for row in pool], dtype=float), ks)
    # best@k is linear in the sorted scores, so the mean over the weights can be taken first.
    ranked = sum(np.sort(scores).sum(axis=0) for scores in weighted_scores(rewards, weights))
    curves["weighted_best"] = expected_maxima(np.asarray(ranked) / _WEIGHT_DRAWS, ks)
    plain, weighted = np.r_[curves["best"], own_scores.mean()], np.r_[curves["weighted_best"], np.nan]
    if size > 1:  # The last figure is that of one whole reply.
        plain = ordered_maxima(own_scores[None], pool, [*ks, size])
        chunks = (len(x) * ordered_maxima(x, pool, [*ks, size]) for x in weighted_scores(rewards, weights))
        weighted = np.sum([*chunks], axis=0) / _WEIGHT_DRAWS
    curves |= {"ordered_best": plain[:-1], "ordered_weighted_best": weighted[:-1]}
    if "retrieves" in known:
        curves["recall"] = ordered_maxima(rewards.T, pool, ks)
    if "shares" in known:
        curves |= _cluster_curves(pool, ks)
    for cost in ("tokens", "seconds"):
        if cost in known:
            curves[cost] = np.minimum(ks, len(pool)) * np.mean([getattr(row, cost) for row in pool])
    metrics = {f"{name}@{k}": value for name, curve in curves.items() for k, value in zip(ks, curve, strict=True)}

    reported = [row.figures for row in pool if row.figures]
    for name in dict.fromkeys(name for own in reported for name in own):
        values = np.array([own[name] for own in reported if name in own])
        metrics[name] = values.mean()
        if name in ("success", "violation_free"):  # in all of k tries: the expected minimum
            metrics |= {
                f"{name}_all@{k}": 1 - x for k, x in zip(ks, expected_maxima(1 - values, ks), strict=True) if k > 1
            }
    if len(pool) > 1:
        metrics["diversity"] = mean_distance(rewards)
    metrics |= {"own_best": plain[-1]} | ({"own_weighted_best": weighted[-1]} if size > 1 else {})
    metrics["unparsed"] = np.mean([not (row.parsed or row.failed) for row in pool])
    metrics |= {name: np.mean([getattr(row, x) for row in pool]) for x, name in SHARES.items() if x in known}
    return metrics | {f"reward/{name}": fmean(row.rewards[name] for row in pool) for name in pool[0].rewards}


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


def _cluster_curves(pool: Sequence[CandidateRow], ks: Sequence[int]) -> dict[str, np.ndarray]:
    """For dimensions that are clusters of people's answers, as in ProtoQA.

    `coverage` is the expected share of people whose cluster one of k samples hits.
    `max_answers` is the official Max Answers@k: the people covered by the pool's k most frequent answers, over the most
    that k answers could cover. Of equally frequent answers, the earlier one comes first.
    """
    names, shares = map(list, zip(*(pool[0].shares or {}).items(), strict=True))
    hits = np.array([[row.rewards[name] for name in names] for row in pool])
    by_answer = {row.answer: own for row, own in zip(pool, hits, strict=True)}
    counts = collections.Counter(row.answer for row in pool if row.answer is not None)
    ranked = np.array([0 * hits[0], *(by_answer[answer] for answer, _ in counts.most_common())])
    return {
        "coverage": np.dot(shares, [expected_maxima(column, ks) for column in hits.T]),
        "max_answers": np.array([ranked[: k + 1].max(0) @ shares / sum(sorted(shares)[-k:]) for k in ks]),
    }
