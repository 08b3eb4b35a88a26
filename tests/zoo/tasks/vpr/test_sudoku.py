import random

import pytest

from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpr import sudoku_solver
from vpo_jax.zoo.tasks.vpr.sudoku import Sudoku

PUZZLE, SOLUTION = "1.3..4.22..3.32.", "1234341221434321"


def units(width):
    tall, wide = {4: (2, 2), 6: (2, 3), 9: (3, 3)}[width]
    keys = [lambda r, c: r, lambda r, c: c, lambda r, c: r // tall * tall + c // wide]
    return [[i for i in range(width**2) if key(*divmod(i, width)) == n] for key in keys for n in range(width)]


def backtrack(grid, peers, digits):
    """The reference: every solution, by plain trial of digits."""
    options = {i: digits - {grid[j] for j in peers[i]} for i, sign in enumerate(grid) if sign == "."}
    if not options:
        return [grid]
    i = min(options, key=lambda i: len(options[i]))
    return [found for digit in options[i] for found in backtrack(grid[:i] + digit + grid[i + 1 :], peers, digits)]


def assert_solves(puzzle, solution, width):
    assert all(given in ("0", ".", digit) for given, digit in zip(puzzle, solution, strict=True))
    assert all(sorted(solution[i] for i in unit) == list("123456789"[:width]) for unit in units(width))


@pytest.mark.parametrize(("name", "count"), [("sudoku-easy50.txt", 50), ("sudoku-top95.txt", 95)])
def test_every_real_puzzle_is_solved_and_the_oracle_wins_it(data_dir, name, count):
    task, rng = Sudoku(), random.Random(0)
    records = read_records(task, data_dir / name)
    assert len(records) == count
    for line, record in zip((data_dir / name).read_text().split(), records, strict=True):
        assert_solves(line, record["solution"], 9)
        _, state = task.start(record, Prompting())
        for _ in range(line.count(".") + line.count("0")):
            state = (feedback := task.step(state, task.demonstrate(state, rng))).state
        assert (feedback.candidates[0].solved, feedback.metrics["completion"]) == (True, 1)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize(
    ("size", "blanks", "count"), [(4, 8, 300), (4, 12, 30), (6, 18, 30), (6, 25, 5), (9, 40, 20), (9, 55, 2)]
)
def test_every_generated_puzzle_has_one_solution(size, blanks, count, split):
    peers = [{j for unit in units(size) if i in unit for j in unit} for i in range(size**2)]
    for record in Sudoku(size=size, blanks=blanks).records(split)[:count]:
        assert record["puzzle"].count(".") == blanks
        assert_solves(record["puzzle"], record["solution"], size)
        assert backtrack(record["puzzle"], peers, set("123456789"[:size])) == [record["solution"]]


def test_the_solver_finds_all_288_small_grids_once():
    found = list(sudoku_solver.solutions("." * 16))
    assert len(found) == len(set(found)) == 288


@pytest.mark.parametrize("ends", [True, False])
def test_a_wrong_digit_is_not_written(ends):
    task = Sudoku(small=True, wrong_digit_ends=ends)
    messages, state = task.start(task.prepare({"puzzle": PUZZLE}), Prompting())
    assert messages[0]["content"].startswith("a1_1 a2 a3_3 a4 b1 b2_4")
    wrong, right, filled = (task.step(state, reply) for reply in ("a2 4", "a2 2", "a1 1"))
    assert [feedback.signals["oracle"] for feedback in (wrong, right, filled)] == [0, 1, -1]
    assert wrong.observation == (None if ends else messages[0]["content"])
    assert right.observation.startswith("a1_1 a2_2 a3_3")
    assert (wrong.metrics["completion"], right.metrics["completion"]) == (0, 1 / 8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("x.txt", f"{PUZZLE}\n".encode()),
        ("x.TXT", f"\r\n {PUZZLE.replace('.', '0')} \r\n\r\n".encode("utf-8-sig")),
        ("x.sdm", " ".join(PUZZLE).encode("utf-8-sig")),
        ("x.csv", f"Puzzle,solution\n{PUZZLE},{SOLUTION}\n".encode()),
        ("x.txt", f'{{"puzzle": "{PUZZLE}"}}'.encode()),
    ],
)
def test_files_read_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    (record,) = read_records(Sudoku(size=4), tmp_path / name)
    assert (record["puzzle"], record["solution"]) == (PUZZLE, SOLUTION)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (PUZZLE[1:], "has 15 cells"),
        ("." * 81, "size=9"),
        ("5" + PUZZLE[1:], "holds '5'"),
        ("11" + PUZZLE[2:], "no solution"),
        ("." * 16, "several solutions"),
        (SOLUTION, "no blank"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, problem):
    (tmp_path / "x.txt").write_text(f"{PUZZLE}\n\n{line}\n")
    with pytest.raises(UserError, match=rf"x\.txt, line 3: field 'puzzle' .*{problem}"):
        read_records(Sudoku(size=4), tmp_path / "x.txt")


def test_a_wrong_solution_and_an_endless_search_are_refused(monkeypatch):
    with pytest.raises(FieldError, match="does not solve"):
        Sudoku(size=4).prepare({"puzzle": PUZZLE, "solution": "1" * 16})
    monkeypatch.setattr(sudoku_solver, "_MAX_NODES", 3)
    with pytest.raises(FieldError, match="search limit"):
        Sudoku(size=4).prepare({"puzzle": PUZZLE})
