"""A study's page of results, training curves and one episode of each policy."""

from collections.abc import Sequence
from pathlib import Path

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import passages
from vpo_jax.evaluation.curves import STEP_BAND, step_panels
from vpo_jax.evaluation.page import Block, Excerpt, write_page
from vpo_jax.evaluation.sections import curve_blocks
from vpo_jax.studies.page import results_blocks
from vpo_jax.studies.run import Findings


def write_curves_page(path: Path, found: Findings, *, curves: Sequence[str], problem: Sequence[Block] = ()) -> None:
    """Draws those of the logged metrics `curves` that vary. `problem` shows the first test problem."""
    styles, caption = plots.line_styles(found.histories), f"The policy's own training episodes. {STEP_BAND}"
    tables = {arm: evaluation.candidates for arm, evaluation in found.evaluations.items()}
    episodes = [Excerpt(arm, passages(rows[0])) for arm, rows in tables.items()]
    sections: list[tuple[str, Sequence[Block]]] = [
        ("", found.description),
        ("Results", results_blocks(found.results, tables)),
        ("Training", list(curve_blocks(step_panels(found.histories, curves), styles, caption))),
        ("Each policy's first episode on the first test problem", [*problem, *episodes]),
    ]
    write_page(path, found.title, sections)
