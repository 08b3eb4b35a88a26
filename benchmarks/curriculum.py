"""Prints the tokens that the curriculum needs to reach uniform sampling's final score, on unseen mazes.

    python benchmarks/curriculum.py --out=runs/curriculum

Three quarters of the training mazes earn nothing, as a stand-in for problems that are beyond a model.
"""

import numpy as np
from absl import app, flags

import vpo_jax
from vpo_jax.cli import runtime
from vpo_jax.store.loading import Lesson
from vpo_jax.zoo import tiny
from vpo_jax.zoo.tasks.vpo.maze import Maze

flags.DEFINE_string("out", "runs/curriculum", "the sweep's folder")
flags.DEFINE_integer("seed", 0, "the first")
flags.DEFINE_integer("seeds", 3, "of each way of sampling")
FLAGS = flags.FLAGS


class Hopeless(Maze):
    def reward(self, record: vpo_jax.Record, answer: str) -> list[float]:
        return [0.0 if record.get("hopeless") else value for value in super().reward(record, answer)]


def main(_: list[str]) -> None:
    runtime.start()
    maze = Maze(small=True)
    mazes = maze.records("train")
    config = vpo_jax.TrainConfig(
        task=Hopeless,
        model=tiny.warm_start({"": Lesson(maze, mazes)}, seed=0),
        data=[{**mazes[i], "hopeless": i % 4 > 0} for i in range(400)],
        eval_data=list(maze.records("test")),
        method="grpo",
        steps=200,
        eval_every=20,
        eval_pool=4,
        best_metric="best@1",
        eval_temperature=1.0,
        remat="none",
        seed=FLAGS.seed,
        out=FLAGS.out,
    )
    tests = list(Maze(small=True, test_size=200).records("test"))[100:]
    print(
        verdict := vpo_jax.sweep(config, {"curriculum": ["uniform", "informative"]}, seeds=FLAGS.seeds, test_data=tests)
    )
    curves = {}
    for name in "uniform", "informative":
        histories = [x.history for x in verdict.rows[f"curriculum={name}"].seeds.values()]
        points = [[(x["sampled_tokens"], x["eval/best@1"]) for x in own if "eval/best@1" in x] for own in histories]
        curves[name] = np.mean(points, 0)
        idle = np.mean([x["no_gradient"] for own in histories for x in own])
        print(f"{name}: {idle:.0%} of groups have no gradient. best@1 is {curves[name][:, 1].round(3).tolist()}.")
    tokens, score = curves["uniform"][-1]
    for name, curve in curves.items():
        first = next((f"{x / tokens:.0%} of its tokens" for x, reached in curve if reached >= score), "no point")
        print(f"{name} first reaches uniform sampling's final {score:.3f} at {first}.")


if __name__ == "__main__":
    app.run(main)
