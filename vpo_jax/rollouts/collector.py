"""Plays problems to their ends, turn by turn, with all live episodes in one batch."""

import dataclasses
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.episodes import Episode, Group, Problem, Stop, Turn
from vpo_jax.rollouts.judge import Judge, Verdict
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.padding import power_of_two
from vpo_jax.sampling.sampler import Conversations, Reply, Sampler
from vpo_jax.tasks.base import Task
from vpo_jax.types import Feedback
from vpo_jax.verify.pool import Failure

Key = tuple[int, ...]  # (seed, purpose, step, ...): all randomness derives from it and an episode's row


@dataclasses.dataclass
class _Play:
    """An episode under way."""

    row: int  # problem × G + rollout
    problem: Problem
    state: Any
    context: np.ndarray
    turns: list[Turn] = dataclasses.field(default_factory=list)
    result: Episode | None = None


_Speaker = Callable[[list[_Play], int], list[tuple[Reply, Verdict]]]


@dataclasses.dataclass(frozen=True)
class Collector:
    task: Task
    chat: Chat
    sampler: Sampler
    judge: Judge
    context_limit: int  # tokens of a context and its reply together

    def sample(self, policy: Policy, problems: Sequence[Problem], group: int, key: Key, batch: int = 0) -> list[Group]:
        """`group` episodes of the policy on each problem. Fewer problems than `batch` reuse its compiled shapes."""
        plays = _open(problems, group)
        prompts = [problem.prompt for problem in problems]

        def seeds(turn: int) -> np.ndarray:
            return np.random.SeedSequence([*key, turn]).generate_state(2 * len(plays)).reshape(-1, 2)

        def afresh(live: list[_Play], turn: int) -> list[tuple[Reply, Verdict]]:
            if turn == 0:
                groups = self.sampler(policy, prompts, seeds(0).reshape(-1, group, 2), batch)
            else:
                rows, padded = [play.row for play in live], live_batch(len(live), len(plays))
                groups = self.sampler(policy, [play.context for play in live], seeds(turn)[rows, None], padded)
            return self._judged(live, [reply for replies in groups for reply in replies])

        def growing(chosen: list[int], size: int) -> None:
            conversations = Conversations(self.sampler, policy, [prompts[i] for i in chosen], size, group)
            slots = {i * group + g: place * group + g for place, i in enumerate(chosen) for g in range(group)}

            def speak(live: list[_Play], turn: int) -> list[tuple[Reply, Verdict]]:
                if turn:
                    conversations.listen({slots[play.row]: _heard(play) for play in live})
                drawn = seeds(turn)
                replies = conversations.reply({slots[play.row]: drawn[play.row] for play in live}, only=False)
                return self._judged(live, list(replies.values()))

            self._play([plays[row] for row in slots], speak)

        if self.task.growing_chat:
            likely = min(self.context_limit, self.task.max_turns * (2 * self.sampler.max_new_tokens + 16))
            size, batches = self.sampler.batches(policy, prompts, group * likely, batch)
            for chosen in batches:
                growing(chosen, size)
        else:
            self._play(plays, afresh)
        return _close(problems, plays)

    def demonstrate(self, problems: Sequence[Problem], key: Key) -> list[Group]:
        """One episode of the task's script on each problem."""
        rng = random.Random(str(key))

        def speak(live: list[_Play], turn: int) -> list[tuple[Reply, Verdict]]:
            texts = [script(self.task, play.problem.index, play.state, rng) for play in live]
            verdicts = self.judge.scripted([play.state for play in live], texts, _shape(live))
            return [(Reply(self.chat.reply_ids(verdict.text), None), verdict) for verdict in verdicts]

        plays = _open(problems, 1)
        self._play(plays, speak)
        return _close(problems, plays)

    def _play(self, live: list[_Play], speak: _Speaker) -> None:
        turn = 0
        while live:
            for play, (reply, verdict) in zip(live, speak(live, turn), strict=True):
                self._advance(play, reply, verdict)
            live, turn = [play for play in live if play.result is None], turn + 1

    def _judged(self, live: list[_Play], replies: list[Reply]) -> list[tuple[Reply, Verdict]]:
        verdicts = self.judge([play.state for play in live], [reply.tokens for reply in replies], _shape(live))
        return list(zip(replies, verdicts, strict=True))

    def _advance(self, play: _Play, reply: Reply, verdict: Verdict) -> None:
        """Records a turn, then ends the episode or makes its next context."""
        outcome, problem = verdict.outcome, play.problem
        rewards = verdict.rewards[: problem.prompting.candidates, : len(problem.dimensions)]
        if isinstance(outcome, Failure):
            play.turns.append(Turn(play.context, reply, verdict.text, rewards, Feedback(())))
            play.result = Episode(tuple(play.turns), outcome.kind, outcome.message)
            return
        observation, play.state = outcome.observation, outcome.state
        play.turns.append(Turn(play.context, reply, verdict.text, rewards, outcome))
        stop: Stop
        if observation is None:
            stop = "done" if reply.tokens[-1] in self.chat.stop_ids else "truncated"
            if stop == "done" and problem.is_environment and outcome.candidates[0].answer is None:
                stop = "unparsed"
        elif problem.turns_taken + len(play.turns) >= self.task.max_turns:
            stop = "turn_limit"
        else:
            if self.task.growing_chat:
                bridge = self.chat.bridge_ids(reply.tokens, observation)
                play.context = np.concatenate([play.context, reply.tokens, bridge])
            else:
                play.context = self.chat.prompt_ids([*problem.messages[:-1], {"role": "user", "content": observation}])
            if len(play.context) + self.sampler.max_new_tokens <= self.context_limit:
                return
            stop = "context"
        play.result = Episode(tuple(play.turns), stop)


def live_batch(live: int, total: int) -> int:
    """One of a few batch sizes for the episodes that are still going."""
    return max(power_of_two(live), min(total, 32))


def script(task: Task, index: int, state: Any, rng: random.Random) -> str:
    """The task's scripted reply."""
    text = task.demonstrate(state, rng)
    if text is None:
        raise UserError(
            f"Task {task.name!r} has no demonstration for record {index}, and sft and --model=tiny learn from those. "
            "Give each record a `completion` field, give the task an `example`, or train a pretrained model with RL."
        )
    return text


def _open(problems: Sequence[Problem], group: int) -> list[_Play]:
    return [_Play(i * group + g, p, p.state, p.prompt) for i, p in enumerate(problems) for g in range(group)]


def _close(problems: Sequence[Problem], plays: list[_Play]) -> list[Group]:
    episodes = [play.result for play in plays if play.result]
    group = len(plays) // len(problems)
    return [Group(problem, tuple(episodes[i * group : (i + 1) * group])) for i, problem in enumerate(problems)]


def _heard(play: _Play) -> np.ndarray:
    """What a growing chat has gained since its last reply."""
    last = play.turns[-1]
    return play.context[len(last.context) + len(last.reply.tokens) :]


def _shape(plays: list[_Play]) -> tuple[int, int]:
    return max(play.problem.prompting.candidates for play in plays), max(len(play.problem.dimensions) for play in plays)
