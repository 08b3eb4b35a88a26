"""A parcel travels several legs, each with a carrier of the policy's choice. No carrier is fast, cheap and safe.

A leg's offers do not depend on earlier choices, so an attempt learns nothing from those before it that would raise its
own rewards. Attempts in one chat can therefore be compared fairly with independent episodes.
"""

import dataclasses
import itertools
import json
import operator
import random
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from vpo_jax.config.fields import Count, Range
from vpo_jax.data.fields import field
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import draw_distinct
from vpo_jax.tasks.environment import Environment, Move
from vpo_jax.types import Record, Split

Offer = tuple[int, ...]  # a carrier's rating in each objective

_TOP = 3  # rating
_CARRIERS = [offer for offer in itertools.product(range(_TOP + 1), repeat=3) if 2 <= sum(offer) <= 4]
_INSTRUCTIONS = (
    f"Send a parcel on its way, leg by leg. Carriers are rated from 0 to {_TOP} for being fast, cheap and safe, and "
    "each rating adds up over the legs. Choose a carrier for each leg by its number, like this: <action>2</action>"
)


class Journey(NamedTuple):
    legs: tuple[tuple[Offer, ...], ...]
    taken: tuple[Offer, ...] = ()

    @property
    def offers(self) -> tuple[Offer, ...]:
        return self.legs[len(self.taken)]


def _is_undominated(offer: Offer, offers: Sequence[Offer]) -> bool:
    return not any(other != offer and all(map(operator.ge, other, offer)) for other in offers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Courier(Environment):
    """An objective is the parcel's mean rating in it, over the top rating. Success is to take no dominated offer."""

    name: ClassVar[str] = "courier"
    objectives: ClassVar[Sequence[str]] = ("fast", "cheap", "safe")
    growing_chat: ClassVar[bool] = True
    small_reply_tokens: ClassVar[int] = 2
    small_script_noise: ClassVar[float] = 0.6

    legs: Count = 3  # of a journey, each of which takes a turn
    offers: Annotated[int, Range(2, len(_CARRIERS))] = 4  # on each leg
    train_size: Count = 4000
    test_size: Count = 200

    @property
    def max_turns(self) -> int:
        return self.turns or self.legs

    def records(self, split: Split) -> Sequence[Record]:
        rng = random.Random(f"{self.name} {split}")

        def draw() -> Record:
            legs = [[list(offer) for offer in rng.sample(_CARRIERS, self.offers)] for _ in range(self.legs)]
            return {"legs": legs, "problem": json.dumps([sorted(leg) for leg in legs])}

        found = draw_distinct(draw, "problem", split, self.test_size if split == "test" else self.train_size)
        return [{"legs": record["legs"]} for record in found]

    def prepare(self, record: Record) -> Record:
        legs = field(record, "legs", list[list[list[int]]])
        offers = [offer for leg in legs for offer in leg]
        if not (legs and all(legs) and all(len(x) == 3 and 0 <= min(x) <= max(x) <= _TOP for x in offers)):
            raise FieldError("legs", f"must list each leg's offers, each as three ratings from 0 to {_TOP}.")
        if len(legs) > self.max_turns:
            raise FieldError("legs", f"has {len(legs)} legs, for {self.max_turns} turns. Pass --task_options=turns=N.")
        return {"legs": legs}

    def instructions(self, record: Record) -> str:
        return "" if self.small else _INSTRUCTIONS

    def reset(self, record: Record) -> tuple[Journey, str]:
        journey = Journey(tuple(tuple(map(tuple, leg)) for leg in record["legs"]))
        return journey, self._show(journey)

    def parse(self, world: Journey, reply: str) -> Offer | None:
        return self._names(world).get(reply.strip() if self.small else super().parse(world, reply))

    def refuse(self, world: Journey) -> Move:
        """The parcel is stranded, with what it has earned so far."""
        return Move(world, done=True)

    def act(self, world: Journey, action: Offer) -> Move:
        journey = world._replace(taken=(*world.taken, action))
        arrived = len(journey.taken) == len(journey.legs)
        rewards = {name: x / (_TOP * len(world.legs)) for name, x in zip(self.objectives, action, strict=True)}
        success = arrived and all(map(_is_undominated, journey.taken, journey.legs))
        return Move(journey, "" if arrived else self._show(journey), arrived, success, rewards)

    def oracle(self, world: Journey, action: Offer) -> float:
        """It takes no side between the objectives."""
        return _is_undominated(action, world.offers)

    def script(self, world: Journey, rng: random.Random, noise: float) -> str:
        """Takes the best offer in an objective in which the parcel leads so far, or with `noise` any offer."""
        totals = [sum(offer[i] for offer in world.taken) for i in range(len(self.objectives))]
        aim, names = rng.choice([i for i, total in enumerate(totals) if total == max(totals)]), self._names(world)
        shuffled = rng.sample(list(names), len(names))
        best = max(shuffled, key=lambda name: (names[name][aim], sum(names[name])))
        chosen = shuffled[0] if rng.random() < noise else best
        return chosen if self.small else f"<action>{chosen}</action>"

    def _names(self, world: Journey) -> dict[str, Offer]:
        """The offers, by what a reply calls them. The tiny policy has a word for each carrier."""
        return {"f{}c{}s{}".format(*x) if self.small else str(n): x for n, x in enumerate(world.offers, 1)}

    def _show(self, world: Journey) -> str:
        if self.small:
            return " ".join(self._names(world))
        lines = ("{}: fast {}, cheap {}, safe {}".format(name, *offer) for name, offer in self._names(world).items())
        return "\n".join([f"Leg {len(world.taken) + 1} of {len(world.legs)}:", *lines])
