"""Whether a task's reward dimensions give VPO anything to work with.

Training compares only the candidates of one prompt, so spreads and correlations are taken within prompts: that hard
prompts score low in every dimension says nothing about trade-offs.
"""

import collections
import dataclasses
import json
import statistics
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation import reward_geometry as geometry
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.metrics import draw_weights, objective_matrix
from vpo_jax.evaluation.replies import Replies, replies_of
from vpo_jax.evaluation.transcript import text_table

Verdict = Literal["truncated", "vector", "collinear", "dominated", "saturated", "flat", "single", "undecided"]

_COLLINEAR = 0.8  # Copies of one score correlate this much when their noise has half the score's spread.
_MIN_GAIN = 0.05  # Four such copies gain about this much, from their noise alone.
_MIN_HEADROOM = 0.1
_MIN_VARYING = 0.1
_MAX_FAILURES = _MAX_TRUNCATED = 0.5
_MIN_LINK_TO_SUCCESS = 0.1
_MIN_REDUNDANT = 0.1
_FEW_PROMPTS, _SMALL_POOL = 10, 8
_LOPSIDED = 10
_MAX_SHOWN = 16
_KINDS: dict[str, Callable[[CandidateRow], object]] = {  # of a search's candidates
    "all": lambda row: True,
    "selected": lambda row: row.selected,
    "revised": lambda row: row.revised,
    "revisions": lambda row: row.parent is not None,
}

_ADVICE: dict[Verdict, str] = {
    "truncated": "Most replies hit the token limit, so their rewards say little about the task. Raise "
    "--max_new_tokens, and diagnose again.",
    "vector": "The dimensions trade off: different candidates win under different weights.",
    "collinear": "The dimensions rise and fall together, like copies of one score, so VPO has little to add. "
    "Use grpo or max_at_k, or add a dimension that conflicts with these.",
    "dominated": "The dimensions differ, but one candidate is about the best under any weights, so a set gains "
    "little. Use max_at_k, or try prompts on which no sample does well in every dimension.",
    "saturated": "The rewards are near their ceiling already, so no method can gain much. Use harder prompts.",
    "flat": "A prompt's candidates nearly always get the same rewards, so no method has a gradient. Warm-start with "
    "sft, raise the temperature, or give partial credit.",
    "single": "Only one dimension tells candidates apart, so there is nothing to weigh. Use grpo or max_at_k, or "
    "split the reward into its components.",
    "undecided": "Too few usable candidates share a prompt to show a trade-off. Sample more for each prompt, such as "
    "30, under the same prompt_id.",
}


@dataclasses.dataclass(frozen=True)
class Dimension:
    """One reward dimension, over the prompts that have it."""

    mean: float
    variance: float  # within a prompt
    headroom: float | None  # 1 − mean for rewards in [0, 1]; else the share of candidates under the highest seen
    unsolved_mean: float | None
    success_correlation: float | None  # with `solved`


