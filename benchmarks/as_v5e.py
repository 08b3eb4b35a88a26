"""A dry run for a slice of TPU v5e chips, where the TPU's compiler is not to be had. It takes the flags of `vpo train`.

    benchmarks/with_h100_compiler.sh python benchmarks/as_v5e.py --topology=h100:64 --flagfile=...

The settings and shapes are those that so many v5e chips would get. Each program is lowered for a TPU, with its Pallas
kernels, but not compiled for one. The memory is counted by the H100's compiler, with cuDNN in place of those kernels.
"""

import dataclasses
import sys
from unittest import mock

import jax

from vpo_jax.cli.main import run
from vpo_jax.hardware import dry_run
from vpo_jax.model import devices, logprobs, machine
from vpo_jax.model.architecture import Architecture
from vpo_jax.training.planning import Run

programs, for_training = dry_run.programs, machine.for_training


def for_a_tpu(program: dry_run.Program) -> str:
    leaves, tree = jax.tree.flatten(program.arguments)
    flat = jax.jit(lambda *x: jax.tree.leaves(program.function(*tree.unflatten(x), **program.options)))
    with mock.patch("jax._src.xla_bridge.canonicalize_platform", str):  # Pallas asks after the absent devices' own.
        return jax.export.export(flat, platforms=["tpu"])(*leaves).mlir_module()


def lowered_too(planned: Run, architecture: Architecture, prompt_tokens: int) -> dict[str, dry_run.Program]:
    splash = dataclasses.replace(planned.plan.machine, attention="splash")
    on_tpu = dataclasses.replace(planned, plan=dataclasses.replace(planned.plan, machine=splash))
    for name, program in programs(on_tpu, architecture, prompt_tokens).items():
        print(f"{name} lowers for a TPU, with {for_a_tpu(program).count('@tpu_custom_call')} Pallas calls", flush=True)
    return programs(planned, architecture, prompt_tokens)


if __name__ == "__main__":
    devices._MEMORY["H100"], logprobs._HEAD_LOGITS["gpu"] = devices._MEMORY["v5 lite"], logprobs._HEAD_LOGITS["tpu"]
    machine.for_training = lambda x, shape, found, *rest: for_training(x, shape, found._replace(platform="tpu"), *rest)
    dry_run.programs = lowered_too
    run(["train", "--dry_run", *sys.argv[1:]])
