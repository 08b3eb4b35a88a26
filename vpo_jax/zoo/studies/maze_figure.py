"""The pictures of a maze study: each method's scores, and the routes behind them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from vpo_jax.evaluation import plots
from vpo_jax.evaluation.candidates import CandidateRow, by_prompt
from vpo_jax.evaluation.metrics import Estimates, objective_matrix
from vpo_jax.evaluation.page import Block, Picture
from vpo_jax.evaluation.sections import best_at_k_panels
from vpo_jax.kernels.diversity import mean_distance
from vpo_jax.types import Record
from vpo_jax.zoo.studies.study import Tables
from vpo_jax.zoo.tasks.vpo import maze

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure, FigureBase

_TILES = {
    maze.START: ("start", "#d9f0d3"),
    maze.EXIT: ("exit", "#a6dba0"),
    maze.GOLD: ("gold", "#ffe98a"),
    maze.DIAMOND: ("diamond", "#c4e8fb"),
    maze.LAVA: ("lava", "#f9b9b0"),
    maze.DECOY: ("decoy", "#e3d3f0"),
    maze.WALL: ("wall", "#474d55"),
}
_FAILED = "#8b939c"
_COLUMNS = 5


def maze_blocks(tables: Tables, summaries: Mapping[str, Estimates], mazes: Mapping[str, Record]) -> Iterator[Block]:
    """`mazes` is by prompt id."""
    yield (
        "best@k is the expected best score among k of a maze's routes, and weighted best@k is the same with random "
        "weights on the four rewards. Diversity is the mean L1 distance between the reward vectors of two routes. "
        "All are means over the test mazes."
    )
    yield Picture(
        _figure(tables, summaries, mazes),
        "Above: best@k, with 95% intervals. Below: every route that each method sampled for one maze, set slightly "
        "apart so that repeats lie side by side. The maze is the median one when the test mazes are sorted by "
        "diversity, averaged over all methods.",
    )


def _figure(tables: Tables, summaries: Mapping[str, Estimates], mazes: Mapping[str, Record]) -> "Figure":
    """The best@k curves, above each method's routes through one maze."""
    styles = plots.line_styles(tables)
    columns = min(len(tables), _COLUMNS)
    panel_height = 3.1 if columns < _COLUMNS else 2.65
    heights = [max(3.4, 0.24 * len(tables) + 0.7), math.ceil(len(tables) / columns) * panel_height + 0.5]
    pools = {method: by_prompt(rows) for method, rows in tables.items()}
    prompt_id = _median_prompt(list(pools.values()))
    with plots.new_figure(sum(heights)) as figure:
        above, below = figure.subfigures(2, 1, squeeze=False, height_ratios=heights).flat
        plots.draw_panels(above, best_at_k_panels(summaries), styles, "at the largest k")
        for axes, method in zip(plots.panel_grid(below, len(tables), columns), tables, strict=True):
            _draw_maze(axes, mazes[prompt_id]["grid"])
            _draw_routes(axes, mazes[prompt_id], method, pools[method][prompt_id], styles[method].colour)
        _add_tile_legend(below, mazes[prompt_id]["grid"])
    return figure


def _median_prompt(methods: Sequence[Mapping[str, Sequence[CandidateRow]]]) -> str:
    """The prompt of median diversity, averaged over the methods: typical, and blind to which method does well."""
    shared = [prompt_id for prompt_id in methods[0] if all(prompt_id in pools for pools in methods)]

    def diversity(prompt_id: str) -> float:
        return math.fsum(mean_distance(objective_matrix(pools[prompt_id])[1]) for pools in methods)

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
            axes.plot(columns + shift, rows - shift, ":x", color=_FAILED, linewidth=0.9, markersize=3, markevery=[-1])
    axes.set_title(f"{method}\n{len(arrived)} of {len(pool)} arrive, {len(set(arrived))} distinct", fontsize=9.5)


def _add_tile_legend(figure: "FigureBase", grid: Sequence[str]) -> None:
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    tiles = [
        Patch(facecolor=colour, label=name if tile == maze.WALL else f"{tile} {name}")
        for tile, (name, colour) in _TILES.items()
        if tile in "".join(grid)
    ]
    failed = Line2D([], [], label="route that misses the exit", color=_FAILED, linestyle="dotted")
    figure.legend(handles=[*tiles, failed], loc="outside lower center", ncols=len(tiles) + 1, columnspacing=1.4)
