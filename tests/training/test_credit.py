"""Advantages for answers and tokens, `trainer.tokens`, `trainer.state`, and what a loss can read."""

import dataclasses
import shutil

import jax
import numpy as np
import optax
import pytest

import vpo_jax
from tests.support import assert_trees_close, metrics_of, plain_logprobs, repeated
from tests.training.test_trainer import FILEOPS
from vpo_jax import Advantages, Candidate, Episode, Group, Reply, Turn, UserError
from vpo_jax.training.assembly import open_run
from vpo_jax.training.batching import minibatches
from vpo_jax.training.credit import by_token
from vpo_jax.types import Feedback

SETS = {"method": "vpo", "max_new_tokens": None, "kl_coef": 0.0}


def gradient(trainer, groups, advantages):
    (rows,) = minibatches(groups, advantages, trainer._plan.batching)
    return trainer._learner.gradient(rows)[0]


def with_reasoning(episode):
    """The episode, as if its first two tokens were reasoning."""
    (turn,) = episode.turns
    first, *rest = turn.feedback.candidates
    feedback = Feedback((dataclasses.replace(first, span=(2, first.span[1])), *rest))
    return dataclasses.replace(episode, turns=(dataclasses.replace(turn, feedback=feedback),))


@pytest.mark.parametrize(("free_form", "mesh"), [(False, "fsdp=1"), (True, "fsdp=1"), (False, "fsdp=2,tp=2")])
def test_equal_advantages_give_the_episodes_gradient_and_one_answers_reaches_only_it(config, free_form, mesh):
    with vpo_jax.Trainer(config(None, **SETS, free_form=free_form, mesh=mesh)) as trainer:
        groups = trainer.rollout()
        values = np.random.default_rng(0).normal(size=(4, 8, 1)).astype("float32")
        expected = gradient(trainer, groups, Advantages(values[..., 0]))
        longest = max(episode.length for group in groups for episode in group.episodes)
        spans = [[x.span for x in episode.candidates] for group in groups for episode in group.episodes]
        values_of_answers = values * np.reshape([min(own)[0] == 0 for own in spans], values.shape)  # without reasoning
        assert values_of_answers.astype(bool).mean() > 0.8
        assert_trees_close(gradient(trainer, groups, Advantages(tokens=values.repeat(longest, -1))), expected)
        assert_trees_close(
            gradient(trainer, groups, Advantages(answers=values_of_answers.repeat(3, -1))),
            gradient(trainer, groups, Advantages(values_of_answers[..., 0])),
        )

        whole = [x for x in groups[0].episodes if all(answer.text for answer in x.candidates)]
        (turn,) = (episode := with_reasoning(next(x for x in whole if x.candidates[0].span[0] == 0))).turns
        found = gradient(trainer, [Group(groups[0].problem, (episode,))], Advantages(answers=np.array([[[0, 1.0, 0]]])))
        start, end = episode.candidates[1].span
        assert trainer.policy.tokenizer.decode(turn.reply.token_ids[start:end]).startswith("<route_2>")
        sequences, where = repeated([(turn.context, turn.reply.token_ids)])
        own = np.isin(np.arange(len(turn.reply.token_ids)), [0, 1, *range(start, end)]) & turn.reply.sampled
        drawn = turn.reply.token_ids if turn.reply.drawn is None else turn.reply.drawn

        def plain(policy):
            table = jax.nn.log_softmax(policy.logits(sequences[:, :-1]))[where]
            return -table[np.flatnonzero(own), drawn[own]].sum() / episode.length

        assert_trees_close(found, jax.jit(jax.grad(plain))(trainer.policy).params, 1e-4)


@pytest.mark.parametrize("credit", ["greedy", "unbiased"])
def test_vpo_pool_gives_each_answer_its_credit_and_the_reasoning_the_whole_replys(config, credit):
    settings = SETS | {"method": "vpo_pool", "candidates": 3, "k": 9, "credit": credit}
    with vpo_jax.Trainer(config(None, **settings)) as trainer:
        rewards, advantages = trainer.rewards(groups := trainer.rollout()), trainer.advantages(groups)
        assert trainer.update(groups, advantages)["grad_norm"] > 0
    key = jax.random.fold_in(jax.random.key(0), 1)
    expected = jax.jit(lambda x: vpo_jax.kernels.answer_advantages(key, x, k=9, credit=credit))(rewards.values)
    for b, g in np.argwhere(np.abs(expected).min(-1) > 0)[:5].tolist() or pytest.fail("No reply has three credits."):
        episode = with_reasoning(groups[b].episodes[g])
        (values,), sampled = by_token(episode, advantages, b, g), episode.turns[0].reply.sampled
        for (start, end), own in zip((x.span for x in episode.candidates), expected[b, g], strict=True):
            np.testing.assert_allclose(values[start:end][sampled[start:end]], own, atol=1e-4)
        whole = expected[b, g].sum() if credit == "greedy" else expected[b, g, 0]
        np.testing.assert_allclose(values[:2][sampled[:2]], whole, atol=1e-4)


@pytest.mark.parametrize(("k", "message"), [(10, "multiple of candidates=3"), (24, "under group_size × candidates")])
def test_a_search_of_sets_takes_some_whole_replies(config, k, message):
    with pytest.raises(UserError, match=message):
        vpo_jax.Trainer(config(None, method="vpo_pool", candidates=3, k=k))


