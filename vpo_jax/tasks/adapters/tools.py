"""`tool_task`: an agent that calls Python functions in the model's own format, and is rewarded for the whole chat."""

import collections
import copy
import dataclasses
import functools
import random
import re
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vpo_jax.config.fields import Count, Seconds
from vpo_jax.data.messages import Demonstration, ToolResults, as_messages
from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.custom import check_arguments, check_callable, extras_of
from vpo_jax.tasks.adapters.function_task import FunctionTask, RewardFunction, function_name, own_fields
from vpo_jax.tasks.adapters.toolbox import Fault, Result, Tool
from vpo_jax.tasks.base import Question, Task
from vpo_jax.tasks.calls import CALL_FORMAT, Call, CallFormat, read_calls, write_calls
from vpo_jax.tasks.environment import Environment, Move, Verdict
from vpo_jax.tasks.parsing import split_reasoning
from vpo_jax.types import Feedback, Json, Message, Prompting, Record, Split, Value

CallRule = Callable[[list[Message], Json], Verdict | None]

_MESSAGES = "__messages__"  # carries a finished chat to the reward, within the record
_SPACED_SIGN = re.compile(r" ?([^\w\s]) ?")  # The tiny policy puts a space between all its tokens.
_EXTRAS = "dimensions", "weights", "floors", "prompt", "solved", "records", "deadline"
_COUNTS = "tool_calls", "tool_errors", *(f"tool_errors/{x}" for x in typing.get_args(Fault)), "tool_results_cut"


def tool_task(
    tools: Sequence[Callable[..., object]],
    reward: RewardFunction,
    *,
    max_turns: int = 6,
    max_calls: Count = 8,
    seconds: Seconds = 20.0,
    max_result_chars: Count = 2000,
    rules: Sequence[CallRule] = (),
) -> Task:
    """A task in which the model calls tools, in its own format, until it replies without a call.

    Args:
      tools: functions with type hints and a docstring. A parameter named `record` is hidden from the model, and gets
        the episode's own copy of the record.
      reward: a function `(record, messages)` of the finished chat, whose last message is the assistant's. It returns
        what a task function returns. `vpo_jax.task` gives it dimensions, weights, floors, prompt, solved and records.
      max_turns: the most replies in an episode. Calls in the last one are not run.
      max_calls: the most calls that are run for one reply.
      seconds: the time for each call.
      max_result_chars: a longer result loses its middle, and a mark says how much.
      rules: functions `(messages, call)` that see each call before it runs, and return `vpo_jax.violation(name)`,
        `vpo_jax.credit(name)` or None.
    """
    if not isinstance(tools, list | tuple) or not tools:
        raise UserError("tool_task takes a list of one or more functions, as in tools=[lookup].")
    check_arguments("The reward of a tool task", check_callable(reward), ("record", "messages"))
    if not isinstance(rules, list | tuple):
        raise UserError("tool_task takes a list of rules, as in rules=[my_rule].")
    for rule in rules:
        check_arguments("A rule of a tool task", rule, ("messages", "call"))
    extras = extras_of(reward)
    for extra in (extra for extra in extras if extra not in _EXTRAS):
        raise UserError(f"A tool task has no use for {extra}=. Leave it out: its reward can have {', '.join(_EXTRAS)}.")

    @functools.wraps(reward)
    def score(record: Json, answer: str) -> Value:
        """Without a chat, this is a trial to find the dimensions."""
        own = _own(record)
        trial = [] if _MESSAGES in record else [*as_messages(scorer.prompt(own), "prompt"), _said(answer)]
        return reward(own, trial or copy.deepcopy(record[_MESSAGES]))

    score.__name__ = function_name(reward)
    scorer = FunctionTask(_functions=(score,), _extras=extras)
    return ToolTask(
        _tools=tuple(map(Tool, tools)),
        _scorer=scorer,
        _rules=tuple(rules),
        turns=max_turns,
        max_calls=max_calls,
        seconds=seconds,
        max_result_chars=max_result_chars,
    )


