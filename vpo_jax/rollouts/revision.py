"""Revision chains: answer, and while the answer is wrong, try again from a fresh prompt with the feedback."""

import dataclasses
from collections.abc import Sequence

from vpo_jax.rollouts.collector import Collector, Key
from vpo_jax.rollouts.floors import group_of
from vpo_jax.rollouts.problems import pose
from vpo_jax.types import Attempt, Group, Problem


def sample_chains(
    collector: Collector, problems: Sequence[Problem], size: int, key: Key, revisions: int
) -> list[Group]:
    """`size` chains on each problem. A chain has a turn for each answer, and the rewards of its last."""

    def posed(problem: Problem, attempt: Attempt | None) -> Problem:
        prompting = dataclasses.replace(problem.prompting, revise=attempt, review=True)
        return pose(collector.task, collector.chat, problem.index, problem.record, prompting)

    first = collector.sample([posed(problem, None) for problem in problems], size, [key])
    chains = [episode for opened in first for episode in opened.episodes]
    for turn in range(1, revisions + 1):
        live = {}
        for row, chain in enumerate(chains):
            if not chain.unscored and len(chain.turns) == turn and not (last := chain.attempts[-1]).solved:
                if collector.limits.fits(len((again := posed(problems[row // size], last)).prompt)):
                    live[row] = again
                else:
                    chains[row] = dataclasses.replace(chain, stop="context")
        for row, revised in zip(live, collector.sample(list(live.values()), 1, [(*key, turn)]), strict=True):
            superseded = [dataclasses.replace(x, rewards=0 * x.rewards) for x in chains[row].turns]
            (latest,) = revised.episodes
            error = latest.error or chains[row].error
            chains[row] = dataclasses.replace(latest, turns=(*superseded, *latest.turns), error=error)
    return [group_of(collector.task, problem, chains[i * size : (i + 1) * size]) for i, problem in enumerate(problems)]
