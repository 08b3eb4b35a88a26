import math

import pytest
from hypothesis import given, strategies as st

from vpo_jax.tasks.parsing import after_reasoning, fenced_blocks, last_element, multiset_f1, normalize, split_reasoning
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting

CALL = '<think></think><tool_call>{"name": "f", "parameters": {"n": %s, "l": %s, "s": %s}}</tool_call>'
RECORDS = {
    "musique": {
        "question": "Who?",
        "paragraphs": [{"paragraph_text": "Ann."}],
        "question_decomposition": [{"paragraph_support_idx": 0}],
        "answer": "Ann",
    },
    "eureqa": {"question": ["Who?"], "entity_masks": list("ABCDEF"), "entities": list("uvwxyz")},
    "tool": {"prompt": "Call.", "reward_model": {"ground_truth": CALL % ("1.5", "[1, [2]]", '"x"')}},
}
TAGS = ["support", "answer", "entity_A", "entity_B", "think", "tool_call", "response_1", "response_2"]
PIECES = [*(f"<{end}{tag}>" for tag in TAGS for end in ("", "/")), '{"name": "f"}', *'[]{},"|0\ud800²İ']
VALUES = ["NaN", "-Infinity", "1e999", '"1e999"', "9" * 400, "9" * 5000, f'"{"9" * 5000}"', '"\\ud800"', "null", "{}"]
HOSTILE = [
    *(CALL % ((value,) * 3) for value in VALUES),
    *(CALL % (("[" * depth + "]" * depth,) * 3) for depth in (20, 500, 900, 990, 100_000)),
    *(f"<{tag}>" * 120_000 for tag in ("answer", "tool_call", "entity_A", "response_1")),
    f"<support>{'9' * 1_000_000}, ²</support><answer>\ud800</answer>",
    f"<tool_call>{'{' * 1_000_000}</tool_call>",
    "<tool_call>" + '{"name": "f"}' * 10_000 + "</tool_call>",
]


def assert_in_range(name, text, candidates=1):
    task = make_task(name)
    record = task.prepare(RECORDS[name])
    judged = task.step(task.start(record, Prompting(candidates))[1], text).candidates
    assert [len(candidate.rewards) for candidate in judged] == [len(task.dimensions(record))] * candidates
    assert all(math.isfinite(reward) and 0 <= reward <= 1 for candidate in judged for reward in candidate.rewards)


@pytest.mark.parametrize("name", RECORDS)
@given(text=st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=40).map("".join), count=st.integers(1, 2))
def test_no_text_raises_or_leaves_the_range(name, text, count):
    assert_in_range(name, text, count)


@given(value=st.from_regex(r'[\[\]{}",:0-9eE.a -]{1,12}', fullmatch=True) | st.sampled_from(VALUES))
def test_no_argument_raises_or_leaves_the_range(value):
    assert_in_range("tool", CALL % (value, f"[{value}]", value))


@pytest.mark.parametrize("name", RECORDS)
def test_hostile_text_neither_raises_nor_hangs(name):
    for text in HOSTILE:
        assert_in_range(name, text)


def test_the_last_closed_element_counts():
    assert last_element("<a>1</a> <a>x<a> 2 </a> <a>3", "a") == "2"
    assert last_element("</a><a>", "a") is last_element("<a>", "a") is None


def test_normalising():
    assert normalize(" The  Théâtre, an' A-ha! ") == "théâtre aha"
    assert normalize("The end.", keep_articles=True) == "the end"


def test_f1_counts_repeats():
    assert multiset_f1("aab", "abbc") == pytest.approx(2 * (2 / 3) * (2 / 4) / (2 / 3 + 2 / 4))
    assert (multiset_f1([], []), multiset_f1("a", [])) == (1, 0)


@pytest.mark.parametrize(
    ("reply", "reasoning", "rest"),
    [
        ("a", None, "a"),
        ("a<think>b</think>c", "b", "c"),
        ("a</think>b", "a", "b"),
        ("<think>a<think>b</think>c", "b", "c"),
        ("a<think>b", "b", ""),
        ("<think>a</think>b<think>c</think>d", "c", "d"),
        ("<think>a</think>b<think>c", "c", ""),
        ("<think>a</think>b</think>c", "b", "c"),
        ("<think>```\na</think>b\n```", "```\na", "b\n```"),
        ("```python\na</think>```python\nb\n```", "```python\na", "```python\nb\n```"),
        ("a</think>```py\nf('</think>', '<think>')\n```", "a", "```py\nf('</think>', '<think>')\n```"),
    ],
)
def test_where_the_reasoning_ends(reply, reasoning, rest):
    assert split_reasoning(reply) == (reasoning, rest)


def test_each_of_several_answers_may_reason():
    answers = "<a_1><think>x</think>y</a_1><a_2><think>cut</a_2>"
    for reasoning in ("", "<think><a_3>draft</a_3></think>", "I will use <a_1>.</think>"):
        assert after_reasoning(reasoning + answers, answer_tag="a") == answers
    assert after_reasoning(f"<think>{answers[:10]}", answer_tag="a") == ""


