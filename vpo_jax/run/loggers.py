"""Where a run's curves and samples go, besides its own files: TensorBoard, and Weights & Biases."""

import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from vpo_jax.errors import UserError, import_extra
from vpo_jax.types import Record


class Logger(Protocol):
    def log(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        """Takes a step's measured metrics and, on some steps, a group of its episodes."""

    def close(self) -> None: ...


class _TensorBoard:
    def __init__(self, folder: Path, description: Record, first_step: int) -> None:
        import tensorboardX

        self._writer = tensorboardX.SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=10)

    def log(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        if samples:  # Indented, so that TensorBoard shows it as code and does not render it as Markdown.
            self._writer.add_text("sample", textwrap.indent(samples[0]["completion"], "    ", lambda _: True), step)

    def close(self) -> None:
        self._writer.close()


class _Wandb:
    """The run's id names the W&B run, so a resumed run continues it. WANDB_* variables choose the rest."""

    def __init__(self, folder: Path, description: Record, first_step: int) -> None:
        self._wandb = wandb = import_extra("wandb", "wandb")
        try:
            self._run = wandb.init(
                id=description["id"],
                resume="allow",
                reinit="create_new",
                dir=folder,
                project=wandb.setup().settings.project or "vpo_jax",
                name=wandb.setup().settings.run_name or folder.resolve().name,
            )
        except wandb.Error as error:
            remedy = "Run `wandb login`, or set WANDB_MODE=offline."
            raise UserError(f"Weights & Biases did not start: {str(error).rstrip('.')}. {remedy}") from error
        self._run.config.update(description["config"], allow_val_change=True)
        # W&B drops what is logged for an earlier step of its own, as it would be after resuming from a checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        rows = [[step, x["prompt"], x["completion"], json.dumps(x["rewards"])] for x in samples]
        table = {"episodes": self._wandb.Table(["step", "prompt", "completion", "rewards"], rows)} if rows else {}
        self._run.log({"step": step, **metrics, **table})

    def close(self) -> None:
        self._run.finish()


LOGGERS: dict[str, Callable[[Path, Record, int], Logger]] = {"tensorboard": _TensorBoard, "wandb": _Wandb}
