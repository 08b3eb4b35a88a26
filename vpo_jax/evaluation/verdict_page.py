"""A verdict as the sections of a page, and as the files of a sweep's folder."""

import re
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation import plots
from vpo_jax.evaluation.curves import STEP_BAND, Panel, over_evaluations, over_runs
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.page import Block, Notice, Table, check_page, write_page
from vpo_jax.evaluation.sections import FAMILIES, PAIRED, best_at_k_panels, cell, curve_blocks, families_of, union
from vpo_jax.evaluation.verdict import Row, Tested, Verdict, call, cost, difference, over_seeds
from vpo_jax.files import read_json, write_json, write_lines
from vpo_jax.types import Record

Sections = dict[str, list[Block]]  # by heading

CURVES = "reward", "success", "violation_free", "diversity", "entropy", "no_gradient", "explained_variance"
_MARKS = {"table.md": "<!-- Written by vpo_jax. -->", "table.tex": "% Written by vpo_jax."}
_LATEX = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless", ">": "textgreater"}
_LATEX |= {"|": "textbar", "−": "textminus", "–": "textendash"}


def check_outputs(folder: Path) -> None:
    """Refuses a folder in which a verdict would replace someone else's file."""
    if folder.is_file():
        raise UserError(f"{folder} is a file. Give --out a folder.")
    check_page(folder / "report.html")
    for path in (folder / name for name in (*_MARKS, "results.json", "config.json")):
        if path.exists() and not (path.is_file() and _is_own(path)):
            raise UserError(f"{path} is no part of a sweep or a study by vpo_jax. Move it, or choose another --out.")


def _is_own(path: Path) -> bool:
    if path.name in _MARKS:
        return path.read_bytes().startswith(_MARKS[path.name].encode())
    return read_json(path).keys() >= {"format", "methods"}


def write_verdict(folder: Path, verdict: Verdict, label: Record, title: str, sections: Sections) -> None:
    """`label` goes into results.json, to say what it is of."""
    check_outputs(folder)
    write_json(folder / "results.json", {"format": 1, **label, **verdict.to_json()})
    tables = [table for table in (results_table(verdict), differences_table(verdict), _costs(verdict)) if table.rows]
    for name, form in ("table.md", markdown), ("table.tex", latex):
        write_lines(folder / name, [_MARKS[name], *(f"\n{form(table)}" for table in tables)])
    write_page(folder / "report.html", title, list(sections.items()))


def sections_of(verdict: Verdict, curves: Sequence[str] = CURVES, families: Sequence[str] | None = None) -> Sections:
    """`curves` are logged metrics. `families` are drawn over k: by default, those that the tests have."""
    styles, figures, several = plots.line_styles(verdict.rows), verdict.figures, _has_seeds(verdict)
    interval = f"95% intervals over {'the seeds and ' * several}the test problems"
    results: list[Block] = [Notice(f"{name} has failed, and is left out: {x}") for name, x in verdict.failed.items()]
    results += [results_table(verdict), f"In brackets are {interval}."]
    if not all(metric in x.problems for x in _tested(verdict) for metric in verdict.metrics if metric in x.metrics):
        results.append("A figure that is no mean over problems has an interval over seeds alone, if they differ in it.")
    for family in families_of(figures.values()) if families is None else families:
        caption = f"{FAMILIES.get(family, f'{family}@k, as in the table.')} Bands are {interval}."
        results += curve_blocks(best_at_k_panels(figures, family), styles, caption, "at the largest k")
    paired: list[Block] = []
    if (table := differences_table(verdict)).rows:
        paired = [table, "A difference is level if its interval holds 0. Of many, about one in 20 leaves it by chance."]
        paired += [PAIRED] * any(
            len(row.seeds) == 1 for name, row in verdict.rows.items() if not name.startswith("base")
        )
    histories = {name: [x.history for x in row.seeds.values()] for name, row in verdict.rows.items()}
    # A run that samples nothing logs its demonstrations, which say nothing of its policy.
    histories = {name: own for name, own in histories.items() if own[0] and own[0][-1].get("sampled_tokens", 1)}
    panels = [Panel(metric, {name: over_runs(own, metric) for name, own in histories.items()}) for metric in curves]
    costs = _costs(verdict)
    band = "A line is the seeds' mean, each smoothed, and its band runs from the lowest seed to the highest."
    training = [*curve_blocks(panels, styles, f"The policy's own training episodes. {band if several else STEP_BAND}")]
    return {
        "Results": results,
        "Paired differences": paired,
        "Training": [*training, *_progress(verdict, styles, interval)],
        "Cost": [costs, "The seconds include compiling, which falls on the first runs."] if costs.rows else [],
        "Validation": list(_validation(verdict)),
        "Each seed": list(_each_seed(verdict)) if several else [],
    }


def results_table(verdict: Verdict) -> Table:
    about = {name: {"seeds": str(len(row.seeds))} if _has_seeds(verdict) else {} for name, row in verdict.rows.items()}
    for name, row in verdict.rows.items():
        about[name] |= {x: f"{y:g}" if x == "temperature" else y for x, y in row.chosen.items() if x != "run"}
    settings = union(about.values())
    rows = [
        [name, *(about[name].get(x, "–") for x in settings), *(cell(found, metric) for metric in verdict.metrics)]
        for name, found in verdict.figures.items()
    ]
    return Table(["method", *settings, *verdict.metrics], rows)


