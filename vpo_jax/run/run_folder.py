"""A run's folder: its config, its logs and its lock. docs/run-formats.md describes the files."""

import contextlib
import dataclasses
import importlib.metadata
import json
import os
import platform
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

import vpo_jax
from vpo_jax.errors import UserError
from vpo_jax.files import read_json
from vpo_jax.run.checkpoints import check_location
from vpo_jax.run.config import TrainConfig
from vpo_jax.tasks.registry import task_spec

FORMAT = 1

_OWN_NAMES = ("config.json", "metrics.jsonl", "samples.jsonl", "checkpoints", "model", "revisions", "results.json")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers", "tokenizers")
_NEW_OUT = "Pass the same settings to resume it, or choose another --out."


def describe(config: TrainConfig, data_checksum: str) -> dict[str, Any]:
    """The content of config.json."""
    values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    values["task"] = task_spec(config.task)
    values["checkpoint_dir"] = config.checkpoint_dir and check_location(config.checkpoint_dir)
    for name in ("model", "data", "eval_data"):
        if not isinstance(values[name], str | None):
            values[name] = "python:records"
        elif values[name] and values[name] != "tiny" and Path(values[name]).expanduser().exists():
            values[name] = str(Path(values[name]).expanduser().resolve())
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "format": FORMAT,
        "config": json.loads(json.dumps(values, default=str)),
        "checksums": {"data": data_checksum},
        "versions": {"vpo_jax": vpo_jax.__version__, "python": platform.python_version(), **versions},
    }


def read_description(folder: Path) -> dict[str, Any] | None:
    """A run's config.json, or None if the folder holds no run."""
    if not (folder / "config.json").is_file():
        return None
    description = read_json(folder / "config.json")
    if not isinstance(description.get("config"), dict) or not isinstance(description.get("format"), int):
        return None
    if description["format"] > FORMAT:
        raise UserError(f"The run in {folder} has format {description['format']}, past {FORMAT}. Upgrade vpo_jax.")
    return description


def checkpoint_location(folder: Path, settings: Mapping[str, Any]) -> str:
    return settings["checkpoint_dir"] or str(folder / "checkpoints")


def check_same_run(place: object, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    """Refuses to go on with a run under settings that would make it another, and names the difference."""
    old, new = stored["config"], wanted["config"]
    changes = [
        f"{field.name} is {old[field.name]!r} there and {new[field.name]!r} here"
        for field in dataclasses.fields(TrainConfig)
        if not field.metadata["may_change"]
        and field.name in old
        and _identity(field.name, old[field.name]) != _identity(field.name, new[field.name])
    ]
    for name, checksum in wanted["checksums"].items():
        if not changes and stored["checksums"].get(name, checksum) != checksum:
            changes.append(f"the content of its {name} ({old[name] or old['task']}) differs from this one's")
    if changes:
        raise UserError(f"{place} holds a different run: {'; '.join(changes)}. {_NEW_OUT}")


def _identity(name: str, value: Any) -> Any:
    """Files may move. Checksums tell whether the data and the model are the same."""
    if name == "data" or (name in ("model", "checkpoint_dir") and os.path.isabs(value or "")):
        return None if name != "checkpoint_dir" else "folder"
    return os.path.basename(value) if name == "task" else value or None


class RunFolder:
    """Only the first host has one."""

    def __init__(self, out: str) -> None:
        if "://" in out:
            raise UserError(f"--out must be a folder, since logs are appended to. Pass --checkpoint_dir={out} too.")
        self.path = Path(out).expanduser()
        self._stack = contextlib.ExitStack()

    def claim(self, description: Mapping[str, Any]) -> None:
        """Locks the folder, unless it holds something that this run would overwrite."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --out a folder.")
        self.check(description)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"Another process is running in {self.path}. Stop it, or choose another --out.") from None

    def check(self, description: Mapping[str, Any]) -> None:
        if (stored := read_description(self.path)) is not None:
            metrics = self.path / "metrics.jsonl"
            if (metrics.exists() and metrics.stat().st_size) or any(self.path.glob("checkpoints/*")):
                check_same_run(self.path, stored, description)  # A run that never took a step has nothing to lose.
                self._check_checkpoints(stored, description)
        elif found := [name for name in _OWN_NAMES if (self.path / name).is_file() or any(self.path.glob(f"{name}/*"))]:
            raise UserError(f"{self.path} holds {found[0]}, but no run of vpo_jax. Choose another --out.")

    def _check_checkpoints(self, stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
        """Without its checkpoints a run would start again, over its own logs."""
        old, new = (checkpoint_location(self.path, description["config"]) for description in (stored, wanted))
        if "://" not in new and not (Path(new).is_dir() if new == old else any(Path(new).glob("*"))):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are not in {new}. Put them there, or choose another --out."
            )

    def begin(self, description: Mapping[str, Any], steps_done: int) -> None:
        """Writes the config, and opens the logs, less whatever was logged after the checkpoint at `steps_done`."""
        import tensorboardX

        write_json(self.path / "config.json", description)
        self._metrics, self._samples = (
            self._stack.enter_context(_open_log(self.path / name, steps_done))
            for name in ("metrics.jsonl", "samples.jsonl")
        )
        board = tensorboardX.SummaryWriter(str(self.path / "tensorboard"), purge_step=steps_done + 1, flush_secs=10)
        self._board = self._stack.enter_context(board)

    def log(self, metrics: Mapping[str, Any], sample: Mapping[str, Any] | None) -> None:
        step = metrics["step"]
        _append(self._metrics, metrics)
        for name, value in metrics.items():
            if value is not None and name != "step":
                self._board.add_scalar(name, value, step)
        if sample:
            _append(self._samples, {"step": step, **sample})
            # Indented, so that TensorBoard shows it as code and does not render it as Markdown.
            self._board.add_text("sample", textwrap.indent(sample["completion"], "    ", lambda _: True), step)

    def write_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """Keeps what a method has made, for users to read."""
        (self.path / name).parent.mkdir(exist_ok=True)
        _replace(self.path / name, "".join(json.dumps({"format": FORMAT, **row}) + "\n" for row in rows))

    def sync(self) -> None:
        """Makes the logs last through a power cut, as the checkpoint that follows will."""
        for log in (self._metrics, self._samples):
            os.fsync(log.fileno())

    def close(self) -> None:
        self._stack.close()


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    _replace(path, json.dumps(content, indent=2) + "\n")


def _replace(path: Path, text: str) -> None:
    """A reader sees the old file or the whole new one."""
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text)
    partial.replace(path)


@contextlib.contextmanager
def _open_log(path: Path, steps_done: int) -> Iterator[Any]:
    with path.open("a+b") as log:
        log.seek(0)
        kept = 0
        for number, line in enumerate(log, 1):
            try:
                if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > steps_done):
                    break
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{path}, line {number} is damaged. Remove that line to resume.") from None
            kept += len(line)
        log.truncate(kept)
        yield log


def _append(log: Any, line: Mapping[str, Any]) -> None:
    log.write(json.dumps(line).encode() + b"\n")
    log.flush()
