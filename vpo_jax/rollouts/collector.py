"""Plays problems to their ends: the sampler writes each turn, and the scorer answers it."""

import contextlib
import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import cast

import numpy as np

from vpo_jax.config.plan import Limits
from vpo_jax.data.messages import Demonstration, is_begun
from vpo_jax.errors import UserError, warn_once
from vpo_jax.rollouts.floors import group_of, reward_rows
from vpo_jax.rollouts.metrics import verdicts
from vpo_jax.rollouts.scorer import Job, Pending, Scorer
from vpo_jax.rollouts.spans import answer_spans
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.forms import filled, form_for
from vpo_jax.sampling.protocol import Form, Request, Sampler
from vpo_jax.tasks.adapters.function_task import TRAINER_STATE, FunctionTask
from vpo_jax.tasks.adapters.trl import TrlTask
from vpo_jax.tasks.base import SingleTurnTask, Task, blank_answers, in_lines
from vpo_jax.tasks.parsing import split_reasoning
from vpo_jax.types import Episode, Feedback, Group, Problem, Record, Reply, Stop, Turn, Value
from vpo_jax.verify.failures import Watch, out_of_service
from vpo_jax.verify.pool import Failure, Lease

Key = tuple[int, ...]  # (seed, purpose, ...): all randomness derives from one
_MAXIMUM_REWARD = 1e15  # Variances sum the squares of rewards, in float32.


@dataclasses.dataclass
class _Play:
    """An episode under way."""

    problem: Problem
    state: Value
    context: np.ndarray
    lease: Lease | None  # if the task is live
    turns: list[Turn] = dataclasses.field(default_factory=list)
    stop: Stop | None = None
    error: str = ""
    attempt: int = 0
    reply: Reply | None = None  # that waits for its score


