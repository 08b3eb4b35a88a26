"""Rows out of local files (JSON lines, JSON, CSV, parquet), each with its location for error messages."""

import contextlib
import gzip
import io
import itertools
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from vpo_jax.data.lines import Lines, numbered_lines, too_large
from vpo_jax.data.tables import table_rows
from vpo_jax.errors import UserError
from vpo_jax.types import Json

MAX_RECORD_SIZE = 16_000_000  # characters
_MAX_DOCUMENT_SIZE = 512_000_000  # A JSON document, unlike the other formats, is held in memory whole.
_MAX_LINE_OF_DOCUMENT = _MAX_DOCUMENT_SIZE  # One line may hold it all.
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Rows = Iterator[tuple[str, Json]]

_PROMPT_FIELDS = {"prompt", "question", "problem", "instruction", "prompt_id"}
_WRAPPERS = {"data", "examples", "items", "records", "rows"}
_DESCRIPTIONS = {"canary", "columns", "count", "index", "meta", "metadata", "schema", "version"}
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def read_rows(
    path: str | os.PathLike[str],
    max_size: int = MAX_RECORD_SIZE,
    line_field: str | None = None,
    maths_fields: tuple[str, ...] = (),
) -> Rows:
    """Yields (location, row), with a location such as "x.jsonl, line 3". CSV cells stay text. No rows is an error.

    With `line_field`, plain text is read too: each line that is not blank is a row with that one field.
    A table's columns `maths_fields` are checked for what a spreadsheet does to numbers.
    """
    name = os.fspath(path)
    empty = True
    try:
        with Path(name).expanduser().open("rb") as file:
            for location, row in _read(name, file, max_size, line_field, maths_fields):
                if not isinstance(row, dict):
                    raise UserError(f'{location}: a record must be an object such as {{"prompt": ...}}.')
                empty = False
                yield location, row
    except FileNotFoundError:
        raise UserError(f"{name}: no such file. Check the path.") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{name}: cannot be read ({error}). Name a readable, complete file.") from None
    if empty:
        raise UserError(f"{name}: the file has no records. Add some, or name another file.")


def _read(
    name: str, file: io.BufferedReader, max_size: int, line_field: str | None, maths_fields: tuple[str, ...]
) -> Iterator[tuple[str, object]]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    head, suffix = file.peek(4)[:4], Path(name.lower().removesuffix(".gz")).suffix
    if head == b"PAR1" or suffix == ".parquet":
        yield from _parquet(name, file, max_size)
        return
    if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{name}: this is a workbook or an archive. Save it as CSV or JSON lines.")
    line_size = max(max_size, _MAX_LINE_OF_DOCUMENT) if suffix == ".json" else max_size
    with contextlib.closing(numbered_lines(name, file, line_size)) as numbered:
        lines = itertools.dropwhile(lambda line: not line[1].strip(), numbered)
        if (first := next(lines, None)) is None:
            return
        opening, rest = first[1].strip(), itertools.chain([first], lines)
        if suffix in TABLE_SUFFIXES:
            yield from table_rows(name, rest, max_size, maths_fields)
        elif suffix not in JSON_SUFFIXES and not opening.startswith(("{", "[")):
            if not line_field:
                raise UserError(f"{name}: unknown format. Use a .jsonl, .json, .csv, .tsv or .parquet file.")
            yield from ((f"{name}, line {number}", {line_field: line.strip()}) for number, line in rest if line.strip())
        elif suffix == ".json" or opening == "{" or re.match(r"\[\s*(\{|\]|$)", opening):
            yield from _json_document(name, "\n" * (first[0] - 1) + _join(name, rest), max_size)
        else:
            yield from _json_lines(name, rest)


def _join(name: str, lines: Lines) -> str:
    texts, size = [], 0
    for _, line in lines:
        if (size := size + len(line)) > _MAX_DOCUMENT_SIZE:
            raise UserError(f"{name}: JSON is limited to {_MAX_DOCUMENT_SIZE:,} characters a file. Use a .jsonl file.")
        texts.append(line)
    return "".join(texts)


