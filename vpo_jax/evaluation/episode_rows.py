"""An environment's episodes as rows of the candidate table."""

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow, problem_checksum
from vpo_jax.rollouts.attempts import attempts_of
from vpo_jax.rollouts.metrics import episode_metrics, named_rewards, transcript
from vpo_jax.types import Group


def episode_rows(group: Group, token_seconds: float) -> list[CandidateRow]:
    """A whole episode is one candidate, and so is each attempt of a chat. An unscored one has no row."""
    problem, rows, checksum = group.problem, [], problem_checksum(group.problem.record)
    for rollout, attempts in enumerate(attempts_of(group)):
        for attempt, episode in enumerate(attempts):
            if not episode.candidates:
                continue
            rewards, (last,) = named_rewards(problem, episode.turns), episode.candidates
            row = CandidateRow(
                prompt_id=str(problem.index),
                rollout=rollout,
                candidate=attempt,
                text="\n".join(turn.reply.text for turn in episode.turns),
                rewards=rewards,
                signals=problem.signals,
                score=float(np.dot(problem.weights, [rewards[name] for name in problem.objectives])),
                solved=last.solved,
                parsed=last.answer is not None,
                tokens=float(episode.length),
                seconds=token_seconds * episode.length,
                figures=episode_metrics(episode),
                turns=transcript(problem, episode),
                problem=checksum,
                truncated=episode.truncated,
                failed=episode.failed,
            )
            rows.append(row)
    return rows
