"""The problems of `fileops`: what a goal asks for, and how records are drawn and checked."""

import posixpath
import random
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vpo_jax.data.fields import convert, field
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Record

KINDS = ("config", "clean", "version")
_AREAS = ("api", "billing", "cache", "docs", "mailer", "search", "uploads", "worker")
_KEYS = ("timeout", "retries", "workers", "port", "batch_size", "max_connections")
_STEMS = ("build", "draft", "export", "index", "notes", "report", "session", "summary")
_WORDS = 8  # of each sort, in the small form


class Goal(NamedTuple):
    kind: str
    path: str  # a folder for "clean", else a file
    value: str = ""
    key: str = ""  # the setting that "config" changes; without one, the value is the whole file

    def describe(self, small: bool) -> str:
        if small:
            return f"{self.kind} {posixpath.basename(self.path)} {self.value}".strip()
        if self.kind == "clean":
            return f"Delete the temporary files in the folder {self.path or '.'}, and no other file."
        if self.kind == "version":
            return f"Create the file {self.path} with the text {self.value}"
        if self.key:
            return f"In {self.path}, which has `name = value` lines, set {self.key} to {self.value}"
        return f"Change the text of {self.path} to {self.value}"

    def temporary(self, files: Iterable[str]) -> list[str]:
        """Those of `files` that this goal wants deleted."""
        if self.kind != "clean":
            return []
        return [path for path in files if path.endswith((".tmp", "_tmp")) and folder_of(path) == self.path]

    def holds(self, content: str) -> bool:
        """Whether a file's content has the wanted value. Of two lines for one setting, the last counts."""
        if not self.key:
            return content.strip() == self.value
        settings = {name.strip(): value for name, _, value in (line.partition("=") for line in content.splitlines())}
        return settings.get(self.key, "").strip() == self.value

    def edit(self, content: str, value: str) -> str:
        """`content` with the setting at `value`."""
        if not self.key:
            return value
        others = [line for line in content.splitlines() if line.partition("=")[0].strip() != self.key]
        return "\n".join([*others, f"{self.key} = {value}"])


def tidy(path: str) -> str:
    """The one spelling of a path, from the top folder, which is ""."""
    return posixpath.normpath("/" + path.strip()).lstrip("/")


def folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def folders_of(paths: Iterable[str]) -> frozenset[str]:
    """Every folder above the given files."""
    return frozenset("/".join(path.split("/")[:depth]) for path in paths for depth in range(path.count("/") + 1))


def draw_record(rng: random.Random, count: int) -> Record:
    """`count` goals, each in a folder of its own."""
    areas = [f"{area}{number + 1 if number else ''}" for number in range(count // 8 + 1) for area in _AREAS]
    files, goals = {"README.md": "One folder for each service."}, []
    for area in rng.sample(areas, count):
        kind, stems = rng.choice(KINDS), rng.sample(_STEMS, 5)
        files |= {f"{area}/{stem}.{rng.choice(['txt', 'csv'])}": f"The {stem} of {area}." for stem in stems[:2]}
        if kind == "config":
            keys, values = rng.sample(_KEYS, 3), rng.sample(range(1, 500), 4)
            files[f"{area}/settings.ini"] = "\n".join(f"{key} = {values[i]}" for i, key in enumerate(keys))
            goals.append(Goal(kind, f"{area}/settings.ini", str(values[3]), rng.choice(keys)))
        elif kind == "clean":
            files |= {f"{area}/{stem}.tmp": "scratch" for stem in stems[2 : rng.randint(3, 5)]}
            goals.append(Goal(kind, area))
        else:
            goals.append(Goal(kind, f"{area}/VERSION", ".".join(str(rng.randrange(10)) for _ in range(3))))
    return _record(files, goals)


def draw_small_record(rng: random.Random, count: int) -> Record:
    """Every name and value is one word, and no two files share a name, so that calls need no folder."""
    numbers = range(max(_WORDS, 2 * count))
    places, scraps, papers = (rng.sample(numbers, 2 * count) for _ in range(3))
    files, goals = {}, []
    for place in places[:count]:
        kind, (old, new) = rng.choice(KINDS), rng.sample(range(_WORDS), 2)
        if kind == "config":
            files[f"c{place}"] = f"v{old}"
            goals.append(Goal(kind, f"c{place}", f"v{new}"))
        elif kind == "clean":
            files |= {f"d{place}/t{scraps.pop()}_tmp": "text" for _ in range(rng.randint(1, 2))}
            files |= {f"d{place}/f{papers.pop()}": "text" for _ in range(rng.randint(1, 2))}
            goals.append(Goal(kind, f"d{place}"))
        else:
            goals.append(Goal(kind, f"n{place}", f"v{new}"))
    return _record(files, goals)


def guess_value(rng: random.Random, small: bool) -> str:
    return f"v{rng.randrange(_WORDS)}" if small else str(rng.randrange(500))


def guess_temporary(rng: random.Random, folder: str, small: bool) -> str:
    return posixpath.join(folder, f"t{rng.randrange(_WORDS)}_tmp" if small else f"{rng.choice(_STEMS)}.tmp")


def read_record(record: Record) -> Record:
    """Checks that each goal is open, and that all can be met together."""
    files = {}
    for path, content in field(record, "files", dict).items():
        if content is not None:  # Parquet and the hub give every row the paths of all rows.
            files[tidy(convert(path, str, "files"))] = convert(content, str, f"files.{path}")
    goals = [_read_goal(record, f"goals.{i}", files) for i in range(len(field(record, "goals", list[Json])))]
    if not goals:
        raise FieldError("goals", "is empty. Add a goal.")
    written = [goal.path for goal in goals if goal.kind != "clean"]
    if clash := folders_of([*files, *written]) & {*files, *written}:
        raise FieldError("files", f"has {min(clash)!r} as both a file and a folder. Rename one.")
    if len({goal.path for goal in goals}) < len(goals) or any(goal.temporary(written) for goal in goals):
        raise FieldError("goals", "has two goals for one path. Keep one.")
    return {**record, **_record(files, goals)}


def _read_goal(record: Record, name: str, files: Mapping[str, str]) -> Goal:
    kind, path = field(record, f"{name}.kind", str), tidy(field(record, f"{name}.path", str, ""))
    if kind not in KINDS:
        raise FieldError(f"{name}.kind", f"is {kind!r}. Choose one of: {', '.join(KINDS)}.")
    if kind == "clean":
        if not Goal(kind, path).temporary(files):
            raise FieldError(f"{name}.path", f"is {path!r}, which holds no file that ends in .tmp. Add one to 'files'.")
        return Goal(kind, path)
    key = field(record, f"{name}.key", str, "").strip() if kind == "config" else ""
    goal = Goal(kind, path, field(record, f"{name}.value", str).strip(), key)
    if not path or (path in files) != (kind == "config"):
        wanted = "a file in 'files'" if kind == "config" else "a file that 'files' does not have yet"
        raise FieldError(f"{name}.path", f"is {path!r}. Name {wanted}.")
    if not goal.holds(goal.edit("", goal.value)):
        raise FieldError(name, "does not fit a `key = value` line. Remove line breaks, and any = in the key.")
    if goal.holds(files.get(path, "")):
        raise FieldError(f"{name}.value", "is in the file already. Give a new value.")
    return goal


def _record(files: Mapping[str, str], goals: Iterable[Goal]) -> Record:
    return {"files": dict(sorted(files.items())), "goals": [goal._asdict() for goal in goals]}
