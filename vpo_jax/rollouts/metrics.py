"""What a step's episodes say about the policy."""

import collections
import typing
from collections.abc import Sequence
from typing import Any

import numpy as np

from vpo_jax.rollouts.episodes import Group, Stop
from vpo_jax.rollouts.macro_f1 import class_counts, macro_f1


def episode_metrics(groups: Sequence[Group]) -> dict[str, Any]:
    """Means over the judged candidates, and shares of all rollouts. A mean over nothing is None."""
    episodes = [episode for group in groups for episode in group.episodes]
    values: dict[str, list[Any]] = collections.defaultdict(list, reward=[], diversity=[])
    classes = []
    for group in groups:
        judged = [episode.rewards for episode in group.episodes if episode.judged]
        if not judged:
            continue
        pool = np.concatenate(judged)
        values["reward"].append(pool @ group.problem.weights)
        for name, column in zip(group.problem.dimensions, pool.T, strict=True):
            values[f"reward/{name}"].append(column)
        if group.problem.is_environment:
            for name, variance in zip(group.problem.dimensions, pool.var(axis=0), strict=True):
                values[f"variance/{name}"].append([variance])
            for episode in group.episodes:
                for name, figure in episode.figures().items() if episode.judged else ():
                    values[name].append([figure])
        answers = [answer for episode in group.episodes for answer in episode.turns[-1].feedback.candidates]
        for answer in answers:
            for name, figure in (answer.metrics or {}).items():
                values[name].append([figure])
        classes.append([answer.classes for answer in answers if answer.classes])
        if len(pool) > 1:
            values["diversity"].append([np.abs(pool[:, None] - pool).sum() / (len(pool) * (len(pool) - 1))])
    if any(classes):
        values["macro_f1"].append([macro_f1(class_counts(classes).sum(0))])
    sampled = [turn.reply for episode in episodes if not episode.scripted for turn in episode.turns]
    candidates = [candidate for episode in episodes for turn in episode.turns for candidate in turn.feedback.candidates]
    stops = typing.get_args(Stop) if groups[0].problem.is_environment else ()
    return {name: _mean(np.concatenate(parts) if parts else []) for name, parts in values.items()} | {
        "entropy": sum(r.entropy for r in sampled) / sum(len(r.tokens) for r in sampled) if sampled else None,
        "reply_tokens": _mean([episode.length for episode in episodes]),
        "truncated": _mean([episode.stop == "truncated" for episode in episodes]),
        "unparsed": _mean([candidate.answer is None for candidate in candidates]),
        "verifier_failures": _mean([not episode.judged for episode in episodes]),
        **{f"stop/{stop}": _mean([episode.stop == stop for episode in episodes]) for stop in stops},
    }


def sample_record(group: Group) -> dict[str, Any]:
    """A group's first episode, for samples.jsonl."""
    episode, messages = group.episodes[0], group.problem.messages
    record: dict[str, Any] = {
        "prompt": "\n\n".join(message["content"] for message in messages),
        "completion": "\n".join(turn.text for turn in episode.turns),
        "rewards": episode.rewards.astype(float).round(6).tolist() if episode.judged else None,
    }
    return record | ({"turns": episode.transcript(messages[-1]["content"])} if group.problem.is_environment else {})


def _mean(values: Any) -> float | None:
    return float(np.mean(values, dtype=np.float64)) if len(values) else None
