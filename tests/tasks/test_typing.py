"""What a user's type checker makes of their own tasks."""

import os
import subprocess
import sys
from pathlib import Path

import vpo_jax

# Strict mode reports an ignore that is not needed, so each of them marks a fault that has to be found.
USER_FILE = """
import dataclasses
import random
from collections.abc import Mapping, Sequence
from typing import Any, assert_type

from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.base import SingleTurnTask
from vpo_jax.tasks.environment import Environment, Move, Verdict, violation


def stay_low(floor: int, step: int) -> Verdict | None:
    return violation("too high") if floor + step > 9 else None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Lift(Environment):
    rules = (stay_low,)
    default_turns = 5
    goal: int = 3

    def reset(self, record: Mapping[str, Any]) -> tuple[int, str]:
        return 0, "floor 0"

    def parse(self, world: int, reply: str) -> int | None:
        return {"up": 1, "down": -1}.get(reply)

    def act(self, world: int, action: int) -> Move:
        return Move(world + action, "moved", done=world + action == self.goal)

    def figures(self, world: int) -> dict[str, float]:
        return {"floor": world}


class Echo(SingleTurnTask):
    name = "echo"

    def dimensions(self, record: Mapping[str, Any]) -> tuple[str, ...]:
        return ("same",)

    def prompt(self, record: Mapping[str, Any]) -> str:
        return "Say hi."

    def parse(self, record: Mapping[str, Any], text: str) -> str | None:
        return text or None

    def reward(self, record: Mapping[str, Any], answer: str) -> Sequence[float]:
        return [answer == "hi"]


def example(record: dict[str, str], rng: random.Random) -> str:
    return record["answer"]


@task(weights={"brief": 2}, example=example, parse=lambda record, text: text.strip(), solved=None)
def brief(record: dict[str, str], answer: str) -> dict[str, float]:
    return {"brief": 1 / len(answer)}


@task
async def bare(record: dict[str, str], answer: str) -> float:
    return 1.0


async def use() -> None:
    assert_type(brief({}, answer="a"), dict[str, float])
    assert_type(await bare({}, "a"), float)
    assert_type(task(brief, floors=[0])({}, "a"), dict[str, float])
    Lift(goal=2, turns=4), Echo(small=True)
    brief({}, 3)  # type: ignore[arg-type]
    task(wieghts=[1])  # type: ignore[call-overload]
    Lift(goal="top")  # type: ignore[arg-type]
"""


def test_typed_tasks_pass_strict_mypy_and_their_faults_are_found(tmp_path):
    (tmp_path / "mine.py").write_text(USER_FILE)
    quick = "--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent"  # Tasks need no JAX.
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", *quick, "mine.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(Path(vpo_jax.__file__).parents[1])},
        capture_output=True,
        text=True,
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
