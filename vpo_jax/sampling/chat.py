"""Text to ids and back, by a model's own tokenizer and chat template."""

import dataclasses
import datetime
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

import jinja2
import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.files import read_json
from vpo_jax.types import Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_PLACEHOLDER = "@reply@"
_TODAY = datetime.date(2024, 7, 26)  # for templates that write the date: a prompt must not change overnight


@dataclasses.dataclass(frozen=True)
class Chat:
    """A tokenizer, and the ids that end a reply."""

    tokenizer: "PreTrainedTokenizerFast"
    stop_ids: tuple[int, ...]
    thinking: bool = False

    @classmethod
    def load(cls, folder: Path, *, thinking: bool = False) -> Self:
        from transformers import AutoTokenizer

        remedy = "Add the model's tokenizer files to it."
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise UserError(f"{folder} has no tokenizer. {remedy}")
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder)
        except Exception as error:
            raise UserError(f"Cannot load the tokenizer in {folder} ({error}). {remedy}") from error
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        listed = [tokenizer.eos_token_id]
        for path in (folder / "generation_config.json", folder / "config.json"):
            if path.exists():
                listed += np.ravel(read_json(path).get("eos_token_id", [])).tolist()
        stop_ids = tuple(dict.fromkeys(i for i in listed if i is not None))
        if not stop_ids:
            raise UserError(f"{folder} names no end-of-sequence token. Set eos_token_id in generation_config.json.")
        return cls(tokenizer, stop_ids, thinking)

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return int(max(self.tokenizer.get_vocab().values())) + 1

    def prompt_ids(self, messages: Sequence[Message]) -> np.ndarray:
        """The conversation so far, ready for the policy's reply, with one BOS if the model wants one."""
        ids = self._encode(self._render(messages))
        return np.array(ids if ids[:1] == self._bos else self._bos + ids, np.int32)

    def bridge_ids(self, reply: np.ndarray, observation: str) -> np.ndarray:
        """What the template puts between a reply and the next, around the user's `observation`."""
        turns = [("user", "?"), ("assistant", _PLACEHOLDER), ("user", observation)]
        text = self._render([{"role": role, "content": content} for role, content in turns])
        ids = self._encode(text.partition(_PLACEHOLDER)[2])
        closed = reply[-1] == ids[0] and ids[0] in self.stop_ids  # The policy has ended its turn as the template does.
        return np.array(ids[1:] if closed else ids, np.int32)

    def reply_ids(self, text: str) -> np.ndarray:
        """A scripted reply, as the policy would have sampled it."""
        return np.array([*self._encode(text), self.stop_ids[0]], np.int32)

    def reply_text(self, ids: np.ndarray) -> str:
        """What a verifier reads. The ids themselves are what is trained on."""
        ended = len(ids) and ids[-1] in self.stop_ids
        written = (ids[:-1] if ended else ids).tolist()
        return str(self.tokenizer.backend_tokenizer.decode(written, skip_special_tokens=True))

    @functools.cached_property
    def _bos(self) -> list[int]:
        first = self.tokenizer.encode("a")[:1]
        return first if first == [self.tokenizer.bos_token_id] else []

    def _render(self, messages: Sequence[Message]) -> str:
        if not self.tokenizer.chat_template:
            return "".join(f"{message['content']}\n\n" for message in messages)
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=True,
                enable_thinking=self.thinking,
                strftime_now=_TODAY.strftime,
            )
        except jinja2.TemplateError as error:
            raise UserError(f"The model's chat template refuses this task's messages: {error}") from error
        return text

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids)
