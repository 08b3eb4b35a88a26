"""A resumed run keeps each stored setting that it is not given."""

import dataclasses

from vpo_jax import credentials, user_file
from vpo_jax.errors import UserError
from vpo_jax.methods.base import find_method, options_of
from vpo_jax.run.config import Part, TrainConfig
from vpo_jax.run.description import as_stored, portable
from vpo_jax.settings import defaults_of
from vpo_jax.tasks.registry import task_spec
from vpo_jax.types import Json, Record

# `machine.fit_training` keeps these, as far as they suit the present devices.
_OF_THE_MACHINE = "dtype", "attention", "cache_tokens", "mesh", "remat", "micro_batch_tokens"


def with_stored_settings(config: TrainConfig, stored: Record) -> TrainConfig:
    """The config, with the stored run's settings for those that it leaves out."""
    given = {name: getattr(config, name) for name in defaults_of(TrainConfig) if name not in config._unset}
    namers = {"task": task_spec, "method": user_file.name_of}
    named = portable({name: namer(given[name]) for name, namer in namers.items() if name in given})
    if any(portable(stored)[name] not in (None, named[name]) for name in namers if name in given):
        return config  # It is another run, which the folder will refuse.
    skipped = {*_OF_THE_MACHINE, "task_options", *(config.method_options or {}), *["steps"] * ("epochs" in given)}
    values = {name: x for name, x in stored.items() if name in config._unset and name not in skipped} | given
    if own := stored["method_options"]:
        defaults = options_of(find_method(values["method"]))
        chosen = {name: x for name, x in own.items() if name in defaults and x != as_stored(defaults[name])}
        values["method_options"] = credentials.restore(chosen, config.method_options, "method_options")
    if not (parts := stored.get("mixture")):
        return dataclasses.replace(config, **values | _of_a_task(values, stored, values.get("eval_every", 0)))
    asked = config.mixture or {name: {} for name in parts}
    values["mixture"] = {}
    for name, part in dataclasses.replace(config, mixture=asked).parts.items():
        own = {x: value for x, value in vars(part).items() if value is not None and (x != "share" or x in asked[name])}
        own = parts.get(name, {}) | {"task_options": None} | own
        flags = f"mixture.{name}."
        values["mixture"][name] = own | _of_a_task(own, parts.get(name, {}), values["eval_every"], flags)
    values |= {name: None for name in defaults_of(Part) if name != "share"}
    return dataclasses.replace(config, **values)


def _of_a_task(values: Record, stored: Record, eval_every: int, flags: str = "") -> Json:
    """A task's options and test records. Secrets and Python objects are not stored, and must be given again."""
    objects = [name for name in ("data", "eval_data") if str(values.get(name)).startswith(user_file.LABEL)]
    for name in (name for name in objects if name == "data" or eval_every):
        raise UserError(f"The run's {flags}{name} were Python objects. Pass the same again.")
    kept = {name: x for name, x in (stored.get("task_options") or {}).items() if name != "uncontained"}
    options = credentials.restore(kept, values.get("task_options"), f"{flags}task_options")
    return {"task_options": options or None, **dict.fromkeys(objects)}
