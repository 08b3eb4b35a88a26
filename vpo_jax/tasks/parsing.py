"""Reading answers out of model text. Everything here takes time linear in the text, and never raises.

A tag or a fence is mere text where it is quoted, or lies in a string, a call's argument or code.
"""

import functools
import re
import string
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

LINE = "{}\n"  # in a reply's form, a blank that a line break ends
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_STRING = r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'"""
_PROSE = re.compile(
    rf"""(?P<think></?think>) | \\["'`\\]
    | (?P<quote>
        (?<![\w)\]}}]) (?:[rbf]{{1,2}})? (?:{_STRING}) (?!\w)  # An apostrophe, a prime or an inch opens no quote.
      | “[^“”\n]*+” | ‘[^‘’\n]*+’ | «[^«»\n]*+»
      | (?<!`) (?P<ticks>`{{1,4}}+) (?!`) (?:(?!(?P=ticks)).)++ (?P=ticks) (?!`) (?=s?(?!\w))
      | (?<=\w)\ </?\w+>\ (?:tag|block|token)s?\b )
    | (?P<argument> <parameter=[^<>\n]++> (?s:(?!</?parameter[=>]).)*+ (?:</parameter>|\Z)
      | (?<=":)\ ?"(?:[^"\\\n]|\\.)*+\Z )  # A call may be unfinished.
    | (?: ^(?P<indent>[ \t]*+) | (?<![`~])(?=`) ) (?P<fence>`{{3,}}+|~{{3,}}+)
      [ \t]*+ (?P<language>[\w+\#-]*+) (?(indent)(?:(?<=\w)[ :][^`\n]*+)?) [ \t\r]*+\n""",
    re.VERBOSE | re.MULTILINE,
)
_CODE = re.compile(
    rf"""\\. | (?P<opens>"{{3}}|'{{3}}) | <<-?\ ?["']?(?P<heredoc>[A-Z_]++)\b["']? | {_STRING} | (?<!\S)\#.*
    | (?P<indent>^[ \t]*+)? (?P<fence>`{{3,}}+|~{{3,}}+)
      (?=(?P<language>[\w+\#-]++[ \t\r]*+$)|(?P<last>[ \t\r]*+(?:$|<))|)""",
    re.VERBOSE | re.MULTILINE,
)
_LONG_STRING_END = {quote: re.compile(rf"(?:\\.|(?!{quote}).)*+{quote}", re.DOTALL) for quote in ('"""', "'''")}
_MAX_PASSES = 8  # over the text, in search of fences that close. This keeps the time linear.


class _Quoted(NamedTuple):
    start: int
    end: int
    block: tuple[str, str] | None = None  # a fenced block's language and code


@functools.lru_cache(maxsize=2)  # Each answer of a reply is looked for in the same text.
def unquoted(text: str) -> str:
    """The text with a NUL for each character of a quotation, a string, a call's argument or code. Lines stay."""
    pieces, position = [], 0
    for start, end, _ in _quoted(text):
        pieces += [text[position:start], "\n".join("\0" * len(line) for line in text[start:end].split("\n"))]
        position = end
    return "".join([*pieces, text[position:]])


def fenced_blocks(text: str) -> Iterator[tuple[str, str]]:
    """The language and the code of each closed block that is not empty, less its fence's indentation."""
    return (span.block for span in _quoted(text) if span.block and span.block[1])


def split_reasoning(reply: str, *, answer_tag: str | None = None) -> tuple[str | None, str]:
    """A reply's last block of reasoning, or None if it has none; and what follows, which alone can be an answer.

    The reasoning ends at the last `</think>`, with or without a `<think>`: a chat template may have written that. A
    block that is never closed was cut off, and nothing follows it. Tags in an `<action>` are its text, and so are those
    in `<answer_tag_1>`, `<answer_tag_2>`, ..., since each of several answers may reason.
    """
    if "think>" not in reply:
        return None, reply
    tags = ["action", *([rf"{answer_tag}_\d+"] if answer_tag else [])]
    elements = "|".join(f"<{tag}>(?:(?!</?{tag}>).)*+</{tag}>" for tag in tags)
    marks, plain = re.compile(f"(?P<opens><think>)|(?P<closes></think>)|{elements}", re.DOTALL), unquoted(reply)
    reasoning, end, position = None, 0, 0
    while mark := marks.search(plain, position):
        position = mark.end()
        if mark["opens"]:
            if (close := plain.find("</think>", position)) < 0:
                return reply[plain.rfind("<think>") + len("<think>") :], ""
            reasoning = reply[plain.rfind("<think>", 0, close) + len("<think>") : close]
            end = position = close + len("</think>")
        elif mark["closes"]:
            reasoning, end = reply[end : mark.start()], position
    return reasoning, reply[end:]


