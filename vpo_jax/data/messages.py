"""The one reader of chat messages, for records, `generate` and the server.

A message that has been read has a `role` and a `content`, both text, and any of the other keys that chat templates
know. The first message of a chat also carries the chat's `tools`, so that they go wherever the messages go.
"""

import contextlib
import json
import reprlib
from collections.abc import Mapping, Sequence
from typing import Self

from vpo_jax.data.values import convert
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Message, Value

_ROLES = "system", "user", "assistant", "tool", "ipython"
# The names that ShareGPT's files, OpenAI's API and Gemini's have for these roles.
_CALLERS = "function_call", "function-call", "tool_call"  # Such a message is the assistant's, and holds calls as JSON.
_OTHER_NAMES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "function-response", "tool_response"), "tool"),
}
_TEXTS = "name", "tool_call_id", "reasoning_content", "reasoning", "thinking"
_TEXT_PARTS = "text", "input_text", "output_text"
_UNREAD = "audio", "images"


class Demonstration(str):
    """A demonstration that is more than text. Its `messages` are trained on; as text, it is the last of them."""

    messages: list[Message]

    @classmethod
    def of(cls, messages: Sequence[Message], name: str) -> Self:
        """The messages up to the assistant's last one: what follows that can teach nothing."""
        check_roles(messages, name)
        taught = [i for i, message in enumerate(messages) if is_taught(message)]
        if not taught:
            raise FieldError(name, "has no assistant message to learn from. Add one, or remove the record.")
        for function in (call.get("function", call) for i in taught for call in messages[i].get("tool_calls", ())):
            if not isinstance(arguments := function["arguments"], dict):
                problem = f"calls {function['name']} with the arguments {reprlib.repr(arguments)}"
                raise FieldError(name, f"{problem}, which are no JSON object. Correct them, or remove the record.")
        demonstration = cls(messages[taught[-1]]["content"])
        demonstration.messages = list(messages[: taught[-1] + 1])
        return demonstration


class ToolResults(str):
    """An observation that is the `messages` of tools, and not the user's. As text, it is their contents."""

    messages: list[Message]

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        results = cls("\n".join(message["content"] for message in messages))
        results.messages = list(messages)
        return results


def read_messages(value: object, name: str, tools: Sequence[Json] = ()) -> list[Message]:
    """Messages as transformers, the chat-completions API or ShareGPT has them, or their JSON text.

    Errors speak of `name`. The schemas of the `tools` tell which of a call's nulls are no padding.
    """
    schemas = {x["name"]: x.get("parameters") for x in map(_function_of, tools)} if is_padded(value) else None
    messages = [_read_message(x, f"{name}.{i}", schemas) for i, x in enumerate(convert(value, list[Json], name))]
    if not messages:
        raise FieldError(name, "has no messages. Add one, or remove the record.")
    return messages


def read_tools(value: object, name: str, *, padded: bool = False) -> list[Json]:
    """The JSON schemas of tools, each either bare or under "function".

    A null `default` is a value, unless the record is known to be `padded`, or other nulls show that it is.
    """
    given = convert(value, list[Json], name)
    tools: list[Json] = _schema_without_nulls(given, keep=("default", "const"))
    if tools != given or (padded and not isinstance(value, str)):
        tools = _schema_without_nulls(given, keep=())
    for i, tool in enumerate(tools):
        _check_function(tool, f"{name}.{i}")
    return tools


def is_padded(messages: object) -> bool:
    """Whether messages have the shape of a column of Arrow's, as parquet files and `datasets` give them.

    Arrow gives each object every key that any object in its place has, at any depth, and fills the gaps with nulls.
    """
    if not isinstance(messages, list | tuple) or not all(isinstance(x, Mapping) for x in messages):
        return False
    alike = len({frozenset(x) for x in messages}) == 1
    return alike and (len(messages) == 1 or any(x is None for message in messages for x in message.values()))


def holds_messages(value: object) -> bool:
    """Whether a value is a list, or the JSON text of messages. Other text that opens with "[" stays text."""
    if not isinstance(value, str):
        return isinstance(value, list | tuple)
    try:
        return value.lstrip().startswith("[") and _is_message(json.loads(value)[0])
    except (ValueError, RecursionError, IndexError):
        return False


def as_messages(prompt: str | Sequence[Message], name: str, tools: Sequence[Json] = ()) -> list[Message]:
    """A prompt as a chat with these tools, unless it has its own. Text becomes one user message."""
    asked: Message = {"role": "user", "content": prompt}
    messages = [asked] if isinstance(prompt, str) else read_messages(prompt, name)
    if tools and not messages[0].get("tools"):
        messages[0] = {**messages[0], "tools": list(tools)}
    return messages


def with_request(messages: Sequence[Message], *paragraphs: str) -> list[Message]:
    """The chat with these added to what the user last said, and not to a tool's result or a begun reply."""
    last = max((i for i, x in enumerate(messages) if x["role"] not in ("assistant", "tool", "ipython")), default=0)
    extended = {**messages[last], "content": "\n\n".join([messages[last]["content"], *paragraphs])}
    return [*messages[:last], extended, *messages[last + 1 :]]


def check_roles(messages: Sequence[Message], name: str) -> None:
    """In a demonstration, a role that is not known could be the assistant's, whose message would go untaught."""
    for role in (message["role"] for message in messages if message["role"] not in _ROLES):
        raise FieldError(name, f"has a message of the role {reprlib.repr(role)}. Use system, user, assistant or tool.")


def is_begun(messages: Sequence[Message]) -> bool:
    """Whether a chat ends with words of the assistant's, which the policy is to continue."""
    return messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls")


