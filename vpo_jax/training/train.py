"""`train`: the loop over a trainer's steps, and what is said at its end."""

import contextlib
import shlex
import sys
from pathlib import Path

from vpo_jax import hosts
from vpo_jax.config.plan import PartPlan, Plan
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.progress_bar import progress_bar
from vpo_jax.store.logs import read_log
from vpo_jax.store.progress import Progress
from vpo_jax.training.assembly import open_run
from vpo_jax.training.trainer import Trainer
from vpo_jax.user_file import LABEL


def train(config: TrainConfig) -> Path:
    """Trains, or resumes the run that `config.out` holds, and returns that folder.

    It ends with a short summary on standard error. SIGTERM and Ctrl-C save the run, and then raise `KeyboardInterrupt`.
    """
    summary = fit(config)
    if hosts.is_first_host():
        print(summary, file=sys.stderr)
    return Path(config.out or "").expanduser()


def fit(config: TrainConfig) -> str:
    """The loop itself. It returns the summary once the run has finished and saved."""
    if not config.out:
        raise UserError("The run needs a folder. Pass --out=runs/NAME.")
    components = open_run(config)
    plan, stop = components.run.plan, components.actor.stop
    with contextlib.ExitStack() as signals, Trainer(components) as trainer:
        signals.enter_context(stop)  # It lasts until the trainer has saved.
        with progress_bar(Path(plan.method.method).name, plan.schedule.steps, done=trainer.steps_done) as advance:
            while not trainer.finished:
                stop.check()
                metrics = trainer.step()
                trouble = {name: metrics[name] for name in ("verifier_failures", "unscored") if metrics[name]}
                advance(1, reward=metrics["reward"], loss=metrics["loss"], **trouble)
    return _summary(Path(config.out).expanduser(), plan, trainer._progress)


def _summary(folder: Path, plan: Plan, progress: Progress) -> str:
    best, run = progress.best, shlex.quote(str(folder))
    place, limit = hosts.place_of(folder), "steps" if progress.step >= plan.schedule.steps else "token_budget"
    lines = [f"The run in {place} has finished, after {progress.step} steps. A larger --{limit} extends it."]
    shown = "best@1", plan.validation.metric, "diversity", *(f"{name}/best@1" for name in plan.parts)
    evaluations = read_log(folder / "evaluations.jsonl")
    for found in [*evaluations[:-1][:1], *evaluations[-1:]]:
        figures = [f"{name} {found['metrics'][name]:.3f}" for name in dict.fromkeys(shown) if name in found["metrics"]]
        lines.append(f"Evaluation at step {found['step']}: {', '.join(figures)}")
    if best:
        lines.append(f"The checkpoint with the highest {best['best_metric']} is step {best['step']}.")
    chosen = f"--run={run}" + " --step=best" * bool(best)
    lacking = {name: _lacking(part) for name, part in plan.parts.items()}
    choices = [f" --part={name}" * bool(name) + flags for name, flags in lacking.items()]
    evals = [f"eval {chosen}{flags}" for flags in (choices if any(lacking.values()) else [""])]
    commands = *evals, f"report {run}", f"export {chosen} --out=MODEL_FOLDER"
    return "\n".join([*lines, "Next:", *(f"  vpo {command}" for command in commands)])


def _lacking(part: PartPlan) -> str:
    """The flags that `vpo eval` needs, since it cannot take them from the run."""
    unseen = " --data=TEST_FILE" * bool(part.data and not part.eval_data)
    return " --task=FILE.py:NAME" * part.task.startswith(LABEL) + unseen
