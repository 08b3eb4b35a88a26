"""Tic-tac-toe from either side, against a random, a searching or a perfect opponent."""

import dataclasses
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NamedTuple

from vpo_jax.config.fields import Range
from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.vpr.game import Action, Game, Play, uniform
from vpo_jax.zoo.tasks.vpr.tictactoe_search import empty_cells, exact_values, outcome, searched_values

_SIDES = ("X", "O")
_Simulations = Annotated[int, Range(1, 100_000)]
_RULES = """\
You play tic-tac-toe as {side}. X moves first, and the players take turns to mark an empty cell, shown as a dot. \
The first to fill a whole row, column or diagonal wins. A full board without such a line is a draw.
End your reply with the row and the column of one empty cell, counted from 1. For row 1, column 3, write \
<action>1 3</action>. Anything else loses the game."""


class Board(NamedTuple):
    mine: int  # the policy's cells, as bits
    theirs: int
    side: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class TicTacToe(Game[Board]):
    """Records are `{"side": "X" or "O", "seed": the opponent's}`."""

    name = "tictactoe"
    default_sizes = (3, 3)
    small_reply_tokens = 2
    small_script_noise = 0.9

    size: Literal[3, 4] | None = None  # cells a side; by default 3
    opponent: Literal["random", "mcts", "perfect"] | None = None  # by default perfect, or random when small
    opponent_simulations: _Simulations = 1000  # for each move of the opponent mcts
    simulations: _Simulations | None = None  # of an MCTS oracle; by default the oracle is exact

    @property
    def _opponent(self) -> str:
        return self.opponent or ("random" if self.small else "perfect")

    def deals(self, rng: random.Random) -> Iterator[tuple[str, Record]]:
        while True:
            seed = rng.getrandbits(48)
            yield str(seed), {"side": rng.choice(_SIDES), "seed": seed}

    def prepare(self, record: Record) -> Record:
        side = field(record, "side", str).strip().upper()
        if side not in _SIDES:
            raise FieldError("side", "must be X, who moves first, or O.")
        return {**record, "side": side, "seed": field(record, "seed", int)}

    def instructions(self, record: Record) -> str:
        return "" if self.small else _RULES.format(side=record["side"])

    def set_up(self, record: Record) -> Board:
        board = Board(0, 0, record["side"])
        return board if board.side == "X" else self._answer(board, Play(board, record["seed"]))

    def cells(self, board: Board) -> str:
        signs = ".XO" if self.small or board.side == "X" else ".OX"  # The tiny policy always sees itself as X.
        return "".join([signs[(board.mine >> i & 1) + 2 * (board.theirs >> i & 1)] for i in range(self.width**2)])

    def best(self, board: Board) -> Sequence[Action]:
        return [self.actions[cell][""] for cell in _top(exact_values(self.width, board.mine, board.theirs))]

    def approved(self, play: Play[Board]) -> Sequence[Action]:
        if self.simulations is None:
            return self.best(play.board)
        values = searched_values(self.width, play.board.mine, play.board.theirs, self.simulations, play.key("oracle"))
        return [self.actions[cell][""] for cell in _top(values)]

    def advance(self, play: Play[Board], action: Action) -> tuple[Board, bool, bool]:
        board = play.board._replace(mine=play.board.mine | 1 << action.cell)
        if self._result(board) is None:
            board = self._answer(board, play)
        result = self._result(board)
        return board, result is not None, result == 1 or (result == 0 and self._opponent != "random")

    def completion(self, board: Board) -> float:
        return float(self._result(board) is not None)

    def progress(self, world: Play[Board]) -> float:
        return 0  # The end of a game is no progress: it may be a loss.

    def figures(self, world: Play[Board]) -> Mapping[str, float]:
        name = "return_first" if world.board.side == "X" else "return_second"
        return {**super().figures(world), name: -1.0 if world.forfeited else float(self._result(world.board) or 0)}

    def _result(self, board: Board) -> int | None:
        return outcome(self.width, board.mine, board.theirs)

    def _answer(self, board: Board, play: Play[Board]) -> Board:
        """The board after the opponent's move."""
        position = (self.width, board.theirs, board.mine)
        cells: Sequence[int] = empty_cells(self.width, board.mine | board.theirs)
        if self._opponent == "perfect":
            cells = _top(exact_values(*position))
        elif self._opponent == "mcts":
            cells = _top(searched_values(*position, self.opponent_simulations, play.key("search")))
        return board._replace(theirs=board.theirs | 1 << cells[int(uniform(play.key("opponent")) * len(cells))])


def _top(values: Mapping[int, float]) -> list[int]:
    highest = max(values.values())
    return [cell for cell, value in values.items() if value == highest]
