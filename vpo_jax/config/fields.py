"""How a config states its fields: a frozen dataclass whose types carry the ranges, and whose docstring has the help.

The command line is made from both, and `parse` reads the text of every flag and option.
"""

import ast
import contextlib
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
Seconds: TypeAlias = Annotated[float, Range(0.01)]
Location: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Value]
Dtype: TypeAlias = Literal["float32", "bfloat16"]
Quantize: TypeAlias = Literal["int8", "nf4", "none"]
CheckpointStep: TypeAlias = Count | Literal["best"]

TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


class Kind(NamedTuple):
    """What a type allows."""

    members: frozenset[object] = frozenset()  # such as int, bool and Mapping; none if anything goes
    choices: tuple[Value, ...] = ()
    range: Range | None = None
    several: type | None = None  # tuple or list, if it takes several values
    single: bool = True  # whether it also takes one alone

    @classmethod
    def of(cls, hint: object) -> "Kind":
        origin, arguments = typing.get_origin(hint), typing.get_args(hint)
        if origin is Literal:
            return cls(choices=arguments)
        if origin is Annotated:
            return cls.of(arguments[0])._replace(range=next((x for x in arguments if isinstance(x, Range)), None))
        if origin in (tuple, list, Sequence) and arguments:
            return cls.of(arguments[0])._replace(several=list if origin is list else tuple, single=False)
        if origin not in (typing.Union, types.UnionType):
            return cls(frozenset([origin or hint]) - {typing.Any, object, tuple, list})
        kinds = [cls.of(x) for x in arguments]
        return cls(
            frozenset().union(*(x.members for x in kinds)),
            sum((x.choices for x in kinds), ()),
            next((x.range for x in kinds if x.range), None),
            None if str in arguments else next((x.several for x in kinds if x.several), None),  # Text is taken whole.
            any(x.single and x.members != {types.NoneType} for x in kinds),
        )

    @classmethod
    def like(cls, default: object) -> "Kind":
        """Of an argument without a type."""
        if isinstance(default, bool | str):
            return cls(frozenset([type(default)]))
        return (
            cls(frozenset([int, float, types.NoneType]), several=tuple) if isinstance(default, int | float) else cls()
        )


def kinds_of(config: type) -> dict[str, Kind]:
    hints = typing.get_type_hints(config, include_extras=True)
    return {name: Kind.of(hints[name]) for name in defaults_of(config)}


