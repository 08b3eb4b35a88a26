import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpo_jax
from vpo_jax.model.mesh import make_mesh

ROWS = np.arange(8 * 40_000, dtype=np.int32).reshape(8, -1)


@pytest.mark.parametrize("wrap", ["jit", "mesh", "pmap"])
def test_each_row_is_scored_once(wrap):
    seen = []

    def verify(rows):
        assert isinstance(rows, np.ndarray)
        seen.extend(rows[:, 0])
        return rows[:, :2] / 2

    mesh = make_mesh("fsdp=2,tp=2") if wrap == "mesh" else None
    score = vpo_jax.host_callback(verify, jax.ShapeDtypeStruct((2,), jnp.float32), mesh=mesh)
    # With a callback on every simulated CPU device at once, JAX can hang while they wait for their arguments.
    rewards = jax.pmap(score)(ROWS.reshape(2, 4, -1)) if wrap == "pmap" else jax.jit(score)(ROWS)
    np.testing.assert_array_equal(np.reshape(rewards, (8, 2)), ROWS[:, :2] / 2)
    assert sorted(seen) == ROWS[:, 0].tolist()


def test_a_row_that_raises_gets_the_lowest_result_and_a_function_that_always_does_stops():
    def verify(rows):
        values = np.array([6 // int(row) for row in rows])
        return {"value": values, "gain": values - values.mean()}

    like = jax.ShapeDtypeStruct((), jnp.float32)
    score = jax.jit(vpo_jax.host_callback(verify, {"value": like, "gain": like}))
    assert jax.tree.map(np.ndarray.tolist, jax.device_get(score(np.array([1, 0, 3])))) == {
        "value": [6, 0, 2],
        "gain": [2, -2, -2],
    }
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.block_until_ready(score(np.zeros(64, int)))
