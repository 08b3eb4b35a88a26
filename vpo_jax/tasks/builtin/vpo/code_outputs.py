"""Comparing what a program gave with what a test expects. The output is untrusted, and nothing here raises on it."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

_TOLERANCE = Decimal("1e-6")
_INTEGER = re.compile(rb"[+-]?\d+")
_NUMBER = re.compile(rb"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,3})?")


def same_output(got: bytes, expected: bytes) -> bool:
    """Whether two outputs agree line by line, apart from trailing space and the rounding of decimals."""
    return _same_pieces(got, expected, b"\n", _same_line)


def same_result(got: bytes, expected: str) -> bool:
    """Whether two JSON texts hold the same value, apart from the rounding of decimals."""
    try:
        return _same_value(json.loads(got), json.loads(expected))
    except (ValueError, RecursionError):
        return False


def _same_line(got: bytes, expected: bytes) -> bool:
    return got == expected or _same_pieces(got, expected, b" ", _same_word)


def _same_pieces(got: bytes, expected: bytes, separator: bytes, same: Callable[[bytes, bytes], bool]) -> bool:
    wanted = expected.rstrip().split(separator)
    pieces = got.rstrip().split(separator, len(wanted))
    return len(pieces) == len(wanted) and all(map(same, pieces, wanted))


def _same_word(got: bytes, expected: bytes) -> bool:
    if got == expected:
        return True
    is_integer = bool(_INTEGER.fullmatch(expected))
    if (is_integer and _INTEGER.fullmatch(got)) or not (_NUMBER.fullmatch(got) and _NUMBER.fullmatch(expected)):
        return False  # Two integers must match as text: 007 may be a string of digits.
    return _close(Decimal(got.decode()), Decimal(expected.decode()), is_integer)


def _same_value(got: object, expected: object) -> bool:
    if got == expected:
        return True
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(_same_value, got, expected))
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_same_value(got[key], expected[key]) for key in expected)
    if not (isinstance(got, int | float) and isinstance(expected, int | float)) or bool in (type(got), type(expected)):
        return False
    return _close(Decimal(got), Decimal(expected), isinstance(expected, int))


def _close(got: Decimal, expected: Decimal, is_integer: bool) -> bool:
    """Within the tolerance, which is relative for a large decimal but never for an integer."""
    if not (got.is_finite() and expected.is_finite()):
        return False
    return abs(got - expected) <= (_TOLERANCE if is_integer else max(_TOLERANCE, _TOLERANCE * abs(expected)))
