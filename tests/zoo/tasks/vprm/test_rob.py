import collections
import json
import pickle
import random
from pathlib import Path

import numpy as np
import pytest

from tests.support import finish, start_vpo
from vpo_jax.errors import UserError
from vpo_jax.tasks.records import read_records
from vpo_jax.tasks.registry import make_task
from vpo_jax.types import Attempt, Prompting
from vpo_jax.zoo.tasks.vprm.protocol_file import built_in_protocols
from vpo_jax.zoo.tasks.vprm.trace import write_trace

EXAMPLE = Path(__file__).parents[4] / "examples" / "refund.toml"
PROTOCOLS = {protocol.name: protocol for protocol in built_in_protocols()}
GOLD = ["reported", "random", "unpredictable", "none"]
ROW = {"text": "A lottery.", "domain": "A", "verdict": "low", "steps": GOLD}
FLAWED = write_trace(PROTOCOLS["A"], ["reported", "non_random", "unpredictable", "none"], "low")
FLAWED = FLAWED.replace("Baseline_imbalance", "Baseline")


def judge(task, record, text):
    return task.step(task.start(record, Prompting())[1], text).candidates[0]


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({}, (3 / 4 + 3 / 4 + 1) / 3),
        ({"name_weight": 0.1, "label_weight": 1}, (0.3 + 3 + 1) / 5.4),
        ({"rewards": "verdict"}, 1),
        ({"rewards": "names+verdict"}, (3 / 4 + 1) / 2),
        ({"rewards": "names+labels"}, 3 / 4),
    ],
)
def test_the_score_is_the_papers_sum_and_ablations_leave_the_metrics_alone(options, score):
    task = make_task("rob", options)
    record = task.prepare(ROW)
    candidate = judge(task, record, FLAWED)
    assert np.dot(task.weights(record), candidate.rewards) == pytest.approx(score)
    assert candidate.metrics == {"accuracy": 1, "coherence": 0, "coherent_accuracy": 0, "label_accuracy": 0.75}
    assert candidate.solved and candidate.classes == ("low", "low")


@pytest.mark.parametrize(
    ("labels", "verdict", "figures"),
    [
        (GOLD, "low", [1, 1, 1, 1]),
        (GOLD, "high", [0, 0, 0, 1]),
        (["not_reported", None, None, None], "moderate", [0, 1, 0, 0]),
        ([*GOLD[:3], None], "low", [1, 0, 0, 0.75]),
        ([None] * 4, "?", [0, 0, 0, 0]),
    ],
)
def test_coherence_is_with_the_traces_own_labels(labels, verdict, figures):
    task = make_task("rob")
    candidate = judge(task, task.prepare(ROW), write_trace(PROTOCOLS["A"], labels, verdict))
    assert list(candidate.metrics.values()) == figures


def test_several_answers_are_each_measured_and_a_verification_is_not():
    task = make_task("rob")
    record = task.prepare(ROW)
    there, missing = task.step(task.start(record, Prompting(2))[1], f"<response_1>{FLAWED}</response_1>").candidates
    assert there.rewards == (1, 1, 1, 0, 1, 0, 1, 1, 1)
    assert missing.answer is None and missing.classes == ("low", None) and not any(missing.metrics.values())
    (check,) = task.step(
        task.start(record, Prompting(verify=Attempt(FLAWED, solved=True)))[1], r"\boxed{True}"
    ).candidates
    assert check.solved and check.metrics is None


def test_step_labels_come_as_a_list_by_name_or_in_columns(tmp_path, caplog):
    task = make_task("rob")
    (tmp_path / "x.csv").write_text(
        "Text,Domain,Verdict,Random sequence,Concealed_allocation\nt,RoB2 1,Unclear,PY,NA\n"
    )
    row = {"text": "t", "domain": "rob2_1", "verdict": "moderate"}
    forms = [["yes", None, ""], '["y", null, null]', {"random_sequence": "Yes", "Other_domains_step": None}]
    records = read_records(task, [row | {"steps": steps} for steps in forms])
    assert records == 3 * read_records(task, tmp_path / "x.csv")
    assert task.dimensions(records[0]) == ("name_1", "name_2", "name_3", "label_1", "verdict")
    assert "3 of 3 records lack some step labels" in caplog.text
    read_records(task, [ROW, ROW | {"verdict": "high"}])
    assert "1 of 2 records have a verdict that the tree does not give" in caplog.text


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"verdict": "grave"}, "record 0: field 'verdict' holds 'grave'.*low, moderate, high"),
        ({}, {"text": None}, "'text' is empty"),
        ({}, {"steps": GOLD[:2]}, "has 2 labels"),
        ({}, {"steps": 3}, "must be a list"),
        ({}, {"steps": [*GOLD[:3], "some"]}, "steps.Baseline_imbalance.*likely, none"),
        ({}, {"steps": {"Baseline": "none"}}, "holds 'Baseline'"),
        ({}, {"domain": "Z"}, "'Z' has no protocol"),
        ({"rewards": "labels"}, {"steps": None}, "nothing to score"),
        ({"rewards": "steps"}, {}, "names, labels, verdict"),
        ({"name_weight": 0}, {}, "set rewards"),
        ({"script_noise": 2}, {}, "'script_noise' is 2.0. Make it at most 1"),
        ({"domains": "B"}, {}, "Unknown domain of synthetic reports 'B'"),
        ({"protocol": "nowhere.toml"}, {}, "nowhere.toml: cannot be read"),
        ({"protocol": [EXAMPLE, EXAMPLE]}, {}, "same name"),
    ],
)
def test_mistakes_name_the_fix(options, changes, message):
    with pytest.raises(UserError, match=message):
        read_records(make_task("rob", options), [ROW | changes])


