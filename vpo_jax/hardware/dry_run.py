"""`--dry_run`: compiles a step from shapes alone, and reports the memory that it needs on each device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vpo_jax.config.plan import Sampling
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError, naming
from vpo_jax.hardware import topologies
from vpo_jax.methods.base import find_method
from vpo_jax.model.adapters import without_adapters
from vpo_jax.model.architecture import Architecture
from vpo_jax.model.decoder import abstract_params, stored_as, used_as
from vpo_jax.model.decoding_weights import abstract_copy
from vpo_jax.model.devices import Devices
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy, is_adapter, trainable
from vpo_jax.model.sharding import bytes_per_device, on
from vpo_jax.sampling import cache, decoding
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Distribution
from vpo_jax.sampling.layout import Layout, cache_tokens_in, free_cache_tokens, lay_out
from vpo_jax.sampling.padding import bucket
from vpo_jax.store.loading import ModelSource, takes_small_tasks
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import open_task
from vpo_jax.training import update
from vpo_jax.training.assembly import epochs_of, find_teacher
from vpo_jax.training.batching import Row, pack
from vpo_jax.training.mixture import hint_for
from vpo_jax.training.planning import OpenTask, Run, plan_run
from vpo_jax.types import Tree


@dataclasses.dataclass(frozen=True)
class Program:
    """One of a step's compiled functions, with abstract arguments."""

    function: jax.stages.Wrapped
    arguments: tuple[Tree, ...]
    options: dict[str, object]
    beside: Tree  # what else is on the device while it runs

    @functools.cached_property
    def compiled(self) -> jax.stages.Compiled:
        return self.function.lower(*self.arguments, **self.options).compile()

    def bytes_per_device(self) -> int:
        usage: Tree = self.compiled.memory_analysis()
        own = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        return int(own + usage.temp_size_in_bytes) + bytes_per_device(self.beside)


def dry_run(config: TrainConfig, topology: str = "") -> str:
    """A table of the memory per device, for replies of full length. No weight is read, and nothing is written."""
    devices, source, tables = topologies.devices(topology), ModelSource.find(config.model), []
    if not source.exists:
        raise UserError(f"The model {config.model} has no shapes until it is built. Give --dry_run a --model.")
    for name, part in find_method(config.method).with_defaults(config).parts.items():
        with naming(name, hint_for(name)):
            task = open_task(part.task, part.task_options, small=takes_small_tasks(config.model))
            records = () if part.max_prompt_tokens else open_records(task, part.data, "train")
            run = plan_run(config, {"": OpenTask(part, task, records)}, source.architecture, devices)
            tables += [f"{name}, as if it filled the step:"] * bool(name) + [
                _table(run, source, part.max_prompt_tokens)
            ]
    return "\n".join(tables)


def _table(run: Run, source: ModelSource, prompt_tokens: int | None) -> str:
    setup, mesh = run.parts[""].setup, run.mesh
    if prompt_tokens is None:
        chat = Chat.load(source.folder, thinking=run.plan.model.thinking)
        prompt_tokens = max(len(x.prompt) for x in epochs_of(run.parts[""], chat).take(setup.prompts_per_step))
    usage = {name: x.bytes_per_device() for name, x in programs(run, source.architecture, prompt_tokens).items()}
    lines = [
        f"{mesh.size} × {mesh.devices.flat[0].device_kind}, fsdp={mesh.shape['fsdp']}, tp={mesh.shape['tp']}: "
        f"{setup.prompts_per_step} prompts of {prompt_tokens} tokens, "
        f"each with {setup.group_size} replies of {setup.max_new_tokens}",
        *(f"{name:<10}{size / 2**30:8.2f} GiB per device" for name, size in usage.items()),
        f"{'peak':<10}{max(usage.values()) / 2**30:8.2f} GiB per device",
    ]
    return "\n".join(lines)


def programs(run: Run, architecture: Architecture, prompt_tokens: int, memory: int = 0) -> dict[str, Program]:
    """The compiled functions of a step, at their largest shapes. `memory` overrides the devices' own bytes."""
    plan, mesh, shards = run.plan, run.mesh, run.mesh.shape["fsdp"]
    setup, own_sampling = run.parts[""].setup, plan.parts[""].sampling
    policy, moments, reference = _state(run, architecture)
    params, kept = trainable(policy), None if plan.model.lora_rank else reference
    layout = layout_of(run, architecture, prompt_tokens, memory)
    sampler, beside = _sampler(run, policy, (moments, kept))
    sampling = _sampling_programs(sampler, layout, own_sampling, beside)
    stale = trainable(sampler) if plan.staleness and not run.sampler_mesh else None

    group, length, prompt = setup.group_size, setup.max_new_tokens, np.zeros(prompt_tokens, np.int32)
    reply = np.zeros(length, np.int32)
    count = min(plan.batching.prompts_per_step, plan.batching.minibatch_prompts)
    rows = [Row(prompt + b, False, reply, reply, reply, reply) for b in range(count) for _ in range(group)]
    batch, packed, _ = next(pack(rows, plan.batching, shards))
    summed = params if (batch.lengths > 0).sum() < len(rows) else None  # the earlier micro-batches' gradient
    learning = {"packed": packed, "softmax": Softmax(own_sampling.temperature, 2**31), "loss": run.loss}
    frozen = {name: x for name, x in policy.params.items() if name not in params}
    inputs, (step, rate) = _abstract(batch, mesh, "fsdp"), _abstract((np.int32(1), np.float32(0)), mesh)
    own = {
        **sampling,
        "gradient": Program(update.gradient, (policy, reference, inputs, step), learning, (moments, summed, stale)),
        "optimizer": Program(
            update.apply,
            (params, moments, params, rate),
            {"optimizer": run.optimizer.transformation},
            (frozen, kept, stale),
        ),
    }
    if not (teacher := find_teacher(run)):
        return own
    spec = run.spec(teacher.architecture, teacher=True)
    weights = {name: x.update(dtype=jnp.dtype(spec.dtype)) for name, x in abstract_params(spec).items()}
    arguments = Policy(spec, weights), inputs
    scoring = Program(update.score, arguments, {x: learning[x] for x in ("packed", "softmax")}, (policy, moments, kept))
    return {name: dataclasses.replace(x, beside=(x.beside, weights)) for name, x in own.items()} | {"teacher": scoring}


