"""What a chat template can do with tools, found by trying it. Whatever it cannot do is written into the messages."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Self, get_args

from vpo_jax.errors import UserError
from vpo_jax.tasks.calls import Call, CallFormat, read_calls, write_calls
from vpo_jax.types import Json, Message

_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}, "required": ["x"]}
TRIAL_TOOLS = [{"type": "function", "function": {"name": "trial_tool", "description": "?", "parameters": _PARAMETERS}}]
_CALL, _ID = Call("trial_call", {"x": "y"}), "abcdefghi"  # Mistral's template wants nine letters.
_HOW_TO_CALL = 'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. Tools:'


@dataclasses.dataclass(frozen=True)
class ToolSupport:
    """What of a chat a template shows."""

    system: bool
    text_arguments: bool  # The template pastes a call's arguments in, so it needs their JSON text.
    schemas: bool
    calls: bool
    results: bool
    call_format: CallFormat | None  # None if the template writes calls in a way that cannot be read here

    @classmethod
    def of(cls, render: Callable[[Sequence[Message]], str]) -> Self:
        def text(*messages: Message) -> str:
            try:
                return render(messages)
            except UserError:
                return ""

        ask: Message = {"role": "user", "content": "?", "tools": TRIAL_TOOLS}
        call = {"id": _ID, "type": "function", "function": {"name": _CALL.name, "arguments": _CALL.arguments}}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "name": _CALL.name, "tool_call_id": _ID, "content": "trial_result"}
        called, quoted, schemas = (
            text(ask, calling),
            text(ask, _with_text_arguments(calling)),
            "trial_tool" in text(ask),
        )
        pasted = str(_CALL.arguments) in called or (schemas and not called)
        if text_arguments := pasted and json.dumps(_CALL.arguments) in quoted:
            calling, called = _with_text_arguments(calling), quoted
        calls = _CALL.name in called
        return cls(
            system="trial_system"
            in text({"role": "system", "content": "trial_system"}, {"role": "user", "content": "?"}),
            text_arguments=text_arguments,
            schemas=schemas,
            calls=calls,
            results="trial_result" in text(ask, calling if calls else _with_calls_as_text(calling), result),
            call_format=_format_of(called) if calls else "hermes",
        )

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """The chat with what the template would leave out as text, in the style of Hermes and Qwen."""
        chat = [x if self.calls or not x.get("tool_calls") else _with_calls_as_text(x) for x in messages]
        if self.text_arguments:
            chat = [_with_text_arguments(x) if x.get("tool_calls") else x for x in chat]
        if not self.results:
            runs = itertools.groupby(chat, lambda x: x["role"] == "tool")
            chat = [x for results, run in runs for x in ([_as_user_message(list(run))] if results else run)]
        if self.schemas or not (tools := chat[0].get("tools")):
            return chat
        first, *rest = chat
        first, listed = {key: x for key, x in first.items() if key != "tools"}, _list_tools(tools)
        if first["role"] == "system":
            return [first | {"content": f"{first['content']}\n\n{listed}"}, *rest]
        if self.system:
            return [{"role": "system", "content": listed}, first, *rest]
        return [first | {"content": f"{listed}\n\n{first['content']}"}, *rest]


def _format_of(text: str) -> CallFormat | None:
    """From a chat that ends with the trial call."""
    before = text[: text.rindex(_CALL.name)]
    for form in get_args(CallFormat):
        start = before.rfind("{" if form == "json" else "<tool_call>")
        bare = form != "json" or text.startswith(json.dumps({"name": _CALL.name, "parameters": _CALL.arguments}), start)
        if start >= 0 and bare and read_calls(text[start:], form)[1][:1] == [_CALL]:
            found: CallFormat = form
            return found
    return None


def _with_calls_as_text(message: Message) -> Message:
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": write_calls(message["content"], message["tool_calls"], "hermes")}


def _with_text_arguments(message: Message) -> Message:
    calls = copy.deepcopy(message["tool_calls"])
    for function in (call.get("function", call) for call in calls):
        if not isinstance(arguments := function.get("arguments", {}), str):
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return message | {"tool_calls": calls}


def _as_user_message(results: Sequence[Message]) -> Message:
    """One for all, since some templates want the roles to alternate."""
    content = "\n".join(f"<tool_response>\n{x['content']}\n</tool_response>" for x in results)
    return {"role": "user", "content": content, "tools": results[0].get("tools")}


def _list_tools(tools: Sequence[Json]) -> str:
    return "\n".join([_HOW_TO_CALL, *(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)])
