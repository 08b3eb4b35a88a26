"""Scores a file of completions: the library side of `vpo score`."""

import collections
import itertools
import os
from collections.abc import Iterator, Sequence

from vpo_jax.data.fields import field, find_key
from vpo_jax.data.rows import read_rows
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.base import ScoresGroups, Task, objectives_of
from vpo_jax.types import Feedback, Json, Prompting, Record, Value
from vpo_jax.verify.failures import lowest
from vpo_jax.verify.jobs import is_blamed
from vpo_jax.verify.pool import Failure, VerifierPool

_CHUNK = 512  # records between results, so that a long file shows progress


def score_completions(
    task: Task, records: Sequence[Record], path: str | os.PathLike[str], *, concurrency: int | None = None
) -> Iterator[Json]:
    """Checks the whole file at once, then yields {"index": i, "rewards": [[...]]} for each row, in order.

    Rows are {"index": the record's number from 0, "completion": one answer}. The rows of one index are a group.
    An environment's signals follow its objectives.
    An answer that breaks the verifier has the floors, an unscored one has None, and for both "error" says why.
    """
    jobs = []
    for location, row in read_rows(path):
        try:
            jobs.append(_read_job(row, len(records)))
        except FieldError as error:
            raise UserError(f"{location}: {error}") from None
    return _score(task, records, jobs, concurrency)


def _read_job(row: Record, count: int) -> tuple[int, str]:
    index = field(row, "index", int)
    if not 0 <= index < count:
        raise FieldError("index", f"is {index}, but the data has {count} records. Use 0 to {count - 1}.")
    key = find_key(row, "completion")
    completion = row.get(key)  # Any text is a completion, the empty one too.
    if not isinstance(completion, str):
        problem = f"must be text, not {type(completion).__name__}" if key in row else "is missing"
        raise FieldError("completion", f"{problem}. Give the answer as a string.")
    return index, completion


def _score(
    task: Task, records: Sequence[Record], jobs: Sequence[tuple[int, str]], concurrency: int | None
) -> Iterator[Json]:
    groups = collections.defaultdict(list)  # each record's rows, by the order of their first
    for row, (index, _) in enumerate(jobs):
        groups[index].append(row)
    waiting = iter(groups)
    lines: dict[int, Json] = {}
    with VerifierPool(task, concurrency=concurrency) as pool:
        for row in range(len(jobs)):
            if row not in lines:
                indices = list(itertools.islice(waiting, _CHUNK))
                states = [task.start(records[index], Prompting())[1] for index in indices]
                found = _outcomes(task, pool, states, [[jobs[i][1] for i in groups[index]] for index in indices])
                for index, own in zip(indices, found, strict=True):
                    _, _, floors = objectives_of(task, records[index])
                    floors = lowest(floors, (x.candidates[0] for x in own if isinstance(x, Feedback)))
                    failed = [*floors, *task.signals.values()]
                    lines.update(zip(groups[index], (_line(index, x, failed) for x in own), strict=True))
            yield lines.pop(row)


def _outcomes(
    task: Task, pool: VerifierPool, states: Sequence[Value], groups: Sequence[Sequence[str]]
) -> list[list[Feedback | Failure]]:
    if isinstance(task, ScoresGroups):
        return pool.step_groups(states, groups)
    each = [state for state, group in zip(states, groups, strict=True) for _ in group]
    outcomes = iter(pool.step(each, list(itertools.chain(*groups))))
    return [list(itertools.islice(outcomes, len(group))) for group in groups]


def _line(index: int, outcome: Feedback | Failure, floors: Sequence[float]) -> Json:
    if isinstance(outcome, Feedback):
        return {"index": index, "rewards": [[*x.rewards, *outcome.signals.values()] for x in outcome.candidates]}
    rewards = [list(floors)] if is_blamed(outcome) else None
    return {"index": index, "rewards": rewards, "error": f"{outcome.kind}: {outcome.message.strip()}"}
