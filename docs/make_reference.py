"""Prints docs/reference.md, from the docstrings and the flags. `make reference` writes it."""

import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator

import vpo_jax
from vpo_jax import kernels, types
from vpo_jax.cli import flags
from vpo_jax.cli.commands import COMMANDS
from vpo_jax.tasks.registry import TASKS

Row = tuple[str, str, str]  # a flag's heading, spelling and help

OPENING = """# Reference

This page lists every command, flag and public name. `make reference` makes it from the source, so edit the docstrings
and not this file. All other modules and names are private.

It has [the commands](#commands), [the tasks' options](#task-options), [the Python interface](#python) and
[the kernels](#kernels)."""
# The library calls these on tasks and policies, and users have no need to.
PLUMBING = {"Policy": "spec origin", "Task": "notices notices_on start step demonstrate signals split ask_for_several"}


def prose(value: object) -> str:
    """A docstring as Markdown, with the entries of its sections as lists."""
    text = re.sub(r"^(Args|Attributes):$", "", inspect.cleandoc(value.__doc__ or ""), flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", re.sub(r"^  (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE))


def signature(function: object) -> str:
    """As the source has it, since evaluated annotations would spell out every alias."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    arguments = re.sub(r"^(self|cls)(, )?", "", ast.unparse(node.args))
    return f"{node.name}({arguments}) -> {ast.unparse(node.returns)}"


def code(text: str) -> str:
    lines = (textwrap.fill(line, 116, subsequent_indent="    ") for line in text.splitlines())
    return "```py\n" + "\n".join(lines) + "\n```"


def describe(name: str, value: object) -> Iterator[str]:
    yield f"### {name}"
    if name == "Record":
        yield "The type of a record: a mapping from the names of its fields to their values."
    elif name.endswith("Config"):
        command = next(command for command, own in COMMANDS.items() if value in own.flags)
        yield f"{prose(value).splitlines()[0]} Its fields are the flags of [vpo {command}](#vpo-{command})."
    elif not inspect.isclass(value):
        yield from (code(signature(value)), prose(value))
    else:
        bases = [base for base in reversed(value.__mro__) if base.__module__.startswith("vpo_jax")]
        fields = [
            x for base in bases for x in re.findall(r"^    ([a-z]\w*: .*)", inspect.getsource(base), re.MULTILINE)
        ]
        hidden = {x for base in bases for x in PLUMBING.get(base.__name__, "").split()}
        fields = [field for field in fields if field.partition(":")[0] not in hidden]
        yield prose(value)
        yield from [code("\n".join(fields))] * bool(fields)
        members = {x: member for base in bases for x, member in vars(base).items() if x[0] != "_" and x not in hidden}
        yield "\n".join(filter(None, (member_line(own, x, getattr(value, own, None)) for own, x in members.items())))


def member_line(name: str, member: object, bound: object) -> str | None:
    function = getattr(member, "fget", None) or getattr(member, "func", None)
    if not (function or inspect.isroutine(bound)) or not (text := inspect.getdoc(function or bound)):
        return None
    head = name if function else signature(bound)
    first, _, rest = re.sub(r"\n\nArgs:", "", text).partition("\n  ")
    entries = re.sub(r"^  (\w+): ", r"  - `\1`: ", f"\n  {rest}" * bool(rest), flags=re.MULTILINE)
    return f"- `{head}`: {' '.join(first.split())}{entries}"


def flag_tables(rows: list[Row]) -> Iterator[str]:
    for heading in dict.fromkeys(heading for heading, _, _ in rows):
        lines = (f"| `{flag}` | {text} |" for own, flag, text in rows if own == heading)
        yield "\n".join([f"| {heading} | |", "|---|---|", *lines])


def commands() -> Iterator[str]:
    """A flag that means the same to several commands stands once."""
    rows = {
        name: [(heading, *entry) for heading, entries in flags.documented(command.flags).items() for entry in entries]
        for name, command in COMMANDS.items()
    }
    takers = {row: tuple(name for name in rows if row in rows[name]) for own in rows.values() for row in own}
    for name, command in COMMANDS.items():
        shared = " It also takes some of the [shared flags](#shared-flags)." * any(
            len(takers[x]) > 1 for x in rows[name]
        )
        yield from (f"### vpo {name}", command.summary + shared)
        yield from flag_tables([row for row in rows[name] if len(takers[row]) == 1])
    yield "### Shared flags"
    for names in sorted({names for names in takers.values() if len(names) > 1}, key=lambda x: (-len(x), x)):
        yield from flag_tables([(", ".join(names), *row[1:]) for row in takers if takers[row] == names])


def task_options() -> Iterator[str]:
    yield "Set these with `--task_options`, as in `size=7,squared_reward=true`. Several values are joined by `+`."
    for name in TASKS:
        kind, comments = vpo_jax.task_class(name), {}
        for base in (base for base in kind.__mro__[::-1] if base.__module__.startswith("vpo_jax")):
            comments |= re.findall(r"^    (\w+): [^#\n]*(  # .*)", inspect.getsource(base), re.MULTILINE)
        own = [x for x in dataclasses.fields(kind) if x.init and x.name[0] != "_" and x.name != "small"]
        values = {x.name: "" if x.default is dataclasses.MISSING else f" = {x.default!r}" for x in own}
        lines = "\n".join(option + value + comments.get(option, "") for option, value in values.items())
        yield from [f"**{name}**", code(lines)] * bool(lines)


def page() -> str:
    parts = [OPENING, "## Commands", *commands(), "## Task options", *task_options()]
    parts += ["## Python", prose(types).partition("\n\n")[2]]
    parts += (
        part for name in sorted(vpo_jax.__all__, key=str.lower) for part in describe(name, getattr(vpo_jax, name))
    )
    parts += ["## Kernels", prose(kernels)]
    parts += (part for name in kernels.__all__ for part in describe(f"kernels.{name}", getattr(kernels, name)))
    return "\n\n".join(filter(None, parts))


if __name__ == "__main__":
    print(page())
