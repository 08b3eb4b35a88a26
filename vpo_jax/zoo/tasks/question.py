"""A record's question, which is text or a chat, within a task's own prompt."""

from collections.abc import Callable

from vpo_jax.types import Message


def question_text(question: str | list[Message]) -> str:
    """The text, or the chat's last message from the user."""
    return question if isinstance(question, str) else str(question[_asking(question)]["content"])


def reword(question: str | list[Message], write: Callable[[str], str]) -> str | list[Message]:
    """The question with `write` applied to its `question_text`."""
    if isinstance(question, str):
        return write(question)
    at = _asking(question)
    return [*question[:at], {**question[at], "content": write(question[at]["content"])}, *question[at + 1 :]]


def _asking(chat: list[Message]) -> int:
    return max((i for i, message in enumerate(chat) if message["role"] == "user"), default=len(chat) - 1)
