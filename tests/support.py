"""Small models and plain references that several test files share."""

import dataclasses
import functools
import json
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vpo_jax.config.settings import TrainConfig
from vpo_jax.methods.base import find_method
from vpo_jax.model import linear_attention
from vpo_jax.model.architecture import Architecture
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.layers import Mixers
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy, decoder_of
from vpo_jax.model.rope import Rope
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.planning import OpenTask, plan_run

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = Architecture(
    vocab_size=48,
    width=32,
    mlp_width=48,
    layers=4,
    heads=4,
    kv_heads=2,
    head_dim=8,
    context=4096,
    norm_eps=1e-6,
    rope=Rope.from_parameters({"rope_theta": 1000.0}, 8, 4096),
    tied=True,
    qkv_bias=True,
    qk_norm=True,
)


def small_policy(mesh="fsdp=1", seed=0, sizes=None, **options):
    """Random weights that are the same on every mesh, and large enough for every part to matter."""
    spec = ModelSpec(dataclasses.replace(SMALL, **sizes or {}), make_mesh(mesh), **options)
    rng = np.random.default_rng(seed)
    params = {
        name: jax.device_put((0.15 * rng.normal(size=x.shape) + ("norm" in name)).astype("float32"), x.sharding)
        for name, x in abstract_params(spec).items()
    }
    return Policy(spec, params)


def plan_of(config=None, context=32768, **settings):
    """A config's plan and objects, without its records or its model."""
    config = config or TrainConfig(**{"task": "maze"} | settings)
    config = dataclasses.replace(config, mesh=settings.get("mesh", "fsdp=1"))
    parts = find_method(config.method).with_defaults(config).parts
    tasks = {name: OpenTask(part, make_task(part.task, part.task_options), ()) for name, part in parts.items()}
    return plan_run(config, tasks, dataclasses.replace(SMALL, context=context))


def plain_logprobs(policy, sequences, temperature=1.0, vocabulary=None):
    """The reference: every sequence whole and on its own, through JAX's own attention and the whole head.

    Returns each next token's log-prob and each position's entropy, `[N, S - 1]`.
    """
    decoder = decoder_of(Policy(dataclasses.replace(policy.spec, remat="none"), policy.params))
    rows, length = sequences[:, :-1].shape

    def attend(q, k, v, _, window):
        return jax.nn.dot_product_attention(
            q, k, v, scale=1.0, is_causal=True, local_window_size=window and (window - 1, 0)
        )

    mixers = Mixers(attend, functools.partial(linear_attention.advance, policy.spec, jnp.full(rows, length)))
    with jax.default_matmul_precision("highest"):  # A GPU would round float32 factors to 11 bits.
        hidden = decoder(sequences[:, :-1], jnp.arange(length), mixers).hidden
    logprobs = jax.nn.log_softmax(decoder.logits(hidden)[..., :vocabulary] / temperature)
    chosen = jnp.take_along_axis(logprobs, sequences[:, 1:, None], -1)[..., 0]
    return chosen, -(jnp.exp(logprobs) * logprobs).sum(-1)


def repeated(pairs, length=None):
    """(prompt, continuation) pairs as padded sequences, and where the continuations' log-probs stand."""
    length = length or max(len(prompt) + len(reply) for prompt, reply in pairs)
    sequences, where = np.zeros((len(pairs), length), np.int32), np.zeros((len(pairs), length - 1), bool)
    for row, (prompt, reply) in enumerate(pairs):
        sequences[row, : len(prompt) + len(reply)] = [*prompt, *reply]
        where[row, len(prompt) - 1 : len(prompt) - 1 + len(reply)] = True
    return sequences, where


def assert_trees_close(actual, expected, tolerance=2e-5):
    """Each array, relative to the largest entry of them all."""
    scale = max(np.abs(x).max() for x in jax.tree.leaves(jax.device_get(expected)))
    assert scale > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale), actual, expected)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def metrics_of(run):
    """A run's metrics, less its timings."""
    return [{k: v for k, v in line.items() if "seconds" not in k} for line in read_lines(run / "metrics.jsonl")]


def nearly(lines):
    """Metrics to compare with, but for rounding."""
    return [{k: v if v is None else pytest.approx(v, rel=1e-4, abs=1e-6) for k, v in line.items()} for line in lines]


def start_vpo(*arguments, **options):
    """Without torch, which no policy needs, and which transformers would take seconds to import."""
    program = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('vpo_jax', run_name='__main__')"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.Popen(command, text=True, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)


def finish(process, status=0):
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def on_two_hosts(*arguments, second=(), second_environment=None):
    if jax.default_backend() != "cpu":
        pytest.skip("two processes cannot share one accelerator's mesh")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--num_processes=2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    environments = environment, environment | (second_environment or {})
    return [start_vpo(*arguments, *joining, f"--process_id={i}", *second * i, env=environments[i]) for i in range(2)]
