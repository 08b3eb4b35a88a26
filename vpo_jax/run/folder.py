"""A run's folder: its lock, logs and checkpoints. docs/run-formats.md describes the files."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import filelock
import jax

from vpo_jax.errors import UserError, import_extra
from vpo_jax.files import claim, missing_steps, write_bytes, write_json, write_lines, writing
from vpo_jax.model import hosts, hugging_face
from vpo_jax.rollouts.metrics import sample_record
from vpo_jax.run.checkpoints import Checkpoints
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.description import by_flag, changes, checkpoint_location, has_begun, read_description, upgrade
from vpo_jax.run.edits import edits
from vpo_jax.run.loggers import LOGGERS, Logger
from vpo_jax.run.plan import Output
from vpo_jax.run.sharing import place_of
from vpo_jax.types import Group, Json, Record, Tree

_LOGS = "metrics.jsonl", "samples.jsonl", "evaluations.jsonl"
_OWN_NAMES = "config.json", *_LOGS, "checkpoints", "model", "revisions", "mixture", "results.json"
_TABLE_START = b'{"format": 1'
_UNSAVED = ".unsaved"  # is there until the first checkpoint is whole, and so lets a run start again
_log = logging.getLogger(__name__)


class RunFolder:
    """Every host has one, and writes its part of a checkpoint. The first host writes all else."""

    def __init__(self, output: Output, description: Json, config: TrainConfig, stack: contextlib.ExitStack) -> None:
        """Locks the folder until `stack` closes, unless it holds something that this run would overwrite."""
        if "wandb" in output.log_to:
            import_extra("wandb", "wandb")
        self.path, self._description, self._output, self._stack = output.out, description, output, stack
        self._config, self._loggers = config, list[Logger]()
        self._begun, self._writes = False, hosts.is_first_host()
        description["id"] = hosts.on_first_host(self._claim)
        location = checkpoint_location(self.path, description["config"])
        checkpoints = Checkpoints(location, keep=output.keep_checkpoints)
        stack.callback(self._note_saved, checkpoints)
        self.checkpoints = stack.enter_context(checkpoints)
        self.saved = None if self.checkpoints.latest is None else self.checkpoints.progress()
        self.stored = self.saved and upgrade(self.saved["run"], location)
        if output.checkpoint_dir:
            hosts.on_first_host(self._check_owner)
        if self.saved and self.stored:
            self.check()
            description["id"] = self.stored.get("id", description["id"])
            # Before format 3, a run that started from this one took no copy of its weights.
            self.keep(*self.stored.get("kept", []), *[self.saved["step"]] * (self.stored["format"] < 3))
            logged = self.saved["step"] - bool(self.saved.get("unlogged"))
            hosts.on_first_host(lambda: _warn_of_lost_lines(self.path / "metrics.jsonl", logged))
        elif hosts.on_first_host(lambda: has_begun(self.path) and not (self.path / _UNSAVED).exists()):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are gone from {location}. Put them back, or choose "
                "another --out. To start the run again over its logs, remove its metrics.jsonl."
            )
        hosts.on_first_host(self._own_checkpoints)

    def check(self) -> list[Json]:
        """Refuses to resume another run, or under edits that are not accepted. Returns those that are."""
        if not (self.saved and self.stored):
            return []
        self._require_same(changes(self.stored, self._description))
        found = edits(self.stored, self._description, self._config, self.saved["step"])
        if found and not self._output.accept_edits:
            part, step = found[0]["of"], self.saved["step"]
            raise UserError(
                f"The run's {part} ({by_flag(self._description['config'])[part]}) has been edited since step {step}, "
                "which changes what it learns. Undo the edit, or pass --accept_edits to go on with the new code and "
                f"keep the present checkpoints. Or start a new run from this one, with --model={self.path} and "
                "another --out."
            )
        self._description["edits"] = [*self.stored.get("edits", []), *found]
        self.keep(*self.checkpoints.steps if found else ())
        return found

    def keep(self, *steps: int) -> None:
        """Takes these checkpoints out of the rotation for good."""
        self.checkpoints.kept = self._description["kept"] = sorted({*self.checkpoints.kept, *steps})

    def keep_copies(self, weights: Mapping[str, Tree]) -> None:
        """Of the starting "model" and "teacher". A run that starts again drops those of its earlier start."""
        if not self.saved:
            hosts.on_first_host(self.checkpoints.remove_copies)
        for name, params in weights.items():
            if not self.checkpoints.has_copy(name):
                self.checkpoints.save_copy(name, params)

    def begin(self, model: Path, steps_done: int, *, unlogged: bool = False) -> None:
        """Once: writes the config, and removes what was logged after the checkpoint at `steps_done`.

        `unlogged` says that this step's own metrics and evaluation are still to come.
        """

        def on_first_host() -> None:
            first_step = steps_done + 1 if steps_done else 0
            if not steps_done:
                write_bytes(self.path / _UNSAVED, b"")
                hugging_face.remove_description(self.path / "model")  # An earlier start may have had another model.
            write_json(self.path / "config.json", self._description)
            hugging_face.copy_description(model, self.path / "model")
            for name in _LOGS:
                _truncate(self.path / name, first_step - (unlogged and name != "samples.jsonl"))
            for name in self._output.log_to:
                self._loggers.append(logger := LOGGERS[name](self.path, self._description, first_step))
                self._stack.callback(logger.close)
            if jax.process_count() > 1:
                _log.info("The logs are in %s.", place_of(self.path))

        if not self._begun:
            hosts.on_first_host(on_first_host)
        self._begun = True

    def log_step(self, metrics: Record, shown: Sequence[Group], tables: Mapping[str, Sequence[Record]]) -> None:
        """All of a step but its line of metrics, which waits for the evaluation."""
        if not self._writes:
            return
        samples = [sample_record(group.problem, episode) for group in shown for episode in group.episodes]
        for group in shown:
            part = {"part": group.problem.part} if group.problem.part else {}
            sample = sample_record(group.problem, group.episodes[0])
            self._append("samples.jsonl", {"step": metrics["step"], **part, **sample})
        for name, rows in tables.items():
            self._check_table(name)
            write_lines(self.path / name, (json.dumps({"format": 1, **row}) for row in rows))
        measured = {name: x for name, x in metrics.items() if x is not None and name != "step"}
        for logger in self._loggers:
            logger.log(metrics["step"], measured, samples)

    def log_evaluation(self, step: int, metrics: Record, intervals: Record) -> None:
        self._append("evaluations.jsonl", {"step": step, "metrics": metrics, "intervals": intervals})
        for logger in self._loggers:
            logger.log(step, {f"eval/{name}": value for name, value in metrics.items()}, ())

    def log_metrics(self, metrics: Record) -> None:
        self._append("metrics.jsonl", metrics)

    def save(self, state: dict[str, Tree], progress: Json) -> None:
        """Starts a checkpoint, unless this step has one."""
        if progress["step"] not in (0, self.checkpoints.latest):
            self._sync()
            self.checkpoints.save(state, progress | {"run": self._description})

    def end_step(self, progress: Record) -> None:
        """Adds its outcome to a checkpoint that was saved before the evaluation, and raises if a save has failed."""
        if progress["step"] == self.checkpoints.latest:
            self._sync()
            self.checkpoints.amend({name: progress[name] for name in ("unlogged", "best") if name in progress})
        self.checkpoints.check()
        self._note_saved(self.checkpoints)

    def _check_table(self, name: str) -> None:
        """A method's table may replace only an earlier table."""
        path, own = self.path / name, {*_OWN_NAMES, "eval"} - {"revisions", "mixture"}
        if not path.resolve().is_relative_to(self.path.resolve()) or Path(os.path.normpath(name)).parts[0] in own:
            raise UserError(f"The method's table {name!r} is outside the run's folder, or is the run's. Rename it.")
        if path.exists() and not _TABLE_START.startswith(path.read_bytes()[: len(_TABLE_START)]):
            raise UserError(f"{path} is in the way of the method's table. Move it, and run the same command again.")

    def _note_saved(self, checkpoints: Checkpoints) -> None:
        if self._writes and (self.path / _UNSAVED).exists() and checkpoints.any_whole():
            (self.path / _UNSAVED).unlink()

    def _append(self, name: str, line: Record) -> None:
        if self._writes:
            with writing(self.path / name), (self.path / name).open("ab") as log:
                log.write(json.dumps(line).encode() + b"\n")

    def _sync(self) -> None:
        """Makes the logs last through a power cut, before a checkpoint vouches for them."""
        for name in _LOGS if self._writes else ():
            with writing(self.path / name), (self.path / name).open("ab") as log:
                os.fsync(log.fileno())

    def _claim(self) -> str:
        """Returns the run's id, which a run that starts again before its first checkpoint keeps too."""
        stored, wanted, begun = read_description(self.path), self._description, has_begun(self.path)
        self._require_same(changes(stored, wanted) if stored and begun else [])
        claim(self.path, "run", None if stored is None else [], _OWN_NAMES)
        if stored and begun:  # Without its checkpoints, it would start again over its own logs.
            old, new = (checkpoint_location(self.path, description["config"]) for description in (stored, wanted))
            if "://" not in new and not (Path(new).is_dir() if new == old else any(Path(new).glob("*"))):
                raise UserError(
                    f"{self.path} holds a run whose checkpoints are not in {new}. "
                    "Put them there, or choose another --out."
                )
        try:
            self._stack.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
        except filelock.Timeout:
            raise UserError(f"Another process is running in {self.path}. Stop it, or choose another --out.") from None
        return str(stored.get("id", wanted["id"]) if stored and begun else wanted["id"])

    def _require_same(self, found: Sequence[str]) -> None:
        if found:
            raise UserError(
                f"{self.path} holds a different run: {'; '.join(found)}. Pass the same settings, or choose another "
                f"--out. With --model={self.path} too, the new run goes on from this one's weights."
            )

    def _check_owner(self) -> None:
        """Checkpoints outside a run's folder belong to one `out`, which may have been moved or lost."""
        location, owner = self.checkpoints.location, self.checkpoints.read_owner()
        if owner is None and self.stored:
            owner = _owner(self.stored)
        if owner is None:
            for path in self.checkpoints.unfinished() if not has_begun(self.path) else ():
                raise UserError(f"{location} holds {path.name}, which is no run's. Choose another --checkpoint_dir.")
        elif Path(owner["folder"]) != self.path.resolve():
            there, here = (read_description(folder) for folder in (Path(owner["folder"]), self.path))
            moved = here and here.get("id") == owner["id"]
            if (there and there.get("id") == owner["id"]) or not (moved or Path(owner["out"]) == self.path):
                raise UserError(
                    f"{location} is for the checkpoints of the run in {owner['folder']}. Give this run another "
                    f"--checkpoint_dir, or resume that one with --out={owner['folder']}."
                )

    def _own_checkpoints(self) -> None:
        if self._output.checkpoint_dir:
            self.checkpoints.write_owner(_owner(self._description))
        for path in self.checkpoints.unfinished():
            path.rmtree()


def _owner(description: Record) -> Json:
    out = description["config"]["out"]
    return {"id": description.get("id"), "out": out, "folder": str(Path(out).expanduser().resolve())}


def _truncate(path: Path, first_step: int) -> None:
    """Removes the lines from `first_step` on, and a last one that is torn."""
    kept = b"".join(line for _, line in _lines_before(path, first_step))
    with writing(path), path.open("ab") as log:
        log.truncate(len(kept))
        log.write(b"\n" if kept and not kept.endswith(b"\n") else b"")


def _warn_of_lost_lines(path: Path, last_step: int) -> None:
    if lost := missing_steps((step for step, _ in _lines_before(path, last_step + 1)), last_step):
        _log.warning("%s has no line for these steps: %s.", path, lost)


def _lines_before(path: Path, first_step: int) -> Iterator[tuple[int, bytes]]:
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True) if path.is_file() else (), 1):
        try:
            if (step := json.loads(line)["step"] if line.strip() else -1) >= first_step:
                return
        except (ValueError, KeyError, TypeError):
            if not line.endswith(b"\n"):
                return
            raise UserError(f"{path}, line {number} is damaged. Remove that line to resume.") from None
        yield step, line
