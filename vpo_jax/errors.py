"""Errors that a user can fix. The command line prints them without a traceback."""

import contextlib
import difflib
import functools
import importlib
import logging
from collections.abc import Collection, Iterator
from types import ModuleType


class UserError(ValueError):
    """A fault in the user's input. The message names the cause and the fix."""


class FieldError(UserError):
    """A fault in one field of a record. Whoever reads the file adds its name and the line."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field, self.problem = field, problem

    def __str__(self) -> str:
        return f"field {self.field!r} {self.problem}"


class NoVerdictError(Exception):
    """An outage, or a reward of None or NaN, leaves a reply unscored. Any other error gives it the floors."""


def check_choice(what: str, value: str, choices: Collection[str], listed: Collection[str] | None = None) -> None:
    """Refuses a value that is not among `choices`, and lists them, or only those that are `listed`."""
    if value not in choices:
        close = difflib.get_close_matches(str(value), list(choices), n=1)
        shown, hint = ", ".join(choices if listed is None else listed), f" Did you mean {close[0]!r}?" if close else ""
        raise UserError(f"Unknown {what} {value!r}.{f' Choose one of: {shown}.' * bool(shown)}{hint}")


@contextlib.contextmanager
def naming(part: str, hint: str = "") -> Iterator[None]:
    """Says which part of a mixture a mistake is in. A run of one task has one part, whose name is empty."""
    try:
        yield
    except UserError as error:
        if not part:
            raise
        raise UserError(f"In the part {part!r}: {error}" + f"\n{hint}" * bool(hint)) from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or names the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This feature needs {module}, which comes with the extra {extra!r}: "
            f"run `pip install '.[{extra}]'` in the vpo_jax checkout."
        ) from error


@functools.cache
def warn_once(message: str) -> None:
    """For what would otherwise be said of every record or every answer."""
    logging.getLogger("vpo_jax").warning("%s", message)
