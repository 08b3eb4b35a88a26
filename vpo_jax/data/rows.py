"""Rows out of local files (JSON lines, JSON, CSV, parquet), each with its place for error messages."""

import csv
import gzip
import io
import itertools
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from vpo_jax.errors import UserError
from vpo_jax.types import Json

MAX_RECORD_SIZE = 16_000_000  # characters
_MAX_DOCUMENT_SIZE = 512_000_000  # A JSON document, unlike the other formats, is held in memory whole.
TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

Rows = Iterator[tuple[str, Json]]

_log = logging.getLogger(__name__)
_UNDECODED = re.compile("[\udc80-\udcff]")
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder(strict=False)


def read_rows(path: str | os.PathLike[str], max_size: int = MAX_RECORD_SIZE, line_field: str | None = None) -> Rows:
    """Yields (place, row), with a place such as "x.jsonl, line 3". CSV cells stay text. No rows is an error.

    With `line_field`, plain text is read too: each line that is not blank is a row with that one field.
    """
    name = os.fspath(path)
    empty = True
    try:
        with Path(name).expanduser().open("rb") as file:
            for place, row in _read(name, file, max_size, line_field):
                if not isinstance(row, dict):
                    raise UserError(f'{place}: a record must be an object such as {{"prompt": ...}}.')
                empty = False
                yield place, row
    except FileNotFoundError:
        raise UserError(f"{name}: no such file. Check the path.") from None
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{name}: cannot be read ({error}). Name a readable, complete file.") from None
    if empty:
        raise UserError(f"{name}: the file has no records. Add some, or name another file.")


def _read(name: str, file: io.BufferedReader, max_size: int, line_field: str | None) -> Iterator[tuple[str, object]]:
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = io.BufferedReader(gzip.GzipFile(fileobj=file))
    head, suffix = file.peek(4)[:4], Path(name.lower().removesuffix(".gz")).suffix
    if head == b"PAR1" or suffix == ".parquet":
        yield from _parquet(name, file, max_size)
        return
    if head in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{name}: this is a workbook or an archive. Save it as CSV or JSON lines.")
    # Universal newlines make CRLF read as LF, inside quoted cells too.
    with io.TextIOWrapper(file, json.detect_encoding(head), errors="surrogateescape") as text:
        lines = itertools.dropwhile(lambda line: not line[1].strip(), _lines(name, text, suffix, max_size))
        if (first := next(lines, None)) is None:
            return
        opening, rest = first[1].strip(), itertools.chain([first], lines)
        if suffix in TABLE_SUFFIXES:
            yield from _table(name, rest, max_size)
        elif suffix not in JSON_SUFFIXES and not opening.startswith(("{", "[")):
            if not line_field:
                raise UserError(f"{name}: unknown format. Use a .jsonl, .json, .csv, .tsv or .parquet file.")
            yield from ((f"{name}, line {number}", {line_field: line.strip()}) for number, line in rest if line.strip())
        elif suffix == ".json" or opening == "{" or re.match(r"\[\s*(\{|\]|$)", opening):
            yield from _json_document(name, "\n" * (first[0] - 1) + _join(name, rest), max_size)
        else:
            yield from _json_lines(name, rest)


def _lines(name: str, text: TextIO, suffix: str, max_size: int) -> Iterator[tuple[int, str]]:
    """Numbered lines. Reading stops at the size limit, unless one line may be a whole JSON document."""
    warned = False
    for number in itertools.count(1):
        line = text.readline(max_size + 2).removeprefix("\ufeff")
        if not line:
            return
        if len(line.removesuffix("\n")) > max_size:
            if suffix != ".json":
                raise _too_large(f"{name}, line {number}", max_size)
            line += "" if line.endswith("\n") else text.readline(_MAX_DOCUMENT_SIZE)
        if not line.isascii() and _UNDECODED.search(line):
            if suffix not in TABLE_SUFFIXES:
                raise UserError(f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            if not warned:
                _log.warning("%s, line %d is not UTF-8: reading such lines as Windows-1252.", name, number)
            line, warned = line.encode(errors="surrogateescape").decode("cp1252"), True
        yield number, line


def _join(name: str, lines: Iterator[tuple[int, str]]) -> str:
    parts, size = [], 0
    for _, line in lines:
        if (size := size + len(line)) > _MAX_DOCUMENT_SIZE:
            raise UserError(f"{name}: JSON is limited to {_MAX_DOCUMENT_SIZE:,} characters a file. Use a .jsonl file.")
        parts.append(line)
    return "".join(parts)


def _json_lines(name: str, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, object]]:
    for number, line in lines:
        if line := line.strip():
            value, end = _decode(name, line, 0, number)
            if line[end:].strip() not in ("", ","):
                raise UserError(f"{name}, line {number}: text follows the record. Put one JSON object on each line.")
            yield f"{name}, line {number}", value


