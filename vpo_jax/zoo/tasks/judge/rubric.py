"""A rubric: the criteria that a judge scores, from a TOML file, from Python, or from a record."""

import math
import os
import reprlib
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vpo_jax.data.fields import convert, field, has_field, raw_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.types import Json, Record

_FORM = 'Write each criterion as name = "what a good answer does", or as a table with a description and a weight.'


class Criterion(NamedTuple):
    name: str
    description: str
    weight: float = 1.0


Rubric = tuple[Criterion, ...]


def read_rubric(source: object) -> Rubric:
    """From the path of a TOML file, or from what such a file would hold."""
    if not isinstance(source, str | os.PathLike):
        return _criteria(source, "The rubric")
    try:
        table = tomllib.loads(Path(source).expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(
            f"The rubric {os.fspath(source)!r:.200} cannot be read ({error.strerror}). Name a TOML file."
        ) from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"The rubric {source} is not TOML in UTF-8 ({error}). {_FORM}") from None
    return _criteria(table, f"The rubric {source}")


def own_rubric(record: Record) -> Rubric:
    """From a record's field, which may also hold JSON text, or the text of a single criterion. It is never a path."""
    if not has_field(record, "rubric"):
        raise FieldError("rubric", "is missing. Add it, or give one for all records: --task_options=rubric=FILE.toml.")
    if isinstance(given := raw_field(record, "rubric"), str):
        kind: type[object] | None = {"[": list, "{": dict}.get(given.lstrip()[:1])
        given = convert(given, kind, "rubric") if kind else {"rubric": field(record, "rubric", str)}
    return _criteria(given, "The field 'rubric'")


def _criteria(given: object, what: str) -> Rubric:
    if isinstance(given, Mapping):  # A table's column of dicts has every row's names, and nulls for the absent ones.
        entries = [(name, entry) for name, entry in given.items() if entry is not None]
    elif isinstance(given, Sequence):
        entries = [(f"criterion_{i}", entry) for i, entry in enumerate(given, 1)]
    else:
        raise UserError(f"{what} is {reprlib.repr(given)}. Give a dict from names to descriptions.")
    rubric = tuple(_criterion(name, entry, what) for name, entry in entries)
    if not any(criterion.weight for criterion in rubric):
        raise UserError(f"{what} has no criterion{' with a weight' * bool(rubric)}. {_FORM}")
    if len({criterion.name for criterion in rubric}) < len(rubric):
        raise UserError(f"{what} has two criteria of one name. Rename one.")
    return rubric


def _criterion(name: object, entry: object, what: str) -> Criterion:
    given = entry._asdict() if isinstance(entry, Criterion) else entry
    given = given if isinstance(given, Mapping) else {"description": given}
    parts: Json = {"name": name, "weight": 1.0} | {key: value for key, value in given.items() if value is not None}
    texts = all(isinstance(parts.get(key), str) and parts[key].strip() for key in ("name", "description"))
    if not texts or parts.keys() != set(Criterion._fields):
        raise UserError(f"{what} has {name!r} as {reprlib.repr(entry)}. {_FORM}")
    if isinstance(weight := parts["weight"], bool) or not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise UserError(
            f"{what} gives {parts['name']!r} the weight {weight!r}. Give a number, 0 or more. To penalise a fault, "
            "describe an answer that is free of it."
        )
    return Criterion(parts["name"], parts["description"].strip(), float(weight))
