import random
import sys

import numpy as np
import pytest

import vpo_jax
from tests.zoo.tasks.episodes import play
from vpo_jax.errors import UserError
from vpo_jax.tasks.registry import make_task

gymnasium = pytest.importorskip("gymnasium")
PLAIN = """
import random, threading
LOCK = threading.Lock()  # cannot be pickled

class Echo:
    def __init__(self, reward=1.0): self.reward = reward
    def reset(self, seed): return f"Say {random.random()}", {}
    def step(self, action): return action, self.reward, action == "stop", False, {"success": True}
"""


class Guess(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Text(20)
    closed = 0

    def __init__(self, high=9):
        self.high = high

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.secret = (options or {}).get("secret") or self.np_random.integers(self.high)
        return "Guess", {}

    def step(self, action):
        right = int(action) == self.secret
        return "low" if int(action) < self.secret else "high", right - 0.25, right, False, {"is_success": right}

    def close(self):
        Guess.closed += 1


gymnasium.register("Guess-v0", Guess, max_episode_steps=4, disable_env_checker=True)


@pytest.fixture
def echo(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "echo.py").write_text(PLAIN)
    return f"{tmp_path}/echo.py:Echo"


@pytest.mark.parametrize("seed", range(4))
def test_an_episode_is_gymnasiums_own(seed):
    task, env = make_task("gym", {"env": "Guess-v0", "settings": "high=6"}), gymnasium.make("Guess-v0", high=6)
    env.reset(seed=seed)
    steps = [env.step("0")]
    while not any(steps[-1][2:4]):
        steps.append(env.step(str(len(steps))))
    closed, played = Guess.closed, play(task, {"seed": seed}, [f"<think>8</think> {n}" for n in range(9)])
    assert played.observations == ["Guess", *(step[0] for step in steps[:-1]), None]
    assert played.rewards["reward"] == [step[1] for step in steps] and played.solved == steps[-1][2]
    assert Guess.closed - closed == 2  # for the prompt, and for the episode


def test_a_class_from_python_with_a_records_options():
    task = vpo_jax.task_class("gym")(env=Guess, system="Be quick.")
    record = task.prepare({"seed": "1", "options": '{"secret": 77}'})
    assert play(task, record, ["So: <action>77</action>"]).solved and task.instructions(record) == "Be quick."


@pytest.mark.parametrize("reward", [np.array([0.5, 2]), {"cheap": 2, "fast": 0.5}])
def test_a_plain_class_with_a_vector_reward_and_global_randomness(echo, reward):
    before, task = (
        random.getstate(),
        make_task("gym", {"env": echo, "rewards": "fast+cheap", "settings": {"reward": reward}}),
    )
    played = play(task, {"seed": 3}, ["go", "stop"])
    assert played.observations == [f"Say {random.Random(3).random()}", "go", None] and random.getstate() == before
    assert (played.rewards["fast"], played.rewards["cheap"], played.solved) == ([0.5, 0.5], [2, 2], True)


def test_mistakes_are_named(echo):
    for options, message in [
        ({}, "needs the option 'env'"),
        ({"env": "Gues-v0"}, "Did you mean: `Guess`"),
        ({"env": "FrozenLake-v1"}, "Discrete space"),
        ({"env": echo, "rewards": "a+oracle"}, "distinct names"),
        ({"env": echo, "settings": "reward=(1,2)"}, "rewards=fast"),
    ]:
        with pytest.raises(UserError, match=message):
            play(make_task("gym", options), {"seed": 0}, ["go"])


@pytest.mark.parametrize("name", ["reasoning_gym", "textarena", "textworld", "gymnasium"])
def test_a_missing_extra_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    task, options = ("gym", {"env": "Guess-v0"}) if name == "gymnasium" else (name, {})
    with pytest.raises(UserError, match=rf"pip install '\.\[{task.replace('_', '-')}\]'"):
        make_task(task, options)
