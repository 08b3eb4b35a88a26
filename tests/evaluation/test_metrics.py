import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import pdist

from vpo_jax import kernels
from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import curve_ks, draw_weights, paired_differences, summarize


def pool(prompt_id, rewards, per_rollout=1, **fields):
    return [
        CandidateRow(
            prompt_id,
            *divmod(i, per_rollout),
            text="",
            rewards={f"d{j}": float(value) for j, value in enumerate(vector)},
            score=float(np.mean(vector)),
            **{"solved": bool(np.mean(vector) > 0.5), **fields},
        )
        for i, vector in enumerate(rewards)
    ]


def table(pools, **fields):
    return [row for index, rewards in enumerate(pools) for row in pool(str(index), rewards, **fields)]


def brute_force(values, k):
    return np.mean([max(subset) for subset in itertools.combinations(values, min(k, len(values)))])


def test_uneven_pools_match_enumeration_of_subsets():
    rng = np.random.default_rng(0)
    pools = [rng.normal(0.3, 1, shape) for shape in [(7, 2), (4, 3), (1, 1), (7, 5)]]
    metrics = summarize(table(pools), ks=range(1, 8)).metrics
    for k in range(1, 8):
        assert metrics[f"best@{k}"] == pytest.approx(np.mean([brute_force(p.mean(1), k) for p in pools]))
        assert metrics[f"pass@{k}"] == pytest.approx(np.mean([brute_force(p.mean(1) > 0.5, k) for p in pools]))
    assert metrics["reward/d2"] == pytest.approx((pools[1][:, 2].mean() + pools[3][:, 2].mean()) / 2)


@pytest.mark.parametrize("size", [30, 1000])
def test_metrics_equal_the_kernels(size):
    rewards = np.random.default_rng(1).random((2, size, 4))
    metrics = summarize(table(rewards), ks=[10], resamples=0).metrics
    scores = rewards.mean(-1)
    assert metrics["best@10"] == pytest.approx(float(kernels.best_at_k(scores, 10).mean()), abs=1e-5)
    assert metrics["pass@10"] == pytest.approx(float(kernels.pass_at_k(scores > 0.5, 10).mean()), abs=1e-5)
    assert metrics["diversity"] == pytest.approx(float(kernels.reward_diversity(rewards).mean()), abs=1e-4)


def test_weights_are_drawn_on_each_prompts_own_simplex():
    # With one specialist per dimension, the best of all is the largest weight, whose mean is H(D) / D.
    metrics = summarize(table([np.eye(2), np.eye(4)] * 10)).metrics
    assert metrics["weighted_best@4"] == pytest.approx((3 / 4 + 25 / 48) / 2, abs=0.004)
    assert metrics["weighted_best@1"] == pytest.approx(metrics["best@1"])


def test_the_order_of_rows_and_dimensions_changes_no_mean():
    rows = table(np.random.default_rng(2).random((4, 6, 3)), per_rollout=2)
    turned = [dataclasses.replace(row, rewards={n: row.rewards[n] for n in ("d1", "d2", "d0")}) for row in rows[::-1]]
    assert summarize(turned).metrics == pytest.approx(summarize(rows).metrics)


@pytest.mark.parametrize(("size", "per_rollout"), [(12, 3), (11, 3), (3, 3), (8, 2), (4, 1)])
def test_an_ordered_search_takes_whole_replies_in_every_order(size, per_rollout):
    rewards = np.random.default_rng(size).integers(3, size=(size, 2)).astype(float)
    rows = pool("a", rewards, per_rollout, retrieves=True)
    metrics, whole = summarize(rows[::-1], ks=range(1, size + 1)).metrics, size - size % per_rollout
    replies = np.arange(whole).reshape(-1, per_rollout)
    orders = np.array([[*np.ravel(order), *range(whole, size)] for order in itertools.permutations(replies)])
    for family, weights in {
        "ordered_best": [[0.5, 0.5]],
        "ordered_weighted_best": draw_weights(rows),
        "recall": np.eye(2),
    }.items():
        expected = np.maximum.accumulate((weights @ rewards.T)[:, orders], -1).mean((0, 1))
        assert [metrics[f"{family}@{k}"] for k in range(1, size + 1)] == pytest.approx(expected)


