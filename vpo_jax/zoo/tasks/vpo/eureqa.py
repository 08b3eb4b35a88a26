"""EUREQA: follow a chain of masked entities back from the one that is known."""

import dataclasses
import random
from collections.abc import Sequence

from vpo_jax.data.fields import field, own_completion
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning, last_element, normalize
from vpo_jax.tasks.records import read_records, shuffled
from vpo_jax.types import Record, Split

_HUB_ID = "vincentleebang/EUREQA"
_TAGS = ("entity_A", "entity_B", "entity_C", "entity_D", "entity_E")
_GIVEN = len(_TAGS)  # the index of the entity that the prompt reveals


@dataclasses.dataclass(frozen=True, kw_only=True)
class Eureqa(SingleTurnTask):
    """Name five masked entities; each is a dimension."""

    name = "eureqa"
    answer_form = "\n".join(f"<{tag}></{tag}>" for tag in _TAGS)

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return _TAGS

    def prepare(self, record: Record) -> Record:
        prepared = {name: field(record, name, list[str]) for name in ("question", "entity_masks", "entities")}
        if not prepared["question"]:
            raise FieldError("question", "has no sentences. Add them, or remove the record.")
        for name in ("entity_masks", "entities"):
            if len(prepared[name]) <= _GIVEN or not all(item.strip() for item in prepared[name]):
                raise FieldError(name, "must have 6 or more entries, none blank: five to find, then the one given.")
        return {**prepared, **own_completion(record)}

    def records(self, split: Split) -> Sequence[Record]:
        hard = shuffled(read_records(self, f"{_HUB_ID}:questions_hard_5"), seed=0)
        if split == "test":
            return hard[len(hard) // 2 :]
        return read_records(self, f"{_HUB_ID}:questions_normal_5") + hard[: len(hard) // 2]

    def prompt(self, record: Record) -> str:
        masks = record["entity_masks"]
        clues = "\n".join([*record["question"], f"Known: {masks[_GIVEN]} is {record['entities'][_GIVEN]}."])
        if self.small:
            return clues
        slots = "\n".join(f"<{tag}>the name of {mask}</{tag}>" for tag, mask in zip(_TAGS, masks, strict=False))
        return (
            f"These clues link entities whose names are hidden.\n\n{clues}\n\n"
            f"Start from the known entity and identify the others. Give each one's Wikipedia title, like this:\n{slots}"
        )

    def parse(self, record: Record, text: str) -> str | None:
        text = after_reasoning(text).lower()
        names = [last_element(text, tag.lower()) for tag in _TAGS]
        return "|".join(_canonical(name) if name else "?" for name in names) if any(names) else None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        golds = record["entities"][:_GIVEN]
        return [float(name == _canonical(gold)) for name, gold in zip(answer.split("|"), golds, strict=True)]

    def example(self, record: Record, rng: random.Random) -> str:
        return "\n".join(f"<{tag}>{name}</{tag}>" for tag, name in zip(_TAGS, record["entities"], strict=False))


def _canonical(name: str) -> str:
    """Holds no punctuation, so "|" can separate names and "?" can mark a missing one."""
    return normalize(name.replace("_", " "))
