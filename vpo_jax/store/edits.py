"""Checksums of the user's own code, which tell when a task, a method, a loss or an optimizer has been edited."""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import inspect
import os
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

import vpo_jax
from vpo_jax import user_file
from vpo_jax.config.fields import Options
from vpo_jax.config.settings import TrainConfig, flag_of
from vpo_jax.credentials import is_secret
from vpo_jax.errors import UserError
from vpo_jax.store.migrations import RUN_FORMAT
from vpo_jax.tasks.registry import task_spec
from vpo_jax.types import Json, Record, Value

_DOCUMENTED = ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef
_LIBRARIES = tuple(os.path.join(folder, "") for folder in (Path(os.__file__).parent, Path(vpo_jax.__file__).parent))


def code_checksums(config: TrainConfig, run_format: int = RUN_FORMAT) -> dict[str, str]:
    """A checksum for each part of a run that is the user's own, as a run of that format stores it."""
    found = {
        flag_of(name, "task"): task_checksum(x.task, x.task_options, run_format) for name, x in config.parts.items()
    }
    for part, options in [("method", config.method_options), ("loss", config.loss_options), ("optimizer", None)]:
        found[part] = _checksum(spec := getattr(config, part), user_file.name_of(spec), options, run_format)
    return {part: checksum for part, checksum in found.items() if checksum}


def task_checksum(task: object, options: Options | None, run_format: int = RUN_FORMAT) -> str | None:
    """None for a built-in task whose options name no file."""
    return _checksum(task, task_spec(task), options, run_format)


def edits(stored: Record, wanted: Record, config: TrainConfig, step: int) -> list[Json]:
    """The parts that have been edited since the checkpoint at `step`: by their code, or by what they compute."""
    old, new, probes = stored["code"], code_checksums(config, stored["format"]), stored["probes"]
    parts = [x for x in new if old.get(x, new[x]) != new[x]]
    parts += [x for x, own in wanted["probes"].items() if x in probes and not _close(probes[x], own)]
    return [{"of": x, "after_step": step, "was": old.get(x), "is": wanted["code"].get(x)} for x in dict.fromkeys(parts)]


def _close(stored: Sequence[float], found: Sequence[float]) -> bool:
    return len(stored) == len(found) and np.allclose(stored, found, rtol=1e-2, atol=1e-12)


def _checksum(spec: object, name: str, options: Options | None, run_format: int) -> str | None:
    """Of a file with those that it imports from its folder, or else of an object's functions; and of options' files.

    Format 2 counted every docstring, and no constant that a function reads.
    """
    seen: dict[int, Value] = {}
    if name.startswith(user_file.LABEL):
        sources = list(_sources(spec, seen))
    else:
        reference = user_file.split_reference(name, "")
        sources = list(_files(Path(reference[0]), set())) if reference else []
    if run_format > 2:
        if not any("__doc__" in source or "getdoc" in source for source in sources):
            sources = [*_without_docstrings(sources), *_tool_descriptions(spec)]
        sources += [x for value in seen.values() for x in _constants(value)]
    parts = sorted(source.encode() for source in sources)
    for option, value in sorted((options or {}).items()):
        named = isinstance(value, str | os.PathLike) and not (run_format > 2 and is_secret(option))
        if named and os.path.isfile(path := os.path.expanduser(value)):
            with open(path, "rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").digest())
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16] if parts else None


def _without_docstrings(sources: Sequence[str]) -> Iterator[str]:
    for source in sources:
        with contextlib.suppress(SyntaxError):
            tree = ast.parse(source)
            for node in ast.walk(tree):
                if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
                    node.body = node.body[1:]
            source = ast.unparse(tree)
        yield source


def _tool_descriptions(spec: object) -> list[str]:
    """A tool's docstring is no comment: it goes into the prompt."""
    with contextlib.suppress(UserError):  # Whoever uses the part says why it does not load.
        return [inspect.getdoc(tool._inner) or "" for tool in getattr(user_file.load(spec, "task"), "_tools", ())]
    return []


def _constants(value: Value) -> Iterator[str]:
    """The numbers and texts that a user's function reads from around it, or that a partial binds."""
    found: Json = {}
    if isinstance(value, functools.partial):
        found = {"arguments": value.args, **value.keywords}
    elif inspect.isfunction(value) and _is_users(value):
        found = {**(around := inspect.getclosurevars(value)).globals, **around.nonlocals}
    for name, x in found.items():
        if _is_constant(x) and not is_secret(name):
            yield f"{name} = {x!r}"


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str)


def _files(path: Path, seen: set[Path], root: Path | None = None) -> Iterator[str]:
    """Each source as Python writes it back, which is without its comments and layout."""
    if path in seen or not os.path.isfile(path):
        return
    seen.add(path)
    try:
        tree, root = ast.parse(path.read_bytes()), root or path.parent
    except SyntaxError:  # An import that is never reached may name anything.
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            folder = path.parents[level - 1] if (level := getattr(node, "level", 0)) else root
            for name in filter(None, [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]):
                yield from _files(folder / f"{name}.py", seen, root)
                yield from _files((folder := folder / name) / "__init__.py", seen, root)


def _sources(value: Value, seen: dict[int, object]) -> Iterator[str]:
    """Those of the user's functions and classes that an object holds or calls."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    if (inspect.isfunction(value) or inspect.isclass(value)) and _is_users(value):
        with contextlib.suppress(OSError, TypeError):  # What was typed at a prompt has no source.
            source = textwrap.dedent(inspect.getsource(value))
            with contextlib.suppress(SyntaxError):  # A lambda comes with a piece of the statement around it.
                source = ast.unparse(ast.parse(source))
            yield source
    for inner in _held(value):
        if callable(inner) or isinstance(inner, tuple | dict) or dataclasses.is_dataclass(inner):
            yield from _sources(inner, seen)


def _held(value: Value) -> list[Value]:
    if inspect.isfunction(value):
        used = [value.__globals__.get(name) for name in value.__code__.co_names] if _is_users(value) else []
        return [x for x in (*used, *inspect.getclosurevars(value).nonlocals.values()) if callable(x)]
    if inspect.isclass(value):
        return [*value.__bases__, *filter(callable, vars(value).values())] if _is_users(value) else []
    if isinstance(value, functools.partial):
        return [value.func]
    if inspect.ismethod(value):
        return [value.__self__]
    if isinstance(value, list | tuple | Mapping):
        return list(filter(callable, value.values() if isinstance(value, Mapping) else value))
    return [type(value), *getattr(value, "__dict__", {}).values()]


def _is_users(value: Value) -> bool:
    """Whether it is defined neither in Python itself, nor in an installed package, nor in this one."""
    if value.__module__ == "__main__" or value.__module__ not in sys.modules:
        return True
    file = getattr(sys.modules[value.__module__], "__file__", None)
    return bool(file and not file.startswith(_LIBRARIES) and "-packages" not in file)
