"""What the puzzles share. A puzzle is a string with a digit or a blank for each cell, and an answer fills them all.

There are two kinds of constraint: a given digit stays, and two cells that see each other do not clash.
"""

import abc
import dataclasses
import functools
import json
import random
import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from vpo_jax.config.fields import Count, Range
from vpo_jax.data.fields import field, own_completion, raw_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks import revision
from vpo_jax.tasks.base import SingleTurnTask, draw_distinct
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.types import Record, Review, Split
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.vpr.sudoku_solver import DIGITS

BLANK = "."
ROWS = "abcdefghi"  # as the tiny policy calls them

_Puzzles = Annotated[int, Range(1, 10**6)]
_SEPARATORS = re.compile(r"""[\s,;|/()\[\]`"']+""")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Puzzle(SingleTurnTask):
    """Records are `{"puzzle": the cells in order, with "." or "0" for a blank}`, or the lines of a text file."""

    line_field: ClassVar[str] = "puzzle"

    size: int  # cells a side, and the largest digit
    min_blanks: Count | None = None  # the fewest blanks of a puzzle; by default what suits the size
    max_blanks: Count | None = None  # the most blanks of a puzzle; by default what suits the size
    train_size: _Puzzles | None = None  # by default 1,000, or 5,000 when small; fewer if there are no more
    test_size: _Puzzles | None = None  # by default 200; fewer if there are no more
    feedback: Literal["constraint", "cells"] = "constraint"  # one broken constraint, or the answer less its wrong cells

    def __post_init__(self) -> None:
        super().__post_init__()
        for option, blanks in ("min_blanks", self.min_blanks), ("max_blanks", self.max_blanks):
            if (blanks or 0) > (most := self.blank_limits()[2]):
                raise UserError(f"The task option {option!r} is {blanks}. At this size, make it at most {most}.")
        if not self._blanks:
            raise UserError(f"min_blanks is {self.min_blanks}, over max_blanks, {self.max_blanks}. Swap them.")
        # A word for each cell, or a verdict, and then the end.
        object.__setattr__(self, "small_reply_tokens", max(len(self.cells), revision.SMALL_VERDICT_TOKENS) + 1)

    @property
    @abc.abstractmethod
    def cells(self) -> Sequence[str]:
        """The tiny policy's name for each cell."""

    @abc.abstractmethod
    def blank_limits(self) -> tuple[int, int, int]:
        """The defaults of `min_blanks` and `max_blanks` at this size, and the limit on both."""

    @abc.abstractmethod
    def clash(self, cell: int, digit: str, peer: int, other: str) -> bool:
        """Whether `digit` in `cell` rules out `other` in `peer`."""

    @abc.abstractmethod
    def solve(self, puzzle: str) -> str | None:
        """A solution, if there is one."""

    @abc.abstractmethod
    def draw(self, blanks: int, rng: random.Random) -> str:
        """A random puzzle that has a solution."""

    @abc.abstractmethod
    def pose(self, puzzle: str) -> str:
        """The full prompt."""

    @abc.abstractmethod
    def explain(self, puzzle: str, answer: str, cells: tuple[int, ...]) -> str:
        """A sentence on a broken constraint: one cell that lost its given digit, or two that clash."""

    def layout(self, digits: str) -> str:
        """Cells as a full prompt shows them, `size` to a line."""
        return "\n".join(" ".join(digits[start : start + self.size]) for start in range(0, len(digits), self.size))

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("correct",)

    def records(self, split: Split) -> Sequence[Record]:
        asked = self.test_size if split == "test" else self.train_size
        found = _generate(self, split, asked or (200 if split == "test" else 5000 if self.small else 1000))
        if len(found) < (asked or 1):
            raise UserError(
                f"These settings give only {len(found)} {split} puzzles of {self.name}. "
                f"Lower {split}_size, raise size, or allow more numbers of blanks."
            )
        return found

    def prepare(self, record: Record) -> Record:
        given = raw_field(record, "puzzle")
        text = json.dumps(given, default=str) if isinstance(given, list | tuple) else field(record, "puzzle", str)
        puzzle = _SEPARATORS.sub("", text).replace("null", BLANK).replace("0", BLANK)
        if unknown := set(puzzle) - {BLANK, *DIGITS}:
            raise FieldError("puzzle", f"holds {min(unknown)!r}. Use digits, and . or 0 for a blank.")
        if len(puzzle) != len(self.cells):
            raise FieldError(
                "puzzle",
                f"has {len(puzzle)} entries, but at size {self.size} it needs {len(self.cells)}. "
                "Write each one, with . or 0 for a blank, or pass --task_options=size=N.",
            )
        if max(puzzle) > str(self.size):
            raise FieldError("puzzle", f"holds {max(puzzle)!r}. Use the digits 1 to {self.size}.")
        if BLANK not in puzzle:
            raise FieldError("puzzle", "has no blank. Write . or 0 where the answer is to go.")
        if self.solve(puzzle) is None:
            raise FieldError("puzzle", "has no solution. Check its digits.")
        return {"puzzle": puzzle, **own_completion(record)}

    def prompt(self, record: Record) -> str:
        return self._words(record["puzzle"]) if self.small else self.pose(record["puzzle"])

    def parse(self, record: Record, text: str) -> str | None:
        """A digit for every cell."""
        if self.small:
            words = text.split()
            digits = "".join(word[-1] for word in words)
            if len(words) != len(self.cells) or words != self._words(digits).split():
                return None
        else:
            text = after_reasoning(text)
            text = marked_answer(text, more_lines=r"[\d \t,;|/()\[\]]*") or text
            digits = _SEPARATORS.sub("", text).strip("*.")
        return digits if len(digits) == len(self.cells) and set(digits) <= set(DIGITS[: self.size]) else None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return (float(not self._broken(record["puzzle"], answer)),)

    def public(self, record: Record) -> Record:
        return {"puzzle": record["puzzle"]}

    def review(self, public: Record, answer: str) -> Review:
        puzzle = public["puzzle"]
        if not (broken := self._broken(puzzle, answer)):
            return Review(True, 1.0, "" if self.small else "It meets every constraint.")
        score = 1 - len(broken) / (len(puzzle) - puzzle.count(BLANK) + len(self._pairs))
        if self.feedback == "cells":
            kept = "".join(
                x if x == right else BLANK for x, right in zip(answer, self.solve(puzzle) or "", strict=True)
            )
            full = f"These cells can stay. Those with a dot must change:\n{self.layout(kept)}"
            return Review(False, score, self._words(kept) if self.small else full)
        if not self.small:
            return Review(False, score, self.explain(puzzle, answer, broken[0]))
        names = [self.cells[cell] for cell in broken[0]]
        return Review(False, score, " ".join(["given" if len(names) == 1 else "clash", *names]))

    def example(self, record: Record, rng: random.Random) -> str | None:
        solution = self.solve(record["puzzle"])
        return solution and self._write(solution)

    def mistake(self, record: Record, rng: random.Random) -> str | None:
        """A solver that misreads a given digit, or that slips at one blank and does its best without going back."""
        puzzle, digits = record["puzzle"], DIGITS[: self.size]
        if (solution := self.solve(puzzle)) is None:
            return None
        if rng.random() < 0.5 and (misread := self._misread(puzzle, rng)):
            return self._write(misread)
        blanks = [cell for cell, sign in enumerate(puzzle) if sign == BLANK]
        while True:  # Where there are several solutions, a slip may lead to another.
            slip = rng.choice(blanks)
            filled = [*solution[:slip], rng.choice(digits.replace(solution[slip], "")), *puzzle[slip + 1 :]]
            for cell in blanks[blanks.index(slip) + 1 :]:
                filled[cell] = min(rng.sample(digits, self.size), key=functools.partial(self._clashes, filled, cell))
            if self._broken(puzzle, answer := "".join(filled)):
                return self._write(answer)

    @functools.cached_property
    def peers(self) -> list[list[int]]:
        """For each cell, the others that it sees: those that cannot hold the same digit."""
        cells = range(len(self.cells))
        return [[peer for peer in cells if peer != cell and self.clash(cell, "1", peer, "1")] for cell in cells]

    @functools.cached_property
    def _pairs(self) -> list[tuple[int, int]]:
        return [(cell, peer) for cell, peers in enumerate(self.peers) for peer in peers if cell < peer]

    @property
    def _blanks(self) -> range:
        minimum, maximum, _ = self.blank_limits()
        minimum = self.min_blanks or min(minimum, self.max_blanks or minimum)
        return range(minimum, (self.max_blanks or max(maximum, minimum)) + 1)

    def _broken(self, puzzle: str, answer: str) -> list[tuple[int, ...]]:
        """The cells of each broken constraint, the changed givens first."""
        changed = [(cell,) for cell, sign in enumerate(puzzle) if sign not in (BLANK, answer[cell])]
        return [*changed, *((a, b) for a, b in self._pairs if self.clash(a, answer[a], b, answer[b]))]

    def _misread(self, puzzle: str, rng: random.Random) -> str | None:
        """A full answer without a clash, which changes one given digit, and then others until they fit."""
        cells, givens = list(puzzle), [cell for cell, sign in enumerate(puzzle) if sign != BLANK]
        for changed, cell in enumerate(rng.sample(givens, len(givens))):
            cells[cell] = BLANK if changed else rng.choice(DIGITS[: self.size].replace(puzzle[cell], ""))
            clashing = any(sign != BLANK and self._clashes(cells, i, sign) for i, sign in enumerate(cells))
            if not clashing and (answer := self.solve("".join(cells))):
                return answer
        return None

    def _clashes(self, filled: Sequence[str], cell: int, digit: str) -> int:
        return sum(filled[peer] != BLANK and self.clash(cell, digit, peer, filled[peer]) for peer in self.peers[cell])

    def _words(self, digits: str) -> str:
        """Each word names its cell, so the tiny policy need not work out geometry from positions."""
        return " ".join([name if x == BLANK else f"{name}_{x}" for name, x in zip(self.cells, digits, strict=True)])

    def _write(self, answer: str) -> str:
        return self._words(answer) if self.small else f"<answer>{self.layout(answer)}</answer>"


@functools.lru_cache(maxsize=8)
def _generate(task: Puzzle, split: Split, count: int) -> tuple[Record, ...]:
    """Up to `count` different puzzles."""
    rng = random.Random(f"{task.name} {task.size} {split}")
    return tuple(draw_distinct(lambda: {"puzzle": task.draw(rng.choice(task._blanks), rng)}, "puzzle", split, count))
