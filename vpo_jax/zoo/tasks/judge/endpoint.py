"""The settings that both judged tasks share, and their calls to an OpenAI-compatible endpoint."""

import asyncio
import contextlib
import dataclasses
import functools
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar

from vpo_jax.client import MAX_PAUSE, Client, OutageError, RefusedError, RequestError, check_url, key_in
from vpo_jax.config.fields import Count, NonNegative, Range, Seconds, named_texts
from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.tasks.awaiting import DUE, event_loop, resolve
from vpo_jax.tasks.base import Task
from vpo_jax.types import Json, Message, Record, Value
from vpo_jax.zoo.tasks.judge import protocol
from vpo_jax.zoo.tasks.judge.rubric import Criterion, Rubric, read_rubric

_KEY_VARIABLE = "JUDGE_API_KEY"  # not the client's own, whose key is meant for one host alone
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_TRIAL = {"prompt": [{"role": "user", "content": "What is 2 + 2?"}], "answer": "4"}
_TRIAL_RUBRIC = (Criterion("right", "The answer is right."),)
_TRIAL_RETRIES = 1
_SLACK = 30  # seconds for a worker to import and start the client
_REFUSED_OPTIONS = {  # by the field that a server's refusal names
    "temperature": "temperature=none, which leaves it to the server",
    "max_completion_tokens": "max_tokens=none",
    "response_format": "json_schema=false",
}
_shared_client = functools.cache(Client)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judged(Task):
    """A task whose rewards come from a judge. No setting holds a key, since a run stores its settings."""

    subject: ClassVar[str]  # tells the judge what it is given

    base_url: str  # up to and including /v1; or env:NAME, for the variable that holds it
    model: str  # the name under which the endpoint serves it
    rubric: str | os.PathLike[str] | Mapping[str, Value] | Sequence[Value] | None = None  # a TOML file of criteria
    task: Value = None  # whose prompts or turns are judged, as --task would name it
    options: str | Mapping[str, Value] | None = None  # of that task, as in blanks=3+turns=5
    api_key_env: str = _KEY_VARIABLE  # the environment variable that holds the key
    scale: Annotated[int, Range(1, 100)] = 10  # the judge's top score, which becomes a reward of 1
    reasoning: bool = False  # whether the judge also reads the policy's reasoning
    temperature: NonNegative | None = 0.0  # the judge's; None leaves it to the server
    max_tokens: Count | None = None  # of the judge's reply; by default the server's limit
    json_schema: bool = False  # whether the server is asked to enforce the form of the verdict
    timeout: Seconds = 60.0  # seconds for each try
    retries: Annotated[int, Range(0, 100)] = 4  # of a request that meets an outage
    _rubric: Rubric = dataclasses.field(default=(), init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not _VARIABLE.fullmatch(self.api_key_env):  # It may be the key itself, so it is not shown.
            raise UserError("api_key_env is the name of an environment variable, in capitals. Put the key in that.")
        if not (self.base_url.startswith("env:") and _VARIABLE.fullmatch(self.base_url[4:])):
            check_url(self.base_url, "The judge's base_url", self.api_key_env)
        if not self.model.strip():
            raise UserError("The judge's model is empty. Give the name under which the endpoint serves it.")
        if self.rubric is not None:
            object.__setattr__(self, "_rubric", read_rubric(self.rubric))
            if not isinstance(self.rubric, str | os.PathLike):  # As a tuple, it is part of the run's stored name.
                object.__setattr__(self, "rubric", self._rubric)

    def load(self) -> None:
        """Makes one small request, so that a wrong address, key, model or setting is named before the first step."""
        try:
            resolve(self._try_out(min(self.retries, _TRIAL_RETRIES)))
        except RequestError as error:
            busy = isinstance(error, OutageError) and error.status not in (None, 200)
            if not busy:
                raise UserError(f"A trial request failed. {self._explained(error)}") from None

    @property
    def _patience(self) -> float:
        """Seconds within which a verdict, with all its tries and a trial request, ends one way or another."""
        return (self.retries + 2) * self.timeout + self.retries * MAX_PAUSE + _SLACK

    def _inner_options(self) -> Json:
        return named_texts("options", self.options) if isinstance(self.options, str) else dict(self.options or {})

    async def _verdict(
        self, rubric: Rubric, prompt: Sequence[Message], answer: str, others: Record
    ) -> dict[str, float]:
        """Each criterion's score from 0 to 1. An outage is a `NoVerdictError`, and what the answer causes is not."""
        asking = self._ask(self._request(rubric, {**others, "prompt": prompt, "answer": answer}))
        try:  # A user's own task may have a shorter deadline than the judge's, and missing it would score the floors.
            async with asyncio.timeout(None if (due := DUE.get()) is None else 0.9 * (due - time.monotonic())):
                # The client's connections belong to one loop, whichever the caller's is.
                reply = await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(asking, event_loop()))
        except TimeoutError:
            raise NoVerdictError("The judge did not answer in time. Give your task deadline=judge.deadline.") from None
        return protocol.read_verdict(reply, rubric, self.scale, answer)

    def _request(self, rubric: Rubric, case: Record) -> Json:
        optional = {
            "temperature": self.temperature,
            "max_completion_tokens": self.max_tokens,
            "response_format": protocol.verdict_schema(rubric, self.scale) if self.json_schema else None,
        }
        messages = protocol.request_messages(self.subject, rubric, self.scale, case)
        return {"model": self.model, "messages": messages} | {key: x for key, x in optional.items() if x is not None}

    async def _ask(self, request: Json) -> str:
        """The text of the judge's reply."""
        client = self._client()
        try:
            choice = await client.complete(request, lambda completion: completion.choices[0], self.retries)
        except OutageError as error:
            raise NoVerdictError(self._explained(error)) from None
        except RequestError as error:
            if not isinstance(error, RefusedError):
                await self._check_access(error)
            raise protocol.VerdictError(f"The judge at {self.base_url} {error}.") from None
        if choice.finish_reason == "length":
            raise protocol.VerdictError("The judge was cut off by its token limit. Raise the option `max_tokens`.")
        if "content_filter" in str(choice.finish_reason).lower():
            raise protocol.VerdictError("The judge's server has filtered the request or the verdict.")
        return client.hidden(choice.message.content or "", words=False)

    async def _check_access(self, error: RequestError) -> None:
        """Status 403 or 451 may be a filter's answer to one text. Otherwise the key or the address is wrong."""
        if error.status in (403, 451):
            with contextlib.suppress(RequestError):
                return await self._try_out(0)
        raise UserError(self._explained(error)) from None

    async def _try_out(self, retries: int) -> None:
        await self._client().complete(self._request(_TRIAL_RUBRIC, _TRIAL), lambda _: None, retries)

    def _explained(self, error: RequestError) -> str:
        """The failure, with the remedy that fits it."""
        if isinstance(error, RefusedError):
            named = [fix for word, fix in _REFUSED_OPTIONS.items() if word in str(error)]
            remedy = f"Set the option {named[0]}" if named else "Check the judge's options"
        elif isinstance(error, OutageError) and error.timed_out:
            remedy = "Raise the option `timeout`, or lower --concurrency"
        elif error.status in (401, 403):
            remedy = f"Put a key that may use {self.model!r} in ${self.api_key_env}"
        elif error.status == 429:
            remedy = "Lower --concurrency, or raise the option `retries`"
        else:
            remedy = "Check the server, the model's name, and that base_url ends in /v1"
        return f"The judge at {self.base_url} {error}. {remedy}."

    def _client(self) -> Client:
        url, key = self.base_url, key_in(self.api_key_env)
        if not key and self.api_key_env != _KEY_VARIABLE:
            raise UserError(f"The environment variable {self.api_key_env} holds no key. Set it to the judge's key.")
        if url.startswith("env:"):
            url = os.environ.get(variable := url[4:], "").strip()
            check_url(url, f"The variable {variable}", self.api_key_env, stored=False)
        return _shared_client(url, key, self.timeout)
