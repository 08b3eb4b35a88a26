"""Runs a study: one warm start, the same trainer for each arm, one evaluation for all."""

import dataclasses
import importlib
import math
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.config.settings import Data, TrainConfig
from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.page import check_page
from vpo_jax.evaluation.runs import read_metrics
from vpo_jax.evaluation.saving import check_folder
from vpo_jax.evaluation.transcript import text_table
from vpo_jax.files import claim, differences, read_json, write_json
from vpo_jax.store.description import records_checksum
from vpo_jax.store.loading import ModelSource
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.train import fit
from vpo_jax.types import Json, Record
from vpo_jax.zoo.studies.page import results_table
from vpo_jax.zoo.studies.study import Findings, Results, Study, Trial
from vpo_jax.zoo.studies.testing import measure_policy

__all__ = ["STUDIES", "Findings", "Results", "Study", "find_study", "format_results", "run_study"]

STUDIES = {
    "maze": "maze:MAZE",
    "baselines": "maze:BASELINES",
    "maze_hard": "maze_hard:MAZE_HARD",
    "staleness": "maze_hard:STALENESS",
    "distil": "distil:DISTIL",
    "protoqa": "protoqa:PROTOQA",
    "protoqa_sets": "protoqa_sets:PROTOQA_SETS",
    "queries": "queries:QUERIES",
    "queries_rates": "queries:QUERIES_RATES",
    "courier": "courier:COURIER",
    "vpr": "agents:VPR",
    "rlvp": "agents:RLVP",
    "rlvp_ablations": "agents:RLVP_ABLATIONS",
    "reves": "reves:REVES",
    "revision": "reves:REVISION",
    "vprm": "vprm:VPRM",
}

_SIZES = "steps", "warm_start_steps", "token_budget", "prompts"


def run_study(
    name: str = "maze",
    *,
    out: str | os.PathLike[str],
    seed: int = 0,
    task: str | None = None,
    scale: float = 1.0,
    model: str | os.PathLike[str] | None = None,
    data: Data | None = None,
    eval_data: Data | None = None,
) -> Results:
    """Writes report.html and results.json, and returns the results. The same call again resumes.

    `task` picks among the study's tasks. `scale` multiplies the training steps, the warm start's too, and the number
    of test problems. `model`, `data` and `eval_data` are for the studies on a real model, which need `data`.
    """
    study = find_study(name)
    task = task or study.tasks[0]
    check_choice(f"task of the study {name!r}:", task, study.tasks)
    if not 0 < scale < math.inf:
        raise UserError(f"scale is {scale}. Make it more than 0.")
    if not study.model and any(given is not None for given in (model, data, eval_data)):
        raise UserError(f"The study {name!r} makes its own model and problems. Leave out --model, --data, --eval_data.")
    if study.split and data is None:
        raise UserError(f"The study {name!r} needs records. Pass --data=FILE, as docs/catalogues/tasks.md shows.")
    sources = {"data": data, "eval_data": eval_data}
    records = {flag: read_records(make_task(task), x) for flag, x in sources.items() if x is not None}
    sizes = {size: math.ceil(scale * getattr(study, size)) for size in _SIZES}
    folder, model = Path(out).expanduser(), os.fspath(model) if model else study.model
    splits = study.split(records["data"], records.get("eval_data")) if study.split else {}
    trial = Trial(study, folder, task, seed, scale, sizes, model, splits)
    shared: Json = {"task": task, "seed": seed, "remat": "none", "checkpoint_every": 0, **study.training}
    shared |= {size: sizes[size] or None for size in _SIZES if size != "prompts"}
    configs = {
        arm: TrainConfig(**shared | _scaled(own, scale), out=str(folder / arm)) for arm, own in study.arms.items()
    }
    identity: Json = {"format": 1, "study": name, "task": task, "seed": seed, "scale": scale}
    if model:
        ModelSource.find(model)
        identity |= {"model": model} | {x: records_checksum(records[x]) if x in records else None for x in sources}
    _claim(folder, identity, list(configs), [f"{split}.jsonl" for split in splits])

    start = study.start(trial)
    settings: Json = {"task": task, "task_options": study.test_options, "seed": seed, "prompts": sizes["prompts"]}
    test = EvalConfig(**settings | dict(start.test), pool=study.pool)
    measured = {}
    for row, own in start.bases.items():
        base = dataclasses.replace(test, **own, model=str(start.model), out=str(folder / row))
        measured[row] = measure_policy(trial, start, base)
    for arm, config in configs.items():
        config = dataclasses.replace(config, **start.training, model=start.model)
        fit(study.prepare(trial, arm, config) if study.prepare else config)
        measured[arm] = measure_policy(trial, start, dataclasses.replace(test, run=config.out))

    histories = {arm: read_metrics(folder / arm) for arm in configs}
    evaluations, results = {arm: evaluation for arm, (evaluation, _) in measured.items()}, {}
    for arm, (_, metrics) in measured.items():
        metrics |= _training_metrics(histories.get(arm, []))
        results[arm] = {metric: metrics[metric] for metric in study.metrics if metric in metrics}
    results |= study.references(trial) if study.references else {}
    words = {**sizes, "prompts": evaluations["base"].prompts, "seed": seed, "task": task, "model": model}
    title, *description = (text.format(**words) for text in (study.title, *study.description))
    write_json(folder / "results.json", identity | {"methods": results})
    study.write_page(folder / "report.html", Findings(title, description, results, evaluations, histories))
    return results


def _claim(folder: Path, identity: Record, arms: Sequence[str], splits: Sequence[str]) -> None:
    """Refuses a folder that holds another study, or someone else's files where this one writes."""
    marker, results = folder / "study.json", folder / "results.json"
    for path in (marker, results):
        if path.exists() and not (path.is_file() and read_json(path).keys() >= {"format", "study", "seed", "scale"}):
            raise UserError(f"{path} is no part of a study by vpo_jax. Move it, or choose another --out.")
    check_page(folder / "report.html")
    for evaluation in (folder / "base", *(folder / arm / "eval" for arm in arms)):
        check_folder(evaluation)
    changes = differences(read_json(marker), identity) if marker.exists() else None
    claim(folder, "study", changes, ("config.json", "results.json", "report.html", "base", "searches", *arms, *splits))
    write_json(marker, identity)


def find_study(name: str) -> Study:
    check_choice("study", name, STUDIES)
    module, _, constant = STUDIES[name].partition(":")
    study: Study = getattr(importlib.import_module(f"vpo_jax.zoo.studies.{module}"), constant)
    return study


def format_results(results: Results) -> str:
    table = results_table(results)
    return text_table(table.heading, (row[0] for row in table.rows), (row[1:] for row in table.rows))


def _scaled(arm: Record, scale: float) -> Json:
    """An arm's annealing keeps its position within the run."""
    return {name: math.ceil(scale * value) if name == "shaping_steps" else value for name, value in arm.items()}


def _training_metrics(history: Sequence[Record]) -> dict[str, float]:
    """The shares of groups and of whole steps without gradient, a usual step's time, and all sampled tokens."""
    if not history:
        return {}
    shares = [line["no_gradient"] for line in history]
    metrics = {"no_gradient": statistics.fmean(shares), "idle_steps": shares.count(1) / len(shares)}
    metrics["step_seconds"] = statistics.median(line["step_seconds"] for line in history)
    return metrics | {name: value for name, value in history[-1].items() if name == "sampled_tokens"}
