"""Reward functions written for TRL's GRPOTrainer, each as one dimension. TRL itself is never imported."""

import dataclasses
import functools
import itertools
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vpo_jax.errors import FieldError, NoVerdictError, UserError, warn_once
from vpo_jax.tasks.adapters.foreign import ForeignTask, parameters, tried
from vpo_jax.tasks.adapters.function_task import PROBES, TRAINER_STATE, function_name, is_sequence, own_fields
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.tasks.base import Question, ScoresGroups
from vpo_jax.types import Candidate, Feedback, Record

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")


def is_trl_function(function: Callable[..., object]) -> bool:
    """Whether a function takes TRL's keywords, rather than (record, answer)."""
    named, takes_any = parameters(function)
    return any(name in _PASSED for name in named) or (takes_any and len(named) < 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrlTask(ForeignTask, ScoresGroups):
    """Calls each function once on all the answers of a group."""

    tokenizer: str | None = None  # a hub id or a folder, for `completion_ids`

    def dimensions(self, record: Record) -> tuple[str, ...]:
        names = [function_name(function) for function in self._functions]
        return tuple(f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names, 1))

    def prepare(self, record: Record) -> Record:
        prepared = super().prepare(record)
        for function in self._functions:
            for name, parameter in parameters(function)[0].items():
                if parameter.default is parameter.empty and name not in _PASSED and name not in prepared:
                    raise FieldError(
                        name, f"is missing, and {function_name(function)} takes it. Add it, if only as null."
                    )
        return prepared

    def load(self) -> None:
        if self.tokenizer is not None:
            _load_tokenizer(self.tokenizer)

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return self._covered(record, self._table(record, [answer])[0], functools.partial(self._covers, record))

    def step(self, state: Question, reply: str) -> Feedback:
        if isinstance(outcome := self.step_group(state, [reply])[0], Exception):
            raise outcome
        return outcome

    def step_group(self, state: Question, replies: Sequence[str]) -> list[Feedback | Exception]:
        if state.prompting.verify is not None:
            return [super(TrlTask, self).step(state, reply) for reply in replies]
        record, covers = state.record, functools.cache(functools.partial(self._covers, state.record))
        split = [[(x, self._passed(record, x)) for x in self.split(y, state.prompting.candidates)] for y in replies]
        table = iter(self._table(record, [passed for own in split for _, passed in own if passed is not None]))

        def candidate(text: str | None, values: list[float | None] | None) -> Candidate:
            if values is None:
                return self._score(record, text)
            return self._candidate(record, text or "", self._covered(record, values, covers))

        rows = [[(text, None if passed is None else next(table)) for text, passed in own] for own in split]
        return [tried(self._reviewed, state, itertools.starmap(candidate, own)) for own in rows]

    def _table(self, record: Record, answers: Sequence[str]) -> list[list[float | None]]:
        """A row for each answer, with what each function gives it."""
        columns = [self._call(function, record, answers) for function in self._functions] if answers else []
        return [self._in_order(row, self.dimensions(record)) for row in zip(*columns, strict=True)]

    def _covered(self, record: Record, values: list[float | None], covers: Callable[[int], bool]) -> list[float]:
        """TRL's None means both "I failed" and "this record is not mine".

        The second holds for any answer, so the dimension can be constant over the group, where it moves no advantage.
        """
        names, floors = self.dimensions(record), self.floors(record)
        for i in (i for i, value in enumerate(values) if value is None):
            if all(value is None for value in values) or covers(i):
                raise NoVerdictError(f"{names[i]} returned None")
            warn_once(f"{names[i]} returns None for every answer to some records. They get its floor, {floors[i]:g}.")
        return [floor if value is None else value for value, floor in zip(values, floors, strict=True)]

    def _covers(self, record: Record, index: int) -> bool:
        values = tried(self._call, self._functions[index], record, PROBES)
        return isinstance(values, Exception) or any(value is not None for value in values)

    def _call(self, function: Callable[..., object], record: Record, answers: Sequence[str]) -> list[object]:
        prompt, count = self.prompt(record), len(answers)
        columns = {key: [x] * count for key, x in own_fields(record).items() if key not in ("prompt", "completion")}
        keywords = {
            **columns,
            "prompts": [prompt] * count,
            "completions": [x if isinstance(prompt, str) else [{"role": "assistant", "content": x}] for x in answers],
            "completion_ids": [self._token_ids(answer) for answer in answers],
            "trainer_state": _TrainerState(record.get(TRAINER_STATE, {})),
            "log_extra": _drop_log,
            "log_metric": _drop_log,
        }
        named, takes_any = parameters(function)
        rewards = resolve(function(**{key: value for key, value in keywords.items() if takes_any or key in named}))
        if rewards is None:
            return [None] * count
        if not is_sequence(rewards) or len(rewards) != count:
            raise UserError(
                f"{function_name(function)} returned {reprlib.repr(rewards)} for {count} completions. "
                "Return a list of one reward for each."
            )
        return list(rewards)

    def _token_ids(self, answer: str) -> "list[int] | _NoIds":
        if self.tokenizer is None:
            return _NoIds()
        text = answer.encode(errors="replace").decode()  # Tokenizers fail on lone surrogates.
        return _load_tokenizer(self.tokenizer).encode(text, add_special_tokens=False).ids


class _NoIds:
    """Stands in for token ids, so that a function that ignores them needs no tokenizer."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UserError(
            "A reward function reads completion_ids, and the task has no tokenizer. "
            "Pass --task_options=tokenizer=MODEL, or `trl_task(..., tokenizer=MODEL)`."
        )

    __len__ = __iter__ = __getitem__ = _refuse


class _TrainerState:
    """transformers' TrainerState. Without the values of a training step, it is that of the start of a run."""

    def __init__(self, values: Record) -> None:
        vars(self).update(values)

    def __getattr__(self, name: str) -> float:
        start: dict[str, float] = {"global_step": 0, "epoch": 0.0, "max_steps": 1, "num_train_epochs": 1}
        start |= {"num_input_tokens_seen": 0, "is_world_process_zero": True, "is_local_process_zero": True}
        if name not in start:
            raise AttributeError(f"trainer_state has no {name!r} here. It has: {', '.join(start)}.")
        warn_once(
            f"A reward function reads trainer_state.{name}, which is {start[name]} here, as at the start of a run."
        )
        return start[name]


def _drop_log(name: str, value: object) -> None:
    warn_once(f"A reward function logs {name!r} through log_extra or log_metric, which record nothing here.")


@functools.cache
def _load_tokenizer(model: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    local = Path(model, "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_file(str(local)) if local.parent.is_dir() else Tokenizer.from_pretrained(model)
    except Exception as error:  # `tokenizers` raises plain Exceptions.
        raise UserError(f"Cannot load the tokenizer {model!r} ({error}). Name a hub id or a model's folder.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
