"""A served model as a `Sampler`: any OpenAI-compatible endpoint, through the `openai` client.

The server has the weights, the tokenizer and the chat template. So here an id stands for a whole message, and a
reply's ids are its message's, padded to the number of tokens that the server counted.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import json
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from vpo_jax.client import ENDPOINT_KEY, Client, OutageError, RefusedError, RequestError, key_in
from vpo_jax.config.plan import Sampling
from vpo_jax.data.messages import is_begun
from vpo_jax.errors import UserError, warn_once
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.protocol import Request
from vpo_jax.types import Json, Message, Reply, Value

if TYPE_CHECKING:  # These modules need an extra.
    from anyio.from_thread import BlockingPortal
    from openai.types.chat import ChatCompletion

_RETRIES, _FIRST_RETRIES = 6, 2  # A server that has never answered is more likely a mistyped one.
_PATIENCE = 0.5  # seconds between the sampler's yields
_PADDING = -1
_TAIL, _LIKELIEST = 200, 3  # Confidence is over the last tokens of a reply, and the likeliest at each.
_TRIAL = {"messages": [{"role": "user", "content": "Count from 1 to 100."}], "seed": 0}
_TRIAL_TOKENS = 16
# Servers have defaults of their own for these, which would change the distribution. Not all know them.
_NEUTRAL = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_NO_CONFIDENCE = "--stop=confidence and --stop=vote need them. Use --stop=public, --stop=verdict or --stop=oracle"
# How servers say that a chat is over their context, and that reasoning has used up the limit on a reply's tokens.
_TOO_LONG = re.compile(r"context|too (long|large|many tokens)|maximum.*length|status 413", re.IGNORECASE)
_ALL_REASONING = re.compile("output limit was reached")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where a model is served, and how it is asked. It holds no key."""

    url: str
    model: str
    thinking: bool
    requests: int  # at once
    timeout: float  # seconds for each

    def named(self) -> "Endpoint":
        """With the name of the server's only model, if it has none yet."""
        if self.model:
            return self
        with _opened(self) as (client, portal):
            try:
                names = portal.call(client.models, _FIRST_RETRIES)
            except RequestError as error:
                raise UserError(_explained(self, error)) from None
        if len(names) != 1:
            raise UserError(
                f"{self.url} lists these models: {', '.join(names)[:600] or 'none'}. Name one with --model."
            )
        return dataclasses.replace(self, model=names[0])


@dataclasses.dataclass(frozen=True)
class ServedChat(Chat):
    """Numbers the messages, in place of their tokens."""

    tokenizer: Value = None
    stop_ids: tuple[int, ...] = ()
    messages: list[Message] = dataclasses.field(default_factory=list, repr=False)

    def prompt_ids(self, messages: Sequence[Message]) -> np.ndarray:
        if is_begun(messages):
            raise UserError(
                "The prompt ends with words of the assistant's, and the chat-completions API has no way to continue "
                "those. End it with the user's message, or load the model with --model alone."
            )
        return self.ids_of(messages)

    def bridge_ids(self, reply: np.ndarray, observation: str) -> np.ndarray:
        """Results of tools get the ids of the calls that they answer."""
        calls, results = self.messages[reply[0]].get("tool_calls", ()), getattr(observation, "messages", ())
        if not calls or len(calls) != len(results):
            self.messages[reply[0]] = {"role": "assistant", "content": _text_of(self.messages[reply[0]])}
            return self.ids_of([{"role": "user", "content": str(observation)}])
        return self.ids_of([{**result, "tool_call_id": x["id"]} for x, result in zip(calls, results, strict=True)])

    def opens_reasoning(self, context: np.ndarray) -> bool:
        return False

    def ids_of(self, messages: Sequence[Message]) -> np.ndarray:
        self.messages.extend(messages)
        return np.arange(len(self.messages) - len(messages), len(self.messages), dtype=np.int32)

    def request_of(self, ids: np.ndarray) -> Json:
        """The `messages` and any `tools`, as the API takes them."""
        messages = [self.messages[i] for i in ids if i != _PADDING]
        tools = [{"type": "function", "function": x.get("function", x)} for x in messages[0].get("tools", ())]
        return {"messages": [_as_sent(message) for message in messages]} | ({"tools": tools} if tools else {})


