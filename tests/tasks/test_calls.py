import hypothesis
import hypothesis.strategies as st
import pytest

from vpo_jax.tasks.calls import Call, before_calls, read_calls, write_calls
from vpo_jax.tasks.parsing import after_reasoning

FORMATS = pytest.mark.parametrize("form", ["hermes", "json", "xml"])
TYPES = {"text": "string", "count": "integer", "flag": "boolean", "items": "array"}
TOOLS = [{"function": {"name": "f", "parameters": {"properties": {key: {"type": x} for key, x in TYPES.items()}}}}]
PIECES = st.sampled_from([*'{}[]",:;\n 1é', "<tool_call>", "</tool_call>", "<function=f>", "</function>", "None"])
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": st.lists(PIECES).map("".join),
        "count": st.integers(),
        "flag": st.booleans(),
        "items": st.lists(st.integers() | st.none()),
    },
)


def written(form, *arguments, content=""):
    return write_calls(content, [{"name": "f", "arguments": x} for x in arguments], form)


@FORMATS
@hypothesis.given(st.lists(ARGUMENTS, min_size=1, max_size=3))
def test_what_is_written_is_read_back(form, arguments):
    content, calls = read_calls(written(form, *arguments), form, TOOLS)
    assert (content.strip(), calls) == ("", [Call("f", x) for x in arguments])


@pytest.mark.parametrize(("form", "model_type"), [("hermes", "qwen3"), ("xml", "qwen3_5")])
def test_well_formed_calls_are_read_as_transformers_reads_them(form, model_type):
    parsing = pytest.importorskip("transformers.utils.chat_parsing")
    templates = pytest.importorskip("transformers.cli.serving.utils")._RESPONSE_TEMPLATE_FALLBACKS
    text = written(form, {"text": "12", "count": 12, "flag": False}, {"items": [1, None]}, content="Let me see.")
    template = next(template for types, template in templates.items() if model_type in types)
    theirs, (content, calls) = (
        parsing.parse_response(text, template, prefix="", tools=TOOLS),
        read_calls(text, form, TOOLS),
    )
    assert (content.strip(), calls) == (theirs["content"], [Call(**x["function"]) for x in theirs["tool_calls"]])


@pytest.mark.parametrize(
    ("form", "text", "problem"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {</tool_call>', "JSON is not valid"),
        ("hermes", '<tool_call>{"name": "f"}', "</tool_call> must follow"),
        ("hermes", "<tool_call>[]</tool_call>", '"name"'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "x"}</tool_call>', "must be a JSON object"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>', "not finite"),
        ("hermes", r'<tool_call>{"name": "f", "arguments": {"x": "\ud83d"}}</tool_call>', "half of a character"),
        ("hermes", "<tool_call>" + "[" * 100_000, ""),
        ("xml", '<tool_call>{"name": "f"}</tool_call>', "<function=NAME>"),
        ("xml", "<tool_call><function=f><parameter=text>a</function></tool_call>", "</parameter>"),
    ],
    ids=lambda x: x[:20],
)
def test_a_malformed_call_stays_in_the_text_and_costs_only_itself(form, text, problem):
    content, calls = read_calls(written(form, {}) + text, form)
    assert content == text and calls[0] == Call("f", {}) and calls[1].problem and problem in calls[1].problem
    assert read_calls(f"{text} {written(form, {})}", form)[1][-1] == Call("f", {})


def test_the_variants_that_models_write():
    both = [Call("f", {"x": 1}), Call("g", {})]
    listed = '[{"name": "f", "arguments": {"x": 1}}, {"name": "g"}]'
    assert read_calls(f"<tool_call>{listed}</tool_call>", "hermes") == ("", both)
    assert (
        read_calls('<|python_tag|>{"type": "function", "name": "f", "parameters": {"x": 1}};{"name": "g"}', "json")[1]
        == both
    )
    assert read_calls('{"name": "f", "parameters": {', "json")[1][0].problem
    for form, answer in [
        ("json", '{"name": "Ann"}'),
        ("json", 'Try {"parameters": 1}'),
        ("hermes", written("json", {})),
    ]:
        assert read_calls(answer, form) == (answer, [])


@FORMATS
@hypothesis.given(data=st.data())
def test_any_text_is_read_and_what_was_shown_of_it_is_never_taken_back(form, data):
    text = "".join(data.draw(st.lists(PIECES | st.sampled_from([written(form, {"count": 1}), "<|python_tag|>"]))))
    content, _ = read_calls(text, form, [{"name": "f", "parameters": {"properties": {"count": 3}}}])
    assert all(content.startswith(before_calls(text[:end], form)) for end in range(len(text) + 1))


@FORMATS
@pytest.mark.parametrize(
    "text",
    [
        "a </parameter> b",
        "grep '<parameter=x>' f",
        "'</parameter></function></tool_call>'",
        "<think>a</think> or <think>",
        "```python\nit's open",
        f"Write this:\n{written('xml', {'text': 'a', 'count': 1})}\nand wait.",
        f"Write this: {written('hermes', {'text': 'a'})}",
    ],
)
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_tags_within_an_argument_are_its_text(form, text, thought):
    arguments = [{"text": text, "count": 1}, {"count": 2, "text": text}]
    _, calls = read_calls(after_reasoning(thought + written(form, *arguments)), form, TOOLS)
    assert calls == [Call("f", x) for x in arguments]


@pytest.mark.parametrize("form", ["hermes", "xml"])
def test_a_call_that_is_quoted_or_in_code_is_text(form):
    for text in ("Calls go in `<tool_call>`.", 'I wrote "<tool_call>".', f"Like so:\n```\n{written(form, {})}\n```"):
        assert read_calls(text, form) == (text, [])
        assert read_calls(written(form, {"x": 1}, content=text), form)[1] == [Call("f", {"x": 1})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({"oneOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": "string", "description": "or null"}, '"null"', '"null"'),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, '{"x": 1}', {"x": 1}),
        ({}, "{1, 2}", "{1, 2}"),
    ],
)
def test_a_value_without_quotes_gets_the_type_of_its_schema(schema, text, value):
    tools = [{"name": "f", "parameters": {"properties": {"x": schema}}}]
    assert read_calls(written("xml", {"x": text}), "xml", tools)[1] == [Call("f", {"x": value})]