def test_ordered_metrics_are_printed_only_for_sets_and_in_place_of_the_own_ones():
    rewards = np.tile([[1, 0], [0, 1], [0, 0]], (4, 1))
    sets, singles = summarize(pool("a", rewards, 3)), summarize(pool("a", rewards))
    assert sets.ks("ordered_best") == [1, 3, 6, 9, 10, 12] and sets.metrics["ordered_best@1"] == 0.5
    assert "ordered_weighted_best@9" in str(sets) and "ordered" not in str(singles) and "own_" not in str(sets)
    assert singles.metrics["ordered_best@3"] == singles.metrics["best@3"] and not singles.ks("recall")


def test_own_best_costs_and_unparsed():
    rows = pool("a", [[0.1], [0.7], [0.3], [0.2]], per_rollout=2, tokens=5.0, seconds=0.5)
    rows += pool("b", [[0.0], [0.0]], per_rollout=2, tokens=10.0, seconds=1.0, parsed=False)
    metrics = summarize(rows).metrics
    assert metrics["own_best"] == pytest.approx(0.25)
    assert metrics["unparsed"] == 0.5
    assert (metrics["tokens@1"], metrics["tokens@3"], metrics["seconds@4"]) == (7.5, 17.5, 2.0)


def test_own_weighted_best_is_that_of_each_rollouts_own_set():
    rows = pool("a", [[1, 0], [0, 1], [0.2, 0.2], [0.1, 0]], per_rollout=2)
    assert summarize(rows).metrics["own_weighted_best"] == pytest.approx((0.75 + 0.2) / 2, abs=0.01)
    assert "own_weighted_best" not in summarize(pool("a", [[1, 0], [0, 1]])).metrics


@pytest.mark.parametrize(("size", "ks"), [(1, [1]), (8, [1, 3, 8]), (30, [1, 3, 10, 30]), (50, [1, 3, 10, 30, 50])])
def test_default_ks_end_at_the_pool_size(size, ks):
    metrics = summarize(pool("a", np.ones((size, 1)))).metrics
    assert [name for name in metrics if name.startswith("best@")] == [f"best@{k}" for k in ks]


def test_unknown_columns_give_no_metric_and_partly_known_ones_a_notice(caplog):
    rows = pool("a", [[1.0]], solved=None) + pool("b", [[0.0]])
    assert not [name for name in summarize(rows).metrics if name.startswith(("pass", "tokens", "diversity"))]
    assert "1 of 2 candidates have no 'solved'" in caplog.text


def test_intervals_resample_prompts_rather_than_candidates():
    levels = np.random.default_rng(3).random(200)
    rows = table([np.full((5, 1), level) for level in levels])
    summary = summarize(rows, resamples=4000)
    half_width = 1.96 * levels.std() / np.sqrt(200)
    assert summary.intervals["best@3"] == pytest.approx(levels.mean() + np.array([-1, 1]) * half_width, abs=0.003)
    assert summary.intervals.keys() == summary.metrics.keys()
    assert json.loads(json.dumps(summary.metrics)) == summary.metrics
    assert summarize(rows, seed=1).intervals == summarize(rows, seed=1).intervals != summarize(rows).intervals
    assert summarize(rows, resamples=0).intervals == {}


def test_a_dimension_of_one_prompt_has_a_mean_but_no_interval():
    summary = summarize(table([np.eye(2), np.eye(2), np.eye(3)]))
    assert summary.metrics["reward/d2"] == pytest.approx(1 / 3)
    assert summary.metrics.keys() - summary.intervals.keys() == {"reward/d2"}


