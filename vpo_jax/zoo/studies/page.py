"""A study's page: its results, its training curves, and one episode of each policy."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow, passages
from vpo_jax.evaluation.curves import PROMPT_BAND, STEP_BAND, step_panels
from vpo_jax.evaluation.metrics import Estimates, curve_ks, paired_differences, summarize
from vpo_jax.evaluation.page import Block, Excerpt, Table, write_page
from vpo_jax.evaluation.sections import PAIRED, cell, cost_panel, curve_blocks, k_panel, union
from vpo_jax.zoo.studies.study import Findings

_BASELINES = "grpo", "outcome", "base"  # A study's is the first of these that it has.


def write_study_page(
    path: Path,
    found: Findings,
    *,
    curves: Sequence[str],
    pictures: Sequence[Block] = (),
    problem: Sequence[Block] = (),
    baseline: str | None = None,
) -> None:
    """Draws the logged metrics `curves`. `pictures` follow the results, and `problem` shows the first test problem.

    Every arm is paired with `baseline`.
    """
    tables = {arm: evaluation.candidates for arm, evaluation in found.evaluations.items()}
    results: list[Block] = [
        results_table(found.results, found.evaluations),
        "In brackets are 95% bootstrap intervals over the test problems, where a number comes from the evaluation.",
        *_differences(tables, union(found.results.values()), baseline),
    ]
    caption = f"The policy's own training episodes. {STEP_BAND}"
    training = curve_blocks(step_panels(found.histories, curves), plots.line_styles(tables), caption)
    episodes = [Excerpt(arm, passages(rows[0])) for arm, rows in tables.items()]
    sections: list[tuple[str, Sequence[Block]]] = [
        ("", found.description),
        ("Results", [*results, *pictures]),
        ("Training", list(training)),
        ("Each policy's first episode on the first test problem", [*problem, *episodes]),
    ]
    write_page(path, found.title, sections)


def results_table(results: Mapping[str, dict[str, float]], evaluations: Mapping[str, Estimates] | None = None) -> Table:
    """A row for each arm, with the intervals of its evaluation if that is given."""
    metrics, intervals = union(results.values()), {arm: x.intervals for arm, x in (evaluations or {}).items()}
    found = {arm: Estimates(own, intervals.get(arm, {})) for arm, own in results.items()}
    return Table(["method", *metrics], [[arm, *(cell(own, name) for name in metrics)] for arm, own in found.items()])


def write_coverage_page(
    path: Path, found: Findings, *, families: Sequence[str], caption: str, metric: str = ""
) -> None:
    """Draws `families` over k, and the first over tokens. Arms are paired with the baseline that leads in `metric`."""
    tables = {arm: evaluation.candidates for arm, evaluation in found.evaluations.items()}
    curves = {arm: summarize(rows, ks=curve_ks(rows)) for arm, rows in tables.items()}
    panels = [*(k_panel(curves, family) for family in families), cost_panel(curves, families[0])]
    pictures = list(curve_blocks(panels, plots.line_styles(tables), f"{caption} {PROMPT_BAND}", "at the largest k"))
    baselines = [arm for arm in tables if not arm.startswith("vpo")]
    strongest = max(baselines, key=lambda arm: found.results[arm][metric]) if metric else None
    write_study_page(path, found, curves=("reward", "diversity", "entropy"), pictures=pictures, baseline=strongest)


def _differences(
    tables: Mapping[str, Sequence[CandidateRow]], metrics: Sequence[str], baseline: str | None
) -> list[Block]:
    """Each arm less the baseline. A study evaluates all its arms on the same problems."""
    baseline = baseline or next(arm for arm in _BASELINES if arm in tables)
    gains = {arm: paired_differences(rows, tables[baseline]) for arm, rows in tables.items() if arm != baseline}
    metrics = [name for name in metrics if any(name in gain.metrics for gain in gains.values())]
    rows = [[arm, *(cell(gain, name, sign=True) for name in metrics)] for arm, gain in gains.items()]
    return [Table([f"minus {baseline}", *metrics], rows), PAIRED] if metrics else []
