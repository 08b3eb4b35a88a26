import dataclasses
import json
import random

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.diagnose import diagnose
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo.maze import Maze


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def table(pools, solved=lambda vector: None):
    return [
        CandidateRow(str(p), i, 0, "", {f"d{j}": float(r) for j, r in enumerate(v)}, float(np.mean(v)), solved(v))
        for p, pool in enumerate(pools)
        for i, v in enumerate(pool)
    ]


def maze_table(small, failures, pool=30):
    task, rng, rows = Maze(small=small, test_size=30), random.Random(0), []
    for index, record in enumerate(task.records("test")):
        _, state = task.start(record, Prompting())
        for rollout in range(pool):
            reply = "UP" if rng.random() < failures else task.demonstrate(state, rng)
            (found,) = task.step(state, reply).candidates
            rewards = dict(zip(task.dimensions(record), found.rewards, strict=True))
            rows.append(CandidateRow(str(index), rollout, 0, reply, rewards, np.mean(found.rewards), found.solved))
    return rows


@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize("failures", [0, 0.25, 0.6])
def test_the_mazes_rewards_are_worth_a_vector(small, failures):
    diagnosis = diagnose(maze_table(small, failures))
    assert diagnosis.verdict == "vector"
    assert diagnosis.failures == pytest.approx(failures, abs=0.05)
    assert diagnosis.correlation_without_failures < 0.3
    assert (diagnosis.correlation > 0.3) == (failures > 0)


def test_a_policy_that_nearly_always_fails_does_not_make_the_maze_collinear():
    diagnosis = diagnose(maze_table(True, 0.9, pool=8))
    assert diagnosis.correlation > 0.8
    assert diagnosis.verdict == "undecided"
    assert "warm start" in " ".join(diagnosis.notes)


@pytest.mark.parametrize("noise", [0, 0.01, 0.05, 0.1])
@pytest.mark.parametrize("pool", [4, 30])
@pytest.mark.parametrize("failures", [0, 0.25])
def test_noisy_copies_of_one_score_are_collinear(rng, noise, pool, failures):
    copies = (rng.random((30, pool, 1)) + rng.normal(0, noise, (30, pool, 4))).clip(0, 1)
    assert diagnose(table(copies * (rng.random((30, pool, 1)) >= failures))).verdict == "collinear"


def test_the_correlation_of_copies_is_the_share_of_variance_that_is_not_noise(rng):
    copies = rng.random((60, 30, 1)) + rng.normal(0, 0.1, (60, 30, 4))
    assert diagnose(table(copies)).correlation == pytest.approx(1 / (1 + 12 * 0.1**2), abs=0.01)


def test_copies_are_collinear_in_any_units_and_as_right_or_wrong(rng):
    score = rng.random((20, 10, 1))
    assert diagnose(table(score * [1, 50, 1000] - [0, 70, 2000])).verdict == "collinear"
    assert diagnose(table((score > 0.7) * np.ones(4))).verdict == "collinear"


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (100, -300), (1, 1e6)])
def test_opposed_dimensions_are_a_vector_though_their_rank_is_one_and_hard_prompts_lower_both(rng, scale, shift):
    share = rng.random((20, 10, 1)) / 10
    rewards = np.concatenate([share, 0.1 - share], axis=-1) + 0.9 * rng.random((20, 1, 1))
    diagnosis = diagnose(table(rewards * scale + shift))
    assert diagnosis.verdict == "vector"
    assert (diagnosis.correlation, diagnosis.effective_rank, diagnosis.pareto_share) == pytest.approx((-1, 1, 1))


def test_statistics_of_a_pool_that_can_be_worked_by_hand():
    diagnosis = diagnose(table([[[1, 0], [0, 1], [0, 1], [0, 0]]] * 20))
    assert diagnosis.dimensions["d0"].variance == pytest.approx(3 / 16)
    assert diagnosis.correlations["d0"]["d1"] == pytest.approx(-(3**-0.5))
    assert diagnosis.correlation_without_failures == pytest.approx(-1)
    assert (diagnosis.pareto_share, diagnosis.failures, diagnosis.headroom) == (0.75, 0.25, 0.625)
    assert diagnosis.winner_changes == pytest.approx(0.5, abs=0.03)
    spread = np.mean([np.std([w, 1 - w, 1 - w, 0]) for w in np.linspace(0, 1, 1001)])
    assert diagnosis.set_gain == pytest.approx((3 / 4 - 1 / 2) / spread, rel=0.06)


