"""Compiles the sampler and the gradient for absent accelerators, and prints the compiler's counts beside their targets.

    make h100-compiler
    benchmarks/with_h100_compiler.sh python benchmarks/compiled.py

These are counts of bytes and steps, and no timings. The rows for 8 devices take the settings that a v5e 2×4 gets by
default. `--slice=v5e:2x4` compiles them with the TPU's compiler, which needs the extra `tpu`. A miss exits with 1.
"""

import collections
import dataclasses
import sys
from pathlib import Path

import hlo
import jax
import numpy as np
from absl import app, flags

from vpo_jax import TrainConfig
from vpo_jax.config.plan import STANDARD, Sampling
from vpo_jax.hardware import dry_run, topologies
from vpo_jax.model import machine
from vpo_jax.model.architecture import Architecture, read_architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.devices import Devices
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy
from vpo_jax.model.sharding import bytes_per_device
from vpo_jax.sampling import decoding
from vpo_jax.sampling.batch import Batch
from vpo_jax.sampling.draw import Distribution
from vpo_jax.sampling.layout import Layout
from vpo_jax.sampling.protocol import Request
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.planning import OpenTask, Run, plan_run

flags.DEFINE_string("model", str(Path(__file__).parent / "models/qwen3-1.7b"), "a folder with a config.json")
flags.DEFINE_integer("layers", 0, "fewer than the model's make a quick check; the settings stay the whole model's")
flags.DEFINE_string("slice", "h100:8", "the 8 devices whose compiler counts the collectives")
flags.DEFINE_list("counts", ["decode", "steps", "gradient", "slice"], "which to measure; there is also cards")
flags.DEFINE_integer("largest", 0, "also list so many of the instructions that count most")
FLAGS = flags.FLAGS

PROMPT = 1024
ONE_PASS = {"micro_batch_tokens": 8192, "remat": "attention"}
V5E = Devices("tpu", "TPU v5 lite", 8, 1, int(15.75 * 2**30))
Line = tuple[str, float, str, float]  # what, its value, the unit, and the most that it may be


def run_for(topology: str, like: Devices | None = None, **given: object) -> tuple[Run, Architecture]:
    """A step of 128 × 8 replies, with the defaults of these devices, or of those that it is `like`."""
    shape, devices = read_architecture(Path(FLAGS.model)), topologies.devices(topology)
    config = TrainConfig(**{"task": "maze", "max_prompt_tokens": PROMPT, "max_new_tokens": 2048, **given})
    if like:
        load = machine.Load(config.lora_rank, PROMPT, config.max_new_tokens or 0)
        fitted = machine.for_training(config, shape, like, load, STANDARD.cpu_micro_batch_tokens)
        config = dataclasses.replace(config, **vars(fitted))
    run = plan_run(config, {"": OpenTask(config.parts[""], make_task("maze"), ())}, shape, devices)
    return run, dataclasses.replace(shape, layers=FLAGS.layers or shape.layers)


def gigabytes(counts: collections.Counter[str]) -> float:
    for label, size in counts.most_common(FLAGS.largest):
        print(f"{size / 1e6:10.1f} MB {label}", file=sys.stderr)
    return counts.total() / 1e9


def decode() -> list[Line]:
    """The floor is one reading of the weights and the cache, here for 3 prompts with 8 rows of 1,024 tokens each."""
    program = dry_run.programs(*run_for("h100:1", prompts_per_step=3, max_new_tokens=1024), PROMPT)["decode"]
    module, floor = hlo.Module(program.compiled.as_text()), bytes_per_device(program.arguments[:3]) / 1e9
    traffic = gigabytes(module.traffic(module.largest_loop()))
    return [(f"H100, traffic for a decoded token (floor {floor:.2f} GB)", traffic, "GB", 1.3 * floor)]


def steps() -> list[Line]:
    run, _ = run_for("h100:1")
    layout = dry_run.layout_of(run, read_architecture(Path(FLAGS.model)), PROMPT)
    count, mean = token_steps(layout)
    return [(f"H100, token steps for 128 × 8 replies of {mean:.0f} tokens on average", count, "steps", 8000)]


