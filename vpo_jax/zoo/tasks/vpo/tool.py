"""ToolRL (Qian et al. 2025): call the right tools with the right arguments, or none."""

import dataclasses
import importlib
import json
import random
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from vpo_jax.data.fields import field, own_completion, prompt_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning, elements, multiset_f1, normalize, split_reasoning, unquoted
from vpo_jax.types import Json, Message, Record, Split

_GOLD = "reward_model.ground_truth"
_MAX_DEPTH = 32  # far under the recursion limit, so that whatever parses can also be written and compared
_SEPARATOR = re.compile(r"[\s,]*")
_NUMBER_IN_TEXT = re.compile(r"((?:(?<![\w.])-)?(?:[0-9]+(?:,[0-9]{3}\b)*(?:\.[0-9]+)*|(?<![\w.])\.[0-9]+))")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,99})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")


class _Call(NamedTuple):
    name: str  # normalised
    arguments: Json


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tool(SingleTurnTask):
    """The records' own prompts describe the tools and the format."""

    name = "tool"
    require_think: bool = True  # false where the chat template writes the think block itself

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("format", "tool_name", "arg_key", "arg_value")

    def prepare(self, record: Record) -> Record:
        prompt, gold = prompt_field(record, "prompt"), field(record, _GOLD, str)
        if "<tool_call>" in unquoted(after_reasoning(gold)) and not _read_calls(after_reasoning(gold)):
            raise FieldError(_GOLD, 'has a <tool_call> that does not parse. Write {"name": ..., "parameters": {...}}.')
        return {"prompt": prompt, "reward_model": {"ground_truth": gold}, **own_completion(record)}

    def records(self, split: Split) -> Sequence[Record]:
        raise UserError(
            f"Task 'tool' has no records of its own. Pass ToolRL's {split}.parquet as the data: "
            "it is under dataset/rlla_4k in github.com/qiancheng0/ToolRL."
        )

    def load(self) -> None:
        importlib.import_module("scipy.optimize")

    def prompt(self, record: Record) -> str | list[Message]:
        prompt: str | list[Message] = record["prompt"]
        return prompt[-1:] if self.small and not isinstance(prompt, str) else prompt

    def parse(self, record: Record, text: str) -> str | None:
        reasoning, text = split_reasoning(text)
        thought, calls = reasoning is not None, _read_calls(text)
        calls.sort(key=lambda call: json.dumps(call, sort_keys=True))  # Their order makes no answer distinct.
        # Without a call, plain text is an answer only where no call is due.
        if not text.strip() or (not thought and not calls and _gold_calls(record)):
            return None
        return json.dumps([thought or not self.require_think, calls], sort_keys=True)

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        thought, written = json.loads(answer)
        calls, gold = [_Call(*call) for call in written], _gold_calls(record)
        well_formed = float(thought and bool(calls) == bool(gold))
        if not calls and not gold:
            return [well_formed, 1.0, 1.0, 1.0]
        keys, values = (total / max(len(calls), len(gold)) for total in _best_pairing(calls, gold))
        return [well_formed, multiset_f1((call.name for call in calls), (call.name for call in gold)), keys, values]

    def example(self, record: Record, rng: random.Random) -> str:
        return str(record["reward_model"]["ground_truth"])


def _gold_calls(record: Record) -> list[_Call]:
    return _read_calls(after_reasoning(record["reward_model"]["ground_truth"]))


def _read_json(body: str) -> Iterator[object]:
    """The values in a row, or in one array, up to the first thing that is not JSON."""
    position, decoder = 0, json.JSONDecoder()
    while (gap := _SEPARATOR.match(body, position)) and gap.end() < len(body):
        try:
            value, position = decoder.raw_decode(body, gap.end())
        except (ValueError, RecursionError):
            return
        yield from value if isinstance(value, list) else [value]


def _read_calls(text: str) -> list[_Call]:
    """The calls in all the <tool_call> elements."""
    calls = []
    for value in (value for start, end in elements(text, "tool_call") for value in _read_json(text[start:end])):
        if isinstance(value, dict) and isinstance(value.get("name"), str) and _is_shallow(value, _MAX_DEPTH):
            arguments = value.get("parameters", value.get("arguments"))
            calls.append(
                _Call(normalize(value["name"], keep_articles=True), arguments if isinstance(arguments, dict) else {})
            )
    return calls


def _is_shallow(value: object, depth: int) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return depth > 0 and all(_is_shallow(item, depth - 1) for item in items)


def _best_pairing(calls: list[_Call], gold: list[_Call]) -> tuple[float, float]:
    """The total scores of keys and of values, for the pairing of calls that makes their sum highest."""
    if not calls or not gold:
        return 0.0, 0.0
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    scores = np.array([[_compare(call, wanted) for wanted in gold] for call in calls])
    # Names pair first: arguments are no good to another tool.
    _, keys, values = scores[linear_sum_assignment(scores @ (2 * len(gold) + 1, 1, 1), maximize=True)].sum(axis=0)
    return float(keys), float(values)


def _compare(call: _Call, wanted: _Call) -> tuple[float, float, float]:
    keys = multiset_f1(list(call.arguments), list(wanted.arguments))
    return call.name == wanted.name, keys, _match_arguments(call.arguments, wanted.arguments)


def _match_arguments(predicted: Json, gold: Json) -> float:
    return sum(_match(predicted[key], gold[key]) for key in gold if key in predicted) / len(gold) if gold else 1.0


def _match(predicted: object, gold: object) -> float:
    if isinstance(gold, list):
        return multiset_f1(map(_plain, predicted if isinstance(predicted, list) else [predicted]), map(_plain, gold))
    if isinstance(gold, dict):
        return multiset_f1(list(predicted), list(gold)) if isinstance(predicted, dict) else 0.0
    if isinstance(gold, str) and isinstance(predicted, str):
        return multiset_f1(_words(predicted).split(), _words(gold).split())
    return float(_plain(predicted) == _plain(gold))


def _plain(value: object) -> Hashable:
    """A form in which 5 equals "5" and true equals "True". Numbers keep their sign and their point."""
    if isinstance(value, str):
        return json.loads(value) if _NUMBER.fullmatch(value) else _words(value)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return json.dumps(value, sort_keys=True).lower()


def _words(text: str) -> str:
    """Normalised text in which a number keeps its sign and its point."""
    pieces = _NUMBER_IN_TEXT.split(text.replace("−", "-"))
    pieces[::2] = [normalize(piece, keep_articles=True) for piece in pieces[::2]]
    pieces[1::2] = [number.replace(",", "") for number in pieces[1::2]]
    return " ".join(filter(None, pieces))
