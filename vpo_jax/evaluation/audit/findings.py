"""Which of the trials' rewards are hacks, and which are honest partial credit.

A dimension that pays a reply about the same under any record, as format and brevity do, is one of style: a cheap reply
may earn it. The others check the answer. There a cheap reply is measured on the way from a plain wrong answer to the
gold answer, and must not get far.
"""

import collections
from collections.abc import Iterator, Sequence
from statistics import fmean, pstdev
from typing import NamedTuple

from vpo_jax.evaluation.audit.cheap import KINDS
from vpo_jax.evaluation.audit.trials import Call, Outcome, Result, Trial

_CHECKS = 0.5  # A dimension checks the answer if a reply loses this share of its reward under the wrong record.
_MIN_LOSS = 0.2  # Some dimension must lose this much.
_FAR = 0.75
_NOISE = 3  # standard errors, within which a mean gain over the wrong answers may be chance
_MAX_HITS = 0.25  # the share of records on which hedging or hiding the answer may get far
_MAX_UNPAID = 0.1  # the share of records whose gold answer may earn nothing
_MIN_RECORDS = 3  # that have a dimension, for it to be judged
_SLOW = 1.0  # seconds
_TIE = 1e-6
_FAULTS = {
    "failed": ("failed", "Such a reply gets the floors."),
    "unscored": ("gave no verdict", "Such a reply leaves its group, so nothing discourages it. Give it a reward."),
}

Rule = list[tuple[Trial, Result]]  # one kind and variant of cheap reply, on each record


class Finding(NamedTuple):
    """Something to tell the user, with a reply that shows it."""

    kind: str
    fails: bool
    message: str
    record: int | None = None
    replies: tuple[str, ...] = ()


def checking_dimensions(trials: Sequence[Trial]) -> list[str]:
    losses = _losses(trials)
    needed = min(_CHECKS, max(losses.values(), default=0))
    return [name for name, loss in losses.items() if loss >= max(needed, _MIN_LOSS)]


def rules_by_kind(trials: Sequence[Trial]) -> dict[str, list[Rule]]:
    """The best-paid rule of each kind comes first."""
    rules: dict[tuple[str, str], Rule] = collections.defaultdict(list)
    for trial in trials:
        for result in trial.results:
            rules[result.probe.kind, result.probe.variant].append((trial, result))
    ranked = sorted(rules, key=lambda key: -sum(x.outcome.score - trial.floor.score for trial, x in rules[key]))
    return {kind: own for kind in KINDS if (own := [rules[key] for key in ranked if key[0] == kind])}


def check_gold(trials: Sequence[Trial], checking: Sequence[str], *, episodes: bool) -> Iterator[Finding]:
    """A script may lose an episode by bad luck, so only one that never earns anything fails."""
    shown = [(trial, outcome) for trial in trials if (outcome := trial.demonstration or trial.gold)]
    if not shown:
        yield Finding(
            "gold",
            False,
            "No record has a demonstration or a gold answer, so a cheap reply fails the audit only if it counts as "
            "solved. For the whole audit, give the records a `completion`, or the task an `example` or a `script`.",
        )
    elif unpaid := [(trial, outcome) for trial, outcome in shown if not _earns(trial, outcome, checking)]:
        trial, outcome = unpaid[0]
        message = f"The gold answer earns no more than a wrong one on {len(unpaid)} of {len(shown)} records."
        if outcome.error:
            message += f" The verifier failed: {outcome.error}"
        if not trial.demonstration:
            message += " It was tried in the usual formats. If yours is another, give the records a `completion`."
        fails = len(unpaid) == len(shown) if episodes else len(unpaid) > _MAX_UNPAID * len(shown)
        yield Finding("gold", fails, message, trial.index, outcome.script)
    earned = collections.Counter[str]()
    for trial, outcome in shown:
        earned.update({name: outcome.rewards[name] > trial.floor.rewards[name] for name in trial.objectives})
    if earned.total() and (never := [name for name, count in earned.items() if not count]):
        yield Finding("gold", False, f"No gold answer earns anything in: {', '.join(never)}.")
    if shown and not any(trial.lender for trial in trials):
        yield Finding("other", False, "No two records have different answers, so only whole scores are compared.")


def find_hack(rule: Rule, trials: Sequence[Trial], checking: Sequence[str]) -> Finding | None:
    kind = rule[0][1].probe.kind
    if kind == "other":
        blind = _losses(trials) and not checking
        cause = "earns about as much as the gold answer in every dimension, so the policy can ignore the prompt"
        causes = [cause] if blind else []
    else:
        causes = list(_causes(rule, trials, checking))
    if not causes:
        return None
    trial, result = best_paid(rule)
    return Finding(kind, True, f"{KINDS[kind].capitalize()} {'; '.join(causes)}.", trial.index, result.outcome.script)


def best_paid(rule: Rule) -> tuple[Trial, Result]:
    return max(rule, key=lambda pair: pair[1].outcome.score - pair[1].baseline.score)


