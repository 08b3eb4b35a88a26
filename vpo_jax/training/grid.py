"""The settings of a sweep's runs: each combination of what is varied, with its name and its row in the table."""

import dataclasses
import itertools
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vpo_jax.config.fields import defaults_of
from vpo_jax.config.settings import TrainConfig
from vpo_jax.config.sweep import SweepConfig, Values
from vpo_jax.credentials import without_secrets
from vpo_jax.errors import UserError, check_choice
from vpo_jax.methods.base import find_method
from vpo_jax.types import Json, Record, Value

BASE = "base"  # the row of the starting model
_MEASURE = "best_metric", "eval_pool", "eval_prompts", "eval_temperature"


class Arm(NamedTuple):
    """One setting, which is run under each seed."""

    row: str
    config: TrainConfig
    tuned: dict[str, str]  # the values that tell it from the other arms of its row


def arms_of(config: TrainConfig, sweep: SweepConfig) -> dict[str, Arm]:
    """By the names of their folders. A method does not repeat its runs for an option that it does not read."""
    axes = {name: _choices(name, values) for name, values in (sweep.vary or {}).items()}
    for name in sweep.compare:
        check_choice("flag to compare, among those that are varied:", name, axes)
    compared = sweep.compare or [x for x in axes if not _are_numbers((sweep.vary or {})[x])] or list(axes)[:1]
    streams = {name: list(x) for name in ("data", "eval_data") if isinstance(x := getattr(config, name), Iterator)}
    groups_first = sorted(axes, key=lambda name: not isinstance((sweep.vary or {})[name], Mapping))  # The others win.
    combinations = [
        (labels, _changed(config, streams, *(axes[name][labels[name]] for name in groups_first)))
        for labels in (dict(zip(axes, own, strict=True)) for own in itertools.product(*axes.values()))
    ]
    options = {name for _, own in combinations for name in find_method(own.method).options}
    arms = {}
    for labels, own in combinations:
        idle = options - find_method(own.method).options.keys()
        labels = {name: label for name, label in labels.items() if name not in idle}
        kept = {name: x for name, x in (own.method_options or {}).items() if name not in idle}
        words = {name: label if name == "method" else f"{name}={label}" for name, label in labels.items()}
        words |= {name: labels[name] for name in labels if isinstance((sweep.vary or {})[name], Mapping)}
        row = ",".join(words[name] for name in words if name in compared) or _label(own.method) or "own"
        tuned = {name: label for name, label in labels.items() if name not in compared}
        name = _folder_name(",".join([row, *(words[name] for name in tuned)]))
        arms[name] = Arm(row, dataclasses.replace(own, method_options=kept or None), tuned)
    if any(arm.row == BASE for arm in arms.values()):
        raise UserError(f"The row {BASE!r} is the starting model's. Give your own another name.")
    for name in (x for x in _MEASURE if len({getattr(arm.config, x) for arm in arms.values()}) > 1):
        raise UserError(f"All runs of a sweep are measured alike, so {name} cannot vary. Give it one value.")
    return arms


def _choices(name: str, values: Values) -> dict[str, Record]:
    """The settings for each label."""
    if name in ("seed", "out"):
        raise UserError(f"The sweep gives each run its {name}. Leave that out of --vary, and see --seeds.")
    if isinstance(values, Mapping) and values and all(isinstance(x, Mapping) for x in values.values()):
        return {str(label): settings for label, settings in values.items()}
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not len(values):
        raise UserError(f"{name} is to vary over {values!r}. Give a list of values, or a dict of named settings.")
    values = [x.item() if hasattr(x, "item") else x for x in values]  # as from np.geomspace
    labels = [_label(without_secrets({name: value})[name]) for value in values]
    if len(set(labels) - {""}) < len(labels):
        raise UserError(f"The values of {name} lack names of their own. Give each once, or name them in a dict.")
    return {label: {name: value} for label, value in zip(labels, values, strict=True)}


def _are_numbers(values: Values) -> bool:
    return all(hasattr(x, "__float__") and not isinstance(x, bool) for x in values)


def _label(value: Value) -> str:
    """Empty for an object without a name, whose text may hold its address or its secrets."""
    if isinstance(value, Mapping):
        return "+".join(f"{name}={_label(x)}" for name, x in value.items()) or "none"
    if isinstance(value, list | tuple):
        return "+".join(map(_label, value))[:80]
    plain = isinstance(value, str | int | os.PathLike | None)
    return f"{value:.10g}" if isinstance(value, float) else str(value if plain else getattr(value, "__name__", ""))


def _folder_name(text: str) -> str:
    safe = re.sub(r"[^\w.,=+-]|^[.-]", "_", text, flags=re.ASCII)[:120]
    return safe if safe == text else f"{safe}-{zlib.crc32(text.encode(errors='replace')):08x}"


def _changed(config: TrainConfig, *changes: Record | None) -> TrainConfig:
    """Options and a mixture's parts are added to those that the config has."""
    settings: Json = {}
    for name, value in (item for change in changes for item in (change or {}).items()):
        own = getattr(config, name) if name in defaults_of(TrainConfig) else None
        settings[name] = _merged(settings.get(name, own), value)
    return TrainConfig(**config.given | settings)


def _merged(old: Value, new: Value) -> Value:
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        return {**old, **{name: _merged(old.get(name), value) for name, value in new.items()}}
    return new
