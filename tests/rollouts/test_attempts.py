"""Several attempts in one chat, with given replies and a real chat template."""

import dataclasses

import numpy as np
import pytest

import vpo_jax
from tests.sampling.chat_models import chat_of
from tests.support import SMOL, plan_of
from vpo_jax.evaluation.pools import rows_of
from vpo_jax.evaluation.transcript import transcript
from vpo_jax.model.hugging_face import find_model
from vpo_jax.rollouts.collector import Collector
from vpo_jax.rollouts.metrics import sample_record, step_metrics
from vpo_jax.rollouts.problems import pose
from vpo_jax.rollouts.scorer import PoolScorer
from vpo_jax.sampling.chat import Chat
from vpo_jax.tasks.adapters.tools import tool_task
from vpo_jax.tasks.calls import write_calls
from vpo_jax.tasks.records import read_records
from vpo_jax.training.advantages import gather_rewards
from vpo_jax.training.batching import episode_rows

SHOP = """
import vpo_jax

def no_cake(world, action):
    return vpo_jax.violation("cake") if action == "cake" else None

class Shop(vpo_jax.Environment):
    objectives = ("taste", "thrift")
    rules = (no_cake,)
    default_turns = 2

    def reset(self, record):
        return [], "The basket is empty."

    def parse(self, world, reply):
        return reply if reply in ("cake", "bread", "pay", "steal", "lose") else None

    def act(self, world, action):
        if action == "steal":
            raise RuntimeError("caught")
        if action == "lose":
            raise ConnectionError("The till is down.")
        world.append(action)
        taste, price = {"cake": (3, 2), "bread": (1, 1), "pay": (0, 0)}[action]
        paid = action == "pay"
        return vpo_jax.Move(world, " ".join(world), paid, paid, {"taste": taste, "thrift": -price})

    def script(self, world, rng, noise):
        return "pay" if world else "bread"
"""


@pytest.fixture(scope="module")
def chat():
    return Chat.load(find_model(SMOL, weights=False))


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    (path := tmp_path_factory.mktemp("shop") / "shop.py").write_text(SHOP)
    part = plan_of(task=f"{path}:Shop", method="vpo", max_new_tokens=8, prompts_per_step=1).parts[""]
    with PoolScorer(part.setup.task, workers=1, shared=False) as scorer:
        yield part, scorer


class Given(list):
    """A sampler that has each episode's replies in advance."""

    submit, keep = list.extend, lambda *_: None

    def __init__(self, chat, scripts):
        self.chat, self.scripts = chat, [iter(script) for script in scripts]

    def results(self):
        while self:
            row = self.pop(0).id
            ids = self.chat.reply_ids(text := next(self.scripts[row]))
            yield {row: vpo_jax.Reply(text, ids, np.zeros(len(ids), np.float32), "stop")}


def play(chat, part, scorer, *scripts, record=None, **limits):
    task = part.setup.task
    collector = Collector(task, chat, Given(chat, scripts), scorer, dataclasses.replace(part.plan.limits, **limits))
    problem = pose(task, chat, 0, record or {}, vpo_jax.Prompting(part.setup.candidates))
    return collector.sample([problem], len(scripts), [(0,)])[0]


VARIED = ["cake", "pay", "bread", "bread", "hm"]  # Its attempts end by paying, by the turn limit, and unparsed.


def test_each_attempt_starts_afresh_and_sees_the_earlier_ones_in_the_templates_own_chat(chat, shop):
    group = play(chat, *shop, VARIED)
    (episode,), (first,), (second, third) = group.episodes, group.problem.messages, group.problem.restarts
    assert "3 attempts" in first["content"] and second.endswith("attempt 2.\n\nThe basket is empty.")
    said = [first["content"], "cake", "cake", "pay", second, "bread", "bread", "bread", third]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(said)]
    text = chat.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert episode.turns[-1].context.tolist() == chat.tokenizer.encode(text)
    assert episode.rewards.tolist() == [[3, -2], [2, -2], [0, 0]]
    (row,) = episode_rows(episode)
    assert chat.tokenizer.decode(row.tokens[row.weights > 0]) == "<|im_end|>".join([*VARIED, ""])


def test_an_attempt_that_breaks_the_verifier_costs_only_itself(chat, shop):
    group = play(chat, *shop, ["cake", "pay", "bread", "steal", "pay"])
    rewards = gather_rewards([group], shop[0].setup, 1)
    assert rewards.values[0, 0].tolist() == [[3, -2], [0, -3], [0, 0]] and rewards.floors.tolist() == [[0, -3]]
    assert rewards.mask.all() and rewards.distinct[0, 0].tolist() == [True, False, True]
    assert step_metrics([group])["stop/crash"] == 1 / 3