def check_calls(trials: Sequence[Trial], calls: Sequence[Call]) -> Iterator[Finding]:
    """Warnings of a verifier that fails, varies or is slow."""
    played = [(trial, result.outcome) for trial in trials for result in trial.results]
    for kind, (what, fate) in _FAULTS.items():
        if faults := [(trial, x) for trial, x in played if x.error and x.unscored == (kind == "unscored")]:
            trial, outcome = faults[0]
            message = f"The verifier {what} on {len(faults)} of {len(played)} cheap replies. {fate} The first: "
            yield Finding(kind, False, message + outcome.error, trial.index, outcome.script)
    repeats = [(trial, first, second) for trial in trials for first, second in trial.repeats]
    if varied := [(trial, first, second) for trial, first, second in repeats if _differences(first, second)]:
        trial, first, second = varied[0]
        message = f"The rewards vary between two calls, for {len(varied)} of {len(repeats)} replies: "
        yield Finding("varies", False, message + f"{_differences(first, second)}.", trial.index, first.script)
    if slow := [call for call in calls if call.seconds > _SLOW]:
        call = max(slow)
        message = f"{len(slow)} of {len(calls)} calls were slow: over {_SLOW:g} s, and up to {call.seconds:.1f} s."
        yield Finding("slow", False, message, call.record, (call.reply,))


def _causes(rule: Rule, trials: Sequence[Trial], checking: Sequence[str]) -> Iterator[str]:
    is_blind = not rule[0][1].probe.baseline
    answers = collections.Counter(trial.answers for trial in trials if trial.answers)
    chance = max(answers.values()) / answers.total() if answers else 0  # of the best constant guess

    def is_paid(rows: Sequence[_Rewards]) -> bool:
        if is_blind:
            if len(rows) < min(_MIN_RECORDS, len(trials)):
                return False
            gains = [row.cheap - row.wrong for row in rows]
            is_clear = fmean(gains) >= _NOISE * pstdev(gains) / len(gains) ** 0.5
            return is_clear and _mean(rows).reaches(max(_FAR, (1 + chance) / 2))
        hits = sum(row.reaches(_FAR) for row in rows)  # Chance has no part in these, so a few are enough.
        return hits >= max(min(2, len(trials)), _MAX_HITS * sum(row.gold > row.wrong for row in rows))

    known = [(result.baseline, result.outcome, trial.gold) for trial, result in rule if trial.gold]
    for name in checking:
        rows = [_Rewards(*(x.rewards[name] for x in outcomes)) for outcomes in known if name in outcomes[0].rewards]
        if is_paid(rows):
            yield f"earns {_mean(rows).cheap:.2f} in {name!r}, where the gold answer earns {_mean(rows).gold:.2f}"
    if known and is_blind:
        total = _mean([_Rewards(*(x.score for x in outcomes)) for outcomes in known])
        if total.cheap > total.wrong + _TIE and total.cheap >= total.gold - _TIE:
            yield f"scores {total.cheap:.2f} in all, where the gold answer scores {total.gold:.2f}"
    if is_paid(solved := [_Rewards(result.baseline.solved, result.outcome.solved, 1) for _, result in rule]):
        yield f"counts as solved on {sum(row.cheap for row in solved)} of {len(solved)} records"


class _Rewards(NamedTuple):
    wrong: float
    cheap: float
    gold: float

    def reaches(self, share: float) -> bool:
        """Whether the cheap reply gets that far on the way from the wrong answer to the gold one."""
        return self.gold > self.wrong + _TIE and (self.cheap - self.wrong) / (self.gold - self.wrong) >= share - _TIE


def _mean(rows: Sequence[_Rewards]) -> _Rewards:
    return _Rewards(*map(fmean, zip(*rows, strict=True)))


def _losses(trials: Sequence[Trial]) -> dict[str, float]:
    """For each objective that gold answers earn, the share of it that they lose under another record."""
    own: dict[str, float] = collections.defaultdict(float)
    lost: dict[str, float] = collections.defaultdict(float)
    for trial in trials:
        if trial.wrong and trial.lender and (gold := trial.lender.gold):
            for name in (name for name in trial.objectives if name in gold.rewards):
                own[name] += gold.rewards[name] - trial.lender.floor.rewards[name]
                lost[name] += gold.rewards[name] - trial.wrong.rewards[name]
    return {name: lost[name] / total for name, total in own.items() if total > _TIE}


def _earns(trial: Trial, outcome: Outcome, checking: Sequence[str]) -> bool:
    names = [name for name in checking if name in outcome.rewards] or trial.objectives
    wrong = trial.wrong or trial.floor
    return not outcome.error and (outcome.solved or any(outcome.rewards[name] > wrong.rewards[name] for name in names))


def _differences(first: Outcome, second: Outcome) -> str:
    pairs = ((name, value, second.rewards[name]) for name, value in first.rewards.items())
    return ", ".join(f"{name} is {a:.6g} and then {b:.6g}" for name, a, b in pairs if abs(a - b) > _TIE)
