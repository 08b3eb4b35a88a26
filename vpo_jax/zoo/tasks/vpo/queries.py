"""Search queries for a multi-hop question. It needs several paragraphs, and one query retrieves one."""

import dataclasses
import functools
import itertools
import random
import re
import unicodedata
import zlib
from collections.abc import Sequence

import numpy as np
from rank_bm25 import BM25Plus

from vpo_jax.data.fields import own_completion, prompt_field
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Message, Record, Split
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.question import question_text
from vpo_jax.zoo.tasks.vpo.musique import HUB_ID
from vpo_jax.zoo.tasks.vpo.paragraphs import read_paragraphs

_STOP_WORDS = """a an and are as at be but by for if in into is it no not of on or such that the their then there these
    they this to was will with"""  # Lucene's
_IGNORED = frozenset(_STOP_WORDS.split())
_MAX_WORDS = 32  # of a query that are read, so that a list of guesses does not pay
_PIECES = 3  # of a question, of which a single demonstration is one


@dataclasses.dataclass(frozen=True, kw_only=True)
class Queries(SingleTurnTask):
    """Each supporting paragraph is an objective: 1 if BM25 ranks it first among the record's paragraphs."""

    name = "queries"
    tag = "query"
    one_line = True
    retrieves = True
    small_reply_tokens = 16

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(f"paragraph_{n}" for n in range(1, len(record["supporting"]) + 1))

    def prepare(self, record: Record) -> Record:
        question, (paragraphs, supporting) = prompt_field(record, "question"), read_paragraphs(record)
        # The first of equal scores wins, so the order is one that neither the file nor the labels decide.
        ordered = sorted(set(paragraphs), key=lambda text: (zlib.crc32(text.encode()), text))
        wanted = sorted({ordered.index(paragraphs[i]) for i in supporting})
        return {"question": question, "paragraphs": ordered, "supporting": wanted, **own_completion(record)}

    def records(self, split: Split) -> Sequence[Record]:
        return read_records(self, f"{HUB_ID}:{'train' if split == 'train' else 'validation'}")

    def prompt(self, record: Record) -> str | list[Message]:
        asked = record["question"]
        if self.small:
            return question_text(asked)
        chat = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return chat if chat[0]["role"] == "system" else [{"role": "system", "content": "Write a search query."}, *chat]

    def ask_for_several(self, count: int) -> str:
        return super().ask_for_several(count) if self.small else f"Write {count}, one a line."

    def parse(self, record: Record, text: str) -> str | None:
        """The words that BM25 reads in the marked answer or the first line. Their order means nothing to it."""
        text = after_reasoning(text)
        line = (marked_answer(text) or text).strip().partition("\n")[0]
        return " ".join(sorted(_words(line)[:_MAX_WORDS])) or None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return [float(rank == 0) for rank in self.ranks(record, answer)]

    def ranks(self, record: Record, answer: str) -> np.ndarray:
        """Where BM25 puts each supporting paragraph, from 0. One that matches no word is never retrieved."""
        scores = _index(tuple(record["paragraphs"])).get_scores(answer.split())
        return np.where(scores > 0, np.argsort(np.argsort(-scores, kind="stable")), np.inf)[record["supporting"]]

    def example(self, record: Record, rng: random.Random) -> str:
        return rng.choice(self.examples(record, rng, _PIECES))

    def examples(self, record: Record, rng: random.Random, count: int) -> list[str]:
        """The question, cut at random into about equal pieces. The whole question stands in for an empty one."""
        words = question_text(record["question"]).rstrip("? ").split()
        cuts = [round(len(words) * (n + rng.uniform(-0.5, 0.5)) / count) for n in range(1, count)]
        pieces = (words[start:end] for start, end in itertools.pairwise([0, *cuts, len(words)]))
        return [" ".join(piece or words) for piece in pieces]

    def right_answers(self, record: Record) -> list[str]:
        """The opening words of each supporting paragraph."""
        return [" ".join(_words(record["paragraphs"][wanted])[:8]) for wanted in record["supporting"]]


def _words(text: str) -> list[str]:
    return [word for word in re.findall(r"\w\w+", unicodedata.normalize("NFC", text.lower())) if word not in _IGNORED]


@functools.lru_cache(maxsize=64)
def _index(paragraphs: tuple[str, ...]) -> BM25Plus:
    """Without its `delta`, this is BM25 with an IDF that stays positive among a few paragraphs."""
    return BM25Plus([_words(text) or [""] for text in paragraphs], delta=0)
