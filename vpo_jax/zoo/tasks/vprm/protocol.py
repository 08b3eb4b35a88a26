"""A protocol: ordered steps, each with its labels, and a first-match decision tree from the labels to a verdict."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence

Cases = Mapping[int, frozenset[str]]  # every combination of these labels, by step number from 0


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    question: str
    labels: tuple[str, ...]
    wording: Mapping[str, Sequence[str]]  # by label, how a synthetic text may say it; "" says nothing


@dataclasses.dataclass(frozen=True)
class Rule:
    when: Cases  # a step that it leaves out may have any label
    verdict: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Protocol:
    name: str
    question: str
    answer_key: str
    verdicts: tuple[str, ...]
    aliases: Mapping[str, str]  # other spellings of labels and verdicts
    steps: tuple[Step, ...] = ()
    rules: tuple[Rule, ...] = ()  # none, or enough for every case
    fillers: tuple[str, ...] = ()  # for synthetic texts: sentences that bear on no step
    asides: tuple[str, ...] = ()  # and frames, around "{}", that make a sentence about something else
    checksum: str = ""

    def choose(self, written: str | None, choices: Collection[str]) -> str | None:
        """The choice that `written` spells, or stands for."""
        spelled = canonical(written or "")
        by_spelling = {canonical(choice): choice for choice in choices}
        return by_spelling.get(spelled) or by_spelling.get(self.aliases.get(spelled, ""))

    def cases(self, labels: Sequence[str | None] = ()) -> Cases:
        """All the cases that agree with the labels. None, or a missing one, is unknown."""
        known = {i: frozenset([label]) for i, label in enumerate(labels) if label is not None}
        return {i: frozenset(step.labels) for i, step in enumerate(self.steps)} | known

    def decide(self, labels: Sequence[str | None]) -> str | None:
        """The tree's verdict, or None if there is no tree or the verdict hangs on an unknown label."""
        cases, verdicts = self.cases(labels), set()
        for i, rule in enumerate(self.rules):
            if rule.verdict not in verdicts and self.reaches(i, cases):
                verdicts.add(rule.verdict)
            if _covers(rule, cases):
                break
        return verdicts.pop() if len(verdicts) == 1 else None

    def reaches(self, index: int, cases: Cases) -> bool:
        """Whether a rule is the first to match any of the cases."""
        matched = {i: labels & self.rules[index].when.get(i, labels) for i, labels in cases.items()}
        return all(matched.values()) and unmatched(matched, self.rules[:index]) is not None


def canonical(text: str) -> str:
    """The spelling by which names and labels compare: "**Not reported.**" is "not_reported"."""
    return re.sub(r"[\W_]+", "_", text.casefold()).strip("_")


def unmatched(cases: Cases, rules: Sequence[Rule]) -> Cases | None:
    """Some of the cases that no rule matches, if there are any. It splits sets of labels, and lists no cases."""
    rules = [rule for rule in rules if all(cases[i] & labels for i, labels in rule.when.items())]
    if not rules:
        return cases
    if any(_covers(rule, cases) for rule in rules):
        return None
    for i, labels in rules[0].when.items():
        if (others := cases[i] - labels) and (found := unmatched({**cases, i: others}, rules[1:])):
            return found
        cases = {**cases, i: cases[i] & labels}
    return None


def _covers(rule: Rule, cases: Cases) -> bool:
    return all(cases[i] <= labels for i, labels in rule.when.items())