def _json_lines(name: str, lines: Lines) -> Iterator[tuple[str, object]]:
    for number, line in lines:
        if line := line.strip():
            value, end = _decode(name, line, 0, number)
            if line[end:].strip() not in ("", ","):
                raise UserError(f"{name}, line {number}: text follows the record. Put one JSON object on each line.")
            yield f"{name}, line {number}", value


def _json_document(name: str, text: str, max_size: int) -> Iterator[tuple[str, object]]:
    """An array of records, one object of records, or records one after another."""
    number, counted = 1, 0
    for key, value, start, size in _document_members(name, text):
        number, counted = number + text.count("\n", counted, start), start
        location = f"{name}, row {key}" if isinstance(key, int) else f"{name}, line {number}"
        if size > max_size:
            raise too_large(location, max_size)
        if isinstance(key, str) and isinstance(value, dict):
            yield f"{location} (id {key!r})", {"id": key, **value}
        else:
            yield location, value


def _document_members(name: str, text: str) -> Iterator[tuple[str | int | None, object, int, int]]:
    """(id or row, value, start, size) of each record. `json` gives no positions, so the text is walked again."""
    first = start = _skip(text, 0)
    while start < len(text):
        value, end = _decode(name, text, start, 1)
        alone = start == first and _skip(text, end) == len(text)
        keyed = alone and isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())
        if alone and isinstance(value, dict) and (rows := _unwrap(value)) is not None:
            yield from ((i, row, start, len(json.dumps(row, ensure_ascii=False))) for i, row in enumerate(rows, 1))
        elif not keyed and not isinstance(value, list):
            yield None, value, start, end - start
        else:
            keys: set[str] = set()
            while (start := _skip(text, start + 1)) < end - 1:
                key = None
                if keyed:
                    key, colon = _DECODER.raw_decode(text, start)
                    if key in keys:
                        number = text.count("\n", 0, start) + 1
                        raise UserError(f"{name}, line {number}: the id {key!r} is used twice. Rename one.")
                    keys.add(key)
                    start = _skip(text, _skip(text, colon) + 1)
                item, item_end = _DECODER.raw_decode(text, start)
                yield key, item, start, item_end - start
                start = _skip(text, item_end)
        start = _skip(text, end)


def _unwrap(document: Json) -> list[object] | None:
    """The records of an object that is a data frame as pandas writes it, or that wraps a list as BBH's files do."""
    members = list(document.values())
    if members and all(
        isinstance(member, dict) and member and member.keys() == members[0].keys() for member in members
    ):
        numbered = all(label.isdecimal() for label in members[0])
        if numbered or (_PROMPT_FIELDS & document.keys() and not _PROMPT_FIELDS & members[0].keys()):
            return [{column: cells[label] for column, cells in document.items()} for label in members[0]]
    content = document.keys() - _DESCRIPTIONS
    if len(content) != 1 or not content <= _WRAPPERS or not isinstance(rows := document[content.pop()], list):
        return None
    columns = document.get("columns")
    if isinstance(columns, list) and all(isinstance(row, list) and len(row) == len(columns) for row in rows):
        return [dict(zip(map(str, columns), row, strict=True)) for row in rows]
    return rows if all(isinstance(row, dict) for row in rows) else None


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _decode(name: str, text: str, start: int, first_line: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        position, problem = error.pos, f"{error.msg.removesuffix(' at')} at column {error.colno}"
        if text.startswith(("#", "//", "/*", "```"), position):
            problem = "it has no comments or code fences"
    except (ValueError, RecursionError):
        position, problem = start, "nested too deeply, or a number has thousands of digits"
    number = first_line + text.count("\n", 0, position)
    raise UserError(f"{name}, line {number}: not valid JSON ({problem}). Fix or remove the record.")


def _parquet(name: str, file: io.BufferedReader, max_size: int) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=64)
        for number, row in enumerate((batch.slice(i, 1) for batch in batches for i in range(len(batch))), 1):
            if row.nbytes > max_size:
                raise too_large(f"{name}, row {number}", max_size)
            yield f"{name}, row {number}", row.to_pylist(maps_as_pydicts="lossy")[0]
    except pyarrow.ArrowException as error:
        raise UserError(f"{name}: not a valid parquet file ({error}). Save or download it again.") from None
