"""The candidate table: one row per sampled answer, with its reward vector.

It is a stored format. Columns may be added, since readers ignore those they do not know; `FORMAT` rises only
when the meaning of an existing column changes.
"""

import ast
import collections
import dataclasses
import hashlib
import json
import os
import re
import statistics
import textwrap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

import numpy as np

from vpo_jax.data.fields import convert, field
from vpo_jax.data.rows import read_rows
from vpo_jax.errors import FieldError, UserError
from vpo_jax.evaluation.transcript import Passages, marked_answer, transcript
from vpo_jax.files import write_lines
from vpo_jax.store.migrations import implied_signals
from vpo_jax.types import Json, Record, Value

FORMAT = 1

_OPTIONAL = (
    *("figures", "turns", "gold_class", "predicted_class", "step", "parent", "selected", "revised"),
    *("answer", "shares", "retrieves", "problem", "truncated", "failed"),
)
_REWARD_COLUMN = re.compile(r"rewards?[_/. ](.+)", re.IGNORECASE)
_TOTAL_ROW = re.compile(r"(grand )?totals?|sum|mean|average", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+,\d+")  # 1,200 could be either, and is refused.

_Number = TypeVar("_Number", int, float)


@dataclasses.dataclass(frozen=True)
class CandidateRow:
    """One answer to one prompt. The rows of a prompt are its pool, and share their reward dimensions."""

    prompt_id: str
    rollout: int  # which of the prompt's rollouts wrote it
    candidate: int  # its position within that rollout
    text: str
    rewards: dict[str, float]  # by dimension name
    score: float  # under the deployment weights
    solved: bool | None  # None if unknown
    parsed: bool = True
    tokens: float | None = None  # its share of the rollout's cost
    seconds: float | None = None
    figures: dict[str, float] | None = None  # the task's own metrics of the answer or the episode
    turns: list[Json] | None = None  # an episode's transcript
    gold_class: str | None = None  # where the answer is one of a few classes
    predicted_class: str | None = None  # None also if the answer names none
    step: int | None = None  # in a search: its position among the prompt's tries, from 0
    parent: int | None = None  # the step of the candidate that it revises
    selected: bool | None = None  # the search returned it
    revised: bool | None = None  # the search built on it
    signals: tuple[str, ...] = ()  # the entries of `rewards` that are no objectives, such as a count of violations
    answer: str | None = None  # as parsed, where the dimensions are clusters of people's answers
    shares: dict[str, float] | None = None  # of those people, by dimension
    problem: str | None = None  # a checksum of the record, where `prompt_id` is only its position
    truncated: bool | None = None  # its reply hit the token limit
    failed: bool | None = None  # it broke the verifier, and scores the floors
    retrieves: bool | None = None  # true where the objectives are documents to be found

    @property
    def objectives(self) -> dict[str, float]:
        """The rewards without the signals: higher is better in each, so they can be weighed and compared."""
        return {name: value for name, value in self.rewards.items() if name not in self.signals}

    def __str__(self) -> str:
        """The answer or the whole episode, with its rewards and any broken rules."""
        return "\n".join(f"{label}\n{textwrap.indent(text, '    ')}" for label, text in passages(self))


def passages(row: CandidateRow) -> Passages:
    return transcript(row.turns) if row.turns else marked_answer(row.text, row.rewards)


def by_prompt(rows: Iterable[CandidateRow]) -> dict[str, list[CandidateRow]]:
    """Each prompt's pool, in order of first appearance."""
    pools: dict[str, list[CandidateRow]] = {}
    for row in rows:
        pools.setdefault(row.prompt_id, []).append(row)
    return pools


def problem_checksum(record: Record) -> str:
    """The checksum is the same in every process, also where a field holds an array, a set or an object."""

    def plain(value: Value) -> object:
        if isinstance(value, Mapping):
            return sorted((repr(name), repr(plain(x))) for name, x in value.items())
        if isinstance(value, set | frozenset):
            return sorted(repr(plain(x)) for x in value)
        if isinstance(value, list | tuple | np.ndarray):
            return [plain(x) for x in (np.atleast_1d(value) if isinstance(value, np.ndarray) else value)]
        value = value.item() if isinstance(value, np.generic) else value
        return value if isinstance(value, str | int | float) else re.sub(r" at 0x\w+", "", repr(value))

    return hashlib.sha256(ascii(plain(record)).encode()).hexdigest()[:16]


def write_candidates(rows: Iterable[CandidateRow], path: str | os.PathLike[str]) -> None:
    """Writes JSON lines. A reader sees the old table or the whole new one, never a piece."""
    write_lines(Path(path), [json.dumps(_columns(row), allow_nan=False, default=np.generic.item) for row in rows])


def read_candidates(path: str | os.PathLike[str]) -> list[CandidateRow]:
    """Reads a table in JSON lines, JSON, CSV or parquet. Only a prompt id and rewards are required."""
    rows = []
    pools: dict[str, _Pool] = collections.defaultdict(_Pool)
    for location, record in read_rows(path):
        try:
            rows.append(_read_row(record, pools))
        except FieldError as error:
            raise UserError(f"{location}: {error}") from None
    last = rows[-1].prompt_id
    if _TOTAL_ROW.fullmatch(last) and sum(row.prompt_id == last for row in rows) == 1 and "format" not in record:
        raise UserError(f"{location}: {last!r} looks like a row of totals. Remove it, or give that prompt another id.")
    return rows


def _columns(row: CandidateRow) -> Json:
    absent = [name for name in _OPTIONAL if getattr(row, name) is None] + ["signals"] * (not row.signals)
    return {"format": FORMAT} | {name: value for name, value in vars(row).items() if name not in absent}


@dataclasses.dataclass
class _Pool:
    """What the rows read so far say of one prompt."""

    dimensions: tuple[str, ...] = ()
    rollouts: dict[int, set[int]] = dataclasses.field(default_factory=dict)
    highest: dict[int, int] = dataclasses.field(default_factory=dict)  # of each rollout's candidates
    free: int = 0  # no rollout from `len(rollouts)` up to this one is free

    def align(self, rewards: dict[str, float]) -> dict[str, float]:
        self.dimensions = self.dimensions or tuple(rewards)
        if set(rewards) != set(self.dimensions):
            raise FieldError(
                "rewards",
                f"has the dimensions {list(rewards)}, but this prompt's first row has {list(self.dimensions)}. "
                "Give every candidate of a prompt a number for each dimension, or remove the row.",
            )
        return {name: rewards[name] for name in self.dimensions}

    def seat(self, rollout: int | None, candidate: int | None) -> tuple[int, int]:
        """Numbers a row that lacks numbers: without a rollout, it is a rollout of its own."""
        if rollout is None:
            rollout = max(len(self.rollouts), self.free)
            while rollout in self.rollouts:
                rollout += 1
            self.free = rollout
        taken = self.rollouts.setdefault(rollout, set())
        if candidate is None:
            candidate = self.highest.get(rollout, -1) + 1
        if candidate in taken:
            raise FieldError(
                "candidate",
                f"repeats candidate {candidate} of this prompt's rollout {rollout}. Remove the copy, or renumber it.",
            )
        taken.add(candidate)
        self.highest[rollout] = max(candidate, self.highest.get(rollout, 0))
        return rollout, candidate


def _read_row(record: Record, pools: Mapping[str, _Pool]) -> CandidateRow:
    given = {str(name).strip(): value for name, value in record.items() if not _is_blank(value)}
    cells = {re.sub(r"[ -]", "_", name.lower()): value for name, value in given.items()}
    if (version := _amount(cells, "format", int)) is not None and version > FORMAT:
        raise FieldError("format", f"is {version}, but this vpo_jax reads up to format {FORMAT}. Upgrade vpo_jax.")
    prompt_id = _prompt_id(cells.get("prompt_id"), record)
    rewards = pools[prompt_id].align(_rewards(cells, given))
    rollout, candidate = pools[prompt_id].seat(_amount(cells, "rollout", int), _amount(cells, "candidate", int))
    ours = cells if version else {}  # In other stacks' tables, the names that are read from this mean other things.
    signals = _signals(ours, rewards)
    objectives = [value for name, value in rewards.items() if name not in signals]
    return CandidateRow(
        prompt_id=prompt_id,
        rollout=rollout,
        candidate=candidate,
        text=str(cells.get("text", "")),
        rewards=rewards,
        score=_number("score", cells["score"]) if "score" in cells else statistics.fmean(objectives),
        solved=_flag(cells, "solved"),
        parsed=_flag(cells, "parsed") is not False,
        tokens=_amount(cells, "tokens", float),
        seconds=_amount(cells, "seconds", float),
        figures=field(ours, "figures", dict, None),
        turns=field(ours, "turns", list, None),
        gold_class=field(cells, "gold_class", str, None),
        predicted_class=field(cells, "predicted_class", str, None),
        step=_amount(ours, "step", int),
        parent=_amount(ours, "parent", int),
        selected=_flag(ours, "selected"),
        revised=_flag(ours, "revised"),
        signals=signals,
        answer=field(ours, "answer", str, None) if "shares" in ours else None,
        shares=_shares(ours, rewards) if "shares" in ours else None,
        problem=field(ours, "problem", str, None),
        truncated=_flag(ours, "truncated"),
        failed=_flag(ours, "failed"),
        retrieves=_flag(ours, "retrieves") or None,
    )


def _shares(cells: Record, rewards: Mapping[str, float]) -> dict[str, float]:
    given = field(cells, "shares", dict)
    shares = {name: _number(f"shares.{name}", x) for name, x in given.items() if not _is_blank(x)}
    if shares.keys() != rewards.keys() or min(shares.values()) < 0 or not any(shares.values()):
        raise FieldError("shares", f"must give the share of people for each of {list(rewards)}.")
    return shares


def _signals(cells: Record, rewards: Mapping[str, float]) -> tuple[str, ...]:
    if "signals" not in cells:
        return implied_signals(cells, rewards)
    signals = tuple(field(cells, "signals", list[str]))
    if not set(signals) < rewards.keys():
        raise FieldError(
            "signals",
            f"is {list(signals)}, but the rewards are {list(rewards)}. Name only rewards, and leave at least one out.",
        )
    return signals


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value)


