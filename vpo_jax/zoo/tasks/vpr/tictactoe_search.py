"""The values of tic-tac-toe moves, exact or by Monte Carlo tree search.

A position is two sets of cells as bits: `mine` for the player to move, and `theirs`. A value is 1, 0 or -1.
"""

import functools
import math
import random

_EXPLORATION = 2.0

_Position = tuple[int, int]


@functools.cache
def _lines(width: int) -> list[int]:
    rows = [range(start, start + width) for start in range(0, width**2, width)]
    columns = [range(start, width**2, width) for start in range(width)]
    diagonals = [range(0, width**2, width + 1), range(width - 1, width**2 - 1, width - 1)]
    return [sum(1 << cell for cell in line) for line in rows + columns + diagonals]


@functools.cache
def empty_cells(width: int, taken: int) -> tuple[int, ...]:
    return tuple(cell for cell in range(width**2) if not taken >> cell & 1)


@functools.cache
def _has_line(width: int, marks: int) -> bool:
    return any(marks & line == line for line in _lines(width))


def outcome(width: int, mine: int, theirs: int) -> int | None:
    """The value of a finished game, or None if it goes on."""
    if _has_line(width, mine) or _has_line(width, theirs):
        return 1 if _has_line(width, mine) else -1
    return None if empty_cells(width, mine | theirs) else 0


@functools.lru_cache(2**14)
def exact_values(width: int, mine: int, theirs: int) -> dict[int, float]:
    """The minimax value of each empty cell."""
    return {
        cell: _forces_win(width, mine | 1 << cell, theirs, False) - _forces_win(width, theirs, mine | 1 << cell, True)
        for cell in empty_cells(width, mine | theirs)
    }


@functools.lru_cache(2**18)
def _forces_win(width: int, attacker: int, defender: int, attacker_moves: bool) -> bool:
    """Minimax as a yes-or-no question, which one good defence settles. That puts the 4×4 board within reach."""
    if (result := outcome(width, attacker, defender)) is not None:
        return result == 1
    threats = [(line, 2 ** (line & attacker).bit_count()) for line in _lines(width) if not line & defender]
    if not threats:
        return False
    bits = [1 << cell for cell in empty_cells(width, attacker | defender)]
    if attacker_moves:
        return any(_forces_win(width, attacker | bit, defender, False) for bit in bits)
    bits.sort(key=lambda bit: -sum(weight for line, weight in threats if line & bit))
    return all(_forces_win(width, attacker, defender | bit, True) for bit in bits)


@functools.lru_cache(256)
def searched_values(width: int, mine: int, theirs: int, simulations: int, seed: str) -> dict[int, float]:
    """The value of each empty cell that the search got to: proven if it could be, else the mean of its simulations."""
    search = _Search(width, random.Random(seed))
    children = search.children((mine, theirs))
    for _ in range(simulations):
        if not (unproven := [child for child in children.values() if child not in search.proven]):
            break
        search.simulate(search.select(unproven))
    return {cell: -search.value(child) for cell, child in children.items() if child in search.visits}


class _Search:
    """UCT with random playouts that also backs up proven values: means alone would never tie for the best."""

    def __init__(self, width: int, rng: random.Random) -> None:
        self.width, self.rng = width, rng
        self.visits: dict[_Position, int] = {}
        self.totals: dict[_Position, float] = {}
        self.proven: dict[_Position, float] = {}

    def children(self, position: _Position) -> dict[int, _Position]:
        mine, theirs = position
        return {cell: (theirs, mine | 1 << cell) for cell in empty_cells(self.width, mine | theirs)}

    def value(self, position: _Position) -> float:
        return self.proven.get(position, self.totals[position] / self.visits[position])

    def select(self, children: list[_Position]) -> _Position:
        if unseen := [child for child in children if child not in self.visits]:
            return self.rng.choice(unseen)
        spread = _EXPLORATION * math.log(sum(self.visits[child] for child in children))
        return max(children, key=lambda child: math.sqrt(spread / self.visits[child]) - self.value(child))

    def simulate(self, position: _Position) -> float:
        """One simulation's result for the player to move."""
        result: float | None = outcome(self.width, *position)
        if result is not None:
            self.proven[position] = result
        else:
            result = self._descend(position) if position in self.visits else self._play_out(*position)
        self.visits[position] = self.visits.get(position, 0) + 1
        self.totals[position] = self.totals.get(position, 0) + result
        return result

    def _descend(self, position: _Position) -> float:
        children = self.children(position).values()
        unproven = [child for child in children if child not in self.proven]
        result = -self.simulate(self.select(unproven)) if unproven else -1
        settled = [-self.proven[child] for child in children if child in self.proven]
        if 1 in settled or len(settled) == len(children):
            self.proven[position] = max(settled)
        return max([result, *settled])

    def _play_out(self, mine: int, theirs: int) -> float:
        sign = 1
        while (result := outcome(self.width, mine, theirs)) is None:
            cell = self.rng.choice(empty_cells(self.width, mine | theirs))
            mine, theirs, sign = theirs, mine | 1 << cell, -sign
        return sign * result
