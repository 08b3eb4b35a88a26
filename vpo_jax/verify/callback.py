"""The one way from compiled code to a verifier on the host."""

from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

from vpo_jax.types import Tree


def host_callback(function: Callable[..., Tree], row_result: Tree, *, mesh: Mesh | None = None) -> Callable[..., Tree]:
    """Makes a Python function of NumPy rows callable from compiled code.

    Args:
      function: maps arrays `[rows, ...]` to arrays `[rows, ...]`. Several threads may call it at once.
      row_result: a `jax.ShapeDtypeStruct`, or a tree of them, for the result of one row.
      mesh: under `jit` on several devices, the mesh. Rows are then split over all its axes, so that each is scored
        once, by the host that holds it; their number must be a multiple of the devices. Leave it out on one device,
        and inside your own `pmap` or `shard_map`.
    """

    def on_host(*arrays: Tree) -> Tree:
        result = function(*jax.tree.map(np.asarray, arrays))
        return jax.tree.map(lambda like, x: np.asarray(x, like.dtype), row_result, result)

    def on_device(*arrays: Tree) -> Tree:
        rows = len(jax.tree.leaves(arrays)[0])
        shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct((rows, *like.shape), like.dtype), row_result)
        return io_callback(on_host, shapes, *arrays)

    if mesh is None:
        return on_device
    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)
