"""Text to ids and back, by a model's own tokenizer and chat template."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from vpo_jax.data.messages import ToolResults, is_begun, is_taught
from vpo_jax.errors import UserError
from vpo_jax.files import read_json, write_json
from vpo_jax.model.tokenizer import load_tokenizer, token_bytes
from vpo_jax.sampling.template import PLACEHOLDER, Ending, Template
from vpo_jax.sampling.tool_support import TRIAL_TOOLS
from vpo_jax.tasks.calls import CallFormat
from vpo_jax.tasks.parsing import split_reasoning
from vpo_jax.types import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


@dataclasses.dataclass(frozen=True)
class Chat:
    """A tokenizer, and the ids that end a reply. A scripted reply ends with the first of them."""

    tokenizer: "PreTrainedTokenizerFast"
    stop_ids: tuple[int, ...]
    thinking: bool = False

    @classmethod
    def load(cls, folder: Path, *, thinking: bool = False) -> Self:
        tokenizer = load_tokenizer(folder)
        listed = [tokenizer.eos_token_id]
        for path in (folder / "generation_config.json", folder / "config.json"):
            if path.exists():
                listed += np.ravel(read_json(path).get("eos_token_id", [])).tolist()
        stop_ids = tuple(dict.fromkeys(i for i in [*_turn_ends(tokenizer, listed, thinking), *listed] if i is not None))
        if not stop_ids:
            raise UserError(f"{folder} names no end-of-sequence token. Set eos_token_id in generation_config.json.")
        return cls(tokenizer, stop_ids, thinking)

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return int(max(self.tokenizer.get_vocab().values())) + 1

    @property
    def call_format(self) -> CallFormat:
        """How the model writes a tool call."""
        if (found := self._template.tool_support.call_format) is None:
            raise UserError(
                "The model's chat template writes tool calls in a format that cannot be read. These can: Hermes's "
                "(Qwen2, Qwen3, SmolLM), Llama 3's and Qwen3.5's. Use such a model, or a template without tools."
            )
        return found

    def prompt_ids(self, messages: Sequence[Message]) -> np.ndarray:
        """The conversation so far, ready for the policy to reply, or to continue a reply that has been begun."""
        self._template.check(messages)
        return np.array(self._ids(messages, "open" if is_begun(messages) else "reply"), np.int32)

    def bridge_ids(self, reply: np.ndarray, observation: str) -> np.ndarray:
        """What the template puts between a reply and the next, around the user's `observation` or tools' results."""
        results = observation.messages if isinstance(observation, ToolResults) else []
        past: list[Message] = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]
        if results:  # A model may have another template for chats with tools.
            past[0]["tools"] = TRIAL_TOOLS
        text = self._template.render(past + (results or [{"role": "user", "content": observation}]), "reply")
        ids = self._template.encode(text.partition(PLACEHOLDER)[2])
        # The policy has ended its turn as the template does, or with a token of its own for calls, as Llama 3 has.
        closed = ids[0] in self.stop_ids and reply[-1] in (self.stop_ids if results else ids[:1])
        return np.array(ids[1:] if closed else ids, np.int32)

    def reply_ids(self, text: str, context: np.ndarray | None = None) -> np.ndarray:
        """A scripted reply, as the policy would have sampled it after this context."""
        self._template.check_spelling({"content": text})
        if context is not None and text.lstrip().startswith("<think>") and self.opens_reasoning(context):
            text = text.lstrip().removeprefix("<think>").lstrip()
        return np.array([*self.text_ids(text), self.stop_ids[0]], np.int32)

    def text_ids(self, text: str) -> list[int]:
        """A piece of a reply."""
        return self._template.encode(self._template.marked(text, "assistant"))

    def demonstration_ids(
        self, prompt: Sequence[Message], messages: Sequence[Message]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each assistant message among those that follow a prompt, as a context and a reply that ends with a stop."""
        for i, message in enumerate(messages):
            if not is_taught(message):
                continue
            if i == 0 and is_begun(prompt) and not message.get("tool_calls"):
                yield self.prompt_ids(prompt), self.reply_ids(message["content"])
            else:
                context, reply = self._turn_ids([*prompt, *messages[:i]], message)
                yield np.array(context, np.int32), np.array(reply, np.int32)

    def reply_text(self, ids: np.ndarray) -> str:
        """What a verifier reads: all but the end token and padding. The ids themselves are what is trained on."""
        ended = len(ids) and ids[-1] in self.stop_ids
        written = [i for i in (ids[:-1] if ended else ids).tolist() if i != self._padding]
        return str(self.tokenizer.backend_tokenizer.decode(written, skip_special_tokens=False))

    def token_bytes(self, token: int) -> bytes:
        """What one token adds to a text, which may be only a piece of a character."""
        return token_bytes(self.tokenizer, token)

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """What each token adds to a text."""
        backend, before = self.tokenizer.backend_tokenizer, self.text_ids("a")
        start, *texts = backend.decode_batch([before, *([*before, x] for x in range(self.size))], False)
        return [text.removeprefix(start) for text in texts]

    def opens_reasoning(self, context: np.ndarray) -> bool:
        """Whether the template has written the `<think>` of the reply that follows this context."""
        return self.reply_text(context[-8:]).rstrip().endswith("<think>")

    def _turn_ids(self, before: list[Message], message: Message) -> tuple[list[int], list[int]]:
        """The reply is what the template adds for the message, unless it loses some of that or rewrites the past."""
        self._template.check(before)
        self._template.check_spelling(message)
        closing = self._template.closings[bool(before[0].get("tools"))]
        if set(self._template.encode(closing)) & set(self.stop_ids):
            closing = ""  # A closing without a stop is plain text, which the model's end token replaces.
        context, whole = self._ids(before, "reply"), self._ids([*before, message], "closed", less=closing)
        start, past = _shared(context, whole), _shared(context, self._ids(before, "closed"))
        end = next((i for i in range(start, len(whole)) if whole[i] in self.stop_ids), len(whole))
        reply = [*whole[start:end], *(whole[end : end + 1] or self.stop_ids[:1])]
        inline, answer = split_reasoning(message["content"])
        reasoning = (inline or message.get("reasoning_content") or "").strip()
        written = "".join(self.reply_text(np.array(reply)).split())
        kept = all("".join(x.split()) in written for x in (reasoning, answer))
        # The last id of the past may merge with the first of the reply.
        if self.tokenizer.chat_template and start >= past - 1 and (kept or message.get("tool_calls")):
            return whole[:start], reply
        if message.get("tool_calls"):
            raise UserError(
                "The model's chat template cannot add a tool call to a chat. Write the call in the message's content."
            )
        text = message["content"] if inline or not reasoning else f"<think>\n{reasoning}\n</think>\n\n{answer}"
        return context, self.reply_ids(text, np.array(context)).tolist()

    def _ids(self, messages: Sequence[Message], ending: Ending, less: str = "") -> list[int]:
        """With one BOS if the model wants one, and without the text `less` at the end."""
        ids = self._template.encode(self._template.render(messages, ending).removesuffix(less))
        return ids if ids[:1] == self._bos else self._bos + ids

    @functools.cached_property
    def _template(self) -> Template:
        return Template(self.tokenizer, self.stop_ids, self.thinking)

    @functools.cached_property
    def _padding(self) -> int | None:
        padding: int | None = self.tokenizer.pad_token_id
        return padding

    @functools.cached_property
    def _bos(self) -> list[int]:
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []


