"""Loading a user's Python file, in this process and again in each verifier worker."""

import contextlib
import dataclasses
import hashlib
import sys
import traceback
import types
from pathlib import Path
from typing import Any

from vpo_jax.errors import UserError


@dataclasses.dataclass(frozen=True)
class UserFile:
    """A file as it was when the run began: a worker that starts after an edit still runs the same code."""

    path: Path
    source: bytes = dataclasses.field(repr=False)

    @classmethod
    def read(cls, path: str) -> "UserFile":
        try:
            absolute = Path(path).expanduser().resolve()
            return cls(absolute, absolute.read_bytes())
        except FileNotFoundError:
            raise UserError(f"{path}: no such file. Check the path in --task=path/to/file.py:name.") from None
        except OSError as error:
            raise UserError(f"{path}: cannot be read ({error.strerror}). Name a readable Python file.") from None

    def get(self, name: str) -> Any:
        """The object that the file calls `name`."""
        module = self._module()
        if not hasattr(module, name):
            own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
            raise UserError(
                f"Write --task={self.path}:NAME, with a name that the file defines"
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
            raise UserError(f"Cannot load {self.path}: {describe(error, str(self.path))}. Mend the file.") from error
        return module


def describe(error: BaseException, filename: str | None) -> str:
    """An error in a user's code on one line, with the last line of `filename` that ran."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == filename]
    place = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
