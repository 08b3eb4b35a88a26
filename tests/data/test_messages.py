import json
import pickle

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sampling.chat_models import AGENT, TOOLS
from vpo_jax.data.fields import own_chat, own_completion, own_tools
from vpo_jax.data.messages import read_messages, read_tools
from vpo_jax.errors import FieldError, warn_once
from vpo_jax.tasks.adapters.chats import Chats
from vpo_jax.tasks.records import read_records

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
        ({"role": "function_call", "content": "f(1)"}, "content' must be an object"),
        ({"tool_calls": [{"name": "f", "arguments": r'{"a": "\ud800"}'}]}, "lone surrogate"),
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
    with pytest.raises(FieldError, match="tools' must be a list, written as JSON"):
        own_tools({"tools": json.dumps(TOOLS)[:-1]})


def calling(*functions):
    return {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": x} for x in functions]}


OSLO = {"name": "weather", "arguments": {"city": "Oslo"}}
OSLO_AS_TEXT = OSLO | {"arguments": json.dumps(OSLO["arguments"])}


@pytest.mark.parametrize(
    ("message", "calls"),
    [
        ({"from": "function_call", "value": json.dumps(OSLO)}, 1),
        ({"from": "function-call", "value": json.dumps([OSLO, OSLO_AS_TEXT])}, 2),
        ({"role": "assistant", "content": None, "function_call": OSLO_AS_TEXT}, 1),
        (calling(OSLO_AS_TEXT, {"name": "weather", "parameters": OSLO["arguments"]}), 2),
    ],
)
def test_the_calls_of_sharegpt_and_of_openais_logs_are_read_as_templates_take_them(message, calls):
    turns = [{"from": "Human", "value": "Cold?"}, message, {"from": "observation", "value": "-3"}]
    record = {"conversations": [*turns, {"from": "gpt", "value": "Yes."}], "system": "Hi.", "functions": TOOLS}
    assert own_tools(record) == TOOLS and own_chat(record) == [
        {"role": "system", "content": "Hi."},
        {"role": "user", "content": "Cold?"},
        calling(*[OSLO] * calls),
        {"role": "tool", "content": "-3"},
        {"role": "assistant", "content": "Yes."},
    ]


def test_arguments_that_are_no_object_are_never_taught():
    for nothing in ("", None, "{}"):
        assert read_messages([calling(OSLO | {"arguments": nothing})], "m") == [calling(OSLO | {"arguments": {}})]
    broken = calling(OSLO | {"arguments": '{"city": '})
    assert own_completion({"completion": [broken | {"weight": 0}, AGENT[3]]})["completion"] == "It is."
    with pytest.raises(FieldError, match="no JSON object"):
        own_completion({"completion": [broken, AGENT[3]]})


@pytest.mark.parametrize("source", ["list", "parquet", "data set", "exported"])
def test_chats_lose_the_padding_of_arrow_and_nothing_else(tmp_path, source):
    def record(arguments, **parameters):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        return {"messages": [AGENT[0], calling({"name": "f", "arguments": arguments}), *AGENT[2:]], "tools": tools}

    rows = [
        record(
            {"to": {"city": "Oslo"}, "stops": [{"at": 1}, None]}, properties={"n": {"type": "number", "default": 1}}
        ),
        record({"to": {"zip": "7"}, "stops": [{"by": "bus"}], "n": 0.5}, properties={"default": {"type": "string"}}),
        record({"n": 2, "note": None}, properties={"n": {"type": "integer"}}, required=["note"]),
        record({}, properties={}),
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "train.parquet")
    data = {"list": rows, "parquet": tmp_path / "train.parquet", "data set": datasets.Dataset.from_list(rows)}
    data["exported"] = json.loads(json.dumps(through_arrow(rows)))
    for row, read in zip(rows, read_records(Chats(), data[source]), strict=True):
        assert json.dumps(read["messages"][1], sort_keys=True) == json.dumps(row["messages"][1], sort_keys=True)
        assert read["tools"] == row["tools"]


def test_a_null_that_was_written_is_kept():
    function = {"name": "f", "arguments": {"limit": None}}
    for stored in (
        [AGENT[0], calling(function)],
        through_arrow([AGENT[0], calling({**function, "arguments": '{"limit": null}'})]),
    ):
        assert read_messages(stored, "m")[1] == calling(function)
