import concurrent.futures
import itertools
import json
import random
import sys

import pytest
from hypothesis import given, settings, strategies as st

from vpo_jax.errors import FieldError, UserError, warn_once
from vpo_jax.tasks.builtin.reves.math import Math
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Feedback, Prompting
from vpo_jax.verify.pool import VerifierPool

pytest.importorskip("math_verify")
TASK = Math()


def start(gold):
    return TASK.start(TASK.prepare({"problem": "How much?", "answer": gold}), Prompting())[1]


def score(gold, reply):
    return TASK.step(start(gold), reply).candidates[0].rewards[0]


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(("name", "solution"), [("math500", "solution"), ("gsm8k", "answer")])
def test_gold_solutions_and_demonstrations_get_full_reward(data_dir, name, solution):
    path = data_dir / f"{name}.jsonl"
    states = [TASK.start(record, Prompting())[1] for record in read_records(TASK, path)]
    for replies in ([row[solution] for row in read(path)], [TASK.demonstrate(s, random.Random(0)) for s in states]):
        assert [TASK.step(*pair).candidates[0].solved for pair in zip(states, replies, strict=True)] == [True] * 50


def test_gold_answers_match_when_respelled_and_not_their_neighbours(data_dir):
    golds = [row["answer"] for row in read(data_dir / "math500.jsonl")]
    assert [score(gold, f"\\boxed{{\\displaystyle {gold}}}") for gold in golds] == [1] * 50
    matches = [pair for pair in itertools.pairwise(golds) if score(pair[1], f"\\boxed{{{pair[0]}}}")]
    assert matches == [("5", "x=5")]


def test_verdicts_on_model_answers_agree_with_the_published_labels(data_dir):
    records = read_records(TASK, data_dir / "gsm8k.jsonl")
    agreed = [
        score(record["answer"], answer["solution"]) == answer["is_correct"]
        for record, row in zip(records, read(data_dir / "gsm8k_model_solutions.jsonl"), strict=True)
        for answer in row.values()
        if isinstance(answer, dict)
    ]
    assert agreed == [True] * 200


@pytest.mark.parametrize(
    ("gold", "answer", "reward"),
    [
        ("7", r"\pm 7", 0),
        (r"\pm 7", "7", 0),
        ("1,-2", "1", 0),
        ("1", "1,-2", 0),
        ("1,-2", "-2, 1", 1),
        ("2^{-99}", "2^{-98}", 0),
        ("2^{-999}", "2^{-998}", 0),
        ("(2^{-99}, 1)", "(2^{-98}, 1)", 0),
        ("2^-99", r"\frac{1}{2^{99}}", 1),
        ("0.0000001", "0.0000002", 0),
        ("0", "0.0000001", 0),
        ("0", r"\sin^2 1 + \cos^2 1 - 1", 1),
        ("0.5", "1/2", 1),
        (r"\frac{1}{3}", "0.333333", 1),
        ("10", r"10\%", 1),
        ("18", r"\$18.00", 1),
        ("1000", "1e3", 1),
        (r"\frac{1}{2}", r"?? \frac{1}{2} ??", 0),
    ],
)
def test_equality(gold, answer, reward):
    assert score(gold, f"So \\boxed{{{answer}}}.") == reward


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (r"\boxed{1}, no: \boxed{\frac{2}{3}} in 4 steps", r"\frac{2}{3}"),
        (r"\boxed{\{1\}} then \boxed{} and \boxed{2", r"\{1\}"),
        (r"$\boxed 5$ of 6", "5"),
        ("From 3 we get $1,234.50.", "1234.5"),
        ("It falls to -$5", "-5"),
        ("16-3", "3"),
        ("1,2,3", "3"),
        ("so x = ±7", r"\pm 7"),
        ("about 3/4 of it", "3/4"),
        (r"$-\frac{3}{4}$", r"-\frac{3}{4}"),
        ("it is 2^-99", "2^{-99}"),
        ("100", "100"),
        ("I do not know.", None),
        ("9" * 1001, None),
    ],
)
def test_the_last_box_counts_or_else_the_last_number(text, answer):
    assert TASK.parse({}, text) == answer


def test_a_right_answer_scores_from_any_thread():
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert list(threads.map(score, ["0.5", "0.25"], [r"\boxed{\frac12}"] * 2)) == [1, 0]


def test_a_hostile_answer_costs_only_itself():
    right = r"\boxed{\frac12}"
    replies = [right, r"\boxed{9^{9^{9^{9}}}}", right, "\\boxed{" + "{" * 10**6, right]
    with VerifierPool(TASK, workers=1) as pool:
        results = pool.step([start("0.5")] * 5, replies)
    assert all(isinstance(result, Feedback) for result in results)
    assert [result.candidates[0].rewards[0] for result in results] == [1, 0, 1, 0, 1]


@pytest.mark.parametrize("unit", ["\\boxed{", "}", "\\", ",111", "-", "\\frac{1", "\\boxed{1}", ".1"])
def test_a_long_repetition_is_read(unit):
    assert TASK.parse({}, unit * 50_000 + " \\boxed{7}") == "7"


PIECES = ["\\boxed{", "{", "}", "\\frac", "\\sqrt", "^", "_", "$", "\\", "0", "7", "-", "/", ",", ".", "x", "=", "%"]


@settings(max_examples=100)
@given(st.lists(st.sampled_from([*PIECES, "\\infty", "\ud800"]) | st.text(max_size=3), max_size=8).map("".join))
def test_no_text_raises_or_leaves_the_rewards_range(text):
    assert score("7", text) in (0, 1)
    assert score("7", f"\\boxed{{{text}}}") in (0, 1)


@pytest.mark.parametrize(
    ("record", "answer"),
    [
        ({"question": "Q", "answer": "2 * 500 = <<2*500=1000>>1000\n#### 1,000"}, "1000"),
        ({"problem": "Q", "answer": 0}, "0"),
        ({"problem": "Q", "solution": r"So $\boxed{x^2}$."}, "x^2"),
    ],
)
def test_record_formats(record, answer):
    prepared = TASK.prepare({**record, "completion": "mine"})
    assert (prepared["problem"], prepared["answer"], prepared["completion"]) == ("Q", answer, "mine")


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"answer": "1"}, "problem"),
        ({"problem": "Q"}, "answer"),
        ({"question": "Q", "answer": "Work.\n#### "}, "answer"),
        ({"question": "Q", "answer": "Work.\nIt is 5."}, "answer"),
    ],
)
def test_a_fault_is_named_by_its_field(record, field):
    with pytest.raises(FieldError) as caught:
        TASK.prepare(record)
    assert caught.value.field == field


def test_a_missing_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="extra 'math'"):
        Math()


@pytest.mark.parametrize("written", ["-1 203", "-1\u00a0203.0", "−1,203", "－１２０３"])
def test_a_gold_number_as_a_spreadsheet_writes_it(written):
    assert TASK.prepare({"Question": "Q", "Answer": written})["answer"] == "-1203"


@pytest.mark.parametrize("written", ["1.203,5", "1 203,5", "7-", "NaN", "#DIV/0!", "#N/A"])
def test_a_gold_answer_that_no_reply_could_match_is_refused(written):
    with pytest.raises(FieldError, match="no reply could match"):
        TASK.prepare({"question": "Q", "answer": written})


def test_a_doubtful_gold_answer_is_kept_with_a_warning(caplog):
    warn_once.cache_clear()
    assert [TASK.prepare({"question": "Q", "answer": x})["answer"] for x in ("2,5", "3,4")] == ["2,5", "3,4"]
    assert caplog.text.count("read as a list") == 1
