"""Reward functions whose arguments are bound by name, as veRL's `compute_score` has them. veRL is never imported."""

import contextlib
import dataclasses
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence

from vpo_jax.data.fields import field, find_key, raw_field
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.adapters.foreign import ForeignTask, parameters, tried
from vpo_jax.tasks.adapters.function_task import is_sequence, own_fields
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.tasks.base import Question, ScoresGroups
from vpo_jax.types import Candidate, Feedback, Json, Record, Value

_PASSED = "data_source", "ground_truth", "extra_info"
_BATCH = {f"{name}s": name for name in ("solution_str", *_PASSED)}  # The batch manager passes a list of each.
_REPLIES = "completion", "response", "predict_str", "model_output"  # No function calls its record by these names.


def reply_parameter(function: Callable[..., object]) -> str | None:
    """The name under which a function takes the reply, or None for a function of (record, answer)."""
    named = parameters(function)[0]
    others = [name for name in named if name not in (*_PASSED, "record")]
    if "solution_str" in named or "solution_strs" in named:
        return "solution_str"
    if "ground_truth" in list(named)[:2] or _is_required(named, "ground_truth"):
        return next((name for name in others if name in _REPLIES), next(iter(others), None))
    return next((name for name in list(named)[:1] if name in _REPLIES), None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerlTask(ForeignTask):
    """In a dict with "score", that is the reward, and the other numbers are metrics."""

    def __new__(cls, **fields: Value) -> "VerlTask":
        """A function that was written for the batch manager makes a `VerlBatchTask`."""
        batched = any("solution_strs" in parameters(function)[0] for function in fields.get("_functions", ()))
        return super().__new__(VerlBatchTask if batched else cls)

    def prepare(self, record: Record) -> Record:
        self._keywords(record, "")  # A missing field is named before any call.
        return super().prepare(record)

    def _result(self, record: Record, answer: str) -> Value:
        return self._call(record, answer)[0]

    def _score(self, record: Record, text: str | None) -> Candidate:
        if (passed := self._passed(record, text)) is None:
            return super()._score(record, text)
        result, metrics = self._call(record, passed)
        candidate = self._candidate(record, text or "", self._verdict(record, result))
        return dataclasses.replace(candidate, metrics=metrics or None)

    def _call(self, record: Record, answer: str) -> tuple[Value, dict[str, float]]:
        result = self._returned(record, answer)
        if not isinstance(result, Mapping) or "score" not in result or "dimensions" in self._extras:
            return result, {}
        finite = {k: x for k, x in result.items() if isinstance(x, numbers.Real) and math.isfinite(x) and k != "score"}
        return result["score"], {f"{self.name}/{key}": float(value) for key, value in finite.items()}

    def _returned(self, record: Record, answer: str) -> Value:
        return resolve(self._functions[0](**self._keywords(record, answer)))

    def _keywords(self, record: Record, answer: str) -> Json:
        """veRL's four, and the field of that name for any other parameter that has no default."""
        (named, takes_any), reply = parameters(self._functions[0]), reply_parameter(self._functions[0])
        if "solution_strs" in named:
            named = {_BATCH.get(name, name): parameter for name, parameter in named.items()}
        keywords: Json = {}
        for name in dict.fromkeys([*named, *_PASSED * (takes_any and reply == "solution_str")]):
            if name == reply:
                keywords[name] = answer
            elif _is_required(named, name):
                keywords[name] = self._field(record, name)
            elif name in _PASSED:
                with contextlib.suppress(FieldError):
                    keywords[name] = self._field(record, name)
        return keywords

    def _field(self, record: Record, name: str) -> Value:
        if name == "record":
            return own_fields(record)
        if name == "extra_info":  # veRL adds these two, with these values for a single turn.
            return {"num_turns": None, "rollout_reward_scores": {}, **field(record, name, dict, {})}
        if name == "ground_truth":
            holders = [(field(record, "reward_model", dict, {}), name), (record, name), (record, "answer")]
            if found := [value for holder, key in holders if (value := raw_field(holder, key)) is not None]:
                return found[0]
            raise FieldError(
                "reward_model.ground_truth", f"(or {name!r} or 'answer') is missing. {self.name} takes it."
            )
        if find_key(record, name) not in record:
            raise FieldError(name, f"is missing, and {self.name} takes it. Add it, if only as null.")
        return raw_field(record, name)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerlBatchTask(VerlTask, ScoresGroups):
    """Calls the function once on all the answers of a group."""

    _known: Json = dataclasses.field(default_factory=dict, compare=False)  # what the function returned, by answer

    def step_group(self, state: Question, replies: Sequence[str]) -> list[Feedback | Exception]:
        record, prompting = state
        texts = [] if prompting.verify else [x for reply in replies for x in self.split(reply, prompting.candidates)]
        answers = [x for text in texts if (x := self._passed(record, text)) is not None]
        informed = dataclasses.replace(self, _known=self._batch(record, answers))
        return [tried(informed.step, state, reply) for reply in replies]

    def _returned(self, record: Record, answer: str) -> Value:
        return (self._known if answer in self._known else self._batch(record, [answer]))[answer]

    def _batch(self, record: Record, answers: Sequence[str]) -> Json:
        if not answers:
            return {}
        rows = [self._keywords(record, answer) for answer in answers]
        columns = {f"{name}s" if name in _BATCH.values() else name: [row[name] for row in rows] for name in rows[0]}
        if (results := resolve(self._functions[0](**columns))) is None:
            return dict.fromkeys(answers)
        if not is_sequence(results) or len(results) != len(answers):
            raise UserError(
                f"{self.name} returned {reprlib.repr(results)} for {len(answers)} solution_strs. "
                "Return a list of one score for each."
            )
        return dict(zip(answers, results, strict=True))


def _is_required(named: Mapping[str, Value], name: str) -> bool:
    return name in named and named[name].default is named[name].empty
