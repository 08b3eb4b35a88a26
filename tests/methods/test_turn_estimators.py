import numpy as np
import pytest

from vpo_jax.tasks.environment import CREDITS, ORACLE, PROGRESS, SUCCESS, VIOLATIONS
from vpo_jax.training import turn_estimators
from vpo_jax.training.turn_estimators import TurnOptions, TurnScores

RNG = np.random.default_rng(0)
B, G, T = 3, 6, 5
TURNS = RNG.integers(1, T + 1, (B, G))
REAL = np.arange(T) < TURNS[..., None]
MASK = RNG.random((B, G)) < 0.9
REWARDS = RNG.integers(2, size=(B, G, T, 5)).astype(np.float32) * REAL[..., None]
REWARDS[..., SUCCESS] *= np.arange(T) == TURNS[..., None] - 1
SCORES = TurnScores(
    REWARDS,
    RNG.integers(1, 9, (B, G, T)) * REAL,
    (RNG.random((B, G, T)) * REAL).astype(np.float32),
    MASK,
    np.broadcast_to(np.arange(G) == G - 1, (B, G)),
    np.float32(0.25),
    np.float32(0.4),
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
    found = turn_estimators.vpr(None, SCORES, TurnOptions(turn_baseline=baseline))
    np.testing.assert_allclose(found, by_turn(REWARDS[..., ORACLE], baseline), atol=1e-5)


def test_mc_pr_normalises_each_turns_change_in_value():
    changes = np.zeros((B, G, T))
    for b, g in np.ndindex(B, G):
        count = TURNS[b, g]
        changes[b, g, :count] = np.diff([*SCORES.values[b, g, :count], REWARDS[b, g, count - 1, SUCCESS]])
    np.testing.assert_allclose(turn_estimators.mc_pr(None, SCORES, TurnOptions()), by_turn(changes, "batch"), atol=1e-5)


@pytest.mark.parametrize("options", [TurnOptions(), TurnOptions(outcome_reward=False, potential=True)])
def test_rlvp_over_the_token_count_is_the_papers_weight(options):
    lengths, totals = SCORES.lengths * MASK[..., None], REWARDS.sum(2)
    score = options.outcome_reward * totals[..., SUCCESS]
    score = score - 0.25 * totals[..., VIOLATIONS].clip(max=2) + 0.4 * totals[..., CREDITS].clip(max=2)
    own = MASK & ~SCORES.scripted
    episode = own * (score - np.array([score[b, own[b]].mean() for b in range(B)])[:, None])
    path = 0.4 * (REWARDS[..., CREDITS] + options.potential * REWARDS[..., PROGRESS]) - 0.25 * REWARDS[..., VIOLATIONS]
    weights = (episode[..., None] / lengths.sum() + path / lengths[path != 0].sum()) * (lengths > 0)
    np.testing.assert_allclose(turn_estimators.rlvp(None, SCORES, options) / lengths.sum(), weights, atol=1e-7)
