"""When a call on several answers fails, this finds the answers at fault, and has the others scored without them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import cast

from vpo_jax.tasks.base import Question, ScoresGroups, Task
from vpo_jax.types import Candidate, Feedback
from vpo_jax.verify.jobs import Failure, Outcome, Replies, Split, is_blamed

Run = Callable[[Question, Sequence[Replies]], list[Outcome]]  # runs these jobs on one state, side by side
_Score = Callable[[Sequence[list[int]]], list[Outcome]]  # a call on each list of answers, given by their positions


def rescored(task: Task, run: Run, state: Question, replies: Sequence[str]) -> list[Feedback | Failure]:
    """The outcome of each of a problem's replies. An answer that breaks the verifier gets the floors."""
    count = state.prompting.candidates
    splits = run(state, [Split(reply) for reply in replies]) if count > 1 else []
    texts: list[list[str | None]] = [x.state if isinstance(x, Feedback) else [] for x in splits]
    texts = texts or [[reply] for reply in replies]
    answers = [text for own in texts for text in own]
    single = state._replace(prompting=dataclasses.replace(state.prompting, candidates=1))

    def score(calls: Sequence[list[int]]) -> list[Outcome]:
        return run(single, [tuple(answers[position] for position in call) for call in calls])

    alone = score([[position] for position in range(len(answers))])
    found = {position: x[0] if isinstance(x, list) else x for position, x in enumerate(alone)}
    if isinstance(task, ScoresGroups):
        found |= _together(score, alone)
    outcomes, floors = iter(found.values()), task.floors(state.record)
    return [
        _joined([(text or "", next(outcomes)) for text in own], floors) if own else cast(Failure, splits[row])
        for row, own in enumerate(texts)
    ]


def _together(score: _Score, alone: Sequence[Outcome]) -> dict[int, Feedback | Failure]:
    """Scores in one call as many of the answers as can be, since a reward may compare them."""
    positions = [position for position, outcome in enumerate(alone) if not is_blamed(outcome)]
    if positions and isinstance(outcome := score([positions])[0], list):
        return dict(zip(positions, outcome, strict=True))
    if positions and not is_blamed(outcome):
        return dict.fromkeys(positions, cast(Failure, outcome))
    # Some answer fails only in company, or the function fails on any single one. So the call grows from a sound pair.
    positions = positions or [
        position for position, x in enumerate(alone) if isinstance(x, Failure) and x.kind == "crash"
    ]
    pairs = [sorted({position, positions[i - 1]}) for i, position in enumerate(positions)]
    tried = list(zip(pairs, score(pairs), strict=True))
    if not (sound := [(pair, x) for pair, x in tried if isinstance(x, list)]):
        return {position: cast(Failure, x) for position, (_, x) in zip(positions, tried, strict=True)}
    (kept, scored), found = sound[0], dict[int, Feedback | Failure]()
    for position in [position for position in positions if position not in kept]:
        if isinstance(outcome := score([more := sorted([*kept, position])])[0], list):
            kept, scored = more, outcome
        else:
            found[position] = outcome
    return found | dict(zip(kept, scored, strict=True))


def _joined(answers: Sequence[tuple[str, Feedback | Failure]], floors: tuple[float, ...]) -> Feedback | Failure:
    """A reply's outcome, from those of its answers."""
    candidates: list[Candidate] = []
    for text, outcome in answers:
        if isinstance(outcome, Failure) and (outcome.kind == "unscored" or len(answers) == 1):
            return outcome
        candidates += outcome.candidates if isinstance(outcome, Feedback) else [outcome.candidate(text, floors)]
    return Feedback(tuple(candidates))
