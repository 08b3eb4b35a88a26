"""Set rewards against the strongest baselines, with a real model on people's real answers."""

import functools
import random
import statistics
from collections.abc import Sequence

from vpo_jax.types import Json, Record
from vpo_jax.zoo.studies.real import MODEL, RUNS, split_by_question, warm_start
from vpo_jax.zoo.studies.study import Call, Results, Study

_CHOICES, _DECOYS = 12, 4  # A question with many clusters gets more choices, so that it has this many decoys.
_ONE, _THREE = {"max_new_tokens": 6}, {"max_new_tokens": 18, "group_size": 5}
# The warm start's stages, each with its share of the steps. Replies of one answer cost half as much, so most are those.
_STAGES: dict[str, tuple[float, Json]] = {
    "one_answer": (0.85, {"candidates": 1, "demonstrations": 16, "learning_rate": 1e-4}),
    "warm_start": (0.15, {"demonstrations": 4, "learning_rate": 3e-5}),
}


def split_questions(data: Sequence[Record], tests: Sequence[Record] | None) -> dict[str, list[Record]]:
    """Each question lists its answers among decoys."""
    splits = split_by_question(data, tests, tested=2)
    decoys = sorted({cluster["answers"][0] for record in data for cluster in record["clusters"]})
    return {name: [_among_decoys(record, decoys) for record in records] for name, records in splits.items()}


def _among_decoys(record: Record, decoys: Sequence[str]) -> Record:
    """The first answer of each cluster and those of other questions, in a random order."""
    rng = random.Random(record["question"])
    right = {answer for cluster in record["clusters"] for answer in cluster["answers"]}
    choices = [cluster["answers"][0] for cluster in record["clusters"]]
    wrong = [answer for answer in decoys if answer not in right]
    choices += rng.sample(wrong, min(max(_CHOICES - len(choices), _DECOYS), len(wrong)))
    return {**record, "choices": rng.sample(choices, len(choices))}


def _blind_pick(call: Call) -> Results:
    sizes = [len(record["choices"]) for record in call.splits["test"]]
    return {"blind_pick": {f"coverage@{k}": statistics.fmean(1 - (1 - 1 / n) ** k for n in sizes) for k in (1, 3, 10)}}


PROTOQA = Study(
    title="Set rewards and the strongest baselines, on ProtoQA",
    description=(
        "Each question has clusters of people's answers, and an answer hits at most one. This is a variant of ProtoQA: "
        "the prompt lists one answer of each cluster among decoys from other questions, 12 choices or more in all, "
        "so that choosing is what is hard. Its figures do not compare with those of the open task.",
        "coverage@k is the expected share of people whose cluster one of k samples hits. max_answers@3 is the official "
        "Max Answers@3 of a pool's three most frequent answers.",
        "Every method starts from one warm start (base), which is the same under every seed: {model}, after "
        "{warm_start_steps} steps of sft on the answers of random people. Each then takes {steps} steps of 4 questions "
        "× 15 answers, without KL. vpo and multi_rlvr write the 15 as 5 replies of 3. max_at_k, multi_axis and "
        "vpo_pool train the best of 10.",
        "The metrics are for {prompts} unseen questions, 15 answers each, at the temperature that gave that policy the "
        "highest coverage@10 on other questions. Seed {seed}.",
    ),
    tasks=("protoqa",),
    model=MODEL,
    warm_start_steps=200,
    steps=25,
    training={**RUNS, "group_size": 15, "learning_rate": 2e-5, "kl_coef": 0.0},
    arms={
        "grpo": {"method": "grpo", **_ONE},
        **{name: {"method": name, "k": 10, **_ONE} for name in ("max_at_k", "multi_axis")},
        **{name: {"method": name, **_THREE} for name in ("multi_rlvr", "vpo")},
        "vpo_pool": {"method": "vpo_pool", "k": 10, **_ONE},
    },
    prompts=180,
    pool=15,
    metrics=("coverage@1", "coverage@3", "coverage@10", "max_answers@3", "temperature", "diversity", "unparsed"),
    headline="coverage@10",
    families=("coverage", "max_answers"),
    references=_blind_pick,
    split=split_questions,
    start=functools.partial(warm_start, stages=_STAGES, bases={"base": _ONE}),
    temperatures=(0.8, 1.0, 1.3),
    validation_prompts=30,
)
