import dataclasses
import types

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats

from tests.model.fused import needs_cudnn, stand_in
from tests.support import SMALL, plain_logprobs, repeated, small_policy
from vpo_jax.config.plan import Sampling
from vpo_jax.model import decoding_weights as weights
from vpo_jax.model.decoder import ModelSpec
from vpo_jax.model.mesh import make_mesh
from vpo_jax.sampling import decoding, engine, layout
from vpo_jax.sampling.draw import Distribution, draw
from vpo_jax.sampling.engine import Engine
from vpo_jax.sampling.padding import bucket
from vpo_jax.sampling.protocol import Request

STOPS = (0, 5, 9)
CHAT = types.SimpleNamespace(stop_ids=STOPS, size=44, reply_text=str)
SAMPLING = Sampling(temperature=1.3, max_new_tokens=24, cache_tokens=10_000)
PROMPTS = [np.array(ids) for ids in ([7], [3, 0, 0, 8, 5, 2], list(range(30)), [1, 2, 3])]  # stop ids inside, too
SEEDS = np.random.default_rng(0).integers(2**32, size=(4, 8, 2), dtype=np.uint32)


def sample(policy, prompts=PROMPTS, seeds=SEEDS, **settings):
    sampler, size = Engine(policy, CHAT, dataclasses.replace(SAMPLING, **settings)), seeds.shape[1]
    sampler.submit([Request(b * size + g, b, prompts[b], seeds[b, g]) for b, g in np.ndindex(seeds.shape[:2])])
    replies = [pair for finished in sampler.results() for pair in finished.items()]
    assert len(replies) == len(prompts) * size
    return [[dict(replies)[b * size + g] for g in range(size)] for b in range(len(prompts))]


@pytest.fixture(scope="module")
def replies():
    return sample(small_policy())


@pytest.fixture
def steps(monkeypatch):
    """For each call of `decode`, its rows and its token steps."""
    calls, decode = [], decoding.decode

    def counting(policy, prompts, cache, tables, before, *rest):
        cache, after, draws = decode(policy, prompts, cache, tables, before, *rest)
        calls.append((len(before.live), int(np.subtract(after.lengths, before.lengths).max())))
        return cache, after, draws

    monkeypatch.setattr(decoding, "decode", counting)
    return calls


def tokens_of(groups):
    return [[reply.token_ids.tolist() for reply in group] for group in groups]


def with_prompts(groups, prompts=PROMPTS):
    return [(prompt, reply) for prompt, group in zip(prompts, groups, strict=True) for reply in group]


def assert_logprobs_match(pairs, tolerance=2e-5):
    sequences, where = repeated([(context, reply.token_ids) for context, reply in pairs])
    logprobs, entropies = jax.jit(lambda policy: plain_logprobs(policy, sequences, 1.3, 44))(small_policy())
    np.testing.assert_allclose(np.concatenate([x.logprobs for _, x in pairs]), logprobs[where], atol=tolerance)
    np.testing.assert_allclose([x.entropy for _, x in pairs], (entropies * where).sum(1), rtol=tolerance / 2)


def test_cached_logprobs_equal_uncached_ones(replies):
    assert_logprobs_match(with_prompts(replies))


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
    assert all((x.stop == "stop") == (x.token_ids[-1] in STOPS) for _, x in with_prompts(replies))


def test_a_reply_depends_only_on_its_prompt_and_seed(replies, monkeypatch):
    monkeypatch.setattr(layout, "_CPU_PAGE", 12)  # The cache has to grow, too.
    monkeypatch.setattr(layout, "STEPS", 5)  # And a reply takes several calls.
    apart = sample(small_policy(), PROMPTS[::-1], SEEDS[::-1], cache_tokens=1)
    assert tokens_of(apart)[::-1] == tokens_of(replies)
    assert len({tuple(reply) for reply in tokens_of(replies)[0]}) > 5


def test_a_mesh_samples_what_one_device_does(replies):
    assert tokens_of(sample(small_policy("fsdp=2,tp=2"), PROMPTS[:3], SEEDS[:3])) == tokens_of(replies)[:3]


