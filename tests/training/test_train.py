import dataclasses
import json
import os
import shutil
from collections import Counter

import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import metrics_of, read_lines
from vpo_jax import EvalConfig, SearchConfig, UserError
from vpo_jax.cli.main import main
from vpo_jax.rollouts.collector import Collector
from vpo_jax.store.checkpoints import check_location
from vpo_jax.training import update
from vpo_jax.zoo.tasks.vpo.maze import Maze

IDS = np.arange(12).reshape(1, 12)
RECORDS = [{"prompt": Maze(small=True).prompt(maze)} for maze in Maze(small=True).records("test")[:4]]


@pytest.fixture
def own(run):
    """Trains on a reward function of the answer."""

    def train(reward, name="run", **settings):
        task = vpo_jax.task(dimensions=["a"])(lambda record, answer: reward(answer))
        return run(name, task=task, task_options=None, data=RECORDS, **settings)

    return train


def test_a_run_records_what_it_did(run, capsys):
    folder = run(method="vpo", max_new_tokens=None, steps=3, eval_every=2, eval_prompts=4, eval_pool=24)
    lines = read_lines(folder / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    wanted = "loss reward grad_norm step_seconds reward/gold diversity entropy kl truncated unparsed no_gradient"
    assert all(isinstance(line[name], float) for line in lines for name in wanted.split())
    assert lines[0]["logprob_gap"] < 1e-5 and lines[0]["kl"] < 1e-9 < lines[2]["kl"] and lines[0]["grad_norm"] > 0
    assert "The checkpoint with the highest best@24 is" in capsys.readouterr().err
    assert ["eval/best@24" in line for line in lines] == [False, True, False]
    assert len(vpo_jax.read_candidates(folder / "eval" / "candidates.jsonl")) == 4 * 24
    described = json.loads((folder / "config.json").read_text())
    assert described["config"]["candidates"] == 3 and described["versions"]["jax"] == jax.__version__
    assert np.shape(read_lines(folder / "samples.jsonl")[0]["rewards"]) == (3, 4)
    assert b"reward/gold" in next((folder / "tensorboard").iterdir()).read_bytes()


def test_rollouts_repeat_under_one_seed_and_differ_across_steps_and_seeds(run):
    one_maze = {"task_options": {"train_size": 1}, "learning_rate": 1e-12}
    first, again, other = (metrics_of(run(str(i), seed=seed, **one_maze)) for i, seed in enumerate([0, 0, 1]))
    assert first == again
    assert len({first[0]["entropy"], first[1]["entropy"], other[0]["entropy"]}) == 3


def test_each_record_is_seen_once_an_epoch(run, monkeypatch):
    seen, sample = [], Collector.sample

    def noting(self, problems, *rest):
        seen.extend(problem.index for problem in problems)
        return sample(self, problems, *rest)

    monkeypatch.setattr(Collector, "sample", noting)
    run(steps=5)
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]


def test_each_function_compiles_once_for_a_bucket(run, monkeypatch):
    compiled, shapes, gradient = Counter(), set(), update.gradient

    def noting(policy, reference, batch, *rest, packed, **options):
        shapes.add((batch.prompts.tokens.shape, packed))
        return gradient(policy, reference, batch, *rest, packed=packed, **options)

    def listen(event, _, **details):
        compiled[details.get("fun_name")] += event.endswith("jaxpr_to_mlir_module_duration")

    monkeypatch.setattr(update, "gradient", noting)
    unseen = {"remat": "layer", "weight_decay": 0.0123}  # No other test has compiled a program with these.
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        run(**unseen, steps=10, warmup_steps=10, eval_every=5, eval_prompts=4, eval_pool=8, eval_temperature=1.0)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert compiled["jit(gradient)"] == len(shapes) <= 2
    assert compiled["jit(apply)"] == compiled["jit(prefill)"] == compiled["jit(estimate)"] == 1
    assert 1 <= compiled["jit(decode)"] <= 4


def test_an_outage_or_none_leaves_the_baseline_and_is_counted(own):
    def flaky(answer):
        if answer.startswith("DOWN DOWN DOWN"):
            raise ConnectionError("boom")
        return None if answer.startswith("RIGHT RIGHT RIGHT") else 0.35

    lines = metrics_of(own(flaky, kl_coef=0.0, steps=3))
    assert sum(line["unscored"] for line in lines) > 0
    assert all(line["reward"] == pytest.approx(0.35) and line["no_gradient"] == 1 for line in lines)


def test_a_verifier_that_mostly_crashes_stops_the_run_and_is_shown(own):
    with pytest.raises(UserError, match=r"(?s)failed on 32 of 32.*ZeroDivisionError"):
        own(lambda answer: 1 / 0)


def test_a_reward_under_the_floor_says_how_to_set_one(own):
    with pytest.raises(UserError, match="under its floor of 0"):
        own(lambda answer: -1.0)


