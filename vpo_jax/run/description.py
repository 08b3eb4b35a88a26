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
from vpo_jax.credentials import HIDDEN, without_secrets
from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.pools import TestSet
from vpo_jax.files import RUN_FORMAT, differences, read_json
from vpo_jax.methods.base import find_method, options_of
from vpo_jax.methods.registry import MethodFlags
from vpo_jax.model import hosts
from vpo_jax.model.devices import Devices
from vpo_jax.run.checkpoints import Checkpoints
from vpo_jax.run.config import MAY_CHANGE, TrainConfig, flag_of
from vpo_jax.settings import defaults_of
from vpo_jax.types import Json, Record, Value

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers", "tokenizers")
# A run that was stored without one of these settings had this value.
_ADDED = defaults_of(MethodFlags) | {"importance_cap": 0.0, "free_form": True, "teacher": None, "teacher_coef": 1.0}
_ADDED |= {"table_weights": None, "table_front": False}


def describe(settings: Record, records: Sequence[Record], tests: TestSet) -> Json:
    """All but what is added once the starting weights are loaded: their place, their checksum and the probes."""
    versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {
        "format": RUN_FORMAT,
        "id": uuid.uuid4().hex[:12],
        "config": as_stored(settings),
        "prompting": {"candidates": tests.candidates, "goal": tests.goal},
        "checksums": {"data": records_checksum(records)},
        "devices": str(Devices.of(jax.devices())),
        "versions": {"vpo_jax": vpo_jax.__version__, "python": platform.python_version(), **versions},
    }


def as_stored(value: object) -> Value:
    return json.loads(json.dumps(value, default=lambda other: getattr(other, "__qualname__", str(other))))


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
    return upgrade(description, folder)


def described_part(description: Record, part: str) -> Json:
    """A part of a mixture, described as a run of its own."""
    if not (mixture := description["config"].get("mixture")):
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
    return {name: part["share"] for name, part in (settings.get("mixture") or {}).items()}


def has_begun(folder: Path) -> bool:
    """Whether the run in a folder has taken a step. Until then it has nothing to lose."""
    metrics = folder / "metrics.jsonl"
    return bool(metrics.exists() and metrics.stat().st_size) or any(folder.glob("checkpoints/[0-9]*"))


def is_free_form(settings: Record) -> bool:
    """Whether the policy of a run with these settings writes the tags of its answers."""
    return bool((_ADDED | dict(settings))["free_form"])


def stored_run(config: TrainConfig) -> Json | None:
    """The description of the run that a config resumes: its folder's, or the copy in its last checkpoint."""
    if not config.out:
        return None
    folder = Path(config.out).expanduser()
    stored = hosts.on_first_host(lambda: read_description(folder) if has_begun(folder) else None)
    if stored or not config.checkpoint_dir:
        return stored
    with Checkpoints(str(config.checkpoint_dir)) as checkpoints:
        return None if checkpoints.latest is None else upgrade(checkpoints.progress()["run"], checkpoints.location)


def upgrade(description: Json, place: object) -> Json:
    """Format 1 had only built-in methods, losses and optimizers, and stored flags that its method did not read."""
    if description["format"] > RUN_FORMAT:
        raise UserError(f"The run in {place} has format {description['format']}, past {RUN_FORMAT}. Upgrade vpo_jax.")
    if description["format"] > 1:
        return description
    settings, method = description["config"], find_method(description["config"]["method"])
    unread = {name: default for name, default in defaults_of(MethodFlags).items() if name not in options_of(method)}
    return description | {
        "config": settings | unread | {"method_options": None, "loss": None, "optimizer": None},
        "prompting": {"candidates": 1 if method.supervised else settings["candidates"], "goal": method.goal},
    }


def checkpoint_location(folder: Path, settings: Record) -> str:
    return str(settings["checkpoint_dir"] or folder / "checkpoints")


def changes(stored: Record, wanted: Record) -> list[str]:
    """The differences that would make a stored run another one."""
    old = by_flag(stored["config"])
    checksums = [name for name, x in wanted["checksums"].items() if stored["checksums"].get(name, x) != x]
    return differences(_identity(_ADDED | stored["config"]), _identity(wanted["config"])) or [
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
    if name == "data" and settings.get("table"):
        return str(settings["table"])
    return str(settings[name] or settings[name.removesuffix("data") + "task"])


def _identity(settings: Record) -> Json:
    """Checksums tell whether the data and the model are the same."""
    own = {name: x for name, x in portable(settings).items() if field_of(name) not in {*MAY_CHANGE, "data", "table"}}
    for name in (name for name in own if name.endswith("_options")):
        options = without_secrets(own[name] or {}).items()
        own[name] = {option: x for option, x in options if option != "uncontained" and x != HIDDEN} or None
    return own | {x: "a folder" for x in ("model", "teacher", "checkpoint_dir") if os.path.isabs(own.get(x) or "")}
