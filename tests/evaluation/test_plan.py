import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from tests.support import plan_of
from vpo_jax import EvalConfig, TrainConfig, UserError, evaluate, train
from vpo_jax.credentials import HIDDEN
from vpo_jax.data.held_out import is_training_data
from vpo_jax.evaluation.plan import EvalPlan, inherit, training_label
from vpo_jax.evaluation.runs import read_runs
from vpo_jax.files import write_json
from vpo_jax.store.description import describe

STORED = Path(__file__).parents[1] / "stored" / "format-1"
PUZZLE = '{"puzzle": "2461.."}\n'


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).write_text(PUZZLE)
    return tmp_path


def described(folder, **settings):
    """A stored run, with other settings."""
    shutil.copytree(STORED / "full", folder, ignore=shutil.ignore_patterns("eval", "vpo_jax.json"))
    plan = plan_of(task="n_queens", method="grpo", context=8192, **settings).plan
    prompting = {"candidates": 1, "goal": None}
    write_json(folder / "config.json", describe(plan.settings(), prompting=prompting, checksums={}, code={}))
    return EvalConfig(run=folder)


@pytest.mark.parametrize(
    ("test", "training", "same"),
    [
        ("~/train.jsonl", "~/train.jsonl", True),
        ("~/../{home.name}/train.jsonl", "{home}/train.jsonl", True),
        ("~/test.jsonl", "~/train.jsonl", False),
        ("o/n", "o/n", False),
        ("o/n:train", "o/n:train", True),
        ("o/n:train", "o/n", True),
        ("o/n", "o/n:test", True),
        ("o/n:test", "o/n:train", False),
        ("o/n:a:hard", "o/n:a:hard", True),
        ("o/n:a:train", "o/n:b:train", False),
        ("o/n:train[:9]", "o/n:train", True),
        ("o/n:train[:9]", "o/n:train[9:]", False),
        ("o/m:train", "o/n:train", False),
    ],
)
def test_training_data_is_known_however_it_is_written(home, test, training, same):
    assert is_training_data(test.format(home=home), training.format(home=home)) == same


def test_a_lone_word_is_a_config_or_a_split_as_the_data_set_says(monkeypatch):
    monkeypatch.setattr("datasets.get_dataset_config_names", lambda name: ["main"])
    assert not is_training_data("o/n:main", "o/n:main") and is_training_data("o/n:hard", "o/n:hard")


def test_neither_training_nor_a_run_is_evaluated_on_the_training_file(home):
    with pytest.raises(UserError, match="--eval_data"):
        train(TrainConfig(task="n_queens", data="~/train.jsonl", eval_every=1, out=home / "new"))
    config = described(home / "run", data="~/train.jsonl")
    for data in (None, "~/train.jsonl"):
        with pytest.raises(UserError, match="Pass unseen records"):
            EvalPlan.open(dataclasses.replace(config, data=data), inside_run="eval")
    assert len(EvalPlan.open(dataclasses.replace(config, data="~/test.jsonl"), inside_run="eval").tests.records) == 1


def test_the_runs_dtype_holds_unless_another_is_given(home):
    config = described(home / "run", dtype="bfloat16", eval_data="~/test.jsonl")
    configs = (
        config,
        dataclasses.replace(config, dtype="float32"),
        EvalConfig(model=home / "run" / "model", task="circle_packing"),
    )
    assert [EvalPlan.open(x, inside_run=None).model.machine.dtype for x in configs] == ["bfloat16", *["float32"] * 2]


@pytest.mark.parametrize("left_by_training", [False, True])
def test_a_folder_holds_results_of_one_thing(home, left_by_training):
    config = described(home / "run", eval_data="~/test.jsonl", task_options={"size": "6"})

    def claim(**changes):
        opened = EvalPlan.open(dataclasses.replace(config, **changes), inside_run="eval")
        opened.claim()
        return {name: x for name, x in opened.label.items() if name != "seed"}

    label = claim()
    stored = {name: label[name] for name in ("model", "task")} if left_by_training else label
    (home / "run" / "eval" / "results.json").write_text(
        json.dumps({"format": 1, "metrics": {}, "intervals": {}} | stored)
    )
    assert claim(pool=5, seed=1, task_options={"size": 6}, data=home / "test.jsonl") == label
    for name, value in [("temperature", 0.1), ("data", "~/train.jsonl"), ("task_options", {"max_blanks": 2})]:
        with pytest.raises(UserError, match=f"different evaluation: {name} is"):
            claim(**{name: value})


def test_a_secret_is_asked_for_again_and_uncontained_is_never_inherited(home):
    config = described(home / "run", eval_data="~/test.jsonl")
    description = json.loads((home / "run/config.json").read_text())
    description["config"]["task_options"] = {"size": 6, "api_key": HIDDEN, "uncontained": True}
    write_json(home / "run/config.json", description)
    with pytest.raises(UserError, match="Pass --task_options=api_key=VALUE"):
        EvalPlan.open(config, inside_run="eval")
    for given, options in [
        ({"api_key": "hunter2"}, {"size": 6, "api_key": "hunter2"}),
        ({"uncontained": False}, {"size": 6, "api_key": HIDDEN, "uncontained": False}),
        ({"max_blanks": 2}, {"max_blanks": 2}),
    ]:
        assert inherit(dataclasses.replace(config, task_options=given))[0].task_options == options
    tests = EvalPlan.open(described(home / "plain", eval_data="~/test.jsonl"), inside_run=None).tests
    label = training_label(description["config"] | {"task_options": {"api_key": "x", "uncontained": True}}, tests)
    assert label["task_options"] == {"api_key": HIDDEN}


def test_training_evaluating_and_extending_in_turn_lose_nothing(run, tmp_path):
    for steps in (1, 2):
        folder = run(steps=steps, eval_every=1, eval_prompts=4, eval_pool=8)
        found = evaluate(EvalConfig(run=folder, prompts=4, pool=8, seed=1, mesh="fsdp=1", workers=1))
        assert json.loads((folder / "eval/results.json").read_text())["metrics"] == found.metrics
    kept = [json.loads(path.read_text()) for path in sorted(folder.glob("eval/earlier/*/results.json"))]
    assert [(x["step"], x["seed"], x["replies"]["sampled"]) for x in kept] == [(1, 0, 32), (1, 1, 32), (2, 0, 32)]
    assert len({x["data_checksum"] for x in kept}) == 1
    assert read_runs([folder])["run"].evaluations[""].earlier == [folder / "eval/earlier" / n for n in "123"]


def test_training_refuses_a_foreign_file_where_it_would_evaluate(run, tmp_path):
    write_json(tmp_path / "run/eval/results.json", {"accuracy": 0.9})
    with pytest.raises(UserError, match="no part of an evaluation"):
        run(eval_every=1)
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["eval", "results.json"]
