"""`vpo sweep`: reads what is varied as train's own flags, and runs or prints the sweep."""

import csv
import dataclasses
import shlex
import sys
from collections.abc import Sequence

from vpo_jax.cli import flags, runtime
from vpo_jax.config.settings import TrainConfig
from vpo_jax.config.sweep import SweepConfig, Values
from vpo_jax.credentials import without_secrets
from vpo_jax.errors import UserError
from vpo_jax.training.sweep import Sweep


def run_sweep(
    own: SweepConfig, config: TrainConfig, hosts: runtime.Hosts, *, only: int | None, printing: Sequence[str] | None
) -> None:
    """With `printing`, the command's own words, it prints a command for each run."""
    vary: dict[str, Values] = {}
    for name, values in map(_read_varied, own.vary or ()):
        if vary.setdefault(name, values) is not values:
            raise UserError(f"--vary names {name} twice. List all its values in one.")
    sweep = Sweep(config, dataclasses.replace(own, vary=vary))
    if printing is not None and not only:
        words = ["vpo", "sweep", *(word for word in printing if word.lstrip("-") != "print")]
        for number, (arm, seed) in enumerate(sweep.runs, 1):
            print(f"{shlex.join(words)} --only={number}  # seed-{seed}/{arm}")
        return
    runtime.start(hosts)
    if only:
        return sweep.run_one(only)
    print(verdict := sweep.run())
    print(f"Wrote {config.out}/report.html, with results.json, table.md and table.tex beside it.", file=sys.stderr)
    if verdict.failed:
        sys.exit(f"vpo: {len(verdict.failed)} of the runs have failed. The same command tries them again.")


def _read_varied(text: str) -> tuple[str, Values]:
    name, _, listed = text.removeprefix("--").partition("=")
    if not (name and (texts := [x for x in next(csv.reader([listed], skipinitialspace=True), []) if x])):
        raise UserError(f"Cannot read --vary={text}. Write a flag and its values, as in --vary=method=grpo,vpo_pool.")
    given = {x: flags.read("sweep", [TrainConfig], [f"--{name}={x}"])[0] for x in texts}
    if all(settings.keys() == {name} for settings in given.values()):
        return name, [given[x][name] for x in texts]
    labels = {x: x.removesuffix(".flags") if name == "flagfile" else f"{name}={x}" for x in texts}
    if any(without_secrets(x) != x for x in given.values()) and name != "flagfile":
        raise UserError(f"The values of {name} name the runs, so they must hold no secret. Give that outside --vary.")
    return name, {labels[x]: settings for x, settings in given.items()}
