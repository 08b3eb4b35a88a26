import dataclasses
import functools

import jax
import numpy as np
import pytest

from tests.model.fused import needs_cudnn, stand_in
from tests.support import SMALL, assert_trees_close, plain_logprobs, repeated, small_policy
from vpo_jax.model import attention, backends, blocked, cudnn, logprobs, pallas, splash
from vpo_jax.model.decoder import ModelSpec, abstract_params
from vpo_jax.model.logprobs import Softmax, continuation_routes
from vpo_jax.model.mesh import make_mesh
from vpo_jax.model.policy import Policy, decoder_of
from vpo_jax.sampling.padding import pad_prompts

RNG = np.random.default_rng(0)
PROMPTS = [RNG.integers(44, size=length) for length in (90, 1, 37, 64)]
LENGTHS = np.array([[40, 3, 33], [1, 0, 40], [17, 40, 39], [0, 0, 5]], np.int32)
TOKENS = RNG.integers(44, size=(4, 3, 40)).astype(np.int32)
VALID = np.arange(40) < LENGTHS[..., None]
SIGNS = RNG.normal(size=TOKENS.shape).astype(np.float32)
SOFTMAX = Softmax(0.7, 44)


def shared(policy, prompts=PROMPTS, tokens=TOKENS, lengths=LENGTHS, packed=96):
    padded = pad_prompts(prompts, len(prompts))
    return continuation_routes(decoder_of(policy), padded, tokens, lengths, packed=packed, softmax=SOFTMAX)[:2]


def values_and_gradient(policy):
    def total(policy):
        chosen, entropies = shared(policy)
        return (SIGNS * (chosen + entropies)).sum(), chosen[VALID]

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(policy)
    return values, gradient.params


@functools.cache
def reference():
    pairs = [(PROMPTS[b], TOKENS[b, g, : LENGTHS[b, g]]) for b, g in np.ndindex(LENGTHS.shape)]
    sequences, where = repeated(pairs)

    def total(policy):
        chosen, entropies = plain_logprobs(policy, sequences, *SOFTMAX)
        return (SIGNS[VALID] * (chosen + entropies)[where]).sum(), chosen[where]

    gradient, values = jax.jit(jax.grad(total, has_aux=True))(small_policy())
    return values, gradient.params


@pytest.mark.parametrize(
    ("in_pieces", "options"),
    [
        (False, {"remat": "none"}),
        (True, {"remat": "attention"}),
        (True, {"remat": "layer", "mesh": "fsdp=2,tp=2"}),
        (False, {"attention": "splash", "mesh": "fsdp=2,tp=2"}),
        (False, {"attention": "stand-in"}),
        (False, {"attention": "stand-in", "remat": "layer", "mesh": "fsdp=2,tp=2"}),
    ],
)
def test_shared_prompts_give_the_values_and_gradients_of_repeated_ones(monkeypatch, in_pieces, options):
    stand_in(monkeypatch)
    if (
        in_pieces
    ):  # Several spans of several blocks, and a head in chunks, which on the mesh do not divide the vocabulary.
        monkeypatch.setattr(blocked, "_BLOCK", 20)
        monkeypatch.setitem(logprobs._HEAD_LOGITS, jax.default_backend(), 350 if "mesh" in options else 1600)
    values, gradient = values_and_gradient(small_policy(**options))
    np.testing.assert_allclose(values, reference()[0], atol=2e-5)
    assert_trees_close(gradient, reference()[1])


@needs_cudnn
def test_cudnn_is_as_close_to_float32_as_the_plain_path_in_bfloat16():
    def errors(policy):
        pairs = zip(values_and_gradient(policy), reference(), strict=True)
        flat = [[np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)]) for tree in pair] for pair in pairs]
        return np.array([np.linalg.norm(actual - expected) / np.linalg.norm(expected) for actual, expected in flat])

    fused = small_policy(dtype="bfloat16")
    assert backends.fused(fused.spec, "training")
    assert (errors(fused) < 1.5 * errors(small_policy(dtype="bfloat16", attention="xla"))).all()


