"""What a command's set-up hands to JAX and XLA, on machines whose GPUs only a stand-in for `nvidia-smi` lists."""

import dataclasses
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from tests.support import SMALL
from vpo_jax import TrainConfig, UserError
from vpo_jax.model import gpus, machine
from vpo_jax.model.devices import Devices

pytestmark = pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="the stand-ins would meet a real plug-in")
START = """
import json, sys
import jax
from jax._src import compilation_cache, compiler
from vpo_jax.cli import runtime

runtime.start(runtime.Hosts(**json.loads(sys.argv[1])))
options = compiler.get_compile_options(1, 1)
print(json.dumps({
    "gpus": jax.config.values["jax_cuda_visible_devices"],
    "autotune_cache": options.executable_build_options.debug_options.xla_gpu_per_fusion_autotune_cache_dir,
    "cached": compilation_cache.is_cache_used(jax.devices()[0].client),
}))
"""

WIDE = dataclasses.replace(SMALL, width=4096)


def gpu_machine(folder, *cards):
    """The environment of a machine with these GPUs and JAX's plug-in."""
    (folder / "jax_cuda12_plugin").mkdir(parents=True)
    program = folder / "nvidia-smi"
    program.write_text(
        f"#!/bin/sh\nfor x in {' '.join(cards)}; do case $1 in *uuid) echo $x;; *) echo 535.1;; esac; done"
    )
    program.chmod(0o755)
    own = {name: x for name, x in os.environ.items() if name not in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES")}
    paths = {"PATH": f"{folder}:{own['PATH']}", "PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}
    return own | paths | {"PWD": str(folder), "JAX_COMPILATION_CACHE_DIR": "cache"}


def started(*environments):
    """What each process says last. Several are joined on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = {"coordinator": f"127.0.0.1:{probe.getsockname()[1]}", "num_processes": len(environments)}
    flags = [joining | {"process_id": i} if len(environments) > 1 else {} for i in range(len(environments))]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([sys.executable, "-c", START, json.dumps(hosts)], env=x, cwd=x["PWD"], **options)
        for hosts, x in zip(flags, environments, strict=True)
    ]
    try:
        said = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(json.loads(out.splitlines()[-1]) if "cached" in out else {}) | {"said": err} for out, err in said]


def test_processes_on_one_machine_divide_its_gpus_and_share_its_cache(tmp_path):
    first, second = started(*[gpu_machine(tmp_path, "a", "b", "c", "d")] * 2)
    assert (first["gpus"], second["gpus"]) == ("0,1", "2,3")
    for process in first, second:
        assert process["cached"] == bool(process["autotune_cache"]) == (jax.__version_info__ < (0, 11))


def test_machines_keep_all_their_gpus_and_no_host_can_hit_a_cache_that_the_other_lacks(tmp_path):
    first, second = started(gpu_machine(tmp_path / "0", "a", "b"), gpu_machine(tmp_path / "1", "c", "d"))
    for process in first, second:
        assert (process["gpus"], process["cached"], process["autotune_cache"]) == ("0,1", False, "")
    assert ("JAX_COMPILATION_CACHE_DIR" in first["said"]) == (jax.__version_info__ < (0, 11))


def test_gpus_that_the_user_names_are_kept(tmp_path):
    shared = gpu_machine(tmp_path, "a", "b", "c")
    first, second = started(shared | {"CUDA_VISIBLE_DEVICES": "1"}, shared | {"JAX_LOCAL_DEVICE_IDS": "2"})
    assert (first["gpus"], second["gpus"]) == ("0", "2")


def test_more_processes_than_gpus_are_refused(tmp_path):
    for process in started(*[gpu_machine(tmp_path, "a")] * 2):
        assert "UserError: The processes [0, 1] cannot divide" in process["said"]


def test_xla_gets_no_path_under_a_cache_in_a_bucket(tmp_path):
    """Nothing is compiled, so nothing opens the bucket."""
    (process,) = started(gpu_machine(tmp_path) | {"JAX_COMPILATION_CACHE_DIR": "gs://bucket/cache"})
    assert process["cached"] and process["autotune_cache"] == ""


def test_a_model_does_not_fall_back_to_the_cpu_beside_a_gpu(tmp_path, monkeypatch, caplog):
    def fit(shape=WIDE, platforms=None):
        before = jax.config.values["jax_platforms"]
        jax.config.update("jax_platforms", platforms)
        try:
            machine.for_training(TrainConfig(), shape, Devices.of(devices), machine.Load(), 2048)
        finally:
            jax.config.update("jax_platforms", before)

    devices = jax.devices()
    monkeypatch.setenv("PATH", gpu_machine(tmp_path, "a")["PATH"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match=r"driver 535\.1, but JAX runs on the CPU.*JAX_PLATFORMS=cpu"):
        fit()
    fit(shape=SMALL)  # as small as the tiny policy
    fit(platforms="cpu")
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        fit()
    assert not caplog.messages
    monkeypatch.setattr(gpus, "_has_plugin", lambda: False)  # Whoever installed none may have meant the CPU.
    fit()
    assert "Install the extra `cuda`" in caplog.text
