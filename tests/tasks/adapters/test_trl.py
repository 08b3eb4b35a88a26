import asyncio
import functools

import numpy as np
import pytest

from vpo_jax.errors import NoVerdictError, UserError, warn_once
from vpo_jax.tasks.adapters.custom import task, trl_task
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting

RECORD = {"prompt": "2 + 2?", "solution": "4"}


def exact(completions, solution, **kwargs):
    return [float(text == gold) for text, gold in zip(completions, solution, strict=True)]


async def length(completions, scale=1, **kwargs):
    await asyncio.sleep(0)
    return np.array([scale * len(text) for text in completions])


def tokens(completion_ids, **kwargs):
    return [sum(ids) for ids in completion_ids]


def judge(source, reply, record=RECORD):
    made = make_task(source)
    return made.step(made.start(read_records(made, [record])[0], Prompting())[1], reply).candidates[0].rewards


@pytest.fixture(autouse=True)
def fresh_warnings():
    warn_once.cache_clear()


def test_each_function_is_a_dimension():
    functions = [exact, length, functools.partial(length, scale=2)]
    assert make_task(functions).dimensions(RECORD) == ("exact", "length_2", "length_3")
    assert (judge(functions, "4"), judge(functions, " 4"), judge(exact, "4")) == ((1, 1, 2), (0, 2, 4), (1,))
    assert trl_task(functions, weights=[2, 1, 1]).weights(RECORD) == (0.5, 0.25, 0.25)


@pytest.mark.parametrize(
    "prompt, completion",
    [("Hi", "Yo"), ([{"role": "user", "content": "Hi"}], [{"role": "assistant", "content": "Yo"}])],
)
def test_the_keywords_are_those_of_the_grpo_trainer(prompt, completion):
    seen = {}

    def spy(**kwargs):
        seen.update(kwargs)
        return [1]

    judge(spy, "Yo", {"prompt": prompt, "level": 3, "completion": "Hello"})
    assert (seen.pop("prompts"), seen.pop("completions"), seen.pop("level")) == ([prompt], [completion], [3])
    assert seen.keys() == {"completion_ids", "trainer_state", "log_extra", "log_metric"}


def test_what_has_no_counterpart_works_with_a_notice(caplog):
    def staged(completions, trainer_state, log_metric):
        log_metric("seen", 1.0)
        return [1 - trainer_state.global_step / trainer_state.max_steps]

    assert judge(staged, "a") == judge(staged, "b") == (1,)
    assert caplog.text.count("global_step, which is 0") == caplog.text.count("'seen'") == 1


def test_token_ids_come_from_the_named_tokenizer(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"?": 0, "a": 1, "b": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert judge(make_task(tokens, {"tokenizer": tmp_path}), "b a b") == (5,)
    with pytest.raises(UserError, match="tokenizer=MODEL"):
        judge(tokens, "b")


def test_none_for_one_answer_is_no_verdict():
    def flaky(completions, **kwargs):
        return [None if text == "odd" else 1 for text in completions]

    with pytest.raises(NoVerdictError, match="flaky"):
        judge([exact, flaky], "odd")


def test_none_for_a_whole_record_leaves_the_other_dimensions(caplog):
    def maths_only(completions, kind, **kwargs):
        return [1 if each == "maths" else None for each in kind]

    poem = {**RECORD, "kind": "poem"}
    assert judge([exact, maths_only], "4", poem) == (1, 0)
    assert "maths_only returns None" in caplog.text
    with pytest.raises(NoVerdictError):
        judge(maths_only, "4", poem)


def test_there_is_no_floor_unless_a_parser_can_refuse_an_answer():
    def penalty(completions, **kwargs):
        return [-0.5 - (text == "") for text in completions]

    assert (judge([exact, penalty], "4"), judge([exact, penalty], "")) == ((1, -0.5), (0, -1.5))
    parse = {"parse": lambda record, text: text if text.isdigit() else None}
    with pytest.raises(UserError, match="floors="):
        judge(task(**parse)(penalty), "4")
    assert [judge(task(**parse, floors=[-2])(penalty), text) for text in "4x"] == [(-0.5,), (-2,)]


def judge_group(source, replies, candidates=1):
    made = make_task(source)
    outcomes = made.step_group(made.start(RECORD, Prompting(candidates))[1], replies)
    return [[x.rewards[0] for x in own.candidates] if hasattr(own, "candidates") else own for own in outcomes]


def test_one_call_holds_every_candidate_of_every_reply_and_a_missing_one_is_empty():
    calls = []

    def rare(prompts, completions, solution, **kwargs):
        calls.append((prompts, completions, solution))
        return [1 / completions.count(text) for text in completions]

    replies = ["<response_1>a</response_1><response_2>b</response_2>", "<response_2>a</response_2>"]
    assert judge_group(rare, replies, 2) == [[0.5, 1], [1, 0.5]]
    assert calls == [(["2 + 2?"] * 4, ["a", "b", "", "a"], ["4"] * 4)]


def test_a_reply_on_which_a_function_abstains_costs_only_itself():
    def share(completions, **kwargs):
        numbers = [int(text) for text in completions]
        return [n / sum(numbers) if n > 1 else None if n else float("nan") for n in numbers]

    first, none, nan, last = judge_group([share, lambda completions: [0] * len(completions)], ["3", "1", "0", "4"])
    assert (first, last) == ([3 / 8], [4 / 8])
    assert [type(x) for x in (none, nan)] == [NoVerdictError, NoVerdictError]


@pytest.mark.parametrize(
    "source, message",
    [
        ([], "empty"),
        (["owner/reward-model"], "preference"),
        ([exact, lambda record, answer: 1], "TRL's keywords"),
        (lambda completions, gold: [1], "record 0: field 'gold' is missing"),
        (lambda completions: [1, 1], "a list of one"),
        (lambda completions: 1, "a list of one"),
    ],
)
def test_mistakes_name_the_fix(source, message):
    with pytest.raises(UserError, match=message):
        judge(source, "4")
