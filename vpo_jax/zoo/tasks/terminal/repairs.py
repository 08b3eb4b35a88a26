"""Small repair problems: a Python module with two functions, of which one has a wrong line."""

import dataclasses
import functools
import random
import shlex
from collections.abc import Callable
from typing import NamedTuple

from vpo_jax.tasks.base import in_split
from vpo_jax.types import Record, Split, Value
from vpo_jax.zoo.tasks.terminal.problem import Problem

_MODULES = ("helpers", "utils", "toolbox", "common", "basics", "core", "support", "library")
_WORDS = ("ant", "Bread", "cloud", "do", "Elm", "forest", "gap", "Harbour", "ink", "jungle", "kitchens", "lighthouse")
_SHOWN, _HIDDEN = 3, 8  # cases for each function


class _Function(NamedTuple):
    """`{k}` stands for a constant from 2 to 9."""

    head: str
    purpose: str
    body: str
    slips: tuple[tuple[str, str], ...]  # a right piece of the body, and a wrong one for it
    argument: Callable[[random.Random], object]

    @property
    def name(self) -> str:
        return self.head.partition("(")[0]

    def source(self, k: int, slip: tuple[str, str] = ("", "")) -> str:
        lines = [f'"""{self.purpose}"""', *self.body.replace(*slip, 1).splitlines()]
        return "\n    ".join([f"def {self.head}:", *lines]).replace("{k}", str(k)) + "\n"


def _number(rng: random.Random) -> int:
    return rng.randint(-5, 30)


def _numbers(rng: random.Random) -> list[int]:
    return [rng.randint(-3, 12) for _ in range(rng.randint(3, 7))]


def _sentence(rng: random.Random) -> str:
    return " ".join(rng.sample(_WORDS, rng.randint(2, 5)))


_FUNCTIONS = (
    _Function(
        "clamp(x)",
        "The number from 0 to {k} that is nearest to x.",
        "return max(0, min(x, {k}))",
        (("max(0", "max(1"), ("min(x", "max(x"), ("max(0", "min(0")),
        _number,
    ),
    _Function(
        "boxes(items)",
        "How many boxes of {k} hold all the items.",
        "return (items + {k} - 1) // {k}",
        ((" - 1", ""), ("- 1", "+ 1"), ("//", "%")),
        lambda rng: rng.randint(0, 40),
    ),
    _Function(
        "sum_of_multiples(n)",
        "The sum of the multiples of {k} from 0 to n, both included.",
        "total = 0\nfor i in range(0, n + 1, {k}):\n    total += i\nreturn total",
        (("n + 1", "n"), ("+= i", "= i"), ("total = 0", "total = 1"), ("range(0", "range(1")),
        lambda rng: rng.randint(0, 30),
    ),
    _Function(
        "fare(distance)",
        "A ride costs {k}, and 2 more for each kilometre after the first three.",
        "extra = max(distance - 3, 0)\nreturn {k} + 2 * extra",
        (("max(", "min("), ("- 3", "- 2"), ("2 * extra", "extra"), ("{k} +", "{k} *")),
        lambda rng: rng.randint(0, 12),
    ),
    _Function(
        "count_large(values)",
        "How many of the values are {k} or more.",
        "count = 0\nfor value in values:\n    if value >= {k}:\n        count += 1\nreturn count",
        ((">=", ">"), (">=", "<="), ("+= 1", "+= value"), ("in values", "in values[1:]")),
        _numbers,
    ),
    _Function(
        "running_totals(values)",
        "The total after each value, starting from {k}.",
        "total, totals = {k}, []\nfor value in values:\n    total += value\n    totals.append(total)\nreturn totals",
        (("+= value", "-= value"), ("append(total)", "append(value)"), ("= {k},", "= 0,")),
        _numbers,
    ),
    _Function(
        "nearest(values)",
        "The first of the values that are nearest to {k}.",
        "return min(values, key=lambda value: abs(value - {k}))",
        (("min(", "max("), ("abs(value - {k})", "value - {k}"), ("value - ", "value + ")),
        _numbers,
    ),
    _Function(
        "remainders(values)",
        "The distinct remainders of the values modulo {k}, smallest first.",
        "found = set(value % {k} for value in values)\nreturn sorted(found)",
        (("set(", "list("), ("%", "//"), ("sorted(found)", "sorted(found, reverse=True)")),
        _numbers,
    ),
    _Function(
        "long_words(text)",
        "The words of more than {k} letters, in lower case.",
        "words = text.lower().split()\nreturn [word for word in words if len(word) > {k}]",
        ((".lower()", ""), ("> {k}", ">= {k}"), ("> {k}", "< {k}"), (".lower()", ".upper()")),
        _sentence,
    ),
    _Function(
        "abbreviate(text)",
        "The first {k} letters of each word, joined by dashes.",
        'parts = [word[:{k}] for word in text.split()]\nreturn "-".join(parts)',
        (("[:{k}]", "[{k}:]"), ("[:{k}]", "[1:{k}]"), ('"-"', '"_"')),
        _sentence,
    ),
    _Function(
        "rotate(text)",
        "The text with its first {k} characters moved to the end.",
        "return text[{k}:] + text[:{k}]",
        (("text[{k}:] + text[:{k}]", "text[:{k}] + text[{k}:]"), ("[:{k}]", "[:-{k}]"), (" + text[:{k}]", "")),
        _sentence,
    ),
    _Function(
        "digits(n)",
        "The digits of a positive n in base {k}, the most significant first.",
        "found = []\nwhile n > 0:\n    found.append(n % {k})\n    n //= {k}\nreturn found[::-1]",
        (("found[::-1]", "found"), ("n > 0", "n > 1"), ("n % {k}", "n // {k}")),
        lambda rng: rng.randint(1, 200),
    ),
)

