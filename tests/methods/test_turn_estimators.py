import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import plan_of
from vpo_jax.methods.rlvp import rlvp
from vpo_jax.methods.vpr import mc_pr, vpr
from vpo_jax.types import Rewards
from vpo_jax.zoo.tasks.rlvp.fileops import FileOps

SUCCESS, ORACLE, VIOLATIONS, CREDITS, PROGRESS = range(5)
RNG = np.random.default_rng(0)
B, G, T = 3, 6, 5
TURNS = RNG.integers(1, T + 1, (B, G))
REAL = np.arange(T) < TURNS[..., None]
MASK = RNG.random((B, G)) < 0.9
REWARDS = RNG.integers(2, size=(B, G, T, 5)).astype(np.float32) * REAL[..., None]
REWARDS[..., SUCCESS] *= np.arange(T) == TURNS[..., None] - 1
LENGTHS, VALUES = RNG.integers(1, 9, (B, G, T)) * REAL, (RNG.random((B, G, T)) * REAL).astype(np.float32)
SCORES = Rewards(*[None] * len(Rewards._fields))._replace(
    values=REWARDS[..., :1].sum(2, keepdims=True),
    turn_values=REWARDS[..., :1],
    signals={name: REWARDS[..., i] for i, name in enumerate(["oracle", "violations", "credits", "progress"], 1)}
    | {"value": VALUES},
    lengths=LENGTHS.sum(-1),
    turn_lengths=LENGTHS,
    mask=MASK,
    scripted=np.broadcast_to(np.arange(G) == G - 1, (B, G)),
    step=1,
)


def by_turn(rewards, baseline):
    real, result = REAL & MASK[..., None], np.zeros((B, G, T))
    for b, g, t in np.argwhere(real):
        pool = slice(None) if baseline == "batch" else slice(b, b + 1)
        peers = rewards[pool, :, t][real[pool, :, t]]
        peers = peers if len(peers) >= 4 else rewards[pool][real[pool]]
        result[b, g, t] = (rewards[b, g, t] - peers.mean()) / (peers.std() + 1e-6)
    return result


@pytest.mark.parametrize("baseline", ["batch", "group"])
def test_vpr_normalises_each_turns_own_mark(baseline):
    found = vpr(None, SCORES, turn_baseline=baseline)
    np.testing.assert_allclose(found, by_turn(REWARDS[..., ORACLE], baseline), atol=1e-5)


def test_mc_pr_normalises_each_turns_change_in_value():
    changes = np.zeros((B, G, T))
    for b, g in np.ndindex(B, G):
        count = TURNS[b, g]
        changes[b, g, :count] = np.diff([*VALUES[b, g, :count], REWARDS[b, g, count - 1, SUCCESS]])
    np.testing.assert_allclose(mc_pr(None, SCORES), by_turn(changes, "batch"), atol=1e-5)


@pytest.mark.parametrize(("outcome_reward", "potential"), [(True, False), (False, True)])
def test_rlvp_over_the_token_count_is_the_papers_weight(outcome_reward, potential):
    lengths, totals = LENGTHS * MASK[..., None], REWARDS.sum(2)
    score = outcome_reward * totals[..., SUCCESS]
    score = score - 0.25 * totals[..., VIOLATIONS].clip(max=2) + 0.4 * totals[..., CREDITS].clip(max=2)
    own = MASK & ~SCORES.scripted
    episode = own * (score - np.array([score[b, own[b]].mean() for b in range(B)])[:, None])
    path = 0.4 * (REWARDS[..., CREDITS] + potential * REWARDS[..., PROGRESS]) - 0.25 * REWARDS[..., VIOLATIONS]
    weights = (episode[..., None] / lengths.sum() + path / lengths[path != 0].sum()) * (lengths > 0)
    found = rlvp(None, SCORES, bonus=0.4, outcome_reward=outcome_reward, potential=potential)
    np.testing.assert_allclose(found / lengths.sum(), weights, atol=1e-7)


VECTORS = SCORES._replace(
    values=RNG.random((B, G, 2, 3)).astype(np.float32),
    dim_mask=np.ones((B, 3), bool),
    weights=np.full((B, 3), 1 / 3, np.float32),
    scripted=np.zeros((B, G), bool),
)


class WithOracle(FileOps):
    def oracle(self, *_):
        return True


def estimator_of(method, **options):
    """As a run binds it, on a task that has both rules and an oracle."""
    return plan_of(task=WithOracle, method=method, method_options=options).parts[""].method.estimator


@pytest.mark.parametrize("name", ["vpo", "vpo_pool", "gdpo", "random_w"])
def test_turn_rewards_add_rlvp_without_its_outcome_and_vpr(name):
    def estimate(**options):
        rewards = VECTORS if name == "vpo" else VECTORS._replace(values=VECTORS.values[:, :, :1])
        return np.asarray(jax.jit(estimator_of(name, **options))(jax.random.key(0), rewards))

    plain, added = estimate(), estimate(path_penalty=0.5, path_bonus=0.1, oracle_weight=0.3)
    rules = rlvp(None, VECTORS, penalty=0.5, bonus=0.1, outcome_reward=False)
    assert plain.shape == (B, G) and plain.any()
    expected = (plain[..., None] + rules + 0.3 * by_turn(REWARDS[..., ORACLE], "batch")) * REAL * MASK[..., None]
    np.testing.assert_allclose(added, expected, atol=1e-5)


def test_a_users_method_takes_turn_rewards_and_the_penalties_end():
    idle = vpo_jax.method(lambda key, rewards: 0.0 * rewards.turn_lengths, turn_rewards=True)
    estimate = estimator_of(idle, path_penalty=1.0, shaping_steps=1)
    assert estimate(None, VECTORS).any() and not estimate(None, VECTORS._replace(step=2)).any()
    with pytest.raises(vpo_jax.UserError, match="path_penalty is -1"):
        plan_of(task="fileops", method=idle, method_options={"path_penalty": "-1"})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"task": "maze", "oracle_weight": 1.0}, "an environment's turns"),
        ({"task": "fileops", "oracle_weight": 1.0}, "needs an oracle"),
        ({"task": "courier", "method": "gdpo", "path_penalty": 1.0}, "needs rules"),
        ({"task": "courier", "method": "goal_cond"}, "no goal"),
    ],
)
def test_what_the_task_cannot_give_is_refused_in_the_plan(settings, message):
    with pytest.raises(vpo_jax.UserError, match=message):
        plan_of(**settings)


@pytest.mark.parametrize("method", ["rlvp", "mc_pr"])
def test_a_method_of_one_outcome_points_to_turn_rewards(method):
    with pytest.raises(vpo_jax.UserError, match=r"has several.*--path_penalty"):
        vpo_jax.Trainer(vpo_jax.TrainConfig(task="courier", task_options={"train_size": 2}, method=method))
