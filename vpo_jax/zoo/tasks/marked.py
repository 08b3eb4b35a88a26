"""The answers that a reply marks: with a box, `####`, an `Answer:` line or a tag. Linear in time, and never raises."""

import re
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from vpo_jax.tasks.parsing import elements, unquoted
from vpo_jax.zoo.tasks.boxed import boxes, undress

MAX_ANSWER = 1000  # characters

_NAME = r"(?:(?:final|correct|corrected|revised|right|best|short)[ _](?:answer|choice|option)|answer)"
_MARKER = re.compile(
    rf"""(?<![^\s.])\#{{4}}(?!\#)
    | (?P<font>\\text\w{{0,2}}\{{)? (?P<emphasis>[*_]{{0,3}}) (?<![^\W_]) (?<!this\ )(?<!that\ )
      (?:here(?:\ is|'s)\ )? (?:(?:the|my|our)\ )? (?P<name>{_NAME})
      (?: (?:[*_]{{0,3}}\ is)? [*_ ]{{0,4}} (?P<colon>[:：=]) | [*_]{{0,3}}\ is\b | (?P<title>[*_]{{0,3}}[ \r]*+$) )
      (?:[*_]{{1,3}}(?!\S)|(?P=emphasis))? (?(font)(?:\ ?\}})?)""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)
_SENTENCE_START = re.compile(r"(?:\A|[^A-Za-z ]|\b(?:so|thus|hence|therefore|then|actually)) *\Z", re.IGNORECASE)
_LINE_START = re.compile(r"(?:\A|\n)[\W\d]*\Z")
_HEADING = re.compile(r"[^\w$\\]*+(?:[A-Z][a-z]|[A-Z] (?!or |and |because )[a-z]{2}|\d+[.):][ *]+[A-Za-z].*[^.\s]\s*$)")
# What follows a marker: display maths, a fenced block, or a line. A line that ends in a colon only leads in.
_CONTENT = re.compile(
    r"""\s*+ (?:[^\n\d]*:[*_\ \r]*\n\s*+)?
    (?: (\\\[(?:(?!\\\]).)*+\\\] | \$\$[^$]++\$\$) [ \r]*+(?![^\n]) | `{3}\w*\s([^`]++)`{3} | ([^\n]*+) )""",
    re.VERBOSE | re.DOTALL,
)
_OR = re.compile(r"\W*+(?:\\?text\W*+)?or(?: maybe| perhaps| possibly)?\W*+")
_PART_IN_BOX = re.compile(r"[-{^/\d]\\boxed|\bor[\s$*\\(]{1,6}boxed|\}[\s$*\\),(]{1,6}or\b")


class Mark(NamedTuple):
    """A "sentence" such as "The answer is 5." and an "aside" such as "if the answer is 5" are weaker than marks."""

    start: int  # of the marker
    end: int
    marker: Literal["box", "tag", "hashes", "line", "sentence", "aside"]
    text: str

    @property
    def is_prose(self) -> bool:
        return self.marker in ("sentence", "aside")


def find_marks(text: str, tags: Sequence[str] = ("answer",), more_lines: str = "") -> list[Mark]:
    """Every marked answer, in order. Take the reasoning off first.

    Args:
      text: a reply. A quoted marker in it is text, but a reply without others may end on its answer in a code span.
      tags: the names of the elements that hold an answer.
      more_lines: a pattern for the lines that continue an answer, where one may have several.
    """
    plain = unquoted(text)
    marks = _marks(text, plain, plain, tags, more_lines)
    if not marks and "\0" in plain:
        tail = len(plain) - (word.start() if (word := re.search(r"\w", plain[::-1])) else len(plain))
        line = tail and (plain.find("\n", tail) + 1 or len(plain))
        return _marks(text, plain[:tail] + text[tail:], plain[:line] + text[line:], (), more_lines)
    return marks


def last_mark(text: str, marks: Sequence[Mark]) -> Mark | None:
    """The mark that counts. Marks that "or" joins are one answer."""
    if not (marks := [mark for mark in marks if not mark.is_prose]):
        return None
    first = len(marks) - 1
    while first and _OR.fullmatch(text, marks[first - 1].end, marks[first].start):
        first -= 1
    return marks[-1]._replace(text=" or ".join(dict.fromkeys(mark.text for mark in marks[first:])))


def marked_answer(text: str, tags: Sequence[str] = ("answer",), more_lines: str = "") -> str | None:
    """The answer that counts, without its Markdown or LaTeX, or None if none is marked. See `find_marks`."""
    if (mark := last_mark(text, find_marks(text, tags, more_lines))) is None:
        return None
    return mark.text if len(mark.text) > MAX_ANSWER else "\n".join(map(undress, mark.text.split("\n")))


def _marks(text: str, for_boxes: str, for_lines: str, tags: Sequence[str], more_lines: str) -> list[Mark]:
    """Of a mark within another, the inner one is kept, unless the outer one is a box or boxes only a part."""
    found = [
        Mark(at, end + 1, "box", text[start:end].strip())
        for at, start, end in _outermost(boxes(text))
        if for_boxes[at] != "\0"
    ]
    for tag in tags:
        size = len(f"<{tag}>")
        found += [Mark(i - size, j + size + 1, "tag", text[i:j].strip()) for i, j in elements(text, tag)]
    marks: list[Mark] = []
    for mark in sorted([*found, *_lines(text, for_lines, more_lines)]):
        if marks and mark.start < (outer := marks[-1]).end:
            if outer.marker == "box" or (outer.marker == "tag" and mark.marker != "box"):
                continue
            if not outer.is_prose and len(outer.text) <= MAX_ANSWER and _PART_IN_BOX.search(outer.text):
                continue
            marks.pop()
        marks.append(mark)
    return marks


def _outermost(spans: list[tuple[int, int, int]]) -> Iterator[tuple[int, int, int]]:
    end = 0
    for span in sorted(spans):
        if span[0] >= end:
            end = span[2]
            yield span


def _lines(text: str, plain: str, more_lines: str) -> Iterator[Mark]:
    """The marks whose answer follows them."""
    markers = [x for x in _MARKER.finditer(plain) if x["title"] is None or _follows(_LINE_START, x)]
    more = re.compile(rf"(?:\n(?:{more_lines})\r?(?![^\n]))*+" if more_lines else "")
    for found, limit in zip(markers, [*(x.start() for x in markers[1:]), len(text)], strict=False):
        if not (content := _CONTENT.match(text, found.end(), limit)) or not content.lastindex:
            continue
        end = rest.end() if (rest := more.match(text, content.end(), limit)) else content.end()
        answer = (content[content.lastindex] + text[content.end() : end]).strip()
        if found["emphasis"] and found[0].count(found["emphasis"]) == 1:  # "**Answer: B**"
            answer = answer.replace(found["emphasis"], "", 1)
        if not answer.strip(".,:;*_#\"'` "):
            continue
        if not found["name"]:
            is_heading = _HEADING.match(answer[:MAX_ANSWER]) and (limit < len(text) or text[end:].strip())
            is_mention = re.match("[a-z]{2}|[.,] ", answer) and not _follows(_LINE_START, found)
            if not is_heading and not is_mention:
                yield Mark(found.start(), end, "hashes", answer.rstrip("# "))
        elif not (_follows(_SENTENCE_START, found) or re.search("(?i)final|my ", found[0])):
            yield Mark(found.start(), end, "aside", answer)
        else:
            yield Mark(
                found.start(), end, "line" if found["colon"] or found["title"] is not None else "sentence", answer
            )


def _follows(pattern: re.Pattern[str], found: re.Match[str]) -> bool:
    return bool(pattern.search(found.string, max(found.start() - 16, 0), found.start()))
