import json
import random

import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.suites import reasoning_gym as ours

reasoning_gym = pytest.importorskip("reasoning_gym")
DATASETS = ("chain_sum", "countdown", "graph_color", "n_queens", "polynomial_multiplication", "string_insertion")
SETTINGS = "max_terms=3+n=5+max_remove=2"


@pytest.fixture(scope="module")
def task():
    yield make_task("reasoning_gym", {"datasets": DATASETS, "settings": SETTINGS, "train_size": 12, "test_size": 6})
    ours._close_sandboxes()


@pytest.fixture(scope="module")
def train(task):
    return task.records("train")


@pytest.fixture(scope="module")
def records(train):
    return {record["metadata"]["source_dataset"]: record for record in train}


def reward(task, record, reply):
    return task.step(task.start(record, Prompting())[1], reply).candidates[0].rewards[0]


@pytest.mark.parametrize("name", DATASETS)
def test_rewards_are_the_packages_own(task, records, name):
    record, scorer = records[name], reasoning_gym.get_score_answer_fn(name)
    gold = record["answer"] or json.dumps(record["metadata"]["possible_answer"])
    listed = repr([line.split() for line in gold.splitlines()] if name == "n_queens" else list(gold))
    answers = [gold, listed, f"{gold} + 1", f"({gold})", "7", "no idea"]
    expected = [scorer(answer, record) for answer in answers]
    assert [reward(task, record, f"<answer>{answer}</answer>") for answer in answers] == expected
    assert expected[0] == 1 > expected[-1]
    assert reward(task, record, gold) == reward(task, record, f"<think><answer>{gold}</answer>") == 0


def test_an_answer_can_neither_run_code_nor_read_the_right_one(task, records, tmp_path):
    touch = f"__import__('os').mkdir('{tmp_path}/made')"
    reasoning_gym.get_score_answer_fn("countdown")(touch, records["countdown"])
    (tmp_path / "made").rmdir()  # The package alone does run it.
    forge = "__import__('os').write(3, b'1.0') and __import__('os')._exit(0)"
    for name in ("countdown", "n_queens", "polynomial_multiplication", "string_insertion"):
        for answer in (touch, forge, f"sin({forge!r})", f"exec({forge!r})", "oracle_answer", "entry['answer']"):
            assert reward(task, records[name], f"<answer>{answer}</answer>") <= 0.01
    assert not any(tmp_path.iterdir())


def test_a_scorer_that_hangs_costs_the_answer_and_a_broken_record_is_a_failure(task, records):
    hasty = make_task("reasoning_gym", {"datasets": "string_insertion", "seconds": 1})
    assert reward(hasty, records["string_insertion"], "<answer>9**9**9**9</answer>") == 0
    with pytest.raises(RuntimeError, match="raised"):
        reward(task, records["chain_sum"] | {"metadata": {"source_dataset": "n_queens"}}, "<answer>1</answer>")


@pytest.mark.parametrize("effect", ["return float('nan')", "os.kill(os.getppid(), 2)"])
def test_an_answer_that_gets_nan_or_kills_the_sandbox_scores_0(effect, monkeypatch):
    scorer = f"import os\ndef score(answer, entry):\n if answer == '1': return 1.0\n {effect}"
    monkeypatch.setattr(ours, "_SCORE", scorer)
    task, record = make_task("reasoning_gym", {"seconds": 2}), {"question": "?", "answer": "1", "metadata": {}}
    assert [reward(task, record, f"<answer>{answer}</answer>") for answer in "21"] == [0, 1]


def test_records_take_turns_and_the_splits_share_none(task, train, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "1")  # It would change the questions of polynomial_multiplication.
    again, test = make_task(task, {"train_size": 6}).records("train"), task._generate("test")
    assert again == train[:6]
    assert [record["metadata"]["source_dataset"] for record in train] == [*DATASETS] * 2
    assert len({record["question"] for record in [*train, *test]}) == 18
    assert (
        train[0] == reasoning_gym.create_dataset("chain_sum", seed=0, max_terms=3)[train[0]["metadata"]["source_index"]]
    )
    assert reward(task, train[0], task.example(train[0], random.Random())) == 1


def test_a_file_of_entries(task, tmp_path):
    entries = [reasoning_gym.create_dataset(name, seed=5)[0] for name in ("countdown", "leg_counting")]
    (path := tmp_path / "entries.jsonl").write_text(json.dumps(entries[0]))
    assert reward(task, read_records(task, path)[0], f"<answer>{entries[0]['answer']}</answer>") == 1
    with pytest.raises(UserError, match="datasets=leg_counting"):
        read_records(task, entries)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"datasets": "chainsum"}, "Did you mean 'chain_sum'"),
        ({"settings": "max_term=3"}, "Did you mean 'max_terms'"),
        ({"settings": "min_terms=9"}, "refuses the settings of chain_sum.*max_terms"),
        ({"settings": "3"}, "NAME=VALUE"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UserError, match=message):
        make_task("reasoning_gym", options)
