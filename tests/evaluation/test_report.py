import dataclasses
import errno
import html
import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support import plan_of
from vpo_jax import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, read_candidates, write_candidates
from vpo_jax.evaluation.curves import over_evaluations
from vpo_jax.evaluation.report import write_report
from vpo_jax.evaluation.runs import read_runs
from vpo_jax.files import write_json
from vpo_jax.store.description import describe, read_description

MARKUP = r"<i id='x'>$\nosuch$ & {{ 7 * 7 }}"


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def make_run(folder, lines=(), **config):
    folder.mkdir(parents=True)
    document = {"format": 1, "config": {"task": "maze", "seed": 0, **config}, "versions": {"jax": "1"}}
    (folder / "config.json").write_text(json.dumps(document))
    write_lines(folder / "metrics.jsonl", lines)
    return folder


def make_table(folder, prompt="p", names=("gold", "diamond"), text="UP"):
    rewards = [dict(zip(names, vector, strict=False)) for vector in [(1.0, 0.0, 1.0), (0.0, 0.5, 0.0)]]
    rows = [CandidateRow(prompt, i, 0, text, vector, 0.5 / (i + 1), None) for i, vector in enumerate(rewards)]
    write_candidates(rows, folder / "candidates.jsonl")
    return folder


def report(tmp_path, *runs):
    write_report(runs, tmp_path / "out" / "report.html")
    return (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


def table_rows(page):
    rows = [re.findall(r"<t[hd][^>]*>(.*?)</t[hd]>", row) for row in re.findall("<tr>.*", page)]
    return {label: cells for label, *cells in rows}


def test_runs_and_an_evaluation_are_compared_on_one_self_contained_page(tmp_path):
    lines = [{"step": 1, "reward": 0.5, "kl": None}, {"step": 2, "reward": 0.6, "reward/gold": 1, "eval/best@1": 0.2}]
    first = make_run(tmp_path / "a", lines, method="grpo", loss={"clip": 0.2})
    second = make_run(tmp_path / "b", [{"step": 1, "reward": None}], method="sft", loss={"clip": 0.3})
    make_table(first / "eval", names=("gold", "diamond", "shiny"))
    write_lines(first / "samples.jsonl", [{"step": 1, "prompt": "S E", "completion": "LEFT", "rewards": [[1 / 3]]}])
    page = report(tmp_path, first, second, make_table(tmp_path / "untrained", text="DOWN"))

    rows = table_rows(page)
    assert (rows["method"], rows["loss.clip"]) == (["grpo", "sft", "–"], ["0.2", "0.3", "–"])
    assert "seed" not in rows
    assert (rows["best@1"], rows["best@2"], rows["reward/shiny"]) == (["0.375"] * 2, ["0.500"] * 2, ["0.500", "–"])
    assert re.findall(r'(?:src|href)="(.{15})', page) == ["data:image/png;"] * 6
    assert "conflict most: diamond and gold" in page
    assert all(text in page for text in ("S E", "LEFT", "[[0.333]]", "DOWN", f"vpo eval --run={second}"))
    assert "different problems" not in page


def test_sets_are_shown_in_their_order_beside_single_answers(tmp_path):
    def evaluation(name, size):
        scores = enumerate([1.0, 0.0, 0.0, 0.0])
        rows = [CandidateRow("p", *divmod(i, size), "", {"gold": x}, x, None, tokens=2.0) for i, x in scores]
        write_candidates(rows, tmp_path / name / "candidates.jsonl")
        return tmp_path / name

    singles, sets = evaluation("singles", 1), evaluation("sets", 2)
    page = report(tmp_path, singles, sets)
    assert table_rows(page)["ordered_best@1"] == ["0.250", "0.500"] and "own_best" not in page
    assert "takes whole replies" in page and "ordered_best" not in report(tmp_path, singles)


def test_text_from_users_and_models_stays_text(tmp_path):
    run = make_run(tmp_path / MARKUP, [{"step": 1, f"reward/{MARKUP}": 1}], model=MARKUP)
    make_table(run / "eval", prompt=MARKUP, names=(MARKUP, "b"))
    write_lines(run / "samples.jsonl", [{"step": 1, "prompt": MARKUP, "completion": f"</pre>{MARKUP}\ud83d"}])
    page = report(tmp_path, run)
    assert "<i " not in page
    assert f"</pre>{MARKUP}?" in html.unescape(page)


def test_a_run_that_has_just_begun_says_what_is_missing(tmp_path):
    page = html.unescape(report(tmp_path, make_run(tmp_path / "new run")))
    assert f"vpo eval --run='{tmp_path}/new run'" in page
    assert "has logged no step yet" in page
    assert "<img" not in page


def test_evaluations_that_do_not_compare_are_pointed_out(tmp_path):
    page = report(tmp_path, make_table(tmp_path / "a", "p", ["right"]), make_table(tmp_path / "b", "q", ["right"]))
    assert "different problems" in page
    assert "no Pareto scatter" in page


def test_results_serve_without_their_table(tmp_path):
    results = {"format": 1, "model": "m", "metrics": {"best@1": 0.25}, "intervals": {"best@1": [0.2, 0.3]}}
    (tmp_path / "results.json").write_text(json.dumps(results))
    assert table_rows(report(tmp_path, tmp_path))["best@1"] == ["0.250 (0.200 to 0.300)"]


def test_only_the_last_line_of_a_log_may_be_torn(tmp_path):
    log = make_run(tmp_path / "a") / "metrics.jsonl"
    log.write_bytes(b'{"step": 1, "loss": 5}\n{"step": 1, "loss": 2}\n{"step": 2, "reward/\xc3')
    assert read_runs([log.parent])["a"].history == [{"step": 1, "loss": 2}]
    log.write_bytes(log.read_bytes() + b'\n{"step": 3}\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 3"):
        read_runs([log.parent])


def test_folders_of_the_same_name_are_told_apart(tmp_path):
    folders = [make_run(tmp_path / name) for name in ("vpo/seed0", "grpo/seed0", "grpo/seed1")]
    assert list(read_runs([*folders, f"{folders[0]}/"])) == ["vpo/seed0", "grpo/seed0", "seed1"]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "holds no run"),
        ('{"model_type": "llama"}', "holds no run"),
        ('{"format": 99}', "format 99.*Upgrade"),
        ('{"format": 1, "config": 3}', "config.json: field 'config'"),
        ("{", "config.json is not valid JSON"),
    ],
)
def test_a_folder_that_is_no_run_is_refused_and_nothing_is_written(tmp_path, config, message):
    if config:
        (tmp_path / "config.json").write_text(config)
    with pytest.raises(UserError, match=message):
        report(tmp_path, tmp_path)
    assert not (tmp_path / "out").exists()


