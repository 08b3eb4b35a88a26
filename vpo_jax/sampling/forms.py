"""Replies that fill in a form: the sampler writes its text, and the policy only what goes into its blanks.

A blank ends when the policy writes its closing tag, draws a stop token, or has spent its share of the budget. In the
last two cases the sampler writes the tag. All this happens within `decode`, so no row waits for another.
"""

import collections
import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Drawn
from vpo_jax.sampling.padding import power_of_two
from vpo_jax.sampling.protocol import Form
from vpo_jax.types import Tree

_THOUGHT = "</think>"
_OPEN, _END = -1, -2  # in a script, in place of a token: a blank, and the end of a reply


class FormState(NamedTuple):
    """How far a reply has come in its form."""

    cursor: Tree  # its line of the script
    match: Tree = 0  # the matcher's state
    spent: Tree = 0  # tokens in this blank
    cut: Tree = 0  # blanks that have ended for lack of tokens


class Guide(NamedTuple):
    """The forms of a batch, as the device reads them."""

    # [N, 4] a line for each token and blank: (token, 0, 0, 0), or (_OPEN, share, closing tag's state, its tokens)
    script: Tree
    matcher: Tree  # [states, V] the state after each token. State 0 is outside any closing tag.

    def follow(self, state: FormState, drawn: Drawn, stops: jax.Array) -> tuple[FormState, Drawn, jax.Array]:
        """The next states, the draws with the form's tokens put in, and whether each reply goes on."""
        token, share, tag, closing = self.script[state.cursor].T
        free, match = token == _OPEN, self.matcher[state.match, drawn.tokens].astype(jnp.int32)
        stopped, closed = free & stops[drawn.tokens], free & (closing > 0) & (match == tag)
        grace = jnp.where((match > 0) & (closing > 0), closing + 1, 0)  # to finish a tag that it has begun
        cut = free & ~stopped & ~closed & (state.spent + 1 >= share + grace)
        replaced, stays = stopped & (closing > 0), free & ~(stopped | closed | cut)
        cursor = state.cursor + jnp.select([stays, replaced, closed], [0, 2, 1 + closing], 1)
        drawn = drawn._replace(
            tokens=jnp.select([replaced, free], [self.script[state.cursor + 1, 0], drawn.tokens], token),
            logprobs=jnp.where(free, drawn.logprobs, 0),
            entropies=jnp.where(free, drawn.entropies, 0),
            chosen=jnp.where(free, drawn.tokens, -1),
        )
        after = FormState(cursor, match * stays, (state.spent + 1) * stays, state.cut + cut)
        return after, drawn, self.script[cursor, 0] != _END


class Forms(NamedTuple):
    """What the host knows of them."""

    guide: Guide
    starts: dict[Form | None, int]  # each one's first line. A reply without a form is one blank without a tag.
    longest: int  # the most tokens that a reply can come to

    @classmethod
    def of(cls, chat: Chat, forms: Iterable[Form | None], max_new_tokens: int) -> Self | None:
        if not any(forms := list(dict.fromkeys(forms))):
            return None
        tags = tuple(sorted({tag for form in forms if form for _, tag in _blanks(form.text)[0]}))
        lines: list[tuple[int, ...]] = []
        starts, longest = {}, 0
        for form in forms:
            own = _lines(chat, form, tags) if form else [(_OPEN, max_new_tokens, 0, 0)]
            longest = max(longest, sum(1 if x != _OPEN else share + closing + 1 for x, share, _, closing in own))
            starts[form], lines = len(lines), [*lines, *own, (_END, 0, 0, 0)]
        lines += lines[-1:] * (power_of_two(len(lines)) - len(lines))
        return cls(Guide(np.array(lines, np.int32), _matcher(chat, tags)), starts, longest)


def form_for(answers: str, chat: Chat, prompt: np.ndarray, budget: int, context: int) -> Form:
    """The form for these blank answers, after a blank for reasoning if the model thinks.

    The form's own text comes on top of the `budget`, as far as the `context` has room.
    """
    opening = "" if chat.opens_reasoning(prompt) else "<think>"
    text = f"{opening}{_THOUGHT}\n\n{answers}" if chat.thinking or not opening else answers
    return Form(text, min(budget, context - len(prompt) - _overhead(chat, text)))


def filled_ids(chat: Chat, answers: str, text: str) -> np.ndarray | None:
    """A scripted reply, cut into tokens as it would be in that form. None if it does not fill the form."""
    blanks, tail = _blanks(answers)
    pattern = "".join(f"({re.escape(before)})((?>.*?{re.escape(tag)}))" for before, tag in blanks)
    if not (match := re.fullmatch(f"{pattern}({re.escape(tail)})", text, re.DOTALL)):
        return None
    return np.array([*(x for piece in match.groups() for x in chat.text_ids(piece)), chat.stop_ids[0]], np.int32)


def _blanks(text: str) -> tuple[list[tuple[str, str]], str]:
    """The text before each blank with the tag that closes it, and the text after the last."""
    opened, rest = ([("", _THOUGHT)], text.removeprefix(_THOUGHT)) if text.startswith(_THOUGHT) else ([], text)
    *pieces, tail = re.split(r"<([^<>/\s]+)></\1>", rest)
    return opened + [(f"{x}<{tag}>", f"</{tag}>") for x, tag in zip(pieces[::2], pieces[1::2], strict=True)], tail


@functools.lru_cache(maxsize=16)
def _overhead(chat: Chat, text: str) -> int:
    """The most tokens that a reply can have beyond its budget."""
    blanks, tail = _blanks(text)
    return len(chat.text_ids(tail)) + sum(len(chat.text_ids(x)) + 2 * len(chat.text_ids(tag)) + 1 for x, tag in blanks)


def _lines(chat: Chat, form: Form, tags: Sequence[str]) -> list[tuple[int, ...]]:
    """Reasoning gets half of the budget, and the other blanks share the rest evenly."""
    blanks, tail = _blanks(form.text)
    thinks = blanks[0][1] == _THOUGHT
    thought = form.budget // 2 * thinks
    shares = [thought] * thinks + [(form.budget - thought) // (len(blanks) - thinks)] * (len(blanks) - thinks)

    def written(text: str) -> list[tuple[int, ...]]:
        return [(token, 0, 0, 0) for token in chat.text_ids(text)]

    lines = []
    for (before, tag), share in zip(blanks, shares, strict=True):
        lines += [*written(before), (_OPEN, max(share, 1), 1 + tags.index(tag), len(written(tag))), *written(tag)]
    return lines + written(tail)


@functools.lru_cache(maxsize=4)
def _matcher(chat: Chat, tags: tuple[str, ...]) -> np.ndarray:
    """A matcher of tags, however they are cut into tokens. Its states are 0, the whole tags, and their beginnings."""
    begun = sorted({tag[:end] for tag in tags for end in range(1, len(tag))})
    states = {text: number for number, text in enumerate(["", *tags, *begun])}
    by_start = collections.defaultdict(list)  # A token matters if it holds a `<`, or if it can continue a tag.
    for token, text in enumerate(chat.token_texts):
        by_start["<" if "<" in text else text[:1]].append((token, text))
    table = np.zeros((len(states), chat.size), np.int16)
    for past in ["", *begun]:
        for start in {"<", *(tag[len(past)] for tag in tags if tag.startswith(past))}:
            for token, text in by_start[start]:
                whole = past + text
                found = next((tag for tag in tags if tag in whole), whole[max(whole.rfind("<"), 0) :])
                table[states[past], token] = states.get(found, 0)
    table[1 : 1 + len(tags)] = table[0]
    return table
