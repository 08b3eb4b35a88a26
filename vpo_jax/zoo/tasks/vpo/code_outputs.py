"""Comparing what a program gave with what a test expects. The output is untrusted, and nothing here raises on it."""

import json
import re
from collections.abc import Callable
from decimal import Decimal

_TOLERANCE = Decimal("1e-6")
_INTEGER = re.compile(rb"[+-]?\d+")
_NUMBER = re.compile(rb"[+-]?(?:\d{1,400}(?:\.\d{0,400})?|\.\d{1,400})(?:[eE][+-]?\d{1,3})?")


def same_output(got: bytes, expected: bytes) -> bool:
    """Whether two outputs agree line by line, apart from outer space and the spelling and rounding of numbers."""
    return _same_pieces(got, expected, b"\n", _same_line)


def same_result(got: bytes, expected: str) -> bool:
    """Whether two JSON texts hold the same value, apart from the rounding of decimals."""
    try:
        # `int` refuses thousands of digits.
        return _same_value(json.loads(got, parse_int=Decimal), json.loads(expected, parse_int=Decimal))
    except (ValueError, RecursionError, ArithmeticError):
        return False


def _same_line(got: bytes, expected: bytes) -> bool:
    if got.strip() == expected.strip():
        return True
    if all(map(_NUMBER.fullmatch, expected.split())):
        return _same_pieces(got, expected, None, _same_number)
    return _same_pieces(got, expected, b" ", _same_word)


def _same_pieces(got: bytes, expected: bytes, separator: bytes | None, same: Callable[[bytes, bytes], bool]) -> bool:
    wanted = expected.strip().split(separator)
    pieces = got.strip().split(separator, len(wanted))
    return len(pieces) == len(wanted) and all(map(same, pieces, wanted))


def _same_word(got: bytes, expected: bytes) -> bool:
    """Among words, two integers must match as text: 007 may be a name."""
    return got == expected or (not all(map(_INTEGER.fullmatch, (got, expected))) and _same_number(got, expected))


def _same_number(got: bytes, expected: bytes) -> bool:
    if not (_NUMBER.fullmatch(got) and _NUMBER.fullmatch(expected)):
        return False
    return _close(Decimal(got.decode()), Decimal(expected.decode()), bool(_INTEGER.fullmatch(expected)))


def _same_value(got: object, expected: object) -> bool:
    if got == expected:
        return True
    if isinstance(got, list) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(_same_value, got, expected))
    if isinstance(got, dict) and isinstance(expected, dict):
        return got.keys() == expected.keys() and all(_same_value(got[key], expected[key]) for key in expected)
    if not (isinstance(got, Decimal | float) and isinstance(expected, Decimal | float)):
        return False
    return _close(Decimal(got), Decimal(expected), isinstance(expected, Decimal))


def _close(got: Decimal, expected: Decimal, is_integer: bool) -> bool:
    """Within the tolerance, which is relative for a large decimal but never for an integer."""
    if not (got.is_finite() and expected.is_finite()):
        return False
    return abs(got - expected) <= (_TOLERANCE if is_integer else max(_TOLERANCE, _TOLERANCE * abs(expected)))
