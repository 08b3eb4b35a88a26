"""Reading typed fields out of a record, whichever file format it came from."""

import re
import reprlib
from typing import TypeVar, overload

from vpo_jax.data.messages import Demonstration, holds_messages, is_padded, read_messages, read_tools
from vpo_jax.data.values import convert as convert
from vpo_jax.errors import FieldError, warn_once
from vpo_jax.types import Json, Message, Record

T = TypeVar("T")
Default = TypeVar("Default")

_REQUIRED = object()
_CHATS = "messages", "conversations", "conversation"
_SCHEMA = re.compile(r"""["'](function|parameters)["']\s*:\s*\{""")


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
    return (value := raw_field(record, name)) is not None and not (isinstance(value, str) and not value)


def prompt_field(record: Record, *names: str) -> str | list[Message]:
    """The first of the fields `names` that is filled in, as text or as chat messages; or else the record's chat.

    The answer that such a chat ends with is left out.
    """
    if not any(has_field(record, name) for name in names) and (chat := own_chat(record)):
        return chat[: _answer_start(chat, chat_name(record))]
    names = tuple(find_key(record, name) for name in names)
    present = [name for name in names if name in record]
    if not present and len(names) > 1:
        others = " or ".join(map(repr, names[1:]))
        raise FieldError(names[0], f"(or {others}) is missing. Add it, or rename one of these: {_list_keys(record)}.")
    name = next((name for name in present if has_field(record, name)), (present or names)[0])
    return _messages(record, name) if holds_messages(record.get(name)) else field(record, name, str)


def chat_name(record: Record) -> str:
    """The field that holds the record's whole chat, or "" if there is none."""
    return next((find_key(record, name) for name in _CHATS if has_field(record, name)), "")


def own_chat(record: Record) -> list[Message]:
    """The record's whole chat, or []. ShareGPT's layout keeps the system message in a field beside it."""
    if not (name := chat_name(record)):
        return []
    messages = _messages(record, name)
    if messages[0]["role"] != "system" and (system := field(record, "system", str, "")):
        tools = {"tools": messages[0].pop("tools")} if "tools" in messages[0] else {}
        return [{"role": "system", "content": system, **tools}, *messages]
    return messages


def split_chat(record: Record) -> Json:
    """The record's chat as a "prompt" and, if it ends with an answer, a "completion". {} if it has no chat."""
    if not (chat := own_chat(record)):
        return {}
    start = _answer_start(chat, name := chat_name(record))
    return {"prompt": chat[:start]} | ({"completion": Demonstration.of(chat[start:], name)} if chat[start:] else {})


def own_completion(record: Record) -> dict[str, str]:
    """The user's own demonstration, to merge into a prepared record: {"completion": text}, or nothing."""
    given = raw_field(record, "completion")
    if isinstance(given, Demonstration):
        return {"completion": given}
    if given is None or not str(given).strip():
        return {}
    written = prompt_field(record, "completion")
    return {"completion": written if isinstance(written, str) else Demonstration.of(written, "completion")}


def own_tools(record: Record) -> list[Json]:
    """The tools that a record offers to the policy. A field of that name may also hold something else."""
    name = "functions" if chat_name(record) and not has_field(record, "tools") else "tools"  # OpenAI's older name
    if not has_field(record, name):
        return []
    given, chats = raw_field(record, name), (raw_field(record, key) for key in (*_CHATS, "prompt", "completion"))
    try:
        return read_tools(given, name, padded=any(isinstance(x, list) and x[1:] and is_padded(x) for x in chats))
    except FieldError as error:
        if _SCHEMA.search(str(given)):  # These are meant as schemas, and the chat would make no sense without them.
            fix = f"If the prompt already describes the tools, give the field {name!r} another name."
            raise FieldError(error.field, f"{error.problem} {fix}") from None
        warn_once(f"The records' field {name!r} is no list of function schemas, so the chat template does not get it.")
        return []


def _messages(record: Record, name: str) -> list[Message]:
    return read_messages(record[name], name, own_tools(record))


def _answer_start(chat: list[Message], name: str) -> int:
    """If the assistant has the last word, all that follows the user's last message is the answer."""
    if chat[-1]["role"] != "assistant":
        return len(chat)
    asking = [i for i, message in enumerate(chat) if message["role"] not in ("assistant", "tool", "ipython")]
    if not asking:
        raise FieldError(name, "has an answer but no question. Add the user's message, or remove the record.")
    return asking[-1] + 1


def _list_keys(record: Record) -> str:
    return ", ".join(reprlib.repr(key) for key in list(record)[:20]) or "(it has no fields)"
