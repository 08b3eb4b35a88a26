import asyncio
import dataclasses
import sys
import time
from pathlib import Path

import cloudpickle
import jax
import numpy as np
import pytest

import vpo_jax
from tests.support import SMOL, assert_trees_close, plain_logprobs, plan_of, repeated, small_policy
from vpo_jax.model.hugging_face import find_model
from vpo_jax.model.logprobs import Softmax
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.metrics import episode_metrics, step_metrics, transcript
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.sampling.engine import Engine
from vpo_jax.tasks.awaiting import resolve
from vpo_jax.training.assembly import assemble
from vpo_jax.training.batching import episode_rows, minibatches
from vpo_jax.training.credit import by_token
from vpo_jax.training.learner import Learner
from vpo_jax.training.trainer import Trainer
from vpo_jax.types import Advantages, Prompting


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


def run_of(task, **settings):
    shared = {"method": "outcome", "max_new_tokens": 4, "group_size": 2, "kl_coef": 0.0}
    return plan_of(task=task, context=getattr(task, "context", 200), **shared | settings)


def part_plan(task):
    return run_of(task).plan.parts[""]


def play(task, chat, records, policy):
    plan, problems = part_plan(task), [pose(task, chat, i, record, Prompting()) for i, record in enumerate(records)]
    with PoolScorer(task, workers=2, shared=False) as scorer:
        return Collector(task, chat, Engine(policy, chat, plan.sampling), scorer, plan.limits).sample(
            problems, 2, [(0,)]
        )


def gradient_of(task, chat, groups):
    run = run_of(task)
    learner = Learner(policy_on(), Softmax(1.0, chat.size), run.loss, run.optimizer, run.plan.batching)
    return learner.gradient(minibatches(groups, Advantages(np.ones((3, 2))), run.plan.batching)[0])


RECORDS = [{"turns": 3}, {"turns": 1}, {"turns": 4}]


@pytest.mark.parametrize("task", [Countdown(), FreshCountdown()], ids=["growing", "fresh"])
def test_each_turns_advantage_lands_on_its_own_tokens_with_their_sampling_logprobs(task, chat):
    groups = play(task, chat, RECORDS, policy_on())
    episodes = [episode for group in groups for episode in group.episodes]
    assert [len(episode.turns) for episode in episodes] == [3, 3, 1, 1, 4, 4]
    rows = []
    for episode in episodes:
        own = episode_rows(episode, by_token(episode, Advantages(turns=np.arange(1.0, 5)[None, None]), 0, 0))
        assert len(own) == (1 if task.growing_chat else len(episode.turns))
        tokens, advantages = (np.concatenate([getattr(row, x) for row in own]) for x in ("tokens", "advantages"))
        for number, turn in enumerate(episode.turns, 1):
            np.testing.assert_array_equal(tokens[advantages == number], turn.reply.token_ids)
        rows += own
    last = chat.tokenizer.decode(episodes[0].turns[-1].context)
    assert last.endswith("<|im_end|>\n<|im_start|>user\n1 to go.<|im_end|>\n<|im_start|>assistant\n")
    assert ("3 to go." in last) == task.growing_chat

    sequences, where = repeated([(row.prompt, row.tokens) for row in rows])
    logprobs = jax.jit(lambda policy: plain_logprobs(policy, sequences)[0])(policy_on())[where]
    written, old = (np.concatenate([getattr(row, x) for row in rows]) for x in ("weights", "old_logprobs"))
    np.testing.assert_allclose(old[written > 0], logprobs[written > 0], atol=1e-4)
    _, stats = gradient_of(task, chat, groups)
    assert stats["logprob_gap"] < 1e-5 and stats["loss"] == pytest.approx(-1, abs=1e-5)


def test_a_growing_chat_on_a_mesh_equals_one_on_one_device(chat):
    def tokens(mesh):
        groups = play(Countdown(), chat, RECORDS, policy_on(mesh))
        return [
            turn.reply.token_ids.tolist() for group in groups for episode in group.episodes for turn in episode.turns
        ]

    assert tokens("fsdp=2,tp=2") == tokens("fsdp=1")


def test_coarse_padding_changes_neither_episodes_nor_gradient(chat):
    def outcome(task):
        groups = play(task, chat, RECORDS, policy_on())
        assert part_plan(task).sampling.few_shapes == run_of(task).plan.batching.few_shapes == task.small
        tokens = [turn.reply.token_ids.tolist() for group in groups for x in group.episodes for turn in x.turns]
        return tokens, gradient_of(task, chat, groups)[0]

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
    groups = play(task, chat, records, policy_on())
    metrics = step_metrics(groups)
    assert [metrics[f"stop/{stop}"] for stop in [*faults, "turn_limit"]] == [0.2] * 4
    assert [episode_metrics(episode)["success"] for episode in groups[-1].episodes] == [1, 1]


