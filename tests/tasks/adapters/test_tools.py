import asyncio
import enum
import functools
import json
import pickle
import time
from typing import Literal

import numpy as np
import pytest

import vpo_jax
from tests.zoo.tasks.episodes import with_signals
from vpo_jax import UserError
from vpo_jax.errors import NoVerdictError
from vpo_jax.tasks.adapters.toolbox import Tool
from vpo_jax.tasks.adapters.tools import tool_task
from vpo_jax.tasks.calls import CALL_FORMAT, write_calls
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.python_tool import python_tool


class Unit(enum.Enum):
    KM = "km"


def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first,
          on two lines.
        b: The second.

    Returns:
        The sum.
    """
    return a + b


def misbehave(how: Literal["raise", "exit", "loop", "long", "array", "surrogate", "down"]):
    """Goes wrong."""
    while how == "loop":
        try:
            time.sleep(60)
        except Exception:
            continue
    if how in (errors := {"raise": KeyError("k"), "exit": SystemExit(3), "down": NoVerdictError()}):
        raise errors[how]
    return {"long": "a" * 80 + "z" * 80, "array": {"x": np.arange(2)}, "surrogate": "\ud83d"}[how]


async def wait(seconds: float):
    """Sleeps."""
    await asyncio.sleep(seconds)
    return "awake"


def said(record, messages):
    return {"right": messages[-1]["content"] == "3", "brief": 1 / len(messages)}


def call(name, **arguments):
    return write_calls("", [{"name": name, "arguments": arguments}], "hermes")


def play(task, *replies, **fields):
    (record,) = read_records(task, [{"prompt": "1 + 2?", **fields}])
    state, feedbacks = task.start(record, Prompting())[1], []
    for reply in replies:
        feedbacks.append(pickle.loads(pickle.dumps(task.step(state, reply))))
        state = feedbacks[-1].state
    return feedbacks


def results(feedback):
    return [message["content"] for message in feedback.observation.messages]


def test_the_reward_gets_the_whole_chat_and_gives_the_objectives():
    seen = []

    @vpo_jax.task(weights={"right": 3}, solved=lambda record, rewards: rewards["right"])
    def reward(record, messages):
        seen.append((record, messages))
        return said(record, messages)

    task = tool_task([add], reward)
    first, last = play(task, f"<think>{call('add', a=9)}</think>So.{call('add', a='2')}{call('add', a=1, b=5)}", "3")
    assert results(first) == ["3", "6"] and last.observation is None and last.candidates[0].solved
    assert [with_signals(x) for x in (first, last)] == [(0,) * 6, (1, 0.2, 0, 0, 0, 0)]
    record, (ask, calling, *answers, final) = seen[-1]
    assert record == {"prompt": "1 + 2?"} and ask == {"role": "user", "content": "1 + 2?"}
    assert (calling["content"], calling["reasoning_content"], final["content"]) == ("So.", call("add", a=9), "3")
    assert [x["id"] for x in calling["tool_calls"]] == [x["tool_call_id"] for x in answers]
    assert (task.dimensions(record), task.weights(record)) == (("right", "brief"), (0.75, 0.25))


def test_every_fault_comes_back_as_a_tool_message_and_is_counted():
    task = tool_task([add, misbehave, wait], said, seconds=0.2, max_calls=14, max_result_chars=150)
    cases = {
        "<tool_call>{oops}</tool_call>": "could not be read: its JSON is not valid",
        call("sub"): "There is no tool 'sub'. The tools are: add, misbehave, wait.",
        call("add", c=1): "It has no argument 'c'. a is missing.",
        call("add", a=1.5): "Error: add got wrong arguments. a: Input",
        call("misbehave", how="raise"): "Error: misbehave raised KeyError: 'k'",
        call("misbehave", how="exit"): "SystemExit",
        call("misbehave", how="loop"): "did not finish within 0.2 seconds",
        call("wait", seconds=60): "did not finish within 0.2 seconds",
        call("wait", seconds=0): "awake",
        call("misbehave", how="long"): f"{'a' * 75}\n[10 characters cut]\n{'z' * 75}",
        call("misbehave", how="array"): '{"x": [0, 1]}',
        call("misbehave", how="surrogate"): "?",
        call("add", a=1): "2",
        call("add", a=2): "3",
        call("add", a=3): "not run: a reply may hold 14 at most",
    }
    feedback, last = play(task, "\n".join(cases), "3")
    for result, expected in zip(results(feedback), cases.values(), strict=True):
        assert expected in result
    faults = {"malformed": 2, "unknown": 1, "arguments": 2, "exception": 2, "timeout": 2}
    counts = {f"tool_errors/{name}": count for name, count in faults.items()}
    assert last.metrics == counts | {"tool_calls": 15, "tool_errors": 9, "tool_results_cut": 1}


def test_no_verdict_is_no_zero():
    with pytest.raises(NoVerdictError):
        play(tool_task([misbehave], said), call("misbehave", how="down"))
    with pytest.raises(NoVerdictError):
        play(tool_task([add], vpo_jax.task(dimensions=["x"])(lambda record, messages: None)), "3")


def test_an_episode_that_is_cut_short_gains_nothing_by_it():
    @vpo_jax.task(floors={"right": -1})
    def reward(record, messages):
        return {"right": 1 if "3" in messages[-1]["content"] else -0.5}

    def total(*replies):
        return sum(x.candidates[0].rewards[0] for x in play(tool_task([add], reward, max_turns=2), *replies))

    three = call("add", a=2)
    assert [total("3"), total("4"), total(three, "3"), total(three, three), total(three)] == [1, -0.5, 1, -0.5, -1]


def test_a_tool_has_the_episodes_own_record_and_rules_see_each_call():
    def buy(record, item: str, key: str):
        """Buys."""
        record["cart"].append(item + key)

    def no_gum(messages, call):
        return vpo_jax.violation("gum") if call["arguments"]["item"] == "gum" else None

    task = tool_task([functools.partial(buy, key="!")], lambda x, messages: x["cart"].count("gum!"), rules=[no_gum])
    cart = []
    first, last = play(task, "".join(call("buy", item=x) for x in ("gum", "tea", "gum")), "Done.", cart=cart)
    assert first.marks == ("gum", "gum") and last.candidates[0].rewards[0] == 2 and not cart
    schemas = task.start({"prompt": "?", "cart": []}, Prompting())[0][0]["tools"]
    assert schemas[0]["function"]["parameters"]["properties"] == {"item": {"type": "string"}}


def test_schemas_are_those_of_transformers_and_arguments_get_their_types():
    from transformers.utils import get_json_schema

    def walk(unit: "Unit", to: tuple[int, int] | None = None):
        """Walks."""
        return repr((unit, to))

    assert json.dumps(Tool(add).schema) == json.dumps(get_json_schema(add))
    assert Tool(walk).run({"unit": "km", "to": [1, 2]}, {}, 9).text == "(<Unit.KM: 'km'>, (1, 2))"


def test_faults_in_the_definition_are_named():
    def bare(x: int): ...

    def untyped(x):
        """Does."""

    def starred(*x: int):
        """Does."""

    cases = {
        "list of one or more": lambda: tool_task(add, said),
        "cannot be a tool": lambda: tool_task([lambda: 1], said),
        "bare has no docstring": lambda: tool_task([bare], said),
        "x of the tool untyped has no type hint": lambda: tool_task([untyped], said),
        "keyword of its own": lambda: tool_task([starred], said),
        "2 tools are named add": lambda: tool_task([add, add], said),
        r"function of \(record, messages\)": lambda: tool_task([add], lambda messages: 1),
        "no use for parse=": lambda: tool_task([add], vpo_jax.task(parse=lambda record, text: text)(said)),
        "2 turns or more": lambda: make_task(tool_task([add], said), {"turns": "1"}),
        "name of a signal": lambda: play(tool_task([add], lambda record, messages: {"progress": 1})),
        "'prompt'.* is missing": lambda: read_records(tool_task([add], said), [{}]),
    }
    for message, make in cases.items():
        with pytest.raises(UserError, match=message):
            make()


def test_the_python_tool_runs_each_call_in_a_fresh_sandbox(tmp_path):
    (secret := tmp_path / "secret").write_text("found")
    task = tool_task([python_tool(seconds=1.5)], said)
    cases = {
        "x = 6\nprint('a')\nx * 7": "a\n42",
        "print('b')\nx": "Error: b\nNameError: name 'x' is not defined (line 2)",
        "1 +": "Error: SyntaxError: invalid syntax (<code>, line 1)",
        "print('c')\nwhile True: pass": "Error: Your code ran past the limit of 1.5 seconds.\nc",
        f"import os\nos.system('cat {secret} 2>/dev/null') != 0": "True",
    }
    (feedback,) = play(task, "".join(call("python", code=code) for code in cases))
    assert results(feedback) == list(cases.values())
    assert (feedback.metrics["tool_errors/exception"], feedback.metrics["tool_errors/timeout"]) == (2, 1)


@pytest.mark.parametrize("form", ["hermes", "json", "xml"])
@pytest.mark.parametrize(
    ("hint", "values"),
    [
        (str, ["what does <think> mean", "a </think> b", "</tool_call>", "12", "None", "[1]"]),
        (str | list[str], [["a.txt", "b.txt"], [], "a.txt", "12", "[1, 2]", "[draft].txt"]),
        (int | str, [7, "007", "1.5", "true"]),
        (list[int] | str | None, [None, [1], '["a"]']),
        (Literal["1", "auto", 2], ["1", 2]),
        (dict[str, list[float | None]] | bool | str, [{"a": [1.5, None]}, False, '{"a": 1}']),
    ],
)
def test_an_argument_reaches_the_tool_as_it_was_written(form, hint, values):
    def echo(x: hint):
        """Echoes."""
        return repr(x)

    task = tool_task([echo], said)
    state = task.start({"prompt": "?", CALL_FORMAT: form}, Prompting())[1]
    reply = write_calls("", [{"name": "echo", "arguments": {"x": x}} for x in values], form)
    assert results(task.step(state, reply)) == list(map(repr, values))
