"""Both puzzles, against rules that are written out again here and solved by brute force."""

import functools
import itertools
import pickle
import random
import re

import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Attempt, Prompting, Review
from vpo_jax.zoo.tasks.reves.mini_sudoku import MiniSudoku
from vpo_jax.zoo.tasks.reves.n_queens import NQueens

GRID, SOLUTION = "1..4.4..2..3.3..", "1234341221434321"
EVERY_FORM = pytest.mark.parametrize(
    "task",
    [kind(small=small, test_size=20) for kind in (NQueens, MiniSudoku) for small in (False, True)],
    ids=lambda task: f"{task.name}-{task.small}",
)


def queens_are_safe(digits):
    lines = [{int(x) + slope * row for row, x in enumerate(digits)} for slope in (-1, 0, 1)]
    return all(len(taken) == len(digits) for taken in lines)


@functools.cache
def full_grids():
    rows = ["".join(row) for row in itertools.permutations("1234")]
    bands = [a + b for a in rows for b in rows if len(set(a[:2] + b[:2])) == 4]
    return {a + b for a in bands for b in bands if all(len(set((a + b)[i::4])) == 4 for i in range(4))}


def keeps_givens(puzzle, digits):
    return bool(re.fullmatch(puzzle, digits))


def judge(task, record, reply, **prompting):
    return task.step(task.start(record, Prompting(review=True, **prompting))[1], reply).candidates


@pytest.mark.parametrize(("size", "count"), [(4, 2), (5, 10), (6, 4), (7, 40), (8, 92)])
def test_queens_on_an_empty_board_have_the_known_number_of_solutions(size, count):
    task, record = NQueens(size=size), {"puzzle": "." * size}
    boards = map("".join, itertools.permutations("12345678"[:size]))
    assert sum(task.reward(record, board)[0] for board in boards) == count


@pytest.mark.parametrize("puzzle", ["1....", "..3.5", "2.13."])
def test_every_placing_of_five_queens_gets_the_rules_verdict(puzzle):
    task = NQueens(size=5)
    for board in map("".join, itertools.product("12345", repeat=5)):
        right = queens_are_safe(board) and keeps_givens(puzzle, board)
        review = task.review({"puzzle": puzzle}, board)
        assert task.reward({"puzzle": puzzle}, board) == (right,)
        assert review.passed == (review.score == 1) == right and review.score >= 0


def test_sudoku_rewards_exactly_the_full_grids_that_keep_the_givens():
    task, rng, puzzle = MiniSudoku(), random.Random(0), "1..4............"
    assert len(full_grids()) == 288
    for grid in sorted(full_grids()):
        rows = [grid[i : i + 4] for i in range(0, 16, 4)]
        cell = rng.randrange(16)
        # Shuffled rows keep the rows and the columns right, so they try the boxes alone.
        for answer in (grid, "".join(rng.sample(rows, 4)), grid[:cell] + rng.choice("1234") + grid[cell + 1 :]):
            assert task.reward({"puzzle": puzzle}, answer) == (answer in full_grids() and keeps_givens(puzzle, answer),)


def test_generated_sudokus_have_one_solution_and_stay_out_of_the_other_split():
    task = MiniSudoku(train_size=300, test_size=60)
    train, test = ({record["puzzle"] for record in task.records(split)} for split in ("train", "test"))
    assert (len(train), len(test), len(train & test)) == (300, 60, 0)
    assert {puzzle.count(".") for puzzle in train} == set(range(6, 13))
    assert all(sum(keeps_givens(puzzle, grid) for grid in full_grids()) == 1 for puzzle in train | test)


def test_the_two_splits_divide_all_puzzles_of_six_queens():
    boards = filter(queens_are_safe, itertools.permutations("123456"))
    every = {
        "".join("." if row in removed else x for row, x in enumerate(board))
        for board in boards
        for count in (1, 2, 3)
        for removed in itertools.combinations(range(6), count)
    }
    train, test = ([record["puzzle"] for record in NQueens().records(split)] for split in ("train", "test"))
    assert train and test and sorted(train + test) == sorted(every)
    with pytest.raises(UserError, match=f"only {len(test)} test puzzles.*Lower test_size"):
        NQueens(test_size=200).records("test")


