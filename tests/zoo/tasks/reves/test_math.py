import concurrent.futures
import itertools
import json
import random
import re
import sys

import pyarrow.parquet
import pytest
from hypothesis import given, settings, strategies as st

from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Feedback, Prompting
from vpo_jax.verify.pool import VerifierPool
from vpo_jax.zoo.tasks.reves.math import Math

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
        ("2.04E+02", "204", 1),
        (r"\frac{1}{2}", r"?? \frac{1}{2} ??", 0),
    ],
)
def test_equality(gold, answer, reward):
    assert score(gold, f"So \\boxed{{{answer}}}.") == reward


# For each gold answer: those that equal it, and those that do not.
KINDS = [
    ("4t", ["4 t", r"t \cdot 4"], ["4", "4s"]),
    ("4", [r"4 \text{ cm}^2", "4cm", "4 m", "4 red apples", r"4\,\mathrm{kg}"], ["4t", "4m", "4 ab", r"4\mathrm{i}"]),
    ("4", [r"4 \text{ m}/\text{s}", r"4\text{ square units}", "+4", "4."], [r"4 \text{ or 5}", "4 abc", "4 or more"]),
    ("2 c", ["2c"], ["2"]),
    (r"\frac{1}{2}h", [r"\frac{h}{2}"], ["0.5"]),
    ("3ab", ["3ba"], ["3", "3a"]),
    (r"\pi r^2 h", [r"h\pi r^2"], [r"\pi r^2"]),
    (r"5 \text{ cm}", ["5", "5 centimeters"], [r"5\text{ km}"]),
    (r"5\mbox{ m}", ["5m", "5"], ["5t"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM"], [r"4:30 \text{ a.m.}"]),
    (r"\text{east}", ["East", r"\textbf{east}."], ["seat", r"\text{teas}", "east or west"]),
    ("no", [r"\text{No}"], ["on"]),
    ("Amy, Bob", [r"\text{Bob and Amy}"], ["May, Bob", "Amy"]),
    ("DCAB", [r"\text{DCAB}"], ["ABCD"]),
    ("abc", ["cba"], ["ab"]),
    (r"\infty", ["infinity", "∞"], [r"-\infty"]),
    ("3x+2y-5=0", ["3x+2y=5", "2y+3x-5=0"], ["0", "5", "3x+2y-5"]),
    ("xy=1", ["yx=1"], ["1"]),
    ("6", ["x=6", "f(2)=6", r"\angle ABC = 6", "2+4=6", "a_{n+1}=6"], ["2x=6", "x^2=6", "3x+2y=6"]),
    (r"12.5\%", ["12.5", "12.5%", "0.125", "12.5 percent", r"\frac{25}{2}\%"], ["125", r"0.125\%"]),
    ("12.5", [r"12.5\%", r"12.5\text{\%}"], [r"1.25\%"]),
    ("B", [r"\textbf{(B) } 12", "(b)", "B) -12", r"\text{B}"], ["C", "(B) or (C)", "B, C", "B - 1"]),
    (r"\text{(C)}", ["C", r"\mathrm{(C)}\ 7"], [r"\text{(D)}"]),
    (r"\textbf{(A) } 9", ["A", "9"], ["(B) 9"]),
    (r"30^\circ", ["30°", "30", r"30^{\circ}", "30 degrees", r"30^\circ\text{C}"], ["31°"]),
    ("2500", [r"2\,500", "2 500", r"2\ 500", "2{,}500", "€2,500", "50²", "2.5×10³", "02500"], ["25 00", "2.500"]),
    (r"-\frac{\sqrt{2}\pi}{2}", ["−√2π/2"], ["√2π/2"]),
    ("12", ["12th", r"12^{\text{th}}", r"\text{12 apples}", "12 h", "f^{-1}(3) = 12"], ["12h", r"\text{12 or more}"]),
    ("2s + m", ["m + 2 s"], ["m + 2"]),
    ("52_8", ["52", "52_{8}"], ["52_9"]),
    ("52", ["52_{10}"], ["52_8"]),
    ("R - r", ["-r + R"], ["r - R", "0"]),
    (r"\pi R^2 r", [r"r \pi R^2"], [r"\pi r^2 R"]),
    ("23", ["**23**"], ["2**3", "2 3"]),
    ("1.5", ["1½", r"1\frac{1}{2}"], ["½"]),
]


@pytest.mark.parametrize(("gold", "equal", "unequal"), KINDS)
def test_variables_words_equations_choices_and_spellings(gold, equal, unequal):
    assert [answer for answer in equal + unequal if score(gold, f"\\boxed{{{answer}}}")] == equal


def test_an_answer_may_name_what_the_problem_asks_for():
    record = TASK.prepare({"problem": "If $m-n=5$ and $n=0$, find $m + n$.", "answer": "5"})
    assert [TASK.reward(record, answer)[0] for answer in ("m+n = 5", "m-n=5")] == [1, 0]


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
        ("It is 4t.", "4t"),
        ("the 4th, of 5km", "5"),
        (r"So $2\sqrt{3}$.", r"2\sqrt{3}"),
        (r"So $2\,500$.", "2500"),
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
        ({"ID": "2024-I-2", "Problem": "Q", "Solution": "So.", "Answer": "025"}, "25"),
        ({"prompt": "Q", "reward_model": {"ground_truth": 0}}, "0"),
        ({"prompt": "Q", "reward_model": {"ground_truth": ["[1, 2]"]}}, "[1, 2]"),
        ({"prompt": "Q", "reward_model": json.dumps({"ground_truth": '["7"]'})}, "7"),
        ({"prompt": "Q", "reward_model.ground_truth": "[1, 2]"}, "[1, 2]"),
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
        ({"prompt": "Q", "reward_model": {"ground_truth": ["1", "2"]}}, "reward_model.ground_truth"),
        ({"prompt": "Q", "reward_model": {"style": "rule"}}, "reward_model.ground_truth"),
        ({"question": "Q", "answer": "Work.\n#### "}, "answer"),
        ({"question": "Q", "answer": "Work.\nIt is 5."}, "answer"),
    ],
)
def test_a_fault_is_named_by_its_field(record, field):
    with pytest.raises(FieldError) as caught:
        TASK.prepare(record)
    assert caught.value.field == field


