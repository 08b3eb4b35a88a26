"""Minesweeper. The oracle is the exact posterior, so a best guess is right even when it hits a mine."""

import collections
import dataclasses
import functools
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal, NamedTuple

from vpo_jax.config.fields import Count, Range
from vpo_jax.data.fields import field, raw_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.vpr.game import Action, Game, Play

_RULES = """\
You play Minesweeper. A dot is a hidden cell, F is a flag, and a digit counts the mines in the 8 cells around it. \
You win by revealing every cell that has no mine. You lose if you reveal a mine, or if you flag a cell that the digits \
and the number of mines do not prove to be one. Flags are optional. If no cell is surely safe, take the least risk.
End your reply with one action on a hidden cell, with its row and column counted from 1. For row 1, column 3, write \
<action>reveal 1 3</action> or <action>flag 1 3</action>. Anything else ends the game."""


class Board(NamedTuple):
    seen: str  # row by row: "." if hidden, "F" if flagged, else the clue
    layout: str  # "*" for a mine, else "."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Minesweeper(Game[Board]):
    """Records are `{"grid": [one string per row, "*" for a mine], "start": [row, column] that is opened first}`."""

    name = "minesweeper"
    default_sizes = (5, 4)
    small_reply_tokens = 2
    small_script_noise = 0.6

    size: Annotated[int, Range(4, 9)] | None = None  # cells a side; by default 5, or 4 when small
    mines: Count | None = None  # by default a fifth of the cells
    opening: Literal["centre", "random"] | None = None  # by default the centre; 4×4 has none, and opens anywhere

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.mines or 0) > (most := self.width**2 - 10):
            raise UserError(f"The task option 'mines' is {self.mines}. At this size, make it at most {most}.")

    @property
    def _mines(self) -> int:
        return self.mines or self.width**2 // 5

    def deals(self, rng: random.Random) -> Iterator[tuple[str, Record] | None]:
        width = self.width
        anywhere = self.opening == "random" if self.opening else width == 4
        while True:
            start = rng.randrange(width**2) if anywhere else width // 2 * (width + 1)
            outside = [cell for cell in range(width**2) if cell != start and cell not in _neighbours(width)[start]]
            mines = rng.sample(outside, self._mines)
            layout = "".join("*" if cell in mines else "." for cell in range(width**2))
            grid = [layout[first : first + width] for first in range(0, width**2, width)]
            record = {"grid": grid, "start": [start // width + 1, start % width + 1]}
            yield (layout, record) if self.completion(self.set_up(record)) < 1 else None

    def prepare(self, record: Record) -> Record:
        width, given = self.width, raw_field(record, "grid")
        spaced = isinstance(given, str) and not given.lstrip().startswith("[")  # as in a CSV cell
        grid = field(record, "grid", str).split() if spaced else field(record, "grid", list[str])
        if len(grid) != width or any(len(row) != width for row in grid):
            raise FieldError("grid", f"must have {width} rows of {width} cells. For others, set the option 'size'.")
        layout = "".join(grid)
        if set(layout) != {".", "*"}:
            raise FieldError("grid", "must hold * for each mine and . for each safe cell, and at least one of each.")
        if self.small and layout.count("*") != self._mines:
            raise FieldError("grid", f"must have {self._mines} mines, as a small prompt states no count. Set 'mines'.")
        start = field(record, "start", list[int], [width // 2 + 1] * 2)
        if len(start) != 2 or not all(1 <= number <= width for number in start):
            raise FieldError("start", f"must be a row and a column from 1 to {width}, such as [1, 2].")
        if grid[start[0] - 1][start[1] - 1] == "*":
            raise FieldError("start", f"is {start}, which is a mine. Name a safe cell to open first.")
        prepared = {**record, "grid": grid, "start": start, "seed": self.read_seed(record, layout)}
        if self.completion(self.set_up(prepared)) == 1:
            raise FieldError("grid", f"is won as soon as {start} is opened. Add a mine, or give another 'start'.")
        return prepared

    def instructions(self, record: Record) -> str:
        return "" if self.small else _RULES

    def heading(self, board: Board) -> str:
        return f"Mines on the board, flagged or not: {board.layout.count('*')}"

    def kinds(self) -> Sequence[str]:
        return ("reveal",) if self.small else ("reveal", "flag")

    def spell(self, place: str, kind: str) -> str:
        return place if self.small else f"{kind} {place}"

    def set_up(self, record: Record) -> Board:
        row, column = record["start"]
        return _reveal(Board("." * self.width**2, "".join(record["grid"])), (row - 1) * self.width + column - 1)

    def cells(self, board: Board) -> str:
        return board.seen

    def best(self, board: Board) -> Sequence[Action]:
        total, mined = count_layouts(board.seen.replace("F", "."), board.layout.count("*"))
        wanted = {"reveal": min(mined.values()), "flag": total}
        return [action for action in self.legal(board) if mined[action.cell] == wanted[action.kind]]

    def advance(self, play: Play[Board], action: Action) -> tuple[Board, bool, bool]:
        board, cell = play.board, action.cell
        if action.kind == "flag":
            flagged = board._replace(seen=f"{board.seen[:cell]}F{board.seen[cell + 1 :]}")
            return flagged, action not in self.best(board), False
        if board.layout[cell] == "*":
            return board, True, False
        board = _reveal(board, cell)
        won = self.completion(board) == 1
        return board, won, won

    def completion(self, board: Board) -> float:
        return (len(board.seen) - board.seen.count(".") - board.seen.count("F")) / board.layout.count(".")


@functools.lru_cache(2**14)
def count_layouts(seen: str, mines: int) -> tuple[int, dict[int, int]]:
    """How many layouts fit the clues and the mine total, and for each hidden cell how many of those mine it.

    Cells under the same clues are interchangeable, so they are filled a group at a time, and partial layouts that
    leave the same needs are merged. The counts are whole numbers, so ties are exact.
    """
    neighbours = _neighbours(math.isqrt(len(seen)))
    total = len(seen)  # The mine total is one more clue, which touches every cell.
    groups = collections.defaultdict(list)
    for cell in (cell for cell, sign in enumerate(seen) if sign == "."):
        groups[(*(other for other in neighbours[cell] if seen[other] != "."), total)].append(cell)
    room = collections.Counter(clue for clues, cells in groups.items() for clue in clues * len(cells))
    # The mines that each clue still needs -> [layouts, then per group so far, those with its first cell mined].
    partial = {(*(0 if sign == "." else int(sign) for sign in seen), mines): [1]}
    for clues, cells in groups.items():
        room.subtract(clues * len(cells))
        extended: dict[tuple[int, ...], list[int]] = {}
        for needs, counts in partial.items():
            minimum = max(0, *(needs[clue] - room[clue] for clue in clues))
            for placed in range(minimum, min(len(cells), *(needs[clue] for clue in clues)) + 1):
                left, ways = list(needs), math.comb(len(cells), placed)
                for clue in clues:
                    left[clue] -= placed
                more = [*(count * ways for count in counts), counts[0] * ways * placed // len(cells)]
                earlier = extended.get(key := tuple(left))
                extended[key] = [a + b for a, b in zip(earlier, more, strict=True)] if earlier else more
        partial = extended
    ((layouts, *by_group),) = partial.values()
    return layouts, {cell: count for cells, count in zip(groups.values(), by_group, strict=True) for cell in cells}


@functools.cache
def _neighbours(width: int) -> list[list[int]]:
    places = list(itertools.product(range(width), repeat=2))
    return [[cell for cell, other in enumerate(places) if 0 < math.dist(place, other) < 2] for place in places]


def _reveal(board: Board, cell: int) -> Board:
    """Opens a safe cell, and all around each 0 that comes to light."""
    seen, pending, neighbours = list(board.seen), [cell], _neighbours(math.isqrt(len(board.seen)))
    while pending:
        if seen[cell := pending.pop()] == ".":
            seen[cell] = str([board.layout[other] for other in neighbours[cell]].count("*"))
            if seen[cell] == "0":
                pending += neighbours[cell]
    return Board("".join(seen), board.layout)
