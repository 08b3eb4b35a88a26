"""Replies that fill in a form: the sampler writes its text, and the policy only what goes into its blanks.

A blank ends when the policy writes its closing tag or draws a stop token. It may do so with one token past its share
of the budget. Where it has not closed the blank, the sampler writes the tag in place of its last draw.

A row that comes to the sampler's text waits for a few steps. Once most rows wait, all their texts go through the model
in one call. Otherwise its text goes along with the other rows' draws, a token a step, so none waits for a long answer.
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
from vpo_jax.tasks.parsing import LINE
from vpo_jax.types import Tree

_THOUGHT = "</think>"
_OPEN = -1  # in a script, in place of a token: a blank
_SHORTEST_RUN, _LONGEST_RUN = 4, 32  # tokens of the sampler's that go through the model together
_PATIENCE = 8  # steps for which a row waits for that


class FormState(NamedTuple):
    """How far a reply has come in its form."""

    cursor: Tree  # its line of the script
    match: Tree = 0  # the matcher's state
    spent: Tree = 0  # steps in this blank, or in this run of the sampler's tokens
    cut: Tree = 0  # blanks that have ended for lack of tokens


class Line(NamedTuple):
    """A token of the sampler's, or a blank."""

    token: Tree
    share: Tree = 0  # of the budget
    tag: Tree = 0  # the matcher's state after its closing tag
    closing: Tree = 0  # the tokens of that tag
    spare: Tree = 0  # 1 if it may end with a token past its share
    run: Tree = 0  # the sampler's tokens from here to the next blank, or to the end
    last: Tree = 0  # 1 if no blank is left


class Guide(NamedTuple):
    """The forms of a batch, as the device reads them."""

    script: Tree  # [N, fields of a Line]
    matcher: Tree  # [states, V] the state after each token. State 0 is outside any closing tag.

    def line(self, cursor: Tree) -> Line:
        return Line(*self.script[cursor].T)

    def waits(self, state: FormState) -> Tree:
        return (self.line(state.cursor).run >= _SHORTEST_RUN) & (state.spent < _PATIENCE)

    def most_wait(self, state: FormState, live: Tree) -> Tree:
        return 4 * (live & self.waits(state)).sum() >= 3 * live.sum()

    def follow(self, state: FormState, drawn: Drawn, stops: jax.Array) -> tuple[FormState, Drawn, jax.Array]:
        """The next states, the draws with the form's tokens put in, and whether each reply has a blank left.

        A row that waits gets the token -1.
        """
        token, share, tag, closing, spare, *_ = self.line(state.cursor)
        free, match = token == _OPEN, self.matcher[state.match, drawn.tokens].astype(jnp.int32)
        stopped, closed = free & stops[drawn.tokens], free & (closing > 0) & (match == tag)
        grace = jnp.where((match > 0) & (closing > 0), closing + 1, 0)  # to finish a tag that it has begun
        cut = free & ~stopped & ~closed & (state.spent + 1 >= share + spare + grace)
        replaced, stays = (stopped | (cut & (spare > 0))) & (closing > 0), free & ~(stopped | closed | cut)
        waits = self.waits(state)
        cursor = state.cursor + jnp.select([stays | waits, replaced, closed], [0, 2, 1 + closing], 1)
        drawn = drawn._replace(
            tokens=jnp.select([waits, replaced, free], [-1, self.line(state.cursor + 1).token, drawn.tokens], token),
            logprobs=jnp.where(free, drawn.logprobs, 0),
            entropies=jnp.where(free, drawn.entropies, 0),
            chosen=jnp.where(free, drawn.tokens, -1),
        )
        spent = (state.spent + 1) * jnp.where(free, stays, self.line(cursor).token != _OPEN)
        return FormState(cursor, match * stays, spent, state.cut + cut), drawn, self.line(cursor).last == 0


class Forms(NamedTuple):
    """What the host knows of them."""

    guide: Guide
    starts: dict[Form | None, int]  # each one's first line. A reply without a form is one blank without a tag.
    longest: int  # the most tokens that a reply can come to
    width: int  # the most tokens of a row that go through the model together

    @classmethod
    def of(cls, chat: Chat, forms: Iterable[Form | None], max_new_tokens: int) -> Self | None:
        if not any(forms := list(dict.fromkeys(forms))):
            return None
        tags = tuple(sorted({tag for form in forms if form for _, tag in _blanks(form.text)[0]}))
        lines: list[Line] = []
        starts, longest = {}, 0
        for form in forms:
            own = _lines(chat, form, tags) if form else [Line(_OPEN, max_new_tokens)]
            longest = max(longest, sum(1 if x.token != _OPEN else x.share + x.closing + 1 for x in own))
            starts[form], lines = len(lines), [*lines, *_with_runs(own)]
        width = min(max(line.run for line in lines if not line.last), _LONGEST_RUN)
        lines += lines[-1:] * (power_of_two(len(lines)) - len(lines))
        return cls(Guide(np.array(lines, np.int32), _matcher(chat, tags)), starts, longest, width)

    def text_at(self, state: FormState) -> np.ndarray:
        """The sampler's tokens up to the next blank, or to the end."""
        return np.asarray(self.guide.script[state.cursor : state.cursor + self.guide.line(state.cursor).run, 0])


