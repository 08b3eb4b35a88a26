"""Code records in their published formats, checked and brought to one form.

A prepared record is plain data:
  prompt: the problem, with the form that an answer must take: text, or chat messages.
  kind: "stdin" or "functional", whose tests are {"input", "output"}; or "assert", whose tests are Python sources.
  tests: those that give the reward. public_tests: those that may be shown to the policy.
  functions: the names under which tests use the answer. errors: those of them that are exception classes.
  stub: HumanEval's opening code, which the answer continues or replaces.
  setup: code that runs before each "assert" test, outside the answer's process.
  solution: a gold answer, or "".
"""

import re
import sys

from vpo_jax.data.fields import convert, field, find_key, has_field, own_completion, prompt_field, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Message, Record
from vpo_jax.zoo.tasks.question import reword
from vpo_jax.zoo.tasks.vpo.code_assertions import against_reference, parse, read_assertions, read_check
from vpo_jax.zoo.tasks.vpo.code_cases import identifier, read_cases, unpack

_FENCE = "Put your code in one ```python block."
_VERL_TESTS = "reward_model.ground_truth"
_ENTRY_POINT = re.compile(r"\w+(?:\(\)\.\w+)?")


def prepare_record(record: Record, max_tests: int) -> Record:
    """The prepared form of a record in any of the formats, with its `max_tests` smallest tests."""
    readers = (
        (_livecodebench, ["question_content", "public_test_cases", "private_test_cases"]),
        (_mbpp, ["test_list"]),
        (_verl, ["reward_model", _VERL_TESTS]),
        (_humaneval, ["entry_point", "test", "canonical_solution"]),
        (_contest, ["input_output", "tests", "question", "problem"]),
        (_mbpp, ["text"]),
    )
    reader = next((reader for reader, keys in readers if any(has_field(record, key) for key in keys)), None)
    if reader is None:
        raise FieldError(
            "question_content",
            "is missing. A code record has 'question_content' and 'public_test_cases' (LiveCodeBench), "
            "'text' and 'test_list' (MBPP), 'prompt', 'entry_point' and 'test' (HumanEval), 'question' and "
            "'input_output' (APPS, TACO), 'problem' and 'tests' (DeepCoder), or 'prompt' and 'reward_model' (veRL).",
        )
    limit = sys.get_int_max_str_digits()
    sys.set_int_max_str_digits(0)  # Tests in APPS and MBPP+ hold integers of thousands of digits.
    try:
        prepared = {"public_tests": [], "errors": [], "stub": "", "setup": "", "solution": "", **reader(record)}
    finally:
        sys.set_int_max_str_digits(limit)
    further = prepared.pop("further", [])  # the largest test, and the one that matters most
    kept = {
        "tests": _smallest(prepared["tests"], max_tests - len(further)) + further,
        "public_tests": _smallest(prepared["public_tests"], max_tests),
    }
    return {**prepared, **kept, **own_completion(record)}


def _smallest(tests: list[str | Json], count: int) -> list[str | Json]:
    """The `count` shortest tests, in the record's order."""
    sizes = [len(test) if isinstance(test, str) else len(test["input"]) + len(test["output"]) for test in tests]
    return [tests[index] for index in sorted(sorted(range(len(tests)), key=sizes.__getitem__)[:count])]


def _livecodebench(record: Record) -> Json:
    question = prompt_field(record, "question_content")
    groups = {name: unpack(raw_field(record, name), name) for name in ("public_test_cases", "private_test_cases")}
    functions, (public, private) = read_cases(record, groups)
    prepared = _from_cases(functions, private or public)
    date = str(raw_field(record, "contest_date") or "")
    return {**prepared, "prompt": _pose(record, question, prepared), "public_tests": public, "contest_date": date}


def _contest(record: Record) -> Json:
    """APPS and TACO, and DeepCoder."""
    question = prompt_field(record, "problem" if has_field(record, "problem") else "question")
    is_deepcoder = find_key(record, "tests") in record and not has_field(record, "input_output")
    name = find_key(record, "tests" if is_deepcoder else "input_output")
    if name not in record:
        raise FieldError(name, "(or 'tests') is missing. Add the tests, as in {'inputs': [...], 'outputs': [...]}.")
    prepared = _any_tests(record, record[name], name)
    solution = next(iter(field(record, "solutions", list[str], [])), "")
    return {**prepared, "prompt": _pose(record, question, prepared), "solution": solution}


