"""`train`: the loop over a trainer's steps, and what is said at its end."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

from vpo_jax.errors import UserError
from vpo_jax.model import hosts
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.progress import progress_bar
from vpo_jax.run.sharing import place_of
from vpo_jax.run.trainer import Trainer
from vpo_jax.types import Record


def train(config: TrainConfig) -> Path:
    """Trains, or resumes the run that `config.out` holds, and returns that folder.

    It ends with a short summary on standard error. SIGTERM and Ctrl-C save the run, and then raise `KeyboardInterrupt`.
    """
    trainer, folder = fit(config), Path(config.out or "").expanduser()
    if hosts.is_first_host():
        print(_summary(folder, trainer), file=sys.stderr)
    return folder


def fit(config: TrainConfig) -> Trainer:
    """The loop itself. It returns the trainer once that has finished and saved."""
    if not config.out:
        raise UserError("The run needs a folder. Pass --out=runs/NAME.")
    with contextlib.ExitStack() as signals, Trainer(config) as trainer:
        stop = signals.enter_context(trainer._stop)  # It lasts until the trainer has saved.
        name, steps = Path(trainer._plan.setup.method).name, trainer._run.schedule.steps
        with progress_bar(name, steps, done=trainer.steps_done) as advance:
            while not trainer.finished:
                stop.check()
                groups = trainer.rollout()
                stop.check()
                metrics = trainer.update(groups, trainer.advantages(groups))
                trouble = {name: metrics[name] for name in ("verifier_failures", "unscored") if metrics[name]}
                advance(1, reward=metrics["reward"], loss=metrics["loss"], **trouble)
    return trainer


def _summary(folder: Path, trainer: Trainer) -> str:
    best, run = trainer._progress.get("best"), shlex.quote(str(folder))
    place, limit = place_of(folder), "steps" if trainer.steps_done >= trainer._run.schedule.steps else "token_budget"
    lines = [f"The run in {place} has finished, after {trainer.steps_done} steps. A larger --{limit} extends it."]
    shown = "best@1", trainer._run.evaluation.best_metric, "diversity", *(f"{x}/best@1" for x in trainer._run.parts)
    logs = folder.glob("evaluations.jsonl")
    evaluations = [json.loads(line) for log in logs for line in log.read_text().splitlines() if line]
    for found in [*evaluations[:-1][:1], *evaluations[-1:]]:
        names = [x for x in dict.fromkeys(shown) if x in found["metrics"]]
        lines.append(
            f"Evaluation at step {found['step']}: " + ", ".join(f"{x} {found['metrics'][x]:.3f}" for x in names)
        )
    if best:
        lines.append(f"The checkpoint with the highest {best['best_metric']} is step {best['step']}.")
    chosen = f"--run={run}" + " --step=best" * bool(best)
    lacking = {name: _lacking(own.settings) for name, own in trainer._run.by_part.items()}
    choices = [f" --part={name}" * bool(name) + flags for name, flags in lacking.items()]
    evals = [f"eval {chosen}{flags}" for flags in (choices if any(lacking.values()) else [""])]
    commands = *evals, f"report {run}", f"export {chosen} --out=MODEL_FOLDER"
    return "\n".join([*lines, "Next:", *(f"  vpo {command}" for command in commands)])


def _lacking(settings: Record) -> str:
    """The flags that `vpo eval` needs, since it cannot take them from the run."""
    unseen = " --data=TEST_FILE" * bool(settings["data"] and not settings["eval_data"])
    return " --task=FILE.py:NAME" * bool(settings["task"].startswith("python:")) + unseen
