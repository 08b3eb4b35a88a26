"""Quick forms of benchmarks/compiled.py, on few layers."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from benchmarks import hlo
from tests.support import SMALL, plan_of
from vpo_jax.hardware.dry_run import programs
from vpo_jax.model import logprobs
from vpo_jax.model.architecture import read_architecture
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.mesh import make_mesh
from vpo_jax.sampling.layout import lay_out

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
COMPILER = Path(os.environ.get("H100_COMPILER", BENCHMARKS.parent / ".venv/h100"))


def test_traffic_counts_a_loops_trips_and_only_the_slices_that_they_touch():
    def double_rows(x):
        return jax.lax.fori_loop(0, 10, lambda i, x: jax.lax.dynamic_update_index_in_dim(x, 2 * x[i + 10], i, 0), x)

    text = jax.jit(double_rows, donate_argnums=0).lower(jnp.zeros((1000, 4096))).compile().as_text()
    rows = hlo.Module(text).traffic().total() / (4 * 4096)
    assert 2 * 10 <= rows < 4 * 10 + 1  # A row is read and written, once or, unfused, twice.


@pytest.mark.skipif(not COMPILER.exists(), reason="it needs `make h100-compiler`")
def test_on_an_h100_a_token_reads_little_more_than_it_must_and_the_gradient_holds_no_scores():
    command = [BENCHMARKS / "with_h100_compiler.sh", sys.executable, BENCHMARKS / "compiled.py"]
    done = subprocess.run([*command, "--layers=2", "--counts=decode,gradient"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("| met |") == 2, done.stdout + done.stderr


def test_an_h100s_cache_gives_enough_rows_for_under_8000_token_steps(monkeypatch):
    """While requests wait, at most a sixteenth of the rows are idle. After that, no reply outlasts its limit."""
    monkeypatch.setattr(ModelSpec, "on_cpu", False)
    spec = ModelSpec(read_architecture(BENCHMARKS / "models/qwen3-1.7b"), make_mesh("fsdp=1"), "bfloat16")
    layout = lay_out(spec, 300_000, count=128, group=8, positions=1024, room=2048)
    assert 128 * 8 * 580 / (layout.rows[0] * 15 / 16) + 2048 < 8000
    assert layout.pages * layout.page > 1.5 * 580 * layout.rows[0]


def test_on_a_mesh_no_token_gathers_weights_and_no_chunk_gathers_the_whole_output_table(monkeypatch):
    monkeypatch.setattr(ModelSpec, "on_cpu", False)
    monkeypatch.setitem(logprobs._HEAD_LOGITS, jax.default_backend(), 2**15)  # 8 chunks
    shape = dataclasses.replace(SMALL, layers=1, vocab_size=4096, width=256, mlp_width=64)
    sizes = {"prompts_per_step": 4, "max_prompt_tokens": 17, "max_new_tokens": 8, "kl_coef": 0.0, "remat": "layer"}
    compiled = programs(plan_of(mesh="fsdp=4", **sizes), shape, 17)
    sampler, gradient = (hlo.Module(compiled[name].compiled.as_text()) for name in ("decode", "gradient"))
    smallest, table = 4 * shape.width * shape.kv_heads * shape.head_dim, 4 * shape.width * shape.vocab_size
    assert sampler.collectives(sampler.largest_loop()).total() < smallest
    assert table < gradient.collectives().total() < 4 * table  # two gatherings and one sum, and the layer's
    jax.clear_caches()
