import random

import pytest

from vpo_jax.errors import FieldError
from vpo_jax.types import Prompting
from vpo_jax.zoo.tasks.vpo import eureqa

TASK = eureqa.Eureqa()
RECORD = {
    "question": ["Person A directed Film B.", "Who is Person A?"],
    "entity_masks": ["Person A", "Film B", "Actor C", "Town D", "River E", "Sea F"],
    "entities": ["Ada_Marsh", "The_Long_Thaw:_Part_II", "Bo_Lind", "Norby", "The_The", "Grey_Sea"],
}


@pytest.mark.parametrize(
    "reply, rewards",
    [
        (TASK.example(RECORD, random.Random(0)), (1, 1, 1, 1, 1)),
        ("<entity_B>long thaw part ii</entity_B><entity_a>ADA MARSH.</entity_a>", (1, 1, 0, 0, 0)),
        ("<entity_A>Ada</entity_A><entity_C>Norby</entity_C><entity_D>a Norby</entity_D>", (0, 0, 0, 1, 0)),
        ("Ada Marsh", (0, 0, 0, 0, 0)),
    ],
)
def test_each_entity_is_an_exact_match(reply, rewards):
    assert TASK.step(TASK.start(TASK.prepare(RECORD), Prompting())[1], reply).candidates[0].rewards == rewards


@pytest.mark.parametrize("small", [False, True])
def test_the_prompt_reveals_only_the_sixth_entity(small):
    prompt = eureqa.Eureqa(small=small).prompt(RECORD)
    assert [entity in prompt for entity in RECORD["entities"]] == [False] * 5 + [True]


def test_a_short_chain_is_refused():
    with pytest.raises(FieldError, match="'entities' must have 6"):
        TASK.prepare({**RECORD, "entities": RECORD["entities"][:5]})


def test_the_hard_questions_are_split_in_half(monkeypatch):
    hub = {"questions_normal_5": [-1, -2], "questions_hard_5": list(range(11))}
    monkeypatch.setattr(eureqa, "read_records", lambda task, source: hub[source.partition(":")[2]])
    train, test = TASK.records("train"), TASK.records("test")
    assert sorted(train + test) == list(range(-2, 11))
    assert len(test) == 6 and min(test) >= 0
