"""`--flagfile=FILE`: flags as one would type them to a shell."""

import re
import shlex
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from vpo_jax.data.lines import numbered_lines
from vpo_jax.errors import UserError, warn_once

_MAX_LINE = 1_000_000
_BEFORE_COMMENT = re.compile(r"""(?:\\.|'[^']*'|"(?:\\.|[^"\\])*"|(?<=\S)#|[^#])*+""")
# Without one of these, a line is one argument, as it is to absl: its spaces, apostrophes and backslashes are its own.
_SHELL_SYNTAX = re.compile(r"""\s[-–—#]|\s//|\\\s|(?:^|=)['"]|'.*'|".*"|^-[^=]*\s""")
_UNREADABLE = {
    r"^[^']*\$[\w{(]": "variables are not expanded here. Write the value out, or put it within single quotes.",
    r"[=\s][“”„‘’]": 'a typographic quote would become part of the value. Write it as ".',
}


def expand_flagfiles(argv: Sequence[str], valued: Collection[str], *, arguments: bool) -> list[str]:
    """`argv` with each flagfile's content in its place.

    Args:
      valued: the flags that take a value, which may be the next word.
      arguments: whether the command takes words that are no flags.
    """

    def expand(words: Iterator[tuple[str, str]], opened: tuple[Path, ...]) -> Iterator[str]:
        for place, word in words:
            name, equals, value = word.lstrip("-").partition("=")
            if word == "--":
                yield from [word, *(rest for _, rest in words)]
            elif not word.startswith("-"):
                if place and not arguments:
                    raise UserError(f"{place}: {word!r} is no flag. Write --name=value, and quote a value with spaces.")
                yield word
            elif name == "flagfile":
                value = value.strip() if equals else next(words, ("", ""))[1]
                if not value and not equals:
                    raise UserError("--flagfile needs a file. Write --flagfile=FILE.")
                if (path := Path(value).expanduser()).resolve() in opened:
                    warn_once(f"{place}: {value} includes itself, and is read only once.")
                elif value:
                    yield from expand(_words(path), (*opened, path.resolve()))
            else:
                yield word
                if name in valued and not equals and (following := next(words, None)):
                    yield following[1]

    return list(expand((("", word) for word in argv), ()))


def _words(path: Path) -> Iterator[tuple[str, str]]:
    """(place, word)"""
    for place, line in _commands(path):
        words = _split(place, line) if _SHELL_SYNTAX.search(line) else [line]
        for pattern, problem in _UNREADABLE.items():
            if re.search(pattern, _uncommented(line)):
                raise UserError(f"{place}: {problem}")
        if words == [line] and "=" in line and re.search(r"\s", line):
            warn_once(f"{place}: all of {line.partition('=')[2]!r} is read as one value. If it is one, quote it.")
        yield from ((place, word) for word in words)


def _split(place: str, line: str) -> list[str]:
    try:
        return shlex.split(_uncommented(line))
    except ValueError:
        raise UserError(f"{place}: a quote is not closed. Close it on the same line.") from None


def _uncommented(line: str) -> str:
    code = _BEFORE_COMMENT.match(line)
    return code[0] if code else line


def _commands(path: Path) -> Iterator[tuple[str, str]]:
    """(place, line), without blank lines and lines of comment. A last backslash continues a line."""
    try:
        with path.open("rb") as file:
            lines = list(numbered_lines(str(path), file, _MAX_LINE))
    except (OSError, UnicodeError) as error:
        raise UserError(f"The flagfile {path} cannot be read ({error}). Name a readable text file.") from None
    begun = ""
    for (number, line), (_, following) in zip(lines, [*lines[1:], (0, "")], strict=False):
        line, begun = begun + line.rstrip(), ""
        if line.lstrip().startswith(("#", "//")):
            continue
        if line.endswith("\\") and re.match(r"[^-#\s]", following):  # Anything else starts a word of its own anyway.
            begun = line[:-1]
        elif line := line.removesuffix("\\").strip():
            yield f"{path}, line {number}", line
