import json
import random

import numpy as np
import pytest
from hypothesis import given, strategies as st

from tests.zoo.tasks.episodes import with_signals
from vpo_jax.errors import FieldError
from vpo_jax.evaluation.reward_geometry import on_pareto_front
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo.courier import Courier

RECORD = {"legs": [[[3, 0, 0], [0, 3, 1], [0, 2, 0]], [[1, 1, 2], [0, 0, 3]]]}


def play(task, record, write):
    state, turns = task.start(record, Prompting())[1], []
    while not turns or turns[-1].observation is not None:
        turns.append(task.step(state, write(state)))
        state = turns[-1].state
    return np.sum([with_signals(turn) for turn in turns], axis=0), turns[-1].candidates[0].solved


@pytest.mark.parametrize(
    ("choices", "ratings", "oracle", "solved"),
    [("11", [4, 1, 2], 2, True), ("32", [0, 2, 3], 1, False), ("23", [0, 3, 1], 0, False)],
    ids=["undominated", "dominated", "stranded"],
)
def test_ratings_add_up_over_the_legs(choices, ratings, oracle, solved):
    rewards, success = play(Courier(), RECORD, lambda state: f"<action>{choices[len(state.world.taken)]}</action>")
    np.testing.assert_allclose(rewards[:4], [*np.divide(ratings, 6), oracle])
    assert success == solved


@pytest.mark.parametrize("small", [False, True])
def test_the_oracle_is_the_pareto_front_and_the_flawless_script_keeps_to_it(small):
    task, rng = Courier(small=small, script_noise=0, test_size=30), random.Random(0)
    for record in task.records("test"):
        world = task.reset(record)[0]
        assert [task.oracle(world, x) for x in world.offers] == on_pareto_front(np.array(world.offers)).tolist()
        assert play(task, record, lambda state: task.demonstrate(state, rng))[1]


def test_the_splits_share_no_problem_in_any_order_of_offers():
    task = Courier(legs=1, offers=2)
    train, test = ({str(sorted(x["legs"][0])) for x in task.records(split)} for split in ("train", "test"))
    assert train and test and not train & test


@pytest.mark.parametrize(
    "legs", [[], [[]], [[[1, 2]]], [[[1, 2, 4]]], [[[1, 2, -1]]], [[["a", 1, 1]]], [[[1] * 3]] * 4]
)
def test_a_bad_record_is_refused(legs):
    assert Courier().prepare({"legs": json.dumps(RECORD["legs"])}) == RECORD
    with pytest.raises(FieldError, match="legs"):
        Courier().prepare({"legs": legs})


@given(st.lists(st.sampled_from(["<action>", "</action>", "1", "f3c0s0"]) | st.text(max_size=3)).map("".join))
def test_no_text_makes_it_raise(reply):
    for task in (Courier(), Courier(small=True)):
        assert max(task.step(task.start(RECORD, Prompting())[1], reply).candidates[0].rewards[:3]) <= 0.5
