"""LiveCodeBench, MBPP and HumanEval records, checked and brought to one form.

A prepared record is plain data:
  prompt: the problem, with the form that an answer must take.
  kind: "stdin" or "functional", whose tests are {"input", "output"}; or "assert", whose tests are Python sources.
  tests: those that give the reward. public_tests: those that may be shown to the policy.
  functions: the names under which tests call the answer.
  stub: HumanEval's opening code, which the answer continues or replaces.
  setup: code that runs before each "assert" test, outside the answer's process.
  solution: a gold answer, or "".
"""

import ast
import base64
import builtins
import json
import pickletools
import re
import sys
import warnings
import zlib

from vpo_jax.data.fields import convert, field, has_field, own_completion, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Record

MAX_TEST_BYTES = 512 << 20  # one record's private tests, unpacked
_FRAMING_OPCODES = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
_TEXT_OPCODES = {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_INERT = re.compile(r"""pass$|print\(|['"]""")  # statements that no assertion depends on
_FENCE = "Put your code in one ```python block."


def prepare_record(record: Record, max_tests: int) -> Record:
    """The prepared form of a record in any of the three formats, with its `max_tests` smallest tests."""
    readers = (
        (_livecodebench, ["question_content", "public_test_cases", "private_test_cases"]),
        (_mbpp, ["test_list"]),
        (_humaneval, ["entry_point", "test", "canonical_solution"]),
        (_mbpp, ["text"]),
    )
    reader = next((reader for reader, keys in readers if any(has_field(record, key) for key in keys)), None)
    if reader is None:
        raise FieldError(
            "question_content",
            "is missing. A code record has 'question_content' and 'public_test_cases' (LiveCodeBench), "
            "'text' and 'test_list' (MBPP), or 'prompt', 'entry_point' and 'test' (HumanEval).",
        )
    prepared = {"public_tests": [], "functions": [], "stub": "", "setup": "", "solution": "", **reader(record)}
    kept = {key: _smallest(prepared[key], max_tests) for key in ("tests", "public_tests")}
    return {**prepared, **kept, **own_completion(record)}


def _smallest(tests: list[str | Json], count: int) -> list[str | Json]:
    """The `count` shortest tests, in the record's order."""
    sizes = [len(test) if isinstance(test, str) else len(test["input"]) + len(test["output"]) for test in tests]
    return [tests[index] for index in sorted(sorted(range(len(tests)), key=sizes.__getitem__)[:count])]


def _livecodebench(record: Record) -> Json:
    question, starter = field(record, "question_content", str), field(record, "starter_code", str, "")
    packed = raw_field(record, "private_test_cases")
    cases = {
        "public_test_cases": field(record, "public_test_cases", list[Json], []),
        "private_test_cases": convert(_unpack(packed), list[Json], "private_test_cases"),
    }
    kinds = {
        convert(case.get("testtype"), str, f"{name}.{i}.testtype"): f"{name}.{i}.testtype"
        for name, group in cases.items()
        for i, case in enumerate(group)
    }
    if not kinds:
        raise FieldError("public_test_cases", "has no test, nor has 'private_test_cases'. Add one.")
    for number, (kind, place) in enumerate(kinds.items()):
        if number or kind not in ("stdin", "functional"):
            raise FieldError(place, f"is {kind!r}. Make all of a record's tests 'stdin', or all 'functional'.")
    public, private = (
        [_case(case, kind, f"{name}.{i}") for i, case in enumerate(group)] for name, group in cases.items()
    )
    functions = [_identifier(record, "metadata.func_name")] if kind == "functional" else []
    form = f"Write the Python function `{functions[0]}`." if functions else "Write a Python program."
    if not functions:
        form += " It reads standard input and prints to standard output."
    if starter:
        form += f" Start from this:\n```python\n{starter.rstrip()}\n```"
    return {
        "prompt": f"{question.strip()}\n\n{form}\n\n{_FENCE}",
        "kind": kind,
        "tests": private or public,
        "public_tests": public,
        "functions": functions,
        "contest_date": str(raw_field(record, "contest_date") or ""),
    }


def _case(case: Record, kind: str, place: str) -> dict[str, str]:
    test = {key: convert(case.get(key), str, f"{place}.{key}") for key in ("input", "output")}
    if kind == "functional":
        for key, texts in (("input", filter(str.strip, test["input"].split("\n"))), ("output", [test["output"]])):
            try:
                for text in texts:
                    json.loads(text)
            except (ValueError, RecursionError) as error:
                raise FieldError(f"{place}.{key}", f"is not JSON ({error}). Write one JSON value a line.") from None
    return test


def _unpack(packed: object) -> object:
    """Private tests as a list or as JSON text, also where they came as base64 of zlib of a pickle of that text."""
    if packed is None or (isinstance(packed, str) and not packed.strip()):
        return []
    if not isinstance(packed, str) or packed.lstrip().startswith("["):
        return packed
    try:
        inflater = zlib.decompressobj()
        pickled = inflater.decompress(base64.b64decode(packed), MAX_TEST_BYTES)
        if not inflater.eof:
            raise ValueError(f"it is cut short, or unpacks to more than {MAX_TEST_BYTES:,} bytes")
        return _pickled_text(pickled)
    except (ValueError, zlib.error) as error:
        raise FieldError(
            "private_test_cases",
            f"cannot be read: {error}. Give a JSON list, or base64 of zlib of a pickle of its text.",
        ) from None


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


def _mbpp(record: Record) -> Json:
    # The sanitized edition has "prompt" and "test_imports" in place of "text" and "test_setup_code".
    text = field(record, "prompt" if has_field(record, "prompt") and not has_field(record, "text") else "text", str)
    tests = [test.strip() for test in field(record, "test_list", list[str])]
    if not tests or not all(tests):
        raise FieldError("test_list", "is empty, or has an empty test. Give one assertion for each test.")
    setup = "\n".join([*field(record, "test_imports", list[str], []), field(record, "test_setup_code", str, "")])
    trees = [_parse(test, f"test_list.{i}") for i, test in enumerate(tests)] + [_parse(setup, "test_setup_code")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    unbound = {node.id for node in nodes if isinstance(node, ast.Name)} - {
        name for node in nodes for name in _binds(node)
    }
    called = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    called = [name for name in dict.fromkeys(called) if name in unbound]
    # An answer must not replace the `set` or `sorted` that a test uses, unless the function asked for has that name.
    functions = [name for name in called if not hasattr(builtins, name)] or called[:1]
    if not functions:
        raise FieldError("test_list", "calls no function of the answer. Write tests such as `assert add(1, 2) == 3`.")
    modules = sorted(
        (unbound - set(functions)) & sys.stdlib_module_names
    )  # Some tests lean on the gold code's imports.
    return {
        "prompt": f"{text.strip()}\n\nYour Python code must pass tests like this one:\n{tests[0]}\n\n{_FENCE}",
        "kind": "assert",
        "tests": tests,
        "public_tests": tests[:1],
        "functions": functions,
        "setup": "".join(f"import {module}\n" for module in modules) + setup,
        "solution": field(record, "code", str, ""),
    }


def _binds(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
            return [name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
    return []


def _humaneval(record: Record) -> Json:
    stub, name = field(record, "prompt", str).rstrip() + "\n", _identifier(record, "entry_point")
    _parse(stub, "prompt")
    test = field(record, "test", str)
    body = _parse(test, "test").body
    check = next((node for node in reversed(body) if isinstance(node, ast.FunctionDef) and node.name == "check"), None)
    if check is None or not check.args.args:
        raise FieldError("test", "does not define `check(candidate)`. Put the assertions in that function.")
    gold = field(record, "canonical_solution", str, "")
    # `check` is renamed, in case the function asked for has that name.
    return {
        "prompt": f"Complete this Python function.\n```python\n{stub.strip()}\n```\n\n{_FENCE}",
        "kind": "assert",
        "tests": [f"def _check({ast.unparse(check.args)}):\n{part}\n_check({name})" for part in _split(check, name)],
        "functions": [name],
        "stub": stub,
        "setup": stub + "\n".join(ast.unparse(node) for node in body if node is not check),
        "solution": stub + gold if gold else "",
    }


def _split(check: ast.FunctionDef, name: str) -> list[str]:
    """Bodies for `check`: one for each assertion if they stand alone, or else the whole."""
    imports = [node for node in check.body if isinstance(node, ast.Import | ast.ImportFrom)]
    answer = {name, check.args.args[0].arg}
    parts: list[list[ast.stmt]] = []
    for statement in check.body:
        nodes = list(ast.walk(statement))
        uses_answer = any(isinstance(node, ast.Name) and node.id in answer for node in nodes)
        is_assertion = isinstance(statement, ast.Assert) and not any(isinstance(node, ast.NamedExpr) for node in nodes)
        is_inert = _INERT.match(ast.unparse(statement)) and not uses_answer
        if not (is_assertion or is_inert or statement in imports):
            parts = []
            break
        if uses_answer:  # `assert True` would be a dimension that every answer wins.
            parts.append([*imports, statement])
    return [_indented(part) for part in parts or [check.body]]


def _indented(body: list[ast.stmt]) -> str:
    """Statements as a function's body. Indenting their text would change multi-line strings."""
    return ast.unparse(ast.If(ast.Constant(True), body, [])).partition("\n")[2]


def _identifier(record: Record, name: str) -> str:
    value = field(record, name, str).strip()
    if not value.isidentifier():
        raise FieldError(name, f"is {value!r}. Give the name of a Python function.")
    return value


def _parse(source: str, name: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Old tests spell regular expressions with bad escapes.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FieldError(name, f"is not valid Python ({error}). Fix it, or remove the record.") from None
