"""A maze in which good routes are rare: twelve items of three kinds lie in three regions, and a route can sweep one."""

import dataclasses
import functools
import random
from collections.abc import Sequence

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import draw_distinct
from vpo_jax.types import Record, Review, Split
from vpo_jax.zoo.tasks.vpo.maze import Maze, walk
from vpo_jax.zoo.tasks.vpo.maze_generator import (
    DECOY,
    DIAMOND,
    EXIT,
    FLOOR,
    GOLD,
    MOVES,
    START,
    WALL,
    Board,
    distance,
)

_ITEMS = {"gold": GOLD, "diamond": DIAMOND, "bonus": DECOY}
_SIZE, _BUDGET, _EACH, _WALLS = 5, 12, 4, 3
_PROMPT = """\
Plan a route through this maze. Each line is a row, the top one first.

{grid}

You begin on S and must get to E in at most {budget} moves, or you score nothing. Stepping on E ends the route.
# is a wall: a move into a wall or off the grid is spent, and you stay where you are. All other cells can be entered.
G is gold, D is a diamond and B is a bonus: pick up as many as you can by stepping on them.

Write a route as the words UP, DOWN, LEFT and RIGHT with spaces between them, like this: <route>DOWN LEFT</route>"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class HardMaze(Maze):
    """Each objective is the share of one kind of item that a route brings to the exit. Arriving earns nothing more."""

    name = "maze_hard"
    small_reply_tokens = _BUDGET + 2

    prices: tuple[float, ...] = (1.0, 1.0, 1.0)  # the relative weights of gold, diamond and bonus in the score

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size not in (None, _SIZE) or self.squared_reward:
            raise UserError("maze_hard has one size and one reward. Leave out size and squared_reward.")
        if len(self.prices) != len(_ITEMS) or min(self.prices) < 0 or not 0 < sum(self.prices) < float("inf"):
            raise UserError(f"prices is {self.prices}. Give three that are not negative or all 0, as in prices=1+3+0.")

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(_ITEMS)

    def weights(self, record: Record) -> tuple[float, ...]:
        return tuple(price / sum(self.prices) for price in self.prices)

    def records(self, split: Split) -> Sequence[Record]:
        return _generate(split, self.test_size if split == "test" else self.train_size or 20_000)

    def prompt(self, record: Record) -> str:
        grid = "\n".join(" ".join(row) for row in record["grid"])
        return super().prompt(record) if self.small else _PROMPT.format(grid=grid, budget=record["budget"])

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        touched = [record["grid"][row][column] for row, column in set(walk(record, answer))]
        return _shares(record, touched if EXIT in touched else [])

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        return max(rewards) == 1

    def review(self, public: Record, answer: str) -> Review:
        rewards = self.reward(public, answer)
        score = sum(weight * reward for weight, reward in zip(self.weights(public), rewards, strict=True))
        shares = ", ".join(f"{share:.0%} of {item}" for item, share in zip(_ITEMS.values(), rewards, strict=True))
        return Review(self.solved(public, rewards), score, "" if self.small else f"The route brings {shares} to E.")


def reachable_rewards(record: Record) -> list[tuple[float, ...]]:
    """Every reward vector that some route earns, by a search over the position and the items picked up."""
    tiles = {(row, column): x for row, line in enumerate(record["grid"]) for column, x in enumerate(line) if x != WALL}
    states = {(cell, frozenset[tuple[int, int]]()) for cell, tile in tiles.items() if tile == START}
    found = set()
    for _ in range(record["budget"]):
        moved = {
            ((row + down, column + right), held) for (row, column), held in states for down, right in MOVES.values()
        }
        found |= {_shares(record, [tiles[x] for x in held]) for cell, held in moved if tiles.get(cell) == EXIT}
        states = {
            (cell, held | {cell} if tiles[cell] in _ITEMS.values() else held)
            for cell, held in moved
            if tiles.get(cell, EXIT) != EXIT
        }
    return sorted(found)


def _shares(record: Record, picked: Sequence[str]) -> tuple[float, ...]:
    cells = "".join(record["grid"])
    return tuple(picked.count(item) / max(cells.count(item), 1) for item in _ITEMS.values())


@functools.lru_cache(maxsize=8)
def _generate(split: Split, count: int) -> tuple[Record, ...]:
    rng = random.Random(f"maze_hard {split}")
    found = draw_distinct(lambda: _draw(rng), "grid", split, count, one_in=16)
    if len(found) < count:
        raise UserError(f"Found only {len(found)} different mazes. Lower {split}_size.")
    return tuple(found)


def _draw(rng: random.Random) -> Record | None:
    """Gold lies in one far corner, diamonds in the other, and bonuses on the band between. Every item is in reach."""
    cells = [divmod(place, _SIZE) for place in range(_SIZE**2)]
    tiles, side = {cells[0]: START, cells[-1]: EXIT}, rng.choice((1, -1))
    for item, offsets in (GOLD, (2, 3, 4)), (DIAMOND, (-2, -3, -4)), (DECOY, (-1, 0, 1)):
        region = [(row, column) for row, column in cells[1:-1] if side * (column - row) in offsets]
        tiles |= dict.fromkeys(rng.sample(region, _EACH), item)
    items = list(tiles)[2:]
    tiles |= dict.fromkeys(rng.sample([cell for cell in cells if cell not in tiles], _WALLS), WALL)
    grid = ["".join(tiles.get((row, column), FLOOR) for column in range(_SIZE)) for row in range(_SIZE)]
    board = Board(grid)
    there, back = board.rings(board.start), board.rings(board.exit)
    in_reach = all(distance(there, x) + distance(back, x) <= _BUDGET for x in map(board.bit, items))
    return {"grid": grid, "budget": _BUDGET} if in_reach else None
