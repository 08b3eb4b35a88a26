import itertools
import random

import numpy as np
import pytest

from vpo_jax import UserError
from vpo_jax.tasks.registry import make_task
from vpo_jax.zoo.tasks.vpo.maze_hard import HardMaze, reachable_rewards

TASK = HardMaze(small=True, train_size=200, test_size=20)
SMALL = {"grid": ["SGG", "D#B", "DBE"], "budget": 6}


def test_only_items_that_reach_the_exit_count_and_each_once():
    assert TASK.reward(SMALL, "DOWN UP RIGHT RIGHT DOWN DOWN") == (1, 0.5, 0.5)
    assert TASK.reward(SMALL, "RIGHT LEFT RIGHT RIGHT DOWN DOWN") == (1, 0, 0.5)
    assert TASK.reward(SMALL, "RIGHT RIGHT DOWN") == (0, 0, 0)
    priced = make_task("maze_hard", {"prices": "1+3+0"})
    review = priced.review(SMALL, "DOWN DOWN RIGHT RIGHT")
    assert review.passed and review.score == 0.75 and "0% of G, 100% of D, 50% of B" in review.feedback


def test_the_reachable_rewards_are_those_of_all_routes():
    routes = map(" ".join, itertools.product(["UP", "DOWN", "LEFT", "RIGHT"], repeat=6))
    assert set(reachable_rewards(SMALL)) == {TASK.reward(SMALL, route) for route in routes} - {(0, 0, 0)}


def test_the_mazes_leave_room_above_the_script_and_no_route_is_best_at_everything():
    rng, tests = random.Random(0), TASK.records("test")
    assert not {tuple(x["grid"]) for x in tests} & {tuple(x["grid"]) for x in TASK.records("train")}
    possible = [np.array(reachable_rewards(record)) for record in tests]
    scripted = [max(np.mean(TASK.reward(x, TASK.example(x, rng))) for _ in range(30)) for x in tests]
    assert np.mean(scripted) < 0.8 * np.mean([rewards.mean(1).max() for rewards in possible])
    assert not any((rewards == rewards.max(0)).all(1).any() for rewards in possible)


@pytest.mark.parametrize("options", [{"prices": "1+2"}, {"prices": "0+0+0"}, {"prices": "1+-1+1"}, {"size": 7}])
def test_bad_settings_are_refused(options):
    with pytest.raises(UserError, match=next(iter(options))):
        make_task("maze_hard", options)