def layout_of(run: Run, architecture: Architecture, prompt_tokens: int, memory: int = 0) -> Layout:
    """The decode batch of a step."""
    plan, setup, cache_tokens = run.plan, run.parts[""].setup, run.plan.machine.cache_tokens
    policy, moments, reference = _state(run, architecture)
    policy, beside = _sampler(run, policy, (moments, None if plan.model.lora_rank else reference))
    if cache_tokens == "auto":
        used = bytes_per_device((policy, beside))
        memory = memory or Devices.of(list(policy.spec.mesh.devices.flat)).memory
        cache_tokens = free_cache_tokens(policy) if policy.spec.on_cpu else cache_tokens_in(policy, memory, used)
    sizes = {"count": setup.prompts_per_step, "group": setup.group_size, "room": setup.max_new_tokens}
    return lay_out(policy.spec, cache_tokens, positions=bucket(prompt_tokens - 1), chats=False, **sizes)


def _state(run: Run, architecture: Architecture) -> tuple[Policy, Tree, Policy | None]:
    """The shapes of the policy, of the optimizer's state and of the KL reference, which under LoRA is the base."""
    rank, reference = run.plan.model.lora_rank, None
    spec = dataclasses.replace(run.spec(architecture), lora_rank=rank, lora_alpha=run.plan.model.lora_alpha or 0.0)
    shapes: Tree = abstract_params(spec)
    if rank:
        shapes = {
            name: x if is_adapter(name) else x.update(dtype=stored_as(name, spec, spec.dtype))
            for name, x in shapes.items()
        }
    policy = Policy(spec, shapes)
    if run.loss.reads_reference:
        copy = {name: x.update(dtype=used_as(name, spec)) for name, x in shapes.items()}
        reference = without_adapters(policy) if rank else Policy(spec, copy)
    return policy, run.optimizer.abstract_state(trainable(policy)), reference


def _sampler(run: Run, policy: Policy, learning: Tree) -> tuple[Policy, Tree]:
    """The policy that samples, and what else is on its devices. On its own, those are the copies that wait."""
    if not (run.plan.staleness or run.sampler_mesh):
        return policy, learning
    spec = dataclasses.replace(policy.spec, mesh=run.sampler_mesh or run.mesh)
    copy = Policy(spec, {name: x.update(dtype=used_as(name, spec)) for name, x in abstract_params(spec).items()})
    return copy, [trainable(copy)] * run.plan.staleness if run.sampler_mesh else (trainable(policy), learning)


def _sampling_programs(policy: Policy, layout: Layout, sampling: Sampling, beside: Tree) -> dict[str, Program]:
    spec, mesh, shards = policy.spec, policy.spec.mesh, policy.spec.mesh.shape["fsdp"]
    sizes = (layout.prompts, layout.positions, layout.prompts), (layout.pages, layout.page, layout.rows[0])
    caches, copy = [cache.abstract(spec, *x, per_layer=layout.per_layer) for x in sizes], abstract_copy(policy)
    vocabulary, number = spec.architecture.vocab_size, np.int32(0)
    inputs = (
        *decoding.blank(layout, shards, layout.rows[0], layout.pages, layout.longest),
        *(Distribution.of(sampling, vocabulary), np.zeros(vocabulary, bool), number, decoding.Until(number, number)),
    )
    tokens = np.zeros((shards * layout.prefilled, layout.positions), np.int32)
    prompts = _abstract((tokens, tokens[:, 0]), mesh, "fsdp")
    arguments = Policy(spec, policy.params | copy), *caches, *_abstract(inputs, mesh)
    return {
        "prefill": Program(decoding.prefill, (policy, *prompts), {}, (beside, copy, cache.as_stored(spec, caches))),
        "decode": Program(decoding.decode, arguments, {}, (beside, [policy.params[name] for name in copy])),
    }


def _abstract(tree: Tree, mesh: Mesh, *axes: str) -> Tree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(mesh, *axes)), tree)
