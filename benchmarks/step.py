"""Times whole steps (sample, score, update) of the real trainer. The last line printed is JSON.

    python benchmarks/step.py --prompts=2 --prompt_tokens=256 --new_tokens=64
    python benchmarks/step.py --model=benchmarks/models/qwen3-1.7b --random_weights --dtype=bfloat16 --peak_tflops=989

Rewards are random, so that no group is skipped. All weights are trained with AdamW, without KL.
"""

import collections
import json
from pathlib import Path

import jax
from absl import app, flags

from vpo_jax import TrainConfig
from vpo_jax.cli import runtime
from vpo_jax.hardware.timing import Workload, time_steps
from vpo_jax.store.loading import ModelSource

flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a hub name or a folder")
flags.DEFINE_bool("random_weights", False, "read only the model's config.json")
flags.DEFINE_integer("prompts", 2, "in a step")
flags.DEFINE_integer("prompt_tokens", 256, "in each prompt")
flags.DEFINE_integer("new_tokens", 64, "in each reply")
flags.DEFINE_integer("mean_tokens", 0, "with --random_weights: geometric lengths of this mean, cut at --new_tokens")
flags.DEFINE_integer("group_size", 8, "replies to each prompt")
flags.DEFINE_integer("steps", 3, "timed steps, after the first; 0 times the first, less its compiling")
flags.DEFINE_integer("lora_rank", 0, "0 trains all weights")
flags.DEFINE_integer("micro_batch_tokens", None, "as in vpo train")
flags.DEFINE_string("dtype", "float32", "as in vpo train")
flags.DEFINE_string("remat", "attention", "as in vpo train")
flags.DEFINE_string("attention", "auto", "as in vpo train")
flags.DEFINE_integer("cache_tokens", 0, "as in vpo train; 0 is auto")
flags.DEFINE_string("mesh", "", "as in vpo train")
flags.DEFINE_float("peak_tflops", None, "of one device; by default the best rate of a large matrix product here")
flags.DEFINE_float("verifier_seconds", 0, "that the reward of each reply sleeps")
flags.DEFINE_integer("workers", None, "as in vpo train")
flags.DEFINE_string("quantize", None, "as in vpo train")
flags.DEFINE_integer("staleness", 0, "as in vpo train")
flags.DEFINE_integer("sampler_devices", 0, "as in vpo train")
flags.DEFINE_string("profile", None, "a folder for the trace of one further step, whose slowest operations are printed")
FLAGS = flags.FLAGS


def print_slowest(folder: str) -> None:
    """A loop's time includes that of its body."""
    seconds = collections.Counter[str]()
    trace = jax.profiler.ProfileData.from_file(str(max(Path(folder).glob("**/*.xplane.pb"))))
    for event in (event for plane in trace.planes for line in plane.lines for event in line.events):
        if "hlo_op" in (about := dict(event.stats)):
            seconds[f"{about.get('hlo_module')} {about['hlo_op']}"] += event.duration_ns / 1e9
    for name, total in seconds.most_common(60):
        print(f"{total:9.4f} s {name}")


def main(_: list[str]) -> None:
    runtime.start()
    passed = ("group_size", "lora_rank", "micro_batch_tokens", "dtype", "remat", "attention", "mesh", "workers")
    passed += ("quantize", "staleness", "sampler_devices")
    config = TrainConfig(
        method="grpo",
        prompts_per_step=FLAGS.prompts,
        minibatch_prompts=FLAGS.prompts,
        max_new_tokens=FLAGS.new_tokens,
        kl_coef=0.0,
        cache_tokens=FLAGS.cache_tokens or "auto",
        **{name: FLAGS[name].value for name in passed},
    )
    workload = Workload(**{name: FLAGS[name].value for name in Workload.__annotations__})
    source = ModelSource.find(FLAGS.model)
    figures = time_steps(config, source.architecture if FLAGS.random_weights else source, workload)
    if FLAGS.profile:
        print_slowest(FLAGS.profile)
    print(json.dumps(figures))


if __name__ == "__main__":
    app.run(main)
