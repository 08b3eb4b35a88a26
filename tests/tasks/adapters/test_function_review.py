import random

import numpy as np
import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import WRONG, Prompting, Review
from vpo_jax.verify.pool import VerifierPool

RECORD = {"question": "Name a colour.", "answer": "red", "letters": 3}


def right(record, answer):
    return answer == record["answer"]


def length(public, answer):
    if len(answer) != public["letters"]:
        return f"It must have {public['letters']} letters."


def judge(reply="blue", **parts):
    made = make_task(task(right, **parts))
    (record,) = read_records(made, [RECORD])
    return made.step(made.start(record, Prompting(review=True))[1], reply).candidates[0]


def test_public_feedback_comes_from_the_workers():
    made = make_task(task(right, public=["letters"], review=length))
    with VerifierPool(made, workers=1) as pool:
        outcomes = pool.step([made.start(RECORD, Prompting(review=True))[1]] * 3, ["blue", "tan", "red"])
    assert [(x.candidates[0].review, x.candidates[0].solved) for x in outcomes] == [
        (Review(False, 0, "It must have 3 letters."), False),
        (Review(True, 1), False),
        (Review(True, 1), True),
    ]


@pytest.mark.parametrize(
    ("public", "seen"),
    [
        (None, {"prompt": "Name a colour."}),
        (["letters"], {"letters": 3}),
        (lambda record: {"first": record["answer"][0]}, {"first": "r"}),
    ],
)
def test_a_review_sees_the_public_fields_alone(public, seen):
    assert judge(public=public, review=lambda public, answer: repr(public)).review.feedback == repr(seen)


def test_a_task_or_a_record_may_have_no_public_checks():
    assert judge().review is None
    assert judge(public=lambda record: None, review=length).review is None


async def slow(public, answer):
    return "No."


@pytest.mark.parametrize(
    ("function", "review"),
    [
        (lambda *_: "", Review(True, 1)),
        (lambda *_: np.True_, Review(True, 1)),
        (lambda *_: False, Review(False, 0, WRONG)),
        (lambda *_: {"passed": False, "score": np.float32(0.5), "feedback": "Half."}, Review(False, 0.5, "Half.")),
        (slow, Review(False, 0, "No.")),
    ],
)
def test_forms_of_a_review(function, review):
    assert judge(review=function).review == review


def test_a_scripted_mistake_is_the_users_own():
    made = make_task(task(right, mistake=lambda record, rng: record["answer"][::-1]))
    assert (made.mistake(RECORD, random.Random(0)), make_task(right).mistake(RECORD, random.Random(0))) == ("der", None)


def test_trl_functions_take_a_review_and_a_notion_of_solved():
    def short(completions, **_):
        return [1 / len(text) for text in completions]

    parts = {"solved": lambda record, rewards: rewards["short"] > 0.3, "public": ["letters"], "review": length}
    made = make_task([task(short, **parts)])
    (candidate,) = made.step(made.start(RECORD, Prompting(review=True))[1], "tan").candidates
    assert candidate.solved and candidate.review.passed


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"review": length}, r"reads 'letters', but the public fields are: prompt.*public=\["),
        ({"public": ["letters"]}, "no review="),
        ({"public": "letters", "review": length}, "list of field names"),
        ({"public": ["leters"], "review": length}, "record 0: field 'leters' is missing"),
        ({"public": lambda record: 3, "review": length}, "record 0: .*Return a dict"),
        ({"review": lambda answer: ""}, r"review= must be a function of \(public, answer\)"),
        ({"review": lambda *_: 0.5}, "Return what is wrong as text"),
        ({"review": lambda *_: {"passed": True, "feedbak": ""}}, "passed, score, feedback"),
        ({"review": lambda *_: {"passed": False, "score": -1}}, "0 or more"),
        ({"review": lambda *_: {"passed": False, "score": float("nan")}}, "finite"),
        ({"review": lambda *_: {"passed": False, "feedback": ["a"]}}, "feedback text"),
    ],
    ids=range(11),
)
def test_mistakes_name_the_fix(parts, message):
    with pytest.raises(UserError, match=message):
        judge(**parts)
