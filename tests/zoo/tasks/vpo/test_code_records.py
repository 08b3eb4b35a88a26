import base64
import json
import os
import pickle
import zlib

import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import FieldError
from vpo_jax.zoo.tasks.vpo import code_cases
from vpo_jax.zoo.tasks.vpo.code_records import prepare_record


def cases(*inputs, kind="stdin"):
    return json.dumps([{"input": text, "output": "", "testtype": kind} for text in inputs])


def pack(value, protocol=None):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def prepare(record, **changes):
    return prepare_record({**record, **changes}, 16)


def inputs(tests):
    return [test["input"] for test in tests]


CONTEST = {"question_content": "Q", "starter_code": "", "metadata": "{}", "public_test_cases": cases("shown")}
MBPP = {"text": "Q", "test_list": ["assert f(1) == 11", "assert f(2) == 22"], "test_setup_code": ""}
HUMANEVAL = {"prompt": "def f(x):\n    'Q'\n", "entry_point": "f", "test": "def check(c):\n    assert c(1) == 11"}


@pytest.mark.parametrize("private", [cases("hidden"), *(pack(cases("hidden"), protocol) for protocol in range(6))])
def test_private_tests_give_the_reward_and_stay_out_of_the_prompt(private):
    record = prepare(CONTEST, private_test_cases=private)
    assert (inputs(record["tests"]), inputs(record["public_tests"])) == (["hidden"], ["shown"])
    assert "hidden" not in record["prompt"]


@pytest.mark.parametrize("private", [None, "", "[]", pack("[]")])
def test_public_tests_serve_where_there_are_no_others(private):
    assert inputs(prepare(CONTEST, private_test_cases=private)["tests"]) == ["shown"]


def test_the_smallest_tests_are_kept_in_their_order():
    record = prepare(CONTEST, private_test_cases=cases(*("x" * size for size in range(20, 0, -1))))
    assert list(map(len, inputs(record["tests"]))) == list(range(16, 0, -1))


def test_the_further_tests_are_kept_however_long():
    tests = prepare_record({**MBPP, "test": f"assert f(3) == {'3' * 5000}"}, 2)["tests"]
    assert (tests[0], len(tests), len(tests[1]) > 5000) == (MBPP["test_list"][0], 2, True)


def test_the_steps_of_one_scenario_run_together():
    steps = ["s = Stack([1, 2])", "assert s.pop() == 2", "assert s.pop() == 1"]
    record = prepare(MBPP, test_list=steps)
    assert (record["tests"], record["functions"]) == (["\n".join(steps[:2]), "\n".join(steps)], ["Stack"])


