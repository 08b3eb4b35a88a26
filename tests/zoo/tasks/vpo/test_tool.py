import json
import random

import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import FieldError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo.tool import Tool


def call(name, **arguments):
    return {"name": name, "parameters": arguments}


def written(*calls):
    body = "\n".join(map(json.dumps, calls))
    return "<think>Hm.</think>" + (f"<tool_call>{body}</tool_call>" if calls else "<response>No.</response>")


def score(reply, gold, **settings):
    task = Tool(**settings)
    record = task.prepare({"prompt": "Help.", "reward_model": {"ground_truth": gold}})
    return task.step(task.start(record, Prompting())[1], reply).candidates[0].rewards


F, G = call("f", a=1, b="red fox"), call("g", c=True)


@pytest.mark.parametrize(
    "reply, rewards",
    [
        (written(G, F), (1, 1, 1, 1)),
        (written([F, {"name": "g", "arguments": {"c": True}}]), (1, 1, 1, 1)),
        (written(F, G).replace("think", "idea"), (0, 1, 1, 1)),
        (written(G) + f"<tool_call>{json.dumps(F)}</tool_call>", (1, 1, 1, 1)),
        (written(F, G).replace("Hm.", f"<tool_call>{json.dumps(F)}</tool_call>"), (1, 1, 1, 1)),
        (written(F, G).replace("</think>", "") + "</think>", (0, 0, 0, 0)),
        (written(F), (1, 2 / 3, 1 / 2, 1 / 2)),
        (written(F, G, G), (1, 4 / 5, 2 / 3, 2 / 3)),
        (written(call("x", c=True), call("y", a=1, b="red fox")), (1, 0, 1, 1)),
        (written(call("f", a=1, z=0), G), (1, 1, 3 / 4, 3 / 4)),
        (written(call("h", a=1, b="red fox"), call("f")), (1, 1 / 2, 0, 0)),
        (written(F, G).replace("true}}", "true}"), (1, 2 / 3, 1 / 2, 1 / 2)),
        (written(), (0, 0, 0, 0)),
        ("", (0, 0, 0, 0)),
    ],
    ids=range(14),
)
def test_calls_are_paired_and_averaged(reply, rewards):
    assert score(reply, written(F, G)) == pytest.approx(rewards)


@pytest.mark.parametrize(
    "reply, rewards", [(written(), (1, 1, 1, 1)), ("No.", (0, 1, 1, 1)), (written(F), (0,) * 4), (" ", (0,) * 4)]
)
def test_where_no_call_is_due(reply, rewards):
    assert score(reply, written()) == rewards


@pytest.mark.parametrize(
    "predicted, gold, match",
    [
        (5.0, 5, 1),
        ("5", 5, 1),
        (-5, 5, 0),
        (15, 1.5, 0),
        ("True", True, 1),
        ("false", True, 0),
        (None, None, 1),
        ("the Red, fox", "red fox", 4 / 5),
        ([1, 1, 2], [1, -2], 2 / 5),
        ("a", ["A", "b"], 2 / 3),
        ("33.9, 18.4", "-33.9, 18.4", 1 / 2),
        ("at 15 km", "At 1.5 km.", 2 / 3),
        ("-33.9,18.4", "(-33.9, 18.4)", 1),
        ("1000 m", "1,000 m", 1),
        (["up 5"], ["up -5"], 0),
        ({"x": 0}, {"x": 1, "y": 1}, 2 / 3),
        ("x", {"x": 1}, 0),
    ],
)
def test_values_match_by_their_gold_type(predicted, gold, match):
    assert score(written(call("f", v=predicted)), written(call("f", v=gold)))[3] == pytest.approx(match)


CALLS = st.lists(st.builds(call, st.sampled_from("fg"), a=st.integers(0, 2), b=st.integers(0, 2)), max_size=4)


@given(CALLS, CALLS, st.randoms())
def test_the_order_of_calls_does_not_matter(calls, gold, rng):
    shuffled = [rng.sample(each, len(each)) for each in (calls, gold)]
    assert score(*(written(*each) for each in shuffled)) == pytest.approx(score(written(*calls), written(*gold)))
    assert score(written(*shuffled[1]), written(*gold)) == (1, 1, 1, 1)


def test_the_think_block_may_be_left_to_the_chat_template():
    assert score(written(F).replace("<think>Hm.</think>", ""), written(F), require_think=False) == (1, 1, 1, 1)


def test_a_gold_call_that_does_not_parse_is_refused():
    with pytest.raises(FieldError, match="ground_truth"):
        score("", "<tool_call>{</tool_call>")


def test_gold_answers_get_full_reward_on_real_records(data_dir):
    task = Tool()
    states = [task.start(record, Prompting(2))[1] for record in read_records(task, data_dir / "toolrl.jsonl")]
    feedback = [task.step(state, task.demonstrate(state, random.Random(0))) for state in states]
    assert [[candidate.rewards for candidate in each.candidates] for each in feedback] == [[(1,) * 4] * 2] * 60
