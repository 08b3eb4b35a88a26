"""Orbax checkpoints: asynchronous, atomic, and restored onto whatever mesh is there now."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import jax

from vpo_jax.errors import UserError, import_extra
from vpo_jax.model import hosts


class CheckpointError(OSError):
    """A checkpoint could not be written or read."""


class Checkpoints:
    """The last `keep` checkpoints in a folder or under a bucket URL; without `keep`, for reading.

    Each holds the array trees "params" and "optimizer", and "progress", which is JSON.
    """

    def __init__(self, location: str, *, keep: int | None = None) -> None:
        import orbax.checkpoint as ocp

        self.location = check_location(location)
        self._ocp = ocp
        if keep is None:
            options = ocp.CheckpointManagerOptions(create=False)
        else:
            _check_shared(self.location)
            options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with self._explained("open"):
            self._manager = ocp.CheckpointManager(self.location, options=options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        """Waits for a save that is under way, even after another error."""
        with contextlib.suppress(*([CheckpointError] if kind else [])), self._explained("write"):
            self._manager.close()

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: dict[str, Any], progress: dict[str, Any]) -> None:
        """Returns once the arrays are copied. The files are written in the background."""
        args = self._ocp.args
        items = {name: args.StandardSave(tree) for name, tree in state.items()}
        with self._explained("write"):
            self._manager.save(step, args=args.Composite(**items, progress=args.JsonSave(progress)), force=True)

    def check(self) -> None:
        """Raises if a save has failed in the background."""
        with self._explained("write"):
            self._manager.check_for_errors()

    def wait(self) -> None:
        """Blocks until the last save is whole."""
        with self._explained("write"):
            self._manager.wait_until_finished()

    def progress(self) -> dict[str, Any]:
        """The latest checkpoint's."""
        return self._restore(progress=self._ocp.args.JsonRestore())["progress"]

    def restore(self, like: dict[str, Any]) -> dict[str, Any]:
        """The latest checkpoint's trees of these names, with the shapes and shardings of `like`."""
        abstract = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), like)
        return self._restore(**{name: self._ocp.args.StandardRestore(tree) for name, tree in abstract.items()})

    def _restore(self, **items: Any) -> dict[str, Any]:
        with self._explained("read"):
            return dict(self._manager.restore(self.latest, args=self._ocp.args.Composite(**items)))

    @contextlib.contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            mend = {
                "open": "Check that it can be reached and written.",
                "write": "Earlier checkpoints are whole. Free some space, and the same command resumes.",
                "read": "If the newest one is damaged, move its folder away to use the one before.",
            }
            cause = str(error).split(" [", 1)[0][:500]
            raise CheckpointError(f"Cannot {verb} the checkpoints in {self.location}: {cause}. {mend[verb]}") from error


def _check_shared(location: str) -> None:
    """Each host writes its own shards, so all must see one folder."""
    if jax.process_count() == 1 or "://" in location:
        return
    probe = Path(location, f".{hosts.on_first_host(uuid.uuid4)}")
    hosts.on_first_host(lambda: probe.mkdir(parents=True))
    seen = hosts.gather(probe.exists())
    hosts.on_first_host(probe.rmdir)
    if not all(seen):
        raise UserError(f"The hosts do not share {location}. Pass --checkpoint_dir with a shared folder or gs:// URL.")


def check_location(location: str) -> str:
    """A bucket URL as it is; a folder as an absolute path, which Orbax needs."""
    if "://" not in location:
        return str(Path(location).expanduser().resolve())
    if not location.startswith("gs://"):
        raise UserError(f"Cannot keep checkpoints at {location}. Use a folder (a mounted bucket is one) or gs://.")
    import_extra("gcsfs", "gcs")
    return location