def is_taught(message: Message) -> bool:
    """Whether a message of a demonstration carries loss. Fine-tuning files exempt one with `"weight": 0`."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def _is_message(item: object) -> bool:
    return isinstance(item, Mapping) and ("role" in item or {"from", "value"} <= item.keys())


def _read_message(given: Json, name: str, schemas: Json | None) -> Message:
    given = _filled(given)
    given = {ours: given[key] for key, ours in (("from", "role"), ("value", "content")) if key in given} | given
    if "role" not in given:
        raise FieldError(f"{name}.role", 'is missing. Write a message as {"role": "user", "content": "..."}.')
    for key in _UNREAD:
        if given.get(key):
            raise FieldError(f"{name}.{key}", "is not supported. Only text is read.")
    role = convert(given["role"], str, f"{name}.role")
    folded = role.strip().lower()
    role = folded if folded in _ROLES else _OTHER_NAMES.get(folded, role)  # A template may know others.
    if folded in _CALLERS:
        given |= _calls_in(given.get("content"), f"{name}.content")
    elif given.get("function_call"):  # OpenAI's older form
        given.setdefault("tool_calls", [{"type": "function", "function": given["function_call"]}])
    calls = convert(given.get("tool_calls") or [], list[Json], f"{name}.tool_calls")
    content = _read_content(given.get("content", "" if calls else None), role, f"{name}.content")
    message: Message = {"role": role, "content": content}
    message |= {key: convert(given[key], str, f"{name}.{key}") for key in _TEXTS if key in given}
    if calls:  # Some templates ask only whether the key is there.
        message["tool_calls"] = [_read_call(call, f"{name}.tool_calls.{i}", schemas) for i, call in enumerate(calls)]
    if given.get("tools"):
        message["tools"] = read_tools(given["tools"], f"{name}.tools")
    if "weight" in given and not convert(given["weight"], float, f"{name}.weight"):
        message["weight"] = 0
    return message


def _read_call(given: Json, name: str, schemas: Json | None) -> Json:
    """Its arguments become an object, as templates expect. Text that spells none stays text."""
    _check_function(call := _filled(given), name)
    function = _filled(_function_of(call))
    arguments = function.pop("arguments" if "arguments" in function else "parameters", {})
    if isinstance(arguments, str):
        with contextlib.suppress(FieldError):
            arguments = convert(arguments.strip() or "{}", dict, name)
        _as_json(arguments, name)
    elif schemas is not None:
        arguments = _without_padding(arguments, schemas.get(function["name"]))
    function["arguments"] = arguments
    return call | {"function": function} if "function" in call else function


def _calls_in(content: object, name: str) -> Json:
    """The fields of a message whose content is one call or a list of them, after any reasoning."""
    thought = ""
    if isinstance(content, str) and content.lstrip().startswith("<think>"):
        thought, end, content = content.partition("</think>")
        thought += end
    one = isinstance(content, Mapping) or (isinstance(content, str) and not content.lstrip().startswith("["))
    calls = [convert(content, dict, name)] if one else convert(content, list[Json], name)
    return {"content": thought, "tool_calls": [{"type": "function", "function": _function_of(x)} for x in calls]}


def _read_content(content: object, role: str, name: str) -> str:
    parts = isinstance(content, list | tuple) and all(isinstance(x, Mapping) and "type" in x for x in content)
    if role == "tool" and isinstance(content, dict | list | bool) and not (parts and content):
        return _as_json(content, name)  # a result as the tool returned it
    if not isinstance(content, list | tuple):
        return convert(content, str, name)
    return "".join(_read_part(part, f"{name}.{i}") for i, part in enumerate(content))


def _read_part(part: object, name: str) -> str:
    if not isinstance(part, Mapping):
        return convert(part, str, name)
    kind = part.get("type") or next(iter(_filled(part)), "text")
    if kind not in _TEXT_PARTS:
        raise FieldError(name, f"is a part of type {reprlib.repr(kind)}, and only text is supported. Remove it.")
    return convert(part.get("text"), str, f"{name}.text")


def _function_of(item: Json) -> Value:
    return item.get("function") or item


def _check_function(item: Json, name: str) -> None:
    function = _function_of(item)
    if not isinstance(function, Mapping) or not (isinstance(function.get("name"), str) and function["name"]):
        raise FieldError(name, 'names no function. Write it as {"type": "function", "function": {"name": ...}}.')
    _as_json(item, name)


def _as_json(value: object, name: str) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise FieldError(name, f"must hold only JSON values ({error}).") from None
    return convert(text, str, name)


def _filled(item: Mapping[str, Value]) -> Json:
    return {key: value for key, value in item.items() if value is not None}


def _without_padding(value: Value, schema: Value) -> Value:
    """Arguments as they were before Arrow added nulls, and made floats of integers that share a place with floats."""
    schema = schema if isinstance(schema, Mapping) else {}
    if isinstance(value, list):
        return [_without_padding(x, schema.get("items")) for x in value]
    if isinstance(value, Mapping):
        required = names if isinstance(names := schema.get("required"), list) else []
        properties = found if isinstance(found := schema.get("properties"), Mapping) else {}
        return {k: _without_padding(x, properties.get(k)) for k, x in value.items() if x is not None or k in required}
    return int(value) if schema.get("type") == "integer" and isinstance(value, float) and value.is_integer() else value


def _schema_without_nulls(schema: Value, keep: Sequence[str]) -> Value:
    if not isinstance(schema, Mapping):
        return [_schema_without_nulls(x, keep) for x in schema] if isinstance(schema, list) else schema
    return {key: _schema_without_nulls(x, keep) for key, x in schema.items() if x is not None or key in keep}
