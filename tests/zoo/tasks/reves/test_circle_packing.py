import math
import random

import pytest

from vpo_jax.errors import FieldError, UserError
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.reves.circle_packing import CirclePacking

TASK = CirclePacking()
RADIUS = 1 / (2 + math.sqrt(2))  # of two equal circles on the diagonal, which is the best packing of two
TWO = TASK.prepare({"circles": 2, "best": 2 * RADIUS})


def judge(reply, record=TWO, task=TASK, candidates=1):
    return task.step(task.start(record, Prompting(candidates, review=True))[1], reply).candidates


def program(result, before=""):
    return f"```python\n{before}\ndef pack():\n    return {result}\n```"


@pytest.mark.parametrize(
    ("circles", "total", "solved"),
    [
        ([(RADIUS, RADIUS, RADIUS), (1 - RADIUS, 1 - RADIUS, RADIUS)], 2 * RADIUS, True),
        ([(0.25, 0.5, 0.25), (0.75, 0.5, 0.25)], 0.5, False),  # They touch each other and the sides.
        ([(0.5, 0.5, 0.5), (0, 1, 0)], 0.5, False),
    ],
)
def test_a_valid_packing_scores_the_sum_of_its_radii(circles, total, solved):
    (candidate,) = judge(program(circles))
    assert candidate.rewards == pytest.approx((total,))
    assert candidate.solved == candidate.review.passed == solved
    assert candidate.review.score == pytest.approx(total / TWO["best"])
    assert f"{total:.6f}" in candidate.review.feedback


@pytest.mark.parametrize(
    ("result", "feedback"),
    [
        ("[(0.25, 0.5, 0.25), (0.74999999, 0.5, 0.25)]", "indices 0 and 1 overlap by 1e-08"),
        ("[(0.5, 0.5, 0.4), (0.5, 0.5, 0.1)]", "overlap by 0.5"),
        *((f"[(0.5, 0.5, 0), ({x}, {y}, 0.2)]", "index 1 leaves") for x, y in [(0.1, 0.5), (0.9, 0.5), (0.5, 0.1)]),
        ("[(0.5, 0.9, 0.2), (0.1, 0.1, 0.1)]", "index 0 leaves the square by 0.1"),
        ("[(5, 5, 0.1), (0.1, 0.1, 0.1)]", "leaves the square"),
        ("[(0.5, 0.5, 0.5), (0.5, 0.5, -0.5)]", "negative radius"),
        ("[(float('nan'), 0.5, 0.5)] * 2", "not finite"),
        ("[(0.5, 0.5, float('inf'))] * 2", "not finite"),
        ("[(0.5, 0.5, 10**400)] * 2", "not finite"),
        ("[(0.5, 0.5, '0.1'), (0.1, 0.1, 0.1)]", "not three numbers"),
        ("[(0.5, 0.5), (0.1, 0.1)]", "not three numbers"),
        ("[(0.5, 0.5, 0.5)]", "returned 1 items"),
        ("[(0.5, 0.5, 0.5), (0, 0, 0), (1, 1, 0)]", "returned 3 items"),
        ("2.635983", "returned no list"),
        ("1 / 0", "raised ZeroDivisionError at line 2"),
        ("exit()", "raised SystemExit"),
    ],
)
def test_a_faulty_packing_scores_zero_and_is_told_why(result, feedback):
    (candidate,) = judge(program(result))
    assert (candidate.rewards, candidate.solved, candidate.review.score) == ((0,), False, 0)
    assert feedback in candidate.review.feedback


def test_a_program_that_hangs_scores_zero():
    (candidate,) = judge(program([], before="while True: pass"), task=CirclePacking(seconds=0.3))
    assert candidate.rewards == (0,)
    assert candidate.review.feedback == "Your code ran past the limit of 0.3 seconds"


def test_numpy_and_scipy_are_at_hand_as_the_prompt_says():
    code = program("np.array([[0.25, 0.5, 0.25], [0.75, 0.5, 0.25]])", before="import numpy as np, scipy.optimize")
    assert judge(code)[0].rewards == (0.5,)


def test_each_answer_is_run_once_for_its_reward_and_its_review():
    code = program("[(0.5, 0.5, 0.1 + random.random() / 4), (0, 0, 0)]", before="import random  # {}")
    reply = "".join(f"<response_{i}>{code.format(i)}</response_{i}>" for i in (1, 2))
    for candidate in judge(reply, candidates=2):
        assert 0 < candidate.review.score == candidate.rewards[0] / TWO["best"]


def test_the_demonstration_is_valid_and_weak_and_the_mistake_is_invalid():
    (record,), rng = TASK.records("test"), random.Random(0)
    assert record == {"circles": 26, "best": 2.635983}
    (grid,) = judge(TASK.example(record, rng), record)
    assert grid.rewards == pytest.approx((26 / 12,)) and not grid.solved
    assert judge(TASK.example(record, rng), record, CirclePacking(target=0.8))[0].solved
    assert judge(TASK.mistake(record, rng), record)[0].rewards == (0,)


@pytest.mark.parametrize(
    ("record", "field"),
    [({}, "circles"), ({"circles": 0}, "circles"), ({"circles": 3}, "best"), ({"circles": 26, "best": 0}, "best")],
)
def test_a_faulty_record_is_refused(record, field):
    with pytest.raises(FieldError, match=field):
        TASK.prepare(record)


@pytest.mark.parametrize("setting", [{"target": 0}, {"target": math.nan}, {"seconds": 0}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        CirclePacking(**setting)
