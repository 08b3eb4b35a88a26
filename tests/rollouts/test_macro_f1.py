import pytest

from vpo_jax.evaluation.candidates import CandidateRow, read_candidates, write_candidates
from vpo_jax.evaluation.metrics import summarize


def table(pools):
    return [
        CandidateRow(str(p), i, 0, "", {"r": 0.0}, 0.0, False, gold_class=gold, predicted_class=predicted)
        for p, (gold, predictions) in enumerate(pools)
        for i, predicted in enumerate(predictions)
    ]


def test_macro_f1_is_the_mean_over_classes_and_survives_the_table(tmp_path):
    rows = table([("a", "a"), ("a", "a"), ("a", "b"), ("b", "b"), ("b", [None]), ("b", "c"), ("b", "b")])
    f1 = [2 * precision * recall / (precision + recall) for precision, recall in [(1, 2 / 3), (2 / 3, 2 / 4)]]
    summary = summarize(rows)
    assert summary.metrics["macro_f1"] == pytest.approx(sum(f1) / 3)  # c, never right, has an F1 of 0.
    low, high = summary.intervals["macro_f1"]
    assert 0 <= low < summary.metrics["macro_f1"] < high <= 1
    write_candidates(rows, tmp_path / "t.jsonl")
    assert read_candidates(tmp_path / "t.jsonl") == rows


def test_each_prompt_counts_once_whatever_its_pool():
    small, large = (summarize(table([("a", "ab" * n), ("b", "b")])).metrics["macro_f1"] for n in (1, 5))
    assert small == pytest.approx(large) == pytest.approx((2 / 3 + 4 / 5) / 2)
