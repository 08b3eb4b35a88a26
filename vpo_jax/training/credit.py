"""From `Advantages` to tokens: each token gets the sum of its episode's, its turn's, its answer's and its own."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from vpo_jax.errors import UserError
from vpo_jax.types import Advantages, Episode, Group, Tree, Turn

LEVELS = "episodes", "turns", "answers", "tokens"
_AXES = {"episodes": "[B, G]", "turns": "[B, G, T]", "answers": "[B, G, M]", "tokens": "[B, G, L]"}
_AXES["targets"] = _AXES["tokens"]


def as_advantages(given: Advantages | ArrayLike) -> Advantages:
    """A plain `[B, G]` is for episodes, and a plain `[B, G, T]` for turns."""
    if isinstance(given, Advantages):
        return given
    values: Tree = given if isinstance(given, jax.Array) else np.asarray(given)
    return Advantages(turns=values) if values.ndim == 3 else Advantages(episodes=values)


def arrays_of(advantages: Advantages, *, targets: bool = False) -> dict[str, Tree]:
    return {
        level: values for level in (_AXES if targets else LEVELS) if (values := getattr(advantages, level)) is not None
    }


def has_gradient(advantages: Advantages, groups: int) -> list[bool]:
    """Whether each group has an advantage that is not 0."""
    arrays = arrays_of(advantages).values()
    return [any(x[b].any() for x in arrays) for b in range(groups)]


def check_shapes(advantages: Advantages, size: tuple[int, int], **lengths: Sequence[int] | range) -> None:
    """`lengths` are those that each level's last axis may have."""
    if not arrays_of(advantages):
        raise UserError("The Advantages are empty. Give at least one of episodes, turns, answers and tokens.")
    for level, values in arrays_of(advantages, targets=True).items():
        shape, allowed = np.shape(values), lengths.get("tokens" if level == "targets" else level)
        if shape[:2] != size or (shape[2:] != () if allowed is None else len(shape) != 3 or shape[2] not in allowed):
            wanted = size if allowed is None else (*size, allowed[0])
            raise UserError(
                f"The advantages of the {level} have the shape {shape}. Give {_AXES[level]} = {wanted}. A plain array "
                "is for episodes or turns: for answers or tokens, give a vpo_jax.Advantages."
            )


def checked(groups: Sequence[Group], given: Advantages | ArrayLike, padded_turns: Sequence[int]) -> Advantages:
    """On the host, in float32."""
    advantages = as_advantages(given)
    episodes = [episode for group in groups for episode in group.episodes]
    if episodes:
        turns = max(len(episode.turns) for episode in episodes)
        check_shapes(
            advantages,
            (len(groups), max(len(group.episodes) for group in groups)),
            turns=[turns, *(count for count in padded_turns if count > turns)],
            answers=[max(group.problem.prompting.candidates for group in groups)],
            tokens=range(max(episode.length for episode in episodes), 2**31),
        )
    on_host: Tree = {level: np.asarray(x, np.float32) for level, x in arrays_of(advantages, targets=True).items()}
    return advantages._replace(**on_host)


def by_token(episode: Episode, advantages: Advantages, b: int, g: int) -> list[np.ndarray]:
    """For each turn of the episode at `[b, g]`, the advantage at each of its `token_ids` that the policy wrote."""
    own, written, result = {level: x[b, g] for level, x in arrays_of(advantages).items()}, 0, []
    for t, turn in enumerate(episode.turns):
        sampled = turn.reply.sampled
        values = np.zeros(len(sampled), np.float32) + own.get("episodes", 0)
        if "turns" in own:
            values += own["turns"][t]
        if "answers" in own:
            values += _of_answers(turn, own["answers"])
        if "tokens" in own:
            values[sampled] += own["tokens"][written : written + turn.reply.length]
        written += turn.reply.length
        result.append(np.where(sampled, values, 0))
    return result


def _of_answers(turn: Turn, answers: np.ndarray) -> np.ndarray:
    """A token of several answers' spans gets their mean. One of none precedes them all, and gets their sum."""
    length, spans = len(turn.reply.token_ids), [candidate.span for candidate in turn.feedback.candidates]
    if len(spans) < 2:  # The whole reply is one answer's: on an environment, its attempt's. A demonstration has none.
        return np.full(length, answers[turn.attempt] if spans else answers[: len(turn.rewards)].mean())
    positions, own = np.arange(length), answers[: len(spans)]
    within = np.array([(start <= positions) & (positions < end) for start, end in (x or (0, length) for x in spans)])
    return np.asarray(np.where(within.any(0), own @ within / np.maximum(within.sum(0), 1), own.sum()))
