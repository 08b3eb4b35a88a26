"""Whether two final answers are the same. math-verify decides, except where it is known to err.

Left alone, it drops a last letter as a unit, reads a word as a product, and takes an equation for its right-hand side.
It also ignores a number's base and a variable's case.
"""

import dataclasses
import logging
import re
import string
import threading
import unicodedata

from vpo_jax.errors import import_extra
from vpo_jax.zoo.tasks.boxed import names_another_choice, read_choice, undress

_SECONDS = 5  # for math-verify to read an answer, and again to compare it
_DIGITS = 100  # math-verify takes a difference under 10^-digits for none
THIN_SPACE = r"(?:\\[ ,;:]|\\thinspace ?|[~\u00a0\u2009\u202f])"

_MIXED_NUMBER = (
    rf"(?<![\w.^_/}}])(\d{{1,9}})(?:(?:{THIN_SPACE}| )+(\d{{1,9}}) ?[/⁄] ?(\d{{1,9}})(?![\d^]|\.\d)"
    rf"|(?:{THIN_SPACE}| )*\\[dtc]?frac ?(?:\{{(\d{{1,9}})\}}|(\d)) ?(?:\{{(\d{{1,9}})\}}|(\d))(?!\^))"
)


def _improper_fraction(found: re.Match[str]) -> str:
    whole, top, bottom = map(int, filter(None, found.groups()))
    return rf"\frac{{{whole * bottom + top}}}{{{bottom}}}" if top < bottom else found[0]


_SIGNS = {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "±": r"\pm ", "π": r"\pi "}
_SIGNS |= {"∞": r"\infty ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∪": r"\cup ", "º": "°"}
_RESPELLINGS = [
    (r"\\(?:boxed|fbox)\b", ""),  # math-verify would read an inner box alone.
    (r"[⁻⁰¹²³⁴-⁹]+", lambda found: "^{" + unicodedata.normalize("NFKC", found[0]).replace("−", "-") + "}"),
    (r"[¼-¾⅐-⅞]", lambda found: r"\frac{{{}}}{{{}}}".format(*unicodedata.normalize("NFKC", found[0]).split("⁄"))),
    (_MIXED_NUMBER, _improper_fraction),
    (r"√ ?(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|\w))", r"\\sqrt{\1\2\3}"),
    (rf"(?<![\d.^_])\d{{1,3}}(?:(?:{THIN_SPACE}| )\d{{3}})+(?!\d)", lambda found: re.sub(r"\D", "", found[0])),
    (r"(?:°|\^ ?\\circ|\^ ?\{ ?\\circ ?\}|\\(?:text)?degree)(?: ?[CF]$)?|\\\$|[$€£¥]", ""),
    (r"(?:\\text ?\{ ?(?:\\?%|per ?cent) ?\}|\\?%|\bper ?cent\b)", r"\\%"),
    (r"(?<=[\d}])\.$", ""),
    (r"(?<=\d)(?:st|nd|rd|th|\^\{\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\})(?=$| ?\\text)", ""),
    (r"^\\text ?\{ ?(-?\d[\d.,]* [A-Za-z ]+)\}$", r"\1"),
]

# Each line has the spellings of one unit. Answers whose units are on different lines differ.
_UNITS = (
    *("mm|millimet(?:er|re)s?", "cm|centimet(?:er|re)s?", "m|met(?:er|re)s?", "km|kilomet(?:er|re)s?"),
    *(r"in\.?|inch(?:es)?", r"ft\.?|foot|feet", "yds?|yards?", "mi|miles?", "mph", "km/h|kmh|kph", "m/s"),
    *("mg|milligrams?", "g|grams?", "kg|kilograms?", "oz|ounces?", "lbs?|pounds?", "ml|millilit(?:er|re)s?"),
    *("l|lit(?:er|re)s?", "s|secs?|seconds?", "mins?|minutes?", "h|hrs?|hours?", "days?", "weeks?", "yrs?|years?"),
    *("cents?", "dollars?", r"a\.?m\.?", r"p\.?m\.?", "north", "south", "east", "west"),
)
_GAP = rf"(?:{THIN_SPACE}| )"
_POWER = r"(?:\^\d|\^\{\d\})?"
_SET_UNIT = re.compile(
    rf"(?<!\^){_GAP}*\\(?:(?:text(?:rm|normal)?|mbox) ?\{{(?P<unit>[^{{}}\d]*){_POWER}\}}"
    rf"|mathrm ?\{{{_GAP}*(?P<upright>[A-Za-z/]{{2,}}|[msgLhNJKVW]){_POWER}\}}){_POWER}$"
)
_BARE_UNIT = re.compile(rf"(?:(?<=[\d}}])|(?<=\\pi ))(?P<gap>{_GAP}*)(?P<unit>[A-Za-z][A-Za-z/. ]*){_POWER}$")
_NOT_WORDS = {"sin", "cos", "tan", "cot", "sec", "log", "exp", "sqrt", "inf", "infinity"}
# These words change the number before them, so they are no unit, unless the problem counts in them.
_OPERATION = re.compile(
    r"(?<=[\d}])(?:\\text|[\\{ ,])+"
    r"(squared|cubed|factorial|dozen|hundred|thousand|[mb]illion|halves|thirds?|fourths?|plus|minus"
    r"|is (?:not|wrong|incorrect))\b"
)
_BASE = re.compile(r"(?<=\d)_\{? ?(\d+)")
_VARIABLE = re.compile(r"\\(?:text|begin|end|math)\w*\{[^{}]*\}|\\[A-Za-z]+|[A-Za-z]{3,}|([A-Za-z])")
_SHORT_WORDS = {"no", "on", "up", "in", "it", "is", "to", "of"}


