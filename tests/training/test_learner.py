import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import assert_trees_close, plain_logprobs, plan_of, repeated, small_policy
from vpo_jax import kernels
from vpo_jax.model.adapters import add_adapters, merge_adapters
from vpo_jax.model.logprobs import Softmax
from vpo_jax.training import update
from vpo_jax.training.batching import episode_rows, kept_positions, minibatches, pack
from vpo_jax.training.credit import as_advantages
from vpo_jax.training.learner import Learner
from vpo_jax.types import Episode, Feedback, Group, Reply, Turn

RNG = np.random.default_rng(0)
LENGTHS = [[12, 1, 7, 3], [2, 2, 12, 9], [5, 11, 1, 4]]
PROMPTS = [RNG.integers(44, size=length) for length in (3, 14, 9)]
ADVANTAGES = RNG.normal(size=(3, 4, 1))
TRAINED = np.ones((3, 4), bool)
TRAINED[1, 2] = False


def turn(context, tokens, logprobs):
    return Turn(np.array(context), Reply("", np.array(tokens), logprobs, "stop"), np.zeros((1, 1)), Feedback(()))


def sampled(b, g):  # Old log-probs lie around the new ones, so that every clip is met. 0 pads and ends.
    tokens = [*RNG.integers(44, size=LENGTHS[b][g] - 1), 0]
    return Episode(
        (turn(PROMPTS[b], tokens, RNG.normal(-4.5, 1, len(tokens))),), "done" if TRAINED[b, g] else "unscored"
    )


GROUPS = [Group(None, tuple(sampled(b, g) for g in range(4))) for b in range(3)]


def step_plan(**settings):
    shared = {"method": "grpo", "prompts_per_step": 3, "group_size": 4, "max_new_tokens": 12, "kl_coef": 0.0}
    return plan_of(**shared | settings)


def make_learner(policy=None, **settings):
    plan = step_plan(**settings)
    return Learner(policy or small_policy(), Softmax(0.9, 44), plan.loss, plan.optimizer, plan.plan.batching)


def rows_for(average="token", groups=GROUPS, advantages=ADVANTAGES):
    return minibatches(groups, as_advantages(advantages), step_plan(average=average).plan.batching)[0]


def plain_gradient(average="token", ratio="token", kl_coef=0.0, entropy_coef=0.0):
    turns = [GROUPS[b].episodes[g].turns[0] for b, g in np.argwhere(TRAINED)]
    sequences, mask = repeated([(turn.context, turn.reply.token_ids) for turn in turns])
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


@pytest.mark.parametrize("mesh", ["fsdp=1", "fsdp=2,tp=2"])
def test_merging_equal_rows_and_taking_out_padding_leave_the_gradient_as_it_is(mesh):
    lone = [Group(None, (group.episodes[1],) * 4) for group in GROUPS]
    groups, advantages = [GROUPS[0], lone[1], GROUPS[2], lone[0]], ADVANTAGES[[0, 1, 2, 1]].copy()
    advantages[1, 1:], advantages[3] = 0.5, -1
    plan = step_plan(prompts_per_step=4, kl_coef=0.1, entropy_coef=0.2)
    results = []
    for batching in (plan.plan.batching, dataclasses.replace(plan.plan.batching, compact=True)):
        learner = Learner(small_policy(mesh), Softmax(0.9, 44), plan.loss, plan.optimizer, batching)
        learner.reference = small_policy(mesh, seed=1)
        (rows,) = minibatches(groups, as_advantages(advantages), batching)
        results.append(learner.gradient(rows))
    shards = learner.policy.spec.mesh.shape["fsdp"]
    assert len(rows) == 4 + 2 + 4 + 1 and all(kept_positions(*x[:2], shards) for x in pack(rows, batching, shards))
    assert_trees_close(results[1][0], results[0][0])
    assert_trees_close(results[1][1], results[0][1])


@pytest.mark.parametrize(("shift", "scale", "count"), [(0, 1, 1), (1e-6, 1, 1), (-1, 1, 2), (0, 1e-7, 2)])
@pytest.mark.parametrize("order", [1, -1])
def test_equal_replies_merge_only_under_the_same_old_logprobs_and_advantages(shift, scale, count, order):
    (first,) = GROUPS[0].episodes[0].turns
    episodes = [
        Episode((turn(first.context, first.reply.token_ids, first.reply.logprobs + x),), "done") for x in (0, shift)
    ]
    advantages = np.array([[1.0], [1.0 if scale == 1 else -1.0]]) * scale
    batching = dataclasses.replace(step_plan().plan.batching, compact=True)
    (rows,) = minibatches([Group(None, (x,)) for x in episodes][::order], as_advantages(advantages[::order]), batching)
    assert len(rows) == count and sum(row.weights.sum() for row in rows) == pytest.approx(1)


