import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import assert_trees_close, plain_logprobs, repeated, small_policy
from vpo_jax import kernels
from vpo_jax.model.logprobs import Softmax
from vpo_jax.model.policy import merge_adapters
from vpo_jax.model.sharding import make_mesh
from vpo_jax.rollouts.episodes import Episode, Group, Turn
from vpo_jax.run.config import TrainConfig
from vpo_jax.run.defaults import fill_training
from vpo_jax.sampling.sampler import Reply
from vpo_jax.tasks.builtin.vpo.maze import Maze
from vpo_jax.training import update
from vpo_jax.training.batching import Packer, episode_rows, weighted_rows
from vpo_jax.training.learner import Learner, learning_rate
from vpo_jax.types import Feedback

RNG = np.random.default_rng(0)
LENGTHS = [[12, 1, 7, 3], [2, 2, 12, 9], [5, 11, 1, 4]]
PROMPTS = [RNG.integers(44, size=length) for length in (3, 14, 9)]
ADVANTAGES = RNG.normal(size=(3, 4, 1))
TRAINED = np.ones((3, 4), bool)
TRAINED[1, 2] = False


def turn(context, tokens, logprobs):
    return Turn(np.array(context), Reply(np.array(tokens), logprobs), "", np.zeros((1, 1)), Feedback(()))


def sampled(prompt, length):  # Old log-probs lie around the new ones, so that every clip is met. 0 pads and ends.
    return Episode((turn(prompt, [*RNG.integers(44, size=length - 1), 0], RNG.normal(-4.5, 1, length)),), "done")


GROUPS = [Group(None, tuple(sampled(p, n) for n in lengths)) for p, lengths in zip(PROMPTS, LENGTHS, strict=True)]


def make_learner(policy=None, **settings):
    config = TrainConfig(**{"prompts_per_step": 3, "group_size": 4, "max_new_tokens": 12, "kl_coef": 0.0} | settings)
    return Learner(fill_training(config, Maze(), 100, make_mesh("fsdp=1")), policy or small_policy(), Softmax(0.9, 44))


def rows_for(average="token", groups=GROUPS, advantages=ADVANTAGES):
    return weighted_rows(groups, advantages, TRAINED, average, 12)


def plain_gradient(average="token", ratio="token", kl_coef=0.0, entropy_coef=0.0):
    turns = [GROUPS[b].episodes[g].turns[0] for b, g in np.argwhere(TRAINED)]
    sequences, mask = repeated([(turn.context, turn.reply.tokens) for turn in turns])
    old = np.zeros(mask.shape, np.float32)
    old[mask] = np.concatenate([turn.reply.logprobs for turn in turns])

    def loss(policy, reference):
        logprobs, entropies = plain_logprobs(policy, sequences, 0.9, 44)
        gap = plain_logprobs(reference, sequences, 0.9, 44)[0] - logprobs
        terms = kernels.policy_loss(logprobs, old, ADVANTAGES[TRAINED], mask=mask, ratio=ratio)
        terms += kl_coef * (jnp.exp(gap) - gap - 1) - entropy_coef * entropies
        return (terms * kernels.loss_weights(mask, average=average, max_length=12)).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(small_policy(), small_policy(seed=1))
    return value, gradient.params


@pytest.mark.parametrize(
    ("options", "machine"),
    [
        ({}, {}),
        ({"average": "sequence"}, {"micro_batch_tokens": 20}),
        ({"average": "constant", "ratio": "sequence", "kl_coef": 0.1, "entropy_coef": 0.2}, {"micro_batch_tokens": 20}),
        ({"ratio": "sequence", "kl_coef": 0.1, "entropy_coef": 0.2}, {"mesh": "fsdp=2,tp=2"}),
    ],
)
def test_the_gradient_is_the_plain_one_however_the_work_is_split(options, machine):
    mesh = machine.get("mesh", "fsdp=1")
    learner = make_learner(small_policy(mesh), **options, **machine)
    learner.reference = learner.reference and small_policy(mesh, seed=1)
    gradient, stats = learner.gradient(rows_for(options.get("average", "token")))
    value, expected = plain_gradient(**options)
    np.testing.assert_allclose(stats["loss"], value, rtol=1e-4)
    assert_trees_close(gradient, expected)


def test_a_small_budget_splits_groups_and_loses_no_row():
    batches = list(Packer(20, 1, 3, 4, 12)(rows_for()))
    assert len(batches) > 3
    assert sum(batch.weights.sum() for batch, _ in batches) == pytest.approx(1)