def token_steps(layout: Layout) -> tuple[int, float]:
    """Runs the real sampler in this layout on the CPU, with a speck of a model that stops once in 600 tokens."""
    shape = read_architecture(Path(FLAGS.model))
    rope = dataclasses.replace(shape.rope, frequencies=(1.0,))
    sizes = dict.fromkeys(["width", "mlp_width", "head_dim"], 2) | dict.fromkeys(["layers", "heads", "kv_heads"], 1)
    spec = ModelSpec(dataclasses.replace(shape, vocab_size=600, rope=rope, **sizes), make_mesh("fsdp=1"))
    policy = Policy(spec, {name: jax.numpy.zeros(x.shape) for name, x in abstract_params(spec).items()})
    prompt, counts, real = np.zeros(PROMPT, np.int32), [], decoding.decode

    def counting(*arguments: object) -> object:
        cache, rows, draws = real(*arguments)
        counts.append(int((rows.lengths - arguments[4].lengths).max()))
        return cache, rows, draws

    decoding.decode = counting
    groups = [[Request(8 * b + g, b, prompt, np.array([b, g], np.uint32)) for g in range(8)] for b in range(128)]
    distribution = Distribution.of(Sampling(temperature=1.0, max_new_tokens=2048), 600)
    calls = Batch(policy, policy, groups, layout).decode(distribution, np.arange(600) == 0, 2048)
    lengths = [reply.length for finished in calls for reply in finished]
    decoding.decode = real
    return sum(counts), float(np.mean(lengths))


def gradient() -> list[Line]:
    """Over one prompt and 8 replies of 640 tokens. Scores have an axis of heads, and two of tokens."""
    run, shape = run_for("h100:1", max_new_tokens=640)
    module = hlo.Module(dry_run.programs(run, shape, PROMPT)["gradient"].compiled.as_text())
    scores = [
        size
        for x, _ in module.executed()
        for (_, axes), size in zip(x.arrays, x.sizes, strict=True)
        if "bhqd,bhkd->bhqk" in x.attributes
        or (len(axes) > 3 and sorted(axes)[-2] > shape.head_dim and shape.layers not in axes[:1])
    ]
    return [
        ("H100, traffic of a gradient over 6,144 tokens", gigabytes(module.traffic()), "GB", float("inf")),
        ("H100, arrays of scores in that gradient", len(scores), "arrays", 0),
    ]


def cards() -> list[Line]:
    """That gradient on the cards before Hopper, under LoRA, and a decoded token's traffic with quantized weights."""
    lines: list[Line] = []
    for card, attention in [("a100", "xla"), ("a100", "auto"), ("l4", "auto"), ("t4", "auto")]:
        run, shape = run_for(f"{card}:1", max_new_tokens=640, lora_rank=16, attention=attention, **ONE_PASS)
        module = hlo.Module(dry_run.programs(run, shape, PROMPT)["gradient"].compiled.as_text())
        what, products = f"{card.upper()}, attention={attention}", module.products()
        lines.append((f"{what}, traffic of a LoRA gradient", gigabytes(module.traffic()), "GB", np.inf))
        lines.append((f"{what}, its products in float32", 100 * products["f32"] / products.total(), "%", np.inf))
    for kind in (None, "int8", "nf4"):
        run, shape = run_for("l4:1", prompts_per_step=3, max_new_tokens=1024, lora_rank=16, quantize=kind)
        module = hlo.Module(dry_run.programs(run, shape, PROMPT)["decode"].compiled.as_text())
        traffic = gigabytes(module.traffic(module.largest_loop()))
        lines.append((f"L4, quantize={kind}, traffic for a decoded token", traffic, "GB", np.inf))
    return lines


def on_a_slice() -> list[Line]:
    run, shape = run_for(FLAGS.slice, V5E)
    programs = dry_run.programs(run, shape, PROMPT, memory=V5E.memory)
    sampler = hlo.Module(programs["decode"].compiled.as_text())
    gathered = collections.Counter(
        {x: n for x, n in sampler.collectives(sampler.largest_loop()).items() if "all-gather" in x}
    )
    peak = max(program.bytes_per_device() for program in programs.values()) / 2**30
    run, shape = run_for(FLAGS.slice, V5E, max_new_tokens=640, micro_batch_tokens=6144)
    module = hlo.Module(dry_run.programs(run, shape, PROMPT)["gradient"].compiled.as_text())
    smallest = shape.width * shape.kv_heads * shape.head_dim * 2 / 1e6
    return [
        (
            f"{FLAGS.slice}, gathered for a decoded token (the smallest weight is the limit)",
            1e3 * gigabytes(gathered),
            "MB",
            smallest,
        ),
        (f"{FLAGS.slice}, collectives of that gradient", gigabytes(module.collectives()), "GB", 16),
        (f"{FLAGS.slice}, memory with a v5e's defaults", peak, "GiB", V5E.memory / 2**30),
    ]


def main(_: list[str]) -> int:
    counts, missed = (
        {"decode": decode, "steps": steps, "gradient": gradient, "slice": on_a_slice, "cards": cards},
        False,
    )
    print("| | count | at most | |\n|---|---|---|---|")
    for name in FLAGS.counts:
        for what, value, unit, limit in counts[name]():
            bound, verdict = (f"{limit:.4g}", "met" if value <= limit else "MISSED") if limit < np.inf else ("", "")
            print(f"| {what} | {value:.4g} {unit} | {bound} | {verdict} |", flush=True)
            missed |= value > limit
    return missed


if __name__ == "__main__":
    app.run(main)
