"""SIGTERM and Ctrl-C ask a run to save and stop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Self, TypeVar

from vpo_jax import hosts

_Item = TypeVar("_Item")


def checking(check: Callable[[], None], items: Iterable[_Item]) -> Iterator[_Item]:
    """Calls `check`, which may raise, before the first item is made and as each one comes."""
    check()
    for item in items:
        check()
        yield item


class Stopped(KeyboardInterrupt):
    """A signal stopped the run, on all its hosts at the same point."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class Aborted(KeyboardInterrupt):
    """A second Ctrl-C, which does not wait for a save."""


class StopRequest:
    """Notes the first signal, for as long as it is entered. A second Ctrl-C ends the process at once."""

    def __init__(self, *, shared: bool = False) -> None:
        """`shared` says that all hosts take part in the run. A warm start is one host's own."""
        self._shared = shared
        self.step = self._number = 0  # The trainer keeps `step` at the last whole one, for the message.
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def check(self) -> None:
        """Raises on all hosts, if any of them has been asked to stop."""
        if number := hosts.maximum(self._number) if self._shared else self._number:
            raise Stopped(f"Stopped and saved after step {self.step}. The same command resumes.", number)

    def between(self, items: Iterable[_Item]) -> Iterator[_Item]:
        return checking(self.check, items)

    def _note(self, number: int, _: object) -> None:
        if self._number and number == signal.SIGINT:
            raise Aborted("Stopped without saving.")
        self._number = number
        logging.getLogger(__name__).warning("Saving and stopping. Ctrl-C stops at once, without saving.")
