import dataclasses

import pytest

import vpo_jax
from tests.support import plan_of, read_lines
from vpo_jax.zoo.studies import vprm

METRICS = ["accuracy", "macro_f1", "coherence", "coherent_accuracy", "label_accuracy"]


def check(method, task, **options):
    plan_of(method=method, task=task, task_options=options)


def test_the_methods_name_and_the_rewards_must_agree(caplog):
    with pytest.raises(vpo_jax.UserError, match="'maze' has none"):
        check("vprm", "maze")
    with pytest.raises(vpo_jax.UserError, match="Use --method=grpo for that baseline"):
        check("vprm", "rob", rewards="verdict")
    check("vprm", "rob")
    check("grpo", "rob", rewards="verdict")
    assert not caplog.text
    check("grpo", "rob")
    assert "grpo is vprm" in caplog.text


@pytest.mark.slow
def test_the_study_trains_each_arm_on_its_own_rewards(tmp_path, monkeypatch):
    quick = {"warm_start_steps": 0, "steps": 1, "prompts": 8, "pool": 8}  # so that few shapes are compiled
    monkeypatch.setattr(vprm, "VPRM", dataclasses.replace(vprm.VPRM, **quick))
    results = vpo_jax.run_study("vprm", out=tmp_path)
    assert list(results) == ["base", "sft", "grpo", "names_only", "vprm"]
    for figures in results.values():
        assert list(figures) == METRICS
        assert 0 <= figures["coherent_accuracy"] <= min(figures["accuracy"], figures["coherence"]) <= 1
    first = {arm: read_lines(tmp_path / arm / "metrics.jsonl")[0] for arm in list(results)[1:]}
    rewarded = {arm: {x[7:].partition("_")[0] for x in line if x.startswith("reward/")} for arm, line in first.items()}
    assert rewarded["grpo"] == {"verdict"} and rewarded["names_only"] == {"name", "verdict"}
    assert rewarded["vprm"] == {"name", "label", "verdict"}
    assert not rewarded["sft"] and first["sft"]["grad_norm"] > 0  # Its demonstrations are not scored.
    assert "synthetic report" in (tmp_path / "report.html").read_text()
