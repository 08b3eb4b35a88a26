"""From a flat `TrainConfig` to a `Plan`, and the user's objects that it names. All is checked before any long work."""

import dataclasses
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
from jax.sharding import Mesh

from vpo_jax import user_file
from vpo_jax.config import plan as sections
from vpo_jax.config.fields import defaults_of
from vpo_jax.config.plan import SMALL, STANDARD, PartPlan, Plan
from vpo_jax.config.settings import PartConfig, TrainConfig
from vpo_jax.credentials import HIDDEN, without_secrets
from vpo_jax.data.held_out import is_training_data
from vpo_jax.errors import UserError, naming
from vpo_jax.methods.base import Method, find_method
from vpo_jax.methods.step import Setup
from vpo_jax.model import machine
from vpo_jax.model.architecture import Architecture
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh, split_devices
from vpo_jax.rollouts.problems import limits_for, sampling_for
from vpo_jax.store.checkpoints import check_location
from vpo_jax.store.description import as_stored, resolved
from vpo_jax.store.loading import model_name, takes_small_tasks
from vpo_jax.tasks.base import SingleTurnTask, Task
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import open_task, task_spec
from vpo_jax.training.head import check_head
from vpo_jax.training.losses import CISPO, Loss
from vpo_jax.training.mixture import apportion, hint_for
from vpo_jax.training.optimizer import Optimizer
from vpo_jax.training.table import table_records, with_source_of_table
from vpo_jax.types import Json, Record

_Value = TypeVar("_Value")
_SEED_STRIDE = 0x3779B9B1  # keeps the parts' seeds away from those of runs with nearby seeds


class OpenTask(NamedTuple):
    config: PartConfig
    task: Task
    records: Sequence[Record]
    tests: Sequence[Record] = ()


class Part(NamedTuple):
    """One task of a run, ready to be trained on."""

    plan: PartPlan
    setup: Setup
    method: Method  # with its options bound
    tests: Sequence[Record]

    @property
    def test_candidates(self) -> int:
        return 1 if self.method.supervised else self.plan.candidates


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
    """A plan, with the objects that it names."""

    plan: Plan
    parts: dict[str, Part]
    mesh: Mesh
    sampler_mesh: Mesh | None  # if it has devices of its own
    loss: Loss
    optimizer: Optimizer
    callbacks: Sequence[Callable[[Json], object]]

    def spec(self, architecture: Architecture, *, teacher: bool = False) -> ModelSpec:
        spec = machine.spec_on(self.plan.machine, architecture, self.mesh)
        return dataclasses.replace(spec, quantize=None) if teacher else spec


def open_tasks(config: TrainConfig) -> dict[str, OpenTask]:
    """Each part's task and records."""
    method, tasks = find_method(config.method), {}
    if not config.out and (config.checkpoint_dir or "wandb" in config.log_to):
        raise UserError("Checkpoints and Weights & Biases need the run's folder. Pass --out=runs/NAME.")
    if config.table is not None:
        if not method.supervised:
            raise UserError("A table holds demonstrations, which only sft learns from. Pass --method=sft.")
        config = with_source_of_table(config)
    config = method.with_defaults(config)
    for name, part in config.parts.items():
        if part.task is None and part.data is not None and (method.supervised or config.teacher):
            options = part.task_options if method.supervised else {"needs_replies": False}
            part = dataclasses.replace(part, task="chat", task_options=options)
        with naming(name, hint_for(name)):
            task = open_task(part.task, part.task_options, small=takes_small_tasks(config.model))
            records = open_records(task, part.data, "train") if config.table is None else table_records(config, task)
            tasks[name] = OpenTask(part, task, records, _test_records(config, part, task) if config.eval_every else ())
    return tasks


def plan_run(
    config: TrainConfig, tasks: Mapping[str, OpenTask], shape: Architecture, devices: Sequence[jax.Device] = ()
) -> Run:
    """Each setting is the user's if given, else the method's, else one that suits the task, the model and devices."""
    method = find_method(config.method)
    config = method.with_defaults(config)
    if method.supervised:
        config = dataclasses.replace(config, staleness=0, sampler_devices=0)
    devices, samplers = split_devices(devices or jax.devices(), config.sampler_devices)
    options = method.read_options(name := user_file.name_of(config.method), config.method_options or {})
    loss = Loss.of(config.loss, config.loss_options or {}) if config.loss not in (None, CISPO) else None
    plan = _make_plan(config, tasks, method, options, loss.options if loss else {}, shape, Devices.of(devices))
    parts = {}
    for part, own in tasks.items():
        with naming(part, hint_for(part)):
            setup = _setup(name, plan, plan.parts[part], own)
            parts[part] = Part(plan.parts[part], setup, method.prepared(setup, options), own.tests)
    if loss and loss.reads_teacher and not config.teacher:
        raise UserError("The loss reads tokens.teacher_logprobs. Pass --teacher=RUN_OR_MODEL.")
    if config.curriculum == "informative" and (config.teacher or config.group_size == 1) and not method.supervised:
        raise UserError(
            "With a teacher or groups of one, no problem stands out as informative. Leave out --curriculum."
        )
    loss = loss or Loss.clipped(plan.loss.clipping, cispo=config.loss == CISPO)
    if head := next(iter(parts.values())).method.head:
        check_head(head, shape.width)
    mesh = make_mesh(plan.machine.mesh, devices, some=bool(samplers))
    return Run(
        plan=plan,
        parts=parts,
        mesh=mesh,
        sampler_mesh=make_mesh(f"tp={math.gcd(mesh.shape['tp'], len(samplers))}", samplers, some=True)
        if samplers
        else None,
        loss=dataclasses.replace(loss, importance_cap=plan.loss.importance_cap, head=head),
        optimizer=Optimizer.adamw(plan.adamw) if config.optimizer is None else Optimizer.of(config.optimizer),
        callbacks=[user_file.load_function(callback, "callbacks") for callback in config.callbacks],
    )


