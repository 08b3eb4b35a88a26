"""Random mazes, and shortest paths in them."""

import functools
import random
from collections.abc import Sequence

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import draw_distinct
from vpo_jax.types import Record, Split

START, EXIT, GOLD, DIAMOND, LAVA, DECOY, WALL, FLOOR = "S", "E", "G", "D", "L", "B", "#", "."
CELLS = START + EXIT + GOLD + DIAMOND + LAVA + DECOY + WALL + FLOOR
MOVES = {"UP": (-1, 0), "DOWN": (1, 0), "LEFT": (0, -1), "RIGHT": (0, 1)}

Cell = tuple[int, int]  # row and column, from 0


class Board:
    """A grid for breadth-first search. A set of cells is an int with a bit for each, so a step is four shifts."""

    def __init__(self, grid: Sequence[str], blocked: str = WALL) -> None:
        text = WALL.join(grid)  # The wall between rows keeps a shift from wrapping round.
        self.stride = len(grid[0]) + 1
        self.start, self.exit = 1 << text.index(START), 1 << text.index(EXIT)
        self.open = int(text[::-1].translate(_open_digits(blocked)), 2) & ~self.exit  # No path leads through the exit.

    def bit(self, cell: Cell) -> int:
        return 1 << (cell[0] * self.stride + cell[1])

    def rings(self, source: int) -> list[int]:
        """The cells at distance 0, 1, 2, ... from `source`."""
        rings, ring, unseen, stride = [], source, self.open & ~source, self.stride
        while ring:
            rings.append(ring)
            ring = (ring << 1 | ring >> 1 | ring << stride | ring >> stride) & unseen
            unseen ^= ring
        return rings

    def descend(self, cell: int, rings: Sequence[int], rng: random.Random) -> list[int]:
        """The cells of a random shortest path from `cell` to the source of `rings`, without `cell`."""
        path, stride = [], self.stride
        for ring in reversed(rings[: int(distance(rings, cell))]):
            options = [step for step in (cell << 1, cell >> 1, cell << stride, cell >> stride) if step & ring]
            cell = options[int(rng.random() * len(options))]
            path.append(cell)
        return path

    def shortest(self) -> float:
        """The fewest moves from start to exit."""
        return distance(self.rings(self.exit), self.start)


def distance(rings: Sequence[int], cell: int) -> float:
    """The index of the ring that holds `cell`; infinite if it is out of reach."""
    for index, ring in enumerate(rings):
        if ring & cell:
            return index
    return float("inf")


@functools.lru_cache(maxsize=8)
def generate(size: int, split: Split, count: int) -> tuple[Record, ...]:
    """The first `count` mazes of a split, all different."""
    rng = random.Random(f"maze {size} {split}")
    found = draw_distinct(lambda: _draw(size, rng), "grid", split, count, one_in=16)
    if len(found) < count:
        raise UserError(f"Found only {len(found)} different {size}×{size} mazes. Lower {split}_size or raise size.")
    return tuple(found)


def _draw(size: int, rng: random.Random) -> Record | None:
    """A maze in which the budget allows either treasure corner but not both, or None if the draw is not one."""
    last = size - 1
    corners = [(0, 0), (0, last), (last, last), (last, 0)]
    turn, side = 0 if size == 5 else rng.randrange(4), rng.choice((1, 3))  # Small mazes all start at the top left.
    start, gold, end, diamond = (corners[(turn + offset) % 4] for offset in (0, side, 2, -side))
    tiles = {start: START, end: EXIT}
    if not (_fill_small if size == 5 else _fill_carved)(tiles, size, {GOLD: gold, DIAMOND: diamond}, rng):
        return None
    rows = [[FLOOR] * size for _ in range(size)]
    for (row, column), tile in tiles.items():
        rows[row][column] = tile
    grid = ["".join(row) for row in rows]

    board = Board(grid)
    from_start, from_exit = board.rings(board.start), board.rings(board.exit)
    (to_gold, gold_to_exit), (to_diamond, diamond_to_exit) = (
        (distance(from_start, cell), distance(from_exit, cell)) for cell in (board.bit(gold), board.bit(diamond))
    )
    either = max(to_gold + gold_to_exit, to_diamond + diamond_to_exit)
    across = distance(board.rings(board.bit(gold)), board.bit(diamond))
    both = across + min(to_gold + diamond_to_exit, to_diamond + gold_to_exit)
    budget = 10 if size == 5 else either + 7
    fair = either <= budget < both and Board(grid, blocked=WALL + LAVA).shortest() <= budget
    return {"grid": grid, "budget": budget} if fair else None


def _fill_small(tiles: dict[Cell, str], size: int, corners: dict[str, Cell], rng: random.Random) -> bool:
    """An open room: 2 of each item within a step of its corner, 2 lava off the border, and 3 walls."""
    for item, corner in corners.items():
        _scatter(tiles, item, 2, _near(corner, 1, size), rng)
    _scatter(tiles, LAVA, 2, _square(1, size - 2), rng)
    return _scatter(tiles, WALL, 3, _square(0, size - 1), rng)


def _fill_carved(tiles: dict[Cell, str], size: int, corners: dict[str, Cell], rng: random.Random) -> bool:
    """The paper's layout: a spanning maze with most walls opened again, and 3 to 5 of each item and of lava."""
    walls = _spanning_walls(size, rng)
    opened = rng.randint(len(walls) * 18 // 32, len(walls) * 28 // 32)  # 18 to 28 of the 32 at size 9
    tiles.update(dict.fromkeys(rng.sample(walls, len(walls) - opened), WALL))
    tiles[size // 2, size // 2] = DECOY
    for row, column in _square(1, size - 2):  # An opened cell that is walled in could hold an item out of reach.
        if all(tiles.get((row + down, column + right)) == WALL for down, right in MOVES.values()):
            return False
    areas = {item: _near(corner, 2, size) for item, corner in corners.items()} | {LAVA: _square(2, size - 3)}
    return all(_scatter(tiles, tile, rng.randint(3, 5), area, rng) for tile, area in areas.items())


def _spanning_walls(size: int, rng: random.Random) -> list[Cell]:
    """The walls that a random depth-first walk leaves between the cells with even coordinates."""
    walls = set(_square(0, size - 1)) - {(0, 0)}
    trail = [(0, 0)]
    while trail:
        row, column = trail[-1]
        ways = [(down, right) for down, right in MOVES.values() if (row + 2 * down, column + 2 * right) in walls]
        if ways:
            down, right = rng.choice(ways)
            trail.append((row + 2 * down, column + 2 * right))
            walls -= {(row + down, column + right), trail[-1]}
        else:
            trail.pop()
    return sorted(walls)


def _scatter(tiles: dict[Cell, str], tile: str, count: int, area: Sequence[Cell], rng: random.Random) -> bool:
    """Puts `tile` on `count` empty cells of `area`, if it has that many."""
    empty = [cell for cell in area if cell not in tiles]
    if len(empty) >= count:
        tiles.update(dict.fromkeys(rng.sample(empty, count), tile))
    return len(empty) >= count


@functools.cache
def _square(first: int, last: int) -> tuple[Cell, ...]:
    return tuple((row, column) for row in range(first, last + 1) for column in range(first, last + 1))


@functools.cache
def _near(corner: Cell, steps: int, size: int) -> tuple[Cell, ...]:
    return tuple(cell for cell in _square(0, size - 1) if abs(cell[0] - corner[0]) + abs(cell[1] - corner[1]) <= steps)


@functools.cache
def _open_digits(blocked: str) -> dict[int, str]:
    return {ord(cell): "0" if cell in blocked else "1" for cell in CELLS}
