import numpy as np
import pytest

from vpo_jax.methods.rlvp import rlvp
from vpo_jax.methods.vpr import mc_pr, vpr
from vpo_jax.tasks.environment import CREDITS, DIMENSIONS, ORACLE, PROGRESS, SUCCESS, VIOLATIONS
from vpo_jax.types import Rewards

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
    signals={name: REWARDS[..., i] for i, name in enumerate(DIMENSIONS) if i} | {"value": VALUES},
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
