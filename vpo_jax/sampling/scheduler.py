"""Which requests are decoded next, and which pages of the cache they hold. It is all on the host.

Each `fsdp` shard has its own prompts, rows and pages, so attention needs nothing from other devices.
"""

import collections
import dataclasses

from vpo_jax.sampling.forms import FormState
from vpo_jax.sampling.layout import Layout
from vpo_jax.sampling.protocol import Request
from vpo_jax.types import Tree


@dataclasses.dataclass(eq=False)
class Generation:
    """A request under way. A chat that may go on keeps it from one reply to the next."""

    request: Request
    slot: int  # on its shard: prompt × G + rollout
    prompt_length: int  # the tokens that it shares with its group
    live: bool = True  # its reply is still going
    length: int = 0  # of the reply so far
    filled: int = 0  # tokens in its pages
    row: int | None = None  # on its shard, that holds its state of linear attention
    pages: list[int] = dataclasses.field(default_factory=list)
    draws: list[Tree] = dataclasses.field(default_factory=list)  # the reply's, call by call
    form_state: FormState | None = None  # once it has begun

    @property
    def last(self) -> int:
        """The token to feed next."""
        return int(self.draws[-1].tokens[-1] if self.draws else self.request.prompt[-1])

    def begin(self, request: Request) -> None:
        self.request, self.live, self.length, self.draws, self.form_state = request, True, 0, [], None


class Shard:
    """One shard's requests: those that have a row, and those whose prompt is stored and that wait for one."""

    def __init__(self, layout: Layout) -> None:
        self.running: list[Generation] = []  # by row
        self.ready: collections.deque[Generation] = collections.deque()
        self.limit = layout.rows[0]  # of running requests
        self._layout = layout
        self._free: list[int] = []

    def free_prompts(self) -> list[int]:
        """Where a prompt can be stored."""
        used = {x.slot // self._layout.group for x in (*self.running, *self.ready)}
        return [index for index in range(self._layout.prompts) if index not in used]

    def add(self, group: list[Request], prompt: int) -> None:
        slots = enumerate(group, prompt * self._layout.group)
        self.ready += [Generation(request, slot, len(request.prompt) - 1) for slot, request in slots]

    def admit(self) -> None:
        while self.ready and len(self.running) < self.limit:
            self.running.append(self.ready.popleft())

    def release(self, ended: set[Generation]) -> None:
        self._free += [page for x in self.running if x in ended for page in x.pages]
        self.running = [x for x in self.running if x not in ended]

    def finish(self, ended: set[Generation]) -> None:
        """Releases these. Each that took less than its share of the pages lets one more run again."""
        short = sum(len(x.pages) * (self.limit + 1) <= self._layout.pages for x in self.running if x in ended)
        self.limit = min(self.limit + short, self._layout.rows[0])
        self.release(ended)

    def pages_for(self, generation: Generation, ahead: int, limit: int) -> int:
        """The pages that it needs for `ahead` more tokens of a reply of at most `limit`."""
        tokens = generation.filled + generation.live * min(ahead, limit - generation.length)
        return max(-(-tokens // self._layout.page), len(generation.pages))

    def make_room(self, ahead: int, limit: int) -> None:
        """While the cache is too small, sends the shortest reply back to wait, and lets fewer run.

        It starts again later. That changes no token, since a reply depends only on its prompt and its seed.
        """
        needed = sum(self.pages_for(x, ahead, limit) for x in self.running)
        while needed > self._layout.pages:
            shortest = min(reversed(self.running), key=lambda x: x.filled)
            needed -= self.pages_for(shortest, ahead, limit)
            self.release({shortest})
            self.ready.appendleft(Generation(shortest.request, shortest.slot, shortest.prompt_length))
            self.limit = len(self.running)

    def renumber(self, size: int) -> list[int]:
        """Moves the pages in use to the front of a cache of `size` pages. Returns each one's earlier number."""
        kept: list[int] = []
        for x in self.running:
            kept, x.pages = kept + x.pages, list(range(len(kept), len(kept) + len(x.pages)))
        self._free = list(reversed(range(len(kept), size)))
        return kept + [0] * len(self._free)

    def seat(self, rows: int) -> list[int]:
        """For each of so many rows, the earlier row that holds its state, or -1 - p to start from that of prompt p."""
        sources = [-1 - x.slot // self._layout.group if x.row is None else x.row for x in self.running]
        for row, x in enumerate(self.running):
            x.row = row
        return sources + list(range(len(sources), rows))

    def allocate(self, counts: list[int]) -> None:
        """Gives each running request pages, up to its count."""
        for x, count in zip(self.running, counts, strict=True):
            x.pages += [self._free.pop() for _ in range(count - len(x.pages))]
