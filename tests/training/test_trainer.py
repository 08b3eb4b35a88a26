"""A researcher's own method, loss, optimizer and loop, through public names."""

import json
import signal
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vpo_jax
from tests.support import metrics_of, nearly, read_lines
from vpo_jax import UserError, kernels

OWN = Path(__file__).parents[2] / "examples" / "own_method.py"
RECORDED = Path(__file__).parents[1] / "methods" / "recorded"
FILEOPS = {"task": "fileops", "task_options": {"turns": 5}, "method": "rlvp", "model": RECORDED / "fileops"}
FILEOPS |= {"prompts_per_step": 4, "group_size": 6, "mesh": "fsdp=1", "workers": 1, "steps": 3}
IDS = np.arange(12).reshape(1, 12)


def untimed(metrics):
    return {name: value for name, value in metrics.items() if "seconds" not in name}


def test_a_users_grpo_and_a_users_loop_give_the_built_in_metrics(run, config, tmp_path, monkeypatch):
    built_in = metrics_of(run("built_in", steps=3))
    assert all(line["grad_norm"] > 0 for line in built_in)
    assert metrics_of(run("own", steps=3, method=f"{OWN}:my_grpo")) == nearly(built_in)

    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    seen = []
    with vpo_jax.Trainer(config(None, callbacks=[seen.append])) as trainer:
        groups = trainer.rollout()
        advantages = trainer.advantages(groups)
        assert advantages.shape == (4, 8) == (len(groups), len(groups[0].episodes))
        lines = [trainer.update(groups, advantages), trainer.step()]
        groups = trainer.rollout()
        scores = np.array([[x.rewards[0] @ group.problem.weights for x in group.episodes] for group in groups])
        np.testing.assert_allclose(trainer.rewards(groups).values.mean((2, 3)), scores, atol=1e-6)
        lines.append(trainer.update(groups, kernels.group_normalize(scores)))
    assert list(map(untimed, lines[:2])) == built_in[:2] and [untimed(lines[2])] == nearly(built_in[2:])
    assert seen == lines and not list(Path().iterdir())


def test_training_raises_the_reward_and_the_opposite_advantages_lower_it(config):
    def late_rewards(sign):
        with vpo_jax.Trainer(config(None, learning_rate=1e-3)) as trainer:
            lines = [trainer.update(x := trainer.rollout(), sign * trainer.advantages(x)) for _ in range(60)]
        return [statistics.fmean(line["reward"] for line in part) for part in (lines[:5], lines[-10:])]

    (early, late), (_, opposite) = late_rewards(1), late_rewards(-1)
    assert late > early + 0.1 and opposite < early


def test_a_users_loop_with_a_folder_saves_resumes_and_exports_its_policy(run, config, tmp_path):
    settings = {"lora_rank": 2, "optimizer": optax.sgd(1.0), "loss": lambda x: -x.advantages * x.logprobs}
    whole = metrics_of(run("whole", steps=3, **settings))
    assert whole[0]["learning_rate"] is whole[0]["kl"] is None
    with pytest.raises(ZeroDivisionError), vpo_jax.Trainer(config(**settings)) as trainer:
        trainer.step(), trainer.rollout(), 1 / 0
    with vpo_jax.Trainer(config(**settings)) as trainer:
        assert trainer.steps_done == 1
        trainer.step(), trainer.step()
        assert trainer.finished
        vpo_jax.export(trainer.policy, tmp_path / "exported")
    assert metrics_of(tmp_path / "run") == whole
    for other in ("exported", "run"):
        policy = vpo_jax.load_policy(tmp_path / other, mesh="fsdp=1")
        np.testing.assert_allclose(policy.logits(IDS), trainer.policy.logits(IDS), atol=1e-4)
    ours, theirs = (vpo_jax.generate(x, ["S . E"], max_new_tokens=12)[0][0] for x in (trainer.policy, policy))
    assert ours.text == theirs.text != ""


