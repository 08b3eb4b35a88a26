"""Episodes that own a live object, such as a process or a connection, which can be neither pickled nor copied.

The object stays in one process, among its episode's `Holdings`. The state that travels says only how far it has come.
"""

import contextlib
import contextvars
import copy
import dataclasses
import random
import reprlib
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple, Self, TypeVar, cast

from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.tasks.environment import Environment
from vpo_jax.types import Feedback, Message, Prompting, Record, Value

T = TypeVar("T")

_current: contextvars.ContextVar["Holdings"] = contextvars.ContextVar("holdings")
_loaded: dict[int, "LiveEnvironment"] = {}  # by the id of a task, a copy on which `load` has run in this process


class Holdings:
    """What one episode owns. Within a `with`, `owned` keeps its objects here, and leaving closes them."""

    def __init__(self) -> None:
        self._owned: dict[str, tuple[Value, contextlib.ExitStack]] = {}

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._token)
        self.close()

    def __len__(self) -> int:
        return len(self._owned)

    def context(self) -> contextvars.Context:
        """A context in which these are the current holdings, for an episode whose turns interleave with others'."""
        context = contextvars.copy_context()
        context.run(_current.set, self)
        return context

    def get(self, key: str, opener: Callable[[], contextlib.AbstractContextManager[T]], *, fresh: bool) -> T:
        if fresh and key in self._owned:
            self._owned.pop(key)[1].close()
        if key not in self._owned:
            stack = contextlib.ExitStack()
            self._owned[key] = stack.enter_context(opener()), stack
        return cast(T, self._owned[key][0])

    def close(self) -> None:
        """Closes each object once, the newest first, also when closing another raises."""
        owned, self._owned = self._owned, {}
        with contextlib.ExitStack() as everything:
            for _, stack in owned.values():
                everything.push(stack)


def owned(key: str, opener: Callable[[], contextlib.AbstractContextManager[T]], *, fresh: bool = False) -> T:
    """The current episode's object of this name. It is opened on first use, and closed when the episode ends.

    With `fresh`, any earlier one is closed, and a new one opened.
    """
    if (holdings := _current.get(None)) is None:
        raise RuntimeError(f"No episode is under way to own {key!r}. Set `live = True` on the task, or use Holdings.")
    return holdings.get(key, opener, fresh=fresh)


class _Trail(NamedTuple):
    """The state of a live episode."""

    record: Record
    opening: str  # the first observation, as the prompt has it
    turns: tuple[tuple[str, int], ...] = ()  # each reply, if it can be replayed, and a checksum of the turn


@dataclasses.dataclass
class _Session:
    """An open world."""

    state: Value  # as a plain environment has it
    turns: tuple[tuple[str, int], ...] | None  # that it has taken; None once one has been broken off


@dataclasses.dataclass(frozen=True, kw_only=True)
class LiveEnvironment(Environment):
    """An environment whose world is never pickled or copied: each episode resets its own, which `act` changes in place.

    The world stays on one worker, and `close` is called on it however the episode ends.
    """

    live: ClassVar[bool] = True
    replayable: ClassVar[bool] = False  # whether the same record and replies always give the same episode

    def close(self, world: Value) -> None:
        """Releases a world that `reset` gave. By default it calls the world's own `close`."""
        if not hasattr(world, "close"):
            raise UserError(
                f"The world of task {self.name!r} is a {type(world).__name__}, which has no `close`. "
                "Define `close(self, world)` on the task."
            )
        world.close()

    def opening(self, record: Record) -> str:
        """The first observation, for the prompt. By default a world is reset and closed, in the trainer's process."""
        with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
            if id(self) not in _loaded:
                (task := copy.copy(self)).load()  # The task itself has yet to be pickled.
                _loaded[id(self)] = task
                weakref.finalize(self, _loaded.pop, id(self))
            world, observation = _loaded[id(self)]._opened(record)
            _loaded[id(self)].close(world)
        return observation

    def start(self, record: Record, prompting: Prompting) -> tuple[list[Message], Value]:
        if not isinstance(opening := self.opening(record), str):
            self._reject("opening", opening, "the first observation as text")
        return self._opening_messages(record, prompting, opening), _Trail(record, opening)

    def step(self, state: _Trail, reply: str) -> Feedback:
        with self.__session(state) as session:
            feedback = self.__take_turn(session, reply)
            return dataclasses.replace(feedback, state=state._replace(turns=session.turns or ()))

    def demonstrate(self, state: _Trail, rng: random.Random) -> str | None:
        with self.__session(state) as session:
            return super().demonstrate(session.state, rng)

    def _private(self, world: Value) -> Value:
        return world

    # These names are mangled, since a subclass may well have an `_open` or a `_session` of its own.

    @contextlib.contextmanager
    def __session(self, trail: _Trail) -> Iterator[_Session]:
        """The episode's world at the end of the trail. Outside any `Holdings`, it lasts for this call alone."""
        with Holdings() if _current.get(None) is None else contextlib.nullcontext():
            session = owned("world", lambda: self.__open(trail))
            yield session if session.turns == trail.turns else owned("world", lambda: self.__open(trail), fresh=True)

    @contextlib.contextmanager
    def __open(self, trail: _Trail) -> Iterator[_Session]:
        if trail.turns and not self.replayable:
            raise UserError(
                f"An episode of task {self.name!r} cannot be taken up after turn {len(trail.turns)}, since its live "
                "world cannot be copied. If the same replies always give the same episode, set `replayable = True`."
            )
        try:
            world, observation = self._opened(trail.record)
        except UserError:
            raise
        except Exception as error:
            raise NoVerdictError("The world did not open, which is no fault of the reply.") from error
        try:
            if observation != trail.opening:
                raise UserError(
                    f"In the task {self.name!r}, `reset` gave {reprlib.repr(observation)}, but the prompt of the same "
                    f"record shows {reprlib.repr(trail.opening)}. Take any random seed from the record, and keep "
                    "times, ids and temporary paths out of the first observation."
                )
            session = _Session(self._first_state(world), ())
            for number, (reply, _) in enumerate(trail.turns, 1):
                self.__take_turn(session, reply)
                if session.turns != trail.turns[:number]:
                    raise UserError(
                        f"Task {self.name!r} says that it is replayable, but turn {number} of an episode went another "
                        "way when it was played again. Seed it from the record, or set `replayable = False`."
                    )
            yield session
        finally:
            self.close(world)

    def __take_turn(self, session: _Session, reply: str) -> Feedback:
        before, session.turns = session.turns or (), None
        feedback = super().step(session.state, reply)
        outcome = reply, feedback.observation, feedback.candidates[0].rewards, feedback.signals
        checksum = zlib.crc32(ascii(outcome).encode())
        session.state, session.turns = feedback.state, (*before, (reply if self.replayable else "", checksum))
        return feedback
