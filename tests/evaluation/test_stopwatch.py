import types

import jax
import numpy as np

from vpo_jax.evaluation.stopwatch import stopwatch


def test_compiling_is_left_out_once_even_where_traces_nest(monkeypatch):
    now = [0.0]
    clock = types.SimpleNamespace(time=lambda: now[0], perf_counter=lambda: now[0])
    for module in ("vpo_jax.evaluation.stopwatch", "jax._src.dispatch"):
        monkeypatch.setattr(f"{module}.time", clock)

    def slow_to_trace(function):
        def traced(x):
            now[0] += 100
            return function(x)

        return jax.jit(traced)

    with stopwatch() as seconds:
        now[0] += 1
        slow_to_trace(slow_to_trace(jax.numpy.sin))(np.ones(2))
        now[0] += 2
    assert (now[0], seconds()) == (203, 3)
