"""What reward functions that were written for other trainers have in common: they score any reply, as it is."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.function_task import FunctionTask, T
from vpo_jax.types import Candidate, Record

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForeignTask(FunctionTask):
    """The function also scores an empty or missing answer, so it needs no floor, unless the task has a `parse`."""

    def parse(self, record: Record, text: str) -> str | None:
        if "parse" in self._extras:
            return super().parse(record, text)
        return text if text.strip() else None  # Not stripped: a format check may count the spaces.

    def _passed(self, record: Record, text: str | None) -> str | None:
        """What the function is given for this text, or None if it is not called."""
        if "parse" not in self._extras:
            return text or ""
        return None if text is None else self.parse(record, text)

    def _candidate(self, record: Record, text: str, rewards: Sequence[float]) -> Candidate:
        return self._checked_candidate(record, text, self.parse(record, text), rewards)

    def _minimum_rewards(self, record: Record) -> tuple[float, ...]:
        floors = self.floors(record)
        return floors if "parse" in self._extras else (-math.inf,) * len(floors)


def tried(function: Callable[..., T], *arguments: object) -> T | Exception:
    """The result, or the error of a reward function. A fault in the task itself still stops the run."""
    try:
        return function(*arguments)
    except UserError:
        raise
    except Exception as error:
        return error


def parameters(function: Callable[..., object]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be given by name, and whether there is a **kwargs."""
    found = inspect.signature(function).parameters.values()
    return {p.name: p for p in found if p.kind in _NAMED}, any(p.kind is p.VAR_KEYWORD for p in found)
