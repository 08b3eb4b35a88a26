"""A run's folder: its lock, logs and checkpoints. docs/formats.md describes the files."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import filelock
import jax

from vpo_jax import hosts
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError, import_extra
from vpo_jax.files import claim, write_bytes, write_json, write_lines
from vpo_jax.model import hugging_face
from vpo_jax.model.architecture import read_architecture
from vpo_jax.rollouts.metrics import sample_record
from vpo_jax.store import logs
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.description import by_flag, changes, checkpoint_location, field_of, has_begun, read_description
from vpo_jax.store.edits import edits
from vpo_jax.store.loading import Copy, ModelSource
from vpo_jax.store.loggers import LOGGERS, Logger
from vpo_jax.store.migrations import RUN_FORMAT
from vpo_jax.store.progress import Progress
from vpo_jax.store.sharing import share_run
from vpo_jax.types import Group, Json, Record, Tree

_LOGS = "metrics.jsonl", "samples.jsonl", "evaluations.jsonl"
_OWN_NAMES = "config.json", *_LOGS, "checkpoints", "model", "revisions", "mixture", "results.json"
_TABLE_START = b'{"format": 1'
_UNSAVED = ".unsaved"  # is there until the first checkpoint is whole, and so lets a run start again
_log = logging.getLogger(__name__)


class RunFolder:
    """Every host has one, and writes its part of a checkpoint. The first host writes all else."""

    def __init__(self, description: Json, config: TrainConfig, stack: contextlib.ExitStack) -> None:
        """Locks the folder until `stack` closes, unless it holds something that this run would overwrite."""
        if "wandb" in config.log_to:
            import_extra("wandb", "wandb")
        self.path, self._description = Path(config.out or "").expanduser(), description
        self._stack = stack.enter_context(contextlib.ExitStack())  # Loggers join it after `stack` has been handed on.
        self._config, self._loggers = config, list[Logger]()
        self._begun, self._writes = False, hosts.is_first_host()
        description["id"] = hosts.on_first_host(self._claim)
        location = checkpoint_location(self.path, description["config"])
        checkpoints = Checkpoints(location, keep=config.keep_checkpoints)
        stack.callback(self._note_saved, checkpoints)
        self.checkpoints = stack.enter_context(checkpoints)
        # The last checkpoint's progress and description, if the run resumes.
        self.progress: Progress | None = None
        self.stored: Json | None = None
        if checkpoints.latest is not None:
            self.progress, self.stored = checkpoints.progress()
        if config.checkpoint_dir:
            hosts.on_first_host(self._check_owner)
        if self.progress and self.stored:
            self._check(self.stored, self.progress.step)
            description["id"] = self.stored["id"] or description["id"]
            self.keep(*self.stored["kept"])
            hosts.on_first_host(functools.partial(self._check_metrics, self.progress))
        elif hosts.on_first_host(lambda: has_begun(self.path) and not (self.path / _UNSAVED).exists()):
            raise UserError(
                f"{self.path} holds a run whose checkpoints are gone from {location}. Put them back, or choose "
                "another --out. To start the run again over its logs, remove its metrics.jsonl."
            )
        hosts.on_first_host(self._own_checkpoints)

    def starting(self, role: str, source: ModelSource) -> ModelSource:
        """The starting "model" or the "teacher": this run's own copy, if it has one and is not given another."""
        same = self.stored and self.stored["config"][role] == self._description["config"][role]
        if not (self.stored and same and self.checkpoints.has_copy(role)):
            return source
        share_run(self.path)  # Only the first host has written the description of its model.
        if role == "model" and (self.path / "model" / "config.json").exists():
            source = ModelSource(self.stored["base"], self.path / "model", read_architecture(self.path / "model"))
        copy = Copy(self.checkpoints.location, role, self.stored["frozen_rank"] if role == "model" else 0)
        return dataclasses.replace(source, copy=copy, is_transient=False)

    def keep_copy(self, role: str, params: Tree) -> None:
        """Of starting weights whose source may be rotated away. Their checksum must be in the description."""
        self._require_same(self.stored)
        if not self.checkpoints.has_copy(role):
            self.checkpoints.save_copy(role, params)

    def resume(self) -> Progress:
        """The last checkpoint's progress, once the description is complete. Accepted edits go on record."""
        assert self.stored and self.progress
        found = self._check(self.stored, self.progress.step)
        self._description["edits"] = [*self.stored["edits"], *found]
        self.keep(*self.checkpoints.steps if found else ())
        new_reward = any(field_of(edit["of"]) == "task" for edit in found)
        return dataclasses.replace(self.progress, best=None) if new_reward else self.progress

    def keep(self, *steps: int) -> None:
        """Takes these checkpoints out of the rotation for good."""
        self.checkpoints.kept = self._description["kept"] = sorted({*self.checkpoints.kept, *steps})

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
                logs.truncate(self.path / name, first_step - (unlogged and name != "samples.jsonl"))
            for name in self._config.log_to:
                self._loggers.append(logger := LOGGERS[name](self.path, self._description, first_step))
                self._stack.callback(logger.close)
            if jax.process_count() > 1:
                _log.info("The logs are in %s.", hosts.place_of(self.path))

        if not self._begun:
            hosts.on_first_host(on_first_host)
        self._begun = True

    def log_step(self, metrics: Record, shown: Sequence[Group], tables: Mapping[str, Sequence[Record]]) -> None:
        """All of a step but its line of metrics, which waits for the evaluation."""
        for name, rows in tables.items():
            hosts.on_first_host(functools.partial(self._write_table, name, rows))
        if not self._writes:
            return
        samples = [sample_record(group.problem, episode) for group in shown for episode in group.episodes]
        for group in shown:
            part = {"part": group.problem.part} if group.problem.part else {}
            sample = sample_record(group.problem, group.episodes[0])
            self._append("samples.jsonl", {"step": metrics["step"], **part, **sample})
        measured = {name: x for name, x in metrics.items() if x is not None and name != "step"}
        for logger in self._loggers:
            logger.log(metrics["step"], measured, samples)

    def log_evaluation(self, step: int, metrics: Record, intervals: Record) -> None:
        self._append("evaluations.jsonl", {"step": step, "metrics": metrics, "intervals": intervals})
        for logger in self._loggers:
            logger.log(step, {f"eval/{name}": value for name, value in metrics.items()}, ())

    def log_metrics(self, metrics: Record) -> None:
        self._append("metrics.jsonl", metrics)

    def save(self, state: dict[str, Tree], progress: Progress) -> None:
        """Starts a checkpoint, unless this step has one."""
        if progress.step not in (0, self.checkpoints.latest):
            self._sync()
            self.checkpoints.save(state, progress, self._description)

    def amend(self, progress: Progress) -> None:
        """Brings this step's checkpoint up to date, if it has one, and raises if a save has failed."""
        if progress.step == self.checkpoints.latest:
            self._sync()
            self.checkpoints.amend(progress)
        self.checkpoints.check()
        self._note_saved(self.checkpoints)

    def _check(self, stored: Json, step: int) -> list[Json]:
        """Refuses to resume another run, or under edits that are not accepted. Returns those that are."""
        self._require_same(stored)
        found = edits(stored, self._description, self._config, step)
        for edited in (edit["of"] for edit in found if not self._config.accept_edits):
            raise UserError(
                f"The run's {edited} ({by_flag(self._description['config'])[edited]}) has been edited since step "
                f"{step}, which changes what it learns. Undo the edit, or pass --accept_edits to go on with the new "
                f"code and keep the present checkpoints. Or start a new run from this one, with "
                f"--model={self.path} and another --out."
            )
        return found

    def _check_metrics(self, progress: Progress) -> None:
        path = self.path / "metrics.jsonl"
        logged = [line["step"] for line in logs.read_log(path)]
        logs.warn_of_missing_steps(path, logged, progress.step - bool(progress.unlogged))

    def _write_table(self, name: str, rows: Sequence[Record]) -> None:
        """A method's table may replace only an earlier table."""
        path, own = self.path / name, {*_OWN_NAMES, "eval"} - {"revisions", "mixture"}
        if not path.resolve().is_relative_to(self.path.resolve()) or Path(os.path.normpath(name)).parts[0] in own:
            raise UserError(f"The method's table {name!r} is outside the run's folder, or is the run's. Rename it.")
        if path.exists() and not _TABLE_START.startswith(path.read_bytes()[: len(_TABLE_START)]):
            raise UserError(f"{path} is in the way of the method's table. Move it, and run the same command again.")
        write_lines(path, (json.dumps({"format": 1, **row}) for row in rows))

    def _note_saved(self, checkpoints: Checkpoints) -> None:
        if self._writes and (self.path / _UNSAVED).exists() and checkpoints.any_whole():
            (self.path / _UNSAVED).unlink()

    def _append(self, name: str, line: Record) -> None:
        if self._writes:
            logs.append(self.path / name, line)

    def _sync(self) -> None:
        """Makes the logs last through a power cut, before a checkpoint vouches for them."""
        for name in _LOGS if self._writes else ():
            logs.sync(self.path / name)

    def _claim(self) -> str:
        """Returns the run's id, which a run that starts again before its first checkpoint keeps too."""
        stored, wanted, begun = read_description(self.path), self._description, has_begun(self.path)
        self._require_same(stored if begun else None)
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
        return str((stored["id"] if stored and begun else None) or wanted["id"])

    def _require_same(self, stored: Record | None) -> None:
        if stored and stored["format"] < RUN_FORMAT and self._config.accept_edits:  # Records were read otherwise then.
            stored = {**stored, "checksums": {x: v for x, v in stored["checksums"].items() if field_of(x) != "data"}}
        if found := changes(stored, self._description) if stored else []:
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
            moved = here and here["id"] == owner["id"]
            if (there and there["id"] == owner["id"]) or not (moved or Path(owner["out"]) == self.path):
                raise UserError(
                    f"{location} is for the checkpoints of the run in {owner['folder']}. Give this run another "
                    f"--checkpoint_dir, or resume that one with --out={owner['folder']}."
                )

    def _own_checkpoints(self) -> None:
        if self._config.checkpoint_dir:
            self.checkpoints.write_owner(_owner(self._description))
        for path in self.checkpoints.unfinished():
            path.rmtree()
        if not self.progress:  # It starts again, perhaps from another model.
            self.checkpoints.remove_copies()


def check_unused(folder: Path) -> None:
    """Refuses a folder that holds no run, but files that one would write."""
    if folder.exists() and read_description(folder) is None:
        claim(folder, "run", None, _OWN_NAMES)


def _owner(description: Record) -> Json:
    out = description["config"]["out"]
    return {"id": description["id"], "out": out, "folder": str(Path(out).expanduser().resolve())}