def test_a_method_brings_its_own_options_and_its_own_way_of_collecting(run):
    folder = run(method=f"{OWN}:hardest", method_options={"spare": "3"}, steps=1)
    (line,) = metrics_of(folder)
    assert line["rollouts"] == 3 * 4 * 8 and line["no_gradient"] >= 2 / 3
    assert json.loads((folder / "config.json").read_text())["config"]["method_options"] == {"spare": 3}
    assert len(metrics_of(run(method=f"{OWN}:hardest", method_options={"spare": 3}))) == 2
    with pytest.raises(UserError, match="the option spare is 3 there and 2 here"):
        run(method=f"{OWN}:hardest", method_options={"spare": 2}, steps=3)
    assert metrics_of(run(method=f"{OWN}:hardest", steps=3))[-1]["rollouts"] == 3 * 4 * 8


def test_a_run_does_not_resume_under_another_loss_or_optimizer_of_the_same_name(run):
    def parts(scale=1.0, rate=1e-2, momentum=0.9):
        return {"loss": lambda x: -scale * x.advantages * x.logprobs, "optimizer": optax.sgd(rate, momentum)}

    run(steps=1, **parts())
    for changed, named in [({"scale": 2.0}, "loss"), ({"rate": 0.1}, "optimizer"), ({"momentum": None}, "optimizer")]:
        with pytest.raises(UserError, match=f"The run's {named} .* has been edited"):
            run(**parts(**changed))
    assert len(metrics_of(run(**parts()))) == 2


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return metrics_of(vpo_jax.train(vpo_jax.TrainConfig(**FILEOPS, out=tmp_path_factory.mktemp("whole"))))


@pytest.mark.parametrize("place", ["vpo_jax.rollouts.collector.Collector._advance", "vpo_jax.training.update.gradient"])
def test_a_step_that_is_interrupted_loses_nothing_and_can_be_tried_again(uninterrupted, tmp_path, monkeypatch, place):
    def interrupted(trainer):
        with monkeypatch.context() as patch:
            patch.setattr(place, lambda *_, **__: signal.raise_signal(signal.SIGINT))
            trainer.step()

    config = vpo_jax.TrainConfig(**FILEOPS, out=tmp_path / "run")
    with pytest.raises(KeyboardInterrupt), vpo_jax.Trainer(config) as trainer:
        trainer.step(), interrupted(trainer)
    with vpo_jax.Trainer(config) as trainer:
        assert trainer.steps_done == 1
        with pytest.raises(KeyboardInterrupt):
            interrupted(trainer)
        trainer.step(), trainer.step()
    assert metrics_of(tmp_path / "run") == uninterrupted


def test_a_methods_memory_metrics_and_tables_last_through_a_resume(run):
    def collect(step):
        step.memory = [*(step.memory or []), (step.number,)]
        step.metrics["remembered"], step.tables["own/steps.jsonl"] = len(step.memory), [{"steps": step.memory}]
        return step.sample(step.problems(1), 3) + step.sample(step.problems(2), 5)  # Groups may differ in size.

    own = vpo_jax.method(lambda key, x: kernels.group_normalize(x.values.sum((2, 3)), mask=x.mask), collect=collect)
    run(method=own, steps=1)
    folder = run(method=own)
    assert [(line["remembered"], line["rollouts"]) for line in metrics_of(folder)] == [(1, 13), (2, 13)]
    assert read_lines(folder / "own" / "steps.jsonl") == [{"format": 1, "steps": [[1], [2]]}]
    assert vpo_jax.evaluate(vpo_jax.EvalConfig(run=folder, prompts=4, pool=8, mesh="fsdp=1", workers=1)).prompts == 4


