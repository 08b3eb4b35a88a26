"""Nothing that a run has stored is lost, and no secret is stored."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import vpo_jax
from tests.store.test_mishaps import EVALUATED, checkpoints
from tests.support import metrics_of
from tests.training.test_train import RECORDS
from vpo_jax import TrainConfig, UserError
from vpo_jax.cli.main import main
from vpo_jax.files import new_folder
from vpo_jax.store.checkpoints import Checkpoints
from vpo_jax.store.progress import Progress

SECRET = "hunter2-0123456789"
KEYED = """
import dataclasses, vpo_jax

@dataclasses.dataclass(frozen=True, kw_only=True)
class Keyed(vpo_jax.task_class("maze")):
    api_key: str
"""


def assert_same_weights(one, other):
    jax.tree.map(np.testing.assert_array_equal, *(vpo_jax.load_policy(x, mesh="fsdp=1") for x in (one, other)))


def test_a_resume_keeps_each_setting_that_it_is_not_given(run):
    settings = {"checkpoint_every": 1, "keep_checkpoints": 100, "seed": 3, "method": "max_at_k"}
    settings["method_options"] = {"k": 2}
    whole, folder = run("whole", steps=6, **settings), run(steps=4, **settings)
    assert main(["train", f"--out={folder}", "--steps=5"]) == 0
    vpo_jax.train(dataclasses.replace(TrainConfig(out=folder, method_options={"k": 2}), steps=6))
    assert checkpoints(folder) == list("123456") and metrics_of(folder) == metrics_of(whole)
    with pytest.raises(UserError, match=f"seed is 3 there and 0 here.*--model={folder}"):
        vpo_jax.train(TrainConfig(out=folder, seed=0))
    vpo_jax.train(TrainConfig(out=folder, steps=7, keep_checkpoints=3))  # The default, but asked for.
    assert checkpoints(folder) == list("567")


def test_a_mixture_resumes_from_its_folder_alone(run):
    mixture = {"a": {"share": 3}, "b": {"task_options": {"train_size": 5}}}
    whole, folder = run("whole", mixture=mixture), run(mixture=mixture, steps=1)
    with pytest.raises(UserError, match=r"mixture\.a\.max_new_tokens is 12 there and 10 here"):
        vpo_jax.train(TrainConfig(out=folder, max_new_tokens=10))
    assert metrics_of(vpo_jax.train(TrainConfig(out=folder, steps=2))) == metrics_of(whole)


def test_the_best_checkpoint_stays_when_the_evaluation_changes(run):
    folder = run(**EVALUATED | {"steps": 2})
    run(**EVALUATED | {"steps": 4, "eval_prompts": 3})
    vpo_jax.train(TrainConfig(out=folder, steps=5, eval_every=0))
    assert checkpoints(folder) == ["2", "4", "5"]


def test_a_run_outlives_the_checkpoint_of_the_run_that_it_started_from_or_was_taught_by(run, tmp_path):
    base = run("base", steps=1, keep_checkpoints=1)
    settings = {"model": base, "teacher": base, "lora_rank": 2}
    whole, folder = run("whole", **settings), run(**settings, steps=1)
    vpo_jax.export(folder, tmp_path / "before", mesh="fsdp=1")
    assert checkpoints(run("base", steps=2)) == ["2"]
    assert_same_weights(folder, tmp_path / "before")
    assert metrics_of(run(**settings)) == metrics_of(whole)
    shutil.rmtree(base)
    assert_same_weights(folder, whole)


def test_adapters_without_a_copy_of_their_base_find_its_checkpoint(run, tmp_path):
    folder = run(model=run("base", steps=1), lora_rank=2, steps=1)
    vpo_jax.export(folder, tmp_path / "before", mesh="fsdp=1")
    shutil.rmtree(folder / "checkpoints" / "starting_model")  # as the formats before 3 have it
    run("base", steps=2)
    assert_same_weights(folder, tmp_path / "before")
    assert len(metrics_of(vpo_jax.train(TrainConfig(out=folder, steps=2)))) == 2


def test_a_checkpoint_dir_belongs_to_one_run(run, config, tmp_path):
    shared = {"checkpoint_dir": tmp_path / "bucket", "steps": 1}
    (tmp_path / "bucket" / "photos").mkdir(parents=True)
    taken = f"is for the checkpoints of the run in {tmp_path / 'run'}"
    with vpo_jax.Trainer(config(**shared)), pytest.raises(UserError, match=taken):
        run("second", **shared)
    shutil.copytree(run(**shared), tmp_path / "copy")
    (tmp_path / "bucket" / "2.orbax-checkpoint-tmp").mkdir()
    for marked in (True, False):  # The formats before 3 name their run only in the checkpoints.
        for name in ("second", "copy"):
            with pytest.raises(UserError, match=taken):
                run(name, **shared | {"steps": 2})
        (tmp_path / "bucket" / "owner.json").unlink(missing_ok=not marked)
    shutil.rmtree(tmp_path / "run")
    vpo_jax.train(TrainConfig(out=tmp_path / "copy", steps=2))  # It has moved.
    assert sorted(os.listdir(tmp_path / "bucket")) == ["1", "2", "owner.json", "photos"]


def test_under_a_buckets_rules_only_unfinished_saves_are_cleared_away(tmp_path, monkeypatch):
    atomicity = pytest.importorskip("orbax.checkpoint._src.path.atomicity")
    chooser = "orbax.checkpoint._src.path.atomicity_defaults.get_default_temporary_path_class"
    monkeypatch.setattr(chooser, lambda *_, **__: atomicity.CommitFileTemporaryPath)
    for name in ("3", "photos"):
        (tmp_path / name).mkdir()
    with Checkpoints(str(tmp_path), keep=1) as saved:
        saved.save({}, Progress(step=1), {})
    assert [path.name for path in saved.unfinished()] == ["3"] and (tmp_path / "photos").exists()


@pytest.mark.parametrize("name", ["config.json", "../outside.jsonl", "notes.txt"])
def test_a_methods_table_replaces_no_other_file(run, tmp_path, name):
    def collect(step):
        step.tables[name] = [{}]
        return step.sample(step.problems())

    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="method's table"):
        run(method=vpo_jax.method(lambda key, rewards: rewards.mask * 0.0, collect=collect), kl_coef=0.0)
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine" and not (tmp_path / "outside.jsonl").exists()


def test_an_export_on_a_full_disk_gives_one_message_and_leaves_nothing(maze_run, tmp_path):
    import resource

    policy, limits = vpo_jax.load_policy(maze_run["model"]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=rf"^Cannot write {tmp_path / 'model'}: File too large.* Free some space"):
            vpo_jax.export(policy, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir(tmp_path)


def test_a_killed_writers_folder_is_cleared_away_and_a_live_ones_is_not(tmp_path):
    killed = "import os, pathlib, vpo_jax.files as x\nwith x.new_folder(pathlib.Path(%r)): os._exit(9)"
    subprocess.run([sys.executable, "-c", killed % str(tmp_path / "model")], check=False)
    assert len(os.listdir(tmp_path)) == 1
    with pytest.raises(UserError, match="not empty"), new_folder(tmp_path / "model") as slow:
        with new_folder(tmp_path / "model") as quick:
            (quick / "file").write_text("quick")
        (slow / "file").write_text("slow")
    assert os.listdir(tmp_path) == ["model"] and (tmp_path / "model" / "file").read_text() == "quick"


def test_a_run_that_cannot_learn_for_nans_is_an_error(run, config):
    import optax

    with pytest.raises(UserError, match="No gradient of step 1 is finite"):
        run(method=lambda key, rewards: rewards.mask * np.nan)
    with vpo_jax.Trainer(config(None)) as trainer:
        trainer.step()
        lines = [trainer.update(trainer.rollout(), np.full((4, 8), np.nan)) for _ in range(2)]
        assert [line["skipped_updates"] for line in lines] == [1, 1]
        with pytest.raises(UserError, match="No gradient of step 4 is finite"):
            trainer.update(trainer.rollout(), np.full((4, 8), np.nan))
    with pytest.raises(UserError, match="made the weights NaN"):
        run("optimizer", optimizer=optax.scale(np.inf))


@pytest.mark.parametrize(("name", "message"), [("model.norm.weight", "holds NaN"), ("lm_head.weight", "of its own")])
def test_a_model_with_a_nan_or_a_head_that_its_config_hides_is_refused(maze_run, tmp_path, name, message):
    file = shutil.copytree(maze_run["model"], tmp_path / "model") / "model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors[name] = tensors.get(name, tensors["model.embed_tokens.weight"]).copy()
    tensors[name][0] = np.nan
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(UserError, match=message):
        vpo_jax.evaluate(vpo_jax.EvalConfig(model=file.parent, task="maze", prompts=1, workers=1))


def test_records_from_python_have_to_be_given_again(run):
    folder = run(task=lambda record, answer: 1.0, task_options=None, data=RECORDS, steps=1)
    with pytest.raises(UserError, match="data were Python objects"):
        vpo_jax.train(TrainConfig(out=folder))


def test_a_secret_option_is_in_no_file_and_is_given_again(maze_run, tmp_path, monkeypatch, request):
    wandb = pytest.importorskip("wandb")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    request.addfinalizer(wandb.teardown)
    (tmp_path / "keyed.py").write_text(KEYED)
    folder, key = tmp_path / "run", f"--task_options=api_key={SECRET}"
    flags = maze_run | EVALUATED | {"task": f"{tmp_path / 'keyed.py'}:Keyed", "log_to": "tensorboard,wandb", "steps": 1}
    command = ["train", *(f"--{name}={x}" for name, x in flags.items() if name != "task_options")]
    monkeypatch.setattr(sys, "argv", ["vpo", *command, key])
    assert main([*command, f"{key},train_size=10", f"--out={folder}"]) == 0
    with pytest.raises(UserError, match="--task_options=api_key=VALUE"):
        vpo_jax.train(TrainConfig(out=folder, steps=2))
    assert main(["train", f"--out={folder}", "--steps=2", f"{key}-renewed", "--log_to="]) == 0
    assert main(["eval", f"--run={folder}", key, "--prompts=4", "--pool=8", "--mesh=fsdp=1", "--workers=1"]) == 0
    vpo_jax.write_report([folder], tmp_path / "report.html")
    wandb.teardown()
    assert json.loads((folder / "config.json").read_text())["config"]["task_options"]["train_size"] == "10"
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