@dataclasses.dataclass(frozen=True)
class Profile:
    """Means over one kind of a search's candidates."""

    share: float  # of all candidates
    solved: float | None
    score: float
    on_pareto_front: float  # of its own prompt's pool
    rewards: dict[str, float]


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """A verdict and the statistics behind it. One is None where the table cannot give it."""

    verdict: Verdict
    advice: str
    notes: tuple[str, ...]
    prompts: int
    candidates: int
    varying_prompts: float  # the share whose candidates differ in some reward
    failures: float  # the share of candidates that did not parse, or are at the floor in every dimension
    correlation: float | None  # the mean over pairs of dimensions, weighted by their spreads
    correlation_without_failures: float | None
    effective_rank: float | None
    winner_changes: float | None
    set_gain: float | None  # in standard deviations of the weighted score
    pareto_share: float | None
    redundant: float | None  # the share of different answers, failures aside, that add nothing to another one
    headroom: float | None  # the mean over the dimensions that vary
    dimensions: dict[str, Dimension]
    correlations: dict[str, dict[str, float | None]]
    rises_without_success: tuple[str, ...]
    search: dict[str, Profile]  # by kind of candidate; empty unless a search has marked the table
    truncated: float | None  # the share whose reply hit the token limit
    verifier_failures: float | None  # the share whose reply broke the verifier
    replies: Replies | None  # of a table that has just been sampled

    def to_json(self) -> str:
        """Every field, as JSON text."""
        return json.dumps({"format": 1, **dataclasses.asdict(self)}, indent=2, allow_nan=False)

    def __str__(self) -> str:
        metrics = {
            "hit the token limit": self.truncated,
            "broke the verifier": self.verifier_failures,
            "prompts whose rewards vary": self.varying_prompts,
            "failed candidates": self.failures,
            "mean correlation": self.correlation,
            "  without the failures": self.correlation_without_failures,
            "effective rank": self.effective_rank,
            "winner changes with the weights": self.winner_changes,
            "gain of a set over one answer": self.set_gain,
            "Pareto share": self.pareto_share,
            "different answers that add nothing": self.redundant,
            "headroom": self.headroom,
        }
        names = list(self.dimensions)[:_MAX_SHOWN]
        blocks = [
            f"Verdict: {self.verdict}\n{textwrap.fill(self.advice, 100)}",
            text_table([f"{self.prompts} prompts, {self.candidates} candidates", ""], metrics, zip(metrics.values())),
            text_table(
                ["dimension", "mean", "variance", "headroom", "mean if unsolved", "correlation with solved"],
                names,
                (dataclasses.astuple(self.dimensions[name]) for name in names),
            ),
        ]
        if self.replies:
            blocks.insert(1, str(self.replies))
        if self.correlation is not None:
            labels = [f"{number} {name}" for number, name in enumerate(names, 1)]
            cells = ([self.correlations[first].get(second) for second in names] for first in names)
            blocks.append(text_table(["correlation", *map(str, range(1, len(names) + 1))], labels, cells))
        if self.search:
            columns = [
                [x.share, x.solved, x.score, x.on_pareto_front, *map(x.rewards.get, names)]
                for x in self.search.values()
            ]
            labels = ["share of all", "solved", "score", "on the Pareto front", *names]
            blocks.append(text_table(["in the search", *self.search], labels, zip(*columns, strict=True)))
        if len(self.dimensions) > len(names):
            blocks.append(f"These are the first {len(names)} of {len(self.dimensions)} dimensions; the JSON has all.")
        return "\n\n".join([*blocks, *(textwrap.fill(f"Note: {note}", 100) for note in self.notes)])


class _Pool(NamedTuple):
    rows: list[CandidateRow]
    names: list[str]
    rewards: np.ndarray  # [N, D]


def diagnose(rows: Sequence[CandidateRow], *, budget: int | None = None) -> Diagnosis:
    """Gives a verdict on a table of candidates, best sampled from the policy that is to be trained.

    `budget` is the number of answers among which your search will choose, for the advice.
    """
    if budget is not None and budget < 1:
        raise UserError(f"budget is {budget}. Give the number of answers that your search takes, 1 or more.")
    if not rows:
        raise UserError("There are no candidates to diagnose. Sample 8 or more for each prompt.")
    pools = [_Pool(pool, *objective_matrix(pool)) for pool in by_prompt(rows).values()]
    comparable = [pool for pool in pools if len(pool.rows) > 1]
    varying = [pool for pool in comparable if geometry.covariance(pool.rewards).any()]
    dimensions = _describe_dimensions(pools)
    live = [dimension for dimension in dimensions.values() if dimension.variance]
    failed = _find_failures(pools)
    choices = [geometry.value_of_choice(pool.rewards, draw_weights(pool.rows)) for pool in varying]
    free_riders = tuple(
        name
        for name, dimension in dimensions.items()
        if dimension.success_correlation is not None and dimension.success_correlation < _MIN_LINK_TO_SUCCESS
    )
    replies = replies_of(rows)
    found = Diagnosis(
        verdict="undecided",
        advice="",
        notes=(),
        prompts=len(pools),
        candidates=len(rows),
        varying_prompts=len(varying) / max(len(comparable), 1),
        failures=float(np.concatenate(failed).mean()),
        correlation=_mean_correlation(pool.rewards for pool in pools),
        correlation_without_failures=_mean_correlation(p.rewards[~f] for p, f in zip(pools, failed, strict=True)),
        effective_rank=_mean(geometry.effective_rank(pool.rewards) for pool in varying),
        winner_changes=_mean(choice.winner_changes for choice in choices),
        set_gain=_ratio([(choice.gain, choice.spread) for choice in choices]),
        pareto_share=_mean(geometry.on_pareto_front(pool.rewards).mean() for pool in varying),
        redundant=_redundant(pools, failed),
        headroom=_mean(dimension.headroom for dimension in live or dimensions.values()),
        dimensions=dimensions,
        correlations=_correlations(pools),
        rises_without_success=free_riders,
        search=_search_profiles(pools),
        truncated=replies.truncated / replies.sampled if replies else _mean(row.truncated for row in rows),
        verifier_failures=replies.failed / replies.sampled if replies else _mean(row.failed for row in rows),
        replies=replies,
    )
    found = dataclasses.replace(found, verdict=_verdict(found))
    return dataclasses.replace(found, advice=_advice(found, budget), notes=tuple(_notes(found, rows)))


