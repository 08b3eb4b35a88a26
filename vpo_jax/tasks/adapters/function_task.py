"""A `Task` around a user's reward function and the extras that they gave with it."""

import contextlib
import dataclasses
import functools
import inspect
import math
import numbers
import random
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, TypedDict, TypeVar

from vpo_jax.data.fields import find_key, has_field, own_completion, prompt_field, split_chat
from vpo_jax.errors import FieldError, NoVerdictError, UserError, check_choice
from vpo_jax.tasks.adapters.function_review import PublicFields, read_review
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.tasks.base import Question, SingleTurnTask
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Json, Message, Prompting, Record, Review, Split, Value
from vpo_jax.user_file import describe

T = TypeVar("T")
RewardFunction = Callable[..., Value]

PROBES = ("This is a short answer.", "1")  # stand-ins for answers, to see what a function returns
_NAMES = "__dimensions__"  # carries the names to the workers, within the record
TRAINER_STATE = "__trainer_state__"  # the same for how far training has come, which TRL's functions may read


class Extras(TypedDict, total=False):
    """The keywords of `vpo_jax.task`, which describes them."""

    dimensions: Sequence[str] | Callable[[Json], Sequence[str]] | None
    weights: Mapping[str, float] | Sequence[float] | None
    floors: Mapping[str, float] | Sequence[float] | None
    prompt: Callable[[Json], str | list[Message]] | None
    parse: Callable[[Json, str], str | None] | None
    solved: Callable[[Json, dict[str, float]], bool] | None
    example: Callable[[Json, random.Random], str | None] | None
    mistake: Callable[[Json, random.Random], str | None] | None
    public: Sequence[str] | Callable[[Json], Record | None] | None
    review: Callable[[Json, str], object] | None
    records: Callable[[Split], Iterable[Record]] | None
    deadline: float | None
    one_line: bool | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class FunctionTask(SingleTurnTask):
    """Unless they are stated, the dimensions are found by calling the function on the first record."""

    _functions: tuple[RewardFunction, ...]  # one, unless a subclass gives several a meaning
    _extras: Extras = dataclasses.field(hash=False)
    _found: list[str] = dataclasses.field(default_factory=list, init=False, compare=False)

    def __post_init__(self) -> None:
        for attribute in ("name", "__qualname__"):
            object.__setattr__(self, attribute, "+".join(map(function_name, self._functions)))
        object.__setattr__(self, "one_line", bool(self._extras.get("one_line")))
        if "public" in self._extras and "review" not in self._extras:
            raise UserError(f"Task {self.name!r} has public= but no review=. Add `review=f(public, answer)`.")

    @property
    def deadline(self) -> float:
        return self._extras.get("deadline") or super().deadline

    def dimensions(self, record: Record) -> tuple[str, ...]:
        stated = self._extras.get("dimensions")
        if _NAMES in record:
            return tuple(record[_NAMES])
        if stated is not None:
            return _check_names(_call_user(stated, record) if callable(stated) else stated)
        if not self._found:
            with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
                self._found[:] = self._probe(record)
        return tuple(self._found)

    def weights(self, record: Record) -> tuple[float, ...]:
        weights = self._by_dimension(record, "weights", default=1.0)
        if min(weights) < 0 or sum(weights) == 0:
            raise UserError(f"The weights of {self.name!r} are {weights}. None may be negative, and not all 0.")
        return tuple(weight / sum(weights) for weight in weights)

    def floors(self, record: Record) -> tuple[float, ...]:
        return self._by_dimension(record, "floors", default=0.0)

    def prepare(self, record: Record) -> Record:
        prepared = {key: value for key, value in record.items() if key != "completion"} | own_completion(record)
        if "prompt" not in self._extras and not any(has_field(record, name) for name in ("prompt", "question")):
            prepared = prepared | split_chat(record) | own_completion(record)
        for check in (self.prompt, self.weights, self.floors, self.public):
            check(prepared)
        return prepared

    def records(self, split: Split) -> Sequence[Record]:
        if (records := self._extras.get("records")) is None:
            return super().records(split)
        return read_records(self, _call_user(records, split), split)

    def start(self, record: Record, prompting: Prompting) -> tuple[list[Message], Question]:
        return super().start({**record, _NAMES: self.dimensions(record)}, prompting)

    def prompt(self, record: Record) -> str | list[Message]:
        if (prompt := self._extras.get("prompt")) is None:
            return prompt_field(record, "prompt", "question")
        return prompt_field({"prompt": _call_user(prompt, own_fields(record))}, "prompt")

    def parse(self, record: Record, text: str) -> str | None:
        if (parse := self._extras.get("parse")) is None:
            return text.strip() or None
        return _check_text("parse", parse(own_fields(record), text))

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return self._verdict(record, self._result(record, answer))

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        if (solved := self._extras.get("solved")) is None:
            return super().solved(record, rewards)
        return bool(solved(own_fields(record), dict(zip(self.dimensions(record), rewards, strict=True))))

    def example(self, record: Record, rng: random.Random) -> str | None:
        example = self._extras.get("example")
        return None if example is None else _check_text("example", _call_user(example, own_fields(record), rng))

    def mistake(self, record: Record, rng: random.Random) -> str | None:
        mistake = self._extras.get("mistake")
        return None if mistake is None else _check_text("mistake", _call_user(mistake, own_fields(record), rng))

    def public(self, record: Record) -> Record | None:
        if (chosen := self._extras.get("public")) is None:
            return {"prompt": self.prompt(record)} if "review" in self._extras else None
        if not callable(chosen):
            if missing := [name for name in chosen if find_key(record, name) not in record]:
                raise FieldError(missing[0], "is missing, and the task's public= names it. Add it to the record.")
            return {name: record[find_key(record, name)] for name in chosen}
        public = _call_user(chosen, own_fields(record))
        if public is not None and not isinstance(public, Mapping):
            raise UserError(f"The task's public function returned {reprlib.repr(public)}. Return a dict, or None.")
        return public

    def review(self, public: Record, answer: str) -> Review:
        review = self._extras.get("review")
        assert review is not None  # Else no record has public fields.
        return read_review(resolve(review(PublicFields(public), answer)))

    def _result(self, record: Record, answer: str) -> Value:
        return resolve(self._functions[0](own_fields(record), answer))

    def _verdict(self, record: Record, result: Value) -> list[float]:
        names = self.dimensions(record)
        rewards = self._in_order(result, names)
        if None in rewards:
            raise NoVerdictError(f"{self.name} returned None for {names[rewards.index(None)]!r}")
        return [reward for reward in rewards if reward is not None]

    def _probe(self, record: Record) -> tuple[str, ...]:
        """Tries several answers, the likely good ones first: a function may fail, or return early, on a poor one."""
        golds = [record.get("completion"), self.example(record, random.Random(0)), record.get("answer")]
        results: list[Value] = []
        problem = "none of them gave a reward"
        for text in [*(str(gold) for gold in golds if gold is not None), *PROBES]:
            try:
                answer = self.parse(record, text)
                results.append(None if answer is None else self._result(record, answer))
            except UserError:
                raise
            except (Exception, SystemExit) as error:
                problem = f"on {reprlib.repr(text)} it raised {describe(error, _filename(self._functions[0]))}"
        results = [result for result in results if result is not None]
        if not results:
            raise UserError(
                f"{self.name} was called on trial answers to find its dimensions, but {problem}. "
                "Fix the function or the record, or state the names: `@vpo_jax.task(dimensions=[...])`."
            )
        if mappings := [result for result in results if isinstance(result, Mapping)]:
            names = _check_names(list(max(mappings, key=lambda result: len(result))))
        elif sized := [len(result) for result in results if is_sequence(result)]:
            names = _check_names([f"reward_{i}" for i in range(1, max(sized) + 1)])
        else:
            names = (self.name,)
        for result in results:
            self._in_order(result, names)
        return names

    def _in_order(self, result: Value, names: tuple[str, ...]) -> list[float | None]:
        if result is None:
            return [None] * len(names)
        if isinstance(result, Mapping):
            values = [result[name] for name in names] if result.keys() == set(names) else []
        else:
            values = list(result) if is_sequence(result) else [result]
        if len(values) != len(names):
            raise UserError(
                f"{self.name} returned {reprlib.repr(result)}, but its dimensions are {', '.join(names)}. Return "
                "each of them, and no other, for every answer. `@vpo_jax.task(dimensions=...)` states the names, "
                "as a list or as a function of the record."
            )
        for name, value in zip(names, values, strict=True):
            if value is not None and (is_sequence(value) or isinstance(value, str) or not hasattr(value, "__float__")):
                raise UserError(f"{self.name} returned {reprlib.repr(value)} for {name!r}. Return a number, or None.")
        return [None if value is None else float(value) for value in values]

    def _by_dimension(
        self, record: Record, keyword: Literal["weights", "floors"], *, default: float
    ) -> tuple[float, ...]:
        names, given = self.dimensions(record), self._extras.get(keyword)
        if given is None or isinstance(given, Mapping):
            if not callable(self._extras.get("dimensions")):
                for name in given or ():
                    check_choice(f"dimension in {keyword}:", name, names)
            given = [(given or {}).get(name, default) for name in names]
        valid = is_sequence(given) and all(isinstance(x, numbers.Real) and math.isfinite(x) for x in given)
        if not valid or len(given) != len(names):
            raise UserError(
                f"The {keyword} of {self.name!r} are {given!r}. Give a finite number for each of "
                f"{', '.join(names)}: by name in a dict, or in that order in a list."
            )
        return tuple(map(float, given))


