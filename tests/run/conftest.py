import pytest

import vpo_jax


@pytest.fixture
def config(maze_run, tmp_path):
    def make(name="run", **settings):
        return vpo_jax.TrainConfig(**maze_run | {"steps": 2, "out": name and tmp_path / name} | settings)

    return make


@pytest.fixture
def run(config):
    return lambda name="run", **settings: vpo_jax.train(config(name, **settings))
