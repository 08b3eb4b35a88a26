"""Revision chains: answer, and while the answer is wrong, try again from a fresh prompt with the feedback."""

import dataclasses
from collections.abc import Sequence

from vpo_jax.model.policy import Policy
from vpo_jax.rollouts.collector import Collector, Key, live_batch
from vpo_jax.rollouts.episodes import Episode, Group, Problem
from vpo_jax.rollouts.problems import pose
from vpo_jax.tasks.revision import WRONG
from vpo_jax.types import Attempt, Candidate


def attempt_of(candidate: Candidate) -> Attempt:
    """An answer, with the feedback that it gets if it is wrong: what the public checks found, or a bare "wrong"."""
    review = candidate.review
    return Attempt(candidate.text, review.feedback if review and not review.passed else WRONG, candidate.solved)


def attempts(chain: Episode) -> list[Attempt]:
    return [attempt_of(turn.feedback.candidates[0]) for turn in chain.turns]


def sample_chains(
    collector: Collector, policy: Policy, problems: Sequence[Problem], group: int, key: Key, revisions: int
) -> list[Group]:
    """`group` chains on each problem. A chain has a turn for each answer, and the rewards of its last."""

    def posed(problem: Problem, attempt: Attempt | None) -> Problem:
        prompting = dataclasses.replace(problem.prompting, revise=attempt, review=True)
        return pose(collector.task, collector.chat, problem.index, problem.record, prompting)

    first = collector.sample(policy, [posed(problem, None) for problem in problems], group, key)
    chains = [episode for opened in first for episode in opened.episodes]
    for turn in range(1, revisions + 1):
        live = {}
        for row, chain in enumerate(chains):
            if chain.judged and len(chain.turns) == turn and not (last := attempts(chain)[-1]).solved:
                again = posed(problems[row // group], last)
                if len(again.prompt) + collector.sampler.max_new_tokens <= collector.context_limit:
                    live[row] = again
                else:
                    chains[row] = dataclasses.replace(chain, stop="context")
        if not live:
            break
        revised = collector.sample(policy, list(live.values()), 1, (*key, turn), live_batch(len(live), len(chains)))
        for row, (new,) in zip(live, (answer.episodes for answer in revised), strict=True):
            superseded = [dataclasses.replace(x, rewards=0 * x.rewards) for x in chains[row].turns]
            chains[row] = dataclasses.replace(new, turns=(*superseded, *new.turns))
    return [Group(problem, tuple(chains[i * group : (i + 1) * group])) for i, problem in enumerate(problems)]
