"""Where a run's curves and samples go, besides its own files: TensorBoard, and Weights & Biases."""

import json
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from vpo_jax.errors import UserError, import_extra
from vpo_jax.files import writing
from vpo_jax.types import Record

_SECONDS_BETWEEN_FLUSHES = 10


class Logger(Protocol):
    def log(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        """Takes a step's measured metrics and, on some steps, a group of its episodes."""

    def close(self) -> None: ...


class _TensorBoard:
    """It writes in the caller's thread. The thread of a `SummaryWriter` dies of a full disk, and its queue blocks."""

    def __init__(self, folder: Path, description: Record, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder, self._flushed = folder / "tensorboard", 0.0
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            self._writer = EventsWriter(str(self._folder / "events"), f".{time.time_ns()}")
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))  # It hides the older later steps.

    def log(self, step: int, metrics: Record, samples: Sequence[Record]) -> None:
        from tensorboardX import summary

        for name, value in metrics.items():
            self._write(step, summary=summary.scalar(name, value))
        if samples:  # Indented, so that TensorBoard shows it as code and does not render it as Markdown.
            text = textwrap.indent(samples[0]["completion"], "    ", lambda _: True)
            self._write(step, summary=summary.text("sample", text))
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            self._flushed = time.monotonic()
            with writing(self._folder):
                self._writer.flush()

    def close(self) -> None:
        with writing(self._folder):
            self._writer.close()

    def _write(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))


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
                settings=wandb.Settings(x_disable_meta=True),  # That has the command line, with any secret in it.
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
