"""Set rewards against the strongest baselines, with a real model on people's real answers."""

import functools
import json
import math
import random
import zlib
from collections.abc import Sequence
from pathlib import Path

from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.files import write_bytes
from vpo_jax.training.train import fit
from vpo_jax.types import Json, Record
from vpo_jax.zoo.studies.page import write_coverage_page
from vpo_jax.zoo.studies.study import Start, Study, Trial

_CHOICES, _DECOYS = 12, 4  # A question with many clusters gets more choices, so that it has this many decoys.
_ONE, _THREE = {"max_new_tokens": 6}, {"max_new_tokens": 18, "group_size": 5}
_RUNS: Json = {"prompts_per_step": 4, "checkpoint_minutes": 5, "keep_checkpoints": 1}
_SFT: Json = {**_RUNS, "method": "sft", "seed": 0, "warmup_steps": 5, "remat": "none"}
# The warm start's stages, each with its share of the steps. Replies of one answer cost half as much, so most are those.
_STAGES: dict[str, tuple[float, Json]] = {
    "one_answer": (0.85, {"candidates": 1, "demonstrations": 16, "learning_rate": 1e-4}),
    "warm_start": (0.15, {"demonstrations": 4, "learning_rate": 3e-5}),
}


def split_questions(data: Sequence[Record], tests: Sequence[Record] | None) -> dict[str, list[Record]]:
    """By a hash of the question, so that no seed or order moves one. Each then lists its answers among decoys."""
    held = {record["question"] for record in tests or ()}
    splits: dict[str, list[Record]] = {"train": [], "validation": [], "test": list(tests or ())}
    for record in (x for x in data if x["question"] not in held):
        tenth = zlib.crc32(record["question"].encode()) % 10
        splits["validation" if tenth == 0 else "test" if tenth < 3 and tests is None else "train"].append(record)
    for name in (name for name, records in splits.items() if not records):
        raise UserError(f"None of the {len(data)} questions falls into the {name} split. Give --data 50 or more.")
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


def _start(trial: Trial) -> Start:
    files = {}
    for name, records in trial.splits.items():
        files[name] = str(trial.folder / f"{name}.jsonl")
        path, content = Path(files[name]), "".join(f"{json.dumps(record)}\n" for record in records).encode()
        if not path.exists():
            write_bytes(path, content)
        elif path.read_bytes() != content:
            raise UserError(f"{path} is not the study's own {name} split. Move it, or choose another --out.")
    model = str(trial.model)
    for stage, (share, own) in _STAGES.items():
        out, steps = str(trial.folder / stage), math.ceil(share * trial.sizes["warm_start_steps"])
        settings: Json = {"task": trial.task, "data": files["train"], "steps": steps, "decay_steps": steps}
        fit(TrainConfig(**_SFT, **own, **settings, model=model, out=out))
        model = out
    training = {"data": files["train"], "warm_start_steps": None}
    return Start(Path(model), training, {"data": files["test"]}, {"data": files["validation"]}, _ONE)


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
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    warm_start_steps=200,
    steps=25,
    training={**_RUNS, "group_size": 15, "learning_rate": 2e-5, "kl_coef": 0.0},
    arms={
        "grpo": {"method": "grpo", **_ONE},
        **{name: {"method": name, "k": 10, **_ONE} for name in ("max_at_k", "multi_axis")},
        **{name: {"method": name, **_THREE} for name in ("multi_rlvr", "vpo")},
        "vpo_pool": {"method": "vpo_pool", "k": 10, **_ONE},
    },
    prompts=180,
    pool=15,
    metrics=("coverage@1", "coverage@3", "coverage@10", "max_answers@3", "temperature", "diversity", "unparsed"),
    write_page=functools.partial(
        write_coverage_page,
        families=("coverage", "max_answers"),
        caption="The people whom k samples cover, and those whom the k most frequent answers do.",
        metric="coverage@10",
    ),
    split=split_questions,
    start=_start,
    temperatures=(0.8, 1.0, 1.3),
    chosen_by="coverage@10",
    validation_prompts=30,
)
