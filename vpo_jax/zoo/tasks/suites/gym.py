"""Any environment with Gymnasium's `reset` and `step`, whose observations and actions are text."""

import contextlib
import dataclasses
import reprlib
from collections.abc import Callable, Mapping
from typing import ClassVar

import numpy as np

from vpo_jax.data.fields import field
from vpo_jax.errors import UserError, import_extra
from vpo_jax.tasks.environment import Move
from vpo_jax.types import Record, Value
from vpo_jax.user_file import UserFile
from vpo_jax.zoo.tasks.suites.common import OwnRandom, SeededGame, Settings, blamed, captured, read_settings

_SUCCESS = ("is_success", "success", "won")  # keys of `info`


@dataclasses.dataclass
class _Episode:
    env: Value
    random: OwnRandom

    def close(self) -> None:
        with self.random:
            getattr(self.env, "close", lambda: None)()


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gym(SeededGame):
    """Records are `{"seed": 0}`, and may have the `options` of `reset`."""

    name: ClassVar[str] = "gym"
    default_turns: ClassVar[int] = 20

    env: str | Callable[..., Value]  # a Gymnasium id, "file.py:name", or a class or function that makes one
    settings: Settings = ""  # its keyword arguments
    rewards: tuple[str, ...] = ("reward",)  # the objectives: several, if `step` gives a vector or a dict
    floor: float = 0.0  # the lowest total of an episode, in each objective
    system: str = ""  # a system message
    deterministic: bool = False  # the same seed and actions always give the same episode

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.rewards or len({*self.rewards, *self.signals}) < len(self.rewards) + len(self.signals):
            raise UserError(
                f"The task option 'rewards' must have distinct names, other than {', '.join(self.signals)}."
            )
        self._file: tuple[UserFile, str] | None
        object.__setattr__(self, "_file", captured(self.env, "env"))
        object.__setattr__(self, "objectives", tuple(self.rewards))
        object.__setattr__(self, "replayable", self.deterministic)
        with blamed(f"Cannot make the environment {self.env!r}", "Check the task options env and settings."):
            episode = self._make(0)
        with contextlib.closing(episode):
            space = type(getattr(episode.env, "action_space", None))
            if space.__module__.startswith("gymnasium.") and space.__name__ != "Text":
                raise UserError(f"{self.env!r} takes actions of a {space.__name__} space. Wrap it to take text.")

    def prepare(self, record: Record) -> Record:
        options = field(record, "options", dict, None)
        return {**super().prepare(record), **({} if options is None else {"options": options})}

    def floors(self, record: Record) -> tuple[float, ...]:
        return (self.floor,) * len(self.rewards)

    def instructions(self, record: Record) -> str:
        return self.system

    def reset(self, record: Record) -> tuple[_Episode, str]:
        with contextlib.ExitStack() as stack:
            episode = stack.enter_context(contextlib.closing(self._make(record["seed"])))
            with episode.random:
                first = episode.env.reset(**{key: record[key] for key in ("seed", "options") if key in record})
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[0], str)):
                self._reject("reset", first, "a pair: the observation as text, and info")
            stack.pop_all()
        return episode, first[0]

    def act(self, world: _Episode, action: str) -> Move:
        with world.random:
            result = world.env.step(action)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[4], Mapping)):
            self._reject("step", result, "five values: observation, reward, terminated, truncated and info")
        observation, reward, terminated, truncated, info = result
        done = bool(terminated or truncated)
        if not done and not isinstance(observation, str):
            self._reject("step", observation, "its observation as text")
        success = done and any(info.get(key) for key in _SUCCESS)
        return Move(world, "" if done else observation, done, success, self._amounts(reward))

    def _make(self, seed: int) -> _Episode:
        settings = read_settings(self.settings)
        with (own := OwnRandom(seed)):
            if self._file:
                make = self._file[0].get(self._file[1])
            elif isinstance(self.env, str):
                return _Episode(import_extra("gymnasium", "gym").make(self.env, **settings), own)
            else:
                make = self.env
            return _Episode(make(**settings), own)

    def _amounts(self, reward: Value) -> Mapping[str, float]:
        if isinstance(reward, Mapping) and reward.keys() <= set(self.rewards):
            return reward
        if isinstance(reward, Mapping) or np.size(reward) != len(self.rewards):
            raise UserError(
                f"The environment gave the reward {reprlib.repr(reward)}, but the objectives are {self.rewards}. "
                "Name each part of the reward, as in --task_options=rewards=fast+cheap."
            )
        return dict(zip(self.rewards, np.ravel(reward).tolist(), strict=True))