def _json_document(name: str, text: str, max_size: int) -> Iterator[tuple[str, object]]:
    """An array of records, one object of records keyed by id, or records one after another."""
    number, counted = 1, 0
    for key, value, start, end in _document_members(name, text):
        number, counted = number + text.count("\n", counted, start), start
        if end - start > max_size:
            raise _too_large(f"{name}, line {number}", max_size)
        if key is None or not isinstance(value, dict):
            yield f"{name}, line {number}", value
        else:
            yield f"{name}, line {number} (id {key!r})", {"id": key, **value}


def _document_members(name: str, text: str) -> Iterator[tuple[str | None, object, int, int]]:
    """(key, value, start, end) of each record. `json` gives no positions, so the checked text is walked again."""
    first = start = _skip(text, 0)
    while start < len(text):
        value, end = _decode(name, text, start, 1)
        alone = start == first and _skip(text, end) == len(text)
        keyed = alone and isinstance(value, dict) and all(isinstance(item, dict) for item in value.values())
        if not keyed and not isinstance(value, list):
            yield None, value, start, end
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
                yield key, item, start, item_end
                start = _skip(text, item_end)
        start = _skip(text, end)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def _decode(name: str, text: str, start: int, first_line: int) -> tuple[object, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        position, problem = error.pos, f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except (ValueError, RecursionError):
        position, problem = start, "nested too deeply, or a number has thousands of digits"
    number = first_line + text.count("\n", 0, position)
    raise UserError(f"{name}, line {number}: not valid JSON ({problem}). Fix or remove the record.")


def _table(name: str, lines: Iterator[tuple[int, str]], max_size: int) -> Rows:
    top = next(lines)
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', top[1], re.IGNORECASE):  # Excel's way to name the delimiter.
        delimiter, offset = stated[1], top[0]
    else:
        unquoted = re.sub(r'"[^"]*"', "", top[1])
        delimiter = max("\t,;|" if ".tsv" in name.lower() else ",;\t|", key=unquoted.count)
        offset, lines = top[0] - 1, itertools.chain([top], lines)
    csv.field_size_limit(max(csv.field_size_limit(), max_size))
    spaced = f"{delimiter} " in top[1]  # Typed as "a, b": that space is no part of any cell.
    reader = csv.reader((line for _, line in lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    header: list[str] = []
    while True:
        place = f"{name}, line {offset + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise _too_large(place, max_size) from None
            raise UserError(f'{place}: not valid CSV ({error}). Close each quote, and write " as "".') from None
        if cells is None:
            return
        if sum(map(len, cells)) > max_size:
            raise _too_large(place, max_size)
        if not any(cell.strip() for cell in cells):
            continue
        if header:
            yield place, _table_row(place, header, cells, delimiter)
            continue
        header = [cell.strip() for cell in cells]
        if len(set(filter(None, header))) < len(list(filter(None, header))):
            raise UserError(f"{place}: the header names a column twice. Give each column its own name.")


def _table_row(place: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
    # An unnamed first column is a data frame's index.
    if unnamed := [i for i, (key, cell) in enumerate(pairs) if i > 0 and not key and cell.strip()]:
        raise UserError(
            f"{place}: column {unnamed[0] + 1} has a value but no name. The first line must name every column, "
            f"and a cell that holds {delimiter!r} needs double quotes."
        )
    return {key: cell for key, cell in pairs if key}


def _parquet(name: str, file: io.BufferedReader, max_size: int) -> Rows:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=64)
        for number, row in enumerate((batch.slice(i, 1) for batch in batches for i in range(len(batch))), 1):
            if row.nbytes > max_size:
                raise _too_large(f"{name}, row {number}", max_size)
            yield f"{name}, row {number}", row.to_pylist()[0]
    except pyarrow.ArrowException as error:
        raise UserError(f"{name}: not a valid parquet file ({error}). Save or download it again.") from None


def _too_large(place: str, max_size: int) -> UserError:
    return UserError(f"{place}: the record is over the limit of {max_size:,} characters. Shorten or remove it.")
