"""How a config states its fields: a frozen dataclass whose types carry the ranges, and whose docstring has the help.

The command line is made from both. Nothing here imports JAX, so that help answers at once.
"""

import dataclasses
import inspect
import math
import os
import re
import types
import typing
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal, NamedTuple, TypeAlias

from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Value


class Range(NamedTuple):
    minimum: float = 0
    maximum: float = math.inf
    open: bool = False  # the minimum itself is left out


Count: TypeAlias = Annotated[int, Range(1)]
Whole: TypeAlias = Annotated[int, Range()]
Seed: TypeAlias = Annotated[int, Range(0, 2**31 - 1)]
Positive: TypeAlias = Annotated[float, Range(open=True)]
NonNegative: TypeAlias = Annotated[float, Range()]
Share: TypeAlias = Annotated[float, Range(0, 1)]
Probability: TypeAlias = Annotated[float, Range(0, 1, open=True)]
Location: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Value]
Dtype: TypeAlias = Literal["float32", "bfloat16"]
CheckpointStep: TypeAlias = Count | Literal["best"]


class _DefaultText(str):
    __slots__ = ()


class _DefaultNumber(int):
    __slots__ = ()


# Defaults that read as these values, but give way to ones that suit the machine.
DEFAULT_DTYPE: Value = _DefaultText("float32")
DEFAULT_REMAT: Value = _DefaultText("attention")
DEFAULT_ATTENTION: Value = _DefaultText("xla")
DEFAULT_CACHE_TOKENS: Value = _DefaultNumber(65536)


def is_given(value: object) -> bool:
    return value not in (None, "") and not isinstance(value, _DefaultText | _DefaultNumber)


class Kind(NamedTuple):
    """What a field's type allows."""

    members: frozenset[object] = frozenset()  # such as int, bool and Mapping
    choices: tuple[str, ...] = ()
    range: Range | None = None
    is_list: bool = False  # whether its flag takes several values, with commas between them

    @classmethod
    def of(cls, hint: object) -> "Kind":
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is Literal:
            return cls(choices=arguments)
        if origin is Annotated:
            return cls(frozenset(arguments[:1]), range=arguments[1])
        if origin in (tuple, Sequence):
            return cls.of(arguments[0])._replace(is_list=True)
        if origin not in (typing.Union, types.UnionType):
            return cls(frozenset([origin or hint]))
        members, choices, ranges, lists = zip(*map(cls.of, arguments), strict=True)
        is_list = any(lists) and str not in arguments  # A flag that takes text takes it whole.
        return cls(frozenset().union(*members), sum(choices, ()), next(filter(None, ranges), None), is_list)


def kinds_of(config: type) -> dict[str, Kind]:
    hints = typing.get_type_hints(config, include_extras=True)
    return {name: Kind.of(hints[name]) for name in defaults_of(config)}


class Checked:
    """Makes a dataclass check each field against its type's range or choices. Paths become text."""

    def __post_init__(self) -> None:
        for name, kind in kinds_of(type(self)).items():
            if isinstance(value := getattr(self, name), os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
            elif value is not None and (kind.range or kind.choices):
                for item in value if kind.is_list and isinstance(value, tuple | list) else [value]:
                    _check(name, item, kind)


def _check(name: str, value: Value, kind: Kind) -> None:
    if kind.range is None or (kind.choices and isinstance(value, str)):
        return check_choice(name, value, kind.choices)
    whole, (minimum, maximum, strict) = int in kind.members, kind.range
    if not isinstance(value, int if whole else int | float) or not math.isfinite(value):
        raise UserError(f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}.")
    if value < minimum or (strict and value == minimum):
        raise UserError(f"{name} is {value}. Make it {'more than' if strict else 'at least'} {minimum}.")
    if value > maximum:
        raise UserError(f"{name} is {value}. Make it at most {maximum}.")


def defaults_of(config: type) -> dict[str, Value]:
    return {field.name: field.default for field in dataclasses.fields(config)}


def help_of(config: type) -> dict[str, tuple[str, str]]:
    """Each field's heading and help, from the docstrings of the class and its bases."""
    found = {}
    for base in reversed(config.__mro__):
        for heading, body in re.findall(r"^(\w.*):\n((?: .*\n?)+)", inspect.cleandoc(base.__doc__ or ""), re.M):
            for name, text in re.findall(r"^  (\w+): (.*(?:\n   .*)*)", body, re.M):
                found[name] = heading, " ".join(text.split())
    return found
