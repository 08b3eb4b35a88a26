"""Answers, episodes and tables as plain text, for pages and for printing."""

import collections
from collections.abc import Iterable, Mapping, Sequence

from vpo_jax.types import Record

ALERT = "⚠"  # in the label of a turn that broke a rule

Passages = list[tuple[str, str]]  # (label, text)


def transcript(turns: Sequence[Record]) -> Passages:
    """An episode, each turn with its rewards and the rules that it broke."""
    passages, taken = [], collections.Counter[int | None]()
    for turn in turns:
        taken[attempt := turn.get("attempt")] += 1
        when = f"attempt {attempt}, " * bool(attempt) + f"turn {taken[attempt]}"
        marks = [f"{name} {value:g}" for name, value in turn["rewards"].items() if value and name != "violations"]
        marks += [f"{ALERT} broke: {name}" for name in turn["violations"]]
        passages.append((f"{when}, sees", str(turn["observation"])))
        passages.append((f"{when}, writes: {', '.join(marks) or 'no reward'}", str(turn["reply"])))
    return passages


def marked_answer(text: str, rewards: Mapping[str, float]) -> Passages:
    earned = ", ".join(f"{name} {value:.3g}" for name, value in rewards.items() if value)
    return [(f"writes: {earned or 'no reward'}", text)]


def text_table(heading: Sequence[str], labels: Iterable[str], rows: Iterable[Sequence[float | str | None]]) -> str:
    """Aligned columns, for a terminal."""
    cells = [heading]
    for label, row in zip(labels, rows, strict=True):
        cells.append([label, *("-" if x is None else x if isinstance(x, str) else f"{x:.3f}" for x in row)])
    first, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    return "\n".join("  ".join([label.ljust(first), *map(str.rjust, rest, widths)]).rstrip() for label, *rest in cells)
