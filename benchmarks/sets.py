"""Times steps of 4 questions × 12 queries, written as single answers and as sets of three. The last line is JSON.

    python benchmarks/sets.py --model=runs/queries-0/warm_start --data=runs/queries-0/train.jsonl

Both take the same questions in turns, and the weights hardly move. Advantages are random, so that no reply is skipped.
"""

import json

import numpy as np
from absl import app, flags

from vpo_jax import TrainConfig, Trainer
from vpo_jax.evaluation.stopwatch import stopwatch
from vpo_jax.zoo.studies.queries import QUERIES

flags.DEFINE_string("model", None, "the study's warm start", required=True)
flags.DEFINE_string("data", None, "the questions", required=True)
flags.DEFINE_integer("steps", 6, "of each form, timed without their compiling, after one that is not timed")
FLAGS = flags.FLAGS


def timed_step(trainer: Trainer, rng: np.random.Generator) -> list[float]:
    """The seconds of the whole step and of its sampling, and the tokens that it sampled."""
    with stopwatch() as seconds:
        groups, sampling = trainer.rollout(), seconds()
        trainer.update(groups, rng.normal(size=(len(groups), len(groups[0].episodes))))
        return [seconds(), sampling, sum(episode.length for group in groups for episode in group.episodes)]


def main(_: list[str]) -> None:
    shared = {**QUERIES.training, "task": "queries", "model": FLAGS.model, "data": FLAGS.data, "remat": "none"}
    configs = [TrainConfig(**shared | QUERIES.arms[x] | {"learning_rate": 1e-9}) for x in ("vpo_pool", "vpo_pool_sets")]
    rng = np.random.default_rng(0)
    with Trainer(configs[0]) as singles, Trainer(configs[1]) as sets:
        steps = [[timed_step(trainer, rng) for trainer in (singles, sets)] for _ in range(1 + FLAGS.steps)]
    means = np.mean(steps[1:], axis=0)
    found = {name: means[:, i].round(2).tolist() for i, name in enumerate(["seconds", "sample_seconds", "tokens"])}
    print(json.dumps(found | {"ratio": round(means[1, 0] / means[0, 0], 2)}))


if __name__ == "__main__":
    app.run(main)
