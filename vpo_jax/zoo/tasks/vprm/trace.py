"""A trace as text: named steps with their labels in a `<think>` block, and then a verdict."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from vpo_jax.tasks.parsing import last_element, split_reasoning
from vpo_jax.zoo.tasks.marked import marked_answer
from vpo_jax.zoo.tasks.vprm.protocol import Protocol, canonical

# Markdown may dress either kind of line.
_STEP = re.compile(r"[\s*#_>-]*step\s*\d+[\s*_]*:(.*)", re.IGNORECASE)
_LABEL = re.compile(r"[\s*#_>-]*answer[\s*_]*:(.*)", re.IGNORECASE)


class Trace(NamedTuple):
    """What a text says at each of a protocol's steps. None is missing, or not among the choices."""

    named: Sequence[bool]  # whether the step in that place has the right name
    labels: Sequence[str | None]
    verdict: str | None


def read_trace(protocol: Protocol, text: str) -> Trace:
    """Matches steps by position. An extra or repeated step counts for nothing. Linear in time, and never raises."""
    thought, rest = split_reasoning(text)
    written = _read_steps(thought or "")
    named, labels = [], []
    for i, step in enumerate(protocol.steps):
        name, label = written[i] if i < len(written) else ("", None)
        fresh = not name or name not in (earlier for earlier, _ in written[:i])
        named.append(fresh and name == canonical(step.name))
        labels.append(protocol.choose(label, step.labels) if fresh else None)
    # Where steps stand outside the reasoning, an `Answer:` line is a step's label.
    answer = (last_element(rest, "answer") if _read_steps(rest) else marked_answer(rest)) or ""
    key, colon, value = answer.partition(":")
    keyed = colon and canonical(key) == canonical(protocol.answer_key)
    return Trace(named, labels, protocol.choose(value if keyed else answer, protocol.verdicts))


def write_trace(protocol: Protocol, labels: Sequence[str | None], verdict: str, notes: Sequence[str] = ()) -> str:
    """A step whose label is None has no `Answer:` line. `notes` are the steps' free text."""
    lines = []
    for i, (step, label) in enumerate(zip(protocol.steps, labels, strict=True)):
        lines += [f"Step {i + 1}: {step.name}", *notes[i : i + 1], *([f"Answer: {label}"] if label else [])]
    return "\n".join(["<think>", *lines, "</think>", f"<answer>{protocol.answer_key}: {verdict}</answer>"])


def restore_lines(text: str) -> str:
    """The tiny policy's tokenizer keeps no line breaks."""
    return re.sub(r" (?=(?:Step|Answer)\b)", "\n", text)


def _read_steps(thought: str) -> list[tuple[str, str | None]]:
    """Each step's name, and its last label."""
    steps: list[tuple[str, str | None]] = []
    for line in thought.splitlines():
        if heading := _STEP.match(line):
            steps.append((canonical(heading[1]), None))
        elif steps and (label := _LABEL.match(line)):
            steps[-1] = steps[-1][0], label[1]
    return steps
