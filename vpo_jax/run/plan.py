"""From a flat `TrainConfig` to a `Plan`: small frozen parts, complete and checked before any long work."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import jax
import optax
from jax.sharding import Mesh

from vpo_jax import user_file
from vpo_jax.credentials import without_secrets
from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError, check_choice
from vpo_jax.evaluation.pools import TestSet
from vpo_jax.methods.base import Method, bind, choose_options, find_method, options_of
from vpo_jax.methods.registry import METHODS, MethodFlags
from vpo_jax.methods.step import Setup
from vpo_jax.model.mesh import make_mesh
from vpo_jax.rollouts.problems import Limits, check_room
from vpo_jax.run import machine, presets
from vpo_jax.run.checkpoints import check_location
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.loading import ModelPlan, ModelSource
from vpo_jax.run.sharing import share_run
from vpo_jax.run.table import table_records, with_source_of_table
from vpo_jax.sampling.protocol import Sampling
from vpo_jax.settings import defaults_of
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import task_spec
from vpo_jax.training.batching import Batching
from vpo_jax.training.losses import ClippedLoss, Loss
from vpo_jax.training.optimizer import AdamW, Optimizer
from vpo_jax.training.trainer import StepPlan
from vpo_jax.types import Json, Record, Value

_Part = TypeVar("_Part")
_READ_BEFORE_THE_METHOD = "task", "task_options", "data", "eval_data", "mixture", "out", "table", "table_weights"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    """When a run saves, evaluates and ends."""

    steps: int
    token_budget: int | None  # None for no limit
    checkpoint_every: int
    checkpoint_minutes: float
    eval_every: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalPlan:
    tests: TestSet
    sampling: Sampling
    eval_pool: int
    best_metric: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Output:
    """Where a run writes."""

    out: Path
    checkpoint_dir: str | None
    keep_checkpoints: int
    log_to: Sequence[str]
    accept_edits: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    step: StepPlan
    model: ModelPlan
    schedule: Schedule
    evaluation: EvalPlan  # without test records if the run does not evaluate
    output: Output | None  # None if it writes nothing
    callbacks: Sequence[Callable[[Json], object]]
    workers: int | None
    concurrency: int | None
    settings: Json  # all of them, flat and filled in, as config.json holds them
    source: ModelSource | None = None  # of the starting weights, once they have been found
    parts: Mapping[str, "Plan"] = dataclasses.field(default_factory=dict)  # of a mixture, each as a run of its own

    @property
    def by_part(self) -> Mapping[str, "Plan"]:
        """A run of one task has one part, whose name is empty."""
        return self.parts or {"": self}


class Inputs(NamedTuple):
    config: TrainConfig
    task: Task
    records: Sequence[Record]
    tests: Sequence[Record]


def open_plan(config: TrainConfig, stored: Record | None = None) -> Plan:
    """Opens the config's task, records and model description, and resolves it. No weight is read."""
    share_run(config.model)
    config, task, records, tests = open_inputs(config)
    source = presets.find_source(config.model)
    config = machine.fit_training(config, presets.full_size(source), jax.devices(), stored)
    plan = make_plan(config, task, records, make_mesh(config.mesh), presets.context_of(source), tests)
    return dataclasses.replace(plan, source=source)


def open_inputs(config: TrainConfig) -> Inputs:
    supervised = find_method(config.method).supervised
    if config.table is not None:
        if not supervised:
            raise UserError("A table holds demonstrations, which only sft learns from. Pass --method=sft.")
        config = with_source_of_table(config)
    if (supervised or config.method == "distill") and config.task is None and config.data is not None:
        options = config.task_options if supervised else {"needs_replies": False}
        config = dataclasses.replace(config, task="chat", task_options=options)
    task = presets.task_for(config.model, config.task, config.task_options)
    records = open_records(task, config.data, "train") if config.table is None else table_records(config, task)
    return Inputs(config, task, records, _test_records(config, task))