def after_reasoning(reply: str, *, answer_tag: str | None = None) -> str:
    """The part of a reply that can hold an answer. See `split_reasoning`."""
    return split_reasoning(reply, answer_tag=answer_tag)[1]


def elements(text: str, tag: str) -> list[tuple[int, int]]:
    """Where the content is of each closed `<tag>...</tag>`."""
    if (closing := f"</{tag}>") not in text:
        return []
    plain, spans = unquoted(text), []
    openings = list(re.finditer(re.escape(f"<{tag}>"), plain))
    for opening, limit in zip(openings, [*(each.start() for each in openings[1:]), len(text)], strict=False):
        start = opening.end()
        # A stray quotation mark in the content may seem to quote the only closing tag.
        if (end := plain.find(closing, start, limit)) >= 0 or (end := text.find(closing, start, limit)) >= 0:
            spans += [(start, end)] if plain[end] == "<" or f"<{tag}>" not in text[start:end] else []
    return spans


def last_element(text: str, tag: str) -> str | None:
    """The stripped content of the last closed `<tag>...</tag>`, or None."""
    return next((text[start:end].strip() for start, end in reversed(elements(text, tag))), None)


def answer_lines(text: str, count: int) -> list[tuple[int, int]]:
    """Where each of up to `count` answers is, one on a line. Blank lines count only among just so many lines."""
    lines = [line.span() for line in re.finditer("^.*", text.removesuffix("\n"), re.MULTILINE)]
    return lines if len(lines) == count else [(start, end) for start, end in lines if text[start:end].strip()][:count]


def normalize(text: str, *, keep_articles: bool = False) -> str:
    """Lower-cased text without ASCII punctuation or a/an/the, with spaces collapsed."""
    text = text.lower().translate(_NO_PUNCTUATION)
    return " ".join((text if keep_articles else _ARTICLES.sub(" ", text)).split())


def multiset_f1(predicted: Iterable[Hashable], gold: Iterable[Hashable]) -> float:
    """The F1 of two multisets. Two empty sides score 1."""
    ours, theirs = Counter(predicted), Counter(gold)
    total = ours.total() + theirs.total()
    return 2 * (ours & theirs).total() / total if total else 1.0


def _quoted(text: str) -> Iterator[_Quoted]:
    """Each quotation, string, call's argument and fenced block, in order."""
    position, in_reasoning, budget = 0, False, _MAX_PASSES * len(text)
    while found := _PROSE.search(text, position):
        position = found.end()
        if found["think"]:
            in_reasoning = found["think"] == "<think>"
        elif found["quote"]:
            yield _Quoted(*found.span())
        elif found["argument"]:
            if "</think>" not in found[0] or (found[0].endswith("</parameter>") and not in_reasoning):
                yield _Quoted(*found.span())
            else:
                position = found.start() + 1
        elif found["fence"] and budget > 0:
            closing, cost = _closing_fence(text, found)
            budget -= cost
            if closing is None:
                continue
            code, language = text[position : closing.start()], found["language"].lower()
            # A draft that the reasoning leaves open seems to close at the answer's first fence.
            if in_reasoning and ("\n</think>\n" if language else "</think>") in code:
                continue
            lines = (line.removeprefix(found["indent"] or "") for line in code.replace("\r\n", "\n").split("\n"))
            block = language, "\n".join(lines).rstrip().lstrip("\n")
            if closing.groupdict().get("language"):  # The next block interrupts this one, which then hides no tag.
                yield _Quoted(position, position, block)
            else:
                yield _Quoted(found.start(), position := closing.end(), block)


def _closing_fence(text: str, opening: re.Match[str]) -> tuple[re.Match[str] | None, int]:
    """The fence that ends a block, and how many characters the search for it read.

    A fence in a comment, a string or a here-document does not count, unless the block is broken and has no other.
    """
    fence, position, cost, depth = opening["fence"], opening.end(), 0, 0
    while token := _CODE.search(text, position):
        position = token.end()
        if token["opens"]:
            if not (end := _LONG_STRING_END[token["opens"]].match(text, position)):
                break
            position = end.end()
        elif token["heredoc"] and cost < len(text):
            last_line = text.find(f"\n{token['heredoc']}\n", position)
            position, cost = max(position, last_line), cost + len(text) * (last_line < 0)
        elif token["fence"] and token["fence"].startswith(fence):
            if token["language"] and opening["language"].lower() in ("markdown", "md"):
                depth += 1
            elif token["language"] or token["indent"] is not None or token["last"] is not None:
                if not depth:
                    return token, cost + position - opening.end()
                depth -= 1
    anywhere = re.compile(rf"(?<![`~]){fence[0]}{{{len(fence)},}}+(?=[ \t\r]*+$)", re.MULTILINE)
    return anywhere.search(text, opening.end()), cost + len(text) - opening.end()
