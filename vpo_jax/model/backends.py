"""Which code computes attention: blocked XLA, cuDNN on NVIDIA GPUs, or Pallas kernels on TPUs."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from vpo_jax.model import attention, blocked
from vpo_jax.model.attention import Packing, Partial
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.sharding import per_device
from vpo_jax.types import Tree

TOLERANCE = 0.02  # of the relative error. Bfloat16's rounding gives about 0.004, and a wrong mask or join over 0.1.
# For each use, the modules with a fused kernel, by platform. They are imported only where they are used.
FUSED = {"training": {"gpu": "cudnn", "tpu": "splash"}, "decoding": {"gpu": "cudnn", "tpu": "pallas"}}
_PLAIN = {"training": blocked, "decoding": attention}
_log = logging.getLogger(__name__)


def causal_attention(spec: ModelSpec, q: jax.Array, k: jax.Array, v: jax.Array, window: int | None = None) -> jax.Array:
    """Causal attention on `[B, S, heads, head_dim]`. With a `window`, a query sees that many keys, its own included."""
    window, heads = _if_shorter(window, q.shape[1]), by_head(spec, 2)
    kernel = functools.partial(_module(spec, "training", window).causal_attention, window=window)
    return jnp.asarray(per_device(spec.mesh, kernel, heads, heads)(q, k, v))


def packed_attention(
    spec: ModelSpec, q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing, window: int | None = None
) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    window, heads = _if_shorter(window, packing.split + packing.longest), by_head(spec, 2)
    kernel = functools.partial(_module(spec, "training", window).packed_attention, window=window)
    return jnp.asarray(per_device(spec.mesh, kernel, (*[heads] * 3, PartitionSpec("fsdp")), heads)(q, k, v, packing))


def prefix_kernel(spec: ModelSpec, window: int | None = None) -> Callable[..., Partial]:
    """`attention.prefix_attention` or its fused equal, for one device's own arrays. A `window` needs `firsts`."""
    kernel: Callable[..., Partial] = _module(spec, "decoding", window).prefix_attention
    return kernel


def by_head(spec: ModelSpec, axis: int) -> PartitionSpec:
    """How attention's arrays are split: rows over `fsdp`, and the heads on `axis` over `tp` if that divides them."""
    whole = spec.architecture.kv_heads % spec.mesh.shape["tp"]
    return PartitionSpec("fsdp", *[None] * (axis - 1), None if whole else "tp")


def kernel_of(spec: ModelSpec, use: str, platform: str) -> str | None:
    name = FUSED[use].get(platform)
    return "cudnn_masked" if (name, use, spec.gpu_generation) == ("cudnn", "training", 8) else name


def fused(spec: ModelSpec, use: str, window: int | None = None) -> str | None:
    """The module with the kernel for these layers, if any. A device first compares it with the plain path."""
    name = kernel_of(spec, use, "tpu" if spec.attention == "splash" else spec.platform)
    if not name or spec.attention == "xla":
        return None
    if spec.attention == "auto" and spec.dtype != "bfloat16":
        return _not_used(name, "it needs --dtype=bfloat16")
    if 0 < spec.gpu_generation < 8:
        return _not_used(name, "it needs an Ampere GPU or a later one")
    absent = spec.mesh.devices.flat[0] not in jax.devices()  # as in a dry run
    group, head_dim = spec.architecture.heads // spec.architecture.kv_heads, spec.architecture.head_dim
    return name if spec.on_cpu else _if_it_works(name, use, group, head_dim, bool(window), absent)


def kernel_error(name: str, use: str, group: int, head_dim: int, windowed: bool = False, absent: bool = False) -> float:
    """The largest relative error of a fused kernel's outputs and gradients, against the plain path in float32.

    For an `absent` device the kernel is only traced, which raises for shapes that it refuses.
    """
    rng, lengths = np.random.default_rng(0), np.array([21, 0], np.int32)
    ends = np.array([[9, 9, 32], [1, 20, 27]], np.int32)
    q, k, v, cotangent = (
        (scale * rng.normal(size=(2, 64, heads, head_dim))).astype(jnp.bfloat16)
        for scale, heads in [(2 * head_dim**-0.5, 2 * group), (1, 2), (1, 2), (1, 2 * group)]
    )
    real = np.concatenate([np.arange(32) < lengths[:, None], np.arange(32) < ends[:, -1:]], 1)[..., None, None]
    quick = {"xla_gpu_autotune_level": 0} if name.startswith("cudnn") else None
    window = 12 if windowed else None

    @functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=quick)
    def results(module: Tree, dtype: str, packing: Packing, *heads: jax.Array) -> list[jax.Array]:
        q, k, v, cotangent = (x.astype(dtype) for x in heads)
        if use == "training":
            mixed, pullback = jax.vjp(lambda q, k, v: module.packed_attention(q, k, v, packing, window) * real, q, k, v)
            return [mixed, *pullback(cotangent)]
        k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)

        def prefix(few: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> Tree:
            # The later queries see none of the shorter prefix, and one key of the longer.
            firsts = jnp.minimum(3 * jnp.arange(few.shape[2]) + 5, packing.lengths[:, None] + 8)
            return module.prefix_attention(few, k, v, lengths, firsts if windowed else None)

        return [
            attention.join(prefix(few, k, v, packing.lengths), prefix(few, v, k, packing.lengths + 9))
            for few in (q[:, :count, :2].swapaxes(1, 2) for count in (group, 32))  # a row's queries, and a group's
        ]

    inputs = Packing(jnp.asarray(lengths), jnp.asarray(ends), 32, 32), q, k, v, cotangent
    module = import_module(f"{__package__}.{name}")
    if absent:
        results.trace(module, "bfloat16", *inputs)
        return 0.0
    actual = jax.device_get(results(module, "bfloat16", *inputs))
    plain = jax.device_get(results(_PLAIN[use], "float32", *inputs))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(actual, plain, strict=True)]))


def _if_shorter(window: int | None, longest: int) -> int | None:
    """A window that holds the longest sequence hides nothing."""
    return window if window and window < longest else None


def _module(spec: ModelSpec, use: str, window: int | None) -> Tree:
    return import_module(f"{__package__}.{name}") if (name := fused(spec, use, window)) else _PLAIN[use]


@functools.cache
def _if_it_works(
    name: str, use: str, group: int, head_dim: int, windowed: bool = False, absent: bool = False
) -> str | None:
    where = f"in {use}" + " of the layers with a sliding window" * windowed
    try:
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # The caller may be tracing; a new thread is not.
            error = thread.submit(kernel_error, name, use, group, head_dim, windowed, absent).result()
    except Exception as failure:  # Old cards, old libraries and odd head sizes each fail in a way of their own.
        return _not_used(name, f"{where}, {type(failure).__name__}: {failure}")
    return name if error < TOLERANCE else _not_used(name, f"{where}, it differs from the plain path by {error:.2g}")


@functools.cache
def _not_used(name: str, reason: str) -> str | None:
    _log.warning("Fused attention (%s) is not used: %s. The slower plain path takes its place.", name, reason)
    return None
