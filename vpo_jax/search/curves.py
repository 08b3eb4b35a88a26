"""Success against budget, in one form for every strategy.

No strategy looks at its budget, so a search with a budget of k is the first k tries of a longer one.
"""

import dataclasses
import statistics

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import Summary
from vpo_jax.search.rules import Rule
from vpo_jax.search.searcher import ProblemSearch, Try


def budgets(budget: int) -> list[int]:
    """1, 2, 4, … and the budget itself."""
    return [*(1 << power for power in range((budget - 1).bit_length())), budget]


def measure(search: ProblemSearch, rule: Rule, budget: int, weights: tuple[float, ...]) -> dict[str, float]:
    """One problem's metrics. `weights` are the deployment weights. An unscored try is neither right nor wrong."""
    floor = float(np.dot(weights, search.problem.floors))
    tries = [x for x in search.tries if x.row]
    points = {k: _at(tries[:k], rule, floor) for k in budgets(budget)}
    metrics = {f"{name}@{k}": point[name] for name in points[1] for k, point in points.items()}
    return metrics | {"unparsed": statistics.fmean(bool(x.row and not (x.row.parsed or x.row.failed)) for x in tries)}


def marked_rows(search: ProblemSearch, rule: Rule) -> list[CandidateRow]:
    """The problem's rows of the candidate table."""
    rows = [x.row for x in search.tries if x.row]
    selected, parents = _chosen(search.tries, rule).seen.step, {row.parent for row in rows}
    return [dataclasses.replace(row, selected=row.step == selected, revised=row.step in parents) for row in rows]


def format_curves(summary: Summary) -> str:
    """A plain text table, a budget to a line."""
    names = "solved", "score", "reached", "tokens", "tries"
    lines = [
        f"{'budget':>6}" + "".join(f"{name:>10}" for name in names) + "  solved, 95% interval" * (summary.prompts > 1)
    ]
    for k in (name.removeprefix("solved@") for name in summary.metrics if name.startswith("solved@")):
        cells = (f"{summary.metrics[f'{name}@{k}']:10.{1 if name == 'tokens' else 3}f}" for name in names)
        interval = " to ".join(f"{bound:.3f}" for bound in summary.intervals.get(f"solved@{k}", ()))
        lines.append(f"{k:>6}{''.join(cells)}  {interval}".rstrip())
    return "\n".join([*lines, f"Problems: {summary.prompts}. Unparsed candidates: {summary.metrics['unparsed']:.3f}."])


def _chosen(tries: list[Try], rule: Rule) -> Try:
    step = rule.choose([x.seen for x in tries]).step
    return next(x for x in tries if x.seen.step == step)


def _at(tries: list[Try], rule: Rule, floor: float) -> dict[str, float]:
    row = _chosen(tries, rule).row
    return {
        "solved": float(bool(row and row.solved)),
        "score": row.score if row else floor,
        "reached": float(any(x.row and x.row.solved for x in tries)),
        "tokens": sum(x.tokens for x in tries),
        "tries": len(tries),
    }
