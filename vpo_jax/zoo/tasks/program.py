"""Tasks whose answer is run in `vpo_jax.sandbox`, most often as a Python block."""

import abc
import dataclasses
import itertools
import re
from collections.abc import Iterable
from typing import Annotated, ClassVar

from vpo_jax.config.fields import Range, Seconds
from vpo_jax.sandbox.choice import UNCONTAINED, choose_jail
from vpo_jax.sandbox.jail import Jail
from vpo_jax.sandbox.runner import Limits, Sandbox
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning, fenced_blocks
from vpo_jax.types import Record

_SPARE_OUTPUT = 16 << 20  # bytes beyond the longest expected output
_MAX_SHOWN = 300  # characters of one input, output or error in feedback
_PYTHON = ("python", "python3", "py")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SandboxedTask(SingleTurnTask):
    """The sandbox's settings."""

    seconds: Seconds = 6.0  # for each run
    memory_mb: Annotated[int, Range(64)] = 2048  # for each run
    bubblewrap: bool = True  # False takes Landlock, even where bubblewrap works
    uncontained: bool = False  # True takes neither

    def __post_init__(self) -> None:
        super().__post_init__()
        self._jail: Jail  # Settled here, before any long work, and sent along to the workers.
        opt_out = "--task_options=uncontained=true"
        jail = choose_jail(uncontained=self.uncontained, opt_out=opt_out, use_bubblewrap=self.bubblewrap)
        object.__setattr__(self, "_jail", jail)

    def notices(self) -> list[str]:
        return [UNCONTAINED] if self.uncontained else []

    def sandbox(self, *, preload: str = "", expected_bytes: int = 0) -> Sandbox:
        limits = Limits(seconds=self.seconds, memory=self.memory_mb << 20, output=_SPARE_OUTPUT + expected_bytes)
        return Sandbox(limits, self._jail, preload=preload)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProgramTask(SandboxedTask):
    """The reading of code out of a reply."""

    language: ClassVar[str] = "python"

    def parse(self, record: Record, text: str) -> str | None:
        """The last closed block that holds a solution, so not an example of its use; else the last Python block."""
        blocks = list(fenced_blocks(after_reasoning(text)))[::-1]
        python, unnamed = ([code for language, code in blocks if language in names] for names in (_PYTHON, ("",)))
        solutions = (code for language, code in blocks if language in (*_PYTHON, "") and self._solves(record, code))
        return next(itertools.chain(solutions, python, unnamed), None)

    @abc.abstractmethod
    def _solves(self, record: Record, code: str) -> bool:
        """Whether a block looks like an attempt at the problem."""


def defines(code: str, names: Iterable[str]) -> bool:
    """Whether code, which need not parse, has a function or a class of one of these names."""
    name = f"(?:{'|'.join(names)})"
    return bool(re.search(rf"\b(?:def|class) +{name}\b|^{name} *=(?!=)", code, re.MULTILINE))


def shorten(text: str) -> str:
    """Text for feedback, which says how much of it was left out."""
    text = text.rstrip()
    left_out = len(text) - _MAX_SHOWN
    return f"{text[:_MAX_SHOWN]} [and {left_out:,} more characters]" if left_out > 0 else text
