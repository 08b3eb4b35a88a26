"""Solving and making Sudoku puzzles. A grid is a string, row by row, with "." for a blank."""

import functools
import itertools
import math
import operator
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vpo_jax.errors import FieldError

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}  # rows and columns of a box, by the grid's width
DIGITS = "123456789"
_MAX_NODES = 200_000  # The hardest published puzzles need a small share of these.


class _Cover(NamedTuple):
    """Sudoku as exact cover. Bit `cell * width + digit - 1` stands for writing that digit in that cell."""

    demands: list[int]  # sets of placements, of each of which a solution has exactly one
    clashes: list[int]  # for each placement, those that it rules out, and itself
    peers: list[Callable[[str], Iterable[str]]]  # for each cell, reads the others of its row, column and box


@functools.cache
def _cover(width: int) -> _Cover:
    tall, wide = BOXES[width]
    units: dict[tuple[object, ...], list[int]] = {}
    for cell in range(width**2):
        row, column = divmod(cell, width)
        for unit in (("row", row), ("column", column), ("box", row // tall, column // wide)):
            units.setdefault(unit, []).append(cell)
    demands = [(2**width - 1) << cell * width for cell in range(width**2)]
    demands += [sum(1 << cell * width + digit for cell in unit) for unit in units.values() for digit in range(width)]
    clashes = [functools.reduce(operator.or_, (d for d in demands if d >> bit & 1)) for bit in range(width**3)]
    peers = [{peer for unit in units.values() if cell in unit for peer in unit} - {cell} for cell in range(width**2)]
    return _Cover(demands, clashes, [operator.itemgetter(*cells) for cells in peers])


def candidate_count(grid: str, cell: int) -> int:
    """How many digits the cell's row, column and box leave to it."""
    width = math.isqrt(len(grid))
    return width + 1 - len({".", *_cover(width).peers[cell](grid)})


def solutions(grid: str, rng: random.Random | None = None) -> Iterator[str]:
    """Every solution, in random order if `rng` is given. Always branches on the demand with the fewest placements."""
    width = math.isqrt(len(grid))
    demands, clashes, _ = _cover(width)
    allowed, placed = 2 ** (width**3) - 1, 0
    for bit in (cell * width + int(sign) - 1 for cell, sign in enumerate(grid) if sign != "."):
        if not allowed >> bit & 1:
            return
        allowed, placed = allowed & ~clashes[bit], placed | 1 << bit
    stack = [(allowed, placed, demands)]
    for _node in range(_MAX_NODES):
        if not stack:
            return
        allowed, placed, demands = stack.pop()
        if not (demands := [demand for demand in demands if not demand & placed]):
            yield "".join(DIGITS[bit % width] for bit in _bits(placed))
            continue
        choices = list(_bits(min([demand & allowed for demand in demands], key=int.bit_count)))
        if rng:
            rng.shuffle(choices)
        stack += [(allowed & ~clashes[bit], placed | 1 << bit, demands) for bit in choices]
    raise FieldError("puzzle", "could not be solved within the search limit. Check its digits.")


def make_puzzle(width: int, blanks: int, rng: random.Random) -> tuple[str, str] | None:
    """A puzzle and its only solution, or None if this draw cannot spare that many digits."""
    puzzle = solution = next(solutions("." * width**2, rng))
    for cell in rng.sample(range(width**2), width**2):
        fewer = f"{puzzle[:cell]}.{puzzle[cell + 1 :]}"
        if candidate_count(fewer, cell) == 1 or len(list(itertools.islice(solutions(fewer), 2))) == 1:
            puzzle = fewer
        if puzzle.count(".") == blanks:
            return puzzle, solution
    return None


def _bits(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1
