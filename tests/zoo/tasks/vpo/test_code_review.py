import json
import random

import pytest

from vpo_jax.tasks.records import read_records
from vpo_jax.types import Attempt, Prompting, Review
from vpo_jax.zoo.tasks.vpo.code import Code

TASK = Code()
MBPP = {"text": "Double it.", "test_list": ["assert f(1) == 2", "assert f(7001) == 14002"], "code": "f = GOLD"}


def contest(kind, public, private=()):
    public, private = ([{"input": x, "output": y, "testtype": kind} for x, y in cases] for cases in (public, private))
    return {
        "question_content": "Double it.",
        "public_test_cases": public,
        "private_test_cases": private,
        "metadata": {"func_name": "f"},
    }


STDIN, FUNCTIONAL = (contest(kind, [("1", "2"), ("0", "0")], [("7001", "14002")]) for kind in ("stdin", "functional"))


def judge(prepared, code, task=TASK):
    return task.step(task.start(prepared, Prompting(review=True))[1], f"```python\n{code}\n```").candidates[0]


def review(record, code, task=TASK):
    return judge(task.prepare(record), code, task).review


def test_feedback_is_the_failed_public_tests():
    feedback = "It passes 1 of 2 public tests.\n\nFailed input:\n1\nExpected:\n2\nYour code printed:\n0"
    assert review(STDIN, "print(0)") == Review(False, 0.5, feedback)
    feedback = "It passes 0 of 1 public tests.\n\nFailed test:\nassert f(1) == 2\nYour code returned '1'"
    assert review(MBPP, "f = str") == Review(False, 0, feedback)


@pytest.mark.parametrize(
    ("record", "code", "fault"),
    [
        (STDIN, "pass", "printed nothing"),
        (STDIN, "x = 1\nx[0]", "raised TypeError at line 2: 'int' object is not subscriptable"),
        (STDIN, "def (", "raised SyntaxError: invalid syntax (answer.py, line 1)"),
        (STDIN, "print('x' * 1000)", "more characters]"),
        (STDIN, "import os; os.write(1, b'\\xff'); os._exit(3)", "stopped before its end"),
        (FUNCTIONAL, "f = lambda x: [x]", "returned:\n[1]"),
        (FUNCTIONAL, "g = 1", "raised NameError: there is no function 'f'"),
        (MBPP, "def f(x):\n    raise ValueError('\\ud800')", "raised ValueError at line 2: ?"),
        (MBPP, "f = lambda x: object()", "returned <object object>"),
        (MBPP, "def f(x):\n    while True: pass", "ran past the limit of 0.5 seconds"),
    ],
)
def test_feedback_says_what_the_code_did(record, code, fault):
    found = review(record, code, Code(seconds=0.5) if "while" in code else TASK)
    assert not found.passed and fault in found.feedback


def test_long_feedback_says_what_it_leaves_out():
    found = review(contest("stdin", [(str(i), "x") for i in range(6)]), "pass", Code(max_tests=5))
    assert found.feedback.count("Failed input") == 3
    assert "0 of 5" in found.feedback and "first 3 failures" in found.feedback


@pytest.mark.parametrize("record", [STDIN, FUNCTIONAL, MBPP], ids=["stdin", "functional", "mbpp"])
def test_a_review_cannot_tell_a_right_answer_from_one_that_fits_the_public_tests(record):
    prepared, main = TASK.prepare(record), "\nif __name__ == '__main__': print(f(int(input())))"
    right, fitted = (judge(prepared, f"f = lambda x: {body}{main}") for body in ("2 * x", "2 * x % 100"))
    assert (right.solved, fitted.solved) == (True, False)
    assert right.review == fitted.review and right.review.passed
    assert not any(secret in json.dumps(TASK.public(prepared)) for secret in ("7001", "14002", "GOLD"))


@pytest.mark.parametrize("bubblewrap", [True, False])
def test_an_input_kept_in_the_scratch_folder_does_not_reach_the_feedback(bubblewrap):
    code = "log = open('log', 'a+'); log.write(f'<{input()}>'); log.seek(0); print(log.read())"
    feedback = review(STDIN, code, Code(bubblewrap=bubblewrap)).feedback
    assert "<1><0>" in feedback and "7001" not in feedback


def test_the_reward_does_not_rest_on_what_an_answer_says_of_its_fault():
    assert judge(TASK.prepare(STDIN), "import os; os.write(4, b' '); os._exit(1)").rewards == (0,)


def test_real_mbpp_reviews_hold_the_first_assertion_and_nothing_private(data_dir):
    records = read_records(TASK, data_dir / "mbpp.jsonl")
    rows = [json.loads(line) for line in (data_dir / "mbpp.jsonl").read_text().splitlines()]
    for record, row in zip(records, rows, strict=True):
        other = {**row, "test_list": row["test_list"][:1], "code": "", "challenge_test_list": []}
        assert TASK.public(record) == TASK.public(TASK.prepare(other))
    for record, row in zip(records[::10], rows[::10], strict=True):
        echo = judge(record, f"{record['functions'][0]} = lambda *given: given")
        shown = TASK.start(record, Prompting(revise=Attempt(echo.text, echo.review.feedback)))[0][0]["content"]
        assert row["test_list"][0].strip() in echo.review.feedback
        assert not any(secret.strip() in shown for secret in [*row["test_list"][1:], row["code"]])
        gold = TASK.step(TASK.start(record, Prompting(review=True))[1], TASK.example(record, random.Random(0)))
        assert gold.candidates[0].review.passed


def test_real_humaneval_records_have_no_public_tests(data_dir):
    records = read_records(TASK, data_dir / "humaneval.jsonl")
    assert [TASK.public(record) for record in records] == [None] * 50
    assert judge(records[0], "    return True").review is None
