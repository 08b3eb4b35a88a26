"""Your own task: one function from (record, answer) to named rewards, or TRL's reward functions."""

import dataclasses
import functools
import inspect
import random
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.function_task import FunctionTask, Parts, function_name
from vpo_jax.tasks.adapters.trl import TrlTask, is_trl_function
from vpo_jax.tasks.base import Task
from vpo_jax.types import Message, Record, Split

_ARGUMENTS = {
    "prompt": ("record",),
    "parse": ("record", "text"),
    "solved": ("record", "rewards"),
    "example": ("record", "rng"),
    "mistake": ("record", "rng"),
    "review": ("public", "answer"),
    "records": ("split",),
}


def task(
    function: Callable[..., Any] | None = None,
    /,
    *,
    dimensions: Sequence[str] | Callable[[Record], Sequence[str]] | None = None,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    floors: Mapping[str, float] | Sequence[float] | None = None,
    prompt: Callable[[Record], str | list[Message]] | None = None,
    parse: Callable[[Record, str], str | None] | None = None,
    solved: Callable[[Record, dict[str, float]], bool] | None = None,
    example: Callable[[Record, random.Random], str | None] | None = None,
    mistake: Callable[[Record, random.Random], str | None] | None = None,
    public: Sequence[str] | Callable[[Record], Record | None] | None = None,
    review: Callable[[Record, str], Any] | None = None,
    records: Callable[[Split], Iterable[Record]] | None = None,
) -> Any:
    """Adds optional parts to a reward function `(record, answer) -> {name: reward}`, which stays a function.

    Args:
      dimensions: the names. Default: found by calling the function on trial answers to the first record.
      weights: the deployment weights, scaled to sum to 1. Default: 1 for each name.
      floors: the lowest rewards, which a missing answer gets. Default: 0 for each name.
      prompt: text or chat messages. Default: the record's "prompt" or "question".
      parse: the answer within a reply, or None if there is none. Default: the stripped reply.
      solved: whether an answer counts as right, for pass@k and `reves`. Default: every reward is at least 1.
      example: a scripted answer, for `sft` and the tiny policy. A record's "completion" comes first.
      mistake: a scripted wrong answer. With it, `sft` and the tiny policy also learn to revise and to verify.
      public: the fields that `review` may read, or a function that gives them (None: this record has no checks).
        Default: the prompt alone, as "prompt".
      review: checks an answer from the public fields, for search and for revision. It returns what is wrong as text,
        None if nothing is, or {"passed": bool, "score": 0 or more, "feedback": text}.
      records: the records of the split "train" or "test", used when no data is named.
    """
    parts = Parts(
        dimensions=dimensions,
        weights=weights,
        floors=floors,
        prompt=prompt,
        parse=parse,
        solved=solved,
        example=example,
        mistake=mistake,
        public=public,
        review=review,
        records=records,
    )
    _check_parts(parts)

    def decorate(function: Callable[..., Any]) -> Any:
        _check_callable(function)

        # A wrapper, so that one function can serve several tasks.
        def call(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)

        wrapper: Any = functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
        wrapper.__name__ = function_name(function)
        wrapper._vpo_parts = _merge([_parts_of(function), parts])
        return wrapper

    return decorate if function is None else decorate(function)


def trl_task(
    functions: Callable[..., Any] | Sequence[Callable[..., Any]],
    /,
    *,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    floors: Mapping[str, float] | Sequence[float] | None = None,
    records: Callable[[Split], Iterable[Record]] | None = None,
    tokenizer: str | None = None,
) -> Task:
    """A task whose dimensions are reward functions written for TRL's GRPOTrainer, each named after its function.

    Args:
      functions: TRL's `reward_funcs`.
      weights: TRL's `reward_weights`, or a dict by name.
      floors: the lowest rewards, needed for functions that go below 0.
      records: the records of the split "train" or "test", used when no data is named.
      tokenizer: a hub id or a folder, for functions that read `completion_ids`.
    """
    listed = tuple(functions) if isinstance(functions, list | tuple) else (functions,)
    if not listed:
        raise UserError("The list of reward functions is empty. Give one or more.")
    for function in listed:
        _check_callable(function)
        if not is_trl_function(function):
            raise UserError(
                f"{function_name(function)} does not take TRL's keywords. Write it as f(completions, **kwargs); "
                "a function of (record, answer) is a task by itself, outside any list."
            )
    parts = _merge([*map(_parts_of, listed), Parts(weights=weights, floors=floors, records=records)])
    _check_parts(parts)
    return TrlTask(_functions=listed, _parts=parts, tokenizer=tokenizer)


def as_task(source: Any) -> Task:
    """The task that a reward function, decorated or bare, or a list of TRL's stands for."""
    if isinstance(source, list | tuple):
        return trl_task(source)
    _check_callable(source)
    if is_trl_function(source):
        return trl_task(source)
    _check_arguments(f"The reward function {function_name(source)}", source, ("record", "answer"))
    return FunctionTask(_functions=(source,), _parts=_parts_of(source))


def _parts_of(function: Any) -> Parts:
    return getattr(function, "_vpo_parts", Parts())


def _merge(layers: Sequence[Parts]) -> Parts:
    """Later layers win; weights and floors that are given by name add up."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for field in dataclasses.fields(layer):
            old, new = merged.get(field.name), getattr(layer, field.name)
            if new is not None:
                merged[field.name] = {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new
    return Parts(**merged)


def _check_callable(function: Any) -> None:
    if not callable(function) or inspect.isclass(function):
        raise UserError(
            f"{reprlib.repr(function)} is not a reward function. Give a function (record, answer) -> {{name: reward}}, "
            "TRL's reward functions, or a Task. For reward models, use the task 'preference'."
        )


def _check_parts(parts: Parts) -> None:
    for keyword, arguments in _ARGUMENTS.items():
        if (part := getattr(parts, keyword)) is not None:
            _check_arguments(f"The task's {keyword}=", part, arguments)
    public = parts.public
    if callable(public):
        _check_arguments("The task's public=", public, ("record",))
    elif public is not None and not (isinstance(public, list | tuple) and all(isinstance(x, str) for x in public)):
        raise UserError(f"The task's public= is {public!r}. Give a list of field names, or a function of (record).")


def _check_arguments(what: str, function: Any, arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise UserError(f"{what} must be a function of ({', '.join(arguments)}).") from None
