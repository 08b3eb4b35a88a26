"""A pool of candidates for each test problem, as a candidate table."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, problem_checksum
from vpo_jax.evaluation.episode_rows import episode_rows
from vpo_jax.evaluation.replies import Replies, Sampled
from vpo_jax.evaluation.stopwatch import stopwatch
from vpo_jax.rollouts.collector import Collector, check_verifier
from vpo_jax.rollouts.problems import pose
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.base import Task
from vpo_jax.types import Group, Problem, Prompting, Record

_ROLLOUTS_AT_ONCE = 512  # on a device, between reports of progress
_Item = TypeVar("_Item")
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TestSet:
    """Which problems are tested, and how they are posed."""

    records: Sequence[Record]
    among: Sequence[int] = ()  # their indices; empty for all
    prompts: int  # at most
    candidates: int  # in a reply
    goal: str | None
    seed: int
    max_prompt_tokens: int

    def pose(self, task: Task, chat: Chat, *, review: bool = False) -> list[Problem]:
        """Problems spread evenly over the records. Long prompts are dropped and counted."""
        among, limit, problems = self.among or range(len(self.records)), self.max_prompt_tokens, []
        chosen = [among[i] for i in np.linspace(0, len(among) - 1, min(self.prompts, len(among))).round().astype(int)]
        if len(chosen) < len(among):
            _log.info("Taking %d of the %d records.", len(chosen), len(among))
        for index in chosen:
            weights = task.weights(record := self.records[index])
            if self.goal == "drawn":
                weights = tuple(np.random.default_rng([self.seed, index]).dirichlet(np.ones(len(weights))).tolist())
            prompting = Prompting(self.candidates, weights if self.goal else None, review=review)
            problems.append(pose(task, chat, index, record, prompting))
        kept = [problem for problem in problems if len(problem.prompt) <= limit]
        if not kept:
            raise UserError(f"Every test prompt is over {limit} tokens. Raise --max_prompt_tokens.")
        if dropped := len(problems) - len(kept):
            _log.warning("%d test prompts are over %d tokens, and are left out.", dropped, limit)
        return kept


def in_fold(records: Sequence[Record], among: Sequence[int], fold: str) -> list[int]:
    """A record's content decides, so its copies stay together, and it keeps its fold when others are added."""
    folds = "validation", "test", "test"
    found = [i for i in among or range(len(records)) if folds[int(problem_checksum(records[i]), 16) % 3] == fold]
    if not found:
        raise UserError(f"None of the {len(records)} unseen records falls into the {fold} fold. Give 30 or more.")
    return found


def sample_candidates(
    collector: Collector,
    problems: Sequence[Problem],
    *,
    pool: int,
    seed: int,
    advance: Callable[[int], object] = lambda count: None,
    salvage: Callable[[Sampled], object] = lambda rows: None,
) -> Sampled:
    """`pool` candidates for each problem, less the unscored ones. An unparsed or a failed one has the floors.

    If the work stops, as when a service is down, `salvage` gets the rows that are finished.
    """
    rollouts, groups = -(-pool // problems[0].prompting.candidates), []
    with stopwatch() as seconds:
        try:
            for chunk in in_chunks(problems, rollouts):
                groups += collector.sample(chunk, rollouts, [(seed, 1, problem.index) for problem in chunk])
                check_verifier(groups)
                advance(len(chunk))
        except UserError:
            if any(x.candidates and not x.failed for group in groups for x in group.episodes):
                salvage(_table(collector.task, groups, pool, seconds()))
            raise
    return _table(collector.task, groups, pool, seconds())


def _table(task: Task, groups: Sequence[Group], pool: int, seconds: float) -> Sampled:
    episodes = [episode for group in groups for episode in group.episodes]
    token_seconds = seconds / max(sum(episode.length for episode in episodes), 1)
    rows = Sampled(row for group in groups for row in rows_of(task, group, token_seconds)[:pool])
    rows.replies = Replies.of(episodes)
    rows.replies.warn(episodes)
    return rows


def in_chunks(items: Sequence[_Item], rollouts: int) -> Iterator[Sequence[_Item]]:
    """Even shares of the items, each of which takes this many rollouts."""
    maximum = max(_ROLLOUTS_AT_ONCE // rollouts, 1) * jax.device_count()
    size = -(-len(items) // -(-len(items) // maximum))
    return (items[start : start + size] for start in range(0, len(items), size))


def rows_of(task: Task, group: Group, token_seconds: float) -> list[CandidateRow]:
    """A row for each candidate that has a verdict."""
    if group.problem.is_environment:
        return episode_rows(group, token_seconds)
    problem, rows, checksum = group.problem, [], problem_checksum(group.problem.record)
    weights = dict(zip(task.dimensions(problem.record), task.weights(problem.record), strict=True))
    clusters = getattr(task, "scores_clusters", False)
    for rollout, episode in enumerate(group.episodes):
        for position, candidate in enumerate(episode.candidates):
            rewards = dict(zip(weights, candidate.rewards, strict=True))
            tokens, (gold, predicted) = episode.length / len(episode.candidates), candidate.classes or (None, None)
            row = CandidateRow(
                prompt_id=str(problem.index),
                rollout=rollout,
                candidate=position,
                text=candidate.text,
                rewards=rewards,
                score=float(np.dot(list(weights.values()), [rewards[name] for name in weights])),
                solved=candidate.solved,
                parsed=candidate.answer is not None,
                tokens=tokens,
                seconds=token_seconds * tokens,
                figures=dict(candidate.metrics or {}) or None,
                gold_class=gold,
                predicted_class=predicted,
                answer=candidate.answer if clusters else None,
                shares=weights if clusters else None,
                problem=checksum,
                truncated=episode.truncated,
                failed=bool(candidate.error),
                retrieves=getattr(task, "retrieves", None),
            )
            rows.append(row)
    return rows
