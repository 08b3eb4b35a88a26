import io

import matplotlib
import numpy as np
import pytest

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.curves import step_panels
from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.evaluation.sections import best_at_k_panels


def test_the_close_up_spans_only_the_large_k_and_each_curve_has_its_band():
    best = {f"best@{k}": 1 - 1 / k for k in range(1, 31)}
    costs = {f"tokens@{k}": 7.0 * k for k in range(1, 31)}
    found = {
        "a": Estimates(best | costs, {name: (value - 0.01, value + 0.02) for name, value in best.items()}),
        "short": Estimates({"best@1": 0.1}, {"best@1": (0.05, 0.3)}),
    }
    whole, close_up, by_cost = plots.panels_figure(best_at_k_panels(found), plots.line_styles(found)).axes
    assert whole.get_xscale() == "log"
    np.testing.assert_array_equal(whole.lines[0].get_ydata(), list(best.values()))
    band, bar = whole.collections
    assert {y for x, y in band.get_paths()[0].vertices if x == 2} == {0.49, 0.52}
    assert bar.get_segments()[0].tolist() == [[1, 0.05], [1, 0.3]]
    np.testing.assert_array_equal(close_up.lines[0].get_xdata(), np.arange(10, 31))
    assert close_up.get_ylim()[0] > 0.85
    (line,) = by_cost.lines
    np.testing.assert_array_equal(line.get_xydata().T, [list(costs.values()), list(best.values())])


def test_names_are_drawn_as_written_and_the_callers_settings_are_kept():
    name, before = r"_$\nosuchcommand$", dict(matplotlib.rcParams)
    figure = plots.panels_figure(step_panels({name: [{"step": 1, name: 0.5}]}, [name]), plots.line_styles([name]))
    figure.savefig(io.BytesIO(), dpi=30)
    assert figure.axes[0].get_title() == figure.legends[0].get_texts()[0].get_text() == name
    assert dict(matplotlib.rcParams) == before


def test_smoothing_skips_gaps_and_keeps_the_level_at_both_ends():
    history = [{"step": step, "kl": 2 + (-1) ** step} for step in range(400)]
    history += [{"step": 400, "kl": None}, {"step": 401, "kl": float("nan")}, {"step": 402}]
    (line,) = plots.panels_figure(step_panels({"a": history}, ["kl"]), plots.line_styles("a")).axes[0].lines
    assert list(line.get_ydata()) == pytest.approx([2] * 400, abs=0.1)


def test_the_front_leaves_out_dominated_candidates():
    points = [(0, 1), (1, 0), (0.6, 0.6), (0.6, 0.5), (0, 0), (0, 0)]
    rows = [CandidateRow("p", i, 0, "", {"x": x, "y": y}, 0, None) for i, (x, y) in enumerate(points)]
    (axes,) = plots.pareto_figure({"a": rows}, "x", "y", plots.line_styles("a")).axes
    assert axes.lines[0].get_xydata().tolist() == [[0, 1], [0.6, 0.6], [1, 0]]


def test_scatters_share_a_range_that_holds_every_run():
    reach = {"narrow": 1, "wide": 10, "middle": 2}
    tables = {
        name: [CandidateRow("p", i, 0, "", {"x": i * far, "y": -i * far}, 0, None) for i in range(2)]
        for name, far in reach.items()
    }
    for axes in plots.pareto_figure(tables, "x", "y", plots.line_styles(tables)).axes:
        assert (*axes.get_xlim(), *axes.get_ylim()) == pytest.approx((-1.5, 11.5, -11.5, 1.5))


def test_each_of_many_runs_has_its_own_look_however_often_it_is_named():
    names = ["base", *map(str, range(20))]
    styles = plots.line_styles(names)
    assert len(set(styles.values())) == len(names)
    assert plots.line_styles(names * 2) == styles
