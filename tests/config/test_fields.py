"""The one reader of option text, as flags, methods and tasks use it."""

import dataclasses
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest

from vpo_jax.config.fields import Count, Kind, Share, literal, named_texts, parse, parse_task_option
from vpo_jax.errors import UserError
from vpo_jax.tasks.registry import task_class

TEXTS = [
    (int, " 7 ", 7),
    (int, "1_000", 1000),
    (int, "1e3", 1000),
    (int, "3.0", 3),
    (int, "9007199254740993", 2**53 + 1),
    (float, "3", 3.0),
    (bool, " Yes ", True),
    (bool, "0", False),
    (str, "none", "none"),
    (str | None, "None", None),
    (int | str, "3", "3"),
    (Literal["a", "b"] | None, "none", None),
    (Literal["none", "b"] | None, "none", "none"),
    (Literal[4, 6], "6", 6),
    (Literal["auto"] | int, "5", 5),
    (tuple[float, ...], "1e+3+2", (1000.0, 2.0)),
    (tuple[str, ...], "org/mini-3e+org/b:label", ("org/mini-3e", "org/b:label")),
    (tuple[str, ...], "none", ("none",)),
    (tuple[int, ...] | None, "none", None),
    (list[int], "3", [3]),
    (str | Callable, "a+b", "a+b"),
]


@pytest.mark.parametrize(("hint", "text", "expected"), TEXTS)
def test_text_is_read_alike_for_a_method_and_a_task(hint, text, expected):
    assert repr(parse("x", text, Kind.of(hint))) == repr(parse_task_option("x", text, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "value", "expected"),
    [
        (int, 3.0, 3),
        (int, np.int64(3), 3),
        (float, 3, 3.0),
        (bool, 1, True),
        (str, 3, "3"),
        (str, Path("a/b"), "a/b"),
        (int | str, 3, 3),
        (tuple[int, ...], 3, (3,)),
        (tuple[float, ...], [1, "2"], (1.0, 2.0)),
        (tuple[str, ...], [Path("a+b")], ("a+b",)),
        (tuple[str, ...] | None, None, None),
        (tuple[tuple[float, float], ...], ((1, 2),), ((1, 2),)),
        (Path, Path("a"), Path("a")),
        (Any, "3", "3"),
        (Any, "none", "none"),
        (dict | None, "none", None),
        (dict | None, {"a": "1"}, {"a": "1"}),
    ],
)
def test_a_tasks_option_gets_its_type_unless_that_is_the_users_own(hint, value, expected):
    assert repr(parse_task_option("x", value, hint)) == repr(expected)


@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (int, ["7.5", "", "inf", "nan", "none", True, None, [1], 0.5]),
        (float, ["inf", "-inf", math.nan, "1,5", True]),
        (bool, ["maybe", 2, None]),
        (str, [None, True, {"a": 1}, ["a"]]),
        (Literal["a", "b"], ["A", None, 1]),
        (tuple[int, ...], ["1+x", "none", None, [1, True]]),
        (Count, [0, "-1", 1.5]),
        (Share | None, [1.01, "-0.1"]),
    ],
)
def test_a_tasks_option_that_does_not_fit_is_named(hint, values):
    for value in values:
        with pytest.raises(UserError, match="depth"):
            parse_task_option("depth", value, hint)


def test_a_methods_option_may_be_infinite():
    assert parse("x", "inf", Kind.of(float)) == math.inf


def test_text_without_a_type():
    texts = ["1e+3", "true", "None", "1+2", "'iOS'", "['a', 1]", "easy", "{[1]: 2}", "a b", ""]
    assert [*map(literal, texts)] == [1000.0, True, None, (1, 2), "iOS", ["a", 1], *texts[6:]]


def test_options_within_an_option():
    assert named_texts("settings", "a=1e+3+b=x+y+c=+") == {"a": "1e+3", "b": "x+y", "c": ""}
    assert named_texts("settings", "") == {}
    for text in ("3", "=3", "a b=3"):
        with pytest.raises(UserError, match="settings=NAME=VALUE"):
            named_texts("settings", text)


def test_a_task_that_is_made_in_python_is_checked_like_one_made_from_flags():
    sudoku = task_class("sudoku")(size="4", test_size=3.0, oracle_flip=1)
    assert repr((sudoku.size, sudoku.test_size, sudoku.oracle_flip)) == "(4, 3, 1)"
    for name, value in [("size", 5), ("test_size", True), ("test_size", None), ("turns", 0), ("blanks", 16)]:
        with pytest.raises(UserError, match=name):
            dataclasses.replace(sudoku, **{name: value})
