"""Messages to ids by a model's chat template. Only the template writes control tokens: a message's text stays text.

A control token that is spelt out in a message gets a mark inside it, so that the tokenizer does not match it. The mark
is removed after that matching, and the rest is split like any other text.
"""

import contextlib
import dataclasses
import datetime
import functools
import json
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import jinja2
import tokenizers

from vpo_jax.errors import UserError, warn_once
from vpo_jax.model.tokenizer import has_whole_words, lacking_characters
from vpo_jax.sampling.tool_support import TRIAL_TOOLS, ToolSupport
from vpo_jax.types import Message, Value

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# What follows the last message: the start of a reply, nothing so that the message can be continued, or its end.
Ending = Literal["reply", "open", "closed"]

PLACEHOLDER = "@reply@"
_MARK = "\ufdd0\ufdef"  # Unicode sets these aside for a program's own use.
_ROLES = "system", "user", "assistant"
_THINK = {"<think>", "</think>"}
# Templates that write the date get this one, so that no prompt changes overnight, on a resume or between hosts. It is
# Llama 3's own default. transformers lets no function into a template, so a macro takes the place of its own.
_TODAY = datetime.datetime(2024, 7, 26)
_DATE = "".join(f"|replace('%{x}', '{_TODAY:%{x}}')" for x in [*"aAbBdeFHIjmMpSTxXyYzZ", "-d", "-m"])
_FIXED_DATE = "{% macro strftime_now(format) %}{{ format" + _DATE + " }}{% endmacro %}{{ '' }}"


