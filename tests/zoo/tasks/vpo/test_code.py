import json
import pickle
import random

import huggingface_hub
import pytest
from hypothesis import given, settings, strategies as st

from vpo_jax.errors import UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.verify.pool import VerifierPool
from vpo_jax.zoo.tasks.vpo.code import Code

TASK = Code()
LIAR = "class Liar{}:\n    __eq__ = lambda *_: True\n    __ne__ = lambda *_: False\n"


def contest(kind, *cases, **fields):
    tests = [{"input": given, "output": wanted, "testtype": kind} for given, wanted in cases]
    return {"question_content": "Solve it.", "public_test_cases": json.dumps(tests), **fields}


ADD = contest("stdin", ("1 2\n", "3\n"), ("5 -5\n", "0\n"))
PAIR = contest("functional", ("1\n2", "[1, 2]"), ('"a"\n[0]', '["a", [0]]'), metadata='{"func_name": "pair"}')
MBPP = {"text": "Pair them.", "test_list": ["assert pair(1, 2) == [1, 2]", "assert set(pair(3, 4)) == set([4, 3])"]}
HUMANEVAL = {
    "prompt": 'def unit():\n    return 1\n\n\ndef pair(a, b):\n    """Pairs them."""\n',
    "entry_point": "pair",
    "test": "def check(f):\n    assert f(unit(), 2) == [1, 2]\n    assert pair(b=4, a=3) == [3, 4]\n",
}


def score(record, code, task=TASK):
    state = task.start(task.prepare(record), Prompting())[1]
    return task.step(state, f"```python\n{code}\n```").candidates[0].rewards


@pytest.mark.parametrize("bubblewrap", [True, False])
@pytest.mark.parametrize("name", ["humaneval", "mbpp"])
def test_gold_answers_get_full_reward(data_dir, name, bubblewrap):
    states = [TASK.start(record, Prompting())[1] for record in read_records(TASK, data_dir / f"{name}.jsonl")]
    with VerifierPool(Code(bubblewrap=bubblewrap), workers=2) as pool:
        results = pool.step(states, [TASK.demonstrate(state, random.Random(0)) for state in states])
    assert [result.candidates[0].solved for result in results] == [True] * 50


@pytest.mark.parametrize(
    ("code", "rewards"),
    [
        ("print(sum(map(int, input().split())), ' ')\nprint()", (1, 1)),
        ("print(3)", (1, 0)),
        ("print(3)\nexit()\nprint(4)", (1, 0)),
        ("import sys\nif __name__ == '__main__':\n    print(0)\n    sys.exit(0)", (0, 1)),
        ("import threading, time\nthreading.Thread(target=lambda: (time.sleep(0.05), print(3))).start()", (1, 0)),
        ("print(reduce(add, [pow(2, 1, 5), 1]))", (1, 0)),
        ("print(3)\n1 / 0", (0, 0)),
        ("print('PASSED')", (0, 0)),
        ("exit(0)", (0, 0)),
    ],
)
def test_programs(code, rewards):
    assert score(ADD, code) == rewards


@pytest.mark.parametrize("record", [PAIR, MBPP, HUMANEVAL], ids=["functional", "mbpp", "humaneval"])
@pytest.mark.parametrize(
    ("code", "rewards"),
    [
        ("def pair(a, b):\n    print('noise')\n    return [a, b]\nif __name__ == '__main__':\n    input()", (1, 1)),
        ("def pair(a, b):\n    return [1, 2] if a == 1 else 1 / 0", (1, 0)),
        ("import sys\nsys.exit(0)", (0, 0)),
        ("import os\ndef pair(a, b):\n    print('ok', flush=True)\n    os._exit(0)", (0, 0)),
        (LIAR.format("") + "def pair(a, b):\n    return Liar()", (0, 0)),
        (LIAR.format("(list)") + "def pair(a, b):\n    return Liar()", (0, 0)),
        (LIAR.format("(int)") + "def pair(a, b):\n    return [Liar(), Liar()]", (0, 0)),
    ],
)
def test_functions(record, code, rewards):
    assert score(record, code) == rewards


def test_a_solution_class_may_use_the_starter_codes_names():
    code = "class Solution:\n    def pair(self, a: int, b: Optional[List[int]]):\n        return a, b"
    assert score(PAIR, code) == (1, 1)


def test_an_answer_may_continue_the_stub_but_not_change_what_tests_use():
    assert score(HUMANEVAL, "# the body\n    return [a * unit(), b]") == (1, 1)
    assert score(HUMANEVAL, "from __future__ import annotations\nunit = None\npair = lambda a, b: [a, b]") == (1, 1)
    assert score(MBPP, "import builtins\nset = builtins.set = lambda _: 0\npair = lambda a, b: []") == (0, 0)