@pytest.mark.parametrize(
    ("fault", "reason"), [(None, ""), ("joined without gradient", "differs"), ("missing", "RuntimeError: no cuDNN")]
)
def test_a_kernel_that_fails_the_comparison_is_not_used_and_that_is_said(monkeypatch, caplog, fault, reason):
    def missing(*_, **__):
        raise RuntimeError("no cuDNN")

    def own_gradient(kernel, heads, joint, cotangent):
        return jax.vjp(lambda *x: kernel(*x)[0], *heads)[1](cotangent)

    stand_in(monkeypatch)
    if fault == "missing":
        monkeypatch.setattr(cudnn, "dot_product_attention", missing)
    elif fault:
        monkeypatch.setattr(cudnn, "_share_of_gradient", own_gradient)
    assert backends._if_it_works.__wrapped__("cudnn", "training", 2, 8) == (None if fault else "cudnn")
    assert reason in caplog.text and ("not used" in caplog.text) == bool(fault)


def test_splash_masks_blocks_that_the_band_covers_whole_and_skips_those_outside_it():
    """Continuations of up to 300 tokens, in 6 blocks of 128."""
    q, k, v, cotangent = (RNG.normal(size=(1, 700, heads, 8)).astype("float32") for heads in (2, 1, 1, 2))
    packing = attention.Packing(np.array([50]), np.array([[300, 301, 450, 600]]), 64, 300)
    real = np.r_[np.arange(64) < 50, np.arange(636) < 600][:, None, None]

    def results(module):
        mixed, pullback = jax.vjp(lambda *x: module.packed_attention(*x, jax.device_put(packing)) * real, q, k, v)
        return mixed, pullback(cotangent)

    assert_trees_close(jax.jit(lambda: results(splash))(), jax.jit(lambda: results(blocked))())


@pytest.mark.parametrize("queries", [2, 70])
def test_the_tpus_decoding_kernel_equals_the_plain_path_and_reads_no_unused_block(monkeypatch, queries):
    monkeypatch.setattr(pallas, "_BLOCK", 16)
    q, k, v = (RNG.normal(size=(5, 2, count, 8)).astype("float32") for count in (queries, 48, 48))
    lengths = np.array([0, 17, 0, 48, 3], np.int32)
    unused = (np.arange(48) // 16 * 16 >= lengths[:, None])[:, None, :, None]
    fused = jax.jit(pallas.prefix_attention)(q, np.where(unused, np.nan, k), np.where(unused, np.nan, v), lengths)
    other = attention.prefix_attention(q, v, k, lengths + 1)
    plain = attention.prefix_attention(q, k, v, lengths)
    assert_trees_close(attention.join(fused, other), attention.join(plain, other))


def test_logprobs_do_not_depend_on_padding_or_neighbours():
    junk = np.where(VALID, TOKENS, 2**30)[2:3]
    alone, _ = jax.jit(lambda policy: shared(policy, PROMPTS[2:3], junk, LENGTHS[2:3], packed=130))(small_policy())
    start = LENGTHS[:2].sum()
    np.testing.assert_allclose(alone[VALID[2:3]], reference()[0][start : start + LENGTHS[2].sum()], atol=2e-5)
    assert not alone[~VALID[2:3]].any()


def test_the_backward_pass_holds_neither_all_logits_nor_all_scores():
    shape = dataclasses.replace(SMALL, vocab_size=150_000, layers=16)
    prompts, tokens, lengths = [np.zeros(3072, int)], np.zeros((1, 8, 256), np.int32), np.full((1, 8), 256)

    def scratch_bytes(remat):
        spec = ModelSpec(shape, make_mesh("fsdp=1"), remat=remat)
        gradient = jax.jit(jax.grad(lambda policy: shared(policy, prompts, tokens, lengths, 2048)[0].sum()))
        return gradient.lower(Policy(spec, abstract_params(spec))).compile().memory_analysis().temp_size_in_bytes

    all_logits = 4 * tokens.size * shape.vocab_size
    all_scores = 4 * shape.layers * shape.heads * 3072**2
    assert scratch_bytes("layer") < scratch_bytes("attention") < min(all_logits, all_scores) / 3
