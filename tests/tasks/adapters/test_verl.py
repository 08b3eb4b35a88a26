import functools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vpo_jax.errors import UserError
from vpo_jax.tasks.adapters.custom import task
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Prompting
from vpo_jax.verify.scoring import score_completions

ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "2 + 2?"}],
    "ability": "math",
    "reward_model": {"style": "rule", "ground_truth": "4"},
    "extra_info": {"split": "train", "index": 7},
}
EXTRA = ROW["extra_info"] | {"num_turns": None, "rollout_reward_scores": {}}  # as veRL passes it


def judge(source, reply, records=(ROW,)):
    made = make_task(source)
    return made.step(made.start(read_records(made, records)[0], Prompting())[1], reply).candidates[0]


def test_compute_score_gets_the_columns_of_verls_parquet_and_the_reply_as_it_is(tmp_path):
    calls = []

    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        calls.append((data_source, solution_str, ground_truth, extra_info))
        return 1.0 if solution_str.strip() == ground_truth else -1.0

    pq.write_table(pa.Table.from_pylist([ROW]), tmp_path / "train.parquet")
    replies = [" 4\n", "5", ""]
    assert [judge(compute_score, x, tmp_path / "train.parquet").rewards for x in replies] == [(1,), (-1,), (-1,)]
    assert all(("sums", reply, "4", EXTRA) in calls for reply in replies)


def test_score_is_the_reward_and_other_numbers_are_metrics():
    def graded(solution_str, ground_truth, **kwargs):
        assert kwargs == {"data_source": "sums", "extra_info": EXTRA}
        return {"score": 2 * (solution_str == ground_truth) - 1, "acc": solution_str == ground_truth, "pred": "4"}

    right, wrong = judge(graded, "4"), judge(graded, "5")
    assert (right.rewards, right.solved, right.metrics) == ((1,), True, {"graded/acc": 1})
    assert (wrong.rewards, wrong.solved, wrong.metrics) == ((-1,), False, {"graded/acc": 0})


async def later(ground_truth, solution_str):
    return solution_str == ground_truth


@pytest.mark.parametrize(
    "function",
    [
        lambda solution_str, ground_truth: solution_str == ground_truth,
        lambda solution_str, ground_truth, ability=1: ability * (solution_str == ground_truth),
        lambda *, solution_str, **kwargs: solution_str == kwargs["ground_truth"],
        lambda prediction, ground_truth: {"right": prediction == ground_truth},
        lambda record, completion, ground_truth: completion == ground_truth and "prompt" in record,
        lambda completion, ability: ability == "math" and completion == "4",
        lambda record, answer, ground_truth="4": answer == ground_truth and "prompt" in record,
        functools.partial(lambda solution_str, ground_truth, bonus: bonus * (solution_str == ground_truth), bonus=1),
        task(weights=[1])(later),
        lambda solution_strs, ground_truths, bonus=1: bonus * np.equal(solution_strs, ground_truths),
        lambda solution_strs, **kwargs: [x == y for x, y in zip(solution_strs, kwargs["ground_truths"], strict=True)],
    ],
)
@pytest.mark.parametrize("gold", [{}, {"reward_model": None, "ground_truth": "4"}, {"reward_model": "", "answer": "4"}])
def test_arguments_are_bound_by_their_names(function, gold):
    assert [judge(function, reply, [ROW | gold]).rewards for reply in "45"] == [(1,), (0,)]


@pytest.mark.parametrize("gold", [0, ["a", "b"], {"target": 3}, ""])
def test_a_ground_truth_keeps_its_type(gold):
    row = ROW | {"reward_model": {"ground_truth": gold}}
    assert judge(lambda solution_str, ground_truth: ground_truth == gold, "x", [row]).rewards == (1,)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda solution_str, ground_truth: 1, r"record 0: field 'reward_model\.ground_truth'.*missing"),
        (lambda data_source, solution_str: 1, "record 0: field 'data_source' is missing"),
        (lambda data_sources, solution_strs: [1], "record 0: field 'data_source' is missing"),
        (lambda solution_strs: 1, "one score for each"),
        (lambda answer, record: 1, "in that order"),
    ],
)
def test_what_cannot_be_bound_is_named(function, message):
    with pytest.raises(UserError, match=message):
        judge(function, "4", [{"prompt": "2 + 2?"}])


def test_a_function_for_the_batch_manager_gets_a_whole_group_less_the_replies_that_break_it(tmp_path):
    def votes(data_sources, solution_strs, ground_truths, extra_infos):
        count, numbers = len(solution_strs), list(map(int, solution_strs))
        assert (data_sources, ground_truths, extra_infos) == (["sums"] * count, ["4"] * count, [EXTRA] * count)
        return [{"score": numbers.count(x), "acc": x == 4} if x else None for x in numbers]

    made = make_task(votes)
    records = read_records(made, [ROW | {"answer": "4"}])
    scored = made.step_group(made.start(records[0], Prompting())[1], ["4", "5"])
    assert [x.candidates[0].metrics for x in scored] == [{"votes/acc": 1}, {"votes/acc": 0}]
    (path := tmp_path / "said.jsonl").write_text("".join(f'{{"index": 0, "completion": "{x}"}}\n' for x in "454?0"))
    rewards = [row["rewards"] for row in score_completions(made, records, path, concurrency=1)]
    assert rewards == [[[2]], [[1]], [[2]], [[0]], None]