class _Written(NamedTuple):
    """A reply, as the server gave it."""

    message: Message
    text: str
    tokens: int
    cut: bool
    confidence: float | None = None


def _cut_off(tokens: int) -> _Written:
    return _Written({"role": "assistant", "content": ""}, "", tokens, cut=True)


@contextlib.contextmanager
def _opened(endpoint: Endpoint) -> Iterator[tuple[Client, "BlockingPortal"]]:
    """A client, and the event loop on which it runs."""
    client = Client(endpoint.url, key_in(ENDPOINT_KEY), endpoint.timeout)
    from anyio.from_thread import start_blocking_portal

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield client, portal


@contextlib.contextmanager
def connect(endpoint: Endpoint, chat: ServedChat, sampling: Sampling) -> Iterator["ServedSampler"]:
    """A sampler whose server has answered a trial request. Leaving the `with` cancels what is under way."""
    with _opened(endpoint) as (client, portal):
        sampler = ServedSampler(endpoint, chat, sampling, client, portal)
        try:
            sampler.try_out()
            yield sampler
        finally:
            sampler.cancel()


class ServedSampler:
    """A reply depends on its prompt and its seed as far as the server's does. One that it fails to give has `error`."""

    def __init__(
        self, endpoint: Endpoint, chat: ServedChat, sampling: Sampling, client: Client, portal: "BlockingPortal"
    ) -> None:
        self._endpoint, self._chat, self._sampling = endpoint, chat, sampling
        self._client, self._portal, self._slots = client, portal, asyncio.Semaphore(endpoint.requests)
        self._pending: dict[concurrent.futures.Future[_Written | str], int] = {}
        self._refused: set[str] = set()  # the fields that this server does not take
        self._own: set[int] = set()  # the ids of the messages that the server wrote
        self._answered = 0  # requests, the first trial aside
        self._checking = asyncio.Lock()
        self._gone = ""  # why the server is asked no more

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            body = self._body(self._chat.request_of(request.prompt) | {"seed": int(request.seed[0]) >> 1})
            continued = not self._own.isdisjoint(request.prompt.tolist())
            self._pending[self._portal.start_task_soon(self._sample, body, continued)] = request.id

    def keep(self, ids: Collection[int]) -> None:
        """The server holds nothing between two requests."""

    def results(self) -> Iterator[dict[int, Reply]]:
        """If the server gives no reply at all, there is nothing to keep, and that is an error."""
        failed: dict[int, Reply] = {}
        while self._pending:
            done, _ = concurrent.futures.wait(self._pending, _PATIENCE, concurrent.futures.FIRST_COMPLETED)
            replies = failed | {self._pending.pop(future): self._reply(future.result()) for future in done}
            failed = {} if self._own else replies
            yield {} if failed else replies
        if failed:
            raise UserError(next(iter(failed.values())).error)

    def cancel(self) -> None:
        for future in self._pending:
            future.cancel()

    def try_out(self) -> None:
        """Sends one short request. A field that the server refuses is left out from then on, unless it is needed."""
        url, trial = self._endpoint.url, None
        while trial is None:
            try:
                trial = self._portal.call(self._complete, self._body(_TRIAL, _TRIAL_TOKENS), _FIRST_RETRIES)
            except RefusedError as error:
                self._leave_out(error)
            except RequestError as error:
                raise UserError(_explained(self._endpoint, error)) from None
        if trial.tokens > 2 * _TRIAL_TOKENS:
            raise UserError(f"{url} ignores the limit on a reply's tokens, which --max_new_tokens needs. Use another.")
        if unset := sorted(self._refused - {"max_tokens"}):
            message = "%s refuses the fields %s, so its own defaults for them hold."
            logging.getLogger(__name__).warning(message, url, ", ".join(unset))

    def _leave_out(self, error: RefusedError) -> None:
        """Drops the fields that a refusal names, if the results would still be of the stated settings."""
        sampling, needed = self._sampling, dict.fromkeys(("logprobs", "top_logprobs"), _NO_CONFIDENCE)
        needed |= {"top_k": "--top_k needs it. Leave that out"} if sampling.top_k else {}
        needed |= {"chat_template_kwargs": "--thinking needs it. Leave that out"} if self._endpoint.thinking else {}
        for name, value in ("temperature", sampling.temperature), ("top_p", sampling.top_p):
            needed |= {name: f"--{name}={value:g} needs it. Pass --{name}=1, the API's default"} if value != 1 else {}
        fields = self._body(_TRIAL).keys() - {"model", "messages", "max_completion_tokens"}
        words = {*re.split(r"\\n|\W", str(error))}
        if words & {"chat_template", "enable_thinking"}:  # vLLM says the first of a Mistral tokenizer.
            words.add("chat_template_kwargs")
        if not (named := fields & {str(error.param)} or fields & words):
            raise UserError(_explained(self._endpoint, error)) from None
        if named <= needed.keys():
            name = min(named)
            raise UserError(f"{self._endpoint.url} {error}. It refuses `{name}`, and {needed[name]}.") from None
        self._refused |= named - needed.keys()

    def _body(self, request: Json, limit: int | None = None) -> Json:
        sampling, length = self._sampling, "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
        body = request | _NEUTRAL | {"temperature": sampling.temperature, "top_p": sampling.top_p}
        body |= {length: limit or sampling.max_new_tokens, "top_k": sampling.top_k or _NEUTRAL["top_k"]}
        body |= {"model": self._endpoint.model, "chat_template_kwargs": {"enable_thinking": self._endpoint.thinking}}
        body |= {"logprobs": True, "top_logprobs": _LIKELIEST} if sampling.confidence else {}
        return {name: value for name, value in body.items() if name not in self._refused}

    async def _sample(self, body: Json, continued: bool) -> _Written | str:
        """A reply, or why there is none. A chat that the model's own turns made too long is no outage."""
        async with self._slots:
            if self._gone:
                return self._gone
            answered = self._answered
            try:
                written = await self._complete(body, _RETRIES)
            except RequestError as error:
                if continued and isinstance(error, RefusedError) and _TOO_LONG.search(str(error)):
                    warn_once(f"A chat has outgrown the context of {self._endpoint.url}. Its next replies are empty.")
                    return _cut_off(0)
                await self._check_server(answered)
                return _explained(self._endpoint, error)
            self._answered += 1
            return written

    async def _check_server(self, answered: int) -> None:
        """Gives up on a server that has answered nothing since a failed request began, and now fails the trial too."""
        async with self._checking:
            if self._gone or self._answered > answered:
                return
            try:
                await self._complete(self._body(_TRIAL, _TRIAL_TOKENS), _FIRST_RETRIES)
                self._answered += 1
            except RequestError as error:
                if self._answered == answered:
                    self._gone = _explained(self._endpoint, error)
                    logging.getLogger(__name__).warning("%s No more requests are sent.", self._gone)

    async def _complete(self, body: Json, retries: int) -> _Written:
        try:
            return await self._client.complete(body, self._read, retries)
        except RefusedError as error:
            if not _ALL_REASONING.search(str(error)):
                raise
            return _cut_off(body.get("max_tokens") or body["max_completion_tokens"])

    def _read(self, completion: "ChatCompletion") -> _Written:
        choice = completion.choices[0]
        if not completion.usage or not isinstance(completion.usage.completion_tokens, int):
            raise ValueError("it gives no `usage`, and the metrics need the number of tokens")
        given, reason = choice.message.to_dict(warnings=False) if choice.message else {}, str(choice.finish_reason)
        cut = reason.lower() in ("length", "model_length", "max_tokens")
        if not cut and reason not in ("stop", "tool_calls"):
            warn_once(f"{self._endpoint.url} has ended a reply for {reason!r}. Such replies are scored as they stand.")
        message = {"role": "assistant", "content": given.get("content") or given.get("refusal") or ""}
        message |= {"tool_calls": given["tool_calls"]} if given.get("tool_calls") else {}
        text, confidence = _text_of(message), None
        if reasoning := given.get("reasoning_content") or given.get("reasoning"):  # The server has split it off.
            text = f"<think>{reasoning}" + ("" if cut and not text else f"</think>{text}")
        elif cut and self._endpoint.thinking and "think>" not in text:  # The server's template has opened it.
            text = f"<think>{text}"
        if self._sampling.confidence and text:
            tokens = (choice.logprobs and choice.logprobs.content) or []
            tops = [sorted(x.logprob for x in token.top_logprobs or ())[-_LIKELIEST:] for token in tokens[-_TAIL:]]
            if not tops or min(map(len, tops)) < _LIKELIEST:
                raise ValueError(f"it does not give each token's {_LIKELIEST} `top_logprobs`, and {_NO_CONFIDENCE}")
            confidence = -float(np.mean(tops))
        return _Written(message, text, completion.usage.completion_tokens, cut, confidence)

    def _reply(self, written: _Written | str) -> Reply:
        error, written = (written, _cut_off(0)) if isinstance(written, str) else ("", written)
        ids = np.full(max(written.tokens, 1), _PADDING, np.int32)
        ids[:1], logprobs = self._chat.ids_of([written.message]), np.full(len(ids), np.nan, np.float32)
        if error:
            return Reply("", ids, logprobs, "stop", np.nan, error=error)
        self._own.add(int(ids[0]))
        return Reply(written.text, ids, logprobs, "length" if written.cut else "stop", np.nan, written.confidence)


