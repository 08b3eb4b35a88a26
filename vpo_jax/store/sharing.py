"""Runs on hosts that share no disk, such as those of a TPU pod, where only one of them has written a run's folder."""

from pathlib import Path

import jax

from vpo_jax import hosts
from vpo_jax.config.fields import Location
from vpo_jax.errors import UserError
from vpo_jax.files import write_bytes
from vpo_jax.store.description import read_description


def share_run(name: Location) -> None:
    """If this names a run on some host, the others get a copy of its config.json and model/, at the same name."""
    if jax.process_count() == 1:
        return
    folder = Path(name).expanduser()
    own, has_logs = read_description(folder), (folder / "metrics.jsonl").exists()
    found = hosts.gather((own, has_logs))
    owner = max(range(len(found)), key=lambda host: (found[host][0] is not None, found[host][1]))
    if all(description == found[owner][0] for description, _ in found):
        return
    paths = [*folder.glob("model/**/*.*"), folder / "config.json"] if jax.process_index() == owner else []
    files = hosts.gather({path.relative_to(folder): path.read_bytes() for path in paths})[owner]
    if not has_logs and (own or not (folder / "config.json").exists()):  # Only an earlier copy is replaced.
        for path, content in files.items():
            write_bytes(folder / path, content)
    first, *others = hosts.gather([(read_description(folder) or {}).get(name) for name in ("id", "checksums")])
    if any(other != first for other in others):
        raise UserError(f"{name} holds different things on different hosts. Move it away on all but the run's host.")
