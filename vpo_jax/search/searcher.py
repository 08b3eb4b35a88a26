"""The one search loop: ask every live problem's strategy, sample in one batch, score, and tell."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.pools import in_chunks, rows_of
from vpo_jax.evaluation.stopwatch import stopwatch
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.metrics import verdicts
from vpo_jax.rollouts.problems import asking_for, pose
from vpo_jax.search.rules import RULES, Seen, observe
from vpo_jax.search.strategies import Proposal, Strategy
from vpo_jax.types import Attempt, Episode, Group, Problem, Prompting
from vpo_jax.verify.failures import Watch, out_of_service

_ANSWERS, _VERDICTS = 2, 3  # in the key of the random draws


@dataclasses.dataclass(frozen=True)
class Try:
    """One candidate: what the search saw of it, and what it is truly worth."""

    seen: Seen
    tokens: float  # its share of its reply, and the model's verdict on it
    row: CandidateRow | None  # None if it is unscored


@dataclasses.dataclass
class ProblemSearch:
    """The search on one problem."""

    problem: Problem
    strategy: Strategy
    tries: list[Try] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchPlan:
    stop: str  # the rule's name
    budget: int
    width: int  # replies to a problem at a time
    candidates: int  # in a reply
    seed: int


class Searcher:
    def __init__(self, plan: SearchPlan, collector: Collector, advance: Callable[[int], object]) -> None:
        self._plan, self._collector, self._advance = plan, collector, advance
        self._watch = Watch()
        self._outage = ""  # why the first unscored reply had no verdict
        self.too_long: collections.Counter[str] = collections.Counter()  # prompts that did not fit, by kind

    def search(self, searches: Sequence[ProblemSearch]) -> None:
        """Goes on until each problem's rule has stopped it, or its budget is spent."""
        plan, live, spent = self._plan, list(searches), 0
        while live:
            replies = min(plan.width, -(-(plan.budget - spent) // plan.candidates))
            count = min(replies * plan.candidates, plan.budget - spent)
            for chunk in in_chunks(live, replies):
                self._round(chunk, replies, count)
            spent += count
            going = [x for x in live if spent < plan.budget and not RULES[plan.stop].stops([t.seen for t in x.tries])]
            self._advance((len(live) - len(going)) * (plan.budget - spent))
            live = going
            for search in live:
                search.strategy.tell([t.seen for t in search.tries[-count:]])
        if not any(rows := [x.row for search in searches for x in search.tries]):
            raise out_of_service([self._outage] * len(rows), len(rows))

    def _round(self, searches: Sequence[ProblemSearch], replies: int, count: int) -> None:
        """Adds `count` tries to each search, from `replies` replies."""
        posed = [self._pose(search.problem, search.strategy.ask()) for search in searches]
        spent = len(searches[0].tries)
        keys = [(self._plan.seed, _ANSWERS, search.problem.index, spent) for search in searches]
        with stopwatch() as seconds:
            groups = self._collector.sample([problem for problem, _ in posed], replies, keys)
        episodes = [episode for group in groups for episode in group.episodes]
        token_seconds = seconds() / max(sum(x.length for x in episodes), 1)
        self._watch.add(*verdicts(groups))
        self._outage = self._outage or next((x.error for x in episodes if x.unscored), "")
        said = self._verdicts(groups, count, spent) if self._plan.stop == "verdict" else {}
        for search, (_, parent), group in zip(searches, posed, groups, strict=True):
            rows = {(row.rollout, row.candidate): row for row in rows_of(self._collector.task, group, token_seconds)}
            for position in range(count):
                rollout, candidate = divmod(position, self._plan.candidates)
                verdict = said.get((group.problem.index, position))
                found = group.episodes[rollout], candidate, rows.get((rollout, candidate))
                search.tries.append(self._try(search, parent, *found, verdict))
            self._lower_failures(search)
        self._advance(len(searches) * count)

    def _lower_failures(self, search: ProblemSearch) -> None:
        """A problem's tries are one group, so one that broke the verifier is worth no more than any other."""
        rows = [x.row for x in search.tries if x.row]
        if not any(row.failed for row in rows):
            return
        rewards = {name: min(row.rewards[name] for row in rows) for name in rows[0].rewards}
        score = float(np.dot(self._collector.task.weights(search.problem.record), list(rewards.values())))
        for step, x in enumerate(search.tries):
            if x.row and x.row.failed:
                lowered = dataclasses.replace(x.row, rewards=rewards, score=score)
                search.tries[step] = dataclasses.replace(x, row=lowered)

    def _try(
        self,
        search: ProblemSearch,
        parent: Seen | None,
        episode: Episode,
        position: int,
        row: CandidateRow | None,
        verdict: Episode | None,
    ) -> Try:
        turn, step, problem = episode.turns[0], len(search.tries), search.problem
        tokens = episode.length / self._plan.candidates + (verdict.length if verdict else 0)
        if row is None:
            return Try(Seen(step, turn.reply.text), tokens, None)
        seen = observe(
            self._plan.stop,
            step,
            turn.feedback.candidates[position],
            gain=row.score - float(np.dot(self._collector.task.weights(problem.record), problem.floors)),
            confidence=turn.reply.confidence,
            verdict=verdict.candidates[0].answer if verdict and verdict.candidates else None,
        )
        rollout, above = step // self._plan.candidates, parent.step if parent else None
        return Try(seen, tokens, dataclasses.replace(row, tokens=tokens, rollout=rollout, step=step, parent=above))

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

    def _verdicts(self, groups: Sequence[Group], count: int, spent: int) -> dict[tuple[int, int], Episode]:
        """The model's verdict on each parsed candidate, by its problem's index and its position in the round."""
        task, chat, asked = self._collector.task, self._collector.chat, {}
        for group in groups:
            problem = group.problem
            for rollout, episode in enumerate(group.episodes):
                for position, x in enumerate(episode.candidates, rollout * problem.prompting.candidates):
                    if x.answer is not None and position < count:
                        prompting = Prompting(verify=Attempt(x.text))  # Whether it is solved is left out.
                        posed = pose(task, chat, problem.index, problem.record, prompting)
                        if self._fits(posed, "verdict"):
                            asked[problem.index, position] = posed
        keys = [(self._plan.seed, _VERDICTS, index, spent + position) for index, position in asked]
        answers = self._collector.sample(list(asked.values()), 1, keys)
        return {position: group.episodes[0] for position, group in zip(asked, answers, strict=True)}

    def _fits(self, problem: Problem, kind: str) -> bool:
        fits = self._collector.limits.fits(len(problem.prompt))
        self.too_long[kind] += not fits
        return fits
