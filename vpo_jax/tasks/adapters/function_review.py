"""What a user's review function is given, and what it may return."""

import math
import numbers
import reprlib
from collections.abc import Mapping
from typing import NoReturn

from vpo_jax.errors import UserError
from vpo_jax.types import WRONG, Record, Review, Value

_KEYS = {"passed", "score", "feedback"}


class PublicFields(dict[str, Value]):
    """The public fields of a record. Reading any other field says how to make it public."""

    def __missing__(self, name: str) -> NoReturn:
        raise UserError(
            f"The task's review function reads {name!r}, but the public fields are: {', '.join(map(str, self))}. "
            "If search may see it, name it in `@vpo_jax.task(public=[...])`."
        )


def read_review(result: object) -> Review:
    """From text that says what is wrong (None or "" if nothing is), from True or False, or from a dict."""
    if result is None or isinstance(result, str):
        fields: Record = {"passed": not result, "feedback": result}
    else:
        fields = result if isinstance(result, Mapping) else {"passed": result}
    passed = fields.get("passed", 0)
    if not fields.keys() <= _KEYS or type(passed).__name__ != "bool":  # NumPy's has that name too.
        raise _refusal(result, "Return what is wrong as text, None if nothing is, or {passed, score, feedback}.")
    score, feedback = fields.get("score", float(passed)), fields.get("feedback") or ("" if passed else WRONG)
    if not (isinstance(score, numbers.Real) and 0 <= float(score) < math.inf):
        raise _refusal(result, "Make the score a finite number, 0 or more: a missing answer gets 0.")
    if not isinstance(feedback, str):
        raise _refusal(result, "Make the feedback text.")
    return Review(bool(passed), float(score), feedback)


def _refusal(result: object, fix: str) -> UserError:
    return UserError(f"The task's review function returned {reprlib.repr(result)}. {fix}")
