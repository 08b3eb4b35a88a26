"""Chats and groups through the collector, with real templates and workers, and a scripted sampler."""

import json

import numpy as np
import pytest

import vpo_jax
from tests.sampling.chat_models import AGENT, TOOLS, chat_of
from tests.support import plan_of
from vpo_jax.config.plan import Limits
from vpo_jax.errors import UserError, warn_once
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.tasks.adapters.chats import Chats
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.training.advantages import gather_rewards
from vpo_jax.training.batching import episode_rows
from vpo_jax.training.planning import open_tasks
from vpo_jax.types import Prompting


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_of(tmp_path_factory.mktemp("model"), "qwen")


class Scripted(list):
    """Finishes one reply at a time, the last first, with empty parts between."""

    submit, keep = list.extend, lambda *_: None

    def __init__(self, texts, stop):
        self.texts, self.stop = texts, stop

    def results(self):
        while self:
            row = self.pop().id
            yield from ({}, {row: vpo_jax.Reply(self.texts[row], np.ones(1, int), np.zeros(1), self.stop)})


def posed(task, chat, records):
    return [pose(task, chat, i, record, Prompting()) for i, record in enumerate(read_records(task, records))]


def sample(task, chat, records, texts, stop="stop"):
    limits = Limits(max_prompt_tokens=900, max_new_tokens=9, max_context_tokens=999)
    with PoolScorer(task, workers=1, shared=False) as scorer:
        collector = Collector(task, chat, Scripted(texts, stop), scorer, limits)
        return collector.sample(posed(task, chat, records), len(texts) // len(records), [(0,)])


def taught(task, chat, record, context=999):
    """Each row of a record's demonstration, as all of its text and as the text that has a loss."""
    collector = Collector(
        task, chat, None, None, Limits(max_prompt_tokens=1, max_new_tokens=1, max_context_tokens=context)
    )
    (group,) = collector.demonstrate(posed(task, chat, [record]), (0,))
    rows, decode = episode_rows(group.episodes[0]), chat.tokenizer.decode
    return [(decode([*row.prompt, *row.tokens]), decode(row.tokens[row.weights > 0])) for row in rows]


FUNCTION = make_task(vpo_jax.task(dimensions=["one"])(lambda record, answer: 1))
CALL = '<tool_call>weather {"city": "Oslo"}</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("task", "record"),
    [
        (Chats(), {"messages": AGENT}),
        (Chats(), {"Messages": json.dumps([*AGENT, AGENT[0]])}),
        (Chats(), {"messages": [{**x, "role": f" {x['role'].title()}"} for x in AGENT]}),
        (Chats(), {"prompt": AGENT[:1], "completion": AGENT[1:]}),
        (FUNCTION, {"messages": AGENT}),
        (FUNCTION, {"prompt": AGENT[0]["content"], "completion": AGENT[1:]}),
        (make_task("tool"), {"prompt": AGENT[:1], "completion": AGENT[1:], "reward_model": {"ground_truth": "a"}}),
    ],
)
def test_loss_is_on_every_assistant_message_of_one_row_that_is_the_templates_text(chat, task, record):
    whole = chat.tokenizer.apply_chat_template(AGENT, tools=TOOLS, tokenize=False).removesuffix("\n")
    assert taught(task, chat, record | {"tools": TOOLS}) == [(whole, CALL + "It is.<|im_end|>")]


def test_a_message_of_weight_0_is_only_context(chat):
    ((text, trained),) = taught(Chats(), chat, {"messages": [AGENT[0], {**AGENT[1], "weight": 0}, *AGENT[2:]]})
    assert CALL in text and trained == "It is.<|im_end|>"


def test_a_completion_continues_a_begun_reply(chat):
    for completion in (" is.", [{"role": "assistant", "content": " is."}]):
        record = {"prompt": [AGENT[0], {"role": "assistant", "content": "It"}], "completion": completion}
        ((text, trained),) = taught(Chats(), chat, record)
        assert text.endswith("assistant\nIt is.<|im_end|>") and trained == " is.<|im_end|>"


def test_messages_past_the_context_are_left_out_with_a_warning(chat, caplog):
    warn_once.cache_clear()
    assert taught(Chats(), chat, {"messages": AGENT}, context=70)[0][1] == CALL
    assert "Record 0 is over 70 tokens" in caplog.text


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ({"messages": AGENT[:1]}, "no assistant message"),
        ({"messages": [AGENT[0], {"role": "robot", "content": "a"}, *AGENT]}, "role 'robot'"),
        ({"question": "?"}, "pass --task"),
    ],
)
def test_a_record_that_teaches_nothing_is_refused(record, error):
    with pytest.raises(UserError, match=f"record 0.*{error}"):
        read_records(Chats(), [record])


def test_a_trl_function_compares_each_group_and_floors_follow_its_rewards(chat):
    task = make_task(lambda completions, cost, **_: [1 / completions.count(x) - cost[0] for x in completions])
    groups = sample(task, chat, [{"prompt": "?", "cost": 0}, {"prompt": "?", "cost": 1}], ["a", "b", "a", "a", "", ""])
    rewards = gather_rewards(groups, plan_of(task=task, prompts_per_step=2).parts[""].setup, 1)
    assert rewards.values[..., 0, 0].tolist() == [[0.5, 1, 0.5], [0, -0.5, -0.5]]
    assert rewards.floors.tolist() == [[0], [-0.5]]


def test_a_reply_that_is_cut_off_in_reasoning_which_its_prompt_opened_has_no_answer(chat, tmp_path):
    def scores(chat, *begun):
        record = {"prompt": [AGENT[0], *({"role": "assistant", "content": x} for x in begun)], "completion": "Yes"}
        (group,) = sample(Chats(), chat, [record], ["Yes", "Hm</think>Yes"], stop="length")
        return [episode.rewards.item() for episode in group.episodes]

    assert scores(chat_of(tmp_path, "distill")) == scores(chat, "<think>Let me see about that.") == [0, 1]
    assert scores(chat) == [1, 1]


def test_a_reward_that_float32_cannot_hold_is_named(chat):
    with pytest.raises(UserError, match=r"The reward 'a' .* is 1e\+39 on record 0"):
        sample(make_task(lambda record, answer: {"a": 1e39}), chat, [{"prompt": "?"}], ["a"])


def test_sft_takes_chats_when_it_is_given_no_task():
    (opened,) = open_tasks(vpo_jax.TrainConfig(method="sft", model="tiny", data=[{"messages": AGENT}])).values()
    assert opened.config.task == opened.task.name == "chat" and opened.records[0]["completion"] == "It is."
