"""Records of texts to judge, from a user's rows or from RoBBR's."""

import collections
import re
from collections.abc import Mapping, Sequence

from vpo_jax.data.fields import convert, field, find_key, own_completion, raw_field
from vpo_jax.errors import FieldError
from vpo_jax.types import Record
from vpo_jax.zoo.tasks.vprm.protocol import Protocol, canonical

_KEY_WORDS = {
    "A": "sequence_generation",
    "B": "concealment",
    "C": "blinding_of_participants",
    "D": "blinding_of_outcome",
    "E": "incomplete_outcome_data",
    "F": "selective_(outcome_)?reporting",
}
_ROBBR_CONTEXT = {
    "objective": "The review's objective",
    "PICO": "The trial in brief",
    "bias_definition": "The criteria",
}
_UNLABELLED = ("", "na", "n_a", "not_applicable")


def make_case(protocol: Protocol, text: str, verdict: str, labels: Sequence[str | None], **others: object) -> Record:
    """A prepared record. It holds the protocol's checksum, so that a run does not resume under other rules."""
    case = {"text": text, "domain": protocol.name, "verdict": verdict, "steps": list(labels)}
    return case | {"checksum": protocol.checksum, **others}


def find_protocol(protocols: Sequence[Protocol], domain: str) -> Protocol:
    """The domain's protocol. Without one, a protocol of no steps, with the first one's verdicts."""
    for protocol in protocols:
        if protocol.name == domain:
            return protocol
    like = protocols[0]
    question = f"What is the {like.answer_key} in respect of this: {domain}?"
    return Protocol(
        name=domain, question=question, answer_key=like.answer_key, verdicts=like.verdicts, aliases=like.aliases
    )


def read_case(protocols: Sequence[Protocol], row: Record) -> Record:
    """Checks a row. One with a `full_paper` or a `bias` and no `text` is RoBBR's."""
    has = {name: find_key(row, name) in row for name in ("text", "full_paper", "bias")}
    if not has["text"] and (has["full_paper"] or has["bias"]):
        parts = {"The report": field(row, "full_paper", str)}
        parts |= {title: field(row, name, str, "") for name, title in _ROBBR_CONTEXT.items()}
        text = "\n\n".join(f"{title}:\n{part}" for title, part in parts.items() if part)
        domain, verdict_field = field(row, "bias", str), "label"
    else:
        text, verdict_field = field(row, "text", str), "verdict"
        domain = field(row, "domain", str, protocols[0].name) if len(protocols) == 1 else field(row, "domain", str)
    protocol = find_protocol(protocols, _name_domain(protocols, domain.strip()))
    verdict = _choose(protocol, verdict_field, field(row, verdict_field, str), protocol.verdicts)
    return make_case(protocol, text, verdict, _read_labels(protocols, protocol, row), **own_completion(row))


def describe_gaps(protocols: Sequence[Protocol], cases: Sequence[Record]) -> list[str]:
    """What of the records cannot be scored, or is at odds with its protocol."""
    gaps: dict[str, list[str]] = collections.defaultdict(list)
    for case in cases:
        protocol, labels = find_protocol(protocols, case["domain"]), case["steps"]
        found = {
            "have no protocol, so only the verdict is scored": not protocol.steps,
            "have no step labels, so only step names and the verdict are scored": labels and not any(labels),
            "lack some step labels, which are not scored": any(labels) and not all(labels),
            "have no decision tree, and are left out of coherence and coherent_accuracy": not protocol.rules,
            "have a verdict that the tree does not give for their step labels": (
                any(labels) and protocol.decide(labels) not in (None, case["verdict"])
            ),
        }
        for gap in filter(found.get, found):
            gaps[gap].append(protocol.name)
    return [f"{len(names)} of {len(cases)} records {gap}. Domains: {_some(names)}." for gap, names in gaps.items()]


def _some(names: Sequence[str]) -> str:
    distinct = sorted(set(names))
    return ", ".join(distinct[:12]) + (f" and {len(distinct) - 12} more" if distinct[12:] else "")


def _name_domain(protocols: Sequence[Protocol], written: str) -> str:
    """A protocol's name, in any spelling or by its key words; else the domain as it is written."""
    spelled, names = canonical(written), {canonical(protocol.name): protocol.name for protocol in protocols}
    by_words = (name for name, words in _KEY_WORDS.items() if name in names.values() and re.search(words, spelled))
    return names.get(spelled) or next(by_words, written)


def _read_labels(protocols: Sequence[Protocol], protocol: Protocol, row: Record) -> list[str | None]:
    """From `steps`, as a list or by name; or else from a column for each step."""
    given, names = raw_field(row, "steps"), [step.name for step in protocol.steps]
    if isinstance(given, str):
        given = field(row, "steps", list if given.lstrip().startswith("[") else dict, None)
    places = [f"steps.{name}" for name in names]
    if given is None or given in ([], {}):
        columns = {canonical(str(key)): value for key, value in row.items()}
        values, places = [columns.get(canonical(name)) for name in names], names
    elif not names:
        known = ", ".join(other.name for other in protocols)
        raise FieldError("steps", f"is given, but the domain {protocol.name!r} has no protocol. Use one of: {known}.")
    elif isinstance(given, Mapping):
        # A columnar file gives every row the keys of all domains, with null for the others'.
        filled = {key: value for key, value in given.items() if value is not None}
        by_name = {_choose(protocol, "steps", str(key), names): value for key, value in filled.items()}
        values = [by_name.get(name) for name in names]
    elif len(values := convert(given, list, "steps")) != len(names):
        raise FieldError("steps", f"has {len(values)} labels. Give one, or null, for each of: {', '.join(names)}.")
    labels = []
    for step, place, value in zip(protocol.steps, places, values, strict=True):
        written = "" if value is None else convert(value, str, place)
        blank = canonical(written) in _UNLABELLED and not protocol.choose(written, step.labels)
        labels.append(None if blank else _choose(protocol, place, written, step.labels))
    return labels


def _choose(protocol: Protocol, name: str, written: str, choices: Sequence[str]) -> str:
    if (choice := protocol.choose(written, choices)) is None:
        raise FieldError(name, f"holds {written!r:.60}. In domain {protocol.name}, use one of: {', '.join(choices)}.")
    return choice
