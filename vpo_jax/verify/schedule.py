"""Which worker gets which job. Nothing here waits or locks: the pool calls it under its own lock."""

import collections
import dataclasses
import itertools
import math
import threading
from collections.abc import Callable, Sequence

from vpo_jax.errors import UserError
from vpo_jax.types import Value
from vpo_jax.verify.jobs import Failure, Order, Outcome, Replies, Report

_MAX_CHUNK = 256
_ABANDONED = Failure("unscored", "The episode was abandoned.")
_LOST = Failure(
    "unscored",
    "The episode's live world was lost when another episode hung or crashed its worker. More --workers lose fewer "
    "episodes each time, and a task with `replayable = True` loses none.",
)


@dataclasses.dataclass(eq=False)
class Call:
    """Jobs that one thread waits for."""

    size: int
    report: Callable[[int, Outcome], None] | None = None  # is told of each outcome as it comes
    outcomes: dict[int, Outcome] = dataclasses.field(default_factory=dict)
    error: BaseException | None = None
    finished: threading.Event = dataclasses.field(default_factory=threading.Event)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error
        self.finished.set()


@dataclasses.dataclass(eq=False)
class Ticket:
    """A job, as the pool keeps it."""

    order: Order
    call: Call
    index: int  # within the call
    alone: bool = False  # A worker died with this and other jobs under way, so it now gets one to itself.

    def settle(self, outcome: Outcome | UserError) -> None:
        if isinstance(outcome, UserError):
            self.call.fail(outcome)
            return
        self.call.outcomes[self.index] = outcome
        if self.call.report:
            self.call.report(self.index, outcome)
        if len(self.call.outcomes) == self.call.size:
            self.call.finished.set()


@dataclasses.dataclass(eq=False)
class Seat:
    """A worker's place in the pool, which passes to its replacement."""

    room: int  # for jobs that are under way at once
    waiting: collections.deque[Ticket] = dataclasses.field(default_factory=collections.deque)  # its episodes' jobs
    suspended: dict[int | None, Ticket] = dataclasses.field(default_factory=dict)  # by number
    episodes: int = 0  # how many are tied to it
    holding: set[int] = dataclasses.field(default_factory=set)  # the episodes that own something on its worker
    lost: set[int] = dataclasses.field(default_factory=set)  # those that did on an earlier one


class Schedule:
    """The jobs of a live episode go to one seat, in order. Any other job goes to the first worker that has room."""

    def __init__(self, workers: int, concurrency: int, *, replayable: bool) -> None:
        self.seats = [Seat(len(range(i, concurrency, workers))) for i in range(workers)]
        self.seat_of: dict[int, Seat] = {}  # by episode
        self._replayable = replayable
        self._waiting: collections.deque[Ticket] = collections.deque()
        self._numbers = itertools.count()
        self._chunk = 1  # how many jobs a worker is likely to finish before it hands the rest back

    def add(self, jobs: Sequence[tuple[Value, Replies | None, int | None]], deadline: float) -> Call:
        """Queues jobs of (state, reply, episode)."""
        call = Call(len(jobs))
        for index, (state, reply, episode) in enumerate(jobs):
            if episode is not None and episode not in self.seat_of:
                self.seat_of[episode] = seat = min(self.seats, key=lambda seat: seat.episodes)
                seat.episodes += 1
            ticket = Ticket(Order(next(self._numbers), state, reply, deadline, episode), call, index)
            (self._waiting if episode is None else self.seat_of[episode].waiting).append(ticket)
        return call

    def end(self, episode: int, deadline: float) -> None:
        """Drops an episode's queued jobs, and has its worker close what it owns."""
        seat = self.seat_of[episode]
        for ticket in [ticket for ticket in seat.waiting if ticket.order.episode == episode]:
            seat.waiting.remove(ticket)
            ticket.settle(_ABANDONED)
        self.add([(None, None, episode)], deadline)
        seat.episodes -= 1
        del self.seat_of[episode]

    def has_work(self, seat: Seat) -> bool:
        return bool(seat.suspended or seat.waiting or self._waiting)

    def take(self, seat: Seat) -> list[Ticket]:
        """The next jobs for a seat's worker, all of one call. None, if it should first see to those that it has."""
        queue = seat.waiting or self._waiting
        while queue and (queue[0].call.finished.is_set() or queue[0].order.episode in seat.lost):
            if (ticket := queue.popleft()).order.reply is None and ticket.order.episode is not None:
                seat.lost.discard(ticket.order.episode)
            ticket.settle(_LOST)
        if not queue or len(seat.suspended) >= seat.room:
            return []
        if seat.suspended and any(ticket.alone for ticket in (queue[0], *seat.suspended.values())):
            return []
        chunk = [first := queue.popleft()]
        size = 1 if first.alone else min(self._chunk, math.ceil(first.call.size / len(self.seats)))
        while len(chunk) < size and queue and queue[0].call is first.call:
            if queue[0].alone or queue[0].order.episode in seat.lost:
                break
            chunk.append(queue.popleft())
        return chunk

    def record(self, seat: Seat, chunk: list[Ticket], reports: list[Report], failure: Failure | None) -> int:
        """Takes a worker's reports on a chunk. Returns how many jobs were under way, if the worker then failed."""
        for i, report in enumerate(reports):
            ticket = chunk[i] if chunk else seat.suspended.pop(report.number, None)
            if ticket and report.outcome is None:
                seat.suspended[report.number] = ticket
            elif ticket and report.outcome is not None:
                if (episode := ticket.order.episode) is not None:
                    (seat.holding.add if report.holds else seat.holding.discard)(episode)
                ticket.settle(report.outcome)
        unheard, suspects = chunk[len(reports) :], []
        if failure:
            suspects, unheard, seat.suspended = [*seat.suspended.values(), *unheard[:1]], unheard[1:], {}
        for ticket in suspects:
            ticket.alone = True
        if len(suspects) > 1 and seat.holding and not self._replayable:
            seat.room = 1  # Lost worlds cannot be tried again, so the next culprit is known only if it runs alone.
        if failure and len(suspects) == 1:
            suspects[0].settle(failure)
        for ticket in reversed(unheard if len(suspects) == 1 else suspects + unheard):
            (self._waiting if ticket.order.episode is None else seat.waiting).appendleft(ticket)
        if chunk:
            self._chunk = max(len(reports), 1) if unheard else min(max(self._chunk, 2 * len(chunk)), _MAX_CHUNK)
        return len(suspects)

    def vacate(self, seat: Seat) -> None:
        """Notes that a seat's worker is gone, and with it whatever its episodes owned."""
        if not self._replayable:
            seat.lost |= seat.holding
        seat.holding = set()