def same_answer(gold: str, answer: str, problem: str = "") -> bool:
    """Whether `answer` says what `gold` does. `problem` shows what an answer may name, as in "m + n = 5"."""
    gold, answer = _respell(gold), _respell(answer)
    if _squeeze(gold) == _squeeze(answer):
        return True
    if (wanted := _choice(gold)) and (given := _choice(answer)):
        return wanted[0] == given[0]
    if wanted and wanted[1]:
        gold = wanted[1]
    if _is_words(gold):
        return _phrases(gold) == _phrases(answer)
    if (operation := _OPERATION.search(answer)) and operation[1] not in gold + problem:
        return False
    (gold, gold_unit), (answer, unit) = _split_unit(gold, letters=""), _split_unit(answer, letters="msghL")
    if None not in (gold_unit, unit) and gold_unit != unit:
        return False
    if ("=" in gold) != ("=" in answer) and not _gives_a_value(gold if "=" in gold else answer, problem):
        return False
    if (bases := _BASE.findall(answer)) and bases != (_BASE.findall(gold) or ["10"]):
        return False
    gold, answer = _keep_case(gold, answer, problem)
    without_percent = gold.replace(r"\%", ""), answer.replace(r"\%", "")
    return _verify(gold, answer) or (without_percent != (gold, answer) and _verify(*without_percent))


def _respell(text: str) -> str:
    """Unicode and other ordinary spellings as LaTeX, without degrees or currency."""
    text = text.translate(str.maketrans(_SIGNS))
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)  # type: ignore[call-overload]
    return text.strip()


