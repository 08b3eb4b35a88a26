"""How large a decode batch is: the cache that the devices can hold, shared out among prompts and rows."""

import dataclasses
import functools
import logging
import math

import jax
import jax.numpy as jnp

from vpo_jax.model import backends, hosts
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.policy import Policy
from vpo_jax.sampling.padding import bucket, power_of_two, round_up

_CACHE_TOKENS = 65536  # where the device does not tell its memory
_SMALLEST_DEVICE = 16 * 2**30  # bytes, likewise
_FIRST_CAPACITY = 128  # Plain attention reads a row's whole cache, so that starts at no more than this, and doubles.
_MAXIMUM_ROWS = 1024  # on a device; more gain nothing, since the products are then bound by arithmetic
_PREFILL_TOKENS = 4096  # on an accelerator at a time


@dataclasses.dataclass(frozen=True)
class Layout:
    """The shapes of a decode batch."""

    prompts: int  # B, held at a time
    group: int  # G
    places: int  # P, for each prompt
    rows: tuple[int, ...]  # the values of R, from the first and largest; each is compiled
    capacity: int  # the first C
    prefilled: int  # prompts at a time
    per_layer: bool  # whether the caches are lists of layers
    continuous: bool  # whether a finished row takes the next request


def lay_out(spec: ModelSpec, cache_tokens: int, *, count: int, group: int, places: int, room: int) -> Layout:
    """A batch for `count` prompts of `places` tokens, each with `group` rows that may gain `room` tokens.

    With plain attention one long reply slows every row, so prompts go through in even batches, one after another.
    cuDNN reads only the tokens that each row holds, so there the batch is continuous.
    """
    shards, continuous = spec.mesh.shape["fsdp"], backends.uses_cudnn(spec)
    count = -(-count // shards)  # From here on, counts are for one shard.
    if continuous:
        places, capacity = min(power_of_two(places), round_up(places, 1024)), bucket(room)  # few shapes to compile
        prompts = groups = count
        if count * (places + group * capacity) > cache_tokens or count * group > _MAXIMUM_ROWS:
            # A prompt stays until its longest reply ends, so more prompts are held than the rows could serve in full.
            groups = max(min(cache_tokens * 7 // 8 // (places + group * capacity), _MAXIMUM_ROWS // group), 1)
            prompts = min(count, max(groups, min((cache_tokens - groups * group * capacity) // places, 3 * groups)))
        rows = [shards * groups * group] + [shards * (groups * group // 4)] * (groups * group >= 256)
    else:
        capacity = min(room, _FIRST_CAPACITY)
        prompts = -(-count // -(-count // max(cache_tokens // (places + group * room), 1)))
        halves = (round_up(shards * prompts * group >> halvings, shards) for halvings in (1, 2, 3))
        rows = [shards * prompts * group, *(half for half in halves if half >= 4 * shards)]
    per_layer = continuous or weights_per_layer(spec)
    prefilled = max(min(_PREFILL_TOKENS // places, prompts // 4), 1) if per_layer else prompts
    return Layout(shards * prompts, group, places, tuple(rows), capacity, shards * prefilled, per_layer, continuous)


def weights_per_layer(spec: ModelSpec) -> bool:
    """Whether decoding has a copy of each layer's weights, whole along `fsdp`. It may take a quarter of a device."""
    return not spec.on_cpu and _weight_bytes(spec) <= _memory(spec).get("bytes_limit", _SMALLEST_DEVICE) / 4


def needs_copy(policy: Policy) -> bool:
    """Whether decoding reads a copy of the weights, and not the policy's own."""
    return weights_per_layer(policy.spec) or policy.params["embed_tokens.weight"].dtype != policy.spec.dtype


def free_cache_tokens(policy: Policy, planned_bytes: int = 0) -> int:
    """The keys and values that fit into each device's free memory, beside the weights' copy and some scratch.

    Memory is counted in sixteenths, so that every step of a run gets the same number, and the same compiled shapes.
    `planned_bytes` count as used too.
    """
    if not (memory := _memory(spec := policy.spec)):
        return _CACHE_TOKENS
    shape, tp, unit = spec.architecture, spec.mesh.shape["tp"], memory["bytes_limit"] // 16
    copy = needs_copy(policy) * _weight_bytes(spec) // (1 if weights_per_layer(spec) else spec.mesh.shape["fsdp"])
    units = min(hosts.gather((memory["bytes_limit"] - memory["bytes_in_use"] - planned_bytes - copy) // unit - 1))
    kv_heads = shape.kv_heads if shape.kv_heads % tp else shape.kv_heads // tp
    token = 2 * shape.layers * kv_heads * shape.head_dim * jnp.dtype(spec.dtype).itemsize
    return _announce(max(units * unit // token, 1))


@functools.cache
def _announce(tokens: int) -> int:
    logging.getLogger(__name__).info("The device's free memory gives --cache_tokens=%d.", tokens)
    return tokens


@functools.cache
def _weight_bytes(spec: ModelSpec) -> int:
    count = sum(math.prod(like.shape) for like in abstract_params(spec).values())
    return int(count * jnp.dtype(spec.dtype).itemsize // spec.mesh.shape["tp"])


def _memory(spec: ModelSpec) -> dict[str, int]:
    """An accelerator's own account. There is none for a CPU, or for the absent devices of a dry run."""
    present = [device for device in jax.local_devices() if device in spec.mesh.devices]
    memory = present[0].memory_stats() if present and not spec.on_cpu else None
    return memory if memory and memory.get("bytes_limit") else {}