@dataclasses.dataclass(frozen=True)
class Template:
    """`render` gives marked text, which `encode` takes."""

    tokenizer: "PreTrainedTokenizerFast"
    stop_ids: tuple[int, ...]
    thinking: bool

    def render(self, messages: Sequence[Message], ending: Ending) -> str:
        marked = [self.marked(message, message["role"]) for message in messages]
        if any(map(_has_tools, marked)):
            marked = (self.tool_support if marked[0].get("tools") else self._support_without_tools).adapt(marked)
        if [x["role"] for x in marked[:2]] == ["system", "user"] and self._drops_system:
            system, user, *rest = marked
            marked = [
                system | user | {"content": "\n\n".join(filter(None, [system["content"], user["content"]]))},
                *rest,
            ]
        return self._render(marked, ending)

    @functools.cached_property
    def closings(self) -> dict[bool, str]:
        """What the template writes after the text of the assistant's last message, by whether the chat has tools."""
        closings = {False: "", True: ""}
        for tools in closings:
            asked: Message = {"role": "user", "content": "?", "tools": TRIAL_TOOLS * tools}
            with contextlib.suppress(UserError):
                text = self._render([asked, {"role": "assistant", "content": PLACEHOLDER}], "closed")
                closings[tools] = text.partition(PLACEHOLDER)[2]
        return closings

    @functools.cached_property
    def tool_support(self) -> ToolSupport:
        support = ToolSupport.of(lambda messages: self._render(messages, "closed"))
        # A vocabulary of whole words cannot spell a schema, so none is written into the messages.
        return dataclasses.replace(support, schemas=True) if has_whole_words(self.tokenizer) else support

    def marked(self, value: Value, role: str) -> Value:
        """Text, or JSON that holds some, in which nothing can be taken for a token that this role may not write."""
        if isinstance(value, dict):
            return {self.marked(key, role): self.marked(item, role) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.marked(item, role) for item in value]
        found = int(isinstance(value, str))
        while found:  # One token may overlap another.
            value, found = self._forbidden[role if role in _ROLES else "tool"].subn(_break_up, value)
        return value

    def encode(self, text: str) -> list[int]:
        backend = self._unmarking if _MARK in text else self.tokenizer.backend_tokenizer
        return list(backend.encode(text, add_special_tokens=False).ids)

    def check(self, messages: Sequence[Message]) -> None:
        """Refuses a prompt of which the model would not see all. Few templates complain of what they leave out."""
        if any(map(_has_tools, messages)) and not self.tool_support.schemas:
            warn_once(
                "The model's chat template has no place for tools, so they are written into the messages as text. "
                "The model may need sft on such chats before it calls one. See docs/guides/environments.md."
            )
        self.check_spelling(*messages)
        shape = tuple((x["role"], bool(x.get("tools")), bool(x.get("tool_calls"))) for x in messages)
        if shape in self._whole_shapes:
            return
        text = self.render([{**x, "content": f"@{i}@"} for i, x in enumerate(messages)], "closed")
        for i, message in enumerate(messages):
            if f"@{i}@" not in text and not message.get("tool_calls"):  # Llama 3 has no place for text beside a call.
                raise UserError(
                    f"The model's chat template leaves out message {i} of a chat, which has the role "
                    f"{message['role']!r}. Give its text to a message of another role, or use another template."
                )
        self._whole_shapes.add(shape)

    def check_spelling(self, *messages: Message) -> None:
        """Refuses messages with a character that a small vocabulary would drop."""
        text = "".join(x["content"] + str(x.get("tool_calls", "")) for x in messages) if self._lacks_characters else ""
        if lacking := "".join(lacking_characters(self.tokenizer, text)).strip():
            raise UserError(
                f"The model's tokenizer has no token for {max(lacking)!r}, which would be lost from a message. "
                "Replace that character in the data, or use another model."
            )

    @functools.cached_property
    def _lacks_characters(self) -> bool:
        return bool(lacking_characters(self.tokenizer))

    @functools.cached_property
    def _whole_shapes(self) -> set[tuple[tuple[str, bool, bool], ...]]:
        """The sequences of roles, with their tools and calls, that `check` has seen the template write whole."""
        return set()

    @functools.cached_property
    def _drops_system(self) -> bool:
        with contextlib.suppress(UserError):  # A template that refuses a system message says so itself.
            chat = [{"role": "system", "content": PLACEHOLDER}, {"role": "user", "content": "?"}]
            return PLACEHOLDER not in self._render(chat, "reply")
        return False

    @functools.cached_property
    def _support_without_tools(self) -> ToolSupport:
        """Of several named templates, a chat that lists no tools gets the default, even if it holds calls."""
        if not isinstance(self.tokenizer.chat_template, dict):
            return self.tool_support
        return ToolSupport.of(lambda messages: self._render([{**messages[0], "tools": None}, *messages[1:]], "closed"))

    def _render(self, messages: Sequence[Message], ending: Ending) -> str:
        if not self.tokenizer.chat_template:
            text = "".join(f"{message['content']}\n\n" for message in messages)
            return text.removesuffix("\n\n") if ending == "open" else text
        tools = messages[0].get("tools") or None
        try:
            source = self.tokenizer.get_chat_template(tools=tools)
            rendered: str = self.tokenizer.apply_chat_template(
                [{key: value for key, value in messages[0].items() if key != "tools"}, *messages[1:]],
                tools=tools,
                chat_template=_FIXED_DATE * ("strftime_now" in source) + source,
                tokenize=False,
                add_generation_prompt=ending == "reply",
                continue_final_message=ending == "open",
                enable_thinking=self.thinking,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(f"The model's chat template refuses these messages: {error!s:.300}") from error
        return rendered

    @functools.cached_property
    def _forbidden(self) -> dict[str, re.Pattern[str]]:
        """By role. Nobody may write what separates the turns, and only the assistant may write other special tokens.

        A tool's result may not hold the template's tags either, such as the one that closes it.
        """
        tokenizer, plain = self.tokenizer, ""
        for roles in (_ROLES + _ROLES[1:2], _ROLES[1:] + _ROLES[1:2]):  # Not every template takes a system message.
            with contextlib.suppress(UserError):
                plain += self._render([{"role": role, "content": "?"} for role in roles], "reply")
        added = {i: x for i, x in tokenizer.added_tokens_decoder.items() if len(x.content.strip()) > 1}
        ends = {*self.stop_ids, tokenizer.bos_token_id, tokenizer.pad_token_id}
        turns = {x.content for i, x in added.items() if i in ends or x.content in plain} - _THINK
        special = turns | {x.content for x in added.values() if x.special}
        tags = special | {x.content for x in added.values() if x.content in str(tokenizer.chat_template)}
        by_role = {"assistant": turns, "system": special, "user": special, "tool": tags}
        return {role: re.compile("|".join(map(re.escape, sorted(x))) or "(?!)") for role, x in by_role.items()}

    @functools.cached_property
    def _unmarking(self) -> tokenizers.Tokenizer:
        """A copy of the tokenizer that matches all added tokens first, and then removes the marks."""
        stored = json.loads(self.tokenizer.backend_tokenizer.to_str())
        steps = [{"type": "Replace", "pattern": {"String": _MARK}, "content": ""}, stored["normalizer"]]
        stored["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
        stored["added_tokens"] = [token | {"normalized": False} for token in stored["added_tokens"]]
        return tokenizers.Tokenizer.from_str(json.dumps(stored))


def _has_tools(message: Message) -> bool:
    return bool(message["role"] == "tool" or message.get("tools") or message.get("tool_calls"))


def _break_up(token: re.Match[str]) -> str:
    return token[0][0] + _MARK + token[0][1:]
