"""One rule for every task: the last marked answer counts, whole, whichever marker it has."""

import itertools
import json

import pytest
from hypothesis import given, strategies as st

from tests.zoo.tasks.test_answers import OPTIONS, RECORDS
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.marked import marked_answer

MARKERS = [
    *("$\\boxed{@}$", "\\[\n\\boxed{\\text{@}}\n\\]", "<answer>@</answer>", "<answer>\n**@**\n</answer>"),
    *("#### @", "####@", "#### **@**", "Answer: @", "answer: @.", "ANSWER : @", "**Answer:** @", "**Answer**: @"),
    *("**Final Answer: @**", "*Answer: @*", "__Answer:__ _@_", "Answer: *@*", "Answer: ***@***", "Answer: `@`"),
    *('Answer: "@"', "Answer: $@$", "Answer: \\(@\\)", "Answer:\n\n@", "Answer:\n\\[\n@\n\\]", "Answer:\n```\n@\n```"),
    *("### Final Answer\n@", "#### Answer:\n@", "So the final answer is: @", "Answer: $\\boxed{@}$", "- Answer: @\r"),
]
MARKERS += ["\\textbf{Answer:} @", "Here is my answer: @", "Corrected answer: @", "Answer = @"]
TALK = [
    "This answer is supported by all 6 rows.",
    "To check the answer: go LEFT 3 times.",
    "#### Step 2: check\nIt holds for 3 rows.",
    "#### 3. Checking\nIt holds.",
    'I did not write `<answer>@</answer>`, "Answer: @" or `\\boxed{@}`.',
    "```\n#### @\n<answer>@</answer>\n```",
    "Some would say the answer is @, wrongly.",
]
MAZE = {"grid": ["S..", "##.", "E.."], "budget": 8}
ANSWERS = {  # a record, a right answer and a wrong one
    "math": (RECORDS["math"], "7", "17"),
    "choice": (RECORDS["choice"], "B", "A"),
    "musique": (RECORDS["musique"], "ann", "bob"),
    "protoqa": (RECORDS["protoqa"], "dog", "cat"),
    "maze": (MAZE, "RIGHT RIGHT DOWN DOWN LEFT LEFT", "DOWN UP"),
    "n_queens": ({"puzzle": "2.61.5"}, "2 4 6 1 3 5", "2 3 6 1 4 5"),
    "rob": ({"text": "A trial.", "domain": "A", "verdict": "low"}, "low", "high"),
}


def score(name, record, reply):
    task = make_task(name)
    return task.step(task.start(task.prepare(record), Prompting())[1], reply).candidates[0].rewards


