"""How arrays lie on the device mesh."""

import math
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vpo_jax.types import Tree

_Tree = TypeVar("_Tree")

# Which mesh axis splits each logical axis of a weight. Rows of a batch are split over "fsdp".
MESH_AXIS = {
    **dict.fromkeys(["width", "experts"], "fsdp"),
    **dict.fromkeys(["heads", "gated_heads", "kv_heads", "key_heads", "value_heads", "gates"], "tp"),
    **dict.fromkeys(["mlp_width", "expert_width", "vocab_size"], "tp"),
}


def on(mesh: Mesh, *axes: str | tuple[str, ...] | None) -> NamedSharding:
    """Leading array axes split over these mesh axes; with none, replicated."""
    return NamedSharding(mesh, PartitionSpec(*axes))


def place(tree: _Tree, sharding: NamedSharding) -> _Tree:
    """Puts host arrays that every process holds alike on the mesh. Each process copies only its own shards."""
    if sharding.is_fully_addressable:
        return cast(_Tree, jax.device_put(tree, sharding))
    whole = jax.tree.map(np.asarray, tree)
    return cast(_Tree, jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), whole))


def per_device(mesh: Mesh, function: Callable[..., Tree], inputs: Tree, outputs: Tree) -> Callable[..., Tree]:
    """`function` on each device's own shard of its arguments, which are split as the `PartitionSpec`s say."""
    if mesh.size == 1:
        return function
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)


def bytes_per_device(tree: Tree) -> int:
    """Of arrays, or of their shapes with shardings."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))
