"""Sudoku, one digit a turn. The oracle is the puzzle's only solution."""

import dataclasses
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import ClassVar, Literal, NamedTuple

from vpo_jax.config.fields import Count
from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.vpr.game import Action, Game, Play
from vpo_jax.zoo.tasks.vpr.sudoku_solver import BOXES, DIGITS, candidate_count, make_puzzle, solutions

_MAX_BLANKS = {4: 12, 6: 25, 9: 55}  # Beyond these, few draws keep a single solution.
_RENAMINGS = 16
_RULES = """\
Solve this Sudoku one cell at a time. In the end, each row, each column and each box of {tall} rows by {wide} columns \
holds every digit from 1 to {width} once. A dot is a blank. A wrong digit {penalty}.
End your reply with the row and the column of one blank, counted from 1, and then its digit. To put 4 in row 1, \
column 3, write <action>1 3 4</action>. Anything else ends the game."""


class Board(NamedTuple):
    grid: str
    solution: str
    blanks: int  # at the start


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sudoku(Game[Board]):
    """Records are `{"puzzle": the cells row by row, with "." or "0" for a blank}`, or the lines of a text file."""

    name = "sudoku"
    line_field: ClassVar[str] = "puzzle"
    default_sizes = (9, 4)
    small_reply_tokens = 3
    small_script_noise = 0.2

    size: Literal[4, 6, 9] | None = None  # cells a side; by default 9, or 4 when small
    blanks: Count | None = None  # by default half of the cells, rounded down
    wrong_digit_ends: bool | None = None  # by default on boards under 9×9, where guessing would succeed

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.blanks or 0) > (most := _MAX_BLANKS[self.width]):
            raise UserError(f"The task option 'blanks' is {self.blanks}. At this size, make it at most {most}.")

    @property
    def _strict(self) -> bool:
        return self.width < 9 if self.wrong_digit_ends is None else self.wrong_digit_ends

    @property
    def max_turns(self) -> int:
        return self.turns or round(self.width**2 * (1 if self._strict else 100 / 81))

    def deals(self, rng: random.Random) -> Iterator[tuple[str, Record] | None]:
        digits = DIGITS[: self.width]
        while True:
            if not (made := make_puzzle(self.width, self.blanks or self.width**2 // 2, rng)):
                yield None
                continue
            for _ in range(_RENAMINGS):  # Renaming the digits is a cheap way to another puzzle, for the other split.
                names = str.maketrans(digits, "".join(rng.sample(digits, self.width)))
                puzzle, solution = (grid.translate(names) for grid in made)
                yield puzzle, {"puzzle": puzzle, "solution": solution}

    def prepare(self, record: Record) -> Record:
        puzzle, width = "".join(field(record, "puzzle", str).split()).replace("0", "."), self.width
        if len(puzzle) != width**2:
            fitting = [size for size in BOXES if size**2 == len(puzzle)]
            fix = f"Pass --task_options=size={fitting[0]}" if fitting else "Write each cell, with . or 0 for a blank"
            raise FieldError("puzzle", f"has {len(puzzle)} cells, but a {width}×{width} grid has {width**2}. {fix}.")
        if unknown := set(puzzle) - {".", *DIGITS[:width]}:
            raise FieldError("puzzle", f"holds {min(unknown)!r}. Use the digits 1 to {width}, and . or 0 for a blank.")
        if "." not in puzzle:
            raise FieldError("puzzle", "has no blank. Write . or 0 in the cells to be filled.")
        found = list(itertools.islice(solutions(puzzle), 2))
        if len(found) != 1:
            problem = "several solutions. Give more digits." if found else "no solution. Check its digits."
            raise FieldError("puzzle", f"has {problem}")
        if "".join(field(record, "solution", str, found[0]).split()) != found[0]:
            raise FieldError("solution", "does not solve the puzzle. Fix it, or leave it out.")
        return {**record, "puzzle": puzzle, "solution": found[0], "seed": self.read_seed(record, puzzle)}

    def instructions(self, record: Record) -> str:
        tall, wide = BOXES[self.width]
        penalty = "ends the game" if self._strict else "is not written, and costs the turn"
        return "" if self.small else _RULES.format(tall=tall, wide=wide, width=self.width, penalty=penalty)

    def kinds(self) -> Sequence[str]:
        return DIGITS[: self.width]

    def set_up(self, record: Record) -> Board:
        return Board(record["puzzle"], record["solution"], record["puzzle"].count("."))

    def cells(self, board: Board) -> str:
        return board.grid

    def best(self, board: Board) -> Sequence[Action]:
        return [self.actions[cell][board.solution[cell]] for cell, sign in enumerate(board.grid) if sign == "."]

    def scripted(self, board: Board) -> Sequence[Action]:
        """The blanks with the fewest candidates, so that a demonstrated digit follows from what the board shows."""
        counts = {action: candidate_count(board.grid, action.cell) for action in self.best(board)}
        minimum = min(counts.values())
        return [action for action, count in counts.items() if count == minimum]

    def advance(self, play: Play[Board], action: Action) -> tuple[Board, bool, bool]:
        board = play.board
        if board.solution[action.cell] != action.kind:
            return board, self._strict, False
        grid = board.grid[: action.cell] + action.kind + board.grid[action.cell + 1 :]
        return board._replace(grid=grid), grid == board.solution, grid == board.solution

    def completion(self, board: Board) -> float:
        return 1 - board.grid.count(".") / board.blanks
