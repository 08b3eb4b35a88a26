"""An environment's own objectives, through the study, the trainer, evaluation, diagnosis and the report."""

import dataclasses

import numpy as np
import pytest

import vpo_jax
from tests.support import metrics_of
from vpo_jax.zoo.studies import run

OBJECTIVES = ["fast", "cheap", "safe"]


@pytest.mark.slow
def test_the_study_trains_on_objectives_and_attempts_and_its_runs_are_diagnosed_and_reported(tmp_path, monkeypatch):
    study = run.find_study("courier")
    sets = study.arms["vpo"] | {"method": "vpo_pool", "candidates": 3, "k": 6, "credit": "unbiased"}
    arms = {"vpo_pool": study.arms["vpo_pool"], "vpo": study.arms["vpo"] | {"oracle_weight": 0.5}, "sets": sets}
    training = study.training | {"prompts_per_step": 2, "group_size": 4, "mesh": "fsdp=1", "workers": 1}
    quick = dataclasses.replace(study, warm_start_steps=40, steps=1, prompts=2, training=training, arms=arms)
    monkeypatch.setattr(run, "find_study", lambda _: quick)
    results = vpo_jax.run_study("courier", out=tmp_path)
    assert list(results["vpo"]) == list(study.metrics)

    for arm, attempts in ("vpo_pool", 1), ("vpo", 3), ("sets", 3):
        (line,) = metrics_of(tmp_path / arm)
        assert line["grad_norm"] > 0 and line["logprob_gap"] < 1e-5
        assert line["reward"] == pytest.approx(np.mean([line[f"reward/{name}"] for name in OBJECTIVES]))
        rows = vpo_jax.read_candidates(tmp_path / arm / "eval/candidates.jsonl")
        assert [row.candidate for row in rows] == list(range(attempts)) * (24 // attempts)
        assert list(vpo_jax.diagnose(rows).dimensions) == OBJECTIVES

    vpo_jax.write_report([tmp_path / "vpo"], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert all(text in page for text in ("attempt 3, turn 1, writes", "conflict most", "ordered_weighted_best@3"))
