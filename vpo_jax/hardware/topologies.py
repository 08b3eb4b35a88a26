"""Devices that are absent. Their compilers run on any machine, which is all that a dry run needs."""

import os
import re
from collections.abc import Sequence
from importlib import import_module

import jax
from jax.experimental import topologies

from vpo_jax.errors import UserError, import_extra
from vpo_jax.types import Tree

# The H100 SXM's published figures, in the form in which XLA describes a card.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_core: 233472  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


def devices(topology: str) -> Sequence[jax.Device]:
    """The devices of "cpu:8", "h100:8" or a TPU slice such as "v5e:8x8"; for "", the devices that are present."""
    if not topology:
        return jax.devices()
    if match := re.fullmatch(r"cpu:([1-9][0-9]*)", topology):
        jax.config.update("jax_num_cpu_devices", int(match[1]))
        return jax.devices("cpu")
    if match := re.fullmatch(r"h100:([1-9][0-9]*)", topology):
        return _h100s(int(match[1]))
    if not re.fullmatch(r"v\w+:[0-9]+(x[0-9]+)+", topology):
        raise UserError(f"Cannot read the topology {topology!r}. Write it like cpu:8, h100:8, v5e:8x8 or v5p:2x2x4.")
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


def _h100s(count: int) -> Sequence[jax.Device]:
    jax.config.update("jax_platforms", "cpu")
    try:
        found: Sequence[jax.Device]
        found = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology=f"1x1x{count}").devices
    except NotImplementedError as error:
        raise UserError(
            "Compiling for an H100 needs JAX's CUDA plug-in, but no GPU. Install the extra `cuda`."
        ) from error
    # JAX asks the card that is present whether cuDNN's attention may be traced. These are the H100's answers.
    wrapper: Tree = import_module("jax._src.cudnn.fused_attention_stablehlo")
    wrapper.check_cudnn_version, wrapper.check_compute_capability = lambda: 91000, lambda needed: float(needed) <= 9
    return found