def _text_of(message: Message) -> str:
    """Tasks read calls in a reply's text, so those that the server has parsed are written back, in Hermes's form."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    written = [f'{{"name": {json.dumps(x["name"])}, "arguments": {x.get("arguments") or "{}"}}}' for x in calls]
    return "\n".join(filter(None, [message["content"], *(f"<tool_call>\n{x}\n</tool_call>" for x in written)]))


def _as_sent(message: Message) -> Message:
    """The API holds a call's arguments as JSON text, where templates expect an object."""
    sent = {key: value for key, value in message.items() if key not in ("tools", "weight", "tool_calls")}
    for number, call in enumerate(message.get("tool_calls", ())):
        function = call.get("function", call)
        arguments = text if isinstance(text := function.get("arguments", {}), str) else json.dumps(text)
        own = {"id": call.get("id", f"call_{number}"), "function": {"name": function["name"], "arguments": arguments}}
        sent.setdefault("tool_calls", []).append({"type": "function", **own})
    return sent


def _explained(endpoint: Endpoint, error: RequestError) -> str:
    """The failure, with the remedy that fits it."""
    if isinstance(error, RefusedError):
        too_long = "Give the server more context, or lower --max_new_tokens"
        remedy = too_long if _TOO_LONG.search(str(error)) else "Change the setting or the record that it refuses"
    elif isinstance(error, OutageError) and error.timed_out:
        remedy = "Raise --endpoint_timeout, or lower --endpoint_requests"
    elif error.status is not None and error.status >= 500:
        remedy = "See the server's log"
    else:
        remedy = {
            None: "Start the server, or correct --endpoint",
            200: "See the server's log, and check that --endpoint is its base URL, which often ends in /v1",
            401: f"Put its key in the environment variable {ENDPOINT_KEY}",
            403: f"Put a key that may use this model in the environment variable {ENDPOINT_KEY}",
            429: "Lower --endpoint_requests",
        }.get(error.status, "Check --model, and that --endpoint is the base URL, which often ends in /v1")
    return f"{endpoint.url} {error}. {remedy}."
