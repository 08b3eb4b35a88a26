import dataclasses
import types

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from tests.support import plain_logprobs, repeated, small_policy
from vpo_jax.model.logprobs import Softmax
from vpo_jax.sampling import decoding, engine
from vpo_jax.sampling.draw import Distribution, draw
from vpo_jax.sampling.padding import bucket
from vpo_jax.sampling.protocol import Request, Sampling

STOPS = (0, 5, 9)
CHAT = types.SimpleNamespace(size=44, stop_ids=STOPS, reply_text=str)
SAMPLING = Sampling(temperature=1.3, max_new_tokens=24, cache_tokens=10_000)
PROMPTS = [np.array(ids) for ids in ([7], [3, 0, 0, 8, 5, 2], list(range(30)), [1, 2, 3])]  # stop ids inside, too
SEEDS = np.random.default_rng(0).integers(2**32, size=(4, 8, 2), dtype=np.uint32)


def sample(policy, prompts, seeds, **changes):
    sampler, size = engine.Engine(policy, CHAT, dataclasses.replace(SAMPLING, **changes)), seeds.shape[1]
    sampler.submit([Request(b * size + g, b, prompts[b], seeds[b, g]) for b, g in np.ndindex(seeds.shape[:2])])
    found = {number: reply for finished in sampler.results() for number, reply in finished.items()}
    return [[found[b * size + g] for g in range(size)] for b in range(len(prompts))]


@pytest.fixture(scope="module")
def replies():
    return sample(small_policy(), PROMPTS, SEEDS)


def tokens_of(groups):
    return [[reply.token_ids.tolist() for reply in group] for group in groups]


def assert_logprobs_match(pairs):
    sequences, where = repeated([(context, reply.token_ids) for context, reply in pairs])
    logprobs, entropies = jax.jit(lambda policy: plain_logprobs(policy, sequences, 1.3, 44))(small_policy())
    np.testing.assert_allclose(np.concatenate([reply.logprobs for _, reply in pairs]), logprobs[where], atol=2e-5)
    np.testing.assert_allclose([reply.entropy for _, reply in pairs], (entropies * where).sum(1), rtol=1e-5)


def test_cached_logprobs_equal_uncached_ones(replies):
    assert_logprobs_match([(prompt, reply) for prompt, group in zip(PROMPTS, replies, strict=True) for reply in group])


def test_tail_confidence_equals_that_of_the_whole_sequence_and_changes_no_token(replies, monkeypatch):
    monkeypatch.setattr(engine, "_TAIL", 5)
    policy, prompt = small_policy(), PROMPTS[1]
    (group,) = sample(policy, [prompt], SEEDS[1:2, :4], confidence=True)
    assert tokens_of([group]) == tokens_of([replies[1][:4]]) and replies[1][0].confidence is None
    sequences, where = repeated([(prompt, reply.token_ids) for reply in group])
    logprobs = scipy.special.log_softmax(np.asarray(policy.logits(sequences))[:, :-1, :44], -1)
    each = -np.sort(logprobs)[..., -3:].mean(-1)
    expected = [row[real][-5:].mean() for row, real in zip(each, where, strict=True)]
    np.testing.assert_allclose([reply.confidence for reply in group], expected, rtol=1e-5)
    assert where.sum(1).max() > 5


def test_every_stop_id_ends_a_reply_and_no_id_past_the_tokenizer_is_drawn(replies):
    flat = [reply for group in tokens_of(replies) for reply in group]
    assert {reply[-1] for reply in flat if len(reply) < 24} == set(STOPS)
    assert not any(set(reply[:-1]) & set(STOPS) for reply in flat)
    assert max(map(len, flat)) == 24 and max(map(max, flat)) < 44


def test_a_reply_depends_only_on_its_prompt_and_seed(replies, monkeypatch):
    monkeypatch.setattr(engine, "_FIRST_CAPACITY", 16)  # The cache has to grow, too.
    apart = sample(small_policy(), PROMPTS[::-1], SEEDS[::-1], cache_tokens=1)
    assert tokens_of(apart)[::-1] == tokens_of(replies)
    assert len({tuple(reply) for reply in tokens_of(replies)[0]}) > 5


def test_a_mesh_samples_what_one_device_does(replies):
    assert tokens_of(sample(small_policy("fsdp=2,tp=2"), PROMPTS[:3], SEEDS[:3])) == tokens_of(replies)[:3]


def test_finished_rows_leave_the_batch(monkeypatch):
    work, decode = [], decoding.decode

    def counting(policy, shared, rows, written, *rest, **options):
        count, before = len(rows.slots), written.lengths.max()
        rows, written = decode(policy, shared, rows, written, *rest, **options)
        work.append(count * int(written.lengths.max() - before))
        return rows, written

    monkeypatch.setattr(decoding, "decode", counting)
    needed = sum(len(reply) for group in tokens_of(sample(small_policy(), PROMPTS, SEEDS)) for reply in group)
    assert needed <= sum(work) < min(2 * needed, 32 * 24)


@pytest.mark.parametrize("cache_tokens", [10_000, 1], ids=["together", "one group at a time"])
def test_a_growing_chat_is_scored_on_the_context_that_it_was_sampled_from(cache_tokens):
    sampling = dataclasses.replace(SAMPLING, max_new_tokens=6, cache_tokens=cache_tokens)
    rng, sampler, pairs = np.random.default_rng(1), engine.Engine(small_policy(), CHAT, sampling), []
    contexts, turns_left = {i: PROMPTS[1 + i // 4] for i in range(8)}, [2, 3, 3, 2, 2, 2, 2, 4]
    going_on = range(8)
    while True:
        sampler.submit([Request(i, i // 4, contexts[i], SEEDS[turns_left[i] - 1, i], reserve=64) for i in going_on])
        if not (replies := {i: reply for finished in sampler.results() for i, reply in finished.items()}):
            break
        for i, reply in replies.items():
            pairs.append((contexts[i], reply))
            contexts[i] = np.concatenate([contexts[i], reply.token_ids, rng.integers(44, size=rng.integers(1, 15))])
            turns_left[i] -= 1
        going_on = [i for i in sorted(replies) if turns_left[i]]
    assert len(pairs) == 20
    assert_logprobs_match(pairs)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6)])
def test_draws_follow_the_distribution(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=40).astype(np.float32)
    expected = scipy.special.softmax(logits[:37].astype(float) / 0.8)
    order = np.argsort(-expected)
    expected[order[top_k or np.searchsorted(np.cumsum(expected[order]), top_p) + 1 :]] = 0
    expected /= expected.sum()
    keys, distribution = jax.random.split(jax.random.key(0), 20_000), Distribution(Softmax(0.8, 37), top_k, top_p)
    tokens, logprobs, _ = jax.jit(draw, static_argnums=2)(keys, np.tile(logits, (20_000, 1)), distribution)
    counts = np.bincount(tokens, minlength=37)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], 20_000 * expected[expected > 0]).pvalue > 0.001
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=1e-5)


def test_temperature_zero_is_greedy():
    logits = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
    tokens, _, _ = draw(jax.random.split(jax.random.key(0), 6), logits, Distribution(Softmax(0.0, 37)))
    np.testing.assert_array_equal(tokens, logits[:, :37].argmax(-1))


def test_buckets_are_few_and_waste_little():
    sizes = np.array([bucket(length) for length in range(8193)])
    assert (sizes >= np.arange(8193)).all() and len(set(sizes)) <= 26
    assert (sizes[32:] <= 1.5 * np.arange(32, 8193)).all() and (sizes[1024:] <= 1.25 * np.arange(1024, 8193)).all()
