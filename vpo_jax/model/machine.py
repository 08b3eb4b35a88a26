"""The defaults that depend on the machine: the arithmetic, the mesh, and how much a backward pass holds at once."""

import functools
import itertools
import logging
import math
import sys
from typing import NamedTuple, cast

from jax.sharding import AbstractMesh, Mesh

from vpo_jax import hosts
from vpo_jax.config.evaluation import EvalSettings, ServeConfig
from vpo_jax.config.plan import Machine
from vpo_jax.config.settings import Settings, TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.model import gpus, linear_attention
from vpo_jax.model.architecture import Architecture, Block
from vpo_jax.model.decoder import ModelSpec, abstract_params, used_as
from vpo_jax.model.decoding_weights import copy_bytes
from vpo_jax.model.devices import Devices, stored_width
from vpo_jax.model.mesh import parse_mesh
from vpo_jax.model.sharding import bytes_per_device

_MICRO_BATCHES = 8192, 4096, 2048, 1024
_USABLE = 0.9  # of a device's memory, since the estimate is rough
_WORTH_FITTING = 1_000_000  # weights; a smaller model has the same settings on every machine


class Load(NamedTuple):
    """What a run asks of a backward pass. A length that the user has not given is 0."""

    lora_rank: int = 0
    prompt_tokens: int = 0
    reply_tokens: int = 0
    stale: bool = False  # The sampler keeps earlier weights on the same devices.


def for_sampling(config: EvalSettings | ServeConfig, shape: Architecture, devices: Devices) -> Machine:
    """The config's settings, and in place of None those that suit the devices."""
    fast = _accelerates(shape, devices)
    dtype = config.dtype or ("bfloat16" if fast else "float32")
    chosen = Machine(
        dtype=dtype,
        quantize=_quantize(config),
        mesh=config.mesh or (_meshes(shape, devices, dtype, _quantize(config))[0] if fast else ""),
        cache_tokens=config.cache_tokens or ("auto" if fast else 65536),
        attention="auto",
        remat="attention",
        micro_batch_tokens=0,
    )
    return _announced(chosen, config, devices) if fast else chosen


def for_training(config: TrainConfig, shape: Architecture, devices: Devices, load: Load, cpu_tokens: int) -> Machine:
    """The config's settings, and in place of None the fastest that fit. `cpu_tokens` is a CPU's micro-batch."""
    if config.attention == "splash" and devices.platform == "gpu":
        raise UserError("splash is a TPU kernel, which a GPU could only interpret. Use --attention=auto.")
    fast = _accelerates(shape, devices)
    dtype = config.dtype or ("bfloat16" if fast else "float32")
    sizes = _MICRO_BATCHES if fast else [cpu_tokens if devices.platform == "cpu" else _MICRO_BATCHES[0]]
    meshes = _meshes(shape, devices, dtype, _quantize(config)) if fast else [""]
    options = [
        Machine(
            dtype=dtype,
            quantize=_quantize(config),
            mesh=config.mesh or mesh,
            cache_tokens=config.cache_tokens or ("auto" if fast else 65536),
            attention=config.attention or ("auto" if fast else "xla"),
            remat=config.remat or remat,
            micro_batch_tokens=config.micro_batch_tokens or tokens,
        )
        for tokens, mesh, remat in itertools.product(sizes, meshes, ["attention", "layer"])
    ]
    if not fast:
        return options[0]
    if load.prompt_tokens + load.reply_tokens >= shape.context:
        load = load._replace(prompt_tokens=0)  # A resumed run passes the default limit, which no prompt need reach.
    needs = [update_bytes(option, shape, devices, load) for option in options]
    if min(needs) > devices.memory:
        logging.getLogger(__name__).warning(
            "An update may need about %.0f GiB on each device, which has %.0f. If it does not fit, use more "
            "devices, --lora_rank=16 or also --quantize=nf4. --dry_run gives the compiler's figure.",
            min(needs) / 2**30, devices.memory / 2**30,
        )  # fmt: skip
    chosen = next(
        x for x, need in zip(options, needs, strict=True) if need <= max(_USABLE * devices.memory, min(needs))
    )
    return _announced(chosen, config, devices)


def spec_on(machine: Machine, architecture: Architecture, mesh: Mesh) -> ModelSpec:
    return ModelSpec(architecture, mesh, machine.dtype, machine.remat, machine.attention, quantize=machine.quantize)


def _quantize(config: Settings | ServeConfig) -> str | None:
    return None if config.quantize == "none" else config.quantize


def _accelerates(shape: Architecture, devices: Devices) -> bool:
    if weight_count(shape) < _WORTH_FITTING:
        return False
    if devices.platform == "cpu":
        gpus.check_not_idle()
    return devices.platform != "cpu"