def _advice(found: Diagnosis, budget: int | None) -> str:
    if found.verdict != "vector":
        return _ADVICE[found.verdict]
    if budget == 1:
        return f"{_ADVICE['vector']} But a single answer leaves nothing to choose from, so use grpo."
    flags = f"--k={budget} --group_size={max(2 * budget, 8)}" if budget else "with --k as your search's budget"
    if found.redundant is not None and found.redundant < _MIN_REDUNDANT:
        case = "Answers that differ at all also differ in what they earn, so multi_rlvr may do as well as"
    else:
        case = "Many different answers add nothing to each other, so paying for variety is not enough. Use"
    return f"{_ADVICE['vector']} {case} --method=vpo_pool {flags}."


def _redundant(pools: Sequence[_Pool], failed: Sequence[np.ndarray]) -> float | None:
    """An answer adds nothing if another is as good in every dimension."""
    found: list[bool] = []
    for pool, own in zip(pools, failed, strict=True):
        texts = (row.answer or row.text.strip() for row in pool.rows)
        distinct = {text: x for text, x, lost in zip(texts, pool.rewards, own, strict=True) if text and not lost}
        if len(rewards := np.array(list(distinct.values()))) > 1:
            found += list((rewards >= rewards[:, None]).all(-1).sum(1) > 1)
    return _mean(found)


def _verdict(found: Diagnosis) -> Verdict:
    if (found.truncated or 0) > _MAX_TRUNCATED:
        return "truncated"
    if found.candidates == found.prompts:
        return "undecided"
    if found.headroom is not None and found.headroom < _MIN_HEADROOM:
        return "saturated"
    if found.varying_prompts < _MIN_VARYING:
        return "flat"
    if found.correlation is None:
        return "single"
    # A failure is low in every dimension at once, so failures alone can make any rewards look collinear.
    mostly_failed = found.failures > _MAX_FAILURES
    if mostly_failed and (1 - found.failures) * found.candidates < 2 * found.prompts:
        return "undecided"
    if (found.correlation_without_failures or 0) >= _COLLINEAR:
        return "collinear"
    if (found.set_gain or 0) >= _MIN_GAIN:
        return "vector"
    if mostly_failed and found.correlation_without_failures is not None:
        return "undecided"
    return "collinear" if found.correlation >= _COLLINEAR else "dominated"


def _notes(found: Diagnosis, rows: Sequence[CandidateRow]) -> Iterable[str]:
    if signals := dict.fromkeys(name for row in rows for name in row.signals):
        yield f"Signals are not objectives, and are left out: {', '.join(signals)}."
    if found.prompts < _FEW_PROMPTS or found.candidates < _SMALL_POOL * found.prompts:
        yield f"The sample is small. Trust a verdict from {_FEW_PROMPTS} prompts of {_SMALL_POOL} candidates or more."
    if "revisions" in found.search:
        yield "A search built these candidates on each other. For a verdict on the policy, diagnose `vpo eval`'s table."
    if found.failures > _MAX_FAILURES and found.verdict != "truncated":
        yield "Most candidates fail outright, which hides trade-offs. Diagnose again after a warm start with sft."
    if found.rises_without_success:
        names = ", ".join(found.rises_without_success)
        yield f"Unsolved candidates score about as well as solved ones in: {names}. A policy can farm these."
    spreads = {name: dimension.variance**0.5 for name, dimension in found.dimensions.items() if dimension.variance}
    if spreads and len(spreads) < len(found.dimensions):
        constant = [name for name in found.dimensions if name not in spreads]
        yield f"No gradient comes from what never varies within a prompt: {', '.join(constant)}."
    if spreads and max(spreads.values()) > _LOPSIDED * min(spreads.values()):
        widest, narrowest = max(spreads, key=spreads.__getitem__), min(spreads, key=spreads.__getitem__)
        yield f"{widest} varies over {_LOPSIDED} times as much as {narrowest}. If units are the cause, rescale them."


