"""reasoning-gym's scorers, inside the sandbox.

Some pass the answer to `eval`, directly or through SymPy, in the process that holds the right answer and reports the
score. The sandbox protects the host. To protect the score, their `eval` here takes nothing but formulas and literals.
"""

import ast
import base64
import importlib
import importlib.util
import pickle
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vpo_jax.types import Value

_PACKAGE = "reasoning_gym"
_FORMULA = (ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.Call, ast.Name, ast.keyword)
_SIGNS = (ast.operator, ast.unaryop, ast.Load)
_FUNCTIONS = ("abs", "cbrt", "pow", "root", "sqrt")  # those that are not classes of SymPy's
_UNSOLVED = ("Integral",)  # It would restate the question.
_datasets: dict[str, "Value"] = {}


def load(wanted: bytes) -> None:
    """Makes the data sets, from a pickled {name: (module, settings)}."""
    for name, (module, settings) in pickle.loads(wanted).items():
        # The packages' own __init__ files would import every data set, and with some of them matplotlib.
        for package in (_PACKAGE, ".".join(module.split(".")[:2])):
            if package not in sys.modules and (spec := importlib.util.find_spec(package)):
                sys.modules[package] = importlib.util.module_from_spec(spec)
        importlib.import_module(module)
        _datasets[name] = sys.modules[f"{_PACKAGE}.factory"].create_dataset(name, seed=0, size=1, **settings)
    for name, loaded in sys.modules.items():
        if name.startswith(f"{_PACKAGE}.") or name == "sympy.parsing.sympy_parser":
            vars(loaded)["eval"] = _evaluate


def score(answer: str, pickled_entry: str) -> float:
    entry = pickle.loads(base64.b64decode(pickled_entry))
    return float(_datasets[entry["metadata"]["source_dataset"]].score_answer(answer, entry))


def _evaluate(source: str, *scopes: Mapping[str, object]) -> object:
    """`eval` for an expression without attributes, whose names are all SymPy's own symbols and functions."""
    names = {name: value for scope in scopes for name, value in scope.items()}
    tree = ast.parse(source.strip(), mode="eval")
    for node in ast.walk(tree):
        if not isinstance(node, _FORMULA + _SIGNS) or (isinstance(node, ast.Name) and not _is_formula(node.id, names)):
            raise ValueError("the answer is no formula")
    return eval(compile(tree, "<answer>", "eval"), {**names, "__builtins__": {}})


def _is_formula(name: str, names: Mapping[str, object]) -> bool:
    if name not in names or name in _UNSOLVED:
        return False
    kind = value if isinstance(value := names[name], type) else type(value)
    return name in _FUNCTIONS or issubclass(kind, sys.modules["sympy"].Basic)
