import numpy as np

from vpo_jax.evaluation.candidates import CandidateRow
from vpo_jax.studies.page import results_blocks, study_figure, write_study_page

MAZE = {"grid": ["S.G", ".#.", "D.E"], "budget": 4}
ROUTES = ["RIGHT RIGHT DOWN DOWN", "<route>right right down down</route>", "DOWN DOWN RIGHT RIGHT", "DOWN", "pass"]


def pool(prompt_id, texts, spread=1.0):
    return [CandidateRow(prompt_id, i, 0, text, {"gold": i * spread}, i / 10, None) for i, text in enumerate(texts)]


def route_panels(figure):
    return figure.subfigs[1].axes


def test_each_route_is_drawn_through_its_cells_and_counted():
    (panel,) = route_panels(study_figure({"vpo": pool("p", ROUTES)}, {"p": MAZE}))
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
    for panel in route_panels(study_figure(tables, {"low": other, "high": other, "median": MAZE})):
        assert [text.get_text() for text in panel.texts] == ["S", "G", "D", "E"]


def test_the_page_holds_the_description_the_table_and_the_figures(tmp_path):
    methods = ["base", *(f"method_{i}" for i in range(6))]
    write_study_page(
        tmp_path / "report.html",
        title="Maze",
        description=["Warm start: <1,500 steps."],
        tables={method: pool("p", ["pass"] if method == "base" else ROUTES) for method in methods},
        results={method: {"best@1": 0.25, "diversity": 1.5} for method in methods},
        histories={"base": [{"step": 1, "reward": None}], "method_0": [{"step": 1, "diversity": 1.0, "reward": 0.5}]},
        mazes={"p": MAZE},
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<p>Warm start: &lt;1,500 steps.</p>" in page
    assert page.count("<td>0.250</td><td>1.500</td>") == len(methods)
    assert page.count('src="data:image/png;base64,') == 3


def test_results_have_intervals_and_are_paired_with_grpo():
    def rows(*scores):
        return [CandidateRow(str(i), 0, 0, "", {"gold": score}, score, None) for i, score in enumerate(scores)]

    tables = {"base": rows(0, 0.25), "grpo": rows(0.25, 0.5), "vpo": rows(0.75, 1)}
    results = {arm: {"best@1": (a.score + b.score) / 2, "idle_steps": 0.5} for arm, (a, b) in tables.items()}
    means, _, gains, _ = results_blocks(results, tables)
    assert means.rows[2] == ["vpo", "0.875 (0.750 to 1.000)", "0.500"]
    assert gains.heading == ["minus grpo", "best@1"]
    assert gains.rows == [["base", "-0.250 (-0.250 to -0.250)"], ["vpo", "+0.500 (+0.500 to +0.500)"]]
