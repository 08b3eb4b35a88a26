"""The weights as decoding reads them."""

import ctypes
import functools
import math
import platform

import jax
import jax.numpy as jnp

from vpo_jax.model.decoder import ModelSpec, Params, abstract_params, is_expert, is_stacked, used_as
from vpo_jax.model.devices import Devices
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import on
from vpo_jax.types import Tree

_HOST_MEMORY = 16 * 2**30  # bytes; the least that a machine is taken to have
_SMALL_MODEL = 2**26  # bytes. Up to here, a CPU copies layers out of their stack in less time than it compiles them.


def per_layer(spec: ModelSpec) -> bool:
    """Whether decoding has a copy of each layer's weights, whole along `fsdp`. It may take a quarter of a device.

    Then no token step has to copy a layer out of the stack, or gather it from other devices. Experts stay
    split, since tokens go to them. Quantized weights are written out for each product anyway.
    """
    if spec.quantize and spec.mesh.shape["fsdp"] == 1:
        return False
    return _SMALL_MODEL * spec.on_cpu < copy_bytes(spec) <= _capacity(spec) / 4


def abstract_copy(policy: Policy) -> dict[str, Tree]:
    """The weights that decoding needs in another form than the policy's: another dtype, sharding or list of layers."""
    spec, whole, copy = policy.spec, per_layer(policy.spec), dict[str, Tree]()
    for name, like in abstract_params(spec).items():
        listed, x = whole and is_stacked(name), policy.params[name]
        axes = [None if whole and axis == "fsdp" and not is_expert(name) else axis for axis in like.sharding.spec]
        one = jax.ShapeDtypeStruct(like.shape[listed:], used_as(name, spec), sharding=on(spec.mesh, *axes[listed:]))
        if listed or one.dtype != x.dtype or not one.sharding.is_equivalent_to(like.sharding, x.ndim):
            copy[name] = [one] * like.shape[0] if listed else one
    return copy


def decoding_weights(policy: Policy) -> Policy:
    """The policy, with the weights of `abstract_copy` in decoding's form."""
    if not (copy := abstract_copy(policy)):
        return policy
    shapes, structure = jax.tree.flatten(copy)
    copied = _copy({name: policy.params[name] for name in copy}, tuple(shapes), structure)
    return Policy(policy.spec, policy.params | copied)


def give_back_memory(spec: ModelSpec) -> None:
    """For when the copy is gone. On a CPU it is many small blocks, which glibc would keep from the update."""
    if spec.on_cpu and per_layer(spec) and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def device_memory(spec: ModelSpec) -> dict[str, int]:
    """An accelerator's own account. There is none for a CPU, or for the absent devices of a dry run."""
    present = [device for device in jax.local_devices() if device in spec.mesh.devices]
    memory = present[0].memory_stats() if present and not spec.on_cpu else None
    return memory if memory and memory.get("bytes_limit") else {}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _copy(params: Params, leaves: Tree, structure: Tree) -> Tree:
    def convert(x: jax.Array, like: jax.ShapeDtypeStruct) -> Tree:
        return jax.lax.with_sharding_constraint(x.astype(like.dtype), like.sharding)

    shapes = jax.tree.unflatten(structure, leaves)
    return jax.tree.map(
        convert, {name: list(x) if isinstance(shapes[name], list) else x for name, x in params.items()}, shapes
    )


def _capacity(spec: ModelSpec) -> int:
    if spec.on_cpu:
        return _HOST_MEMORY
    return device_memory(spec).get("bytes_limit") or Devices.of(list(spec.mesh.devices.flat)).memory


@functools.cache
def copy_bytes(spec: ModelSpec) -> int:
    """What decoding's copy of each layer takes on a device."""
    return sum(
        jnp.dtype(used_as(name, spec)).itemsize
        * (math.prod(x.sharding.shard_shape(x.shape)) if is_expert(name) else x.size // spec.mesh.shape["tp"])
        for name, x in abstract_params(spec).items()
    )
