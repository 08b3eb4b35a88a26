"""Multi-turn methods through the whole trainer, with the tiny policy."""

import os

import pytest

import vpo_jax
from tests.support import finish, metrics_of, nearly, on_two_hosts, read_lines

SHARED = {"prompts_per_step": 2, "group_size": 4, "warm_start_steps": 40, "workers": 1, "mesh": "fsdp=1"}
AGENT = SHARED | {"task": "fileops", "method": "rlvp"}


def train(out, **settings):
    return vpo_jax.train(vpo_jax.TrainConfig(**{"steps": 2} | settings, out=out))


@pytest.mark.parametrize("method", ["vpr", "mc_pr"])
@pytest.mark.slow
def test_a_game_trains_and_logs_its_oracle(tmp_path, method):
    options = {"task": "tictactoe", "task_options": {"oracle_flip": 0.5}} | (
        {"value_rollouts": 2} if method == "mc_pr" else {}
    )
    lines = metrics_of(train(tmp_path, **SHARED, **options, method=method))
    assert lines[0]["grad_norm"] > 0 and lines[0]["logprob_gap"] < 1e-5
    assert 0 < lines[0]["oracle_disagreement"] < 1
    assert sum(share for name, share in lines[0].items() if name.startswith("stop/")) == pytest.approx(1)


@pytest.mark.slow
def test_rlvp_resumes_evaluates_and_reports_marked_transcripts(tmp_path):
    whole = metrics_of(train(tmp_path / "whole", **AGENT))
    train(tmp_path / "run", **AGENT, steps=1)
    assert metrics_of(train(tmp_path / "run", **AGENT)) == whole
    assert whole[0]["rollouts"] == 2 * 3 and whole[0]["no_gradient"] == 0  # The script's episodes are not counted.
    assert {"observation", "reply", "rewards", "violations"} == set(
        read_lines(tmp_path / "run/samples.jsonl")[0]["turns"][0]
    )

    found = vpo_jax.evaluate(vpo_jax.EvalConfig(run=tmp_path / "run", prompts=4, pool=6, mesh="fsdp=1", workers=1))
    broke = [any(turn["violations"] for turn in row.turns) for row in found.candidates]
    assert any(broke) and found.metrics["violation_free"] == pytest.approx(1 - sum(broke) / 24)
    always = [not any(broke[start : start + 6]) for start in range(0, 24, 6)]
    assert found.metrics["violation_free_all@6"] == pytest.approx(sum(always) / 4)
    assert vpo_jax.read_candidates(tmp_path / "run/eval/candidates.jsonl") == found.candidates
    vpo_jax.write_report([tmp_path / "run"], tmp_path / "page.html")
    assert "turn 1, writes" in (tmp_path / "page.html").read_text()


def test_penalties_alone_warn_and_annealing_ends_them(tmp_path, caplog):
    lines = metrics_of(train(tmp_path, **AGENT, outcome_reward=False, shaping_steps=1))
    assert "inaction trap" in caplog.text
    assert lines[0]["grad_norm"] > 0 and lines[1]["grad_norm"] == 0


@pytest.mark.slow
def test_a_growing_chat_on_two_hosts_equals_one_host(tmp_path):
    settings = AGENT | {"task_options": {"turns": 3}, "steps": 1}
    one = metrics_of(train(tmp_path / "one", **settings))
    flags = [f"--{name}={x}" for name, x in (settings | {"task_options": "turns=3", "mesh": "fsdp=2,tp=2"}).items()]
    for process in on_two_hosts("train", *flags, f"--out={tmp_path / 'two'}"):
        finish(process)
    assert metrics_of(tmp_path / "two") == nearly(one)
    assert sorted(os.listdir(tmp_path / "two" / "checkpoints")) == ["1", "starting_model"]