def differences_table(verdict: Verdict) -> Table:
    gains = {f"{name} − {baseline}": verdict.differences[name, baseline] for name, baseline in verdict.main_pairs}
    metrics = [name for name in verdict.metrics if any(name in gain.metrics for gain in gains.values())]
    rows = [[pair, *(f"{cell(x, m, sign=True)} {call(x, m)}".strip() for m in metrics)] for pair, x in gains.items()]
    return Table(["difference", *metrics], rows if metrics else [])


def markdown(table: Table) -> str:
    def line(cells: Sequence[str]) -> str:
        texts = (re.sub(r"[][\\`*<>|&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split())) for text in cells)
        return f"| {' | '.join(texts)} |"

    return "\n".join([line(table.heading), "|---" + "|--:" * (len(table.heading) - 1) + "|", *map(line, table.rows)])


def latex(table: Table) -> str:
    """It needs no package."""

    def escaped(sign: re.Match[str]) -> str:
        return f"\\{_LATEX[sign[0]]}{{}}" if sign[0] in _LATEX else f"\\{sign[0]}" if sign[0] != "[" else "{[}"

    def line(cells: Sequence[str]) -> str:
        texts = (re.sub(r"(?<![^ (])-(?=\d)", "−", " ".join(text.split())) for text in cells)
        return " & ".join(re.sub(r"[\\~^<>|−–&%$#_{}[]", escaped, text) for text in texts) + r" \\"

    rows = [line(table.heading), r"\hline", *map(line, table.rows)]
    return "\n".join([rf"\begin{{tabular}}{{l{'r' * (len(table.heading) - 1)}}}", *rows, r"\end{tabular}"])


def _tested(verdict: Verdict) -> list[Tested]:
    return [x for row in verdict.rows.values() for x in row.seeds.values()]


def _has_seeds(verdict: Verdict) -> bool:
    return any(len(row.seeds) > 1 for row in verdict.rows.values())


def _costs(verdict: Verdict) -> Table:
    rows = []
    for name, row in verdict.rows.items():
        if any(x.history for x in row.seeds.values()):
            tokens, seconds = (cost(row, metric) for metric in ("sampled_tokens", "step_seconds"))
            rows.append([name, *(f"{x[of]:,.0f}" for of in ("each", "all") for x in (tokens, seconds))])
    return Table(["training", "tokens a run", "seconds a run", "tokens of all runs", "seconds of all runs"], rows)


def _progress(verdict: Verdict, styles: plots.Styles, interval: str) -> Iterator[Block]:
    def pooled(row: Row) -> dict[int, Estimates]:
        seeds = [x.progress for x in row.seeds.values()]
        steps = [step for step in seeds[0] if all(step in own for own in seeds)]
        return {step: over_seeds([Tested(x[step].metrics, x[step].intervals) for x in seeds]) for step in steps}

    found = {name: pooled(row) for name, row in verdict.rows.items()}
    panels = [Panel(x, {name: over_evaluations(own, x) for name, own in found.items()}) for x in verdict.metrics]
    bands = "95% intervals over the seeds" if _has_seeds(verdict) else interval
    yield from curve_blocks(panels, styles, f"Evaluations during training. Bands are {bands}.")


def _validation(verdict: Verdict) -> Iterator[Block]:
    if verdict.validation:
        yield f"Each method has the settings and the temperature with the highest mean {verdict.headline} here."
        by_run: dict[str, dict[float, str]] = {}
        for x in verdict.validation:
            by_run.setdefault(x["run"], {})[x["temperature"]] = f"{'chosen: ' * x['chosen']}{x['value']:.3f}"
        tried = sorted({x["temperature"] for x in verdict.validation})
        rows = [[name, *(own.get(x, "–") for x in tried)] for name, own in by_run.items()]
        yield Table(["temperature", *(f"{x:g}" for x in tried)], rows)


def _each_seed(verdict: Verdict) -> Iterator[Block]:
    def spread(row: Row, metric: str) -> str:
        values = [x.metrics[metric] for x in row.seeds.values() if metric in x.metrics]
        return f"{np.mean(values):.3f}±{statistics.stdev(values):.3f}" if len(values) > 1 else "–"

    def bare(name: str) -> Row:
        return Row({seed: Tested(x.metrics, {}) for seed, x in verdict.rows[name].seeds.items()})

    spreads = [[name, *(spread(row, x) for x in verdict.metrics)] for name, row in verdict.rows.items()]
    yield Table(["mean ± standard deviation", *verdict.metrics], spreads)
    gains = {pair: difference(*map(bare, pair)) for pair in verdict.differences}
    metrics = differences_table(verdict).heading[1:]
    if rows := [[" − ".join(pair), *(cell(x, name, True) for name in metrics)] for pair, x in gains.items()]:
        yield "All differences, with Student's interval over the seeds alone. That holds for these test problems only."
        yield Table(["difference", *metrics], rows)
