import contextlib
import dataclasses
import sys
import time

import cloudpickle
import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import SMOL, assert_trees_close, plain_logprobs, repeated, small_policy
from vpo_jax.model.hugging_face import find_model
from vpo_jax.rollouts.metrics import episode_metrics
from vpo_jax.rollouts.problems import pose
from vpo_jax.run import assembly, defaults
from vpo_jax.sampling.chat import Chat
from vpo_jax.training import collection
from vpo_jax.training.batching import episode_rows, weighted_rows
from vpo_jax.training.learner import Learner
from vpo_jax.training.trainer import problem_stream
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool


class Countdown(vpo_jax.Environment):
    """Lasts as many turns as its record says, whatever is written. Its second turn may go wrong."""

    growing_chat = True
    default_turns = 4
    deadline = 2.0

    def reset(self, record):
        return (record["turns"], record.get("fault"), 0), f"{record['turns']} to go."

    def parse(self, world, reply):
        return None if world[1:] == ("unparsed", 1) else reply

    def act(self, world, action):
        left, fault, taken = world
        if taken and fault == "crash":
            raise RuntimeError("boom")
        if taken and fault == "timeout":
            time.sleep(60)
        seen = f"{left - 1} to go." * (99 if fault == "context" else 1)
        return vpo_jax.Move((left - 1, fault, taken + 1), seen, left == 1, left == 1)


class FreshCountdown(Countdown):
    growing_chat = False


@pytest.fixture(scope="module", autouse=True)
def _send_classes_by_value():
    """Workers could import this module, but it would load JAX in them."""
    cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def chat():
    """A real template. One id in four ends a reply, so that some replies end and some are cut."""
    real = Chat.load(find_model(SMOL, weights=False))
    return dataclasses.replace(real, stop_ids=(*real.stop_ids, *range(4, real.size, 4)))


def policy_on(mesh="fsdp=1"):
    return small_policy(mesh, sizes={"vocab_size": 49152, "layers": 2})


@contextlib.contextmanager
def collecting(task, chat, policy, **settings):
    config = vpo_jax.TrainConfig(method="outcome", max_new_tokens=4, group_size=2, kl_coef=0.0, **settings)
    config = defaults.fill_training(config, task, 200, policy.spec.mesh)
    with VerifierPool(task, workers=2) as pool:
        yield config, assembly.make_collector(config, task, chat, pool, policy.spec.mesh)


def play(task, chat, records, policy):
    with collecting(task, chat, policy) as (config, collector):
        problems = [pose(task, chat, index, record, Prompting()) for index, record in enumerate(records)]
        return config, collector, collector.sample(policy, problems, 2, (0,))


RECORDS = [{"turns": 3}, {"turns": 1}, {"turns": 4}]


@pytest.mark.parametrize("task", [Countdown(), FreshCountdown()], ids=["growing", "fresh"])
def test_each_turns_advantage_lands_on_its_own_tokens_with_their_sampling_logprobs(task, chat):
    config, collector, groups = play(task, chat, RECORDS, policy_on())
    episodes = [episode for group in groups for episode in group.episodes]
    assert [len(episode.turns) for episode in episodes] == [3, 3, 1, 1, 4, 4]
    rows = []
    for episode in episodes:
        own = episode_rows(episode, [1.0, 2.0, 3.0, 4.0])
        assert len(own) == (1 if task.growing_chat else len(episode.turns))
        tokens, advantages = (np.concatenate([getattr(row, x) for row in own]) for x in ("tokens", "advantages"))
        for number, turn in enumerate(episode.turns, 1):
            np.testing.assert_array_equal(tokens[advantages == number], turn.reply.tokens)
        rows += own
    last = chat.tokenizer.decode(episodes[0].turns[-1].context)
    assert last.endswith("<|im_end|>\n<|im_start|>user\n1 to go.<|im_end|>\n<|im_start|>assistant\n")
    assert ("3 to go." in last) == task.growing_chat

    sequences, where = repeated([(row.prompt, row.tokens) for row in rows])
    logprobs = jax.jit(lambda policy: plain_logprobs(policy, sequences)[0])(policy_on())[where]
    written, old = (np.concatenate([getattr(row, x) for row in rows]) for x in ("written", "old_logprobs"))
    np.testing.assert_allclose(old[written], logprobs[written], atol=1e-4)
    learner = Learner(config, policy_on(), collector.sampler.distribution.softmax)
    _, stats = learner.gradient(weighted_rows(groups, np.ones((3, 2, 4)), np.ones((3, 2), bool), "token", 4))
    assert stats["logprob_gap"] < 1e-5 and stats["loss"] == pytest.approx(-1, abs=1e-5)


