import dataclasses
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, strategies as st

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import CandidateRow, problem_checksum, read_candidates, write_candidates
from vpo_jax.evaluation.metrics import summarize

ROW = CandidateRow("7", 0, 0, "UP", {"gold": 0.5, "lava": 1.0}, 0.6, False, tokens=4.5, seconds=0.25)


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return read_candidates(tmp_path / name)


def read_records(tmp_path, *records):
    return read(tmp_path, "table.jsonl", "\n".join(map(json.dumps, records)))


def test_format_one_is_written_and_read_as_it_always_was(tmp_path):
    line = (
        '{"format": 1, "prompt_id": "7", "rollout": 0, "candidate": 0, "text": "UP", "rewards": {"gold": 0.5, '
        '"lava": 1.0}, "score": 0.6, "solved": false, "parsed": true, "tokens": 4.5, "seconds": 0.25}\n'
    )
    write_candidates([ROW], tmp_path / "eval" / "candidates.jsonl")
    assert [path.read_text() for path in (tmp_path / "eval").iterdir()] == [line]
    assert read(tmp_path, "old.jsonl", line) == [ROW]


@given(text=st.text(), reward=st.floats(-1e300, 1e300), solved=st.sampled_from([None, True, False]))
def test_any_row_survives_a_round_trip(tmp_path_factory, text, reward, solved):
    rows = [ROW, CandidateRow("other", 2, 1, text, {"Test 1": reward}, reward, solved, parsed=False)]
    path = tmp_path_factory.getbasetemp() / "round_trip.jsonl"
    write_candidates(rows, path)
    assert read_candidates(path) == rows


def test_numpy_values_are_written_and_a_failed_write_keeps_the_old_table(tmp_path):
    path = tmp_path / "table.jsonl"
    write_candidates([dataclasses.replace(ROW, tokens=np.float32(4.5), solved=np.False_, rollout=np.int32(0))], path)
    with pytest.raises(ValueError, match="JSON"):
        write_candidates([dataclasses.replace(ROW, score=float("nan"))], path)
    assert read_candidates(path) == [ROW]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mapping.jsonl", '{"prompt_id": 7, "rewards": {"a": 0.5, "b": true}, "selected": true}'),
        ("array.json", '[{"prompt_id": 7.0, "rewards": "{\\"a\\": 0.5, \\"b\\": 1}"}]'),
        ("columns.csv", "prompt_id,reward_a,reward_b,reward,score\n7,0.5,1,1.5,\n"),
        ("sheet.CSV", "\ufeffPrompt ID;Reward_a;reward/b\r\n\r\n7; 0.5 ;TRUE\r\n"),
        ("decimal_comma.csv", "prompt_id;reward_a;reward_b\n7;0,500;1,0\n"),
        ("pandas.csv", ",prompt_id,rewards\n0,7,\"{'a': 0.5, 'b': 1.0}\"\n"),
    ],
)
def test_tables_of_other_stacks_need_only_a_prompt_and_rewards(tmp_path, name, text):
    assert read(tmp_path, name, text) == [CandidateRow("7", 0, 0, "", {"a": 0.5, "b": 1.0}, 0.75, None)]


@pytest.mark.parametrize(
    ("column", "names"),
    [
        (pa.array([{"a": 0.5}, {"a": 0.0, "b": 1.0}]), "ab"),
        (pa.array([[("a", 0.5)], [("a", 0.0), ("b", 1.0)]], pa.map_(pa.string(), pa.float64())), "ab"),
        (pa.array([[0.5], [0.0, 1.0]]), ["dim_0", "dim_1"]),
    ],
)
def test_parquet_with_dimensions_that_differ_between_prompts(tmp_path, column, names):
    pq.write_table(pa.table({"prompt_id": ["p", "q"], "rewards": column}), tmp_path / "table.parquet")
    rows = read_candidates(tmp_path / "table.parquet")
    assert [row.rewards for row in rows] == [{names[0]: 0.5}, {names[0]: 0.0, names[1]: 1.0}]


