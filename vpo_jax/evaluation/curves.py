"""Metrics as curves with a band: over k, over evaluations, and over training steps."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vpo_jax.evaluation.metrics import Estimates
from vpo_jax.types import Record

History = Sequence[Record]  # the lines of a metrics.jsonl

STEP_BAND = (
    "A line of 40 points or more is a moving mean over a twentieth of them. The band runs from the 10th to the 90th "
    "percentile of the values in that window, taken as at least 5 points; a shorter line has none. It shows how one "
    "run varies from step to step. It is not a confidence interval, and says nothing about other seeds."
)
PROMPT_BAND = "Bands are 95% bootstrap intervals over the prompts. They leave out the luck of the training seed."

_MIN_WINDOW = 5
_BAND_POINTS = 200


class Curve(NamedTuple):
    """Four arrays `[N]`. The band is NaN where it is unknown."""

    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Panel(NamedTuple):
    """One set of axes."""

    title: str
    curves: Mapping[str, Curve]  # by the name of a run; one that lacks the metric is empty
    xlabel: str = "step"
    ylabel: str = ""
    log_x: bool = False
    zero: bool = False  # whether to mark y = 0


def over_k(estimates: Estimates, family: str, start: int = 1) -> Curve:
    """The metrics `family@k`, from k = `start`."""
    return _curve([_point(k, estimates, f"{family}@{k}") for k in estimates.ks(family) if k >= start])


def over_evaluations(progress: Mapping[int, Estimates], metric: str) -> Curve:
    return _curve([_point(step, found, metric) for step, found in progress.items() if metric in found.metrics])


def over_steps(history: History, metric: str) -> Curve:
    """A logged metric, drawn as `STEP_BAND` says. At the ends, the window holds fewer points."""
    points = [(line["step"], line[metric]) for line in history if isinstance(line.get(metric), int | float)]
    curve = _curve([(step, value, np.nan, np.nan) for step, value in points])
    steps, values = curve.x, curve.y
    if len(steps) < _MIN_WINDOW:
        return curve
    window = np.ones(2 * (len(steps) // 40) + 1)
    mean = np.convolve(values, window, "same") / np.convolve(np.ones(len(steps)), window, "same")
    reach = max(len(window), _MIN_WINDOW) // 2
    centres = np.unique(np.linspace(0, len(steps) - 1, _BAND_POINTS).round().astype(int))
    low, high = np.transpose([np.quantile(values[max(i - reach, 0) : i + reach + 1], (0.1, 0.9)) for i in centres])
    return Curve(steps, mean, np.interp(steps, steps[centres], low), np.interp(steps, steps[centres], high))


def over_runs(histories: Sequence[History], metric: str) -> Curve:
    """The mean of several runs' lines at the steps that all have, with their range as its band."""
    curves = [over_steps(history, metric) for history in histories]
    if len(curves) == 1:
        return curves[0]
    steps = functools.reduce(np.intersect1d, (curve.x for curve in curves))
    lines = np.array([curve.y[np.isin(curve.x, steps)] for curve in curves])
    return Curve(steps, lines.mean(0), lines.min(0), lines.max(0))


def step_panels(histories: Mapping[str, History], metrics: Sequence[str]) -> list[Panel]:
    return [Panel(metric, {name: over_steps(lines, metric) for name, lines in histories.items()}) for metric in metrics]


def drop_constant(panels: Sequence[Panel]) -> tuple[list[Panel], list[str]]:
    """The panels in which some line moves, and the title and level of each other. Empty ones are in neither list."""
    kept, constant = [], []
    for panel in panels:
        lines = {name: curve.y for name, curve in panel.curves.items() if len(curve.y)}
        if any(len(y) > 1 for y in lines.values()) and all(np.allclose(y, y[0], 1e-12, 0) for y in lines.values()):
            levels = {name: f"{y[0]:.3g}" for name, y in lines.items()}
            shown = {*levels.values()}
            level = shown.pop() if len(shown) == 1 else ", ".join(f"{x} in {name}" for name, x in levels.items())
            constant.append(f"{panel.title} ({level})")
        elif lines:
            kept.append(panel)
    return kept, constant


def _point(x: int, estimates: Estimates, metric: str) -> tuple[float, float, float, float]:
    return x, estimates.metrics[metric], *estimates.intervals.get(metric, (np.nan, np.nan))


def _curve(points: ArrayLike) -> Curve:
    array = np.array(points, dtype=float).reshape(-1, 4)
    return Curve(*array[np.isfinite(array[:, 1])].T)
