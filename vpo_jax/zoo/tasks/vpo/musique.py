"""MuSiQue (Trivedi et al. 2022): multi-hop questions, rewarded for the evidence of each hop and for the answer."""

import dataclasses
import random
import re
from collections.abc import Sequence

from vpo_jax.data.fields import field, own_completion, prompt_field
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning, last_element, multiset_f1, normalize
from vpo_jax.tasks.records import read_records, shuffled
from vpo_jax.types import Json, Message, Record, Split
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.question import reword

HUB_ID = "dgslibisey/MuSiQue"
_MAX_HOPS = 4
_TEST_QUESTIONS_PER_HOP_COUNT = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Musique(SingleTurnTask):
    """Answer a question from 20 paragraphs, and cite those that it rests on."""

    name = "musique"
    answer_form = "<support></support> <answer></answer>"

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ("hop_1", "hop_2", "hop_3", "hop_4", "answer_f1")

    def weights(self, record: Record) -> tuple[float, ...]:
        return (1 / 7, 1 / 7, 1 / 7, 1 / 7, 3 / 7)

    def prepare(self, record: Record) -> Record:
        question = prompt_field(record, "question")
        lists = {name: field(record, name, list[Json]) for name in ("paragraphs", "question_decomposition")}
        paragraphs = [
            {
                "idx": field(lists, f"paragraphs.{i}.idx", int, i),
                "title": field(lists, f"paragraphs.{i}.title", str, ""),
                "paragraph_text": field(lists, f"paragraphs.{i}.paragraph_text", str),
            }
            for i in range(len(lists["paragraphs"]))
        ]
        if not 1 <= (hops := len(lists["question_decomposition"])) <= _MAX_HOPS:
            raise FieldError("question_decomposition", f"must have 1 to {_MAX_HOPS} steps, not {hops}.")
        steps = []
        for name in (f"question_decomposition.{i}.paragraph_support_idx" for i in range(hops)):
            index = field(lists, name, int)
            if index < 0 or all(paragraph["idx"] != index for paragraph in paragraphs):
                raise FieldError(name, f"is {index}. It must be the idx of one of the paragraphs, from 0 up.")
            steps.append({"paragraph_support_idx": index})
        return {
            "question": question,
            "paragraphs": paragraphs,
            "question_decomposition": steps,
            "answer": field(record, "answer", str),
            "answer_aliases": field(record, "answer_aliases", list[str], []),
            **own_completion(record),
        }

    def records(self, split: Split) -> Sequence[Record]:
        if split == "train":
            return read_records(self, f"{HUB_ID}:train")
        held_out = read_records(self, f"{HUB_ID}:validation")
        by_hops = ([record for record in held_out if len(_support(record)) == hops] for hops in (2, 3, 4))
        return [record for group in by_hops for record in shuffled(group, seed=42)[:_TEST_QUESTIONS_PER_HOP_COUNT]]

    def prompt(self, record: Record) -> str | list[Message]:
        return reword(record["question"], lambda question: self._pose(record, question))

    def _pose(self, record: Record, question: str) -> str:
        if self.small:
            return " ".join([*(f"{p['idx']} {p['title']}" for p in record["paragraphs"]), question])
        paragraphs = "\n".join(f"[{p['idx']}] {p['title']}: {p['paragraph_text']}" for p in record["paragraphs"])
        return (
            f"Read the paragraphs, then answer the question.\n\n{paragraphs}\n\nQuestion: {question}\n\n"
            f"Cite the paragraphs that you used (at most {_MAX_HOPS}), then answer in a few words, in this format:\n"
            "<support>number, number</support> <answer>words</answer>"
        )

    def parse(self, record: Record, text: str) -> str | None:
        text = after_reasoning(text)
        answer = marked_answer(text)
        if not answer:
            return None
        # Indices stay text: `int` refuses thousands of digits.
        numbers = re.findall("[0-9]+", last_element(text, "support") or "")
        cited = list(dict.fromkeys(number.lstrip("0") or "0" for number in numbers))[:_MAX_HOPS]
        return f"{','.join(sorted(cited))}|{normalize(answer)}"

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        cited, _, words = answer.partition("|")
        hops = [float(str(index) in cited.split(",")) for index in _support(record)]
        golds = [record["answer"], *record["answer_aliases"]]
        f1 = max(multiset_f1(words.split(), normalize(gold).split()) for gold in golds)
        return [*hops, *[1.0] * (_MAX_HOPS - len(hops)), f1]

    def example(self, record: Record, rng: random.Random) -> str:
        return f"<support>{', '.join(map(str, _support(record)))}</support> <answer>{record['answer']}</answer>"


def _support(record: Record) -> list[int]:
    return [step["paragraph_support_idx"] for step in record["question_decomposition"]]