def _squeeze(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", undress(text))


def _choice(text: str) -> tuple[str, str] | None:
    """The letter of a choice such as "B" or "(B) 12", and the rest. "b" and "B - 1" are expressions."""
    text = undress(text)
    if not re.match(r"[A-Z](?:$|[).:])|\( ?[A-Za-z] ?\)(?:$|[ .:])|(?i:option|choice) ", text):
        return None
    choice = read_choice(text)
    return choice if choice and choice[0] <= "J" and not names_another_choice(*choice) else None


def _is_word(letters: str) -> bool:
    """Whether letters that stand together are a word or a name, as "east" and "ABC" are and "abc" and "xy" are not."""
    if len(letters) < 3 or letters.lower() in _NOT_WORDS:
        return letters.lower() in _SHORT_WORDS
    if letters.isupper() or letters.istitle():
        return True
    is_run = "".join(sorted(letters)) in string.ascii_lowercase
    return not is_run and bool(re.search("[aeiou]|[^w-z]y$", letters))


def _is_words(text: str) -> bool:
    plain = undress(text)
    if not re.fullmatch(r"(?:[^\W\d_]|[ ,.']|(?<=\w\w)-(?=\w\w))+", plain):
        return False
    words = [word for word in re.findall(r"\w+", plain) if word not in ("and", "or")]
    if _NOT_WORDS.intersection(words):
        return False
    return any(_is_word(word) or (len(word) > 1 and "\\text" in text) for word in words)


def _phrases(text: str) -> list[str]:
    """The items of a list of words, in any order."""
    items = re.split(r",|\band\b", undress(text).casefold())
    return sorted(filter(None, (re.sub(r"[ .']|(?<=\w)-(?=\w)", "", item) for item in items)))


def _split_unit(text: str, letters: str) -> tuple[str, str | None]:
    """The value, and its unit if that is a known one. A bare letter is a variable, but for `letters` after a space."""
    if (found := _SET_UNIT.search(text)) and found.start():
        unit = undress(found["unit"] or found["upright"] or "")
        if unit in ("i", "e", "x", "y", "z") or re.match(r"(?:or|and)\b", unit):
            return text, None
    elif found := _BARE_UNIT.search(text):
        unit = found["unit"].strip()
        words = re.findall("[A-Za-z]+", unit)
        spelled = any(map(_is_word, words)) and not {"or", "and", *_NOT_WORDS}.intersection(words)
        follows_a_number = not re.search(r"(?<![\\A-Za-z])[A-Za-z]", text[: found.start()])
        known = _known_unit(unit) and (len(unit) > 1 or (unit in letters and follows_a_number))
        if not (known and (found["gap"] or len(unit) > 1)) and not (found["gap"] and spelled and len(words[0]) > 1):
            return text, None
    else:
        return text, None
    value = text[: found.start()]
    while (earlier := _SET_UNIT.search(value.removesuffix("/"))) and earlier.start():  # \text{m}/\text{s}
        value, unit = value[: earlier.start()], ""
    return value, _known_unit(unit)


def _known_unit(unit: str) -> str | None:
    return next((spellings for spellings in _UNITS if re.fullmatch(spellings, unit, re.IGNORECASE)), None)


def _gives_a_value(equation: str, problem: str) -> bool:
    """Whether the left side is a name, a sum of numbers, or an expression that the problem asks about."""
    left = _squeeze(equation.partition("=")[0])
    bare = re.sub(r"\\[A-Za-z]+|_\{[^{}]*\}|\^\{-1\}\([^()]*\)|(?<=\w)\([^()]*\)", "", left)
    is_name = not re.search(r"[-+^]|^\d|^[a-z]{2}$", bare)
    if is_name or left[-1:] in "<>!" or not re.search("[A-Za-z]", bare):
        return True
    return bool(re.search(rf"{re.escape(left)}(?![-+=^])", "".join(undress(problem).split())))


def _keep_case(gold: str, answer: str, problem: str) -> tuple[str, str]:
    """Where R and r are both in use, R gets a name that differs from r in lower case too."""
    in_use = [set(_VARIABLE.findall(text)) for text in (" ".join([gold, *problem.split("$")[1::2]]), answer)]
    capitals = {x for letters in in_use for x in letters if x.isupper() and x.lower() in letters}

    def rename(found: re.Match[str]) -> str:
        is_plain = found[1] in capitals and not found.string.startswith("_", found.end())
        return f"{found[0]}_{{999}}" if is_plain else found[0]

    return _VARIABLE.sub(rename, gold), _VARIABLE.sub(rename, answer)


def _verify(gold: str, answer: str) -> bool:
    math_verify = import_extra("math_verify", "math")
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It would log each slow answer in full.
    # Its alarm works only on the main thread, which is where the verifier pool runs tasks.
    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None
    keep_units = dataclasses.replace(math_verify.LatexExtractionConfig().normalization_config, units=False)
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_units)]
    expected, got = (
        math_verify.parse(f"\\boxed{{{text}}}", config, extraction_mode="first_match", parsing_timeout=seconds)
        for text in (gold, answer)
    )
    equal = math_verify.verify(expected, got, numeric_precision=_DIGITS, timeout_seconds=seconds)
    return equal and not _differ_in_size(expected[0], got[0])


def _differ_in_size(first: object, second: object) -> bool:
    """Whether two numbers are plainly unequal. math-verify rounds, so it takes any two tiny numbers for equal."""
    import sympy

    numbers = [x for x in (first, second) if isinstance(x, sympy.Expr) and x.is_number]
    if len(numbers) < 2 or any(x.has(sympy.UnevaluatedExpr) for x in numbers):
        return False  # An unevaluated part is a percent sign, which an answer may leave out.
    try:
        a, b = (x.doit().evalf(30) for x in numbers)
        if not all(x.is_zero or x.is_comparable for x in (a, b)):  # infinite, complex, or a zero in disguise
            return False
        return bool(abs(a - b) > 1e-3 * max(abs(a), abs(b)))
    except (TypeError, ValueError, ArithmeticError):
        return False
