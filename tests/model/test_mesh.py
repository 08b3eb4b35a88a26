"""Meshes on stand-ins for the devices of real machines, arranged by JAX's own code."""

import dataclasses
import itertools

import numpy as np
import pytest

from tests.support import SMALL
from vpo_jax import UserError
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import arrange, make_mesh
from vpo_jax.model.spec import ModelSpec


@dataclasses.dataclass(frozen=True)
class Device:
    id: int
    platform: str
    device_kind: str
    slice_index: int
    coords: tuple = ()
    core_on_chip: int = 0
    compute_capability: str = ""


def gpus(*nodes, kind="NVIDIA H100 80GB HBM3", capability="9.0"):
    places = [node for node, count in enumerate(nodes) for _ in range(count)]
    return [Device(i, "gpu", kind, node, compute_capability=capability) for i, node in enumerate(places)]


def tpus(kind, x, y, z=1, slices=1):
    places = itertools.product(range(slices), range(z), range(y), range(x))
    return [Device(i, "tpu", kind, own, tuple(coords[::-1])) for i, (own, *coords) in enumerate(places)]


MACHINES = {
    "8 H100": gpus(8),
    "2 nodes of H100": gpus(8, 8),
    "3 nodes of H100": gpus(4, 4, 4),
    "v5e-8": tpus("TPU v5 lite", 2, 4),
    "v5e-64": tpus("TPU v5 lite", 8, 8),
    "2 slices of v5e-16": tpus("TPU v5 lite", 4, 4, slices=2),
    "v4-128": tpus("TPU v4", 4, 4, 4),
    "v5p-32": tpus("TPU v5", 2, 2, 4),
    "v6e-16": tpus("TPU v6 lite", 4, 4),
    "v6e-64": tpus("TPU v6 lite", 8, 8),
}


@pytest.mark.parametrize("name", MACHINES)
def test_every_mesh_of_a_machine_uses_each_device_once_and_keeps_tp_on_fast_links(name, caplog):
    devices = MACHINES[name]
    per_slice = Devices.of(devices).count_per_slice
    for tp in (size for size in range(1, 17) if len(devices) % size == 0):
        caplog.clear()
        grid = arrange(len(devices) // tp, tp, devices)
        assert grid.shape == (len(devices) // tp, tp) and set(grid.flat) == set(devices)
        within = all(len({device.slice_index for device in row}) == 1 for row in grid)
        assert within == (per_slice % tp == 0) == ("spans nodes" not in caplog.text)


def test_tp_takes_neighbouring_chips_of_a_tpu_slice():
    for row in arrange(8, 8, MACHINES["v6e-64"]):
        assert np.prod(np.ptp([device.coords for device in row], axis=0) + 1) == 8


def test_nodes_of_unequal_sizes_are_refused():
    with pytest.raises(UserError, match="The nodes have 8, 4 devices"):
        arrange(12, 1, gpus(8, 4))


def test_devices_are_known_by_their_kind():
    assert Devices.of(MACHINES["2 nodes of H100"])[2:] == (8, 2, 71 * 2**30)
    assert [Devices.of(MACHINES[x]).memory / 2**30 for x in ("v5e-8", "v5p-32")] == [15.75, 95]
    for capability, factors in [("7.5", "float16"), ("8.9", "bfloat16"), ("10.0", "bfloat16")]:
        assert (
            ModelSpec(SMALL, make_mesh("", gpus(1, capability=capability), some=True), "bfloat16").factor_dtype
            == factors
        )