def _describe_dimensions(pools: Sequence[_Pool]) -> dict[str, Dimension]:
    columns = collections.defaultdict(list)
    for pool in pools:
        solved = np.array([row.solved for row in pool.rows], dtype=float)  # NaN where unknown
        for name, values in zip(pool.names, pool.rewards.T, strict=True):
            columns[name].append(np.stack([values, solved], axis=1))
    return {name: _describe_dimension(pairs) for name, pairs in columns.items()}


def _describe_dimension(pools: Sequence[np.ndarray]) -> Dimension:
    """Each pool is `[N, 2]`: the reward, and whether the candidate is solved."""
    values, solved = np.concatenate(pools).T
    headroom: float | None
    if values.min() >= 0 and values.max() <= 1:
        headroom = float(1 - values.mean())
    else:  # The ceiling is unknown, and only shows if candidates pile up at it.
        headroom = float((values < values.max()).mean()) if np.ptp(values) else None
    return Dimension(
        mean=float(values.mean()),
        variance=_mean(geometry.covariance(pool[:, :1])[0, 0] for pool in pools if len(pool) > 1) or 0.0,
        headroom=headroom,
        unsolved_mean=_mean(values[solved == 0]),
        success_correlation=_ratio([geometry.correlation_terms(pool[~np.isnan(pool[:, 1])])[0, 1] for pool in pools]),
    )


def _find_failures(pools: Sequence[_Pool]) -> list[np.ndarray]:
    """A mask `[N]` for each pool. A dimension's floor is taken to be 0, or its lowest reward if that is lower."""
    floors: dict[str, float] = collections.defaultdict(float)
    for pool in pools:
        for name, lowest in zip(pool.names, pool.rewards.min(axis=0), strict=True):
            floors[name] = min(floors[name], lowest)
    return [
        np.array([not row.parsed or all(row.rewards[name] == floors[name] for name in pool.names) for row in pool.rows])
        for pool in pools
    ]


def _search_profiles(pools: Sequence[_Pool]) -> dict[str, Profile]:
    """A profile for each kind that occurs; none if no search has marked the rows."""
    if all(row.selected is None and row.revised is None for pool in pools for row in pool.rows):
        return {}
    pairs = [pair for pool in pools for pair in zip(pool.rows, geometry.on_pareto_front(pool.rewards), strict=True)]
    kinds = {kind: [(row, front) for row, front in pairs if belongs(row)] for kind, belongs in _KINDS.items()}
    return {kind: _profile(members, len(pairs)) for kind, members in kinds.items() if members}


def _profile(members: Sequence[tuple[CandidateRow, bool]], total: int) -> Profile:
    rows, on_front = zip(*members, strict=True)
    names = dict.fromkeys(name for row in rows for name in row.rewards)
    return Profile(
        share=len(rows) / total,
        solved=_mean(row.solved for row in rows),
        score=statistics.fmean(row.score for row in rows),
        on_pareto_front=statistics.fmean(on_front),
        rewards={name: statistics.fmean(row.rewards[name] for row in rows if name in row.rewards) for name in names},
    )


def _correlations(pools: Sequence[_Pool]) -> dict[str, dict[str, float | None]]:
    terms: dict[str, dict[str, list[np.ndarray]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for pool in pools:
        matrix = geometry.correlation_terms(pool.rewards)
        for i, j in np.ndindex(matrix.shape[:2]):
            terms[pool.names[i]][pool.names[j]].append(matrix[i, j])
    return {first: {second: _ratio(pairs) for second, pairs in row.items()} for first, row in terms.items()}


def _mean_correlation(pools: Iterable[np.ndarray]) -> float | None:
    """Signed, unlike the rank: two opposed dimensions have rank 1, and are the best case for VPO."""
    return _ratio([geometry.correlation_terms(pool)[np.triu_indices(pool.shape[1], 1)].sum(axis=0) for pool in pools])


def _ratio(terms: Sequence[np.ndarray | tuple[float, float]]) -> float | None:
    numerator, denominator = np.array(terms).reshape(-1, 2).sum(axis=0)
    return float(numerator / denominator) if denominator else None


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None