def test_verls_parquet_rows_keep_their_messages_and_give_a_demonstration(tmp_path):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "6 times 7?"}]
    row = {"prompt": messages, "question": "6 x 7", "reward_model": {"style": "rule", "ground_truth": "42"}}
    row["extra_info"] = {"index": 0, "answer": "6 * 7 = <<6*7=42>>42\n#### 42"}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "train.parquet")
    opening, state = TASK.start(*read_records(TASK, tmp_path / "train.parquet"), Prompting())
    assert opening == messages
    assert TASK.demonstrate(state, random.Random(0)) == "6 * 7 = 42\nThe answer is $\\boxed{42}$."
    assert [TASK.step(state, reply).candidates[0].solved for reply in ("#### 42", "Answer: 41")] == [True, False]


def test_a_missing_extra_is_named_at_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "math_verify", None)
    with pytest.raises(UserError, match="extra 'math'"):
        Math()


@pytest.mark.parametrize("written", ["-1 203", "-1\u00a0203.0", "−1,203", "－１２０３", "-1'203", "'-1203"])
def test_a_gold_number_as_a_spreadsheet_writes_it(written):
    assert TASK.prepare({"Question": "Q", "Answer": written})["answer"] == "-1203"


@pytest.mark.parametrize("written", ["1.203,5", "1 203,5", "7-", "NaN", "#DIV/0!", "#N/A", "Err:502", "1.234.567"])
def test_a_gold_answer_that_no_reply_could_match_is_refused(written):
    with pytest.raises(FieldError, match="no reply could match"):
        TASK.prepare({"question": "Q", "answer": written})


def read_table(folder, *cells, delimiter=";"):
    rows = [("question", "answer"), *(("What is half of 7?", f'"{cell}"') for cell in cells)]
    (folder / "x.csv").write_text("".join(delimiter.join(row) + "\n" for row in rows), "utf-8")
    return read_records(TASK, folder / "x.csv")


@pytest.mark.parametrize(
    ("cell", "answer"),
    [
        *(("3,5", "3.5"), ("-0,250", "-1/4"), ("1.234,50 €", "1234.5"), ("1\u00a0234,5", "1234.5")),
        *(("12,5 %", "0.125"), ("1,5E-03", "0.0015"), ("3, 5", "5, 3"), ("3 1/2", "3.5"), ("=7/2", "3.5")),
        *(("$1,250.00", "1250"), ("-$7.50", "-7.5"), ("50.00%", "1/2"), ("4:30", "4:30"), ("(3,5)", "(3, 5)")),
    ],
)
def test_a_spreadsheets_cell_pays_for_the_right_reply(tmp_path, cell, answer):
    (record,) = read_table(tmp_path, cell)
    assert [TASK.reward(record, x) for x in (answer, "35")] == [[1], [0]]


@pytest.mark.parametrize(
    "cell",
    [
        *("3,5", "12,5%", "2-Jan", "Jan-02", "01. Feb", "1/2/2024", "01.02.2024", "2024-01-02 00:00:00", "03:04:00"),
        *("(7)", "($1,250.00)", "$ -", "1.23457E+11", "12,34,567"),
    ],
)
def test_a_cell_that_a_spreadsheet_may_have_rewritten_is_refused(tmp_path, cell):
    for delimiter in ",\t;":  # Between semicolons, the other cell shows that the decimal mark is the point.
        with pytest.raises(UserError, match=re.escape(f"line 2: the cell '{cell}' of column 'answer' may be")):
            read_table(tmp_path, cell, "0.25", delimiter=delimiter)


def test_outside_a_table_a_comma_makes_a_list_as_in_math():
    assert [score("3,5", rf"\boxed{{{x}}}") for x in ("5, 3", "3.5")] == [1, 0]
