"""What a job needs to know of its devices, also of the absent ones of a dry run."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax

from vpo_jax import hosts

# GiB that a program may use, by a word of the device's kind. On a GPU, the commands take nine tenths of the card.
_MEMORY = {
    **{"H100": 71.0, "A100": 35.5, "L4": 19.8, "T4": 13.1},
    **{"v2": 7.5, "v4": 30.75, "v5 lite": 15.75, "v5": 95.0, "v6": 31.25, "TPU7": 94.75},
}
_UNKNOWN_MEMORY = 15.75


class Devices(NamedTuple):
    """Devices of one kind."""

    platform: str  # "cpu", "gpu" or "tpu"
    kind: str
    count_per_slice: int  # A slice has fast links: it is a TPU slice, or a node of GPUs.
    slices: int
    memory: int  # bytes, on each

    @classmethod
    def of(cls, devices: Sequence[jax.Device]) -> "Devices":
        first, sizes = devices[0], slice_sizes(devices)
        return cls(first.platform, first.device_kind, min(sizes), len(sizes), _memory(devices))

    def __str__(self) -> str:
        return f"{self.count_per_slice * self.slices} × {self.kind}"


def stored_width(platform: str, width: int) -> int:
    """The numbers that an array's last axis takes in memory. A TPU pads it to a multiple of 128."""
    return width + -width % 128 if platform == "tpu" else width


def slice_sizes(devices: Sequence[jax.Device]) -> list[int]:
    return list(collections.Counter(getattr(device, "slice_index", 0) for device in devices).values())


def _memory(devices: Sequence[jax.Device]) -> int:
    """The least that a device reports, or else what its kind is known to have."""
    listed = next((size for word, size in _MEMORY.items() if word in devices[0].device_kind), _UNKNOWN_MEMORY)
    reports = [device.memory_stats() or {} for device in jax.local_devices() if device in devices]
    limits = [report["bytes_limit"] for report in reports if report.get("bytes_limit")]
    if len(reports) < len(devices):  # A host that asks about its own devices does so alone.
        limits = [limit for own in hosts.gather(limits) for limit in own]
    return int(min(limits, default=listed * 2**30))
