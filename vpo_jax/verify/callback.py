"""The one way from compiled code to a verifier on the host."""

import functools
import operator
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

from vpo_jax.errors import UserError
from vpo_jax.types import Tree
from vpo_jax.verify.failures import Watch, failure_of, is_outage
from vpo_jax.verify.jobs import Failure


def host_callback(function: Callable[..., Tree], row_result: Tree, *, mesh: Mesh | None = None) -> Callable[..., Tree]:
    """Makes a Python function of NumPy rows callable from compiled code.

    Args:
      function: maps arrays `[rows, ...]` to arrays `[rows, ...]`. Several threads may call it at once. If it
        raises, it is called on each row alone, and a row at fault gets 0, or the others' lowest result if that is less.
      row_result: a `jax.ShapeDtypeStruct`, or a tree of them, for the result of one row.
      mesh: under `jit` on several devices, the mesh. Rows are then split over all its axes, so that each is scored
        once, by the host that holds it; their number must be a multiple of the devices. Leave it out on one device,
        and inside your own `pmap` or `shard_map`.
    """

    watch = Watch()

    def scored(arrays: Tree) -> Tree:
        return jax.tree.map(lambda like, x: np.asarray(x, like.dtype), row_result, function(*arrays))

    def tried(arrays: Tree) -> Tree | Failure:
        try:
            return scored(arrays)
        except Exception as error:
            if isinstance(error, UserError) or is_outage(error):
                raise
            return failure_of(error)

    def on_host(*arrays: Tree) -> Tree:
        arrays, rows = jax.tree.map(np.asarray, arrays), len(jax.tree.leaves(arrays)[0])
        if not isinstance(result := tried(arrays), Failure):
            watch.add(rows, [], [])
            return result
        alone = [tried(jax.tree.map(operator.itemgetter([row]), arrays)) for row in range(rows)]
        sound = np.array([not isinstance(x, Failure) for x in alone])
        watch.add(int(sound.sum()), [x.message for x in alone if isinstance(x, Failure)], [])
        if not sound.any():
            return jax.tree.map(lambda like: np.zeros((rows, *like.shape), like.dtype), row_result)
        others = scored(jax.tree.map(lambda x: x[sound], arrays))  # together, since the function may compare rows
        return jax.tree.map(functools.partial(_with_floors, sound), others)

    def on_device(*arrays: Tree) -> Tree:
        rows = len(jax.tree.leaves(arrays)[0])
        shapes = jax.tree.map(lambda like: jax.ShapeDtypeStruct((rows, *like.shape), like.dtype), row_result)
        return io_callback(on_host, shapes, *arrays)

    if mesh is None:
        return on_device
    split = PartitionSpec(mesh.axis_names)
    return jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=split, check_vma=False)


def _with_floors(sound: np.ndarray, results: np.ndarray) -> np.ndarray:
    """The results of the sound rows at their positions, and the floors in the others."""
    rows = np.repeat(np.fmin.reduce(results, initial=0, keepdims=True), len(sound), axis=0)
    rows[sound] = results
    return rows
