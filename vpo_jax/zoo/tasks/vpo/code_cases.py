"""Tests that are inputs with their outputs, as LiveCodeBench, APPS, TACO and DeepCoder publish them."""

import base64
import json
import pickletools
import zlib

from vpo_jax.data.fields import convert, field
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Record

MAX_TEST_BYTES = 512 << 20  # one record's private tests, unpacked
_FRAMING_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_TEXT_OPCODES = {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_KINDS = {"stdin": "stdin", "stdin_stdout": "stdin", "functional": "functional", "function_call": "functional"}


class NoTestsError(FieldError):
    """A record that is well formed but has no test, as many of APPS's and TACO's are."""


def read_cases(record: Record, groups: dict[str, object]) -> tuple[list[str], list[list[Json]]]:
    """The function that the tests call, or none; and the tests of each field.

    A field is a list of objects with an input and an output, or one object with a list of each.
    """
    cases = [_listed(group, name) for name, group in groups.items()]
    everything = {place: case for group in cases for place, case in group.items()}
    first, *others = groups
    if not everything:
        raise NoTestsError(first, f"has no test{''.join(f', nor has {name!r}' for name in others)}. Add one.")
    function = _function(record, next(iter(everything.values())))
    kind = None
    for place, case in everything.items():
        key = "type" if case.get("type") else "testtype"
        stated = str(case.get(key) or ("functional" if function else "stdin"))
        if stated not in _KINDS or (kind := kind or _KINDS[stated]) != _KINDS[stated]:
            advice = "Make all of a record's tests 'stdin', or all 'functional'."
            raise FieldError(f"{place}.{key}", f"is {stated!r}. {advice}")
    read = _call if kind == "functional" else _run
    tests = [[read(case, place) for place, case in group.items()] for group in cases]
    if kind == "functional" and not function:
        raise FieldError("metadata.func_name", "(or the tests' 'fn_name') is missing. Name the function to call.")
    return [function] if kind == "functional" else [], tests


def identifier(record: Record, name: str) -> str:
    value = field(record, name, str).strip()
    if not value.isidentifier():
        raise FieldError(name, f"is {value!r}. Give the name of a Python function.")
    return value


def _listed(group: object, name: str) -> dict[str, Json]:
    """Each test, by its place in the record."""
    if not isinstance(group, dict):
        return {f"{name}.{i}": case for i, case in enumerate(convert(group, list[Json], name))}
    inputs, outputs = (field({name: group}, f"{name}.{key}", list) for key in ("inputs", "outputs"))
    if len(inputs) != len(outputs):
        raise NoTestsError(name, f"has {len(inputs)} inputs and {len(outputs)} outputs. Give each input its output.")
    pairs = enumerate(zip(inputs, outputs, strict=True))
    return {f"{name}.{i}": {"input": x, "output": y, "fn_name": group.get("fn_name")} for i, (x, y) in pairs}


def _function(record: Record, case: Record) -> str:
    for holder in (case, record):
        if holder.get("fn_name"):
            return identifier(holder, "fn_name")
        if field(holder, "metadata", dict, {}).get("func_name"):
            return identifier(holder, "metadata.func_name")
    return ""


def _run(case: Record, place: str) -> Json:
    """Standard input and output: text, or a list of lines."""

    def text(value: object, name: str) -> str:
        if not isinstance(value, list):
            return convert(value, str, name)
        return "".join((" ".join(map(str, line)) if isinstance(line, list) else str(line)) + "\n" for line in value)

    return {key: text(case.get(key), f"{place}.{key}") for key in ("input", "output")}


def _call(case: Record, place: str) -> Json:
    """A list of arguments and a result; or JSON text, with one argument on each line."""
    if isinstance(case.get("input"), list) and "output" in case:
        result = case["output"]
        test = {"input": "\n".join(map(json.dumps, case["input"])), "output": json.dumps(result)}
        if isinstance(result, list) and len(result) == 1:  # APPS may wrap a result in a list, and accepts both.
            test["unwrapped"] = json.dumps(result[0])
        return test
    test = {key: convert(case.get(key), str, f"{place}.{key}") for key in ("input", "output")}
    for key, texts in (("input", filter(str.strip, test["input"].split("\n"))), ("output", [test["output"]])):
        try:
            for text in texts:
                json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FieldError(f"{place}.{key}", f"is not JSON ({error}). Write one JSON value a line.") from None
    return test


def unpack(packed: object, name: str) -> object:
    """Tests as a list or an object: also from JSON text, and from base64 of zlib of a pickle of that text."""
    if packed is None or (isinstance(packed, str) and not packed.strip()):
        return []
    if not isinstance(packed, str):
        return packed
    if not packed.lstrip().startswith(("[", "{")):
        try:
            inflater = zlib.decompressobj()
            pickled = inflater.decompress(base64.b64decode(packed), MAX_TEST_BYTES)
            if not inflater.eof:
                raise ValueError(f"it is cut short, or unpacks to more than {MAX_TEST_BYTES:,} bytes")
            packed = _pickled_text(pickled)
        except (ValueError, zlib.error) as error:
            advice = "Give JSON, or base64 of zlib of a pickle of its text."
            raise FieldError(name, f"cannot be read: {error}. {advice}") from None
    return convert(packed, dict if packed.lstrip().startswith("{") else list, name)


def _pickled_text(pickled: bytes) -> str:
    """The one string in a pickle. The opcodes are only listed, never run."""
    text = None
    for opcode, argument, _ in pickletools.genops(pickled):
        if opcode.name in _TEXT_OPCODES and text is None:
            text = str(argument)
        elif opcode.name not in _FRAMING_OPCODES:
            raise ValueError(f"its pickle holds more than a string (opcode {opcode.name})")
    if text is None:
        raise ValueError("its pickle holds no string")
    return text