@dataclasses.dataclass(frozen=True)
class Collector:
    task: Task
    chat: Chat
    sampler: Sampler
    scorer: Scorer
    limits: Limits
    # What the sampler and the scorer yield goes through this, which may raise to stop between two decode calls.
    between: Callable[[Iterable[Value]], Iterable[Value]] = iter
    idle: Callable[[], None] = lambda: None  # is called when there is nothing to decode until scores come
    trainer_state: Record | None = None  # in training, for TRL's reward functions

    def sample(self, problems: Sequence[Problem], size: int, keys: Sequence[Key]) -> list[Group]:
        """`size` episodes of the policy on each problem, drawn under one key for all, or under a key for each."""
        plays = [self._begin(problem) for problem in problems for _ in range(size)]
        likely = self.task.max_turns * (2 * self.limits.max_new_tokens + 16)
        forms = [self._form(problem) for problem in problems]

        @functools.cache
        def seeds(turn: int) -> np.ndarray:
            shares = [np.random.SeedSequence([*key, turn]).generate_state(2 * len(plays) // len(keys)) for key in keys]
            return np.reshape(shares, (-1, 2))

        def request(row: int) -> Request:
            turn = len(plays[row].turns)
            group = row if turn else row // size
            reserve = min(self.limits.max_context_tokens, likely * (1 + len((problem := plays[row].problem).restarts)))
            reserve *= self._grows(problem)
            return Request(row, group, plays[row].context, seeds(turn)[row], reserve, forms[row // size])

        # A chat's arithmetic is the same whichever others are decoded with it, so it need not wait for them.
        pending = Pending() if all(map(self._grows, problems)) else None
        with _leases_of(plays):
            self.sampler.submit([request(row) for row in range(len(plays))])
            while played := self._play(plays, self.between(self.sampler.results()), size, pending):
                self.sampler.submit([request(row) for row in played if not plays[row].stop])
                if late := [row for row, play in enumerate(plays) if play.reply]:
                    self.sampler.keep(late)
        return _groups(self.task, plays, size, scripted=False)

    def demonstrate(self, problems: Sequence[Problem], key: Key, size: int = 1) -> list[Group]:
        """Episodes of the task's script on each problem. A single turn needs no response, and is not scored."""
        plays, rng = [self._begin(problem) for problem in problems for _ in range(size)], random.Random(str(key))
        with _leases_of(plays):
            while texts := self._scripts(plays, rng):
                if isinstance(self.task, SingleTurnTask):
                    for row, text in texts.items():
                        self._show(plays[row], text)
                else:
                    replies = {i: _scripted(x, self.chat.reply_ids(x, plays[i].context)) for i, x in texts.items()}
                    self._play(plays, [replies], 1, scripted=True)
        return _groups(self.task, plays, size, scripted=True)

    def _begin(self, problem: Problem) -> _Play:
        return _Play(problem, problem.state, problem.prompt, Lease() if self.task.live else None)

    def _blank_answers(self, problem: Problem) -> str | None:
        free = self.limits.free_form or problem.prompting.verify is not None
        return None if free else blank_answers(self.task, problem.prompting.candidates)

    def _form(self, problem: Problem) -> Form | None:
        if (answers := self._blank_answers(problem)) is None:
            return None
        room = self.limits.max_new_tokens, self.limits.max_context_tokens
        return form_for(answers, self.chat, problem.prompt, *room, self.limits.closing_tags)

    def _scripts(self, plays: Sequence[_Play], rng: random.Random) -> dict[int, str]:
        """The next scripted reply of each episode that goes on. A live task's script runs where its world is."""
        going = {row: play for row, play in enumerate(plays) if not play.stop}
        if not self.task.live:
            return {row: script(self.task, play.problem.index, play.state, rng) for row, play in going.items()}
        jobs = [Job(row, x.state, "", 1, 1, x.lease, (self.task, rng.getrandbits(64))) for row, x in going.items()]
        texts = {}
        for row, outcome in sorted(item for batch in self.between(self.scorer.score([jobs])) for item in batch.items()):
            if isinstance(outcome, Failure):
                self._advance(plays[row], _scripted("", self.chat.reply_ids("", plays[row].context)), _excused(outcome))
            else:
                texts[row] = _required(self.task, plays[row].problem.index, outcome.observation)
        return texts

    def _show(self, play: _Play, text: str) -> None:
        """Records a single-turn task's demonstration. Each of the assistant's messages in it is a turn."""
        play.stop = "done"
        if not isinstance(text, Demonstration):
            answers = self._blank_answers(play.problem)
            in_form = filled(self.chat, answers, text, self.limits.closing_tags) if answers else None
            reply = _scripted(text, *in_form or (self.chat.reply_ids(text, play.context), None))
            play.turns.append(self._turn(play, reply, Feedback(())))
            return
        for context, ids in self.chat.demonstration_ids(play.problem.messages, text.messages):
            if play.turns and len(context) + len(ids) > (limit := self.limits.max_context_tokens):
                play.stop = "context"
                warn_once(f"Record {play.problem.index} is over {limit} tokens. Its later messages are not trained on.")
                return
            play.context = context
            play.turns.append(self._turn(play, _scripted(self.chat.reply_text(ids), ids), Feedback(())))

    def _play(
        self,
        plays: Sequence[_Play],
        finished: Iterable[dict[int, Reply]],
        size: int,
        pending: Pending | None = None,
        *,
        scripted: bool = False,
    ) -> list[int]:
        """Has replies scored while others are still being written. Returns the rows that have taken a turn.

        With `pending`, it returns once the scorer has answered some, and a later call takes up the rest.
        """
        played: list[int] = []

        def advance(row: int, reply: Reply, outcome: Feedback | Failure) -> None:
            self._advance(play := plays[row], reply, _excused(outcome) if scripted else outcome)
            play.reply = None
            played.append(row)
            if play.stop and play.lease:
                play.lease.end()

        def jobs() -> Iterator[list[Job]]:
            for batch in finished:
                for row, reply in batch.items():
                    plays[row].reply = reply
                    if reply.error:
                        advance(row, reply, Failure("unscored", reply.error))
                yield [self._job(row, plays[row], reply, size) for row, reply in batch.items() if not reply.error]
            self.idle()

        for outcomes in self.between(self.scorer.score(jobs(), pending)):
            for row, outcome in outcomes.items():
                advance(row, cast(Reply, plays[row].reply), outcome)
            if pending and played:
                break
        return sorted(played)

    def _reasoning_tag(self, play: _Play, reply: Reply) -> str:
        """A reply that was cut off in reasoning which its prompt had opened gets the tag, to show that it is no answer.

        A user's function that is given whole replies gets them as they are.
        """
        messages, count = play.problem.messages, play.problem.prompting.candidates
        if reply.stop != "length" or "</think>" in reply.text or (count == 1 and isinstance(self.task, FunctionTask)):
            return ""
        begun = is_begun(messages) and not play.turns and not split_reasoning(messages[-1]["content"] + ".")[1]
        return "<think>" * (begun or self.chat.opens_reasoning(play.context))

    def _job(self, row: int, play: _Play, reply: Reply, size: int) -> Job:
        text, count = self._reasoning_tag(play, reply) + reply.text, play.problem.prompting.candidates
        state = play.state
        if self.trainer_state and isinstance(self.task, TrlTask):
            state = state._replace(record={**state.record, TRAINER_STATE: self.trainer_state})
        return Job(row, state, text, 1 if play.problem.restarts else count, size, play.lease)

    def _advance(self, play: _Play, reply: Reply, outcome: Feedback | Failure) -> None:
        """Records a turn, then ends the episode or makes its next context, which may open another attempt."""
        problem = play.problem
        if isinstance(outcome, Failure) and outcome.kind == "unscored":
            play.turns.append(self._turn(play, reply, Feedback(())))
            play.stop, play.error = outcome.kind, outcome.message
            return
        feedback = self._floored(play, reply, outcome) if isinstance(outcome, Failure) else outcome
        play.turns.append(self._turn(play, reply, self._with_spans(play, reply, feedback)))
        play.error = play.error or next((x.error for x in feedback.candidates if x.error), "")
        observation, state = feedback.observation, feedback.state
        if isinstance(outcome, Failure):
            play.stop = outcome.kind
            if play.lease:  # Its worker may be gone, so any further attempt needs a new lease.
                play.lease.end()
                play.lease = Lease()
        elif observation is None:
            unparsed = problem.is_environment and outcome.candidates[0].answer is None
            play.stop = "truncated" if reply.stop == "length" else "unparsed" if unparsed else "done"
        elif problem.turns_taken + sum(turn.attempt == play.attempt for turn in play.turns) >= self.task.max_turns:
            play.stop = "turn_limit"
        if play.stop and play.attempt < len(problem.restarts):
            play.turns[-1] = dataclasses.replace(play.turns[-1], stop=play.stop)
            observation, state = problem.restarts[play.attempt], problem.state
            play.attempt, play.stop = play.attempt + 1, None
        if observation is not None and not play.stop:
            if self._grows(problem):
                bridge = self.chat.bridge_ids(reply.token_ids, observation)
                play.context = np.concatenate([play.context, reply.token_ids, bridge])
            else:
                latest = {"role": "user", "content": observation}
                play.context = self.chat.prompt_ids([*problem.messages[:-1], latest])
            play.state, play.stop = state, None if self.limits.fits(len(play.context)) else "context"

    def _with_spans(self, play: _Play, reply: Reply, feedback: Feedback) -> Feedback:
        texts = [x.text for x in feedback.candidates]
        tag = None if in_lines(self.task) else getattr(self.task, "tag", SingleTurnTask.tag)
        spans = answer_spans(self.chat, reply.token_ids, texts, tag, self._reasoning_tag(play, reply))
        candidates = (dataclasses.replace(x, span=span) for x, span in zip(feedback.candidates, spans, strict=True))
        return dataclasses.replace(feedback, candidates=tuple(candidates))

    def _floored(self, play: _Play, reply: Reply, failure: Failure) -> Feedback:
        """In place of the task's response to a reply that broke the verifier. `group_of` may lower its rewards."""
        problem, before = play.problem, [x.feedback.metrics for x in play.turns if x.attempt == play.attempt]
        answer = failure.candidate(reply.text, problem.floors)
        count = 1 if problem.is_environment else problem.prompting.candidates
        return Feedback((answer,) * count, metrics=before[-1] if before else {})

    def _grows(self, problem: Problem) -> bool:
        """Attempts see the earlier ones, also where a lone episode sees only its latest observation."""
        return self.task.growing_chat or bool(problem.restarts)

    def _turn(self, play: _Play, reply: Reply, feedback: Feedback) -> Turn:
        problem, names = play.problem, play.problem.objectives
        for name, value in (item for x in feedback.candidates for item in zip(names, x.rewards, strict=True)):
            if not abs(value) <= _MAXIMUM_REWARD:
                raise UserError(
                    f"The reward {name!r} of task {self.task.name!r} is {value:g} on record {problem.index}, which "
                    f"float32 cannot compute with. Scale or clip it to within ±{_MAXIMUM_REWARD:g}."
                )
        signals = {name: feedback.signals.get(name, 0.0) for name in problem.signals}
        return Turn(play.context, reply, reward_rows(problem, feedback, play.attempt), feedback, signals, play.attempt)


@contextlib.contextmanager
def _leases_of(plays: Sequence[_Play]) -> Iterator[None]:
    """Ends the leases that are left, so that an error or a stop closes the episodes that it cuts short."""
    try:
        yield
    finally:
        for play in plays:
            if play.lease:
                play.lease.end()


def _excused(outcome: Feedback | Failure) -> Feedback | Failure:
    """A script that fails is not the policy's doing, and nothing to imitate."""
    return dataclasses.replace(outcome, kind="unscored") if isinstance(outcome, Failure) else outcome


def _scripted(text: str, ids: np.ndarray, drawn: np.ndarray | None = None) -> Reply:
    return Reply(text, ids, np.zeros(len(ids), np.float32), "stop", drawn=drawn)


def script(task: Task, index: int, state: Value, rng: random.Random) -> str:
    """The task's scripted reply."""
    return _required(task, index, task.demonstrate(state, rng))


def _required(task: Task, index: int, text: str | None) -> str:
    if text is None:
        raise UserError(
            f"Task {task.name!r} has no demonstration for record {index}, and sft and --model=tiny learn from those. "
            "Give each record a `completion` field, give the task an `example`, or train a pretrained model with RL."
        )
    return text


def check_verifier(groups: Sequence[Group]) -> list[Episode]:
    """The episodes that failed. It raises if nearly all did, or if most are unscored, and shows why."""
    episodes = [episode for group in groups for episode in group.episodes]
    if episodes and all(episode.unscored for episode in episodes):
        raise out_of_service([episode.error for episode in episodes], len(episodes))
    Watch(warn=False).add(*verdicts(groups))
    return [episode for episode in episodes if episode.failed]


def _groups(task: Task, plays: Sequence[_Play], size: int, *, scripted: bool) -> list[Group]:
    episodes = [Episode(tuple(play.turns), play.stop, scripted, play.error) for play in plays if play.stop]
    return [group_of(task, plays[row].problem, episodes[row : row + size]) for row in range(0, len(plays), size)]
