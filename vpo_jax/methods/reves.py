"""REVES (arXiv 2606.18910): chains that recover from a wrong answer become single-turn prompts.

An epoch opens by sampling a revision chain on each of its problems. Its steps then mix those problems with the
revision and verification prompts that the chains gave, and train on new answers to all of them, by GRPO.
"""

import logging
import math
import random
import statistics
from collections.abc import Sequence

from vpo_jax import Attempt, Group, Problem, Prompting, Record, Setup, Step, UserError, method
from vpo_jax.config.fields import Count, Share
from vpo_jax.methods.grpo import grpo

# A prompt of an epoch is a record of its kind, its problem's index, and the attempt that it shows.
_KINDS = "original", "revision", "verification"


def _collect(
    step: Step,
    *,
    rebuild_every: Count | None = None,
    revision_share: Share = 0.25,
    verification_share: Share = 0.25,
    balance_verdicts: bool = True,
) -> list[Group]:
    """Samples on a mix of the epoch's original, revision and verification prompts.

    Options of REVES:
      rebuild_every: reves samples new chains after this many steps. The default is one pass over the records.
      revision_share: The share of reves's prompts that ask for a revision.
      verification_share: The share of reves's prompts that ask whether an answer is right.
      balance_verdicts: reves shows right and wrong answers equally often for verification.
    """
    size = step.setup.prompts_per_step
    length = rebuild_every or math.ceil(len(step.setup.records) / size)
    epoch, place = divmod(step.number - 1, length)
    if not place:
        step.memory = step.tables[f"revisions/epoch-{epoch + 1}.jsonl"] = _open_epoch(step, epoch + 1, length)
    rows = mix(step.memory, place, size, revision_share, verification_share, balance_verdicts)
    groups = step.sample([problem for row in rows if (problem := _pose(step, row))], revisions=0, draw=0)
    solved: dict[str, list[bool]] = {}
    for row, group in zip(rows, groups, strict=True):  # Prompts that do not fit were left out of the epoch.
        solved.setdefault(row["kind"], []).extend(x.candidates[0].solved for x in group.episodes if not x.unscored)
    step.metrics |= {f"solved/{kind}": statistics.fmean(own) for kind, own in solved.items() if own}
    return groups


def _open_epoch(step: Step, epoch: int, length: int) -> list[Record]:
    setup = step.setup
    problems = step.problems(length * setup.prompts_per_step)
    size, chains = setup.prompts_per_step * setup.group_size, []
    for start in range(0, len(problems), size):
        chains += step.sample(problems[start : start + size], 1, draw=1 + start, measured=False)
    made = [augment(x.problem.index, x.episodes[0].attempts) for x in chains if not x.episodes[0].unscored]
    step.metrics["recovered"] = sum(map(bool, made)) / max(len(made), 1)
    rows = [row for of_chain in made for row in of_chain if _pose(step, row)]
    if not rows:
        message = "No chain recovered in epoch %d, so it trains on the original prompts alone."
        logging.getLogger(__name__).warning(message, epoch)
    random.Random(str((setup.seed, 0, step.number, 0))).shuffle(rows)
    return [*rows, *({"record": problem.index, "kind": "original"} for problem in problems)]


def augment(index: int, chain: Sequence[Attempt]) -> list[Record]:
    """A chain y_0 … y_n that ends right gives revisions of y_0 … y_(n−1), and verifications of y_1 … y_n."""
    revise: list[Record] = [{"kind": "revision", "attempt": y.text, "feedback": y.feedback} for y in chain[:-1]]
    verify: list[Record] = [{"kind": "verification", "attempt": y.text, "solved": y.solved} for y in chain[1:]]
    return [{"record": index, **row} for row in (*revise, *verify) if chain[-1].solved]


def mix(
    rows: Sequence[Record], place: int, size: int, revision_share: float, verification_share: float, balance: bool
) -> list[Record]:
    """The prompts of an epoch's step number `place`, from 0. Original prompts stand in for a kind that is missing."""
    originals, revisions, verdicts = ([x for x in rows if x["kind"] == kind] for kind in _KINDS)
    sides = [[row for row in verdicts if row["solved"] == side] for side in (True, False)]
    if balance and all(sides):
        verdicts = [side[i % len(side)] for i in range(max(map(len, sides))) for side in sides]
    revised = round(size * revision_share) if revisions else 0
    verified = min(round(size * verification_share), size - revised) if verdicts else 0
    counts = (originals, size - revised - verified), (revisions, revised), (verdicts, verified)
    return [kind[i % len(kind)] for kind, count in counts for i in range(place * count, (place + 1) * count)]


def _pose(step: Step, row: Record) -> Problem | None:
    revise = Attempt(row["attempt"], row["feedback"]) if row["kind"] == "revision" else None
    verify = Attempt(row["attempt"], solved=row["solved"]) if row["kind"] == "verification" else None
    return step.pose(row["record"], Prompting(revise=revise, verify=verify))


def _check(setup: Setup, *, revision_share: Share = 0.25, verification_share: Share = 0.25) -> None:
    if revision_share + verification_share > 1:
        raise UserError("revision_share and verification_share add up to more than 1. Lower one of them.")
    if not setup.revisions:
        raise UserError(f"{setup.method} learns from revisions. Make --revisions at least 1.")


reves = method(grpo, collect=_collect, check=_check, defaults={"revisions": 8}, turn_rewards=False)
