"""ProtoQA (Boratko et al. 2020): questions with many good answers, which people gave and which are clustered."""

import dataclasses
import random
from collections.abc import Sequence

from vpo_jax.data.fields import field, has_field, own_completion, prompt_field, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.types import Json, Message, Record
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.question import question_text, reword

_MAX_CHARACTERS = 50  # of an answer, as in the official evaluator
_BULLET = "- "


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProtoQA(SingleTurnTask):
    """Each cluster of people's answers is a dimension, weighted by its share of them. An answer hits at most one."""

    name = "protoqa"
    tag = "answer"
    small_reply_tokens = 6
    scores_clusters = True

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return tuple(f"cluster_{rank}" for rank in range(1, len(record["clusters"]) + 1))

    def weights(self, record: Record) -> tuple[float, ...]:
        counts = [cluster["count"] for cluster in record["clusters"]]
        return tuple(count / sum(counts) for count in counts)

    def prepare(self, record: Record) -> Record:
        given = raw_field(record, "question")
        nested = isinstance(given, dict) or str(given).lstrip().startswith("{")  # A CSV cell holds JSON as text.
        question = field(record, "question.original", str) if nested else prompt_field(record, "question")
        choices = field(record, "choices", list[str], [])
        return {"question": question, "clusters": _clusters(record), "choices": choices, **own_completion(record)}

    def prompt(self, record: Record) -> str | list[Message]:
        if self.small:
            return " ".join([question_text(record["question"]), *record["choices"]])
        listed = "".join(f"{_BULLET}{choice}\n" for choice in record["choices"])
        how = "with one of the choices" if listed else "as many people would, in one to three words"
        asked = reword(record["question"], lambda question: f"{listed}\n{question}".strip())
        chat = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        return chat if chat[0]["role"] == "system" else [{"role": "system", "content": f"Answer {how}."}, *chat]

    def ask_for_several(self, count: int) -> str:
        if self.small:
            return super().ask_for_several(count)
        return f"Give {count} different answers, from <{self.tag}_1>...</{self.tag}_1> on."

    def parse(self, record: Record, text: str) -> str | None:
        """The marked answer or the first line, less a bullet and punctuation at its ends that people did not write."""
        text = after_reasoning(text)
        answer = _spelling((marked_answer(text) or text).strip().partition("\n")[0].removeprefix(_BULLET))
        return (answer if any(self.reward(record, answer)) else answer.strip(" .,;:!?\"'*")) or None

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        hit = next((cluster for cluster in record["clusters"] if answer in cluster["answers"]), None)
        return [float(cluster is hit) for cluster in record["clusters"]]

    def solved(self, record: Record, rewards: Sequence[float]) -> bool:
        return any(rewards)

    def example(self, record: Record, rng: random.Random) -> str:
        """The answer of a random person. Among choices it is a line of their list, which a small model can copy."""
        (cluster,) = rng.choices(record["clusters"], self.weights(record))
        return f"{_BULLET if record['choices'] else ''}{rng.choice(cluster['answers'])}"


def _spelling(text: str) -> str:
    return text.lower()[:_MAX_CHARACTERS].strip()


def _clusters(record: Record) -> list[Json]:
    """The largest first. The makers' ids hold dots, so the clusters are numbered before their fields are read."""
    name = "clusters" if has_field(record, "clusters") else "answers.clusters"
    given = field(record, name, list) if name == "clusters" else field(record, name, dict).values()
    numbered = {"clusters": [cluster for cluster in given if cluster is not None]}
    clusters: list[Json] = []
    for place in (f"clusters.{i}" for i in range(len(numbered["clusters"]))):
        count = field(numbered, f"{place}.count", float)
        answers = [x for x in map(_spelling, field(numbered, f"{place}.answers", list[str])) if x]
        if count < 0 or not answers:
            raise FieldError(place, "needs a count of 0 or more, and at least one answer.")
        clusters.append({"count": count, "answers": answers})
    if not any(cluster["count"] for cluster in clusters):
        raise FieldError(name, 'has no cluster that anyone gave. Write each as {"count": 12, "answers": ["dog"]}.')
    return sorted(clusters, key=lambda cluster: -cluster["count"])
