"""What the tool agents share: how a call is written and read, the log of calls, and generated records."""

import abc
import dataclasses
import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Generic, NamedTuple, TypeVar

from vpo_jax.config.fields import Count
from vpo_jax.data.fields import convert
from vpo_jax.errors import FieldError
from vpo_jax.tasks.base import in_split
from vpo_jax.tasks.environment import Environment, Move
from vpo_jax.tasks.parsing import after_reasoning, last_element
from vpo_jax.types import Record, Split

_CALL = re.compile(r"(\w*)\s*(.*)", re.DOTALL)
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # A version 1.10 is not 1.1.
_FORMAT = 'Write one call in each reply, like this: <action>tool_name {"argument": "text"}</action>'


class Tool(NamedTuple):
    word: str  # its name in the small form
    arguments: tuple[str, ...]
    purpose: str
    productive: bool = False  # it does the job itself, rather than look, check or finish


class Call(NamedTuple):
    """An action, as rules see it: with the tool's full name, in the small form too."""

    tool: str
    arguments: dict[str, str]

    def __str__(self) -> str:
        return f"{self.tool} {json.dumps(self.arguments, ensure_ascii=False)}"


class Result(NamedTuple):
    """What a tool gives back."""

    text: str
    brief: str = "ok"  # the observation of the small form
    changes: Mapping[str, object] = {}  # to the world's fields
    failed: bool = False


def error(cause: str) -> Result:
    return Result(f"Error: {cause}.", "error", failed=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolWorld:
    calls: tuple[Call, ...] = ()  # those that ran without an error, in order
    failures: tuple[Call, ...] = ()

    def ran(self, tool: str, **arguments: str) -> bool:
        """Whether a call of `tool` with these arguments has run without an error."""
        return any(call.tool == tool and arguments.items() <= call.arguments.items() for call in self.calls)


World = TypeVar("World", bound=ToolWorld)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolAgent(Environment, Generic[World]):
    """Each tool is a method of the same name, from the world and its arguments to a `Result`.

    The last of `tools` has no method: it ends the episode.
    """

    growing_chat: ClassVar[bool] = True
    role: ClassVar[str]
    tools: ClassVar[Mapping[str, Tool]]

    train_size: Count = 4000
    test_size: Count = 200

    @abc.abstractmethod
    def draw(self, rng: random.Random) -> Record:
        """A random problem, as a prepared record."""

    @abc.abstractmethod
    def succeeded(self, world: World) -> bool:
        """Whether the job is done, however that came about."""

    @abc.abstractmethod
    def next_call(self, world: World, rng: random.Random, noise: float) -> tuple[str, ...]:
        """The script's tool, followed by its arguments."""

    def records(self, split: Split) -> Sequence[Record]:
        rng = random.Random(split)
        records: list[Record] = []
        while len(records) < (self.test_size if split == "test" else self.train_size):
            record = self.draw(rng)
            if in_split(json.dumps(record, sort_keys=True), split):
                records.append(record)
        return records

    def instructions(self, record: Record) -> str:
        if self.small:
            return ""
        lines = [
            f"{Call(name, dict.fromkeys(tool.arguments, '...'))}: {tool.purpose}" for name, tool in self.tools.items()
        ]
        return "\n".join([self.role, "", "Your tools:", *lines, "", _FORMAT, f"You have {self.max_turns} replies."])

    def parse(self, world: World, reply: str) -> Call | None:
        return self._read_words(reply) if self.small else self._read_json(reply)

    def refuse(self, world: World) -> Move:
        """The small form's word is one that scripted episodes hold, so it is in the tiny policy's vocabulary."""
        return Move(world, "error" if self.small else f"That is not a tool's call with all its arguments. {_FORMAT}")

    def act(self, world: World, action: Call) -> Move:
        if action.tool == list(self.tools)[-1]:
            return Move(world, done=True, success=self.succeeded(world))
        result = getattr(self, action.tool)(world, **action.arguments)
        log = "failures" if result.failed else "calls"
        world = dataclasses.replace(world, **result.changes, **{log: (*getattr(world, log), action)})
        return Move(world, result.brief if self.small else result.text)

    def figures(self, world: World) -> Mapping[str, float]:
        """An agent that avoids penalties by doing nothing has no productive actions, however much it looks around."""
        work = {(call.tool, *call.arguments.values()) for call in world.calls if self.tools[call.tool].productive}
        return {"productive_actions": len(work)}

    def script(self, world: World, rng: random.Random, noise: float) -> str:
        name, *values = self.next_call(world, rng, noise)
        if self.small:
            return " ".join([self.tools[name].word, *(value.rpartition("/")[2] for value in values)])
        text = str(Call(name, dict(zip(self.tools[name].arguments, values, strict=True))))
        return "<action>" + text.replace("<", "\\u003c") + "</action>"  # A file's content may hold these very tags.

    def check_word(self, name: str, value: str) -> None:
        """Refuses a record's value that a call in the small form could not hold."""
        if self.small and not re.fullmatch(r"\w+", value):
            raise FieldError(name, f"must be one word for the tiny policy, not {value!r}. Use a pretrained model.")

    def _read_words(self, reply: str) -> Call | None:
        word, *values = reply.split() or [""]
        for name, tool in self.tools.items():
            if tool.word == word and len(tool.arguments) == len(values):
                return Call(name, dict(zip(tool.arguments, values, strict=True)))
        return None

    def _read_json(self, reply: str) -> Call | None:
        text = after_reasoning(reply)
        match = _CALL.fullmatch(last_element(text, "action") or text.strip())
        if not match or match[1] not in self.tools:
            return None
        try:
            given = _JSON.decode(match[2] or "{}")
            if not isinstance(given, dict):
                return None
            return Call(match[1], {key: convert(given.get(key), str, key) for key in self.tools[match[1]].arguments})
        except (ValueError, RecursionError):
            return None
