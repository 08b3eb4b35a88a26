"""Put the missing queens back. A cell is a row of the board, and its digit is the column of that row's queen."""

import dataclasses
import functools
import random
import re
from collections.abc import Sequence
from typing import Annotated

from vpo_jax.config.fields import Range
from vpo_jax.zoo.tasks.reves.puzzle import BLANK, ROWS, Puzzle
from vpo_jax.zoo.tasks.vpr.sudoku_solver import DIGITS

_PROMPT = """\
This {size}×{size} board needs {size} queens, one in each row, with no two in the same column or on the same diagonal. \
Q is a queen that must stay where it is, and a dot is an empty square.

{board}

Add the missing queens. End your reply with the column of each row's queen, from the top row down, counting columns \
from 1 at the left: {size} numbers with spaces between them, inside <answer> and </answer>."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class NQueens(Puzzle):
    """The record `{"puzzle": "2.61.5"}` has a queen in column 2 of row 1, and none yet in rows 2 and 5."""

    name = "n_queens"

    size: Annotated[int, Range(4, 9)] = 6  # cells a side, and the number of queens

    @property
    def cells(self) -> Sequence[str]:
        return ROWS[: self.size]

    def blank_limits(self) -> tuple[int, int, int]:
        return 1, 3, self.size - 1

    def clash(self, cell: int, digit: str, peer: int, other: str) -> bool:
        return abs(int(digit) - int(other)) in (0, abs(cell - peer))

    def solve(self, puzzle: str) -> str | None:
        return next(filter(re.compile(puzzle).fullmatch, self._solutions), None)  # A blank matches any digit.

    def draw(self, blanks: int, rng: random.Random) -> str:
        removed = rng.sample(range(self.size), blanks)
        return "".join(BLANK if row in removed else digit for row, digit in enumerate(rng.choice(self._solutions)))

    def pose(self, puzzle: str) -> str:
        squares = "".join("Q" if sign == column else BLANK for sign in puzzle for column in DIGITS[: self.size])
        return _PROMPT.format(size=self.size, board=self.layout(squares))

    def explain(self, puzzle: str, answer: str, cells: tuple[int, ...]) -> str:
        first, last = cells[0], cells[-1]
        if first == last:
            return f"The queen of row {first + 1} must stay in column {puzzle[first]}."
        shared = f"column {answer[first]}" if answer[first] == answer[last] else "a diagonal"
        return f"The queens of rows {first + 1} and {last + 1} share {shared}."

    @functools.cached_property
    def _solutions(self) -> list[str]:
        boards = [""]
        for row in range(self.size):
            boards = [
                board + digit
                for board in boards
                for digit in DIGITS[: self.size]
                if not any(self.clash(row, digit, *placed) for placed in enumerate(board))
            ]
        return boards
