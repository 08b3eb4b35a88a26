"""One page that compares runs."""

import collections
import dataclasses
import itertools
import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from vpo_jax.errors import UserError
from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt, passages
from vpo_jax.evaluation.comparison import Pair, find_pairs, searched, solved_difference
from vpo_jax.evaluation.curves import PROMPT_BAND, STEP_BAND, History, Panel, over_evaluations, over_k, step_panels
from vpo_jax.evaluation.diagnose import diagnose
from vpo_jax.evaluation.metrics import Estimates, curve_ks, paired_differences, summarize, usual_ks
from vpo_jax.evaluation.page import Block, Excerpt, Notice, Picture, Table, check_page, write_page
from vpo_jax.evaluation.replies import HEADINGS, SHARES
from vpo_jax.evaluation.runs import MEASURE, Results, Run, read_runs
from vpo_jax.evaluation.sections import (
    FAMILIES,
    PAIRED,
    best_at_k_panels,
    cell,
    curve_blocks,
    families_of,
    k_panel,
    metric_names,
    metrics_table,
    union,
)
from vpo_jax.evaluation.seeds import group_seeds, seed_sections, without_seed
from vpo_jax.evaluation.transcript import Passages, transcript
from vpo_jax.store.migrations import counted_signals
from vpo_jax.types import Record

_MAX_SAMPLES = 4
_TRAINING_GROUPS = {  # by the prefix of a metric's name
    "": "Training.",
    "stop": "Why episodes ended.",
    "variance": "Each reward's variance within a group.",
    "reward": "Each reward dimension in training.",
    "solved": "The share of right answers to each kind of prompt.",
}
_LARGEST_K = "at the largest k"


