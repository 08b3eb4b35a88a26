"""The device mesh. One device is the 1×1 mesh."""

import itertools
import logging
import math
import re
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from vpo_jax.errors import UserError
from vpo_jax.model.devices import slice_sizes


def parse_mesh(text: str, device_count: int) -> tuple[int, int]:
    """The sizes in "fsdp=2,tp=2". Left out, `tp` is 1 and `fsdp` takes the remaining devices."""
    sizes: dict[str, int] = {}
    for entry in filter(None, text.replace(" ", "").split(",")):
        match = re.fullmatch(r"(fsdp|tp)=([1-9][0-9]*)", entry)
        if not match or match[1] in sizes:
            raise UserError(f"Cannot read the mesh {text!r}. Write it like --mesh=fsdp=2,tp=2.")
        sizes[match[1]] = int(match[2])
    tp = sizes.get("tp", 1)
    return sizes.get("fsdp", max(device_count // tp, 1)), tp


def split_devices(devices: Sequence[jax.Device], samplers: int) -> tuple[list[jax.Device], list[jax.Device]]:
    """The trainer's devices, and the sampler's: the last few of each host."""
    by_host = [list(own) for _, own in itertools.groupby(sorted(devices, key=_host_of), _host_of)]
    share, rest = divmod(samplers, len(by_host))
    if rest or share >= min(map(len, by_host)):
        raise UserError(
            f"sampler_devices is {samplers}, and JAX sees {len(devices)} devices on {len(by_host)} hosts. Each host "
            "gives equally many, and keeps at least one for the update. Change the number, or leave it out."
        )
    taken = [device for own in by_host for device in own[len(own) - share :]]
    return [device for device in devices if device not in taken], taken


def _host_of(device: jax.Device) -> int:
    return int(device.process_index)


def make_mesh(text: str = "", devices: Sequence[jax.Device] | None = None, *, some: bool = False) -> Mesh:
    """The mesh that `text` describes. `some` says that the machine has further devices."""
    devices = jax.devices() if devices is None else devices
    shape = parse_mesh(text, len(devices))
    size = math.prod(shape)
    if size > len(devices) or (size < len(devices) and jax.process_count() > 1):
        raise UserError(
            f"The mesh {text!r} needs {size} devices, but JAX sees {len(devices)} ({devices[0].platform})"
            f"{' beside those of --sampler_devices' * some}. "
            f"Make fsdp × tp equal {len(devices)}, or leave --mesh out."
        )
    if size < len(devices):
        logging.getLogger(__name__).info("The mesh uses %d of %d devices.", size, len(devices))
    # Some of a TPU slice's devices need not form a box, which JAX's arrangements take for granted.
    grid = np.reshape(devices[:size], shape) if some or size < len(devices) else arrange(*shape, devices)
    return Mesh(grid, ("fsdp", "tp"), (AxisType.Auto,) * 2)


def arrange(fsdp: int, tp: int, devices: Sequence[jax.Device]) -> np.ndarray:
    """The devices as `[fsdp, tp]`. The slow links, between TPU slices or nodes of GPUs, go to `fsdp` first."""
    sizes = slice_sizes(devices)
    if len(sizes) == 1:
        return mesh_utils.create_device_mesh((fsdp, tp), devices, allow_split_physical_axes=True)
    if min(sizes) < max(sizes):
        raise UserError(f"The nodes have {', '.join(map(str, sizes))} devices. Give the job equally many on each.")
    outer = math.gcd(fsdp, len(sizes)), len(sizes) // math.gcd(fsdp, len(sizes))
    if outer[1] > 1:
        logging.getLogger(__name__).warning("tp=%d spans nodes, which is slow. Make it divide %d.", tp, sizes[0])
    inner = fsdp // outer[0], tp // outer[1]
    return mesh_utils.create_hybrid_device_mesh(inner, outer, devices, allow_split_physical_axes=True)
