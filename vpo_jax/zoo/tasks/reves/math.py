"""Maths problems with one right answer, in the format of GSM8K, MATH, AIME or veRL."""

import dataclasses
import importlib.util
import random
import re
from collections.abc import Sequence
from typing import ClassVar

from vpo_jax.data.fields import field, find_key, has_field, own_completion, prompt_field, raw_field
from vpo_jax.errors import FieldError, import_extra
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Message, Record, Split
from vpo_jax.zoo.tasks.boxed import last_boxed
from vpo_jax.zoo.tasks.marked import MAX_ANSWER
from vpo_jax.zoo.tasks.question import question_text
from vpo_jax.zoo.tasks.reves.math_equality import same_answer
from vpo_jax.zoo.tasks.reves.math_text import read_answer, read_gold

_VERL_GOLD = "reward_model.ground_truth"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Math(SingleTurnTask):
    """The last marked answer counts, or else the last number stated."""

    name = "math"
    maths_fields: ClassVar[tuple[str, ...]] = ("answer", "ground_truth", _VERL_GOLD)

    def __post_init__(self) -> None:
        if importlib.util.find_spec("math_verify") is None:  # Importing it takes a second, and only workers need it.
            import_extra("math_verify", "math")

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("correct",)

    def prepare(self, record: Record) -> Record:
        problem = prompt_field(record, _problem_field(record))
        if _is_verl(record):
            name, stated, solution = _VERL_GOLD, _verl_gold(record), _verl_solution(record)
        else:
            name = "ground_truth" if has_field(record, "ground_truth") and not has_field(record, "answer") else "answer"
            solution = field(record, "solution", str, "")
            stated = field(record, name, str, "") or last_boxed(solution) or field(record, name, str)
        working, marker, answer = stated.rpartition("####")
        if marker:
            solution = working
        elif "\n" in answer.strip() and "\\" not in answer:
            raise FieldError(name, "has several lines and no '#### n'. End it that way, or give the answer alone.")
        answer = read_gold(last_boxed(answer) or answer, name)
        if not 0 < len(answer) <= MAX_ANSWER:
            raise FieldError(name, f"has a final answer of {len(answer)} characters. Give 1 to {MAX_ANSWER}.")
        solution = re.sub(r"<<[^<>]*>>", "", solution)  # GSM8K's calculator notes
        return {"problem": problem, "answer": answer, "solution": solution.strip(), **own_completion(record)}

    def records(self, split: Split) -> Sequence[Record]:
        return read_records(self, f"openai/gsm8k:main:{split}")

    def load(self) -> None:
        same_answer("\\frac{1}{2}", "0.5")  # The first comparison builds the LaTeX parser.

    def prompt(self, record: Record) -> str | list[Message]:
        if not isinstance(record["problem"], str):  # Messages come with their own instructions.
            return list(record["problem"])
        request = "" if self.small else "\n\nWork it out, then write the final answer in \\boxed{}."
        return f"{record['problem']}{request}"

    def parse(self, record: Record, text: str) -> str | None:
        answer = read_answer(after_reasoning(text))
        return answer if 0 < len(answer) <= MAX_ANSWER else None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        problem = question_text(record["problem"])
        # "1/2 or 0.5" says one thing twice, and "1 or -2" may be the two roots that are due.
        readings = [[answer], *([parts] if len(parts := answer.split(" or ")) == 2 else [])]
        return [float(any(all(same_answer(record["answer"], x, problem) for x in each) for each in readings))]

    def example(self, record: Record, rng: random.Random) -> str:
        solution, boxed = "" if self.small else record["solution"], f"\\boxed{{{record['answer']}}}"
        if last_boxed(solution) and read_answer(solution) == record["answer"]:
            return solution
        return f"{solution}\nThe answer is ${boxed}$." if solution else boxed


def _is_verl(record: Record) -> bool:
    return has_field(record, "reward_model") or has_field(record, _VERL_GOLD)


def _problem_field(record: Record) -> str:
    """veRL's rows often keep the source's columns too, but their `prompt` is what the data set's makers trained on."""
    names = ("prompt", "problem", "question") if _is_verl(record) else ("problem", "question", "prompt")
    present = [name for name in names if find_key(record, name) in record]
    return next((name for name in present if has_field(record, name)), (*present, "problem")[0])


def _verl_gold(record: Record) -> str:
    """Some data sets wrap the answer in a list, or in the JSON text of one."""
    given = raw_field(record, _VERL_GOLD) or raw_field(field(record, "reward_model", dict, {}), "ground_truth")
    if not isinstance(given, list | tuple) and not str(given).startswith('["'):
        return field(record, _VERL_GOLD, str)
    answers = field(record, _VERL_GOLD, list[str])
    if len(set(answers)) != 1:
        raise FieldError(_VERL_GOLD, f"has {len(answers)} answers. Give one; if all are needed, join them with commas.")
    return answers[0]


def _verl_solution(record: Record) -> str:
    extra = field(record, "extra_info", dict, {})
    working, marker, _ = str(extra.get("answer")).rpartition("####")
    return working if marker else extra["solution"] if isinstance(extra.get("solution"), str) else ""
