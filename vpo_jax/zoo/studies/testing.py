"""How a study tests a policy: at its own best temperature, and only once."""

import dataclasses
import math
from pathlib import Path

from vpo_jax import hosts
from vpo_jax.config.evaluation import EvalConfig
from vpo_jax.evaluation.candidates import by_prompt, read_candidates, write_candidates
from vpo_jax.evaluation.evaluate import Evaluation, evaluate
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.evaluation.plan import EvalPlan
from vpo_jax.evaluation.saving import TABLE, check_folder
from vpo_jax.files import differences
from vpo_jax.types import Value
from vpo_jax.zoo.studies.study import Start, Study, Trial


def measure_policy(trial: Trial, start: Start, test: EvalConfig) -> tuple[Evaluation, dict[str, float]]:
    """Its evaluation and its metrics. No test problem has a say in the temperature."""
    study, folder = trial.study, Path(test.run or str(test.out))
    settings = {"prompts": math.ceil(trial.scale * study.validation_prompts), **start.validation}

    def at(temperature: float, place: str, **own: Value) -> dict[str, float]:
        out = str(folder / place / f"{temperature:g}")
        return evaluate_once(study, dataclasses.replace(test, **own, temperature=temperature, out=out)).metrics

    test = dataclasses.replace(test, temperature=study.tested_at.get(folder.name, test.temperature))
    tries = {x: at(x, "validation", **settings) for x in study.temperatures}
    best = {name: max(tries, key=lambda x: tries[x][name]) for name in (study.chosen_by, *study.also_tuned) if tries}
    test = dataclasses.replace(test, temperature=best.get(study.chosen_by, test.temperature))
    if start.test == start.validation:  # A study that only tunes has this table already.
        test = dataclasses.replace(test, out=str(folder / "validation" / f"{test.temperature:g}"))
    evaluation = evaluate_once(study, test)
    metrics = evaluation.metrics | dict(study.measure(test) if study.measure else {})
    metrics |= {"temperature": study.tested_at[folder.name]} if folder.name in study.tested_at else {}
    for name, temperature in best.items():
        metrics[f"tuned/{name}"] = (metrics if temperature == test.temperature else at(temperature, "tuned"))[name]
        if name == study.chosen_by:
            metrics |= {"temperature": temperature, "validation": tries[temperature][name]}
    return evaluation, metrics


def evaluate_once(study: Study, test: EvalConfig) -> Evaluation:
    """A study that is continued reads the tables that it has made. Its own figures are stored on their rows."""
    plan = EvalPlan.open(test, inside_run="eval")
    table = Path(str(plan.out)) / TABLE
    # The study's folder may have moved, and `vpo eval` may have measured one of its runs since.
    wanted = {name: x for name, x in plan.label.items() if name not in ("model", "data")} | {"pool": test.pool}
    made = (stored := check_folder(table.parent)) and table.exists() and not differences(stored, wanted)
    rows = read_candidates(table) if made else evaluate(test).candidates
    if study.figures:
        own = study.figures(test, by_prompt(rows))
        rows = [dataclasses.replace(row, figures={**(row.figures or {}), **own[row.prompt_id]}) for row in rows]
        if hosts.is_first_host():
            write_candidates(rows, table)
    return Evaluation(**vars(summarize(rows, ks=study.ks, seed=test.seed)), candidates=rows)
