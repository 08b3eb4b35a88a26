"""Several tasks in one run. Each part is planned as a run of its own, with its share of a step's prompts."""

import dataclasses
import logging
from collections.abc import Mapping

import jax

from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError
from vpo_jax.methods.base import find_method
from vpo_jax.methods.registry import MethodFlags
from vpo_jax.model.mesh import make_mesh
from vpo_jax.run import machine, presets
from vpo_jax.run.config import Part, TrainConfig
from vpo_jax.run.plan import Plan, make_plan, open_inputs
from vpo_jax.run.sharing import share_run
from vpo_jax.settings import defaults_of
from vpo_jax.training.mixture import naming
from vpo_jax.types import Json, Record, Value

_SEED_STRIDE = 0x3779B9B1  # keeps the parts' seeds away from those of runs with nearby seeds
_log = logging.getLogger(__name__)


def open_mixture(config: TrainConfig, stored: Record | None = None) -> Plan:
    """`open_plan` for a config with a mixture."""
    share_run(config.model)
    shares, inputs = {name: part.share for name, part in config.parts.items()}, {}
    usual = presets.preset(presets.is_tiny(config.model)) | dict(find_method(config.method).defaults)
    counts = apportion(shares, config.prompts_per_step or usual["prompts_per_step"])
    for name, own in part_configs(config).items():
        with naming(name, hint_for(name)):
            inputs[name] = open_inputs(dataclasses.replace(own, prompts_per_step=counts[name]))
            _check_held_out(own, config.parts)
    source = presets.find_source(config.model)
    longest: Json = {
        name: max(getattr(x.config, name) or 0 for x in inputs.values()) or None
        for name in ("max_prompt_tokens", "max_new_tokens")
    }
    widest = dataclasses.replace(config, **longest)
    fitted = machine.fit_training(widest, presets.full_size(source), jax.devices(), stored)
    chosen = {name: x for name, x in vars(fitted).items() if x is not getattr(widest, name) and name != "_unset"}
    mesh, context, plans = make_mesh(fitted.mesh), presets.context_of(source), {}
    for name, (own, task, records, tests) in inputs.items():
        with naming(name, hint_for(name)):
            plans[name] = make_plan(dataclasses.replace(own, **chosen), task, records, mesh, context, tests)
    _log.info("Each step takes these prompts: %s.", ", ".join(f"{n} of {name}" for name, n in counts.items()))
    return dataclasses.replace(mix(plans, shares), source=source)


def hint_for(part: str) -> str:
    return f"The part's own flags are written --mixture.{part}.FLAG, as in --mixture.{part}.eval_data=FILE."


def part_configs(config: TrainConfig) -> dict[str, TrainConfig]:
    """Each part as a run of its own, which has the whole step to itself."""
    if config.mixture and all(part.get("task") is not None for part in config.mixture.values()):
        for name in (x for x in ("task", "task_options") if getattr(config, x)):
            _log.warning("--%s is not read: every part of the mixture names its own task.", name)
    own = {name: {x: v for x, v in vars(part).items() if x != "share"} for name, part in config.parts.items()}
    return {name: dataclasses.replace(config, mixture=None, **settings) for name, settings in own.items()}


def apportion(shares: Mapping[str, float], total: int) -> dict[str, int]:
    """How many of a step's prompts each part gets: one, and the others by Sainte-Laguë's method."""
    if total < len(shares):
        raise UserError(f"A step of {total} prompts has no room for {len(shares)} parts. Raise --prompts_per_step.")
    counts = dict.fromkeys(shares, 1)
    for _ in range(total - len(shares)):
        counts[max(shares, key=lambda name: shares[name] / (counts[name] + 0.5))] += 1
    for name, count in counts.items():
        if abs(count - (due := total * shares[name] / sum(shares.values()))) > due / 4:
            _log.warning(
                "The part %r gets %d of a step's %d prompts, where its share is %.2g of them. "
                "Raise --prompts_per_step to come closer.", name, count, total, due,
            )  # fmt: skip
    return counts


def mix(plans: Mapping[str, Plan], shares: Mapping[str, float]) -> Plan:
    """One plan of the parts' own, which differ only in what a `Part` holds and in their prompts for a step."""
    steps = {}
    for place, (name, plan) in enumerate(plans.items()):
        setup = dataclasses.replace(plan.step.setup, seed=(plan.step.setup.seed + place * _SEED_STRIDE) % 2**31)
        steps[name] = dataclasses.replace(plan.step, setup=setup)
    first, batchings = next(iter(plans.values())), [step.batching for step in steps.values()]
    batching = dataclasses.replace(
        first.step.batching,
        prompts_per_step=sum(x.prompts_per_step for x in batchings),
        max_new_tokens=max(x.max_new_tokens for x in batchings),
        few_shapes=any(x.few_shapes for x in batchings),
        compact=all(x.compact for x in batchings),
    )
    schedule = max((plan.schedule for plan in plans.values()), key=lambda schedule: schedule.steps)
    settings = _stored({name: plan.settings | {"share": shares[name]} for name, plan in plans.items()})
    return dataclasses.replace(
        first,
        step=dataclasses.replace(first.step, batching=batching, parts=steps),
        schedule=schedule,
        evaluation=max((plan.evaluation for plan in plans.values()), key=lambda x: x.tests.candidates),
        settings=settings | {"steps": schedule.steps, "prompts_per_step": batching.prompts_per_step},
        parts=plans,
    )


def _stored(parts: Mapping[str, Json]) -> Json:
    """A method's option that came out differently for the parts was not given, and is stored as its default."""
    first, own = next(iter(parts.values())), list(defaults_of(Part))

    def agreed(options: list[Value]) -> Json:
        return {name: x for name, x in options[0].items() if all(other[name] == x for other in options)}

    shared = agreed(list(parts.values()))
    settings = first | {name: shared.get(name, default) for name, default in defaults_of(MethodFlags).items()}
    if first["method_options"]:
        settings["method_options"] = agreed([part["method_options"] for part in parts.values()])
    settings = {name: None if name in own else x for name, x in settings.items() if name != "share"}
    return settings | {"mixture": {name: {x: part[x] for x in own} for name, part in parts.items()}}


def _check_held_out(config: TrainConfig, parts: Mapping[str, Part]) -> None:
    for name, part in parts.items():
        if config.eval_every and is_training_data(config.eval_data, part.data):
            raise UserError(f"Its --eval_data is what the part {name!r} trains on. Give it unseen records.")
