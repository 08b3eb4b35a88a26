"""The plots of reports and studies. They use no pyplot, so they need no display and leave no state behind."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.reward_geometry import on_pareto_front

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

History = Sequence[Mapping[str, Any]]  # the lines of a metrics.jsonl
Styles = Mapping[str, Mapping[str, Any]]  # line properties, by the name of a run

SMOOTHING = "A line of 40 points or more is a moving mean over a twentieth of them."

_WIDTH = 11  # inches
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fc4")
_DASHES = ("solid", "dashed", "dashdot", "dotted")
_STYLE: Any = {
    "text.parse_math": False,  # Names come from users, and may hold dollar signs.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": "medium",
    "axes.formatter.useoffset": False,
    "figure.constrained_layout.h_pad": 0.08,
    "grid.color": "#e8ebee",
    "legend.frameon": False,
}


@contextlib.contextmanager
def new_figure(height: float) -> Iterator["Figure"]:
    """A page-wide figure. Draw on it inside the `with`, where text is taken literally."""
    import matplotlib.figure
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]):
        yield matplotlib.figure.Figure(figsize=(_WIDTH, height), layout="constrained")


def line_styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A look for each run, to be used in every plot of a page. "base", the reference, is grey."""
    looks = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    chosen = {name: ((0, (1, 1)), "#555555") if name == "base" else next(looks) for name in dict.fromkeys(names)}
    return {name: {"linestyle": dashes, "color": colour} for name, (dashes, colour) in chosen.items()}


def panel_grid(figure: "FigureBase", count: int, columns: int) -> list["Axes"]:
    """`count` axes, filled in row by row."""
    grid = figure.add_gridspec(math.ceil(count / columns), columns)
    return [figure.add_subplot(grid[index]) for index in range(count)]


def best_at_k_figure(curves: Mapping[str, np.ndarray], styles: Styles) -> "Figure":
    """`draw_best_at_k` on a figure of its own."""
    with new_figure(4) as figure:
        draw_best_at_k(figure, curves, styles)
    return figure