def _announced(chosen: Machine, config: Settings | ServeConfig, devices: Devices) -> Machine:
    """Prints the choice for each flag that the job has and was not given."""
    flags = [f"--{name}={value}" for name, value in vars(chosen).items() if value and not getattr(config, name, True)]
    if flags and hosts.is_first_host():
        print(f"Chosen for {devices}:", *flags, file=sys.stderr)
    return chosen


def update_bytes(machine: Machine, shape: Architecture, devices: Devices, load: Load) -> float:
    """Roughly what a backward pass needs on each device, with AdamW and a KL reference. It is meant to err upwards."""
    fsdp, tp = parse_mesh(machine.mesh, devices.count_per_slice * devices.slices)
    size = 2 if machine.dtype == "bfloat16" else 4
    # Weights, two moments and two gradients in float32; the reference and the rounded weights in `dtype`.
    state = _weights_on_a_device(shape, fsdp, tp) * (5 * 4 + (2 + load.stale) * size)
    if load.lora_rank:
        spec = _spec(shape, fsdp, tp, machine.dtype, machine.quantize)
        state = bytes_per_device([x.update(dtype=used_as(name, spec)) for name, x in abstract_params(spec).items()])
    logits = 3 * 4 * (2**26 if devices.platform == "tpu" else 2**28)  # three chunks of them, in float32
    products = [size * _products(shape, block, tp, devices.platform) for block in shape.blocks]
    scratch = [_scratch_bytes(shape, block, fsdp, tp) for block in shape.blocks]
    recurrences = sum(x for x, block in zip(scratch, shape.blocks, strict=True) if block.linear)
    kept = {
        "none": 3 * sum(products) + recurrences,
        "attention": sum(products),
        "layer": shape.layers * shape.width * size,
    }
    # However small the micro-batch, it holds a prompt, and replies as long as that or one whole reply.
    tokens = max(machine.micro_batch_tokens, load.prompt_tokens + max(load.prompt_tokens, load.reply_tokens))
    return float(state + logits + tokens * (kept[machine.remat] + 4 * max(products) + max(scratch)) + 2**30)


def weight_count(shape: Architecture) -> int:
    """The number of weights."""
    return _weights_on_a_device(shape, 1, 1)


def _products(shape: Architecture, block: Block, tp: int, platform: str) -> float:
    """The numbers that a layer's projections and attention give for one token, on one device."""
    stored = functools.partial(stored_width, platform)
    mixing = ((2 + shape.gated_attention) * shape.heads + 2 * shape.kv_heads) * stored(shape.head_dim)
    if block.linear and (x := shape.linear):
        mixing = 2 * (x.key_heads * stored(x.key_dim) + x.value_heads * (stored(x.value_dim) + 1))
    has_mlp = not block.sparse or bool(shape.experts and shape.experts.shared)
    return (2 if shape.norms == "before" else 4) * shape.width + (mixing + 2 * shape.mlp_width * has_mlp) / tp


def _scratch_bytes(shape: Architecture, block: Block, fsdp: int, tp: int) -> float:
    """What else a token takes during one layer's backward pass. Experts get the tokens of all `fsdp` shards."""
    total = 16.0 * shape.width * fsdp * block.sparse
    if block.linear and (x := shape.linear):
        chunk = linear_attention.CHUNK
        numbers = 6 * (x.key_dim + x.value_dim + chunk) + 2 * x.key_dim * x.value_dim / chunk
        total += 4 * numbers * x.value_heads / (1 if x.key_heads % tp else tp)
    return total


@functools.cache
def _weights_on_a_device(shape: Architecture, fsdp: int, tp: int) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) for x in abstract_params(_spec(shape, fsdp, tp)).values())


def _spec(shape: Architecture, fsdp: int, tp: int, dtype: str = "float32", quantize: str | None = None) -> ModelSpec:
    """On a mesh without devices, which suffices for shapes."""
    return ModelSpec(shape, cast(Mesh, AbstractMesh((fsdp, tp), ("fsdp", "tp"))), dtype, quantize=quantize)


def _meshes(shape: Architecture, devices: Devices, dtype: str, quantize: str | None) -> list[str]:
    """From the least `tp` at which decoding's copy of the weights takes a quarter of a device, to the most there is."""
    count = devices.count_per_slice * devices.slices
    limit = math.gcd(devices.count_per_slice, shape.kv_heads, shape.mlp_width)
    sizes = [tp for tp in range(1, limit + 1) if limit % tp == 0]
    enough = [tp for tp in sizes if copy_bytes(_spec(shape, count // tp, tp, dtype, quantize)) <= devices.memory / 4]
    return [f"fsdp={count // tp},tp={tp}" for tp in enough or [limit]]