@pytest.mark.parametrize("reward", [1e39, 1e20])
def test_a_reward_too_large_for_float32_is_named_and_never_logged(own, tmp_path, reward):
    with pytest.raises(UserError, match=r"The reward 'a' .* is 1e\+\d\d on record \d"):
        own(lambda answer: reward)
    assert not metrics_of(tmp_path / "run")


def test_a_step_with_nothing_to_train_on_warns_and_changes_nothing(own, maze_run, caplog):
    folder = own(len, max_new_tokens=2, mask_truncated=True, temperature=0.3)
    assert [(x["loss"], x["grad_norm"], x["truncated"]) for x in metrics_of(folder)] == [(0, 0, 1)] * 2
    assert "nothing to train on" in caplog.text
    jax.tree.map(np.testing.assert_array_equal, *map(vpo_jax.load_policy, (folder, maze_run["model"])))


def test_dapo_redraws_groups_without_variance(own):
    line = metrics_of(own(lambda answer: float(answer.startswith("DOWN RIGHT DOWN RIGHT")), method="dapo", steps=1))[0]
    assert 32 < line["rollouts"] <= 6 * 32 and line["no_gradient"] > 0 and line["grad_norm"] > 0


def test_long_prompts_are_dropped_and_counted_never_cut(run, caplog):
    data = [*Maze(small=True).records("test")[:3], Maze().records("test")[0]]
    assert sum(line["dropped_prompts"] for line in metrics_of(run(data=data, max_prompt_tokens=40))) >= 2
    assert "Record 3 has a prompt of 82 tokens" in caplog.text
    with pytest.raises(UserError, match="the shortest has 26"):
        run("other", max_prompt_tokens=5)


def test_a_changed_config_data_or_model_is_named_and_nothing_is_overwritten(run, maze_run):
    folder, trained = run(), run("trained", steps=1)
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
    for changes, named in [
        ({"learning_rate": 0.1, "seed": 4}, "seed is 0 there and 4 here; learning_rate is 0.0002 there and 0.1 here"),
        ({"data": list(Maze(small=True).records("test"))}, "content of its data"),
        ({"model": str(trained)}, "content of its model"),
    ]:
        with pytest.raises(UserError, match=named):
            run(steps=3, **changes)
    assert before == {path: path.read_bytes() for path in before}


