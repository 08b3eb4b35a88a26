"""Orbax checkpoints: asynchronous, atomic, and restored onto whatever mesh is there now."""

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Self, cast

import jax

from vpo_jax import hosts
from vpo_jax.errors import UserError, import_extra
from vpo_jax.files import check_renames
from vpo_jax.store.migrations import upgrade_progress
from vpo_jax.store.progress import Progress
from vpo_jax.types import Json, Tree, Value

_EVALUATED, _OWNER = "evaluated.json", "owner.json"
_SAVED_NAME = r"(\d+|starting_model|starting_teacher)(\.orbax-checkpoint-tmp.*)?"


class CheckpointError(OSError):
    """A checkpoint could not be written or read."""


class Checkpoints:
    """The last `keep` checkpoints, the best one and those in `kept`, in a folder or under a bucket URL.

    Without `keep`, they are only read. Each holds the array trees "params", "optimizer" and any "head", and
    "progress", which is JSON. A step is saved before it is evaluated, so what that adds to the progress is a file
    beside them.
    """

    def __init__(self, location: str, *, keep: int | None = None) -> None:
        import orbax.checkpoint as ocp

        self.location = check_location(location)
        self.kept: Collection[int] = ()
        self._ocp, self._keep = ocp, keep or 0
        self._best: Value = None
        if keep is None:
            options = ocp.CheckpointManagerOptions(create=False)
        else:
            _check_writable(self.location)
            options = ocp.CheckpointManagerOptions(preservation_policy=self)
        with self._explained("open"):
            self._manager = ocp.CheckpointManager(self.location, options=options)
        if len(set(hosts.gather(self.latest is None))) > 1:
            raise UserError(f"Only some hosts have the checkpoints in {self.location}. Copy them to every host.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Waits for a save that is under way, even after another error."""
        with contextlib.suppress(*([CheckpointError] if kind else [])), self._explained("write"):
            self._manager.close()

    @property
    def latest(self) -> int | None:
        return max(self.steps, default=None)

    @property
    def steps(self) -> list[int]:
        return sorted(self._manager.all_steps())

    def read_owner(self) -> Json | None:
        """Which run's folder they belong to, if they lie outside it."""
        with self._explained("read"):
            file = self._manager.directory / _OWNER
            return dict(json.loads(file.read_text())) if file.exists() else None

    def write_owner(self, owner: Json) -> None:
        with self._explained("write"):
            self._write(self._manager.directory / _OWNER, owner)

    def unfinished(self) -> list[Value]:
        """The folders that are named like a save which was cut short.

        Orbax's own clean-up is not used: in a bucket, it removes every folder that is no checkpoint.
        """
        names = [path for path in self._manager.directory.iterdir() if re.fullmatch(_SAVED_NAME, path.name)]
        return [path for path in names if not self._ocp.utils.is_checkpoint_finalized(path)]

    def has_copy(self, name: str) -> bool:
        path = self._manager.directory / f"starting_{name}"
        return bool(path.exists() and self._ocp.utils.is_checkpoint_finalized(path))

    def save_copy(self, name: str, params: Tree) -> None:
        """Keeps the weights of the run's starting "model" or "teacher", whose own source may be rotated away."""
        with self._explained("write"), self._ocp.StandardCheckpointer() as saver:
            saver.save(self._manager.directory / f"starting_{name}", params)

    def remove_copies(self) -> None:
        for name in filter(self.has_copy, ("model", "teacher")):
            (self._manager.directory / f"starting_{name}").rmtree()

    def restore_copy(self, name: str, like: Tree) -> Tree:
        with self._explained("read"), self._ocp.StandardCheckpointer() as reader:
            return reader.restore(self._manager.directory / f"starting_{name}", like)

    def find(self, step: int | str | None) -> int:
        """The checkpoint that a step's number, "best" or None, for the latest, stands for."""
        if self.latest is None:
            raise UserError(f"The run has no checkpoint in {self.location} yet. Let it reach one.")
        if step == "best" and not (step := (self.progress()[0].best or {}).get("step")):
            raise UserError("This run has no best checkpoint, as it has evaluated none. Train with --eval_every.")
        if step is not None and step not in (kept := self.steps):
            raise UserError(f"{self.location} has no checkpoint of step {step}. It has: {', '.join(map(str, kept))}.")
        return int(step or self.latest)

    def save(self, state: dict[str, Tree], progress: Progress, description: Json) -> None:
        """Returns once the arrays are copied. The files are written, and old ones removed, in the background."""
        args = self._ocp.args
        items = {name: args.StandardSave(tree) for name, tree in state.items() if jax.tree.leaves(tree)}
        items["progress"] = args.JsonSave(vars(progress) | {"run": description})
        self._best = progress.best and progress.best["step"]
        with self._explained("write"):
            self._manager.save(progress.step, args=args.Composite(**items), force=True)

    def amend(self, progress: Progress) -> None:
        """Changes the latest checkpoint's progress, and removes a checkpoint that is no longer the best."""
        self._best = progress.best and progress.best["step"]
        changes = {"unlogged": progress.unlogged, "best": progress.best, "state": progress.state}
        with self._explained("write"):
            self._manager.wait_until_finished()
            hosts.on_first_host(lambda: self._write(self._manager.directory / str(self.latest) / _EVALUATED, changes))
            for step in sorted({*self.steps} - self._preserved(self.steps)):
                self._manager.delete(step)

    def any_whole(self) -> bool:
        """Whether a save has come to its end. `latest` also counts one that is under way."""
        return self.latest is not None and bool(self._ocp.utils.checkpoint_steps(self.location))

    def should_preserve(self, checkpoints: Sequence[Value], *, context: object) -> list[bool]:
        """Orbax asks this at each save, with the checkpoints in order."""
        return [x.step in self._preserved([y.step for y in checkpoints]) for x in checkpoints]

    def _preserved(self, steps: Sequence[int]) -> set[int]:
        return {self._best, *self.kept, *steps[-self._keep :]}

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._explained("write"):
            self._manager.check_for_errors()
            if not self._manager.is_saving_in_progress():
                self._manager.wait_until_finished()  # Only this raises what the save's last thread has caught.

    def progress(self) -> tuple[Progress, Json]:
        """The latest checkpoint's, and its copy of config.json."""
        saved = dict(self._restore(None, progress=self._ocp.args.JsonRestore())["progress"])
        with self._explained("read"):
            later = self._manager.directory / str(self.latest) / _EVALUATED
            saved |= json.loads(later.read_text()) if later.exists() else {}
        saved = upgrade_progress(saved, self.location)
        description = saved.pop("run")
        return Progress(**saved), description

    def restore(self, like: dict[str, Tree], step: int | None = None) -> dict[str, Tree]:
        """The trees of these names, with the shapes and shardings of `like`: by default the latest checkpoint's."""
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
        items = {name: self._ocp.args.StandardRestore(tree) for name, tree in abstract.items() if jax.tree.leaves(tree)}
        return like | self._restore(step, **items)

    def restore_weight(self, name: str, like: jax.ShapeDtypeStruct, step: int | None) -> jax.Array:
        """One of the "params" alone."""
        how = self._ocp.checkpoint_utils.construct_restore_args({name: like})
        part = self._ocp.args.PyTreeRestore({name: like}, how, partial_restore=True)
        return cast(jax.Array, self._restore(step, params=part)["params"][name])

    def _write(self, file: Value, content: Json) -> None:
        partial = file.with_name(f"{file.name}.partial")
        partial.write_text(json.dumps(content))
        partial.replace(file)

    def _restore(self, step: int | None, **items: object) -> dict[str, Tree]:
        with self._explained("read"):
            return dict(self._manager.restore(step or self.latest, args=self._ocp.args.Composite(**items)))

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            remedy = {
                "open": "Check that it can be reached and written.",
                "write": "Earlier checkpoints are whole. Free some space, and the same command resumes.",
                "read": "If the newest one is damaged, move its folder away to use the one before.",
            }
            code = re.search(r"os_error_code='(\d+)'", str(error))  # TensorStore's, at the end of a long text
            cause = os.strerror(int(code[1])) if code else str(error).split(" [", 1)[0][:500]
            raise CheckpointError(
                f"Cannot {verb} the checkpoints in {self.location}: {cause}. {remedy[verb]}"
            ) from error


def _check_writable(location: str) -> None:
    """Finds at the start what would fail the first save. Each host writes its own shards into one folder."""
    if "://" in location:
        return
    remedy = "Pass --checkpoint_dir with another folder, or with the bucket's gs:// URL."
    hosts.on_first_host(lambda: check_renames(Path(location), remedy))
    if not hosts.share(Path(location)):
        raise UserError(f"The hosts do not share {location}. Pass --checkpoint_dir with a shared folder or gs:// URL.")


def check_location(location: str) -> str:
    """A bucket URL as it is; a folder as an absolute path, which Orbax needs."""
    if "://" not in location:
        return str(Path(location).expanduser().resolve())
    if not location.startswith("gs://"):
        raise UserError(f"Cannot keep checkpoints at {location}. Use gs:// or a folder, such as a mounted bucket.")
    import_extra("gcsfs", "gcs")
    return location
