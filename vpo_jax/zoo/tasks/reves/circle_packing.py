"""Write a program that packs circles into the unit square. It runs in the sandbox, and is checked outside."""

import dataclasses
import functools
import itertools
import json
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

from vpo_jax.config.fields import Seconds
from vpo_jax.data.fields import field, own_completion
from vpo_jax.errors import FieldError, UserError
from vpo_jax.sandbox.runner import GRACE_SECONDS, START_SECONDS
from vpo_jax.types import Record, Review, Split
from vpo_jax.zoo.tasks.program import ProgramTask, defines, shorten

TOLERANCE = 1e-9  # by which a circle may overlap another, or cross a side

_BEST = {26: 2.635983}  # the best reported sum of radii
_MAX_CIRCLES = 1000
_PROMPT = """\
Place {circles} circles in the unit square so that the sum of their radii is as large as you can make it. The radii \
may differ. Circles may touch each other and the sides, but none may overlap another or leave the square. The best \
known sum is {best}.

Write a Python function `pack()` that takes no arguments and returns a list of {circles} triples (x, y, radius), with \
x and y from 0 to 1. It has {seconds:g} seconds, and may import NumPy and SciPy. Seed any random numbers.

Put your code in one ```python block."""
_GRID = """\
```python
def pack():
    count, side = {circles}, {side}
    radius = {radius} / side
    return [((i % side + 0.5) / side, (i // side + 0.5) / side, radius) for i in range(count)]
```"""


class _Packing(NamedTuple):
    total: float  # the sum of the radii; 0 if there is a fault
    fault: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CirclePacking(ProgramTask):
    """Records are `{"circles": how many, "best": the best known sum of radii}`. The reward is the sum."""

    name = "circle_packing"

    seconds: Seconds = 30.0  # for each run
    target: float = 0.99  # the share of the best sum from which a packing counts as solved

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target < math.inf:
            raise UserError(f"The setting target is {self.target}. Give a share of the best sum, such as 0.99.")

    @property
    def deadline(self) -> float:
        return 2 * START_SECONDS + self.seconds + 2 * GRACE_SECONDS

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("radii",)

    def records(self, split: Split) -> Sequence[Record]:
        """The one problem, in both splits: it is there to be searched, and nothing is held out."""
        return [self.prepare({"circles": 26})]

    def prepare(self, record: Record) -> Record:
        circles = field(record, "circles", int)
        if not 1 <= circles <= _MAX_CIRCLES:
            raise FieldError("circles", f"is {circles}. Give a number from 1 to {_MAX_CIRCLES:,}.")
        best = field(record, "best", float, _BEST.get(circles))
        if best is None or best < TOLERANCE:
            problem = "is missing" if best is None else f"is {best:g}"
            raise FieldError("best", f"{problem}. Give the best known sum of radii for {circles} circles.")
        return {"circles": circles, "best": best, **own_completion(record)}

    def prompt(self, record: Record) -> str:
        return _PROMPT.format(circles=record["circles"], best=record["best"], seconds=self.seconds)

    def _solves(self, record: Record, code: str) -> bool:
        return defines(code, ["pack"])

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return (_run(self, record["circles"], answer).total,)

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        return rewards[0] >= self.target * float(record["best"])

    def public(self, record: Record) -> Record:
        return {"circles": record["circles"], "best": record["best"]}

    def review(self, public: Record, answer: str) -> Review:
        total, fault = _run(self, public["circles"], answer)
        valid = f"The packing is valid. Its radii sum to {total:.6f}, and the best known sum is {public['best']}."
        return Review(self.solved(public, [total]), total / public["best"], fault or valid)

    def example(self, record: Record, rng: random.Random) -> str:
        """Equal circles on a square grid: valid, and weak."""
        return _GRID.format(circles=record["circles"], side=math.ceil(math.sqrt(record["circles"])), radius=0.5)

    def mistake(self, record: Record, rng: random.Random) -> str:
        radius = rng.randrange(51, 70) / 100
        return _GRID.format(circles=record["circles"], side=math.ceil(math.sqrt(record["circles"])), radius=radius)


@functools.lru_cache(maxsize=1)  # An answer's reward and its review come from one run.
def _run(task: CirclePacking, count: int, answer: str) -> _Packing:
    with task.sandbox() as sandbox:
        run = sandbox.call([answer], "pack", b"")
        if run.ending != "ok":
            return _Packing(0.0, f"Your code {shorten(sandbox.fault)}")
    return _check(run.output, count)


def _check(output: bytes, count: int) -> _Packing:
    try:
        circles = json.loads(output, parse_int=float)
    except (ValueError, RecursionError):
        circles = None
    if not isinstance(circles, list) or len(circles) != count:
        got = f"{len(circles)} items" if isinstance(circles, list) else "no list"
        return _Packing(0.0, f"pack() returned {got}. It must return a list of {count} triples (x, y, radius).")
    for number, circle in enumerate(circles):
        if fault := _fault_of(circle):
            return _Packing(0.0, f"The circle at index {number} {fault}.")
    for (i, first), (j, second) in itertools.combinations(enumerate(circles), 2):
        if (overlap := first[2] + second[2] - math.dist(first[:2], second[:2])) > TOLERANCE:
            return _Packing(0.0, f"The circles at indices {i} and {j} overlap by {overlap:.3g}.")
    return _Packing(math.fsum(radius for _, _, radius in circles))


def _fault_of(circle: object) -> str:
    if not (isinstance(circle, list) and len(circle) == 3 and all(type(x) is float for x in circle)):
        return "is not three numbers (x, y, radius)"
    if not all(map(math.isfinite, circle)):
        return "has a number that is not finite"
    x, y, radius = circle
    if radius < 0:
        return "has a negative radius"
    beyond = radius - min(x, y, 1 - x, 1 - y)
    return f"leaves the square by {beyond:.3g}" if beyond > TOLERANCE else ""
