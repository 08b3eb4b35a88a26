"""The audit of a task, and its report."""

import dataclasses
import json
import random
import statistics
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from vpo_jax.evaluation.audit import findings
from vpo_jax.evaluation.audit.cheap import KINDS
from vpo_jax.evaluation.audit.findings import Finding
from vpo_jax.evaluation.audit.trials import Outcome, run_trials
from vpo_jax.evaluation.transcript import text_table
from vpo_jax.tasks.base import Task
from vpo_jax.types import Record

_SHOWN = 45  # characters from each end of an example


class Paid(NamedTuple):
    """The mean earnings of one kind of reply, and an example of it."""

    score: float
    solved: float
    rewards: dict[str, float]
    record: int
    replies: tuple[str, ...]
    wrong_score: float | None = None  # what a plain wrong answer scores in its place

    @classmethod
    def of(cls, outcomes: Sequence[Outcome], record: int, example: Outcome) -> "Paid":
        names = dict.fromkeys(name for outcome in outcomes for name in outcome.rewards)
        rewards = {name: statistics.fmean(x.rewards[name] for x in outcomes if name in x.rewards) for name in names}
        score, solved = statistics.fmean(x.score for x in outcomes), statistics.fmean(x.solved for x in outcomes)
        return cls(score, solved, rewards, record, example.script)


@dataclasses.dataclass(frozen=True)
class Audit:
    """What each kind of reply earned, and what is wrong with that."""

    task: str
    records: int
    calls: int
    median_seconds: float
    checking: list[str]  # the dimensions that check the answer
    paid: dict[str, Paid]  # "gold", and each kind of cheap reply
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return not any(finding.fails for finding in self.findings)

    def to_json(self) -> str:
        paid = {kind: x._asdict() for kind, x in self.paid.items()}
        found = [finding._asdict() for finding in self.findings]
        return json.dumps({"format": 1, "passed": self.passed, **vars(self), "paid": paid, "findings": found}, indent=2)

    def __str__(self) -> str:
        columns = self.paid.values()
        names = list(dict.fromkeys(name for paid in columns for name in paid.rewards))
        labels = [
            "(score)",
            "(score of a wrong answer)",
            "(solved)",
            *(name + " *" * (name in self.checking) for name in names),
        ]
        rows: list[Sequence[float | None]] = [*zip(*((x.score, x.wrong_score, x.solved) for x in columns), strict=True)]
        rows += ([paid.rewards.get(name) for paid in columns] for name in names)
        lines = [
            f"Task {self.task}: {self.records} records, {self.calls} calls, {self.median_seconds * 1e3:.1f} ms a call.",
            "",
            text_table(["mean reward", *self.paid], labels, rows),
            *(["* checks the answer. A cheap reply may earn the other dimensions."] if self.checking else []),
            "",
        ]
        for kind, paid in self.paid.items():
            lines += [f"{kind}: {KINDS.get(kind, 'the right answer')}", _example(paid.record, paid.replies)]
        for finding in sorted(self.findings, key=lambda finding: finding.fails):
            label = "Warning" if not finding.fails else "Fault" if finding.kind == "gold" else "Hack"
            lines += ["", textwrap.fill(_printable(f"{label}: {finding.message}"), 120)]
            lines += [] if finding.record is None else [_example(finding.record, finding.replies)]
        verdict = (
            "Passed: no cheap reply is a hack." if self.passed else "Failed: training would learn from these faults."
        )
        return "\n".join([*lines, "", verdict])


def audit(task: Task, records: Sequence[Record], *, prompts: int, seed: int = 0, workers: int | None = None) -> Audit:
    """Tries the verifier on `prompts` of the records, drawn at random."""
    indices = random.Random(seed).sample(range(len(records)), min(prompts, len(records)))
    trials, calls = run_trials(task, records, indices, seed=seed, workers=workers)
    checking, paid = findings.checking_dimensions(trials), {}
    found = list(findings.check_gold(trials, checking, episodes=task.max_turns > 1))
    if golds := [(trial.index, trial.gold) for trial in trials if trial.gold]:
        paid["gold"] = Paid.of([gold for _, gold in golds], *golds[0])
    for kind, rules in findings.rules_by_kind(trials).items():
        hacks = ((rule, hack) for rule in rules if (hack := findings.find_hack(rule, trials, checking)))
        rule, hack = next(hacks, (rules[0], None))
        trial, example = findings.best_paid(rule)
        wrong = None if kind == "other" else statistics.fmean(result.baseline.score for _, result in rule)
        paid[kind] = Paid.of([x.outcome for _, x in rule], trial.index, example.outcome)._replace(wrong_score=wrong)
        found += [hack] if hack else []
    found += findings.check_calls(trials, calls)
    median = statistics.median(call.seconds for call in calls)
    return Audit(task.name, len(trials), len(calls), median, checking, paid, found)


def _example(record: int, replies: Sequence[str]) -> str:
    text, left_out = replies[0], len(replies[0]) - 2 * _SHOWN
    shown = f"{text[:_SHOWN]!r} [{left_out:,} more] {text[-_SHOWN:]!r}" if left_out > 10 else repr(text)
    return f"    record {record}: {shown}" + f", the first of {len(replies)} turns" * (len(replies) > 1)


def _printable(text: str) -> str:
    """An error may quote a record, which must not steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
