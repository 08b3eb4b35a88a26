"""Devices that are absent. Their compilers run on any machine, which is all that a dry run needs."""

import os
import re
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import jax
from jax.experimental import topologies

from vpo_jax.errors import UserError, import_extra
from vpo_jax.types import Tree


class _Card(NamedTuple):
    """A GPU's published figures."""

    name: str
    capability: tuple[int, int]
    cores: int
    fpus: int  # of a core
    gigahertz: float
    memory: int  # bytes
    bandwidth: int  # GB/s
    cache: int  # MiB of L2
    shared: tuple[int, int]  # KiB of shared memory, for a core and for a block
    threads: int  # of a core


_CARDS = {
    "h100": _Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 1.98, 84942979072, 3352, 50, (228, 227), 2048),
    "a100": _Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 64, 1.41, 42297524224, 1555, 40, (164, 163), 2048),
    "l4": _Card("NVIDIA L4", (8, 9), 58, 128, 2.04, 23583784960, 300, 48, (100, 99), 1536),
    "t4": _Card("Tesla T4", (7, 5), 40, 64, 1.59, 15655829504, 320, 4, (64, 64), 1024),
}


def devices(topology: str) -> Sequence[jax.Device]:
    """The devices of "cpu:8", "h100:8" or a TPU slice such as "v5e:8x8"; for "", the devices that are present."""
    if not topology:
        return jax.devices()
    if match := re.fullmatch(r"cpu:([1-9][0-9]*)", topology):
        jax.config.update("jax_num_cpu_devices", int(match[1]))
        return jax.devices("cpu")
    if match := re.fullmatch(rf"({'|'.join(_CARDS)}):([1-9][0-9]*)", topology):
        return _gpus(_CARDS[match[1]], int(match[2]))
    if not re.fullmatch(r"v\w+:[0-9]+(x[0-9]+)+", topology):
        raise UserError(
            f"Cannot read the topology {topology!r}. Write it like cpu:8, h100:8, a100:1, l4:1, t4:1 or v5e:8x8."
        )
    # The TPU compiler works without a TPU, once it is told not to look for one.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    jax.config.update("jax_platforms", "cpu")
    import_extra("libtpu", "tpu")
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except jax.errors.JaxRuntimeError as error:
        raise UserError(f"The TPU compiler does not know the topology {topology!r}: {error}") from error


def _gpus(card: _Card, count: int) -> Sequence[jax.Device]:
    jax.config.update("jax_platforms", "cpu")
    major, minor = card.capability
    features = "feature_extension: ACCELERATED_FEATURES" * (major == 9)
    described = f"""
    platform_name: "CUDA"  device_description_str: "{card.name}"  dnn_version_info {{ major: 9 minor: 10 }}
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
      core_count: {card.cores}  fpus_per_core: {card.fpus}  clock_rate_ghz: {card.gigahertz}
      device_memory_size: {card.memory}  memory_bandwidth: {card.bandwidth * 10**9}  l2_cache_size: {card.cache << 20}
      shared_memory_per_core: {card.shared[0] << 10}  shared_memory_per_block_optin: {card.shared[1] << 10}
      shared_memory_per_block: 49152  registers_per_core_limit: 65536  registers_per_block_limit: 65536
      threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: {card.threads}
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }}"""
    try:
        found: Sequence[jax.Device]
        found = topologies.get_topology_desc("gpus", "cuda", target_config=described, topology=f"1x1x{count}").devices
    except NotImplementedError as error:
        raise UserError(
            "Compiling for a GPU needs JAX's CUDA plug-in, but no card. Install the extra `cuda`."
        ) from error
    # JAX asks the card that is present whether cuDNN's attention may be traced. These are this one's answers.
    wrapper: Tree = import_module("jax._src.cudnn.fused_attention_stablehlo")
    wrapper.check_cudnn_version = lambda: 91000
    wrapper.check_compute_capability = lambda needed: float(needed) <= major + minor / 10
    return found