def test_rows_without_numbers_are_numbered_within_their_prompt(tmp_path):
    rows = read(tmp_path, "table.csv", "prompt_id,rollout,reward\na,,1\nb,4,1\na,,0\nb,4,0\n")
    assert [(row.rollout, row.candidate) for row in rows] == [(0, 0), (4, 0), (1, 0), (4, 1)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt_id": None}, "'prompt_id' is missing"),
        ({"prompt_id": [1]}, "'prompt_id' must be text"),
        ({"rewards": []}, "'rewards' is missing or empty"),
        ({"rewards": "[1,"}, "'rewards' is not valid JSON"),
        ({"rewards": {"a": "high"}}, "'rewards.a' must be a number"),
        ({"rewards": {"a": float("nan")}}, "'rewards.a' must be a number"),
        ({"rewards": {"a": 1, "b": 1}}, "'rewards' has the dimensions"),
        ({"rollout": 0, "candidate": 0}, "'candidate' repeats"),
        ({"rollout": 0.5}, "'rollout' must be a whole number"),
        ({"tokens": -1}, "'tokens' must be 0 or more"),
        ({"tokens": "1,200"}, "'tokens' must be a number"),
        ({"solved": "maybe"}, "'solved' must be true or false"),
        ({"format": 1, "signals": ["b"]}, "'signals' is .*Name only rewards"),
        ({"format": 1, "signals": ["a"]}, "'signals' is .*leave at least one out"),
        ({"format": 2, "prompt_id": None}, "'format' is 2.*Upgrade"),
    ],
)
def test_a_fault_is_named_by_file_line_and_field(tmp_path, change, message):
    good = {"prompt_id": "p", "rewards": {"a": 1}}
    with pytest.raises(UserError, match=f"table.jsonl.*line 2.*{message}"):
        read_records(tmp_path, good, good | change)


def test_a_spreadsheets_row_of_totals_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 4: 'Mean' looks like a row of totals"):
        read(tmp_path, "table.csv", "prompt_id,reward\na,1\na,2\nMean,3\n")


def test_a_problems_checksum_follows_its_content_alone():
    record = {"words": {"a", "b"}, "grid": np.arange(2000), "world": object(), "tests": [{(1, 2): "x", 3: None}]}
    same = {"tests": [{3: None, (1, 2): "x"}], "world": object(), "grid": list(range(2000)), "words": {"b", "a"}}
    others = [record | {"grid": np.arange(2000) * (np.arange(2000) != 900)}, record | {"words": {"a"}}, {}]
    assert problem_checksum(record) == problem_checksum(same) not in map(problem_checksum, others)
    assert problem_checksum({"answer": 1}) != problem_checksum({"answer": "1"})


def test_a_table_without_rows_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"empty\.csv"):
        read(tmp_path, "empty.csv", "prompt_id,rewards\n")


def test_a_row_prints_with_its_rewards_and_broken_rules():
    answer = CandidateRow("p", 0, 0, "two\nlines", {"right": 1.0, "brief": 0.0}, 0.5, True)
    assert str(answer) == "writes: right 1\n    two\n    lines"
    turn = {"observation": "a file", "reply": "delete", "rewards": {"violations": 1.0}, "violations": ["unseen"]}
    episode = CandidateRow("p", 0, 0, "", {"violations": 1.0}, 0.0, False, turns=[turn])
    assert str(episode) == "turn 1, sees\n    a file\nturn 1, writes: ⚠ broke: unseen\n    delete"


def test_signals_survive_a_round_trip(tmp_path):
    row = dataclasses.replace(ROW, signals=("lava",))
    write_candidates([row], tmp_path / "table.jsonl")
    assert read_candidates(tmp_path / "table.jsonl") == [row]
    assert row.objectives == {"gold": 0.5}
    unscored = {"format": 1, "prompt_id": 7, "rewards": row.rewards, "signals": ["lava"]}
    assert read_records(tmp_path, unscored)[0].score == 0.5


def test_episodes_stored_without_a_signals_column_have_success_as_their_one_objective(tmp_path):
    def episode(rollout, broken):
        rewards = {"success": 0.0, "oracle": 0.0, "violations": float(broken), "credits": 0.0, "progress": 0.0}
        turn = {"observation": "a file", "reply": "delete", "rewards": rewards, "violations": ["unseen"] * broken}
        return {
            **{"format": 1, "prompt_id": "0", "rollout": rollout, "candidate": 0, "text": "delete", "rewards": rewards},
            **{"score": 0.0, "solved": False, "parsed": True, "tokens": 2.0, "seconds": 0.1, "turns": [turn]},
            "figures": {"success": 0.0, "violation_free": float(not broken), "turns": 1.0},
        }

    stored = [episode(rollout, broken) for rollout, broken in enumerate([0, 0, 0, 3])]
    rows = read_records(tmp_path, *stored)
    assert {row.signals for row in rows} == {("oracle", "violations", "credits", "progress")}
    metrics = summarize(rows).metrics
    assert (metrics["weighted_best@4"], metrics["diversity"], metrics["reward/violations"]) == (0, 0, 0.75)
    assert read_records(tmp_path, stored[0] | {"turns": None})[0].signals == ()
    assert read_records(tmp_path, stored[0] | {"signals": []})[0].signals == ()