def write_report(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> None:
    """Writes the page to `out`. A run is the folder of a training run, an evaluation or a search.

    Name the baseline first: each run is compared with the first one that was evaluated on the same problems.
    Runs that differ only in their seed become one method, with intervals over the seeds.
    """
    if Path(out).suffix.lower() not in (".html", ".htm"):
        raise UserError(f"The report is one HTML file, but --out is {out}. Pass a name such as --out=report.html.")
    check_page(out := Path(out).expanduser())
    named = read_runs(runs)
    others = {name: run for name, run in named.items() if "" not in run.searches}
    evaluations: dict[str, Results] = {}
    searches: dict[str, Results] = {}
    tables: dict[str, dict[str, list[CandidateRow]]] = {}  # by the part of a mixture, since each has its own objectives
    for name, run in named.items():
        evaluations |= (own := {f"{name}/{part}" if part else name: x for part, x in run.evaluations.items()})
        tables.setdefault(run.part, {}).update({label: x.candidates for label, x in own.items() if x.candidates})
        prefix = f"{name}/" * (len(named) > 1)
        searches |= {prefix + part if part else name: x for part, x in run.searches.items()}
    styles = plots.line_styles([*named, *evaluations, *searches])
    pairs, notes = find_pairs(evaluations, lambda results: by_prompt(results.candidates))
    wholes = {name: run for name, run in named.items() if not run.part}
    tasks = {name: run for name, run in others.items() if not run.parts}
    sections = {
        "Settings": _settings(wholes),
        "Evaluation": itertools.chain(
            _missing_tables(tasks), _replies(evaluations), map(Notice, notes), _evaluation(evaluations, styles)
        ),
        "Paired differences": _differences(evaluations, pairs, styles),
        "Search": _search(searches, styles),
        "Trade-offs": (block for own in tables.values() for block in _trade_offs(own, styles)),
        "Learning curves": _learning_curves(others, styles),
        "Evaluations during training": _progress({name: run for name, run in others.items() if run.trained}, styles),
        "Sample completions": _samples(tasks),
    }
    if len(groups := group_seeds(named)) < len(named):
        first = {name: next(iter(group.values())) for name, group in groups.items()}
        seeds = {name: ", ".join(map(str, group)) for name, group in groups.items()}
        shown = {
            name: dataclasses.replace(run, settings=without_seed(run.settings) | {"seed": seeds[name]})
            for name, run in first.items()
            if not run.part
        }
        sections = {
            "Settings": itertools.chain(_settings(shown), _missing_tables(tasks)),
            **{heading: iter(blocks) for heading, blocks in seed_sections(groups).items()},
            "Sample completions of the first seed": _samples({x: run for x, run in first.items() if not run.parts}),
        }
    title = f"Run {next(iter(named))}" if len(wholes) == 1 else f"{len(wholes)} runs compared"
    write_page(out, title, [(heading, list(blocks)) for heading, blocks in sections.items()])


def _settings(runs: Mapping[str, Run]) -> Iterator[Block]:
    differing, common = [], []
    labels = [run.evaluations[""].label if "" in run.evaluations else {} for run in runs.values()]
    settings = [
        {name: label[name] for name in MEASURE if name in label and name not in ("task_options", "search")}
        | run.settings
        for run, label in zip(runs.values(), labels, strict=True)
    ]
    for name in union([*(run.settings for run in runs.values()), *settings]):
        # An evaluation lacks training's settings, and an old run lacks newer ones. Only a missing option differs.
        stating = (
            x for run, x in zip(runs.values(), settings, strict=True) if name in x or (run.trained and "." in name)
        )
        if len(stated := {_text(x.get(name)) for x in stating}) > 1:
            differing.append([name, *(_text(x.get(name, "–")) for x in settings)])
        else:
            common.append(f"{name} = {stated.pop()}")
    if differing:
        yield Table(["differs in", *runs], differing)
    if common:
        title = "All settings" if len(runs) == 1 else "Settings in common"
        yield Excerpt(title, [("", "\n".join(common))], unfolded=not differing)


def _missing_tables(runs: Mapping[str, Run]) -> Iterator[Block]:
    for name, run in runs.items():
        if not any(results.candidates for results in run.evaluations.values()):
            flags = "--run" if run.trained else "--model=MODEL --task=TASK --out"
            command = f"vpo eval {flags}={shlex.quote(str(run.folder))}"
            yield Notice(f"{name} has no candidate table, so no paired differences or scatter. To make one:", command)


def _replies(results: Mapping[str, Results]) -> Iterator[Block]:
    counted = {name: x.replies for name, x in results.items() if x.replies}
    for name, replies in counted.items():
        yield from (Notice(f"{name}: {note}") for note in replies.notes())
    if counted:
        rows = [[words, *(str(getattr(x, name)) for x in counted.values())] for name, words in HEADINGS.items()]
        yield Table(["count", *counted], rows)


def _earlier(results: Mapping[str, Results]) -> Iterator[Block]:
    for name, own in results.items():
        if own.earlier:
            command = shlex.join(["vpo", "report", *map(str, own.earlier)])
            yield Notice(f"{name} shows its newest results. To see those that came before:", command)


def _evaluation(evaluations: Mapping[str, Results], styles: plots.Styles) -> Iterator[Block]:
    if not evaluations:
        return
    # A table is measured afresh, so that its numbers agree with its curves whichever file was written last.
    found: dict[str, Estimates] = {
        name: summarize(x.candidates, ks=curve_ks(x.candidates)) if x.candidates else x
        for name, x in evaluations.items()
    }
    families = families_of(found.values())
    for family in families:
        yield from curve_blocks(
            best_at_k_panels(found, family), styles, f"{FAMILIES[family]} {PROMPT_BAND}", _LARGEST_K
        )
    if "weighted_best" not in families:
        yield "Weighted best@k is not drawn, since it adds nothing to best@k here, as when there is one objective."
    table = metrics_table("mean (95% interval)", found, _tabled(found, evaluations))
    steps = ["–" if (step := x.label.get("step")) is None else str(step) for x in evaluations.values()]
    yield table if set(steps) == {"–"} else Table(table.heading, [["training step", *steps], *table.rows])
    yield from _earlier(evaluations)


def _differences(evaluations: Mapping[str, Results], pairs: Sequence[Pair], styles: plots.Styles) -> Iterator[Block]:
    if not pairs:
        return
    found = {pair.label: paired_differences(*pair.tables(evaluations)) for pair in pairs}
    panels = [k_panel(found, family)._replace(ylabel="difference", zero=True) for family in families_of(found.values())]
    yield PAIRED
    caption = f"Above 0, the first of the two runs does better. {PROMPT_BAND}"
    yield from curve_blocks(panels, {pair.label: styles[pair.name] for pair in pairs}, caption, _LARGEST_K)
    yield metrics_table("difference (95% interval)", found, _tabled(found, evaluations), sign=True)


def _tabled(found: Mapping[str, Estimates], evaluations: Mapping[str, Results]) -> list[str]:
    """The curves have many k, and a table only the usual ones and each pool's size."""
    ks = {k for x in evaluations.values() for k in usual_ks(x.label.get("candidates") or 1)}
    ks |= {k for estimates in found.values() for k in estimates.ks("best")[-1:]}
    names = {name: name.partition("@")[2] for name in metric_names(found.values())}
    return [name for name, k in names.items() if not k.isdecimal() or int(k) in ks]


def _search(searches: Mapping[str, Results], styles: plots.Styles) -> Iterator[Block]:
    if not searches:
        return
    pairs, notes = find_pairs(searches, searched)
    yield from _replies(searches)
    yield from map(Notice, notes)
    solved = {name: over_k(search, "solved") for name, search in searches.items()}
    by_cost = {name: curve._replace(x=over_k(searches[name], "tokens").y) for name, curve in solved.items()}
    panels = [
        Panel("Success against budget", solved, "budget (candidates)", "solved", log_x=True),
        Panel("Success against cost", by_cost, "sampled tokens for each problem", "solved"),
    ]
    caption = (
        "The share of problems on which the answer that the search returns is right, against its budget, and "
        f"against the mean of the tokens that it has sampled by then. {PROMPT_BAND}"
    )
    yield from curve_blocks(panels, styles, caption, "at the largest budget")
    settings = {name: search.label["search"] for name, search in searches.items()}
    if oracles := [name for name, own in settings.items() if own.get("stop") == "oracle"]:
        yield f"The oracle rule sees the rewards, so these show a ceiling: {', '.join(oracles)}."
    table = metrics_table("mean (95% interval)", searches, metric_names(searches.values()))
    kinds = [f"{own.get('strategy')}, {own.get('stop')}" for own in settings.values()]
    yield Table(table.heading, [["strategy, stop", *kinds], *table.rows])
    rows = []
    for pair in pairs:
        own, baseline = searches[pair.name], searches[pair.baseline]
        budgets = " and ".join(str(search.ks("solved")[-1]) for search in (own, baseline))
        rows.append([pair.label, budgets, cell(solved_difference(own, baseline, pair.prompts), "solved", True)])
    if rows:
        yield Table(["paired difference", "budgets", "solved (95% interval)"], rows)
    yield from _earlier(searches)


def _trade_offs(tables: Mapping[str, list[CandidateRow]], styles: plots.Styles) -> Iterator[Block]:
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
            f"The candidates of all prompts, in the two objectives that conflict most: {x} and {y}. "
            "A dot's area grows with its share of the candidates; the line joins the Pareto front.",
        )
        if others := [name for name in tables if name not in correlations[x, y]]:
            yield Notice(f"Not drawn, for lack of these two objectives: {', '.join(others)}.")
    elif tables:
        yield f"There is only one objective, so there is no Pareto scatter for {', '.join(tables)}."


