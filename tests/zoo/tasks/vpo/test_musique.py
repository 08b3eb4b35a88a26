import csv
import json
import random

import pytest

from vpo_jax.errors import FieldError
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo import musique

TASK = musique.Musique()


def make(support=(8, 1, 12), **changes):
    record = {
        "question": "Where?",
        "paragraphs": [{"idx": i, "title": f"Title {i}", "paragraph_text": f"Text {i}."} for i in range(20)],
        "question_decomposition": [{"paragraph_support_idx": index} for index in support],
        "answer": "The Old Town",
        "answer_aliases": ["Gamla stan"],
    }
    return TASK.prepare(record | changes)


@pytest.mark.parametrize(
    "support, answer, rewards",
    [
        ("12, 8,1", "old town!", (1, 1, 1, 1, 1)),
        ("8", "gamla", (1, 0, 0, 1, 2 / 3)),
        ("0, 0, 2, 3, [01], 8, 12", "new town", (0, 1, 0, 1, 0.5)),
        ("", "Oslo", (0, 0, 0, 1, 0)),
        ("8, 1, 12", " ", (0, 0, 0, 0, 0)),
    ],
)
def test_rewards(support, answer, rewards):
    reply = f"<support>{support}</support><answer>{answer}</answer>"
    assert TASK.step(TASK.start(make(), Prompting())[1], reply).candidates[0].rewards == pytest.approx(rewards)


def test_the_answer_weighs_as_much_as_three_hops():
    assert [7 * weight for weight in TASK.weights(make())] == pytest.approx([1, 1, 1, 1, 3])


def test_the_format_follows_all_the_paragraphs():
    prompt = TASK.prompt(make())
    assert all(prompt.index(f"[{i}] Title {i}: Text {i}.") < prompt.index("<support>") for i in range(20))
    assert "Text" not in musique.Musique(small=True).prompt(make())


@pytest.mark.parametrize("support", [(), (1, 2, 3, 4, 5), (1, 20), (1, None)])
def test_a_faulty_decomposition_is_refused(support):
    with pytest.raises(FieldError, match="question_decomposition"):
        make(support)


def test_a_prepared_record_is_plain_and_keeps_its_completion():
    record = make(completion="Mine")
    assert TASK.prepare(json.loads(json.dumps(record))) == record
    assert record["completion"] == "Mine"


def test_the_test_split_has_100_validation_questions_of_each_hop_count(monkeypatch):
    rows = [{"n": n, "question_decomposition": [{"paragraph_support_idx": 0}] * (2 + n % 3)} for n in range(400)]
    monkeypatch.setattr(musique, "read_records", lambda task, source: {"dgslibisey/MuSiQue:validation": rows}[source])
    chosen = TASK.records("test")
    assert [len(record["question_decomposition"]) for record in chosen] == [2] * 100 + [3] * 100 + [4] * 100
    assert len({record["n"] for record in chosen}) == 300


def test_gold_answers_get_full_reward_on_real_records(data_dir):
    states = [TASK.start(record, Prompting(2))[1] for record in read_records(TASK, data_dir / "musique.jsonl")]
    feedback = [TASK.step(state, TASK.demonstrate(state, random.Random(0))) for state in states]
    assert [[candidate.rewards for candidate in each.candidates] for each in feedback] == [[(1,) * 5] * 2] * 48


def test_real_records_read_the_same_from_csv(data_dir, tmp_path):
    rows = [json.loads(line) for line in (data_dir / "musique.jsonl").read_bytes().splitlines()]
    with open(tmp_path / "x.csv", "w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in rows)
    assert read_records(TASK, tmp_path / "x.csv") == read_records(TASK, data_dir / "musique.jsonl")
