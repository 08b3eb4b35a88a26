"""Frozen weights in 8 or 4 bits. Each block of a row is divided by its largest magnitude, and rounded to a level."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from vpo_jax.types import Tree

CODES = {"int8": "int8", "nf4": "uint8"}  # their dtypes
_BLOCK = 64  # weights, or the largest power of two that divides a narrower row
# NormalFloat's levels (Dettmers et al., 2023): quantiles of a normal distribution, with an exact 0.
_NF4 = np.array([
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
], np.float32)  # fmt: skip


class Quantized(NamedTuple):
    """A weight `[..., inputs]`. In nf4, a byte holds a code of each half of its block."""

    codes: Tree  # int8 `[..., inputs]`, or uint8 `[..., inputs / 2]`
    scales: Tree  # float32 `[..., blocks]`


def is_projection(name: str) -> bool:
    """Whether a weight is one that is quantized. Embeddings, the head, routers and norms never are."""
    module, _, own = name.rpartition(".")
    return own == "weight" and "proj" in module.rpartition(".")[2]


def scales_of(name: str) -> str:
    return name.removesuffix("weight") + "scales"


def abstract(like: jax.ShapeDtypeStruct, kind: str) -> Quantized:
    """The shapes for a weight. Its rows stay split only if no block would be."""
    (*leading, width), mesh, (*axes, last) = like.shape, like.sharding.mesh, like.sharding.spec
    blocks = width // math.gcd(width, _BLOCK)
    sharding = NamedSharding(mesh, PartitionSpec(*axes, None if last is None or blocks % mesh.shape[last] else last))
    return Quantized(
        jax.ShapeDtypeStruct((*leading, width // 2 if kind == "nf4" else width), CODES[kind], sharding=sharding),
        jax.ShapeDtypeStruct((*leading, blocks), jnp.float32, sharding=sharding),
    )


@functools.partial(jax.jit, static_argnames="kind")
def quantize(weight: jax.Array, kind: str) -> Quantized:
    *leading, width = weight.shape
    blocks = weight.astype(jnp.float32).reshape(*leading, -1, math.gcd(width, _BLOCK))
    scales = jnp.abs(blocks).max(-1, keepdims=True)
    if kind == "int8":
        codes = jnp.round(127 * blocks / jnp.where(scales > 0, scales, 1)).astype(jnp.int8)
    else:
        passed = [(blocks > bound * scales).astype(jnp.uint8) for bound in (_NF4[:-1] + _NF4[1:]) / 2]
        low, high = jnp.split(functools.reduce(jnp.add, passed), 2, -1)
        codes = low | high << 4
    return Quantized(codes.reshape(*leading, -1), scales[..., 0])


def dequantize(weight: jax.Array | Quantized, dtype: DTypeLike) -> jax.Array:
    """A weight that is not quantized is only cast."""
    if not isinstance(weight, Quantized):
        return weight.astype(dtype)
    codes, scales = weight.codes.reshape(*weight.scales.shape, 1, -1), weight.scales[..., None, None]
    if codes.dtype == jnp.int8:
        values = codes * (scales / 127)
    else:  # A tree of selects is vectorized on every device, and a lookup is not.
        codes, levels = codes >> np.array([[0], [4]], np.uint8), list(_NF4)
        for bit in (1, 2, 4, 8):
            levels = [jnp.where(codes & bit, odd, even) for even, odd in zip(levels[::2], levels[1::2], strict=True)]
        values = levels[0] * scales
    return jnp.asarray(values, dtype).reshape(*weight.scales.shape[:-1], -1)