def _learning_curves(runs: Mapping[str, Run], styles: plots.Styles) -> Iterator[Block]:
    for name, run in runs.items():
        if not run.trained:
            yield f"{name} is an evaluation alone, and has no learning curves."
        elif not run.history:
            command = f"vpo train ... --out={shlex.quote(str(run.folder))}"
            yield Notice(f"{name} has logged no step yet. To go on, repeat its command:", command)
        elif counted_signals(run.format, run.history):
            yield Notice(
                f"{name} is of format 1, which logged diversity and weighted best@k with an environment's signals "
                "counted as objectives. Do not compare those curves with a newer run's."
            )
    histories = {name: run.history for name, run in runs.items()}
    yield from _training_replies({name: lines for name, lines in histories.items() if lines})
    logged = union([["reward", "loss", "success", "violation_free"], *itertools.chain(*histories.values())])
    for prefix, caption in _TRAINING_GROUPS.items():
        metrics = [name for name in logged if name != "step" and name.partition("/")[0] * ("/" in name) == prefix]
        band = "Lines and bands are as in the figure of training." if prefix else STEP_BAND
        yield from curve_blocks(step_panels(histories, metrics), styles, f"{caption} {band}")


def _training_replies(histories: Mapping[str, History]) -> Iterator[Block]:
    """A step logs its number of rollouts, and shares of them."""

    def count(lines: History, kind: str) -> str:
        shares = [(x.get(SHARES[kind]) if kind in SHARES else 1, x.get("rollouts")) for x in lines]
        known = [share * rollouts for share, rollouts in shares if share is not None and rollouts]
        return str(round(sum(known))) if known else "–"

    rows = [[words, *(count(x, kind) for x in histories.values())] for kind, words in HEADINGS.items()]
    if any(set(row[1:]) - {"–"} for row in rows):
        yield Table(["count in training", *histories], rows)


