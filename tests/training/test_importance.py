"""Truncated importance weights, against the formula on whole sequences."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support import assert_trees_close, plain_logprobs, repeated, small_policy
from tests.training.test_learner import ADVANTAGES, GROUPS, rows_for, step_plan
from vpo_jax import Advantages
from vpo_jax.model.logprobs import Softmax
from vpo_jax.training.batching import minibatches
from vpo_jax.training.learner import Learner

CAP, RATE = 2.0, 0.3


def capped(mesh="fsdp=1", **settings):
    plan = step_plan(optimizer=optax.sgd(RATE), **settings)
    loss = dataclasses.replace(plan.loss, importance_cap=CAP)
    return Learner(small_policy(mesh), Softmax(0.9, 44), loss, plan.optimizer, plan.plan.batching), plan.plan.batching


@jax.jit
def plain_update(policy, start, sequences, mask, sampler, advantages):
    own = plain_logprobs(start, sequences, 0.9, 44)[0]
    odds = jnp.exp(own - sampler)

    def loss(policy):
        ratio = jnp.exp(plain_logprobs(policy, sequences, 0.9, 44)[0] - own)
        clipped = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        return -(jnp.minimum(odds, CAP) * clipped).mean(where=mask), (jnp.abs(ratio - 1) > 0.2).mean(where=mask)

    gradient, outside = jax.grad(loss, has_aux=True)(policy)
    metrics = jnp.minimum(odds, CAP).mean(where=mask), (odds > CAP).mean(where=mask), outside
    return jax.tree.map(lambda weight, x: weight - RATE * x, policy, gradient), metrics


@pytest.mark.parametrize(
    "settings", [{}, {"passes": 2}, {"minibatch_prompts": 2, "mesh": "fsdp=2,tp=2", "micro_batch_tokens": 40}]
)
def test_each_update_clips_around_the_trainer_before_the_step_and_weighs_by_its_gap_to_the_sampler(settings):
    (learner, batching), policy = capped(dual_clip=0.0, **settings), small_policy()
    parts = minibatches(GROUPS, Advantages(turns=ADVANTAGES), batching)
    metrics, expected = learner.train(parts, 1).metrics, []
    for index, rows in enumerate(parts):
        sequences, mask = repeated([(row.prompt, row.tokens) for row in rows], 27)
        sampler, advantages = np.zeros((2, *mask.shape), np.float32)
        sampler[mask] = np.concatenate([row.old_logprobs for row in rows])
        advantages[mask] = np.concatenate([row.advantages for row in rows])
        policy, (weight, share, outside) = plain_update(policy, small_policy(), sequences, mask, sampler, advantages)
        assert 0 < share < 1 and (outside > 0) == (index > 0)  # The cap is met, and later the clip too.
        expected.append([weight, share])
    assert [metrics["importance_weight"], metrics["importance_capped"]] == pytest.approx(np.mean(expected, 0), rel=1e-4)
    assert_trees_close(learner.policy.params, policy.params)


def test_scripted_tokens_are_neither_weighed_nor_counted():
    rows = [dataclasses.replace(row, scripted=True) for row in rows_for()]
    metrics = capped()[0].update(rows, None)
    sequences, mask = repeated([(row.prompt, row.tokens) for row in rows])
    logprobs = jax.jit(lambda policy: plain_logprobs(policy, sequences, 0.9, 44)[0][mask])(small_policy())
    expected = -(np.concatenate([row.advantages for row in rows]) * logprobs).mean()
    assert metrics["loss"] == pytest.approx(float(expected), rel=1e-4) and "importance_weight" not in metrics
