"""The numbered lines of a UTF-8 file."""

import io
import itertools
import re
from collections.abc import Generator, Iterator

from vpo_jax.errors import UserError

Lines = Iterator[tuple[int, str]]

_NOT_UTF_8 = re.compile("[\0\udc80-\udcff]")  # UTF-16 decodes, with a NUL beside each ASCII letter.


def numbered_lines(name: str, file: io.BufferedReader, max_size: int) -> Generator[tuple[int, str]]:
    """Stops at a line over `max_size`."""
    # Universal newlines make CRLF read as LF, inside quoted cells too.
    with io.TextIOWrapper(file, "utf-8", errors="surrogateescape") as text:
        for number in itertools.count(1):
            line = text.readline(max_size + 2).removeprefix("\ufeff")
            if not line:
                return
            if len(line.removesuffix("\n")) > max_size:
                raise too_large(f"{name}, line {number}", max_size)
            if _NOT_UTF_8.search(line):
                raise UserError(f"{name}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
            yield number, line


def too_large(location: str, max_size: int) -> UserError:
    return UserError(f"{location}: the record is over the limit of {max_size:,} characters. Shorten or remove it.")
