"""How the parts of a mixture share a step. A run of one task has one part, whose name is empty."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence

from vpo_jax.errors import UserError, check_choice
from vpo_jax.types import Group

_log = logging.getLogger(__name__)


def hint_for(part: str) -> str:
    return f"The part's own flags are written --mixture.{part}.FLAG, as in --mixture.{part}.eval_data=FILE."


def apportion(shares: Mapping[str, float], total: int) -> dict[str, int]:
    """How many of a step's prompts each part gets: one, and the others by Sainte-Laguë's method."""
    if total < len(shares):
        raise UserError(f"A step of {total} prompts has no room for {len(shares)} parts. Raise --prompts_per_step.")
    counts = dict.fromkeys(shares, 1)
    for _ in range(total - len(shares)):
        counts[max(shares, key=lambda name: shares[name] / (counts[name] + 0.5))] += 1
    for name, count in counts.items():
        if abs(count - (due := total * shares[name] / sum(shares.values()))) > due / 4:
            _log.warning(
                "The part %r gets %d of a step's %d prompts, where its share is %.2g of them. "
                "Raise --prompts_per_step to come closer.", name, count, total, due,
            )  # fmt: skip
    return counts


def interleave(groups: Mapping[str, Sequence[Group]]) -> list[Group]:
    """Each part's groups, marked as its own and spread evenly, so that every minibatch has the step's shares."""
    if "" in groups:
        return list(groups[""])
    placed = [
        ((i + 0.5) / len(own), Group(dataclasses.replace(group.problem, part=name), group.episodes))
        for name, own in groups.items()
        for i, group in enumerate(own)
    ]
    return [group for _, group in sorted(placed, key=lambda pair: pair[0])]


def positions_of(groups: Sequence[Group], parts: Collection[str]) -> dict[str, list[int]]:
    """Where each part's groups stand. A part that has none is left out."""
    positions: dict[str, list[int]] = {}
    for position, group in enumerate(groups):
        name = "" if "" in parts else group.problem.part
        check_choice("part of a problem:", name, parts)
        positions.setdefault(name, []).append(position)
    return positions
