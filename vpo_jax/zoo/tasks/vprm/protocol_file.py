"""Reads a protocol from a TOML file, and checks it."""

import contextlib
import functools
import hashlib
import json
import re
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from vpo_jax.data.fields import convert, field
from vpo_jax.errors import FieldError, UserError, check_choice
from vpo_jax.types import Json
from vpo_jax.zoo.tasks.vprm.protocol import Protocol, Rule, Step, canonical, unmatched

FORMAT = 1

_KEYS = ("format", "name", "question", "answer_key", "verdicts", "aliases", "steps", "rules", "fillers", "asides")
_MAX_RULES = 500  # The check of the tree recurses once for each.
_MAX_BYTES = 4_000_000


@functools.cache
def built_in_protocols() -> tuple[Protocol, ...]:
    return tuple(map(read_protocol, sorted(Path(__file__).with_name("protocols").glob("*.toml"))))


def read_protocol(path: str | Path) -> Protocol:
    """A fault is named by file, line and field. The line is that of the step's or the rule's heading."""
    text = _read_text(path)
    try:
        data = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path}: a protocol is a TOML file, and this is not valid TOML: {error}.") from None
    placed = functools.partial(_placed, path, text)
    with placed():
        if (version := field(data, "format", int)) != FORMAT:
            raise FieldError("format", f"is {version}, but this vpo_jax reads {FORMAT}. Fix it, or upgrade vpo_jax.")
        _check_keys(data, _KEYS)
        verdicts = _words(data, "verdicts")
        step_tables, rule_tables = field(data, "steps", list[Json]), field(data, "rules", list[Json], [])
        if not step_tables:
            raise FieldError("steps", "is empty. Add a [[steps]] table.")
        if len(rule_tables) > _MAX_RULES:
            raise FieldError("rules", f"has {len(rule_tables)} entries. Merge them into {_MAX_RULES} or fewer.")
    steps: list[Step] = []
    for i, table in enumerate(step_tables):
        with placed("steps", i):
            steps.append(_step(table, steps))
    rules = []
    for i, table in enumerate(rule_tables):
        with placed("rules", i):
            rules.append(_rule(table, steps, verdicts))
    with placed():
        protocol = Protocol(
            name=_word(field(data, "name", str), "name"),
            question=field(data, "question", str),
            answer_key=_word(field(data, "answer_key", str, "verdict"), "answer_key"),
            verdicts=verdicts,
            aliases=_aliases(data, [*verdicts, *(label for step in steps for label in step.labels)]),
            steps=tuple(steps),
            rules=tuple(rules),
            fillers=tuple(field(data, "fillers", list[str], [])),
            asides=tuple(field(data, "asides", list[str], [])),
            checksum=hashlib.sha256(json.dumps(data, default=str).encode()).hexdigest()[:16],
        )
        if any(aside.count("{}") != 1 for aside in protocol.asides):
            raise FieldError("asides", 'must each hold one {}, as in "in another case {}".')
        if rules and (open_cases := unmatched(protocol.cases(), rules)):
            case = ", ".join(f"{step.name} = {min(open_cases[i])}" for i, step in enumerate(steps))
            raise FieldError("rules", f"gives no verdict for {case}. Add a rule for it, or a last one without `when`.")
    for i in range(len(rules)):
        with placed("rules", i):
            if not protocol.reaches(i, protocol.cases()):
                raise UserError("earlier rules take all of this rule's cases. Move it up, or remove it.")
    return protocol


def _read_text(path: str | Path) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) <= _MAX_BYTES:
            return re.sub(r"\r\n?", "\n", raw.decode("utf-8-sig"))
    except OSError as error:
        raise UserError(f"{path}: cannot be read ({error.strerror}). Check the path of the protocol.") from None
    except UnicodeError:
        raise UserError(f"{path}: this is not UTF-8 text. Save the file as UTF-8.") from None
    raise UserError(f"{path}: a protocol is limited to {_MAX_BYTES:,} bytes. Check that this is the right file.")


@contextlib.contextmanager
def _placed(path: str | Path, text: str, array: str = "", index: int = 0) -> Iterator[None]:
    """Adds the place to a fault in an entry of an array of tables, or else in a top-level field."""
    try:
        yield
    except UserError as error:
        key = array or (error.field.partition(".")[0] if isinstance(error, FieldError) else "")
        opening = re.compile(rf"[\s\[]*{re.escape(key)}\s*[\]=]")
        lines = [number for number, line in enumerate(text.split("\n"), 1) if opening.match(line)]
        line = f", line {lines[min(index, len(lines) - 1)]}" if lines else ""
        entry = f" ({array.removesuffix('s')} {index + 1})" if array else ""
        raise UserError(f"{path}{line}{entry}: {error}") from None


def _step(table: Json, earlier: Sequence[Step]) -> Step:
    _check_keys(table, ("name", "question", "labels", "wording"))
    name, labels = _word(field(table, "name", str), "name"), _words(table, "labels")
    if canonical(name) in (canonical(step.name) for step in earlier):
        raise FieldError("name", f"is {name!r}, as in an earlier step. Rename one.")
    wording = {}
    for label, sentences in field(table, "wording", dict, {}).items():
        _check_choice("wording", "label", label, labels)
        wording[label] = _texts(sentences, f"wording.{label}")
    if wording and (missing := [label for label in labels if label not in wording]):
        raise FieldError("wording", f"lacks the label {missing[0]!r}. Word every label, or none.")
    return Step(name, field(table, "question", str, ""), labels, wording)


def _rule(table: Json, steps: Sequence[Step], verdicts: Sequence[str]) -> Rule:
    _check_keys(table, ("when", "verdict"))
    numbers, when = {step.name: i for i, step in enumerate(steps)}, {}
    for name, labels in field(table, "when", dict, {}).items():
        _check_choice("when", "step", name, numbers)
        when[numbers[name]] = frozenset(_texts(labels, f"when.{name}"))
        for label in sorted(when[numbers[name]]):
            _check_choice(f"when.{name}", "label", label, steps[numbers[name]].labels)
    _check_choice("verdict", "verdict", verdict := field(table, "verdict", str), verdicts)
    return Rule(when, verdict)


def _aliases(data: Json, known: Sequence[str]) -> dict[str, str]:
    aliases = {}
    for alias, meaning in field(data, "aliases", dict, {}).items():
        name = f"aliases.{alias}"
        _check_choice(name, "label or verdict", meaning := convert(meaning, str, name), dict.fromkeys(known))
        aliases[_word(canonical(alias), name)] = canonical(meaning)
    return aliases


def _texts(value: object, name: str) -> list[str]:
    """One text, or a list of some."""
    if not (texts := convert(value if isinstance(value, list) else [value], list[str], name)):
        raise FieldError(name, "is empty. List at least one.")
    return texts


def _words(table: Json, name: str) -> tuple[str, ...]:
    words = tuple(_word(word, name) for word in field(table, name, list[str]))
    if len(words) < 2 or len(set(map(canonical, words))) < len(words):
        raise FieldError(name, f"is {list(words)}. List two or more, all different.")
    return words


def _word(text: str, name: str) -> str:
    if not re.fullmatch(r"\w+", text) or not canonical(text):
        raise FieldError(name, f"holds {text!r}. Write one word of letters, digits and underscores.")
    return text


def _check_keys(table: Json, known: Collection[str]) -> None:
    for key in table:
        _check_choice(key, "key", key, known)


def _check_choice(name: str, what: str, value: str, choices: Collection[str]) -> None:
    try:
        check_choice(what, value, choices)
    except UserError as error:
        raise FieldError(name, f"is at fault. {error}") from None
