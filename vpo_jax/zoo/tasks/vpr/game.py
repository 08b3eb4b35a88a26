"""What the games share: a square board, an oracle of adjustable quality, and generated records."""

import abc
import dataclasses
import functools
import hashlib
import itertools
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar, overload

from vpo_jax.config.fields import Count, Share
from vpo_jax.data.fields import field
from vpo_jax.errors import UserError
from vpo_jax.tasks.environment import Environment, Move
from vpo_jax.tasks.parsing import after_reasoning, last_element
from vpo_jax.types import Record, Split

Board = TypeVar("Board")

_SEPARATORS = re.compile(r"[\s,;()\[\]]+")
_TEST_SHARE = 0.25
_MAX_DEALS = 2000


class Action(NamedTuple):
    cell: int  # counted row by row, from 0
    kind: str  # a digit, "reveal" or "flag"; empty where there is only one thing to do with a cell
    text: str  # as the policy writes it

    def __str__(self) -> str:
        return self.text


class Play(NamedTuple, Generic[Board]):
    """The world of a game."""

    board: Board
    seed: int
    history: tuple[str, ...] = ()  # the policy's actions; the opponent's follow from these and the seed
    disagreements: int = 0
    forfeited: bool = False

    def key(self, purpose: str) -> str:
        """All that a random draw may depend on, so that a step is a pure function."""
        return f"{purpose} {self.seed} {self.history}"