def test_a_small_budget_splits_groups_and_loses_no_row():
    batches = list(pack(rows_for(), step_plan(micro_batch_tokens=20).plan.batching, 1))
    assert len(batches) > 3
    assert sum(batch.weights.sum() for batch, _, _ in batches) == pytest.approx(1)


def test_junk_at_masked_positions_changes_nothing():
    learner, (batch, packed, _) = make_learner(), next(pack(rows_for(), step_plan().plan.batching, 1))
    masked = batch.weights == 0
    junk = batch._replace(
        old_logprobs=np.where(masked, np.inf, batch.old_logprobs), advantages=np.where(masked, np.nan, batch.advantages)
    )
    clean, dirty = (
        update.gradient(learner.policy, None, x, packed=packed, softmax=Softmax(0.9, 44), loss=learner._loss)
        for x in (batch, junk)
    )
    jax.tree.map(np.testing.assert_array_equal, clean, dirty)


def test_scripted_rows_train_by_cross_entropy_up_to_the_end_token():
    scripted = [Group(None, tuple(dataclasses.replace(x, scripted=True) for x in g.episodes)) for g in GROUPS]
    rows = rows_for(groups=scripted, advantages=ADVANTAGES**0)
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
    learner, ids = make_learner(add_adapters(small_policy(), 2, 4.0, 0), kl_coef=0.1), PROMPTS[1][None]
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
    merged, fresh = episode_rows(Episode(turns, "done"), [np.full(2, 0.5), -np.ones(1), np.full(1, 2.0)], 0.25)
    assert (merged.tokens.tolist(), merged.weights.tolist()) == ([3, 4, 5, 6], [0.25, 0.25, 0, 0.25])
    assert (merged.advantages.tolist(), merged.old_logprobs.tolist()) == ([0.5, 0.5, 0, -1], [-1, -1, 0, -2])
    assert (fresh.prompt.tolist(), fresh.advantages.tolist()) == ([1, 9], [2.0])


def test_the_rate_warms_up_and_decays():
    rate = step_plan(learning_rate=2.0, warmup_steps=4).optimizer.rate
    assert [rate(step) for step in (1, 4, 9)] == [0.5, 2, 2]
    rate = step_plan(learning_rate=2.0, decay_steps=10, steps=10).optimizer.rate
    assert [rate(step) for step in (1, 6, 11, 15)] == pytest.approx([2, 1, 0, 0], abs=1e-12)


def test_a_given_loss_and_optimizer_are_used_as_they_are():
    def loss(tokens):  # Masked places would make it NaN.
        return -3 * tokens.advantages * tokens.logprobs + jnp.log(tokens.entropy)

    learner = make_learner(loss=loss, optimizer=optax.sgd(10.0))
    turns = [GROUPS[b].episodes[g].turns[0] for b, g in np.argwhere(TRAINED)]
    sequences, mask = repeated([(turn.context, turn.reply.token_ids) for turn in turns])

    def plain(policy):
        logprobs, entropy = plain_logprobs(policy, sequences, 0.9, 44)
        return (-3 * ADVANTAGES[TRAINED] * logprobs + jnp.log(entropy))[mask].mean()

    expected = jax.tree.map(lambda w, g: w - 10 * g, small_policy(), jax.jit(jax.grad(plain))(small_policy()))
    assert learner.reference is None and learner.update(rows_for(), None)["grad_norm"] > 1  # The default would clip.
    assert_trees_close(learner.policy.params, expected.params)


def test_the_starting_policy_is_kept_only_for_a_loss_that_reads_it():
    learner = make_learner(loss=lambda tokens: (tokens.logprobs - tokens.reference_logprobs + 1) ** 2)
    first, second = (learner.update(rows_for(advantages=0 * ADVANTAGES), 1e-3) for _ in range(2))
    assert first["loss"] == pytest.approx(1) and first["kl"] < 1e-9 and second["loss"] < 0.99 and second["kl"] > 1e-4


def test_a_given_loss_without_gradient_changes_nothing():
    learner = make_learner(loss=lambda tokens: -tokens.advantages * tokens.logprobs)
    assert learner.update(rows_for(advantages=0 * ADVANTAGES), 1.0) == {}


def test_a_given_optimizers_state_lies_as_the_weights_do():
    optimizer = optax.chain(optax.adafactor(1e-2, min_dim_size_to_factor=8), optax.trace(0.9))
    whole, split = (make_learner(small_policy(mesh), optimizer=optimizer) for mesh in ("fsdp=1", "fsdp=2,tp=2"))
    name = "layers.mlp.up_proj.weight"
    before = jax.tree.map(lambda x: x.sharding, split.state)
    assert before["optimizer"][1].trace[name] == before["params"][name]
    for learner in (whole, split):
        learner.update(rows_for(), None)
    assert_trees_close(split.policy.params[name], whole.policy.params[name], 1e-4)
    assert all(jax.tree.leaves(jax.tree.map(lambda x, y: x.sharding.is_equivalent_to(y, x.ndim), split.state, before)))
