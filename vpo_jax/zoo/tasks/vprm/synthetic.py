"""Synthetic reports with known step labels, put together from a protocol's own wording."""

import random
from collections.abc import Sequence

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import in_split
from vpo_jax.types import Record, Split
from vpo_jax.zoo.tasks.vprm.cases import make_case
from vpo_jax.zoo.tasks.vprm.protocol import Protocol

_MAX_DRAWS = 1000
_SILENCE = "The report does not say."


def can_generate(protocol: Protocol) -> bool:
    return bool(protocol.rules) and all(step.wording for step in protocol.steps)


def synthetic_reports(protocols: Sequence[Protocol], split: Split, count: int, *, small: bool) -> list[Record]:
    """Domains and verdicts are equally likely. A report's hash decides its split, so the splits share none."""
    rng = random.Random(f"synthetic reports {split}")
    return [_draw_in_split(rng.choice(protocols), split, rng, small) for _ in range(count)]


def _draw_in_split(protocol: Protocol, split: Split, rng: random.Random, small: bool) -> Record:
    for _ in range(_MAX_DRAWS):
        labels, verdict = _draw_labels(protocol, rng)
        evidence = [rng.choice(step.wording[label]) for step, label in zip(protocol.steps, labels, strict=True)]
        sentences = [sentence for sentence in (*evidence, *_distractors(protocol, labels, rng, small)) if sentence]
        # Hashed in sorted order: a test report is no mere reshuffle of a training one.
        if sentences and in_split("\n".join(sorted(sentences)), split):
            rng.shuffle(sentences)
            if small:
                return make_case(protocol, " . ".join(sentences), verdict, labels)
            text = " ".join(["Synthetic report.", *map(_sentence, sentences)])
            return make_case(protocol, text, verdict, labels, notes=[_sentence(x or _SILENCE) for x in evidence])
    raise UserError(f"The protocol {protocol.name!r} words too few texts for a {split} split. Add wording or fillers.")


def _draw_labels(protocol: Protocol, rng: random.Random) -> tuple[list[str], str]:
    """Labels within a random rule for a random verdict, again while an earlier rule overrules it."""
    wanted = rng.choice(sorted({rule.verdict for rule in protocol.rules}))
    rules = [rule for rule in protocol.rules if rule.verdict == wanted]
    for _ in range(_MAX_DRAWS):
        when = rng.choice(rules).when
        labels = [rng.choice(sorted(when.get(i, step.labels))) for i, step in enumerate(protocol.steps)]
        if (verdict := protocol.decide(labels)) == wanted:
            break
    return labels, str(verdict)


def _distractors(protocol: Protocol, labels: Sequence[str], rng: random.Random, small: bool) -> list[str]:
    """Fillers, and asides, which word a label that does not hold here and say it of something else."""
    fillers, asides = (rng.randint(0, 1), rng.randint(0, 1)) if small else (rng.randint(2, 5), rng.randint(0, 2))
    misleading = [
        sentence
        for step, label in zip(protocol.steps, labels, strict=True)
        for other in step.labels
        for sentence in step.wording[other]
        if other != label and sentence and protocol.asides
    ]
    framed = [
        rng.choice(protocol.asides).replace("{}", x) for x in rng.sample(misleading, min(asides, len(misleading)))
    ]
    return [*rng.sample(protocol.fillers, min(fillers, len(protocol.fillers))), *framed]


def _sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:].removesuffix('.')}."