@EVERY_FORM
def test_demonstrations_are_right_and_mistakes_are_wrong_but_readable(task):
    task, rng = pickle.loads(pickle.dumps(task)), random.Random(0)
    for record in task.records("test"):
        assert task.prepare(record) == record
        texts = task.example(record, rng), task.mistake(record, rng)
        (right,), (wrong,) = (judge(task, record, text) for text in texts)
        assert right.solved and right.review.passed
        assert wrong.answer and not wrong.solved and not wrong.review.passed and wrong.review.feedback
        several = task.demonstrate(task.start(record, Prompting(candidates=2))[1], rng)
        assert [x.solved for x in judge(task, record, several, candidates=2)] == [True, True]
        assert not task.small or len(texts[0].split()) < task.small_reply_tokens


@pytest.mark.parametrize(
    ("kind", "puzzle", "answer", "feedback", "short"),
    [
        (NQueens, "2.61.5", "346135", "The queen of row 1 must stay in column 2.", "given a"),
        (NQueens, "2.61.5", "246125", "The queens of rows 1 and 5 share column 2.", "clash a e"),
        (NQueens, "2.61.5", "236145", "The queens of rows 1 and 2 share a diagonal.", "clash a b"),
        (MiniSudoku, GRID, "2" + SOLUTION[1:], "The given 1 at row 1, column 1 must stay.", "given a1"),
        (MiniSudoku, GRID, "1134341221434321", "One row holds 1 twice: at row 1, column 1 and at", "clash a1 a2"),
        (MiniSudoku, GRID, "1324341221434321", "One box holds 3 twice: at row 1, column 2 and at", "clash a2 b1"),
        (MiniSudoku, GRID, "1234341221431321", "One column holds 1 twice: at row 1, column 1 and", "clash a1 d1"),
    ],
)
def test_feedback_names_a_broken_constraint(kind, puzzle, answer, feedback, short):
    assert kind().review({"puzzle": puzzle}, answer).feedback.startswith(feedback)
    assert kind(small=True).review({"puzzle": puzzle}, answer).feedback == short


def test_the_score_is_the_share_of_constraints_met():
    assert NQueens().review({"puzzle": "2.61.5"}, "246115").score == pytest.approx(1 - 2 / (4 + 15))
    assert NQueens().review({"puzzle": "2.61.5"}, "333333").score == 0


def test_a_review_is_blind_to_the_solution():
    task = MiniSudoku()
    assert task.public(task.prepare({"puzzle": GRID, "completion": SOLUTION})) == {"puzzle": GRID}


def test_the_small_forms():
    task, record = NQueens(small=True), {"puzzle": "2.61.5"}
    assert task.prompt(record) == "a_2 b c_6 d_1 e f_5"
    assert task.example(record, random.Random(0)) == "a_2 b_4 c_6 d_1 e_3 f_5"
    assert judge(task, record, "b_4 a_2 c_6 d_1 e_3 f_5")[0].review == Review(False, 0, "unread")
    assert MiniSudoku(small=True).prompt({"puzzle": GRID}).startswith("a1_1 a2 a3 a4_4 b1 b2_4 ")
    verify = Prompting(verify=Attempt("a_2", solved=False))
    assert task.step(task.start(record, verify)[1], "\\ boxed { False }").candidates[0].solved


def test_full_prompts_draw_the_puzzle():
    assert "\n. Q . .\n. . . .\nQ . . .\n. . Q .\n" in NQueens(size=4).prompt({"puzzle": "2.13"})
    assert "\n1 . . 4\n. 4 . .\n2 . . 3\n. 3 . .\n" in MiniSudoku().prompt({"puzzle": GRID})


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("<answer>1 1 1 1 1 1</answer> No: <answer>[2, 4, 6, 1, 3, 5]</answer> 7", "246135"),
        ("<think><answer>1 1 1 1 1 1</answer></think>2 4 6 1 3 5", "246135"),
        ("<answer>2 4 6 1 3</answer>", None),
        ("<answer>2 4 6 1 3 5 1</answer>", None),
        ("<answer>2 4 7 1 3 5</answer>", None),
        ("<answer>2 4 0 1 3 5</answer>", None),
        ("<answer>2 4 ٦ 1 3 5</answer>", None),
        ("Row 2 has 4, so 6 1 3 5", None),
    ],
)
def test_what_counts_as_an_answer(text, answer):
    assert NQueens().parse({}, text) == answer