def function_name(function: object) -> str:
    """The name of a function, of a partial's function, or of a callable object's class."""
    while isinstance(function, functools.partial):
        function = function.func
    name = getattr(function, "__name__", type(function).__name__)
    return "reward" if name == "<lambda>" else name


def own_fields(record: Record) -> Json:
    """A copy of the record as the user wrote it."""
    return {key: value for key, value in record.items() if key not in (_NAMES, TRAINER_STATE)}


def _call_user(function: Callable[..., T], record: Record | Split, *arguments: object) -> T:
    """Calls a user's function outside the workers, where its failure is a fault in their input."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return function(record, *arguments)
    except UserError:
        raise
    except Exception as error:
        problem = describe(error, _filename(function))
        if isinstance(error, KeyError) and error.args and isinstance(record, Mapping) and error.args[0] not in record:
            raise FieldError(error.args[0], f"is missing: {problem}. Add it to the record.") from error
        raise UserError(f"The task's own code raised {problem}. Fix it, or the record.") from error


def _filename(function: Callable[..., object]) -> str | None:
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", None)


def is_sequence(value: object) -> bool:
    """Whether a value is a list, a tuple, or an array or tensor with an axis."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _check_names(names: object) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else ()
    if not listed or not all(isinstance(name, str) and name for name in listed) or len(set(listed)) < len(listed):
        raise UserError(f"The reward dimensions are {names!r}. Give a list of one or more distinct names, as text.")
    return listed


def _check_text(keyword: str, value: object) -> str | None:
    if value is not None and not isinstance(value, str):
        raise UserError(f"The task's {keyword} function returned {reprlib.repr(value)}. Return text, or None.")
    return value