def test_a_token_gets_the_sum_of_its_levels_and_a_missing_answer_shares_the_last_token():
    def turn(drawn, spans, attempt=0):
        reply = Reply("", np.ones(len(drawn), int), np.zeros(len(drawn)), "stop", drawn=np.array(drawn))
        answers = tuple(Candidate("", None, (), False, span=span) for span in spans)
        return Turn(np.ones(1, int), reply, np.zeros((3, 1)), Feedback(answers), attempt=attempt)

    answers = np.array([[[1.0, 2.0, 8.0]]])
    episode = Episode((turn([1, -1, 1, -1, 1, 1], [(1, 3), (3, 6), (5, 6)]),), "done")
    assert by_token(episode, Advantages(answers=answers), 0, 0)[0].tolist() == [11, 0, 1, 0, 2, 5]
    attempts = Episode((turn([1, -1, 1], [(0, 3)]), turn([1], [(0, 1)], attempt=2)), "done")
    every = Advantages(np.array([[1000.0]]), np.array([[[100.0, 200.0]]]), answers, np.array([[[10.0, 20, 30, 99]]]))
    assert [x.tolist() for x in by_token(attempts, every, 0, 0)] == [[1111, 0, 1121], [1238]]


def test_tokens_are_the_sampled_ones_of_all_turns_under_the_present_weights():
    with vpo_jax.Trainer(vpo_jax.TrainConfig(**FILEOPS, learning_rate=1e-4)) as trainer:
        groups = trainer.rollout()
        before = trainer.tokens(groups)
        np.testing.assert_allclose(before.logprobs, before.old_logprobs, atol=1e-4)
        assert before.scripted[:, -1, 0].all() and not before.scripted[:, :-1].any() and before.step == 1
        assert before.reference_logprobs is before.teacher_logprobs is None
        trainer.update(groups, Advantages(tokens=1.0 * before.mask))
        tokens, turns = trainer.tokens(groups), groups[1].episodes[2].turns
        sequences, where = repeated([(turn.context, turn.reply.token_ids) for turn in turns])
        logprobs, entropy = (x[where] for x in jax.jit(plain_logprobs)(trainer.policy, sequences))
    own = tokens.mask[1, 2]
    assert len(turns) > 1 and tokens.ids[1, 2][own].tolist() == sequences[:, 1:][where].tolist()
    np.testing.assert_allclose([tokens.logprobs[1, 2][own], tokens.entropy[1, 2][own]], [logprobs, entropy], atol=1e-4)
    assert tokens.logprobs.sum() > before.logprobs.sum() + 0.1


def test_a_loss_reads_ids_step_teacher_and_options_and_its_metrics_do_not_depend_on_the_split(config, maze_run):
    def loss(tokens, *, power=1):
        shown = {"id": tokens.ids, "when": tokens.step, "power": power, "teacher": tokens.teacher_logprobs}
        return -tokens.advantages * tokens.logprobs, shown

    settings = {"loss": loss, "loss_options": {"power": "2"}, "teacher": maze_run["model"], "teacher_coef": 0.0}
    with vpo_jax.Trainer(config(None, **settings, optimizer=optax.sgd(0.1), micro_batch_tokens=64)) as trainer:
        trainer.step()
        tokens = trainer.tokens(groups := trainer.rollout())
        line = trainer.update(groups, Advantages(trainer.advantages(groups), metrics={"mine": np.float32(3)}))
        with pytest.raises(UserError, match="The metric 'reward'"):
            trainer.update(groups, Advantages(np.ones((4, 8)), metrics={"reward": 1}))
    expected = [tokens.ids[tokens.mask].mean(), 2, 2, tokens.teacher_logprobs[tokens.mask].mean(), 3]
    assert [line[x] for x in ("id", "when", "power", "teacher", "mine")] == pytest.approx(expected, rel=1e-4)


def test_state_is_saved_as_it_was_when_the_next_step_began(config, tmp_path):
    with pytest.raises(ZeroDivisionError), vpo_jax.Trainer(config(checkpoint_every=1)) as trainer:
        trainer.state["groups"] = groups = trainer.rollout()
        trainer.update(groups, trainer.advantages(groups))
        trainer.state["adam"] = optax.adam(0.1).init({"w": jax.numpy.ones(2)})
        trainer.rollout()
        trainer.state["half a step"] = True
        shutil.copytree(tmp_path / "run", tmp_path / "killed")
        _ = 1 / 0
    for name in ("run", "killed"):
        with vpo_jax.Trainer(config(name)) as trainer:
            assert list(trainer.state) == ["groups", "adam"] and trainer.state["adam"][0].mu["w"].tolist() == [0, 0]
            np.testing.assert_array_equal(
                trainer.rewards(trainer.state["groups"]).values, trainer.rewards(groups).values
            )
            trainer.state["key"] = jax.random.key(3)
    with pytest.raises(UserError, match=r"trainer\.state is saved"), vpo_jax.Trainer(config()) as trainer:
        assert trainer.state["key"] == jax.random.key(3)
        trainer.state["generator"] = (x for x in ())
        trainer.step()


def test_the_trainer_takes_the_source_and_the_sampler_that_it_is_given(config, tmp_path):
    class Scripted:
        """A sampler that compiles nothing."""

        def __init__(self, policy, chat, sampling):
            self.ids = chat.reply_ids("DOWN", np.zeros(1, np.int32))

        def submit(self, requests):
            self.requests = requests

        def results(self):
            yield {x.id: Reply("DOWN", self.ids, np.zeros(len(self.ids)), "stop") for x in self.requests}

    def start():
        given = open_run(config(kl_coef=0.0))
        source = given.actor.sources[""]
        source.observe = lambda groups, _: source.state.update(seen=source.state.get("seen", 0) + len(groups))
        return vpo_jax.Trainer(dataclasses.replace(given, actor=dataclasses.replace(given.actor, sampler=Scripted)))

    for _ in range(2):
        with start() as trainer:
            trainer.step()
    assert trainer._progress.sources == {"": {"position": 8, "seen": 8}}
    assert [line["reply_tokens"] for line in metrics_of(tmp_path / "run")] == [2, 2]