def test_a_growing_chat_on_a_mesh_equals_one_on_one_device(chat):
    def tokens(mesh):
        groups = play(Countdown(), chat, RECORDS, policy_on(mesh))[2]
        return [turn.reply.tokens.tolist() for group in groups for episode in group.episodes for turn in episode.turns]

    assert tokens("fsdp=2,tp=2") == tokens("fsdp=1")


def test_coarse_padding_changes_neither_episodes_nor_gradient(chat):
    def outcome(task):
        config, collector, groups = play(task, chat, RECORDS, policy_on())
        assert collector.sampler.few_shapes == task.small
        config = dataclasses.replace(config, kl_coef=0.0)
        learner = Learner(config, policy_on(), collector.sampler.distribution.softmax, task.small)
        rows = weighted_rows(groups, np.ones((3, 2, 4)), np.ones((3, 2), bool), "token", 4)
        return [row.tokens.tolist() for row in rows], learner.gradient(rows)[0]

    (tokens, gradient), (coarse_tokens, coarse_gradient) = outcome(Countdown()), outcome(Countdown(small=True))
    assert coarse_tokens == tokens
    assert_trees_close(coarse_gradient, gradient)


@pytest.mark.parametrize(
    ("task", "faults"),
    [(Countdown(), ["crash", "timeout", "context"]), (FreshCountdown(), ["unparsed", "context", "crash"])],
    ids=["growing", "fresh"],
)
def test_a_fault_ends_only_its_own_episode_and_is_counted(task, faults, chat):
    records = [*({"turns": 3, "fault": fault} for fault in faults), {"turns": 9}, {"turns": 2}]
    groups = play(task, chat, records, policy_on())[2]
    metrics = episode_metrics(groups)
    assert [metrics[f"stop/{stop}"] for stop in [*faults, "turn_limit"]] == [0.2] * 4
    assert [episode.figures()["success"] for episode in groups[-1].episodes] == [1, 1]


def test_an_unparsed_action_costs_a_growing_chat_only_the_turn(chat):
    class Picky(Countdown):
        def refuse(self, world):
            return vpo_jax.Move((*world[:2], 2), "What?")

    episode = play(Picky(), chat, [{"turns": 2, "fault": "unparsed"}, *RECORDS[1:]], policy_on())[2][0].episodes[0]
    assert [turn["rewards"]["oracle"] for turn in episode.transcript("")] == [0, -1, 0]
    assert episode.figures()["success"] == 1


def test_a_states_value_counts_only_the_turns_that_are_left(chat):
    task, policy = FreshCountdown(), policy_on()
    with collecting(task, chat, policy, prompts_per_step=2, value_rollouts=2) as (config, collector):
        stream = problem_stream(config, task, chat, [{"turns": 4}, {"turns": 5}])
        groups = collection.sample_with_values(collection.Step(1, config, stream, collector, policy)).groups
    values = {group.problem.record["turns"]: [turn.value for turn in group.episodes[0].turns] for group in groups}
    assert values == {4: [1, 1, 1, 1], 5: [0, 0, 0, 0]}
