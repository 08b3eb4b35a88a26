"""Rows out of CSV and TSV files. Every cell is text."""

import csv
import itertools
import logging
import re
from collections.abc import Iterator

from vpo_jax.data.cells import Numbers
from vpo_jax.data.lines import Lines, too_large
from vpo_jax.errors import UserError

_TITLE = re.compile(r'(#\s.*|[^,;|"\s]+( [^,;|"\s]+)+)?[,;|\s]*')
_HEADER = re.compile(r'(\w*|"\w*")([,;|\t] ?(\w+|"\w+"))+[,;|]?')
_TOTAL = re.compile(r"(grand )?totals?:?(\s[\W\d]*)?", re.IGNORECASE)
_MAX_TITLES = 10

_log = logging.getLogger(__name__)


def table_rows(
    name: str, lines: Lines, max_size: int, maths_fields: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yields (location, row). The first of `lines` is not blank. See `Numbers` for `maths_fields`."""
    lines = _skip_titles(name, lines)
    top = next(lines)
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', top[1], re.IGNORECASE):  # Excel's way to name the delimiter.
        delimiter = stated[1]
    else:
        unquoted = re.sub(r'"[^"]*"', "", top[1])
        delimiter = max("\t,;|" if ".tsv" in name.lower() else ",;\t|", key=unquoted.count)
        lines = itertools.chain([top], lines)
    spaced = f"{delimiter} " in top[1]  # Typed as "a, b": that space is no part of any cell.
    rows = _cells(name, lines, delimiter, spaced, max_size)
    location, header = next(rows, ("", []))
    header = [cell.strip() for cell in header]
    if len(set(filter(None, header))) < len(list(filter(None, header))):
        raise UserError(f"{location}: the header names a column twice. Give each column its own name.")
    numbers, row = Numbers(delimiter, maths_fields), dict[str, str]()
    for location, cells in rows:
        yield location, (row := numbers.read(location, _named(location, header, cells, delimiter)))
    if len(row) > 1 and _TOTAL.fullmatch(" ".join(row.values()).strip()):
        raise UserError(f"{location}: this looks like a row of totals. Remove it, or move it up if it is a record.")
    numbers.finish()


def _skip_titles(name: str, lines: Lines) -> Lines:
    """Leaves out lines of one cell, such as "Sales report" or "# Exported today", above a header of several."""
    first = list(itertools.islice(lines, _MAX_TITLES))
    for i, (number, line) in enumerate(first):
        if i and _HEADER.fullmatch(line.strip()):
            _log.warning("%s: line %d is read as the header, and the lines above it as a title.", name, number)
            return itertools.chain(first[i:], lines)
        if not _TITLE.fullmatch(line):
            break
    return itertools.chain(first, lines)


def _cells(name: str, lines: Lines, delimiter: str, spaced: bool, max_size: int) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty."""
    taken: list[tuple[int, str]] = []  # the lines of the row that is being read

    def take(line: tuple[int, str]) -> str:
        taken.append(line)
        return line[1]

    csv.field_size_limit(max(csv.field_size_limit(), max_size))
    reader = csv.reader(map(take, lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    # Within a quoted cell, prose has a space after its commas, and code has tabs at the start of its lines.
    separators = re.compile(r"(?<=[^\t])\t+" if delimiter == "\t" else re.escape(delimiter) + r"(?!\s)" * (not spaced))
    width = 0
    while True:
        taken.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            location = f"{name}, line {taken[0][0]}"
            if "field limit" in str(error):
                raise too_large(location, max_size) from None
            if not (delimiter == "\t" and len(taken) == 1 and "expected after" in str(error)):
                raise UserError(
                    f'{location}: not valid CSV, because of a quote ({error}). Put a cell that holds " within '
                    'quotes, and write each " in it as "".'
                ) from None
            cells = taken[0][1].removesuffix("\n").split("\t")  # Many tab-separated files quote nothing.
        if cells is None:
            return
        location = f"{name}, line {taken[0][0]}"
        if sum(map(len, cells)) > max_size:
            raise too_large(location, max_size)
        if len(taken) > 1 < width and all(len(separators.findall(x)) == width - 1 for _, x in taken if x.strip()):
            raise UserError(
                f"{location}: a quote opens here and closes on line {taken[-1][0]}, which makes one record of lines "
                'that each look like a row. Put a cell that holds " within quotes, and write each " in it as "". If '
                "they are one record, use JSON lines."
            )
        if any(cell.strip() for cell in cells):
            width = width or len(cells)
            yield location, cells


def _named(location: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
    # An unnamed first column is a data frame's index.
    if unnamed := [i for i, (key, cell) in enumerate(pairs) if i > 0 and not key and cell.strip()]:
        raise UserError(
            f"{location}: column {unnamed[0] + 1} has a value but no name. The first line must name every column, "
            f"and a cell that holds {delimiter!r} needs double quotes."
        )
    return {key: cell for key, cell in pairs if key}