def test_junk_at_masked_positions_changes_nothing():
    learner, (batch, packed) = make_learner(), next(Packer(2048, 1, 3, 4, 12)(rows_for()))
    masked = batch.weights == 0
    junk = batch._replace(
        old_logprobs=np.where(masked, np.inf, batch.old_logprobs), advantages=np.where(masked, np.nan, batch.advantages)
    )
    clean, dirty = (update.gradient(learner.policy, None, x, packed=packed, loss=learner._loss) for x in (batch, junk))
    jax.tree.map(np.testing.assert_array_equal, clean, dirty)


def test_scripted_rows_train_by_cross_entropy_up_to_the_end_token():
    def unsampled(episode):
        return Episode((turn(episode.turns[0].context, episode.turns[0].reply.tokens, None),), "done")

    rows = rows_for(groups=[Group(None, tuple(map(unsampled, g.episodes))) for g in GROUPS], advantages=ADVANTAGES**0)
    sequences, mask = repeated([(row.prompt, row.tokens) for row in rows])
    expected = -jax.jit(lambda policy: plain_logprobs(policy, sequences, 0.9, 44)[0][mask].mean())(small_policy())
    assert make_learner().update(rows, 0.0)["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_updates_are_adamw():
    learner, params = make_learner(max_grad_norm=0.1), small_policy().params
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), optax.adamw(1e-2, weight_decay=0.01))
    state = optimizer.init(params)
    for _ in range(2):
        changes, state = jax.jit(optimizer.update)(learner.gradient(rows_for())[0], state, params)
        params = optax.apply_updates(params, changes)
        learner.update(rows_for(), 1e-2)
    assert_trees_close(learner.policy.params, params)


def test_rows_without_advantage_are_skipped_only_where_that_is_exact():
    learner, idle = make_learner(), rows_for(advantages=0 * ADVANTAGES)
    assert learner.update(idle, 1.0) == {}
    jax.tree.map(np.testing.assert_array_equal, learner.policy.params, small_policy().params)
    assert make_learner(entropy_coef=0.1).update(idle, 1.0)["grad_norm"] > 0


def test_a_gradient_that_is_not_finite_is_skipped_and_reported(caplog):
    learner = make_learner()
    assert learner.update(rows_for(advantages=np.nan * ADVANTAGES), 1.0) == {"skipped_updates": 1}
    assert "not finite" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, learner.policy.params, small_policy().params)


def test_small_steps_move_weights_that_compute_in_bfloat16():
    policy = jax.tree.map(lambda x: x.astype("bfloat16").astype("float32"), small_policy(dtype="bfloat16"))
    before, learner = np.array(policy.params["norm.weight"]), make_learner(policy, dtype="bfloat16")
    for _ in range(100):
        learner.update(rows_for(), 1e-6)
    assert {x.dtype.name for x in jax.tree.leaves(learner.state) if x.ndim} == {"float32"}
    assert np.median(np.abs(learner.policy.params["norm.weight"] - before)) == pytest.approx(1e-4, rel=0.1)


def test_lora_trains_adapters_against_the_frozen_base():
    learner, ids = make_learner(lora_rank=2, kl_coef=0.1), PROMPTS[1][None]
    kls = [learner.update(rows_for(), 1e-2)["kl"] for _ in range(2)]
    assert kls[0] < 1e-9 and kls[1] > 1e-4
    for name, weight in small_policy().params.items():
        assert learner.reference.params[name] is learner.policy.params[name]
        np.testing.assert_array_equal(learner.policy.params[name], weight)
    np.testing.assert_allclose(merge_adapters(learner.policy).logits(ids), learner.policy.logits(ids), atol=1e-5)


def test_turns_merge_while_each_context_extends_the_last():
    turns = (
        turn([1, 2], [3, 4], -np.ones(2)),
        turn([1, 2, 3, 4, 5], [6], -2 * np.ones(1)),
        turn([1, 9], [7], np.ones(1)),
    )
    merged, fresh = episode_rows(Episode(turns, "done"), [0.5, -1.0, 2.0])
    assert (merged.tokens.tolist(), merged.written.tolist()) == ([3, 4, 5, 6], [True, True, False, True])
    assert (merged.advantages.tolist(), merged.old_logprobs.tolist()) == ([0.5, 0.5, 0, -1], [-1, -1, 0, -2])
    assert (fresh.prompt.tolist(), fresh.advantages.tolist()) == ([1, 9], [2.0])


def test_the_rate_warms_up_and_decays():
    config = TrainConfig(learning_rate=2.0, warmup_steps=4, steps=10)
    assert [learning_rate(config, step) for step in (1, 4, 9)] == [0.5, 2, 2]
    assert learning_rate(dataclasses.replace(config, decay_steps=10), 6) == pytest.approx(1)