def _make_plan(
    config: TrainConfig,
    tasks: Mapping[str, OpenTask],
    method: Method,
    options: Record,
    loss_options: Record,
    shape: Architecture,
    devices: Devices,
) -> Plan:
    small = [own.task.small for own in tasks.values()]
    preset, configs = SMALL if small[0] else STANDARD, [own.config for own in tasks.values()]
    prompts = config.prompts_per_step or preset.prompts_per_step
    lengths = max(x.max_prompt_tokens or 0 for x in configs), max(x.max_new_tokens or 0 for x in configs)
    if config.quantize not in (None, "none") and not config.lora_rank:
        raise UserError("Quantized weights cannot be trained. Pass --lora_rank=16 too, or leave out --quantize.")
    load = machine.Load(config.lora_rank, *lengths, stale=bool(config.staleness and not config.sampler_devices))
    fitted = machine.for_training(config, shape, devices, load, preset.cpu_micro_batch_tokens)
    parts = {}
    for number, (name, count) in enumerate(apportion({x: tasks[x].config.share for x in tasks}, prompts).items()):
        with naming(name, hint_for(name)):
            seed = (config.seed + number * _SEED_STRIDE) % 2**31
            parts[name] = _plan_part(config, tasks[name], method, shape.context, fitted, seed, count)
    epoch = max(len(own.records) / parts[name].prompts_per_step for name, own in tasks.items())
    steps = config.steps or math.ceil(round((config.epochs or 0) * epoch, 9)) or 100
    if 0 < config.decay_steps < steps:
        raise UserError(
            f"The learning rate reaches 0 after decay_steps={config.decay_steps}, short of steps={steps}. "
            "Lower steps, or start a new run from this one with --model=RUN."
        )
    rate = preset.learning_rate * (10 if method.supervised else 1) * (10 if config.lora_rank else 1)
    return Plan(
        seed=config.seed,
        parts=parts,
        method=sections.MethodPlan(
            method=user_file.name_of(config.method),
            method_options=_stored(options, config.method_options),
            group_size=config.group_size,
            curriculum=config.curriculum,
            revisions=config.revisions or 0,
            table=resolved(config.table),
            table_weights=as_stored(config.table_weights) or None,
            table_front=config.table_front,
        ),
        model=sections.ModelPlan(
            model=model_name(config.model),
            thinking=bool(config.thinking),
            lora_rank=config.lora_rank,
            lora_alpha=config.lora_alpha or 2.0 * config.lora_rank or None,
            warm_start_steps=config.warm_start_steps,
            teacher=resolved(config.teacher),
        ),
        machine=fitted,
        staleness=config.staleness,
        sampler_devices=config.sampler_devices,
        workers=config.workers,
        concurrency=config.concurrency,
        batching=sections.Batching(
            prompts_per_step=prompts,
            group_size=config.group_size,
            max_new_tokens=max(part.limits.max_new_tokens for part in parts.values()),
            minibatch_prompts=config.minibatch_prompts,
            passes=config.passes,
            average=config.average,
            mask_truncated=config.mask_truncated,
            micro_batch_tokens=fitted.micro_batch_tokens,
            few_shapes=any(part.sampling.few_shapes for part in parts.values()),
            compact=not any(small),
        ),
        loss=sections.LossPlan(
            loss=None if config.loss is None else user_file.name_of(config.loss),
            loss_options=_stored(loss_options, config.loss_options),
            clipping=sections.Clipping(
                clip_low=config.clip_low,
                clip_high=_given(config.clip_high, 4.0 if config.loss == CISPO else 0.2),
                dual_clip=config.dual_clip,
                ratio=config.ratio,
                kl_coef=_given(config.kl_coef, preset.kl_coef),
                entropy_coef=config.entropy_coef,
            ),
            importance_cap=_given(config.importance_cap, 2.0 if config.staleness else 0.0),
            teacher_coef=config.teacher_coef,
        ),
        optimizer=None if config.optimizer is None else user_file.name_of(config.optimizer),
        adamw=sections.AdamW(
            learning_rate=config.learning_rate or float(f"{rate:.3g}"),
            warmup_steps=config.warmup_steps,
            decay_steps=config.decay_steps,
            betas=config.betas,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
        ),
        schedule=sections.Schedule(
            steps=steps,
            epochs=config.epochs,
            token_budget=config.token_budget,
            checkpoint_every=config.checkpoint_every,
            checkpoint_minutes=_given(config.checkpoint_minutes, 15.0 if config.checkpoint_every else 0.0),
            eval_every=config.eval_every,
        ),
        validation=sections.Validation(
            eval_fold=config.eval_fold,
            eval_prompts=config.eval_prompts,
            eval_pool=config.eval_pool,
            eval_temperature=_given(config.eval_temperature, preset.eval_temperature),
            best_metric=config.best_metric,
        ),
        output=sections.Output(
            out=str(config.out) if config.out else None,
            checkpoint_dir=check_location(str(config.checkpoint_dir)) if config.checkpoint_dir else None,
            keep_checkpoints=config.keep_checkpoints,
            log_to=tuple(config.log_to),
            callbacks=tuple(user_file.name_of(x) for x in config.callbacks if isinstance(x, str)),
        ),
    )


