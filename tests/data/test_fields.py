import pytest

from vpo_jax.data.fields import field, own_completion, prompt_field
from vpo_jax.errors import FieldError

MESSAGES = [{"role": "system", "content": ""}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "value, kind, expected",
    [
        (" 3 ", int, 3),
        ("3.0", int, 3),
        ("12345678901234567891", int, 12345678901234567891),
        ("1e-3", float, 0.001),
        (42, str, "42"),
        ("007", str, "007"),
        ("FALSE", bool, False),
        ('["a", 1]', list[str], ["a", "1"]),
        ('{"a": 1}', dict, {"a": 1}),
    ],
)
def test_values_are_converted_as_csv_needs(value, kind, expected):
    result = field({"x": value}, "x", kind)
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    "value, kind",
    [
        (True, int),
        (1.5, int),
        ("nan", float),
        (10**400, float),
        ([], str),
        ("\ud800", str),
        ("{}", list),
        ("[" * 9999, list),
    ],
    ids=range(8),
)
def test_a_wrong_value_names_its_field(value, kind):
    with pytest.raises(FieldError, match="field 'x'"):
        field({"x": value}, "x", kind)


def test_nested_fields_are_named_by_their_path():
    assert field({"a": '[{"b": "2"}]'}, "a.0.b", int) == 2
    with pytest.raises(FieldError, match=r"'a\.0\.c' is missing.*'b'"):
        field({"a": [{"b": 2}]}, "a.0.c", int)
    with pytest.raises(FieldError, match=r"'a\.1' must be text"):
        field({"a": ["x", {}]}, "a", list[str])


@pytest.mark.parametrize("record", [{}, {"x": None}, {"x": " "}])
def test_only_a_default_stands_in_for_a_blank(record):
    assert field(record, "x", int, 7) == 7
    with pytest.raises(FieldError):
        field(record, "x", str)


def test_the_exact_spelling_of_a_name_comes_before_another_case():
    assert field({"X": 1}, "x", int) == 1
    assert field({"X": 1, "x": 2}, "x", int) == 2


def test_a_prompt_is_text_or_messages():
    assert prompt_field({"prompt": "", "Question": "Why?"}, "prompt", "question") == "Why?"
    assert prompt_field({"prompt": MESSAGES}, "prompt") == MESSAGES
    assert prompt_field({"prompt": '[{"role": "user", "content": "Hi"}]'}, "prompt") == MESSAGES[1:]
    assert prompt_field({"prompt": "[1, 2] sorted?"}, "prompt") == "[1, 2] sorted?"
    assert prompt_field({"prompt": "[1, 2]"}, "prompt") == "[1, 2]"
    with pytest.raises(FieldError, match=r"prompt\.0\.content"):
        prompt_field({"prompt": [{"role": "user"}]}, "prompt")


def test_a_blank_completion_is_no_demonstration():
    assert own_completion({"completion": ""}) == own_completion({}) == {}
    assert own_completion({"completion": [{"role": "assistant", "content": "Yes"}]}) == {"completion": "Yes"}