def make_plan(
    config: TrainConfig, task: Task, records: Sequence[Record], mesh: Mesh, context: int, tests: Sequence[Record] = ()
) -> Plan:
    """Each setting is the user's if given, else the method's, else the preset's."""
    method, platform = find_method(config.method), mesh.devices.flat[0].platform
    config = _with_defaults_of(method, config, task)
    values = vars(config) | {"method": user_file.name_of(config.method)}
    usual = presets.preset(task.small, platform)
    rate = usual["learning_rate"] * (10 if method.supervised else 1) * (10 if config.lora_rank else 1)
    values = fill(values, **usual | {"learning_rate": float(f"{rate:.3g}")}, clip_high=0.2, revisions=0)
    values = fill(values, free_form=False)
    values = fill(values, lora_alpha=2.0 * config.lora_rank or None, best_metric=f"best@{config.eval_pool}")
    values = fill(values, checkpoint_minutes=15.0 if config.checkpoint_every else 0.0)
    passes = config.epochs and math.ceil(config.epochs * len(records) / values["prompts_per_step"])
    values = fill(presets.with_lengths(values, task, context), steps=passes or 100)
    config = dataclasses.replace(config, steps=values["steps"])  # It checks them against the schedule.
    if config.attention == "splash" and platform == "gpu":
        raise UserError("splash is a TPU kernel, which a GPU could only interpret. Use --attention=auto.")

    setup = part(Setup, values, task=task, records=records, teacher=resolved(values["teacher"]))
    _check_method(method, setup)
    check_room(task, setup.candidates, setup.max_new_tokens)
    options = choose_options(method, setup.method, config.method_options or {}, config)
    options = fill(options_of(method) | options, **bind(method, options).check(setup) or {})
    step = StepPlan(
        setup=setup,
        method=bind(method, options),
        limits=part(Limits, values),
        sampling=part(Sampling, values),
        batching=part(Batching, values),
        loss=dataclasses.replace(_loss(config, values), importance_cap=config.importance_cap),
        optimizer=_optimizer(config, values),
        teacher_coef=config.teacher_coef,
    )
    posed = {"candidates": 1 if method.supervised else setup.candidates, "goal": method.goal}
    test_set = part(TestSet, values, records=tests, prompts=config.eval_prompts, **posed)
    test_sampling = dataclasses.replace(step.sampling, temperature=values["eval_temperature"])
    settings = _stored(config, values, options)
    return Plan(
        step=step,
        model=part(ModelPlan, values, mesh=mesh),
        schedule=part(Schedule, values),
        evaluation=part(EvalPlan, values, tests=test_set, sampling=test_sampling),
        output=_output(config, settings),
        callbacks=[_function(callback, "callbacks") for callback in config.callbacks],
        workers=config.workers,
        concurrency=config.concurrency,
        settings=settings,
    )


def fill(values: Record, **defaults: Value) -> Json:
    """The settings, with these in place of None."""
    return {**values, **{name: x for name, x in defaults.items() if values.get(name) is None}}


def part(kind: Callable[..., _Part], values: Record, **others: Value) -> _Part:
    """A dataclass whose fields are the settings of the same names."""
    return kind(**{name: values[name] for name in kind.__annotations__ if name in values} | others)


def resolved(name: Value) -> str | None:
    """How a model or a source of records is stored: a local one by its full path."""
    if not isinstance(name, str):
        return None if name is None else f"{user_file.LABEL}records"
    return str(Path(name).expanduser().resolve()) if name != presets.TINY and Path(name).expanduser().exists() else name


def _with_defaults_of(method: Method, config: TrainConfig, task: Task) -> TrainConfig:
    allowed = [
        name for name, x in defaults_of(TrainConfig).items() if x is None and name not in _READ_BEFORE_THE_METHOD
    ]
    for name in method.defaults:
        check_choice("default of a method:", name, allowed)
    one_action = method.supervised and not isinstance(task, SingleTurnTask)
    defaults = {"candidates": 1 if one_action else method.candidates, **method.defaults}
    return TrainConfig(**fill(vars(config), **defaults))


def _check_method(method: Method, setup: Setup) -> None:
    name, task = setup.method, setup.task
    if setup.teacher and method.supervised:
        raise UserError(f"A teacher scores the student's own samples, and {name} has none. Use --method=distill.")
    if setup.group_size < 2 and not method.supervised and name != "distill":
        raise UserError(
            f"group_size is 1, but {name} compares a prompt's rollouts with each other, so a group of one has no "
            "gradient. Use --group_size=8, or at least 2."
        )
    if setup.candidates > 1 and method.candidates == 1:
        raise UserError(f"{name} takes one answer a reply. Leave out --candidates, or use --method=vpo.")
    if setup.revisions and method.candidates > 1:
        raise UserError(f"{name} does not train on revisions. Leave out --revisions, or use reves or outcome.")
    if setup.revisions and not isinstance(task, SingleTurnTask):
        raise UserError(f"Only a single answer can be revised, and {task.name!r} takes turns. Leave out --revisions.")


