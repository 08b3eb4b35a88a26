"""Times a mixture of experts with a few of them active, beside the same with all of them active.

python benchmarks/experts.py
"""

import functools
import time
from collections.abc import Callable

import jax
import numpy as np
from absl import app, flags

from vpo_jax.model.experts import Experts, mixture_of_experts
from vpo_jax.model.mesh import make_mesh

flags.DEFINE_integer("experts", 32, "in all")
flags.DEFINE_integer("active", 2, "for each token")
flags.DEFINE_integer("tokens", 4096, "in the batch")
flags.DEFINE_integer("width", 512, "of a token's hidden state")
flags.DEFINE_integer("expert_width", 256, "of each expert's MLP")
flags.DEFINE_integer("repeats", 3, "of which the fastest counts")
flags.DEFINE_float("target", 0.25, "the ratio of the times above which the command fails")
FLAGS = flags.FLAGS


def forward(active: int, x: jax.Array, router: jax.Array, experts: Experts) -> jax.Array:
    return mixture_of_experts(make_mesh("fsdp=1"), x, router, experts, active=active, normalize=True)[0]


def both_passes(active: int, *inputs: jax.Array) -> object:
    y, pullback = jax.vjp(functools.partial(forward, active), *inputs)
    return pullback(y)


def seconds(function: Callable[[], object]) -> np.ndarray:
    """The least wall time and the least CPU time, after a call that compiles."""
    times = []
    for _ in range(FLAGS.repeats + 1):
        started = np.array([time.perf_counter(), time.process_time()])
        jax.block_until_ready(function())
        times.append([time.perf_counter(), time.process_time()] - started)
    return np.min(times[1:], axis=0)


def main(_: list[str]) -> int:
    rng, count, width, inner = np.random.default_rng(0), FLAGS.experts, FLAGS.width, FLAGS.expert_width

    def weight(*shape: int) -> jax.Array:
        return jax.device_put(rng.normal(0, shape[-1] ** -0.5, shape).astype(np.float32))

    experts = Experts(weight(count, inner, width), weight(count, inner, width), weight(count, width, inner))
    inputs, ratios = (weight(1, FLAGS.tokens, width) * width**0.5, weight(count, width), experts), []
    print(f"| | {FLAGS.active} active | {count} active | ratio | ratio of CPU times |\n|---|---|---|---|---|")
    for name, function in [("forward", forward), ("forward and backward", both_passes)]:
        compiled = jax.jit(function, static_argnums=0)
        few, every = (seconds(functools.partial(compiled, active, *inputs)) for active in (FLAGS.active, count))
        wall, cpu = few / every
        ratios.append(wall)
        print(f"| {name} | {few[0]:.3f} s | {every[0]:.3f} s | {wall:.3f} | {cpu:.3f} |")
    return int(max(ratios) >= FLAGS.target)


if __name__ == "__main__":
    app.run(main)
