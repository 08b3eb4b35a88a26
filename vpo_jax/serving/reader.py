"""From a reply's tokens, as they are drawn, to the choices of a completion."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Drawn
from vpo_jax.serving.protocol import Choice, Token
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.calls import CallFormat, before_calls, read_calls
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.types import Json, Reply


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """What a request wants made of its replies."""

    max_tokens: int
    stops: Sequence[str]
    top_logprobs: int | None  # None for no log-probs at all
    in_reasoning: bool  # The prompt has written the reply's `<think>`.
    call_format: CallFormat | None  # None if there are no tools
    tools: Sequence[Json]
    one_call: bool
    task: SingleTurnTask | None  # The task splits a reply that holds several candidates.
    candidates: int


class ReplyReader:
    """One reply. What it shows is never taken back, and the end result does not depend on how the tokens came."""

    def __init__(self, chat: Chat, reading: Reading) -> None:
        self.choices = [Choice("", None, tokens=None if reading.top_logprobs is None else ())] * reading.candidates
        self.length = 0  # in tokens
        self._chat, self._reading = chat, reading
        self._ids: list[int] = []
        self._tokens: list[Token] = []
        self._bytes = functools.cache(chat.token_bytes)

    def read(self, draws: Sequence[Drawn]) -> None:
        """Takes all the draws so far. A reply that lost its place in the cache starts again, with the same tokens."""
        if self.choices[0].finish_reason or not self._take(draws):
            return
        stops, self.length = self._reading.stops, len(self._ids)
        text = self._text(self.length)
        reason = "stop" if self._ids[-1] in self._chat.stop_ids else None
        if self._reading.candidates == 1 and _has_stop(text, stops):
            self.length = bisect.bisect(range(self.length), False, key=lambda n: _has_stop(self._text(n), stops))
            text, reason = _until(self._text(self.length), stops), "stop"
        elif not reason and self.length == self._reading.max_tokens:
            reason = "length"
        elif not reason:  # The end may be half of a character, or the start of a stop.
            text = text.rstrip("\ufffd")[: 1 - max(map(len, stops), default=1) or None]
        if self._reading.candidates == 1:
            self.choices = [self._with_calls(Choice(text, reason, tokens=self._tokens_of(text)))]
        elif reason:
            self.choices = self._candidates(text, reason)

    def finish(self, reply: Reply) -> None:
        """Takes a whole reply that has filled in a form. No token shows where such a reply ends."""
        self.length, self.choices = reply.length, self._candidates(reply.text, reply.stop)

    def _take(self, draws: Sequence[Drawn]) -> bool:
        """Returns whether any token is new."""
        known, position, top = len(self._ids), 0, self._reading.top_logprobs
        for drawn in draws:
            for i in range(len(self._ids) - position, min(len(drawn.tokens), self._reading.max_tokens - position)):
                self._ids.append(int(drawn.tokens[i]))
                if top is not None:
                    ids, values = drawn.top_ids, drawn.top_logprobs
                    pairs = () if ids is None or values is None else zip(ids[i, :top], values[i, :top], strict=True)
                    likeliest = [(self._bytes(int(token)), float(value)) for token, value in pairs]
                    self._tokens.append(Token(self._bytes(self._ids[-1]), float(drawn.logprobs[i]), likeliest))
            position = min(position + len(drawn.tokens), len(self._ids))
        return len(self._ids) > known

    def _text(self, count: int) -> str:
        return self._chat.reply_text(np.array(self._ids[:count], np.int32))

    def _tokens_of(self, text: str) -> list[Token] | None:
        """The fewest that spell this text, so not the end token or those of a stop."""
        if self._reading.top_logprobs is None:
            return None
        count = bisect.bisect(range(self.length), False, key=lambda n: self._text(n).startswith(text))
        return self._tokens[:count]

    def _with_calls(self, choice: Choice) -> Choice:
        """Calls come when the reply has ended. One that is malformed stays in the text."""
        if (form := self._reading.call_format) is None:
            return choice
        answer = after_reasoning("<think>" * self._reading.in_reasoning + choice.text)
        reasoning = choice.text[: len(choice.text) - len(answer)]
        if not choice.finish_reason:
            return choice._replace(text=(reasoning + before_calls(answer, form)).rstrip())
        content, calls = read_calls(answer, form, self._reading.tools)
        if not (calls := [call for call in calls if not call.problem][: self._reading.one_call or None]):
            return choice
        reason = "tool_calls" if choice.finish_reason == "stop" else choice.finish_reason
        return Choice((reasoning + content).rstrip(), reason, calls, choice.tokens)

    def _candidates(self, text: str, reason: str) -> list[Choice]:
        """A missing answer is an empty choice. A reply with no tagged answer at all is its own first choice."""
        task, count, stops = self._reading.task, self._reading.candidates, self._reading.stops
        assert task is not None
        answers = task.split(text, count)
        if all(answer is None for answer in answers):
            choices = [Choice(text, reason), *[Choice("", reason)] * (count - 1)]
        else:
            choices = [Choice("", reason) if answer is None else Choice(answer) for answer in answers]
        return [Choice(_until(x.text, stops)) if _has_stop(x.text, stops) else x for x in choices]


def _has_stop(text: str, stops: Sequence[str]) -> bool:
    return any(stop in text for stop in stops)


def _until(text: str, stops: Sequence[str]) -> str:
    return text[: min(text.index(stop) for stop in stops if stop in text)]
