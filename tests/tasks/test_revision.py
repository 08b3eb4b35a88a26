import pytest
from hypothesis import given, strategies as st

from vpo_jax.tasks.revision import read_verdict, write_verdict


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("\\boxed{True}? No: $\\boxed{ false }$", "False"),
        ("\\boxed{\\text{True}}", "True"),
        ("\\boxed{\\textbf{FALSE.}}", "False"),
        ("\\ boxed { True }", "True"),
        ("\\boxed{True or False}", None),
        ("\\boxed{True", None),
        ("\\boxed{42}. True.", None),
    ],
)
def test_the_last_boxed_verdict_counts(reply, verdict):
    assert read_verdict(reply) == verdict


@given(st.lists(st.sampled_from(["\\boxed{", "True", "False", "}", "\\text{"]) | st.text()).map("".join), st.booleans())
def test_a_verdict_is_read_back_after_any_text(text, right):
    assert read_verdict(text) in (None, "True", "False")
    assert read_verdict(text + write_verdict(right)) == str(right)
