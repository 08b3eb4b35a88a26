import collections
import math
import random

import pytest

from vpo_jax.errors import UserError
from vpo_jax.zoo.tasks.vpo import maze_generator
from vpo_jax.zoo.tasks.vpo.maze import Maze
from vpo_jax.zoo.tasks.vpo.maze_generator import generate


def find(grid, tiles):
    return [(row, column) for row, line in enumerate(grid) for column, tile in enumerate(line) if tile in tiles]


def steps(grid, source, target, passable="SEGDLB."):
    """A plain breadth-first search that stops at the exit."""
    unseen, queue = set(find(grid, passable)), collections.deque([(source, 0)])
    while queue:
        (row, column), count = queue.popleft()
        if (row, column) == target:
            return count
        for cell in unseen & {(row + 1, column), (row - 1, column), (row, column + 1), (row, column - 1)}:
            if grid[row][column] != "E":
                unseen.remove(cell)
                queue.append((cell, count + 1))
    return math.inf


@pytest.mark.parametrize("size", [5, 7, 9, 13])
def test_mazes_keep_the_rules(size):
    last, layouts = size - 1, set()
    corners = {(0, 0), (0, last), (last, 0), (last, last)}
    counts, reach, margin = ({2}, 1, 1) if size == 5 else ({3, 4, 5}, 2, 2)
    for record in generate(size, "train", 60):
        grid, budget = record["grid"], record["budget"]
        assert Maze().prepare(record) == record
        (start,), (end,) = find(grid, "S"), find(grid, "E")
        assert start in corners
        assert end == (last - start[0], last - start[1])
        gold, diamond = (
            next(
                corner
                for corner in corners - {start, end}
                if all(abs(row - corner[0]) + abs(column - corner[1]) <= reach for row, column in find(grid, item))
            )
            for item in "GD"
        )
        layouts.add((start, gold))
        assert gold != diamond
        assert {len(find(grid, tile)) for tile in "GDL"} <= counts
        assert all(margin <= index <= last - margin for cell in find(grid, "L") for index in cell)
        assert find(grid, "B") == ([] if size == 5 else [(size // 2, size // 2)])

        either = max(steps(grid, start, corner) + steps(grid, corner, end) for corner in (gold, diamond))
        assert budget == (10 if size == 5 else either + 7) >= either
        for first, second in ((gold, diamond), (diamond, gold)):
            assert steps(grid, start, first) + steps(grid, first, second) + steps(grid, second, end) > budget
        assert steps(grid, start, end, passable="SEGDB.") <= budget
    assert len(layouts) == (2 if size == 5 else 8)


def test_wall_counts():
    assert {len(find(record["grid"], "#")) for record in generate(5, "train", 60)} == {3}
    assert {len(find(record["grid"], "#")) for record in generate(9, "train", 60)} <= set(range(32 - 28, 32 - 18 + 1))


def test_the_carved_maze_spans_every_room():
    walls = maze_generator._spanning_walls(9, random.Random(0))
    grid = ["".join("#" if (row, column) in walls else "." for column in range(9)) for row in range(9)]
    assert len(walls) == 32
    assert all(steps(grid, (0, 0), (row, column)) < math.inf for row in range(0, 9, 2) for column in range(0, 9, 2))


def test_splits_are_repeatable_and_share_no_maze():
    task = Maze(small=True)
    train, test = ({tuple(record["grid"]) for record in task.records(split)} for split in ("train", "test"))
    assert (len(train), len(test), len(train & test)) == (20_000, 100, 0)
    assert Maze(size=5, train_size=7).records("train") == task.records("train")[:7]
    assert len(Maze(test_size=1).records("test")[0]["grid"]) == 9


def test_asking_for_more_mazes_than_exist_ends_in_an_error(monkeypatch):
    monkeypatch.setattr(maze_generator, "_draw", lambda size, rng: {"grid": ["SE"], "budget": 1})
    with pytest.raises(UserError, match="Lower train_size"):
        generate(5, "train", 2)
