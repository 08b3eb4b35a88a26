"""Runs a study: one warm start, the same trainer for each arm, one evaluation for all."""

import dataclasses
import importlib
import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.runs import read_metrics
from vpo_jax.files import read_json
from vpo_jax.run import run_folder, tiny
from vpo_jax.run.config import EvalConfig, TrainConfig
from vpo_jax.run.evaluate import Evaluation, evaluate
from vpo_jax.run.train import train
from vpo_jax.studies.page import results_table
from vpo_jax.tasks.registry import make_task

STUDIES = {
    "maze": "maze:MAZE",
    "baselines": "maze:BASELINES",
    "vpr": "agents:VPR",
    "rlvp": "agents:RLVP",
    "rlvp_ablations": "agents:RLVP_ABLATIONS",
    "reves": "reves:REVES",
    "vprm": "vprm:VPRM",
}

_SIZES = "steps", "warm_start_steps", "token_budget", "prompts"

Results = dict[str, dict[str, float]]  # by arm, then by metric; the warm start is "base"


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a study's page is made from."""

    title: str
    description: list[str]
    results: Results
    evaluations: Mapping[str, Evaluation]
    histories: Mapping[str, Sequence[Mapping[str, Any]]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study:
    title: str
    description: Sequence[str]  # paragraphs, with {task}, {seed} and the _SIZES filled in
    tasks: Sequence[str]  # the first is the default
    warm_start_steps: int
    steps: int
    token_budget: int = 0  # if not 0, an arm ends once it has sampled as many, and `steps` is only a cap
    training: Mapping[str, Any]  # settings that all arms share
    arms: Mapping[str, Mapping[str, Any]]
    prompts: int
    pool: int
    metrics: Sequence[str]
    write_page: Callable[[Path, Findings], None]
    warm_start_options: Mapping[str, Any] | None = None  # task options of the warm start alone
    measure: Callable[[EvalConfig], Mapping[str, float]] | None = None  # further figures of the policy in a config


def run_study(
    name: str = "maze", *, out: str | os.PathLike[str], seed: int = 0, task: str | None = None, scale: float = 1.0
) -> Results:
    """Writes report.html and results.json, and returns the results. The same call again resumes.

    `task` picks among the study's tasks. `scale` multiplies the training steps, the warm start's too, and the number
    of test problems.
    """
    study = find_study(name)
    task = task or study.tasks[0]
    check_choice(f"task of the study {name!r}:", task, study.tasks)
    if not 0 < scale < math.inf:
        raise UserError(f"scale is {scale}. Make it more than 0.")
    sizes = {size: math.ceil(scale * getattr(study, size)) for size in _SIZES}
    folder = Path(out).expanduser()
    shared: dict[str, Any] = {"task": task, "seed": seed, "remat": "none", "checkpoint_every": 0, **study.training}
    shared |= {size: sizes[size] or None for size in _SIZES if size != "prompts"}
    configs = {
        arm: TrainConfig(**shared | _scaled(own, scale), out=str(folder / arm)) for arm, own in study.arms.items()
    }
    identity = {"format": 1, "study": name, "task": task, "seed": seed, "scale": scale}
    _claim(folder, identity)

    small = make_task(task, study.warm_start_options, small=True)
    base = tiny.warm_start(small, small.records("train"), seed=seed, steps=sizes["warm_start_steps"])
    test = EvalConfig(task=task, task_options={}, seed=seed, prompts=sizes["prompts"], pool=study.pool)
    tests = {"base": dataclasses.replace(test, model=str(base), out=str(folder / "base"))}
    evaluations = {"base": evaluate(tests["base"])}
    for arm, config in configs.items():
        tests[arm] = dataclasses.replace(test, run=str(train(dataclasses.replace(config, model=str(base)))))
        evaluations[arm] = evaluate(tests[arm])

    histories = {arm: read_metrics(folder / arm) for arm in configs}
    results = {}
    for arm, evaluation in evaluations.items():
        figures = evaluation.metrics | _training_figures(histories.get(arm, []))
        figures |= study.measure(tests[arm]) if study.measure else {}
        results[arm] = {metric: figures[metric] for metric in study.metrics if metric in figures}
    title, *description = (text.format(**sizes, seed=seed, task=task) for text in (study.title, *study.description))
    run_folder.write_json(folder / "results.json", identity | {"methods": results})
    study.write_page(folder / "report.html", Findings(title, description, results, evaluations, histories))
    return results


def find_study(name: str) -> Study:
    check_choice("study", name, STUDIES)
    module, _, constant = STUDIES[name].partition(":")
    return getattr(importlib.import_module(f"vpo_jax.studies.{module}"), constant)


def format_results(results: Results) -> str:
    table = results_table(results)
    rows = [table.heading, *table.rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)


def _scaled(arm: Mapping[str, Any], scale: float) -> dict[str, Any]:
    """An arm's annealing keeps its place within the run."""
    return {name: math.ceil(scale * value) if name == "shaping_steps" else value for name, value in arm.items()}


def _training_figures(history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The shares of groups and of whole steps without gradient, and the tokens sampled in all."""
    if not history:
        return {}
    shares = [line["no_gradient"] for line in history]
    figures = {"no_gradient": statistics.fmean(shares), "idle_steps": shares.count(1) / len(shares)}
    return figures | {name: value for name, value in history[-1].items() if name == "sampled_tokens"}


def _claim(folder: Path, identity: dict[str, Any]) -> None:
    """Marks the folder as this study's, unless it holds something else."""
    marker = folder / "study.json"
    if marker.exists():
        stored = read_json(marker)
        if changes := [
            f"{k} is {stored.get(k)!r} there and {v!r} here" for k, v in identity.items() if stored.get(k) != v
        ]:
            raise UserError(f"{folder} holds a different study: {'; '.join(changes)}. Choose another --out.")
    elif folder.is_file() or any((folder / name).exists() for name in ("config.json", "results.json", "report.html")):
        raise UserError(f"{folder} holds something other than this study. Choose another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    run_folder.write_json(marker, identity)
