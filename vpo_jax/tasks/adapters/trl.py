"""Reward functions written for TRL's GRPOTrainer, each as one dimension. TRL itself is never imported."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from vpo_jax.errors import FieldError, UserError, warn_once
from vpo_jax.tasks.adapters.function_task import PROBES, FunctionTask, function_name, is_sequence, own_fields, resolve
from vpo_jax.tasks.base import NoVerdictError
from vpo_jax.types import Record

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PASSED = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def is_trl_function(function: Callable[..., object]) -> bool:
    """Whether a function takes TRL's keywords, rather than (record, answer)."""
    named, takes_any = _parameters(function)
    return any(name in _PASSED for name in named) or (takes_any and len(named) < 2)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrlTask(FunctionTask):
    """Calls each function on a batch of one answer."""

    tokenizer: str | None = None  # a hub id or a folder, for `completion_ids`

    def dimensions(self, record: Record) -> tuple[str, ...]:
        names = [function_name(function) for function in self._functions]
        return tuple(f"{name}_{i}" if names.count(name) > 1 else name for i, name in enumerate(names, 1))

    def prepare(self, record: Record) -> Record:
        prepared = super().prepare(record)
        for function in self._functions:
            for name, parameter in _parameters(function)[0].items():
                if parameter.default is parameter.empty and name not in _PASSED and name not in prepared:
                    raise FieldError(
                        name, f"is missing, and {function_name(function)} takes it. Add it, if only as null."
                    )
        return prepared

    def load(self) -> None:
        if self.tokenizer is not None:
            _load_tokenizer(self.tokenizer)

    def parse(self, record: Record, text: str) -> str | None:
        if "parse" in self._parts:
            return super().parse(record, text)
        return text if text.strip() else None  # As TRL passes it: a format check may count the spaces.

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        names = self.dimensions(record)
        values = self._in_order([self._call(function, record, answer) for function in self._functions], names)
        rewards = []
        for function, name, value, floor in zip(self._functions, names, values, self.floors(record), strict=True):
            if value is None:
                # TRL's None means both "I failed" and "this record is not mine". The second holds for any answer,
                # so the dimension can be constant over the group, where it moves no advantage.
                scored = any(other is not None for other in values)
                if not scored or any(self._call(function, record, probe) is not None for probe in PROBES):
                    raise NoVerdictError(f"{name} returned None")
                warn_once(f"{name} returns None for every answer to some records. They get its floor, {floor:g}.")
            rewards.append(floor if value is None else value)
        return rewards

    def _call(self, function: Callable[..., object], record: Record, answer: str) -> object:
        prompt = self.prompt(record)
        columns = {key: [value] for key, value in own_fields(record).items() if key not in ("prompt", "completion")}
        keywords = {
            **columns,
            "prompts": [prompt],
            "completions": [answer if isinstance(prompt, str) else [{"role": "assistant", "content": answer}]],
            "completion_ids": [self._token_ids(answer)],
            "trainer_state": _TrainerState(),
            "log_extra": _drop_log,
            "log_metric": _drop_log,
        }
        named, takes_any = _parameters(function)
        rewards = resolve(function(**{key: value for key, value in keywords.items() if takes_any or key in named}))
        if rewards is None:
            return None
        if not is_sequence(rewards) or len(rewards) != 1:
            raise UserError(f"{function_name(function)} returned {rewards!r} for one completion. Return a list of one.")
        return rewards[0]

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
    """transformers' TrainerState at the start of a run. A reward here depends on the record and the answer alone."""

    def __getattr__(self, name: str) -> float:
        start: dict[str, float] = {"global_step": 0, "epoch": 0.0, "max_steps": 1, "num_train_epochs": 1}
        start |= {"num_input_tokens_seen": 0, "is_world_process_zero": True, "is_local_process_zero": True}
        if name not in start:
            raise AttributeError(f"trainer_state has no {name!r} here. It has: {', '.join(start)}.")
        warn_once(f"A reward function reads trainer_state.{name}, which stays {start[name]} for the whole run.")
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


def _parameters(function: Callable[..., object]) -> tuple[dict[str, inspect.Parameter], bool]:
    """The parameters that can be given by name, and whether there is a **kwargs."""
    parameters = inspect.signature(function).parameters.values()
    return {p.name: p for p in parameters if p.kind in _NAMED}, any(p.kind is p.VAR_KEYWORD for p in parameters)
