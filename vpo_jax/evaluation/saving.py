"""The folder of an evaluation or a search. It holds the newest one, and keeps the others in earlier/N/."""

import dataclasses
import itertools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, read_candidates, write_candidates
from vpo_jax.files import write_json, writing
from vpo_jax.store.migrations import RESULTS_FORMAT
from vpo_jax.types import Json, Record

RESULTS, TABLE, EARLIER = "results.json", "candidates.jsonl", "earlier"

_FIGURES = {"metrics", "intervals", "replies"}
_START_OF_TABLE = b'{"format": 1, "prompt_id": '


def check_folder(folder: Path) -> Json | None:
    """Refuses a folder in which saving would meet someone else's file. Returns the results that it holds, if any."""
    stored = _own_results(folder)
    foreign = [x for x in (folder / EARLIER, folder, *folder.parents) if os.path.lexists(x) and not x.is_dir()]
    foreign += [x for x in (folder / RESULTS, folder / TABLE) if stored is None and os.path.lexists(x)]
    if os.path.lexists(table := folder / TABLE) and not _START_OF_TABLE.startswith(_start_of(table)):
        foreign.append(table)
    if foreign:
        raise UserError(f"{foreign[0]} is no part of an evaluation by vpo_jax. Move it, or choose another --out.")
    return stored


def save_results(folder: Path, rows: Sequence[CandidateRow], results: Record) -> None:
    """Both files are written in full before anything moves, so a full disk leaves the folder as it was."""
    results = json.loads(json.dumps({"format": RESULTS_FORMAT, **results}))
    staged = {name: folder / f"{name}.{os.getpid()}.partial" for name in (RESULTS, TABLE)}
    try:
        with writing(folder):
            write_candidates(rows, staged[TABLE])
            write_json(staged[RESULTS], results)
            if any(os.path.lexists(folder / name) for name in staged) and not _is_spent(folder, rows, results):
                set_aside(folder)
            for name, path in staged.items():  # A table without its results would pass for someone else's.
                path.replace(folder / name)
    finally:
        for path in staged.values():
            path.unlink(missing_ok=True)


def _is_spent(folder: Path, rows: Sequence[CandidateRow], results: Record) -> bool:
    """Whether the stored evaluation is repeated exactly, or is training's own at another step, which its log keeps."""
    try:
        stored, rolling = check_folder(folder) or {}, results.get("during_training")
        varying = _FIGURES | ({"step"} if rolling else set())
        if any(stored.get(name) != results.get(name) for name in (stored.keys() | results.keys()) - varying):
            return False
        return bool(rolling) or _untimed(read_candidates(folder / TABLE)) == _untimed(rows)
    except UserError:
        return False


def set_aside(folder: Path) -> None:
    target = next(x for n in itertools.count(1) if not os.path.lexists(x := folder / EARLIER / str(n)))
    target.mkdir(parents=True)
    for name in (name for name in (TABLE, RESULTS) if os.path.lexists(folder / name)):
        (folder / name).rename(target / name)
    logging.getLogger(__name__).info("The earlier evaluation is kept in %s.", target)


def _own_results(folder: Path) -> Json | None:
    try:
        stored = json.loads((folder / RESULTS).read_bytes()) if (folder / RESULTS).is_file() else None
    except ValueError:
        return None
    own = isinstance(stored, dict) and stored.keys() >= {"format", "model", "task", "metrics", "intervals"}
    return stored if own and stored and stored["format"] == RESULTS_FORMAT else None


def _start_of(table: Path) -> bytes:
    if not table.is_file():
        return b"?"
    with table.open("rb") as file:
        return file.read(len(_START_OF_TABLE))


def _untimed(rows: Sequence[CandidateRow]) -> list[CandidateRow]:
    return [dataclasses.replace(row, seconds=None) for row in rows]
