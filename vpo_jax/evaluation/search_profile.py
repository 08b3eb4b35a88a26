"""The rewards of the candidates that a search returned, or built on, beside those of all that it tried."""

import collections
import dataclasses
import statistics
from collections.abc import Callable, Sequence

from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.metrics import objective_matrix
from vpo_jax.evaluation.reward_geometry import on_pareto_front

_KINDS: dict[str, Callable[[CandidateRow], object]] = {
    "all": lambda row: True,
    "selected": lambda row: row.selected,
    "revised": lambda row: row.revised,
    "revisions": lambda row: row.parent is not None,
}


@dataclasses.dataclass(frozen=True)
class Profile:
    """Means over one kind of candidate."""

    share: float  # of all candidates
    solved: float | None
    score: float
    on_pareto_front: float  # of its own prompt's pool
    rewards: dict[str, float]


def search_profiles(rows: Sequence[CandidateRow]) -> dict[str, Profile]:
    """A profile for each kind that occurs; none if no search has marked the rows."""
    if all(row.selected is None and row.revised is None for row in rows):
        return {}
    pools = by_prompt(rows).values()
    pairs = [pair for pool in pools for pair in zip(pool, on_pareto_front(objective_matrix(pool)[1]), strict=True)]
    kinds = {kind: [(row, front) for row, front in pairs if belongs(row)] for kind, belongs in _KINDS.items()}
    return {kind: _profile(members, len(rows)) for kind, members in kinds.items() if members}


def _profile(members: Sequence[tuple[CandidateRow, bool]], total: int) -> Profile:
    rewards = collections.defaultdict(list)
    for row, _ in members:
        for name, reward in row.rewards.items():
            rewards[name].append(reward)
    known = [row.solved for row, _ in members if row.solved is not None]
    return Profile(
        share=len(members) / total,
        solved=statistics.fmean(known) if known else None,
        score=statistics.fmean(row.score for row, _ in members),
        on_pareto_front=statistics.fmean(bool(front) for _, front in members),
        rewards={name: statistics.fmean(values) for name, values in rewards.items()},
    )
