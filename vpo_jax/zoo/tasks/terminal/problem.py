"""A problem for the shell: a folder, an instruction and a test command."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from vpo_jax.data.fields import convert, field, has_field, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.sandbox.folder import MAX_BYTES, MAX_ENTRIES, Entry, Folder, TooLargeError, read_folder
from vpo_jax.types import Json, Record

# What is taken for a test or for a test runner's settings: any path with a part of such a name.
_USUAL_TESTS = ("test", "tests", "test.*", "tests.*", "test_*", "*_test.*", "run_tests*", "conftest.py", "pytest.ini")
_NOT_COPIED = (".git", "__pycache__")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """A prepared record. docs/catalogues/tasks.md describes the fields."""

    instruction: str
    files: Mapping[str, str]
    test: str
    hidden: Mapping[str, str]
    check: str
    expect: str = ""
    tests: Sequence[str] = ()
    executable: Sequence[str] = ()
    solution: Sequence[str] = ()

    @classmethod
    def of(cls, record: Record) -> "Problem":
        return cls(**{x.name: record[x.name] for x in dataclasses.fields(cls) if x.name in record})

    def folder(self) -> Folder:
        """What the agent starts with."""
        return self._entries(self.files)

    def is_test(self, path: str) -> bool:
        parts = PurePosixPath(path).parts
        prefixes = ["/".join(parts[: end + 1]) for end in range(len(parts))]
        return (
            path in self.hidden
            or any(fnmatch.filter(parts, pattern) for pattern in _USUAL_TESTS)
            or any(fnmatch.filter(prefixes, pattern.rstrip("/")) for pattern in self.tests)
        )

    def to_grade(self, submitted: Folder) -> Folder:
        """The agent's folder, with the first tests and the hidden ones in place of whatever it made of them."""
        tests = self._entries({path: x for path, x in self.files.items() if self.is_test(path)} | dict(self.hidden))
        taken = {parent for path in tests for parent in _parents(path)}
        own = {
            path: entry
            for path, entry in submitted.items()
            if not self.is_test(path) and path not in taken and not any(x in tests for x in _parents(path))
        }
        return own | dict(tests)

    def _entries(self, files: Mapping[str, str]) -> Folder:
        return {path: Entry(text, "program" if path in self.executable else "file") for path, text in files.items()}


def read_problem(record: Record) -> Json:
    """Checks a record, and reads the folders that it names."""
    instruction, test = field(record, "instruction", str), field(record, "test", str)
    if not has_field(record, "files"):
        raise FieldError("files", 'is missing. Give a folder\'s path, or an object such as {"main.py": "..."}.')
    files, hidden = _read_files(record, "files"), _read_files(record, "hidden")
    paths = files.keys() | hidden.keys()
    if clash := next((path for path in sorted(paths) if paths.intersection(_parents(path))), None):
        raise FieldError("files", f"has {clash!r} under a path that is a file. Rename one of them.")
    # A command that needs a hidden file cannot be the agent's.
    secret = {x for path in hidden for x in (path, *_parents(path))}
    secret -= {x for path in files for x in (path, *_parents(path))}
    needs_hidden = any(os.path.normpath(word) in secret for word in re.findall(r"[\w./-]+", test))
    programs = [path for path, entry in (files | hidden).items() if entry.kind == "program"]
    problem = Problem(
        instruction=instruction,
        files={path: entry.text for path, entry in files.items()},
        test=test,
        hidden={path: entry.text for path, entry in hidden.items()},
        check=field(record, "check", str, "" if needs_hidden else test),
        expect=field(record, "expect", str, ""),
        tests=field(record, "tests", list[str], []),
        executable=sorted({*programs, *field(record, "executable", list[str], [])}),
        solution=field(record, "solution", list[str], []),
    )
    for name in ("tests", "executable"):
        for pattern in getattr(problem, name):
            if not fnmatch.filter([x for path in paths for x in (path, *_parents(path))], pattern.rstrip("/")):
                raise FieldError(name, f"has {pattern!r}, which matches none of the files. Correct it.")
    return dataclasses.asdict(problem)


def _read_files(record: Record, name: str) -> dict[str, Entry]:
    given = raw_field(record, name)
    if not has_field(record, name):
        return {}
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not given.lstrip().startswith("{")):
        return _read_folder(os.path.expanduser(given), name)
    files = {}
    for path, text in convert(given, dict, name).items():
        parts = PurePosixPath(str(path)).parts
        if not parts or parts[0].startswith("/") or ".." in parts or "\0" in path or len(path.encode()) > 255:
            raise FieldError(name, f"has the path {path!r}. Give a short one that stays inside the folder.")
        if text is not None:  # A table gives each record the files of all records.
            files["/".join(parts)] = Entry(convert(text, str, f"{name}.{path}"))
    if len(files) > MAX_ENTRIES or sum(len(entry.text.encode()) for entry in files.values()) > MAX_BYTES:
        raise FieldError(name, f"{TooLargeError()}. Make the problem smaller.")
    return files


def _read_folder(root: str, name: str) -> dict[str, Entry]:
    if not os.path.isdir(root):
        raise FieldError(name, f"names {root!r}, which is no folder. A relative path starts at the current folder.")
    try:
        folder = read_folder(root, _NOT_COPIED)
    except TooLargeError as error:
        raise FieldError(name, f"names a folder that {error}. Make the problem smaller.") from None
    for path, entry in folder.items():
        if entry.kind in ("link", "unreadable"):
            raise FieldError(name, f"names a folder in which {path!r} is no plain, readable file. Replace it with one.")
    return {path: entry for path, entry in folder.items() if entry.kind != "folder"}


def _parents(path: str) -> list[str]:
    return [str(parent) for parent in PurePosixPath(path).parents[:-1]]
