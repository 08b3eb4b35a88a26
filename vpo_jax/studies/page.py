"""The page of a maze study: each method's scores, and the routes behind them."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.metrics import best_at_k_curve, summarize
from vpo_jax.evaluation.page import Block, Picture, Table, write_page
from vpo_jax.tasks.builtin.vpo import maze
from vpo_jax.types import Record

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

Tables = Mapping[str, Sequence[CandidateRow]]  # by method; the warm start is "base"

_TILES = {
    maze.START: ("start", "#d9f0d3"),
    maze.EXIT: ("exit", "#a6dba0"),
    maze.GOLD: ("gold", "#ffe98a"),
    maze.DIAMOND: ("diamond", "#c4e8fb"),
    maze.LAVA: ("lava", "#f9b9b0"),
    maze.DECOY: ("decoy", "#e3d3f0"),
    maze.WALL: ("wall", "#474d55"),
}
_FAILED: dict[str, Any] = {"color": "#8b939c", "linestyle": "dotted"}
_COLUMNS = 5


def write_study_page(
    path: str | os.PathLike[str],
    *,
    title: str,
    description: Sequence[str],
    tables: Tables,
    results: Mapping[str, Mapping[str, float]],
    histories: Mapping[str, plots.History],
    mazes: Mapping[str, Record],
) -> None:
    """Writes one self-contained page. `description` is plain paragraphs, and `mazes` is by prompt id."""
    scores: list[Block] = [
        results_table(results),
        "best@k is the expected best score among k of a maze's routes. Diversity is the mean L1 distance between the "
        "reward vectors of two routes. Both are means over the test mazes.",
        Picture(
            study_figure(tables, mazes),
            "Above: best@k. Below: every route that each method sampled for one maze, set slightly apart so that "
            "repeats show as a band. The maze is the median one when the test mazes are sorted by diversity, "
            "averaged over all methods.",
        ),
    ]
    logged = {method: history for method, history in histories.items() if len(plots.series(history, "diversity")[0])}
    training = []
    if logged:
        figure = plots.history_figure(logged, ["diversity", "reward"], plots.line_styles([*tables, *logged]))
        training.append(Picture(figure, f"Diversity and reward of the training rollouts. {plots.SMOOTHING}"))
    write_page(path, title, [("", description), ("Results", scores), ("Diversity over training", training)])


def results_table(results: Mapping[str, Mapping[str, float]]) -> Table:
    metrics = list(dict.fromkeys(metric for figures in results.values() for metric in figures))
    rows = [
        [method, *(f"{figures[metric]:.3f}" if metric in figures else "–" for metric in metrics)]
        for method, figures in results.items()
    ]
    return Table(["method", *metrics], rows)


def study_figure(tables: Tables, mazes: Mapping[str, Record]) -> "Figure":
    """The best@k curves, above each method's routes through one maze."""
    styles = plots.line_styles(tables)
    columns = min(len(tables), _COLUMNS)
    panel_height = 3.1 if columns < _COLUMNS else 2.65
    heights = [max(3.4, 0.24 * len(tables) + 0.7), math.ceil(len(tables) / columns) * panel_height + 0.5]
    pools = {method: by_prompt(rows) for method, rows in tables.items()}
    prompt_id = _median_prompt(list(pools.values()))
    with plots.new_figure(sum(heights)) as figure:
        above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
        plots.draw_best_at_k(above, {method: best_at_k_curve(rows) for method, rows in tables.items()}, styles)
        for axes, method in zip(plots.panel_grid(below, len(tables), columns), tables, strict=True):
            _draw_maze(axes, mazes[prompt_id]["grid"])
            _draw_routes(axes, mazes[prompt_id], method, pools[method][prompt_id], styles[method]["color"])
        _add_tile_legend(below, mazes[prompt_id]["grid"])
    return figure


def _median_prompt(methods: Sequence[Mapping[str, Sequence[CandidateRow]]]) -> str:
    """The prompt of median diversity, averaged over the methods: typical, and blind to which method does well."""
    shared = [prompt_id for prompt_id in methods[0] if all(prompt_id in pools for pools in methods)]

    def diversity(prompt_id: str) -> float:
        summaries = (summarize(pools[prompt_id], ks=[1], resamples=0) for pools in methods)
        return math.fsum(summary.metrics.get("diversity", 0) for summary in summaries)

    return sorted(shared, key=diversity)[len(shared) // 2]


def _draw_maze(axes: "Axes", grid: Sequence[str]) -> None:
    from matplotlib.patches import Rectangle

    for row, column in np.ndindex(len(grid), len(grid[0])):
        tile = grid[row][column]
        colour = _TILES[tile][1] if tile in _TILES else "white"
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, facecolor=colour, edgecolor="#d5dae0", linewidth=0.6))
        if tile in _TILES and tile != maze.WALL:
            axes.text(column - 0.46, row - 0.45, tile, va="top", fontsize=max(5, 40 / len(grid)), weight="bold")
    axes.set(xlim=(-0.52, len(grid[0]) - 0.48), ylim=(len(grid) - 0.48, -0.52), aspect="equal")
    axes.set_axis_off()


def _draw_routes(axes: "Axes", record: Record, method: str, pool: Sequence[CandidateRow], colour: str) -> None:
    answers = [maze.Maze().parse(record, row.text) for row in pool]
    routes = sorted(maze.walk(record, answer) for answer in answers if answer is not None)
    arrived = []
    for route, shift in zip(routes, np.linspace(-0.24, 0.24, len(routes)), strict=True):
        rows, columns = np.array(route).T
        if record["grid"][rows[-1]][columns[-1]] == maze.EXIT:
            arrived.append(tuple(route))
            axes.plot(columns + shift, rows - shift, color=colour, linewidth=0.9, alpha=0.75)
        else:
            axes.plot(columns + shift, rows - shift, linewidth=0.9, marker="x", markersize=3, markevery=[-1], **_FAILED)
    axes.set_title(f"{method}\n{len(arrived)} of {len(pool)} arrive, {len(set(arrived))} distinct", fontsize=9.5)


def _add_tile_legend(figure: "FigureBase", grid: Sequence[str]) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    tiles = [
        Patch(facecolor=colour, label=name if tile == maze.WALL else f"{tile} {name}")
        for tile, (name, colour) in _TILES.items()
        if tile in "".join(grid)
    ]
    failed = Line2D([], [], label="route that misses the exit", **_FAILED)
    figure.legend(handles=[*tiles, failed], loc="outside lower center", ncols=len(tiles) + 1, columnspacing=1.4)
