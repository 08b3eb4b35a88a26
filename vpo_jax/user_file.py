"""Users' own Python: loading it from "file.py:name", naming it in a run's config, and explaining its errors."""

import contextlib
import dataclasses
import hashlib
import os
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.types import Value

LABEL = "python:"  # opens the name of an object that no file holds


@dataclasses.dataclass(frozen=True)
class UserFile:
    """A file as it was when the run began: a worker that starts after an edit still runs the same code."""

    path: Path
    source: bytes = dataclasses.field(repr=False)
    flag: str = "task"

    @classmethod
    def read(cls, path: str, flag: str = "task") -> "UserFile":
        try:
            absolute = Path(path).expanduser().resolve()
            return cls(absolute, absolute.read_bytes(), flag)
        except FileNotFoundError:
            raise UserError(f"{path}: no such file. Check the path in --{flag}=path/to/file.py:name.") from None
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}). Name a readable Python file.") from None

    def get(self, name: str) -> Value:
        """The object that the file calls `name`."""
        module = self._module()
        if not hasattr(module, name):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(
                f"Write --{self.flag}={self.path}:NAME, with a name that the file defines"
                f"{f', not {name!r}' if name else ''}. Its functions and classes: {', '.join(own) or 'none'}."
            )
        return getattr(module, name)

    def _module(self) -> types.ModuleType:
        # The name is the same in every process, so the file's own classes pickle, and it shadows no real module.
        name = f"_vpo_task_{hashlib.sha256(bytes(self.path) + self.source).hexdigest()[:16]}"
        if name in sys.modules:
            return sys.modules[name]
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))  # Last, so that a sibling named code.py hides nothing.
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = str(self.path)
        try:
            with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
                exec(compile(self.source, self.path, "exec"), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise UserError(f"Cannot load {self.path}: {describe(error, str(self.path))}. Fix the file.") from error
        return module


def split_reference(spec: str, flag: str) -> tuple[str, str] | None:
    """The file and the name in "file.py:name", or None for any other text."""
    if spec.startswith(LABEL):
        raise UserError(
            f"The {flag} {spec!r} was a Python object, which cannot be loaded by name. "
            f"Pass the {flag} again: the object from Python, or --{flag}=path/to/file.py:name."
        )
    path, _, name = (spec, "", "") if spec.lower().endswith(".py") else spec.rpartition(":")
    return (path, name) if path.lower().endswith(".py") else None


def load(spec: object, flag: str) -> Value:
    """The object that "file.py:name" stands for. Anything but text stands for itself."""
    if not isinstance(spec, str):
        return spec
    if (reference := split_reference(spec, flag)) is None:
        raise UserError(f"Cannot read the {flag} {spec!r}. Write it as --{flag}=path/to/file.py:name.")
    return UserFile.read(reference[0], flag).get(reference[1])


def load_function(spec: object, flag: str) -> Value:
    if not callable(function := load(spec, flag)):
        raise UserError(f"{flag} takes a function, or path/to/file.py:name of one, not {function!r:.80}.")
    return function


def name_of(spec: object, label: str = "") -> str:
    """A stable name for config.json: "/path/file.py:name" where that would load it again, or else a label."""
    if isinstance(spec, str):
        reference = None if spec.startswith(LABEL) else split_reference(spec, "")
        return f"{os.path.realpath(os.path.expanduser(reference[0]))}:{reference[1]}" if reference else spec
    # A script would start its run again if it were loaded, and a package's module may import its neighbours.
    module = sys.modules.get(getattr(spec, "__module__", ""))
    path = getattr(module, "__file__", None) or ""
    if module and path.endswith(".py") and module.__name__ != "__main__" and not module.__package__:
        for name, value in vars(module).items():
            if value is spec:
                return f"{os.path.realpath(path)}:{name}"
    return LABEL + (label or getattr(spec, "__qualname__", type(spec).__qualname__))


def describe(error: BaseException, filename: str | None) -> str:
    """An error in a user's code on one line, with the last line of `filename` that ran."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """Turns an error in tracing a user's function into one that says whose it is, and where."""
    try:
        yield
    except Exception as error:
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        libraries = sys.prefix, sys.base_prefix, os.path.dirname(__file__)
        own = next((file for file in reversed(files) if not file.startswith(libraries)), None)
        advice = "\nIt is compiled, so write it with jax.numpy, and with `jnp.where` in place of an `if` on an array."
        raise UserError(f"{what} failed: {describe(error, own)}" + advice * ("Tracer" in repr(error))) from error
