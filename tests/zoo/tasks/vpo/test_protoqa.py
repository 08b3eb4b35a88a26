import dataclasses
import itertools
import random

import numpy as np
import pytest

from vpo_jax.errors import UserError
from vpo_jax.evaluation.candidates import read_candidates, write_candidates
from vpo_jax.evaluation.metrics import summarize
from vpo_jax.evaluation.pools import rows_of
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Episode, Group, Problem, Prompting, Reply, Turn
from vpo_jax.zoo.tasks.vpo.protoqa import ProtoQA

TASK = ProtoQA()
CLUSTERS = {
    "q.0": (10, ["fish"]),
    "q.1": (50, ["dog", "Puppy "]),
    "q.2": (30, ["cat"]),
    "q.3": (10, ["st. bernard jr."]),
}
RAW = {
    "question": {"original": "Name a pet.", "normalized": "name a pet."},
    "answers": {"clusters": {key: {"count": n, "answers": answers} for key, (n, answers) in CLUSTERS.items()}},
}
RECORD = TASK.prepare(RAW)


def score(reply, record=RECORD):
    return TASK.step(TASK.start(record, Prompting())[1], reply)


def table(replies, record=RECORD):
    reply = Reply("", np.zeros(1), np.zeros(1), "stop")
    episodes = [Episode((Turn(np.zeros(1), reply, np.zeros((1, 1)), score(x, record)),), "done") for x in replies]
    problem = Problem(0, record, Prompting(), [], np.zeros(1), None, TASK.dimensions(record), (), ())
    return rows_of(TASK, Group(problem, tuple(episodes)), 0.0)


@pytest.mark.parametrize(
    ("reply", "cluster"),
    [
        ("Dog", 0),
        (" puppy.\nBecause it is loyal.", 0),
        ("<think>dog</think>cat", 1),
        ("<answer>fish</answer>", 2),
        ("St. Bernard Jr.", 3),
        ("- cat\n- dog", 1),
        ("dog, cat, fish", None),
        ("a dog", None),
        ("<think>dog", None),
    ],
)
def test_an_answer_hits_at_most_one_cluster_by_exact_match(reply, cluster):
    assert score(reply).candidates[0].rewards == tuple(float(i == cluster) for i in range(4))


def test_among_choices_a_demonstration_is_a_line_of_the_prompt_and_scores():
    record = TASK.prepare(RAW | {"choices": ["cat", "rock", "dog", "puppy", "fish", "st. bernard jr."]})
    lines, rng = TASK.prompt(record)[-1]["content"].splitlines(), random.Random(0)
    assert lines[-1] == TASK.prompt(RECORD)[-1]["content"] == "Name a pet."
    shown = {TASK.example(record, rng) for _ in range(100)}
    assert shown == set(lines[:6]) - {"- rock"} and all(score(x, record).candidates[0].solved for x in shown)


def test_clusters_weigh_their_share_of_people_and_a_prepared_record_reads_again():
    assert TASK.weights(RECORD) == (0.5, 0.3, 0.1, 0.1) and TASK.prepare(RECORD) == RECORD


@pytest.mark.parametrize("clusters", [{}, {"a": {"count": 0, "answers": ["x"]}}, {"a": {"count": 3, "answers": []}}, 3])
def test_a_record_without_usable_clusters_is_refused(clusters):
    with pytest.raises(UserError, match="clusters"):
        TASK.prepare(RAW | {"answers": {"clusters": clusters}})


def test_the_metrics_follow_their_definitions_also_from_a_stored_table(tmp_path):
    replies = ["fish", "bird", "bird", "bird", "dog", "puppy", "puppy", "", "", "", "", "cat"]
    write_candidates(table(replies), tmp_path / "table.jsonl")
    metrics = summarize(read_candidates(tmp_path / "table.jsonl"), ks=(1, 2, 3, 4, 5)).metrics
    # By frequency: bird, puppy, fish, dog, cat.
    assert [metrics[f"max_answers@{k}"] for k in range(1, 6)] == pytest.approx([0, 0.5 / 0.8, 0.6 / 0.9, 0.6, 0.9])
    people = {"dog": range(50), "puppy": range(50), "cat": range(50, 80), "fish": range(80, 90)}
    covered = [
        len({x for answer in some for x in people.get(answer, ())}) for some in itertools.combinations(replies, 3)
    ]
    assert metrics["coverage@3"] == pytest.approx(np.mean(covered) / 100)


def test_peoples_answers_score_and_a_constant_list_does_not(data_dir):
    scraped, crowd = (read_records(TASK, data_dir / f"protoqa_{name}.jsonl") for name in ("scraped", "crowdsourced"))
    assert (len(scraped), len(crowd)) == (980, 52)
    rng = random.Random(0)
    assert all(score(TASK.example(x, rng), x).candidates[0].solved for x in scraped + crowd)

    def max_answers(answers):
        rows = [dataclasses.replace(row, prompt_id=str(i)) for i, x in enumerate(crowd) for row in table(answers(x), x)]
        return summarize(rows, ks=(3,), resamples=0).metrics["max_answers@3"]

    assert max_answers(lambda record: [x["answers"][0] for x in record["clusters"]]) > 0.99
    assert max_answers(lambda record: ["food", "money", "phone"]) < 0.1
