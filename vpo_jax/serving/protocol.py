"""The chat-completions request, and what a backend makes of it. Needs the extra `serve`."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Annotated, Literal, NamedTuple, Self

import pydantic

from vpo_jax.data.messages import read_messages, read_tools
from vpo_jax.errors import FieldError
from vpo_jax.tasks.calls import Call
from vpo_jax.types import Json, Message

MAX_TOP_LOGPROBS = 20

_NOTES = "user", "metadata", "store", "service_tier"  # These fields do not bear on the answer.
_OFF = {  # What the API has and this server lacks, with the value that asks for none of it.
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logit_bias": {},
    "response_format": {"type": "text"},
}
_Stop = Annotated[str, pydantic.Field(min_length=1)]


class _Strict(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, extra="allow")


class _Message(_Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None


class _StreamOptions(_Strict):
    include_usage: bool | None = None


class ChatRequest(_Strict):
    messages: list[_Message] = pydantic.Field(min_length=1)
    model: str = ""
    n: int | None = pydantic.Field(None, ge=1)
    max_tokens: int | None = pydantic.Field(None, ge=1)
    max_completion_tokens: int | None = pydantic.Field(None, ge=1)
    temperature: float | None = pydantic.Field(None, ge=0, le=2)
    top_p: float | None = pydantic.Field(None, gt=0, le=1)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], pydantic.Field(max_length=16)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = pydantic.Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None

    @pydantic.model_validator(mode="after")
    def _refuse_what_would_be_ignored(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in _NOTES and value is not None and value != _OFF.get(name):
                raise ValueError(f"this server does not support {name[:60]!r}. Leave it out")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs. Set that to true")
        if self.tool_choice not in (None, "auto", "none"):
            raise ValueError("this server cannot force a call. Set tool_choice to 'auto' or 'none'")
        if any(isinstance(x := tool.get("function", tool), dict) and x.get("strict") for tool in self.tools or ()):
            raise ValueError("this server cannot hold a call to its schema. Leave out the tools' 'strict'")
        return self

    @property
    def chat(self) -> list[Message]:
        try:
            messages = read_messages([message.model_dump() for message in self.messages], "messages")
            if self.tools and self.tool_choice != "none":
                messages[0]["tools"] = read_tools(self.tools, "tools")
        except FieldError as error:
            raise RefusalError(400, "invalid_request", f"{error.field} {error.problem}", error.field) from None
        return messages


class Token(NamedTuple):
    written: bytes  # perhaps only a piece of a character
    logprob: float
    likeliest: Sequence[tuple[bytes, float]] = ()  # at its position


class Choice(NamedTuple):
    """While it is unfinished, its text and tokens only grow."""

    text: str
    finish_reason: str | None = "stop"  # or "length", "tool_calls", or None while it is being written
    calls: Sequence[Call] = ()
    tokens: Sequence[Token] | None = None  # if log-probs were asked for


class Completion(NamedTuple):
    choices: list[Choice]
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Answer(Future[Completion]):
    """A completion that can be read while it is being written."""

    def __init__(self) -> None:
        super().__init__()
        self.so_far = Completion([])
        self.on_progress: Callable[[], object] = lambda: None  # called from the backend's thread
        self.abandoned = False  # Nobody is reading any more.


@dataclasses.dataclass
class RefusalError(Exception):
    """A request that gets an error in the API's form."""

    status: int
    code: str
    message: str
    param: str | None = None


Backend = Callable[[ChatRequest], Future[Completion]]  # called from several threads; may raise `RefusalError`
