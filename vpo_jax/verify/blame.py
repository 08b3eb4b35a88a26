"""When a call on several answers fails, this finds the answers at fault, and has the others scored without them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

from vpo_jax.tasks.base import Question, ScoresGroups, Task
from vpo_jax.types import Candidate, Feedback
from vpo_jax.verify.jobs import Failure, Outcome, Replies, Split, is_blamed

Run = Callable[[Question, Sequence[Replies]], list[Outcome]]  # runs these jobs on one state, side by side
_Score = Callable[[Sequence[list[int]]], list[Outcome]]  # a call on each list of answers, given by their places


def rescored(task: Task, run: Run, state: Question, replies: Sequence[str]) -> list[Feedback | Failure]:
    """The outcome of each of a problem's replies. An answer that breaks the verifier gets the floors."""
    count = state.prompting.candidates
    splits = run(state, [Split(reply) for reply in replies]) if count > 1 else []
    texts: list[list[str | None]] = [x.state if isinstance(x, Feedback) else [] for x in splits]
    texts = texts or [[reply] for reply in replies]
    answers = [text for own in texts for text in own]
    single = state._replace(prompting=dataclasses.replace(state.prompting, candidates=1))

    def score(calls: Sequence[list[int]]) -> list[Outcome]:
        return run(single, [tuple(answers[place] for place in call) for call in calls])

    alone = score([[place] for place in range(len(answers))])
    found = {place: x[0] if isinstance(x, list) else x for place, x in enumerate(alone)}
    if isinstance(task, ScoresGroups):
        found |= _together(score, alone)
    outcomes, floors = iter(found.values()), task.floors(state.record)
    return [
        _joined([(text or "", next(outcomes)) for text in own], floors) if own else cast(Failure, splits[row])
        for row, own in enumerate(texts)
    ]


def _together(score: _Score, alone: Sequence[Outcome]) -> dict[int, Feedback | Failure]:
    """Scores in one call as many of the answers as can be, since a reward may compare them."""
    places = [place for place, outcome in enumerate(alone) if not is_blamed(outcome)]
    if places and isinstance(outcome := score([places])[0], list):
        return dict(zip(places, outcome, strict=True))
    if places and not is_blamed(outcome):
        return dict.fromkeys(places, cast(Failure, outcome))
    # Some answer fails only in company, or the function fails on any single one. So the call grows from a sound pair.
    places = places or [place for place, x in enumerate(alone) if isinstance(x, Failure) and x.kind == "crash"]
    pairs = [sorted({place, places[i - 1]}) for i, place in enumerate(places)]
    tried = list(zip(pairs, score(pairs), strict=True))
    if not (sound := [(pair, x) for pair, x in tried if isinstance(x, list)]):
        return {place: cast(Failure, x) for place, (_, x) in zip(places, tried, strict=True)}
    (kept, scored), found = sound[0], dict[int, Feedback | Failure]()
    for place in [place for place in places if place not in kept]:
        if isinstance(outcome := score([more := sorted([*kept, place])])[0], list):
            kept, scored = more, outcome
        else:
            found[place] = outcome
    return found | dict(zip(kept, scored, strict=True))


def _joined(answers: Sequence[tuple[str, Feedback | Failure]], floors: tuple[float, ...]) -> Feedback | Failure:
    """A reply's outcome, from those of its answers."""
    candidates: list[Candidate] = []
    for text, outcome in answers:
        if isinstance(outcome, Failure) and (outcome.kind == "unscored" or len(answers) == 1):
            return outcome
        candidates += outcome.candidates if isinstance(outcome, Feedback) else [outcome.candidate(text, floors)]
    return Feedback(tuple(candidates))