def test_the_text_table_has_each_metric_and_owns_up_to_uneven_pools():
    summary = summarize(table([np.eye(2), np.eye(4)]))
    lines = str(summary).splitlines()
    assert [line.split()[0] for line in lines[1:-1]] == [x for x in summary.metrics if not x.startswith(("ord", "own"))]
    assert lines[1].split() == ["best@1", "0.375", "0.250", "to", "0.500"]
    assert "2 to 4" in lines[-1]


def test_bad_requests_are_refused():
    with pytest.raises(UserError, match="no candidates"):
        summarize([])
    with pytest.raises(UserError, match="pool size, 2"):
        summarize(pool("a", np.eye(2)), ks=[3])
    with pytest.raises(UserError, match="prompt 'a' must all have"):
        summarize(pool("a", np.eye(2)) + pool("a", np.eye(3)))


def test_signals_are_reported_but_never_weighed():
    rewards = np.random.default_rng(4).random((3, 6, 2))
    plain = table(rewards)
    marked = [
        dataclasses.replace(row, rewards={"broken": row.rollout, **row.rewards}, signals=("broken",)) for row in plain
    ]
    metrics = summarize(marked).metrics
    assert metrics == summarize(plain).metrics | {"reward/broken": 2.5}
    assert metrics["diversity"] == pytest.approx(np.mean([pdist(pool, "cityblock").mean() for pool in rewards]))
    with pytest.raises(UserError, match="prompt '0' must all have"):
        summarize([marked[0], dataclasses.replace(marked[1], signals=())])
    with pytest.raises(UserError, match="'0' has no objective"):
        summarize([dataclasses.replace(plain[0], signals=("d0", "d1"))])


def test_metrics_put_nothing_on_a_device():
    with jax.transfer_guard("disallow_explicit"):
        assert summarize(table([np.eye(2), np.eye(5)])).metrics["diversity"] == 2


def test_a_curve_has_every_small_k_and_ends_at_the_pool_size():
    assert curve_ks(pool("a", np.ones((5, 1)))) == [1, 2, 3, 4, 5]
    ks = curve_ks(pool("a", np.ones((1000, 1))))
    assert ks[:32] == list(range(1, 33)) and ks[-1] == 1000 and len(ks) < 60


def test_a_paired_interval_is_the_t_tests_and_shows_a_gain_that_separate_intervals_hide():
    rng = np.random.default_rng(5)
    before = rng.random(300)
    after = before + rng.normal(0.01, 0.02, 300)
    rows, baseline = (table(levels[:, None, None]) for levels in (after, before))
    found = paired_differences(rows[::-1], baseline)
    assert found.metrics["best@1"] == pytest.approx((after - before).mean())
    assert found.intervals["best@1"] == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=3e-4)
    assert found.intervals["best@1"][0] > 0
    assert summarize(rows).intervals["best@1"][0] < summarize(baseline).intervals["best@1"][1]


def test_differences_cover_only_the_prompts_the_k_and_the_metrics_that_both_have():
    rows = pool("a", [[0.0], [0.3], [0.9]], tokens=1.0) + pool("only", [[9.0]] * 5, tokens=1.0)
    found = paired_differences(rows, pool("other", [[5.0]] * 4) + pool("a", [[0.1], [0.2]]))
    assert found.ks("best") == [1, 2] and not found.ks("tokens")
    assert found.metrics["best@2"] == pytest.approx(brute_force([0, 0.3, 0.9], 2) - 0.2)


def test_macro_f1_is_paired_on_the_same_resamples():
    def labelled(predictions):
        pairs = enumerate(zip("aabb" * 5, predictions * 5, strict=True))
        return [row for i, (gold, x) in pairs for row in pool(str(i), [[0]], gold_class=gold, predicted_class=x)]

    assert paired_differences(labelled("aabb"), labelled("aaab")).metrics["macro_f1"] == pytest.approx(1 - 11 / 15)
    assert paired_differences(labelled("aaab"), labelled("aaab")).intervals["macro_f1"] == (0, 0)
