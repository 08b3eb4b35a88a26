"""Chats to imitate, which is what `sft` trains on when it is given no task."""

import dataclasses
from collections.abc import Sequence

from vpo_jax.data.fields import chat_name, own_chat, own_completion, prompt_field
from vpo_jax.data.messages import Demonstration, check_roles
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.types import Message, Record


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chats(SingleTurnTask):
    """Records hold `messages`, or a `prompt` and a `completion`. An answer is right if it is the first reply shown."""

    name = "chat"
    needs_replies: bool = True  # Without them, only the prompts are read, and every answer scores 0.

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("exact",)

    def prepare(self, record: Record) -> Record:
        if not self.needs_replies:
            prompt = own_chat(record) or prompt_field(record, "prompt", "question")
            return {"prompt": prompt if isinstance(prompt, str) else prompt[: _first_reply(prompt)]}
        if messages := own_chat(record):
            check_roles(messages, chat_name(record))
            start = _first_reply(messages)
            completion = Demonstration.of(messages[start:], chat_name(record))
            return {"prompt": messages[:start], "completion": completion, "messages": messages}
        if not (written := own_completion(record)):
            fix = 'Without a task, a record is {"messages": [...]}, or has a "prompt" and a "completion".'
            raise FieldError("messages", f"is missing. {fix} For other records, pass --task.")
        return {"prompt": prompt_field(record, "prompt", "question"), **written}

    def notices_on(self, records: Sequence[Record]) -> list[str]:
        count = sum(x["messages"][0]["role"] == "assistant" for x in records if "messages" in x)
        notice = f"{count} chats open with an assistant message. It answers nothing, and is not trained on."
        return [notice] if count else []

    def prompt(self, record: Record) -> str | list[Message]:
        prompt: str | list[Message] = record["prompt"]
        return prompt

    def parse(self, record: Record, text: str) -> str | None:
        return "".join(after_reasoning(text).split()) or None  # The tiny policy keeps no spacing.

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        written = record.get("completion", "")
        if isinstance(written, Demonstration):
            written = next(message["content"] for message in written.messages if message["role"] == "assistant")
        return [float(answer == self.parse(record, written))]


def _first_reply(messages: Sequence[Message]) -> int:
    roles = [message["role"] for message in messages]
    return next((i for i in range(1, len(roles)) if roles[i] == "assistant" != roles[i - 1]), len(roles))