def test_bad_arguments_are_refused(tmp_path):
    run = make_run(tmp_path / "a")
    for runs, out, message in [
        ([], "r.html", "at least one run"),
        ([tmp_path / "missing"], "r.html", "is not a folder"),
        ([run], "a/metrics.jsonl", "one HTML file"),
        ([run], "a/config.json/r.html", "Cannot write"),
    ]:
        with pytest.raises(UserError, match=message):
            write_report(runs, tmp_path / out)


def make_search(folder, stop="public", problems=(0, 1), **metrics):
    make_table(folder)
    metrics = {"solved@1": 0.25, "solved@2": 0.5, "tokens@1": 9, "tokens@2": 16} | metrics
    results = {"search": {"strategy": MARKUP, "stop": stop}, "problems": problems, "metrics": metrics}
    (folder / "results.json").write_text(json.dumps(results))
    return folder


def test_searches_share_one_plot_and_get_no_best_at_k(tmp_path):
    run = make_run(tmp_path / "run")
    make_search(run / "search" / "inside", stop="oracle")
    page = report(tmp_path, run, make_search(tmp_path / "apart", **{"solved@2": 0.75}))
    rows = table_rows(page)
    assert rows["solved@2"] == ["0.500", "0.750"] and "best@1" not in rows
    assert page.count("<img") == 1 and "a ceiling: run/inside" in page and "<i " not in page
    assert "different problems" not in page
    assert "different problems" in report(tmp_path, run, make_search(tmp_path / "other", problems=(0, 2)))
    with pytest.raises(UserError, match="Run `vpo search` again"):
        report(tmp_path, make_search(tmp_path / "torn", **{"solved@4": 1}))


