"""`--dry_run`: compiles a step from shapes alone, and reports the memory that it needs on each device."""

import dataclasses
import os
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from vpo_jax.errors import UserError, import_extra
from vpo_jax.model.decoder import ModelSpec, abstract_params, used_as
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import Policy, is_adapter, without_adapters
from vpo_jax.model.sharding import make_mesh, on
from vpo_jax.run import defaults
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.loading import ModelSource, is_tiny
from vpo_jax.sampling import decoding
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.draw import Distribution
from vpo_jax.sampling.padding import pad_prompts, prompt_bucket
from vpo_jax.sampling.sampler import Sampler, blank_replies
from vpo_jax.tasks.records import open_records
from vpo_jax.tasks.registry import open_task
from vpo_jax.training import update
from vpo_jax.training.batching import Row
from vpo_jax.training.learner import make_loss, make_optimizer, make_packer
from vpo_jax.training.trainer import problem_stream


@dataclasses.dataclass(frozen=True)
class Program:
    """One of a step's compiled functions, with abstract arguments."""

    function: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    beside: Any  # what else is on the device while it runs

    def bytes_per_device(self) -> int:
        usage = self.function.lower(*self.arguments, **self.options).compile().memory_analysis()
        own = usage.argument_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
        return own + usage.temp_size_in_bytes + _bytes_per_device(self.beside)


def dry_run(config: TrainConfig, topology: str = "") -> str:
    """A table of the memory per device, for replies of full length. No weight is read, and nothing is written."""
    defaults.check_method(config)
    if config.model == "tiny":
        raise UserError("The tiny policy has no shapes until it is built. Give --dry_run a --model.")
    mesh = make_mesh(config.mesh, _devices(topology))
    source, task = (
        ModelSource.find(config.model),
        open_task(config.task, config.task_options, small=is_tiny(config.model)),
    )
    filled = defaults.fill_training(config, task, source.architecture.context, mesh)
    prompt_tokens = config.max_prompt_tokens
    if prompt_tokens is None:
        chat, records = Chat.load(source.folder, thinking=filled.thinking), open_records(task, config.data, "train")
        first = problem_stream(filled, task, chat, records).take(filled.prompts_per_step)
        prompt_tokens = max(len(problem.prompt) for problem in first)
    spec = ModelSpec(source.architecture, mesh, config.dtype, config.remat, config.attention)
    usage = {name: program.bytes_per_device() for name, program in programs(filled, spec, prompt_tokens).items()}
    lines = [
        f"{mesh.size} × {mesh.devices.flat[0].device_kind}, fsdp={mesh.shape['fsdp']}, tp={mesh.shape['tp']}: "
        f"{filled.prompts_per_step} prompts of {prompt_tokens} tokens, "
        f"each with {filled.group_size} replies of {filled.max_new_tokens}",
        *(f"{name:<10}{size / 2**30:8.2f} GiB per device" for name, size in usage.items()),
        f"{'peak':<10}{max(usage.values()) / 2**30:8.2f} GiB per device",
    ]
    return "\n".join(lines)


def programs(config: Any, spec: ModelSpec, prompt_tokens: int) -> dict[str, Program]:
    """The compiled functions of a step, at their largest shapes."""
    spec = dataclasses.replace(spec, lora_rank=config.lora_rank, lora_alpha=config.lora_alpha or 0.0)
    mesh, shards = spec.mesh, spec.mesh.shape["fsdp"]
    shapes: Any = abstract_params(spec)
    if config.lora_rank:
        shapes = {name: x if is_adapter(name) else x.update(dtype=jnp.dtype(spec.dtype)) for name, x in shapes.items()}
    policy, optimizer = Policy(spec, shapes), make_optimizer(config)
    params = update.trainable(policy)
    moments, reference = optimizer.abstract_state(params), None
    if config.kl_coef:
        copy = {name: x.update(dtype=used_as(name, spec)) for name, x in shapes.items()}
        reference = without_adapters(policy) if config.lora_rank else Policy(spec, copy)
    kept = None if config.lora_rank else reference  # The frozen base is counted with the policy.

    group, length, softmax = config.group_size, config.max_new_tokens, Softmax(config.temperature, 2**31)
    prompt, sampler = np.zeros(prompt_tokens, np.int32), Sampler(Distribution(softmax), (), length, config.cache_tokens)
    size = sampler.batch_size(config.prompts_per_step, prompt_bucket(prompt) + group * length, shards)
    prompts = _abstract(pad_prompts([prompt], size), mesh, "fsdp")
    prefill = Program(decoding.prefill, (policy, prompts), {"group": group, "capacity": length}, (moments, kept))
    written = blank_replies(np.ones(size * group, bool), length)
    inputs = written, np.zeros((size * group, 2), np.uint32), np.zeros(spec.architecture.vocab_size, bool), np.int32(0)
    opened = decoding.abstract_start(policy, prompts, group=group, capacity=length)
    options = {"distribution": sampler.distribution, "in_step": True}

    reply = np.zeros(length, np.int32)
    count = min(config.prompts_per_step, config.minibatch_prompts)
    rows = [Row(prompt + b, False, reply, reply, reply, reply) for b in range(count) for _ in range(group)]
    batch, packed = next(make_packer(config, shards)(rows))
    summed = params if (batch.lengths > 0).sum() < len(rows) else None  # the earlier micro-batches' gradient
    learning = {"packed": packed, "loss": make_loss(config, softmax)}
    frozen = {name: x for name, x in shapes.items() if name not in params}
    rate = _abstract(np.float32(0), mesh)
    return {
        "prefill": prefill,
        "decode": Program(decoding.decode, (policy, *opened, *_abstract(inputs, mesh)), options, (moments, kept)),
        "gradient": Program(
            update.gradient, (policy, reference, _abstract(batch, mesh, "fsdp")), learning, (moments, summed)
        ),
        "optimizer": Program(update.apply, (params, moments, params, rate), {"optimizer": optimizer}, (frozen, kept)),
    }


def _abstract(tree: Any, mesh: Mesh, *axes: str) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on(mesh, *axes)), tree)


def _bytes_per_device(tree: Any) -> int:
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _devices(topology: str) -> Sequence[Any]:
    if not topology:
        return jax.devices()
    if match := re.fullmatch(r"cpu:([1-9][0-9]*)", topology):
        jax.config.update("jax_num_cpu_devices", int(match[1]))
        return jax.devices("cpu")
    if not re.fullmatch(r"v\w+:[0-9]+(x[0-9]+)+", topology):
        raise UserError(f"Cannot read the topology {topology!r}. Write it like cpu:8, v5e:8x8 or v5p:2x2x4.")
    # The TPU compiler works without a TPU, once it is told not to look for one.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    jax.config.update("jax_platforms", "cpu")
    import_extra("libtpu", "tpu")
    from jax.experimental import topologies

    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler does not know the topology {topology!r}: {error}") from error