def _verl(record: Record) -> Json:
    """Its prompt is complete, and its tests are in the form of whichever data set they came from."""
    given = raw_field(record, _VERL_TESTS) or raw_field(field(record, "reward_model", dict, {}), "ground_truth")
    if given is None:
        raise FieldError(_VERL_TESTS, "is missing. Put the tests there.")
    return {**_any_tests(record, given, _VERL_TESTS), "prompt": prompt_field(record, "prompt")}


def _any_tests(record: Record, given: object, name: str) -> Json:
    """Inputs with outputs, a list of assertions, or a script."""
    is_code = isinstance(given, str) and re.match(r"\s*[^\s\[{]", given) and re.search(r"\bassert[ (]", given)
    tests = {"functional": given} if is_code else unpack(given, name)
    if isinstance(tests, list) and tests and isinstance(tests[0], str):
        tests = {"assert_case": tests}
    if isinstance(tests, dict):
        inner = {name: tests}
        if tests.get("assert_case"):
            return read_assertions([x.strip() for x in field(inner, f"{name}.assert_case", list[str])], name, "")
        if tests.get("functional"):
            return read_assertions([convert(tests["functional"], str, name)], name, "")
        if tests.get("test_code"):
            prepared = read_check(field(inner, f"{name}.test_code", str), name, _entry_point(inner, f"{name}."))
            stub = field(inner, f"{name}.import_prefix", str, "") + "\n"
            return {**prepared, "stub": stub, "setup": stub + prepared["setup"]}
    functions, (cases,) = read_cases(record, {name: tests or []})
    return _from_cases(functions, cases)


def _from_cases(functions: list[str], tests: list[Json]) -> Json:
    return {"kind": "functional" if functions else "stdin", "tests": tests, "functions": functions}


def _pose(record: Record, question: str | list[Message], prepared: Record) -> str | list[Message]:
    form = "Write a Python program. It reads standard input and prints to standard output."
    if prepared["functions"]:
        form = f"Write the Python function `{prepared['functions'][0]}`."
    if starter := field(record, "starter_code", str, ""):
        form += f" Start from this:\n```python\n{starter.rstrip()}\n```"
    return reword(question, lambda text: f"{text.strip()}\n\n{form}\n\n{_FENCE}")


def _mbpp(record: Record) -> Json:
    # The sanitized edition has "prompt" and "test_imports" in place of "text" and "test_setup_code".
    question = prompt_field(
        record, "prompt" if has_field(record, "prompt") and not has_field(record, "text") else "text"
    )
    tests = [test.strip() for test in field(record, "test_list", list[str])]
    setup = "\n".join([*field(record, "test_imports", list[str], []), field(record, "test_setup_code", str, "")])
    prepared = read_assertions(tests, "test_list", setup, field(record, "test", str, ""))
    shown = prepared["tests"][0]
    request = f"Your Python code must pass tests like this one:\n{shown}\n\n{_FENCE}"
    return {
        **prepared,
        "prompt": reword(question, lambda text: f"{text.strip()}\n\n{request}"),
        "public_tests": [shown],
        "solution": field(record, "code", str, ""),
    }


def _humaneval(record: Record) -> Json:
    if has_field(record, "plus_input") and not has_field(record, "test"):
        advice = "This edition of MBPP+ has lost the types of its inputs. Pass --data=evalplus/mbppplus:test."
        raise FieldError("test", f"is missing. {advice}")
    stub, name = field(record, "prompt", str).rstrip() + "\n", _entry_point(record)
    parse(stub, "prompt")
    prepared = read_check(field(record, "test", str), "test", name)
    gold = field(record, "canonical_solution", str, "")
    if more := has_field(record, "plus_input") and field(record, "plus_input", list):
        inputs, atol = field(record, "base_input", list, []) + more, field(record, "atol", float, 0.0)
        prepared["further"] = [against_reference(stub + field(record, "canonical_solution", str), name, inputs, atol)]
    return {
        **prepared,
        "prompt": f"Complete this Python function.\n```python\n{stub.strip()}\n```\n\n{_FENCE}",
        "stub": stub,
        "setup": stub + prepared["setup"],
        "solution": stub + gold if gold else "",
    }


def _entry_point(record: Record, parent: str = "") -> str:
    name = f"{parent}entry_point"
    value = field(record, name, str).strip()
    return value if "." in value and _ENTRY_POINT.fullmatch(value) else identifier(record, name)
