"""The plots of reports and studies. They use no pyplot, so they need no display and leave no state behind."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.curves import Panel
from vpo_jax.evaluation.reward_geometry import on_pareto_front

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

Dashes = Literal["solid", "dashed", "dashdot", "dotted"]


class Style(NamedTuple):
    colour: str
    dashes: Dashes


Styles = Mapping[str, Style]  # by the name of a run

_WIDTH = 11  # inches
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fc4")
_STYLE = {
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


def line_styles(names: Iterable[str]) -> dict[str, Style]:
    """A look for each run, to be used in every plot of a page. "base", the reference, is grey."""
    looks = (Style(colour, dashes) for dashes, colour in itertools.cycle(itertools.product(get_args(Dashes), _COLOURS)))
    return {name: Style("#555555", "dotted") if name == "base" else next(looks) for name in dict.fromkeys(names)}


def panel_grid(figure: "FigureBase", count: int, columns: int) -> list["Axes"]:
    """`count` axes, filled in row by row."""
    grid = figure.add_gridspec(math.ceil(count / columns), columns)
    return [figure.add_subplot(grid[index]) for index in range(count)]


def panels_figure(panels: Sequence[Panel], styles: Styles, ranking: str = "") -> "Figure":
    """`draw_panels` on a figure of its own."""
    rows = math.ceil(len(panels) / _columns(panels))
    with new_figure(max(2.4 * rows, 3.8 if len(panels) < 3 else 0, 0.24 * len(panels[0].curves) + 0.6)) as figure:
        draw_panels(figure, panels, styles, ranking)
    return figure


def draw_panels(figure: "FigureBase", panels: Sequence[Panel], styles: Styles, ranking: str = "") -> None:
    """Curves with their bands. With `ranking` as its title, the legend ranks the runs by the first panel's end."""
    from matplotlib.lines import Line2D

    for axes, panel in zip(panel_grid(figure, len(panels), _columns(panels)), panels, strict=True):
        _draw_panel(axes, panel, styles)
    labels = {name: _shorten(name) for panel in panels for name, curve in panel.curves.items() if len(curve.x)}
    if ranking:
        last = {name: curve.y[-1] for name, curve in panels[0].curves.items() if len(curve.x)}
        form = "+z.3f" if panels[0].zero else ".3f"
        labels = {name: f"{last[name]:{form}}  {labels[name]}" for name in sorted(last, key=lambda name: -last[name])}
    lines = [Line2D([], [], color=styles[name].colour, linestyle=styles[name].dashes) for name in labels]
    legend = figure.legend(lines, ["-"] * len(lines), loc="outside right upper", title=ranking, alignment="left")
    for text, label in zip(legend.get_texts(), labels.values(), strict=True):
        text.set_text(label)  # Set afterwards, since `legend` may skip a label that starts with "_".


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
            axes.scatter(points[:, 0], points[:, 1], areas, color=styles[name].colour, alpha=0.55, linewidths=0)
            front = points[on_pareto_front(points)]
            axes.plot(*front.T, color="black", linestyle="dashed", linewidth=0.8, marker="o", markersize=2.5)
            axes.set(title=_shorten(name), xlabel=_shorten(x), ylabel=_shorten(y), box_aspect=1)
            axes.margins(0.15)
    return figure


def _columns(panels: Sequence[Panel]) -> int:
    return min(len(panels), 3 if len(panels) in (5, 6, 9) else 4)


def _draw_panel(axes: "Axes", panel: Panel, styles: Styles) -> None:
    from matplotlib.ticker import MaxNLocator

    curves = {name: curve for name, curve in panel.curves.items() if len(curve.x)}
    for name, (x, y, low, high) in curves.items():
        colour, dashes = styles[name]
        axes.plot(x, y, color=colour, linestyle=dashes, marker="o" if len(x) < 12 else "", markersize=3)
        if np.isfinite(low).sum() == 1:
            axes.vlines(x, low, high, color=colour, alpha=0.5)
        else:
            axes.fill_between(x, low, high, color=colour, alpha=min(0.16, 0.6 / len(curves)), linewidth=0)
    if panel.zero:
        axes.axhline(0, color="#555555", linewidth=0.8)
    axes.set(title=_shorten(panel.title), xlabel=panel.xlabel, ylabel=panel.ylabel)
    if panel.log_x:
        ks = {int(k) for curve in curves.values() for k in curve.x}
        first, last = min(ks), max(ks)
        inner = ks if len(ks) < 9 else {digit * 10**power for power in range(6) for digit in (1, 2, 3, 5)}
        ticks = sorted({first, last, *(k for k in inner if 1.1 * first < k < last / 1.1)})
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
    else:
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


def _shorten(label: str) -> str:
    label = "".join(letter if letter.isprintable() else "?" for letter in label)
    return label if len(label) <= 34 else f"{label[:14]}…{label[-19:]}"