def _prompt_id(value: object, record: Record) -> str:
    if value is None:
        columns = ", ".join(map(str, record))[:200]
        raise FieldError("prompt_id", f"is missing. Give a prompt's candidates the same id. This row has: {columns}.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, str | int):
        raise FieldError("prompt_id", f"must be text or a whole number, not {value!r:.60}.")
    return str(value).strip()


def _rewards(cells: Record, given: Record) -> dict[str, float]:
    """A blank or null entry is a dimension that this prompt lacks, as columnar files have to write it."""
    columns = {match[1]: name for name in given if (match := _REWARD_COLUMN.fullmatch(name))}
    if "rewards" not in cells and columns:
        return {dimension: _number(name, given[name]) for dimension, name in columns.items()}
    field = "reward" if "reward" in cells and "rewards" not in cells else "rewards"
    named = _name_dimensions(field, cells.get(field))
    rewards = {str(name): _number(f"{field}.{name}", value) for name, value in named.items() if not _is_blank(value)}
    if not rewards:
        raise FieldError(
            field, 'is missing or empty. Give a mapping such as {"correct": 1}, a list, or reward_<name> columns.'
        )
    return rewards


def _name_dimensions(field: str, value: object) -> Mapping[str, object]:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        value = _decode(field, value.strip())
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, list | tuple):
        return {"reward": value}
    if all(isinstance(pair, list | tuple) and len(pair) == 2 and isinstance(pair[0], str) for pair in value):
        return dict(value)  # Parquet's map type.
    return {f"dim_{index}": entry for index, entry in enumerate(value)}


def _decode(field: str, text: str) -> object:
    """JSON, or the Python literal that pandas writes into a CSV cell."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise FieldError(field, f'is not valid JSON: {text!r:.60}. Write it as {{"name": 0.5}} or [0.5, 1].')


def _number(field: str, value: object) -> float:
    """A verifier's true or false counts as 1 or 0."""
    word = str(value).strip().lower()
    if word in ("true", "false"):
        return float(word == "true")
    return convert(word.replace(",", ".") if _DECIMAL_COMMA.fullmatch(word) else value, float, field)


def _amount(cells: Record, field: str, kind: type[_Number]) -> _Number | None:
    if field not in cells:
        return None
    if (amount := convert(_number(field, cells[field]), kind, field)) < 0:
        raise FieldError(field, f"must be 0 or more, not {amount}.")
    return amount


def _flag(cells: Record, field: str) -> bool | None:
    if field not in cells:
        return None
    return convert(str(cells[field]).removesuffix(".0"), bool, field)  # Data frames write 1 as 1.0.
