"""The one search loop: ask every live problem's strategy, sample in one batch, judge, and tell."""

import collections
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.pools import rows_of
from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector, Key, live_batch
from vpo_jax.rollouts.episodes import Episode, Group, Problem, check_verifier
from vpo_jax.rollouts.problems import pose
from vpo_jax.search.rules import RULES, Seen, observe
from vpo_jax.search.strategies import Proposal, Strategy
from vpo_jax.types import Attempt, Message, Prompting

_ROLLOUTS_AT_ONCE = 512  # on an `fsdp` shard, between reports of progress
_ANSWERS, _VERDICTS = 2, 3  # in the key of the random draws


@dataclasses.dataclass(frozen=True)
class Try:
    """One candidate: what the search saw of it, and what it is truly worth."""

    seen: Seen
    tokens: float  # its share of its reply, and the model's verdict on it
    row: CandidateRow | None  # None if the verifier failed


@dataclasses.dataclass
class ProblemSearch:
    """The search on one problem."""

    problem: Problem
    strategy: Strategy
    tries: list[Try] = dataclasses.field(default_factory=list)


class Searcher:
    def __init__(self, config: Any, collector: Collector, policy: Policy, advance: Callable[[int], object]) -> None:
        self._config, self._policy, self._advance, self._rule = config, policy, advance, RULES[config.stop]
        distribution = dataclasses.replace(collector.sampler.distribution, confidence=self._rule.needs_confidence)
        sampler = dataclasses.replace(collector.sampler, distribution=distribution)
        self._collector = dataclasses.replace(collector, sampler=sampler)
        self._width = (config.width or config.budget) if config.strategy == "best_of_n" else 1
        self._groups: list[Group] = []
        self.too_long: collections.Counter[str] = collections.Counter()  # prompts that did not fit, by kind

    @property
    def failures(self) -> list[Episode]:
        return [episode for group in self._groups for episode in group.episodes if not episode.judged]

    def search(self, quests: Sequence[ProblemSearch]) -> None:
        """Goes on until each problem's rule has stopped it, or its budget is spent."""
        budget, live, spent = self._config.budget, list(quests), 0
        while live:
            replies = min(self._width, -(-(budget - spent) // self._config.candidates))
            count = min(replies * self._config.candidates, budget - spent)
            most = max(_ROLLOUTS_AT_ONCE // replies, 1) * self._policy.spec.mesh.shape["fsdp"]
            size = -(-len(live) // -(-len(live) // most))
            batch = size if replies > 1 else min(self._batch(size, len(quests)), most)
            for start in range(0, len(live), size):
                self._round(live[start : start + size], replies, count, batch)
            spent += count
            going = [x for x in live if spent < budget and not self._rule.stops([t.seen for t in x.tries])]
            self._advance((len(live) - len(going)) * (budget - spent))
            live = going
            for quest in live:
                quest.strategy.tell([t.seen for t in quest.tries[-count:]])

    def _round(self, quests: Sequence[ProblemSearch], replies: int, count: int, batch: int) -> None:
        """Adds `count` tries to each quest, from `replies` replies."""
        key = (quests[0].problem.index, len(quests[0].tries))
        posed = [self._pose(quest.problem, quest.strategy.ask()) for quest in quests]
        started = time.perf_counter()
        groups = self._sample([problem for problem, _ in posed], replies, (_ANSWERS, *key), batch)
        token_seconds = (time.perf_counter() - started) / sum(x.length for group in groups for x in group.episodes)
        self._groups += groups
        check_verifier(self._groups)
        verdicts = self._verdicts(groups, count, (_VERDICTS, *key)) if self._config.stop == "verdict" else {}
        for quest, (_, parent), group in zip(quests, posed, groups, strict=True):
            rows = {(row.rollout, row.candidate): row for row in rows_of(self._collector, group, token_seconds)}
            for place in range(count):
                rollout, candidate = divmod(place, self._config.candidates)
                verdict = verdicts.get((group.problem.index, place))
                found = group.episodes[rollout], candidate, rows.get((rollout, candidate))
                quest.tries.append(self._try(quest, parent, *found, verdict))
        self._advance(len(quests) * count)

    def _try(
        self,
        quest: ProblemSearch,
        parent: Seen | None,
        episode: Episode,
        place: int,
        row: CandidateRow | None,
        verdict: Episode | None,
    ) -> Try:
        turn, step, problem = episode.turns[0], len(quest.tries), quest.problem
        tokens = episode.length / self._config.candidates + (verdict.length if verdict else 0)
        if row is None:
            return Try(Seen(step, turn.text), tokens, None)
        seen = observe(
            self._config.stop,
            step,
            turn.feedback.candidates[place],
            gain=row.score - float(np.dot(self._collector.task.weights(problem.record), problem.floors)),
            confidence=turn.reply.confidence,
            verdict=verdict.turns[0].feedback.candidates[0].answer if verdict and verdict.judged else None,
        )
        marks = {"rollout": step // self._config.candidates, "step": step, "parent": parent and parent.step}
        return Try(seen, tokens, dataclasses.replace(row, tokens=tokens, **marks))  # type: ignore[arg-type]

    def _pose(self, problem: Problem, proposal: Proposal) -> tuple[Problem, Seen | None]:
        """The prompt for a proposal, and the candidate that it shows. One that does not fit starts afresh."""
        task, chat = self._collector.task, self._collector.chat
        if proposal.messages is not None:
            messages = asking_for(problem.prompting.candidates, task, proposal.messages)
            posed = dataclasses.replace(problem, messages=messages, prompt=chat.prompt_ids(messages))
        elif proposal.parent is not None:
            prompting = dataclasses.replace(
                problem.prompting, revise=Attempt(proposal.parent.text, proposal.parent.feedback)
            )
            posed = pose(task, chat, problem.index, problem.record, prompting)
        else:
            return problem, None
        return (posed, proposal.parent) if self._fits(posed, "revision") else (problem, None)

    def _verdicts(self, groups: Sequence[Group], count: int, key: Key) -> dict[tuple[int, int], Episode]:
        """The model's verdict on each parsed candidate, by its problem's index and its place in the round."""
        asked = {}
        for group in groups:
            problem = group.problem
            for rollout, episode in enumerate(group.episodes):
                for place, x in enumerate(episode.turns[0].feedback.candidates, rollout * problem.prompting.candidates):
                    if x.answer is not None and place < count:
                        prompting = Prompting(verify=Attempt(x.text))  # Whether it is solved is left out.
                        posed = pose(
                            self._collector.task, self._collector.chat, problem.index, problem.record, prompting
                        )
                        if self._fits(posed, "verdict"):
                            asked[problem.index, place] = posed
        if not asked:
            return {}
        answers = self._sample(list(asked.values()), 1, key, self._batch(len(asked), len(groups) * count))
        return {place: group.episodes[0] for place, group in zip(asked, answers, strict=True)}

    def _batch(self, live: int, total: int) -> int:
        """The tiny policy keeps to one size, since padding costs it less than compiling."""
        return live_batch(total if self._collector.task.small else live, total)

    def _sample(self, problems: Sequence[Problem], replies: int, key: Key, batch: int) -> list[Group]:
        return self._collector.sample(self._policy, problems, replies, (self._config.seed, *key), batch)

    def _fits(self, problem: Problem, kind: str) -> bool:
        fits = len(problem.prompt) + self._config.max_new_tokens <= self._collector.context_limit
        self.too_long[kind] += not fits
        return fits


def asking_for(count: int, task: Any, messages: Sequence[Message]) -> list[Message]:
    """Someone else's messages, with the task's request for `count` answers in one reply."""
    if count == 1:
        return list(messages)
    return [*messages[:-1], {**messages[-1], "content": f"{messages[-1]['content']}\n\n{task.ask_for_several(count)}"}]