def test_a_checkpoint_from_four_devices_under_a_relative_path_resumes_on_one(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    whole = metrics_of(run("whole", steps=4))
    run(out="moved", mesh="fsdp=2,tp=2", checkpoint_every=1, keep_checkpoints=2)
    moved = metrics_of(run(out="moved", steps=4, checkpoint_every=1, keep_checkpoints=2))
    assert moved == [pytest.approx(line, rel=1e-3, abs=1e-6) for line in whole]
    assert sorted(os.listdir("moved/checkpoints")) == ["3", "4"]


def test_checkpoints_kept_elsewhere_outlive_the_folder(run, tmp_path):
    whole = metrics_of(run("whole", steps=3))
    shutil.rmtree(run(checkpoint_dir=tmp_path / "bucket"))
    assert metrics_of(run(steps=3, checkpoint_dir=tmp_path / "bucket")) == whole[2:]


def test_a_bucket_url_is_not_taken_for_a_folder(monkeypatch):
    monkeypatch.setattr("vpo_jax.store.checkpoints.import_extra", lambda *_: None)
    assert check_location("gs://bucket/run") == "gs://bucket/run"
    with pytest.raises(UserError, match="a mounted bucket"):
        check_location("ftp://bucket/run")


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_an_exported_model_gives_our_logits_in_transformers(run, maze_run, tmp_path, lora_rank):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    folder, target = run(lora_rank=lora_rank, learning_rate=1e-2), tmp_path / "exported"
    vpo_jax.export(folder, target)
    ours = vpo_jax.load_policy(folder, mesh="fsdp=1").logits(IDS)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(target)(torch.tensor(IDS)).logits.detach()
    np.testing.assert_allclose(theirs, ours, atol=1e-4)
    assert np.abs(ours - vpo_jax.load_policy(maze_run["model"], mesh="fsdp=1").logits(IDS)).max() > 0.05
    assert len(read_lines(run("again", model=str(target), steps=1) / "samples.jsonl")[0]["prompt"].split()) == 25
    with pytest.raises(UserError, match="not empty"):
        vpo_jax.export(folder, target)


def test_evaluation_of_a_run_and_its_transfer_to_another_task(run, tmp_path):
    config = EvalConfig(run=str(run()), prompts=4, pool=8, mesh="fsdp=1", workers=1)
    found = vpo_jax.evaluate(config)
    assert found.metrics["best@1"] == pytest.approx(np.mean([row.score for row in found.candidates]))
    assert found.intervals["best@8"][0] <= found.metrics["best@8"] <= found.intervals["best@8"][1]
    assert vpo_jax.read_candidates(tmp_path / "run" / "eval" / "candidates.jsonl") == found.candidates
    greedy = dataclasses.replace(config, temperature=0.0)
    with pytest.raises(UserError, match=r"temperature is 1\.0 there and 0\.0 here"):
        vpo_jax.evaluate(greedy)
    assert vpo_jax.evaluate(dataclasses.replace(greedy, out=tmp_path / "greedy")).metrics["diversity"] == 0
    other = dataclasses.replace(config, task=lambda record, answer: {"moves": len(answer.split())}, data=RECORDS)
    with pytest.raises(UserError, match="needs its own folder"):
        vpo_jax.evaluate(other)
    assert vpo_jax.evaluate(dataclasses.replace(other, out=tmp_path / "other")).metrics["reward/moves"] > 0


def test_a_run_is_not_evaluated_on_its_training_records(own):
    with pytest.raises(UserError, match="Pass unseen records"):
        vpo_jax.evaluate(EvalConfig(run=str(own(len, steps=1))))
    with pytest.raises(UserError, match="--eval_data"):
        own(len, "other", eval_every=1)


def test_evaluation_starts_at_step_0_and_the_best_checkpoint_is_kept(run, tmp_path, capsys, monkeypatch):
    marks, best = iter([9, 1, 3, 2, 1, 2, 0]), 2  # Step 0 has no checkpoint.

    def marked(*given, **options):
        summary = vpo_jax.summarize(*given, **options)
        return dataclasses.replace(summary, metrics=summary.metrics | {"mark": next(marks)})

    monkeypatch.setattr("vpo_jax.training.evaluator.summarize", marked)
    settings = {"eval_every": 1, "eval_prompts": 4, "eval_pool": 8, "keep_checkpoints": 1, "learning_rate": 2e-2}
    run(**settings, best_metric="mark", steps=3, checkpoint_every=0)
    folder = run(**settings, best_metric="mark", steps=5, checkpoint_every=1)
    found = {line["step"]: line["metrics"] for line in read_lines(folder / "evaluations.jsonl")}
    assert list(found) == [0, 1, 2, 3, 4, 5]
    assert sorted(os.listdir(folder / "checkpoints")) == [str(best), "5"]
    summary = capsys.readouterr().err.rpartition("The run in")[2]
    assert f"Evaluation at step 5: best@1 {found[5]['best@1']:.3f}" in summary and f"is step {best}." in summary
    assert f"vpo export --run={folder} --step=best" in summary

    test = EvalConfig(run=folder, prompts=4, pool=8, mesh="fsdp=1", workers=1)
    assert vpo_jax.evaluate(dataclasses.replace(test, step="best")).metrics["best@1"] == found[best]["best@1"]
    assert json.loads((folder / f"eval-step-{best}" / "results.json").read_text())["step"] == best
    with pytest.raises(UserError, match=f"no checkpoint of step 4. It has: {best}, 5"):
        vpo_jax.evaluate(dataclasses.replace(test, step=4))
    vpo_jax.export(folder, tmp_path / "best", step=best)
    stopped_there = run("short", steps=best, learning_rate=2e-2)
    jax.tree.map(np.testing.assert_array_equal, *map(vpo_jax.load_policy, (tmp_path / "best", stopped_there)))
    with pytest.raises(UserError, match="no best checkpoint"):
        vpo_jax.load_policy(stopped_there, step="best")
    with pytest.raises(UserError, match="Unknown best_metric 'best@9'"):
        run("other", **settings, best_metric="best@9")
    assert not metrics_of(tmp_path / "other")


@pytest.mark.parametrize("job", ["evaluate", "run_search"])
def test_test_time_samples_depend_on_neither_the_mesh_nor_the_chunks_nor_the_other_problems(maze_run, monkeypatch, job):
    def texts(mesh, prompts):
        shared = {"model": maze_run["model"], "task": "maze", "mesh": mesh, "prompts": prompts, "workers": 1}
        config = EvalConfig(**shared, pool=4) if job == "evaluate" else SearchConfig(**shared, stop="verdict", budget=2)
        return {(x.prompt_id, x.rollout): (x.text, x.tokens) for x in getattr(vpo_jax, job)(config).candidates}

    whole = texts("fsdp=1", 4)
    monkeypatch.setattr("vpo_jax.evaluation.pools._ROLLOUTS_AT_ONCE", 1)
    monkeypatch.setattr(jax, "device_count", lambda: 2)
    assert texts("fsdp=2", 4) == whole
    assert texts("fsdp=1", 2).items() < whole.items()


def test_a_run_started_in_python_with_a_numeric_task_option_resumes_from_the_command_line(run, maze_run):
    folder = run(steps=1, task_options={"train_size": 10, "squared_reward": False})
    flags = maze_run | {"task_options": "train_size=10,squared_reward=false", "out": folder, "steps": 2}
    assert main(["train", *(f"--{name}={value}" for name, value in flags.items())]) == 0
    assert len(metrics_of(folder)) == 2
