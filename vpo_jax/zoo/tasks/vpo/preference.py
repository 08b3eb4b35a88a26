"""Open-ended prompts, scored by learned reward models: one dimension for each output."""

import dataclasses
import functools
import importlib.util
import logging
from collections.abc import Sequence
from pathlib import Path

from vpo_jax.data.fields import own_completion, prompt_field
from vpo_jax.errors import UserError, import_extra
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.tasks.records import read_records, shuffled
from vpo_jax.types import Message, Record, Split
from vpo_jax.zoo.tasks.vpo.classifier import Classifier, Head

_HUB_ID = "openbmb/UltraFeedback"
_TEST_PROMPTS = 500

_log = logging.getLogger(__name__)
_load = functools.cache(Classifier)  # Weights stay out of the task, which is pickled.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Preference(SingleTurnTask):
    """A dimension is named "model.label", or "model" if the model has one output."""

    name = "preference"
    max_workers = 1  # Each worker would hold its own copy of the weights.

    models: tuple[str, ...]  # hub ids or folders; "model:label" keeps that output alone, and may be repeated
    device: str = "cpu"  # on which PyTorch runs the classifiers, such as cuda or cuda:1
    truncate: bool = False  # cut a text that is too long for a classifier; otherwise its answer gets the floors
    trust_remote_code: bool = False  # run the Python code that comes with a classifier
    _outputs: dict[str, tuple[Head, int]] = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if importlib.util.find_spec("torch") is None:
            import_extra("torch", "preference")
        if not self.models or not all(self.models):
            raise UserError("The task 'preference' needs a classifier. Pass --task_options=models=ID, or ID+ID.")
        object.__setattr__(self, "_outputs", self._name_outputs())

    @property
    def deadline(self) -> float:
        return 120.0

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(self._outputs)

    def prepare(self, record: Record) -> Record:
        return {"prompt": prompt_field(record, "instruction", "prompt"), **own_completion(record)}

    def records(self, split: Split) -> Sequence[Record]:
        distinct = {record["prompt"]: record for record in read_records(self, f"{_HUB_ID}:train")}
        records = shuffled(list(distinct.values()), seed=0)
        return records[:_TEST_PROMPTS] if split == "test" else records[_TEST_PROMPTS:]

    def load(self) -> None:
        self._classifiers()

    def prompt(self, record: Record) -> list[Message]:
        prompt = record["prompt"]
        return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt

    def parse(self, record: Record, text: str) -> str | None:
        return after_reasoning(text).strip() or None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        messages, classifiers = self.prompt(record), self._classifiers()
        scores = {head: model.score(messages, answer, truncate=self.truncate) for head, model in classifiers.items()}
        return [scores[head][index] for head, index in self._outputs.values()]

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        return all(reward > 0.5 for reward in rewards)

    def _classifiers(self) -> dict[Head, Classifier]:
        heads = dict.fromkeys(head for head, _ in self._outputs.values())
        return {head: _load(head, device=self.device, trust_remote_code=self.trust_remote_code) for head in heads}

    def _name_outputs(self) -> dict[str, tuple[Head, int]]:
        outputs: dict[str, tuple[Head, int]] = {}
        for entry in self.models:
            model, _, chosen = entry.partition(":")
            head = Head.read(model, trust_remote_code=self.trust_remote_code)
            if not chosen and head.squash == "softmax":
                _log.warning(
                    "The outputs of %s sum to 1, so their mean is constant. To reward one, write %s:%s.",
                    *(model, model, head.labels[-1]),
                )
            for label in [chosen] if chosen else head.labels:
                name = Path(model).name + (f".{label}" if len(head.labels) > 1 else "")
                if name in outputs:
                    raise UserError(f"Two of the models give the dimension {name!r}. Remove or rename one.")
                outputs[name] = head, head.find(label)
        return outputs
