"""The task `judge`: a model scores each answer, with one dimension for each criterion of a rubric."""

import dataclasses
import random
from collections.abc import Sequence

from vpo_jax.config.fields import Share
from vpo_jax.data.fields import find_key, raw_field
from vpo_jax.data.messages import as_messages
from vpo_jax.errors import FieldError, UserError
from vpo_jax.tasks.adapters.function_task import FunctionTask
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.tasks.base import Question, ScoresGroups, SingleTurnTask
from vpo_jax.tasks.parsing import after_reasoning
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Candidate, Feedback, Json, Message, Prompting, Record, Split
from vpo_jax.zoo.tasks.judge.endpoint import Judged
from vpo_jax.zoo.tasks.judge.rubric import Rubric, own_rubric

# What the judged task decides alone, if it has them.
_INHERITED = """answer_form ask_for_several example line_field max_record_size max_workers mistake notices notices_on
    maths_fields one_line public review right_answers signals skippable small_reply_tokens split tag"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Prompts(FunctionTask):
    """Reads records as a user's own task does, and has no rewards."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", "judge")

    def dimensions(self, record: Record) -> tuple[str, ...]:
        return ()

    def weights(self, record: Record) -> tuple[float, ...]:
        return ()

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return ()

    def parse(self, record: Record, text: str) -> str | None:
        return after_reasoning(text).strip() or None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Judge(Judged, SingleTurnTask):
    """A task whose rewards are a model's scores, from any OpenAI-compatible endpoint. `score` gives them to your own.

    Each criterion of the `rubric`, or else of the record's own, is a dimension from 0 to 1. With `task`, they are added
    to that task's dimensions. An answer that the judge refuses, or gives no verdict on, scores the floors.
    Only an outage leaves it unscored.
    """

    name = "judge"
    subject = 'Its "prompt" is a chat, and its "answer" is the reply to that chat which you are to grade.'

    fields: tuple[str, ...] = ()  # of the record, which the judge also sees, such as a reference answer
    solved_at: Share = 1.0  # without `task`, an answer is right if every criterion gets this much
    _inner: SingleTurnTask = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.fields, str):
            object.__setattr__(self, "fields", (self.fields,))
        source = _Prompts(_functions=(), _extras={}) if self.task is None else self.task
        inner = make_task(source, self._inner_options(), small=self.small)
        if not isinstance(inner, SingleTurnTask):
            raise UserError(f"Task {inner.name!r} takes turns. Use --task=judge_turns to have each of them judged.")
        if isinstance(inner, ScoresGroups):
            raise UserError(
                f"Task {inner.name!r} scores whole groups, and the judge single answers. Add an async function to "
                "TRL's that awaits `Judge(...).score(record, answer)` for each completion."
            )
        object.__setattr__(self, "_inner", inner)
        for name in (name for name in _INHERITED.split() if hasattr(inner, name)):
            object.__setattr__(self, name, getattr(inner, name))

    async def score(self, record: Record, answer: str) -> dict[str, float]:
        """Each criterion's score from 0 to 1. If there is no verdict, it raises: let the error through."""
        rubric, shown = self._criteria(record), answer if self.reasoning else after_reasoning(answer)
        if not shown.strip():  # There is no answer, which is not the judge's failure.
            return {criterion.name: 0.0 for criterion in rubric}
        others = {"record": self._shown_fields(record)} if self.fields else {}
        return await self._verdict(rubric, as_messages(self.prompt(record), "prompt"), shown.strip(), others)

    @property
    def deadline(self) -> float:
        return self._inner.deadline + self._patience

    def load(self) -> None:
        super().load()
        self._inner.load()

    def dimensions(self, record: Record) -> tuple[str, ...]:
        own, judged = self._inner.dimensions(record), [criterion.name for criterion in self._criteria(record)]
        if shared := set(own) & set(judged):
            raise UserError(f"Task {self._inner.name!r} has a dimension {min(shared)!r} too. Rename the criterion.")
        return (*own, *judged)

    def weights(self, record: Record) -> tuple[float, ...]:
        """The judged task's own score counts as much as a criterion of weight 1."""
        weights = [*self._inner.weights(record), *(criterion.weight for criterion in self._criteria(record))]
        return tuple(weight / sum(weights) for weight in weights)

    def floors(self, record: Record) -> tuple[float, ...]:
        return (*self._inner.floors(record), *(0.0 for _ in self._criteria(record)))

    def prepare(self, record: Record) -> Record:
        rubric = {} if self._rubric else {"rubric": [criterion._asdict() for criterion in own_rubric(record)]}
        prepared = {**self._shown_fields(record), **self._inner.prepare(record), **rubric}
        self.dimensions(prepared)
        return prepared

    def records(self, split: Split) -> Sequence[Record]:
        if records := self._inner.records(split):
            self.dimensions(records[0])
            self._shown_fields(records[0])
        return records

    def prompt(self, record: Record) -> str | list[Message]:
        return self._inner.prompt(record)

    def parse(self, record: Record, text: str) -> str | None:
        return self._inner.parse(record, text)

    def reward(self, record: Record, answer: str) -> Sequence[float]:
        return [*self._inner.reward(record, answer), *resolve(self.score(record, answer)).values()]

    def start(self, record: Record, prompting: Prompting) -> tuple[list[Message], Question]:
        """A goal names the criteria too, so the judged task does not see it."""
        messages, state = self._inner.start(record, dataclasses.replace(prompting, goal=None))
        return messages if prompting.goal is None else super().start(record, prompting)[0], state

    def step(self, state: Question, reply: str) -> Feedback:
        if state.prompting.verify is not None:
            return super().step(state, reply)
        feedback = self._inner.step(state, reply)
        return dataclasses.replace(
            feedback, candidates=tuple(self._judged(state.record, x) for x in feedback.candidates)
        )

    def demonstrate(self, state: Question, rng: random.Random) -> str | None:
        return self._inner.demonstrate(state, rng)

    def _judged(self, record: Record, candidate: Candidate) -> Candidate:
        """The judge reads an answer as it was written. One that did not parse gets the floors, without a request."""
        scores = resolve(self.score(record, "" if candidate.answer is None else candidate.text)).values()
        passed = candidate.answer is not None and min(scores) >= self.solved_at
        solved = passed if self.task is None else candidate.solved
        return dataclasses.replace(candidate, rewards=(*candidate.rewards, *scores), solved=solved)

    def _criteria(self, record: Record) -> Rubric:
        return self._rubric or own_rubric(record)

    def _shown_fields(self, record: Record) -> Json:
        if missing := [name for name in self.fields if find_key(record, name) not in record]:
            raise FieldError(missing[0], "is missing, and the judge's option `fields` names it. Add it to the record.")
        return {name: raw_field(record, name) for name in self.fields}
