"""NVIDIA's GPUs as their driver lists them, which it does before JAX starts and also where JAX cannot use them."""

import importlib.util
import logging
import os
import shutil
import subprocess

import jax
from jax._src import distributed  # JAX has no public way for processes to talk before they have devices.

from vpo_jax.errors import UserError

_WAIT = 300_000  # milliseconds, as long as JAX waits for a process to join


def check_not_idle() -> None:
    """JAX falls back to the CPU if its plug-in is missing, or does not suit the driver or JAX's own version."""
    if jax.default_backend() != "cpu" or not _visible():
        return
    message = (
        f"This machine has an NVIDIA GPU with driver {_query('driver_version')[0]}, but JAX runs on the CPU. Install "
        "the extra `cuda`, which needs driver 525, or `cuda13`, which needs 580, and not both. To use the CPU, set "
        "JAX_PLATFORMS=cpu."
    )
    if _has_plugin():
        raise UserError(message)
    logging.getLogger(__name__).warning(message)


def divide_among_processes() -> None:
    """Gives equal shares to the processes that see the same GPUs. They must have joined, and have no devices yet."""
    state, gpus = distributed.global_state, _visible() if _has_plugin() else []
    if not gpus or state.client is None:
        return
    seen = str((_query("uuid"), gpus))
    state.client.key_value_set(f"vpo_gpus/{state.process_id}", seen)
    others = (state.client.blocking_key_value_get(f"vpo_gpus/{i}", _WAIT) for i in range(state.num_processes))
    peers = [i for i, other in enumerate(others) if other == seen]
    if "JAX_LOCAL_DEVICE_IDS" in os.environ or "JAX_CUDA_VISIBLE_DEVICES" in os.environ:
        return
    share, left = divmod(len(gpus), len(peers))
    if left:
        raise UserError(
            f"The processes {peers} cannot divide their machine's GPUs evenly, of which they see {len(gpus)}. Start "
            "one process for the machine or one for each GPU, or name each one's GPUs in CUDA_VISIBLE_DEVICES."
        )
    first = peers.index(state.process_id) * share
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, range(first, first + share))))


def _visible() -> list[str]:
    """The GPUs that this process is meant to use."""
    platforms = (jax.config.values["jax_platforms"] or "gpu").split(",")
    if not {"gpu", "cuda"}.intersection(platforms) or not (present := _query("uuid")):
        return []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if named is None else [x for x in named.split(",") if x not in ("", "-1")]


def _has_plugin() -> bool:
    return any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))


def _query(field: str) -> list[str]:
    """One value for each GPU."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return [] if result.returncode else result.stdout.split()
