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
from vpo_jax.zoo.studies.study import Start, Study, Trial


def at_best_temperature(trial: Trial, start: Start, test: EvalConfig) -> EvalConfig:
    """No test problem has a say in it."""
    study = trial.study
    if not study.temperatures:
        return test
    settings = {"prompts": math.ceil(trial.scale * study.validation_prompts), **start.validation}

    def score(temperature: float) -> float:
        out = Path(test.run or str(test.out)) / "validation" / f"{temperature:g}"
        config = dataclasses.replace(test, **settings, temperature=temperature, out=str(out))
        return evaluate_once(study, config).metrics[study.chosen_by]

    return dataclasses.replace(test, temperature=max(study.temperatures, key=score))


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
    return Evaluation(**vars(summarize(rows, seed=test.seed)), candidates=rows)
