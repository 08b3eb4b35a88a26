"""Scores a file of completions: the library side of `vpo score`."""

import itertools
import os
from collections.abc import Iterator, Sequence

from vpo_jax.data.fields import field, find_key
from vpo_jax.data.rows import read_rows
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Prompting, Record
from vpo_jax.verify.pool import Failure, VerifierPool

_CHUNK = 512  # completions between results, so that a long file shows progress


def score_completions(task: Task, records: Sequence[Record], path: str | os.PathLike[str]) -> Iterator[Json]:
    """Checks the whole file at once, then yields {"index": i, "rewards": [[...]]} for each row, in order.

    Rows are {"index": the record's number from 0, "completion": one answer}. Where the verifier gives no verdict,
    "rewards" is None and "error" says why.
    """
    jobs = []
    for place, row in read_rows(path):
        try:
            jobs.append(_read_job(row, len(records)))
        except FieldError as error:
            raise UserError(f"{place}: {error}") from None
    return _score(task, records, iter(jobs))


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


def _score(task: Task, records: Sequence[Record], jobs: Iterator[tuple[int, str]]) -> Iterator[Json]:
    with VerifierPool(task) as pool:
        while chunk := list(itertools.islice(jobs, _CHUNK)):
            states = {index: task.start(records[index], Prompting())[1] for index in dict(chunk)}
            outcomes = pool.step([states[index] for index, _ in chunk], [completion for _, completion in chunk])
            for (index, _), outcome in zip(chunk, outcomes, strict=True):
                if isinstance(outcome, Failure):
                    yield {"index": index, "rewards": None, "error": f"{outcome.kind}: {outcome.message.strip()}"}
                else:
                    yield {"index": index, "rewards": [list(candidate.rewards) for candidate in outcome.candidates]}
