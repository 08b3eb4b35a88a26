import dataclasses
import importlib
import sys
from typing import Literal

import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.registry import TASKS, make_task, task_spec
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool
from vpo_jax.zoo.tasks.vpo.musique import Musique
from vpo_jax.zoo.tasks.vpo.tool import Tool

USER_FILE = """
from __future__ import annotations
import dataclasses, threading
from vpo_jax.types import Candidate
from vpo_jax.types import Feedback
from vpo_jax.tasks.base import Task

print("loading")
LOCK = threading.Lock()  # cannot be pickled

def reward(record, answer):
    import sibling_of_task
    with LOCK:
        return {"length": len(answer) * sibling_of_task.SCALE}

@dataclasses.dataclass
class State:
    turn: int

@dataclasses.dataclass(frozen=True, kw_only=True)
class Game(Task):
    name = "game"
    stride: int = 1
    def dimensions(self, record): return ("turn",)
    def start(self, record, prompting): return [], State(0)
    def step(self, state, reply):
        assert isinstance(state, State)
        return Feedback((Candidate(reply, reply, (0.0,), False),), "again", State(state.turn + self.stride))
"""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(Musique):
    size: int | None = 1
    rate: float = 0.0
    squared: bool = False
    side: Literal["x", "o"] = "x"
    shape: tuple[int, ...] = ()


@pytest.fixture
def user_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "sibling_of_task.py").write_text("SCALE = 10")
    (tmp_path / "math.py").write_text(USER_FILE)  # It must not hide the standard module.
    return tmp_path / "math.py"


@pytest.mark.parametrize("name", TASKS)
def test_each_name_leads_to_the_task_of_that_name(name):
    module, _, kind = TASKS[name].partition(":")
    assert getattr(importlib.import_module(module), kind).name == name


def test_options_are_converted_by_their_types():
    options = {"size": "7", "rate": "1e-2", "squared": "true", "side": "o", "shape": "2+3"}
    expected = Settings(size=7, rate=0.01, squared=True, side="o", shape=(2, 3), small=True)
    assert make_task(Settings, options, small=True) == expected
    assert make_task(expected, {"size": "none", "shape": [4]}) == dataclasses.replace(expected, size=None, shape=(4,))


@pytest.mark.parametrize(
    "spec, options, message",
    [
        ("musiqe", {}, "maze, .*musique.*Did you mean 'musique'"),
        (Settings, {"sise": 1}, "size, rate"),
        (Settings, {"size": "7.5"}, "'size' is '7.5'. Give a whole number"),
        (Settings, {"squared": "maybe"}, "true or false"),
        (Settings, {"side": "z"}, "x, o"),
        ("preference", {}, "--task_options=models="),
        ("nowhere.py:reward", {}, "no such file"),
        ("python:reward", {}, "Pass the task again"),
        (3, {}, "not a reward function"),
        (SingleTurnTask, {}, "has no name"),
        (type("Half", (SingleTurnTask,), {"name": "half"}), {}, "must define: dimensions, parse, prompt, reward"),
    ],
)
def test_mistakes_name_the_mend(spec, options, message):
    with pytest.raises(UserError, match=message):
        make_task(spec, options)


def test_faults_in_a_users_file(user_file, tmp_path):
    for spec in (f"{user_file}:rewad", str(user_file)):
        with pytest.raises(UserError, match="reward, State, Game"):
            make_task(spec)
    for source, message in [
        ("x = 1\n1 / 0", r"ZeroDivisionError.*bad\.py, line 2"),
        ("def f(:", "SyntaxError.*line 1"),
    ]:
        (tmp_path / "bad.py").write_text(source)
        with pytest.raises(UserError, match=message):
            make_task(f"{tmp_path}/bad.py:f")


def test_workers_run_the_file_as_it_was_with_its_siblings(user_file, capsys):
    task = make_task(make_task(f"{user_file}:reward"), small=True)
    user_file.write_text("raise SystemExit")
    with VerifierPool(task, workers=1) as pool:
        (feedback,) = pool.step([task.start({"prompt": "Hi"}, Prompting())[1]], ["abc"])
    assert feedback.candidates[0].rewards == (30,)
    assert capsys.readouterr().out == ""


def test_a_files_task_class_keeps_its_options_and_states_in_workers(user_file):
    task = make_task(f"{user_file}:Game", {"stride": "3"})
    state = task.start({}, Prompting())[1]
    with VerifierPool(task, workers=1) as pool:
        for _ in range(2):
            state = pool.step([state], ["go"])[0].state
    assert state == type(task.start({}, Prompting())[1])(6)


def test_specs_that_can_be_loaded_again(user_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert task_spec("tool") == task_spec(Tool()) == task_spec(Tool) == "tool"
    assert task_spec("math.py:reward") == task_spec(make_task("math.py:reward")) == f"{user_file}:reward"
    (tmp_path / "imported_task.py").write_text("def reward(record, answer): return 1")
    importlib.invalidate_caches()
    assert task_spec(importlib.import_module("imported_task").reward) == f"{tmp_path}/imported_task.py:reward"


def test_other_objects_get_a_stable_label_that_keeps_their_settings():
    assert task_spec(Tool(require_think=False)) == "python:Tool(require_think=False)"
    assert task_spec(lambda record, answer: 1).endswith("<locals>.<lambda>")
    assert task_spec(make_task(lambda record, answer: 1)) == "python:reward"
