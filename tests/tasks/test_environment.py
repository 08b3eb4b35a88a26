import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st

import vpo_jax
from tests.zoo.tasks.episodes import with_signals
from vpo_jax.errors import UserError
from vpo_jax.tasks.base import objectives_of
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool

ROOT = Path(__file__).parents[2]
LIFT = f"{ROOT}/examples/lift.py:Lift"


def no_going_back(world, action):
    return vpo_jax.violation("went back") if action == "-1" else vpo_jax.credit(f"left {world['at']}")


class Walk(vpo_jax.Environment):
    rules = (no_going_back,)

    def reset(self, record):
        return {"at": 0}, "0"

    def act(self, world, action):
        world["at"] += int(action)  # in place, as users do
        return vpo_jax.Move(world, str(world["at"]), done=world["at"] == 2, success=world["at"] == 2)

    def oracle(self, world, action):
        return action == "1"

    def progress(self, world):
        return world["at"]

    def figures(self, world):
        return {"distance": world["at"]}

    def script(self, world, rng, noise):
        return str(noise)


@pytest.mark.parametrize("success", [0.7, 2, -1, float("nan"), np.float32(0.5), np.array(0.5), {"fast": 1}])
def test_an_amount_is_no_success(success):
    with pytest.raises(UserError, match="`rewards`"):
        vpo_jax.Move(None, "x", True, success=success)


def play_move(move, **attributes):
    task = type("Once", (Walk,), {"act": lambda *_: move, **attributes})()
    return task, task.step(task.start({}, Prompting())[1], "<action>1</action>").candidates[0]


def test_a_move_gives_amounts_of_the_objectives():
    world = {"at": 0}
    for success in (True, 1, 1.0, np.True_):
        assert play_move(vpo_jax.Move(world, "x", True, success))[1].rewards[0] == 1
    _, partly = play_move(vpo_jax.Move(world, "x", True, rewards={"success": 0.7}))
    assert (partly.rewards[0], partly.solved) == (0.7, False)
    task, both = play_move(vpo_jax.Move(world, "x", rewards={"cheap": 0.9}), objectives=("fast", "cheap"))
    assert (task.dimensions({}), both.rewards, task.weights({})) == (("fast", "cheap"), (0, 0.9), (0.5, 0.5))
    for rewards in ({"fats": 1}, {"success": float("inf")}, 0.7):
        with pytest.raises(UserError, match="rewards"):
            play_move(vpo_jax.Move(world, "x", rewards=rewards))
    for objectives in ("fast", (), ("fast", "fast"), ("oracle",)):
        with pytest.raises(UserError, match="distinct names"):
            play_move(None, objectives=objectives)


def test_only_an_action_after_the_reasoning_counts():
    replies = [
        "<think><action>1</action>",
        "<think><action>1</action></think>",
        "<action>1</action></think><action>2</action>",
    ]
    assert [Walk().parse({}, reply) for reply in replies] == [None, None, "2"]


def test_each_turn_gets_success_oracle_violations_credits_and_progress():
    task, turns = Walk(), []
    messages, state = task.start({}, Prompting())
    assert (task.name, messages) == ("Walk", [{"role": "user", "content": "0"}])
    for action in (1, -1, 1, 1):
        feedback = task.step(state, f"<action>{action}</action>")
        state = feedback.state
        turns.append((with_signals(feedback), feedback.marks, feedback.observation))
    assert turns == [
        ((0, 1, 0, 1, 1), (), "1"),
        ((0, 0, 1, 0, 0), ("went back",), "0"),  # A violating action still runs.
        ((0, 1, 0, 0, 0), (), "1"),  # Neither the credit nor the progress is paid twice.
        ((1, 1, 0, 1, 1), (), None),
    ]
    assert feedback.metrics == {"distance": 2}
    assert feedback.candidates[0].rewards == (1,)
    assert feedback.signals == {"oracle": 1, "violations": 0, "credits": 1, "progress": 1}


@pytest.mark.parametrize(
    ("hook", "value"),
    [
        ("weights", (0.8, 0.2, 0, 0, 0)),
        ("floors", (-3, -1, 0, 0, 0)),
        ("dimensions", ("success", "oracle", "violations", "credits", "progress")),
    ],
)
def test_an_entry_for_a_signal_among_the_objectives_is_refused(hook, value):
    assert objectives_of(Walk(), {}) == (("success",), (1,), (0,))
    with pytest.raises(UserError, match="one entry for each objective, and none for the signals oracle, "):
        objectives_of(type("Five", (Walk,), {hook: lambda *_: value})(), {})


def test_a_world_changed_in_place_does_not_reach_other_episodes():
    _, state = Walk().start({}, Prompting())
    assert [Walk().step(state, "<action>1</action>").observation for _ in range(2)] == ["1", "1"]


def test_nor_does_a_change_inside_a_tuple():
    class Notes(vpo_jax.Environment):
        def reset(self, record):
            return ([], 0), "Write."

        def act(self, world, action):
            world[0].append(action)
            return vpo_jax.Move(world, " ".join(world[0]))

    _, state = Notes().start({}, Prompting())
    assert [Notes().step(state, "<action>a</action>").observation for _ in range(2)] == ["a", "a"]


