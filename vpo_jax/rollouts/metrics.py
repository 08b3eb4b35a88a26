"""What episodes say about the policy, as numbers and as text."""

import collections
import typing
from collections.abc import Sequence

import numpy as np

from vpo_jax.kernels.diversity import mean_distance
from vpo_jax.rollouts.attempts import attempts_of
from vpo_jax.rollouts.macro_f1 import class_counts, macro_f1
from vpo_jax.types import Candidate, Episode, Group, Json, Problem, Stop, Turn


def step_metrics(groups: Sequence[Group]) -> dict[str, float | None]:
    """Means over the scored candidates, and shares of all episodes. A mean over nothing is None.

    Each attempt of a chat is a candidate, and has its own reason to stop.
    """
    values: dict[str, list[float]] = collections.defaultdict(list, reward=[], diversity=[])
    classes = []
    attempts = [[attempt for own in attempts_of(group) for attempt in own] for group in groups]
    for group, played in zip(groups, attempts, strict=True):
        problem, scored = group.problem, [episode for episode in played if episode.candidates]
        if not scored:
            continue
        pool = np.concatenate([episode.rewards for episode in scored])
        values["reward"].extend((pool @ problem.weights).tolist())
        signals = {
            name: np.array([signal_total(episode.turns, name) for episode in scored]) for name in problem.signals
        }
        for name, column in (dict(zip(problem.objectives, pool.T, strict=True)) | signals).items():
            values[f"reward/{name}"].extend(column.tolist())
            if problem.is_environment:
                values[f"variance/{name}"].append(column.var())
        answers = [answer for episode in scored for answer in episode.candidates]
        for own in map(episode_metrics, scored) if problem.is_environment else (x.metrics or {} for x in answers):
            for name, value in own.items():
                values[name].append(value)
        classes.append([answer.classes for answer in answers if answer.classes])
        if len(pool) > 1:
            values["diversity"].append(float(mean_distance(pool)))
    if any(classes):
        values["macro_f1"].append(float(macro_f1(class_counts(classes).sum(0))))
    episodes = [episode for group in groups for episode in group.episodes]
    sampled = [turn.reply for episode in episodes if not episode.scripted for turn in episode.turns]
    candidates = [candidate for episode in episodes for turn in episode.turns for candidate in turn.feedback.candidates]
    stops = [x for x in typing.get_args(Stop) if x != "unscored"] if groups[0].problem.is_environment else ()
    return {name: _mean(own) for name, own in values.items()} | {
        "entropy": sum(r.entropy for r in sampled) / sum(r.length for r in sampled) if sampled else None,
        "reply_tokens": _mean([episode.length for episode in episodes]),
        "truncated": _mean([episode.truncated for episode in episodes]),
        "unparsed": _mean([candidate.answer is None and not candidate.error for candidate in candidates]),
        "verifier_failures": _mean([episode.failed for episode in episodes]),
        "unscored": _mean([episode.unscored for episode in episodes]),
        **{f"stop/{stop}": _mean([x.stop == stop for played in attempts for x in played]) for stop in stops},
    }


def verdicts(groups: Sequence[Group]) -> tuple[int, list[str], list[str]]:
    """How many answers the verifier scored, the errors of those that broke it, and those of the unscored ones.

    An environment's attempt is one answer. A missing or unparsed answer of a single turn never reaches the verifier.
    """
    answers: list[Candidate] = []
    for group in groups:
        if group.problem.is_environment:
            answers += [
                x for own in attempts_of(group) for attempt in own if attempt.length for x in attempt.candidates
            ]
        else:
            given = (x for episode in group.episodes for turn in episode.turns for x in turn.feedback.candidates)
            answers += [x for x in given if x.error or x.answer is not None]
    failed = [x.error for x in answers if x.error]
    # A reply that a server failed to give never reached the verifier, and the finished ones must still be saved.
    lost = [(x, y) for y in groups for x in y.episodes if x.unscored and not x.turns[-1].reply.error]
    unscored = [episode.error for episode, group in lost for _ in range(group.problem.prompting.candidates)]
    return len(answers) - len(failed), failed, unscored


def episode_metrics(episode: Episode) -> dict[str, float]:
    """The metrics of a whole episode of an environment."""
    clean, turns = not signal_total(episode.turns, "violations"), len(episode.turns) if episode.length else 0
    own = {"success": episode.candidates[0].solved, "violation_free": clean, "turns": turns}
    return {name: float(value) for name, value in {**own, **episode.turns[-1].feedback.metrics}.items()}


def named_rewards(problem: Problem, turns: Sequence[Turn]) -> dict[str, float]:
    """An environment's objectives and signals, summed over these turns."""
    objectives = np.sum([turn.rewards.sum(0) for turn in turns], axis=0).tolist()
    return dict(zip(problem.objectives, objectives, strict=True)) | {x: signal_total(turns, x) for x in problem.signals}


def transcript(problem: Problem, episode: Episode) -> list[Json]:
    """An environment's turns as plain data: what the policy saw and wrote, and how that was marked."""
    openings = [problem.messages[-1]["content"], *problem.restarts]
    seen = [openings[episode.turns[0].attempt]]
    seen += [openings[x.attempt + 1] if x.stop else x.feedback.observation for x in episode.turns[:-1]]
    return [
        {
            **({"attempt": turn.attempt + 1} if problem.restarts else {}),
            "observation": observation,
            "reply": turn.reply.text,
            "rewards": named_rewards(problem, [turn]),
            "violations": list(turn.feedback.marks),
        }
        for observation, turn in zip(seen, episode.turns, strict=True)
    ]


def sample_record(problem: Problem, episode: Episode) -> Json:
    """An episode as the loggers show it."""
    (attempts,) = attempts_of(Group(problem, (episode,)))
    rewards = (
        [[*named_rewards(problem, x.turns).values()] for x in attempts] if problem.is_environment else episode.rewards
    )
    return {
        "prompt": "\n\n".join(message["content"] for message in problem.messages),
        "completion": "\n".join(turn.reply.text for turn in episode.turns),
        "rewards": np.array(rewards, float).round(6).tolist() if episode.candidates else None,
    } | ({"turns": transcript(problem, episode)} if problem.is_environment else {})


def signal_total(turns: Sequence[Turn], signal: str) -> float:
    return sum(turn.signals[signal] for turn in turns)


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values, dtype=np.float64)) if values else None
