"""Reading typed fields out of a record, whichever file format it came from."""

import json
import math
import reprlib
import typing
from typing import TypeVar, cast, overload

from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Message, Record

T = TypeVar("T")
Default = TypeVar("Default")

_REQUIRED = object()
_KINDS = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    list: "a list",
    dict: "an object",
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@overload
def field(record: Record, name: str, kind: type[T]) -> T: ...
@overload
def field(record: Record, name: str, kind: type[T], default: Default) -> T | Default: ...
def field(record: Record, name: str, kind: type[T], default: object = _REQUIRED) -> object:
    """The field `name` as `kind`, or a `FieldError`.

    Args:
      record: a row as read from a file.
      name: a key, or a path into nested values such as "paragraphs.0.title".
      kind: str, int, float, bool, dict, list, or a list of one of these such as `list[str]`.
      default: stands in for a field that is absent, null or blank. Without it the field is required.
    """
    parent, _, key = name.rpartition(".")
    if name in record or not parent:
        holder, key = record, name
    elif key.isdigit():
        holder = {str(i): item for i, item in enumerate(field(record, parent, list))}
    else:
        holder = field(record, parent, dict)
    key = find_key(holder, key)
    value = holder.get(key)
    if value is None or (isinstance(value, str) and not value.strip()):
        if default is not _REQUIRED:
            return default
        if key in holder:
            raise FieldError(name, "is empty. Fill it in, or remove the record.")
        raise FieldError(name, f"is missing. Add it, or rename one of these: {_list_keys(holder)}.")
    return convert(value, kind, name)


def find_key(record: Record, name: str) -> str:
    """The record's own spelling of `name`: people capitalise their column headers."""
    return name if name in record else next((key for key in record if str(key).lower() == name.lower()), name)


def raw_field(record: Record, name: str) -> object:
    """A field as the file has it, or None."""
    return record.get(find_key(record, name))


def has_field(record: Record, name: str) -> bool:
    """Whether a field is filled in. A table that mixes record formats has blank cells."""
    return raw_field(record, name) not in (None, "")


def convert(value: object, kind: type[T], name: str) -> T:
    """`value` as `kind`. CSV files and command lines give only text, so text is parsed: JSON for lists and objects."""
    plain = typing.get_origin(kind) or kind
    if plain is list and (items := typing.get_args(kind)):
        return cast(T, [convert(item, items[0], f"{name}.{i}") for i, item in enumerate(convert(value, list, name))])
    try:
        return cast(T, _convert(value, plain))
    except UnicodeEncodeError:
        raise FieldError(name, "holds half of a Unicode character (a lone surrogate). Remove it.") from None
    except (ValueError, OverflowError, RecursionError):
        hint = ", written as JSON" if plain in (list, dict) and isinstance(value, str) else ""
        raise FieldError(name, f"must be {_KINDS[plain]}{hint}, not {reprlib.repr(value)}.") from None


def prompt_field(record: Record, *names: str) -> str | list[Message]:
    """The first of the fields `names` that is filled in, as text or as chat messages."""
    names = tuple(find_key(record, name) for name in names)
    present = [name for name in names if name in record]
    if not present and len(names) > 1:
        others = " or ".join(map(repr, names[1:]))
        raise FieldError(names[0], f"(or {others}) is missing. Add it, or rename one of these: {_list_keys(record)}.")
    name = next((name for name in present if has_field(record, name)), (present or names)[0])
    if not _holds_messages(record.get(name)):
        return field(record, name, str)
    messages = field(record, name, list[Json])
    if not messages:
        raise FieldError(name, "has no messages. Add one, or remove the record.")
    return [
        {key: convert(message.get(key), str, f"{name}.{i}.{key}") for key in ("role", "content")}
        for i, message in enumerate(messages)
    ]


def own_completion(record: Record) -> dict[str, str]:
    """The user's own demonstration, to merge into a prepared record: {"completion": text}, or nothing."""
    given = raw_field(record, "completion")
    if given is None or not str(given).strip():
        return {}
    written = prompt_field(record, "completion")
    return {"completion": written if isinstance(written, str) else written[-1]["content"]}


def _convert(value: object, kind: type) -> object:
    text = str(value) if isinstance(value, str | int | float) and not isinstance(value, bool) else None
    if kind is str and text is not None:
        text.encode()  # Tokenizers fail on lone surrogates, which JSON escapes can spell.
        return text
    if kind is bool and str(value).strip().lower() in _BOOLEANS:
        return _BOOLEANS[str(value).strip().lower()]
    if kind in (int, float) and text is not None and math.isfinite(number := float(text)):
        if kind is float:
            return number
        if number.is_integer():  # Spreadsheets and data frames write 3 as 3.0.
            return int(text) if text.strip().lstrip("+-").isdigit() else int(number)
    if kind in (list, dict):
        value = json.loads(value) if isinstance(value, str) else list(value) if isinstance(value, tuple) else value
        if isinstance(value, kind):
            return value
    raise ValueError


def _holds_messages(value: object) -> bool:
    """Whether a value is a list, or the JSON text of messages. Other text that opens with "[" stays text."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple)
    try:
        return value.lstrip().startswith("[") and "role" in json.loads(value)[0].keys()  # noqa: SIM118
    except (ValueError, RecursionError, IndexError, AttributeError):
        return False


def _list_keys(record: Record) -> str:
    return ", ".join(reprlib.repr(key) for key in list(record)[:20]) or "(it has no fields)"
