"""Multiple choice, as in GPQA, MMLU-Pro and BBH: the benchmarks on which VPR and REVES measure transfer."""

import dataclasses
import random
import re
from collections.abc import Sequence
from string import ascii_uppercase as LETTERS
from typing import ClassVar, Literal

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Message, Record, Split
from vpo_jax.zoo.tasks.boxed import names_another_choice, read_choice, undress
from vpo_jax.zoo.tasks.choice_records import NoRightOptionError, prepare_record
from vpo_jax.zoo.tasks.marked import MAX_ANSWER, Mark, find_marks
from vpo_jax.zoo.tasks.question import reword

_SOURCES = {"gpqa": "Idavidrein/gpqa:gpqa_diamond:train", "mmlu_pro": "TIGER-Lab/MMLU-Pro:test", "bbh": "lukaemon/bbh"}
_SIDE_BY_SIDE = re.compile(r"(?:\W|(?P<joined>or|and)\b|maybe\b|perhaps\b)*", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=\w\w|\W\W|\w\W)\. (?!Or\b|Maybe\b|Perhaps\b)")
_TOKENS = re.compile(r"-?\d+(?:\.\d+)?|\w+|[^\w\s.,;:!?'\"*\\]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice(SingleTurnTask):
    """The last answer that a reply states counts. One that names several options is no answer."""

    name = "choice"
    skippable: ClassVar[type[Exception]] = NoRightOptionError

    benchmark: Literal["gpqa", "mmlu_pro", "bbh"] | None = None  # gives the test records, in place of --data

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("correct",)

    def prepare(self, record: Record) -> Record:
        return prepare_record(record)

    def records(self, split: Split) -> Sequence[Record]:
        if self.benchmark is None or split == "train":
            raise UserError(
                "Task 'choice' has only test records of its own, with --task_options=benchmark=NAME, where NAME is "
                f"one of {', '.join(_SOURCES)}. For any others, pass --data=FILE or --data=HUB_ID."
            )
        source = _SOURCES[self.benchmark]
        sources = [f"{source}:{part}:test" for part in _parts(source)] if self.benchmark == "bbh" else [source]
        return [record for each in sources for record in read_records(self, each)]

    def prompt(self, record: Record) -> str | list[Message]:
        question: str | list[Message] = record["question"]
        if record["listed"] and not isinstance(question, str):  # Such a chat comes with its own instructions.
            return question
        options = [] if record["listed"] else [f"({LETTERS[i]}) {text}" for i, text in enumerate(record["choices"])]
        what = "the letter of the one right option" if record["choices"] else "your answer alone"
        request = f'Work it out, then end with a line that holds the word "Answer", a colon, and {what}.'
        return reword(question, lambda text: "\n".join([text, *options, *([] if self.small else ["", request])]))

    def parse(self, record: Record, text: str) -> str | None:
        """An option's letter; or, where there are no options, the answer's words."""
        text = after_reasoning(text)
        choices, marks = record["choices"], _stated(record["choices"], find_marks(text))
        answer = _read(choices, marks[-1].text if marks else text)
        for mark, following in zip(marks[-2::-1], marks[::-1], strict=False):
            between = _SIDE_BY_SIDE.fullmatch(text, mark.end, following.start)
            if not between or not (between["joined"] or mark.marker == following.marker):
                break
            if _read(choices, mark.text) not in (answer, None):
                return None  # Like answers side by side are a hedge, and no correction.
        return answer

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return [float(answer == (record["answer"] if record["choices"] else _words(record["answer"])))]

    def example(self, record: Record, rng: random.Random) -> str:
        return str(record["answer"]) if self.small else f"Answer: {record['answer']}"


def _stated(choices: list[str], marks: list[Mark]) -> list[Mark]:
    """The marks, and each sentence "The answer is ..." that names an option. Failing those, any such prose."""

    def names_an_option(text: str) -> bool:
        return bool(choices and (_read(choices, text) or re.match(r"\W*[A-Z]\W+(?:or|and)\b", text)))

    prose = [mark for mark in marks if mark.is_prose and names_an_option(mark.text)]
    firm = [mark for mark in marks if not mark.is_prose]
    return sorted(firm + [mark for mark in prose if mark.marker == "sentence"]) if firm else prose or marks


def _read(choices: list[str], stated: str) -> str | None:
    if len(stated := stated.strip()) > MAX_ANSWER:
        return None
    stated = re.sub(r"(?i)^(?:the )?(?:final |correct )?answer(?: is\b:?|:) ?", "", undress(stated))
    sentence = _SENTENCE_END.split(stated)[0]
    if not choices:
        return _words(sentence) or None
    letter, rest = read_choice(stated) or ("", "")
    if (not letter or _words(rest)) and (quoted := _quoted(choices, stated)):
        return quoted
    if not letter:  # "A red fox. It has fur." or "A a red fox"
        return _quoted(choices, sentence) or (
            stated[0] if _quoted(choices, sentence[2:]) == stated[:2].strip() else None
        )
    if (index := LETTERS.index(letter)) >= len(choices):
        return None
    if choices[index]:
        letter = LETTERS[choices.index(choices[index])]  # GPQA repeats some options.
    if quoted := _quoted(choices, rest):
        return letter if quoted == letter else None
    if re.match(r"(?i)\W*or\b", rest):
        return None
    return None if names_another_choice(LETTERS[index], sentence[len(stated) - len(rest) :]) else letter


def _quoted(choices: list[str], text: str) -> str | None:
    """The letter of the one option that has this text."""
    for spell in (undress, _words):  # Options may differ in case alone, as the genotypes Aa and aa do.
        wanted = spell(text)
        if wanted and len(found := {choice for choice in choices if spell(choice) == wanted}) == 1:
            return LETTERS[choices.index(found.pop())]
    return None


def _words(text: str) -> str:
    """Equal for answers that differ in case, spacing or punctuation. Signs and brackets are kept."""
    return " ".join(_TOKENS.findall(undress(text).casefold()))


def _parts(name: str) -> list[str]:
    import datasets

    try:
        return sorted(datasets.get_dataset_config_names(name))
    except Exception as error:  # `datasets` and its HTTP client share no base class.
        raise UserError(f"{name}: the hub did not give it ({error}). Pass --data=FILE.") from error
