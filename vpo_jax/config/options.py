"""Options: the keyword-only arguments of a method or a loss, which stand nowhere else."""

import inspect
import typing
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vpo_jax.config.fields import Kind, parse
from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Json, Record, Value


class Option(NamedTuple):
    default: Value  # `inspect.Parameter.empty` if it must be given
    kind: Kind


def options_in(functions: Iterable[Callable[..., object]]) -> dict[str, Option]:
    """Of functions that share an option, the first states its default and its type."""
    found: dict[str, Option] = {}
    for function in functions:
        for x in inspect.signature(function).parameters.values():
            if x.kind is x.KEYWORD_ONLY:
                stated = x.annotation is not x.empty and not isinstance(x.annotation, str | typing.TypeVar)
                found.setdefault(x.name, Option(x.default, Kind.of(x.annotation) if stated else Kind.like(x.default)))
    return found


def read_options(owner: str, flag: str, known: dict[str, Option], given: Record) -> Json:
    """Every option's value: the given one in its type, or else the default."""
    if given and not known:
        raise UserError(f"{owner} has no options. Leave out {flag}, or give it keyword-only arguments.")
    for name in given:
        check_choice(f"option of {owner}:", name, known)
    for name in (x for x, option in known.items() if option.default is inspect.Parameter.empty and x not in given):
        raise UserError(f"{owner} needs the option {name!r}. Pass --{flag}={name}=VALUE.")
    return {name: parse(name, given[name], x.kind) if name in given else x.default for name, x in known.items()}


def own_options(function: Callable[..., object], options: Record) -> Json:
    """Those that this function takes."""
    return {name: options[name] for name in options_in([function]) if name in options}