def draw_best_at_k(figure: "FigureBase", curves: Mapping[str, np.ndarray], styles: Styles) -> None:
    """best@k over log k, and beside it the large k alone, where small differences would not show."""
    longest = max(map(len, curves.values()))
    starts = [1] if longest < 8 else [1, longest // 3]
    for axes, start in zip(panel_grid(figure, len(starts), len(starts)), starts, strict=True):
        for name, curve in curves.items():
            ks = np.arange(start, len(curve) + 1)
            axes.plot(ks, curve[start - 1 :], marker="o", markersize=4, markevery=[-1][: len(ks)], **styles[name])
        round_ks = (digit * 10**power for power in range(6) for digit in (1, 2, 3, 5))
        ticks = sorted({start, longest, *(k for k in round_ks if 1.2 * start < k < longest / 1.2)})
        axes.set(xscale="log", xlabel="k (candidates)", ylabel="best@k")
        axes.set_title("Best of k" if start == 1 else f"Close-up, from k = {start}")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    ranked = sorted(curves, key=lambda name: -curves[name][-1])
    _add_legend(figure, {name: f"{curves[name][-1]:.3f}  {name}" for name in ranked}, styles, "at the largest k")


def search_figure(searches: Mapping[str, Mapping[str, float]], styles: Styles) -> "Figure":
    """Success against the budget, and against the tokens spent, from each search's metrics."""
    ticks, last = set[int](), {}
    with new_figure(max(4, 0.24 * len(searches) + 0.6)) as figure:
        by_budget, by_tokens = panel_grid(figure, 2, 2)
        for name, metrics in searches.items():
            ks = sorted(int(metric.removeprefix("solved@")) for metric in metrics if metric.startswith("solved@"))
            solved, tokens = ([metrics[f"{family}@{k}"] for k in ks] for family in ("solved", "tokens"))
            by_budget.plot(ks, solved, marker="o", markersize=4, **styles[name])
            by_tokens.plot(tokens, solved, marker="o", markersize=4, **styles[name])
            ticks, last[name] = ticks | set(ks), solved[-1]
        by_budget.set(xscale="log", xlabel="budget (candidates)", ylabel="solved", title="Success against budget")
        shown = sorted(k for k in ticks if not any(k < other < 1.3 * k for other in ticks))
        by_budget.set_xticks(shown, map(str, shown))
        by_budget.minorticks_off()
        by_tokens.set(xlabel="sampled tokens for each problem", ylabel="solved", title="Success against cost")
        ranked = sorted(last, key=lambda name: -last[name])
        _add_legend(figure, {name: f"{last[name]:.3f}  {name}" for name in ranked}, styles, "at the largest budget")
    return figure


def history_figure(histories: Mapping[str, History], metrics: Sequence[str], styles: Styles) -> "Figure":
    """A panel for each metric, with a line for each run that logged it. Long series are smoothed."""
    from matplotlib.ticker import MaxNLocator

    columns = min(len(metrics), 3 if len(metrics) in (5, 6, 9) else 4)
    least_height = max(3.4 if columns < 3 else 0, 0.24 * len(histories) + 0.4)
    with new_figure(max(least_height, 2.4 * math.ceil(len(metrics) / columns))) as figure:
        for axes, metric in zip(panel_grid(figure, len(metrics), columns), metrics, strict=True):
            for name, history in histories.items():
                steps, values = series(history, metric)
                axes.plot(steps, _smooth(values), marker="o" if len(steps) < 12 else "", markersize=3, **styles[name])
            axes.set(title=_shorten(metric), xlabel="step")
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
        drawn = [name for name, history in histories.items() if any(len(series(history, m)[0]) for m in metrics)]
        _add_legend(figure, {name: name for name in drawn}, styles)
    return figure


def series(history: History, metric: str) -> tuple[np.ndarray, np.ndarray]:
    """The steps at which a metric is a finite number, and its values there."""
    points = [(line["step"], line[metric]) for line in history if isinstance(line.get(metric), int | float)]
    steps, values = np.array(points, dtype=float).reshape(-1, 2).T
    return steps[np.isfinite(values)], values[np.isfinite(values)]


def pareto_figure(tables: Mapping[str, Sequence[CandidateRow]], x: str, y: str, styles: Styles) -> "Figure":
    """A panel for each run, with its candidates in two reward dimensions and their front."""
    columns = min(len(tables), 4)
    with new_figure(3.2 * math.ceil(len(tables) / columns)) as figure:
        panels = panel_grid(figure, len(tables), columns)
        for axes, (name, rows) in zip(panels, tables.items(), strict=True):
            axes.sharex(panels[0])
            axes.sharey(panels[0])
            pairs = [(row.rewards[x], row.rewards[y]) for row in rows if {x, y} <= row.objectives.keys()]
            points, counts = np.unique(pairs, axis=0, return_counts=True)
            areas = 6 + 900 * counts / counts.sum()
            axes.scatter(points[:, 0], points[:, 1], areas, color=styles[name]["color"], alpha=0.55, linewidths=0)
            front = points[on_pareto_front(points)]
            axes.plot(*front.T, color="black", linestyle="dashed", linewidth=0.8, marker="o", markersize=2.5)
            axes.set(title=_shorten(name), xlabel=_shorten(x), ylabel=_shorten(y), box_aspect=1)
            axes.margins(0.15)
    return figure


def _smooth(values: np.ndarray) -> np.ndarray:
    """A centred moving mean over a twentieth of the series. At its ends, the window holds fewer points."""
    window = np.ones(2 * (len(values) // 40) + 1)
    if len(window) == 1:
        return values
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def _add_legend(figure: "FigureBase", labels: Mapping[str, str], styles: Styles, title: str | None = None) -> None:
    from matplotlib.lines import Line2D

    lines = [Line2D([], [], **styles[name]) for name in labels]
    legend = figure.legend(lines, ["-"] * len(lines), loc="outside right upper", title=title, alignment="left")
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set_text(_shorten(label))  # Set afterwards, since `legend` may skip a label that starts with "_".


def _shorten(label: str) -> str:
    label = "".join(letter if letter.isprintable() else "?" for letter in label)
    return label if len(label) <= 34 else f"{label[:14]}…{label[-19:]}"