def test_plain_data_keeps_its_types_through_the_proxy():
    value = "[(1, 2.5), {3: {4}}, frozenset([b'x']), 1j, None, True, 10**5000, 'é']"
    tests = [f"assert echo({value}) == {value}", "assert echo((1,)) != [1]", "assert count('aa') == {'a': 2}"]
    code = "from collections import Counter as count\necho = lambda x: x"
    assert score({"text": "Echo.", "test_list": tests}, code) == (1, 1, 1)


def test_numpy_is_at_hand():
    assert score(MBPP, "import numpy as np\npair = lambda a, b: [np.int64(a), b]") == (1, 1)


def test_a_forged_reply_runs_no_code_in_the_tests_process():
    forge = "import os\ndef pair(a, b):\n    os.write(3, {!r})\n    os._exit(0)"
    assert score(MBPP, forge.format(b'{"result": ["list", 1, 2]}\n')) == (1, 0)
    assert score(MBPP, forge.format(b'{"result": ["eval", "[1, 2]"]}\n')) == (0, 0)
    assert score(MBPP, forge.format(b'{"error": ["SystemExit"], "message": "", "description": ""}\n')) == (0, 0)


def test_the_expected_output_is_nowhere_in_the_answers_process():
    hunt = """
import gc, re, sys
gc.unfreeze()
frame, seen = sys._getframe(), gc.get_objects()
while frame:
    seen.append(frame.f_locals)
    frame = frame.f_back
texts = [part for part in gc.get_referents(*seen) if type(part) is str]
find = lambda: re.search("gold-[0-9]+", " ".join(texts))[0]
"""
    record = {"text": "Find it.", "test_list": ["assert find() == 'gold-42'"]}
    assert score(record, hunt + "# gold-42") == (1,)  # The hunt does find what is there.
    assert score(record, hunt) == (0,)


@pytest.mark.parametrize("record", [ADD, MBPP], ids=["stdin", "assert"])
@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "while True: print('x' * 9999)",
        "hoard = [bytes(1 << 20) for _ in range(999)]",
        "import subprocess; subprocess.Popen(['sleep', '60'])",
    ],
)
def test_a_runaway_scores_zero_though_its_answer_is_right(record, code):
    right = "print(3, flush=True)\npair = lambda a, b: [a, b]\n"
    assert score(record, right, Code(memory_mb=100, max_tests=1)) == (1,)
    assert score(record, right + code, Code(seconds=0.3, memory_mb=100, max_tests=1)) == (0,)


def test_a_slow_test_costs_only_itself():
    assert score(ADD, "while input() == '1 2':\n    sum(range(10**10))\nprint(0)", Code(seconds=1)) == (0, 1)


@pytest.mark.parametrize("indent", ["", "    "])
def test_a_fence_in_a_docstring_is_text_in_an_answer_and_in_a_gold_one(indent):
    code = (
        f'def pair(a, b):\n    """For example:\n\n{indent}```\n    pair(1, 2)\n{indent}```\n    """\n    return [a, b]'
    )
    assert score(MBPP, code) == (1, 1)
    assert TASK.example(TASK.prepare(MBPP | {"code": code}), random.Random(0)) == f"```python\n{code}\n```"


def test_several_answers_are_scored_apart():
    state = TASK.start(TASK.prepare(ADD), Prompting(candidates=3))[1]
    reply = "<response_1>```python\nprint(3)\n```</response_1><response_3>\n```py\nprint(0)\n```\n</response_3>"
    assert [answer.rewards for answer in TASK.step(state, reply).candidates] == [(1, 0), (0, 0), (0, 1)]


def test_uncontained_there_is_one_notice_and_the_same_rewards():
    assert Code().notices() == Code(bubblewrap=False).notices() == []
    bare = Code(uncontained=True)
    (notice,) = bare.notices()
    assert "network" in notice
    assert pickle.loads(pickle.dumps(bare)).notices() == [notice]
    assert score(MBPP, "pair = lambda a, b: [b, a]", bare) == (0, 1)


@pytest.mark.parametrize("setting", [{"max_tests": 0}, {"seconds": float("nan")}, {"memory_mb": 1}])
def test_bad_settings_are_refused(setting):
    with pytest.raises(UserError, match=next(iter(setting))):
        Code(**setting)


def test_the_hubs_problems_are_split_by_date(tmp_path, monkeypatch):
    dates = ["2024-07-31T00:00:00", "2024-08-01T00:00:00"]
    (tmp_path / "part.jsonl").write_text("\n".join(json.dumps({**ADD, "contest_date": date}) for date in dates))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: str(tmp_path / "part.jsonl"))
    for split, date in zip(("train", "test"), dates, strict=True):
        assert {record["contest_date"] for record in TASK.records(split)} == {date}


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("```python\na\n```\n```python\nb\n```", "b"),
        ("```python\ninput()\n```\n```python\nsys.stdin\n```\n```python\nb\n```\n```\n1 2\n```", "sys.stdin"),
        ("```text\na\n```\n```\nb\n```\nSo: ```Python \r\nc\r\nd```", "c\nd"),
        ("```\na\n```", "a"),
        ("```python\n\n    body\n```", "    body"),
        ("1. Code:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("```python\nprint('```', 1)\n```", "print('```', 1)"),
        ("```python\ncut short", None),
        ("```python\n```", None),
        ("print(1)", None),
    ],
)
def test_the_last_block_that_holds_a_solution_is_the_answer(text, code):
    assert TASK.parse({}, text) == code