def write_stop_ids(folder: Path) -> None:
    """Lists every token that ends a reply here in an exported model's generation config, so that it stops elsewhere."""
    try:
        stop_ids, path = Chat.load(folder).stop_ids, folder / "generation_config.json"
    except UserError:  # A model without a tokenizer has written no replies.
        return
    config = read_json(path if path.exists() else folder / "config.json")
    if not set(stop_ids) <= set(np.ravel(config.get("eos_token_id", [])).tolist()):
        kept = {key: x for key, x in config.items() if path.exists() or key.endswith("_token_id")}
        write_json(path, kept | {"eos_token_id": list(stop_ids)})


def _turn_ends(tokenizer: "PreTrainedTokenizerFast", listed: Sequence[int], thinking: bool) -> Iterator[int]:
    """The tokens with which the templates close a reply. A base model's config does not list them."""
    template, added = Template(tokenizer, (), thinking), tokenizer.added_tokens_decoder
    for closing in template.closings.values():
        ids = [i for i in template.encode(closing) if i in listed or (i in added and added[i].content.strip())]
        yield from ([i for i in ids if i in listed or added[i].special] or ids)[:1]


def _shared(first: list[int], second: list[int]) -> int:
    """The length of the start that they have in common."""
    size = min(len(first), len(second))
    return next((i for i in range(size) if first[i] != second[i]), size)
