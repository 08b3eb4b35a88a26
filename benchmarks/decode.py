"""Times decoding with random weights, against the memory's measured bandwidth. Each line printed is JSON.

    python benchmarks/decode.py --model=benchmarks/models/qwen3-1.7b --dtype=bfloat16 --rows=64,256

A token step must read the weights and the keys and values so far, once. The time includes the prefill of short prompts.
"""

import json
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from absl import app, flags

from vpo_jax.cli import runtime
from vpo_jax.config.plan import Sampling
from vpo_jax.hardware.timing import numbers_as_words, random_policy
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.sharding import bytes_per_device
from vpo_jax.sampling import cache
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.protocol import Request, replies_to
from vpo_jax.store.loading import ModelSource

flags.DEFINE_string("model", "HuggingFaceTB/SmolLM2-135M-Instruct", "of which only config.json is read")
flags.DEFINE_list("rows", ["64", "256"], "replies at once, in groups of 8")
flags.DEFINE_integer("new_tokens", 256, "in each reply")
flags.DEFINE_string("dtype", "float32", "as in vpo train")
flags.DEFINE_string("quantize", None, "as in vpo train")
FLAGS = flags.FLAGS

PROMPT = 16


def median_seconds(work: Callable[[], object]) -> float:
    """Of three runs, after one that compiles."""
    times = []
    for _ in range(4):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def main(_: list[str]) -> None:
    runtime.start()
    shape, count = ModelSource.find(FLAGS.model).architecture, FLAGS.new_tokens
    spec = ModelSpec(shape, make_mesh("fsdp=1"), FLAGS.dtype, quantize=FLAGS.quantize)
    policy, chat = random_policy(spec, FLAGS.dtype), numbers_as_words(shape.vocab_size, ())
    block = jax.random.bits(jax.random.key(0), (2**24 if spec.on_cpu else 2**30,))
    bandwidth = 2 * block.nbytes / median_seconds(lambda: ~block)
    block.delete()
    sampling = Sampling(temperature=1.0, max_new_tokens=count)
    for rows in map(int, FLAGS.rows):
        requests = [Request(i, i // 8, np.arange(PROMPT) + i // 8, np.uint32([0, i])) for i in range(rows)]
        seconds = median_seconds(lambda own=requests: replies_to(Engine(policy, chat, sampling), own))
        read = count * (bytes_per_device(policy) + rows * (PROMPT / 8 + count / 2) * cache.token_bytes(spec))
        figures = {"rows": rows, "tokens_per_second": rows * count / seconds, "bandwidth_gb": bandwidth / 1e9}
        print(json.dumps(figures | {"share_of_bandwidth": read / seconds / bandwidth}), flush=True)


if __name__ == "__main__":
    app.run(main)
