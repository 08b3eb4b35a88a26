"""`ppo`, and the interface for a learned part that it is written against."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file
from scipy import stats

import vpo_jax
from tests.kernels.test_gae import filtered
from tests.methods.test_steps import MODELS, TASKS
from tests.support import assert_trees_close, metrics_of, nearly, plan_of
from vpo_jax.methods.ppo import ppo
from vpo_jax.model.blocked import causal_attention
from vpo_jax.model.layers import Mixers
from vpo_jax.model.policy import decoder_of


def settings(task="maze", **own):
    shared = {"task": task, "task_options": TASKS[task], "model": MODELS / task, "method": "ppo", "mesh": "fsdp=1"}
    return vpo_jax.TrainConfig(**shared | {"prompts_per_step": 4, "group_size": 6, "workers": 1} | own)


def plainly(policy, head, sequences):
    """Each position's value, and the log-prob of the token after it, with every turn a sequence of its own."""
    decoder = decoder_of(policy)
    mixers = Mixers(lambda q, k, v, _, window: causal_attention(q, k, v, window), None)
    hidden = decoder(sequences[:, :-1], jnp.arange(sequences.shape[1] - 1), mixers).hidden
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(decoder.logits(hidden)), sequences[:, 1:, None], -1)[..., 0]
    return 10 * (hidden @ head["weight"] + head["bias"]), logprobs


@pytest.mark.parametrize("over", [None, "tokens"])
def test_a_step_has_the_advantages_and_the_gradient_of_the_formulas(over):
    def drawn(key, width):
        return {"weight": 0.01 * jnp.sin(jnp.arange(width)), "bias": jnp.full((), 0.02)}

    method = vpo_jax.method("ppo", head=ppo.head._replace(init=drawn))
    config = settings("tictactoe", method=method, optimizer=optax.sgd(1.0), gamma=0.9, gae_lambda=0.7, gae_over=over)
    with vpo_jax.Trainer(config) as trainer:
        groups, start = trainer.rollout(), jax.tree.map(np.array, trainer.policy)
        metrics = trainer.update(groups, trainer.advantages(groups))
        after = trainer.policy.params, {name[5:]: x for name, x in trainer._learner.state["head"].items()}

    episodes = [(group.problem, episode) for group in groups for episode in group.episodes]
    turns = [turn for _, episode in episodes for turn in episode.turns]
    sequences, sampled = np.zeros((len(turns), 129), np.int32), np.zeros((len(turns), 128), bool)
    for row, turn in enumerate(turns):
        sequences[row, : len(turn.context) + turn.reply.length] = [*turn.context, *turn.reply.token_ids]
        sampled[row, len(turn.context) - 1 :][: turn.reply.length] = True
    head = drawn(None, start.spec.architecture.width)
    values = iter(x[own] for x, own in zip(np.array(jax.jit(plainly)(start, head, sequences)[0]), sampled, strict=True))
    plays = []  # each episode's actions: their predictions, scores and numbers of tokens
    for problem, episode in episodes:
        own, scores = [next(values) for _ in episode.turns], [x.rewards[0] @ problem.weights for x in episode.turns]
        if over is None:
            plays.append((np.array([x[0] for x in own]), np.array(scores), [*map(len, own)]))
        else:
            scores = np.concatenate([np.eye(len(x))[-1] * score for x, score in zip(own, scores, strict=True)])
            plays.append((np.concatenate(own), scores, [1] * len(scores)))
    returns = np.concatenate([filtered(scores, 0 * scores, 0.9, 1) for _, scores, _ in plays])
    values = [returns.mean() + returns.std() * own for own, *_ in plays]
    gains = np.concatenate([filtered(play[1], own, 0.9, 0.7) for play, own in zip(plays, values, strict=True)])
    values, sizes = np.concatenate(values), np.concatenate([play[2] for play in plays])
    whitened, targets = np.repeat([stats.zscore(gains), (gains + values - returns.mean()) / returns.std()], sizes, 1)

    def loss(params, head):
        found, logprobs = plainly(dataclasses.replace(start, params=params), head, sequences)
        return jnp.mean((found[sampled] - targets) ** 2 - whitened * logprobs[sampled])

    moved = jax.tree.map(np.subtract, (start.params, head), after)
    for found, wanted in zip(moved, jax.jit(jax.grad(loss, (0, 1)))(start.params, head), strict=True):
        assert_trees_close(found, wanted, 5e-4)
    assert metrics["explained_variance"] == pytest.approx(1 - (returns - values).var() / returns.var(), abs=1e-4)


def test_the_critic_resumes_exactly_is_sharded_and_stays_out_of_an_export(tmp_path):
    config = settings(steps=3, curriculum="informative")
    whole = vpo_jax.train(dataclasses.replace(config, out=tmp_path / "whole"))
    for name, mesh in ("stopped", "fsdp=1"), ("moved", "fsdp=2,tp=2"):
        vpo_jax.train(dataclasses.replace(config, out=tmp_path / name, steps=2))
        with vpo_jax.Trainer(dataclasses.replace(config, out=tmp_path / name, mesh=mesh)) as trainer:
            trainer.step()
            weight = trainer._learner.state["head"]["head:weight"]
    assert metrics_of(tmp_path / "stopped") == (lines := metrics_of(whole))
    assert metrics_of(tmp_path / "moved") == nearly(lines)
    assert abs(lines[0]["explained_variance"]) < 1e-6 < abs(lines[2]["explained_variance"])
    assert weight.addressable_shards[0].data.size == weight.size // 2
    vpo_jax.export(whole, tmp_path / "model", mesh="fsdp=1")
    names = [
        {x for file in Path(folder).glob("*.safetensors") for x in load_file(file)}
        for folder in (tmp_path / "model", MODELS / "maze")
    ]
    assert names[0] == names[1] != set()


@pytest.mark.parametrize("over", ["tokens", "turns"])
def test_the_rewards_scale_is_of_no_account_and_equal_rewards_give_no_gradient(over):
    rng = np.random.default_rng(0)
    given = {"mask": np.ones((2, 3), bool), "weights": np.full((2, 1), 0.1), "predictions": rng.normal(size=(2, 3, 8))}
    rewards = vpo_jax.Rewards(*[None] * 13)._replace(**given, turn_lengths=rng.integers(1, 8, (2, 3, 1)))
    scores = rng.random((2, 3, 1, 1))
    estimate = jax.jit(lambda x: ppo(None, rewards._replace(turn_values=x), gae_over=over))
    assert_trees_close(estimate(1000 * scores), estimate(scores), 1e-4)
    assert not getattr(estimate(0 * scores + 0.7), over).any()


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"predict": lambda weights, hidden: hidden}, "head"),
        ({"loss": lambda predictions, targets: (predictions - targets).mean()}, "one number for each token"),
    ],
)
def test_a_head_of_the_wrong_shape_is_refused_before_the_model_loads(part, message):
    with pytest.raises(vpo_jax.UserError, match=message):
        plan_of(method=vpo_jax.method("ppo", head=ppo.head._replace(**part)))


def test_a_critic_needs_no_group_and_an_unknown_loss_names_the_known():
    assert plan_of(method="ppo", group_size=1).loss.head
    with pytest.raises(vpo_jax.UserError, match="Did you mean 'cispo'"):
        plan_of(loss="cispoo")
