"""Tool calls as models write them: read out of a reply, and written into one.

transformers' `parse_response` needs a response template, which these models do not ship, and gives up on a whole reply
at one malformed call. In training that call has to be answered, and its neighbours run.
"""

import ast
import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from vpo_jax.tasks.parsing import unquoted
from vpo_jax.types import Json, Value

# JSON within <tool_call> tags (Qwen2, Qwen3, SmolLM), bare JSON (Llama 3), or tags for each argument (Qwen3.5).
CallFormat = Literal["hermes", "json", "xml"]
CALL_FORMAT = "__call_format__"  # A record that has this key is posed with the model's format under it.

_OPEN, _CLOSE, _PYTHON_TAG = "<tool_call>", "</tool_call>", "<|python_tag|>"
_SPACE, _SEPARATOR = re.compile(r"\s*"), re.compile(r"[\s;,]*")
_BETWEEN_CALLS = re.compile(rf"{_CLOSE}\s*(?={_OPEN})")
_ARGUMENTS = re.compile(r'"(?:parameters|arguments)"\s*:')
_FUNCTION, _FUNCTION_END = re.compile(r"<function=([^>\n]+)>"), re.compile(r"\s*</function>")
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>")
_PARAMETER_TAG = re.compile(r"<parameter=|(?P<closes></parameter>)(?=(?P<last>\s*(?:<parameter=|</function>))|)")
_PYTHON_VALUE = re.compile(r"\s*(?:[\[{]|(?:True|False|None)\s*$)")  # as some of Qwen's templates write values
_TYPES = {
    **{"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)},
    **{"array": (list,), "object": (dict,), "null": (type(None),)},
}


class Call(NamedTuple):
    name: str
    arguments: Json
    problem: str = ""  # why it is malformed, if it is


def read_calls(text: str, form: CallFormat, tools: Sequence[Json] = ()) -> tuple[str, list[Call]]:
    """A reply's text less its well-formed calls, and all its calls. Never raises. Take its reasoning off first."""
    kept, calls, position = [], [], 0
    for start, end, found in _bare_calls(text) if form == "json" else _tagged_calls(text, form, tools):
        calls += found
        if not found[0].problem:
            kept.append(text[position:start])
            position = end
    return "".join([*kept, text[position:]]), calls


def before_calls(text: str, form: CallFormat) -> str:
    """The start of an unfinished reply that cannot turn out to be part of a call."""
    if form == "json":
        start = text.lstrip()
        return "" if start.startswith(("{", _PYTHON_TAG)) or _PYTHON_TAG.startswith(start) else text
    text = text.partition(_OPEN)[0]
    return next((text[:-size] for size in range(1, len(_OPEN)) if text.endswith(_OPEN[:size])), text)


def write_calls(content: str, calls: Sequence[Json], form: CallFormat) -> str:
    """An assistant message's content and `tool_calls`, as a model of this format writes them."""
    written = [_write(call.get("function", call), form) for call in calls]
    if form == "json":
        return "; ".join(written) or content  # There is no place for text beside a call.
    return ("\n\n" if form == "xml" else "\n").join(filter(None, [content, "\n".join(written)]))


def _write(function: Json, form: CallFormat) -> str:
    name, arguments = function["name"], function.get("arguments") or {}
    if form == "json":
        return _dumps({"name": name, "parameters": arguments})
    if form == "hermes" or not isinstance(arguments, dict):
        return f"{_OPEN}\n{_dumps({'name': name, 'arguments': arguments})}\n{_CLOSE}"
    values = {key: _dumps(x) if isinstance(x, dict | list | tuple) else x for key, x in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{x}\n</parameter>\n" for key, x in values.items())
    return f"{_OPEN}\n<function={name}>\n{parameters}</function>\n{_CLOSE}"


def _tagged_calls(text: str, form: CallFormat, tools: Sequence[Json]) -> Iterator[tuple[int, int, list[Call]]]:
    """Each pair of tags, with its span. The body is read first, since an argument may spell out the closing tag.

    A tag that is quoted, or lies in code, opens no call.
    """
    end, plain = 0, unquoted(text)
    while text.startswith(_OPEN, start := _skip(_SPACE, text, end)) or (start := plain.find(_OPEN, end)) >= 0:
        end = start + len(_OPEN)
        try:
            body = _skip(_SPACE, text, end)
            calls, after = _read_xml(text, body, tools) if form == "xml" else _read_json(text, body)
            if not text.startswith(_CLOSE, after := _skip(_SPACE, text, after)):
                raise ValueError(f"{_CLOSE} must follow the call")
            end = after + len(_CLOSE)
        except (ValueError, RecursionError) as error:
            calls, limit = [_malformed(error)], plain.find(_OPEN, end)
            # An argument that was left open seems to hold all the calls that follow.
            if form == "xml" and (gap := _BETWEEN_CALLS.search(text, end, len(text) if limit < 0 else limit)):
                end = gap.end()
        yield start, end, calls


def _bare_calls(text: str) -> Iterator[tuple[int, int, list[Call]]]:
    """The whole reply is calls, or none of it is. JSON that has no arguments is an answer."""
    start, position = 0, _skip(_SPACE, text, 0)
    if text.startswith(_PYTHON_TAG, position):
        position = _skip(_SPACE, text, position + len(_PYTHON_TAG))
    elif not (text.startswith("{", position) and _ARGUMENTS.search(text)):
        return
    while not start or text.startswith("{", position):
        try:
            calls, position = _read_json(text, position)
        except (ValueError, RecursionError) as error:
            yield start, len(text), [_malformed(error)]
            return
        yield start, (position := _skip(_SEPARATOR, text, position)), calls
        start = position


def _read_json(text: str, start: int) -> tuple[list[Call], int]:
    """One call, or a list of them, as SmolLM2 writes."""
    value, end = json.JSONDecoder().raw_decode(text, start)
    calls = []
    for item in value if isinstance(value, list) and value else [value]:
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise ValueError('a call is a JSON object with a "name"')
        if not isinstance(arguments := item.get("arguments", item.get("parameters", {})), dict):
            raise ValueError("the arguments must be a JSON object")
        calls.append(_checked(Call(item["name"], arguments)))
    return calls, end


def _read_xml(text: str, start: int, tools: Sequence[Json]) -> tuple[list[Call], int]:
    if not (function := _FUNCTION.match(text, start)):
        raise ValueError("a call starts with <function=NAME>")
    schemas = (tool.get("function", tool) for tool in tools)
    schema: Json = next((x for x in schemas if x["name"] == function[1]), {})
    properties, arguments, end = _entry(_entry(schema, "parameters"), "properties"), {}, function.end()
    while (parameter := _PARAMETER.match(text, end)) and (tag := _parameter_end(text, parameter.end())):
        value = text[parameter.end() : tag.start()].removeprefix("\n").removesuffix("\n")
        arguments[parameter[1]], end = _typed(value, _entry(properties, parameter[1])), tag.end()
    if not (closing := _FUNCTION_END.match(text, end)):
        raise ValueError("each argument is <parameter=NAME>VALUE</parameter>, and </function> follows the last")
    return [_checked(Call(function[1], arguments))], closing.end()


def _parameter_end(text: str, start: int) -> re.Match[str] | None:
    """The tag that closes a value. Nothing in a value is escaped, so it may spell out such tags, even a whole call.

    The right one has the next argument or the function's end after it, and is laid out as the opening tag is.
    """
    first, depth = None, 0
    for tag in _PARAMETER_TAG.finditer(text, start):
        if tag["last"]:
            if not depth and (text[start] != "\n" or text[tag.start() - 1] == "\n"):
                return tag
            first = first or tag
        depth = max(depth - 1, 0) if tag["closes"] else depth + 1
    return first


def _typed(text: str, schema: Value) -> Value:
    """These values have no quotes, so only the schema tells the text "1" from the number.

    Where the schema allows both, as for `str | list[str]`, a value is text only if it spells nothing else that fits.
    """
    value: Value = text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        try:
            spelt = json.loads(text)
        except ValueError:
            spelt = ast.literal_eval(text.strip()) if _PYTHON_VALUE.match(text) else text
        value = json.loads(json.dumps(spelt, allow_nan=False))
    return text if _fits(text, schema) and (isinstance(value, str) or not _fits(value, schema)) else value


def _fits(value: Value, schema: Value) -> bool:
    """Whether a value has the types that a JSON schema names. What is not understood of a schema allows anything."""
    if not isinstance(schema, dict) or (value is None and schema.get("nullable")):
        return True
    options, kinds = _listed(schema.get("anyOf") or schema.get("oneOf")), _listed(schema.get("type"))
    if options and not any(_fits(value, option) for option in options):
        return False
    if kinds and not any(type(value) in _TYPES.get(str(kind), (type(value),)) for kind in kinds):
        return False
    if isinstance(value, list):
        return all(_fits(item, schema.get("items")) for item in value)
    if isinstance(value, dict):
        properties, others = schema.get("properties"), schema.get("additionalProperties")
        return all(_fits(item, _entry(properties, key) or others) for key, item in value.items())
    return "enum" not in schema or value in _listed(schema["enum"])


def _listed(value: Value) -> list[Value]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _entry(schema: Value, key: str) -> Value:
    return schema.get(key) if isinstance(schema, dict) else None


def _checked(call: Call) -> Call:
    try:
        json.dumps(call, ensure_ascii=False, allow_nan=False).encode()
    except ValueError:
        raise ValueError("it holds a number that is not finite, or half of a character") from None
    return call


def _malformed(error: Exception) -> Call:
    return Call(
        "", {}, f"its JSON is not valid ({error.msg})" if isinstance(error, json.JSONDecodeError) else str(error)
    )


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := pattern.match(text, start)) else start


def _dumps(value: Value) -> str:
    return json.dumps(value, ensure_ascii=False)
