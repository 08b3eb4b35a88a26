import json

import pytest

from vpo_jax.data.fields import field, own_completion, prompt_field, split_chat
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


ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "7 x 8?"}]
GOLD = {"role": "assistant", "content": "56"}
SHARED = [{"from": "human", "value": "7 x 8?"}, {"from": "gpt", "value": "56"}]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [*ASKED, GOLD]},
        {"prompt": None, "Messages": json.dumps([*ASKED, GOLD])},
        {"conversations": [{"from": "system", "value": "Be brief."}, *SHARED]},
        {"conversations": json.dumps(SHARED), "system": "Be brief."},
        {"conversation": [ASKED[1], GOLD], "system": "Be brief."},
    ],
)
def test_a_record_without_a_prompt_is_posed_as_its_chat_less_the_answer(record):
    assert prompt_field(record, "prompt", "question") == ASKED
    assert split_chat(record) == {"prompt": ASKED, "completion": "56"}
    assert prompt_field({**record, "question": "Why?"}, "prompt", "question") == "Why?"


def test_only_the_last_answer_of_a_chat_is_hidden_with_the_calls_that_led_to_it():
    calling = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {}}]}
    past, work = [*ASKED, GOLD, ASKED[1]], [calling, {"role": "tool", "content": "56"}]
    assert prompt_field({"messages": [*past, *work, GOLD]}, "prompt") == past
    assert split_chat({"messages": [*past, *work]}) == {"prompt": [*past, *work]}
    with pytest.raises(FieldError, match="no question"):
        prompt_field({"messages": [GOLD]}, "prompt")
