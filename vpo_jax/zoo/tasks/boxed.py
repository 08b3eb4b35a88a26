"""Final answers as models write them: in a box, dressed in LaTeX or Markdown, or as the letter of a choice."""

import re

_BRACES = re.compile(r"(?P<box>\\(?:boxed|fbox) ?\{)|\\boxed (?P<bare>[^\s${}]+)|\\.|[{}]", re.DOTALL)
_FONTS = r"text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|it|rm|sf|tt)|mbox|boldsymbol|bf|emph|underline|boxed"
_STYLED = re.compile(rf"\\(?:{_FONTS}) ?\{{([^{{}}]*)\}}")
_SPACING = re.compile(r"\\[ ,;:!]|\\q?quad\b|\\displaystyle\b|~")
_EMPHASIS = re.compile(r"(?<![\w*)}^\\])(\*{1,3}|_{1,3})(?![\s*_])(.+?)(?<![\s^])\1(?![\w*({])|<([biu])>(.*?)</\3>")
_QUOTATION = re.compile(r"""^["'“‘]([^"'“”‘’]+)["'”’](?=[.,]?(?: |$))""")
_WRAPPING = re.compile(r"(?<![\w)}])\*\*(?!\s)|\*\*(?![\w({\s])|(?<=[^\W\d])\*\*(?= \D)|`|(?<!\\)(?:\$|\\[()\[\]])")
_CHOICE = re.compile(
    r"(?i:option |choice )?"
    r"(?:[(\[] ?([A-Za-z]) ?[)\]]|([A-Za-z])(?:\)|[.:](?!\S)|$)"
    r"|([A-Z])(?=[,;!]| ?—| [-–(]| because| since| is (?:the )?(?:correct|right|best)\b))"
)
_ANOTHER_CHOICE = re.compile(
    r"\(([A-Z])\)|(?:^|[,;/&]|\b(?i:or|and|maybe|perhaps|possibly)) ?([A-Z])(?:[).,:;]| or\b| and\b|$)"
)


def boxes(text: str) -> list[tuple[int, int, int]]:
    """Where each box starts that is closed and not empty, and where its content starts and ends. One pass."""
    opened: list[re.Match[str]] = []
    spans = []
    for token in _BRACES.finditer(text):
        if token["bare"]:
            spans.append((token.start(), *token.span("bare")))
        elif token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (brace := opened.pop())["box"] and brace.end() < token.start():
            spans.append((brace.start(), brace.end(), token.start()))
    return spans


def last_boxed(text: str) -> str:
    """What is in the last box, or ""."""
    return next((text[start:end].strip() for _, start, end in reversed(boxes(text))), "")


def unwrap(text: str) -> str:
    """A short text without Markdown's emphasis, the delimiters of its maths, or quotation marks around it."""
    changes = 1
    while changes:
        text, changes = _EMPHASIS.subn(r"\2\4", text)
    return _QUOTATION.sub(r"\1", " ".join(_WRAPPING.sub("", text).split()))


def undress(text: str) -> str:
    """A short text, unwrapped, without its fonts and its spacing commands."""
    changes = 1
    while changes:
        text, changes = _STYLED.subn(r" \1 ", text)
    return unwrap(re.sub(r"\\(?:left|right)\b|\\(?=\$)", "", _SPACING.sub(" ", text)))


def read_choice(text: str) -> tuple[str, str] | None:
    """The capital letter that opens an undressed "B", "(b)" or "B. twelve", and the rest of the text."""
    found = _CHOICE.match(text)
    return found and ("".join(found.groups("")).upper(), text[found.end() :].strip())


def names_another_choice(letter: str, rest: str) -> bool:
    """Whether what follows a choice hedges it, as in "(A) or (B)"."""
    return any("".join(found) != letter for found in _ANOTHER_CHOICE.findall(rest))
