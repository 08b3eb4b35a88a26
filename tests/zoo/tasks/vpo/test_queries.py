import json
import random

import numpy as np
import pytest

from vpo_jax.errors import UserError
from vpo_jax.evaluation.audit.run import audit
from vpo_jax.tasks.records import read_records
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo.queries import Queries

TASK, QUESTION = Queries(), "Which river runs through the capital of Peru?"
TITLES = ["Peru", "Quito", "Rimac"]
TEXTS = ["Its capital is Lima.", "A capital in the Andes.", "This river runs through Lima."]
CONTEXT, FACTS = [[title, [text]] for title, text in zip(TITLES, TEXTS, strict=True)], [["Rimac", 0], ["Peru", 0]]
TITLED = [{"title": title, "text": text} for title, text in zip(TITLES, TEXTS, strict=True)]
LAYOUTS = [
    {
        "paragraphs": [
            {"title": x["title"], "paragraph_text": x["text"], "is_supporting": i != 1} for i, x in enumerate(TITLED)
        ]
    },
    {"context": CONTEXT, "supporting_facts": [*FACTS, ["Peru", 1]]},
    {"context": json.dumps(CONTEXT), "supporting_facts": json.dumps(FACTS)},
    {
        "context": {"title": TITLES, "sentences": [[text] for text in TEXTS]},
        "supporting_facts": {"title": ["Peru", "Rimac"], "sent_id": [0, 0]},
    },
    {"paragraphs": TITLED[::-1], "supporting": ["Peru", TEXTS[2]]},
    {"paragraphs": [f"{x['title']}\n{x['text']}" for x in [*TITLED, TITLED[0]]], "supporting": [2, 3]},
]
RECORD = TASK.prepare({"question": QUESTION, **LAYOUTS[0]})


def retrieved(reply, record=RECORD):
    (answer,) = TASK.step(TASK.start(record, Prompting())[1], reply).candidates
    return [record["paragraphs"][i].split()[0] for i, x in zip(record["supporting"], answer.rewards, strict=True) if x]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_order_gives_the_same_record(layout):
    assert TASK.prepare({"question": QUESTION, **layout}) == RECORD


@pytest.mark.parametrize(
    ("reply", "titles"),
    [
        ("capital of PERU?", ["Peru"]),
        ("<think>Peru</think>\nriver\nPeru Peru", ["Rimac"]),
        ("Andes capital", []),
        ("zebra", []),
        ("this is the", []),
        (" ".join(f"guess{n}" for n in range(32)) + " Peru", []),
    ],
)
def test_a_query_retrieves_its_best_paragraph_or_nothing(reply, titles):
    assert retrieved(reply) == titles


def test_an_accent_matches_however_it_is_encoded():
    record = TASK.prepare({"question": "?", "paragraphs": ["Zoe\u0308 sings", "Zoe dances"], "supporting": [0]})
    assert retrieved("Zoë", record) == ["Zoe\u0308"]


def test_a_tie_depends_on_neither_the_order_nor_the_labels():
    def wins(paragraphs, wanted):
        record = TASK.prepare({"question": "?", "paragraphs": paragraphs, "supporting": [wanted]})
        return bool(retrieved("fruit", record))

    pair = ["apple fruit", "mango fruit"]
    assert [wins(pair, x) for x in pair] == [wins(pair[::-1], x) for x in pair] in ([True, False], [False, True])


def test_the_prompt_and_the_demonstrations_hold_only_the_question():
    messages, state = TASK.start(RECORD, Prompting(3))
    assert messages[-1]["content"].startswith(QUESTION) and "Lima" not in str(messages)
    for seed in range(20):
        spans = TASK.split(TASK.demonstrate(state, random.Random(seed)), 3)
        assert " ".join(x for x in spans if x != QUESTION.rstrip("?")) == QUESTION.rstrip("?")
        assert TASK.example(RECORD, random.Random(seed)) in QUESTION


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"paragraphs": TEXTS}, "supporting.*names no paragraph"),
        ({"paragraphs": TEXTS, "supporting": [3]}, "none of the 3 paragraphs"),
        ({"paragraphs": [*TITLED, {"title": "Peru", "text": "Other."}], "supporting": ["Peru"]}, "several"),
        ({"context": CONTEXT[:2], "supporting_facts": FACTS}, "supporting_facts.0.*'Rimac'"),
        ({"context": {"title": TITLES, "sentences": []}, "supporting_facts": FACTS}, "3 titles and 0"),
        ({}, "paragraphs.*is missing"),
    ],
)
def test_a_faulty_record_is_refused_by_its_field(fields, message):
    with pytest.raises(UserError, match=message):
        read_records(TASK, [{"question": QUESTION, **fields}])


@pytest.mark.parametrize(("name", "recall"), [("musique_200", 0.448), ("hotpotqa", 0.662), ("2wikimultihopqa", 0.626)])
def test_real_questions_cut_into_thirds_retrieve_what_they_do_under_bm25s(data_dir, name, recall):
    def thirds(record):
        queries = [" ".join(words) for words in np.array_split(record["question"].split(), 3)]
        return np.max([TASK.reward(record, TASK.parse(record, query) or "") for query in queries], 0).mean()

    records = read_records(TASK, data_dir / f"{name}.jsonl")
    assert np.mean([thirds(record) for record in records]) == pytest.approx(recall, abs=0.005)


def test_the_audit_passes_on_real_questions(data_dir):
    found = audit(TASK, read_records(TASK, data_dir / "hotpotqa.jsonl"), prompts=32, workers=1)
    assert found.passed and not found.findings and found.paid["gold"].score > 0.9, str(found)