@dataclasses.dataclass(frozen=True)
class _Chat:
    """The world of an episode."""

    question: Question  # the record, as the reward's task posed it
    record: Json  # as the tools have left it
    messages: list[Message]
    schemas: list[Json]
    form: CallFormat
    turns: int = 0
    counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    rewards: tuple[float, ...] | None = None  # once it is over


class _Action(NamedTuple):
    message: Message
    calls: list[Call]

    def __str__(self) -> str:
        return str(self.message["content"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolTask(Environment):
    """Its objectives are the reward's dimensions, which may differ between records."""

    growing_chat = True
    small_reply_tokens = 64
    _tools: tuple[Tool, ...]
    _scorer: FunctionTask
    _rules: tuple[CallRule, ...]
    max_calls: Count
    seconds: Seconds
    max_result_chars: Count

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_turns < 2:
            raise UserError("A tool task needs 2 turns or more: one for the calls, and one for the answer.")
        for name, count in collections.Counter(tool.name for tool in self._tools).items():
            if count > 1:
                raise UserError(f"{count} tools are named {name}. Give each a name of its own.")
        for attribute in ("name", "__qualname__"):
            object.__setattr__(self, attribute, self._scorer.name)
        positions = range(self.max_calls)
        object.__setattr__(self, "rules", [_on_call(rule, position) for position in positions for rule in self._rules])

    @property
    def deadline(self) -> float:
        return self._scorer.deadline + self.max_calls * self.seconds

    def notices(self) -> list[str]:
        return [notice for tool in self._tools if (notice := getattr(tool.function, "notice", None))]

    def dimensions(self, record: Record) -> tuple[str, ...]:
        names = self._scorer.dimensions(_unposed(record))
        for name in set(names) & set(self.signals):
            raise UserError(f"{self.name} has a dimension {name!r}, which is the name of a signal. Rename it.")
        return names

    def weights(self, record: Record) -> tuple[float, ...]:
        return self._scorer.weights(_unposed(record))

    def floors(self, record: Record) -> tuple[float, ...]:
        return self._scorer.floors(_unposed(record))

    def prepare(self, record: Record) -> Record:
        self.dimensions(prepared := self._scorer.prepare(_unposed(record)))
        return {**prepared, CALL_FORMAT: "hermes"}

    def records(self, split: Split) -> Sequence[Record]:
        return [{**record, CALL_FORMAT: "hermes"} for record in self._scorer.records(split)]

    def reset(self, record: Record) -> tuple[_Chat, str]:
        messages, question = self._scorer.start(_unposed(record), Prompting())
        messages[0] = {key: value for key, value in messages[0].items() if key != "tools"}
        schemas, form = [tool.schema for tool in self._tools], record.get(CALL_FORMAT, "hermes")
        return _Chat(question, _own(question.record), messages, schemas, form), messages[-1]["content"]

    def start(self, record: Record, prompting: Prompting) -> tuple[list[Message], Value]:
        _, state = super().start(record, prompting)
        first, *rest = state.world.messages
        return [{**first, "tools": state.world.schemas}, *rest], state

    def parse(self, world: _Chat, reply: str) -> _Action:
        reasoning, text = split_reasoning(reply)
        content, calls = read_calls(_SPACED_SIGN.sub(r"\1", text) if self.small else text, world.form, world.schemas)
        message = _said(content.strip()) | ({"reasoning_content": reasoning.strip()} if reasoning else {})
        written = [_written(call, world.turns, i) for i, call in enumerate(calls) if not call.problem]
        return _Action(message | ({"tool_calls": written} if written else {}), calls)

    def act(self, world: _Chat, action: _Action) -> Move:
        messages, turns = [*world.messages, action.message], world.turns + 1
        if not action.calls or turns == self.max_turns:
            record = {**world.question.record, **world.record, _MESSAGES: messages}
            (scored,) = self._scorer.step(Question(record, Prompting()), "chat").candidates
            world = dataclasses.replace(world, messages=messages, turns=turns, rewards=scored.rewards)
            return Move(world, done=not action.calls, success=scored.solved and not action.calls)
        record, counts, results = copy.deepcopy(world.record), collections.Counter(world.counts), []
        for position, call in enumerate(action.calls):
            text, fault = self._run(call, position, record)
            counts.update(["tool_calls", *(["tool_errors", f"tool_errors/{fault}"] if fault else [])])
            counts["tool_results_cut"] += len(text) > self.max_result_chars
            named = {"role": "tool", "tool_call_id": _written(call, world.turns, position)["id"], "name": call.name}
            results.append(named | {"content": _cut(text, self.max_result_chars)})
        world = dataclasses.replace(world, record=record, messages=messages + results, turns=turns, counts=counts)
        return Move(world, ToolResults.of(results))

    def step(self, state: Value, reply: str) -> Feedback:
        """The first turn earns the floors and the last the rest, so a chat that overflows gets the floors."""
        feedback = super().step(state, reply)
        world, (candidate,) = feedback.state.world, feedback.candidates
        floors = self._scorer.floors(world.question.record)
        earned = [x - floor * (world.turns > 1) for x, floor in zip(world.rewards or floors, floors, strict=True)]
        return dataclasses.replace(feedback, candidates=(dataclasses.replace(candidate, rewards=tuple(earned)),))

    def figures(self, world: _Chat) -> Mapping[str, float]:
        return {name: world.counts.get(name, 0) for name in _COUNTS}

    def script(self, world: _Chat, rng: random.Random, noise: float) -> str | None:
        """The assistant's messages in the record's own demonstration. Their calls are really run."""
        if (shown := world.question.record.get("completion")) is None:
            return None
        messages = shown.messages if isinstance(shown, Demonstration) else [_said(shown)]
        replies = [message for message in messages if message["role"] == "assistant"]
        if world.turns >= len(replies):
            raise UserError("A demonstration of a tool task ends with a call. Add the assistant's answer to it.")
        reply = replies[world.turns]
        reasoning = f"<think>\n{reply['reasoning_content']}\n</think>\n\n" if reply.get("reasoning_content") else ""
        return reasoning + write_calls(reply["content"], reply.get("tool_calls", ()), world.form)

    def _run(self, call: Call, position: int, record: Json) -> Result:
        tools = {tool.name: tool for tool in self._tools}
        if call.problem:
            return Result.error("malformed", f"The call could not be read: {call.problem}.")
        if position >= self.max_calls:
            return Result.error("malformed", f"This call was not run: a reply may hold {self.max_calls} at most.")
        if call.name not in tools:
            return Result.error("unknown", f"There is no tool {call.name!r}. The tools are: {', '.join(tools)}.")
        return tools[call.name].run(copy.deepcopy(call.arguments), record, self.seconds)


def _on_call(rule: CallRule, position: int) -> Callable[[_Chat, _Action], Verdict | None]:
    """An environment's rule, for the call at one position in a reply."""

    @functools.wraps(rule)
    def check(world: _Chat, action: _Action) -> Verdict | None:
        if position >= len(action.calls) or (call := action.calls[position]).problem:
            return None
        return rule(*copy.deepcopy((world.messages, {"name": call.name, "arguments": call.arguments})))

    return check


def _written(call: Call, turn: int, position: int) -> Json:
    return {
        "id": f"call_{turn}_{position}",
        "type": "function",
        "function": {"name": call.name, "arguments": call.arguments},
    }


def _cut(text: str, limit: int) -> str:
    """Keeps the start and the end, where a program's error is. No tokenizer takes half of a character."""
    if len(text) > limit:
        text = f"{text[: limit - limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[len(text) - limit // 2 :]}"
    return text.encode(errors="replace").decode()


def _said(content: str) -> Message:
    return {"role": "assistant", "content": content}


def _unposed(record: Record) -> Json:
    return {key: value for key, value in record.items() if key != CALL_FORMAT}


def _own(record: Record) -> Json:
    """The record as the user wrote it."""
    return {key: value for key, value in own_fields(record).items() if key != _MESSAGES}
