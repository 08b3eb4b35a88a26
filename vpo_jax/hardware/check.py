"""`vpo check`: the comparisons, and then a timed step."""

import dataclasses
import os
import sys

import jax

from vpo_jax import hosts
from vpo_jax.config.evaluation import CheckConfig
from vpo_jax.config.plan import STANDARD
from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.hardware import agreement
from vpo_jax.hardware.timing import Workload, time_steps
from vpo_jax.model import machine
from vpo_jax.model.architecture import Architecture
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh, parse_mesh
from vpo_jax.model.rope import Rope
from vpo_jax.store.loading import ModelSource
from vpo_jax.types import Json

_QWEN3_1_7B = Architecture(
    vocab_size=151936,
    width=2048,
    mlp_width=6144,
    layers=28,
    heads=16,
    kv_heads=8,
    head_dim=128,
    context=40960,
    norm_eps=1e-6,
    rope=Rope.from_parameters({"rope_theta": 1e6}, 128, 40960),
    tied=True,
    qk_norm=True,
)
_FOR_A_CPU = dataclasses.replace(_QWEN3_1_7B, vocab_size=8192, width=512, mlp_width=1536, layers=4, heads=4, kv_heads=2)


def check(config: CheckConfig) -> Json:
    """The comparisons, whether all `passed`, and if so the figures of a step. Nothing is downloaded but a config."""
    on_cpu = jax.default_backend() == "cpu"
    shape = ModelSource.find(config.model).architecture if config.model else _FOR_A_CPU if on_cpu else _QWEN3_1_7B
    prompt_tokens = config.prompt_tokens or (64 if on_cpu else 1024)
    new_tokens = config.new_tokens or (16 if on_cpu else 256)
    if prompt_tokens + new_tokens > shape.context:
        raise UserError(f"The model's context is {shape.context} tokens. Lower --prompt_tokens or --new_tokens.")
    training = TrainConfig(
        method="grpo",
        kl_coef=0.0,
        lora_rank=config.lora_rank,
        max_prompt_tokens=prompt_tokens,
        max_new_tokens=new_tokens,
        mesh=config.mesh,
        dtype=config.dtype,
    )
    load = machine.Load(config.lora_rank, prompt_tokens, new_tokens)
    fitted = machine.for_training(training, shape, Devices.of(jax.devices()), load, STANDARD.cpu_micro_batch_tokens)
    compared = fitted.mesh
    if on_cpu:
        _check_host_memory(shape, config.lora_rank)
    if on_cpu and not config.mesh and jax.process_count() == 1:  # Simulated devices share the cores.
        compared, fitted = "tp=2" * (jax.device_count() % 2 == 0), dataclasses.replace(fitted, mesh="fsdp=1")
    spec = machine.spec_on(fitted, shape, make_mesh(compared))
    print("Comparing the sampler with the trainer, fused with plain attention, and meshes.", file=sys.stderr)
    checks = agreement.compare(spec)
    passed = all(hosts.gather(all(x.get("passed", True) for x in checks.values())))
    result = {"passed": passed, "checks": checks, "dtype": spec.dtype, "mesh": dict(spec.mesh.shape)}
    if not passed:
        return result
    prompts = config.prompts or (1 if on_cpu else 16) * parse_mesh(fitted.mesh, jax.device_count())[0]
    training = dataclasses.replace(
        training, **vars(fitted), prompts_per_step=prompts, minibatch_prompts=prompts, workers=1
    )
    workload = Workload(prompt_tokens=prompt_tokens, steps=1 if on_cpu else 2, peak_tflops=config.peak_tflops)
    sizes = {"weights": machine.weight_count(shape), "prompts": prompts, "prompt_tokens": prompt_tokens}
    return result | sizes | time_steps(training, shape, workload)


def _check_host_memory(shape: Architecture, lora_rank: int) -> None:
    """A CPU that runs out of memory gets no error: the process is killed."""
    needed = machine.weight_count(shape) * (8 if lora_rank else 20) / 2**30
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30):
        raise UserError(
            f"A step of this model takes about {needed:.0f} GiB, and this machine has {memory:.0f} and no accelerator "
            "that JAX sees. Install the extra `cuda` or `tpu`, leave out --model, or pass --lora_rank=16."
        )