def make_evaluation(folder, scores, **label):
    rows = [CandidateRow(str(i), 0, 0, "", {"right": x}, x, x == 1, selected=True) for i, x in enumerate(scores)]
    write_candidates(rows, folder / "candidates.jsonl")
    stored = {"format": 1, "model": "m", "task": "maze", "task_options": None, "data": None, "metrics": {}} | label
    (folder / "results.json").write_text(json.dumps({name: x for name, x in stored.items() if x is not ...}))
    return folder


def test_runs_are_paired_with_the_first_on_the_prompts_that_they_share(tmp_path):
    first = make_evaluation(tmp_path / "first", [0.0, 0.5, 1.0], task_options={"size": "7"}, data="test.jsonl")
    run = make_run(tmp_path / MARKUP, task_options={"size": 7}, data="train.jsonl", eval_data="test.jsonl")
    make_evaluation(run / "eval", [0.25, 0.75], task_options=..., data=...)  # as training leaves it
    page = report(tmp_path, first, run)
    rows = table_rows(page)
    assert html.unescape(*rows["difference (95% interval)"]) == f"{MARKUP} − first" and "<i " not in page
    assert rows["best@1"] == ["+0.250 (+0.250 to +0.250)"]
    assert "paired by the positions" in page and "on the 2 that they share" in page and "not paired" not in page


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        ({"task": "sudoku"}, "task is 'sudoku' against 'maze'"),
        ({"task_options": {"size": "7"}}, "task_options is {'size': '7'} against None"),
        ({"data": "other.jsonl"}, "data is 'other.jsonl' against None"),
        ({"split": "train"}, "split is 'train' against 'test'"),
        ({"model": "tiny"}, "a tiny policy gets the small form"),
        ({"task": None}, "equal ids need not be equal problems"),
        ({"task_options": ..., "data": ...}, "equal ids need not be equal problems"),
    ],
)
def test_equal_ids_of_other_problems_are_not_paired(tmp_path, label, reason):
    runs = make_evaluation(tmp_path / "a", [0.0, 1.0]), make_evaluation(tmp_path / "b", [1.0, 1.0], **label)
    page = html.unescape(report(tmp_path, *runs))
    assert re.search(f"b is not paired with a: .*{re.escape(reason)}", page)
    assert "Paired differences" not in page


def test_each_kind_of_problem_gets_its_own_baseline(tmp_path):
    run = make_run(tmp_path / "small run")
    (make_evaluation(run / "eval", [1.0]).with_name("model")).mkdir()
    (run / "model" / "vpo_jax.json").write_text("{}")
    others = [make_evaluation(tmp_path / name, [0.0], model=name) for name in ("large", "tiny", "larger")]
    rows = table_rows(report(tmp_path, *others, run))
    assert rows["difference (95% interval)"] == ["larger − large", "small run − tiny"]


def test_searches_on_the_same_problems_are_paired_by_what_they_return(tmp_path):
    def search(name, scores, budget):
        metrics = {f"solved@{budget}": 0.5, f"tokens@{budget}": 9}
        return make_evaluation(tmp_path / name, scores, search={}, problems=[0, 1, 2, 3], metrics=metrics)

    rows = table_rows(report(tmp_path, search("a", [1.0, 0.0, 0.0], 4), search("b", [1.0, 1.0, 0.0, 1.0], 8)))
    assert rows["b − a"] == ["8 and 4", "+0.500 (+0.000 to +1.000)"]