def _plan_part(
    config: TrainConfig, own: OpenTask, method: Method, context: int, fitted: sections.Machine, seed: int, prompts: int
) -> PartPlan:
    part, task = own.config, own.task
    one_action = method.supervised and not isinstance(task, SingleTurnTask)
    candidates = part.candidates or (1 if one_action else method.candidates or 1)
    lengths = part.max_prompt_tokens, part.max_new_tokens, config.max_context_tokens
    limits = limits_for(task, candidates, context, *lengths, bool(config.free_form), bool(config.closing_tags))
    return PartPlan(
        task=task_spec(part.task),
        task_options=_stored(part.task_options or {}, part.task_options) or None,
        data=resolved(part.data),
        eval_data=resolved(part.eval_data),
        share=part.share,
        seed=seed,
        prompts_per_step=prompts,
        candidates=candidates,
        limits=limits,
        sampling=sampling_for(task, candidates, limits, config.temperature, fitted.cache_tokens),
    )


def _setup(method: str, plan: Plan, part: PartPlan, own: OpenTask) -> Setup:
    return Setup(
        method=method,
        task=own.task,
        records=own.records,
        seed=part.seed,
        prompts_per_step=part.prompts_per_step,
        group_size=plan.method.group_size,
        candidates=part.candidates,
        revisions=plan.method.revisions,
        max_new_tokens=part.limits.max_new_tokens,
        average=plan.batching.average,
        teacher=plan.model.teacher,
        steps=plan.schedule.steps,
    )


def _given(value: _Value | None, default: _Value) -> _Value:
    return default if value is None else value


def _stored(options: Record, given: Record | None) -> Json:
    """A secret that is a function's own default is left out, so that a resumed run does not ask for it."""
    hidden = without_secrets(options).items()
    return dict(as_stored({name: x for name, x in hidden if name in (given or {}) or HIDDEN not in repr(x)}))


def _test_records(config: TrainConfig, part: PartConfig, task: Task) -> Sequence[Record]:
    data = part.data if part.eval_data is None else part.eval_data
    if is_training_data(data, part.data):
        raise UserError("Evaluation needs records that training does not see. Pass them with --eval_data.")
    for name in (name for name, other in config.parts.items() if is_training_data(part.eval_data, other.data)):
        raise UserError(f"Its --eval_data is what the part {name!r} trains on. Give it unseen records.")
    return open_records(task, data, "test")


def warn_of_unread(config: TrainConfig) -> None:
    """Of settings that others make idle."""
    method = find_method(config.method)
    filled, own_tasks = method.with_defaults(config), [part.get("task") for part in (config.mixture or {}).values()]
    unclipped = ["clip_low", "dual_clip", "ratio"]
    sampled = [*unclipped, "clip_high", "importance_cap", "staleness", "sampler_devices", "curriculum"]
    sampled += ["group_size"] * (config.group_size > 1)
    for idle, reason, names in [
        (filled.loss not in (None, CISPO), "a given loss is used as it is", defaults_of(sections.Clipping)),
        (filled.loss == CISPO, "cispo only caps each token's ratio, at 1 + clip_high", unclipped),
        (filled.loss in (None, CISPO), "it needs a --loss of your own", ["loss_options"]),
        (filled.optimizer, "a given optimizer is used as it is", defaults_of(sections.AdamW)),
        (method.supervised, "this method samples nothing, and all the others read it", sampled),
        (not config.lora_rank, "it needs --lora_rank", ["lora_alpha"]),
        (config.table is None, "it needs --table", ["table_weights", "table_front"]),
        (not filled.teacher, "it needs --teacher", ["teacher_coef"]),
        (not config.eval_every, "it needs --eval_every", ["best_metric"]),
        (not takes_small_tasks(config.model), "it needs --model=tiny", ["warm_start_steps"]),
        (own_tasks and None not in own_tasks, "every part of the mixture names its own task", ["task", "task_options"]),
    ]:
        for name in (x for x in names if idle and getattr(config, x) != getattr(TrainConfig, x)):
            logging.getLogger(__name__).warning("--%s is not read: %s.", name, reason)
