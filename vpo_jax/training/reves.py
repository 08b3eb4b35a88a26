"""REVES (arXiv 2606.18910): chains that recover from a wrong answer become single-turn prompts.

An epoch opens by sampling a revision chain on each of its problems. Its steps then mix those problems with the
revision and verification prompts that the chains gave, and sample new answers to all of them.
"""

import logging
import math
import random
import statistics
from collections.abc import Sequence
from typing import Any

from vpo_jax.rollouts.episodes import Group, Problem, check_verifier, sampled_tokens
from vpo_jax.rollouts.revision import attempts, sample_chains
from vpo_jax.training.collection import Collected, Step
from vpo_jax.types import Attempt, Prompting

Row = dict[str, Any]  # a prompt of the augmented set: its kind, its record's index, and the attempt that it shows

_KINDS = "original", "revision", "verification"
_log = logging.getLogger(__name__)


def collect(step: Step) -> Collected:
    config = step.config
    length = config.rebuild_every or math.ceil(len(step.problems) / config.prompts_per_step)
    epoch, place = divmod(step.number - 1, length)
    found = Collected([], [], memory=step.memory) if place else _open_epoch(step, epoch + 1, length)
    rows = mix(found.memory, place, config)
    problems: Any = [_pose(step, row) for row in rows]  # Those that do not fit were left out of the epoch.
    groups = step.collector.sample(step.policy, problems, config.group_size, step.key())
    return found._replace(groups=groups, drawn=groups, figures={**found.figures, **_solved_by_kind(rows, groups)})


def augment(index: int, chain: Sequence[Attempt]) -> list[Row]:
    """A chain y_0 … y_n that ends right gives revisions of y_0 … y_(n−1), and verifications of y_1 … y_n."""
    if not chain[-1].solved:
        return []
    revise = [{"kind": "revision", "attempt": y.text, "feedback": y.feedback} for y in chain[:-1]]
    verify = [{"kind": "verification", "attempt": y.text, "solved": y.solved} for y in chain[1:]]
    return [{"record": index, **row} for row in revise + verify]


def mix(rows: Sequence[Row], place: int, config: Any) -> list[Row]:
    """The prompts of an epoch's step number `place`, from 0. Original prompts stand in for a kind that is missing."""
    originals, revisions, verdicts = ([x for x in rows if x["kind"] == kind] for kind in _KINDS)
    sides = [[row for row in verdicts if row["solved"] == side] for side in (True, False)]
    if config.balance_verdicts and all(sides):
        verdicts = [side[i % len(side)] for i in range(max(map(len, sides))) for side in sides]
    size = config.prompts_per_step
    revised = round(size * config.revision_share) if revisions else 0
    verified = min(round(size * config.verification_share), size - revised) if verdicts else 0
    counts = (originals, size - revised - verified), (revisions, revised), (verdicts, verified)
    return [kind[i % len(kind)] for kind, count in counts for i in range(place * count, (place + 1) * count)]


def _open_epoch(step: Step, epoch: int, length: int) -> Collected:
    config = step.config
    problems = step.problems.take(length * config.prompts_per_step)
    size, chains = config.prompts_per_step * config.group_size, []
    for start in range(0, len(problems), size):
        part = problems[start : start + size]
        chains += sample_chains(step.collector, step.policy, part, 1, step.key(1 + start), config.revisions)
        check_verifier(chains)
    made = [augment(x.problem.index, attempts(x.episodes[0])) for x in chains if x.episodes[0].judged]
    rows = [row for of_chain in made for row in of_chain if _pose(step, row)]
    if not rows:
        _log.warning("No chain recovered in epoch %d, so it trains on the original prompts alone.", epoch)
    random.Random(str(step.key())).shuffle(rows)
    rows += [{"record": problem.index, "kind": "original"} for problem in problems]
    figures = {"recovered": statistics.fmean(map(bool, made))}
    return Collected([], [], sampled_tokens(chains), rows, {f"revisions/epoch-{epoch}.jsonl": rows}, figures)


def _pose(step: Step, row: Row) -> Problem | None:
    prompting = Prompting()
    if row["kind"] == "revision":
        prompting = Prompting(revise=Attempt(row["attempt"], row["feedback"]))
    elif row["kind"] == "verification":
        prompting = Prompting(verify=Attempt(row["attempt"], solved=row["solved"]))
    return step.problems.pose(row["record"], prompting)


def _solved_by_kind(rows: Sequence[Row], groups: Sequence[Group]) -> dict[str, float]:
    solved: dict[str, list[bool]] = {}
    for row, group in zip(rows, groups, strict=True):
        for episode in group.episodes:
            if episode.judged:
                solved.setdefault(f"solved/{row['kind']}", []).append(attempts(episode)[0].solved)
    return {name: statistics.fmean(values) for name, values in solved.items()}
