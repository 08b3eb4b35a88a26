import re

import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.evaluation.evaluate import Evaluation
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.zoo.studies.maze_figure import maze_blocks
from vpo_jax.zoo.studies.page import write_study_page
from vpo_jax.zoo.studies.run import Findings

MAZE = {"grid": ["S.G", ".#.", "D.E"], "budget": 4}
ROUTES = ["RIGHT RIGHT DOWN DOWN", "<route>right right down down</route>", "DOWN DOWN RIGHT RIGHT", "DOWN", "pass"]


def pool(prompt_id, texts, spread=1.0):
    return [CandidateRow(prompt_id, i, 0, text, {"gold": i * spread}, i / 10, None) for i, text in enumerate(texts)]


def route_panels(tables, mazes):
    _, picture, *_ = maze_blocks(tables, mazes)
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


def page_of(tmp_path, tables, histories, **options):
    evaluations = {arm: Evaluation(**vars(summarize(rows)), candidates=rows) for arm, rows in tables.items()}
    results = {arm: {"best@1": own.metrics["best@1"], "idle_steps": 1.5} for arm, own in evaluations.items()}
    found = Findings("Maze", ["Warm start: <1,500 steps."], results, evaluations, histories)
    write_study_page(tmp_path / "report.html", found, curves=["diversity", "reward"], **options)
    return (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_page_holds_the_description_the_table_and_the_figures(tmp_path):
    methods = ["base", *(f"method_{i}" for i in range(6))]
    tables = {method: pool("p", ["pass"] * 5 if method == "base" else ROUTES) for method in methods}
    histories = {"base": [{"step": 1, "reward": None}], "method_0": [{"step": 1, "diversity": 1.0, "reward": 0.5}]}
    page = page_of(tmp_path, tables, histories, pictures=list(maze_blocks(tables, {"p": MAZE})))
    assert "<p>Warm start: &lt;1,500 steps.</p>" in page
    assert page.count("<td>0.200</td><td>1.500</td>") == len(methods)
    assert page.count('src="data:image/png;base64,') == 3


def test_results_have_intervals_and_are_paired_with_grpo(tmp_path):
    def rows(*scores):
        return [CandidateRow(str(i), 0, 0, "", {"gold": score}, score, None) for i, score in enumerate(scores)]

    tables = {"base": rows(0, 0.25), "grpo": rows(0.25, 0.5), "vpo": rows(0.75, 1)}
    page = page_of(tmp_path, tables, {"vpo": [{"step": step, "reward": 1} for step in (1, 2)]})
    text = re.sub(r"(<[^>]*>|\s)+", " ", page)
    assert "vpo 0.875 (0.750 to 1.000) 1.500" in text
    assert "minus grpo best@1 base -0.250 (-0.250 to -0.250) vpo +0.500 (+0.500 to +0.500)" in text
    assert "not drawn: reward (1)" in text and "<img" not in page