def uniform(key: str) -> float:
    """A number in [0, 1) that depends on `key` alone. Far cheaper than seeding a generator."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()) / 2**48


@dataclasses.dataclass(frozen=True, kw_only=True)
class Game(Environment, Generic[Board]):
    """Each turn is a fresh prompt with the whole board. An action names an open cell, and what to do with it."""

    default_sizes: ClassVar[tuple[int, int]]  # the paper's, and the small one

    size: int | None = None  # cells a side
    oracle_flip: Share = 0.0  # how often the oracle's verdict is inverted
    train_size: Count = 100_000
    test_size: Count = 1024

    @abc.abstractmethod
    def deals(self, rng: random.Random) -> Iterator[tuple[str, Record] | None]:
        """Endless random records, each after the text that identifies its problem. None for a draw that failed."""

    @abc.abstractmethod
    def set_up(self, record: Record) -> Board:
        """The board on which the policy first moves."""

    @abc.abstractmethod
    def cells(self, board: Board) -> str:
        """What the policy sees: one character a cell, with "." for those that are open to an action."""

    @abc.abstractmethod
    def best(self, board: Board) -> Sequence[Action]:
        """The actions that the exact oracle approves."""

    @abc.abstractmethod
    def advance(self, play: Play[Board], action: Action) -> tuple[Board, bool, bool]:
        """The next board, whether the game is over, and whether it is a success. `play.history` ends in `action`."""

    @abc.abstractmethod
    def completion(self, board: Board) -> float:
        """How much of the game is done, from 0 to 1."""

    def kinds(self) -> Sequence[str]:
        """What can be done with an open cell."""
        return ("",)

    def spell(self, place: str, kind: str) -> str:
        return f"{place} {kind}".strip()

    def heading(self, board: Board) -> str:
        """The line above the board in a full prompt."""
        return "The board:"

    def approved(self, play: Play[Board]) -> Sequence[Action]:
        """The actions that the oracle in use approves, before any flip."""
        return self.best(play.board)

    def scripted(self, board: Board) -> Sequence[Action]:
        """The best actions that the script chooses from."""
        return self.best(board)

    @property
    def width(self) -> int:
        return self.size or self.default_sizes[self.small]

    @property
    def max_turns(self) -> int:
        return self.turns or self.width**2

    @functools.cached_property
    def actions(self) -> list[dict[str, Action]]:
        """Every action, by cell and kind."""
        return [
            {kind: Action(cell, kind, self.spell(place, kind)) for kind in self.kinds()}
            for cell, place in enumerate(self._places)
        ]

    @functools.cached_property
    def _places(self) -> list[str]:
        pairs = itertools.product(range(self.width), range(1, self.width + 1))
        return [f"{chr(ord('a') + row)}{column}" if self.small else f"{row + 1} {column}" for row, column in pairs]

    @functools.cached_property
    def _spellings(self) -> dict[str, Action]:
        return {action.text: action for by_kind in self.actions for action in by_kind.values()}

    def legal(self, board: Board) -> list[Action]:
        open_cells = (by_kind for by_kind, sign in zip(self.actions, self.cells(board), strict=True) if sign == ".")
        return [action for by_kind in open_cells for action in by_kind.values()]

    def show(self, board: Board) -> str:
        cells, width = self.cells(board), self.width
        if self.small:  # Each word names its cell, so the tiny policy need not work out geometry from positions.
            pairs = zip(self._places, cells, strict=True)
            return " ".join([place if sign == "." else f"{place}_{sign}" for place, sign in pairs])
        rows = [f"row {row + 1}: {' '.join(cells[row * width : (row + 1) * width])}" for row in range(width)]
        return "\n".join([self.heading(board), "column " + " ".join(map(str, range(1, width + 1))), *rows])

    def records(self, split: Split) -> Sequence[Record]:
        self._deal(split, 0)  # Settings that allow no game are refused now.
        return _Lazy(functools.partial(self._deal, split), self.test_size if split == "test" else self.train_size)

    def _deal(self, split: Split, index: int) -> Record:
        """A problem's hash decides its split, so that no choice of counts lets a test problem into training."""
        rng = random.Random(f"{self.name} {split} {index}")
        for problem, record in filter(None, itertools.islice(self.deals(rng), _MAX_DEALS)):
            if (uniform(problem) < _TEST_SHARE) == (split == "test"):
                return {"seed": rng.getrandbits(48), **record}
        raise UserError(f"These settings give no {split} game of {self.name}. Change the task options, or pass --data.")

    def read_seed(self, record: Record, problem: str) -> int:
        """A user's seed, or else one that follows from the problem."""
        return field(record, "seed", int, int(uniform(problem) * 2**48))

    def reset(self, record: Record) -> tuple[Play[Board], str]:
        board = self.set_up(record)
        return Play(board, record["seed"]), self.show(board)

    def parse(self, world: Play[Board], reply: str) -> Action | None:
        text = reply if self.small else last_element(after_reasoning(reply), "action") or ""
        action = self._spellings.get(_SEPARATORS.sub(" ", text).strip().lower())
        return action if action and self.cells(world.board)[action.cell] == "." else None

    def refuse(self, world: Play[Board]) -> Move:
        return Move(world._replace(history=(*world.history, ""), forfeited=True), done=True)

    def oracle(self, world: Play[Board], action: Action) -> float:
        flipped = self.oracle_flip > 0 and uniform(world.key(f"flip {action}")) < self.oracle_flip
        return float((action in self.approved(world)) != flipped)

    def act(self, world: Play[Board], action: Action) -> Move:
        differs = self.oracle(world, action) != (action in self.best(world.board))
        play = Play(world.board, world.seed, (*world.history, action.text), world.disagreements + differs)
        board, done, success = self.advance(play, action)
        return Move(play._replace(board=board), "" if done else self.show(board), done, success)

    def progress(self, world: Play[Board]) -> float:
        return self.completion(world.board)

    def figures(self, world: Play[Board]) -> Mapping[str, float]:
        disagreement = world.disagreements / max(len(world.history), 1)
        return {"completion": self.completion(world.board), "oracle_disagreement": disagreement}

    def script(self, world: Play[Board], rng: random.Random, noise: float) -> str:
        """Follows the exact oracle, so that the warm start does not depend on the quality of the one in use."""
        action = rng.choice(self.legal(world.board) if rng.random() < noise else self.scripted(world.board))
        return action.text if self.small else f"<action>{action}</action>"


class _Lazy(Sequence[Record]):
    """Records that are made when first read."""

    def __init__(self, make: Callable[[int], Record], count: int) -> None:
        self._make, self._indices = make, range(count)
        self._made: dict[int, Record] = {}

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[i] for i in self._indices[index]]
        if (index := self._indices[index]) not in self._made:
            self._made[index] = self._make(index)
        return self._made[index]
