import numpy as np
import pytest
from scipy import stats

from vpo_jax.evaluation.curves import drop_constant, over_steps, step_panels


def history(**series):
    return [
        dict(zip(["step", *series], line, strict=True)) for line in zip(range(10**6), *series.values(), strict=False)
    ]


def test_the_band_of_a_training_curve_holds_the_middle_80_percent_of_the_steps():
    values = np.random.default_rng(0).normal(3, 0.5, 4000)
    curve = over_steps(history(kl=values.tolist()), "kl")
    assert ((curve.low < values) & (values < curve.high)).mean() == pytest.approx(0.8, abs=0.02)
    assert (curve.low.mean(), curve.high.mean()) == pytest.approx(stats.norm(3, 0.5).interval(0.8), abs=0.04)


def test_a_short_run_is_drawn_as_logged_and_a_very_short_one_without_a_band():
    curve = over_steps(history(kl=[0, 10, 0, 10, 0, 10]), "kl")
    assert (curve.y.tolist(), curve.low[2], curve.high[2]) == ([0, 10] * 3, 0, 10)
    assert np.isnan(over_steps(history(kl=[0, 10, 0, 10]), "kl").low).all()


def test_constant_panels_are_named_with_their_levels_and_empty_ones_are_not():
    flat = {"zero": [0] * 100, "rate": [1e-7] * 100, "null": [None] * 100}
    histories = {
        "a": history(**flat, tiny=[1e-9] * 99 + [2e-9], once=[5] + [None] * 99),
        "b": history(**flat | {"rate": [0.1] * 100}, tiny=[0] * 100),
    }
    kept, constant = drop_constant(step_panels(histories, [*flat, "tiny", "once"]))
    assert [panel.title for panel in kept] == ["tiny", "once"]
    assert constant == ["zero (0)", "rate (1e-07 in a, 0.1 in b)"]