@pytest.mark.parametrize("unit", ["<think>", "</think>", "<think></think>", "```a\n", "```", "<a_1>", "<a_1", "``` "])
def test_a_megabyte_of_marks_is_read(unit):
    assert after_reasoning(unit * (10**6 // len(unit)) + "</think>x", answer_tag="a") == "x"


QUOTINGS = [
    *("`{}`", "``a ` {}``", '"{}"', "'{}'", "“{}”", "‘{}’", '"what does {} mean"', 'print(f"{}")', "`{}`s"),
    '<tool_call>\n{"name": "f", "arguments": {"a": "it\'s \\"x\\" {} \\\\", "b": 1}}\n</tool_call>',
    "<tool_call>\n<function=f>\n<parameter=a>\nit's\n{}\n</parameter>\n</function>\n</tool_call>",
    *(f"\n{fence}\nx # {{}}\n{fence.rstrip('py')}\n" for fence in ("```", "```py", "~~~", "~~~~py", "````")),
    '\n```py\n"""\n```\n{}\n```\n"""\n```\n',
    "\n````\n```\n{}\n```\n````\n",
]


@pytest.mark.parametrize("quoting", QUOTINGS)
def test_a_quoted_tag_is_text(quoting):
    for tag in ("<think>", "</think>", "<think>a</think>", "<a>", "</a>", "<a>2</a>"):
        text = f"It's 5\" long: {quoting.replace('{}', tag)} and so on"
        assert split_reasoning(text) == (None, text)
        assert split_reasoning(f"<think>Hm.</think>{text}") == split_reasoning(f"Hm.</think>{text}") == ("Hm.", text)
        assert last_element(text, "a") is None
        assert last_element(f"<a>1</a> {text}", "a") == last_element(f"{text} <a>1</a>", "a") == "1"
        assert last_element(f"<a>{text}</a>", "a") == text


@pytest.mark.parametrize("text", ["`</think>`", '"</think>"', "a </think> tag", "\n```py\n# </think>\n```\n"])
def test_a_quoted_tag_does_not_end_the_reasoning(text):
    assert split_reasoning(f"<think>{text} 7") == (f"{text} 7", "")
    assert split_reasoning(f"<think>{text}</think>7") == (text, "7")


@pytest.mark.parametrize("stray", ['say "a', "'90s", "a ` b", "<parameter=a>", '{"a": "b', "\n```py\na\n"])
@pytest.mark.parametrize("answer", ['"b"', "it's `b`", "\n```\nb\n```", "\n```py\nb\n```", "b"])
def test_a_stray_mark_in_the_reasoning_hides_nothing(stray, answer):
    if "py" not in stray:
        assert split_reasoning(f"<think>{stray}</think>{answer}") == (stray, answer)
    assert split_reasoning(f"<think>{stray}\n</think>\n{answer}") == (f"{stray}\n", f"\n{answer}")


def test_a_tag_in_an_action_or_an_unfinished_call_is_text():
    for text in ("<action>grep <think> log</action>", '{"query": "is <think> a', "<parameter=a>\nis <think> a"):
        assert split_reasoning(text) == (None, text)
    assert last_element("<a>'90s</a> is the kids' pick", "a") == "'90s"


PROGRAMS = [
    'def f():\n    """\n    ```\n    f()\n    ```\n    """',
    "s = '''\n```python\nf()\n```\n'''",
    's = """\n```\n"""',
    'def f():\n    """Ends with ```\n    """',
    "# as in ```\nf('```', \"~~~\")  # it's ```",
    "x = ~~~y << N",
    "cat > README <<'EOF'\n```\nit's\n```\nEOF",
]


@pytest.mark.parametrize("fence", ["```", "````", "~~~"])
@pytest.mark.parametrize("code", PROGRAMS)
def test_a_fence_in_code_is_text(code, fence):
    block = f"{fence}python\n{code}\n{fence}"
    assert list(fenced_blocks(f'Not "```" but:\n{block}\nor ```f()```\n{block}')) == [("python", code)] * 2


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("So: ```Python \r\nc\r\nd```", [("python", "c\nd")]),
        ("1. Code:\n   ```py title=a.py\n   if a:\n       b\n   ```", [("py", "if a:\n    b")]),
        ("````md\n```py\na\n```\n````", [("md", "```py\na\n```")]),
        ("```md\n```py\na\n```\n```", [("md", "```py\na\n```")]),
        ("~~~\n```py\na\n```\n~~~", [("", "```py\na\n```")]),
        ("```py\na\n```py\nb\n```", [("py", "a"), ("py", "b")]),
        ('```py\n"""a\n```\n```py\n"""b"""\n```', [("py", '"""a'), ("py", '"""b"""')]),
        ("```py\na # b```", [("py", "a # b")]),
        ("<parameter=a>\n```py\na\n```\n</parameter>", []),
        ("```py\ncut short", []),
        ("```py\n```", []),
    ],
)
def test_where_a_block_ends(text, blocks):
    assert list(fenced_blocks(text)) == blocks
