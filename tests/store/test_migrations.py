"""What earlier releases wrote must keep opening. Never rewrite a folder of tests/stored: add one for a new format.

Each folder's next_steps.json holds the metrics that its own release gave when it resumed a copy, for steps 3 and 4.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vpo_jax
from tests.support import nearly
from vpo_jax.evaluation.plan import EvalPlan
from vpo_jax.store.migrations import upgrade_description

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir()))
def stored(request, tmp_path, monkeypatch):
    """A copy, as the working folder. A run names its starting model by a full path, for which "base" stands."""
    copy = shutil.copytree(STORED / request.param, tmp_path / "copy")
    for path in [*copy.glob("*/config.json"), *copy.glob("*/checkpoints/*/progress/metadata")]:
        path.write_text(path.read_text().replace(': "base"', f": {json.dumps(str(copy / 'base'))}"))
    monkeypatch.chdir(copy)


@pytest.mark.parametrize(("run", "rank"), [("full", 0), ("lora", 2)])
def test_a_stored_run_gives_its_logits_exports_and_goes_on(stored, run, rank):
    vpo_jax.export(run, "exported", mesh="fsdp=1")
    for folder in (run, "exported"):
        logits = vpo_jax.load_policy(folder, mesh="fsdp=1").logits([[5, 6, 7]])
        np.testing.assert_allclose(logits[0, -1, :8], json.loads(Path("logits.json").read_text())[run], atol=1e-4)

    before, settings = vpo_jax.read_metrics(run), json.loads(Path(run, "config.json").read_text())["config"]
    assert settings["lora_rank"] == rank
    vpo_jax.train(vpo_jax.TrainConfig(out=run, steps=3))
    assert json.loads(Path(run, "config.json").read_text())["kept"] == [2]  # Other runs may have started from it.
    vpo_jax.train(vpo_jax.TrainConfig(**settings | {"steps": 4}))  # Only step 4 shows the optimizer's stored state.
    lines, expected = vpo_jax.read_metrics(run), json.loads(Path("next_steps.json").read_text())[run]
    assert lines[:2] == before
    assert [{x: line[x] for x in own} for line, own in zip(lines[2:], expected, strict=True)] == nearly(expected)


def test_a_stored_runs_sets_keep_their_form(stored):
    description = json.loads(Path("full/config.json").read_text())
    description["config"] |= {"method": "sft"}
    settings = upgrade_description(description, "full")["config"]
    assert settings["closing_tags"] and settings["method_options"]["repeats"]
    assert EvalPlan.open(vpo_jax.EvalConfig(run="full", split="train"), inside_run=None).limits.closing_tags


def test_stored_tables_give_their_figures_and_a_report(stored):
    rows = vpo_jax.read_candidates("full/eval/candidates.jsonl")
    figures = json.loads(Path("full/eval/results.json").read_text())["metrics"]
    assert {name: vpo_jax.summarize(rows).metrics[name] for name in figures} == pytest.approx(figures)
    assert sum(row.selected for row in vpo_jax.read_candidates("full/search/best_of_n-oracle/candidates.jsonl")) == 4
    vpo_jax.write_report(["full", "lora"], "report.html")
    assert "best_of_n, oracle" in Path("report.html").read_text()
