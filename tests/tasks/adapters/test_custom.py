import asyncio
import pickle
import random
import subprocess
import sys
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

from vpo_jax.errors import NoVerdictError, UserError
from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting

RECORD = {"question": "Name a colour.", "answer": "red"}


@task(weights={"right": 3}, floors={"short": -100})
def colour(record, answer):
    """Right, and short."""
    return {"right": answer == record["answer"], "short": -len(answer)}


def judge(function, reply, candidates=1):
    made = make_task(function)
    (record,) = read_records(made, [RECORD])
    return made.step(made.start(record, Prompting(candidates))[1], reply).candidates


def test_a_decorated_function_is_still_a_function():
    assert colour(RECORD, "red") == {"right": True, "short": -3}
    assert (colour.__name__, colour.__doc__) == ("colour", "Right, and short.")
    assert pickle.loads(pickle.dumps(colour)) is colour


def test_weights_and_floors_go_by_name():
    assert make_task(colour).weights(RECORD) == (0.75, 0.25)
    assert [c.rewards for c in judge(colour, "<response_2> red </response_2>", 2)] == [(0, -100), (1, -3)]
    assert make_task(task(colour, weights=[1, 1])).weights(RECORD) == (0.5, 0.5)
    assert make_task(colour).weights(RECORD) == (0.75, 0.25)


@pytest.mark.parametrize(
    "result, names, rewards",
    [
        (0.5, ("reward",), (0.5,)),
        (np.True_, ("reward",), (1,)),
        (np.array([1, 2]), ("reward_1", "reward_2"), (1, 2)),
        ({"b": np.float32(1), "a": 2}, ("b", "a"), (1, 2)),
    ],
)
def test_forms_of_a_result(result, names, rewards):
    assert make_task(lambda record, answer: result).dimensions(RECORD) == names
    assert judge(lambda record, answer: result, "x")[0].rewards == rewards


@pytest.mark.parametrize("result", [None, {"a": 1, "b": None}, {"a": float("nan"), "b": 1}])
def test_none_is_no_verdict_rather_than_a_wrong_answer(result):
    with pytest.raises(NoVerdictError):
        judge(lambda record, answer: result if answer == "odd" else {"a": 1, "b": 1}, "odd")


def test_the_probe_survives_a_function_that_fails_on_most_text(capsys):
    def numeric(record, answer):
        print("judging")
        return {"size": abs(int(answer))}

    assert make_task(numeric).dimensions(RECORD) == ("size",)
    assert capsys.readouterr().out == ""


def test_stated_dimensions_need_no_probe_and_may_depend_on_the_record():
    made = make_task(task(lambda record, answer: pytest.fail("called"), dimensions=lambda record: record["tests"]))
    records = read_records(made, [{"prompt": "x", "tests": ["a"]}, {"prompt": "y", "tests": ["a", "b"]}])
    assert [made.weights(record) for record in records] == [(1,), (0.5, 0.5)]


def test_workers_use_the_order_that_the_parent_found():
    made = make_task(lambda record, answer: {name: ord(name) for name in record["order"]})
    copy = cloudpickle.loads(cloudpickle.dumps(made))
    records = read_records(made, [{"prompt": "x", "order": "ab"}, {"prompt": "x", "order": "ba"}])
    assert copy.step(made.start(records[1], Prompting())[1], "x").candidates[0].rewards == (97, 98)


def test_every_part_is_used():
    @task(
        prompt=lambda record: [{"role": "user", "content": f"Double {record['n']}."}],
        parse=lambda record, text: text.partition("=")[2] or None,
        solved=lambda record, rewards: rewards["right"] == 1,
        example=lambda record, rng: f"={2 * record['n']}",
        records=lambda split: [{"n": 1 if split == "train" else 2}],
    )
    def double(record, answer):
        assert record.keys() == {"n"}
        return {"right": int(answer) == 2 * record["n"], "style": 0}

    made = make_task(double)
    messages, state = made.start(made.records("test")[0], Prompting())
    assert messages == [{"role": "user", "content": "Double 2."}]
    (candidate,) = made.step(state, made.demonstrate(state, random.Random(0))).candidates
    assert (candidate.answer, candidate.rewards, candidate.solved) == ("4", (1, 0), True)
    assert made.step(state, "4").candidates[0].answer is None


def test_an_async_function_works_inside_a_running_loop():
    async def slow(record, answer):
        return await asyncio.sleep(0, {"length": len(answer)})

    async def notebook():
        return judge(task(slow), "abc")[0].rewards

    assert asyncio.run(notebook()) == (3,)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: lambda answer: 1, r"function of \(record, answer\)"),
        (lambda: lambda record, answer: record["gold"], r"KeyError: 'gold' \(test_custom\.py, line \d+\).*dimensions="),
        (lambda: lambda record, answer: None, "dimensions="),
        (lambda: lambda record, answer: {}, "one or more distinct names"),
        (lambda: lambda record, answer: {"a": "1"}, "Return a number"),
        (lambda: lambda record, answer: {"a": 1, "b": 1} if answer == "red" else 0, "returned 0, but its dim"),
        (lambda: lambda record, answer: {"b" if answer == "x" else "a": 1}, "its dimensions are a"),
        (lambda: lambda record, answer: {"cost": -1}, "floors={'cost'"),
        (lambda: task(colour, weights={"rihgt": 1}), "Did you mean 'right'"),
        (lambda: task(colour, weights=[1, -1]), "negative"),
        (lambda: task(colour, floors=[0]), "finite number for each of right, short"),
        (lambda: task(colour, dimensions="right"), "list"),
        (lambda: task(colour, prompt="Hi"), r"prompt= must be a function of \(record\)"),
        (lambda: task(colour, prompt=lambda record: record["topic"]), "record 0: field 'topic' is missing"),
        (lambda: task(colour, parse=lambda record, text: 1), "Return text, or None"),
    ],
    ids=range(15),
)
def test_mistakes_name_the_fix(make, message):
    with pytest.raises(UserError, match=message):
        judge(make(), "x")


def test_a_function_from_a_cell_reaches_the_workers():
    cell = """
import re
from vpo_jax.types import Prompting
from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.registry import make_task, task_spec
from vpo_jax.verify.pool import VerifierPool
VOWEL = re.compile("[aeiou]")
@task(floors={"vowels": -1})
def vowels(record, answer):
    return {"vowels": len(VOWEL.findall(answer))}
made = make_task(vowels)
with VerifierPool(made, workers=1) as pool:
    outcomes = pool.step([made.start({"prompt": "Hi"}, Prompting())[1]] * 2, ["banana", ""])
print(task_spec(vowels), [outcome.candidates[0].rewards for outcome in outcomes])
"""
    assert subprocess.check_output([sys.executable, "-c", cell], text=True) == "python:vowels [(3.0,), (-1.0,)]\n"


def test_the_worked_example_has_a_trade_off_and_unseen_test_prompts(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    made = make_task(f"{Path(__file__).parents[3]}/examples/slogan.py:slogan")
    train, test = ({record["prompt"] for record in made.records(split)} for split in ("train", "test"))
    assert train and test and not train & test
    state, rng = made.start(made.records("test")[0], Prompting())[1], random.Random(0)
    rewards = np.array([made.step(state, made.demonstrate(state, rng)).candidates[0].rewards for _ in range(50)])
    assert rewards.max(axis=0).tolist() == [1, 1, 1] and rewards.min(axis=1).max() < 1
