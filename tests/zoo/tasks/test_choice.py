import collections
import json
import random

import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks import choice
from vpo_jax.zoo.tasks.choice import Choice

TASK = Choice()
OPTIONS = ["A red fox", "E. coli", "Both (A) and (B)", "-12"]
LISTED = {"question": "Which?", "options": OPTIONS, "answer": "B", "answer_index": 1}
GPQA = {"Question": "Which?", "Correct Answer": "E. coli\n"} | {f"Incorrect Answer {i}": f"no {i}" for i in (1, 2, 3)}
LINES = "Which?\nOptions:\n(A) fox\n(B) E. coli"


def score(record, reply):
    return TASK.step(TASK.start(TASK.prepare(record), Prompting())[1], reply).candidates[0].rewards[0]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("B", "B"),
        ("(b).", "B"),
        ("It is not (A).\n\n**Answer:** B", "B"),
        ("**Final Answer**:\n$B$", "B"),
        ("The answer is (B). Option (A) is a mammal.", "B"),
        ("The correct answer is B because (it divides).", "B"),
        ("Answer: B. E. coli", "B"),
        ("Answer: e. coli", "B"),
        ("Answer: option B", "B"),
        ("<answer>\nB\n</answer>", "B"),
        (r"The answer is $\boxed{\textbf{(B) } \text{a germ}}$", "B"),
        ("Answer: A\nNo, that one has fur.\nAnswer: B", "B"),
        ("Answer: B\nAnswer: B", "B"),
        ("Answer: A\n\\boxed{B}", "B"),
        ("\\boxed{A}\nAnswer: B", "B"),
        ("Answer: A\nNo, wait. The answer is B.", "B"),
        ("The answer is B. The answer is plain from the text.", "B"),
        ("Answer: **B** — a germ", "B"),
        ("Answer: B is correct.", "B"),
        ("Answer: _E. coli_", "B"),
        ("`Answer: B`", "B"),
        ("Answer: *A* or *B*", None),
        ("Answer: B, or maybe C", None),
        ("Answer: (B). Or (C).", None),
        ("Answer: A or \\boxed{B}", None),
        ("<answer>A</answer> or \\boxed{B}", None),
        ("Answer: not B", None),
        ("Answer: B, or a red fox", None),
        ("Answer: B E. coli", "B"),
        ("Answer: A E. coli", None),
        ("Answer: a red fox. It has fur.", "A"),
        ("Answer: B\nThe answer is A or C.", None),
        ("Answer: B\nNo.\nAnswer: none of them", None),
        ("I would write `<answer>B</answer>`.", None),
        ("Answer: (C) Both (A) and (B)", "C"),
        ("Answer: A red fox", "A"),
        (r"\boxed{-12}", "D"),
        (r"\boxed{12}", None),
        ("Answer: E", None),
        ("Answer: (A) E. coli", None),
        ("Answer: A or B", None),
        ("Answer: (A) or (B)", None),
        ("Answer: A, B, C, D", None),
        ("A. B. C. D.", None),
        ("A B C D", None),
        ("(A) (B) (C) (D)", None),
        (r"$\boxed{A}$ or $\boxed{B}$", None),
        ("Answer: A\nAnswer: B", None),
        ("The answer is A. The answer is B.", None),
        ("<answer>A</answer> <answer>B</answer>", None),
        ("The answer is a mystery.", None),
        ("<think>Answer: B", None),
        ("<think>Answer: B</think>", None),
        ("", None),
    ],
)
def test_the_option_that_a_reply_chooses(reply, letter):
    assert TASK.parse(TASK.prepare(LISTED), reply) == letter


@pytest.mark.parametrize(
    "record",
    [
        GPQA,
        LISTED,
        {**LISTED, "answer": None, "options": [*OPTIONS, "N/A"]},
        {"question": "Which?", "choices": OPTIONS, "answer": 1},
        {"Question": "Which?", "Choices": json.dumps(OPTIONS), "Answer": "E. coli"},
        {"question": LINES, "answer": "b"},
        {"input": LINES, "target": "(B)"},
        {"input": LINES, "target": "e. Coli"},
        {"messages": [{"role": "user", "content": LINES}], "answer": "B"},
        {"messages": [{"role": "user", "content": LINES}], "choices": ["fox", "E. coli"], "answer": "B"},
        {"messages": [{"role": "user", "content": "Which?"}], "choices": OPTIONS, "answer": "B"},
        {"question": LINES.replace(") ", ")\u00a0"), "answer": "E. coli"},
        {"prompt": [{"role": "user", "content": LINES}], "reward_model": {"ground_truth": "B"}},
    ],
)
def test_each_format_shows_its_options_once_and_pays_for_one(record):
    messages, state = TASK.start(TASK.prepare(record), Prompting())
    (line,) = [line for line in messages[-1]["content"].splitlines() if line.endswith("E. coli")]
    assert [letter for letter in "ABCDE" if score(record, f"Answer: {letter}")] == [line[1]]
    assert score(record, TASK.demonstrate(state, random.Random(0))) == 1
    assert score(record, messages[-1]["content"]) == 0
    assert "N/A" not in messages[-1]["content"]


