"""Multiple-choice records, checked and brought to one form.

A prepared record is plain data:
  question: text, or chat messages.
  choices: the text of options A, B, and so on. It is empty if the answer is a word or a number.
  listed: whether the question itself shows the options.
  answer: the right option's letter, or else the right word or number.
"""

import itertools
import random
import re
from string import ascii_uppercase as LETTERS

from vpo_jax.data.fields import field, has_field, own_completion, prompt_field, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.types import Json, Message, Record
from vpo_jax.zoo.tasks.question import question_text, reword

_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LISTED = re.compile(r"^[^\S\n]*\(?([A-Z])[).:][^\S\n]+(.*)", re.MULTILINE)


class NoRightOptionError(FieldError):
    """A record does not tell which option is right. Published benchmarks have a few such records."""


def prepare_record(record: Record) -> Record:
    """The prepared form of a record in the format of GPQA, MMLU-Pro, MMLU, BBH or veRL."""
    if has_field(record, "Correct Answer"):
        prepared = _gpqa(record)
    elif name := next((name for name in ("options", "choices") if has_field(record, name)), None):
        prepared = _with_list(record, name)
    elif has_field(record, "reward_model"):
        prepared = _within_question(prompt_field(record, "prompt"), record, "reward_model.ground_truth")
    elif has_field(record, "input") or has_field(record, "target"):
        prepared = _within_question(prompt_field(record, "input"), record, "target")
    else:
        name = "ground_truth" if has_field(record, "ground_truth") and not has_field(record, "answer") else "answer"
        prepared = _within_question(prompt_field(record, "question"), record, name)
        if not any(prepared["choices"]):
            raise FieldError("choices", "is missing. Give the options as a list, or as lines such as '(A) red'.")
    return {**prepared, **own_completion(record)}


def _gpqa(record: Record) -> Json:
    """The right answer has a column of its own, so the options are shuffled, with the question as the seed."""
    question, right = (field(record, name, str).strip() for name in ("Question", "Correct Answer"))
    names = (f"Incorrect Answer {number}" for number in range(2, len(LETTERS)))
    wrong = ["Incorrect Answer 1", *itertools.takewhile(lambda name: has_field(record, name), names)]
    choices = [right, *(field(record, name, str).strip() for name in wrong)]
    random.Random(question).shuffle(choices)
    return {"question": question, "choices": choices, "listed": False, "answer": LETTERS[choices.index(right)]}


def _with_list(record: Record, name: str) -> Json:
    choices = [choice.strip() for choice in field(record, name, list[str])]
    if not 2 <= len(choices) <= len(LETTERS):
        raise FieldError(name, f"has {len(choices)} options. Give 2 to {len(LETTERS)}.")
    indices = {_index(record, key, choices) for key in ("answer", "answer_index") if has_field(record, key)}
    if len(indices) > 1:
        raise NoRightOptionError("answer_index", "names another option than 'answer' does. Count options from 0.")
    index = _index(record, "answer_index" if indices and not has_field(record, "answer") else "answer", choices)
    while len(choices) > max(index + 1, 2) and choices[-1] == "N/A":  # MMLU-Pro's padding
        choices.pop()
    question = reword(prompt_field(record, "question"), str.strip)
    listed = not isinstance(question, str) and _listed(question) == choices
    return {"question": question, "choices": choices, "listed": listed, "answer": LETTERS[index]}


def _index(record: Record, name: str, choices: list[str]) -> int:
    """Which option a field names: by its letter, its number from 0, or its text."""
    given, letters = field(record, name, str).strip(), LETTERS[: len(choices)]
    if (letter := _LETTER.fullmatch(given)) and letter[1].upper() in letters:
        return letters.index(letter[1].upper())
    readings = {index for index in range(len(choices)) if given in (str(index), f"{index}.0")}
    if name == "answer" and given in choices and not (readings and isinstance(raw_field(record, name), int)):
        readings.add(choices.index(given))
    if len(readings) > 1:
        raise FieldError(name, f"is {given!r}, the text of one option and the number of another. Write its letter.")
    if not readings:
        ways = f"its letter (A to {letters[-1]}), its number (0 to {len(choices) - 1}) or its text"
        raise FieldError(name, f"is {given[:80]!r}, which names no option. Give {ways}.")
    return readings.pop()


def _within_question(question: str | list[Message], record: Record, name: str) -> Json:
    """Any options are lines of the question. Without them, the answer is compared as text."""
    given = raw_field(record, name)
    answer = str(given) if isinstance(given, bool) else field(record, name, str).strip()
    choices = _listed(question)
    if found := _LETTER.fullmatch(answer):
        answer = found[1].upper()
        if choices and answer not in LETTERS[: len(choices)]:
            raise FieldError(name, f"is {answer!r}, but the question lists only {len(choices)} options. Correct it.")
        choices = choices or [""] * len(LETTERS)  # The options are not on lines of their own.
    elif same := [x for x in choices if x == answer] or [x for x in choices if x.casefold() == answer.casefold()]:
        answer = LETTERS[choices.index(same[0])]
    elif choices:  # Three of BBH's records are like this.
        raise NoRightOptionError(
            name, f"is {answer[:80]!r}, which the question does not list. Give an option's letter."
        )
    return {"question": question, "choices": choices, "listed": True, "answer": answer}


def _listed(question: str | list[Message]) -> list[str]:
    """The options on lines of the question."""
    choices: list[str] = []
    for letter, text in _LISTED.findall(question_text(question)):
        if LETTERS.index(letter) in (0, len(choices)):  # A worked example may come first.
            choices = [*choices[: LETTERS.index(letter)], text.strip()]
    return choices