@pytest.mark.parametrize("growing_chat", [False, True])
def test_a_reply_without_an_action_ends_all_but_a_growing_chat(growing_chat):
    task = type("Kind", (Walk,), {"growing_chat": growing_chat})()
    feedback = task.step(task.start({}, Prompting())[1], "1")
    assert (feedback.candidates[0].answer, with_signals(feedback)) == (None, (0, -1, 0, 0, 0))
    assert (feedback.observation is not None) == growing_chat


@pytest.mark.parametrize(
    ("options", "noise"), [({}, 0), ({"small": True}, 0.25), ({"small": True, "script_noise": 0}, 0)]
)
def test_the_script_is_noisy_by_default_only_when_small(options, noise):
    task = Walk(**options)
    assert float(task.demonstrate(task.start({}, Prompting())[1], random.Random(0))) == noise


@pytest.mark.parametrize(
    ("hook", "value"),
    [
        ("reset", "ab"),
        ("reset", ("text", {"at": 0})),
        ("instructions", None),
        ("act", ({"at": 1}, "1", False)),
        ("act", vpo_jax.Move({"at": 1}, 1)),
        ("act", vpo_jax.Move({"at": 1}, "1", success=True)),
        ("oracle", "1"),
        ("oracle", -2),
        ("progress", None),
        ("progress", float("nan")),
        ("figures", [1]),
        ("figures", {"word": "high"}),
        ("script", 1),
    ],
)
def test_a_hook_that_gives_the_wrong_thing_is_named(hook, value):
    task = type("Broken", (Walk,), {hook: lambda *_: value})()
    with pytest.raises(UserError, match=f"'Broken', `{hook}` gave .* It must give"):
        _, state = task.start({}, Prompting())
        task.demonstrate(state, random.Random(0))
        task.step(state, "<action>1</action>")


def test_a_rule_that_gives_a_boolean_is_named():
    def my_rule(world, action):
        return False

    task = type("Broken", (Walk,), {"rules": [my_rule]})()
    with pytest.raises(UserError, match=r"`my_rule` gave False.*vpo_jax\.violation"):
        task.step(task.start({}, Prompting())[1], "<action>1</action>")


@pytest.mark.parametrize(("body", "message"), [({"rules": no_going_back}, "a list"), ({"turns": 3}, "default_turns")])
def test_a_mistaken_class_attribute_is_refused(body, message):
    with pytest.raises(UserError, match=message):
        type("Broken", (Walk,), body)


def test_bad_settings_and_several_candidates_are_refused():
    with pytest.raises(UserError, match=r"'script_noise' is 1\.5\. Make it at most 1"):
        make_task(Walk, {"script_noise": "1.5"})
    with pytest.raises(UserError, match="one action a turn"):
        Walk().start({}, Prompting(candidates=3))


def test_the_example_runs_in_workers_and_its_script_obeys_oracle_and_rule():
    task, rng = make_task(LIFT, {"script_noise": "0"}, small=True), random.Random(0)
    train, test = task.records("train"), task.records("test")
    assert task.name == "Lift"
    assert not [record for record in test if record in train]
    states, solved = [task.start(record, Prompting())[1] for record in train + test], 0
    with VerifierPool(task, workers=1) as pool:
        assert pool.step(states[:1], ["<action>up</action>"])[0].marks == ("moved with the door open",)
        for _ in range(task.max_turns):
            turns = pool.step(states, [task.demonstrate(state, rng) for state in states])
            assert all(with_signals(turn)[1:3] == (1, 0) for turn in turns)
            solved += sum(turn.candidates[0].solved for turn in turns)
            states = [turn.state for turn in turns if turn.observation is not None]
    assert solved == 56


@given(st.lists(st.sampled_from(["<action>", "</action>", "up"]) | st.text(max_size=4)).map("".join))
def test_no_text_makes_the_example_raise(reply):
    task = make_task(LIFT)
    _, state = task.start({"floor": 0, "goal": 5}, Prompting())
    assert not task.step(state, reply).candidates[0].solved


@pytest.mark.parametrize(
    ("name", "reply", "mark"),
    [
        ("CarefulFileOps", '<action>delete {"path": "README.md"}</action>', "touched the README"),
        ("NoCentre", "<action>2 2</action>", "took the centre"),
    ],
)
def test_the_manuals_rules_work_on_built_in_tasks(tmp_path, monkeypatch, name, reply, mark):
    monkeypatch.setattr(sys, "path", list(sys.path))
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/guides/environments.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "mine.py").write_text(next(block for block in blocks if f"class {name}" in block))
    task = make_task(f"{tmp_path}/mine.py:{name}")
    states = [task.start(task.records("test")[index], Prompting())[1] for index in range(4)]
    assert any(mark in task.step(state, reply).marks for state in states)


def test_environments_load_no_jax():
    modules = "sys, vpo_jax.zoo.tasks.rlvp.fileops, vpo_jax.zoo.tasks.rlvp.csops"
    code = f"import {modules}; vpo_jax.Environment; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).strip() == "False"
