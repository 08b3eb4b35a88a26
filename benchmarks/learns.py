"""The least study: a short warm start and a few steps of grpo on small mazes. It fails unless the policy improves.

python benchmarks/learns.py --out=runs/learns
"""

import json

from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.store.logs import read_log

flags.DEFINE_string("out", None, "the run's folder", required=True)
STEPS = 40


def main(_: list[str]) -> bool:
    runtime.start()
    maze = {"task": "maze", "task_options": {"train_size": 500}, "warm_start_steps": 120, "max_new_tokens": 12}
    learning = {"method": "grpo", "learning_rate": 5e-4, "steps": STEPS, "eval_every": STEPS, "eval_pool": 8}
    run = vpo_jax.train(vpo_jax.TrainConfig(**maze, **learning, mesh="fsdp=1", workers=1, out=flags.FLAGS.out))
    before, after = read_log(run / "evaluations.jsonl")
    learnt = after["intervals"]["best@1"][0] > before["intervals"]["best@1"][1]
    print(json.dumps({"before": before["metrics"]["best@1"], "after": after["metrics"]["best@1"], "learnt": learnt}))
    return not learnt


if __name__ == "__main__":
    app.run(main)
