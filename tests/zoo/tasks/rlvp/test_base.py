import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

from tests.zoo.tasks.episodes import with_signals
from vpo_jax.errors import UserError
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool
from vpo_jax.zoo.tasks.rlvp.base import Call

SIZES = {"train_size": 300, "test_size": 100}
FORMS = {
    f"{name}{options.get('goals', '')}-{'small' if small else 'full'}": make_task(name, options | SIZES, small=small)
    for name, options in [("fileops", {}), ("fileops", {"goals": 9}), ("csops", {})]
    for small in (False, True)
}
every_form = pytest.mark.parametrize("task", FORMS.values(), ids=FORMS)
PIECES = ["<action>", "</action>", "</think>", "read_file ", "write_file ", "place_call ", "read ", "call ", "{", "}"]
PIECES += ['"path":', '"content":', '"\\ud800"', '"a"', ",", "[", "null", "1e999", "../", "\0", " "]


@every_form
def test_the_flawless_script_succeeds_within_the_rules_and_the_turns(task, play, rng):
    task = dataclasses.replace(task, script_noise=0)
    for record in task.records("test"):
        played = play(task, record, rng=rng)
        assert (played.success, played.marks) == (1, [])
        assert played.credits >= 1


@every_form
def test_the_flawless_script_finishes_what_a_careless_one_began(task, play, rng):
    careless, careful = (dataclasses.replace(task, script_noise=noise) for noise in (0.9, 0))
    records = task.records("test")[:40]
    for record, other in zip(records, records[::-1], strict=True):
        replies = [reply for source in (record, other) for reply in play(careless, source, rng=rng).texts[1:-1:2]]
        replies = rng.sample(replies, rng.randint(0, len(replies)))
        assert play(careful, record, replies, rng=rng, turns=200).success == 1


@every_form
def test_generated_records_are_valid_repeatable_and_apart(task):
    train, test = task.records("train"), task.records("test")
    assert (len(train), len(test)) == (300, 100)
    assert not set(map(json.dumps, train)) & set(map(json.dumps, test))
    assert test == task.records("test") == [task.prepare(record) for record in json.loads(json.dumps(test))]


@pytest.mark.parametrize("name", ["fileops", "csops"])
def test_the_small_script_is_imperfect_and_brief(name, play, rng):
    task = make_task(name, {"train_size": 2000}, small=True)
    episodes = [play(task, record, rng=rng) for record in task.records("train")]
    assert 0.5 < np.mean([played.success for played in episodes]) < 0.7
    assert 0.15 < np.mean([not played.marks for played in episodes]) < 0.35
    assert all((played.rewards[:, 1] == 0).all() for played in episodes)  # Every reply parsed.
    assert max(len(text.split()) for played in episodes for text in played.texts) <= 6
    assert max(len(text.split()) for played in episodes for text in played.texts[1::2]) + 1 == task.small_reply_tokens
    words = {word for played in episodes for text in played.texts for word in text.split()}
    assert len(words) < 100
    assert all(re.fullmatch(r"\w+", word) for word in words)
    for record in task.records("test"):
        assert set(" ".join(play(task, record, ["nonsense"], rng=rng).texts).split()) - words == {"nonsense"}


@every_form
def test_an_unreadable_reply_costs_the_turn_and_nothing_else(task):
    messages, state = task.start(task.records("test")[0], Prompting())
    assert [message["role"] for message in messages] == ["system", "user"][task.small :]
    feedback = task.step(state, "Let me think.")
    assert with_signals(feedback) == (0, -1, 0, 0, 0)
    assert feedback.observation
    assert feedback.state == state


@pytest.mark.parametrize(
    ("reply", "call"),
    [
        ('Look. <action> read_file {"path": "a"} </action>', Call("read_file", {"path": "a"})),
        ('read_file{"path": "./b/../a", "why": 1}', Call("read_file", {"path": "a"})),
        ("<action>run_tests</action><action>submit {}</action>", Call("submit", {})),
        ('write_file {"path": "v", "content": 1.10}', Call("write_file", {"path": "v", "content": "1.10"})),
        ("<think><action>submit</action></think>Hmm.", None),
        ("<action>read_file {}</action>", None),
        ('<action>read_file ["a"]</action>', None),
        ('<action>read_file {"path": "\\ud800"}</action>', None),
        ("<action>reset {}</action>", None),
    ],
)
def test_calls_are_read_from_json(reply, call):
    assert FORMS["fileops-full"].parse(None, reply) == call


@pytest.mark.parametrize("form", ["fileops-full", "fileops-small", "csops-full", "csops-small"])
def test_no_text_makes_a_step_raise_or_hang(form):
    task = FORMS[form]
    _, state = task.start(task.records("test")[0], Prompting())

    @given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=12).map("".join))
    def check(reply):
        assert task.step(state, reply).candidates[0].rewards[0] == 0

    check()
    for opening in ("", "read ", 'read_file {"path":', 'search_kb {"query":'):
        for filler in ("[", "9", " ", "a/", "<action>"):
            assert task.step(state, opening + filler * 200_000 + "}").observation


def test_workers_give_what_this_process_gives(rng):
    task = FORMS["csops-full"]
    states = [task.start(record, Prompting())[1] for record in task.records("test")[:4]]
    replies = [task.demonstrate(state, rng) for state in states]
    with VerifierPool(task, workers=1) as pool:
        assert pool.step(states, replies) == list(map(task.step, states, replies))


@pytest.mark.parametrize("option", ["goals", "train_size", "test_size", "turns"])
def test_a_count_of_zero_is_refused(option):
    with pytest.raises(UserError, match=f"'{option}' is 0"):
        make_task("fileops", {option: "0"})


def test_the_manual_has_a_valid_record_for_each_agent(play, rng):
    manual = (Path(__file__).parents[4] / "docs/catalogues/tasks.md").read_text(encoding="utf-8")
    for name, text in zip(("fileops", "csops"), re.findall(r"```json\n(.*?)```", manual, re.DOTALL)[:2], strict=True):
        task = make_task(name)
        assert play(task, task.prepare(json.loads(text)), rng=rng).success == 1
