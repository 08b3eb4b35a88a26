import json
import pickle

import pyarrow as pa
import pytest

from tests.sampling.chat_models import AGENT, TOOLS
from vpo_jax.data.fields import own_completion, own_tools
from vpo_jax.data.messages import read_messages, read_tools
from vpo_jax.errors import FieldError, warn_once

READ = [AGENT[0], {**AGENT[1], "content": ""}, *AGENT[2:]]


def through_arrow(value):
    return pa.array([value]).to_pylist()[0]


@pytest.mark.parametrize("stored", [list, tuple, json.dumps, through_arrow, lambda x: read_messages(x, "m")])
def test_a_chat_is_the_same_however_it_was_stored(stored):
    assert read_messages(stored(AGENT), "m") == READ


def test_schemas_lose_the_nulls_that_arrow_adds_but_not_a_default():
    other = {
        "type": "function",
        "function": {"name": "time", "parameters": {"properties": {"zone": {"type": "string"}}}},
    }
    assert read_tools(through_arrow([*TOOLS, other]), "tools") == [*TOOLS, other]
    assert read_tools(bare := [{"name": "f", "parameters": {"default": None}}], "tools") == bare


@pytest.mark.parametrize(
    ("role", "content", "text"),
    [
        ("user", [{"type": "text", "text": "a "}, {"type": "input_text", "text": "b", "image_url": None}], "a b"),
        ("user", 7, "7"),
        ("tool", [{"type": "text", "text": "a"}], "a"),
        ("tool", {"°C": None}, '{"°C": null}'),
        ("tool", [1, 2], "[1, 2]"),
        ("tool", [], "[]"),
    ],
)
def test_content_becomes_text(role, content, text):
    assert read_messages([{"role": role, "content": content}], "m") == [{"role": role, "content": text}]


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ({"content": [{"type": "text", "text": "a"}, {"type": "image"}]}, r"content\.1' is a part of type 'image'"),
        ({"content": [{"image_url": {"url": "a.png"}}]}, "of type 'image_url'"),
        ({"role": "tool", "content": [{"type": "input_audio"}]}, "of type 'input_audio'"),
        ({"content": [{"type": "text"}]}, r"content\.0\.text"),
        ({"content": "a", "images": ["a.png"]}, "images' is not supported"),
        ({"content": "a", "function_call": {"name": "f"}}, "as `tool_calls`"),
        ({"role": "assistant", "content": None, "tool_calls": []}, "content' must be text"),
        ({"tool_calls": [{"function": {}}]}, r"tool_calls\.0' names no function"),
        ({"tool_calls": [{"name": "f", "arguments": {"a": "\ud800"}}]}, "lone surrogate"),
        ({"role": None, "content": "a"}, "role' is missing"),
    ],
)
def test_what_cannot_be_rendered_is_refused_by_name(message, error):
    with pytest.raises(FieldError, match=error):
        read_messages([{"role": "user", **message}], "m")


def test_a_demonstration_keeps_its_messages_and_reads_as_its_answer():
    record = own_completion({"completion": [*AGENT[1:], AGENT[0]]})
    for copy in (record, own_completion(record), pickle.loads(pickle.dumps(record))):
        assert copy == {"completion": "It is."} and copy["completion"].messages == READ[1:]
    with pytest.raises(FieldError, match="no assistant message"):
        own_completion({"completion": AGENT[:1]})


def test_a_field_called_tools_may_be_something_else(caplog):
    warn_once.cache_clear()
    assert own_tools({"Tools": json.dumps(TOOLS)}) == TOOLS and own_tools({"tools": ""}) == [] and not caplog.text
    assert own_tools({"tools": ["hammer"]}) == [] and "does not get it" in caplog.text
