"""Comparing what a program gave with what a test expects. The output is untrusted, and nothing here raises on it."""

import json
import re
from decimal import Decimal
from typing import Any

_TOLERANCE = Decimal("1e-6")
_INTEGER = re.compile(rb"[+-]?\d+")
_NUMBER = re.compile(rb"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,3})?")


def same_output(got: bytes, expected: bytes) -> bool:
    """Whether two outputs agree line by line, apart from trailing space and the rounding of decimals."""
    wanted = expected.rstrip().split(b"\n")
    lines = got.rstrip().split(b"\n", len(wanted))
    return len(lines) == len(wanted) and all(map(_same_line, lines, wanted))


def same_result(got: bytes, expected: str) -> bool:
    """Whether two JSON texts hold the same value, apart from the rounding of decimals."""
    try:
        return _same_value(json.loads(got), json.loads(expected))
    except (ValueError, RecursionError):
        return False


def _same_line(got: bytes, expected: bytes) -> bool:
    got, expected = got.rstrip(), expected.rstrip()
    if got == expected:
        return True
    wanted = expected.split(b" ")
    words = got.split(b" ", len(wanted))
    return len(words) == len(wanted) and all(map(_same_word, words, wanted))


def _same_word(got: bytes, expected: bytes) -> bool:
    if got == expected:
        return True
    is_integer = bool(_INTEGER.fullmatch(expected))
    if (is_integer and _INTEGER.fullmatch(got)) or not (_NUMBER.fullmatch(got) and _NUMBER.fullmatch(expected)):
        return False  # Two integers must match as text: 007 may be a string of digits.
    return _close(Decimal(got.decode()), Decimal(expected.decode()), is_integer)


def _same_value(got: Any, expected: Any) -> bool:
    if got == expected:
        return True
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(_same_value, got, expected))
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_same_value(got[key], expected[key]) for key in expected)
    numbers = {type(got), type(expected)} <= {int, float}
    return numbers and _close(Decimal(got), Decimal(expected), isinstance(expected, int))


def _close(got: Decimal, expected: Decimal, is_integer: bool) -> bool:
    """Within the tolerance, which is relative for a large decimal but never for an integer."""
    if not (got.is_finite() and expected.is_finite()):
        return False
    return abs(got - expected) <= (_TOLERANCE if is_integer else max(_TOLERANCE, _TOLERANCE * abs(expected)))
