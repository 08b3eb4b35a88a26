"""A run's logs, which have a line of JSON for each entry, in the order of their steps."""

import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.files import writing
from vpo_jax.types import Json, Record


def read_log(path: Path) -> list[Json]:
    """Its entries, without a last line that is torn. A missing log has none."""
    return [entry for entry, _ in _lines(path)]


def append(path: Path, entry: Record) -> None:
    with writing(path), path.open("ab") as log:
        log.write(json.dumps(entry).encode() + b"\n")


def sync(path: Path) -> None:
    """Makes the log last through a power cut."""
    with writing(path), path.open("ab") as log:
        os.fsync(log.fileno())


def truncate(path: Path, first_step: int) -> None:
    """Removes the lines from `first_step` on, and a last one that is torn."""
    kept = [b"", *(text for _, text in itertools.takewhile(lambda line: line[0]["step"] < first_step, _lines(path)))]
    with writing(path), path.open("ab") as log:
        log.truncate(sum(map(len, kept)))
        log.write(b"\n" if kept[-1] and not kept[-1].endswith(b"\n") else b"")


def warn_of_missing_steps(path: Path, logged: Iterable[int], last: int) -> None:
    steps = [0, *sorted({step for step in logged if 0 < step <= last}), last + 1]
    if gaps := [(a + 1, b - 1) for a, b in itertools.pairwise(steps) if b - a > 1]:
        missing = ", ".join(str(a) if a == b else f"{a} to {b}" for a, b in gaps)
        logging.getLogger(__name__).warning("%s has no line for these steps: %s.", path, missing)


def _lines(path: Path) -> Iterator[tuple[Json, bytes]]:
    """Each entry with its text, which takes in any blank lines before it."""
    text = b""
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.is_file() else (), 1):
        text += line
        if not line.strip():
            continue
        try:
            entry = json.loads(line)
            int(entry["step"])
        except (ValueError, KeyError, TypeError):
            if not line.endswith(b"\n"):
                return
            raise UserError(f"{path}, line {number} is damaged. Remove that line.") from None
        yield entry, text
        text = b""
