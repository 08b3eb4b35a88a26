"""What the studies on a real model share: three splits of the user's questions, and a warm start by `sft`."""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from vpo_jax.config.settings import TrainConfig
from vpo_jax.errors import UserError
from vpo_jax.files import write_bytes
from vpo_jax.training.assembly import has_finished
from vpo_jax.training.train import fit
from vpo_jax.types import Json, Record
from vpo_jax.zoo.studies.study import Call, Start

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS: Json = {"prompts_per_step": 4, "checkpoint_minutes": 5, "keep_checkpoints": 1}


def split_by_question(
    data: Sequence[Record], tests: Sequence[Record] | None, *, tested: int
) -> dict[str, list[Record]]:
    """A tenth for validation, and `tested` tenths for the test unless it is given. A hash of the question decides."""
    held = {str(record["question"]) for record in tests or ()}
    splits: dict[str, list[Record]] = {"train": [], "validation": [], "test": list(tests or ())}
    for record in (x for x in data if str(x["question"]) not in held):
        tenth = zlib.crc32(str(record["question"]).encode()) % 10
        splits["validation" if tenth == 0 else "test" if tenth <= tested and tests is None else "train"].append(record)
    for name in (name for name, records in splits.items() if not records):
        raise UserError(f"None of the {len(data)} questions falls into the {name} split. Give --data 50 or more.")
    return splits


def warm_start(call: Call, *, stages: Mapping[str, tuple[float, Json]], bases: Mapping[str, Record]) -> Start:
    """It is the same under every seed. Each of the `stages` has a share of the steps, and its own settings."""
    files = {}
    for name, records in call.splits.items():
        files[name] = str(call.folder / f"{name}.jsonl")
        path, content = Path(files[name]), "".join(f"{json.dumps(record)}\n" for record in records).encode()
        if not path.exists():
            write_bytes(path, content)
        elif path.read_bytes() != content:
            raise UserError(f"{path} is not the study's own {name} split. Move it, or choose another --out.")
    model = call.model
    shared: Json = {"method": "sft", "task": call.task, "data": files["train"], "warmup_steps": 5, "remat": "none"}
    for stage, (share, own) in stages.items():
        out, steps = str(call.folder / stage), math.ceil(share * call.sizes["warm_start_steps"])
        config = TrainConfig(**RUNS | shared | own, seed=0, steps=steps, decay_steps=steps, model=model, out=out)
        if not has_finished(config):
            fit(config)
        model = out
    training = {"data": files["train"], "warm_start_steps": None}
    return Start(Path(model), training, {"data": files["test"]}, {"data": files["validation"]}, bases)