@pytest.mark.parametrize(("options", "small"), [({}, False), ({}, True), ({"protocol": EXAMPLE}, False)])
def test_synthetic_reports_are_balanced_apart_and_solved_by_their_demonstrations(options, small):
    task = make_task("rob", {"train_size": 600, "test_size": 200, "script_noise": 0} | options, small=small)
    train, test = task.records("train"), task.records("test")
    assert train == task.records("train") and not {x["text"] for x in train} & {x["text"] for x in test}
    assert len({x["text"] for x in train}) > 550
    assert len(verdicts := collections.Counter(x["verdict"] for x in train)) == 3 and min(verdicts.values()) > 160
    for record in test:
        candidate = judge(task, record, task.example(record, random.Random(0)))
        assert set(candidate.rewards) == set(candidate.metrics.values()) == {1}


def test_a_synthetic_reports_labels_follow_from_its_sentences_despite_the_distractors():
    records, misled = (
        make_task("rob", {"domains": "A+rob2_1+rob2_2+rob2_3+rob2_4+rob2_5"}, small=True).records("test"),
        0,
    )
    for record in records:
        sentences = set(record["text"].split(" . "))
        for step, gold in zip(PROTOCOLS[record["domain"]].steps, record["steps"], strict=True):
            said = [label for label in step.labels if sentences & set(step.wording[label])]
            assert (said or ["no_information"]) == [gold]
        misled += any(aside.format("") in record["text"] for aside in PROTOCOLS[record["domain"]].asides)
    assert 0.4 < misled / len(records) < 0.6


def test_noise_changes_a_quarter_of_binary_labels_and_a_third_of_verdicts():
    task, rng = make_task("rob", {"script_noise": 0.5}), random.Random(0)
    record = task.prepare(ROW)
    figures = [judge(task, record, task.example(record, rng)).metrics for _ in range(1000)]
    assert np.mean([x["label_accuracy"] for x in figures]) == pytest.approx(3 / 4, abs=0.03)
    assert np.mean([x["coherence"] for x in figures]) == pytest.approx(2 / 3, abs=0.04)


def test_a_task_keeps_its_protocol_and_an_edit_changes_the_records(tmp_path):
    (path := tmp_path / "p.toml").write_text(EXAMPLE.read_text())
    row, sent = {"text": "t", "verdict": "refuse"}, pickle.dumps(make_task("rob", {"protocol": path}))
    path.write_text(EXAMPLE.read_text().replace("30 days", "60 days"))
    old, new = pickle.loads(sent), make_task("rob", {"protocol": path})
    assert "2. Timing (in_time | late) Did it come back within 30 days?" in old.prompt(old.prepare(row))
    assert old.prepare(row) != new.prepare(row)


def test_robbr_is_read_whole(data_dir, caplog):
    task, rows = make_task("rob"), json.loads((data_dir / "robbr.json").read_text()).values()
    records = read_records(task, data_dir / "robbr.json")
    assert [record["domain"] for record in records] == [*"ABCDEF", "other bias", *"ABC"]
    for record, row in zip(records, rows, strict=True):
        assert record["verdict"] == row["label"].replace("unclear", "moderate")
        assert all(row[name] in task.prompt(record) for name in ("full_paper", "PICO", "objective", "bias_definition"))
        assert set(judge(task, record, task.example(record, random.Random(0))).rewards) == {1}
    assert "9 of 10 records have no step labels" in caplog.text and "1 of 10 records have no protocol" in caplog.text


def test_vpo_score_scores_traces_against_robbr(data_dir, tmp_path):
    lines = [(0, FLAWED), (7, FLAWED), (6, FLAWED), (1, FLAWED), (0, "")]
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"index": i, "completion": x}) for i, x in lines))
    flags = f"--data={data_dir / 'robbr.json'}", f"--completions={tmp_path / 'c.jsonl'}"
    out, err = finish(start_vpo("score", "--task=rob", *flags))
    expected = [[1, 1, 1, 0, 1], [1, 1, 1, 0, 0], [1], [0, 0, 0, 1], [0] * 5]
    assert [json.loads(line)["rewards"] for line in out.splitlines()] == [[x] for x in expected]
    assert "only step names and the verdict are scored" in err