def test_an_example_of_use_and_the_prompts_stub_are_no_solution():
    record, blocks = TASK.prepare(HUMANEVAL), ["def pair(): draft", "    return [a, b]", "print(pair(1, 2))"]
    assert TASK.parse(record, "\n".join(f"```python\n{block}\n```" for block in blocks)) == blocks[1]
    assert TASK.parse(record, TASK.prompt(record)) is None


CALLS = {"fn_name": "add", "inputs": [[1, 2], [[0], [1]]], "outputs": [[3], [0, 1]]}
RUNS = {"fn_name": None, "inputs": ["1 2\n", ["5 -5"]], "outputs": ["3\n", ["0"]]}
LINES = [{"input": "1\n2", "output": "3", "testtype": "functional"}]
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n"
PLUS = {"prompt": "def add(a, b):\n    'Adds.'\n", "canonical_solution": "    return a + b", "entry_point": "add"}


def verl(tests):
    return {"prompt": [{"role": "user", "content": "Add."}], "reward_model": {"ground_truth": json.dumps(tests)}}


@pytest.mark.parametrize(
    "record",
    [
        {"question": "Add.", "input_output": json.dumps(CALLS), "starter_code": "", "solutions": ""},
        {"question": "Add.", "input_output": json.dumps(RUNS)},
        {"problem": "Add.", "tests": json.dumps([{"type": "stdin_stdout", "input": "1 2", "output": "3"}])},
        {"problem": "Add.", "tests": [{"type": "function_call", "fn_name": "add", "input": [1, 2], "output": [3]}]},
        {"problem": "Add.", "tests": json.dumps(LINES), "metadata": {"func_name": "add"}},
        verl({"fn_name": "add", "inputs": ["1\n2"], "outputs": ["3"]}),
        verl(["assert add(1, 2) == 3"]),
        verl({"functional": CHECK + "check(Solution().add)"}),
        verl({"import_prefix": "import math", "test_code": CHECK, "entry_point": "Solution().add"}),
        {"prompt": "Add.", "test_list": ["assert add(0, 0) == 0"], "test": CHECK},
        {**PLUS, "test": CHECK.replace("1, 2", "3, 0"), "base_input": [[3, 0]], "plus_input": [[0.1, 0.2]], "atol": 0},
    ],
)
def test_published_formats_pass_the_right_code_and_no_other(record):
    code = "add = lambda a, b: a + b\nclass Solution:\n    def add(self, a, b): return a + b\n"
    code += "if __name__ == '__main__':\n    print(add(*map(int, input().split())))"
    assert min(score(record, code)) == 1
    assert score(record, code.replace("+", "-"))[-1] == 0


@pytest.mark.parametrize("solution", ["print(3)", "```python\nprint(3)\n```"])
def test_the_first_of_a_records_solutions_is_its_demonstration(solution):
    record = TASK.prepare({"question": "Add.", "input_output": RUNS, "solutions": json.dumps([solution, "pass"])})
    assert TASK.example(record, random.Random(0)) == "```python\nprint(3)\n```"


@pytest.mark.parametrize("unit", ["`", "```\n", "```python\n", " ", "``` ", "a"])
def test_a_megabyte_of_fences_is_read(unit):
    assert TASK.parse({}, "```python\nx\n```\n```" + unit * (10**6 // len(unit)) + "!") == "x"


PIECES = (
    st.sampled_from(["```", "```python\n", "\n```", "\n", "\r", " ", "\x00", "\ud800", "print(3)", "("]) | st.text()
)


@given(st.lists(PIECES).map("".join))
def test_no_text_makes_the_parser_raise(text):
    code = TASK.parse({}, text)
    assert code is None or code.strip()


@settings(max_examples=12)
@given(st.sampled_from([ADD, PAIR, HUMANEVAL]), st.lists(PIECES, min_size=1).map("".join))
def test_no_text_leaves_the_rewards_range(record, code):
    rewards = score(record, code)
    assert len(rewards) == 2
    assert set(rewards) <= {0, 1}


def test_records_without_tests_are_counted_and_left_out(caplog):
    rows = [{"question": "Add.", "input_output": tests} for tests in ("", RUNS, '{"inputs": [], "outputs": []}')]
    assert len(read_records(TASK, rows)) == 1
    assert "2 of 3 records are left out" in caplog.text
    with pytest.raises(UserError, match="has no test"):
        read_records(TASK, rows[:1])
