"""The device mesh, and how arrays lie on it. One device is the 1×1 mesh."""

import logging
import math
import re
from collections.abc import Sequence
from typing import TypeVar, cast

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from vpo_jax.errors import UserError

_Tree = TypeVar("_Tree")

# Which mesh axis splits each logical axis of a weight. Rows of a batch are split over "fsdp".
MESH_AXIS = {"width": "fsdp", "heads": "tp", "kv_heads": "tp", "mlp_width": "tp", "vocab_size": "tp"}


def parse_mesh(text: str, device_count: int) -> tuple[int, int]:
    """The sizes in "fsdp=2,tp=2". Left out, `tp` is 1 and `fsdp` takes the remaining devices."""
    sizes: dict[str, int] = {}
    for part in filter(None, text.replace(" ", "").split(",")):
        match = re.fullmatch(r"(fsdp|tp)=([1-9][0-9]*)", part)
        if not match or match[1] in sizes:
            raise UserError(f"Cannot read the mesh {text!r}. Write it like --mesh=fsdp=2,tp=2.")
        sizes[match[1]] = int(match[2])
    tp = sizes.get("tp", 1)
    return sizes.get("fsdp", max(device_count // tp, 1)), tp


def make_mesh(text: str = "", devices: Sequence[jax.Device] | None = None) -> Mesh:
    """The mesh that `text` describes."""
    devices = jax.devices() if devices is None else devices
    shape = parse_mesh(text, len(devices))
    size = math.prod(shape)
    if size > len(devices) or (size < len(devices) and jax.process_count() > 1):
        raise UserError(
            f"The mesh {text!r} needs {size} devices, but JAX sees {len(devices)} ({devices[0].platform}). "
            f"Make fsdp × tp equal {len(devices)}, or leave --mesh out."
        )
    if size < len(devices):
        logging.getLogger(__name__).info("The mesh uses %d of %d devices.", size, len(devices))
    return jax.make_mesh(shape, ("fsdp", "tp"), (AxisType.Auto,) * 2, devices=devices[:size])


def on(mesh: Mesh, *axes: str | tuple[str, ...] | None) -> NamedSharding:
    """Leading array axes split over these mesh axes; with none, replicated."""
    return NamedSharding(mesh, PartitionSpec(*axes))


def place(tree: _Tree, sharding: NamedSharding) -> _Tree:
    """Puts host arrays that every process holds alike on the mesh. Each process copies only its own shards."""
    if sharding.is_fully_addressable:
        return cast(_Tree, jax.device_put(tree, sharding))
    whole = jax.tree.map(np.asarray, tree)
    return cast(_Tree, jax.tree.map(lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), whole))
