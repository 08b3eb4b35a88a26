"""What JAX's own wrapper hands to cuDNN. Only the library's two calls are replaced, so no GPU is needed."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as wrapper

from tests.model.fused import stand_in
from tests.support import SMALL
from vpo_jax.model import backends, cudnn
from vpo_jax.model.attention import Packing
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.mesh import make_mesh


@pytest.fixture
def hopper(monkeypatch):
    monkeypatch.setattr(wrapper, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(wrapper, "check_compute_capability", lambda needed: float(needed) <= 9)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_the_offsets_that_reach_cudnn_lead_each_query_head_to_its_own_segments_keys(monkeypatch, hopper, kv_heads):
    calls = []

    def library(name):
        def bind(*arrays, **options):
            if arrays[6].size:
                jax.debug.callback(lambda *x: calls.append((name, *map(np.asarray, x))), *arrays[:3], *arrays[4:8])
            return [jnp.zeros(x.shape, x.dtype) for x in abstract(*arrays, **options)]

        abstract = getattr(wrapper, f"_dot_product_attention_{name}_abstract")
        monkeypatch.setattr(wrapper, f"_dot_product_attention_{name}_p", types.SimpleNamespace(bind=bind))
        outer = getattr(wrapper, f"_dot_product_attention_{name}_p_wrapper")  # Its `impl` makes the offsets.
        monkeypatch.setattr(wrapper, f"_dot_product_attention_{name}_p_wrapper", types.SimpleNamespace(bind=outer.impl))

    library("fwd")
    library("bwd")
    rng, ends = np.random.default_rng(0), np.array([[9, 9, 32], [1, 20, 27]], np.int32)
    heads = [rng.normal(size=(2, 48, count, 8)).astype(jnp.bfloat16) for count in (4, kv_heads, kv_heads)]
    packing = Packing(jnp.array([11, 0]), jnp.asarray(ends), 16, 32)
    jax.jit(jax.grad(lambda *x: cudnn.packed_attention(*x, packing).sum(), (0, 1, 2)))(*heads)
    jax.effects_barrier()

    assert {name for name, *_ in calls} == {"fwd", "bwd"}
    segments = [(row, *span) for row in (0, 1) for span in zip([0, *ends[row]], [*ends[row], 32], strict=True)]
    for _, q, k, v, q_lengths, kv_lengths, q_offsets, kv_offsets in calls:
        received = (q, q_lengths, q_offsets), (k, kv_lengths, kv_offsets), (v, kv_lengths, kv_offsets)
        for given, (array, lengths, offsets) in zip(heads, received, strict=True):
            assert 0 <= offsets.min() <= offsets.max() <= array.size
            for (row, start, end), offset, length in zip(segments, offsets.flat, lengths.flat, strict=False):
                read = array.ravel()[offset:][: length * array[0, 0].size].reshape(length, *array.shape[2:])
                wanted = given[row, 16 + start : 16 + end]
                np.testing.assert_array_equal(*(x.repeat(4 // x.shape[1], 1) for x in (read, wanted)))


@pytest.mark.parametrize("use", ["training", "decoding"])
@pytest.mark.parametrize(("head_dim", "kernel"), [(128, "cudnn"), (100, None)])
def test_a_dry_run_counts_the_plain_path_where_cudnn_refuses_the_heads(monkeypatch, hopper, use, head_dim, kernel):
    spec = ModelSpec(dataclasses.replace(SMALL, head_dim=head_dim), make_mesh("fsdp=1"), "bfloat16")
    monkeypatch.setattr(ModelSpec, "platform", "gpu")
    monkeypatch.setattr(jax, "devices", list)  # The mesh's are then absent.
    assert backends.fused(spec, use) == kernel


@pytest.mark.parametrize("windowed", [False, True])
def test_before_hopper_a_mask_gives_the_plain_paths_results_and_gradients(monkeypatch, windowed):
    spec = ModelSpec(dataclasses.replace(SMALL, head_dim=128), make_mesh("fsdp=1"), "bfloat16")
    monkeypatch.setattr(ModelSpec, "gpu_generation", 8)
    kernel = backends.kernel_of(spec, "training", "gpu")
    if jax.default_backend() != "gpu":
        stand_in(monkeypatch)
    assert kernel == "cudnn_masked" and backends.kernel_error(kernel, "training", 2, 16, windowed) < backends.TOLERANCE
