"""Which of a reply's tokens belong to each of its answers."""

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.parsing import after_reasoning, answer_lines, elements


def answer_spans(
    chat: Chat, ids: np.ndarray, answers: Sequence[str], tag: str | None, prefix: str = ""
) -> Sequence[tuple[int, int] | None]:
    """The start and the end among `ids` of each answer, given as written. The task read the reply after `prefix`.

    An answer runs from the token in which its opening tag begins, or without a `tag` its line, to the next answer or
    to the end. A missing answer has the last token, where the policy ended without it. If all are missing, each has
    the whole reply.
    """
    length = len(ids)
    if not length or len(answers) < 2:
        return [(0, length) if length else None] * len(answers)
    if chat.tokenizer is None:  # A server does not say how it cut the reply into tokens.
        return [None] * len(answers)
    # Tokens are measured in bytes, since one may hold only a piece of a character.
    pieces = list(map(_spelling(chat), (ids[:-1] if ids[-1] in chat.stop_ids else ids).tolist()))
    text, ends = b"".join(pieces).decode(errors="surrogateescape"), list(itertools.accumulate(map(len, pieces)))
    starts = {
        n: bisect.bisect(ends, len(text[:start].encode(errors="surrogateescape"))) if text[:start].strip() else 0
        for n, start in _answer_starts(text, answers, tag, prefix).items()
    }
    following = dict(itertools.pairwise([*sorted(set(starts.values())), length]))
    missing = (length - 1 if starts else 0), length
    return [(starts[n], following[starts[n]]) if n in starts else missing for n in range(len(answers))]


def _answer_starts(text: str, answers: Sequence[str], tag: str | None, prefix: str) -> dict[int, int]:
    """Where each answer that is present begins: at its opening tag, or at its text if a task's `split` needs no tag.

    The search runs from the last answer to the first, since prose before the answers may mention them.
    """
    rest, starts, limit = after_reasoning(prefix + text, answer_tag=tag), {}, len(text)
    if tag is None:
        return {n: len(text) - len(rest) + start for n, (start, _) in enumerate(answer_lines(rest, len(answers)))}
    for n, answer in reversed(list(enumerate(answers))):
        name = f"{tag}_{n + 1}"
        contents = {start: rest[start:end].strip() for start, end in elements(rest, name)}
        matching = [start for start, content in contents.items() if content == answer]
        if tagged := matching or (answer and list(contents)):
            starts[n] = limit = len(text) - len(rest) + tagged[-1] - len(f"<{name}>")
        elif answer and answer in text:
            starts[n] = limit = text.rfind(answer, 0, limit if answer in text[:limit] else None)
    return starts


@functools.lru_cache(maxsize=4)
def _spelling(chat: Chat) -> Callable[[int], bytes]:
    """What each token adds to the text that a verifier reads."""
    return functools.cache(lambda token: b"" if token == chat.tokenizer.pad_token_id else chat.token_bytes(token))
