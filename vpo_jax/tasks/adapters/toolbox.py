"""Python functions as tools: their schemas, and the running of a model's calls to them."""

import asyncio
import contextlib
import dataclasses
import functools
import inspect
import json
import reprlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, Self

import pydantic

from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.types import Json, Value

Fault = Literal["malformed", "unknown", "arguments", "exception", "timeout"]

_RECORD = "record"  # A parameter of this name gets the episode's record, and the model does not see it.
_UNDESCRIBED = "-"


class ToolError(Exception):
    """A failure whose message the model gets as it is."""

    def __init__(self, message: str, *, timeout: bool = False) -> None:
        super().__init__(message)
        self.fault: Fault = "timeout" if timeout else "exception"


class Result(NamedTuple):
    text: str
    fault: Fault | None = None

    @classmethod
    def error(cls, fault: Fault, text: str) -> Self:
        return cls(f"Error: {text}", fault)


class _Overdue(BaseException):
    """No `Exception`, which a tool might catch."""


@dataclasses.dataclass(frozen=True)
class Tool:
    function: Callable[..., object]

    def __post_init__(self) -> None:
        if not inspect.isroutine(self._inner) or not self.name.isidentifier():
            fix = "Write it with `def`, with type hints and a docstring."
            raise UserError(f"{reprlib.repr(self.function)} cannot be a tool. {fix}")
        if not inspect.getdoc(self._inner):
            raise UserError(f"The tool {self.name} has no docstring. Add one: it tells the model what the tool does.")
        for parameter in self._parameters.values():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UserError(f"The tool {self.name} takes {parameter}. Give each argument a keyword of its own.")
            if parameter.annotation is parameter.empty:
                fix = f"Add one, as in `{parameter.name}: str`."
                raise UserError(f"The argument {parameter.name} of the tool {self.name} has no type hint. {fix}")

    @property
    def name(self) -> str:
        return self._inner.__name__

    @functools.cached_property
    def schema(self) -> Json:
        """transformers' schema, but that an argument needs no description. Workers never ask: the import is slow."""
        from transformers.utils import chat_template_utils as utils

        summary, described, returns = utils.parse_google_format_docstring(inspect.getdoc(self._inner) or "")
        lines = [f"    {name}: {(described or {}).get(name) or _UNDESCRIBED}" for name in self._parameters]

        def shown() -> None: ...

        shown.__name__ = self.name
        shown.__doc__ = "\n".join(
            [summary or "", "", "Args:", *lines, *([f"\nReturns:\n{returns}"] if returns else [])]
        )
        shown.__annotations__ = {name: parameter.annotation for name, parameter in self._parameters.items()}
        if (returned := self._signature.return_annotation) is not inspect.Signature.empty:
            shown.__annotations__["return"] = returned
        vars(shown)["__signature__"] = inspect.Signature(list(self._parameters.values()))
        try:
            schema: Json = utils.get_json_schema(shown)
        except (utils.TypeHintParsingException, ValueError) as error:
            raise UserError(f"The tool {self.name} cannot be described to the model: {error}") from None
        for argument in schema["function"]["parameters"]["properties"].values():
            if argument.get("description") == _UNDESCRIBED:
                del argument["description"]
        return schema

    def run(self, arguments: Json, record: Json, seconds: float) -> Result:
        """Whatever goes wrong is put in words for the model, unless the tool says that no verdict can be had."""
        values, problems = self._convert(arguments)
        if problems:
            return Result.error("arguments", f"{self.name} got wrong arguments. {' '.join(problems)}")
        if _RECORD in self._signature.parameters:
            values[_RECORD] = record
        try:
            with _time_limit(seconds):
                result = self.function(**values)
            # Other episodes go on while a coroutine waits, so the alarm must be off by then.
            if inspect.iscoroutine(result) and isinstance(result := resolve(_within(seconds, result)), _Overdue):
                raise result
            return Result(result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=_plain))
        except _Overdue:
            return Result.error("timeout", f"{self.name} did not finish within {seconds:g} seconds.")
        except NoVerdictError:
            raise
        except ToolError as error:
            return Result.error(error.fault, str(error))
        except (Exception, SystemExit) as error:
            return Result.error("exception", f"{self.name} raised {type(error).__name__}: {error}")

    def _convert(self, arguments: Json) -> tuple[Json, list[str]]:
        """The arguments as the types that their hints name, and what is wrong with them."""
        parameters, values = self._parameters, {}
        problems = [f"It has no argument {name!r}." for name in arguments if name not in parameters]
        for name, parameter in parameters.items():
            try:
                if name in arguments:
                    values[name] = _adapter(parameter.annotation).validate_python(arguments[name])
                elif parameter.default is parameter.empty:
                    problems.append(f"{name} is missing.")
            except pydantic.ValidationError as error:
                problems.append(f"{name}: {error.errors()[0]['msg']}.")
        return values, problems

    @property
    def _inner(self) -> Callable[..., object]:
        return self.function.func if isinstance(self.function, functools.partial) else self.function

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        try:
            return inspect.signature(self.function, eval_str=True)
        except (NameError, ValueError) as error:
            raise UserError(f"The type hints of the tool {self.name} cannot be read ({error}). Fix them.") from None

    @property
    def _parameters(self) -> dict[str, inspect.Parameter]:
        """Those that the model fills: not the record, nor what a partial has fixed."""
        hidden = {_RECORD, *getattr(self.function, "keywords", ())}
        return {name: parameter for name, parameter in self._signature.parameters.items() if name not in hidden}


@functools.cache
def _adapter(hint: Value) -> "pydantic.TypeAdapter[Value]":
    return pydantic.TypeAdapter(hint)


def _plain(value: Value) -> Value:
    """What JSON lacks: arrays and their scalars become lists and numbers, and anything else its text."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


async def _within(seconds: float, call: Value) -> Value:
    """Tells its own timeout from one that the tool raises."""
    try:
        async with asyncio.timeout(seconds) as limit:
            return await call
    except TimeoutError:
        if not limit.expired():
            raise
        return _Overdue()


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupts loops, sleeps and waits alike. Signals reach only the main thread, where workers run steps."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        if running:
            raise _Overdue

    running, handler = True, signal.signal(signal.SIGALRM, interrupt)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, max(seconds, 1))
    try:
        yield
    finally:
        running = False
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)