def test_a_second_rollout_takes_further_problems_for_the_same_step(config):
    with vpo_jax.Trainer(config(None)) as trainer:
        groups = trainer.rollout() + trainer.rollout()
        assert len({group.problem.index for group in groups}) == 8
        for wrong in (np.ones(8), np.ones((4, 8)), np.ones((8, 8, 3)), np.ones((8, 8, 1, 1))):
            with pytest.raises(UserError, match=r"Give \[B, G(, T)?\] = \(8, 8(, 1)?\)"):
                trainer.update(groups, wrong)
        metrics = trainer.update(groups, trainer.advantages(groups))
    assert (metrics["step"], metrics["rollouts"]) == (1, 64)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": lambda key, rewards: rewards.values}, r"Give \[B, G\] = \(4, 8\)"),
        (
            {"method": lambda key, rewards: np.argsort(np.array(rewards.lengths))},
            r"(?s)test_trainer.py, line.*jax.numpy",
        ),
        ({"method": lambda key, rewards: rewards.signals["oracle"]}, "KeyError: 'oracle'"),
        ({"method": lambda rewards: rewards}, r"function of \(key, rewards"),
        ({"method": lambda key, rewards, *, size: rewards}, "needs the option 'size'"),
        ({"method": f"{OWN}:absent"}, "Write --method=.*my_grpo"),
        ({"method": "python:mine"}, "Pass the method again"),
        ({"method": f"{OWN}:worst_case", "method_options": {"powre": 2}}, "Did you mean 'power'"),
        ({"method": f"{OWN}:worst_case", "method_options": {"power": "high"}}, "Give a number"),
        ({"method": f"{OWN}:my_grpo", "method_options": {"power": 2}}, "or option of .*my_grpo: 'power'"),
        ({"method": "vpo_pool", "method_options": {"num_weights": "0"}}, "num_weights is 0"),
        ({"learning_rat": 0.1}, "Did you mean 'learning_rate'"),
        ({"method": "vpo", "final_alpha": 0.1}, "needs both final_alpha and alpha_steps"),
        ({"method": lambda key, x: vpo_jax.Advantages(answers=x.lengths)}, r"Give \[B, G, M\] = \(4, 8, 1\)"),
        ({"method": lambda key, x: vpo_jax.Advantages()}, "are empty"),
        ({"loss": lambda x: x.logprobs * (x.advantages - x.advantages.mean())}, "how a step is split"),
        ({"loss": lambda x: x.logprobs * (x.entropy > jnp.quantile(x.entropy[:, 0], 0.8))}, "The loss failed"),
        ({"loss": lambda x: x.logprobs * (x.entropy > jnp.quantile(x.entropy, 0.8))}, "how a step is split"),
        ({"loss": lambda x: x.logprobs / x.advantages.std(-1, keepdims=True)}, "on padding"),
        ({"loss": lambda x: (x.logprobs, {"mean": x.entropy.mean()})}, "or a metric"),
        ({"loss": lambda x: x.logprobs - (x.step > 5) * x.logprobs.mean()}, "on padding"),
        ({"loss": lambda x: x.teacher_logprobs}, "Pass --teacher"),
        ({"loss": lambda x, *, power=1: x.logprobs, "loss_options": {"powre": 2}}, "Did you mean 'power'"),
        ({"method": vpo_jax.method(lambda key, x: x, defaults={"seed": 1})}, "Unknown default of a method"),
        ({"loss": lambda tokens: tokens.logprobs.mean()}, "without a sum or a mean"),
        ({"loss": lambda tokens: tokens.ratio}, "The loss failed: AttributeError"),
        ({"method": "vpo", "candidates": 1000, "max_new_tokens": 8}, "cannot hold 1000 answers"),
        ({"loss": "plain"}, r"--loss=path/to/file\.py:name"),
        ({"optimizer": optax.sgd}, "Give one from optax"),
        ({"callbacks": print}, "must be a list"),
        ({"callbacks": [3]}, "callbacks takes a function"),
        ({"log_to": ["wanb"]}, "Did you mean 'wandb'"),
    ],
)
def test_a_mistake_in_your_own_parts_is_named_before_anything_is_written(run, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        run(**settings)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("method", ["vpo_pool", "random_w", "gdpo", "max_at_k"])
def test_breaking_rules_earns_no_advantage_on_an_environment(maze_run, method):
    class Rash(vpo_jax.Environment):
        rules = (lambda world, action: vpo_jax.violation("down") if action.startswith("DOWN") else None,) * 3

        def reset(self, record):
            return 0, record["prompt"]

        def parse(self, world, reply):
            return reply

        def act(self, world, action):
            return vpo_jax.Move(world, done=True, success=True)

    maze = vpo_jax.task_class("maze")(small=True)
    data = [{"prompt": maze.prompt(record)} for record in maze.records("test")[:4]]
    settings = maze_run | {"task": Rash, "task_options": None, "data": data, "method": method, "kl_coef": 0.0}
    with vpo_jax.Trainer(vpo_jax.TrainConfig(**settings)) as trainer:
        groups = trainer.rollout()
        assert not trainer.advantages(groups).any()
        metrics = trainer.update(groups, trainer.advantages(groups))
    assert metrics["variance/violations"] > 0 and metrics["diversity"] == 0


def test_neither_sft_nor_the_warm_start_calls_the_reward(tmp_path):
    @vpo_jax.task(
        dimensions=["right"],
        example=lambda record, rng: "yes",
        mistake=lambda record, rng: "no",
        review=lambda public, answer: "wrong word",
    )
    def paid(record, answer):
        (tmp_path / "called").touch()
        return float(answer == "yes")

    settings = {"task": paid, "data": [{"prompt": "say it"}], "warm_start_steps": 2, "mesh": "fsdp=1"}
    with vpo_jax.Trainer(vpo_jax.TrainConfig(**settings, method="sft", prompts_per_step=32)) as trainer:
        groups = trainer.rollout()
        metrics = trainer.update(groups, trainer.advantages(groups))
    assert metrics["reward"] is None and metrics["grad_norm"] > 0 and not (tmp_path / "called").exists()
    shown = [(group.problem.prompting, group.episodes[0].turns[0].reply.text) for group in groups]
    assert {(x.verify.text, text) for x, text in shown if x.verify} == {
        ("yes", r"\boxed{True}"),
        ("no", r"\boxed{False}"),
    }
    assert {x.revise.feedback for x, _ in shown if x.revise} == {"wrong word"}


def test_a_policy_gives_its_logits_under_jit_and_grad(maze_run):
    policy = vpo_jax.load_policy(maze_run["model"], mesh="fsdp=2")
    expected = policy.logits(IDS)
    np.testing.assert_allclose(jax.jit(lambda policy, ids: policy.logits(ids))(policy, IDS), expected, atol=1e-5)
    np.testing.assert_allclose(jax.jit(policy.logits)(IDS), expected, atol=1e-5)
    assert jax.jit(jax.grad(lambda policy: policy.logits(IDS)[0, -1, 3]))(policy).params["norm.weight"].any()
    assert np.isnan(jax.jit(policy.logits)(np.array([[1, 2], [1, 10**6]]))).all((1, 2)).tolist() == [False, True]


def test_sft_with_several_demonstrations_is_cross_entropy_on_them_all():
    @vpo_jax.task(dimensions=["right"], example=lambda record, rng: rng.choice(["red", "green", "light blue"]))
    def colour(record, answer):
        return 1.0

    data = [{"prompt": "a colour"}, {"prompt": "any colour at all"}]
    settings = {"task": colour, "data": data, "warm_start_steps": 0, "mesh": "fsdp=1", "prompts_per_step": 2}
    config = vpo_jax.TrainConfig(**settings, method="sft", candidates=1, demonstrations=12, average="token")
    with vpo_jax.Trainer(config) as trainer:
        groups, logprobs = trainer.rollout(), []
        for turn in (episode.turns[0] for group in groups for episode in group.episodes):
            ids = np.concatenate([turn.context, turn.reply.token_ids])
            table = jax.nn.log_softmax(trainer.policy.logits(ids[None])[0])
            logprobs += [float(table[i - 1, ids[i]]) for i in range(len(turn.context), len(ids))]
        metrics = trainer.update(groups, trainer.advantages(groups))
    texts = [[episode.turns[0].reply.text for episode in group.episodes] for group in groups]
    assert [(len(own), len(set(own))) for own in texts] == [(12, 3)] * 2
    assert metrics["loss"] == pytest.approx(-statistics.fmean(logprobs), rel=1e-4)
