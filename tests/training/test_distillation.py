"""`--teacher`, and `sft` on a candidate table."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vpo_jax
from tests.support import assert_trees_close, metrics_of, plan_of, small_policy
from vpo_jax import EvalConfig, TrainConfig, UserError
from vpo_jax.model.logprobs import Softmax
from vpo_jax.training.batching import Row
from vpo_jax.training.learner import Learner
from vpo_jax.training.planning import open_tasks


def open_inputs(config):
    return open_tasks(config)[""]


def test_the_expected_gradient_is_that_of_the_reverse_kl():
    prompt, teacher = np.array([3, 1, 4]), small_policy(seed=1)

    def next_token(policy):
        return jax.nn.log_softmax(policy.logits(prompt[None])[0, -1])

    def reverse_kl(policy):
        return jnp.exp(next_token(policy)) @ (next_token(policy) - next_token(teacher))

    value, expected = jax.jit(jax.value_and_grad(reverse_kl))(small_policy())
    logprobs = np.asarray(next_token(small_policy()))[:, None]
    rows = [Row(prompt, False, np.array([i]), x, np.zeros(1), np.exp(x)) for i, x in enumerate(logprobs)]  # every draw
    plan = plan_of(method="grpo", kl_coef=0.0, group_size=48, max_new_tokens=1, prompts_per_step=1)
    learner = Learner(small_policy(), Softmax(1.0, 48), plan.loss, plan.optimizer, plan.plan.batching, teacher, 0.5)
    assert learner._consult(teacher, [rows, rows]) == {"teacher_kl": pytest.approx(float(value), rel=1e-4)}
    assert_trees_close(jax.tree.map(lambda x: 2 * x, learner.gradient(rows)[0]), expected.params, 1e-4)


@pytest.fixture(scope="module")
def teacher(maze_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("teacher")
    vpo_jax.train(TrainConfig(**maze_run, steps=6, learning_rate=3e-3, out=out))
    return out


def test_a_student_nears_its_teacher_and_resumes_only_with_the_same_one(maze_run, teacher, tmp_path, caplog):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    settings = maze_run | {"method": "distill", "teacher": own, "learning_rate": 1e-3, "out": tmp_path / "student"}
    vpo_jax.train(TrainConfig(**settings, steps=12))
    lines = metrics_of(tmp_path / "student")
    assert np.mean([x["teacher_kl"] for x in lines[-3:]]) < lines[0]["teacher_kl"] / 2
    assert lines[-1]["no_gradient"] == 0 and "nothing to train on" not in caplog.text
    with pytest.raises(UserError, match="content of its teacher"):
        vpo_jax.train(TrainConfig(**settings | {"teacher": maze_run["model"]}, steps=13))


def test_a_teacher_adds_to_a_reward_and_one_that_is_the_student_adds_nothing(maze_run, teacher):
    def first(**settings):
        with vpo_jax.Trainer(TrainConfig(**maze_run, **settings)) as trainer:
            return trainer.step()

    alone, twin, taught = first(), first(teacher=maze_run["model"]), first(teacher=teacher)
    assert twin["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3) and abs(twin["teacher_kl"]) < 1e-5
    assert taught["reward"] == alone["reward"] and taught["grad_norm"] != pytest.approx(alone["grad_norm"], rel=1e-2)


def test_distill_needs_only_prompts():
    records = [
        {"prompt": "Hi"},
        {"messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": "B"}]},
    ]
    found = open_inputs(TrainConfig(method="distill", teacher="x", data=records)).records
    assert found == [{"prompt": "Hi"}, {"prompt": [{"role": "user", "content": "A"}]}]


def test_a_teacher_with_another_tokenizer_is_refused(maze_run, tmp_path):
    other = shutil.copytree(maze_run["model"], tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"UP"', '"NORTH"'))
    with pytest.raises(UserError, match=r"another tokenizer.*'UP'"):
        vpo_jax.Trainer(TrainConfig(**maze_run, teacher=other.parent))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "distill"}, "--teacher"),
        ({"method": "sft", "teacher": "x"}, "own samples"),
        ({"teacher": "tiny"}, "not tiny"),
        ({"table": "x"}, "--method=sft"),
        ({"method": "sft", "table": "x", "table_front": True, "table_weights": {"gold": 1}}, "Leave out"),
    ],
)
def test_settings_that_cannot_work_are_refused(maze_run, settings, message):
    with pytest.raises(UserError, match=message):
        vpo_jax.Trainer(TrainConfig(**maze_run | settings))


REWARDS = {"gold": (1, 1, 0, 0.5), "both": (1, 0.5, 0.5, 1), "diamond": (1, 0, 1, 0.5), "twin": (1, 0, 1, 0.5)}
REWARDS |= {"worse": (1, 0.5, 0.5, 0.5), "lost": (0, 0, 0, 0)}


def completions(tmp_path, rows=None, columns=None, **settings):
    names = "completion", "gold", "diamond", "avoid_lava"
    rows = rows or [*((2, text) for text in REWARDS), (0, "lost")]
    lines = [{"prompt_id": i, "text": x, "rewards": dict(zip(names, REWARDS[x], strict=True))} for i, x in rows]
    (tmp_path / "table.jsonl").write_text("\n".join(map(json.dumps, [x | (columns or {}) for x in lines])))
    shared = {"task": "maze", "task_options": {"train_size": 3}, "method": "sft", "table": tmp_path / "table.jsonl"}
    _, task, records, _ = open_inputs(TrainConfig(**shared | settings))
    assert all(record["grid"] == task.records("train")[2]["grid"] for record in records)
    return [record["completion"] for record in records]


def test_sft_takes_a_tables_best_under_weights_or_its_front(tmp_path, caplog):
    assert completions(tmp_path) == ["both"] and "1 of the table's 2 prompts" in caplog.text
    assert completions(tmp_path, table_weights={"diamond": "2", "gold": "1"}) == ["diamond"]
    assert completions(tmp_path, table_front=True) == ["gold", "both", "diamond"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"table_weights": {"glod": 1}}, "gold"),
        ({"rows": [(3, "gold")]}, "not the number of one of the 3 records"),
        ({"columns": {"format": 1, "problem": "of another maze"}}, "Record 2 is not the one"),
        ({"rows": [(2, "lost")]}, "No candidate"),
        ({"task": "mini_sudoku", "task_options": None}, "has the rewards"),
        ({"task": "tictactoe", "task_options": None}, "takes turns"),
    ],
)
def test_a_table_that_does_not_fit_is_refused(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        completions(tmp_path, **settings)


def test_a_runs_own_table_is_of_its_training_records_only_if_asked(maze_run, teacher, tmp_path):
    found = vpo_jax.evaluate(EvalConfig(run=teacher, split="train", pool=16, workers=1))
    config = TrainConfig(method="sft", model=maze_run["model"], table=teacher / "eval-train", prompts_per_step=4)
    _, task, records, _ = open_inputs(config)
    bests = {x.prompt_id: x.score for x in sorted(found.candidates, key=lambda x: x.score) if x.score}
    scores = [np.mean(task.reward(x, task.parse(x, x["completion"]))) for x in records]
    assert found.prompts == 10 and scores == pytest.approx([bests[x] for x in sorted(bests, key=int)])
    vpo_jax.train(dataclasses.replace(config, steps=3, mesh="fsdp=1", out=tmp_path / "student"))
    assert len(metrics_of(tmp_path / "student")) == 3
    vpo_jax.evaluate(EvalConfig(run=teacher, prompts=10, pool=16, workers=1))
    with pytest.raises(UserError, match="holds the test problems"):
        open_inputs(dataclasses.replace(config, table=teacher / "eval"))
    open_inputs(dataclasses.replace(config, table=teacher / "eval", out=tmp_path / "student"))  # A stored run resumes.
