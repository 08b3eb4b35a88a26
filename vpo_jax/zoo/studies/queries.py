"""Set rewards against the strongest baselines, with a real model that writes search queries for real questions."""

import dataclasses
import functools
import random
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from vpo_jax.types import Json, Record
from vpo_jax.zoo.studies.real import MODEL, RUNS, split_by_question, warm_start
from vpo_jax.zoo.studies.study import Call, Results, Start, Study
from vpo_jax.zoo.tasks.question import question_text
from vpo_jax.zoo.tasks.vpo.queries import Queries

_KS = 1, 3, 6
_ONE: Json = {"max_new_tokens": 17, "group_size": 12}
_THREE: Json = {"max_new_tokens": 48, "group_size": 4, "candidates": 3}  # The end of each query comes on top.
_ARMS: dict[str, Json] = {
    "grpo": {"method": "grpo", **_ONE},
    **{name: {"method": name, "k": 6, **_ONE} for name in ("max_at_k", "multi_axis")},
    **{name: {"method": name, **_THREE} for name in ("multi_rlvr", "vpo")},
    "vpo_pool": {"method": "vpo_pool", "k": 6, **_ONE},
    "vpo_pool_sets": {"method": "vpo_pool", "k": 6, **_THREE},
}
_RATES = 3e-5, 1e-4
# The best of queries_rates, under seed 0.
_RATE_OF = dict.fromkeys(_ARMS, 3e-5) | dict.fromkeys(["multi_rlvr", "grpo"], 1e-4)
_TEMPERATURES = dict.fromkeys([*_ARMS, "base"], 1.0) | {"base_sets": 0.7, "multi_rlvr": 1.4, "vpo": 0.7, "grpo": 1.4}
_SFT: Json = {"demonstrations": 4, "learning_rate": 2e-4, "max_new_tokens": 128}
_BASES: dict[str, Json] = {"base": {"max_new_tokens": 17}, "base_sets": {"max_new_tokens": 48, "candidates": 3}}
_start = functools.partial(warm_start, stages={"warm_start": (1.0, _SFT)}, bases=_BASES)


def _without_a_model(call: Call) -> Results:
    """The recall of k queries that a rule cuts out of the question, on the test questions."""
    task, rng = Queries(), random.Random(call.seed)

    def pieces(record: Record, k: int) -> list[str]:
        return [" ".join(piece) for piece in np.array_split(question_text(record["question"]).split(), k)]

    def recall(rule: Callable[[Record, int], Sequence[str]], record: Record, k: int) -> float:
        found = [task.reward(record, task.parse(record, query) or "") for query in rule(record, k)]
        return float(np.max(found, axis=0).mean())

    rules: dict[str, Callable[[Record, int], Sequence[str]]] = {
        "whole_question": lambda record, _: pieces(record, 1),
        "random_thirds": lambda record, k: [task.example(record, rng) for _ in range(k)],
        "equal_pieces": pieces,
    }
    tests = call.splits["test"]
    found = {
        name: {f"recall@{k}": statistics.fmean(recall(rule, x, k) for x in tests) for k in _KS}
        for name, rule in rules.items()
    }
    ranks = [task.ranks(x, task.parse(x, pieces(x, 1)[0]) or "") for x in tests]
    return found | {
        "whole_question_top_k": {f"recall@{k}": statistics.fmean((x < k).mean() for x in ranks) for k in _KS}
    }


QUERIES = Study(
    title="Set rewards and the strongest baselines, on search queries for multi-hop questions",
    description=(
        "The policy sees a question, and writes short queries. BM25 retrieves one of the record's paragraphs for each. "
        "recall@k is the share of the supporting paragraphs that k queries retrieve, taken as whole replies in their "
        "order. The headline figures are recall@3 and recall@6.",
        "Every method starts from one warm start (base), which is the same under every seed: {model}, after "
        "{warm_start_steps} steps of sft on questions cut into thirds, one or all three in a reply. base_sets is that "
        "model asked for three. Each method then takes {steps} steps of 4 questions × 12 queries, without KL. vpo, "
        "multi_rlvr and vpo_pool_sets write the 12 as 4 replies of 3. max_at_k, multi_axis and the vpo_pool arms "
        "train the best of 6.",
        "The metrics are for {prompts} unseen questions, 6 queries each. Each method has the rate and the temperature "
        "that gave it the highest recall@6 on other questions, under seed 0. Seed {seed}.",
    ),
    tasks=("queries",),
    model=MODEL,
    warm_start_steps=48,
    steps=24,
    training={**RUNS, "kl_coef": 0.0},
    arms={name: {**own, "learning_rate": _RATE_OF[name]} for name, own in _ARMS.items()},
    prompts=1000,
    pool=6,
    metrics=(*(f"recall@{k}" for k in _KS), "tokens@6", "truncated", "temperature", "sampled_tokens", "step_seconds"),
    headline="recall@6",
    families=("recall",),
    references=_without_a_model,
    split=functools.partial(split_by_question, tested=3),
    start=_start,
    tested_at=_TEMPERATURES,
)


def _without_a_test(call: Call) -> Start:
    start = _start(call)
    return dataclasses.replace(start, test=start.validation)


QUERIES_RATES = dataclasses.replace(
    QUERIES,
    title="The learning rates of the study queries",
    description=(
        *QUERIES.description[:2],
        "Each method has the same tries at its rate, and each of those at its temperature. All metrics are for the "
        "{prompts} validation questions, at the best temperature. No test question is read. Seed {seed}.",
    ),
    arms={f"{name}_{rate:g}": {**own, "learning_rate": rate} for rate in _RATES for name, own in _ARMS.items()},
    references=lambda _: {},
    start=_without_a_test,
    tested_at={},
    temperatures=(0.7, 1.0, 1.4),
    validation_prompts=1000,
)