def _loss(config: TrainConfig, values: Record) -> Loss:
    if config.loss is None:
        return Loss.clipped(part(ClippedLoss, values))
    return Loss.inspect(_function(config.loss, "loss"))


def _optimizer(config: TrainConfig, values: Record) -> Optimizer:
    if config.optimizer is None:
        return part(AdamW, values).optimizer()
    given = user_file.load(config.optimizer, "optimizer")
    if not (hasattr(given, "init") and hasattr(given, "update")):
        raise UserError(f"The optimizer is {given!r:.80}. Give one from optax, such as `optax.sgd(1e-2)`.")
    return Optimizer(optax.GradientTransformation(given.init, given.update))


def _function(spec: object, flag: str) -> Value:
    if not callable(function := user_file.load(spec, flag)):
        raise UserError(f"{flag} takes a function, or path/to/file.py:name of one, not {function!r:.80}.")
    return function


def warn_of_unread(config: TrainConfig) -> None:
    """Of settings that others make idle. The method's own flags are seen to with its options."""
    method = find_method(config.method)
    replaced = fill(vars(config), **method.defaults)
    sampled_only = [
        "clip_low",
        "clip_high",
        "dual_clip",
        "ratio",
        "importance_cap",
        *["group_size"] * (config.group_size > 1),
    ]
    for idle, reason, names in [
        (replaced["loss"], "a given loss is used as it is", list(ClippedLoss.__annotations__)),
        (replaced["optimizer"], "a given optimizer is used as it is", list(AdamW.__annotations__)),
        (method.supervised, "this method samples nothing, and all the others read it", sampled_only),
        (not config.lora_rank, "it needs --lora_rank", ["lora_alpha"]),
        (config.table is None, "it needs --table", ["table_weights", "table_front"]),
        (not replaced["teacher"], "it needs --teacher", ["teacher_coef"]),
        (not config.eval_every, "it needs --eval_every", ["best_metric"]),
        (not presets.is_tiny(config.model), "it needs --model=tiny", ["warm_start_steps"]),
    ]:
        for name in (x for x in names if idle and getattr(config, x) != getattr(TrainConfig, x)):
            _log.warning("--%s is not read: %s.", name, reason)


def _test_records(config: TrainConfig, task: Task) -> Sequence[Record]:
    data = config.data if config.eval_data is None else config.eval_data
    if config.eval_every and is_training_data(data, config.data):
        raise UserError("Evaluation needs records that training does not see. Pass them with --eval_data.")
    return open_records(task, data, "test") if config.eval_every else ()


def _output(config: TrainConfig, settings: Record) -> Output | None:
    if "://" in str(config.out):
        raise UserError(f"--out must be a folder, since logs are appended to. Pass --checkpoint_dir={config.out} too.")
    if not config.out and (config.checkpoint_dir or "wandb" in config.log_to):
        raise UserError("Checkpoints and Weights & Biases need the run's folder. Pass --out=runs/NAME.")
    if not config.out:
        return None
    return part(Output, settings, out=Path(config.out).expanduser(), accept_edits=config.accept_edits)


def _stored(config: TrainConfig, values: Record, options: Record) -> Json:
    """A built-in method's options are stored as its flags, and a flag that the method does not read as its default."""
    settings = {name: values[name] for name in defaults_of(TrainConfig) if name != "accept_edits"}
    settings["callbacks"] = [user_file.name_of(x) for x in config.callbacks if isinstance(x, str)]
    settings |= defaults_of(MethodFlags) | {"best_metric": config.best_metric, "mixture": None}
    settings |= {**options, "method_options": None} if values["method"] in METHODS else {"method_options": options}
    settings |= {name: resolved(values[name]) for name in ("model", "data", "eval_data", "table", "teacher")}
    settings |= {name: values[name] and user_file.name_of(values[name]) for name in ("loss", "optimizer")}
    settings |= {x: settings[x] and without_secrets(settings[x]) for x in ("task_options", "method_options")}
    location = values["checkpoint_dir"]
    return settings | {"task": task_spec(values["task"]), "checkpoint_dir": location and check_location(location)}
