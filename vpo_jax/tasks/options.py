"""Checks of a task's settings. One that is None stands for its default, and passes."""

import math
from collections.abc import Sequence

from vpo_jax.errors import UserError


def check_counts(task: object, *options: str, among: Sequence[int] = range(1, 10**9 + 1)) -> None:
    """Whole numbers."""
    for option in options:
        if (value := getattr(task, option)) is not None and (type(value) is not int or value not in among):
            dense = len(among) == among[-1] - among[0] + 1 > 2
            _refuse(
                option, value, f"a whole number from {among[0]} to {among[-1]:,}" if dense else f"one of {[*among]}"
            )


def check_number(task: object, option: str, minimum: float = 0, maximum: float = math.inf) -> None:
    """A finite number; with `maximum=1`, a rate."""
    if (value := getattr(task, option)) is not None and not (minimum <= value <= maximum and math.isfinite(value)):
        _refuse(option, value, f"a number from {minimum} to {maximum}" if maximum < math.inf else f"{minimum} or more")


def _refuse(option: str, value: object, wanted: str) -> None:
    raise UserError(f"The task option {option!r} is {value!r}. Give {wanted}.")
