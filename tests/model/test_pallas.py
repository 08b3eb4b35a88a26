"""The TPU's decoding kernel: the vector memory (VMEM) that it takes, and its tiles of queries."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import assert_trees_close
from vpo_jax.model import attention, pallas


def tiled_bytes(shape, dtype):
    """A TPU stores the last two axes in tiles of 8 × 128 words."""
    *leading, rows, lanes = (size or 1 for size in shape)
    size = jnp.dtype(dtype).itemsize
    return math.prod(leading) * (rows + -rows % (32 // size)) * (lanes + -lanes % 128) * size


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_blocks_fit_a_v5e_for_any_pool_and_model(monkeypatch, dtype):
    counts = []

    def count(_, shapes, *, grid_spec, interpret):
        def call(*arguments):
            arrays = *arguments[grid_spec.num_scalar_prefetch :], *shapes
            blocks = [spec.block_shape for spec in (*grid_spec.in_specs, *grid_spec.out_specs)]
            buffers = sum(tiled_bytes(block, x.dtype) for block, x in zip(blocks, arrays, strict=True))
            scores = tiled_bytes((*blocks[0][:3], blocks[1][2]), "float32")
            counts.append(2 * buffers + 4 * scores)  # Blocks are double-buffered. Scores, places, mask and odds.
            return [jnp.zeros(x.shape, x.dtype) for x in shapes]

        return call

    monkeypatch.setattr(pallas.pl, "pallas_call", count)
    # `extend` has a query for each row of the pool, each of 32 tokens and each head that shares the keys.
    pools = [30 * 32 * 4, 30 * 32 * 8, 1024 * 32 * 16]
    for queries, heads, dim in itertools.product([1, 64, 65, 512, *pools], [1, 8], [64, 256]):
        q, k = (jax.ShapeDtypeStruct((2, heads, size, dim), dtype) for size in (queries, 4096))
        lengths, firsts = (jax.ShapeDtypeStruct(shape, "int32") for shape in [(2,), (2, queries)])
        counts.clear()
        jax.eval_shape(lambda *x: pallas.prefix_attention(*x), q, k, k, lengths, firsts)
        assert 0 < max(counts) < 16 * 2**20, (queries, heads, dim)


@pytest.mark.parametrize("windowed", [False, True])
def test_tiles_of_queries_give_the_plain_paths_result(monkeypatch, windowed):
    monkeypatch.setattr(pallas, "_BLOCK", 16)
    monkeypatch.setattr(pallas, "_TILE", 32)
    rng, lengths = np.random.default_rng(0), np.array([0, 17, 0, 48, 3], np.int32)
    q, k, v = (rng.normal(size=(5, 2, count, 8)).astype("float32") for count in (70, 48, 48))
    firsts = rng.integers(-4, 30, size=(5, 70)) + np.array([0, 0, 0, 22, 0])[:, None] if windowed else None

    def joined(module):
        own = attention.prefix_attention(q, v, k, jnp.ones(5, int))
        return attention.join(module.prefix_attention(q, k, v, jnp.asarray(lengths), firsts), own)

    assert_trees_close(*jax.jit(lambda: (joined(pallas), joined(attention)))())
