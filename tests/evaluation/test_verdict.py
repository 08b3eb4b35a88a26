import json
import re

import numpy as np
import pytest
from markdown_it import MarkdownIt
from scipy import stats

from tests.evaluation.test_report import make_run, report, table_rows
from vpo_jax import UserError
from vpo_jax.evaluation import verdict
from vpo_jax.evaluation.candidates import CandidateRow, write_candidates
from vpo_jax.evaluation.page import Table
from vpo_jax.evaluation.verdict import Row, Verdict, call, difference, margin
from vpo_jax.evaluation.verdict_page import latex, markdown, sections_of, write_verdict
from vpo_jax.files import write_json


def row_of(values, **own):
    """From `[seeds, problems]`."""
    seeds = [verdict.Tested({"x": line.mean()}, {}, {"x": dict(enumerate(line))}, **own) for line in np.array(values)]
    return Row(dict(enumerate(seeds)))


@pytest.mark.parametrize("seeds", [3, 5])
@pytest.mark.parametrize(
    ("of_seed", "of_problem"),
    [(0, 0), (0.5, 0), (0, 1), (0.15, 0.5), (0.2, 2)],  # how far a method's luck goes with each, beside noise of 1
)
def test_without_a_true_difference_the_interval_leaves_out_0_about_once_in_20(seeds, of_seed, of_problem):
    rng, calls = np.random.default_rng(0), []
    for _ in range(1500):
        luck = of_seed * rng.normal(size=(2, seeds, 1)) + of_problem * rng.normal(size=(2, 1, 40))
        own, other = 3 * rng.normal(size=40) + luck + rng.normal(size=(2, seeds, 40))
        calls.append(call(difference(row_of(own), row_of(other)), "x"))
    assert 0.03 < 1 - calls.count("level") / len(calls) < 0.065


def test_with_one_seed_or_no_problems_the_interval_is_students():
    values = np.random.default_rng(0).normal(size=7)
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert margin(values[None]) == margin(values[:, None]) == pytest.approx((high - low) / 2)
    assert margin(values[:1, None]) is None


def test_what_problems_and_seeds_share_cancels_and_the_problems_alone_can_make_a_difference_level():
    rng = np.random.default_rng(0)
    shared = rng.normal(size=(3, 1)) + rng.normal(size=30) + 0.01 * rng.normal(size=(3, 3, 30))
    uneven = shared[2] + 0.1 + np.resize([1, -1], 30)
    rows = {"a": row_of(shared[0]), "b": row_of(shared[1] + 0.1), "c": row_of(uneven), "d": row_of(shared[0] - 1)}
    found = Verdict(rows | {"other task": rows["a"]._replace(subject=1)}, ["x"], "x")
    assert [call(found.differences[name, "a"], "x") for name in "bcd"] == ["higher", "level", "lower"]
    assert found.figures["a"].intervals["x"][1] > found.figures["b"].metrics["x"] and len(found.differences) == 6


def test_rows_with_other_seeds_are_subtracted_whole_and_keep_the_luck_of_their_seeds():
    base = np.random.default_rng(0).normal(size=30)
    gain = difference(row_of(base + np.array([[0.1], [-0.1], [-0.12]])), row_of([base]))
    assert gain.metrics["x"] == pytest.approx(-0.04) and call(gain, "x") == "level"


def test_users_text_stays_text_in_markdown_and_latex():
    names = ["a|b", "<i>x</i> *y* _z_ `c` [d](e) &amp; \\", "vpo_pool"]
    table = Table(["method", "best@1"], [[name, "-0.5 (-1 to +1)"] for name in names])
    cells = [x for x in MarkdownIt().enable("table").parse(markdown(table)) if x.type == "inline"][2::2]
    assert [[(x.type, x.content) for x in cell.children] for cell in cells] == [[("text", name)] for name in names]
    assert latex(Table(["m", "50%"], [[r"[\input{a_b} $&#", "-1"]])).splitlines() == [
        r"\begin{tabular}{lr}",
        r"m & 50\% \\",
        r"\hline",
        r"{[}\textbackslash{}input\{a\_b\} \$\&\# & \textminus{}1 \\",
        r"\end{tabular}",
    ]


@pytest.mark.parametrize("name", ["results.json", "report.html", "table.md", "table.tex"])
def test_a_verdict_replaces_only_its_own_files_and_keeps_times_out_of_its_json(tmp_path, name):
    history = [{"step": n, "reward": n, "sampled_tokens": 10 * n, "step_seconds": 2.0} for n in (1, 2)]
    found = Verdict({"a": row_of([[0.0, 1.0], [1.0, 1.0]], history=history)._replace(tuning=[history])}, ["x"], "x")
    for _ in range(2):
        write_verdict(tmp_path, found, {}, "title", sections_of(found, ()))
    assert "| a | 20 | 4 | 60 | 12 |" in (tmp_path / "table.md").read_text()
    assert "seconds" not in (tmp_path / "results.json").read_text()
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match="another --out"):
        write_verdict(tmp_path, found, {}, "title", {})
    assert json.loads((tmp_path / name).read_text()) == {"mine": 1}


def test_a_report_groups_the_runs_that_differ_only_in_their_seed(tmp_path):
    def run(name, seed, gain, temperature=1.0, step=2, **config):
        lines = [{"step": step, "reward": step * gain + seed} for step in (1, 2)]
        folder = make_run(tmp_path / f"{name}-{seed}", lines, seed=seed, out=f"{name}-{seed}", **config)
        scores = np.arange(8) / 10 + gain + np.random.default_rng([seed, len(name)]).normal(0, 0.01, 8)
        rows = [CandidateRow(str(i), 0, 0, "", {"a": x}, x, None, problem=f"p{i}") for i, x in enumerate(scores)]
        write_candidates(rows, folder / "eval/candidates.jsonl")
        label = {"format": 1, "task": "maze", "data": None, "temperature": temperature, "seed": seed, "metrics": {}}
        write_json(folder / "eval/results.json", label | {"step": step})
        return folder

    gains = {"grpo": 0, "vpo": 0.2, "maxrl": 0}
    runs = [run(name, seed, gain, method=name) for name, gain in gains.items() for seed in range(3)]
    page = report(
        tmp_path, *runs, run("vpo", 3, 9, temperature=0.5, method="vpo"), run("vpo", 4, 9, step=1, method="vpo")
    )
    results, paired = (table_rows(x) for x in re.search(r"<h2>Results(.*)<h2>Paired(.*?)<h2>", page, re.S).groups())
    assert list(results) == ["method", "grpo-*", "vpo-*", "maxrl-*"] and results["vpo-*"][0] == "3"
    assert re.fullmatch(r"\+0\.\d+ \(\+0\.1\d+ to \+0\.2\d+\) higher", paired["vpo-* − grpo-*"][0])
    assert paired["maxrl-* − grpo-*"][0].endswith("level")
    assert (
        "Seed 3 of vpo-* was measured otherwise" in page
        and "Seed 4 of vpo-* was measured at step 1" in page
        and "<img" in page
    )
