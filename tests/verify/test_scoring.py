import json
import sys

import pytest

import vpo_jax
from vpo_jax.errors import UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.verify import scoring

RECORDS = [{"prompt": "a", "n": 1}, {"prompt": "b", "n": 2}]
TRL_FILE = """
def scaled(completions, n, **kwargs):
    return [None if text == "?" else k * int(text or 7) for text, k in zip(completions, n)]

functions = [scaled, lambda completions: [None if text == "?" else 0.5 for text in completions]]
"""


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_results_keep_the_files_order_and_a_failure_has_the_floors(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(scoring, "_CHUNK", 2)
    (tmp_path / "rewards.py").write_text(TRL_FILE)
    jobs = [(1, "3"), (0, "3"), (1, ""), (0, "x"), (1, "?")]
    path = write(tmp_path / "c.jsonl", [{"index": index, "completion": text} for index, text in jobs])
    results = list(scoring.score_completions(make_task(f"{tmp_path}/rewards.py:functions"), RECORDS, path))
    assert results[:3] == [{"index": i, "rewards": [r]} for i, r in [(1, [6, 0.5]), (0, [3, 0.5]), (1, [14, 0.5])]]
    assert [(result["index"], result["rewards"]) for result in results[3:]] == [(0, [[0, 0]]), (1, None)]
    assert "ValueError" in results[3]["error"] and "returned None" in results[4]["error"]


def test_an_environments_signals_follow_its_objectives_also_for_a_failure(tmp_path):
    class Guess(vpo_jax.Environment):
        def reset(self, record):
            return None, "?"

        def act(self, world, action):
            return vpo_jax.Move(world, "", True, 1 / int(action))

        def oracle(self, world, action):
            return 0.5

    rows = [{"index": 0, "completion": f"<action>{action}</action>"} for action in (1, 0)]
    results = scoring.score_completions(Guess(), RECORDS, write(tmp_path / "c.jsonl", rows))
    assert [x["rewards"] for x in results] == [[[1, 0.5, 0, 0, 0]], [[0, -1, 0, 0, 0]]]


def test_a_failure_gets_no_more_than_the_lowest_reward_of_its_record(tmp_path):
    jobs = [(0, "x"), (1, "-9"), (0, "-2"), (0, "1")]
    path = write(tmp_path / "c.jsonl", [{"index": index, "completion": text} for index, text in jobs])
    results = scoring.score_completions(make_task(lambda solution_str: int(solution_str)), RECORDS, path)
    assert [x["rewards"] for x in results] == [[[-2]], [[-9]], [[-2]], [[1]]]


def test_the_rows_of_one_record_are_a_trl_functions_group_wherever_they_stand(tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_CHUNK", 1)
    task = make_task(lambda completions, **kwargs: [-1 / completions.count(text) for text in completions])
    jobs = [(1, "a"), (0, "a"), (1, ""), (0, "b"), (1, "a"), (1, "")]
    path = write(tmp_path / "c.jsonl", [{"index": index, "completion": text} for index, text in jobs])
    results = [(x["index"], x["rewards"][0][0]) for x in scoring.score_completions(task, RECORDS, path)]
    assert results == [(1, -0.5), (0, -1), (1, -0.5), (0, -1), (1, -0.5), (1, -0.5)]


@pytest.mark.parametrize(
    "row, message",
    [
        ({"index": 2, "completion": "x"}, "'index' is 2.*0 to 1"),
        ({"index": -1, "completion": "x"}, "'index' is -1"),
        ({"index": True, "completion": "x"}, "'index' must be a whole number"),
        ({"completion": "x"}, "'index' is missing"),
        ({"index": 0, "completion": 4}, "'completion' must be text"),
        ({"index": 0}, "'completion' is missing"),
    ],
)
def test_the_whole_file_is_checked_before_any_scoring(tmp_path, row, message):
    path = write(tmp_path / "c.jsonl", [{"index": 0, "completion": "x"}, row])
    with pytest.raises(UserError, match=rf"c\.jsonl, line 2: field {message}"):
        scoring.score_completions(make_task("musique"), RECORDS, path)


def test_real_gold_answers_score_in_full_through_the_workers(data_dir, tmp_path):
    rows = [json.loads(line) for line in (data_dir / "toolrl.jsonl").read_bytes().splitlines()]
    golds = [{"index": i, "completion": row["reward_model"]["ground_truth"]} for i, row in enumerate(rows)]
    task = make_task("tool")
    results = scoring.score_completions(task, read_records(task, rows), write(tmp_path / "c.jsonl", golds))
    assert list(results) == [{"index": i, "rewards": [[1, 1, 1, 1]]} for i in range(60)]