def test_an_unparsed_action_costs_a_growing_chat_only_the_turn(chat):
    class Picky(Countdown):
        def refuse(self, world):
            return vpo_jax.Move((*world[:2], 2), "What?")

    group = play(Picky(), chat, [{"turns": 2, "fault": "unparsed"}, *RECORDS[1:]], policy_on())[0]
    episode = group.episodes[0]
    assert [turn["rewards"]["oracle"] for turn in transcript(group.problem, episode)] == [0, -1, 0]
    assert episode_metrics(episode)["success"] == 1


def test_a_states_value_counts_only_the_turns_that_are_left(chat):
    run = run_of(FreshCountdown(), method="mc_pr", prompts_per_step=2, value_rollouts=2, workers=2)
    setup = dataclasses.replace(run.parts[""].setup, records=[{"turns": 4}, {"turns": 5}])
    run = dataclasses.replace(run, parts={"": run.parts[""]._replace(setup=setup)})
    with Trainer(assemble(run, chat, policy_on())) as trainer:
        groups = trainer.rollout()
    values = {x.problem.record["turns"]: [turn.signals["value"] for turn in x.episodes[0].turns] for x in groups}
    assert values == {4: [1, 1, 1, 1], 5: [0, 0, 0, 0]}


def test_a_reply_that_is_cut_in_the_middle_of_a_chat_counts_as_truncated(chat):
    groups = play(Countdown(), chat, [{"turns": 4}, {"turns": 9}, {"turns": 1}], policy_on())
    episodes = [episode for group in groups for episode in group.episodes]
    cut = [[turn.reply.token_ids[-1] not in chat.stop_ids for turn in episode.turns] for episode in episodes]
    assert any(any(own) and not own[-1] for own in cut)
    assert step_metrics(groups)["truncated"] == np.mean([any(own) for own in cut])
    (rows,) = minibatches(groups, Advantages(np.ones((3, 2))), run_of(Countdown(), mask_truncated=True).plan.batching)
    assert len(rows) == sum(not any(own) for own in cut)


def test_replies_are_scored_while_others_are_still_being_written(chat, tmp_path):
    """The sampler holds its second reply back until the first has reached the verifier."""

    class Noting(Countdown):
        def act(self, world, action):
            (tmp_path / action).touch()
            return super().act(world, action)

    class Waiting(list):
        submit = list.extend

        def results(self):
            while self:
                request, deadline = self.pop(0), time.monotonic() + 60
                while request.id and not (tmp_path / "0").exists():
                    assert time.monotonic() < deadline
                    time.sleep(0.01)
                yield {request.id: vpo_jax.Reply(str(request.id), np.ones(1, int), np.zeros(1), "stop")}

    with PoolScorer(task := Noting(), workers=1, shared=False) as scorer:
        collector = Collector(task, chat, Waiting(), scorer, part_plan(task).limits)
        (group,) = collector.sample([pose(task, chat, 0, {"turns": 1}, Prompting())], 2, [(0,)])
    assert [episode.rewards.item() for episode in group.episodes] == [1, 1]


class Relay(Countdown):
    """The turn that a record names waits until the episodes of another record have all ended."""

    deadline, context = 300.0, 999

    def reset(self, record):
        return (record, 0), f"{record['turns']} to go."

    def act(self, world, action):
        record, taken = world[0], world[1] + 1
        while taken == record.get("waits_at") and len(list(Path(record["folder"]).glob(record["waits_for"]))) < 2:
            resolve(asyncio.sleep(0.01))
        if done := taken == record["turns"]:
            Path(record["folder"], f"{taken}-{time.time_ns()}").touch()
        return vpo_jax.Move((record, taken), "Go on. " * (30 if "waits_at" in record else 2) * taken, done, done)


def test_a_slow_call_holds_up_no_other_chat_and_changes_no_bit(chat, tmp_path):
    def replies(name, *waits):
        (folder := tmp_path / name).mkdir()
        records = [
            {"turns": turns, "folder": str(folder), **own} for turns, own in zip([3, 1, 4, 2], waits, strict=True)
        ]
        episodes = [x for group in play(Relay(), chat, records, policy_on()) for x in group.episodes]
        assert [len(x.turns) for x in episodes] == [3, 3, 1, 1, 4, 4, 2, 2] and not any(x.failed for x in episodes)
        return [(turn.reply.token_ids, turn.reply.logprobs, turn.reply.entropy) for x in episodes for turn in x.turns]

    # The first outgrows the batch's pages, for which it waits until the others have ended.
    slow = replies("slow", {"waits_at": 1, "waits_for": "4-*"}, {"waits_at": 1, "waits_for": "2-*"}, {}, {})
    np.testing.assert_equal(slow, replies("quick", {"waits_at": 0}, {"waits_at": 0}, {}, {}))
