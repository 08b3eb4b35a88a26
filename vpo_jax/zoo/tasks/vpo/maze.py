"""The VPO paper's maze: the budget allows the gold or the diamonds but not both, so no route is best at everything."""

import dataclasses
import itertools
import random
import re
from collections.abc import Sequence

from vpo_jax.config.fields import Count
from vpo_jax.data.fields import field, own_completion, raw_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.types import Record, Review, Split
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.vpo.maze_generator import (
    CELLS,
    DECOY,
    DIAMOND,
    EXIT,
    FLOOR,
    GOLD,
    LAVA,
    MOVES,
    START,
    WALL,
    Board,
    Cell,
    distance,
    generate,
)

__all__ = ["DECOY", "DIAMOND", "EXIT", "FLOOR", "GOLD", "LAVA", "START", "WALL", "Maze", "walk"]

_MAX_SIZE = 99
_MOVE = re.compile(rf"\b(?:{'|'.join(MOVES)})\b", re.IGNORECASE | re.ASCII)
_PROMPT = """\
Plan a route through this maze. Each line is a row, the top one first.

{grid}

You begin on S and must get to E in at most {budget} moves, or you score nothing. Stepping on E ends the route.
# is a wall: a move into a wall or off the grid is spent, and you stay where you are. All other cells can be entered.
G is gold and D is a diamond: pick up as many as you can by stepping on them. L is lava: touch as few as you can.
B is a bonus tile and . is plain floor. A cell counts only the first time that you enter it.

Write a route as the words UP, DOWN, LEFT and RIGHT with spaces between them, like this: <route>DOWN LEFT</route>"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Maze(SingleTurnTask):
    """Records are `{"grid": [one string per row], "budget": moves}`."""

    name = "maze"
    tag = "route"
    small_reply_tokens = 12

    size: int | None = None  # odd; by default 9, or 5 when small
    train_size: Count | None = None  # by default 1,000, or 20,000 when small: too many for the tiny policy to memorise
    test_size: Count = 100
    squared_reward: bool = False  # as in the authors' released generator: shares squared, and 1.5 times that after B

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.size is not None and (type(self.size) is not int or self.size not in range(5, _MAX_SIZE + 1, 2)):
            raise UserError(f"The maze's size is {self.size!r}. Give an odd number from 5 to {_MAX_SIZE}.")

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("completion", "gold", "diamond", "avoid_lava")

    def records(self, split: Split) -> Sequence[Record]:
        size, train_size = (5, 20_000) if self.small else (9, 1_000)
        return generate(self.size or size, split, self.test_size if split == "test" else self.train_size or train_size)

    def prepare(self, record: Record) -> Record:
        grid, budget = _read_grid(record), field(record, "budget", int)
        shortest = Board(grid).shortest()
        if shortest == float("inf"):
            raise FieldError("grid", f"has no path from {START} to {EXIT}; open a wall")
        if budget < shortest:
            raise FieldError("budget", f"is {budget}, but the shortest route takes {shortest} moves; raise it")
        others = {key: value for key, value in record.items() if key != "completion"}
        return {**others, "grid": grid, "budget": budget, **own_completion(record)}

    def prompt(self, record: Record) -> str:
        rows = [" ".join(row) for row in record["grid"]]
        return " ".join(rows) if self.small else _PROMPT.format(grid="\n".join(rows), budget=record["budget"])

    def parse(self, record: Record, text: str) -> str | None:
        """The moves that get played. Any past the budget or the exit are left out, so they make no route distinct."""
        text = after_reasoning(text)
        marked = marked_answer(text, ("route", "route_1", "answer"), more_lines=rf"[^A-Za-z\n]*+(?i:{_MOVE.pattern}).*")
        moves = [move.upper() for move in _MOVE.findall(text if marked is None else marked)]
        return " ".join(moves[: len(walk(record, " ".join(moves))) - 1]) or None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        grid = record["grid"]
        touched = [grid[row][column] for row, column in set(walk(record, answer))]
        if EXIT not in touched:
            return (0.0, 0.0, 0.0, 0.0)
        cells = "".join(grid)
        gold, diamond, lava = (touched.count(tile) / max(cells.count(tile), 1) for tile in (GOLD, DIAMOND, LAVA))
        shares = [gold, diamond, 1 - lava]
        if self.squared_reward:
            shares = [min(share**2 * (1.5 if DECOY in touched else 1), 1.0) for share in shares]
        return (1.0, *shares)

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        return rewards[0] == 1

    def public(self, record: Record) -> Record:
        return {"grid": record["grid"], "budget": record["budget"]}

    def review(self, public: Record, answer: str) -> Review:
        """A route that arrives scores its weighted reward. One that does not scores less, by the way still to go."""
        rewards, weights = self.reward(public, answer), self.weights(public)
        cells, moves = walk(public, answer), answer.split()
        if self.solved(public, rewards):
            touched, tiles = [public["grid"][row][column] for row, column in set(cells)], "".join(public["grid"])
            counts = ", ".join(f"{touched.count(x)} of {tiles.count(x)} {x}" for x in (GOLD, DIAMOND, LAVA))
            score = sum(weight * reward for weight, reward in zip(weights, rewards, strict=True))
            return Review(True, score, "" if self.small else f"The route reaches E, and enters {counts}.")
        board, (row, column) = Board(public["grid"]), cells[-1]
        left = distance(board.rings(board.exit), board.bit(cells[-1]))
        feedback = (
            f"The route does not reach E. It spends {len(moves)} of {public['budget']} moves, and ends at row "
            f"{row + 1}, column {column + 1}, counted from 1 at the top left. Its distance from E is {left}."
        )
        if bumps := [number for number in range(1, len(cells)) if cells[number] == cells[number - 1]]:
            feedback += f" Move {bumps[0]}, {moves[bumps[0] - 1]}, runs into a wall or off the grid."
        score = weights[0] * max(1 - left / board.shortest(), 0.0)
        return Review(False, score, f"short {left}" if self.small else feedback)

    def example(self, record: Record, rng: random.Random) -> str | None:
        """A shortest route through a random cell, among the cells that the budget allows."""
        board = Board(record["grid"])
        from_start, from_exit = board.rings(board.start), board.rings(board.exit)
        if distance(from_exit, board.start) > record["budget"]:
            return None
        while True:
            via = 1 << int(rng.random() * board.open.bit_length())
            if distance(from_start, via) + distance(from_exit, via) <= record["budget"]:
                break
        path = [*reversed(board.descend(via, from_start, rng)), via, *board.descend(via, from_exit, rng)]
        names = {down * board.stride + right: name for name, (down, right) in MOVES.items()}
        route = " ".join([names[to.bit_length() - at.bit_length()] for at, to in itertools.pairwise(path)])
        return route if self.small else f"<route>{route}</route>"


def walk(record: Record, answer: str) -> list[Cell]:
    """The start, then the (row, column) after each played move of a parsed answer. A bump repeats a cell."""
    grid = record["grid"]
    height, width = len(grid), len(grid[0])
    row, column = divmod("".join(grid).index(START), width)
    cells = [(row, column)]
    for move in answer.split()[: record["budget"]]:
        down, right = MOVES[move]
        if 0 <= row + down < height and 0 <= column + right < width and grid[row + down][column + right] != WALL:
            row, column = row + down, column + right
        cells.append((row, column))
        if grid[row][column] == EXIT:
            break
    return cells


def _read_grid(record: Record) -> list[str]:
    text = raw_field(record, "grid")
    is_bare = isinstance(text, str) and text.strip()[:1] not in ("", "[")  # a CSV cell, with space between the rows
    grid = str(text).split() if is_bare else field(record, "grid", list)
    if not grid or not all(isinstance(row, str) for row in grid):
        raise FieldError("grid", 'must be a list of strings, one for each row, such as ["S.G", "D#.", "L.E"]')
    if len({len(row) for row in grid}) > 1:
        raise FieldError("grid", "has rows of different lengths; give each row one character per cell")
    if max(len(grid), len(grid[0])) > _MAX_SIZE:
        raise FieldError("grid", f"is {len(grid)}×{len(grid[0])}, over the limit of {_MAX_SIZE} cells a side")
    cells = "".join(grid)
    if unknown := set(cells) - set(CELLS):
        raise FieldError("grid", f"has the unknown cell {min(unknown)!r}; use only {' '.join(CELLS)}")
    for tile in (START, EXIT):
        if cells.count(tile) != 1:
            raise FieldError("grid", f"must have exactly one {tile}, but has {cells.count(tile)}")
    return list(grid)
