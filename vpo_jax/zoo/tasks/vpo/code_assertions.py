"""Tests that are Python code, as MBPP, HumanEval and EvalPlus publish them. Nothing is run here."""

import ast
import builtins
import itertools
import re
import sys
import warnings

from vpo_jax.errors import FieldError
from vpo_jax.types import Json

_INERT = re.compile(r"""pass$|print\(|['"]""")  # statements that no assertion depends on
_AGAINST_REFERENCE = """\
import copy, math
reference = {{}}
exec({gold!r}, reference)
def close(got, wanted):
    if isinstance(wanted, (list, tuple)) and type(got) is type(wanted):
        return len(got) == len(wanted) and all(map(close, got, wanted))
    return got == wanted or isinstance(wanted, float) and math.isclose(got, wanted, rel_tol=1e-7, abs_tol={atol!r})
for arguments in eval({inputs!r}, vars(math)):
    got = {name}(*arguments)
    assert {verdict}
"""


def read_assertions(tests: list[str], name: str, setup: str, further: str = "") -> Json:
    """The prepared fields for a list of tests from the field `name`. `further` is MBPP+'s script of stricter ones."""
    if not tests or not all(tests):
        raise FieldError(name, "is empty, or has an empty test. Give one assertion for each test.")
    trees = [parse(test, f"{name}.{i}") for i, test in enumerate(tests)]
    setup_tree = parse(setup, "test_setup_code")
    nodes = [node for tree in (*trees, setup_tree) for node in ast.walk(tree)]
    unbound = _unbound(nodes)
    called = [node.func.id for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    called = [each for each in dict.fromkeys(called) if each in unbound]
    classes = sorted(each for each in unbound - {*called} if each[0].isupper())
    # An answer must not replace the `set` or `sorted` that a test uses, unless the function asked for has that name.
    functions = [each for each in (*called, *classes) if not hasattr(builtins, each)] or called[:1]
    if not functions:
        raise FieldError(name, "calls no function of the answer. Write tests such as `assert add(1, 2) == 3`.")
    caught = [node.type for node in nodes if isinstance(node, ast.ExceptHandler) and node.type]
    errors = {node.id for tree in caught for node in ast.walk(tree) if isinstance(node, ast.Name)}
    errors |= {each for each in classes if each.endswith(("Error", "Exception"))}
    modules = sorted((unbound - {*functions}) & sys.stdlib_module_names)  # Some tests lean on the gold code's imports.
    return {
        "kind": "assert",
        "tests": _in_sequence(tests, trees) if _share_state(trees, setup_tree) else tests,
        "further": [_script(further, functions[0])] if further else [],
        "functions": functions,
        "errors": sorted(errors.intersection(functions)),
        "setup": "".join(f"import {module}\n" for module in modules) + setup,
    }


def read_check(test: str, name: str, entry_point: str) -> Json:
    """The prepared fields for HumanEval's kind of test: code, from the field `name`, that defines `check`."""
    body = parse(test, name).body
    check = _find_check(body)
    if check is None:
        raise FieldError(name, "does not define `check(candidate)`. Put the assertions in that function.")
    # `check` is renamed, in case the function asked for has that name.
    opening = f"def _check({ast.unparse(check.args)}):"
    return {
        "kind": "assert",
        "tests": [f"{opening}\n{part}\n_check({entry_point})" for part in _split(check, entry_point)],
        "functions": [entry_point.partition("(")[0]],  # LeetCode's are like Solution().twoSum.
        "setup": "\n".join(ast.unparse(node) for node in body if node is not check and not _calls_check(node)),
    }


def against_reference(gold: str, name: str, inputs: list[object], atol: float) -> str:
    """A test that the answer gives what the gold solution does for EvalPlus's inputs, which come without outputs."""
    verdict = f"close(got, reference[{name!r}](*copy.deepcopy(arguments)))"
    if name == "find_zero":  # Any root of the polynomial is right.
        verdict = f"abs(reference['poly'](*arguments, got)) <= {atol!r}"
    return _AGAINST_REFERENCE.format(gold=gold, name=name, inputs=repr(inputs), atol=atol or 1e-6, verdict=verdict)


def parse(source: str, name: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Old tests spell regular expressions with bad escapes.
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FieldError(name, f"is not valid Python ({error}). Fix it, or remove the record.") from None


def _unbound(nodes: list[ast.AST]) -> set[str]:
    bound = {name for node in nodes for name in _binds(node)}
    return {node.id for node in nodes if isinstance(node, ast.Name)} - bound


def _binds(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
            return [name]
        case ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.alias():
            return [node.asname or node.name.partition(".")[0]]
    return []


def _share_state(trees: list[ast.Module], setup: ast.Module) -> bool:
    """Whether a test uses a name that only another one defines."""
    bound = {name for tree in trees for node in ast.walk(tree) for name in _binds(node)}
    return any(bound & _unbound([*ast.walk(tree), *ast.walk(setup)]) - {*vars(builtins)} for tree in trees)


def _in_sequence(tests: list[str], trees: list[ast.Module]) -> list[str]:
    """For steps of one scenario: each step that asserts something, with all that come before it."""
    asserts = [any(isinstance(node, ast.Assert) for node in ast.walk(tree)) for tree in trees[:-1]]
    return list(itertools.compress(itertools.accumulate(tests, "{}\n{}".format), [*asserts, True]))


def _script(source: str, function: str) -> str:
    """Test code that runs by itself. Some editions call the answer `candidate`, or only define `check`."""
    body = parse(source, "test").body
    unstarted = _find_check(body) and not any(map(_calls_check, body))
    return f"candidate = _answer = {function}\n{source}" + ("\ncheck(_answer)" if unstarted else "")


def _find_check(body: list[ast.stmt]) -> ast.FunctionDef | None:
    functions = (node for node in reversed(body) if isinstance(node, ast.FunctionDef) and node.args.args)
    return next((node for node in functions if node.name == "check"), None)


def _calls_check(statement: ast.stmt) -> bool:
    calls = (node.func for node in ast.walk(statement) if isinstance(node, ast.Call))
    is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
    return not is_definition and any(isinstance(name, ast.Name) and name.id == "check" for name in calls)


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
