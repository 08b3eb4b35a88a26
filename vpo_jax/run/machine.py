"""The defaults that depend on the machine: the arithmetic, the mesh, and how much a backward pass holds at once."""

import dataclasses
import functools
import itertools
import logging
import math
import sys
from collections.abc import Sequence
from typing import cast

import jax
from jax.sharding import AbstractMesh, Mesh

from vpo_jax.model import gpus, hosts, linear_attention
from vpo_jax.model.architecture import Architecture, Block
from vpo_jax.model.decoder import ModelSpec, abstract_params, is_expert
from vpo_jax.model.devices import Devices, stored_width
from vpo_jax.model.mesh import parse_mesh
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.description import is_free_form
from vpo_jax.sampling.weights import copy_bytes
from vpo_jax.settings import is_given
from vpo_jax.types import Json, Record

_CHOSEN = "dtype", "attention", "cache_tokens", "mesh", "remat", "micro_batch_tokens"
_MICRO_BATCHES = 8192, 4096, 2048, 1024
_USABLE = 0.9  # of a device's memory, since the estimate is rough


def fit_training(
    config: TrainConfig, architecture: Architecture | None, devices: Sequence[jax.Device], stored: Record | None = None
) -> TrainConfig:
    """Each setting of the machine is the user's if given, else the stored run's, else one that suits the devices.

    `free_form` is also the stored run's, since its default differs between releases.

    Args:
      architecture: None for a tiny policy, which keeps the config's defaults everywhere.
      stored: the config.json of the run that is resumed.
    """
    found = Devices.of(devices)
    values = vars(config) | (_kept(vars(config), stored, found) if stored else {})
    values = fit(values, architecture, found)
    free_form = is_free_form(stored["config"]) if stored and config.free_form is None else config.free_form
    return dataclasses.replace(config, free_form=free_form, **{name: values[name] for name in _CHOSEN})


def fit(values: Record, architecture: Architecture | None, devices: Devices) -> Json:
    """The settings of any job, with what `choose` adds to them, which is printed."""
    if architecture is None:
        return dict(values)
    if devices.platform == "cpu":
        gpus.check_not_idle()
    chosen = choose(values, architecture, devices)
    if chosen and hosts.is_first_host():
        print(f"Chosen for {devices}:", *(f"--{name}={x}" for name, x in chosen.items()), file=sys.stderr)
    return {**values, **chosen}


def choose(values: Record, architecture: Architecture, devices: Devices) -> Json:
    """Values for the settings that a job has and was not given. A job that trains is one that has `remat`."""
    if devices.platform == "cpu":
        return {}
    given = {name: values[name] for name in _CHOSEN if is_given(values.get(name))}
    fast = {"dtype": "bfloat16" if devices.bfloat16 else "float32", "attention": "auto", "cache_tokens": "auto"}
    meshes = _meshes(architecture, devices, (fast | given)["dtype"])
    options = [{**fast, "mesh": meshes[0], **given}]
    if "remat" in values:
        options = [
            {**fast, "mesh": mesh, "remat": remat, "micro_batch_tokens": tokens, **given}
            for tokens, mesh, remat in itertools.product(_MICRO_BATCHES, meshes, ["attention", "layer"])
        ]
        needs = [update_bytes({**values, **option}, architecture, devices) for option in options]
        options = [
            x for x, need in zip(options, needs, strict=True) if need <= max(_USABLE * devices.memory, min(needs))
        ]
        if min(needs) > devices.memory:
            logging.getLogger(__name__).warning(
                "An update may need about %.0f GiB on each device, which has %.0f. If it does not fit, use more "
                "devices or --lora_rank=16. --dry_run gives the compiler's figure.",
                min(needs) / 2**30, devices.memory / 2**30,
            )  # fmt: skip
    return {name: x for name, x in options[0].items() if name in values and name not in given}


def update_bytes(values: Record, shape: Architecture, devices: Devices) -> float:
    """Roughly what a backward pass needs on each device, with AdamW and a KL reference. It is meant to err upwards."""
    fsdp, tp = parse_mesh(values["mesh"], devices.count_per_slice * devices.slices)
    size = _itemsize(values["dtype"])
    # Weights, two moments and two gradients in float32; the reference and the rounded weights in `dtype`.
    state = _weights_on_a_device(shape, fsdp, tp) * (size if values["lora_rank"] else 5 * 4 + 2 * size)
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
    prompt = values["max_prompt_tokens"] or 0
    tokens = max(values["micro_batch_tokens"], prompt + max(prompt, values["max_new_tokens"] or 0))
    return float(state + logits + tokens * (kept[values["remat"]] + 4 * max(products) + max(scratch)) + 2**30)


def weight_count(shape: Architecture) -> int:
    """The number of weights."""
    return _weights_on_a_device(shape, 1, 1)


def active_weights(shape: Architecture) -> float:
    """The number of the layers' weights that one token is multiplied by."""
    share = shape.experts.active / shape.experts.total if shape.experts else 1
    weights = abstract_params(_spec(shape, 1, 1)).items()
    return float(
        sum(x.size * (share if is_expert(name) else 1) for name, x in weights if "proj" in name and x.ndim > 2)
    )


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


def _spec(shape: Architecture, fsdp: int, tp: int, dtype: str = "float32") -> ModelSpec:
    """On a mesh without devices, which suffices for shapes."""
    return ModelSpec(shape, cast(Mesh, AbstractMesh((fsdp, tp), ("fsdp", "tp"))), dtype)


def _meshes(shape: Architecture, devices: Devices, dtype: str) -> list[str]:
    """From the least `tp` at which decoding's copy of the weights takes a quarter of a device, to the most there is."""
    count = devices.count_per_slice * devices.slices
    limit = math.gcd(devices.count_per_slice, shape.kv_heads, shape.mlp_width)
    sizes = [tp for tp in range(1, limit + 1) if limit % tp == 0]
    enough = [tp for tp in sizes if copy_bytes(_spec(shape, count // tp, tp, dtype)) <= devices.memory / 4]
    return [f"fsdp={count // tp},tp={tp}" for tp in enough or [limit]]


def _kept(values: Record, stored: Record, devices: Devices) -> Json:
    """A run's type always holds. Its other settings hold on the devices that it had, which early runs do not name."""
    own, count = dict(stored["config"]), devices.count_per_slice * devices.slices
    fsdp, tp = parse_mesh(own["mesh"], count)
    if devices.platform != "cpu":
        own["mesh"] = f"fsdp={fsdp},tp={tp}"
    same = stored["devices"] == str(devices) if "devices" in stored else fsdp * tp == count
    return {name: own[name] for name in (_CHOSEN if same else ["dtype"]) if not is_given(values[name])}


def _itemsize(dtype: str) -> int:
    return 2 if dtype == "bfloat16" else 4
