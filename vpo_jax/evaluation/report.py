"""One page that compares runs."""

import collections
import itertools
import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.diagnose import diagnose
from vpo_jax.evaluation.metrics import best_at_k_curve
from vpo_jax.evaluation.page import Block, Excerpt, Notice, Picture, Table, write_page
from vpo_jax.evaluation.runs import Run, Search, read_runs
from vpo_jax.evaluation.transcript import transcript

_MOST_PANELS = 18
_MOST_SAMPLES = 4


def write_report(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> None:
    """Writes the page to `out`. A run is the folder of a training run, an evaluation or a search."""
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is one HTML file, but --out is {out}. Pass a name such as --out=report.html.")
    named = read_runs(runs)
    styles = plots.line_styles(named)
    others = {name: run for name, run in named.items() if not run.is_search}
    sections = {
        "Settings": _settings(named),
        "Evaluation": _evaluation(others, styles),
        "Search": _search(named),
        "Trade-offs": _trade_offs(others, styles),
        "Learning curves": _learning_curves(others, styles),
        "Sample completions": _samples(others),
    }
    title = f"Run {next(iter(named))}" if len(named) == 1 else f"{len(named)} runs compared"
    write_page(out, title, [(heading, list(blocks)) for heading, blocks in sections.items()])


def _settings(runs: Mapping[str, Run]) -> Iterator[Block]:
    differing, common = [], []
    for name in _union(run.settings for run in runs.values()):
        cells = [_text(run.settings[name]) if name in run.settings else "–" for run in runs.values()]
        # An evaluation has no training settings, which does not make them differ.
        stated = {cell for cell, run in zip(cells, runs.values(), strict=True) if run.trained or name in run.settings}
        if len(stated) > 1:
            differing.append([name, *cells])
        else:
            common.append(f"{name} = {stated.pop()}")
    if differing:
        yield Table(["differs in", *runs], differing)
    if common:
        title = "All settings" if len(runs) == 1 else "Settings in common"
        yield Excerpt(title, [("", "\n".join(common))], unfolded=not differing)


def _evaluation(runs: Mapping[str, Run], styles: plots.Styles) -> Iterator[Block]:
    for name, run in runs.items():
        if not run.candidates:
            target = shlex.quote(str(run.folder))
            command = (
                f"vpo eval --run={target}" if run.trained else f"vpo eval --model=MODEL --task=TASK --out={target}"
            )
            yield Notice(f"{name} has no candidate table, so no best@k curve or scatter. To make one:", command)
    tables = _tables(runs)
    prompts = {(_text(runs[name].settings.get("task")), frozenset(by_prompt(rows))) for name, rows in tables.items()}
    if len({ids for _, ids in prompts}) > 1 or len({task for task, _ in prompts} - {"null"}) > 1:
        yield Notice("These runs were evaluated on different prompts, so their scores do not compare directly.")
    if tables:
        figure = plots.best_at_k_figure({name: best_at_k_curve(rows) for name, rows in tables.items()}, styles)
        yield Picture(figure, "The expected best score among k of a prompt's candidates, as a mean over prompts.")
    if measured := {name: run for name, run in runs.items() if run.metrics}:
        metrics = _by_family(_union(run.metrics for run in measured.values()))
        rows = [[metric, *(_figure(run, metric) for run in measured.values())] for metric in metrics]
        yield Table(["mean (95% interval)", *measured], rows)


def _search(runs: Mapping[str, Run]) -> Iterator[Block]:
    searches = {
        "/".join(filter(None, [name * (len(runs) > 1 or not part), part])): search
        for name, run in runs.items()
        for part, search in run.searches.items()
    }
    if not searches:
        return
    if len({search.problems for search in searches.values()}) > 1:
        yield Notice("These searches were on different problems, so their curves do not compare directly.")
    yield Picture(
        plots.search_figure({name: x.metrics for name, x in searches.items()}, plots.line_styles(searches)),
        "The share of problems on which the answer that the search returns is right, against its budget, and "
        "against the tokens that it has sampled by then.",
    )
    if oracles := [name for name, search in searches.items() if search.stop == "oracle"]:
        yield f"The oracle rule sees the rewards, so these show a ceiling: {', '.join(oracles)}."
    rows = [["strategy, stop", *(f"{search.strategy}, {search.stop}" for search in searches.values())]]
    for metric in _by_family(_union(search.metrics for search in searches.values())):
        rows.append([metric, *(_figure(search, metric) for search in searches.values())])
    yield Table(["mean (95% interval)", *searches], rows)


def _trade_offs(runs: Mapping[str, Run], styles: plots.Styles) -> Iterator[Block]:
    tables = _tables(runs)
    correlations: dict[tuple[str, str], dict[str, float]] = collections.defaultdict(dict)
    for name, rows in tables.items():
        matrix = diagnose(rows).correlations
        for x, y in itertools.combinations(sorted(matrix), 2):
            if y in matrix[x]:
                correlations[x, y][name] = 1.0 if (value := matrix[x][y]) is None else value
    if correlations:
        x, y = min(correlations, key=lambda pair: (-len(correlations[pair]), np.mean([*correlations[pair].values()])))
        yield Picture(
            plots.pareto_figure({name: tables[name] for name in correlations[x, y]}, x, y, styles),
            f"The candidates of all prompts, in the two dimensions that conflict most: {x} and {y}. "
            "A dot's area grows with its share of the candidates; the line joins the Pareto front.",
        )
        if others := [name for name in tables if name not in correlations[x, y]]:
            yield Notice(f"Not drawn, for lack of these two dimensions: {', '.join(others)}.")
    elif tables:
        yield Notice("The rewards have one dimension, so there is no Pareto scatter.")


def _learning_curves(runs: Mapping[str, Run], styles: plots.Styles) -> Iterator[Block]:
    for name, run in runs.items():
        if not run.trained:
            yield f"{name} is an evaluation alone, and has no learning curves."
        elif not run.history:
            yield Notice(f"{name} has logged no step yet. To go on, repeat its command:", _train_command(run))
    histories = {name: run.history for name, run in runs.items() if run.history}
    logged = [
        metric
        for metric in _union([["reward", "loss", "success", "violation_free"], *itertools.chain(*histories.values())])
        if metric != "step" and any(len(plots.series(history, metric)[0]) for history in histories.values())
    ]
    held_out = _by_family([name for name in logged if name.startswith(("eval/best@", "eval/pass@", "eval/diversity"))])
    groups = {
        "Training.": [name for name in logged if "/" not in name],
        "Why episodes ended.": [name for name in logged if name.startswith("stop/")],
        "Each reward's variance within a group.": [name for name in logged if name.startswith("variance/")],
        "Each reward dimension in training.": [name for name in logged if name.startswith("reward/")],
        "Evaluations during training.": held_out,
    }
    for caption, metrics in groups.items():
        if metrics:
            figure = plots.history_figure(histories, metrics[:_MOST_PANELS], styles)
            yield Picture(figure, f"{caption} {plots.SMOOTHING}")
        if metrics[_MOST_PANELS:]:
            yield Notice(f"In metrics.jsonl, but not drawn: {', '.join(metrics[_MOST_PANELS:])}.")
    if histories and not held_out:
        yield Notice("No run was evaluated during training. For those curves, train with:", "vpo train --eval_every=N")


def _samples(runs: Mapping[str, Run]) -> Iterator[Block]:
    for name, run in runs.items():
        steps = sorted({sample["step"] for sample in run.samples})
        for step in sorted({*steps[:1], *steps[-1:]}):
            samples = [sample for sample in run.samples if sample["step"] == step]
            passages, prompt = [], None
            for sample in samples[:_MOST_SAMPLES]:
                if sample.get("turns"):
                    passages += transcript(sample["turns"])
                    continue
                if sample.get("prompt") != prompt:
                    passages.append(("prompt", _text(prompt := sample.get("prompt"))))
                passages.append(
                    (f"completion, rewards {_rounded(sample.get('rewards'))}", _text(sample.get("completion")))
                )
            title = f"{name}, step {step}: {min(len(samples), _MOST_SAMPLES)} of {len(samples)} logged"
            yield Excerpt(title, passages, unfolded=step == steps[-1])
        if not steps and run.candidates:
            prompt_id, pool = next(iter(by_prompt(run.candidates).items()))
            shown = pool[:_MOST_SAMPLES]
            passages = []
            for row in shown:
                passages += transcript(row.turns) if row.turns else [(f"rewards {_rounded(row.rewards)}", row.text)]
            yield Excerpt(f"{name}, prompt {prompt_id}: {len(shown)} of {len(pool)} candidates", passages, True)
        elif not steps:
            yield Notice(f"{name} has no sample completions. Its candidates will show here after an evaluation.")


def _tables(runs: Mapping[str, Run]) -> dict[str, list[CandidateRow]]:
    return {name: run.candidates for name, run in runs.items() if run.candidates}


def _train_command(run: Run) -> str:
    return f"vpo train ... --out={shlex.quote(str(run.folder))}"


def _union(groups: Iterable[Iterable[str]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(groups)))


def _by_family(metrics: Sequence[str]) -> list[str]:
    """Puts best@8 of one run between best@3 and best@10 of another."""
    families = [metric.partition("@")[0] for metric in metrics]
    return sorted(metrics, key=lambda metric: (families.index(metric.partition("@")[0]), len(metric), metric))


def _figure(run: Run | Search, metric: str) -> str:
    if metric not in run.metrics:
        return "–"
    digits = 1 if metric.startswith("tokens@") else 3
    bounds = " to ".join(f"{bound:.{digits}f}" for bound in run.intervals.get(metric, ()))
    return f"{run.metrics[metric]:.{digits}f}" + (f" ({bounds})" if bounds else "")


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _rounded(rewards: Any) -> str:
    return _text(json.loads(json.dumps(rewards), parse_float=lambda number: round(float(number), 3)))
