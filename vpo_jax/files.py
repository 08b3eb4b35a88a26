"""The JSON files that the package stores, and the folders that hold them."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.types import Json, Record

RUN_FORMAT = 2  # of a run folder; docs/run-formats.md says what each number means


def read_json(path: Path) -> Json:
    """One of a model's or a run's JSON files."""
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}. Name a complete model or run folder.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}. Restore the file or download it again.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object. Restore the file or download it again.")
    return content


def write_json(path: Path, content: Record) -> None:
    write_lines(path, [json.dumps(content, indent=2)])


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """A reader sees the old file or the whole new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    partial.write_text("".join(f"{line}\n" for line in lines))
    partial.replace(path)


def claim(folder: Path, kind: str, changes: Sequence[str] | None, names: Iterable[str] = ()) -> None:
    """Makes an output folder, unless it holds something that would be overwritten.

    Args:
      kind: what is to be written there, such as "run".
      changes: how the one that is stored there differs from it, or None if none is stored.
      names: the files and folders that it writes. Without a stored one, these would be someone else's.
    """
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    if changes is not None:
        require_same(folder, kind, changes)
    elif found := [name for name in names if (folder / name).is_file() or any(folder.glob(f"{name}/*"))]:
        raise UserError(f"{folder} holds {found[0]}, but no {kind} of vpo_jax. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)


def require_same(place: object, kind: str, changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"{place} holds a different {kind}: {'; '.join(changes)}. Pass the same settings, or choose another --out."
        )


def differences(stored: Record, wanted: Record) -> list[str]:
    """A phrase for each setting that both have, with another value. 7 and "7", as a flag gives it, are the same."""
    return [
        f"{name} is {stored[name]!r} there and {value!r} here"
        for name, value in wanted.items()
        if name in stored and _canonical(stored[name]) != _canonical(value)
    ]


def _canonical(value: object) -> object:
    if isinstance(value, dict):
        return {name: _canonical(x) for name, x in value.items()} or None
    if isinstance(value, list | tuple):
        return "+".join(str(_canonical(x)) for x in value) if len(value) != 1 else _canonical(value[0])
    text = str(value)
    try:
        return float({"true": 1, "yes": 1, "false": 0, "no": 0}.get(text.lower(), text))
    except ValueError:
        return _canonical(text.split("+")) if "+" in text else None if text.lower() == "none" else text
