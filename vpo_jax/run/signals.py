"""SIGTERM and Ctrl-C ask a run to save and stop."""

import logging
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Self

from vpo_jax.model import hosts


class Stopped(KeyboardInterrupt):
    """A signal stopped the run. Whatever was to be saved has been."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """Notes the first signal. A second Ctrl-C ends the process at once."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Callable[[int, FrameType | None], object] | int | None] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    def agreed(self) -> bool:
        """Whether any host has been asked to stop. All of them get the same answer."""
        number = max(hosts.gather(self.number))
        self.number = self.number or number
        return bool(number)

    def _note(self, number: int, _: object) -> None:
        if self.number and number == signal.SIGINT:
            raise Stopped("Stopped without saving.", number)
        self.number = number
        logging.getLogger(__name__).warning("Saving and stopping. Ctrl-C stops at once, without saving.")