def form_for(answers: str, chat: Chat, prompt: np.ndarray, budget: int, context: int, closing_tags: bool) -> Form:
    """The form for these blank answers, after a blank for reasoning if the model thinks.

    The form's own text comes on top of the `budget`, as far as the `context` has room.
    """
    opening = "" if chat.opens_reasoning(prompt) else "<think>"
    text = f"{opening}{_THOUGHT}\n\n{answers}" if chat.thinking or not opening else answers
    return Form(text, min(budget, context - len(prompt) - _overhead(chat, text)), closing_tags)


def filled(chat: Chat, answers: str, text: str, closing_tags: bool) -> tuple[np.ndarray, np.ndarray | None] | None:
    """A scripted reply's `token_ids` and `drawn`, as they would be in that form. None if it does not fill the form.

    A stop token ends each blank, unless the tags are to be taught or each is one token anyway.
    """
    blanks, tail = _blanks(answers)
    pattern = "".join(f"({re.escape(before)})((?>.*?{re.escape(tag)}))" for before, tag in blanks)
    if not (match := re.fullmatch(f"{pattern}({re.escape(tail)})", text, re.DOTALL)):
        return None
    stop = chat.stop_ids[0]
    if closing_tags or all(len(chat.text_ids(tag)) == 1 for _, tag in blanks):
        return np.array([*(x for piece in match.groups() for x in chat.text_ids(piece)), stop], np.int32), None
    ids: list[int] = []
    drawn: list[int] = []
    for (before, tag), content in zip(blanks, match.groups()[1::2], strict=True):
        ids, own = ids + chat.text_ids(before), chat.text_ids(content.removesuffix(tag))
        drawn += [*[-1] * (len(ids) - len(drawn)), *own, stop]
        ids += own + chat.text_ids(tag)
    ids += chat.text_ids(tail)
    return np.array(ids, np.int32), np.array(drawn + [-1] * (len(ids) - len(drawn)), np.int32)


def _blanks(text: str) -> tuple[list[tuple[str, str]], str]:
    """The text before each blank with the tag that closes it, and the text after the last."""
    opened, rest = ([("", _THOUGHT)], text.removeprefix(_THOUGHT)) if text.startswith(_THOUGHT) else ([], text)
    *pieces, tail = re.split(rf"<([^<>/\s]+)></\1>|{re.escape(LINE)}", rest)
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return opened + [(f"{x}<{tag}>", f"</{tag}>") if tag else (x, "\n") for x, tag in pairs], tail


@functools.lru_cache(maxsize=16)
def _overhead(chat: Chat, text: str) -> int:
    """The most tokens that a reply can have beyond its budget."""
    blanks, tail = _blanks(text)
    return len(chat.text_ids(tail)) + sum(len(chat.text_ids(x)) + 2 * len(chat.text_ids(tag)) + 1 for x, tag in blanks)


def _lines(chat: Chat, form: Form, tags: Sequence[str]) -> list[Line]:
    """Reasoning gets half of the budget, and the other blanks share the rest evenly."""
    blanks, tail = _blanks(form.text)
    thinks = blanks[0][1] == _THOUGHT
    thought = form.budget // 2 * thinks
    shares = [thought] * thinks + [(form.budget - thought) // (len(blanks) - thinks)] * (len(blanks) - thinks)

    def written(text: str) -> list[Line]:
        return [Line(token) for token in chat.text_ids(text)]

    lines = []
    for (before, tag), share in zip(blanks, shares, strict=True):
        blank = Line(_OPEN, max(share, 1), 1 + tags.index(tag), len(written(tag)), not form.closing_tags)
        lines += [*written(before), blank, *written(tag)]
    return lines + written(tail)


def _with_runs(lines: Sequence[Line]) -> list[Line]:
    """With their `run` and `last` filled in, and a line for the end."""
    after = [Line(0, last=1)]
    for line in reversed(lines):
        after.append(line if line.token == _OPEN else line._replace(run=after[-1].run + 1, last=after[-1].last))
    return after[::-1]


@functools.lru_cache(maxsize=4)
def _matcher(chat: Chat, tags: tuple[str, ...]) -> np.ndarray:
    """A matcher of tags, however they are cut into tokens. Its states are 0, the whole tags, and their beginnings."""
    begun = sorted({tag[:end] for tag in tags for end in range(1, len(tag))})
    states = {text: number for number, text in enumerate(["", *tags, *begun])}
    by_start = collections.defaultdict(list)  # A token matters if it can begin a tag, or continue one.
    for token, text in enumerate(chat.token_texts):
        by_start["<" if "<" in text or "\n" in text else text[:1]].append((token, text))
    table = np.zeros((len(states), chat.size), np.int16)
    for past in ["", *begun]:
        for start in {"<", *(tag[len(past)] for tag in tags if tag.startswith(past))}:
            for token, text in by_start[start]:
                whole = past + text
                found = next(
                    (tag for tag in sorted(tags, key="\n".__eq__) if tag in whole), whole[max(whole.rfind("<"), 0) :]
                )
                table[states[past], token] = states.get(found, 0)
    table[1 : 1 + len(tags)] = table[0]
    return table
