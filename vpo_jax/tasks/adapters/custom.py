"""Your own task: one function from (record, answer) to named rewards, or TRL's reward functions."""

import functools
import inspect
import random
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ParamSpec, TypeVar, Unpack, cast, overload

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.function_task import Extras, FunctionTask, RewardFunction, function_name
from vpo_jax.tasks.adapters.trl import TrlTask, is_trl_function
from vpo_jax.tasks.adapters.verl import VerlTask, reply_parameter
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Message, Record, Split

P = ParamSpec("P")
R = TypeVar("R")

_ARGUMENTS = {
    "prompt": ("record",),
    "parse": ("record", "text"),
    "solved": ("record", "rewards"),
    "example": ("record", "rng"),
    "mistake": ("record", "rng"),
    "public": ("record",),
    "review": ("public", "answer"),
    "records": ("split",),
}


@overload
def task(function: Callable[P, R], /, **extras: Unpack[Extras]) -> Callable[P, R]: ...
@overload
def task(function: None = None, /, **extras: Unpack[Extras]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def task(
    function: RewardFunction | None = None,
    /,
    *,
    dimensions: Sequence[str] | Callable[[Json], Sequence[str]] | None = None,
    weights: Mapping[str, float] | Sequence[float] | None = None,
    floors: Mapping[str, float] | Sequence[float] | None = None,
    prompt: Callable[[Json], str | list[Message]] | None = None,
    parse: Callable[[Json, str], str | None] | None = None,
    solved: Callable[[Json, dict[str, float]], bool] | None = None,
    example: Callable[[Json, random.Random], str | None] | None = None,
    mistake: Callable[[Json, random.Random], str | None] | None = None,
    public: Sequence[str] | Callable[[Json], Record | None] | None = None,
    review: Callable[[Json, str], object] | None = None,
    records: Callable[[Split], Iterable[Record]] | None = None,
    deadline: float | None = None,
    one_line: bool | None = None,
) -> RewardFunction:
    """Adds settings and hooks to a reward function `(record, answer) -> {name: reward}`, which stays a function.

    Args:
      dimensions: the names. Default: found by calling the function on trial answers to the first record.
      weights: the deployment weights, scaled to sum to 1. Default: 1 for each name.
      floors: the lowest rewards, which a missing answer gets. Default: 0 for each name.
      prompt: text or chat messages. Default: the record's "prompt" or "question".
      parse: the answer within a reply, or None if there is none. Default: the stripped reply.
      solved: whether an answer counts as right, for pass@k and `reves`. Default: every reward is at least 1.
      example: a scripted right answer, for `sft` and the tiny policy. A record's "completion" comes first.
      mistake: a scripted wrong answer. With it, `sft` and the tiny policy also learn to revise and to verify.
        They trust that `example` is right and `mistake` is wrong, and do not score either, so the reward metrics
        of `sft` are null. They call only `review`, for the feedback that a revision is shown.
      public: the fields that `review` may read, or a function that gives them (None: this record has no checks).
        Default: the prompt alone, as "prompt".
      review: checks an answer from the public fields, for search and for revision. It returns what is wrong as text,
        None if nothing is, or {"passed": bool, "score": 0 or more, "feedback": text}.
      records: the records of the split "train" or "test", used when no data is named.
      deadline: the seconds that scoring one answer may take, after which it gets the floors. Default: 30.
      one_line: an answer has no line break. A reply of several then has one on each line, which costs less than tags.
    """
    extras = _checked_extras(locals() | {"function": None})

    def decorate(function: RewardFunction) -> RewardFunction:
        check_callable(function)

        # A wrapper, so that one function can serve several tasks.
        def call(*args: object, **kwargs: object) -> object:
            return function(*args, **kwargs)

        async def call_async(*args: object, **kwargs: object) -> object:
            return await function(*args, **kwargs)

        wrapper = functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)
        wrapper.__name__ = function_name(function)
        vars(wrapper)["_vpo_extras"] = _checked_extras(extras_of(function), extras)
        return wrapper

    return decorate if function is None else decorate(function)


def trl_task(
    functions: RewardFunction | Sequence[RewardFunction],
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
      floors: what a dimension gets on a record that it does not cover, and the most for an answer that makes a
        function fail. Default: 0.
      records: the records of the split "train" or "test", used when no data is named.
      tokenizer: a hub id or a folder, for functions that read `completion_ids`.
    """
    listed = tuple(functions) if isinstance(functions, list | tuple) else (functions,)
    if not listed:
        raise UserError("The list of reward functions is empty. Give one or more.")
    for function in listed:
        check_callable(function)
        if not is_trl_function(function):
            raise UserError(
                f"{function_name(function)} does not take TRL's keywords. Write it as f(completions, **kwargs); "
                "a function of (record, answer) is a task by itself, outside any list."
            )
    extras = _checked_extras(*map(extras_of, listed), {"weights": weights, "floors": floors, "records": records})
    return TrlTask(_functions=listed, _extras=extras, tokenizer=tokenizer)


def as_task(source: object) -> Task:
    """The task that a reward function, decorated or bare, or a list of TRL's stands for."""
    if isinstance(source, list | tuple):
        return trl_task(source)
    function = check_callable(source)
    if is_trl_function(function) and reply_parameter(function) != "solution_str":
        return trl_task(function)
    if reply_parameter(function):
        return VerlTask(_functions=(function,), _extras=extras_of(function))
    what = f"The reward function {function_name(function)}"
    if list(inspect.signature(function).parameters)[1:2] == ["record"]:
        raise UserError(f"{what} must be a function of (record, answer), in that order.")
    check_arguments(what, function, ("record", "answer"))
    return FunctionTask(_functions=(function,), _extras=extras_of(function))


def extras_of(function: object) -> Extras:
    return getattr(function, "_vpo_extras", Extras())


def _checked_extras(*layers: Mapping[str, object]) -> Extras:
    """The extras that are not None. Later layers win; weights and floors that are given by name add up."""
    extras: Json = {}
    for keyword, new in (item for layer in layers for item in layer.items() if item[1] is not None):
        old = extras.get(keyword)
        extras[keyword] = {**old, **new} if isinstance(old, Mapping) and isinstance(new, Mapping) else new
    for keyword, extra in extras.items():
        if keyword == "public" and not callable(extra):
            if not (isinstance(extra, list | tuple) and all(isinstance(name, str) for name in extra)):
                fix = "Give a list of field names, or a function of (record)."
                raise UserError(f"The task's public= is {extra!r}. {fix}")
        elif keyword == "deadline" and (isinstance(extra, bool) or not isinstance(extra, int | float) or not extra > 0):
            raise UserError(f"The task's deadline= is {extra!r}. Give a number of seconds, more than 0.")
        elif keyword in _ARGUMENTS:
            check_arguments(f"The task's {keyword}=", extra, _ARGUMENTS[keyword])
    return cast(Extras, extras)


def check_callable(function: object) -> RewardFunction:
    if not callable(function) or inspect.isclass(function):
        raise UserError(
            f"{reprlib.repr(function)} is not a reward function. Give a function (record, answer) -> {{name: reward}}, "
            "TRL's reward functions, or a Task. For reward models, use the task 'preference'."
        )
    return function


def check_arguments(what: str, function: Callable[..., object], arguments: tuple[str, ...]) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise UserError(f"{what} must be a function of ({', '.join(arguments)}).") from None
