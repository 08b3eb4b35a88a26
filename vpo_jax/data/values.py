"""A value from a file, as the type that it should have."""

import json
import math
import reprlib
import typing
from typing import TypeVar, cast

from vpo_jax.config.fields import TRUTHS
from vpo_jax.errors import FieldError

T = TypeVar("T")

_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}


def convert(value: object, kind: type[T], name: str) -> T:
    """`value` as `kind`. CSV files give only text, so text is parsed: JSON for lists and objects."""
    plain = typing.get_origin(kind) or kind
    if plain is list and (items := typing.get_args(kind)):
        return cast(T, [convert(item, items[0], f"{name}.{i}") for i, item in enumerate(convert(value, list, name))])
    try:
        return cast(T, _convert(value, plain))
    except UnicodeEncodeError:
        raise FieldError(name, "holds half of a Unicode character (a lone surrogate). Remove it.") from None
    except (ValueError, OverflowError, RecursionError):
        hint = ", written as JSON" if plain in (list, dict) and isinstance(value, str) else ""
        raise FieldError(name, f"must be {_KINDS[plain]}{hint}, not {reprlib.repr(value)}.") from None


def _convert(value: object, kind: type) -> object:
    text = str(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else None
    if kind is str and text is not None:
        text.encode()  # Tokenizers fail on lone surrogates, which JSON escapes can spell.
        return text
    if kind is bool and str(value).strip().lower() in TRUTHS:
        return TRUTHS[str(value).strip().lower()]
    if kind in (int, float) and text is not None and math.isfinite(number := float(text)):
        if kind is float:
            return number
        if number.is_integer():  # Spreadsheets and data frames write 3 as 3.0.
            return int(text) if text.strip().lstrip("+-").isdigit() else int(number)
    if kind in (list, dict):
        value = json.loads(value) if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        if isinstance(value, kind):
            return value
    raise ValueError
