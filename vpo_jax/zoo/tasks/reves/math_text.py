"""The maths in a reply's answer or in a record's, as LaTeX."""

import re

from vpo_jax.errors import FieldError
from vpo_jax.zoo.tasks.boxed import unwrap
from vpo_jax.zoo.tasks.marked import MAX_ANSWER, find_marks, last_mark
from vpo_jax.zoo.tasks.reves.math_equality import THIN_SPACE

_GROUPED = rf"\d{{1,3}}(?:(?:,|\{{,\}}|,\\!|{THIN_SPACE})\d{{3}})+(?!\d)"
_NUMBER = re.compile(
    rf"""(?P<sign>±\ ?|\\pm\ ?|\+/-\ ?|(?<![\w)}}])[-−])? (?:\\?\$)?
    (?P<size> (?: (?:(?<!\d)\d++\ ?)? (?:\\[dt]?frac\{{-?\d+\}}\{{\d+\}} | [¼-¾⅐-⅞]) | (?<!\d)\d++\ \d+/\d+
        | \\sqrt\{{\d+\}} | √\d+
        | (?: (?:{_GROUPED}|\d+)(?:\.\d+)? | (?<![\w.])\.\d+ )
          (?: /\d+ | \^\{{-?\d+\}} | \^-?\d+ | [eE][+-]?\d+ )? )
      (?: \\sqrt\{{\d+\}} | √\d+ )? (?: \\pi\b | π | [A-Za-z](?![\w/]|\.\w) )? )""",
    re.VERBOSE | re.ASCII,
)

# An answer that shares its line with prose.
_MATHS = re.compile(r"[\d\\π√¼-¾]")
_NO_HEDGE = r"(?!(?i:or|maybe|perhaps|possibly)\b)"
_SENTENCE_END = re.compile(
    rf"(?:(?<!\b[ap]\.m)(?<!\bM[rs])(?<!\bMrs)[.!;] (?=[A-Za-z]{{2}}|[AI] )"
    rf"|(?<=\d) (?=(?:Th[aei][a-z]*|It) )){_NO_HEDGE}"
)
_REMARK = re.compile(
    r"(?:,? (?=(?:because|since|as|which|where)\b)|, (?=(?:so|from|[a-z]+ing)\b|i\.e)| ?[✅✓✔]"
    rf"| \((?=[^()]*(?:\b(?<!\\)[A-Za-z]{{4}}|\d ?[*×=]))| ?— ?| [-–] (?=[A-Za-z]{{4}})){_NO_HEDGE}"
)
_LEAD_IN = re.compile(
    r".*\b(?:is|are|was|were|be|equals)\b:? (?:(?:about|approximately|exactly) )?|(?:[A-Za-z'’]+[,:]? )+|≈ ?"
)
_PART_OF_THE_ANSWER = re.compile(
    r"\b(?:not|never|or|either|than|least|most|between|over|under|negative|minus|plus|times|twice|half|root|sqrt"
    r"|squared?|sin|cos|tan|log|ln|exp|pi|option|choice)\b(?!.*\b(?:is|are|equals)\b)"
    r"|n't|\d.*(?:\band|\bor|\bbut|[,;]) |^[b-zB-HJ-Z] $",
    re.IGNORECASE,
)
_CIRCUMSTANCE = re.compile(r"(?<=[a-z]{2}) (?:in|for|across|from|per|on|at|after|every|each) (?!.*\bor\b)")

# Gold answers as spreadsheets write them.
_PLAIN_SIGNS = str.maketrans("０１２３４５６７８９．－−", "0123456789.--")
_SPACED = re.compile(r"-?\d{1,3}(?:[ '’]\d{3})+(?:\.\d+)?")
_NO_ANSWER = re.compile(
    r"nan|n/a|#(?:n/?[av]|[a-z/0]+[!?])|err:\d+|[\d.,]+-|-?\d{1,3}(?:(?:[. ]\d{3})+,\d+|(?:\.\d{3}){2,})", re.IGNORECASE
)


def read_answer(text: str) -> str:
    """The last marked answer; or else the maths that "the answer is"; or else the last number; or ""."""
    marks = find_marks(text)
    stated = (
        mark for mark in reversed(marks) if mark.marker == "sentence" and (_MATHS.search(mark.text) or "$" in mark.text)
    )
    if mark := last_mark(text, marks) or next(stated, None):
        if len(mark.text) > MAX_ANSWER and mark.marker in ("box", "tag"):
            return mark.text
        return _tidy(mark.text if mark.marker == "box" else _without_prose(unwrap(mark.text[: 2 * MAX_ANSWER])))
    numbers = _NUMBER.findall(text)
    sign, size = numbers[-1] if numbers else ("", "")
    return _tidy(("-" if sign in ("-", "−") else "\\pm " if sign else "") + size)


def read_gold(text: str, name: str) -> str:
    """The final answer in a record's field `name`."""
    answer = _tidy(text.translate(_PLAIN_SIGNS).strip().lstrip("'="))  # A leading ' or = is the spreadsheet's.
    if _SPACED.fullmatch(answer):
        answer = _tidy(re.sub("[ '’]", "", answer))
    if _NO_ANSWER.fullmatch(answer):
        raise FieldError(name, f"is {answer!r}, which no reply could match. Write a number as in -1234.5.")
    return answer


def _without_prose(text: str) -> str:
    """Of "There are 54 jars in 6 rows.", "54 jars". Words that qualify the maths stay, as in "not 54"."""
    text = _before(_SENTENCE_END.search(text), text)
    text = _before(_REMARK.search(text, maths.start() if (maths := _MATHS.search(text)) else 0), text)
    lead = _LEAD_IN.match(text)
    if lead and _MATHS.search(text, lead.end()) and "\\text" not in lead[0] and not _PART_OF_THE_ANSWER.search(lead[0]):
        text = text[lead.end() :]
    if _MATHS.match(text.lstrip("-−")) and "\\text" not in text:
        text = _CIRCUMSTANCE.split(text)[0]
    return re.sub(r"(?<!\b[ap]\.m)(?<!\\right)[.,;]$", "", text)


def _before(found: re.Match[str] | None, text: str) -> str:
    """The text up to a match, unless that lies within braces."""
    start = text[: found.start()] if found else text
    return start if start.count("{") == start.count("}") else text


def _tidy(answer: str) -> str:
    """One spelling for spaces, plain numbers and plain powers."""
    answer = re.sub(r"^\\text\w*\{(-?[\d.]+)\}$", r"\1", " ".join(answer.split()))
    if re.fullmatch(rf"-?(?:{_GROUPED}|\d+)(?:\.\d+)?", answer):
        answer = re.sub(r"^0+(?=\d)", "", re.sub(r"[^\d.-]", "", answer))  # AIME writes 25 as 025.
        return answer.rstrip("0").rstrip(".") if "." in answer else answer
    if power := re.fullmatch(r"(-?[\d.]+)\^(-?\d+)", answer):
        return f"{power[1]}^{{{power[2]}}}"
    if power := re.fullmatch(r"(-?[\d.]+)[eE]\+?(-?)0*(\d+)", answer):
        return f"{power[1]} \\times 10^{{{power[2]}{power[3]}}}"
    return answer
