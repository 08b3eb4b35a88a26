"""A study's page of results, training curves and one episode of each policy."""

from collections.abc import Sequence
from pathlib import Path

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import passages
from vpo_jax.evaluation.page import Block, Excerpt, Picture, write_page
from vpo_jax.studies.page import results_table
from vpo_jax.studies.run import Findings


def write_curves_page(path: Path, found: Findings, *, curves: Sequence[str], problem: Sequence[Block] = ()) -> None:
    """Draws those of the logged metrics `curves` that vary. `problem` shows the first test problem."""
    varied = [
        metric
        for metric in curves
        if len({line.get(metric) for history in found.histories.values() for line in history}) > 1
    ]
    training: list[Block] = []
    if varied:
        figure = plots.history_figure(found.histories, varied, plots.line_styles(found.histories))
        training.append(Picture(figure, f"The policy's own training episodes. {plots.SMOOTHING}"))
    episodes = [Excerpt(arm, passages(evaluation.candidates[0])) for arm, evaluation in found.evaluations.items()]
    sections: list[tuple[str, Sequence[Block]]] = [
        ("", found.description),
        ("Results", [results_table(found.results)]),
        ("Training", training),
        ("Each policy's first episode on the first test problem", [*problem, *episodes]),
    ]
    write_page(path, found.title, sections)
