"""A resumed run keeps each stored setting that it is not given."""

import dataclasses
from pathlib import Path

import jax

from vpo_jax import credentials, hosts, user_file
from vpo_jax.config.fields import defaults_of
from vpo_jax.config.options import Option, options_in
from vpo_jax.config.settings import PartConfig, TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.methods.base import find_method
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import parse_mesh
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.description import as_stored, has_begun, portable, read_description
from vpo_jax.tasks.registry import task_spec
from vpo_jax.types import Json, Record

_FOR_THE_DEVICES = "attention", "cache_tokens", "mesh", "remat", "micro_batch_tokens", "sampler_devices"


def stored_run(config: TrainConfig) -> Json | None:
    """The description of the run that a config resumes: its folder's, or the copy in its last checkpoint."""
    if not config.out:
        return None
    folder = Path(config.out).expanduser()
    stored = hosts.on_first_host(lambda: read_description(folder) if has_begun(folder) else None)
    if stored or not config.checkpoint_dir:
        return stored
    with Checkpoints(str(config.checkpoint_dir)) as checkpoints:
        return None if checkpoints.latest is None else checkpoints.progress()[1]


def with_stored_settings(config: TrainConfig, description: Record, devices: Devices | None = None) -> TrainConfig:
    """The config, with the stored run's settings for those that it leaves out."""
    stored, given = description["config"], config.given
    namers = {"task": task_spec, "method": user_file.name_of, "loss": user_file.name_of}
    named = portable({name: namer(given[name]) for name, namer in namers.items() if name in given})
    if any(portable(stored)[name] not in (None, named[name]) for name in namers if name in given):
        return config  # It is another run, which the folder will refuse.
    skipped = {*_FOR_THE_DEVICES, "task_options", *["steps"] * ("epochs" in given)}
    values = {name: x for name, x in stored.items() if name in defaults_of(TrainConfig) and name not in skipped}
    if given.get("sampler_devices", stored["sampler_devices"]) == stored["sampler_devices"]:
        values |= _for_the_devices(description, devices or Devices.of(jax.devices()))
    values |= given
    values["method_options"] = _options("method", find_method(values["method"]).options, stored, given)
    if stored["loss_options"]:
        values["loss_options"] = _options("loss", options_in([user_file.load(values["loss"], "loss")]), stored, given)
    if not (parts := stored["mixture"]) or not values["mixture"]:
        return dataclasses.replace(config, **values | _of_a_part(values, stored, values["eval_every"]))
    asked = config.mixture or {name: {} for name in parts}
    values["mixture"] = {}
    for name, part in dataclasses.replace(config, mixture=asked).parts.items():
        own = {x: value for x, value in vars(part).items() if value is not None and (x != "share" or x in asked[name])}
        own = parts.get(name, {}) | {"task_options": None} | own
        values["mixture"][name] = own | _of_a_part(own, parts.get(name, {}), values["eval_every"], f"mixture.{name}.")
    values |= {name: None for name in defaults_of(PartConfig) if name != "share"}
    return dataclasses.replace(config, **values)


def _for_the_devices(description: Record, devices: Devices) -> Json:
    """A run's settings of speed and memory hold only on the devices that it had, which format 1 does not name."""
    own = {name: description["config"][name] for name in _FOR_THE_DEVICES}
    count = devices.count_per_slice * devices.slices
    fsdp, tp = parse_mesh(own["mesh"], count - own["sampler_devices"])
    same = description["devices"] == str(devices) if description["devices"] else fsdp * tp == count
    return {**own, "mesh": own["mesh"] or f"fsdp={fsdp},tp={tp}"} if same else {}


def _options(owner: str, known: dict[str, Option], stored: Record, given: Record) -> Json:
    """An option that has its default is left to the function, since a default need not be JSON."""
    flag = f"{owner}_options"
    chosen = {name: x for name, x in stored[flag].items() if name in known and x != as_stored(known[name].default)}
    return credentials.restore(chosen, given.get(flag), flag)


def _of_a_part(values: Record, stored: Record, eval_every: int, flags: str = "") -> Json:
    """A task's options and records. Secrets and Python objects are not stored, and must be given again."""
    objects = [name for name in ("data", "eval_data") if str(values.get(name)).startswith(user_file.LABEL)]
    for name in (name for name in objects if name == "data" or eval_every):
        raise UserError(f"The run's {flags}{name} were Python objects. Pass the same again.")
    kept = {name: x for name, x in (stored.get("task_options") or {}).items() if name != "uncontained"}
    options = credentials.restore(kept, values.get("task_options"), f"{flags}task_options")
    return {"task_options": options or None, **dict.fromkeys(objects)}