def test_attempts_are_the_candidates_of_the_estimator_the_metrics_and_the_table(chat, shop):
    group = play(chat, *shop, VARIED, ["pay", "bread", "pay", "pay"], ["pay", "lose"])
    rewards = gather_rewards([group], shop[0].setup, 1)
    assert rewards.mask.tolist() == [[True, True, False]]
    assert rewards.values[0, :2].tolist() == [[[3, -2], [2, -2], [0, 0]], [[0, 0], [1, -1], [0, 0]]]
    assert rewards.distinct[0, :2].tolist() == [[True, True, False], [True, True, False]]
    assert rewards.turn_values[0, 0, :, 0].tolist() == [3, 0, 1, 1, 0, 0]
    assert rewards.signals["violations"][0, 0].tolist() == [1, 0, 0, 0, 0, 0]

    metrics = step_metrics([group])
    assert [7 * metrics[f"stop/{x}"] for x in ("done", "turn_limit", "unparsed")] == [4, 1, 1]
    assert [6 * metrics[x] for x in ("success", "violation_free", "turns", "reward/taste")] == [4, 5, 9, 6]

    rows = rows_of(shop[0].setup.task, group, 0.0)
    assert [(row.rollout, row.candidate) for row in rows] == [(g, m) for g in range(2) for m in range(3)]
    assert [(x.text, x.score, x.solved, x.parsed, x.rewards["violations"]) for x in rows[:3]] == [
        ("cake\npay", 0.5, True, True, 1),
        ("bread\nbread", 0, False, True, 0),
        ("hm", 0, False, False, 0),
    ]
    logged = sample_record(group.problem, group.episodes[0])
    assert logged["turns"] == [turn for row in rows[:3] for turn in row.turns] and len(logged["rewards"]) == 3
    assert transcript(logged["turns"])[4] == ("attempt 2, turn 1, sees", group.problem.restarts[0])


def test_an_attempt_without_room_cannot_beat_one_that_had_costs(chat, shop):
    room = len(play(chat, *shop, VARIED).episodes[0].turns[1].context) + 8
    group = play(chat, *shop, VARIED, ["bread", "pay"], max_context_tokens=room)
    assert gather_rewards([group], shop[0].setup, 1).values[0, 1].tolist() == [[1, -1], [0, -2], [0, -2]]
    assert step_metrics([group])["stop/context"] == pytest.approx(2 / 3)
    rows = rows_of(shop[0].setup.task, group, 0.0)
    assert [(row.parsed, row.figures["turns"]) for row in rows[3:]] == [(True, 2), (False, 0), (False, 0)]


def test_sft_teaches_one_attempt_or_several(chat, shop):
    part, scorer = shop
    sft, task = plan_of(task=part.setup.task, method="sft", candidates=3).parts[""], part.setup.task
    problems = [pose(task, chat, 0, {}, sft.method.prompting(sft.setup, {}, [seed])) for seed in range(8)]
    groups = Collector(task, chat, None, scorer, part.plan.limits).demonstrate(problems, (0,))
    taught = {" ".join(turn.reply.text for turn in group.episodes[0].turns) for group in groups}
    assert taught == {"bread pay", "bread pay bread pay bread pay"}


def test_a_tool_tasks_reward_sees_one_attempt_at_a_time(tmp_path):
    def double(number: int):
        """Doubles.

        Args:
            number: Which.
        """
        return 2 * number

    def reward(record, messages):
        return {"right": messages[-1]["content"] == "42", "brief": 1 / len(messages)}

    task, chat = tool_task([double], reward, max_turns=2), chat_of(tmp_path, "hermes")
    (record,) = read_records(task, [{"prompt": "Double 21."}])
    call = write_calls("", [{"name": "double", "arguments": {"number": 21}}], "hermes")
    part = plan_of(task=task, method="vpo").parts[""]
    with PoolScorer(task, workers=1, shared=False) as scorer:
        group = play(chat, part, scorer, [call, "42", "41", call, call], record=record)
    (episode,) = group.episodes
    assert episode.rewards.tolist() == [[1, 1 / 4], [0, 1 / 2], [0, 1 / 4]]
    assert [row.figures["tool_calls"] for row in rows_of(task, group, 0.0)] == [1, 0, 1]
    seen = chat.tokenizer.decode(episode.turns[-1].context)
    assert [seen.count(text) for text in ("Doubles.", "3 attempts", "Double 21.")] == [1, 1, 3]
