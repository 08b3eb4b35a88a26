import dataclasses
import json
import shutil
from pathlib import Path

import pytest

from tests.support import plan_of
from vpo_jax import EvalConfig, TrainConfig, UserError, train
from vpo_jax.data.held_out import is_training_data
from vpo_jax.files import write_json
from vpo_jax.run import testbed
from vpo_jax.run.description import describe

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
    plan = plan_of(task="n_queens", method="grpo", context=8192, **settings)
    write_json(folder / "config.json", describe(plan.settings, (), plan.evaluation.tests))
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
            testbed.Testbed.open(dataclasses.replace(config, data=data), inside_run="eval")
    assert (
        len(testbed.Testbed.open(dataclasses.replace(config, data="~/test.jsonl"), inside_run="eval").tests.records)
        == 1
    )


def test_the_runs_dtype_holds_unless_another_is_given(home):
    config = described(home / "run", dtype="bfloat16", eval_data="~/test.jsonl")
    configs = (
        config,
        dataclasses.replace(config, dtype="float32"),
        EvalConfig(model=home / "run" / "model", task="circle_packing"),
    )
    assert [testbed.Testbed.open(x, inside_run=None).model.dtype for x in configs] == ["bfloat16", *["float32"] * 2]


@pytest.mark.parametrize("left_by_training", [False, True])
def test_results_are_replaced_only_by_their_like(home, left_by_training):
    config = described(home / "run", eval_data="~/test.jsonl", task_options={"size": "6"})

    def claim(**changes):
        opened = testbed.Testbed.open(dataclasses.replace(config, **changes), inside_run="eval")
        opened.claim()
        return opened.label

    label = claim()
    stored = {name: label[name] for name in ("model", "task")} if left_by_training else label
    (home / "run" / "eval" / "results.json").write_text(json.dumps(stored))
    assert claim(pool=5, task_options={"size": 6}, data=home / "test.jsonl") == label
    for name, value in [("temperature", 0.1), ("data", "~/train.jsonl"), ("task_options", {"max_blanks": 2})]:
        with pytest.raises(UserError, match=f"different evaluation: {name} is"):
            claim(**{name: value})