@pytest.mark.parametrize(
    ("pool", "verdict"),
    [
        ([[0.2], [0.7]], "single"),
        ([[0.2, 1, 1], [0.7, 1, 1]], "single"),
        ([[0, 0], [0, 0]], "flat"),
        ([[-3, 40], [-3, 40]], "flat"),
        ([[1, 1], [1, 1]], "saturated"),
        ([[1, 0.9], [0.9, 1]], "saturated"),
        ([[5, 5]] * 18 + [[2, 5], [5, 2]], "saturated"),
        ([[1] * 20 + [0, 1], [1] * 20 + [1, 0]], "vector"),
        ([[0.9, 0.9], [0.9, 0.1], [0.1, 0.9], [0.1, 0.1]], "dominated"),
        ([[0.2, 0.7]], "undecided"),
    ],
)
def test_each_kind_of_table_gets_its_verdict(pool, verdict):
    diagnosis = diagnose(table([pool] * 3))
    assert diagnosis.verdict == verdict
    assert str(diagnosis).startswith(f"Verdict: {verdict}\n")


def test_dimensions_may_differ_between_prompts(rng):
    diagnosis = diagnose(table([rng.random((10, count)) for count in (1, 2, 3, 20)]))
    assert diagnosis.verdict == "vector"
    assert len(diagnosis.dimensions) == 20
    assert "first 16 of 20" in str(diagnosis)


def test_a_dimension_that_rises_without_success_is_named(rng):
    rows = table(rng.random((20, 30, 2)), solved=lambda vector: bool(vector[0] > 0.5))
    diagnosis = diagnose(rows)
    assert diagnosis.rises_without_success == ("d1",)
    assert diagnosis.dimensions["d0"].unsolved_mean == pytest.approx(0.25, abs=0.03)
    assert diagnose([dataclasses.replace(row, solved=None) for row in rows]).rises_without_success == ()


def test_lopsided_and_constant_dimensions_get_a_note(rng):
    notes = diagnose(table(rng.random((10, 8, 3)) * [1, 1000, 0])).notes
    assert len(notes) == 2
    assert notes[0].endswith(": d2.")
    assert notes[1].startswith("d1 varies over 10 times as much as d0")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@given(
    st.lists(arrays(float, array_shapes(min_dims=2, max_dims=2), elements=st.floats(-1e9, 1e9)), min_size=1, max_size=3)
)
def test_any_table_gives_a_report_and_strict_json(pools):
    diagnosis = diagnose(table(pools, solved=lambda vector: bool(vector[0] > 0)))
    assert json.loads(diagnosis.to_json())["verdict"] == diagnosis.verdict
    assert "nan" not in str(diagnosis).split()
    assert abs(diagnosis.correlation or 0) <= 1 + 1e-9


def test_an_empty_table_is_refused():
    with pytest.raises(UserError, match="no candidates"):
        diagnose([])


def test_a_search_table_gives_the_profile_of_what_was_selected_and_revised():
    plain = table([[(0, 0), (1, 0), (1, 1)], [(0, 1), (1, 0)]], solved=all)
    marks = [(None, False, True), (0, False, True), (1, True, False), (None, True, True), (0, False, False)]
    rows = [dataclasses.replace(x, parent=p, selected=s, revised=r) for x, (p, s, r) in zip(plain, marks, strict=True)]
    found = diagnose(rows)
    assert dataclasses.astuple(found.search["selected"]) == (0.4, 0.5, 0.75, 1.0, {"d0": 0.5, "d1": 1.0})
    assert dataclasses.astuple(found.search["revised"])[:4] == pytest.approx((0.6, 0, 1 / 3, 1 / 3))
    assert found.search["revisions"].rewards["d0"] == 1 and "in the search" in str(found)
    assert diagnose(plain).search == {}


def test_a_signal_is_no_side_of_a_trade_off():
    rows = table([[[1, 0], [0, 3], [0, 0]]] * 3)
    assert diagnose(rows).verdict == "vector"
    diagnosis = diagnose([dataclasses.replace(row, signals=("d1",), selected=True) for row in rows])
    assert (diagnosis.verdict, list(diagnosis.dimensions)) == ("single", ["d0"])
    assert diagnosis.search["all"].on_pareto_front == pytest.approx(1 / 3)
    assert diagnosis.notes[0].endswith("left out: d1.")


@pytest.mark.parametrize(("spellings", "redundant", "advice"), [(1, 0, "multi_rlvr may do"), (2, 1, "not enough")])
def test_the_advice_tells_whether_different_answers_are_enough_and_follows_the_budget(spellings, redundant, advice):
    rows = table([np.eye(4, 3)[[0, 0, 1, 1, 2, 2, 3, 3]]] * 10)
    rows = [dataclasses.replace(x, text=f"{x.rollout // 2} {x.rollout % spellings}") for x in rows]
    found = diagnose(rows, budget=6)
    assert (found.verdict, found.redundant) == ("vector", redundant)
    assert advice in found.advice and "--method=vpo_pool --k=6 --group_size=12" in found.advice
    assert "use grpo" in diagnose(rows, budget=1).advice