def parse(name: str, value: Value, kind: Kind, separator: str = "+") -> Value:
    """A value that has been checked against its kind. Text is first read as that kind."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if kind.several and isinstance(value, str):
        outside_number = "" if str in kind.members else r"(?<!\d[eE])"  # as in 1e+3
        texts = [x.strip() for x in re.split(outside_number + re.escape(separator), value) if x.strip()]
        is_none = types.NoneType in kind.members and value.lower() == "none"
        value = value if len(texts) == 1 and (kind.single or is_none) else texts
    if kind.several and isinstance(value, tuple | list):
        return kind.several(parse(name, item, kind._replace(several=None)) for item in value)
    if isinstance(value, str):
        value = _read(name, value, kind)
    if value is not None and value not in kind.choices:
        _check(name, value, kind)
    return value


def _read(name: str, text: str, kind: Kind) -> Value:
    members, word = kind.members, text.strip().lower()
    if found := [choice for choice in kind.choices if str(choice) == text]:
        return found[0]
    if types.NoneType in members and word == "none":
        return None
    if bool in members and word in TRUTHS:
        return TRUTHS[word]
    for number in (x for x in (int, float) if x in members and str not in members):
        with contextlib.suppress(ValueError):
            return number(text)
    with contextlib.suppress(ValueError):
        if int in members and str not in members and float(text).is_integer():  # as in 1e4
            return int(float(text))
    if members <= {types.NoneType} and not kind.choices:
        return literal(text)
    if members & {bool, int, float} and str not in members and not kind.choices:
        wanted = "true or false" if bool in members else "a number" if float in members else "a whole number"
        raise UserError(f"{name} is {text!r}. Give {wanted}.")
    return text


def literal(text: str) -> Value:
    """Text of no stated type: a number, a truth value, None, several of those joined by "+", or else itself."""
    for spelling in (text, text.title(), text.title().replace("+", ",")):
        with contextlib.suppress(ValueError, SyntaxError, TypeError):
            return ast.literal_eval(spelling)
    return text


def named_texts(name: str, text: str) -> dict[str, str]:
    """The options within an option, as in "a=1+b=x+y". A "+" that no name follows belongs to a value."""
    pairs = [pair.partition("=") for pair in re.split(r"\+(?=\w+=)", text.strip("+")) if pair]
    if not all(equals and key.isidentifier() for key, equals, _ in pairs):
        raise UserError(f"The task option {name!r} is {text!r}. Write it as {name}=NAME=VALUE+NAME=VALUE.")
    return {key: value for key, _, value in pairs}


def parse_task_option(name: str, value: Value, hint: object) -> Value:
    """`parse`, which here also gives a Python value the stated type, and takes no number that is not finite.

    A task may have options of any type. A value stays as it is if no flag could have its type.
    """
    kind, label = Kind.of(hint), f"The task option {name!r}"
    members, listed = kind.members - {types.NoneType}, bool(kind.several) and isinstance(value, list | tuple)
    is_plain = members <= {str, int, float, bool} and (members or kind.choices)
    if not is_plain or (listed and any(isinstance(item, list | tuple) for item in value)):
        is_text = isinstance(value, str) and (kind.several or (value.lower() == "none" and members < kind.members))
        return parse(label, value, kind) if is_text else value
    if members == {float}:
        kind = kind._replace(range=kind.range or Range(-math.inf))

    def spelt(item: Value) -> Value:
        if type(item) in kind.members and (kind.single or listed or item is None):
            return item
        if str in members and (isinstance(item, bool) or not isinstance(item, str | os.PathLike | int | float)):
            raise UserError(f"{label} is {item!r}. Give text.")
        return os.fspath(item) if isinstance(item, os.PathLike) else str(item)

    return parse(name if kind.choices else label, [*map(spelt, value)] if listed else spelt(value), kind)


def _check(name: str, value: Value, kind: Kind) -> None:
    if kind.choices and type(value) not in kind.members and (kind.range is None or isinstance(value, str)):
        check_choice(name, value, [*map(str, kind.choices)])
    if kind.range is None:
        return
    whole, (minimum, maximum, strict) = int in kind.members, kind.range
    if not isinstance(value, int if whole else int | float) or not math.isfinite(value):
        raise UserError(f"{name} must be a {'whole' if whole else 'finite'} number, not {value!r}.")
    if value < minimum or (strict and value == minimum):
        raise UserError(f"{name} is {value}. Make it {'more than' if strict else 'at least'} {minimum}.")
    if value > maximum:
        raise UserError(f"{name} is {value}. Make it at most {maximum}.")


class Checked:
    """Makes a dataclass check each field against its type's range or choices. Paths become text."""

    def __post_init__(self) -> None:
        for name, kind in kinds_of(type(self)).items():
            if isinstance(value := getattr(self, name), os.PathLike) or kind.range or kind.choices:
                object.__setattr__(self, name, parse(name, value, kind, ","))


def defaults_of(config: type) -> dict[str, Value]:
    return {field.name: field.default for field in dataclasses.fields(config)}


def help_of(*documented: object) -> dict[str, tuple[str, str]]:
    """The heading and the help of each field or argument that these docstrings list."""
    found = {}
    for doc in (inspect.cleandoc(x.__doc__ or "") for x in documented):
        for heading, body in re.findall(r"^(\w.*):\n((?: .*\n?)+)", doc, re.M):
            for name, text in re.findall(r"^  (\w+): (.*(?:\n   .*)*)", body, re.M):
                found[name] = heading, " ".join(text.split())
    return found
