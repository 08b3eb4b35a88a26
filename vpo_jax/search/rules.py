"""Stopping rules: what search may know of a candidate, when it stops, and which answer it returns.

`observe` is the one door between a verifier's verdict and a search. Rewards pass it only under the oracle rule.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vpo_jax.types import WRONG, Attempt, Candidate


@dataclasses.dataclass(frozen=True)
class Seen:
    """All that a strategy or a rule knows of a candidate."""

    step: int  # its position among the problem's tries
    text: str
    answer: str | None = None
    accepted: bool = False  # by the oracle, the public checks or the model itself
    score: float = 0.0  # guides the search; higher is better
    feedback: str = ""  # shown when it is revised
    confidence: float = 0.0


def observe(
    stop: str, step: int, candidate: Candidate, *, gain: float, confidence: float | None, verdict: str | None
) -> Seen:
    """`gain` is the deployment score over the floor, and `verdict` the model's own "True" or "False"."""
    review = candidate.review
    seen = Seen(step, candidate.text, candidate.answer, feedback=review.feedback if review else "")
    if stop == "oracle":
        feedback = Attempt.reviewed(candidate.text, candidate.review).feedback
        return dataclasses.replace(seen, accepted=candidate.solved, score=gain, feedback=feedback)
    if stop == "public":
        return dataclasses.replace(seen, accepted=review.passed, score=review.score) if review else seen
    if stop == "verdict":
        doubted = verdict == "False" and (review is None or review.passed)
        feedback = WRONG if doubted else seen.feedback
        return dataclasses.replace(seen, accepted=verdict == "True", score=float(verdict == "True"), feedback=feedback)
    if confidence is None or candidate.answer is None:
        return seen
    return dataclasses.replace(seen, score=confidence / (1 + confidence), confidence=confidence)


def best(seen: Sequence[Seen]) -> Seen:
    """An accepted answer before others, then by score. The later of two equals wins."""
    return max(seen, key=lambda x: (x.accepted, x.answer is not None, x.score, x.step))


def _one_is_accepted(seen: Sequence[Seen]) -> bool:
    return any(x.accepted for x in seen)


def _one_outweighs_those_before(seen: Sequence[Seen]) -> bool:
    """c_t > (c_1 + … + c_t) / 2, from t = 2. That c_t is then the largest."""
    confidences = [x.confidence for x in seen if x.answer is not None]
    return any(c > before for c, before in zip(confidences[1:], itertools.accumulate(confidences), strict=False))


def _one_holds_half_the_votes(seen: Sequence[Seen]) -> bool:
    votes = collections.Counter(x.answer for x in seen if x.answer is not None)
    return votes.total() >= 3 and 2 * max(votes.values()) >= votes.total()


def _most_confident_in_sum(seen: Sequence[Seen]) -> Seen:
    sums: dict[str | None, float] = collections.defaultdict(float)
    for x in seen:
        sums[x.answer] += x.confidence
    return max(seen, key=lambda x: (sums[x.answer], x.confidence, x.step))


class Rule(NamedTuple):
    stops: Callable[[Sequence[Seen]], bool]
    choose: Callable[[Sequence[Seen]], Seen] = best
    needs_confidence: bool = False


RULES = {
    "oracle": Rule(_one_is_accepted),
    "public": Rule(_one_is_accepted),
    "verdict": Rule(_one_is_accepted),
    "confidence": Rule(_one_outweighs_those_before, needs_confidence=True),
    "vote": Rule(_one_holds_half_the_votes, _most_confident_in_sum, needs_confidence=True),
}