def test_an_accelerators_layout_samples_the_same_and_holds_whole_layers(replies, monkeypatch):
    monkeypatch.setattr(ModelSpec, "on_cpu", False)
    policy = small_policy("fsdp=2,tp=2", remat="layer")
    assert tokens_of(sample(policy, few_shapes=True)) == tokens_of(replies)
    layers = weights.decoding_weights(policy).params["layers.mlp.up_proj.weight"]
    assert [x.sharding.shard_shape(x.shape) for x in layers] == [(SMALL.mlp_width // 2, SMALL.width)] * SMALL.layers


def test_finished_rows_leave_the_batch(steps):
    needed = sum(len(reply) for group in tokens_of(sample(small_policy())) for reply in group)
    assert needed <= sum(rows * count for rows, count in steps) < min(2 * needed, 32 * 24)


@pytest.mark.parametrize(
    ("mesh", "attention", "cache_tokens"), [("fsdp=1", "xla", 400), ("fsdp=2,tp=2", "stand-in", 230)]
)
def test_a_finished_row_takes_the_next_request(replies, monkeypatch, steps, mesh, attention, cache_tokens):
    stand_in(monkeypatch)
    monkeypatch.setattr(engine, "prompt_bucket", lambda _: 32)  # All go in one batch.
    monkeypatch.setattr(engine, "coarse_bucket", int)
    policy, rows = small_policy(mesh, attention=attention), 8
    prompts, seeds = [prompt for prompt in PROMPTS for _ in range(2)], SEEDS.reshape(8, 4, 2)
    groups = sample(policy, prompts, seeds, cache_tokens=cache_tokens, few_shapes=True)
    assert sum(tokens_of(groups), []) == sum(tokens_of(replies), [])  # noqa: RUF017
    assert_logprobs_match(with_prompts(groups, prompts))
    longest = np.reshape([len(x.token_ids) for _, x in with_prompts(replies)], (-1, rows)).max(1)
    assert {size for size, _ in steps} == {rows} and sum(count for _, count in steps) < 0.8 * longest.sum()


def test_plain_attention_gives_much_shorter_prompts_a_batch_of_their_own():
    sampler = Engine(small_policy(), CHAT, SAMPLING)
    lengths = [10] * 40 + [3000, 2900] * 4
    sampler.submit([Request(i, i, np.zeros(length, int), SEEDS[0, 0]) for i, length in enumerate(lengths)])
    assert [(len(groups), shapes.positions) for groups, shapes, _ in sampler._queue] == [(8, 3072), (40, 16)]


def test_replies_that_outgrow_the_cache_start_again_and_end_the_same(monkeypatch, steps):
    monkeypatch.setattr(layout, "_CPU_PAGE", 12)
    monkeypatch.setattr(engine, "coarse_bucket", int)
    monkeypatch.setattr(CHAT, "stop_ids", ())
    settings = {"prompts": PROMPTS[1::2], "seeds": SEEDS[1::2], "few_shapes": True}
    roomy = sample(small_policy(), **settings)
    steps.clear()
    tight = sample(small_policy(), **settings, cache_tokens=256)  # Its pages hold half of each reply.
    assert tokens_of(tight) == tokens_of(roomy)
    assert {size for size, _ in steps} == {16} and sum(count for _, count in steps) == 2 * 24


def chat(policy, **settings):
    """Plays eight chats of 1 to 3 turns. Returns each reply with its context."""
    sampler, pairs = Engine(policy, CHAT, dataclasses.replace(SAMPLING, max_new_tokens=6, **settings)), []
    contexts, turns = {row: PROMPTS[1 + row // 4] for row in range(8)}, dict.fromkeys(range(8), 0)
    sampler.submit([Request(row, row // 4, contexts[row], SEEDS[0, row], 30) for row in contexts])
    while replies := {row: reply for finished in sampler.results() for row, reply in finished.items()}:
        for row, reply in replies.items():
            pairs.append((contexts[row], reply))
            turns[row] += 1
            if turns[row] < {1: 2, 2: 2, 7: 3}.get(row, 1):
                added = np.random.default_rng([row, turns[row]]).integers(44, size=3 * row - 2)
                contexts[row] = np.concatenate([contexts[row], reply.token_ids, added])
                sampler.submit([Request(row, row, contexts[row], SEEDS[turns[row], row], 30)])
    assert len(pairs) == 12
    return pairs


@pytest.mark.parametrize(("fused", "cache_tokens"), [(False, 10_000), (False, 1), (True, 200)])
def test_a_growing_chat_is_scored_on_the_context_that_it_was_sampled_from(monkeypatch, fused, cache_tokens):
    monkeypatch.setattr(layout, "_CPU_PAGE", 16)  # The last chat outgrows its reserve.
    options = {"attention": stand_in(monkeypatch)} if fused else {}
    assert_logprobs_match(chat(small_policy(**options), cache_tokens=cache_tokens))


@needs_cudnn
def test_cudnn_samples_from_the_plain_paths_distribution():
    policy = small_policy(dtype="bfloat16")
    pairs = with_prompts(sample(policy, cache_tokens=400)) + chat(policy, cache_tokens=200)
    # Bfloat16 keeps 8 bits, so logits of up to 4 are off by about 0.02 after each of these 4 layers.
    assert_logprobs_match(pairs, tolerance=0.08)


def test_temperature_and_truncation_are_not_compiled():
    policy, settings = small_policy(), {"prompts": PROMPTS[:1], "seeds": SEEDS[:1, :4]}
    first = sample(policy, **settings, temperature=0.5, top_k=3, top_p=0.8)
    compiled = decoding.decode._cache_size()
    second = sample(policy, **settings, temperature=1.5, top_k=20, top_p=0.95)
    assert decoding.decode._cache_size() == compiled and tokens_of(first) != tokens_of(second)


@pytest.mark.parametrize("cache_tokens", [20_000, 100_000, 250_000, 3_000_000])
@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_layout_stays_within_the_cache_and_reserves_no_longest_reply(monkeypatch, cache_tokens, on_cpu):
    monkeypatch.setattr(ModelSpec, "on_cpu", on_cpu)
    shapes = layout.lay_out(
        ModelSpec(SMALL, make_mesh("fsdp=1")), cache_tokens, count=128, group=8, positions=1024, room=2048
    )
    used = shapes.prompts * shapes.positions + shapes.pages * shapes.page
    assert min(cache_tokens, 128 * 17408) / 2 < used <= cache_tokens and shapes.rows[0] <= 8 * shapes.prompts
    assert shapes.rows[0] * 2048 > used or not 20_000 < cache_tokens < 3_000_000


def test_the_cache_takes_the_free_memory_in_coarse_steps(monkeypatch):
    policy, token = small_policy(), 2 * SMALL.layers * SMALL.kv_heads * SMALL.head_dim * 4

    def cache_bytes(used):
        monkeypatch.setattr(
            weights, "device_memory", lambda _: {"bytes_limit": 16 * 2**30, "bytes_in_use": used * 2**30}
        )
        return layout.free_cache_tokens(policy) * token

    assert cache_bytes(5.2) == cache_bytes(5.7) == 9 * 2**30 and cache_bytes(15.9) == token


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6)])
def test_draws_follow_the_distribution(top_k, top_p):
    logits = np.random.default_rng(0).normal(size=40).astype(np.float32)
    expected = scipy.special.softmax(logits[:37].astype(float) / 0.8)
    order = np.argsort(-expected)
    expected[order[top_k or np.searchsorted(np.cumsum(expected[order]), top_p) + 1 :]] = 0
    expected /= expected.sum()
    distribution = Distribution.of(dataclasses.replace(SAMPLING, temperature=0.8, top_k=top_k, top_p=top_p), 37)
    keys = jax.random.split(jax.random.key(0), 20_000)
    tokens, logprobs, *_ = jax.jit(draw)(keys, np.tile(logits, (20_000, 1)), distribution)
    counts = np.bincount(tokens, minlength=37)
    assert not counts[expected == 0].any()
    assert scipy.stats.chisquare(counts[expected > 0], 20_000 * expected[expected > 0]).pvalue > 0.001
    np.testing.assert_allclose(logprobs, np.log(expected[tokens]), atol=1e-5)


def test_temperature_zero_is_greedy():
    logits = np.random.default_rng(0).normal(size=(6, 40)).astype(np.float32)
    greedy = Distribution.of(dataclasses.replace(SAMPLING, temperature=0.0), 37)
    drawn = draw(jax.random.split(jax.random.key(0), 6), logits, greedy)
    np.testing.assert_array_equal(drawn.tokens, logits[:, :37].argmax(-1))


def test_buckets_are_few_and_waste_little():
    sizes = np.array([bucket(length) for length in range(8193)])
    assert (sizes >= np.arange(8193)).all() and len(set(sizes)) <= 26
    assert (sizes[32:] <= 1.5 * np.arange(32, 8193)).all() and (sizes[1024:] <= 1.25 * np.arange(1024, 8193)).all()