@pytest.mark.parametrize("name", ANSWERS)
def test_the_last_marked_answer_counts(name):
    given, right, wrong = ANSWERS[name]
    task = make_task(name, OPTIONS.get(name))
    record = task.prepare(given)
    wanted = task.parse(record, f"<answer>{right}</answer>")
    assert wanted not in (None, task.parse(record, f"<answer>{wrong}</answer>"))
    replies = [f"{x.replace('@', wrong)}\nNo, wait.\n{y}" for x, y in itertools.product(MARKERS[::3], MARKERS)]
    replies += [f"Is it {wrong}?\n{x}\n{talk.replace('@', wrong)}" for x, talk in itertools.product(MARKERS, TALK)]
    replies = [reply for reply in replies if name != "rob" or "Step" not in reply]
    assert [reply for reply in replies if task.parse(record, reply.replace("@", right)) != wanted] == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "54",
            ["54 jars", "54. That covers 6 rows.", "54 (6 rows of 9)", "54, since 6 * 9 = 54", "6 * 9 = 54", "$54"],
            ["54 or 55", "55 or 54", "54 (or 55)", "54. Or 55.", "not 54", "-54", "3/54", "54/3", "54x", "54 + x"],
        ),
        (
            "54",
            ["There are **54** jars in 6 rows.", "In 6 rows there are 54 jars", "She makes \\$54.00 every day."],
            ["It is not 54.", "more than 54", "53, 54", "53 and 54", "x is 3 and y is 54", "54 squared", "54 million"],
        ),
        (
            "54",
            ["The final answer is $54$. I hope it is correct.", "x = 54", "54 — six rows of 9", "54 or 108/2"],
            ["\\boxed{54} or 55", "55 or $\\boxed{54}$", "54 hours 3 minutes", "2^{54}", "log 54", "1 54/55", "54!"],
        ),
        ("54", ["54.0"], ["unknown", "54 out of 60", "between 50 and 54", "54 to 60", "(3, 54)", "54 pi"]),
        ("54", ["54 That is 6 rows.", "54, covering 6 rows", "≈ 54 ✅"], ["54 plus one", "$-\\boxed{54}$"]),
        ("p - q", ["$p - q$. It took 3 steps."], ["q"]),
        ("2", ["$2$"], ["$\\frac{\\sqrt{3}}{2}$", "$2\\sqrt{3}$", "2 1/2", "$\\sqrt{2}$", "x^2", "1.2", "2 - x"]),
        ("\\frac{\\sqrt{3}}{2}", ["\\( \\dfrac{\\sqrt3}{2} \\).", "**√3/2**", "$$\\frac{\\sqrt{3}}{2}$$"], ["2"]),
        ("\\frac{\\sqrt{3}}{2}", ["cos 30° is $\\sqrt{3}/2$", "$\\frac{\\sqrt{3}}{2} \\approx 0.866$"], ["√3"]),
        (
            "\\frac{7}{4}",
            ["1 3/4", "1\\ 3/4", "1\\,\\tfrac34", "1 \\frac{3}{4}", "1¾", "1 3/4 cups"],
            ["-1 3/4", "13/4"],
        ),
        ("-1.75", ["-1 3/4", "−1\\frac{3}{4}", "$-1 \\dfrac{3}{4}$", "-7/4"], ["1 3/4", "-1 1/4"]),
        ("3/4", ["0.75"], ["1 3/4"]),
        ("-1/4", ["-0.25"], ["-1 3/4"]),
        ("2 100/300", ["7/3", "2 1/3"], ["7", "2/3"]),
        ("-5", ["-5", "−5", "**-5**", "-$5", "It is -5 degrees."], ["5"]),
        ("1, -2", ["$1$ and $-2$", "-2, 1", "1 or -2"], ["1", "-2"]),
        ("(1, 2)", ["$(1, 2)$.", "The point is (1, 2)"], ["(2, 1)"]),
        ("x^2 + 1", ["$1 + x^2$, as expected"], ["1"]),
        ("\\text{east}", ["east", "*east*.", "east. It has 4 letters."], ["not east", "east or west"]),
        ("4:30 \\text{ p.m.}", ["4:30 p.m."], ["4:30 a.m."]),
        ("1250", ["1,250", "$1,250.", "1 250"], ["250"]),
    ],
)
def test_a_maths_answer_is_read_whole(gold, right, wrong):
    pytest.importorskip("math_verify")
    record = {"problem": "How much?", "answer": gold}
    for marker in ("Answer: @", "<answer>@</answer>", "It may be 54.\n#### @"):
        assert [x for x in right + wrong if score("math", record, marker.replace("@", x)) == (1,)] == right


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("\\boxed{53} or \\boxed{54}", "53 or 54"),
        ("Answer: 53\n#### 54", "54"),
        ("The answer is 54. That covers 6 rows.", "54"),
        ("\\boxed{54}. With 7 rows the answer is 63.", "54"),
        ("It is 54. The answer is correct.", "54"),
        ("#### Step 1\nSo 54", "54"),
        ("I put it after #### as asked: 54", "54"),
        ("So 54\nAnswer:", "54"),
        ("It is `\\boxed{x + 1}`.", "x + 1"),
        ("So:\n```\nAnswer: x + 1\n```", "x + 1"),
        ('The form is "Answer: 5", so 54', "54"),
        ("It takes -1 3/4 cups.", "-1 3/4"),
    ],
)
def test_what_is_no_marker(reply, answer):
    assert make_task("math").parse({}, reply) == answer


def test_an_answer_of_several_lines():
    assert score("maze", MAZE, "Not UP.\nAnswer:\n1. RIGHT RIGHT\n2. down down\n3. LEFT LEFT\nDone.")[0] == 1
    grid = "Answer:\n1 2 3 4\n3 4 1 2\n\n2 1 4 3\n4 3 2 1\nAll 4 rows hold."
    assert score("mini_sudoku", {"puzzle": "1..4.4..2..3.3.."}, grid) == (1,)


@pytest.mark.parametrize("value", ["<think>", "</think>", "</tool_call>", '<tool_call>{"name": "g"}</tool_call>', "'`"])
def test_a_tag_in_an_argument_is_text_in_the_reply_and_in_the_gold(value):
    calls = [
        f"<tool_call>\n{json.dumps({'name': x, 'parameters': {'a': f'it is {value}'}})}\n</tool_call>" for x in "fh"
    ]
    gold = "<think>Hm.</think>\n" + "\n".join(calls)
    record = {"prompt": "Go.", "reward_model": {"ground_truth": gold}}
    assert score("tool", record, gold) == score("tool", record, f"{gold} not `{calls[0][:11]}`") == (1, 1, 1, 1)
    assert score("tool", record, f"<think>Hm.</think>{calls[1]}") == pytest.approx((1, 2 / 3, 0.5, 0.5))


def test_a_quoted_call_is_no_call():
    gold = '<think>Hm.</think><response>Write `<tool_call>{"name": "f"}</tool_call>`.</response>'
    record = {"prompt": "Go.", "reward_model": {"ground_truth": gold}}
    assert score("tool", record, "<think>Hm.</think>No call is due.") == score("tool", record, gold) == (1, 1, 1, 1)


PIECES = ["Answer", ":", " is ", "####", "\\boxed{", "}", "<answer>", "</answer>", " or ", *"\n *_`\"'$7B.\0\ud800"]


@pytest.mark.parametrize("name", ANSWERS)
@given(reply=st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_no_text_raises(name, reply):
    task = make_task(name, OPTIONS.get(name))
    assert isinstance(task.parse(task.prepare(ANSWERS[name][0]), reply), str | None)


@pytest.mark.parametrize("unit", ["Answer: ", "#### ", "\\boxed{1} or ", "Answer: \\[", "*", "\\boxed{", "<answer>"])
def test_a_long_repetition_is_read(unit):
    assert marked_answer(unit * 20_000 + "\nNo.\nAnswer: 7") == "7"
