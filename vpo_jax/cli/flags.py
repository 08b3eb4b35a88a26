"""absl flags, made from the fields of a frozen config. Each command has its own set, and no other library's."""

import difflib
import functools
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from absl import flags

from vpo_jax.cli.commands import COMMANDS
from vpo_jax.cli.flagfile import expand_flagfiles
from vpo_jax.config import fields
from vpo_jax.config.fields import Kind, defaults_of, help_of, kinds_of
from vpo_jax.config.options import options_in
from vpo_jax.config.settings import PartConfig, TrainConfig, flag_of
from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Json, Value


class Flag(NamedTuple):
    default: Value
    kind: Kind
    heading: str
    help: str


@functools.cache
def flags_of(config: type) -> dict[str, Flag]:
    """A config's fields. Training also has a flag for each option of a built-in method."""
    defaults, kinds = defaults_of(config), kinds_of(config)
    found = {name: Flag(defaults[name], kinds[name], *text) for name, text in help_of(*config.__mro__[::-1]).items()}
    if config is TrainConfig:
        from vpo_jax.methods.base import METHODS, find_method

        functions = [function for name in METHODS for function in find_method(name).functions]
        options = options_in(functions)
        found |= {name: Flag(*options[name], *text) for name, text in help_of(*functions).items()}
        found["method"] = found["method"]._replace(
            help=f"{found['method'].help} The name is one of these: {' '.join(METHODS)}"
        )
    return found


def parse(command: str, configs: Sequence[type], argv: Sequence[str]) -> tuple[list[Value], list[str]]:
    """An instance of each dataclass, and the arguments that are no flags."""
    given, rest = read(command, configs, argv)
    return [config(**{x: given[x] for x in flags_of(config) if x in given}) for config in configs], rest


def read(command: str, configs: Sequence[type], argv: Sequence[str]) -> tuple[Json, list[str]]:
    """The values of the flags that are given, and the other arguments."""
    values = flags.FlagValues()
    for name, flag in (item for config in configs for item in flags_of(config).items()):
        if name == "vary":  # Its texts are flags themselves, which the command reads.
            flags.DEFINE_multi_string(name, None, "", flag_values=values)
        elif bool in flag.kind.members:
            flags.DEFINE_bool(name, None, "", flag_values=values)
        else:
            flags.DEFINE(_Parser(name, flag.kind), name, None, "", flag_values=values)
    valued = [name for name in values if not values[name].boolean]
    argv = expand_flagfiles(argv, valued, arguments=bool(COMMANDS[command].arguments))
    of_parts = _define_parts(command, values, argv)
    try:
        rest = values(["vpo", *argv])[1:]
    except flags.UnrecognizedFlagError as error:
        close = difflib.get_close_matches(error.flagname, list(values), n=1)
        hint = f"Did you mean --{close[0]}? " if close else ""
        raise UserError(f"Unknown flag --{error.flagname}. {hint}`vpo {command} --help` lists the flags.") from None
    except flags.Error as error:
        raise UserError(f"{str(error).rstrip('.')}. See `vpo {command} --help`.") from None
    given = {name: values[name].value for name in values if values[name].present}
    if of_parts and not given.get("mixture"):
        given["mixture"] = {part: {x: given[flag_of(part, x)] for x in names} for part, names in of_parts.items()}
    return {name: value for name, value in given.items() if "." not in name}, rest


def _define_parts(command: str, values: flags.FlagValues, argv: Sequence[str]) -> dict[str, list[str]]:
    """Defines each --mixture.PART.NAME that is used. Returns those after any empty --mixture=, by part."""
    kinds, parts = kinds_of(PartConfig), dict[str, list[str]]()
    for word in argv:
        if word == "--mixture=":
            parts.clear()
        elif flag := re.match(r"--?(mixture\.([^=]*?)(?:\.([^=.]*))?)(=|$)", word):
            if "mixture" not in values:
                remedy = "--run=RUN and --part=NAME" if "part" in values else "one part at a time, by --task and --data"
                raise UserError(f"Only `vpo train` takes a mixture. Give `vpo {command}` {remedy}.")
            if not flag[2] or not flag[3]:
                raise UserError(f"Cannot read --{flag[1]}. Write --mixture.NAME.FLAG, as in --mixture.math.task=math.")
            check_choice(f"flag of the part {flag[2]!r}:", flag[3], kinds)
            if flag[1] not in values:
                flags.DEFINE(_Parser(flag[1], kinds[flag[3]]), flag[1], None, "", flag_values=values)
            parts.setdefault(flag[2], []).append(flag[3])
    return parts


def documented(configs: Sequence[type]) -> dict[str, list[tuple[str, str]]]:
    """Under each heading, its flags with their defaults, and their help."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for config in configs:
        for name, (default, kind, heading, text) in flags_of(config).items():
            default = ",".join(map(str, default)) if isinstance(default, tuple) else default
            flag = f"--{name}" + ("" if default is None or default is False or default == "" else f"={default}")
            choices = f" The choices are {', '.join(kind.choices)}."
            sections.setdefault(heading, []).append((flag, text + choices * (len(kind.choices) > 1)))
    return dict(sorted(sections.items(), key=lambda section: section[0].startswith("Options")))


def describe(configs: Sequence[type]) -> str:
    """The flags for `--help`."""
    lines = []
    for heading, entries in documented(configs).items():
        lines.append(f"\n{heading}:")
        lines += (
            textwrap.fill(text, 120, initial_indent=f"  {flag:<26} ", subsequent_indent=" " * 29)
            for flag, text in entries
        )
    return "\n".join(lines).strip()


class _Parser(flags.ArgumentParser):  # type: ignore[type-arg]
    def __init__(self, name: str, kind: Kind) -> None:
        self._name, self._kind = name, kind

    def parse(self, argument: str) -> object:
        if Mapping not in self._kind.members:
            return fields.parse(self._name, argument, self._kind, ",")
        pairs = [pair.partition("=") for pair in argument.split(",") if pair.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("Write it like size=7,squared_reward=true")
        return {key.strip(): text.strip() for key, _, text in pairs}
