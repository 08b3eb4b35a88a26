import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.zoo.studies.maze_figure import maze_blocks

MAZE = {"grid": ["S.G", ".#.", "D.E"], "budget": 4}
ROUTES = ["RIGHT RIGHT DOWN DOWN", "<route>right right down down</route>", "DOWN DOWN RIGHT RIGHT", "DOWN", "pass"]


def pool(prompt_id, texts, spread=1.0):
    return [CandidateRow(prompt_id, i, 0, text, {"gold": i * spread}, i / 10, None) for i, text in enumerate(texts)]


def route_panels(tables, mazes):
    _, picture, *_ = maze_blocks(tables, {name: summarize(rows) for name, rows in tables.items()}, mazes)
    return picture.figure.subfigs[1].axes


def test_each_route_is_drawn_through_its_cells_and_counted():
    (panel,) = route_panels({"vpo": pool("p", ROUTES)}, {"p": MAZE})
    assert panel.get_title() == "vpo\n3 of 5 arrive, 2 distinct"
    drawn = [(np.rint(line.get_xydata()).tolist(), line.get_linestyle()) for line in panel.lines]
    assert drawn == [
        *[([[0, 0], [1, 0], [2, 0], [2, 1], [2, 2]], "-")] * 2,
        ([[0, 0], [0, 1]], ":"),
        ([[0, 0], [0, 1], [0, 2], [1, 2], [2, 2]], "-"),
    ]


def test_the_maze_shown_is_the_median_in_diversity_over_all_methods():
    spreads = {"a": {"low": 0, "high": 1, "median": 3}, "b": {"low": 1, "high": 9, "median": 0}}
    tables = {
        method: [row for name, spread in by_maze.items() for row in pool(name, ROUTES, spread)]
        for method, by_maze in spreads.items()
    }
    other = {"grid": ["SLE"], "budget": 2}
    for panel in route_panels(tables, {"low": other, "high": other, "median": MAZE}):
        assert [text.get_text() for text in panel.texts] == ["S", "G", "D", "E"]
