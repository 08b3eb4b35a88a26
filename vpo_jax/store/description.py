"""A run's config.json: what it holds, and whether two of them describe the same run."""

import hashlib
import importlib.metadata
import json
import os
import platform
import uuid
from collections.abc import Sequence
from pathlib import Path

import jax

import vpo_jax
from vpo_jax import user_file
from vpo_jax.config.settings import MAY_CHANGE, flag_of
from vpo_jax.credentials import HIDDEN, without_secrets
from vpo_jax.errors import UserError, check_choice
from vpo_jax.files import differences, read_json
from vpo_jax.model.devices import Devices
from vpo_jax.store.migrations import RUN_FORMAT, upgrade_description
from vpo_jax.types import Json, Record, Value

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers", "tokenizers")


def describe(settings: Record, *, prompting: Record, checksums: Json, code: Record) -> Json:
    """All but what is added once the starting weights are loaded: their place `base`, their checksums and the `probes`.

    Args:
      prompting: how the run is posed for evaluation.
      checksums: of each part's records.
      code: a checksum of each task, method, loss and optimizer that is the user's own.
    """
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "format": RUN_FORMAT,
        "id": uuid.uuid4().hex[:12],  # also names it in W&B
        "config": as_stored(settings),
        "prompting": prompting,
        "checksums": checksums,
        "code": code,
        "probes": {},  # what the user's loss and optimizer give on made-up numbers
        "frozen_rank": 0,  # of the adapters within the starting weights
        "edits": [],
        "kept": [],  # the checkpoints that are never rotated away
        "devices": str(Devices.of(jax.devices())),
        "versions": {"vpo_jax": vpo_jax.__version__, "python": platform.python_version(), **versions},
    }


def as_stored(value: object) -> Value:
    return json.loads(json.dumps(value, default=lambda other: getattr(other, "__qualname__", str(other))))


def resolved(name: Value) -> str | None:
    """How a model or a source of records is stored: a local one by its full path."""
    if not isinstance(name, str):
        return None if name is None else f"{user_file.LABEL}records"
    return str(Path(name).expanduser().resolve()) if Path(name).expanduser().exists() else name


def records_checksum(records: Sequence[Record]) -> str:
    """Of all records; of a spread of them if they are generated on demand."""
    digest = hashlib.sha256(str(len(records)).encode())
    for index in range(0, len(records), 1 if isinstance(records, list) else len(records) // 16 + 1):
        digest.update(json.dumps(records[index], default=lambda value: type(value).__name__).encode())
    return digest.hexdigest()[:16]


def read_description(folder: Path) -> Json | None:
    """A run's config.json in today's format, or None if the folder holds no run."""
    description = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if not isinstance(description.get("config"), dict) or not isinstance(description.get("format"), int):
        return None
    return upgrade_description(description, folder)


def described_part(description: Record, part: str) -> Json:
    """A part of a mixture, described as a run of its own."""
    if not (mixture := description["config"]["mixture"]):
        raise UserError("--part picks a part of a mixture, and this run has one task. Leave it out.")
    check_choice("part", part, mixture)
    candidates = min(description["prompting"]["candidates"], mixture[part]["candidates"])
    return {
        **description,
        "config": description["config"] | mixture[part] | {"mixture": None},
        "prompting": description["prompting"] | {"candidates": candidates},
    }


def shares_of(settings: Record) -> dict[str, float]:
    """Of a mixture's parts. Empty for a run of one task."""
    return {name: part["share"] for name, part in (settings["mixture"] or {}).items()}


def has_begun(folder: Path) -> bool:
    """Whether the run in a folder has taken a step. Until then it has nothing to lose."""
    metrics = folder / "metrics.jsonl"
    return bool(metrics.exists() and metrics.stat().st_size) or any(folder.glob("checkpoints/[0-9]*"))


def checkpoint_location(folder: Path, settings: Record) -> str:
    return str(settings["checkpoint_dir"] or folder / "checkpoints")


def changes(stored: Record, wanted: Record) -> list[str]:
    """The differences that would make a stored run another one."""
    old = by_flag(stored["config"])
    checksums = [name for name, x in wanted["checksums"].items() if stored["checksums"].get(name, x) != x]
    return differences(_identity(stored["config"]), _identity(wanted["config"])) or [
        f"the content of its {name} ({_source(old, name)}) differs from this one's" for name in checksums
    ]


def by_flag(settings: Record) -> Json:
    """The settings, with those of a mixture's parts under their flags' names, and the parts' names as `mixture`."""
    parts = settings.get("mixture") or {}
    own = {flag_of(part, name): x for part, given in parts.items() for name, x in given.items()}
    return {**settings, "mixture": list(parts) or None, **own}


def field_of(flag: str) -> str:
    return flag.rpartition(".")[2]


def portable(settings: Record) -> Json:
    """The settings by flag, with users' files by their names alone, since a file may move."""
    files = "task", "method", "loss", "optimizer"
    return {name: os.path.basename(x) if x and field_of(name) in files else x for name, x in by_flag(settings).items()}


def _source(settings: Record, name: str) -> str:
    """Without a file, records are their task's own."""
    if name == "data" and settings["table"]:
        return str(settings["table"])
    return str(settings[name] or settings[name.removesuffix("data") + "task"])


def _identity(settings: Record) -> Json:
    """The settings that decide what a run learns. Checksums tell whether the data and the model are the same."""
    own = {name: x for name, x in portable(settings).items() if field_of(name) not in {*MAY_CHANGE, "data", "table"}}
    for name in [name for name in own if name.endswith("_options")]:
        options = {x: v for x, v in without_secrets(own.pop(name) or {}).items() if x != "uncontained" and v != HIDDEN}
        # A method's and a loss's options are all stored, so one that only one side has is new, or has gone.
        own |= {name: options} if field_of(name) == "task_options" else {f"the option {x}": options[x] for x in options}
    return own | {x: "a folder" for x in ("model", "teacher", "checkpoint_dir") if os.path.isabs(own.get(x) or "")}