def test_options_that_differ_in_case_alone_are_told_apart():
    record = TASK.prepare({"question": "Q", "choices": ["AA", "Aa", "aa"], "answer": "C"})
    assert [TASK.parse(record, f"Answer: {text}") for text in ("aa", "(B) Aa", "aA")] == ["C", "B", None]


def test_gpqas_right_answer_is_anywhere_and_stays_there():
    records = [{**GPQA, "Question": f"Which of {i}?"} for i in range(400)]
    letters = [TASK.prepare(record)["answer"] for record in records]
    assert all(70 < count < 130 for count in collections.Counter(letters).values())
    assert [TASK.prepare(record)["answer"] for record in records] == letters


@pytest.mark.parametrize(
    ("target", "right", "wrong"),
    [
        ("Yes", "So the answer is **yes**. He meant it.", "Answer: Yes or No"),
        ("valid", "Answer: Valid.", "Answer: invalid"),
        (True, r"\boxed{\text{True}}", "False"),
        ("-35", "Answer: -35", "Answer: 35"),
        ("] } >", "Answer: ]}>", "Answer: ] >"),
        ("ant bee", "Answer: ant, bee", "Answer: bee ant"),
    ],
)
def test_bbh_questions_without_options(target, right, wrong):
    assert [score({"input": "Q", "target": target}, reply) for reply in (right, wrong)] == [1, 0]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"question": "Q", "answer": "red"}, "choices"),
        ({"question": "Q", "answer": "B"}, "choices"),
        ({"question": "Q", "choices": ["x"], "answer": "A"}, "choices"),
        ({"question": "Q", "choices": ["x", "y"]}, "answer"),
        ({"question": "Q", "choices": ["x", "y"], "answer": 2}, "answer"),
        ({"question": "Q", "choices": ["1", "2"], "answer": "1"}, "answer"),
        ({"input": LINES, "target": "(C)"}, "target"),
        ({"Question": "Q", "Correct Answer": "x"}, "Incorrect Answer 1"),
    ],
)
def test_a_fault_is_named_by_its_field(record, field):
    with pytest.raises(FieldError) as caught:
        TASK.prepare(record)
    assert caught.value.field == field


@pytest.mark.parametrize("record", [{**LISTED, "answer_index": 2}, {"input": LINES, "target": "E. col"}])
def test_a_record_without_one_right_option_is_not_scored(record, caplog):
    assert read_records(TASK, [record, LISTED]) == [TASK.prepare(LISTED)]
    assert "1 of 2 records are left out" in caplog.text
    with pytest.raises(UserError, match="record 0: field"):
        read_records(TASK, [record, LISTED], skip=False)


def test_all_of_bbhs_parts_are_read(tmp_path, monkeypatch):
    header = "".join(f"- config_name: {x}\n  data_files:\n  - split: test\n    path: {x}.jsonl\n" for x in "ab")
    (tmp_path / "README.md").write_text(f"---\nconfigs:\n{header}---\n")
    for part, target in (("a", "Yes"), ("b", "No")):
        (tmp_path / f"{part}.jsonl").write_text(json.dumps({"input": "Q", "target": target}))
    monkeypatch.setitem(choice._SOURCES, "bbh", str(tmp_path))
    assert [record["answer"] for record in Choice(benchmark="bbh").records("test")] == ["Yes", "No"]
    with pytest.raises(UserError, match="only test records"):
        Choice(benchmark="bbh").records("train")


@given(st.lists(st.sampled_from(["\\boxed{", "}", "Answer:", "(", "B", ")", ". ", "\n", "<answer>"]) | st.text()))
def test_no_text_raises(pieces):
    assert score(LISTED, "".join(pieces)) in (0, 1)


@pytest.mark.parametrize("unit", ["Answer: A ", "<answer>", "\\boxed{A}", "answer ", "* ", "\\boxed{"])
def test_a_long_repetition_is_read(unit):
    assert score(LISTED, unit * 5_000 + "\nOn reflection, \\boxed{B}") == 1