@given(st.text("1234", min_size=16, max_size=16), st.sampled_from(["", " ", ", ", "\n", " | ", "], ["]), st.text())
def test_any_grid_is_read_back_however_it_is_spaced(digits, separator, preamble):
    assert MiniSudoku().parse({}, f"{preamble}<answer>{separator.join(digits)}</answer>") == digits
    words = [f"{'abcd'[i // 4]}{i % 4 + 1}_{x}" for i, x in enumerate(digits)]
    assert MiniSudoku(small=True).parse({}, " ".join(words)) == digits


PIECES = (
    st.sampled_from(["<answer>", "</answer>", "</think>", "2", "4 1 ", "a_2 ", "a1_1 ", ". ", "\ud800"]) | st.text()
)


@EVERY_FORM
@given(st.data())
def test_no_text_makes_a_puzzle_raise_or_leave_its_range(task, data):
    record = task.records("test")[0]
    right = task.example(record, random.Random(0))
    start = data.draw(st.integers(0, len(right)))
    text = right[:start] + "".join(data.draw(st.lists(PIECES, max_size=3))) + right[start + 1 :]
    (candidate,) = judge(task, record, text)
    assert candidate.rewards == (candidate.review.passed,) and 0 <= candidate.review.score <= 1
    assert candidate.answer is None or len(candidate.answer) == len(record["puzzle"])


@pytest.mark.parametrize(
    "written",
    ["1004 0400 2003 0300", "1 . . 4\n. 4 . .\n2 . . 3\n. 3 . .", [[1, 0, 0, 4], [None, 4, 0, 0], "2..3", ".3.."]],
)
def test_puzzles_as_people_write_them(written):
    assert MiniSudoku().prepare({"Puzzle": written}) == {"puzzle": GRID}


@pytest.mark.parametrize(
    ("kind", "puzzle", "problem"),
    [
        (NQueens, None, "is empty"),
        (NQueens, "2.61.", "has 5 entries.*size=N"),
        (NQueens, "2?61.5", r"holds '\?'"),
        (NQueens, "2.71.5", "digits 1 to 6"),
        (NQueens, "246135", "no blank"),
        (NQueens, "1.....", "no solution"),
        (MiniSudoku, "11" + "." * 14, "no solution"),
    ],
)
def test_a_faulty_puzzle_is_refused(kind, puzzle, problem):
    with pytest.raises(FieldError, match=problem):
        kind().prepare({"puzzle": puzzle})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("n_queens", {"size": "3"}),
        ("mini_sudoku", {"size": "5"}),
        ("mini_sudoku", {"max_blanks": "13"}),
        ("mini_sudoku", {"min_blanks": "8", "max_blanks": "7"}),
        ("n_queens", {"train_size": "0"}),
    ],
)
def test_bad_settings_are_refused(name, options):
    with pytest.raises(UserError, match=next(iter(options))):
        make_task(name, options)


def test_real_puzzles_are_read_from_text_and_solved(data_dir):
    task = MiniSudoku(size=9)
    records = read_records(task, data_dir / "sudoku-easy50.txt")
    assert [judge(task, x, task.example(x, random.Random(0)))[0].solved for x in records] == [True] * 50


def test_feedback_on_cells_blanks_those_that_are_wrong():
    task, public = MiniSudoku(feedback="cells"), {"puzzle": "1..4.4..2..3.3.."}
    right = task.solve(public["puzzle"])
    wrong = right[0] + right[2] + right[1] + right[3:]
    assert task.review(public, wrong).feedback.endswith(task.layout(f"1..{right[3:]}"))
    assert MiniSudoku(feedback="cells", small=True).review(public, wrong).feedback.startswith("a1_1 a2 a3 a4_4 b1_")
    assert task.review(public, right).passed
