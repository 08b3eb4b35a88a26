"""The JSON files that the package stores, and the folders that hold them."""

import contextlib
import glob
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import filelock

from vpo_jax.errors import UserError
from vpo_jax.types import Json, Record


class FolderTakenError(UserError):
    """Another process has filled the folder that this one was making."""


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
    write_bytes(path, "".join(f"{line}\n" for line in lines).encode())


def write_bytes(path: Path, content: bytes) -> None:
    """A reader sees the old file or the whole new one, never a piece."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def new_folder(target: Path) -> Iterator[Path]:
    """A scratch folder that becomes `target` once it is whole. It clears away those of writers that were killed."""
    with writing(target):
        for left in target.parent.glob(f"{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
            with contextlib.suppress(filelock.Timeout), filelock.FileLock(left / ".lock", timeout=0):
                shutil.rmtree(left, ignore_errors=True)
        scratch = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
        try:
            (scratch / "new").mkdir(parents=True)
            with filelock.FileLock(scratch / ".lock"):
                yield scratch / "new"
                if target.exists() and any(target.iterdir()):
                    raise FolderTakenError(f"{target} exists and is not empty. Choose another --out, or remove it.")
                (scratch / "new").rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file and the remedy, which the error of a full disk does not."""
    try:
        yield
    except OSError as error:
        error = error.__cause__ if isinstance(error.__cause__, OSError) else error  # the error of an inner `writing`
        remedy = "Free some space or make it writable, and run the same command again."
        raise type(error)(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def check_renames(folder: Path, remedy: str) -> None:
    """Checkpoints and exports become whole by the renaming of a folder, which a mounted bucket may refuse."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        probe = Path(tempfile.mkdtemp(prefix=".probe", dir=folder))
    try:
        write_bytes(probe / "old" / "file", b"")
        try:
            (probe / "old").rename(probe / "new")
        except OSError as error:
            raise UserError(
                f"A folder in {folder} cannot be renamed ({error.strerror}), as on a bucket that gcsfuse has mounted. "
                + remedy
            ) from error
    finally:
        shutil.rmtree(probe, ignore_errors=True)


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


def require_same(folder: object, kind: str, changes: Sequence[str]) -> None:
    if changes:
        raise UserError(
            f"{folder} holds a different {kind}: {'; '.join(changes)}. Pass the same settings, or choose another --out."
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


def cache_folder() -> Path:
    """Where warm starts and compiled programs are kept. All of it can be made again."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vpo_jax"
    return Path(os.environ.get("VPO_CACHE") or default).resolve()
