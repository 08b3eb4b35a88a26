"""A small Sudoku, answered whole. The task `sudoku` plays one digit a turn."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Sequence
from typing import Literal

from vpo_jax.zoo.tasks.reves.puzzle import ROWS, Puzzle
from vpo_jax.zoo.tasks.vpr.sudoku_solver import BOXES, make_puzzle, solutions

_BLANK_LIMITS = {4: (6, 12, 12), 6: (14, 22, 25), 9: (30, 45, 55)}  # Beyond the last, few draws keep one solution.
_PROMPT = """\
Fill in this Sudoku. Each row, each column and each box of {tall} rows by {wide} columns must hold every digit from 1 \
to {size} once. A dot is a blank, and the digits shown must stay.

{grid}

End your reply with the whole grid, one row to a line, inside <answer> and </answer>."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class MiniSudoku(Puzzle):
    """Cells go row by row. Generated puzzles have one solution; a user's may have several, and any of them is right."""

    name = "mini_sudoku"

    size: Literal[4, 6, 9] = 4  # cells a side, and the largest digit

    @functools.cached_property
    def cells(self) -> Sequence[str]:
        return [f"{row}{column + 1}" for row in ROWS[: self.size] for column in range(self.size)]

    def blank_limits(self) -> tuple[int, int, int]:
        return _BLANK_LIMITS[self.size]

    def clash(self, cell: int, digit: str, peer: int, other: str) -> bool:
        return digit == other and self._shared_unit(cell, peer) is not None

    def solve(self, puzzle: str) -> str | None:
        return next(solutions(puzzle), None)

    def draw(self, blanks: int, rng: random.Random) -> str:
        return next(filter(None, (make_puzzle(self.size, blanks, rng) for _ in itertools.count())))[0]

    def pose(self, puzzle: str) -> str:
        tall, wide = BOXES[self.size]
        return _PROMPT.format(tall=tall, wide=wide, size=self.size, grid=self.layout(puzzle))

    def explain(self, puzzle: str, answer: str, cells: tuple[int, ...]) -> str:
        places = [f"row {cell // self.size + 1}, column {cell % self.size + 1}" for cell in cells]
        if len(cells) == 1:
            return f"The given {puzzle[cells[0]]} at {places[0]} must stay."
        return f"One {self._shared_unit(*cells)} holds {answer[cells[0]]} twice: at {places[0]} and at {places[1]}."

    def _shared_unit(self, cell: int, peer: int) -> str | None:
        tall, wide = BOXES[self.size]
        (row, column), (other_row, other_column) = divmod(cell, self.size), divmod(peer, self.size)
        if row == other_row or column == other_column:
            return "row" if row == other_row else "column"
        return "box" if (row // tall, column // wide) == (other_row // tall, other_column // wide) else None
