"""Which code computes attention: blocked XLA, cuDNN on NVIDIA GPUs, or splash on TPUs."""

import concurrent.futures
import functools
import logging
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from vpo_jax.model import attention
from vpo_jax.model.attention import Packing, Partial
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.types import Tree

_log = logging.getLogger(__name__)
_TOLERANCE = 0.02  # of the relative error. Bfloat16's rounding gives about 0.004, and a wrong mask or join over 0.1.


def causal_attention(spec: ModelSpec, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Causal attention on `[B, S, heads, head_dim]`."""
    if not uses_cudnn(spec):
        return attention.causal_attention(q, k, v)
    from vpo_jax.model import cudnn

    return jnp.asarray(_on_each_device(spec, cudnn.causal_attention, 2, q, k, v))


def packed_attention(spec: ModelSpec, q: jax.Array, k: jax.Array, v: jax.Array, packing: Packing) -> jax.Array:
    """Attention on packed rows `[B, P + T, heads, head_dim]`."""
    if spec.attention == "splash":
        from vpo_jax.model.splash import packed_attention as kernel
    elif uses_cudnn(spec):
        from vpo_jax.model.cudnn import packed_attention as kernel
    else:
        return attention.packed_attention(q, k, v, packing, remat=spec.remat != "none")
    return jnp.asarray(_on_each_device(spec, kernel, 2, q, k, v, packing))


def prefix_attention(spec: ModelSpec, q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> Partial:
    """Queries `[B, kv_heads, Q, head_dim]` on the first `lengths` `[B]` of keys `[B, kv_heads, K, head_dim]`."""
    if not uses_cudnn(spec):
        return attention.prefix_attention(q, k, v, lengths)
    from vpo_jax.model import cudnn

    return Partial(*_on_each_device(spec, cudnn.prefix_attention, 1, q, k, v, lengths))


def uses_cudnn(spec: ModelSpec) -> bool:
    """Whether this model's attention is cuDNN's. The first call on a GPU compares it with the plain path."""
    if spec.attention != "auto" or spec.platform != "gpu":
        return False
    shape = spec.architecture
    return _cudnn_works(spec.dtype, shape.heads // shape.kv_heads, shape.head_dim)


@functools.cache
def _cudnn_works(dtype: str, group: int, head_dim: int) -> bool:
    reason = "it needs --dtype=bfloat16"
    if dtype == "bfloat16":
        try:
            with concurrent.futures.ThreadPoolExecutor(1) as thread:  # The caller may be tracing; a new thread is not.
                error = thread.submit(cudnn_error, group, head_dim).result()
            if error < _TOLERANCE:
                return True
            reason = f"it differs from the plain path by {error:.2g}"
        except Exception as failure:  # Old cards, old libraries and odd head sizes each fail in a way of their own.
            reason = f"{type(failure).__name__}: {failure}"
    _log.warning("cuDNN's attention is not used (%s). The plain path, which is slower, takes its place.", reason)
    return False


def cudnn_error(group: int, head_dim: int) -> float:
    """The largest relative error of cuDNN's outputs and gradients, against the plain path in float32."""
    from vpo_jax.model import cudnn

    rng, lengths = np.random.default_rng(0), np.array([21, 0], np.int32)
    ends = np.array([[9, 9, 32], [1, 20, 27]], np.int32)
    q, k, v, cotangent = (
        (scale * rng.normal(size=(2, 64, heads, head_dim))).astype(jnp.bfloat16)
        for scale, heads in [(2 * head_dim**-0.5, 2 * group), (1, 2), (1, 2), (1, 2 * group)]
    )
    real = np.concatenate([np.arange(32) < lengths[:, None], np.arange(32) < ends[:, -1:]], 1)[..., None, None]

    @functools.partial(jax.jit, static_argnums=(0, 1, 2), compiler_options={"xla_gpu_autotune_level": 0})
    def results(packed: Tree, prefix: Tree, dtype: str, packing: Packing, *heads: jax.Array) -> list[jax.Array]:
        q, k, v, cotangent = (x.astype(dtype) for x in heads)
        mixed, pullback = jax.vjp(lambda q, k, v: packed(q, k, v, packing) * real, q, k, v)
        q, k, v = (x.swapaxes(1, 2) for x in (q[:, :group, :2], k, v))
        joined = attention.join(prefix(q, k, v, packing.lengths), prefix(q, v, k, packing.lengths + 9))
        return [mixed, *pullback(cotangent), joined]

    inputs = Packing(jnp.asarray(lengths), jnp.asarray(ends), 32, 32), q, k, v, cotangent
    fused = jax.device_get(results(cudnn.packed_attention, cudnn.prefix_attention, "bfloat16", *inputs))
    plain = jax.device_get(results(attention.packed_attention, attention.prefix_attention, "float32", *inputs))
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(fused, plain, strict=True)]))


def _on_each_device(spec: ModelSpec, kernel: Callable[..., Tree], head_axis: int, *arrays: Tree) -> Tree:
    """Runs `kernel(q, k, v, ...)` on each device's own rows and heads."""
    rows = heads = PartitionSpec("fsdp")
    if not spec.architecture.kv_heads % spec.mesh.shape["tp"]:
        heads = PartitionSpec("fsdp", *[None] * (head_axis - 1), "tp")
    specs = (heads,) * 3 + (rows,) * (len(arrays) - 3)
    return jax.shard_map(kernel, mesh=spec.mesh, in_specs=specs, out_specs=heads, check_vma=False)(*arrays)
