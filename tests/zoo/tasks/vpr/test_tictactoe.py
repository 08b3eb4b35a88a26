import collections
import functools
import random

import pytest

from vpo_jax.errors import FieldError
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpr.tictactoe import Board, TicTacToe
from vpo_jax.zoo.tasks.vpr.tictactoe_search import exact_values, outcome, searched_values


def turn(grid):
    return "XO"[grid.count("X") > grid.count("O")]


def moves(grid):
    return {i: grid[:i] + turn(grid) + grid[i + 1 :] for i, sign in enumerate(grid) if sign == "."}


def lost(grid):
    n = int(len(grid) ** 0.5)
    lines = [grid[i * n : i * n + n] for i in range(n)] + [grid[i::n] for i in range(n)]
    return bool({"X" * n, "O" * n} & {*lines, grid[:: n + 1], grid[n - 1 : -1 : n - 1]})


@functools.cache
def negamax(grid):
    """The reference: on strings, with no pruning."""
    return -1 if lost(grid) else max((-negamax(child) for child in moves(grid).values()), default=0)


def bits(grid):
    return [sum(1 << i for i, sign in enumerate(grid) if sign == side) for side in ("XO", "OX")[turn(grid) == "O"]]


def test_minimax_agrees_with_a_plain_solver_on_every_reachable_position():
    task, seen, pending = TicTacToe(), set(), ["." * 9]
    while pending:
        if (grid := pending.pop()) in seen:
            continue
        seen.add(grid)
        if lost(grid) or "." not in grid:
            assert outcome(3, *bits(grid)) == negamax(grid)
            continue
        values = {cell: -negamax(child) for cell, child in moves(grid).items()}
        assert outcome(3, *bits(grid)) is None
        assert exact_values(3, *bits(grid)) == values
        board = Board(*bits(grid), turn(grid))
        assert task.cells(board) == grid
        assert [action.cell for action in task.best(board)] == [c for c in values if values[c] == negamax(grid)]
        pending += moves(grid).values()
    assert len(seen) == 5478


def test_minimax_agrees_on_late_positions_of_the_larger_board():
    rng, found = random.Random(0), set()
    for _ in range(40):
        grid = "".join(rng.sample("XXXXXOOOO.......", 16))
        if not lost(grid):
            values = {cell: -negamax(child) for cell, child in moves(grid).items()}
            assert exact_values(4, *bits(grid)) == values
            found |= set(values.values())
    assert found == {-1, 0, 1}


@pytest.mark.parametrize("grid", [".........", "X........", "X...O...X", "XO......."])
def test_a_long_search_is_exact(grid):
    assert searched_values(3, *bits(grid), 10_000, "") == exact_values(3, *bits(grid))


def endings(count, **settings):
    task, rng = TicTacToe(**settings), random.Random(0)
    for record in task.records("train")[:count]:
        feedback = task.step(state := task.start(record, Prompting())[1], task.demonstrate(state, rng))
        while feedback.observation is not None:
            feedback = task.step(feedback.state, task.demonstrate(feedback.state, rng))
        name = "return_first" if record["side"] == "X" else "return_second"
        assert set(feedback.metrics) == {name, "completion", "oracle_disagreement"}
        yield feedback.metrics[name], feedback.candidates[0].solved, feedback.metrics["oracle_disagreement"]


def test_more_simulations_disagree_less():
    few, more = (sum(end[2] for end in endings(40, simulations=n, script_noise=1, small=True)) for n in (5, 300))
    assert few > more > 0


def test_a_draw_is_a_success_except_against_the_random_opponent():
    assert {end[:2] for end in endings(200, opponent="perfect", script_noise=0.5)} == {(0, True), (-1, False)}
    assert {end[:2] for end in endings(200, opponent="random")} == {(1, True), (0, False)}
    results = [end[0] for end in endings(30, opponent="mcts", opponent_simulations=200, script_noise=1)]
    assert sum(results) / 30 < -0.6


def test_the_random_opponent_is_uniform_and_draws_afresh_for_each_history():
    task, pairs = TicTacToe(small=True), collections.Counter()
    for seed in range(2000):
        _, state = task.start({"side": "X", "seed": seed}, Prompting())
        pairs[tuple(task.step(state, move).observation.index("_O") for move in ("a1", "a2"))] += 1
    assert len(pairs) == 64
    assert max(pairs.values()) < 60


@pytest.mark.parametrize("reply", ["1 1", "<action>2 2</action>", "<action>0 1</action>", "<action>-1 1</action>"])
def test_an_illegal_move_is_a_loss(reply):
    task = TicTacToe()
    _, state = task.start({"side": "X", "seed": 0}, Prompting())
    first = task.step(state, "Not <action>1 1</action> but <action>(2, 2)</action>")
    assert first.observation.splitlines()[3].split()[3] == "X"
    last = task.step(first.state, reply)
    assert (last.observation, last.metrics["return_first"], last.candidates[0].solved) == (None, -1, False)


def test_records_are_checked():
    assert TicTacToe().prepare({"side": " o", "seed": "7"}) == {"side": "O", "seed": 7}
    for record, name in [({"side": "Z", "seed": 1}, "side"), ({"side": "X"}, "seed")]:
        with pytest.raises(FieldError, match=name):
            TicTacToe().prepare(record)