def test_a_pickle_that_calls_is_refused_unrun(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(FieldError, match="more than a string"):
        prepare(CONTEST, private_test_cases=pack(Call()))
    assert not (tmp_path / "ran").exists()


def test_decompression_is_bounded(monkeypatch):
    monkeypatch.setattr(code_cases, "MAX_TEST_BYTES", 1000)
    with pytest.raises(FieldError, match="more than 1,000 bytes"):
        prepare(CONTEST, private_test_cases=pack(cases("x" * 1000)))


def test_mbpp_shows_its_first_assertion_alone():
    record = prepare(MBPP)
    assert (record["tests"], record["public_tests"]) == (MBPP["test_list"], MBPP["test_list"][:1])
    assert "f(1) == 11" in record["prompt"]
    assert "22" not in record["prompt"]


@pytest.mark.parametrize(
    ("test", "setup", "functions", "imports"),
    [
        ("assert sorted(f(1)) == list(range(3))", "", ["f"], ""),
        ("assert sum(10, 15) == 6", "", ["sum"], ""),
        ("assert math.isclose(f(g(x)), 1)", "x = 1\ndef g(x): return x", ["f"], "import math\n"),
    ],
)
def test_mbpp_takes_from_the_answer_only_what_the_tests_lack(test, setup, functions, imports):
    record = prepare(MBPP, test_list=[test], test_setup_code=setup)
    assert (record["functions"], record["setup"]) == (functions, imports + setup)


@pytest.mark.parametrize(
    ("body", "count"),
    [
        (["assert c(1)", "assert c('''a\nb''')"], 2),
        (["'''Doc.'''", "import math", "assert True, 'free'", "assert c(1)", "print('next')", "assert f(math.e)"], 2),
        (["x = 1", "assert c(x)", "assert c(2)"], 1),
        (["assert c(1)", "assert c(3)", "for x in [2]: assert c(x)"], 1),
        (["assert (x := c(1))", "assert c(x)"], 1),
    ],
)
def test_humaneval_has_a_test_per_assertion_where_they_stand_alone(body, count):
    source = "def check(c):\n" + "".join(f"    {line}\n" for line in body)
    record = prepare(HUMANEVAL, test=source)
    assert (len(record["tests"]), record["public_tests"]) == (count, [])
    whole, apart = [], []
    exec(source + "check(f)", {"f": lambda x: whole.append(x) or 1})
    for test in record["tests"]:
        exec(test, {"f": lambda x: apart.append(x) or 1})
    assert apart == whole


@pytest.mark.parametrize("record", [CONTEST, MBPP, HUMANEVAL])
def test_prepared_records_are_plain_data_and_keep_a_completion(record):
    prepared = prepare(record, completion="mine")
    assert json.loads(json.dumps(prepared)) == prepared
    assert prepared["completion"] == "mine"


@pytest.mark.parametrize(
    ("record", "changes", "field"),
    [
        ({}, {"title": "x"}, "question_content"),
        (CONTEST, {"public_test_cases": "[]"}, "public_test_cases"),
        (CONTEST, {"public_test_cases": "[{"}, "public_test_cases"),
        (CONTEST, {"public_test_cases": '[{"testtype": "stdin", "input": ""}]'}, "public_test_cases.0.output"),
        (CONTEST, {"public_test_cases": cases("1", kind="other")}, "public_test_cases.0.testtype"),
        (CONTEST, {"public_test_cases": cases("one", kind="functional")}, "public_test_cases.0.input"),
        (CONTEST, {"private_test_cases": cases("1", kind="functional")}, "private_test_cases.0.testtype"),
        (CONTEST, {"private_test_cases": pack(cases("1"))[:-8]}, "private_test_cases"),
        (
            CONTEST,
            {"public_test_cases": [{"testtype": "functional", "input": "1", "output": "1"}]},
            "metadata.func_name",
        ),
        (MBPP, {"text": None}, "text"),
        (MBPP, {"test_list": None}, "test_list"),
        (MBPP, {"test_list": []}, "test_list"),
        (MBPP, {"test_list": ["assert True"]}, "test_list"),
        (MBPP, {"test_list": ["assert f(1)", "assert f("]}, "test_list.1"),
        ({"question": "Q"}, {}, "input_output"),
        ({"question": "Q"}, {"input_output": '{"inputs": ["1"]}'}, "input_output.outputs"),
        ({"problem": "Q"}, {"tests": '[{"input": "1"}]'}, "tests.0.output"),
        ({"prompt": "Q"}, {"reward_model": {"ground_truth": "42"}}, "reward_model.ground_truth"),
        ({"prompt": "Q"}, {"reward_model": {"style": "rule"}}, "reward_model.ground_truth"),
        (MBPP, {"test": "assert f("}, "test"),
        (HUMANEVAL, {"test": None, "plus_input": [[1]]}, "test"),
        (HUMANEVAL, {"entry_point": "f()"}, "entry_point"),
        (HUMANEVAL, {"test": "assert f(1)"}, "test"),
    ],
)
def test_a_fault_is_named_by_its_field(record, changes, field):
    with pytest.raises(FieldError) as caught:
        prepare(record, **changes)
    assert caught.value.field == field


@given(
    st.text(min_size=1).map("x".__add__) | st.binary().map(lambda raw: base64.b64encode(zlib.compress(raw)).decode())
)
def test_garbled_private_tests_are_a_field_error(private):
    with pytest.raises(FieldError, match="private_test_cases"):
        prepare(CONTEST, private_test_cases=private)