_TESTS = """\
import sys

from {module} import {names}

CASES = [
{cases}]

failed = 0
for function, argument, expected in CASES:
    if (result := function(argument)) != expected:
        failed += 1
        print(f"{{function.__name__}}({{argument!r}}) gave {{result!r}}, and should give {{expected!r}}")
print(f"{{len(CASES) - failed}} of {{len(CASES)}} tests pass")
sys.exit(failed > 0)
"""


def draw_records(split: Split, count: int) -> list[Record]:
    """A wrong function, which is a slip and a constant, belongs to one split."""
    rng = random.Random(split)
    faults = [(x, k, slip) for x in _FUNCTIONS for slip in x.slips for k in range(2, 10)]
    faults = [(x, k, slip) for x, k, slip in faults if in_split(x.source(k, slip), split)]
    records: list[Record] = []
    while len(records) < count:
        if problem := _draw(rng, *rng.choice(faults)):
            records.append(dataclasses.asdict(problem))
    return records


def _draw(rng: random.Random, broken: _Function, k: int, slip: tuple[str, str]) -> Problem | None:
    """None unless both a shown case and a hidden one bring out the fault."""
    other = rng.choice([function for function in _FUNCTIONS if function is not broken])
    right = dict(rng.sample([(broken, broken.source(k)), (other, other.source(rng.randint(2, 9)))], 2))
    wrong = right | {broken: broken.source(k, slip)}
    shown, hidden = ([(x, x.argument(rng)) for x in right for _ in range(count)] for count in (_SHOWN, _HIDDEN))

    def failures(cases: list[tuple[_Function, object]]) -> list[object]:
        return [x for function, x in cases if _compiled(right[function])(x) != _compiled(wrong[function])(x)]

    if not failures(shown) or not failures([case for case in hidden if case not in shown]):
        return None
    module, names, source = rng.choice(_MODULES), ", ".join(x.name for x in right), "\n\n".join(wrong.values())
    lines = zip(source.splitlines(), "\n\n".join(right.values()).splitlines(), strict=True)
    number, repaired = next((i, good) for i, (bad, good) in enumerate(lines, 1) if bad != good)
    edit = f"{number}c\\{repaired}"
    cases = "".join(f"    ({function.name}, {x!r}, {_compiled(right[function])(x)!r}),\n" for function, x in shown)
    calls = ", ".join(f"{function.name}({x!r})" for function, x in shown + hidden)
    return Problem(
        instruction=f"In {module}.py, {broken.name}({failures(shown)[0]!r}) gives a wrong result. Repair the function.",
        files={f"{module}.py": source, f"test_{module}.py": _TESTS.format(module=module, names=names, cases=cases)},
        check=f"python test_{module}.py",
        # The hidden test only prints its results. They are compared outside, so the agent's code cannot fake a pass.
        hidden={"test_hidden.py": f"from {module} import {names}\n\nprint([{calls}])\n"},
        test="python test_hidden.py",
        expect=repr([_compiled(right[function])(x) for function, x in shown + hidden]),
        solution=(f"cat {module}.py", f"sed -i {shlex.quote(edit)} {module}.py"),
    )


@functools.cache
def _compiled(source: str) -> Value:
    """One of this file's own functions."""
    defined: dict[str, object] = {}
    exec(source, {}, defined)
    return defined.popitem()[1]