def test_a_run_of_format_2_opens_beside_one_of_format_1(tmp_path):
    old = make_run(tmp_path / "old", [{"step": 2, "eval/best@1": 0.5, "variance/oracle": 0.0}], method="grpo")
    lines = [{"step": step, "reward": None, "learning_rate": None, "loss": 1 / step, "rollouts": 8} for step in (1, 2)]
    new = make_run(tmp_path / "new", [lines[0] | {"eval/best@1": 0.3}, lines[1] | {"eval/best@1": 0.6}])
    config = {"task": "maze", "seed": 0, "method": "/a/b.py:c", "method_options": {"power": 2}, "loss": None}
    (new / "config.json").write_text(json.dumps({"format": 2, "config": config}))
    logged = [
        {"step": n, "metrics": {"best@1": x}, "intervals": {"best@1": [0.1, 0.7]}} for n, x in [(0, 0.2), (2, 0.6)]
    ]
    write_lines(new / "evaluations.jsonl", logged)
    write_lines(new / "samples.jsonl", [{"step": 1, "prompt": "S E", "completion": "LEFT", "rewards": None}])
    for step in (10, 2):
        make_evaluation(new / f"eval-step-{step}", [0.5], step=step)

    curve = over_evaluations(read_runs([new])["new"].progress, "best@1")
    np.testing.assert_array_equal(curve, [[0, 1, 2], [0.2, 0.3, 0.6], [0.1, np.nan, 0.1], [0.7, np.nan, 0.7]])
    page = report(tmp_path, old, new)
    rows = table_rows(page)
    assert (rows["method"], rows["method_options.power"]) == (["grpo", "/a/b.py:c"], ["–", "2"]) and "loss" not in rows
    assert (rows["mean (95% interval)"], rows["training step"]) == (
        ["new/eval-step-2", "new/eval-step-10"],
        ["2", "10"],
    )
    assert "Constant, and so not drawn: rollouts (8)." in page and "completion, not scored" in page
    assert "no interval was stored: old, new." in page
    assert re.findall(r"(\w+) is of format 1.*signals counted as objectives", page) == ["old"]

    write_lines(new / "evaluations.jsonl", [{"step": 0, "metrics": {"best@1": "high"}}])
    with pytest.raises(UserError, match=r"evaluations\.jsonl, step 0: 'metrics' must hold numbers"):
        read_runs([new])


def test_signals_get_no_scatter_and_no_weighted_curve(tmp_path):
    rewards = [{"success": 1.0, "violations": 0.0}, {"success": 0.0, "violations": 3.0}]
    rows = [CandidateRow("p", i, 0, "", x, x["success"], None, signals=("violations",)) for i, x in enumerate(rewards)]
    write_candidates(rows, tmp_path / "a" / "candidates.jsonl")
    page = report(tmp_path, tmp_path / "a")
    assert page.count("<img") == 1 and "no Pareto scatter" in page and "Weighted best@k is not drawn" in page
    assert table_rows(page)["reward/violations"] == ["1.500"]


def with_problems(folder, problems):
    rows = read_candidates(folder / "candidates.jsonl")
    marked = [dataclasses.replace(row, problem=x) for row, x in zip(rows, problems, strict=True)]
    write_candidates(marked, folder / "candidates.jsonl")
    return folder


def test_each_difference_is_named_and_only_equal_problems_are_paired_wherever_they_stand(tmp_path):
    first = make_evaluation(tmp_path / "a", [0.0, 0.5, 0.25, 1.0], top_k=0, seed=0, data="x", data_checksum="old")
    run = make_run(tmp_path / "b")
    make_evaluation(run / "eval", [1.0, 0.25, 0.75, 0.5], top_k=5, seed=0, data="y", data_checksum="new")
    with_problems(first, "pqqr"), with_problems(run / "eval", "spqq")
    page = html.unescape(report(tmp_path, first, run))
    assert "data is 'y' against 'x'; the content of the test data differs; top_k is 5 against 0." in page
    assert table_rows(page)["best@1"] == ["+0.250 (+0.250 to +0.250)"] and "on the 3 that they share" in page
    assert "by the positions" not in page and table_rows(page)["top_k"] == ["0", "5"]
    with_problems(run / "eval", "stuv")
    page = report(tmp_path, first, run)
    assert "since their records differ" in page and "top_k is 5 against 0" in page and "Paired diff" not in page