def _progress(runs: Mapping[str, Run], styles: plots.Styles) -> Iterator[Block]:
    progress = {name: run.progress for name, run in runs.items() if run.progress}
    if not progress:
        if any(run.history for run in runs.values()):
            yield Notice(
                "No run was evaluated during training. For those curves, train with:", "vpo train --eval_every=N"
            )
        return
    points = [found for steps in progress.values() for found in steps.values()]
    drawn = {*families_of(points), "pass", "diversity", "success", "violation_free"}
    panels = [
        Panel(metric, {name: over_evaluations(steps, metric) for name, steps in progress.items()})
        for metric in metric_names(points)
        if metric.partition("@")[0] in drawn
    ]
    yield from curve_blocks(panels, styles, f"The policy on its test prompts. {PROMPT_BAND}")
    for (name, steps), (kind, metric) in itertools.product(progress.items(), SHARES.items()):
        if shares := [f"{x.metrics[metric]:.1%} at step {step}" for step, x in steps.items() if x.metrics.get(metric)]:
            yield f"Replies of {name} that {HEADINGS[kind]}: {', '.join(shares)}."
    if bare := [name for name, steps in progress.items() if not all(found.intervals for found in steps.values())]:
        yield f"A band is missing where no interval was stored: {', '.join(bare)}."


def _samples(runs: Mapping[str, Run]) -> Iterator[Block]:
    for name, run in runs.items():
        steps = sorted({sample["step"] for sample in run.samples})
        for step in sorted({*steps[:1], *steps[-1:]}):
            samples = [sample for sample in run.samples if sample["step"] == step]
            title = f"{name}, step {step}: {min(len(samples), _MAX_SAMPLES)} of {len(samples)} logged"
            yield Excerpt(title, _logged_passages(samples[:_MAX_SAMPLES]), unfolded=step == steps[-1])
        rows = next((results.candidates for results in run.evaluations.values() if results.candidates), [])
        if rows and not steps:
            prompt_id, pool = next(iter(by_prompt(rows).items()))
            title = f"{name}, prompt {prompt_id}: {min(len(pool), _MAX_SAMPLES)} of {len(pool)} candidates"
            yield Excerpt(title, [passage for row in pool[:_MAX_SAMPLES] for passage in passages(row)], unfolded=True)
        elif not steps:
            yield Notice(f"{name} has no sample completions. Its candidates will show here after an evaluation.")


def _logged_passages(samples: Sequence[Record]) -> Passages:
    shown, prompt = [], None
    for sample in samples:
        if sample.get("turns"):
            shown += transcript(sample["turns"])
            continue
        if sample.get("prompt") != prompt:
            shown.append(("prompt", _text(prompt := sample.get("prompt"))))
        rewards = json.loads(json.dumps(sample.get("rewards")), parse_float=lambda number: round(float(number), 3))
        label = "completion, not scored" if rewards is None else f"completion, rewards {_text(rewards)}"
        shown.append((label, _text(sample.get("completion"))))
    return shown


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
