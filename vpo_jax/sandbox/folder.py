"""A folder as plain data, which is how it enters and leaves a sandbox."""

import os
import stat
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

MAX_BYTES, MAX_ENTRIES = 4 << 20, 2000


class Entry(NamedTuple):
    """A file's content or a link's target. Bytes that are not UTF-8 stand as lone surrogates."""

    text: str = ""
    kind: Literal["file", "program", "link", "folder", "unreadable"] = "file"


Folder = Mapping[str, Entry]  # by relative path


class TooLargeError(Exception):
    """A folder holds more than `MAX_BYTES` or `MAX_ENTRIES`."""

    def __str__(self) -> str:
        return f"holds more than {MAX_BYTES >> 20} MiB or {MAX_ENTRIES:,} files"


def read_folder(root: str, skip: tuple[str, ...] = ()) -> Folder:
    """All that is under `root`, but for the names in `skip`. No link is followed."""
    folder: dict[str, Entry] = {}
    room = MAX_BYTES
    for path in _walk(root, skip):
        try:
            status = os.lstat(path)
            room -= 0 if stat.S_ISDIR(status.st_mode) else status.st_size
            entry = _read(path, status.st_mode) if room >= 0 else Entry()
        except OSError:
            entry = Entry(kind="unreadable")
        folder[os.path.relpath(path, root)] = entry
        if room < 0 or len(folder) > MAX_ENTRIES:
            raise TooLargeError
    return dict(sorted(folder.items()))


def write_folder(root: str, folder: Folder) -> None:
    """Makes `root`. Links come last, so that nothing is written through one."""
    os.makedirs(root)
    for name, (text, kind) in sorted(folder.items(), key=lambda item: item[1].kind == "link"):
        path = os.path.join(root, name)
        os.makedirs(path if kind == "folder" else os.path.dirname(path), exist_ok=True)
        if kind == "link":
            os.symlink(text, path)
        elif kind in ("file", "program"):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o755 if kind == "program" else 0o644), "wb") as file:
                file.write(text.encode(errors="surrogateescape"))


def _walk(root: str, skip: tuple[str, ...]) -> Iterator[str]:
    for parent, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in skip]
        if parent.count(os.sep) - root.count(os.sep) > 100:  # `os.walk` would run out of stack.
            raise TooLargeError
        yield from (os.path.join(parent, name) for name in (*folders, *files) if name not in skip)


def _read(path: str, mode: int) -> Entry:
    if stat.S_ISLNK(mode):
        return Entry(os.readlink(path), "link")
    if not stat.S_ISREG(mode):  # A pipe would block its reader.
        return Entry(kind="folder" if stat.S_ISDIR(mode) else "unreadable")
    with open(path, "rb") as file:
        return Entry(file.read().decode(errors="surrogateescape"), "program" if mode & stat.S_IXUSR else "file")