def test_failures_are_counted_for_evaluations_searches_and_training(tmp_path):
    lines = [{"step": n, "rollouts": 8, "truncated": 0.0, "verifier_failures": n / 8, "unscored": 0.25} for n in (1, 2)]
    run = make_run(tmp_path / "run", [lines[0], lines[1] | {"eval/unscored": 0.125}])
    make_evaluation(run / "eval", [1.0], replies={"sampled": 80, "truncated": 74, "failed": 3, "unscored": 2})
    search = {"search": {}, "metrics": {"solved@1": 0.5, "tokens@1": 9}}
    make_evaluation(
        run / "search/s", [1.0], **search, replies={"sampled": 9, "truncated": 0, "failed": 1, "unscored": 4}
    )
    page = report(tmp_path, run)
    assert re.findall(r"broke the verifier</th><td>(\d+)", page) == ["3", "1", "3"]
    assert re.findall(r"went unscored</th><td>(\d+)", page) == ["2", "4", "4"]
    assert "74 of 80 replies (92.5%) hit the token limit" in page and "went unscored: 12.5% at step 2" in page


def test_secrets_that_an_earlier_release_stored_are_not_shown(tmp_path):
    options = {"api_key": "hunter2", "size": 7}
    run = make_run(
        tmp_path / "a", task_options=options, method_options=options, mixture={"p": {"task_options": options}}
    )
    other = make_evaluation(tmp_path / "b", [1.0], task_options=options | {"size": 9})
    make_evaluation(run / "eval" / "p", [1.0], task_options=options)
    page = report(tmp_path, run, other)
    assert "hunter2" not in page and "task_options.api_key" in page and "is not paired" in page


def test_a_report_replaces_only_a_report_and_only_with_a_whole_one(tmp_path, monkeypatch):
    run, out = make_run(tmp_path / "a"), tmp_path / "out" / "report.html"
    released = (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\'; img-src data:; '
        "style-src 'unsafe-inline'\">\n<title>Run b</title>"
    )
    out.parent.mkdir()
    out.write_text(mine := "<!doctype html>\n<p>My notes")
    with pytest.raises(UserError, match="no page that vpo_jax wrote"):
        report(tmp_path, tmp_path / "not even read")
    assert out.read_text() == mine
    out.write_text(released)
    assert "Run a" in (page := report(tmp_path, run))

    def fill_the_disk(path, content):
        path.write_text("the start")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill_the_disk)
    with pytest.raises(UserError, match=r"report\.html: No space left on device\. Free"):
        report(tmp_path, run)
    assert [path.read_text() for path in out.parent.iterdir()] == [page]


@pytest.mark.parametrize("stored", ["format-1", "format-2"])
def test_an_old_run_differs_from_todays_of_the_same_settings_only_in_what_was_changed(tmp_path, stored):
    old = Path(__file__).parents[1] / "stored" / stored / "full"
    description = read_description(old)
    settings = {name: x for name, x in description["config"].items() if name != "method_options"}
    options = {"k": description["config"]["method_options"]["k"], "alpha": 2.0}
    plan = plan_of(TrainConfig(**settings, method_options=options), context=8192).plan
    today = describe(plan.settings(), prompting=description["prompting"], checksums={}, code={})
    write_json(tmp_path / "new/config.json", today | {"versions": description["versions"]})
    page = report(tmp_path, old, tmp_path / "new")
    assert table_rows(re.search("differs in.*?</table>", page, re.S)[0]) == {"method_options.alpha": ["1.0", "2.0"]}
