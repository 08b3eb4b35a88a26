"""A pool of candidates for each problem, as a candidate table."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.episodes import Group, Problem, check_verifier
from vpo_jax.types import Candidate

_ROLLOUTS_AT_ONCE = 512  # on an `fsdp` shard, between reports of progress


def sample_candidates(
    collector: Collector,
    policy: Policy,
    problems: Sequence[Problem],
    *,
    pool: int,
    seed: int,
    advance: Callable[[int], object] = lambda count: None,
) -> list[CandidateRow]:
    """`pool` candidates for each problem. An unparsed one stays in, with the floor; one without a verdict does not."""
    rollouts = -(-pool // problems[0].prompting.candidates)
    most = max(_ROLLOUTS_AT_ONCE // rollouts, 1) * policy.spec.mesh.shape["fsdp"]
    size = -(-len(problems) // -(-len(problems) // most))
    started, groups = time.perf_counter(), []
    for start in range(0, len(problems), size):
        part = problems[start : start + size]
        groups += collector.sample(policy, part, rollouts, (seed, 1, start), batch=size)
        check_verifier(groups)
        advance(len(part))
    episodes = [episode for group in groups for episode in group.episodes]
    if failed := [episode for episode in episodes if not episode.judged]:
        logging.getLogger(__name__).warning(
            "The verifier failed on %d of %d rollouts, which are left out. The first:\n%s",
            len(failed), len(episodes), failed[0].error,
        )  # fmt: skip
    token_seconds = (time.perf_counter() - started) / sum(episode.length for episode in episodes)
    return [row for group in groups for row in rows_of(collector, group, token_seconds)[:pool]]


def task_measures(candidate: Candidate) -> dict[str, Any]:
    """The columns of the table that hold a single-turn task's own measures."""
    gold, predicted = candidate.classes or (None, None)
    return {"figures": dict(candidate.metrics or {}) or None, "gold_class": gold, "predicted_class": predicted}


def rows_of(collector: Collector, group: Group, token_seconds: float) -> list[CandidateRow]:
    """A row for each candidate that has a verdict."""
    problem = group.problem
    weights = collector.task.weights(problem.record)
    rows = []
    for rollout, episode in enumerate(group.episodes):
        candidates, extras = episode.turns[-1].feedback.candidates, dict[str, Any]()
        if candidates and problem.is_environment:  # The whole episode is the one candidate.
            text, rewards = "\n".join(turn.text for turn in episode.turns), tuple(episode.rewards[0].tolist())
            candidates = (dataclasses.replace(candidates[0], text=text, rewards=rewards),)
            extras = {"figures": episode.figures(), "turns": episode.transcript(problem.messages[-1]["content"])}
        rows += [
            CandidateRow(
                prompt_id=str(problem.index),
                rollout=rollout,
                candidate=place,
                text=candidate.text,
                rewards=dict(zip(problem.dimensions, candidate.rewards, strict=True)),
                score=float(np.dot(weights, candidate.rewards)),
                solved=candidate.solved,
                parsed=candidate.answer is not None,
                tokens=episode.length / len(candidates),
                seconds=token_seconds * episode.length / len(candidates),
                **extras or task_measures(candidate),
            )
            for place, candidate in enumerate(candidates)
        ]
    return rows
