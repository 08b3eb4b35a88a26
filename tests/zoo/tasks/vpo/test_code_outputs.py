import pytest
from hypothesis import given, strategies as st

from vpo_jax.zoo.tasks.vpo.code_outputs import same_output, same_result

BOTH = [
    ("0.6666667", "0.666666666667", True),
    ("0.6667", "0.666666666667", False),
    (str(10**18), str(10**18 + 1), False),
    ("1e18", str(10**18 + 1), False),
    ("1000000000.5", "1000000000.25", True),
    ("1000000000.5", "1000000000", False),
    ("3.0", "3", True),
    ("3", "3.000", True),
    ("NaN", "1.0", False),
    ("1e999", "1.0", False),
    ("", "0", False),
]
LINES = [
    ("a b \r\nc\t\n\n", "a b\nc", True),
    ("a 0.50 1", "a 0.5 1", True),
    ("a\nb", "a b", False),
    ("\n a\n\tb", "a\nb", True),
    ("1  +2\t3.0", "1 2 3", True),
    ("a  b", "a b", False),
    ("1\n\n2", "1\n2", False),
    ("1\n2\n3", "1\n\n3", False),
    ("1 2 3", "1 2", False),
    ("1\n2\n3", "1\n2", False),
    ("007", "7", True),
    ("agent 007", "agent 7", False),
    ("yes", "Yes", False),
    ("9" * 5000, "9" * 5000, True),
]
VALUES = [
    ('{"a": [0.6666667, "x"]}', '{"a":[0.666666666667,"x"]}', True),
    ("[1, 2]", "[2, 1]", False),
    ("[1]", "[1, 1]", False),
    ('"1"', "1", False),
    ("null", "[]", False),
    ("9" * 5000, "9" * 5000, True),
    ("9" * 5000, "9" * 4999 + "8", False),
    ("[" * 10**5, "[]", False),
]


def test_outputs():
    for got, expected, same in BOTH + LINES:
        assert same_output(got.encode(), expected.encode()) is same, (got, expected)


def test_results():
    for got, expected, same in BOTH + VALUES:
        assert same_result(got.encode(), expected) is same, (got, expected)


@pytest.mark.parametrize("expected", ["1.5", "-3", "1e-999"])
@given(got=st.binary() | st.text("0123456789.eE+- \n[]").map(str.encode))
def test_no_output_makes_a_comparison_raise(expected, got):
    assert same_output(got + b" \n", got)
    assert same_output(got, expected.encode()) in (True, False)
    assert same_result(got, expected) in (True, False)
